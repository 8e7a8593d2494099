//! The inputs of one plan, bundled so that every rule takes one argument for them.

use gpu_driver_model::{Claims, Pod, Second, Selector, eviction};
use jiff::{SignedDuration, Timestamp};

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
    /// Whether too much of the fleet looks sick for a repair to be the answer.
    pub(crate) repairs_are_stopped: bool,
}

impl<'c, 'a> Context<'c, 'a> {
    pub(crate) fn new(fleet: &'c Fleet<'a>, policy: &'c Policy, claims: &'c Claims, now: Timestamp) -> Self {
        Self { fleet, policy, claims, now, repairs_are_stopped: false }
    }

    pub(crate) fn profile(&self) -> &'c Profile {
        &self.policy.profile
    }

    pub(crate) fn keys(&self) -> &'c Keys {
        self.profile().keys()
    }

    /// The pods that must leave a node for its work: those that use the driver and, for a reboot, all that a drain takes.
    pub(crate) fn device_pods(&self, member: &Member<'a>) -> impl Iterator<Item = &'a Pod> {
        let reboots = member.open_tasks().any(|task| task.reboots());
        // One that came after the cordon tolerates that, and so would its successor.
        let progress = member.standing.progress.as_ref().filter(|_| member.node.unschedulable);
        let cordoned = progress.and_then(|it| Second::of(it.cordoned_again.or(it.started)?));
        let is_drained = move |pod: &Pod| {
            eviction::is_drained_unless(pod, &Selector::default(), &self.keys().drain_skip)
                && (cordoned.is_none() || pod.created <= cordoned)
        };
        let hosts_machines = self.hosts_machines(member);
        let hangs = move |pod: &Pod| reboots && hangs_from(pod).is_some_and(|at| at <= self.now);
        member.pods.iter().filter(move |pod| !hangs(pod)).filter(move |pod| {
            self.policy.holds_gpu(pod, self.claims)
                || (hosts_machines && pod.is_machine())
                || (reboots && is_drained(pod))
        })
    }

    /// When a reboot next stops waiting for a pod.
    pub(crate) fn gives_up_on_pod_at(&self, member: &Member) -> Option<Timestamp> {
        let pods = member.open_tasks().any(|task| task.reboots()).then_some(member.pods)?;
        pods.iter().filter_map(hangs_from).filter(|at| self.now < *at).min()
    }

    pub(crate) fn hosts_machines(&self, member: &Member) -> bool {
        self.policy.hosts_vms || member.maintenance.is_some_and(|it| it.hosts_machines)
    }

    /// Whether a virtual machine runs on the node, and must end by itself. With a GPU it cannot migrate.
    pub(crate) fn awaits_machine(&self, member: &Member) -> bool {
        self.hosts_machines(member) && !self.policy.evicts_machines && member.pods.iter().any(Pod::is_machine)
    }

    /// The pods that offer the node's GPUs.
    pub(crate) fn plugin_pods(&self, member: &Member<'a>) -> impl Iterator<Item = &'a Pod> {
        let is_plugin =
            |pod: &&Pod| self.fleet.plugins.iter().any(|it| pod.is_of_daemon_set(&it.namespace, &it.name));
        member.pods.iter().filter(is_plugin)
    }

    /// All that is to be done to a node in its next outage.
    pub(crate) fn work(&self, member: &Member<'a>) -> impl Iterator<Item = Work> + use<'a> {
        let of_driver = Work::of_driver(member.need, self.policy.drain_on_restart);
        // A person who names a node does not want to wait for its jobs.
        let is_requested =
            member.standing.is_asked_to_empty() || (member.need == Need::Refresh && self.is_named(member));
        let requested = is_requested.then(|| Work::new(Cause::Requested, Impact::NeedsNodeEmpty));
        let of_tasks = member.open_tasks().map(|task| {
            Work::new(
                Cause::Maintenance,
                if task.spares_jobs() { Impact::RestartsPod } else { Impact::NeedsNodeEmpty },
            )
        });
        of_driver.into_iter().chain(requested).chain(member.other_work.iter().copied()).chain(of_tasks)
    }

    fn impact(&self, member: &Member<'a>) -> Option<Impact> {
        let impact = self.work(member).map(|work| work.impact).max()?;
        Some(if self.awaits_machine(member) { impact.min(Impact::NeedsGpusIdle) } else { impact })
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

/// A pod that is still there well after it was killed hangs, as on a dead GPU. Only a reboot ends that.
fn hangs_from(pod: &Pod) -> Option<Timestamp> {
    pod.killed?.timestamp().checked_add(SignedDuration::from_mins(2)).ok()
}
