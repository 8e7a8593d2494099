//! What is being rolled out, and what a person has asked of that.

use gpu_driver_api::{Rollout, RolloutPhase};

/// The value of [`Rollout::defaults`] in the rollouts that this release begins.
pub(crate) const DEFAULTS: i64 = 1;

/// One revision of a driver, and what is remembered about its rollout.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Release<'a> {
    /// The fingerprint of the driver that the spec asks for. A new one starts a new rollout.
    pub revision: &'a str,
    /// [`Report::rollout`](crate::Report::rollout), as the caller last stored it. A canary starts only once it
    /// is named here, so that a crash cannot lose track of it.
    pub stored: Option<&'a Rollout>,
    /// Whether the caller knows an earlier driver that worked, and would install it after a rollback.
    pub can_roll_back: bool,
    /// A fingerprint of what selects the driver's nodes. Nodes that lose their driver by a change of it obey
    /// canaries, and a change that leaves it no node waits for a promotion. Empty if nothing does.
    pub selector: &'a str,
    /// Whether the driver is being deleted or turned off. Its nodes then obey canaries too, and need no such promotion.
    pub is_retired: bool,
    /// Those of the stored [`Rollout::on_trial`] that still exist. Any other that has left the fleet is lost.
    pub surviving: &'a [&'a str],
    /// The ID of the rollout that a person has allowed to go on past its canaries.
    pub promote: Option<&'a str>,
    /// Any text that a person sets. Each new value retries the failed nodes and a rolled-back rollout.
    pub retry: Option<&'a str>,
    /// The version that the spec asks for, as people know it.
    pub version: &'a str,
    /// The version that upgraded nodes get. After a rollback it is not the spec's.
    pub version_in_force: &'a str,
    /// What a person has set to pause: `true`, a duration such as `2h`, or an RFC 3339 time.
    pub pause: Option<&'a str>,
    /// What a person has set to have one rollout ignore windows and idle waits: its ID, its version, or `true` for
    /// the present one. A duration or a time may follow.
    pub expedite: Option<&'a str>,
    /// What a person has set to roll one rollout back now: its ID, its version, or `true` for the present one.
    pub abort: Option<&'a str>,
}

impl Release<'_> {
    /// The stored rollout, unless the driver has changed since, or it was rolled back or aborted and is to be retried.
    pub(crate) fn current(&self) -> Option<&Rollout> {
        let stored = self.stored?;
        let is_same_driver = stored.revision.as_deref() == Some(self.revision);
        let has_ended = stored.phase == Some(RolloutPhase::RolledBack) || stored.aborted == Some(true);
        let starts_over = self.is_retried() && has_ended;
        (is_same_driver && !starts_over).then_some(stored)
    }

    /// Whether a person has asked for a retry that has yet to be stored.
    pub(crate) fn is_retried(&self) -> bool {
        self.retry.is_some() && self.stored.is_some_and(|stored| stored.retried.as_deref() != self.retry)
    }

    /// Whether an earlier release began the rollout and has not finished it. Its policy is then
    /// [`with_earlier_defaults`](crate::Policy::with_earlier_defaults).
    pub fn has_earlier_defaults(&self) -> bool {
        self.current().is_some_and(|it| it.defaults.is_none() && it.phase != Some(RolloutPhase::Complete))
    }

    /// Whether nodes are going back to the driver that worked before.
    pub(crate) fn goes_back(&self) -> bool {
        self.is_rolled_back() || self.current().is_some_and(|it| it.reverts == Some(true))
    }

    /// The rollout, while what befalls its nodes counts against its driver: until it has once been complete.
    pub(crate) fn running(&self) -> Option<&Rollout> {
        self.current().filter(|rollout| {
            let has_worked = rollout.last_ready.as_ref().is_some_and(|it| it.revision == rollout.revision);
            rollout.phase != Some(RolloutPhase::Complete) && !has_worked && !self.goes_back()
        })
    }

    /// Whether the rollout has been rolled back. The caller must then install the last driver that was ready
    /// everywhere, in place of the one that the spec asks for.
    pub fn is_rolled_back(&self) -> bool {
        self.can_roll_back
            && self.current().is_some_and(|stored| stored.phase == Some(RolloutPhase::RolledBack))
    }
}
