//! The full uninstall. Workloads go first, then operands, then the DRA plugin, then the modules.
//!
//! Every wait that may be long (for a slot, for a disruption budget) happens while operands still run.

use gpu_driver_model::Pod;
use gpu_driver_model::operands::restore;
use gpu_driver_node::{NodePods, Start, after};
use tokio::time::Instant;
use tracing::warn;

use super::{Run, kernel, pause};
use crate::Error;
use crate::blockers::{Usage, claim_holders, may_be_held_only_by_itself};
use crate::operands::{Operands, is_dra_node};
use crate::plan::Remedy;

impl Run<'_> {
    pub(super) async fn unload_driver(&mut self) -> Result<(), Error> {
        let mut pods = self.watch_pods(Start::Cached).await?;
        let mut tried = Vec::new();
        loop {
            let remedies = self.untried(&tried);
            let remedy = match remedies.first() {
                // GPU pods are evicted even if they have no device open now: they have the old driver's
                // libraries mounted.
                Some(Remedy::EvictGpuPods) => {
                    self.expect_no_blockers_after(&remedies, &mut pods).await?;
                    Remedy::EvictGpuPods
                }
                next => match (self.try_unload(next == Some(&Remedy::AskForSlot), &mut pods).await, next) {
                    (Err(Error::Busy(blockers)), Some(remedy)) => {
                        warn!("the driver is in use: {}", blockers.join("; "));
                        self.node.edit(restore).await.map_err(Error::during("resume operands"))?;
                        if *remedy == Remedy::Drain {
                            self.expect_no_blockers_after(&remedies, &mut pods).await?;
                        }
                        *remedy
                    }
                    (result, _) => return result,
                },
            };
            tried.push(remedy);
            pods = match self.apply(remedy, pods).await {
                Err(error @ Error::Drain(_)) if self.untried(&tried).contains(&Remedy::Drain) => {
                    let mut pods = self.watch_pods(Start::Cached).await?;
                    pods.read_claims().await.map_err(Error::during("read resource claims"))?;
                    // A drain that leaves a GPU pod behind would evict the others for nothing.
                    if self.drain_would_leave_a_gpu_pod(&pods) {
                        return Err(error);
                    }
                    warn!("{error}; trying a full drain");
                    tried.push(Remedy::Drain);
                    self.apply(Remedy::Drain, pods).await?
                }
                result => result?,
            };
        }
    }

    fn drain_would_leave_a_gpu_pod(&self, pods: &NodePods) -> bool {
        let removes = |remedy: Remedy, pod| remedy.removes(pod, pods.claims(), self.settings);
        pods.iter().any(|pod| removes(Remedy::EvictGpuPods, pod) && !removes(Remedy::Drain, pod))
    }

    fn untried(&self, tried: &[Remedy]) -> Vec<Remedy> {
        let mut remedies = Remedy::available(self.node.node(), self.settings);
        remedies.retain(|remedy| !tried.contains(remedy));
        remedies
    }

    /// Stops the operands and unloads the modules, or none of them if any is in use. With `refuse_if_jobs`,
    /// any GPU pod on the node makes it fail, even one that has no device open.
    async fn try_unload(&mut self, refuse_if_jobs: bool, pods: &mut NodePods) -> Result<(), Error> {
        if refuse_if_jobs {
            self.expect_no_jobs(pods).await?;
        }
        self.expect_no_blockers_after(&[], pods).await?;

        self.stop(&Operands::ordinary(self.node.node(), self.settings), pods).await?;
        if is_dra_node(self.node.node()) {
            let users = &self.settings.driver_users;
            let holders =
                |pods: &NodePods| Ok(claim_holders(&all(pods), pods.claims(), |pod| users.restarts(pod)));
            self.wait_until_none(pods, holders).await?;
        }
        self.stop(&Operands::dra_plugin(self.node.node(), self.settings), pods).await?;

        let (host, deadline) = (self.host, after(self.settings.timeouts.holders));
        let last_try = after(self.settings.timeouts.operands);
        loop {
            self.evict_daemon_set_pods(pods).await?;
            match self.wait_until_none(pods, |pods| Ok(Usage::of(host)?.describe(&all(pods)))).await {
                Err(Error::Busy(uses)) if may_be_held_only_by_itself(host)? => {
                    warn!("{}, but no process holds a device; trying to unload", uses.join("; "));
                }
                // The successor of an evicted pod has opened a device already.
                Err(Error::Busy(_)) if self.is_held_by_daemon_set_pod(pods)? && Instant::now() < last_try => {
                    continue;
                }
                result => result?,
            }
            if refuse_if_jobs {
                // The node is not cordoned, so a job may have come while the operands were stopping.
                self.expect_no_jobs(pods).await?;
            }
            match kernel::unload_modules(host).await {
                // Something opened a device between the check and the unload.
                Err(error @ gpu_driver_host::Error::ModuleBusy(_)) if Instant::now() >= deadline => {
                    return Err(Error::Busy(vec![error.to_string()]));
                }
                Err(gpu_driver_host::Error::ModuleBusy(_)) => tokio::time::sleep(kernel::POLL).await,
                result => return Ok(result?),
            }
        }
    }

    async fn expect_no_jobs(&mut self, pods: &mut NodePods) -> Result<(), Error> {
        pods.read_claims().await.map_err(Error::during("read resource claims"))?;
        let is_job =
            |pod: &&Pod| !pod.terminating && Remedy::AskForSlot.removes(pod, pods.claims(), self.settings);
        let mut jobs: Vec<_> =
            pods.iter().filter(is_job).map(|pod| format!("pod {} has a GPU", pod.path())).collect();
        if jobs.is_empty() {
            return Ok(());
        }
        jobs.extend(Usage::of(self.host)?.describe(&all(pods)));
        Err(Error::Busy(jobs))
    }

    /// Fails if something would still hold the driver after `remedies` and after pausing the operands. This
    /// is checked beforehand so that a run which cannot succeed evicts nothing, however often the kubelet
    /// repeats it.
    async fn expect_no_blockers_after(
        &mut self,
        remedies: &[Remedy],
        pods: &mut NodePods,
    ) -> Result<(), Error> {
        let (host, settings, dra) = (self.host, self.settings, is_dra_node(self.node.node()));
        let operands = Operands::all(self.node.node(), settings);
        pause::find_by_affinity(&operands, pods).await?;
        let remaining = |pods: &NodePods| {
            let is_removed =
                |pod: &Pod| remedies.iter().any(|remedy| remedy.removes(pod, pods.claims(), settings));
            let will_go = |pod: &Pod| {
                let is_stopped = operands.includes(pod) || settings.driver_users.restarts(pod);
                let goes_with_its_users = pod.is_placeholder() && !remedies.is_empty();
                pod.terminating || is_stopped || is_removed(pod) || goes_with_its_users
            };
            let mut blockers = Usage::of(host)?.remaining_after(&all(pods), will_go);
            if dra {
                blockers.extend(claim_holders(&all(pods), pods.claims(), will_go));
            }
            Ok(blockers)
        };
        self.wait_until_none(pods, remaining).await
    }

    /// Waits a short while for `blockers` to name nothing, and fails with what it still names.
    async fn wait_until_none(
        &mut self,
        pods: &mut NodePods,
        blockers: impl Fn(&NodePods) -> Result<Vec<String>, Error>,
    ) -> Result<(), Error> {
        let deadline = after(self.settings.timeouts.holders);
        loop {
            pods.read_claims().await.map_err(Error::during("read resource claims"))?;
            let blockers = blockers(pods)?;
            if blockers.is_empty() {
                return Ok(());
            }
            if Instant::now() >= deadline {
                return Err(Error::Busy(blockers));
            }
            pods.changed(after(kernel::POLL)).await.map_err(Error::during("watch the node's pods"))?;
        }
    }
}

fn all(pods: &NodePods) -> Vec<&Pod> {
    pods.iter().collect()
}
