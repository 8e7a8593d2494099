//! What the planner is given.

use gpu_driver_api::Reason;
use gpu_driver_api::keys::NO_POOL;
use gpu_driver_model::{BatchJobs, Claims, DaemonSetOutline, DisruptionBudget, Node, NodePatch, Pod};
use jiff::Timestamp;

use crate::keys::Keys;
use crate::progress::Progress;
use crate::release::Release;
use crate::standing::Standing;
use crate::task::{Due, Maintenance, Task};
use crate::wait::Wait;
use crate::work::{Need, Pull, Work};

/// The nodes of one driver, which share one policy, and the other objects that their upgrades depend on.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Fleet<'a> {
    /// The nodes. No two have the same name.
    pub members: &'a [Member<'a>],
    /// The cluster's ResourceClaims. Without them, every pod with a claim counts as a GPU pod.
    pub claims: Option<&'a Claims>,
    /// The cluster's Jobs. Without them, a Job's pod is taken to come back.
    pub jobs: Option<&'a BatchJobs>,
    /// The cluster's disruption budgets.
    pub budgets: &'a [DisruptionBudget],
    /// The cluster's DaemonSets, to tell which nodes get a validator.
    pub daemon_sets: &'a [DaemonSetOutline],
    /// Those of them that offer GPUs. Where one is due, a node's GPUs are counted only once its pod is ready.
    pub plugins: &'a [&'a DaemonSetOutline],
    /// Why no node may start an upgrade. Nodes that have started finish theirs.
    pub hold: Option<&'a Wait>,
    /// What is being rolled out.
    pub release: Release<'a>,
}

impl<'a> Fleet<'a> {
    /// These nodes, in a cluster with no claims, disruption budgets or validators.
    pub fn new(members: &'a [Member<'a>]) -> Self {
        Self { members, ..Self::default() }
    }
}

/// One node, as the planner sees it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Member<'a> {
    /// The node.
    pub node: &'a Node,
    /// Its upgrade labels and annotations, from [`Standing::of`] or [`Profile::read_node`](crate::Profile::read_node).
    pub standing: &'a Standing,
    /// The pods on it. They must come from the same watch as the driver pod, or
    /// [`Action::Fence`](crate::Action::Fence) cannot show that none is missing.
    pub pods: &'a [Pod],
    /// Its driver pod. If it has several, the one that must go.
    pub driver_pod: Option<&'a Pod>,
    /// The version of the driver that runs on it, if the caller knows one.
    pub version: &'a str,
    /// How many GPUs it offers now. If that is 0 when its upgrade starts, it is held to no count.
    pub gpus: u32,
    /// Its [`TestPod`](crate::TestPod)s, which must not be among `pods`. Any without their label are ignored.
    pub test_pods: &'a [Pod],
    /// What must happen to its driver.
    pub need: Need,
    /// The name of the group of nodes that share its driver DaemonSet. Each pool gets a canary. Empty if
    /// the node is to have no driver.
    pub pool: &'a str,
    /// Why its driver pod must not be removed now.
    pub hold: Option<&'a Wait>,
    /// Whether the new images are on it.
    pub pull: Pull<'a>,
    /// When any of this would be described otherwise by time alone, as when a pull has taken too long.
    pub changes_at: Option<Timestamp>,
    /// The value of this node's [`Action::Fence`](crate::Action::Fence), once the pod watch is known to have
    /// caught up since that action was planned. Callers that annotate the pod leave it empty.
    pub passed_fence: &'a str,
    /// Whether its DaemonSet is being changed, so [`Member::need`] cannot be trusted yet.
    pub settling: bool,
    /// Whether a step with [`takes_slot`](crate::Step::takes_slot) has been sent for it, and its result is not
    /// known yet. The node then counts as upgrading.
    pub admitting: bool,
    /// Whether its last write failed and the caller is waiting to try again. Its slot goes to the next node.
    pub backing_off: bool,
    /// Whether its pool's new driver is [not proven](Release::is_proven), so that it gets it only with a slot.
    pub on_trial: bool,
    /// The caller's work for it, besides what its driver needs. Do that once the node is `pod-restart-required` with
    /// no GPU pod. It is then validated, and may offer another number of GPUs.
    pub other_work: &'a [Work],
    /// Whether a pod that the node needs to serve again, other than the driver's, has yet to reach its kubelet.
    pub lacks_other_pods: bool,
    /// Whether it is to keep the driver that it has, and is queued only for other work or to restart that.
    pub keeps_its_driver: bool,
    /// With this, its GPUs' health is reported, and it is rebooted, repaired, partitioned and switched.
    pub maintenance: Option<Maintenance<'a>>,
    /// The planner fills this in.
    pub(crate) due: Due<'a>,
}

impl<'a> Member<'a> {
    /// A node whose driver pod is the first of `pods` that was read as one.
    pub fn new(node: &'a Node, standing: &'a Standing, pods: &'a [Pod], need: Need) -> Self {
        let driver_pod = pods.iter().find(|pod| pod.is_driver());
        Self::with_driver_pod(node, standing, pods, driver_pod, need)
    }

    /// A node whose driver pod is known.
    pub fn with_driver_pod(
        node: &'a Node,
        standing: &'a Standing,
        pods: &'a [Pod],
        driver_pod: Option<&'a Pod>,
        need: Need,
    ) -> Self {
        Self {
            node,
            standing,
            pods,
            driver_pod,
            need,
            version: "",
            gpus: 0,
            test_pods: &[],
            pool: "default",
            hold: None,
            pull: Pull::NotStarted,
            changes_at: None,
            passed_fence: "",
            settling: false,
            admitting: false,
            backing_off: false,
            on_trial: false,
            other_work: &[],
            lacks_other_pods: false,
            keeps_its_driver: false,
            maintenance: None,
            due: Due::default(),
        }
    }

    /// Its driver pod, unless that is terminating.
    pub(crate) fn live_pod(&self) -> Option<&'a Pod> {
        self.driver_pod.filter(|pod| !pod.terminating)
    }

    /// Whether its driver pod is ready, or it needs none.
    pub(crate) fn has_ready_pod(&self) -> bool {
        self.is_driverless() || self.live_pod().is_some_and(|pod| pod.ready)
    }

    pub(crate) fn is_driverless(&self) -> bool {
        self.maintenance.is_some_and(|it| it.is_driverless)
    }

    /// The tasks that it has yet to finish, whether or not it has taken them on.
    pub(crate) fn open_tasks(&self) -> impl Iterator<Item = Task> + use<'a> {
        self.standing.tasks().filter(|it| !it.is_done).map(|it| it.task.clone()).chain(self.due.tasks())
    }

    /// The same with those that it has finished since its cordon.
    pub(crate) fn all_tasks(&self) -> impl Iterator<Item = Task> + use<'a> {
        self.standing.tasks().map(|it| it.task.clone()).chain(self.due.tasks())
    }

    pub(crate) fn has_tasks(&self) -> bool {
        !self.due.is_empty() || self.standing.tasks().next().is_some()
    }

    /// Whether its repair has failed, and nobody has asked for another. It could tell nothing of a new driver.
    pub(crate) fn is_left_for_a_person(&self) -> bool {
        let has_failed =
            self.standing.progress.as_ref().is_some_and(|it| it.failure == Some(Reason::RepairFailed));
        let must_go_on = self.due.repair.is_some()
            || self.due.reboot
            || self.need == Need::Move
            || self.standing.safe_load;
        has_failed && self.standing.is_failed() && !must_go_on
    }

    /// Whether it is in the fleet, or out of service, for maintenance alone.
    pub(crate) fn is_beside_rollout(&self) -> bool {
        let progress = self.standing.progress.as_deref().filter(|_| self.standing.is_admitted());
        let keeps_driver =
            |it: &Progress| it.is_maintenance_only() || (it.has_first_driver() && !self.due.is_empty());
        let is_still_sick = |it: &Progress| it.is_repair() && it.check_failed();
        self.is_driverless()
            || self.is_left_for_a_person()
            || (self.need == Need::None && progress.is_some_and(|it| keeps_driver(it) || is_still_sick(it)))
    }

    /// Whether its pool label still lets a DaemonSet keep a driver pod on it.
    pub(crate) fn is_in_pool(&self, keys: &Keys) -> bool {
        self.node.labels.get(&keys.pool) != Some(NO_POOL)
    }

    /// Whether its driver is out of date, the caller has other work, or someone has asked for it to be emptied.
    pub fn has_work(&self) -> bool {
        self.need != Need::None
            || self.has_other_work()
            || self.standing.is_asked_to_empty()
            || !self.due.is_empty()
    }

    pub(crate) fn has_other_work(&self) -> bool {
        !self.other_work.is_empty()
    }

    /// Whether it has yet to get the new driver. A node that is only losing its driver does not count.
    pub(crate) fn awaits_new_driver(&self) -> bool {
        self.need != Need::None && !self.pool.is_empty()
    }

    /// Whether it has no driver during a trial, and so is about to get the proven one.
    pub(crate) fn awaits_proven_driver(&self) -> bool {
        self.on_trial
            && self.live_pod().is_none_or(|pod| pod.unscheduled)
            && !self.standing.has_given_up_its_driver()
    }

    /// Whether its driver pod is known to be current, and is ready.
    fn runs_new_driver(&self) -> bool {
        self.need == Need::None && !self.settling && self.has_ready_pod()
    }

    /// Whether it runs the new driver and is back in service.
    pub(crate) fn is_upgraded(&self) -> bool {
        self.runs_new_driver() && !self.standing.is_admitted()
    }

    /// Whether its upgrade has failed and the driver now being rolled out is to blame.
    pub(crate) fn new_driver_failed(&self) -> bool {
        let Some(progress) = &self.standing.progress else { return false };
        let is_of_task = progress.is_maintenance_only()
            || ((progress.unfinished_task().is_some() || progress.is_repair()) && progress.check_failed());
        if !self.standing.is_failed() || !progress.driver_failed() || is_of_task {
            return false;
        }
        if self.has_failed_in_service() {
            return true;
        }
        let has_new_driver = self.need == Need::None && !self.settling;
        // A driver pod that became ready after its deadline is about to take the node out of the failed state.
        let is_recovering = self.runs_new_driver() && !progress.check_failed();
        has_new_driver && !is_recovering && !self.node.not_ready
    }

    /// Whether it broke after its release. It stays failed until it is retried or gets another driver.
    pub(crate) fn has_failed_in_service(&self) -> bool {
        let failure = self.standing.progress.as_ref().and_then(|progress| progress.failure);
        failure == Some(Reason::FailedInService) && matches!(self.need, Need::None | Need::Refresh)
    }

    /// Whether it has failed, and a person has set it aside with the skip label.
    pub(crate) fn is_given_up(&self) -> bool {
        self.standing.skip && self.standing.is_failed() && !self.admitting
    }

    /// Whether the rollout waits for this node: it has started, or nothing of its own keeps it from starting.
    pub(crate) fn takes_part_in_rollout(&self) -> bool {
        let standing = self.standing;
        let is_left_out = standing.skip
            || standing.unknown_state
            || standing.being_removed
            || standing.claim.is_some()
            || self.node.not_ready
            || self.hold.is_some();
        (standing.is_admitted() || !is_left_out) && !self.is_given_up() && !self.is_beside_rollout()
    }

    /// Whether it has started its upgrade, or the patch that starts it is on its way.
    pub(crate) fn has_slot(&self) -> bool {
        self.admitting || self.standing.is_admitted()
    }

    /// Whether it counts against `maxUnavailable`.
    pub(crate) fn is_unavailable(&self) -> bool {
        self.node.unschedulable
            || self.node.not_ready
            || self.admitting
            // Counted even when uncordoned by hand: it is about to be cordoned again, or has no working driver.
            || self.standing.is_admitted()
    }

    /// A person can ask for an upgrade of a current node by setting its state label. Writing the progress
    /// record would hide that, so this restates the request as an annotation.
    pub(crate) fn keep_manual_request(&self, keys: &Keys, patch: &mut NodePatch) {
        if self.standing.is_queued_by_hand() && self.need == Need::None {
            patch.annotate(self.node, &keys.requested, Some("true"));
        }
    }
}
