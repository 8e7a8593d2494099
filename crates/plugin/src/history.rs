//! `history`: a driver's last rollouts.

use gpu_driver_api::{RolloutOutcome, RolloutRecord};
use jiff::Timestamp;
use kube::Client;
use serde::Serialize;

use crate::output::{self, Page, Tone};
use crate::{Error, Format, Report, drivers};

/// The answer of `history`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct History {
    /// The drivers.
    pub drivers: Vec<DriverHistory>,
    #[serde(skip)]
    now: Timestamp,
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
    if driver.is_some() || shown.is_empty() {
        shown = vec![drivers::choose(&all, driver)?];
    }
    let drivers = shown.into_iter().map(|driver| DriverHistory {
        name: driver.id.to_string(),
        rollouts: driver.status.as_ref().map(|status| status.history.clone()).unwrap_or_default(),
    });
    Ok(History { drivers: drivers.collect(), now: Timestamp::now() })
}

impl Report for History {
    fn print(&self, format: Format) -> Result<String, Error> {
        output::print(self, format, |page| {
            self.drivers.iter().for_each(|driver| driver.write(page, self.now))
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
