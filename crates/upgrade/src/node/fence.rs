//! Making sure that every pod on a cordoned node has been seen, before the node counts as empty.
//!
//! Nodes and pods come from separate watches, so a pod that was bound just before the cordon may not be
//! known yet. After the cordon, the planner therefore asks its caller for a *fence*: proof that the pod
//! watch has caught up. See [`Action::Fence`].

use gpu_driver_api::Reason;
use gpu_driver_model::Pod;

use super::state::NodeUpgrade;
use crate::next::Next;
use crate::outcome::Action;

impl<'a> NodeUpgrade<'_, 'a> {
    /// The next step towards a node that is known to have no jobs, or `None` once it is.
    pub(super) fn empty_behind_fence(&mut self) -> Option<Next<'a>> {
        match self.unfenced_driver_pod() {
            Some(pod) if self.member.passed_fence != self.progress.fence => Some(self.await_fence(pod)),
            _ => self.remove_jobs(),
        }
    }

    /// The driver pod, unless it shows the fence of the present cordon. A pod that was not read as a driver
    /// pod can never show it, so its node waits: going on could take the driver from under an unseen job.
    fn unfenced_driver_pod(&self) -> Option<&'a Pod> {
        // A task takes the node from its jobs whether or not it has a driver pod.
        let any_other = || self.member.pods.first().filter(|_| self.member.has_tasks());
        let pod = self.member.live_pod().or_else(any_other)?;
        let is_fenced = pod.driver.as_ref().is_some_and(|driver| driver.fence == self.progress.fence);
        (!is_fenced).then_some(pod)
    }

    fn await_fence(&mut self, pod: &'a Pod) -> Next<'a> {
        let detail = match pod.driver.is_some() || self.member.has_tasks() {
            true => "checking that every pod on the node is known".into(),
            false => format!(
                "pod {} was not read as a driver pod, so its fence cannot be seen; read it with \
                 Profile::read_pod, under a profile that selects it",
                pod.name
            ),
        };
        let write_fence = Action::Fence(pod, self.progress.fence.clone());
        let next = Next::wait_with(Reason::Evicting, detail).doing(write_fence);
        // Only the caller's view is in doubt, which is no failure of the node.
        self.fail_after(None, self.progress.failure.unwrap_or(Reason::EvictionTimedOut), next)
    }
}
