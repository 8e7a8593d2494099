//! The validator's main container. It opens no device, so it never keeps the driver from being unloaded.

use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::sync::watch;
use tracing::info;

use super::fault::Fault;
use super::report;
use crate::ready::{Record, Step, Validations};
use crate::rules::tie::Stale;
use crate::wake::Waiter;
use crate::{Connect, Error, Settings, devices};

/// For modules and device nodes, of which the directory's events tell nothing.
const LOOK_AGAIN: Duration = Duration::from_secs(1);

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

pub(super) async fn keep_checking(settings: &Settings, connect: Connect<'_>) -> Result<(), Error> {
    let (faults, changes) = watch::channel(look(settings)?);
    info!("watching the driver");
    // Side by side, so that an API server that does not answer delays no repair.
    tokio::select! {
        result = keep_looking(settings, &faults) => result,
        () = report::keep_reporting(settings, connect, changes) => Ok(()),
    }
}

async fn keep_looking(settings: &Settings, faults: &watch::Sender<Option<Fault>>) -> Result<(), Error> {
    let mut waiter = Waiter::on(&settings.output_dir);
    loop {
        let fault = look(settings)?;
        match &fault {
            Some(fault) => waiter.explain(fault),
            None => waiter.done(),
        }
        if *faults.borrow() != fault {
            faults.send_replace(fault);
        }
        waiter.changed(LOOK_AGAIN).await;
    }
}

/// Repairs what can be repaired, and returns what is still wrong.
fn look(settings: &Settings) -> Result<Option<Fault>, Error> {
    let (validations, driver_mount) =
        (Validations(&settings.output_dir), &settings.driver_install_dir_ctr_path);
    restore_devices(validations, driver_mount);
    Step::ALL.into_iter().try_for_each(|step| validations.repair(step))?;
    Ok(health(validations, driver_mount).err())
}
