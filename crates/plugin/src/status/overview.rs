//! The status of the drivers and components at one moment.

use gpu_driver_api::{Blocker, NodeCounts, Reason, RolloutPhase, State, UpgradeState};
use jiff::Timestamp;
use serde::Serialize;

use super::outcome::{Outcome, UNOBSERVED};
use super::{StackStatus, StatusSource};
use crate::drivers::Driver;
use crate::output::{self, Page, Tone, age, count, is_cut, some_of, some_of_blockers};
use crate::{Error, Format, OperatorState, OperatorStatus, Report};

const BAR_WIDTH: i64 = 30;

/// The answer of `status`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Overview {
    /// The worst outcome of any driver that is in use, and of the components.
    pub outcome: Outcome,
    /// Which operator is at work.
    pub operator: OperatorStatus,
    /// The drivers.
    pub drivers: Vec<DriverStatus>,
    /// The components, by the resource that asks for them.
    pub stacks: Vec<StackStatus>,
    #[serde(skip)]
    namespace: String,
    #[serde(skip)]
    now: Timestamp,
}

/// One driver in an [`Overview`].
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct DriverStatus {
    /// An NVIDIADriver's name, or `clusterpolicy/NAME`.
    pub name: String,
    /// Where its rollout stands.
    pub outcome: Outcome,
    /// Whether the operator has seen its latest change. If not, the rest describes an earlier one.
    pub observed: bool,
    /// Where its status comes from.
    pub source: StatusSource,
    /// Its `status.state`.
    pub state: State,
    /// The phase of its rollout.
    pub phase: Option<RolloutPhase>,
    /// Whether it is paused, by its policy or by annotation.
    pub paused: bool,
    /// When that ends by itself.
    pub paused_until: Option<Timestamp>,
    /// Whether its rollout ignores windows and idle waits.
    pub expedited: bool,
    /// How long the nodes that are left will take, besides any wait for a window or a person.
    pub estimated_seconds_left: Option<i64>,
    /// Why it is not done.
    pub reason: Option<Reason>,
    /// The details.
    pub message: Option<String>,
    /// The driver images of its pools.
    pub images: Vec<String>,
    /// How many nodes are where.
    pub nodes: NodeCounts,
    /// The nodes that go first.
    pub canaries: Vec<String>,
    /// When the next window opens, while none is open.
    pub next_window: Option<Timestamp>,
    /// Up to 20 nodes that are in flight or held up, the most pressing first.
    pub blockers: Vec<WaitingNode>,
    /// Up to 20 nodes that have a sick GPU. The reason of each is its remedy.
    pub unhealthy_nodes: Vec<WaitingNode>,
    /// Whether there may be more blockers.
    #[serde(skip)]
    has_more_blockers: bool,
    /// What its spec asks for that the operator does not do.
    pub not_acted_on: Vec<String>,
}

/// A node that is in flight or held up.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct WaitingNode {
    /// Its name.
    pub node: String,
    /// Its state, if it is in flight.
    pub state: Option<UpgradeState>,
    /// What it waits for.
    pub reason: String,
    /// The details.
    pub message: String,
    /// Since when.
    pub since: Option<Timestamp>,
}

impl Overview {
    pub(super) fn new(
        mut drivers: Vec<DriverStatus>,
        mut stacks: Vec<StackStatus>,
        operator: OperatorStatus,
        namespace: &str,
        now: Timestamp,
    ) -> Self {
        let in_use = drivers.iter().filter(|driver| driver.state != State::Disabled || !driver.observed);
        let of_stacks = stacks.iter().filter(|stack| stack.is_in_use()).map(|stack| stack.outcome);
        let mut outcome =
            in_use.map(|driver| driver.outcome).chain(of_stacks).max().unwrap_or(Outcome::Halted);
        for stack in stacks.iter_mut().filter(|stack| drivers.iter().any(|it| it.name == stack.name)) {
            stack.not_acted_on.clear();
        }
        stacks.retain(|stack| stack.is_in_use() || !stack.not_acted_on.is_empty());
        if matches!(operator.state, OperatorState::Absent | OperatorState::Nvidia) {
            outcome = Outcome::Unknown;
            drivers.iter_mut().for_each(|driver| driver.outcome = outcome);
            stacks.iter_mut().for_each(|stack| stack.outcome = outcome);
        }
        Self { outcome, operator, drivers, stacks, namespace: namespace.into(), now }
    }

    fn sources(&self) -> impl Iterator<Item = StatusSource> {
        self.drivers.iter().map(|driver| driver.source).chain(self.stacks.iter().map(|stack| stack.source))
    }

    /// Whether an unknown outcome may clear up by itself, once this operator has started or taken over.
    pub(super) fn awaits_operator(&self) -> bool {
        let has = |wanted| self.sources().any(|source| source == wanted);
        match self.operator.state {
            _ if has(StatusSource::NvidiaCrd) => false,
            OperatorState::Running => true,
            OperatorState::Absent => !has(StatusSource::NvidiaOperator),
            OperatorState::Nvidia | OperatorState::Unknown => false,
        }
    }

    /// Why the outcome is [`Outcome::Unknown`], if it is.
    pub fn why_unknown(&self) -> Option<&str> {
        (self.outcome == Outcome::Unknown).then(|| match self.operator.state {
            _ if self.sources().any(|it| it == StatusSource::NvidiaCrd) => "the installed CRDs are NVIDIA's",
            OperatorState::Absent | OperatorState::Nvidia => &self.operator.message,
            OperatorState::Running | OperatorState::Unknown => "NVIDIA's operator wrote the status",
        })
    }

    fn write_operator(&self, page: &mut Page) {
        let (message, namespace) = (&self.operator.message, &self.namespace);
        match self.operator.state {
            OperatorState::Running => {}
            OperatorState::Unknown => page.line(Tone::Plain, format!("Note: {message}")),
            OperatorState::Nvidia => {
                page.line(Tone::Bad, format!("Not live: {message}, so this operator is not at work."));
            }
            OperatorState::Absent => {
                page.line(Tone::Bad, format!("Not live: {message}. What follows may be out of date."));
                let advice = format!("kubectl -n {namespace} describe deployment gpu-driver-operator");
                page.line(Tone::Plain, format!("What to do: Start the operator. See `{advice}`."));
            }
        }
    }
}

impl Overview {
    /// For a log: the lines of its text that `earlier` lacked, each under the heading of its driver or resource.
    /// The passing of time is no change, and neither are the components that stop and start with a driver's rollout.
    pub fn changes_since(&self, earlier: &Self) -> Result<String, Error> {
        let mut earlier = Self { now: self.now, ..earlier.clone() };
        for (old, new) in
            earlier.drivers.iter_mut().zip(&self.drivers).filter(|(old, new)| old.nodes == new.nodes)
        {
            old.estimated_seconds_left = new.estimated_seconds_left;
        }
        Ok(output::new_lines(&earlier.for_log()?, &self.clone().for_log()?))
    }

    fn for_log(mut self) -> Result<String, Error> {
        if self.drivers.iter().any(|it| {
            it.outcome == Outcome::UnderWay && it.phase.is_some_and(|phase| phase != RolloutPhase::Complete)
        }) {
            self.stacks.retain(|stack| stack.outcome == Outcome::Halted);
        }
        self.print(Format::Text)
    }
}

impl Report for Overview {
    fn print(&self, format: Format) -> Result<String, Error> {
        output::print(self, format, |page| {
            self.write_operator(page);
            self.drivers.iter().for_each(|driver| driver.write(page, self.now));
            self.stacks.iter().for_each(|stack| stack.write(page, self.now));
        })
    }
}

/// Whether some nodes have failed, and no other is queued or still starting its first driver. A failed first
/// install halts no rollout, so the phase does not show it.
fn only_failed_nodes_remain(nodes: NodeCounts, blockers: &[Blocker]) -> bool {
    let is_starting = |it: &Blocker| it.component.is_none() && it.reason == Reason::DriverNotReady.as_str();
    nodes.failed > 0 && nodes.waiting == 0 && !blockers.iter().any(is_starting)
}

impl DriverStatus {
    pub(super) fn new(
        driver: &Driver,
        source: StatusSource,
        state_of: impl Fn(&str) -> Option<UpgradeState>,
        now: Timestamp,
    ) -> Self {
        let status = driver.status.clone().unwrap_or_default();
        let has_more_blockers = is_cut(&status);
        let (rollout, nodes) = (status.rollout.unwrap_or_default(), status.nodes.unwrap_or_default());
        let progress = driver.condition("Progressing").and_then(|progress| Reason::parse(&progress.reason));
        // A failed pre-pull marks no node as failed, but no node can start either, so it counts as a halt.
        let pulling = |blocker: &Blocker| blocker.reason == Reason::PrePulling.as_str();
        let cannot_pull = matches!(progress, Some(Reason::ImagePullFailed | Reason::BuildFailed))
            && nodes.waiting > 0
            && !status.blockers.iter().any(pulling);
        let none_can_start = nodes.waiting > 0 && driver.condition("Stalled").is_some();
        let failed = cannot_pull
            || none_can_start
            || only_failed_nodes_remain(nodes, &status.blockers)
            || matches!(rollout.phase, Some(RolloutPhase::Halted | RolloutPhase::RolledBack));
        let outcome = match status.state {
            _ if source.is_nvidias() => Outcome::Unknown,
            _ if !driver.is_observed() => Outcome::UnderWay,
            State::Ready => Outcome::Done,
            _ if (failed || driver.fault().is_some()) && nodes.upgrading == 0 => Outcome::Halted,
            _ => Outcome::UnderWay,
        };
        let (reason, message) = match driver.fault() {
            Some((reason, message)) => (Some(reason), Some(message.to_owned())),
            None if rollout.phase == Some(RolloutPhase::RolledBack) => {
                (progress, driver.condition("Error").map(|error| error.message.clone()))
            }
            // A ClusterPolicy whose driver is done may still wait for a component.
            None => (
                progress.filter(|it| status.state != State::Ready && *it != Reason::Reconciled),
                rollout.message,
            ),
        };
        let (paused_by_spec, pause) = (driver.policy.paused == Some(true), driver.pause(now));
        let expedite = rollout.expedite.filter(|request| request.rollout == rollout.id);
        let mut images: Vec<_> = status.pools.into_iter().map(|pool| pool.image).collect();
        images.sort();
        images.dedup();
        let line = |blocker: Blocker| WaitingNode {
            state: state_of(&blocker.node),
            node: blocker.node,
            reason: blocker.reason,
            message: blocker.message,
            since: blocker.since.map(|since| since.0),
        };
        let blockers = status.blockers.into_iter().filter(|it| it.component.is_none()).map(line);
        Self {
            name: driver.id.to_string(),
            outcome,
            observed: driver.is_observed(),
            source,
            state: status.state,
            phase: rollout.phase,
            paused: paused_by_spec || pause.is_some(),
            paused_until: pause.flatten().filter(|_| !paused_by_spec),
            expedited: expedite.is_some_and(|request| request.until.is_none_or(|until| now < until.0))
                && rollout.phase != Some(RolloutPhase::RolledBack),
            estimated_seconds_left: status.estimated_seconds_left,
            reason,
            message,
            images,
            nodes,
            canaries: rollout
                .removal
                .map_or(rollout.canaries, |removal| removal.canaries)
                .unwrap_or_default(),
            next_window: rollout.next_window.map(|time| time.0),
            blockers: blockers.collect(),
            unhealthy_nodes: status.unhealthy_nodes.into_iter().map(line).collect(),
            has_more_blockers,
            not_acted_on: status.not_acted_on,
        }
    }

    fn bar(&self) -> String {
        let NodeCounts { desired, updated, upgrading, failed, .. } = self.nodes;
        // A node in flight may already have its new pod, and must not be drawn twice.
        let finished = updated
            .min(desired.saturating_sub(self.nodes.waiting).saturating_sub(upgrading).saturating_sub(failed));
        let (mut bar, mut nodes) = (String::new(), 0);
        for (part, mark) in [(finished, '#'), (failed, '!'), (upgrading, '>')] {
            nodes += i64::from(part.max(0));
            let end =
                (nodes * BAR_WIDTH / i64::from(desired.max(1))).max(bar.len() as i64 + i64::from(part > 0));
            bar.extend((bar.len() as i64..end.min(BAR_WIDTH)).map(|_| mark));
        }
        format!("[{bar:-<0$}]", BAR_WIDTH as usize)
    }

    fn write(&self, page: &mut Page, now: Timestamp) {
        let NodeCounts { desired, ready, updated, upgrading, waiting, failed, .. } = self.nodes;
        let phase = self.phase.map(|phase| format!(", {phase}")).unwrap_or_default();
        page.gap();
        page.line(
            Tone::Heading,
            format!("{}: {}{phase}{}", self.name, self.state, if self.paused { ", paused" } else { "" }),
        );
        if self.source != StatusSource::Operator {
            return self.source.write(page);
        }
        let tone = self.outcome.tone();
        let counts = format!("{ready} ready, {upgrading} upgrading, {waiting} waiting, {failed} failed");
        page.line(tone, format!("  {} {updated}/{desired} updated, {counts}", self.bar()));
        if !self.images.is_empty() {
            page.line(Tone::Plain, format!("  Image: {}", some_of(&self.images)));
        }
        if !self.observed {
            page.line(Tone::Busy, UNOBSERVED);
        }
        if let Some(reason) = self.reason.filter(|reason| *reason != Reason::Upgrading) {
            page.line(tone, format!("  {reason}: {}", self.message.as_deref().unwrap_or(reason.meaning())));
            page.line(Tone::Plain, format!("  What to do: {}", reason.advice()));
        }
        if !self.canaries.is_empty() && self.outcome != Outcome::Done {
            page.line(Tone::Plain, format!("  Canaries: {}", some_of(&self.canaries)));
        }
        if let Some(opening) = self.next_window {
            page.line(Tone::Plain, format!("  Next window: {opening}"));
        }
        self.write_timing(page);
        self.not_acted_on.iter().for_each(|note| page.line(Tone::Plain, format!("  Note: {note}")));
        self.write_nodes(page, now);
        let sick = self.unhealthy_nodes.iter().map(|it| {
            (
                Tone::Bad,
                [it.node.clone(), it.since.map_or("-".into(), |since| age(since, now)), it.message.clone()],
            )
        });
        page.table(["SICK NODE", "FOR", "GPU, CAUSE AND REMEDY"], sick.collect());
    }

    fn write_timing(&self, page: &mut Page) {
        if let Some(until) = self.paused_until {
            page.line(Tone::Plain, format!("  Paused until {until}"));
        }
        if self.expedited {
            page.line(Tone::Plain, "  Expedited: windows and idle waits are ignored");
        }
        if let Some(left) = self.estimated_seconds_left.map(output::duration) {
            page.line(Tone::Plain, format!("  Time left: about {left}, besides waits for a window"));
        }
    }

    /// One row for each node in flight, and one for each cause that holds others back.
    fn write_nodes(&self, page: &mut Page, now: Timestamp) {
        let alike = |one: &WaitingNode, other: &WaitingNode| {
            one.state.or(other.state).is_none()
                && (&one.reason, &one.message) == (&other.reason, &other.message)
        };
        let rows = self.blockers.chunk_by(alike).filter_map(|group| {
            let (first, names) = (group.first()?, group.iter().map(|each| &each.node).collect::<Vec<_>>());
            let tone = if first.state == Some(UpgradeState::Failed) { Tone::Bad } else { Tone::Plain };
            let state = first.state.map_or("-", UpgradeState::as_str).into();
            let since = first.since.map_or("-".into(), |since| age(since, now));
            Some((
                tone,
                [
                    some_of_blockers(&names, self.has_more_blockers),
                    state,
                    since,
                    first.reason.clone(),
                    first.message.clone(),
                ],
            ))
        });
        page.table(["NODE", "STATE", "FOR", "REASON", "DETAIL"], rows.collect());
        let NodeCounts { upgrading, waiting, failed, .. } = self.nodes;
        let unfinished: usize = [upgrading, waiting, failed].map(|count| count.max(0) as usize).iter().sum();
        if unfinished > self.blockers.len() && !self.blockers.is_empty() {
            page.line(
                Tone::Plain,
                format!("  and {} to go", count(unfinished - self.blockers.len(), "more node")),
            );
        }
    }
}
