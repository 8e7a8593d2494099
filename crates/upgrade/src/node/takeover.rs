//! Continuing the upgrade of a node that has a state label but no progress record, as NVIDIA's operator
//! leaves it, or whose record cannot be read.

use gpu_driver_api::{Reason, UpgradeState, keys};
use gpu_driver_model::NodePatch;
use jiff::Timestamp;

use super::state::NodeUpgrade;
use crate::cordon;
use crate::next::Next;

impl<'a> NodeUpgrade<'_, 'a> {
    /// Writes the missing record. The node keeps its state, and a deadline that has begun keeps running.
    pub(super) fn take_over(mut self) -> Next<'a> {
        self.progress.since = self.state_began().unwrap_or(self.cx.now);
        self.progress.started = Some(self.cx.now);
        if self.state == UpgradeState::Failed {
            self.progress.failure = Some(self.likely_failure());
            self.progress.retry = self.cx.fleet.release.retry.map(Into::into);
        }
        cordon::recover_guards(self.cx.profile(), self.member.node, &mut self.progress);
        let mut patch = NodePatch::default();
        cordon::clear_predecessor(self.cx.profile(), self.member.node, &mut patch);
        self.record(self.state, &mut patch);
        Next::wait_with(Reason::Restarting, "continuing an upgrade that was under way").patching(patch)
    }

    /// When the node entered its state, for the two states in which NVIDIA's operator notes that.
    fn state_began(&self) -> Option<Timestamp> {
        let key = match self.state {
            _ if !self.cx.profile().is_nvidia() => return None,
            UpgradeState::WaitForJobsRequired => keys::REFERENCE_WAIT_START,
            UpgradeState::ValidationRequired => keys::REFERENCE_VALIDATION_START,
            _ => return None,
        };
        let unix_seconds = self.member.node.annotations.get(key)?.parse().ok()?;
        Timestamp::from_second(unix_seconds).ok()
    }

    /// The cause was not recorded. A driver pod that is still ready suggests that the node was never emptied.
    fn likely_failure(&self) -> Reason {
        if self.member.has_ready_pod() { Reason::EvictionTimedOut } else { Reason::RestartTimedOut }
    }
}
