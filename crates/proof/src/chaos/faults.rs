//! The faults, and how each is undone.

use std::time::Duration;

use anyhow::Result;
use gpu_driver_api::keys::{self, nfd};
use gpu_driver_lab::{Admission, GpuJob, WORKLOAD_NAMESPACE, is_ready, status_code};
use serde_json::{Map, Value, json};

use super::{BLUE, Chaos, node_spec, start_operator};
use crate::{CRASHING, DEFAULT, MISSING, NEW, OLD, TEAM};

pub(super) enum Remedy {
    Thaw,
    Uncordon(String),
    Ready(String),
    Relabel(String, Value),
    Edit(&'static str, Value),
    /// The kind and name of something that blocks evictions.
    Delete(&'static str, String),
    Lift(Admission),
    ResumeWatches(&'static str),
}

/// The kind of fault, and what it was done to.
pub(super) type Injected = (&'static str, String);

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn is_held(node: &Value) -> bool {
    !["", "upgrade-required", "upgrade-done"]
        .contains(&text(&node["metadata"]["labels"][keys::UPGRADE_STATE]))
}

/// Turns a conflict or a missing object into `false`.
fn went_through<T>(result: Result<T>) -> Result<bool> {
    match result {
        Err(error) if matches!(status_code(&error), Some(404 | 409)) => Ok(false),
        other => other.map(|_| true),
    }
}

impl Chaos<'_> {
    /// Rolls the dice until they name a fault that makes sense now.
    pub(super) async fn inject(&mut self) -> Result<Injected> {
        loop {
            self.serial += 1;
            let injected = match self.random.u8(..10) {
                0 => Some(self.upset_control_plane().await?),
                1 | 2 => Some(self.upset_driver().await?),
                3 => Some(self.upset_surroundings().await?),
                _ => self.upset_node().await?,
            };
            if let Some(injected) = injected {
                return Ok(injected);
            }
        }
    }

    fn later(&mut self, remedy: Remedy) {
        self.remedies.push((self.random.usize(2..7), remedy));
    }

    /// For a fault that the operator may take seconds to meet.
    pub(super) fn much_later(&mut self, remedy: Remedy) {
        self.remedies.push((self.random.usize(5..25), remedy));
    }

    /// Undoes the faults whose time is up once `passed` more have been injected.
    pub(super) async fn mend(&mut self, passed: usize) -> Result<()> {
        self.remedies.iter_mut().for_each(|(left, _)| *left = left.saturating_sub(passed));
        let due: Vec<_> = self.remedies.extract_if(.., |(left, _)| *left == 0).collect();
        for (_, remedy) in due {
            match remedy {
                Remedy::Thaw => self.operator.thaw(),
                Remedy::Uncordon(node) => {
                    self.expect_cordon(&node).await?;
                    self.lab.set_cordoned(&node, false).await?;
                }
                Remedy::Ready(node) => self.lab.set_ready(&node, true).await?,
                Remedy::Relabel(node, labels) => self.lab.label_node(&node, labels).await?,
                Remedy::Edit(driver, spec) => self.edit_driver(driver, spec).await?,
                Remedy::Delete(kind, name) => _ = went_through(self.lab.delete(kind, &name).await)?,
                Remedy::Lift(admission) => self.lab.lift(admission).await?,
                Remedy::ResumeWatches(resource) => self.proxy.resume_watches(resource),
            }
        }
        Ok(())
    }

    async fn upset_control_plane(&mut self) -> Result<Injected> {
        let kind = match self.random.u8(..16) {
            0..6 => {
                self.operator.kill().await;
                self.operator = start_operator(self.lab, &self.proxy).await?;
                "operator killed"
            }
            6..11 => {
                self.operator.freeze();
                self.later(Remedy::Thaw);
                "operator frozen"
            }
            11..15 => {
                self.lab.freeze_api_server();
                tokio::time::sleep(Duration::from_millis(self.random.u64(500..3000))).await;
                self.lab.thaw_api_server();
                "API server hung"
            }
            _ => {
                // A watch that has to list again cannot tell the order of what it missed.
                self.judge_history().await?;
                self.lab.restart_api_server().await?;
                self.monitor = self.lab.monitor().await?;
                "API server restarted"
            }
        };
        Ok((kind, String::new()))
    }

    async fn upset_driver(&mut self) -> Result<Injected> {
        let driver = if self.random.u8(..4) == 0 { BLUE } else { DEFAULT };
        let good = json!({"version": if self.random.bool() { OLD } else { NEW }});
        let policy = |field: &str, on: bool| json!({"upgradePolicy": {field: on}});
        let (kind, change, undo) = match self.random.u8(..8) {
            0..4 => ("version changed or reverted", good, None),
            4 => ("version that crashes", json!({"version": CRASHING}), Some(good)),
            5 => ("version that cannot be pulled", json!({"version": MISSING}), Some(good)),
            6 => ("rollout paused", policy("paused", true), Some(policy("paused", false))),
            _ => (
                "automatic upgrades turned off",
                policy("autoUpgrade", false),
                Some(policy("autoUpgrade", true)),
            ),
        };
        self.edit_driver(driver, change.clone()).await?;
        undo.into_iter().for_each(|undo| self.later(Remedy::Edit(driver, undo)));
        Ok((kind, format!("{driver} {change}")))
    }

    /// A node with no fault in force. Half of the time it is one in mid-upgrade, if there is any.
    async fn victim(&mut self) -> Result<Option<Value>> {
        let mut nodes = self.lab.worker_nodes().await?;
        nodes.retain(|node| {
            let is_for = |(_, remedy): &(usize, Remedy)| {
                matches!(remedy, Remedy::Uncordon(name) | Remedy::Ready(name) | Remedy::Relabel(name, _) if node["metadata"]["name"] == *name)
            };
            !self.remedies.iter().any(is_for)
        });
        if self.random.bool() && nodes.iter().any(is_held) {
            nodes.retain(is_held);
        }
        Ok(self.random.choice(nodes))
    }

    /// Patches a node unless it has changed, so that the run knows what state the fault met.
    async fn patch_unchanged(&self, node: &Value, mut patch: Value) -> Result<bool> {
        patch["metadata"]["resourceVersion"] = node["metadata"]["resourceVersion"].clone();
        went_through(self.lab.patch("Node", text(&node["metadata"]["name"]), patch).await)
    }

    async fn upset_node(&mut self) -> Result<Option<Injected>> {
        let Some(node) = self.victim().await? else { return Ok(None) };
        let (lab, name) = (self.lab, text(&node["metadata"]["name"]).to_owned());
        let (labels, annotations) = (&node["metadata"]["labels"], &node["metadata"]["annotations"]);
        let cordoned = node["spec"]["unschedulable"] == true;
        let has_record =
            [keys::OPERATOR_CORDON, keys::MANAGER_CORDON].iter().any(|key| !annotations[key].is_null());
        let driver_pod = lab.driver_pod(&name).await.unwrap_or_default();
        let in_service = !cordoned && !has_record && !is_held(&node) && is_ready(&driver_pod);
        let kind = match self.random.u8(..14) {
            0 | 1 if in_service || (cordoned && annotations[keys::OPERATOR_CORDON] == "false") => {
                let claim = json!({"metadata": {"annotations": {keys::OPERATOR_CORDON: "true"}}});
                let patch = if cordoned { claim } else { json!({"spec": {"unschedulable": true}}) };
                if !self.patch_unchanged(&node, patch).await? {
                    return Ok(None);
                }
                self.later(Remedy::Uncordon(name.clone()));
                if cordoned { "cordon claimed" } else { "node cordoned" }
            }
            2 if cordoned => {
                lab.set_cordoned(&name, false).await?;
                "node uncordoned in mid-upgrade"
            }
            3 => {
                lab.set_ready(&name, false).await?;
                self.later(Remedy::Ready(name.clone()));
                "node not ready"
            }
            4 => {
                lab.reboot(self.nodes[&name].clone().kernel(&format!("6.8.0-{}-generic", self.serial)))
                    .await?;
                "node rebooted into a new kernel"
            }
            5 if self.nodes.len() > 4 && self.random.bool() => {
                lab.remove_node(&name).await?;
                self.nodes.remove(&name);
                self.excused.insert(name.clone());
                "node deleted"
            }
            6 if self.random.bool() => {
                let spec = node_spec(self.serial);
                lab.add_node(spec.clone()).await?;
                self.nodes.insert(spec.name().into(), spec.clone());
                return Ok(Some(("node joined", spec.name().into())));
            }
            7 if labels[keys::GPU_PRESENT] == "true" => {
                let mut discovered = labels.as_object().cloned().unwrap_or_default();
                discovered.retain(|key, _| key.starts_with(nfd::PREFIX));
                let gone: Map<_, _> = discovered.keys().map(|key| (key.clone(), Value::Null)).collect();
                lab.label_node(&name, gone.into()).await?;
                self.later(Remedy::Relabel(name.clone(), discovered.into()));
                "discovery labels vanished"
            }
            8 if !driver_pod.is_null() => {
                let pod = text(&driver_pod["metadata"]["name"]);
                self.excused.insert(pod.into());
                went_through(lab.delete("Pod", pod).await)?;
                "driver pod deleted"
            }
            // A node that changed hands in mid-upgrade would take its slot with it, and blur the budgets.
            9 | 10 if in_service => {
                let team = labels[TEAM].is_null().then_some(BLUE);
                if !self.patch_unchanged(&node, json!({"metadata": {"labels": {TEAM: team}}})).await? {
                    return Ok(None);
                }
                "node moved to another driver"
            }
            11..14 if in_service => self.start_job(&node).await?,
            _ => return Ok(None),
        };
        Ok(Some((kind, name)))
    }

    async fn start_job(&mut self, node: &Value) -> Result<&'static str> {
        let (node_name, name) = (text(&node["metadata"]["name"]), format!("job-{}", self.serial));
        let (job, path) =
            (GpuJob::on(node_name).named(&name).label("job", &name), format!("{WORKLOAD_NAMESPACE}/{name}"));
        let (kind, job) = match self.random.u8(..4) {
            0 => {
                self.later(Remedy::Delete("Pod", path));
                ("job without a controller", job.bare())
            }
            1 => {
                self.lab
                    .create(json!({
                        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget",
                        "metadata": {"name": name, "namespace": WORKLOAD_NAMESPACE},
                        "spec": {"minAvailable": 1, "selector": {"matchLabels": {"job": name}}},
                    }))
                    .await?;
                self.later(Remedy::Delete("PodDisruptionBudget", path));
                ("job under a disruption budget", job)
            }
            _ => ("job started", job),
        };
        self.lab.run_job(job).await?;
        // Binding by name ignores cordons, so the job counts only if none can have come first.
        let now = self.lab.get("Node", node_name).await?;
        if now["metadata"]["resourceVersion"] != node["metadata"]["resourceVersion"] {
            self.excused.insert(name);
        }
        Ok(kind)
    }
}
