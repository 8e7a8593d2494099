//! How many more nodes may be taken out of service. A *slot* is permission for one node to upgrade.

use std::collections::{BTreeSet, HashMap};

use gpu_driver_api::Reason;

use crate::entry::{Entry, Place};
use crate::policy::Policy;
use crate::roster::Roster;

/// The nodes that share a value of the policy's topology label, such as one zone.
#[derive(Default)]
struct Domain {
    nodes: usize,
    unavailable: usize,
}

pub(super) struct Budget<'a> {
    policy: &'a Policy,
    /// `maxUnavailable`, as a number of nodes.
    limit: usize,
    /// Nodes that have started an upgrade and have not failed.
    active: usize,
    failed: usize,
    /// The failed nodes that keep their slots.
    holding: BTreeSet<usize>,
    /// Nodes that are out of service for any reason, an upgrade or not.
    unavailable: usize,
    domains: HashMap<Option<&'a str>, Domain>,
    /// The active nodes that wait for a node of their group which has failed or cannot start.
    stalled: Vec<usize>,
}

impl<'a> Budget<'a> {
    pub(super) fn new(roster: Roster<'a>) -> Self {
        let policy = roster.policy;
        let mut budget = Self {
            policy,
            limit: 0,
            active: 0,
            failed: 0,
            holding: BTreeSet::new(),
            unavailable: 0,
            domains: HashMap::new(),
            stalled: Vec::new(),
        };
        // Nodes without a driver pod have no part in a driver's rollout, and count only while one of them has work.
        let counts_all = roster.all().any(|entry| entry.slot.is_driverless && entry.place != Place::Done);
        let is_counted = |entry: &Entry| entry.slot.is_counted && (counts_all || !entry.slot.is_driverless);
        let (mut total, mut sick) = (0, 0);
        for (node, entry) in roster.all().enumerate().filter(|(_, entry)| is_counted(entry)) {
            total += 1;
            sick += usize::from(entry.slot.is_sick && !entry.slot.is_unavailable);
            let failed = entry.slot.is_failed && !entry.slot.admitting;
            budget.failed += usize::from(failed);
            // One that cannot go back, because it is dead or cannot be emptied, must not keep the others on a bad driver.
            let cannot_go_back = roster.release.goes_back()
                && (!entry.driver.is_current || entry.driver.is_node_down)
                && matches!(entry.place, Place::Started { resumes: false, .. });
            let holds = failed && policy.max_failed.is_none() && !roster.is_excused(entry) && !cannot_go_back;
            budget.holding.extend(holds.then_some(node));
            budget.active += usize::from(!failed && entry.has_slot());
            budget.unavailable += usize::from(entry.slot.is_unavailable);
            if let Some(domain) = budget.domain(entry) {
                domain.nodes += 1;
                domain.unavailable += usize::from(entry.slot.is_unavailable);
            }
        }
        budget.limit = policy.max_unavailable.of(total);
        // Sick nodes count as unavailable, but leave one slot: a fleet always has some, and must still get on.
        let out_for_long = budget.unavailable.saturating_sub(budget.active);
        budget.unavailable += sick.min(budget.limit.saturating_sub(out_for_long + 1));
        budget
    }

    fn domain(&mut self, entry: &'a Entry) -> Option<&mut Domain> {
        self.policy.topology.as_ref()?;
        Some(self.domains.entry(entry.slot.domain.as_deref()).or_default())
    }

    /// Has these failed nodes keep their slots, whatever `maxFailedNodes` says.
    pub(super) fn keep_slots(&mut self, nodes: impl Iterator<Item = usize>) {
        self.holding.extend(nodes);
    }

    /// Notes nodes that keep their slots until a person has seen to another node of their group.
    pub(super) fn note_stalled(&mut self, nodes: Vec<usize>) {
        self.stalled.extend(nodes);
    }

    /// How many nodes are getting on with their upgrades, with those that this plan has started.
    pub(super) fn upgrading(&self) -> usize {
        self.active.saturating_sub(self.stalled.len())
    }

    /// The budget as it will be when those have all finished. Waiting for more than it allows would be in vain.
    pub(super) fn once_upgrades_finish(&self, roster: Roster<'a>) -> Self {
        let mut budget = Self { holding: self.holding.clone(), ..Self::new(roster) };
        for (node, entry) in roster.all().enumerate() {
            let is_active = entry.slot.admitting || (entry.slot.is_admitted && !entry.slot.is_failed);
            if is_active && !self.stalled.contains(&node) {
                budget.free(entry, usize::from(entry.slot.returns));
            }
        }
        budget
    }

    /// The limit that these nodes would exceed together even if all others were in service, in words.
    pub(super) fn why_never_at_once(
        &self,
        nodes: impl ExactSizeIterator<Item = &'a Entry>,
    ) -> Option<String> {
        if let Some(most) = self.most_nodes().filter(|most| nodes.len() > *most) {
            return Some(format!("maxParallelUpgrades allows {most}"));
        }
        if nodes.len() > self.limit {
            return Some(format!("maxUnavailable allows {}", self.limit));
        }
        let (_, share) = self.policy.topology.as_ref()?;
        let mut counts = HashMap::<_, usize>::new();
        nodes.map(|entry| entry.slot.domain.as_deref()).find_map(|domain| {
            let (count, most) =
                (counts.entry(domain).or_default(), share.of(self.domains.get(&domain)?.nodes));
            *count += 1;
            (*count > most).then(|| format!("topology.maxUnavailable allows {most} of one domain"))
        })
    }

    /// `maxParallelUpgrades`, if it counts nodes.
    fn most_nodes(&self) -> Option<usize> {
        self.policy.max_parallel.filter(|_| !self.policy.counts_batches)
    }

    /// The most nodes that can ever be upgrading at once.
    pub(super) fn most_at_once(&self) -> usize {
        self.most_nodes().unwrap_or(usize::MAX).min(self.limit)
    }

    /// The most that can, of nodes that share no job or group.
    pub(super) fn most_apart(&self) -> usize {
        self.policy.max_parallel.unwrap_or(usize::MAX).min(self.limit)
    }

    /// What is left of `maxParallelUpgrades`.
    fn parallel_slots(&self) -> usize {
        self.policy.max_parallel.unwrap_or(usize::MAX).saturating_sub(self.active + self.holding.len())
    }

    /// How many more schedulable nodes could start.
    pub(super) fn free_slots(&self) -> usize {
        self.parallel_slots().min(self.limit.saturating_sub(self.unavailable))
    }

    /// Takes a slot for a queued node, or says which limit refuses it: `maxParallelUpgrades`,
    /// `maxUnavailable` or `topology`. A node that is already out of service adds nothing to the
    /// unavailable ones, but counts as an upgrade like any other.
    pub(super) fn take_slot(&mut self, entry: &'a Entry) -> Result<(), Reason> {
        self.take_slot_with(entry, false)
    }

    /// `joins` says that its job or group has a slot already.
    fn take_slot_with(&mut self, entry: &'a Entry, joins: bool) -> Result<(), Reason> {
        let cost = usize::from(!entry.slot.is_unavailable);
        if self.parallel_slots() == 0 && !(joins && self.policy.counts_batches) {
            return Err(Reason::WaitingForSlot);
        }
        if self.active + self.failed >= self.limit || (cost > 0 && self.unavailable >= self.limit) {
            return Err(Reason::TooManyUnavailable);
        }
        let share = self.policy.topology.as_ref().map(|(_, share)| *share);
        if let Some((domain, share)) = self.domain(entry).zip(share) {
            let limit = share.of(domain.nodes);
            if limit == 0 || (cost > 0 && domain.unavailable >= limit) {
                return Err(Reason::TopologyBudget);
            }
            domain.unavailable += cost;
        }
        self.active += 1;
        self.unavailable += cost;
        Ok(())
    }

    /// Takes a slot for each of the nodes of a job or group, or for none. `joins` says that others of it have theirs.
    pub(super) fn take_slots(
        &mut self,
        nodes: impl Iterator<Item = &'a Entry> + Clone,
        joins: bool,
    ) -> Result<(), Reason> {
        for (taken, entry) in nodes.clone().enumerate() {
            if let Err(reason) = self.take_slot_with(entry, joins || taken > 0) {
                nodes.take(taken).for_each(|entry| self.return_slot(entry));
                return Err(reason);
            }
        }
        Ok(())
    }

    /// Undoes [`Self::take_slot`].
    pub(super) fn return_slot(&mut self, entry: &'a Entry) {
        self.free(entry, usize::from(!entry.slot.is_unavailable));
    }

    /// Frees a node's slot. `returning` is 1 if that makes it available, else 0.
    fn free(&mut self, entry: &'a Entry, returning: usize) {
        self.active = self.active.saturating_sub(1);
        self.unavailable = self.unavailable.saturating_sub(returning);
        if let Some(domain) = self.domain(entry) {
            domain.unavailable = domain.unavailable.saturating_sub(returning);
        }
    }

    /// Lets the `resuming` ones of these nodes go on, if all can have slots. A failed node that has kept its slot needs no other.
    pub(super) fn resume(&mut self, nodes: &[usize], resuming: &[usize]) -> bool {
        let needed = nodes.len().min(self.policy.max_parallel.unwrap_or(usize::MAX));
        let allowed =
            resuming.iter().all(|node| self.holding.contains(node)) || self.parallel_slots() >= needed;
        if allowed {
            self.active += resuming.len();
            self.failed = self.failed.saturating_sub(resuming.len());
            self.holding.retain(|node| !resuming.contains(node));
        }
        allowed
    }
}
