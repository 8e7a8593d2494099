//! Carrying out a [`MigrationTask`].

mod adoption;
mod drivers;
mod lease;
mod removal;
mod waiting;

use kube::Client;

use super::cordons;
use super::installation::Installation;
use super::shell::MigrateOptions;
use super::task::MigrationTask;
use crate::{Done, Error, Manifest};

/// Carries out a task. [`MigrationTask::Adopt`] needs [`MigrateOptions::release`], and that release's objects as
/// `manifest`.
pub async fn run_migration_task(
    client: &Client,
    namespace: Option<&str>,
    task: MigrationTask,
    options: &MigrateOptions,
    manifest: &Manifest,
) -> Result<Done, Error> {
    let found = Installation::find(client, namespace).await?;
    found.expect_resources()?;
    let message = match task {
        MigrationTask::Cordons if options.lifts_cordons => cordons::hand_over(client).await,
        MigrationTask::Cordons => Ok("the cordons are left to you".into()),
        MigrationTask::TakeOver => lease::take_over(client, &found, options.lifts_cordons).await,
        MigrationTask::Adopt => {
            let name = options
                .release
                .as_ref()
                .ok_or_else(|| Error::NotFound("name the release with --release".into()))?;
            adoption::adopt(client, &found, name, manifest).await
        }
        MigrationTask::RemoveNvidias => removal::remove_nvidias(client, &found).await,
        MigrationTask::HoldDrivers => drivers::hold(client, &found).await,
        MigrationTask::HandBack => {
            // For the nodes that have joined, and whatever else has happened, while Helm was at work.
            drivers::hold(client, &found).await?;
            lease::hand_back(client, &found).await
        }
        MigrationTask::ReleaseDrivers => drivers::release(client, &found).await,
        MigrationTask::RemoveOurs => removal::remove_ours(client, &found).await,
    }?;
    Ok(Done { name: task.name().into(), changed: true, message })
}
