use gpu_driver_api::{Reason, RolloutPhase, UpgradeState, keys};
use gpu_driver_model::{Claims, NodePatch};
use jiff::Timestamp;

use crate::admission::{self, Admission, Turn};
use crate::budget::Budget;
use crate::progress::release;
use crate::walk::{Context, Verdict, Walk};
use crate::{Action, Fleet, Member, Mode, Plan, Policy, Step, Wait, rollout};

/// Labels that only inform are written this many at a time, so that queueing thousands of nodes does
/// not hold up those in flight. Each write leads to another plan.
const MOST_CHORES: usize = 16;

/// Decides what to do next for every node of a fleet.
pub fn plan<'a>(fleet: &Fleet<'a>, policy: &Policy, now: Timestamp) -> Plan<'a> {
    let no_claims = Claims::default();
    let cx = Context { fleet, policy, claims: fleet.claims.unwrap_or(&no_claims), now };
    let mut draft = Draft { members: fleet.members, plan: Plan::default(), chores: Default::default() };
    let mut budget = Budget::new(fleet.members, policy);
    let mut queue = Vec::with_capacity(fleet.members.len());

    for (index, member) in fleet.members.iter().enumerate() {
        let standing = member.standing;
        if standing.unknown_state {
            draft.add(index, Verdict::wait(Reason::UnknownState, ""), false);
        } else if standing.is_admitted() {
            let tally = &mut draft.plan.tally;
            *(if standing.is_failed() { &mut tally.failed } else { &mut tally.upgrading }) += 1;
            let verdict = Walk::new(cx, member).advance();
            let resumes = verdict.resumes;
            if resumes && !member.admitting && !budget.resume() {
                draft.add(
                    index,
                    Verdict::wait(Reason::WaitingForSlot, "it can go on, and waits for a slot to do so"),
                    false,
                );
            } else {
                draft.add(index, verdict, resumes);
            }
        } else if member.admitting {
            draft.plan.tally.upgrading += 1;
            draft.add(index, Verdict::wait(Reason::Evicting, ""), false);
        } else if member.wants_upgrade() {
            draft.plan.tally.waiting += 1;
            match admission::bar(cx, member) {
                Some(verdict) => {
                    draft.add(index, verdict, false);
                    draft.chore(Chore::Queueing, index, || admission::queue_patch(cx, member, false));
                }
                None => queue.push(index),
            }
        } else {
            draft.chore(Chore::Other, index, || rest(cx, member));
        }
    }

    if policy.idle_first {
        queue.sort_by_cached_key(|index| cx.gpu_pods(&fleet.members[*index]).count());
    }
    let gate = rollout::steer(cx, &queue, &mut draft.plan);
    let mut admission = Admission::new(cx, &gate, &budget, &queue);
    for &index in &queue {
        let member = &fleet.members[index];
        let (verdict, busy) = match admission.turn(member, &mut budget) {
            Turn::Admitted(verdict) => {
                draft.add(index, verdict, true);
                continue;
            }
            Turn::Waits(verdict) => (verdict, false),
            Turn::Busy(verdict) => (verdict, true),
        };
        if verdict.action.is_none() {
            let kind = if busy { Chore::Other } else { Chore::Queueing };
            draft.chore(kind, index, || admission::queue_patch(cx, member, busy));
        }
        draft.add(index, verdict, false);
    }

    let Draft { mut plan, chores, .. } = draft;
    plan.steps.extend(chores.into_iter().flatten());
    plan.tally.slots = if policy.mode == Mode::Automatic { budget.slots() } else { 0 };
    // Without `maxFailedNodes`, failed nodes halt a rollout by holding its slots.
    let stuck = plan.tally.failed > 0 && budget.active() == 0 && (queue.is_empty() || budget.slots() == 0);
    let wants_slot = match plan.rollout.phase {
        Some(RolloutPhase::Canary) => {
            !queue.is_empty()
                && plan
                    .waits
                    .iter()
                    .any(|wait| matches!(wait.reason, Reason::WaitingForSlot | Reason::TooManyUnavailable))
        }
        phase => phase == Some(RolloutPhase::Progressing),
    };
    if stuck && wants_slot && !fleet.members.iter().any(|member| member.settling) {
        plan.rollout.phase = Some(RolloutPhase::Halted);
        plan.rollout.message =
            Some(format!("{} nodes have failed, and no other can start", plan.tally.failed));
    }
    plan
}

/// What a node that needs no upgrade should lose or gain, if anything.
fn rest(cx: Context, member: &Member) -> Option<NodePatch> {
    let (node, standing) = (member.node, member.standing);
    let labelled =
        cx.policy.mode == Mode::Automatic && (member.driver_pod.is_some() || standing.state.is_some());
    if standing.state == labelled.then_some(UpgradeState::Done) && !standing.has_traces {
        return None;
    }
    let mut patch = release(node, standing);
    patch.label(node, keys::UPGRADE_STATE, labelled.then_some(UpgradeState::Done.as_str()));
    Some(patch)
}

/// Each kind has its own [`MOST_CHORES`], since a caller may put off the labels of the queue.
#[derive(Clone, Copy)]
enum Chore {
    Other,
    Queueing,
}

struct Draft<'a> {
    members: &'a [Member<'a>],
    plan: Plan<'a>,
    chores: [Vec<Step<'a>>; 2],
}

impl<'a> Draft<'a> {
    fn add(&mut self, member: usize, verdict: Verdict<'a>, takes_slot: bool) {
        let since = self.members[member].standing.progress.as_ref().map(|progress| progress.since);
        self.plan.waits.push(Wait { member, reason: verdict.reason, detail: verdict.detail, since });
        self.plan.steps.extend(verdict.action.map(|action| Step { member, action, takes_slot }));
        self.plan.steps.extend(verdict.aside.map(|action| Step { member, action, takes_slot: false }));
        self.plan.wake(verdict.deadline);
    }

    fn chore(&mut self, kind: Chore, member: usize, patch: impl FnOnce() -> Option<NodePatch>) {
        let Member { settling, backing_off, .. } = self.members[member];
        let chores = &mut self.chores[kind as usize];
        if chores.len() < MOST_CHORES
            && !settling
            && !backing_off
            && let Some(patch) = patch().filter(|patch| !patch.is_empty())
        {
            chores.push(Step {
                member,
                action: Action::Patch { patch, detach: false, transition: None },
                takes_slot: false,
            });
        }
    }
}
