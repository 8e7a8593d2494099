//! What a forecast found.

use std::collections::{BTreeMap, BTreeSet};

use gpu_driver_api::{Reason, State};
use jiff::Timestamp;
use serde::Serialize;

use super::components::{self, ComponentPlan};
use super::jobs::{self, JobPlan};
use crate::error::Error;
use crate::explain::Wait;
use crate::output::{self, Format, Page, Report, Tone, count, some_of};

/// The answer of `plan`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// The objects of the manifest that bear on drivers or components.
    pub applied: Vec<Applied>,
    /// The groups of nodes that are out of service together, in order.
    pub waves: Vec<Wave>,
    /// Every node that has a driver, or is due one or maintenance, by name.
    pub nodes: Vec<NodePlan>,
    /// The jobs that lose pods, by name. A pod that is part of no job shows only under its node.
    pub jobs: Vec<JobPlan>,
    /// How each driver ends up.
    pub drivers: Vec<Ending>,
    /// Every component that there is, before or after.
    pub components: Vec<ComponentPlan>,
    /// What the forecast could not take into account.
    pub notes: Vec<String>,
}

/// One object of a manifest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Applied {
    /// Its kind and name, such as `NVIDIADriver/training`.
    pub object: String,
    /// `created`, `changed`, `unchanged` or `deleted`.
    pub change: &'static str,
}

/// Nodes that start together.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Wave {
    /// When, if each wave takes the time assumed and a promotion is given at once.
    pub starts: Timestamp,
    /// What it waits for, besides the wave before.
    pub after: BTreeSet<Reason>,
    /// Its nodes.
    pub nodes: Vec<String>,
}

/// What happens to a node's driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Effect {
    /// The node is cordoned and emptied of GPU pods, for a new driver or for maintenance.
    Drain,
    /// Its driver pod is replaced, and its jobs stay.
    Restart,
    /// It is cordoned for a repair that leaves its jobs and its driver as they are.
    Repair,
    /// It is emptied, and goes to another driver or pool.
    Move,
    /// It is emptied, and loses its driver.
    Remove,
    /// It gets a driver, having had none.
    Install,
    /// Something should happen to it, but cannot.
    Blocked,
    /// It is left alone.
    None,
}

impl Effect {
    pub(crate) fn as_done(self) -> &'static str {
        match self {
            Self::Drain => "drained",
            Self::Restart => "restarted",
            Self::Repair => "cordoned",
            Self::Move => "moved",
            Self::Remove => "left without a driver",
            Self::Install => "given a driver",
            Self::Blocked => "blocked",
            Self::None => "left alone",
        }
    }
}

/// One node in a [`Plan`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct NodePlan {
    /// Its name.
    pub name: String,
    /// The driver that owns it in the end.
    pub driver: Option<String>,
    /// What happens to it.
    pub effect: Effect,
    /// The wave in which it is cordoned, from 1.
    pub wave: Option<usize>,
    /// Whether it goes first.
    pub canary: bool,
    /// Whether the images are pulled before it is cordoned.
    pub pre_pull: bool,
    /// Its reboot, repair, MIG layout or switch of workload. They are assumed to work.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub maintenance: Vec<String>,
    /// The `validation.tests` that run on it, in order. They are assumed to pass.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tests: Vec<String>,
    /// Its driver image now.
    pub image_before: Option<String>,
    /// Its driver image in the end.
    pub image_after: Option<String>,
    /// The pods that are evicted from it.
    pub evicts: Vec<String>,
    /// The pods whose end it waits for, however long that takes.
    pub waits_for: Vec<String>,
    /// What is wrong with it already, for which it goes last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub already_unhealthy: Option<String>,
    /// What it still waits for in the end.
    pub blocked_by: Option<Wait>,
}

/// How a driver ends up.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Ending {
    /// An NVIDIADriver's name, or `clusterpolicy/NAME`.
    pub name: String,
    /// Its `status.state`.
    pub state: State,
    /// What is wrong with it as a whole.
    pub problem: Option<Wait>,
}

impl Report for Plan {
    fn print(&self, format: Format) -> Result<String, Error> {
        output::print(self, format, |page| {
            for applied in &self.applied {
                page.line(Tone::Heading, format!("{} would be {}", applied.object, applied.change));
            }
            self.write_waves(page);
            jobs::write_table(&self.jobs, page);
            self.write_blockers(page);
            let unhealthy = self
                .nodes
                .iter()
                .filter_map(|node| Some((Tone::Plain, [node.name.clone(), node.already_unhealthy.clone()?])));
            page.table(["ALREADY UNHEALTHY, SO LAST", "BECAUSE"], unhealthy.collect());
            components::write(&self.components, page);
            self.write_summary(page);
        })
    }
}

impl Plan {
    /// Whether everything that the manifest asks for would come about.
    pub fn completes(&self) -> bool {
        let failing = |driver: &Ending| driver.problem.is_some() && driver.state != State::Disabled;
        self.nodes.iter().all(|node| node.blocked_by.is_none())
            && !self.drivers.iter().any(failing)
            && self.components.iter().all(|component| component.problem.is_none())
    }

    fn write_waves(&self, page: &mut Page) {
        let touched =
            |node: &&NodePlan| node.wave.is_some() || !matches!(node.effect, Effect::None | Effect::Blocked);
        let mut nodes: Vec<_> = self.nodes.iter().filter(touched).collect();
        nodes.sort_by_key(|node| node.wave);
        let rows = nodes.into_iter().map(|node| {
            let mut effect = node.effect.as_done().to_owned();
            let remarks = [(node.canary, ", canary"), (node.pre_pull, ", pre-pulled")];
            effect.extend(remarks.iter().filter(|(applies, _)| *applies).map(|(_, remark)| *remark));
            effect.extend(node.maintenance.iter().map(|task| format!(", {task}")));
            let pods =
                [("waits for", &node.waits_for), ("evicts", &node.evicts), ("runs", &node.tests)].into_iter();
            let pods = pods
                .filter(|(_, pods)| !pods.is_empty())
                .map(|(verb, pods)| format!("{verb} {}", pods.join(", ")));
            let tag = node.image_after.as_deref().and_then(|image| image.rsplit([':', '/']).next());
            let cells = [
                node.wave.map_or("-".into(), |wave| wave.to_string()),
                node.name.clone(),
                node.driver.clone().unwrap_or("-".into()),
                effect,
                tag.unwrap_or("-").into(),
                pods.collect::<Vec<_>>().join("; "),
            ];
            (if node.blocked_by.is_some() { Tone::Bad } else { Tone::Plain }, cells)
        });
        page.gap();
        page.table(["WAVE", "NODE", "DRIVER", "EFFECT", "ENDS ON", "PODS"], rows.collect());
        page.gap();
        for (index, wave) in self.waves.iter().enumerate().filter(|(_, wave)| !wave.after.is_empty()) {
            let gates = wave.after.iter().map(|reason| match reason {
                Reason::Paused => "the end of the pause",
                Reason::OutsideWindow => "a window",
                Reason::WaitingForCanary => "the canaries' soak",
                Reason::AwaitingPromotion => "`kubectl gpu-driver promote`",
                _ => "busy nodes to run empty",
            });
            let gates = gates.collect::<Vec<_>>().join(" and ");
            page.line(
                Tone::Busy,
                format!("Wave {} waits for {gates}, and starts at about {}.", index + 1, wave.starts),
            );
        }
    }

    fn write_blockers(&self, page: &mut Page) {
        // Nodes that were cordoned come first: the others usually wait because of them.
        let mut causes = BTreeMap::<_, (&Wait, Vec<_>)>::new();
        for node in &self.nodes {
            let Some(wait) = &node.blocked_by else { continue };
            let cause = (node.wave.is_none(), wait.reason, &wait.detail);
            causes.entry(cause).or_insert((wait, Vec::new())).1.push(&node.name);
        }
        let nodes = causes.into_iter().map(|((waiting, ..), (wait, nodes))| {
            (format!("{}{}", some_of(&nodes), if waiting { "" } else { " (left cordoned)" }), wait)
        });
        let drivers = self
            .drivers
            .iter()
            .filter_map(|driver| Some((format!("Driver {}", driver.name), driver.problem.as_ref()?)));
        page.gap();
        for (who, wait) in nodes.chain(drivers) {
            let detail = if wait.detail.is_empty() { wait.meaning } else { &wait.detail };
            page.line(Tone::Bad, format!("{who}: {}: {detail}", wait.reason));
            page.line(Tone::Plain, format!("  What to do: {}", wait.advice));
        }
    }

    fn write_summary(&self, page: &mut Page) {
        let mut effects = BTreeMap::<_, usize>::new();
        self.nodes.iter().for_each(|node| *effects.entry(node.effect).or_default() += 1);
        let effects = effects
            .into_iter()
            .map(|(effect, nodes)| format!("{} {}", count(nodes, "node"), effect.as_done()));
        let evicted = count(self.nodes.iter().map(|node| node.evicts.len()).sum(), "pod");
        let parts: Vec<_> =
            effects.chain([format!("{evicted} evicted"), count(self.waves.len(), "wave")]).collect();
        page.gap();
        let tone = if self.completes() { Tone::Good } else { Tone::Bad };
        page.line(tone, format!("{}.", parts.join(", ")));
        components::summary(&self.components).into_iter().for_each(|summary| page.line(tone, summary));
        self.notes.iter().for_each(|note| page.line(Tone::Plain, format!("Note: {note}.")));
    }
}
