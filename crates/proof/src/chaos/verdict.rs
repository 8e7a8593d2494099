//! Judging a chaos run by what the API server shows.

use std::time::Duration;

use anyhow::{Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{DriverDeletion, is_ready};
use serde_json::Value;

use super::faults::text;
use super::{BLUE, Chaos};
use crate::{DEFAULT, TEAM, version_of};

/// Longer than the operator waits before it repeats a write whose effect it has not seen.
const QUIET: Duration = Duration::from_secs(6);

impl Chaos<'_> {
    /// Judges all that the monitor has recorded. Call it once for each monitor.
    pub(super) async fn judge_history(&mut self) -> Result<()> {
        let history = self.monitor.sync().await?;
        let (peak, limit) = &mut self.outcome.peak;
        *peak = history.peak_in_progress.max(*peak);
        ensure!(peak <= limit, "{peak} nodes upgraded at once, and the policies allow {limit}");
        let doubled = &history.nodes_with_two_drivers;
        ensure!(doubled.is_empty(), "these nodes had two drivers: {doubled:?}");

        let is_operators =
            |gone: &&DriverDeletion| !self.excused.contains(&gone.pod) && !self.excused.contains(&gone.node);
        let mut harmful = history.drivers_restarted_under_jobs();
        harmful.extend(&history.driver_image_changes);
        // A pod whose driver has not started serves no job, and its successor's driver-manager waits as it did.
        harmful.retain(|gone| !gone.pending);
        harmful
            .retain(|gone| is_operators(gone) && gone.gpu_pods.iter().any(|job| !self.excused.contains(job)));
        ensure!(harmful.is_empty(), "drivers were replaced or restarted under GPU pods: {harmful:#?}");
        self.outcome.replaced += history.driver_deletions.iter().filter(is_operators).count();
        Ok(())
    }

    /// A cordon that was lifted and set again would have a record that says so.
    pub(super) async fn expect_cordon(&mut self, name: &str) -> Result<()> {
        let node = self.lab.get("Node", name).await?;
        let records = [keys::OPERATOR_CORDON, keys::MANAGER_CORDON];
        let is_taken = records.iter().any(|key| node["metadata"]["annotations"][key] == "false");
        ensure!(
            node["spec"]["unschedulable"] == true && !is_taken,
            "an administrator's cordon was lifted: {node}"
        );
        self.outcome.cordons_kept += 1;
        Ok(())
    }

    pub(super) async fn converge(&self, version: &str) -> Result<()> {
        let patience = Duration::from_secs(90 + 10 * self.nodes.len() as u64);
        let check = || async {
            for name in [DEFAULT, BLUE] {
                let driver = self.lab.get("NVIDIADriver", name).await?;
                let status = &driver["status"];
                let is_current = status["observedGeneration"] == driver["metadata"]["generation"];
                ensure!(
                    is_current && status["state"] == "ready",
                    "{name}: {} {}",
                    status["conditions"],
                    status["blockers"]
                );
            }
            let pods = self.lab.driver_pods().await?;
            self.lab.worker_nodes().await?.iter().try_for_each(|node| expect_finished(node, &pods, version))
        };
        self.lab.eventually_within(patience, &format!("every node runs {version}"), check).await
    }

    pub(super) async fn expect_silence(&self) -> Result<()> {
        let stays_quiet = || async {
            let writes = || anyhow::Ok(self.lab.operator_requests()?.into_iter().filter(|it| it.is_write()));
            let before = writes()?.count();
            tokio::time::sleep(QUIET).await;
            let more: Vec<_> = writes()?.skip(before).map(|request| request.uri).collect();
            ensure!(before > 0 && more.is_empty(), "after {before} writes the operator wrote {more:?}");
            Ok(())
        };
        // The last Events and counts may still be on their way.
        self.lab.eventually("the operator has stopped writing", stays_quiet).await
    }
}

fn expect_finished(node: &Value, pods: &[Value], version: &str) -> Result<()> {
    let (name, labels) = (&node["metadata"]["name"], &node["metadata"]["labels"]);
    let pods: Vec<_> = pods.iter().filter(|pod| pod["spec"]["nodeName"] == *name).collect();
    let owner = labels[TEAM].as_str().unwrap_or(DEFAULT);
    let is_right = |pod: &Value| {
        is_ready(pod)
            && version_of(text(&pod["spec"]["containers"][0]["image"])) == version
            && pod["spec"]["nodeSelector"][keys::OWNER] == owner
    };
    ensure!(matches!(pods[..], [pod] if is_right(pod)), "{name} lacks a ready pod of {owner} at {version}");
    let traces = [keys::PROGRESS, keys::OPERATOR_CORDON, keys::MANAGER_CORDON, keys::SAFE_LOAD];
    let guards = keys::AUTOSCALER_GUARDS.map(|(key, _)| key);
    let is_clean = traces.iter().chain(&guards).all(|key| node["metadata"]["annotations"][key].is_null())
        && labels[keys::UPGRADE_STATE] == "upgrade-done"
        && !labels.to_string().contains(keys::deploy::PAUSED);
    ensure!(
        is_clean && node["spec"]["unschedulable"] != true,
        "{name} is not released: {} {}",
        node["metadata"],
        node["spec"]
    );
    Ok(())
}
