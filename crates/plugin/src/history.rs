//! `history`: a driver's last rollouts, and its nodes' maintenance.

use std::cmp::Reverse;

use gpu_driver_api::{RolloutOutcome, RolloutRecord, keys};
use gpu_driver_decide::ResourceKind;
use gpu_driver_model::Node;
use gpu_driver_upgrade::LogEntry;
use jiff::Timestamp;
use kube::Client;
use kube::api::ListParams;
use serde::Serialize;

use crate::fetch::Collection;
use crate::output::{self, Page, Tone};
use crate::{Error, Format, Report, drivers};

const MOST_ROWS: usize = 30;

/// The answer of `history`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct History {
    /// The drivers.
    pub drivers: Vec<DriverHistory>,
    /// The nodes' reboots, repairs, MIG layouts and switches, the latest first. Empty if the user may not list nodes.
    pub maintenance: Vec<NodeHistory>,
    #[serde(skip)]
    now: Timestamp,
}

/// One time that a node was out of service for maintenance.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct NodeHistory {
    /// The node.
    pub node: String,
    /// What was done, and how that ended.
    #[serde(flatten)]
    pub entry: LogEntry,
}

/// One driver in a [`History`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DriverHistory {
    /// An NVIDIADriver's name, or `clusterpolicy/NAME`.
    pub name: String,
    /// Its `status.history`, the latest rollout first.
    pub rollouts: Vec<RolloutRecord>,
}

/// The last rollouts of one driver, or of all.
pub async fn history(client: &Client, driver: Option<&str>) -> Result<History, Error> {
    let all = drivers::list(client).await?;
    let mut shown: Vec<_> = all.iter().filter(|driver| driver.runs_driver).collect();
    let mut nodes = maintained_nodes(client).await?;
    if driver.is_some() || (shown.is_empty() && nodes.is_empty()) {
        let chosen = drivers::choose(&all, driver)?;
        let owner = (chosen.id.kind == ResourceKind::NvidiaDriver).then_some(&*chosen.id.name);
        nodes.retain(|node| node.labels.get(keys::OWNER) == owner);
        shown = vec![chosen];
    }
    let of_node = |node: Node| {
        LogEntry::all(&node).into_iter().map(move |entry| NodeHistory { node: node.name.clone(), entry })
    };
    let mut maintenance: Vec<_> = nodes.into_iter().flat_map(of_node).collect();
    maintenance.sort_by_key(|it| Reverse(it.entry.started));
    let drivers = shown.into_iter().map(|driver| DriverHistory {
        name: driver.id.to_string(),
        rollouts: driver.status.as_ref().map(|status| status.history.clone()).unwrap_or_default(),
    });
    Ok(History { drivers: drivers.collect(), maintenance, now: Timestamp::now() })
}

async fn maintained_nodes(client: &Client) -> Result<Vec<Node>, Error> {
    let has_log = |node: Node| node.annotations.contains(keys::MAINTENANCE_LOG).then_some(node);
    let with_gpus = ListParams::default().labels(keys::GPU_PRESENT);
    match Collection::v1("", "nodes", None).list_trimmed(client, with_gpus, has_log).await {
        Err(error) if error.code() == Some(403) => Ok(Vec::new()),
        listed => listed.map_err(Error::during("list nodes")),
    }
}

pub(crate) fn write_maintenance<'a>(page: &mut Page, entries: impl Iterator<Item = (&'a str, &'a LogEntry)>) {
    let row = |(node, entry): (&str, &LogEntry)| {
        let (tone, outcome) = match &*entry.outcome {
            "" => (Tone::Busy, "UnderWay"),
            "Done" => (Tone::Plain, "Done"),
            failure => (Tone::Bad, failure),
        };
        let tasks: Vec<_> = entry.tasks.iter().map(ToString::to_string).collect();
        let fault =
            if outcome.contains(&entry.fault) { String::new() } else { format!("; for {}", entry.fault) };
        let (started, took) = (format!("{:.0}", entry.started), output::duration(entry.seconds.into()));
        (
            tone,
            [
                started,
                took,
                node.into(),
                tasks.join(", "),
                entry.evictions.to_string(),
                format!("{outcome}{fault}"),
            ],
        )
    };
    let rows: Vec<_> = entries.map(row).collect();
    if !rows.is_empty() {
        page.gap();
        page.table(["STARTED", "TOOK", "NODE", "MAINTENANCE", "EVICTIONS", "OUTCOME"], rows);
    }
}

impl Report for History {
    fn print(&self, format: Format) -> Result<String, Error> {
        output::print(self, format, |page| {
            self.drivers.iter().for_each(|driver| driver.write(page, self.now));
            write_maintenance(page, self.maintenance.iter().take(MOST_ROWS).map(|it| (&*it.node, &it.entry)));
            if let more @ 1.. = self.maintenance.len().saturating_sub(MOST_ROWS) {
                page.line(Tone::Plain, format!("  and {more} more, which `-o yaml` shows"));
            }
        })
    }
}

impl DriverHistory {
    fn write(&self, page: &mut Page, now: Timestamp) {
        page.gap();
        page.line(Tone::Heading, format!("{}:", self.name));
        if self.rollouts.is_empty() {
            page.line(Tone::Plain, "  No rollout is recorded.");
        }
        page.table(
            ["STARTED", "TOOK", "FROM", "TO", "OUTCOME", "NODES", "EVICTIONS", "OUT OF SERVICE", "ROLLOUT"],
            self.rollouts.iter().map(|record| row(record, now)).collect(),
        );
        let phases: Vec<_> = self.rollouts.iter().filter_map(phases).collect();
        if !phases.is_empty() {
            page.gap();
            page.line(Tone::Plain, "  A node's time out of service, on average:");
            page.table(["EMPTYING", "STARTING DRIVER", "VALIDATING", "ROLLOUT"], phases);
        }
    }
}

fn row(record: &RolloutRecord, now: Timestamp) -> (Tone, [String; 9]) {
    let tone = match record.outcome {
        RolloutOutcome::Complete | RolloutOutcome::Superseded => Tone::Plain,
        RolloutOutcome::UnderWay => Tone::Busy,
        _ => Tone::Bad,
    };
    let started = record.started.as_ref().map(|time| time.0);
    let finished = record.finished.as_ref().map_or(now, |time| time.0);
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
    let cells = [
        or_dash(started.map(|started| started.to_string())),
        or_dash(started.map(|started| output::age(started, finished))),
        or_dash(record.from.clone()),
        record.to.clone(),
        record.outcome.to_string(),
        record.cost.nodes.to_string(),
        record.cost.evictions.to_string(),
        output::duration(record.cost.node_seconds_out_of_service),
        record.id.clone(),
    ];
    (tone, cells)
}

/// `None` for a rollout of a release that did not record them.
fn phases(RolloutRecord { id, cost, .. }: &RolloutRecord) -> Option<(Tone, [String; 4])> {
    let all = [cost.node_seconds_emptying, cost.node_seconds_starting_driver, cost.node_seconds_validating];
    let [emptying, driver, validating] = all.map(|seconds| output::duration(seconds / cost.nodes.max(1)));
    (all != [0; 3] && cost.nodes > 0).then(|| (Tone::Plain, [emptying, driver, validating, id.clone()]))
}
