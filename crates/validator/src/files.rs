//! Small file operations, for which a missing file is an answer and not an error.

use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;

/// The node's root directory.
pub(crate) const HOST: &str = "/host";

/// `None` only if nothing is there, so that a link that leads nowhere from this container is never replaced.
pub(crate) fn read_if_there(path: &Path) -> Result<Option<String>, Error> {
    match fs::read_to_string(path) {
        Ok(text) => Ok(Some(text)),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound && !path.is_symlink() => Ok(None),
        Err(cause) => Err(Error::file("read", path, cause)),
    }
}

pub(crate) fn text(path: impl AsRef<Path>) -> Option<String> {
    fs::read(path).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

pub(crate) fn modified(path: impl AsRef<Path>) -> Option<SystemTime> {
    fs::metadata(path).ok()?.modified().ok()
}

pub(crate) fn list(directory: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub(crate) fn name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

pub(crate) fn is_loaded(module: &str) -> bool {
    Path::new("/sys/module").join(module).exists()
}

pub(crate) fn load<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

pub(crate) fn store(path: &Path, value: &impl Serialize) -> Result<(), Error> {
    let content = serde_json::to_vec(value).map_err(|cause| Error::file("write", path, cause))?;
    Draft::new(path, &content, 0o644)?.publish()
}

pub(crate) fn remove(path: &Path) -> Result<(), Error> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(Error::file("remove", path, cause)),
        _ => Ok(()),
    }
}

/// A file that is put in place by a rename, so that no reader finds it missing or half written.
pub(crate) struct Draft<'a> {
    draft: PathBuf,
    path: &'a Path,
}

impl<'a> Draft<'a> {
    pub(crate) fn new(path: &'a Path, content: &[u8], mode: u32) -> Result<Self, Error> {
        use std::hash::{BuildHasher, RandomState};
        use std::io::Write;
        use std::os::unix::fs::OpenOptionsExt;

        // Writers in different pods all have process ID 1.
        let draft = path.with_file_name(format!(".draft-{:x}", RandomState::new().hash_one(path)));
        let file = fs::File::options().write(true).create_new(true).mode(mode).open(&draft);
        let draft = Self { draft, path };
        file.and_then(|mut file| file.write_all(content))
            .map_err(|cause| Error::file("write", path, cause))?;
        Ok(draft)
    }

    pub(crate) fn publish(self) -> Result<(), Error> {
        fs::rename(&self.draft, self.path).map_err(|cause| Error::file("write", self.path, cause))
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        fs::remove_file(&self.draft).ok();
    }
}
