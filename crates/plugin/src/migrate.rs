//! `migrate`: what a move between NVIDIA's operator and this one would do, and the commands for it.
//!
//! Planning only reads. The commands are Helm's, kubectl's, and this plugin's own [`MigrationTask`]s.

mod check;
mod cordons;
mod installation;
mod installer;
mod obstacles;
pub(crate) mod release;
mod scraping;
mod shell;
mod task;
mod tasks;
mod values;
mod way_back;
mod way_in;

use gpu_driver_decide::Site;
use jiff::Timestamp;
use kube::Client;
use serde::Serialize;

pub use self::check::{MigrationCheck, Requirement, check_migration, check_way_back};
use self::installation::Installation;
pub use self::shell::{MigrateOptions, MigrationStep};
pub use self::task::MigrationTask;
pub use self::tasks::run_migration_task;
pub use self::way_back::{WayBack, way_back};
use crate::output::{self, Tone};
use crate::{Error, Format, Report, Snapshot, Takeover};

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
    /// What else the user should know.
    pub notes: Vec<String>,
}

/// Inspects a cluster that NVIDIA's operator manages, or did. Without `namespace`, that operator's is looked up.
pub async fn migrate(
    client: &Client,
    namespace: Option<&str>,
    options: &MigrateOptions,
) -> Result<Migration, Error> {
    let found = Installation::find(client, namespace).await?;
    found.expect_resources()?;
    let values = values::for_our_chart(&found, options)?;
    let snapshot = match &found.ours {
        Some(_) => Snapshot::load(client, Some(&found.namespace)).await?,
        None => {
            let site = Site::from_environment(&found.namespace, |name| values::variable(&values, name));
            Snapshot::load_for(client, site).await?
        }
    };
    let mut notes = snapshot.notes.clone();
    notes.extend(way_in::notes(&found, &values, options));
    let cordoned = cordons::in_doubt(&snapshot);
    let is_done = found.theirs.is_none()
        && check_migration(client, Some(&found.namespace)).await.is_ok_and(|it| it.done);
    if is_done {
        let notes = vec!["this operator manages the cluster already, so there is nothing to do".into()];
        return Ok(Migration {
            namespace: found.namespace,
            takeover: Takeover::default(),
            values,
            steps: Vec::new(),
            notes,
        });
    }
    Ok(Migration {
        takeover: snapshot.takeover(Timestamp::now())?,
        steps: way_in::left_to_do(&found, &values, &cordoned, options)?,
        namespace: found.namespace,
        values,
        notes,
    })
}

impl Migration {
    /// The steps as a shell script that stops at the first failure, and can be run again.
    pub fn script(&self) -> String {
        shell::script(&self.steps, &self.notes)
    }
}

impl Report for Migration {
    fn print(&self, format: Format) -> Result<String, Error> {
        output::print(self, format, |page| {
            if !self.steps.is_empty() {
                self.takeover.write(page);
            }
            shell::write_steps(page, &self.steps, &self.notes);
            page.line(Tone::Good, "Nothing has been changed. With --script, only the commands are printed.");
        })
    }
}
