//! The inputs of one plan, bundled so that every rule takes one argument for them.

use gpu_driver_model::{Claims, Pod};
use jiff::Timestamp;

use crate::fleet::{Fleet, Member};
use crate::keys::Keys;
use crate::policy::Policy;
use crate::profile::Profile;
use crate::work::{Cause, Impact, Need, Work};

#[derive(Clone, Copy)]
pub(crate) struct Context<'c, 'a> {
    pub(crate) fleet: &'c Fleet<'a>,
    pub(crate) policy: &'c Policy,
    pub(crate) claims: &'c Claims,
    pub(crate) now: Timestamp,
}

impl<'c, 'a> Context<'c, 'a> {
    pub(crate) fn profile(&self) -> &'c Profile {
        &self.policy.profile
    }

    pub(crate) fn keys(&self) -> &'c Keys {
        self.profile().keys()
    }

    /// The pods on a node that use the driver, and so must be gone before it is replaced.
    pub(crate) fn device_pods(&self, member: &Member<'a>) -> impl Iterator<Item = &'a Pod> {
        member.pods.iter().filter(|pod| self.policy.holds_gpu(pod, self.claims))
    }

    /// All that is to be done to a node in its next outage.
    pub(crate) fn work(&self, member: &Member<'a>) -> impl Iterator<Item = Work> + use<'a> {
        let of_driver = Work::of_driver(member.need, self.policy.drain_on_restart);
        // A person who names a node does not want to wait for its jobs.
        let is_requested =
            member.standing.is_asked_to_empty() || (member.need == Need::Refresh && self.is_named(member));
        let requested = is_requested.then(|| Work::new(Cause::Requested, Impact::NeedsNodeEmpty));
        of_driver.into_iter().chain(requested).chain(member.other_work.iter().copied())
    }

    fn impact(&self, member: &Member<'a>) -> Option<Impact> {
        self.work(member).map(|work| work.impact).max()
    }

    /// Whether the node's jobs must be gone before its work is done.
    pub(crate) fn must_be_emptied(&self, member: &Member<'a>) -> bool {
        self.impact(member) >= Some(Impact::NeedsGpusIdle)
    }

    /// Whether they must, and nothing may be evicted for that.
    pub(crate) fn spares_jobs(&self, member: &Member<'a>) -> bool {
        self.impact(member) == Some(Impact::NeedsGpusIdle)
    }

    /// Whether a person has asked for the node to go next in this rollout.
    pub(crate) fn goes_next(&self, member: &Member) -> bool {
        let Some(value) = member.standing.next.as_deref() else { return false };
        let release = &self.fleet.release;
        let id = release.current().and_then(|rollout| rollout.id.as_deref());
        value == "true" || value == release.version || Some(value) == id
    }

    /// The same, or it has started because one did.
    pub(crate) fn is_named(&self, member: &Member) -> bool {
        self.goes_next(member) || member.standing.progress.as_ref().is_some_and(|progress| progress.named)
    }

    /// Whether its pod is of the driver that is rolled out. New contents of a ConfigMap or Secret do not make that
    /// another, unless they are all that is new.
    pub(crate) fn has_new_driver(&self, member: &Member) -> bool {
        let is_same = member.need == Need::Refresh && self.fleet.release.can_roll_back;
        (member.need == Need::None || is_same) && !member.settling
    }

    /// Whether the new driver has failed on it, and only the contents of a ConfigMap or Secret have changed since.
    /// Replacing its pod for those would end the halt.
    pub(crate) fn stays_failed(&self, member: &Member) -> bool {
        let Some(progress) = member.standing.progress.as_ref().filter(|it| it.driver_failed()) else {
            return false;
        };
        let is_recovering = member.has_ready_pod() && !progress.check_failed();
        member.standing.is_failed()
            && member.need == Need::Refresh
            && self.has_new_driver(member)
            && !is_recovering
    }

    /// Whether no pod on the node uses the driver.
    pub(crate) fn is_idle(&self, member: &Member<'a>) -> bool {
        self.device_pods(member).next().is_none()
    }
}
