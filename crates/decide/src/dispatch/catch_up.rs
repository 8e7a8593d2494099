//! Proving, without a write, that one watch has shown everything that happened before some moment.
//!
//! A watch delivers changes in the order of their resource versions. So the storage's present revision is
//! read, which is cheap, and the watch has caught up once it delivers a later version. A watch with nothing
//! to deliver never does. Only then are the objects themselves listed, one list at a time, and the watch
//! has caught up if it has shown the newest of them.

use std::collections::BTreeMap;
use std::time::Duration;

use gpu_driver_model::Backoff;

use super::error::WriteError;
use super::uptime::{Alarm, Uptime};

/// How long a watch must have been quiet before a list is worth its cost, at the least and at the most.
pub(super) const QUIET: Duration = Duration::from_millis(50);
const LONGEST_QUIET: Duration = Duration::from_secs(1);
/// A watch that owes a change and delivers nothing for this long is taken to be dead.
pub(super) const SILENT_AFTER: Duration = Duration::from_secs(5);
const AFTER_FAILED_READ: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(15));

/// One watch's progress, and who is waiting for it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct CatchUp {
    /// The last resource version that it has delivered, and when.
    pub(super) position: u64,
    pub(super) moved_at: Uptime,
    /// Its position when the revision was last asked for. The answer cannot be lower, unless etcd was restored.
    pub(super) position_when_asked: u64,
    /// By the name of the node whose objects they care about.
    waiters: BTreeMap<String, Waiter>,
    is_reading_revision: bool,
    is_listing: bool,
    listed_at: Uptime,
    /// Roughly what a list costs the API server. The watch gets that long to make one needless.
    pub(super) list_cost: Duration,
    failed_reads: u32,
    retry_at: Uptime,
    /// Why the last read failed.
    pub(super) error: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Waiter {
    /// What it waits for. A new purpose starts the wait anew.
    purpose: String,
    stage: Stage,
    /// Whether the decision that is being admitted has asked for it.
    is_wanted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Stage {
    New,
    ReadingRevision,
    AwaitingRevision { revision: u64, since: Uptime },
    Listing { revision: u64 },
    AwaitingListed { newest: u64, since: Uptime },
    CaughtUp,
}

/// What to do for the waiters now.
#[derive(Default)]
pub(super) struct Next {
    pub(super) read_revision: bool,
    /// List the objects that this waiter cares about.
    pub(super) list: Option<String>,
    /// A list has shown a change that the watch does not deliver.
    pub(super) is_silent: bool,
}

impl CatchUp {
    /// Whether the watch has caught up with the moment when this was first asked. Ask in every decision,
    /// or the wait is dropped.
    pub(super) fn has_caught_up(&mut self, name: &str, purpose: &str) -> bool {
        if let Some(waiter) = self.waiters.get_mut(name).filter(|waiter| waiter.purpose == purpose) {
            waiter.is_wanted = true;
            return waiter.stage == Stage::CaughtUp;
        }
        let waiter = Waiter { purpose: purpose.into(), stage: Stage::New, is_wanted: true };
        self.waiters.insert(name.into(), waiter);
        false
    }

    /// Ends a wait, so that the next one needs new proof.
    pub(super) fn end_wait(&mut self, name: &str) {
        self.waiters.remove(name);
    }

    /// The waiters that have caught up, each with its purpose.
    pub(super) fn caught_up(&self) -> impl Iterator<Item = (&String, &String)> {
        let done = self.waiters.iter().filter(|(_, waiter)| waiter.stage == Stage::CaughtUp);
        done.map(|(name, waiter)| (name, &waiter.purpose))
    }

    /// Takes in the version of a change that the watch has delivered. Returns whether that ends a wait.
    pub(super) fn delivered(&mut self, version: u64, now: Uptime) -> bool {
        self.position = self.position.max(version);
        self.moved_at = now;
        self.release_waiters()
    }

    /// The watch has listed again. What was awaited may have been deleted since, so all waits start anew.
    pub(super) fn listed(&mut self, newest: u64, now: Uptime) {
        self.position = newest;
        self.position_when_asked = 0;
        self.moved_at = now;
        self.waiters.values_mut().for_each(|waiter| waiter.stage = Stage::New);
    }

    fn release_waiters(&mut self) -> bool {
        let mut any = false;
        for waiter in self.waiters.values_mut() {
            if let Stage::AwaitingRevision { revision: needed, .. }
            | Stage::Listing { revision: needed }
            | Stage::AwaitingListed { newest: needed, .. } = waiter.stage
                && needed <= self.position
            {
                waiter.stage = Stage::CaughtUp;
                any = true;
            }
        }
        any
    }

    /// Ends a decision: drops the waits that it did not ask for, and moves the others on.
    pub(super) fn next(&mut self, now: Uptime, alarm: &mut Alarm) -> Next {
        self.waiters.retain(|_, waiter| std::mem::take(&mut waiter.is_wanted));
        let mut next = Next::default();
        if self.waiters.is_empty() {
            self.error = None;
            return next;
        }
        let may_read = alarm.is_due(self.retry_at, now);
        let may_read_revision = may_read && !self.is_reading_revision;
        // The last list may have let a node go on, whose next change will then serve everybody.
        let quiet_since = self.moved_at.max(self.listed_at);
        let quiet = self.list_cost.clamp(QUIET, LONGEST_QUIET);
        for (name, waiter) in &mut self.waiters {
            match waiter.stage {
                Stage::New if may_read_revision => {
                    waiter.stage = Stage::ReadingRevision;
                    self.is_reading_revision = true;
                    self.position_when_asked = self.position;
                    next.read_revision = true;
                }
                Stage::AwaitingRevision { revision, since }
                    if may_read && !self.is_listing && alarm.is_due(since.max(quiet_since) + quiet, now) =>
                {
                    waiter.stage = Stage::Listing { revision };
                    self.is_listing = true;
                    next.list = Some(name.clone());
                }
                Stage::AwaitingListed { since, .. } => {
                    next.is_silent |= alarm.is_due(since.max(self.moved_at) + SILENT_AFTER, now);
                }
                _ => {}
            }
        }
        next
    }

    pub(super) fn revision_read(&mut self, answer: Result<u64, &WriteError>, now: Uptime) {
        self.is_reading_revision = false;
        let stage = answer.map(|revision| Stage::AwaitingRevision { revision, since: now });
        self.move_on(|stage| stage == Stage::ReadingRevision, stage, now);
    }

    pub(super) fn list_read(&mut self, answer: Result<u64, &WriteError>, now: Uptime) {
        self.is_listing = false;
        self.listed_at = now;
        let stage = answer.map(|newest| Stage::AwaitingListed { newest, since: now });
        self.move_on(|stage| matches!(stage, Stage::Listing { .. }), stage, now);
    }

    fn move_on(
        &mut self,
        was_read_for: impl Fn(Stage) -> bool,
        next: Result<Stage, &WriteError>,
        now: Uptime,
    ) {
        for waiter in self.waiters.values_mut().filter(|waiter| was_read_for(waiter.stage)) {
            waiter.stage = next.unwrap_or(Stage::New);
        }
        self.error = next.err().map(|error| error.message.clone());
        if let Err(error) = next {
            self.failed_reads = self.failed_reads.saturating_add(1);
            let pause = AFTER_FAILED_READ.pause(self.failed_reads, self.position);
            self.retry_at = now + pause.max(error.retry_after.unwrap_or_default());
        } else if self.release_waiters() {
            self.failed_reads = 0;
        }
    }
}
