//! Work: anything that is to be done to a node, and that may take a GPU from a job.
//!
//! A node takes one slot and one drain for all of its work, at the highest impact. Work that only restarts a
//! component takes none, and goes through [`Restarts`](crate::Restarts).

/// What must happen for a node to run the driver that it should.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Need {
    /// Nothing: its driver pod is current, is already terminating, or has yet to be created.
    #[default]
    None,
    /// A new driver pod with the same kernel modules. Jobs go first, unless `drainOnRestart` is false.
    Restart,
    /// New kernel modules. Jobs must go first.
    Reinstall,
    /// A pod from another DaemonSet, or no driver at all. Jobs must go first.
    Move,
    /// A new driver pod that only reads new files or variables. It waits until the jobs have ended.
    Refresh,
}

/// Why there is work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// The driver is not the one that it should be.
    Driver(Need),
    /// The pod of this component has earlier settings.
    Component(&'static str),
    /// The node is to offer its GPUs in another way, such as by DRA.
    Workload,
    /// A person or a driver pod has asked for the node to be emptied.
    Requested,
    /// The node has a [`Task`](crate::Task).
    Maintenance,
}

/// What work takes from a node's jobs, the least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Impact {
    /// Nothing: they go on while a pod of ours restarts.
    RestartsPod,
    /// It would break them, and waits until they have ended.
    NeedsGpusIdle,
    /// They are evicted.
    NeedsNodeEmpty,
}

/// One thing to be done to a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Work {
    /// Why.
    pub cause: Cause,
    /// What it takes from jobs.
    pub impact: Impact,
}

impl Work {
    /// Work with this cause and impact.
    pub fn new(cause: Cause, impact: Impact) -> Self {
        Self { cause, impact }
    }

    pub(crate) fn of_driver(need: Need, drains_on_restart: bool) -> Option<Self> {
        let impact = match need {
            Need::None => return None,
            Need::Restart if !drains_on_restart => Impact::RestartsPod,
            Need::Refresh => Impact::NeedsGpusIdle,
            Need::Restart | Need::Reinstall | Need::Move => Impact::NeedsNodeEmpty,
        };
        Some(Self::new(Cause::Driver(need), impact))
    }

    /// Whether there is something to do for it while the node still serves jobs.
    pub(crate) fn can_be_prepared(self) -> bool {
        matches!(self.cause, Cause::Driver(_))
    }
}

/// Whether the new images are on a node, and any modules that are built ahead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pull<'a> {
    /// Nothing has asked for them.
    #[default]
    NotStarted,
    /// They are being pulled.
    Pulling,
    /// The kubelet cannot pull them, for this reason.
    Failed(&'a str),
    /// The node with this name builds the modules, which this one is to fetch.
    AwaitsBuilder(&'a str),
    /// The modules do not compile in the pod with this name, whose last lines follow.
    BuildFailed(&'a str, &'a str),
    /// They are there, or there is nothing to pull.
    Done,
}
