//! One driver with nodes of its own, and holding a plan against what then happens to them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use gpu_driver_api::{Reason, keys};
use gpu_driver_lab::{Fault, History, Monitor, NodeSpec, Pods, WORKLOAD_NAMESPACE, condition};
use jiff::{Timestamp, ToSpan};
use serde_json::{Value, json};

use crate::fixture::{Fixture, items, text};

pub(crate) const OLD: &str = "580.105.08";
pub(crate) const NEW: &str = "595.91.07";

/// A daily window that opens `from` hours from now and closes `to` hours from now, in Kathmandu's time.
pub(crate) fn window(from: i64, to: i64) -> Result<Value> {
    let now = Timestamp::now().in_tz("Asia/Kathmandu")?;
    let [start, end] = [from, to].map(|hours| (&now + hours.hours()).strftime("%H:%M").to_string());
    Ok(json!([{"start": start, "end": end, "timeZone": "Asia/Kathmandu"}]))
}

/// Its nodes' names begin with its own, and its images are in a repository of that name.
pub(crate) struct Fleet<'a> {
    pub(crate) lab: &'a Fixture,
    pub(crate) name: &'a str,
    pub(crate) nodes: Vec<String>,
    kind: &'a str,
    monitor: Monitor<'a>,
}

/// What `plan` said of a fleet's nodes, and the pods that ran then.
pub(crate) struct Forecast {
    pub(crate) plan: Value,
    pub(crate) nodes: BTreeMap<String, Value>,
    jobs: BTreeSet<String>,
    /// The effects for which a node passes through the states that empty it.
    emptying_effects: Vec<&'static str>,
    /// Nodes that must end as planned, but may go in any wave.
    pub(crate) unordered: Vec<&'static str>,
}

impl Forecast {
    /// For new contents of a ConfigMap or Secret, a restart too makes sure that the node is empty.
    pub(crate) fn for_new_contents(mut self) -> Self {
        self.emptying_effects.push("restart");
        self
    }

    /// Its nodes, by wave. Other fleets' waves may lie between.
    pub(crate) fn waves(&self) -> Vec<Vec<&str>> {
        let own = |wave: usize| {
            items(&items(&self.plan["waves"])[wave]["nodes"])
                .iter()
                .map(text)
                .filter(|node| self.nodes.contains_key(*node))
        };
        let waves = (0..items(&self.plan["waves"]).len()).map(|wave| own(wave).collect::<Vec<_>>());
        waves.filter(|nodes| !nodes.is_empty()).collect()
    }

    /// The wave that a node is in.
    pub(crate) fn wave_of(&self, node: &str) -> &Value {
        let mut waves = items(&self.plan["waves"]).iter();
        waves.find(|wave| items(&wave["nodes"]).contains(&json!(node))).unwrap_or(&Value::Null)
    }
}

impl<'a> Fleet<'a> {
    /// `count` nodes that run [`OLD`] under an NVIDIADriver with this upgrade policy.
    pub(crate) async fn new(lab: &'a Fixture, name: &'a str, count: usize, policy: Value) -> Result<Self> {
        Self::of(lab, name, NodeSpec::new(name).times(count), json!({"upgradePolicy": policy})).await
    }

    pub(crate) async fn of(
        lab: &'a Fixture,
        name: &'a str,
        nodes: Vec<NodeSpec>,
        mut spec: Value,
    ) -> Result<Self> {
        let nodes = lab.add_nodes(nodes.into_iter().map(|node| node.label("fleet", name))).await?;
        spec["nodeSelector"] = json!({"fleet": name});
        (spec["repository"], spec["image"], spec["version"]) =
            (json!(format!("registry.example/{name}")), json!("driver"), json!(OLD));
        lab.create(manifest("NVIDIADriver", name, spec)).await?;
        Self::existing(lab, "NVIDIADriver", name, nodes).await
    }

    /// Waits until a resource has installed its driver on these nodes.
    pub(crate) async fn existing(
        lab: &'a Fixture,
        kind: &'a str,
        name: &'a str,
        nodes: Vec<String>,
    ) -> Result<Self> {
        let fleet = Self { lab, name, nodes, kind, monitor: lab.monitor().await? };
        fleet
            .becomes("has installed its driver", |status| {
                status["state"] == "ready"
                    && status["nodes"]["ready"] == fleet.nodes.len()
                    && status["rollout"]["phase"] == "Complete"
            })
            .await?;
        Ok(fleet)
    }

    /// What the images of one version, and no other fleet's, contain.
    pub(crate) fn image(&self, version: &str) -> String {
        format!("/{}/driver:{version}", self.name)
    }

    /// Keeps nodes in flight: pods of the new driver do not become ready.
    pub(crate) fn stall(&self) -> Fault {
        self.lab.hold_unready(Pods::drivers().image(&self.image(NEW)))
    }

    fn nested(&self, driver: Value) -> Value {
        if self.kind == "ClusterPolicy" { json!({"driver": driver}) } else { driver }
    }

    pub(crate) async fn edit(&self, spec: Value) -> Result<()> {
        self.lab.patch(self.kind, self.name, json!({"spec": self.nested(spec)})).await.map(drop)
    }

    pub(crate) fn manifest(&self, spec: Value) -> String {
        manifest(self.kind, self.name, self.nested(spec)).to_string()
    }

    pub(crate) async fn forecast(&self, manifest: &str) -> Result<Forecast> {
        let plan = self.lab.plan(manifest, &["-o", "json"]).await?.json()?;
        let named = items(&plan["nodes"]).iter().map(|node| (text(&node["name"]).to_owned(), node.clone()));
        let nodes: BTreeMap<_, _> = named.filter(|(name, _)| self.nodes.contains(name)).collect();
        ensure!(nodes.len() == self.nodes.len(), "the plan leaves out nodes of {}: {plan}", self.name);
        Ok(Forecast {
            plan,
            nodes,
            jobs: self.jobs().await?,
            emptying_effects: vec!["drain", "move", "remove"],
            unordered: Vec::new(),
        })
    }

    /// Plans a change of the spec, and then makes it.
    pub(crate) async fn change(&self, spec: Value) -> Result<Forecast> {
        let forecast = self.forecast(&self.manifest(spec.clone())).await?;
        self.edit(spec).await.map(|()| forecast)
    }

    pub(crate) async fn upgrade(&self) -> Result<Forecast> {
        self.change(json!({"version": NEW})).await
    }

    pub(crate) async fn resource(&self) -> Result<Value> {
        self.lab.get(self.kind, self.name).await
    }

    /// Waits for a status that answers the present spec and is as `holds` wants it.
    pub(crate) async fn becomes(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Result<Value> {
        self.lab
            .eventually(&format!("{} {what}", self.name), || async {
                let mut resource = self.resource().await?;
                let mut status = resource["status"].take();
                status.pointer_mut("/rollout/lastReady/pod").map(Value::take);
                let is_current = status["observedGeneration"] == resource["metadata"]["generation"];
                ensure!(is_current && holds(&status), "its status is {status}");
                Ok(status)
            })
            .await
    }

    pub(crate) async fn reaches(&self, phase: &str) -> Result<Value> {
        self.becomes(&format!("is {phase}"), |status| status["rollout"]["phase"] == phase).await
    }

    /// Waits until status gives this reason for a node, checks that `explain` agrees, and returns the
    /// message in status.
    pub(crate) async fn waits(&self, node: &str, reason: Reason) -> Result<String> {
        let blocker = |status: &Value| {
            let mut blockers = items(&status["blockers"]).iter();
            let blocker =
                blockers.find(|blocker| blocker["node"] == node && blocker["reason"] == reason.as_str());
            blocker.map(|blocker| text(&blocker["message"]).to_owned())
        };
        let status = self
            .becomes(&format!("says that {node} waits for {reason}"), |status| blocker(status).is_some())
            .await?;
        self.explains(node, reason).await?;
        blocker(&status).context("no blocker")
    }

    pub(crate) async fn explains(&self, node: &str, reason: Reason) -> Result<Value> {
        self.lab
            .eventually(&format!("explain gives {reason} for {node}"), || async {
                let explanation = self.lab.explain(node).await?;
                let wait = &explanation["waitsFor"];
                ensure!(
                    wait["reason"] == reason.as_str() && wait["advice"] == reason.advice(),
                    "{explanation}"
                );
                Ok(explanation)
            })
            .await
    }

    pub(crate) async fn progress_is(&self, reason: Reason) -> Result<Value> {
        let holds = |status: &Value| {
            condition(&json!({"status": status}), "Progressing")["reason"] == reason.as_str()
        };
        self.becomes(&format!("has the Progressing reason {reason}"), holds).await
    }

    /// Waits until every node runs this version and none is in an upgrade.
    pub(crate) async fn settles_on(&self, version: &str) -> Result<()> {
        for node in &self.nodes {
            self.node_runs(node, version).await?;
        }
        Ok(())
    }

    pub(crate) async fn node_runs(&self, node: &str, version: &str) -> Result<()> {
        let check = || async {
            let pod = self.lab.driver_pod(node).await?;
            let image = text(&pod["spec"]["containers"][0]["image"]);
            ensure!(
                image.contains(version) && gpu_driver_lab::is_ready(&pod),
                "it has {image}: {}",
                pod["status"]
            );
            let labels = &self.lab.get("Node", node).await?["metadata"]["labels"];
            ensure!(labels[keys::UPGRADE_STATE] == "upgrade-done", "it is {}", labels[keys::UPGRADE_STATE]);
            Ok(())
        };
        self.lab.eventually(&format!("{node} runs {version}"), check).await
    }

    /// What has happened to its nodes.
    pub(crate) async fn history(&self) -> Result<History> {
        let mut history = self.monitor.sync().await?;
        history.ever_cordoned.retain(|node| self.nodes.contains(node));
        history.driver_deletions.retain(|deletion| self.nodes.contains(&deletion.node));
        let unsafe_deletions = history.drivers_replaced_under_jobs();
        ensure!(unsafe_deletions.is_empty(), "drivers were replaced under jobs: {unsafe_deletions:?}");
        Ok(history)
    }

    /// Checks that these nodes, and no others, have been cordoned or have lost a driver pod.
    pub(crate) async fn has_touched_only(&self, expected: &[&str]) -> Result<()> {
        let history = self.history().await?;
        let restarted = history.driver_deletions.iter().map(|deletion| &deletion.node);
        let touched: BTreeSet<_> =
            history.ever_cordoned.iter().chain(restarted).map(String::as_str).collect();
        ensure!(touched == expected.iter().copied().collect(), "touched {touched:?}, not {expected:?}");
        Ok(())
    }

    /// The workload pods that are on its nodes, finished ones too.
    pub(crate) async fn jobs(&self) -> Result<BTreeSet<String>> {
        let own = |pod: &&Value| {
            pod["metadata"]["namespace"] == WORKLOAD_NAMESPACE
                && self.nodes.iter().any(|node| pod["spec"]["nodeName"] == *node)
        };
        let pods = self.lab.list("Pod", "").await?;
        Ok(pods
            .iter()
            .filter(own)
            .map(|pod| format!("{WORKLOAD_NAMESPACE}/{}", text(&pod["metadata"]["name"])))
            .collect())
    }

    /// Waits for the end that a plan foretold, and checks that the way there was the one foretold too.
    pub(crate) async fn follows(&self, forecast: &Forecast) -> Result<()> {
        for (name, planned) in &forecast.nodes {
            let arrived = || async {
                let (pod, node) =
                    (self.lab.driver_pod(name).await.unwrap_or_default(), self.lab.get("Node", name).await?);
                let (image, state) = (
                    &pod["spec"]["containers"][0]["image"],
                    &node["metadata"]["labels"][keys::UPGRADE_STATE],
                );
                let at_rest = !planned["blockedBy"].is_null() || state.is_null() || state == "upgrade-done";
                ensure!(
                    *image == planned["imageAfter"] && at_rest,
                    "it is {state} with {image}; planned: {planned}"
                );
                let replaced =
                    self.history().await?.driver_deletions.iter().any(|deletion| deletion.node == *name);
                let to_replace = ["drain", "restart", "move", "remove"].contains(&text(&planned["effect"]));
                ensure!(replaced == to_replace, "its driver was replaced: {replaced}; planned: {planned}");
                Ok(())
            };
            self.lab.eventually(&format!("{name} ends as planned"), arrived).await?;
            if let Some(reason) = Reason::parse(text(&planned["blockedBy"]["reason"])) {
                self.explains(name, reason).await?;
            }
        }

        let history = self.history().await?;
        let is_ordered =
            |node: &&str| forecast.nodes.contains_key(*node) && !forecast.unordered.contains(node);
        let mut cordoned = history.ever_cordoned.iter().map(String::as_str).filter(is_ordered);
        for mut wave in forecast.waves() {
            wave.retain(is_ordered);
            let actual: BTreeSet<_> = cordoned.by_ref().take(wave.len()).collect();
            ensure!(
                actual == wave.iter().copied().collect(),
                "cordoned {:?}, planned {:?}",
                history.ever_cordoned,
                forecast.waves()
            );
        }
        ensure!(
            cordoned.next().is_none(),
            "cordoned {:?}, planned {:?}",
            history.ever_cordoned,
            forecast.waves()
        );
        for (name, planned) in forecast.nodes.iter().filter(|(_, planned)| planned["blockedBy"].is_null()) {
            let emptied = history.states[name]
                .iter()
                .any(|state| ["pod-deletion-required", "wait-for-jobs-required"].contains(&state.as_str()));
            ensure!(
                emptied == forecast.emptying_effects.contains(&text(&planned["effect"])),
                "{name} went through {:?}; planned: {planned}",
                history.states[name]
            );
        }
        let left = self.jobs().await?;
        let evicted: BTreeSet<_> = forecast.jobs.difference(&left).map(String::as_str).collect();
        let own = items(&forecast.plan["nodes"])
            .iter()
            .filter(|node| self.nodes.iter().any(|name| node["name"] == *name));
        let planned: BTreeSet<_> = own.flat_map(|node| items(&node["evicts"])).map(text).collect();
        ensure!(evicted == planned, "evicted {evicted:?}, planned {planned:?}");
        Ok(())
    }
}

fn manifest(kind: &str, name: &str, spec: Value) -> Value {
    let version = if kind == "ClusterPolicy" { "nvidia.com/v1" } else { "nvidia.com/v1alpha1" };
    json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}
