//! The parts of a migration's script that the plugin carries out itself. Each can be run again.

mod adoption;
mod drivers;
mod lease;
mod removal;

use std::time::Duration;

use kube::Client;
use tokio::time::Instant;

use super::cordons;
use super::installation::Installation;
use super::shell::MigrateOptions;
use crate::{Done, Error, Manifest};

const PATIENCE: Duration = Duration::from_secs(300);
const PAUSE: Duration = Duration::from_millis(500);

/// One such part. Each refuses to run before its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MigrationTask {
    /// Records the cordons of NVIDIA's operator as ours, if [`MigrateOptions::lifts_cordons`].
    Cordons,
    /// Stops NVIDIA's operator, and waits for proof that ours is at work.
    TakeOver,
    /// Gives the objects of a manifest to a Helm release.
    Adopt,
    /// Deletes NVIDIA's operator and Helm's record of it.
    RemoveNvidias,
    /// Keeps both operators from replacing a driver.
    HoldDrivers,
    /// Stops our operator, and waits for proof that NVIDIA's is at work.
    HandBack,
    /// Marks the running drivers as current, and ends the hold.
    ReleaseDrivers,
    /// Deletes our operator and Helm's record of it.
    RemoveOurs,
}

impl MigrationTask {
    /// All of them.
    pub const ALL: [Self; 8] = [
        Self::Cordons,
        Self::TakeOver,
        Self::Adopt,
        Self::RemoveNvidias,
        Self::HoldDrivers,
        Self::HandBack,
        Self::ReleaseDrivers,
        Self::RemoveOurs,
    ];

    /// Its name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cordons => "cordons",
            Self::TakeOver => "take-over",
            Self::Adopt => "adopt",
            Self::RemoveNvidias => "remove-nvidias",
            Self::HoldDrivers => "hold-drivers",
            Self::HandBack => "hand-back",
            Self::ReleaseDrivers => "release-drivers",
            Self::RemoveOurs => "remove-ours",
        }
    }
}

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
        MigrationTask::HandBack => lease::hand_back(client, &found).await,
        MigrationTask::ReleaseDrivers => drivers::release(client, &found).await,
        MigrationTask::RemoveOurs => removal::remove_ours(client, &found).await,
    }?;
    Ok(Done { name: task.name().into(), changed: true, message })
}

pub(super) use drivers::HELD;

/// Waits until `missing` finds nothing missing.
async fn wait(missing: impl AsyncFn() -> Result<Option<String>, Error>) -> Result<(), Error> {
    let deadline = Instant::now() + PATIENCE;
    while let Some(what) = missing().await? {
        if Instant::now() > deadline {
            return Err(Error::NotApplicable(format!(
                "after 5 minutes {what}; put that right, and run the script again"
            )));
        }
        tokio::time::sleep(PAUSE).await;
    }
    Ok(())
}
