//! What this operator would do to a cluster as it stands, if it began to act now.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use gpu_driver_api::{UpgradeState, keys};
use gpu_driver_decide::{Input, Site, Update};
use gpu_driver_sim::Objects;
use gpu_driver_watch::{COMPONENT_KINDS, Observation, watch_cluster};
use jiff::Timestamp;
use kube::{Client, ResourceExt};
use serde::Serialize;
use tokio::time::{Instant, timeout_at};

use crate::output::{self, Page, Tone, count, some_of};
use crate::{ComponentEffect, Effect, Error, Format, NodePlan, Plan, PlanOptions, Report, Snapshot};

/// A watch rests this many times as long as its last forecast took, and at least [`SHORTEST_REST`].
const REST_FACTOR: u32 = 50;
const SHORTEST_REST: Duration = Duration::from_secs(2);

/// What taking over would do.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Takeover {
    /// The DaemonSets that it would manage.
    pub adopted: Vec<String>,
    /// The pods that would start, stop or restart.
    pub disruptions: Vec<Disruption>,
    /// What would keep a node, a driver or a component from being ready.
    pub problems: Vec<String>,
    /// The settings that it would not act on.
    pub not_acted_on: Vec<String>,
}

/// One thing that would happen to the pods of a driver or component.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Disruption {
    /// What happens, such as `driver default: drained`.
    pub what: String,
    /// Why.
    pub why: String,
    /// Where.
    pub nodes: Vec<String>,
}

impl Snapshot {
    /// Forecasts the takeover, with our CRDs in place, as the chart puts them.
    pub fn takeover(mut self, now: Timestamp) -> Result<Takeover, Error> {
        let ours =
            gpu_driver_api::crds().into_iter().map(|crd| serde_json::from_value(serde_json::to_value(crd)?));
        let ours = ours.collect::<Result<_, _>>().map_err(|error| Error::Format(error.to_string()))?;
        self.apply(Input::Schemas(Update::Listed(ours)));
        let before = self.objects().clone();
        let (plan, after) = self.play(&[], now, PlanOptions::default())?;

        let is_ours = |name: &&String| {
            after.objects().sets.get(*name).is_some_and(|set| {
                set.0.annotations().contains_key(keys::DAEMON_SET_RECORD)
                    || set.0.labels().contains_key(gpu_driver_render::components::PART_LABEL)
            })
        };
        let drivers: BTreeMap<_, _> = after.drivers().filter_map(|it| Some((it.id, it.status?))).collect();
        let statuses: BTreeMap<_, _> =
            drivers.iter().map(|(id, status)| (id.clone(), status)).chain(after.stacks()).collect();
        let notes = statuses
            .iter()
            .flat_map(|(id, it)| it.not_acted_on.iter().map(move |note| format!("{id}: {note}")));
        Ok(Takeover {
            adopted: before.sets.keys().filter(is_ours).cloned().collect(),
            disruptions: of_drivers(&plan, &before).chain(of_components(&plan)).collect(),
            problems: problems(&plan),
            not_acted_on: notes.collect(),
        })
    }
}

fn is_disturbed(node: &NodePlan) -> bool {
    !matches!(node.effect, Effect::None | Effect::Blocked)
}

fn of_drivers(plan: &Plan, before: &Objects) -> impl Iterator<Item = Disruption> {
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for node in plan.nodes.iter().filter(|node| is_disturbed(node)) {
        let label = before.nodes.get(&node.name).and_then(|it| it.labels.get(keys::UPGRADE_STATE));
        let why = match (&node.image_before, &node.image_after) {
            (None, _) => "it has no driver pod".into(),
            (_, None) => "no driver's selector and affinity match it".into(),
            (Some(old), Some(new)) if old != new => format!("it runs {old}, and is due {new}"),
            _ if label.and_then(UpgradeState::parse).is_some_and(UpgradeState::in_progress) => {
                "its upgrade has already begun".into()
            }
            _ if node.effect == Effect::Move => "it belongs in another DaemonSet".into(),
            _ => "its pod lacks a setting of the resource, such as a probe or a sidecar's args".into(),
        };
        let driver = node.driver.as_ref().map_or("driver".into(), |name| format!("driver {name}"));
        alike
            .entry((format!("{driver}: {}", node.effect.as_done()), why))
            .or_default()
            .push(node.name.clone());
    }
    alike.into_iter().map(|((what, why), nodes)| Disruption { what, why, nodes })
}

fn of_components(plan: &Plan) -> impl Iterator<Item = Disruption> {
    let changes_driver = |name: &&String| {
        plan.nodes.binary_search_by_key(name, |node| &node.name).is_ok_and(|at| is_disturbed(&plan.nodes[at]))
    };
    let mut all = Vec::new();
    for component in plan.components.iter().filter(|it| it.effect != ComponentEffect::None) {
        for (verb, nodes, why) in [
            (
                "restarted",
                &component.restarts_on,
                "its pods lack a setting of the resource, or are for another runtime",
            ),
            ("started", &component.starts_on, "the resource asks for it there"),
            ("stopped", &component.stops_on, "the resource does not ask for it there"),
        ] {
            // Components stop and start with their node's driver, which is reported already.
            let nodes: Vec<_> = nodes.iter().filter(|name| !changes_driver(name)).cloned().collect();
            if !nodes.is_empty() {
                all.push(Disruption { what: format!("{}: {verb}", component.name), why: why.into(), nodes });
            }
        }
    }
    all.into_iter()
}

fn problems(plan: &Plan) -> Vec<String> {
    let mut blocked = BTreeMap::<_, Vec<_>>::new();
    for node in &plan.nodes {
        if let Some(wait) = &node.blocked_by {
            let detail = if wait.detail.is_empty() { wait.meaning } else { &wait.detail };
            blocked.entry((wait.reason, detail)).or_default().push(&node.name);
        }
    }
    let nodes = blocked
        .into_iter()
        .map(|((reason, detail), nodes)| format!("{}: {reason}: {detail}", some_of(&nodes)));
    let drivers =
        plan.drivers.iter().filter_map(|it| Some(format!("{}: {}", it.name, it.problem.as_ref()?.detail)));
    let components =
        plan.components.iter().filter_map(|it| Some(format!("{}: {}", it.name, it.problem.as_ref()?)));
    drivers.chain(nodes).chain(components).collect()
}

impl Takeover {
    pub(crate) fn write(&self, page: &mut Page) {
        let mut list = |tone, heading: String, lines: &[String]| {
            page.gap();
            page.line(Tone::Heading, heading);
            lines.iter().for_each(|line| page.line(tone, format!("  {line}")));
        };
        list(Tone::Plain, format!("Would adopt {}", count(self.adopted.len(), "DaemonSet")), &self.adopted);
        let disruptions = self.disruptions.iter().map(|Disruption { what, why, nodes }| {
            format!("{what} on {} ({}), because {why}", count(nodes.len(), "node"), some_of(nodes))
        });
        let heading =
            if self.disruptions.is_empty() { "Would restart no pod" } else { "Would restart, start or stop" };
        list(Tone::Busy, heading.into(), &disruptions.collect::<Vec<_>>());
        for (tone, heading, lines) in [
            (Tone::Bad, "Would not be ready", &self.problems),
            (Tone::Plain, "Would not act on", &self.not_acted_on),
        ] {
            if !lines.is_empty() {
                list(tone, heading.into(), lines);
            }
        }
    }
}

impl Report for Takeover {
    fn print(&self, format: Format) -> Result<String, Error> {
        output::print(self, format, |page| self.write(page))
    }
}

/// Follows a cluster that another operator manages. It only lists and watches.
pub struct TakeoverWatch {
    observations: BoxStream<'static, Observation>,
    snapshot: Snapshot,
    is_synced: bool,
    has_news: bool,
    rested_at: Instant,
    last: Option<Takeover>,
}

impl TakeoverWatch {
    /// Watches what an operator with these settings would.
    pub fn new(client: &Client, site: Site) -> Self {
        Self {
            observations: watch_cluster(client, &site.namespace, COMPONENT_KINDS).boxed(),
            snapshot: Snapshot::new(site),
            is_synced: false,
            has_news: false,
            rested_at: Instant::now(),
            last: None,
        }
    }

    /// The first forecast, and then each that differs from the one before. It can be called again after an error.
    pub async fn next(&mut self) -> Result<Takeover, Error> {
        loop {
            while !(self.is_synced && self.has_news) {
                self.receive().await?;
            }
            while let Ok(received) = timeout_at(self.rested_at, self.receive()).await {
                received?;
            }
            self.has_news = false;
            let (snapshot, started) = (self.snapshot.clone(), Instant::now());
            // On a large fleet it takes seconds, in which the caller must still answer probes.
            let forecast = tokio::task::spawn_blocking(|| snapshot.takeover(Timestamp::now())).await;
            self.rested_at = Instant::now() + (started.elapsed() * REST_FACTOR).max(SHORTEST_REST);
            let takeover = forecast.map_err(|error| Error::NotApplicable(error.to_string()))??;
            if self.last.as_ref() != Some(&takeover) {
                return Ok(self.last.insert(takeover).clone());
            }
        }
    }

    async fn receive(&mut self) -> Result<(), Error> {
        match self.observations.next().await {
            Some(Observation::Changed(input)) => {
                self.snapshot.apply(input);
                self.has_news = true;
            }
            Some(Observation::Synced) => self.is_synced = true,
            Some(Observation::Failed { kind, error }) => {
                return Err(Error::during(format!("watch {kind}"))(error));
            }
            Some(_) => {}
            None => std::future::pending().await,
        }
        Ok(())
    }
}
