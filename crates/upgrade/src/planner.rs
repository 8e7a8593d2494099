//! The planner, which keeps what it has found so that a plan costs what has changed.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use gpu_driver_model::Claims;
use jiff::Timestamp;

use crate::context::Context;
use crate::deadlines::{Deadlines, earlier};
use crate::entry::{Entry, Place, Turn};
use crate::fleet::{Fleet, Member};
use crate::node::{self, LabelUpdate};
use crate::outcome::{Action, Changes, Plan, Report, Step};
use crate::policy::Policy;
use crate::roster::Roster;
use crate::scheduler::schedule;
use crate::task::Task;
use crate::{maintenance, trail};

/// A plan has at most this many label updates of each kind, so that labelling thousands of nodes does not
/// delay the nodes that are upgrading. Each write leads to another plan, which has the next ones.
const MOST_LABEL_UPDATES: usize = 16;

/// Decides what to do next for every node of a fleet. It is one plan of a new [`Planner`].
pub fn plan<'a>(fleet: &Fleet<'a>, policy: &Policy, now: Timestamp) -> Plan<'a> {
    let positions: HashMap<_, _> =
        fleet.members.iter().enumerate().map(|(at, member)| (member.node.name.as_str(), at)).collect();
    let mut planner = Planner::default();
    positions.keys().for_each(|name| planner.mark((*name).into()));
    let changes = planner.plan(fleet, policy, now, |name| Some(fleet.members[*positions.get(name)?]));
    let by_position = |Step { member, action, takes_slot }: Step<'a, &str>| Step {
        member: positions[member],
        action,
        takes_slot,
    };
    Plan {
        steps: changes.steps.into_iter().map(by_position).collect(),
        waits: changes
            .waits
            .into_iter()
            .filter_map(|(name, wait)| Some((positions[&*name], wait?)))
            .collect(),
        report: planner.report,
    }
}

/// Plans for one fleet again and again. It looks only at the nodes that you have [marked](Self::mark), those with a
/// write or a deadline due, and those whose turn has changed. Its steps are those of [`plan`] all the same.
#[derive(Clone, Debug, Default)]
pub struct Planner {
    nodes: BTreeMap<Arc<str>, Box<Known>>,
    marked: BTreeSet<Arc<str>>,
    deadlines: Deadlines,
    labels_due: BTreeMap<LabelUpdate, BTreeSet<Arc<str>>>,
    /// `None` if the scheduler must run.
    scheduled: Option<Scheduled>,
    /// Whether queued nodes get the taint that steers new pods away.
    steers_jobs: bool,
    repairs_are_stopped: bool,
    report: Report,
}

#[derive(Clone, Debug)]
struct Known {
    entry: Entry,
    turn: Turn,
    /// Its place in the queue, from 1. Others have 0.
    rank: usize,
}

#[derive(Clone, Copy, Debug)]
struct Scheduled {
    until: Option<Timestamp>,
    /// When it ran, if the rollout that it gave is not stored yet. That has times in it, in whole seconds.
    unstored_at: Option<i64>,
}

impl Planner {
    /// Says that anything in a node's [`Member`] may have changed, or that it has joined or left the fleet.
    pub fn mark(&mut self, node: Arc<str>) {
        self.marked.insert(node);
    }

    /// Says that the fleet's disruption budgets or DaemonSets have changed, which matters to nodes that have started.
    pub fn mark_started(&mut self) {
        let started = self.nodes.iter().filter(|(_, known)| known.entry.slot.is_admitted);
        self.marked.extend(started.map(|(name, _)| name.clone()));
    }

    /// Says that the policy, or anything else in the [`Fleet`], has changed.
    pub fn mark_all(&mut self) {
        self.marked.extend(self.nodes.keys().cloned());
        self.scheduled = None;
    }

    /// Whether a plan would have a step, or might change anything.
    pub fn is_due(&self, now: Timestamp) -> bool {
        !self.marked.is_empty()
            || self.must_schedule(now)
            || self.labels_due.values().any(|nodes| !nodes.is_empty())
    }

    /// How the fleet stood in the last plan.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// The maintenance that a node had in the last plan, done or not.
    pub fn tasks_of(&self, node: &str) -> impl Iterator<Item = &Task> {
        self.nodes.get(node).into_iter().flat_map(|known| known.entry.taken.iter().chain(&known.entry.due))
    }

    /// Gives all the steps that are due. `member_of` takes the place of [`Fleet::members`], which is not read.
    pub fn plan<'a>(
        &mut self,
        fleet: &Fleet<'a>,
        policy: &Policy,
        now: Timestamp,
        member_of: impl Fn(&str) -> Option<Member<'a>>,
    ) -> Changes<'a> {
        let no_claims = Claims::default();
        let cx = Context::new(fleet, policy, fleet.claims.unwrap_or(&no_claims), now);
        let mut cx = Context { repairs_are_stopped: self.repairs_are_stopped, ..cx };
        let mut looked_at = std::mem::take(&mut self.marked);
        looked_at.extend(self.deadlines.due(now));
        self.scheduled = self.scheduled.filter(|_| !self.must_schedule(now));
        self.describe(cx, &looked_at, &member_of);
        if self.scheduled.is_none() && self.has_too_many_sick(policy) != self.repairs_are_stopped {
            self.repairs_are_stopped = !self.repairs_are_stopped;
            cx.repairs_are_stopped = self.repairs_are_stopped;
            looked_at.extend(self.nodes.keys().cloned());
            self.describe(cx, &looked_at, &member_of);
        }
        let member_of = |name: &str| Some(maintenance::with_tasks(cx, member_of(name)?));
        if self.scheduled.is_none() {
            self.schedule(cx, &mut looked_at);
        }

        let (mut waits, mut steps) = (Vec::new(), Vec::new());
        self.report.is_recovering = false;
        for name in looked_at {
            let Some((known, member)) = self.nodes.get(&name).zip(member_of(&name)) else { continue };
            let conclusion = node::conclude(cx, &member, &known.turn, self.steers_jobs);
            if let Some(mut step) = conclusion.step {
                let has_failed = known.entry.slot.is_failed || known.entry.driver.install_failed;
                let goes_on =
                    step.takes_slot || matches!(step.action, Action::Replace(_) | Action::Discard(_));
                self.report.is_recovering |= has_failed && goes_on;
                trail::complete(cx, &member, &self.report.rollout, &mut step.action);
                steps.push((known.rank, step));
                // A step is asked for until its effect is seen.
                self.marked.insert(name.clone());
            }
            self.note(&name, conclusion.deadline, conclusion.labels.map(|(kind, _)| kind));
            waits.push((name, conclusion.wait));
        }
        // A caller that limits its writes then empties the nodes that are cordoned before it cordons more.
        steps.sort_by_key(|(rank, _)| *rank);
        let labels = self.label_steps(cx, member_of);
        self.report.wake_at = earlier(self.scheduled.and_then(|it| it.until), self.deadlines.next());
        Changes { steps: steps.into_iter().map(|(_, step)| step).chain(labels).collect(), waits }
    }

    fn describe<'a>(
        &mut self,
        cx: Context<'_, 'a>,
        names: &BTreeSet<Arc<str>>,
        member_of: impl Fn(&str) -> Option<Member<'a>>,
    ) {
        for name in names {
            let member = member_of(name).map(|member| maintenance::with_tasks(cx, member));
            self.enter(name, member.map(|member| node::describe(cx, name, &member)));
        }
    }

    /// Many faults at once have a common cause, such as a bad job or monitor, which draining the fleet would not cure.
    fn has_too_many_sick(&self, policy: &Policy) -> bool {
        let sick =
            self.nodes.values().filter(|known| known.entry.slot.is_sick && !known.entry.driver.is_skipped);
        sick.count() > policy.repair.max_unhealthy.of(self.nodes.len())
    }

    fn must_schedule(&self, now: Timestamp) -> bool {
        self.scheduled.is_none_or(|scheduled| {
            earlier(scheduled.until, self.deadlines.next()).is_some_and(|at| at <= now)
                || scheduled.unstored_at.is_some_and(|second| second != now.as_second())
        })
    }

    fn enter(&mut self, name: &Arc<str>, entry: Option<Entry>) {
        match (self.nodes.get_mut(name), entry) {
            (Some(known), Some(entry)) if known.entry == entry => return,
            (None, None) => return,
            (Some(known), Some(entry)) => known.entry = entry,
            (None, Some(entry)) => {
                self.nodes.insert(name.clone(), Box::new(Known { entry, turn: Turn::Alone, rank: 0 }));
            }
            (Some(_), None) => {
                self.nodes.remove(name);
                self.note(name, None, None);
            }
        }
        self.scheduled = None;
    }

    /// Adds the nodes whose turn has changed to `looked_at`.
    fn schedule(&mut self, cx: Context, looked_at: &mut BTreeSet<Arc<str>>) {
        let entries: Vec<_> = self.nodes.values().map(|known| &known.entry).collect();
        let schedule = schedule(Roster {
            entries: &entries,
            policy: cx.policy,
            release: &cx.fleet.release,
            is_held: cx.fleet.hold.is_some(),
            is_settling: entries.iter().any(|entry| entry.settling),
            driver_works: entries.iter().any(|entry| entry.driver.is_well),
            now: cx.now,
        });
        let taints_change = self.steers_jobs != schedule.steers_jobs;
        for ((name, known), (turn, rank)) in self.nodes.iter_mut().zip(schedule.turns) {
            if known.turn != turn || (taints_change && matches!(known.entry.place, Place::Waiting(_))) {
                looked_at.insert(name.clone());
            }
            (known.turn, known.rank) = (turn, rank);
        }
        let is_stored = cx.fleet.release.stored == Some(&schedule.report.rollout);
        let unstored_at = (!is_stored).then(|| cx.now.as_second());
        self.scheduled = Some(Scheduled { until: schedule.report.wake_at, unstored_at });
        (self.steers_jobs, self.report) = (schedule.steers_jobs, schedule.report);
    }

    fn note(&mut self, name: &Arc<str>, deadline: Option<Timestamp>, labels: Option<LabelUpdate>) {
        self.deadlines.set(name, deadline);
        self.labels_due.values_mut().for_each(|nodes| _ = nodes.remove(name));
        if let Some(kind) = labels {
            self.labels_due.entry(kind).or_default().insert(name.clone());
        }
    }

    fn label_steps<'a>(
        &self,
        cx: Context<'_, 'a>,
        member_of: impl Fn(&str) -> Option<Member<'a>>,
    ) -> Vec<Step<'a, &'a str>> {
        let next = self.labels_due.values().flat_map(|nodes| nodes.iter().take(MOST_LABEL_UPDATES));
        let step = |name: &Arc<str>| {
            let member = member_of(name)?;
            let (_, patch) =
                node::conclude(cx, &member, &self.nodes.get(name)?.turn, self.steers_jobs).labels?;
            let action = Action::Patch { patch, detach: false, transition: None };
            Some(Step { member: member.node.name.as_str(), action, takes_slot: false })
        };
        next.filter_map(step).collect()
    }
}
