//! The real node, as a privileged container with the driver pod's mounts sees it.

mod mounts;
mod processes;
mod sysfs;

use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use async_trait::async_trait;
use rustix::io::Errno;

use crate::{Error, Holder, Host, HostDriver, Modules, MountCheck, PciDevice, nvidia_smi};

const DRIVER_ROOT: &str = "run/nvidia/driver";
const PID_FILE: &str = "run/nvidia/nvidia-driver.pid";
const STATE_FILE: &str = "run/nvidia/nvidia-driver.state";
const VALIDATED: &str = "run/nvidia/validations/driver-ready";
const FIRMWARE_PATH: &str = "sys/module/firmware_class/parameters/path";
const MOFED_READY: &str = "run/mellanox/drivers/.driver-ready";
const PCI_DEVICES: &str = "sys/bus/pci/devices";
/// The driver pod's `preStop` hook removes the first two, but it does not run when the container crashes.
/// The validator leaves its own when it stops, and other people's pods wait on them.
const READY_MARKERS: [&str; 10] = [
    "run/nvidia/validations/.driver-ctr-ready",
    "run/nvidia/validations/.driver-daemons-status",
    VALIDATED,
    "run/nvidia/validations/toolkit-ready",
    "run/nvidia/validations/cuda-ready",
    "run/nvidia/validations/plugin-ready",
    // Its records would still hold if the modules stay, though the toolkit has yet to see the new container.
    "run/nvidia/validations/.driver.json",
    "run/nvidia/validations/.toolkit.json",
    "run/nvidia/validations/.cuda.json",
    "run/nvidia/validations/.plugin.json",
];

/// vfio-pci blocks an unbind for as long as a virtual machine has the device.
const UNBIND_TIMEOUT: Duration = Duration::from_secs(120);

/// The machine that this process runs on.
#[derive(Clone, Debug)]
pub struct LinuxHost {
    root: PathBuf,
}

impl Default for LinuxHost {
    fn default() -> Self {
        Self { root: "/".into() }
    }
}

impl LinuxHost {
    /// The host behind `/proc`, `/sys`, `/run/nvidia` and `/host`.
    pub fn new() -> Self {
        Self::default()
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.root.join(relative)
    }

    fn mount_table(&self) -> Result<mounts::Table, Error> {
        let text = read_if_present(&self.path("proc/self/mountinfo"))?;
        Ok(mounts::Table::parse(&text.unwrap_or_default()))
    }
}

#[async_trait]
impl Host for LinuxHost {
    async fn host_driver(&self) -> HostDriver {
        nvidia_smi::host_driver(&self.path("host")).await
    }

    fn modules(&self) -> Result<Modules, Error> {
        // A kernel built without module support has no such file.
        Ok(Modules::parse(&read_if_present(&self.path("proc/modules"))?.unwrap_or_default()))
    }

    fn holders(&self) -> Vec<Holder> {
        let cards = sysfs::nvidia_drm_devices(&self.path("sys/class/drm"));
        processes::holding(&self.path("proc"), |device| {
            device.starts_with("nvidia") || device == "gdrdrv" || cards.iter().any(|card| card == device)
        })
    }

    fn sees_all_processes(&self) -> bool {
        // Only the node's own PID namespace shows kernel threads.
        fs::read_to_string(self.path("proc/2/comm")).is_ok_and(|name| name.trim() == "kthreadd")
    }

    fn loaded_digest(&self) -> Result<Option<String>, Error> {
        Ok(read_if_present(&self.path(STATE_FILE))?.map(|text| text.trim().to_owned()))
    }

    fn forget_digest(&self) -> Result<(), Error> {
        // Emptied, not removed: that it exists shows that the modules are a container's.
        let file = self.path(STATE_FILE);
        fs::write(&file, "").map_err(|cause| Error::file("empty", &file, cause))
    }

    fn has_run_driver_container(&self) -> bool {
        // The vGPU manager and RHEL's precompiled images write no file, and mount their root only after they have
        // loaded the modules. Before that they point the kernel at their firmware.
        let firmware = fs::read_to_string(self.path(FIRMWARE_PATH)).unwrap_or_default();
        Path::new(&firmware).starts_with(Path::new("/").join(DRIVER_ROOT))
            || self.path(STATE_FILE).exists()
            || self.path(PID_FILE).exists()
            || self.mount_table().is_ok_and(|table| table.is_mount_point(&self.path(DRIVER_ROOT)))
    }

    fn has_validated_driver(&self) -> bool {
        self.path(VALIDATED).exists()
    }

    fn remove_ready_markers(&self) -> Result<(), Error> {
        READY_MARKERS.iter().try_for_each(|marker| remove_if_present(&self.path(marker)))
    }

    async fn unload(&self, module: &str) -> Result<(), Error> {
        let failed = |cause| Error::Unload { module: module.to_owned(), cause };
        let name = CString::new(module).map_err(|error| failed(error.into()))?;
        match on_own_thread(move || rustix::system::delete_module(&name, 0)).await.map_err(failed)? {
            Ok(()) | Err(Errno::NOENT) => Ok(()),
            // Users give EAGAIN; EBUSY means that someone else is loading or unloading it.
            Err(Errno::AGAIN | Errno::BUSY) => Err(Error::ModuleBusy(module.to_owned())),
            Err(errno) => Err(failed(errno.into())),
        }
    }

    fn unmount_driver_root(&self) -> Result<(), Error> {
        mounts::detach_all(&self.path(DRIVER_ROOT), || self.mount_table())
    }

    fn remove_pid_file(&self) -> Result<(), Error> {
        remove_if_present(&self.path(PID_FILE))
    }

    fn pci_devices(&self) -> Result<Vec<PciDevice>, Error> {
        sysfs::pci_devices(&self.path(PCI_DEVICES))
    }

    async fn unbind(&self, address: &str) -> Result<(), Error> {
        let (devices, name) = (self.path(PCI_DEVICES), address.to_owned());
        let unbind = on_own_thread(move || sysfs::unbind(&devices, &name));
        match tokio::time::timeout(UNBIND_TIMEOUT, unbind).await {
            Ok(result) => result.map_err(|cause| Error::file("unbind", address, cause))?,
            Err(_) => {
                let holders = processes::holding(&self.path("proc"), |device| device.starts_with("vfio/"));
                Err(Error::DeviceBusy { address: address.to_owned(), holders })
            }
        }
    }

    fn mofed_container_ready(&self) -> bool {
        self.path(MOFED_READY).exists()
    }

    fn check_mounts(&self) -> Vec<MountCheck> {
        let table = self.mount_table().unwrap_or_default();
        let check =
            |path, fine: bool, fix: &str| MountCheck { path, problem: (!fine).then(|| fix.to_owned()) };
        vec![
            check("/host", self.path("host/etc").is_dir(), "mount the node's root directory there"),
            check(
                "/run/nvidia",
                table.is_shared(&self.path("run/nvidia")),
                "mount the node's /run/nvidia there with mountPropagation: Bidirectional",
            ),
            check("/sys", table.is_writable(&self.path("sys")), "mount the node's /sys there, writable"),
            check("/proc", self.sees_all_processes(), "set hostPID: true to see who holds a GPU"),
        ]
    }
}

/// Runs a call that may never return. Unlike tokio's blocking pool, its thread does not delay shutdown.
async fn on_own_thread<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().spawn(move || drop(sender.send(call())))?;
    receiver.await.map_err(io::Error::other)
}

fn read_if_present(path: &Path) -> Result<Option<String>, Error> {
    match fs::read(path) {
        Ok(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).into_owned())),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(Error::file("read", path, cause)),
    }
}

fn remove_if_present(path: &Path) -> Result<(), Error> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(Error::file("remove", path, cause)),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests;
