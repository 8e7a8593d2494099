//! `migrate`: what taking over from NVIDIA's operator would do, and the commands for it. It only reads.

mod check;
mod cordons;
mod installation;
mod release;
mod steps;
mod values;

use gpu_driver_decide::Site;
use jiff::Timestamp;
use kube::Client;
use serde::Serialize;

pub use self::check::{MigrationCheck, Requirement, check_migration};
use self::installation::Installation;
pub use self::steps::{MigrateOptions, MigrationStep};
use crate::output::{self, Tone};
use crate::{Error, Format, Report, Snapshot, Takeover, harmless};

/// The answer of `migrate`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Migration {
    /// The namespace of both operators.
    pub namespace: String,
    /// What would happen to the drivers and components.
    pub takeover: Takeover,
    /// The values for our chart.
    pub values: serde_json::Value,
    /// What is left to do, in order.
    pub steps: Vec<MigrationStep>,
    /// What could not be read, and what follows from that.
    pub notes: Vec<String>,
}

/// Inspects a cluster that NVIDIA's operator manages, or did. Without `namespace`, that operator's is looked up.
pub async fn migrate(
    client: &Client,
    namespace: Option<&str>,
    options: &MigrateOptions,
) -> Result<Migration, Error> {
    let found = Installation::find(client, namespace).await?;
    if found.resources.is_empty() {
        return Err(Error::NotFound(
            "there is no ClusterPolicy, GPUCluster or NVIDIADriver to take over; check --context, or just install the chart"
                .into(),
        ));
    }
    let values = values::for_our_chart(&found, options.repository.as_deref());
    let snapshot = match &found.ours {
        Some(_) => Snapshot::load(client, Some(&found.namespace)).await?,
        None => {
            let site = Site::from_environment(&found.namespace, |name| values::variable(&values, name));
            Snapshot::load_for(client, site).await?
        }
    };
    let mut notes = snapshot.notes.clone();
    if let Err(cause) = &found.releases {
        notes.push(format!(
            "Helm's releases cannot be read, so the Deployment's annotation names NVIDIA's: {cause}"
        ));
    }
    let cordoned = cordons::in_doubt(&snapshot);
    Ok(Migration {
        takeover: snapshot.takeover(Timestamp::now())?,
        steps: steps::left_to_do(&found, &values, &cordoned, options)?,
        namespace: found.namespace,
        values,
        notes,
    })
}

impl Migration {
    /// The steps as a shell script that stops at the first failure.
    pub fn script(&self) -> String {
        let mut lines = vec!["#!/bin/sh".to_owned(), "set -eu".to_owned()];
        lines.extend(self.notes.iter().map(|note| format!("# Note: {note}.")));
        for step in &self.steps {
            lines.extend([String::new(), format!("# {}", step.purpose)]);
            lines.extend(step.commands.iter().flat_map(|command| command.lines()).map(String::from));
        }
        lines.iter().map(|line| harmless(line) + "\n").collect()
    }
}

impl Report for Migration {
    fn print(&self, format: Format) -> Result<String, Error> {
        output::print(self, format, |page| {
            self.takeover.write(page);
            for (number, step) in (1..).zip(&self.steps) {
                page.gap();
                page.line(Tone::Heading, format!("# {number}. {}", step.purpose));
                step.commands
                    .iter()
                    .flat_map(|command| command.lines())
                    .for_each(|line| page.line(Tone::Plain, line));
            }
            page.gap();
            self.notes.iter().for_each(|note| page.line(Tone::Plain, format!("Note: {note}.")));
            page.line(Tone::Good, "Nothing has been changed. With --script, only the commands are printed.");
        })
    }
}
