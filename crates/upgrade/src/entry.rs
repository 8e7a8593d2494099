//! What the scheduler knows of a node, and what it answers.
//!
//! It reads nothing else of any node. So it runs only when an entry has changed, which most events do not cause.

use std::num::NonZeroU64;
use std::sync::Arc;

use gpu_driver_api::Reason;
use jiff::Timestamp;

use crate::task::Task;
use crate::wait::Wait;
use crate::work::Pull;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) name: Arc<str>,
    pub(crate) uid: Box<str>,
    pub(crate) place: Place,
    pub(crate) pool: Box<str>,
    pub(crate) settling: bool,
    pub(crate) backing_off: bool,
    /// Whether a person has named it to go next in this rollout.
    pub(crate) goes_next: bool,
    /// The value with which a person has tried to, if that names another rollout.
    pub(crate) misnamed: Option<Box<str>>,
    pub(crate) slot: Slot,
    pub(crate) driver: Driver,
    pub(crate) load: Load,
    /// Whether it has a value of `together.key`, or had one.
    pub(crate) has_group: bool,
    pub(crate) mate: Option<Box<Mate>>,
    /// The tasks that it has taken on.
    pub(crate) taken: Box<[Task]>,
    /// Those that it has yet to.
    pub(crate) due: Box<[Task]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// Its state label cannot be read.
    Unknown,
    /// It has no work.
    Done,
    /// It has broken since its release and is to be failed, which takes a slot.
    Broken,
    Waiting(Waiting),
    /// The patch that starts it has been sent.
    Starting,
    Started {
        /// Whether its next step takes it out of the failed state.
        resumes: bool,
        /// Whether its next step evicts pods, if other nodes' cordons may have to come first.
        evicts: bool,
        harm: Harm,
    },
}

/// What a node that has started has lost so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Harm {
    Nothing,
    Pods,
    /// Its driver, or it is to go on whatever happens.
    Committed,
}

/// A node that has work, and has not started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Waiting {
    /// Why it cannot queue, however many slots are free.
    pub(crate) obstacle: Option<Reason>,
    /// Where a better node for a trial would let it sit that out.
    pub(crate) stand_in: Option<StandIn>,
    /// Without the cause of a failure.
    pub(crate) preparation: Option<Pull<'static>>,
    /// Whether its driver pod serves nobody, and can go without a slot.
    pub(crate) can_discard: bool,
    /// Whether it is faulty as it is, and so goes last.
    pub(crate) is_faulty: bool,
    pub(crate) patience: Option<Patience>,
    /// Whether the same may yet be asked of the other nodes of its jobs.
    pub(crate) is_gathering: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StandIn {
    SamePool,
    AnyPool,
}

impl StandIn {
    /// What a node waits for while it sits a trial out.
    pub(crate) fn wait() -> Wait {
        Wait::new(Reason::DriverNotReady, "it gets the proven driver first, and is upgraded later")
    }
}

/// How long a busy node's jobs get to end by themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Patience {
    /// That time has not begun, or has no end.
    Open,
    Until(Timestamp),
}

/// What a node takes of the budget.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Slot {
    /// A node that we cordoned keeps its slot, even if someone has garbled its state label.
    pub(crate) is_counted: bool,
    pub(crate) is_admitted: bool,
    pub(crate) admitting: bool,
    pub(crate) is_failed: bool,
    pub(crate) is_unavailable: bool,
    pub(crate) is_sick: bool,
    pub(crate) is_driverless: bool,
    /// Whether it is out of service for tasks alone.
    pub(crate) is_for_maintenance: bool,
    /// Whether the end of its upgrade would make it available.
    pub(crate) returns: bool,
    /// Whether it waits for the control plane to act. False where the policy's own limit is lower than the pace.
    pub(crate) is_unserved: bool,
    /// Its value of `topology.key`.
    pub(crate) domain: Option<Box<str>>,
}

/// How a node stands with the driver that is rolled out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Driver {
    pub(crate) is_current: bool,
    pub(crate) awaits_new: bool,
    pub(crate) awaits_proven: bool,
    pub(crate) is_upgraded: bool,
    pub(crate) takes_part: bool,
    pub(crate) is_skipped: bool,
    pub(crate) keeps_its_driver: bool,
    /// Whether it is to lose its driver and get none.
    pub(crate) is_leaving: bool,
    /// Whether this rollout has given it the new driver, or is doing so.
    pub(crate) was_given_new: bool,
    /// Whether it is in service on the new driver, with nothing wrong.
    pub(crate) is_well: bool,
    /// Whether it was released on the new driver, and it or its driver pod is not ready now.
    pub(crate) is_down: bool,
    /// Whether a person has cordoned it, or an autoscaler is removing it.
    pub(crate) is_set_aside: bool,
    pub(crate) is_node_down: bool,
    /// Whether it was faulty when it started.
    pub(crate) was_faulty: bool,
    /// Whether it would be a fair trial of a new driver.
    pub(crate) can_stand_trial: bool,
    pub(crate) install_failed: bool,
    /// Whether its upgrade has failed, and the new driver is to blame.
    pub(crate) is_to_blame: bool,
    /// How the new driver has failed or gone down, if it has.
    pub(crate) failure: Box<str>,
    /// `None` unless the policy has canaries.
    pub(crate) canary: Option<Canary>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Canary {
    pub(crate) matches_selector: bool,
    /// Whether it stays one once chosen.
    pub(crate) can_stay: bool,
    pub(crate) spares_jobs: bool,
    /// Whether it has finished, and its driver pod runs but is not ready.
    pub(crate) is_down: bool,
    pub(crate) has_restarted: bool,
}

/// What runs on a node, as far as the policy's order must know.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Load {
    pub(crate) gpu_pods: usize,
    /// Whether its work would cost any pod its own.
    pub(crate) is_busy: bool,
    /// The jobs of those pods, by the names that messages use.
    pub(crate) jobs: Box<[Box<str>]>,
    /// The Deployments, or the like, of those pods.
    pub(crate) replicas_at_stake: Box<[NonZeroU64]>,
    /// The same for each of its GPU pods that is down, or about to be.
    pub(crate) replicas_down: Box<[NonZeroU64]>,
}

/// A node that shares a value of `together.key` with others, and so must run the same driver.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Mate {
    pub(crate) group: Box<str>,
    pub(crate) stage: Stage,
    /// Whether it has started, and could be given back as it is.
    pub(crate) can_go_back: bool,
    /// When it would fail, if it waited for another's cordon until then.
    pub(crate) gives_up_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Uncordoned,
    Emptying,
    Empty,
    Replacing,
    Passed,
}

impl Entry {
    /// Whether it has started its upgrade, or the patch that starts it is on its way.
    pub(crate) fn has_slot(&self) -> bool {
        self.slot.admitting || self.slot.is_admitted
    }

    pub(crate) fn waiting(&self) -> Option<&Waiting> {
        if let Place::Waiting(waiting) = &self.place { Some(waiting) } else { None }
    }

    pub(crate) fn goes_last(&self) -> bool {
        self.waiting().is_some_and(|waiting| waiting.is_faulty)
    }

    pub(crate) fn group(&self) -> Option<&str> {
        Some(&self.mate.as_ref()?.group)
    }
}

/// What the other nodes mean for one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Turn {
    /// Nothing: it does what it would do alone.
    #[default]
    Alone,
    TakesSlot,
    Waits(Wait),
    /// It waits for its jobs to end by themselves, and is tainted so that no new ones come.
    WaitsForIdle,
    /// It starts to pull the new images, and gives this reason meanwhile.
    Prepares(Reason),
    CannotPrepare(Reason),
    Discards,
    /// It returns to service and to the queue.
    GoesBack(Wait),
}

impl Turn {
    pub(crate) fn wait(reason: Reason) -> Self {
        Self::Waits(reason.into())
    }

    pub(crate) fn wait_with(reason: Reason, detail: impl Into<String>) -> Self {
        Self::Waits(Wait::new(reason, detail))
    }

    /// Why a queued node does not start.
    pub(crate) fn reason(&self) -> Option<Reason> {
        match self {
            Self::Alone | Self::TakesSlot | Self::GoesBack(_) => None,
            Self::Waits(wait) => Some(wait.reason),
            Self::WaitsForIdle => Some(Reason::WaitingForIdle),
            Self::Prepares(reason) | Self::CannotPrepare(reason) => Some(*reason),
            Self::Discards => Some(Reason::Restarting),
        }
    }
}
