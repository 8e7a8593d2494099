//! What is found out about one node.

use gpu_driver_api::{Reason, Workload};
use gpu_driver_model::{Node, NodePatch, Pod, Role};
use gpu_driver_placement::{Components, Pool};
use gpu_driver_upgrade::{Joining, Maintenance, Member, Need, Standing, Wait, Work};

use crate::drivers::catalog::Catalog;
use crate::drivers::index::{DaemonSetIndex, DriverIndex};
use crate::store::NodeEntry;

/// Where a node belongs.
#[derive(Clone, Debug, Default)]
pub(crate) enum Destination {
    /// It has no owner, or its owner cannot serve it.
    #[default]
    Nowhere,
    DaemonSet(DaemonSetIndex),
    /// In a pool whose DaemonSet has yet to be created.
    NewPool(Box<Pool>),
}

impl Destination {
    pub(crate) fn daemon_set(&self) -> Option<DaemonSetIndex> {
        if let Self::DaemonSet(index) = self { Some(*index) } else { None }
    }

    pub(crate) fn new_pool(&self) -> Option<&Pool> {
        if let Self::NewPool(pool) = self { Some(pool) } else { None }
    }
}

/// How a node's driver pod compares with where the node belongs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Situation {
    /// It has no live driver pod, and its labels put it where it belongs, which may be nowhere.
    #[default]
    NoPod,
    /// It has no live driver pod and cannot be labelled for a new one yet: the old pod is still stopping,
    /// or the DaemonSet that it belongs in is not ready for it.
    WaitingToJoin,
    /// Its pod is of the DaemonSet that it belongs in.
    InPlace { is_ready: bool, need: Need },
    /// Its pod is of another DaemonSet, or of none. It must be emptied before that pod goes.
    MustMove,
    /// The same, but the DaemonSet that it is in does not follow the pool label yet.
    AwaitingTakeover,
    /// Its labels no longer match its pod's DaemonSet, whose controller is about to remove the pod.
    PodLeaving,
    /// Its driver is left alone: it is someone else's, or has no DaemonSet and none is to take its place.
    OrphanStays,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum TrialChore {
    /// Its pod is terminating, and the next is to have the new driver too.
    MakeSuccessor,
    /// Its pod will never be scheduled.
    DiscardHeldPod,
}

/// A change between the device plugin and DRA that is still to be made, by their deploy labels.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PluginChange {
    pub(crate) from: &'static str,
    pub(crate) to: &'static str,
    pub(crate) turn: PluginTurn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PluginTurn {
    /// No DaemonSet would run the new plugin on the node.
    AwaitsDaemonSet,
    TakesSlot,
    /// It has no driver of ours, and so no slot to take.
    AwaitsIdle,
    /// The same, and no job.
    IsIdle,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Assessment {
    /// What its labels and annotations say about its upgrade.
    pub(crate) standing: Standing,
    pub(crate) has_gpu: bool,
    /// The driver that belongs on it.
    pub(crate) owner: Option<DriverIndex>,
    /// The drivers that select it, if there are several of equal rank.
    pub(crate) contested_by: Vec<DriverIndex>,
    /// Whether it should have its owner's pod. Its deploy label or its workload can rule that out.
    pub(crate) is_due_pod: bool,
    pub(crate) destination: Destination,
    /// The DaemonSet that it is labelled for, or whose pod it still has.
    pub(crate) source: Option<DaemonSetIndex>,
    pub(crate) situation: Situation,
    /// The driver under whose upgrade policy it falls: the one that it gets or, if none, the one that it loses.
    pub(crate) upgraded_by: Option<DriverIndex>,
    /// If it falls under none: the driver whose policy and budget it has for its maintenance.
    pub(crate) caretaker: Option<DriverIndex>,
    pub(crate) hosts_machines: bool,
    pub(crate) switches_to: Option<Workload>,
    /// The MIG layout that it needs a slot for.
    pub(crate) layout: Option<Box<str>>,
    /// What its labels ask for in vain.
    pub(crate) bad_request: Option<Box<Wait>>,
    /// Which of its components has yet to work, if it is out of service or sick.
    pub(crate) unready: Option<Box<str>>,
    /// Why its driver pod must not be removed now.
    pub(crate) hold: Option<Box<Wait>>,
    /// The labels and annotations that it needs, whatever the state machine does.
    pub(crate) patch: Option<Box<NodePatch>>,
    /// The components whose deploy labels it gets once it has joined its pool, if it has yet to.
    pub(crate) awaited_components: Option<Components>,
    /// It has paused labels or driver-manager's cordon, and no driver-manager seems to be at work.
    pub(crate) is_abandoned: bool,
    /// A DaemonSet that none of our resources owns runs a driver on it. The hold names that.
    pub(crate) has_other_driver: bool,
    pub(crate) trial_chore: Option<TrialChore>,
    /// What it needs a slot for, besides its driver.
    pub(crate) work: Vec<Work>,
    pub(crate) plugin_change: Option<PluginChange>,
    /// Whether the pod of one of its components has yet to be made, or to reach the kubelet.
    pub(crate) lacks_component_pods: bool,
    /// How many GPUs it offers.
    pub(crate) gpus: u32,
    /// Whether they may be in ResourceSlices, and those may not be listed.
    pub(crate) has_unknown_gpus: bool,
    /// What it has yet to pass, while it has a startup taint.
    pub(crate) joining: Option<Box<Joining>>,
    /// The driver that names that taint.
    pub(crate) joins_under: Option<DriverIndex>,
    /// Whether it has a pre-pull pod or a test pod.
    pub(crate) has_passing_pod: bool,
    /// Whether pods other than the operator's own, or their claims, went into this assessment.
    pub(crate) depends_on_other_pods: bool,
    /// The version of the driver that runs on it. Empty if none does.
    pub(crate) version: Box<str>,
    pub(super) driver_pod: Option<OwnPodIndex>,
}

/// A position in [`NodeEntry::own_pods`].
#[derive(Clone, Copy, Debug)]
pub(super) struct OwnPodIndex(pub(super) usize);

impl Assessment {
    /// What its driver lacks.
    pub(crate) fn need(&self) -> Need {
        match self.situation {
            Situation::InPlace { need, .. } => need,
            Situation::MustMove | Situation::AwaitingTakeover => Need::Move,
            Situation::NoPod | Situation::WaitingToJoin | Situation::PodLeaving | Situation::OrphanStays => {
                Need::None
            }
        }
    }

    pub(crate) fn unknown_gpus(&self) -> Option<Wait> {
        let detail = "the operator may not list resourceslices, so the node's GPUs cannot be counted";
        self.has_unknown_gpus.then(|| Wait::new(Reason::CannotList, detail))
    }

    pub(crate) fn is_in_place(&self) -> bool {
        matches!(self.situation, Situation::InPlace { .. })
    }

    /// Whether it has a ready pod of the right DaemonSet.
    pub(crate) fn is_ready(&self) -> bool {
        matches!(self.situation, Situation::InPlace { is_ready: true, .. })
    }

    /// Whether a DaemonSet or its controller is about to change what [`Self::need`] says.
    pub(crate) fn is_settling(&self, catalog: &Catalog) -> bool {
        let destination_changes = match self.destination {
            Destination::Nowhere => false,
            Destination::DaemonSet(index) => catalog.daemon_sets[index].is_changing(),
            Destination::NewPool(_) => true,
        };
        destination_changes || matches!(self.situation, Situation::AwaitingTakeover | Situation::PodLeaving)
    }

    /// The DaemonSet that is to give it a pod.
    pub(crate) fn due_daemon_set(&self) -> Option<DaemonSetIndex> {
        self.destination.daemon_set().filter(|_| self.is_due_pod)
    }

    /// The DaemonSet that is to give it a pod in place of the one that it has, or that it lacks.
    pub(crate) fn owing_daemon_set(&self) -> Option<DaemonSetIndex> {
        let needs_pod = self.need() != Need::None || !self.is_in_place();
        self.due_daemon_set().filter(|_| needs_pod && self.hold.is_none())
    }

    /// The driver whose state machine it is in.
    pub(crate) fn governed_by(&self) -> Option<DriverIndex> {
        self.upgraded_by.or(self.caretaker)
    }

    /// The driver in whose status it is.
    pub(crate) fn reported_by(&self) -> Option<DriverIndex> {
        self.governed_by()
            .or(self.owner.filter(|_| self.has_other_driver && self.is_due_pod))
            .or(self.joins_under)
    }

    /// The drivers whose DaemonSets or upgrade policy went into this assessment.
    pub(crate) fn drivers_read(&self, catalog: &Catalog) -> impl Iterator<Item = DriverIndex> {
        [self.owner, self.governed_by(), self.joins_under, catalog.driver_of(self.source)]
            .into_iter()
            .flatten()
    }
}

/// A node with its pods and its assessment.
#[derive(Clone, Copy)]
pub(crate) struct AssessedNode<'a> {
    pub(crate) node: &'a Node,
    pub(crate) entry: &'a NodeEntry,
    pub(crate) assessment: &'a Assessment,
}

impl<'a> AssessedNode<'a> {
    /// If it has several, the one that must go.
    pub(crate) fn driver_pod(&self) -> Option<&'a Pod> {
        self.entry.own_pods.get(self.assessment.driver_pod?.0)
    }

    /// It as the planner sees it, with its pods and its GPUs.
    pub(crate) fn member(&self) -> Member<'a> {
        let Self { node, entry, assessment } = *self;
        let mut member = Member::with_driver_pod(
            node,
            &assessment.standing,
            &entry.pods,
            self.driver_pod(),
            assessment.need(),
        );
        (member.gpus, member.test_pods) = (assessment.gpus, &entry.own_pods);
        member
    }

    pub(crate) fn maintenance(&self) -> Maintenance<'a> {
        let (assessment, mut facts) = (self.assessment, Maintenance::default());
        (facts.is_driverless, facts.hosts_machines) =
            (assessment.caretaker.is_some(), assessment.hosts_machines);
        (facts.layout, facts.workload) = (assessment.layout.as_deref(), assessment.switches_to);
        (facts.unready, facts.tainted_gpus) = (assessment.unready.as_deref(), self.entry.gpus_tainted());
        facts
    }

    pub(crate) fn pre_pull_pods(&self) -> impl Iterator<Item = &'a Pod> + use<'a> {
        self.passing_pods(Role::PrePull)
    }

    pub(crate) fn test_pods(&self) -> impl Iterator<Item = &'a Pod> + use<'a> {
        self.passing_pods(Role::Test)
    }

    fn passing_pods(&self, role: Role) -> impl Iterator<Item = &'a Pod> + use<'a> {
        let pods = if self.assessment.has_passing_pod { self.entry.own_pods.as_slice() } else { &[] };
        pods.iter().filter(move |pod| pod.driver.as_ref().is_some_and(|details| details.role == role))
    }
}
