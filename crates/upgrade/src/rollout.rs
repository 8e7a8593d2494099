//! The fleet-wide part of a rollout: pause, windows, canaries, halting and rolling back.

use std::collections::BTreeSet;

use gpu_driver_api::{Reason, Rollout, RolloutPhase};
use gpu_driver_model::Phase;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::policy::Canary;
use crate::progress::deadline;
use crate::walk::Context;
use crate::window::{Opening, opening};
use crate::{Member, Mode, Need, Plan, Release};

/// Which queued nodes may start.
#[derive(Default)]
pub(crate) struct Gate<'a> {
    /// None may.
    pub(crate) closed: Option<Reason>,
    /// A new driver goes only to these nodes; the others wait for this reason.
    canaries: Option<(BTreeSet<&'a str>, Reason)>,
    pub(crate) rolling_back: bool,
}

impl Gate<'_> {
    /// Why a node must let the canaries go first.
    pub(crate) fn behind_canaries(&self, member: &Member) -> Option<Reason> {
        let (canaries, reason) = self.canaries.as_ref()?;
        (gets_new_driver(member) && !canaries.contains(member.node.name.as_str())).then_some(*reason)
    }
}

impl Release<'_> {
    /// The stored rollout, unless the driver has changed or a retry has been asked for since.
    fn current(&self) -> Option<&Rollout> {
        let retried = |stored: &Rollout| self.retry.is_some() && stored.retried.as_deref() != self.retry;
        self.stored.filter(|stored| {
            stored.revision.as_deref() == Some(self.revision)
                && !(retried(stored) && stored.phase == Some(RolloutPhase::RolledBack))
        })
    }

    /// Whether the last driver that was ready everywhere is in force, in place of the spec's.
    pub fn is_rolled_back(&self) -> bool {
        self.can_roll_back
            && self.current().is_some_and(|stored| stored.phase == Some(RolloutPhase::RolledBack))
    }
}

fn gets_new_driver(member: &Member) -> bool {
    member.need != Need::None && !member.pool.is_empty()
}

/// Whether the new driver itself has failed on this node.
fn driver_failed(member: &Member) -> bool {
    let failed = member.standing.is_failed()
        && member.standing.progress.as_ref().is_some_and(|progress| progress.driver_failed());
    failed
        && member.need == Need::None
        && !member.settling
        && !member.is_healthy_but_for_validation()
        && !member.node.not_ready
}

impl Member<'_> {
    /// A node whose driver has come up since it failed is about to leave that state.
    fn is_healthy_but_for_validation(&self) -> bool {
        self.is_healthy()
            && self
                .standing
                .progress
                .as_ref()
                .is_some_and(|progress| progress.failure != Some(Reason::ValidationFailed))
    }

    /// Whether the rollout can count on this node at all.
    fn takes_part(&self) -> bool {
        let standing = self.standing;
        standing.is_admitted()
            || !(standing.skip
                || standing.unknown_state
                || standing.being_removed
                || self.node.not_ready
                || self.hold.is_some())
    }
}

/// Updates `plan.rollout`, and says who may start. `queue` is in the order of admission.
pub(crate) fn steer<'a>(cx: Context<'_, 'a>, queue: &[usize], plan: &mut Plan) -> Gate<'a> {
    let (release, policy, members) = (&cx.fleet.release, cx.policy, cx.fleet.members);
    plan.rollout = release.current().cloned().unwrap_or_else(|| {
        let mut fresh = Rollout::default();
        fresh.id = Some(format!("{}-{}", release.revision, cx.now.as_second()));
        fresh.revision = Some(release.revision.into());
        fresh.last_ready = release.stored.and_then(|stored| stored.last_ready.clone());
        fresh
    });
    plan.rollout.retried = release.retry.map(Into::into);
    plan.rollout.next_window = None;

    let mut gate = Gate { closed: policy.paused.then_some(Reason::Paused), ..Gate::default() };
    if release.is_rolled_back() {
        gate.rolling_back = true;
        return gate;
    }
    plan.rollout.message = None;
    match opening(&policy.windows, cx.now) {
        Opening::Open { until } => plan.wake(until),
        Opening::Closed { next } => {
            plan.rollout.next_window = next.map(Time);
            plan.wake(next);
            gate.closed = gate.closed.or(Some(Reason::OutsideWindow));
        }
    }

    let nobody_waits = !members.iter().any(gets_new_driver);
    let mut phase = RolloutPhase::Progressing;
    let (mut halt, mut culprit) = (None, None);
    if let Some(canary) = policy
        .canary
        .as_ref()
        .filter(|_| policy.mode == Mode::Automatic && plan.rollout.canaries_passed != Some(true))
    {
        let chosen = choose(cx, canary, queue, plan.rollout.canaries.as_deref().unwrap_or_default());
        let soaking = plan.rollout.soaking_since.is_some();
        let broke = |member: &Member| {
            let finished = member.need == Need::None && !member.settling && !member.standing.is_admitted();
            let down = member.live_pod().filter(|pod| finished && pod.phase == Phase::Running && !pod.ready);
            down.is_some_and(|pod| soaking || pod.driver.as_ref().is_some_and(|driver| driver.restarts > 0))
        };
        culprit = chosen.iter().copied().find(|member| driver_failed(member) || broke(member));
        halt = culprit.or(chosen.iter().copied().find(|member| member.standing.is_failed()));
        // While a canary is down, the start of the soak is what remembers that it had been up.
        if !chosen.iter().any(|member| broke(member)) {
            if plan.rollout.phase == Some(RolloutPhase::Halted) {
                plan.rollout.soaking_since = None;
            }
            phase = soak(cx, canary, &chosen, nobody_waits, plan);
        }

        let stored = release.stored.filter(|stored| stored.id == plan.rollout.id);
        let names =
            stored.iter().flat_map(|stored| stored.canaries.iter().flatten()).map(String::as_str).collect();
        let reason = if phase == RolloutPhase::AwaitingPromotion {
            Reason::AwaitingPromotion
        } else {
            Reason::WaitingForCanary
        };
        gate.canaries = Some((names, reason));
    }

    let mut message = halt.map(|member| format!("canary {} has failed", member.node.name));
    if plan.tally.failed > 0 {
        let broken: Vec<_> = members.iter().filter(|member| driver_failed(member)).collect();
        culprit =
            culprit.or(broken.first().copied().filter(|_| broken.len() > policy.max_failed.unwrap_or(0)));
        if let Some(limit) = policy.max_failed.filter(|limit| plan.tally.failed > *limit) {
            message = message
                .or(Some(format!("{} nodes have failed, and maxFailedNodes is {limit}", plan.tally.failed)));
        }
    }
    if let Some(member) = culprit.filter(|_| policy.rolls_back && release.can_roll_back) {
        let cause = member
            .driver_pod
            .filter(|pod| !pod.ready)
            .map_or_else(|| "validation did not pass".into(), |pod| pod.why_not_ready());
        message = Some(format!("the new driver failed on {}: {cause}", member.node.name));
        phase = RolloutPhase::RolledBack;
    } else if message.is_some() {
        phase = RolloutPhase::Halted;
    } else if is_complete(members, &plan.rollout, phase) {
        phase = RolloutPhase::Complete;
        if nobody_waits {
            plan.rollout.canaries_passed = policy.canary.as_ref().map(|_| true);
        }
    }
    if message.is_some() {
        gate.closed = Some(Reason::Halted);
    }
    plan.rollout.message = message;
    plan.rollout.phase = Some(phase);
    gate
}

fn is_complete(members: &[Member], rollout: &Rollout, phase: RolloutPhase) -> bool {
    // Skipping nodes is how people try a driver on a few; that does not make it the one to roll back to.
    if members.iter().any(|member| member.standing.skip && gets_new_driver(member)) {
        return false;
    }
    let no_canaries = rollout.canaries.is_none();
    let mut counted = members.iter().filter(|member| member.takes_part()).peekable();
    (phase == RolloutPhase::Progressing || no_canaries)
        && counted.peek().is_some()
        && counted.all(|member| member.is_healthy() && !member.standing.is_admitted())
}

/// The canaries: those chosen before that can still serve, one for each pool that has none, then more up
/// to the number.
fn choose<'c, 'a>(
    cx: Context<'c, 'a>,
    canary: &Canary,
    queue: &[usize],
    before: &[String],
) -> Vec<&'c Member<'a>> {
    let members = cx.fleet.members;
    let known =
        before.iter().filter_map(|name| members.binary_search_by(|member| member.node.name.cmp(name)).ok());
    // One that goes down after its upgrade stays a canary: the new driver may be the cause.
    let serves = |member: &Member| {
        !member.pool.is_empty()
            && !member.standing.being_removed
            && (member.need == Need::None || member.takes_part())
    };
    let mut chosen: BTreeSet<_> = known.filter(|index| serves(&members[*index])).collect();

    let candidates = || {
        queue.iter().copied().filter(|index| gets_new_driver(&members[*index]) && !members[*index].settling)
    };
    let mut pools: BTreeSet<_> = chosen.iter().map(|index| members[*index].pool).collect();
    chosen.extend(candidates().filter(|index| pools.insert(members[*index].pool)));
    // Pools learn of a new driver one by one, and each is owed a place.
    let wanted =
        if members.iter().any(|member| member.settling) { 0 } else { canary.nodes.of(members.len()) };
    for index in candidates() {
        if chosen.len() >= wanted {
            break;
        }
        chosen.insert(index);
    }
    chosen.into_iter().map(|index| &members[index]).collect()
}

fn soak(
    cx: Context,
    canary: &Canary,
    chosen: &[&Member],
    nobody_waits: bool,
    plan: &mut Plan,
) -> RolloutPhase {
    let names: Vec<_> = chosen.iter().map(|member| member.node.name.clone()).collect();
    let healthy =
        |member: &&Member| member.is_healthy() && !member.standing.is_admitted() && !member.node.not_ready;
    plan.rollout.canaries = (!names.is_empty()).then_some(names);
    if chosen.is_empty() || !chosen.iter().all(healthy) {
        plan.rollout.soaking_since = None;
        return RolloutPhase::Canary;
    }
    // Status keeps whole seconds; rounding up never shortens the soak.
    let next_second = Timestamp::from_second(cx.now.as_second() + 1).unwrap_or(cx.now);
    let since = plan.rollout.soaking_since.get_or_insert(Time(next_second)).0;
    if canary.soak.is_some() && deadline(since, canary.soak).is_none_or(|end| cx.now < end) {
        plan.wake(deadline(since, canary.soak));
        return RolloutPhase::Soaking;
    }
    if canary.manual && !nobody_waits && cx.fleet.release.promote != plan.rollout.id.as_deref() {
        return RolloutPhase::AwaitingPromotion;
    }
    plan.rollout.canaries_passed = Some(true);
    RolloutPhase::Progressing
}
