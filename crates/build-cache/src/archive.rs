//! The two directories that a build leaves, as one tar file.

use std::fs;
use std::io::{self, Read, Write};
use std::path::{Component, Path, PathBuf};

use crate::environment::{kernel_release, variable};

/// The modules, and the sources that other modules are built against. In the archive each is under its own name.
pub(crate) struct Results([PathBuf; 2]);

impl Results {
    pub(crate) fn of_container() -> Self {
        let sources = format!("/usr/src/nvidia-{}", variable("DRIVER_VERSION"));
        Self([Path::new("/lib/modules").join(kernel_release()), sources.into()])
    }

    /// About as many bytes as the archive will have.
    pub(crate) fn size(&self) -> u64 {
        self.0.iter().map(|directory| size_of(directory)).sum()
    }

    pub(crate) fn pack(&self, into: impl Write) -> io::Result<()> {
        let mut archive = tar::Builder::new(into);
        archive.follow_symlinks(false);
        let [modules, sources] = &self.0;
        for directory in [Some(modules), sources.exists().then_some(sources)].into_iter().flatten() {
            archive.append_dir_all(directory.file_name().unwrap_or_default(), directory)?;
        }
        archive.finish()
    }

    /// Refuses a member that would land anywhere else.
    pub(crate) fn unpack(&self, from: impl Read) -> io::Result<()> {
        let mut archive = tar::Archive::new(from);
        for member in archive.entries()? {
            let mut member = member?;
            let path = member.path()?.into_owned();
            let top = path.components().next();
            let directory = self.0.iter().find(|it| it.file_name().map(Component::Normal) == top);
            let misplaced = || io::Error::other(format!("{} does not belong in the archive", path.display()));
            let parent = directory.and_then(|it| it.parent()).ok_or_else(misplaced)?;
            fs::create_dir_all(parent)?;
            if !member.unpack_in(parent)? {
                return Err(misplaced());
            }
        }
        Ok(())
    }
}

fn size_of(path: &Path) -> u64 {
    match path.symlink_metadata() {
        Ok(it) if it.is_dir() => {
            fs::read_dir(path).into_iter().flatten().flatten().map(|it| size_of(&it.path())).sum()
        }
        other => other.map_or(0, |it| it.len()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_unpacked_outside_its_directories() {
        let root = tempfile::tempdir().unwrap();
        let results = Results([root.path().join("modules/6.8"), root.path().join("src/nvidia-1")]);
        for path in ["escaped", "6.8/../../escaped", "6.8/link/escaped", "/6.8/escaped"] {
            let mut archive = tar::Builder::new(Vec::new());
            let mut header = tar::Header::new_old();
            header.set_size(0);
            header.set_entry_type(tar::EntryType::Symlink);
            archive.append_link(&mut header.clone(), "6.8/link", root.path()).unwrap();
            header.set_entry_type(tar::EntryType::Regular);
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.set_cksum();
            archive.append(&header, io::empty()).unwrap();
            assert!(results.unpack(&archive.into_inner().unwrap()[..]).is_err(), "{path}");
            assert!(!root.path().join("escaped").exists(), "{path}");
        }
    }
}
