//! The entry point, which runs the stages in order.

use gpu_driver_api::Reason;
use gpu_driver_model::Claims;
use jiff::Timestamp;

use crate::budget::Budget;
use crate::context::Context;
use crate::draft::{Draft, LabelUpdate};
use crate::fleet::{Fleet, MemberIndex};
use crate::outcome::Plan;
use crate::policy::{Mode, Policy};
use crate::queue::{Admission, Turn};
use crate::rollout::Gate;
use crate::verdict::Verdict;
use crate::{node, queue, rollout};

/// Decides what to do next for every node of a fleet.
pub fn plan<'a>(fleet: &Fleet<'a>, policy: &Policy, now: Timestamp) -> Plan<'a> {
    let no_claims = Claims::default();
    let cx = Context { fleet, policy, claims: fleet.claims.unwrap_or(&no_claims), now };
    let mut planner = Planner {
        cx,
        budget: Budget::new(fleet.members, policy),
        queue: Vec::with_capacity(fleet.members.len()),
        draft: Draft::new(fleet),
    };

    // Nodes that have started come first, so that a failed one that can go on gets a slot before the queue.
    for index in fleet.indexes() {
        planner.advance_or_enqueue(index);
    }
    queue::sort(cx, &mut planner.queue);
    let gate = rollout::update(cx, &planner.queue, &mut planner.draft.plan);
    planner.admit_from_queue(&gate);
    planner.finish()
}

struct Planner<'c, 'a> {
    cx: Context<'c, 'a>,
    budget: Budget<'c, 'a>,
    /// The nodes that need an upgrade and are eligible for one.
    queue: Vec<MemberIndex>,
    draft: Draft<'c, 'a>,
}

impl<'a> Planner<'_, 'a> {
    fn advance_or_enqueue(&mut self, index: MemberIndex) {
        let cx = self.cx;
        let member = cx.fleet.member(index);
        if member.standing.of_other_vendor == cx.profile().is_nvidia() {
            let detail = "it was read for another driver; read it with read_node of the policy's profile";
            self.draft.add(index, Verdict::wait_with(Reason::UnknownState, detail));
        } else if member.standing.unknown_state && member.standing.is_admitted() {
            let label = &cx.keys().state;
            let value = member.node.labels.get(label).unwrap_or_default();
            let detail = format!("a webhook or a person has changed {label} to {value:?} in mid-upgrade");
            self.draft.add(index, Verdict::wait_with(Reason::UnknownState, detail));
        } else if member.standing.unknown_state {
            self.draft.add(index, Verdict::wait(Reason::UnknownState));
        } else if member.standing.is_admitted() {
            self.advance(index);
        } else if member.admitting {
            // The patch that starts its upgrade has been sent, and this copy of the node is from before.
            self.draft.plan.tally.upgrading += 1;
            self.draft.add(index, Verdict::wait(Reason::Evicting));
        } else if member.wants_upgrade() {
            self.enqueue(index);
        } else {
            self.draft.update_labels(LabelUpdate::Other, index, || queue::up_to_date_patch(cx, member));
        }
    }

    /// Plans the next step of a node that has started.
    fn advance(&mut self, index: MemberIndex) {
        let member = self.cx.fleet.member(index);
        if member.standing.is_failed() {
            self.draft.plan.tally.failed += 1;
        } else {
            self.draft.plan.tally.upgrading += 1;
        }
        let verdict = node::next_step(self.cx, member);
        if !verdict.resumes {
            self.draft.add(index, verdict);
        } else if member.admitting || self.budget.resume_failed_node() {
            self.draft.add_taking_slot(index, verdict);
        } else {
            let detail = "it can go on, and waits for a slot to do so";
            self.draft.add(index, Verdict::wait_with(Reason::WaitingForSlot, detail));
        }
    }

    fn enqueue(&mut self, index: MemberIndex) {
        self.draft.plan.tally.waiting += 1;
        match queue::why_ineligible(self.cx, self.cx.fleet.member(index)) {
            Some(verdict) => keep_waiting(self.cx, &mut self.draft, index, verdict),
            None => self.queue.push(index),
        }
    }

    fn admit_from_queue(&mut self, gate: &Gate<'a>) {
        let cx = self.cx;
        let mut admission = Admission::new(cx, gate, &self.budget, &self.queue);
        for &index in &self.queue {
            let member = cx.fleet.member(index);
            match admission.decide(member, &mut self.budget) {
                Turn::Starts => self.draft.add_taking_slot(index, node::first_step(cx, member)),
                Turn::Waits(verdict) => keep_waiting(cx, &mut self.draft, index, verdict),
                Turn::WaitsForIdle(verdict) => {
                    self.draft
                        .update_labels(LabelUpdate::Other, index, || queue::queued_patch(cx, member, true));
                    self.draft.add(index, verdict);
                }
            }
        }
    }

    fn finish(self) -> Plan<'a> {
        let mut plan = self.draft.finish();
        if self.cx.policy.mode == Mode::Automatic {
            plan.tally.slots = self.budget.free_slots();
        }
        rollout::halt_if_failures_hold_every_slot(self.cx, &self.budget, &self.queue, &mut plan);
        plan
    }
}

/// Reports why a node has not started, and labels it as queued unless it has another write in this plan.
fn keep_waiting<'a>(
    cx: Context<'_, 'a>,
    draft: &mut Draft<'_, 'a>,
    index: MemberIndex,
    verdict: Verdict<'a>,
) {
    if verdict.action.is_none() {
        let member = cx.fleet.member(index);
        draft.update_labels(LabelUpdate::Queued, index, || queue::queued_patch(cx, member, false));
    }
    draft.add(index, verdict);
}
