use std::io;
use std::path::PathBuf;

/// A failed operation on the node's operating system.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file operation failed.
    #[error("cannot {action} {}: {cause}", path.display())]
    File {
        /// What was tried, such as `read` or `unmount`.
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// What the kernel said.
        cause: io::Error,
    },
    /// The module has users, or is being loaded or unloaded by someone else.
    #[error("module {0} is in use")]
    ModuleBusy(String),
    /// The kernel refused to unload a module for another reason.
    #[error("cannot unload module {module}: {cause}; the container must be privileged")]
    Unload {
        /// The module.
        module: String,
        /// What the kernel said.
        cause: io::Error,
    },
    /// The device's driver did not let go of it in time.
    #[error("PCI device {address} is still in use{}; stop the virtual machine that has it", by(holders))]
    DeviceBusy {
        /// The device.
        address: String,
        /// The processes that have a VFIO device open.
        holders: Vec<crate::Holder>,
    },
}

impl Error {
    pub(crate) fn file(action: &'static str, path: impl Into<PathBuf>, cause: impl Into<io::Error>) -> Self {
        Self::File { action, path: path.into(), cause: cause.into() }
    }
}

fn by(holders: &[crate::Holder]) -> String {
    let names: Vec<_> = holders.iter().map(ToString::to_string).collect();
    if names.is_empty() { String::new() } else { format!(" ({})", names.join("; ")) }
}
