//! The validator's main container. It has the GPUs open only while the driver that it has validated is ready,
//! and the MIG manager is not at work.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use gpu_driver_api::Remedy;
use gpu_driver_host::{Host, LinuxHost};
use tokio::sync::watch;
use tracing::info;

use super::fault::Fault;
use super::report;
use crate::ready::{Record, Step, Validations};
use crate::rules::tie::Stale;
use crate::sick::{self, GpuFault, SickGpus};
use crate::wake::Waiter;
use crate::{Connect, Error, Settings, devices, gpu};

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
    let validations = Validations(&settings.output_dir);
    let on_bus = LinuxHost::new().pci_devices().unwrap_or_default().into_iter().filter(|it| it.is_gpu());
    let on_bus: Vec<_> = on_bus.map(|gpu| gpu.address).collect();
    let ((of_driver, driver_changes), (of_gpus, gpu_changes)) =
        (watch::channel(look(settings)?), watch::channel(gpu_fault(validations, &on_bus)));
    let may_watch = Arc::new(AtomicBool::new(false));
    if settings.watch_gpus {
        gpu::events::watch(settings.output_dir.clone(), may_watch.clone())
            .map_err(|error| Error::Gpu(format!("cannot start a thread: {error}")))?;
    }
    let keep_looking = async {
        let mut waiter = Waiter::on(&settings.output_dir);
        loop {
            let fault = look(settings)?;
            match &fault {
                Some(fault) => waiter.explain(fault),
                None => waiter.done(),
            }
            may_watch.store(fault.is_none() && !validations.is_being_partitioned(), Ordering::Relaxed);
            send_if_new(&of_driver, fault);
            send_if_new(&of_gpus, gpu_fault(validations, &on_bus));
            waiter.changed(LOOK_AGAIN).await;
        }
    };
    info!("watching the driver");
    // Side by side, so that an API server that does not answer delays no repair.
    tokio::select! {
        result = keep_looking => result,
        () = report::keep_reporting(driver_changes, async |it| report::of_driver(settings, connect, it).await) => Ok(()),
        () = report::keep_reporting(gpu_changes, async |it| report::of_gpus(settings, connect, it).await) => Ok(()),
    }
}

fn send_if_new<T: PartialEq>(channel: &watch::Sender<T>, value: T) {
    if *channel.borrow() != value {
        channel.send_replace(value);
    }
}

/// `on_bus` has the addresses of the GPUs that the node was validated with.
fn gpu_fault(validations: Validations<'_>, on_bus: &[String]) -> Option<GpuFault> {
    let gone = on_bus.iter().filter(|address| !Path::new("/sys/bus/pci/devices").join(address).exists());
    let gone = gone.map(|address| GpuFault {
        remedy: Remedy::Reboot,
        cause: format!("GPU {address} is missing from the PCI bus"),
    });
    sick::summary(SickGpus::load(validations).faults.into_values().chain(gone))
}

/// Repairs what can be repaired, and returns what is still wrong.
fn look(settings: &Settings) -> Result<Option<Fault>, Error> {
    let (validations, driver_mount) =
        (Validations(&settings.output_dir), &settings.driver_install_dir_ctr_path);
    restore_devices(validations, driver_mount);
    Step::ALL.into_iter().try_for_each(|step| validations.repair(step))?;
    Ok(health(validations, driver_mount).err())
}
