//! Stopping operands through their node labels.

use gpu_driver_model::Pod;
use gpu_driver_node::{NodePods, Start, after};
use tokio::time::Instant;
use tracing::info;

use super::Run;
use crate::Error;
use crate::operands::Operands;

impl Run<'_> {
    /// Stops one group after the other. With nothing to stop, it makes no request.
    pub(super) async fn stop_each<const N: usize>(&mut self, groups: [Operands<'_>; N]) -> Result<(), Error> {
        if groups.iter().all(Operands::is_empty) {
            return Ok(());
        }
        let mut pods = self.watch_pods(Start::Cached).await?;
        for operands in &groups {
            self.stop(operands, &mut pods).await?;
        }
        Ok(())
    }

    /// Pauses the labels and waits until the pods are gone.
    pub(super) async fn stop(&mut self, operands: &Operands<'_>, pods: &mut NodePods) -> Result<(), Error> {
        if operands.is_empty() {
            return Ok(());
        }
        self.node
            .edit(|node, patch| operands.pause(node, patch))
            .await
            .map_err(Error::during("pause operands"))?;

        let deadline = after(self.settings.timeouts.operands);
        let mut announced = false;
        loop {
            find_by_affinity(operands, pods).await?;
            let left: Vec<_> = pods.iter().filter(|pod| operands.is_awaited(pod)).map(Pod::path).collect();
            if left.is_empty() {
                return Ok(());
            }
            if Instant::now() >= deadline {
                return Err(Error::OperandsRemain(left));
            }
            if !std::mem::replace(&mut announced, true) {
                info!("waiting for paused pods to stop: {}", left.join(", "));
            }
            pods.changed(deadline).await.map_err(Error::during("watch the node's pods"))?;
        }
    }
}

/// Makes [`Operands::includes`] true also of pods whose DaemonSet selects by affinity.
pub(super) async fn find_by_affinity(operands: &Operands<'_>, pods: &mut NodePods) -> Result<(), Error> {
    let needs_no_lookup = |pod: &Pod| operands.is_empty() || operands.includes(pod);
    pods.read_affinities(needs_no_lookup)
        .await
        .map_err(Error::during("read the DaemonSets of the node's pods"))
}
