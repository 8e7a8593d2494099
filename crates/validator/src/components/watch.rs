//! The validator's main container. It looks only at files, so it never keeps the driver from being unloaded.

use std::path::{Path, PathBuf};
use std::time::Duration;

use tracing::{info, warn};

use crate::ready::{Record, Step, Validations};
use crate::rules::tie::Stale;
use crate::wake::Waiter;
use crate::{Connect, Error, Settings, cluster, devices, files};

/// For modules and device nodes, of which the directory's events tell nothing.
const LOOK_AGAIN: Duration = Duration::from_secs(1);
/// Between two requests to delete this pod.
const ASK_AGAIN: Duration = Duration::from_secs(30);
/// The cause that the pod's status already has.
const REPORTED: &str = ".reported.json";

#[derive(Debug, Eq, PartialEq, thiserror::Error)]
pub(super) enum Fault {
    #[error("the result of the validation is gone; delete this pod to validate again")]
    NoResult,
    #[error(transparent)]
    Driver(#[from] Stale),
    #[error("the device node /dev/{0} is gone")]
    Device(String),
}

pub(super) fn health(validations: Validations<'_>, driver_mount: &Path) -> Result<(), Fault> {
    // Of all records, this one is always written by this pod.
    validations.record(Step::Cuda).ok_or(Fault::NoResult)?.driver.is_still(&validations.driver_now())?;
    check_devices(validations, driver_mount)
}

pub(super) fn check_devices(validations: Validations<'_>, driver_mount: &Path) -> Result<(), Fault> {
    let Some((record, root)) = device_record(validations, driver_mount) else { return Ok(()) };
    let gone = record.devices.into_iter().find(|name| !root.join("dev").join(name).exists());
    let never_made =
        || devices::missing_controls(&root).into_iter().next().filter(|_| !record.leaves_devices);
    gone.or_else(|| Some(never_made()?.name)).map_or(Ok(()), |name| Err(Fault::Device(name)))
}

/// A driver container that restarts over its modules has a new `/dev`. What cannot be made, [`health`] reports.
fn restore_devices(validations: Validations<'_>, driver_mount: &Path) {
    if let Some((Record { leaves_devices: false, .. }, root)) = device_record(validations, driver_mount) {
        devices::make_controls(&root).ok();
    }
}

fn device_record(validations: Validations<'_>, driver_mount: &Path) -> Option<(Record, PathBuf)> {
    let record = validations.record(Step::Driver)?;
    let root = devices::dev_root(record.roots.as_ref()?, driver_mount);
    Some((record, root))
}

pub(super) async fn until_replaced(validations: Validations<'_>) {
    let is_replaced =
        |record: Record| record.driver.is_still(&validations.driver_now()) == Err(Stale::Replaced);
    while !validations.record(Step::Cuda).is_some_and(is_replaced) {
        tokio::time::sleep(LOOK_AGAIN).await;
    }
    info!("{}", Stale::Replaced);
}

pub(super) fn forget_reported_cause(validations: Validations<'_>) -> Result<(), Error> {
    files::remove(&validations.0.join(REPORTED))
}

/// Only a container that ends can put words into its pod's status. So this ends once for each cause, and
/// after the restart waits, unready, for the cause to pass.
pub(super) async fn keep_checking(settings: &Settings, connect: Connect<'_>) -> Result<(), Error> {
    let validations = Validations(&settings.output_dir);
    let (mut waiter, reported) = (Waiter::on(validations.0), validations.0.join(REPORTED));
    info!("watching the driver");
    loop {
        restore_devices(validations, &settings.driver_install_dir_ctr_path);
        for step in Step::ALL {
            validations.repair(step)?;
        }
        match health(validations, &settings.driver_install_dir_ctr_path) {
            Ok(()) => {
                waiter.done();
                forget_reported_cause(validations)?;
            }
            Err(fault) => {
                waiter.explain(&fault);
                let needs_new_pod = matches!(fault, Fault::NoResult | Fault::Driver(Stale::Replaced));
                let is_leaving = needs_new_pod && validate_again(settings, connect).await;
                if !is_leaving && files::load(&reported) != Some(fault.to_string()) {
                    files::store(&reported, &fault.to_string())?;
                    return Err(Error::driver(fault));
                }
                if needs_new_pod {
                    tokio::time::sleep(ASK_AGAIN).await;
                }
            }
        }
        waiter.changed(LOOK_AGAIN).await;
    }
}

/// The checks are init containers, which only a new pod runs again.
async fn validate_again(settings: &Settings, connect: Connect<'_>) -> bool {
    let deleted = cluster::delete_this_pod(settings, connect).await;
    match &deleted {
        Ok(()) => info!("deleted this pod, so that its successor validates the driver"),
        Err(error) => warn!("delete this pod to validate the driver again; it cannot do so itself: {error}"),
    }
    deleted.is_ok()
}
