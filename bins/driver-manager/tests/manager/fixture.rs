//! One lab for many scenarios, each on a node of its own.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::future::{LocalBoxFuture, join_all};
use gpu_driver_api::keys::{self, deploy};
use gpu_driver_host::{Host, MemoryHost};
use gpu_driver_lab::{GpuJob, Lab, NAMESPACE, NodeSpec, is_ready};
use gpu_driver_manager::{Error, Outcome, Settings, Timeouts, uninstall_driver};
use kube::Client;
use serde_json::{Value, json};

use crate::tap::{Exchange, Tap};

pub(crate) const ACCOUNT: &str = "nvidia-driver";
pub(crate) const DEVICE_PLUGIN: &str = "nvidia-device-plugin-daemonset";
pub(crate) const OLD: &str = "1";
const NEW: &str = "2";
const TIME_LIMIT: Duration = Duration::from_secs(240);

pub(crate) type Scenario = (&'static str, fn(Case<'_>) -> LocalBoxFuture<'_, Result<()>>);

/// Lists a module's `async fn(Case) -> Result<()>` with their names.
macro_rules! scenarios {
    ($($scenario:ident),* $(,)?) => {
        pub(crate) const SCENARIOS: &[crate::fixture::Scenario] =
            &[$((stringify!($scenario), |case| Box::pin($scenario(case)))),*];
    };
}
pub(crate) use scenarios;

/// Runs the scenarios side by side, and reports every failure by name.
pub(crate) async fn run(scenarios: &[&[Scenario]]) -> Result<()> {
    let (lab, client) = start_lab().await?;
    let run_one = async |(name, scenario): Scenario| {
        let case = Case::new(&lab, &client, &name.replace('_', "-")).await?;
        tokio::time::timeout(TIME_LIMIT, scenario(case)).await?
    };
    let failure =
        async |each: Scenario| run_one(each).await.err().map(|error| format!("{}: {error:#}", each.0));
    let failures: Vec<_> =
        join_all(scenarios.concat().into_iter().map(failure)).await.into_iter().flatten().collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n\n"));
    Ok(())
}

/// A lab with a device plugin, and a client with the permissions of NVIDIA's driver pod.
async fn start_lab() -> Result<(Lab, Client)> {
    let lab = Lab::builder().without_crds().start().await?;
    let rule = |group, resource, verbs: &[&str]| json!({"apiGroups": [group], "resources": [resource], "verbs": verbs});
    let rules = [
        rule("", "nodes", &["get", "list", "watch", "patch", "update"]),
        rule("", "pods", &["get", "list", "watch"]),
        rule("", "pods/eviction", &["create"]),
        rule("apps", "daemonsets", &["get"]),
        rule("resource.k8s.io", "resourceclaims", &["get", "list"]),
    ];
    let (rbac, metadata) = ("rbac.authorization.k8s.io/v1", json!({"name": ACCOUNT}));
    lab.apply(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})).await?;
    lab.apply(json!({"apiVersion": rbac, "kind": "ClusterRole", "metadata": metadata, "rules": rules}))
        .await?;
    lab.apply(json!({
        "apiVersion": rbac, "kind": "ClusterRoleBinding", "metadata": metadata,
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": ACCOUNT},
        "subjects": [{"kind": "ServiceAccount", "name": ACCOUNT, "namespace": NAMESPACE}],
    }))
    .await?;
    lab.add_operand(DEVICE_PLUGIN, deploy::DEVICE_PLUGIN).await?;
    let client = lab.client_for(ACCOUNT).await?;
    Ok((lab, client))
}

/// A node with an old driver loaded and a device plugin running, and the manager of a newer driver pod.
pub(crate) struct Case<'a> {
    pub(crate) lab: &'a Lab,
    pub(crate) name: String,
    pub(crate) host: MemoryHost,
    pub(crate) tap: Arc<Tap>,
    pub(crate) timeouts: Timeouts,
    client: &'a Client,
    variables: BTreeMap<&'static str, String>,
}

impl<'a> Case<'a> {
    pub(crate) async fn new(lab: &'a Lab, client: &'a Client, name: &str) -> Result<Self> {
        lab.add_node(NodeSpec::new(name).label(deploy::DEVICE_PLUGIN, "true")).await?;
        let variables = [("NODE_NAME", name), (keys::DIGEST_ENV, NEW), ("ENABLE_AUTO_DRAIN", "false")];
        let mut timeouts = Timeouts::default();
        timeouts.holders = Duration::from_millis(300);
        let case = Self {
            lab,
            name: name.into(),
            host: lab.host(name),
            tap: Arc::default(),
            timeouts,
            client,
            variables: variables.map(|(variable, value)| (variable, value.to_owned())).into(),
        };
        case.host.load_driver(OLD);
        case.running_pod(DEVICE_PLUGIN).await?;
        Ok(case)
    }

    /// The same start on one more node.
    pub(crate) async fn sibling(&self, suffix: impl std::fmt::Display) -> Result<Self> {
        Self::new(self.lab, self.client, &format!("{}-{suffix}", self.name)).await
    }

    /// A client whose requests pass through the tap.
    pub(crate) fn client(&self) -> Client {
        self.tap.client(self.client)
    }

    pub(crate) fn set(&mut self, variable: &'static str, value: &str) {
        self.variables.insert(variable, value.into());
    }

    pub(crate) async fn run_until(&self, stop: impl Future<Output = ()>) -> Result<Result<Outcome, Error>> {
        let mut settings = Settings::read(|variable| self.variables.get(variable).cloned())?;
        settings.timeouts = self.timeouts;
        Ok(uninstall_driver(&self.client(), &self.host, &settings, stop).await)
    }

    pub(crate) async fn succeeds_with(&self, expected: Outcome) -> Result<()> {
        let outcome = self.run_until(std::future::pending()).await??;
        ensure!(outcome == expected, "the outcome is {outcome:?}");
        ensure!(outcome != Outcome::Uninstalled || !self.is_loaded()?, "the driver is still loaded");
        Ok(())
    }

    pub(crate) async fn fails_with(&self, parts: &[&str]) -> Result<()> {
        match self.run_until(std::future::pending()).await? {
            Ok(outcome) => bail!("it succeeded with {outcome:?}"),
            Err(error) => {
                ensure!(parts.iter().all(|part| error.to_string().contains(part)), "the error is: {error}")
            }
        }
        Ok(())
    }

    pub(crate) fn is_loaded(&self) -> Result<bool> {
        Ok(self.host.modules()?.has_driver())
    }

    pub(crate) async fn node(&self) -> Result<Value> {
        self.lab.get("Node", &self.name).await
    }

    /// Everything about the node that the manager can change.
    pub(crate) async fn state(&self) -> Result<Value> {
        let node = self.node().await?;
        let (labels, annotations) = (&node["metadata"]["labels"], &node["metadata"]["annotations"]);
        Ok(
            json!({"cordoned": node["spec"]["unschedulable"] == true, "labels": labels, "annotations": annotations}),
        )
    }

    pub(crate) async fn is_as(&self, expected: &Value) -> Result<()> {
        let state = self.state().await?;
        ensure!(state == *expected, "the node is {state}, not {expected}");
        Ok(())
    }

    pub(crate) async fn until(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Result<()> {
        let check = || async {
            let state = self.state().await?;
            ensure!(holds(&state), "{state}");
            Ok(())
        };
        self.lab.eventually(what, check).await
    }

    pub(crate) async fn annotate(&self, key: &str, value: Option<&str>) -> Result<()> {
        self.lab.annotate_node(&self.name, json!({key: value})).await
    }

    pub(crate) fn job(&self, name: &str) -> GpuJob {
        GpuJob::on(&self.name).named(&format!("{name}-{}", self.name))
    }

    /// A GPU job that a disruption budget protects. The budget has the same name.
    pub(crate) async fn protected_job(&self) -> Result<String> {
        let job = self.lab.run_job(self.job("protected").label("protected", &self.name)).await?;
        let (namespace, name) = job.split_once('/').context("no namespace")?;
        self.lab
            .apply(json!({
                "apiVersion": "policy/v1", "kind": "PodDisruptionBudget",
                "metadata": {"name": name, "namespace": namespace},
                "spec": {"minAvailable": 1, "selector": {"matchLabels": {"protected": self.name}}},
            }))
            .await?;
        Ok(job)
    }

    pub(crate) async fn has_pod(&self, path: &str) -> Result<bool> {
        Ok(self
            .lab
            .find("Pod", path)
            .await?
            .is_some_and(|pod| pod["metadata"]["deletionTimestamp"].is_null()))
    }

    /// Waits for this node's pod of a DaemonSet.
    pub(crate) async fn running_pod(&self, app: &str) -> Result<Value> {
        let find = || async {
            let mut pods = self.lab.list("Pod", &format!("app={app}")).await?.into_iter();
            pods.find(|pod| pod["spec"]["nodeName"] == *self.name && is_ready(pod)).context("there is none")
        };
        self.lab.eventually(&format!("{app} runs on {}", self.name), find).await
    }

    /// What the manager has written, in words.
    pub(crate) fn steps(&self) -> Vec<&'static str> {
        self.tap.writes().iter().map(step).collect()
    }

    pub(crate) fn took(&self, expected: &[&str]) -> Result<()> {
        ensure!(self.steps() == expected, "the writes were {:?}", self.steps());
        Ok(())
    }
}

pub(crate) fn is_release(patch: &Value) -> bool {
    patch["metadata"]["annotations"].get(keys::MANAGER_CORDON) == Some(&Value::Null)
}

fn step(write: &Exchange) -> &'static str {
    let (labels, annotations) = (&write.body["metadata"]["labels"], &write.body["metadata"]["annotations"]);
    let pauses = |labels: &Value| labels.to_string().contains(deploy::PAUSED);
    let cordons = write.body["spec"].get("unschedulable").map(|value| value == true);
    match (annotations.get(keys::MANAGER_CORDON).map(Value::as_str), cordons) {
        _ if write.body["kind"] == "Eviction" => "evict",
        (Some(Some("false")), Some(true)) => "record and cordon",
        (Some(Some("true")), None) => "record",
        (Some(None), Some(false)) => "unrecord and uncordon",
        (Some(None), None) => "unrecord",
        (Some(_), _) | (_, Some(_)) => "a wrong cordon patch",
        _ if annotations[keys::SAFE_LOAD].is_string() => "ask",
        _ if annotations.get(keys::SAFE_LOAD).is_some() => "withdraw",
        _ if labels[deploy::DRIVER] == deploy::PRE_INSTALLED => "mark",
        _ if pauses(&labels[deploy::DRA_DRIVER]) => "pause DRA",
        _ if pauses(labels) => "pause",
        _ => "restore",
    }
}
