//! How long the rest of a rollout takes.

use gpu_driver_api::{Rollout, RolloutPhase};
use jiff::SignedDuration;

use crate::policy::Policy;

impl Policy {
    /// The time for `to_go` nodes of a fleet of `nodes`, if `each` takes this long and every slot is used. A soak
    /// that is not over counts in full. Waiting for a window, a person or an idle node does not count.
    pub fn time_left(
        &self,
        rollout: &Rollout,
        to_go: usize,
        nodes: usize,
        each: SignedDuration,
    ) -> SignedDuration {
        let at_once = self.max_parallel.unwrap_or(usize::MAX).min(self.max_unavailable.of(nodes)).max(1);
        let waves = i32::try_from(to_go.div_ceil(at_once)).unwrap_or(i32::MAX);
        let has_soak_ahead = matches!(rollout.phase, Some(RolloutPhase::Canary | RolloutPhase::Soaking));
        let soak = self.canary.as_ref().and_then(|canary| canary.soak).filter(|_| has_soak_ahead);
        each.saturating_mul(waves).saturating_add(soak.unwrap_or_default())
    }
}
