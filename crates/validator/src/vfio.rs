//! Runs the VFIO manager: it binds the GPUs, and gives them up only when the node is to use them otherwise.

use std::fs;
use std::path::Path;
use std::time::Duration;

use gpu_driver_api::keys::deploy::{ANY_PAUSE, VFIO_MANAGER};
use gpu_driver_host::{Host, LinuxHost, PciDevice};
use tokio::process::Command;
use tracing::info;

use crate::settings::{boolean, variable};
use crate::{Connect, Error, Operand, cluster, files};

/// Within the pod's grace period.
const TIME_TO_ASK: Duration = Duration::from_secs(20);

pub(crate) async fn supervise(connect: Connect<'_>, stop: impl Future<Output = ()>) -> Result<(), Error> {
    let node = variable("NODE_NAME").ok_or(Error::Unset("NODE_NAME"))?;
    let program = Operand::VfioManager.program();
    let bound = Command::new(program).args(["bind", "--all"]).status().await;
    match bound.map_err(|cause| Error::file("run", program, cause))? {
        status if status.success() => stop.await,
        status => return Err(Error::Gpu(format!("{program} bind has failed: {status}"))),
    }
    // The operator pauses the label on a node that it has emptied, and the CC manager before it resets the GPUs.
    let node = tokio::time::timeout(TIME_TO_ASK, cluster::read_node(&node, connect)).await;
    if !node.is_ok_and(|node| {
        node.is_ok_and(|it| it.label(VFIO_MANAGER).is_some_and(|it| it.starts_with(ANY_PAUSE)))
    }) {
        info!("the GPUs stay bound, since machines may have them");
        return Ok(());
    }
    release().await
}

async fn release() -> Result<(), Error> {
    let (host, failed) = (LinuxHost::new(), |error: gpu_driver_host::Error| Error::Gpu(error.to_string()));
    let with_switches = variable("BIND_NVSWITCHES").is_some_and(|it| boolean(&it) == Ok(true));
    for device in PciDevice::to_release(&host.pci_devices().map_err(failed)?, with_switches) {
        host.unbind(&device.address).await.map_err(failed)?;
        info!("released PCI device {}", device.address);
        // A driver of the host's is loaded already, and does not look for GPUs again.
        if files::is_loaded("nvidia") {
            let probe = Path::new("/sys/bus/pci/drivers_probe");
            fs::write(probe, &device.address).map_err(|cause| Error::file("write", probe, cause))?;
        }
    }
    Ok(())
}
