//! The steps that touch only the node's operating system.

use std::time::Duration;

use gpu_driver_host::{Host, PciDevice};
use tracing::{info, warn};

use crate::plan::DriverOnNode;
use crate::{Error, Settings};

/// Nothing signals a change in a module's use count or in MOFED's ready file, so they are polled.
pub(super) const POLL: Duration = Duration::from_millis(250);

pub(crate) async fn find_driver(host: &dyn Host) -> Result<DriverOnNode, Error> {
    Ok(DriverOnNode {
        host_driver: host.host_driver().await,
        loaded: host.modules()?.has_driver(),
        digest: host.loaded_digest()?,
        has_run_driver_container: host.has_run_driver_container(),
    })
}

/// Stops at the first module that cannot be unloaded, since it still uses those that come after it.
pub(super) async fn unload_modules(host: &dyn Host) -> Result<(), gpu_driver_host::Error> {
    // The ready files go first, or an operand that starts now would take the half-removed driver for ready.
    host.remove_ready_markers()?;
    // So does the digest. If the unload stops halfway and the spec is reverted, the next run must not
    // conclude that the wanted driver is loaded.
    host.forget_digest()?;
    for module in host.modules()?.unload_order() {
        host.unload(module).await?;
        info!("unloaded module {module}");
    }
    Ok(())
}

pub(super) fn remove_driver_root(host: &dyn Host) -> Result<(), Error> {
    host.remove_ready_markers()?;
    host.unmount_driver_root()?;
    if let Err(error) = host.remove_pid_file() {
        warn!("{error}");
    }
    Ok(())
}

/// Takes the GPUs from nouveau, vfio-pci or whichever other driver has them.
pub(super) async fn free_devices(host: &dyn Host, settings: &Settings) -> Result<(), Error> {
    if host.modules()?.get("nouveau").is_some() {
        host.unload("nouveau").await.map_err(Error::Nouveau)?;
        info!("unloaded module nouveau");
    }
    for device in PciDevice::to_release(&host.pci_devices()?, settings.unbind_nvswitches) {
        host.unbind(&device.address).await?;
        let driver = device.driver.as_ref().or(device.driver_override.as_ref());
        info!("released PCI device {} from {}", device.address, driver.map_or("its driver", String::as_str));
    }
    Ok(())
}

pub(super) async fn wait_for_mofed(host: &dyn Host, settings: &Settings) -> Result<(), Error> {
    if !settings.rdma || !host.pci_devices()?.iter().any(PciDevice::is_mellanox) {
        return Ok(());
    }
    if settings.host_mofed {
        info!("waiting for the host to load mlx5_core");
        while host.modules()?.get("mlx5_core").is_none() {
            tokio::time::sleep(POLL).await;
        }
    } else {
        info!("waiting for the MOFED container; set USE_HOST_MOFED=true if the host has that driver");
        while !host.mofed_container_ready() {
            tokio::time::sleep(POLL).await;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use gpu_driver_host::{Holder, MemoryHost};

    use super::*;

    #[tokio::test]
    async fn a_half_removed_driver_matches_no_configuration() {
        let host = MemoryHost::default();
        host.load_driver("digest");
        host.open(Holder::new(1, "late", "/dev/nvidia0"));
        assert!(unload_modules(&host).await.is_err());
        let found = find_driver(&host).await.unwrap();
        assert_eq!(
            (found.loaded, found.has_run_driver_container, found.digest.as_deref()),
            (true, true, Some(""))
        );
    }
}
