//! Kernel modules, mounts and PCI devices of a GPU node, behind the [`Host`] trait.
//!
//! [`LinuxHost`] is the machine that a privileged container runs on. [`MemoryHost`] follows the same rules
//! in memory, for tests and simulated nodes.
//!
//! ```
//! use gpu_driver_host::{Holder, Host, MemoryHost};
//!
//! let host = MemoryHost::new();
//! host.load_driver("2591032175");
//! assert_eq!(host.modules()?.unload_order(), ["nvidia_modeset", "nvidia_uvm", "nvidia"]);
//!
//! host.open(Holder::new(4711, "python3", "/dev/nvidia-uvm"));
//! assert_eq!(host.modules()?.in_use()[0].to_string(), "nvidia_uvm has 1 user");
//! # Ok::<(), gpu_driver_host::Error>(())
//! ```

mod chroot;
mod error;
mod holder;
mod linux;
mod memory;
mod modules;
pub mod nvidia_smi;
mod pci;
mod programs;

use async_trait::async_trait;

pub use crate::chroot::chrooted;
pub use crate::error::Error;
pub use crate::holder::Holder;
pub use crate::linux::LinuxHost;
pub use crate::memory::{Change, MemoryHost};
pub use crate::modules::{Module, Modules, Use};
pub use crate::pci::PciDevice;
pub use crate::programs::find_program;

/// What the node's own `nvidia-smi` says.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub enum HostDriver {
    /// The node has no `nvidia-smi`.
    #[default]
    Absent,
    /// It reported this driver version.
    Working(String),
    /// It exists but failed, for this reason.
    Failing(String),
}

/// Whether a directory of the node is visible from the container as the procedure needs it.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct MountCheck {
    /// The path inside the container.
    pub path: &'static str,
    /// What is wrong and how to fix it, if anything is.
    pub problem: Option<String>,
}

/// Everything that driver-manager reads from or does to a node's operating system.
///
/// Methods that can block in the kernel or on another program are asynchronous.
#[async_trait]
pub trait Host: Send + Sync {
    /// Looks for a driver that was installed on the node itself.
    async fn host_driver(&self) -> HostDriver;

    /// The loaded kernel modules.
    fn modules(&self) -> Result<Modules, Error>;

    /// The processes that have a device of the NVIDIA driver open or mapped.
    fn holders(&self) -> Vec<Holder>;

    /// Whether [`Self::holders`] sees the processes of the whole node, not only this container's.
    fn sees_all_processes(&self) -> bool;

    /// The configuration digest that the driver container stored when it loaded the modules.
    fn loaded_digest(&self) -> Result<Option<String>, Error>;

    /// Leaves an empty record of that digest, which matches no configuration. It also makes
    /// [`Self::has_run_driver_container`] true for images that leave nothing behind themselves.
    fn forget_digest(&self) -> Result<(), Error>;

    /// Whether a driver container has left any sign of itself since the node booted.
    fn has_run_driver_container(&self) -> bool;

    /// Whether a validator has passed a driver since the node booted, and its ready file is still there.
    fn has_validated_driver(&self) -> bool {
        false
    }

    /// Removes the files by which the driver container and the validator tell operands that the driver is ready.
    fn remove_ready_markers(&self) -> Result<(), Error>;

    /// Unloads one module. One that is not loaded is a success.
    async fn unload(&self, module: &str) -> Result<(), Error>;

    /// Detaches the driver container's root, and everything below it, from the node.
    fn unmount_driver_root(&self) -> Result<(), Error>;

    /// Removes the driver container's PID file.
    fn remove_pid_file(&self) -> Result<(), Error>;

    /// The NVIDIA and Mellanox PCI devices, and the companion functions of GPUs, by address.
    fn pci_devices(&self) -> Result<Vec<PciDevice>, Error>;

    /// Clears a device's driver override and detaches it from its driver.
    async fn unbind(&self, address: &str) -> Result<(), Error>;

    /// Whether the MOFED driver container has announced that it is ready.
    fn mofed_container_ready(&self) -> bool;

    /// Checks the mounts that the other methods rely on.
    fn check_mounts(&self) -> Vec<MountCheck>;
}
