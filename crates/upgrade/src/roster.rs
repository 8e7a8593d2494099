//! All that the scheduler and the rollout read.

use jiff::Timestamp;

use crate::entry::{Entry, Place};
use crate::keys::Keys;
use crate::policy::Policy;
use crate::release::Release;

#[derive(Clone, Copy)]
pub(crate) struct Roster<'a> {
    /// In the order of their names. Elsewhere a node is its position here.
    pub(crate) entries: &'a [&'a Entry],
    pub(crate) policy: &'a Policy,
    pub(crate) release: &'a Release<'a>,
    /// Whether the caller lets no node start.
    pub(crate) is_held: bool,
    /// Whether any node's DaemonSet is still being updated, so that more nodes may turn out to need an upgrade.
    pub(crate) is_settling: bool,
    /// Whether some node is in service on the new driver, with nothing wrong.
    pub(crate) driver_works: bool,
    pub(crate) now: Timestamp,
}

impl<'a> Roster<'a> {
    pub(crate) fn all(&self) -> impl Iterator<Item = &'a Entry> + Clone + use<'a> {
        self.entries.iter().copied()
    }

    pub(crate) fn of<'n>(
        &self,
        nodes: &'n [usize],
    ) -> impl ExactSizeIterator<Item = &'a Entry> + Clone + use<'a, 'n> {
        let entries = self.entries;
        nodes.iter().map(move |node| entries[*node])
    }

    pub(crate) fn find(&self, name: &str) -> Option<usize> {
        self.entries.binary_search_by(|entry| (*entry.name).cmp(name)).ok()
    }

    /// Whether a node has failed, and that holds no other back: a person has set it aside, it had no new driver, or it was
    /// faulty before and the driver works elsewhere.
    pub(crate) fn is_excused(&self, entry: &Entry) -> bool {
        entry.slot.is_failed
            && (entry.driver.is_skipped
                || entry.slot.is_for_maintenance
                || (entry.driver.was_faulty && self.driver_works))
    }

    /// The nodes that have failed and are not excused, with those that have broken in service and are about to.
    pub(crate) fn failed(&self) -> impl Iterator<Item = &'a Entry> + Clone + use<'a> {
        let roster = *self;
        self.all()
            .filter(move |it| (it.slot.is_failed && !roster.is_excused(it)) || it.place == Place::Broken)
    }

    pub(crate) fn keys(&self) -> &'a Keys {
        self.policy.profile.keys()
    }
}
