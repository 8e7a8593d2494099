//! The two checks that talk to the GPUs, and the watch on them. They only read and compute.

mod cuda;
pub(crate) mod events;
mod libraries;
mod nvml;

use std::time::Duration;

use gpu_driver_host::{Host, LinuxHost};
use tracing::info;

use crate::Error;
use crate::rules::gpus::for_the_driver;

/// A broken GPU can block a call for ever. Eight cold ones take about a minute.
const TIMEOUT: Duration = Duration::from_secs(300);

/// Checks that this container can talk to the driver.
pub(crate) async fn reach_driver() -> Result<(), Error> {
    let version = on_own_thread(|| nvml::driver_version(&nvml::open()?)).await?;
    info!("this container has driver {version}");
    Ok(())
}

/// Counts the GPUs and runs the kernel. Returns whether any device is there to be offered to pods.
pub(crate) async fn check(against_bus: bool, with_kernel: bool) -> Result<bool, Error> {
    on_own_thread(move || {
        let inventory = nvml::inventory()?;
        info!(
            "NVML sees {} GPU(s), {} in MIG mode, with driver {}",
            inventory.gpus, inventory.in_mig_mode, inventory.driver_version
        );
        let mut devices = Vec::new();
        if against_bus {
            devices = LinuxHost::new().pci_devices().map_err(|error| error.to_string())?;
            info!("the PCI bus has {} GPU(s) for the driver", for_the_driver(&devices).len());
        }
        inventory.compare_with_bus(&for_the_driver(&devices))?;
        if !with_kernel {
            return Ok(true);
        }
        let cuda = cuda::Cuda::open()?;
        inventory.compare_with_cuda(cuda.devices())?;
        cuda.run_on_each()?;
        Ok(cuda.devices() > 0)
    })
    .await
}

/// Unlike tokio's blocking pool, such a thread does not delay the end of the process.
async fn on_own_thread<T: Send + 'static>(
    call: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> Result<T, Error> {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    let thread = std::thread::Builder::new().spawn(move || drop(sender.send(call())));
    thread.map_err(|error| Error::Gpu(format!("cannot start a thread: {error}")))?;
    match tokio::time::timeout(TIMEOUT, receiver).await {
        Ok(Ok(result)) => result.map_err(Error::Gpu),
        _ => Err(Error::Gpu(format!("the driver gave no answer within {} s", TIMEOUT.as_secs()))),
    }
}
