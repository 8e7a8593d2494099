//! Collecting the verdicts of all nodes into a [`Plan`].

use gpu_driver_model::NodePatch;

use crate::fleet::{Fleet, MemberIndex};
use crate::outcome::{Action, Plan, Step, Wait};
use crate::verdict::Verdict;

/// A plan has at most this many label updates of each kind, so that labelling thousands of nodes does not
/// delay the nodes that are upgrading. Each write leads to another plan, which has the next ones.
const MOST_LABEL_UPDATES: usize = 16;

/// A patch to a node that is not in an upgrade. The kinds are limited separately, because a caller may
/// put off those for the queue, which must not keep the others out of the plan.
#[derive(Clone, Copy)]
pub(crate) enum LabelUpdate {
    /// It only shows that the node is queued.
    Queued,
    /// It taints a busy node, or tidies one that needs no upgrade.
    Other,
}

pub(crate) struct Draft<'c, 'a> {
    fleet: &'c Fleet<'a>,
    pub(crate) plan: Plan<'a>,
    queued_updates: Vec<Step<'a>>,
    other_updates: Vec<Step<'a>>,
}

impl<'c, 'a> Draft<'c, 'a> {
    pub(crate) fn new(fleet: &'c Fleet<'a>) -> Self {
        Self { fleet, plan: Plan::default(), queued_updates: Vec::new(), other_updates: Vec::new() }
    }

    pub(crate) fn add(&mut self, index: MemberIndex, verdict: Verdict<'a>) {
        self.push(index, verdict, false);
    }

    /// Adds a verdict whose action starts or resumes an upgrade, for which the budget has given a slot.
    pub(crate) fn add_taking_slot(&mut self, index: MemberIndex, verdict: Verdict<'a>) {
        self.push(index, verdict, true);
    }

    fn push(&mut self, index: MemberIndex, verdict: Verdict<'a>, takes_slot: bool) {
        let since = self.fleet.member(index).standing.progress.as_ref().map(|progress| progress.since);
        let member = index.into();
        self.plan.waits.push(Wait { member, reason: verdict.reason, detail: verdict.detail, since });
        if let Some(action) = verdict.action {
            self.plan.steps.push(Step { member, action, takes_slot });
        }
        self.plan.wake(verdict.deadline);
    }

    /// Adds a label update if there is room for it. Only then is `patch` called.
    pub(crate) fn update_labels(
        &mut self,
        kind: LabelUpdate,
        index: MemberIndex,
        patch: impl FnOnce() -> Option<NodePatch>,
    ) {
        let member = self.fleet.member(index);
        let updates = match kind {
            LabelUpdate::Queued => &mut self.queued_updates,
            LabelUpdate::Other => &mut self.other_updates,
        };
        if updates.len() >= MOST_LABEL_UPDATES || member.settling || member.backing_off {
            return;
        }
        if let Some(patch) = patch().filter(|patch| !patch.is_empty()) {
            let action = Action::Patch { patch, detach: false, transition: None };
            updates.push(Step { member: index.into(), action, takes_slot: false });
        }
    }

    /// The plan, with the label updates after the steps that move upgrades on.
    pub(crate) fn finish(mut self) -> Plan<'a> {
        self.plan.steps.extend(self.other_updates);
        self.plan.steps.extend(self.queued_updates);
        self.plan
    }
}
