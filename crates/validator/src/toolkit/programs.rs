//! Replacing the toolkit's programs in one step.
//!
//! The toolkit deletes its directory and then fills it again, while the runtime may call those programs for any
//! container. So in this container another directory is mounted in its place meanwhile.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{RenameFlags, renameat, renameat_with};
use rustix::mount::{UnmountFlags, mount_bind, unmount};

use crate::{Error, files};

const DRAFT: &str = ".draft";
const PROGRAMS: &str = "toolkit";

pub(super) struct Staging {
    path: PathBuf,
    /// The host's directory, below the mount.
    real: File,
}

impl Staging {
    pub(super) fn over(install_dir: &Path) -> Result<Self, Error> {
        let stage = || {
            let draft = install_dir.join(DRAFT);
            fs::remove_dir_all(&draft).ok();
            fs::create_dir_all(&draft)?;
            let real = File::open(install_dir)?;
            mount_bind(&draft, install_dir)?;
            Ok(Self { path: install_dir.into(), real })
        };
        stage().map_err(|cause: io::Error| Error::file("prepare", install_dir, cause))
    }

    pub(super) fn publish(self) -> Result<(), Error> {
        let (real, new) = (&self.real, Path::new(DRAFT).join(PROGRAMS));
        let swap = || {
            sync(&self.path.join(PROGRAMS))?;
            // There is nothing to exchange with at first, and some file systems cannot.
            if renameat_with(real, &new, real, PROGRAMS, RenameFlags::EXCHANGE).is_err() {
                renameat(real, PROGRAMS, real, Path::new(DRAFT).join("old")).ok();
                renameat(real, &new, real, PROGRAMS)?;
            }
            real.sync_all()
        };
        swap().map_err(|cause| Error::file("install the toolkit in", &self.path, cause))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        unmount(&self.path, UnmountFlags::DETACH).ok();
        fs::remove_dir_all(self.path.join(DRAFT)).ok();
    }
}

/// After a power cut, an empty program behind the default handler would let no pod start.
fn sync(directory: &Path) -> io::Result<()> {
    for path in files::list(directory).filter(|it| !it.is_symlink()) {
        if path.is_dir() { sync(&path) } else { File::open(path)?.sync_all() }?;
    }
    File::open(directory)?.sync_all()
}
