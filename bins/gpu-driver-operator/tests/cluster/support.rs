use std::collections::BTreeMap;
use std::ops::Deref;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{Lab, Monitor, NodeSpec, Operator, OperatorOptions, condition, is_ready};
use serde_json::{Value, json};

pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_gpu-driver-operator");
pub(crate) const OLD: &str = "580.65.06";
pub(crate) const NEW: &str = "595.91.07";
/// How long to watch for something that must not happen. The operator reacts in milliseconds.
pub(crate) const QUIET: Duration = Duration::from_secs(2);

/// A lab with the chart installed and the operator running.
pub(crate) struct Cluster {
    pub(crate) lab: Lab,
    pub(crate) operator: Operator,
}

impl Deref for Cluster {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.lab
    }
}

impl Cluster {
    /// With a delegating ClusterPolicy and no driver or component.
    pub(crate) async fn start() -> Result<Self> {
        Self::on(Lab::start().await?, no_default_driver()).await
    }

    pub(crate) async fn on(lab: Lab, values: Value) -> Result<Self> {
        // The lab has the chart's CRDs already. The tests that install by themselves run the hook.
        lab.install_chart(merged(json!({"operator": {"upgradeCRD": false}}), values)).await?;
        let operator = lab.start_operator(BINARY, OperatorOptions::default()).await?;
        Ok(Self { lab, operator })
    }
}

/// Chart values under which the operator deploys no component.
pub(crate) fn drivers_only(values: Value) -> Value {
    merged(json!({"deployComponents": false}), values)
}

pub(crate) fn no_default_driver() -> Value {
    drivers_only(json!({"driver": {"nvidiaDriverCRD": {"deployDefaultCR": false}}}))
}

pub(crate) fn no_resources() -> Value {
    merged(no_default_driver(), json!({"clusterPolicy": {"deployCR": false}}))
}

pub(crate) fn merged(mut base: Value, more: Value) -> Value {
    let Value::Object(more) = more else { return more };
    if !base.is_object() {
        base = json!({});
    }
    for (key, value) in more {
        base[&key] = merged(base[&key].take(), value);
    }
    base
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn image(pod: &Value) -> &str {
    text(&pod["spec"]["containers"][0]["image"])
}

pub(crate) fn driver(name: &str, spec: Value) -> Value {
    let spec =
        merged(json!({"repository": "registry.example/nvidia", "image": "driver", "version": OLD}), spec);
    json!({"apiVersion": "nvidia.com/v1alpha1", "kind": "NVIDIADriver", "metadata": {"name": name}, "spec": spec})
}

/// The resource, annotated so that none of its components is deployed.
pub(crate) fn without_components(resource: Value) -> Value {
    merged(
        resource,
        json!({"metadata": {"annotations": {"nvidia.com/gpu-driver.deploy-components": "false"}}}),
    )
}

/// A ClusterPolicy for drivers only.
pub(crate) fn cluster_policy(spec: Value) -> Value {
    without_components(
        json!({"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "metadata": {"name": "cluster-policy"}, "spec": spec}),
    )
}

/// A GPUCluster for drivers only.
pub(crate) fn gpu_cluster(spec: Value) -> Value {
    without_components(
        json!({"apiVersion": "nvidia.com/v1alpha1", "kind": "GPUCluster", "metadata": {"name": "gpu-cluster"}, "spec": spec}),
    )
}

/// What only an upgrade puts on a node.
pub(crate) fn upgrade_traces(node: &Value) -> Vec<String> {
    let keys = [
        keys::PROGRESS,
        keys::OPERATOR_CORDON,
        keys::MANAGER_CORDON,
        keys::AUTOSCALER_GUARDS[0].0,
        keys::AUTOSCALER_GUARDS[1].0,
    ];
    let annotations = keys.into_iter().filter(|key| !node["metadata"]["annotations"][key].is_null());
    annotations.chain((node["spec"]["unschedulable"] == true).then_some("a cordon")).map(Into::into).collect()
}

/// The promises that hold in every test.
pub(crate) async fn assert_safe(monitor: &Monitor<'_>) -> Result<()> {
    let history = monitor.sync().await?;
    ensure!(
        history.drivers_restarted_under_jobs().is_empty(),
        "{:?}",
        history.drivers_restarted_under_jobs()
    );
    ensure!(history.nodes_with_two_drivers.is_empty(), "two drivers on {:?}", history.nodes_with_two_drivers);
    Ok(())
}

/// A driver resource and some nodes.
#[derive(Clone)]
pub(crate) struct Group<'a> {
    pub(crate) lab: &'a Lab,
    pub(crate) kind: &'static str,
    pub(crate) name: String,
    pub(crate) nodes: Vec<String>,
}

impl<'a> Group<'a> {
    pub(crate) fn of(lab: &'a Lab, kind: &'static str, name: &str, nodes: &[String]) -> Self {
        Self { lab, kind, name: name.into(), nodes: nodes.to_vec() }
    }

    /// An NVIDIADriver that selects `count` new nodes, without waiting for it.
    pub(crate) async fn create(lab: &'a Lab, name: &str, count: usize, spec: Value) -> Result<Self> {
        let nodes = lab.add_nodes(NodeSpec::new(name).label("group", name).times(count)).await?;
        lab.create(driver(name, merged(json!({"nodeSelector": {"group": name}}), spec))).await?;
        Ok(Self::of(lab, "NVIDIADriver", name, &nodes))
    }

    /// The same, once it is ready.
    pub(crate) async fn new(lab: &'a Lab, name: &str, count: usize, spec: Value) -> Result<Self> {
        let group = Self::create(lab, name, count, spec).await?;
        group.runs(OLD).await?;
        Ok(group)
    }

    pub(crate) async fn set(&self, spec: Value) -> Result<()> {
        self.lab.patch(self.kind, &self.name, json!({"spec": spec})).await.map(drop)
    }

    pub(crate) async fn upgrade(&self) -> Result<()> {
        self.set(json!({"version": NEW})).await
    }

    /// The resource, once its status describes its spec and passes `check`.
    pub(crate) async fn status(&self, what: &str, check: impl Fn(&Value) -> bool) -> Result<Value> {
        let read = || async {
            let resource = self.lab.get(self.kind, &self.name).await?;
            let current =
                condition(&resource, "Ready")["observedGeneration"] == resource["metadata"]["generation"];
            ensure!(current && check(&resource), "{}", resource["status"]);
            Ok(resource)
        };
        self.lab.eventually(&format!("{} {what}", self.name), read).await
    }

    pub(crate) async fn ready(&self) -> Result<Value> {
        self.status("is ready", |resource| resource["status"]["state"] == "ready").await
    }

    /// Waits for `state`, and an `Error` condition with this reason that mentions all of `words`.
    pub(crate) async fn reports(&self, state: &str, reason: &str, words: &[&str]) -> Result<Value> {
        let check = |resource: &Value| {
            let error = condition(resource, "Error");
            resource["status"]["state"] == state
                && error["reason"] == reason
                && words.iter().all(|word| text(&error["message"]).contains(word))
        };
        self.status(&format!("reports {reason} with {words:?}"), check).await
    }

    /// Waits until status lists a node under this reason, with `word` in the message and a time.
    pub(crate) async fn blocked(&self, node: usize, reason: &str, word: &str) -> Result<Value> {
        let is_it = |blocker: &Value| {
            blocker["node"] == *self.nodes[node]
                && blocker["reason"] == reason
                && text(&blocker["message"]).contains(word)
                && blocker["since"].is_string()
        };
        self.status(&format!("has node {node} waiting with {reason} and {word:?}"), |resource| {
            items(&resource["status"]["blockers"]).iter().any(is_it)
        })
        .await
    }

    pub(crate) async fn node(&self, node: usize) -> Result<Value> {
        self.lab.get("Node", &self.nodes[node]).await
    }

    pub(crate) async fn node_where(
        &self,
        node: usize,
        what: &str,
        check: impl Fn(&Value) -> bool,
    ) -> Result<Value> {
        let read = || async {
            let found = self.node(node).await?;
            ensure!(check(&found), "{} {}", found["metadata"], found["spec"]);
            Ok(found)
        };
        self.lab.eventually(&format!("{} {what}", self.nodes[node]), read).await
    }

    pub(crate) async fn in_state(&self, node: usize, state: &str) -> Result<Value> {
        self.node_where(node, &format!("is in {state}"), |node| {
            node["metadata"]["labels"][keys::UPGRADE_STATE] == state
        })
        .await
    }

    /// Waits until no node carries anything of an upgrade.
    pub(crate) async fn released(&self) -> Result<()> {
        for node in 0..self.nodes.len() {
            self.node_where(node, "is released", |node| upgrade_traces(node).is_empty()).await?;
        }
        Ok(())
    }

    async fn pods(&self) -> Result<BTreeMap<String, Value>> {
        let pods = self
            .lab
            .driver_pods()
            .await?
            .into_iter()
            .map(|pod| (text(&pod["spec"]["nodeName"]).to_owned(), pod));
        Ok(pods.filter(|(node, _)| self.nodes.contains(node)).collect())
    }

    /// The UIDs of the driver pods that are not being deleted, by node.
    pub(crate) async fn pod_uids(&self) -> Result<BTreeMap<String, Value>> {
        let staying =
            self.pods().await?.into_iter().filter(|(_, pod)| pod["metadata"]["deletionTimestamp"].is_null());
        Ok(staying.map(|(node, pod)| (node, pod["metadata"]["uid"].clone())).collect())
    }

    /// Waits until every node has a ready pod whose image has `part` in it.
    pub(crate) async fn pods_run(&self, part: &str) -> Result<()> {
        let check = || async {
            let pods = self.pods().await?;
            for node in &self.nodes {
                let pod = pods.get(node).with_context(|| format!("{node} has no driver pod"))?;
                ensure!(
                    is_ready(pod) && image(pod).contains(part),
                    "{node} has {}: {}",
                    image(pod),
                    pod["status"]
                );
            }
            Ok(())
        };
        self.lab.eventually(&format!("the nodes of {} run {part}", self.name), check).await
    }

    /// The same, and until the resource is ready.
    pub(crate) async fn runs(&self, part: &str) -> Result<Value> {
        self.pods_run(part).await?;
        self.ready().await
    }

    pub(crate) async fn daemon_sets(&self) -> Result<Vec<Value>> {
        let all = self.lab.list("DaemonSet", "").await?;
        Ok(all
            .into_iter()
            .filter(|set| set["metadata"]["ownerReferences"][0]["name"] == *self.name)
            .collect())
    }

    /// Fails if, for a while, any of these pods goes or any node is cordoned.
    pub(crate) async fn stays_untouched(&self, uids: &BTreeMap<String, Value>) -> Result<()> {
        let check = || async {
            ensure!(self.pod_uids().await? == *uids, "a pod was replaced");
            for node in 0..self.nodes.len() {
                ensure!(self.node(node).await?["spec"]["unschedulable"] != true, "node {node} is cordoned");
            }
            Ok(())
        };
        self.lab.consistently(QUIET, &format!("{} is left alone", self.name), check).await
    }
}

/// Whether a pod exists and is not being deleted.
pub(crate) async fn is_running(lab: &Lab, pod: &str) -> Result<bool> {
    Ok(lab.find("Pod", pod).await?.is_some_and(|pod| is_ready(&pod)))
}

/// Waits for a warning Event about an object of this kind, with `words` in its message.
pub(crate) async fn warning(lab: &Lab, kind: &str, words: &str) -> Result<()> {
    let check = || async {
        let selector = format!("--field-selector=type=Warning,involvedObject.kind={kind}");
        let events = lab.kubectl(&["get", "events", "--namespace=default", &selector]).await?;
        verify!(events.contains(words), "{events}")
    };
    lab.eventually(&format!("a {kind} has the warning {words:?}"), check).await
}
