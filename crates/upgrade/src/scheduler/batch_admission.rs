//! Whether the nodes of a batch start now.
//!
//! A job waits until there are slots for all of its nodes that can start, or for as many as there will be once
//! the upgrades under way have finished. A group starts whole or not at all. Nodes behind may go meanwhile.

use gpu_driver_api::Reason;

use super::admission::Admission;
use super::batches::Batch;
use super::budget::Budget;
use crate::entry::{Entry, Turn};

/// A node of the batch, and its turn once that is decided.
struct Candidate<'a> {
    node: usize,
    entry: &'a Entry,
    group: Option<&'a str>,
    turn: Option<Turn>,
}

impl Candidate<'_> {
    fn reason(&self) -> Option<Reason> {
        self.turn.as_ref()?.reason()
    }

    /// Whether it waits for something that has an end, after which it can start.
    fn follows_soon(&self) -> bool {
        self.entry.settling
            || self.entry.waiting().is_some_and(|it| it.is_gathering)
            || matches!(self.reason(), Some(Reason::PrePulling | Reason::Restarting | Reason::WaitingForIdle))
    }
}

/// Candidates that cannot be parted: those of one group, or a node that is in none.
fn units<'s, 'a>(all: &'s mut [Candidate<'a>]) -> impl Iterator<Item = &'s mut [Candidate<'a>]> {
    all.chunk_by_mut(|one, next| one.group.is_some() && one.group == next.group)
}

fn undecided<'s, 'a>(all: &'s [Candidate<'a>]) -> impl Iterator<Item = &'a Entry> + Clone + use<'s, 'a> {
    all.iter().filter(|candidate| candidate.turn.is_none()).map(|candidate| candidate.entry)
}

fn keep_waiting(all: &mut [Candidate], reason: Reason, detail: &str) {
    for candidate in all {
        candidate.turn.get_or_insert_with(|| Turn::wait_with(reason, detail));
    }
}

impl<'a> Admission<'a> {
    pub(super) fn decide_batch(&mut self, batch: &Batch, budget: &mut Budget<'a>) -> Vec<(usize, Turn)> {
        let mut all = self.candidates(batch, budget);
        let ready = undecided(&all).count();
        units(&mut all).for_each(wait_for_whole_group);
        if !all.iter().any(Candidate::follows_soon) {
            self.preparations.forget_ready_nodes(ready - undecided(&all).count());
        }
        if batch.has_begun {
            // Its other nodes are out of service already, so whatever can start now does.
            let mut joins = batch.holds_slot;
            for unit in units(&mut all) {
                match budget.take_slots(undecided(unit), joins) {
                    Ok(()) => joins |= undecided(unit).next().is_some(),
                    Err(reason) => keep_waiting(unit, reason, ""),
                }
            }
        } else if let Some(late) = all.iter().find(|candidate| candidate.follows_soon()) {
            let detail = format!("it goes with node {}, which cannot start yet", late.entry.name);
            keep_waiting(&mut all, Reason::WaitingForGroup, &detail);
        } else if self.must_let_others_go(&batch.nodes) || self.is_outpaced() {
            keep_waiting(&mut all, Reason::WaitingForSlot, "");
        } else {
            self.take_slots_at_once(batch, &mut all, budget);
        }
        all.into_iter().map(|candidate| (candidate.node, candidate.turn.unwrap_or(Turn::TakesSlot))).collect()
    }

    fn candidates(&mut self, batch: &Batch, budget: &Budget) -> Vec<Candidate<'a>> {
        let candidate = |&node: &usize| {
            let entry = self.roster.entries[node];
            Candidate { node, entry, group: entry.group(), turn: None }
        };
        let mut all: Vec<_> = batch.nodes.iter().map(candidate).collect();
        all.sort_by_key(|candidate| candidate.group);
        self.preparations.make_room_for(undecided(&all).take(budget.most_at_once()));
        for candidate in &mut all {
            candidate.turn = self.why_not_now(candidate.entry);
            if candidate.turn.is_none() {
                self.preparations.count_ready_node();
            }
        }
        all
    }

    /// Leaves undecided the candidates that it has taken slots for.
    fn take_slots_at_once(&mut self, batch: &Batch, all: &mut [Candidate<'a>], budget: &mut Budget<'a>) {
        // With no slot free, the plain reason says it all.
        let whose = |group: Option<&str>| match (batch.job, group) {
            _ if budget.free_slots() == 0 => None,
            (Some(job), _) => Some(job.to_string()),
            (None, group) => Some(format!("group {}", group?)),
        };
        let whose = whose(all.first().and_then(|first| first.group));
        let detail = |slots| whose.as_ref().map(|whose| format!("{whose} needs {slots} slots at once"));

        let eventual = self.eventual.get_or_insert_with(|| budget.once_upgrades_finish(self.roster));
        for unit in units(all) {
            if let Err(reason) = eventual.take_slots(undecided(unit), true) {
                self.preparations.forget_ready_nodes(undecided(unit).count());
                keep_waiting(
                    unit,
                    reason,
                    &detail(unit.len()).filter(|_| unit.len() > 1).unwrap_or_default(),
                );
            }
        }
        undecided(all).for_each(|entry| eventual.return_slot(entry));
        if let Err(reason) = budget.take_slots(undecided(all), false) {
            keep_waiting(all, reason, &detail(undecided(all).count()).unwrap_or_default());
        }
    }
}

/// If one node of a group cannot start, none does.
fn wait_for_whole_group(unit: &mut [Candidate]) {
    if undecided(unit).next().is_none() {
        return;
    }
    let Some((other, cause)) = unit.iter().find_map(|other| Some((other, other.reason()?))) else { return };
    let needs_person = matches!(cause, Reason::ImagePullFailed | Reason::BuildFailed | Reason::WriteFailed);
    let reason = if needs_person { Reason::GroupBlocked } else { Reason::WaitingForGroup };
    let (node, group) = (&other.entry.name, other.group.unwrap_or_default());
    keep_waiting(unit, reason, &format!("node {node} of group {group} cannot start: {cause}"));
}
