//! Getting workloads off the node, either by asking the operator or by cordoning and evicting here.

use std::collections::BTreeSet;

use gpu_driver_api::keys;
use gpu_driver_model::cordon::{self, Holder};
use gpu_driver_model::{Claims, Node, Pod};
use gpu_driver_node::{NodePods, Start};
use tracing::info;

use super::{Run, SLOT_REQUEST};
use crate::Error;
use crate::plan::{Remedy, is_operator_managed};

impl Run<'_> {
    /// Carries a remedy out, and returns a watch of the pods that are left.
    pub(super) async fn apply(&mut self, remedy: Remedy, mut pods: NodePods) -> Result<NodePods, Error> {
        if remedy == Remedy::AskForSlot {
            drop(pods);
            self.wait_for_slot().await?;
            return self.watch_pods(Start::Cached).await;
        }

        let settings = self.settings;
        let select = |pod: &Pod, claims: &Claims| remedy.removes(pod, claims, settings);
        // Checked before the cordon, or every restart of a run that cannot evict would cordon the node for
        // nothing.
        pods.screen(select, settings.drain_rules).await.map_err(Error::Drain)?;

        let cordoned = self.node.edit(|node, patch| cordon::cordon(node, Holder::Manager, patch)).await;
        cordoned.map_err(Error::during("cordon the node"))?;
        info!(
            "cordoned the node; evicting {}",
            if remedy == Remedy::Drain { "all pods" } else { "GPU pods" }
        );

        // List afresh: the API server's cache may lack a pod that was bound just before the cordon.
        pods = self.watch_pods(Start::Consistent).await?;
        let (rules, timeout) = (settings.drain_rules, settings.drain_timeout);
        let emptied = if remedy == Remedy::Drain {
            // A pod that comes later ignores the cordon, and so would its successor. It matters only with a GPU.
            let present: BTreeSet<_> = pods.iter().map(|pod| pod.uid.clone()).collect();
            let must_go = |pod: &Pod, claims: &Claims| {
                let has_gpu = Remedy::EvictGpuPods.removes(pod, claims, settings);
                select(pod, claims) && (has_gpu || present.contains(&pod.uid))
            };
            pods.drain(must_go, rules, timeout).await
        } else {
            pods.drain_protected_first(select, rules, timeout).await
        };
        emptied.map_err(Error::Drain)?;
        Ok(pods)
    }

    /// Asks the operator for a drain with an annotation, which it removes once the node is cordoned and its
    /// GPU pods are gone.
    async fn wait_for_slot(&mut self) -> Result<(), Error> {
        let is_asking =
            |node: &Node| node.annotations.get(keys::SAFE_LOAD).is_some_and(|value| !value.is_empty());
        let asked = self.node.edit(|node, patch| {
            if is_operator_managed(node) && !is_asking(node) {
                patch.annotate(node, keys::SAFE_LOAD, Some(SLOT_REQUEST));
            }
        });
        asked.await.map_err(Error::during("ask the operator for a slot"))?;
        info!("asked the operator to drain the node; waiting for an upgrade slot");

        let answered = self.node.wait_until(|node| !is_asking(node) || !is_operator_managed(node)).await;
        answered.map_err(Error::during("watch the node"))?;
        if is_operator_managed(self.node.node()) {
            info!("the operator has drained the node");
            Ok(())
        } else {
            info!("automatic upgrades were turned off; going on without the operator");
            self.restore_metadata().await
        }
    }
}
