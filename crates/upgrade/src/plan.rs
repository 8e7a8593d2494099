//! The entry point, which runs the stages in order.

use std::collections::{BTreeMap, BTreeSet};

use gpu_driver_api::Reason;
use gpu_driver_model::Claims;
use jiff::Timestamp;

use crate::budget::Budget;
use crate::context::Context;
use crate::draft::{Draft, LabelUpdate};
use crate::fleet::{Fleet, MemberIndex};
use crate::outcome::{Action, Plan};
use crate::policy::{Mode, Policy};
use crate::queue::{Admission, Batches, Jobs, Taints, Turn};
use crate::rollout::Gate;
use crate::together::{self, Group};
use crate::verdict::Verdict;
use crate::{node, queue, rollout, trail};

/// Decides what to do next for every node of a fleet.
pub fn plan<'a>(fleet: &Fleet<'a>, policy: &Policy, now: Timestamp) -> Plan<'a> {
    let no_claims = Claims::default();
    let cx = Context { fleet, policy, claims: fleet.claims.unwrap_or(&no_claims), now };
    let mut planner = Planner {
        cx,
        budget: Budget::new(fleet.members, policy),
        queue: Vec::with_capacity(fleet.members.len()),
        started: Vec::new(),
        left_out: Vec::new(),
        draft: Draft::new(fleet),
    };

    // Nodes that have started come first, so that a failed one that can go on gets a slot before the queue.
    for index in fleet.indexes() {
        planner.advance_or_enqueue(index);
    }
    let groups = together::groups(cx);
    planner.advance_in_step(&groups);
    queue::leave_out_groups(cx, &groups, &planner.budget, &mut planner.queue, &mut planner.left_out);

    let jobs = Jobs::new(cx, &planner.queue);
    let batches = Batches::new(cx, &planner.queue, &groups, &jobs, planner.budget.most_at_once());
    queue::sort(cx, &mut planner.queue, &jobs, &batches);
    rollout::put_named_first(cx, &mut planner.queue);
    let gate = rollout::update(cx, &planner.queue, &mut planner.draft.plan);
    let before_queue = planner.draft.plan.steps.len();
    let starting = planner.admit_from_queue(&gate, &jobs, batches);
    let of_queue = planner.draft.plan.steps.len() - before_queue;
    planner.await_cordons(&groups, &jobs, &starting);
    // A caller that limits its writes then empties the nodes that are cordoned before it cordons more.
    planner.draft.plan.steps[before_queue..].rotate_left(of_queue);
    planner.finish()
}

struct Planner<'c, 'a> {
    cx: Context<'c, 'a>,
    budget: Budget<'c, 'a>,
    /// The nodes that need an upgrade and are eligible for one.
    queue: Vec<MemberIndex>,
    /// The next steps of nodes that have started, by name, for as long as other nodes may still change them.
    started: Vec<(MemberIndex, Verdict<'a>)>,
    /// The nodes that need an upgrade and are not eligible, each with the reason.
    left_out: Vec<(MemberIndex, Verdict<'a>)>,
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
        } else if let Some(verdict) = node::fail_unhealthy_canary(cx, member) {
            self.take_back(index, verdict);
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
        self.started.push((index, node::next_step(self.cx, member)));
    }

    /// Holds back the steps that would take a node ahead of its group, and gives failed nodes their slots.
    /// What depends on which queued nodes start stays in `self.started`.
    fn advance_in_step(&mut self, groups: &[Group]) {
        for group in groups {
            self.budget.note_stalled(node::keep_in_step(self.cx, group, &mut self.started));
        }
        for (index, verdict) in std::mem::take(&mut self.started) {
            let member = self.cx.fleet.member(index);
            let may_await_cordons = matches!(verdict.action, Some(Action::Evict(_)))
                || together::group_of(self.cx, member).is_some();
            if !verdict.resumes && may_await_cordons {
                self.started.push((index, verdict));
            } else if !verdict.resumes {
                self.draft.add(index, verdict);
            } else if member.admitting || self.budget.resume_failed_node() {
                self.draft.add_taking_slot(index, verdict);
            } else {
                let detail = "it can go on, and waits for a slot to do so";
                self.draft.add(index, Verdict::wait_with(Reason::WaitingForSlot, detail));
            }
        }
    }

    /// Takes a node out of service again, if the budget allows. Until it does, the node only keeps the soak from ending.
    fn take_back(&mut self, index: MemberIndex, verdict: Verdict<'a>) {
        if self.budget.take_slot(self.cx.fleet.member(index)).is_ok() {
            self.draft.add_taking_slot(index, verdict);
        } else {
            self.draft.add(index, Verdict::wait_with(verdict.reason, verdict.detail));
        }
    }

    fn enqueue(&mut self, index: MemberIndex) {
        self.draft.plan.tally.waiting += 1;
        match queue::why_ineligible(self.cx, self.cx.fleet.member(index)) {
            Some(verdict) => self.left_out.push((index, verdict)),
            None => self.queue.push(index),
        }
    }

    /// Returns the nodes that start.
    fn admit_from_queue(&mut self, gate: &Gate<'a>, jobs: &Jobs, batches: Batches) -> BTreeSet<MemberIndex> {
        let (cx, draft) = (self.cx, &mut self.draft);
        let taints = Taints { outdated: queue::steers_jobs(cx, gate), waiting_for_idle: false };
        let mut starting = BTreeSet::new();
        let admission = Admission::new(cx, gate, jobs, &self.budget, &self.queue);
        admission.run(&self.queue, batches, &mut self.budget, |index, turn| {
            let member = cx.fleet.member(index);
            match turn {
                Turn::Starts => {
                    starting.insert(index);
                    draft.add_taking_slot(index, node::first_step(cx, member));
                }
                Turn::Waits(verdict) => keep_waiting(cx, draft, index, verdict, taints),
                Turn::WaitsForIdle(verdict) => {
                    let taints = Taints { waiting_for_idle: true, ..taints };
                    draft
                        .update_labels(LabelUpdate::Other, index, || queue::queued_patch(cx, member, taints));
                    draft.add(index, verdict);
                }
            }
        });
        for (index, verdict) in std::mem::take(&mut self.left_out) {
            keep_waiting(cx, draft, index, verdict, taints);
        }
        starting
    }

    /// Adds the steps that were kept in `self.started`, but for those that must wait until more nodes are cordoned.
    fn await_cordons(&mut self, groups: &[Group], jobs: &Jobs, starting: &BTreeSet<MemberIndex>) {
        let (cx, is_starting) = (self.cx, |index| starting.contains(&index));
        let mut started: BTreeMap<_, _> = std::mem::take(&mut self.started).into_iter().collect();
        for (index, wait) in jobs.awaiting_cordons(cx, is_starting) {
            if let Some(next) =
                started.get_mut(&index).filter(|next| matches!(next.action, Some(Action::Evict(_))))
            {
                *next = Verdict { deadline: next.deadline, ..wait };
            }
        }
        for group in groups.iter().filter(|group| node::must_give_up(cx, group, is_starting)) {
            for index in &group.nodes {
                started
                    .entry(*index)
                    .and_modify(|next| *next = node::give_back(cx, group, cx.fleet.member(*index)));
            }
        }
        started.into_iter().for_each(|(index, verdict)| self.draft.add(index, verdict));
    }

    fn finish(self) -> Plan<'a> {
        let mut plan = self.draft.finish();
        if self.cx.policy.mode == Mode::Automatic {
            plan.tally.slots = self.budget.free_slots();
        }
        rollout::halt_if_failures_hold_every_slot(self.cx, &self.budget, &self.queue, &mut plan);
        trail::complete(self.cx, &mut plan);
        queue::report_failed_installs(self.cx, &mut plan);
        plan
    }
}

/// Reports why a node has not started, and labels it as queued unless it has another write in this plan.
fn keep_waiting<'a>(
    cx: Context<'_, 'a>,
    draft: &mut Draft<'_, 'a>,
    index: MemberIndex,
    verdict: Verdict<'a>,
    taints: Taints,
) {
    if verdict.action.is_none() {
        let member = cx.fleet.member(index);
        draft.update_labels(LabelUpdate::Queued, index, || queue::queued_patch(cx, member, taints));
    }
    draft.add(index, verdict);
}
