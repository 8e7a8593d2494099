//! Noting on a node what its upgrade does to it, for the [trail](crate::trail).

use gpu_driver_api::UpgradeState;
use gpu_driver_model::{Pod, eviction};

use super::state::NodeUpgrade;
use crate::progress::Progress;
use crate::trail;

/// More than a kubelet runs by default. It bounds the record if pods keep coming back.
const MOST_EVICTED: usize = 256;

impl NodeUpgrade<'_, '_> {
    /// The record to write for `state`. Pods are noted before their eviction, in a patch that is made anyway.
    pub(super) fn progress_for(&self, state: UpgradeState) -> Progress {
        let mut progress = self.progress.clone();
        if !self.member.standing.is_admitted() {
            progress.from = self.member.version.into();
        }
        let is_new_state = state != self.state;
        match state {
            UpgradeState::PodDeletionRequired => note(self.cx.device_pods(self.member), &mut progress),
            UpgradeState::DrainRequired if is_new_state => note(self.drained_pods(), &mut progress),
            // What is still running has been spared. If it ends by itself from now on, that is no eviction.
            UpgradeState::Failed if is_new_state => progress.evicted = trail::evicted(self.member),
            _ => {}
        }
        progress
    }

    fn drained_pods(&self) -> impl Iterator<Item = &Pod> {
        let (drain, skip_label) = (self.cx.policy.drain.as_ref(), &self.cx.keys().drain_skip);
        self.member.pods.iter().filter(move |pod| {
            drain.is_some_and(|drain| eviction::is_drained_unless(pod, &drain.selector, skip_label))
        })
    }
}

fn note<'a>(pods: impl Iterator<Item = &'a Pod>, progress: &mut Progress) {
    for path in pods.filter(|pod| !pod.terminating).map(Pod::path) {
        if progress.evicted.len() < MOST_EVICTED && !progress.evicted.contains(&path) {
            progress.evicted.push(path);
        }
    }
}
