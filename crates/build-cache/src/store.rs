//! The node's directory of entries.

use std::cmp::Reverse;
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use gpu_driver_model::build::Entry;

use crate::digest::{self, CHUNK, Hashing};

/// The driver that runs, the one before it and the next.
const MOST_ENTRIES: usize = 3;
/// With less than this share of a disk free, the kubelet evicts pods.
const KEPT_FREE_PERCENT: u64 = 15;
/// Holds the key of the driver that was last ready.
const IN_USE: &str = "in-use";
/// Holds the key of an entry from when a driver starts with it until that is ready.
const ON_TRIAL: &str = "on-trial";

#[derive(Clone)]
pub(crate) struct Store(PathBuf);

/// An entry that is being written. There is one at a time.
pub(crate) struct Draft<'a> {
    store: &'a Store,
    key: &'a str,
    content: Hashing<BufWriter<File>>,
    _lock: File,
}

impl Store {
    pub(crate) fn at(directory: &Path) -> Self {
        Self(directory.join("entries"))
    }

    pub(crate) fn path(&self, entry: &Entry) -> PathBuf {
        self.0.join(entry.to_string())
    }

    /// The one that was last used comes first.
    fn entries(&self) -> Vec<Entry> {
        let files = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut all: Vec<_> = files.filter_map(|file| Entry::parse(file.file_name().to_str()?)).collect();
        all.sort_by_cached_key(|entry| {
            Reverse(self.path(entry).metadata().and_then(|it| it.modified()).ok())
        });
        all
    }

    /// The entry for `key`, if there is one. One that is damaged is removed, and is an error.
    pub(crate) fn verified(&self, key: &str) -> io::Result<Option<Entry>> {
        let Some(entry) = self.entries().into_iter().find(|entry| entry.key == key) else { return Ok(None) };
        let file = File::open(self.path(&entry))?;
        if digest::of(&file)? != entry.sha256 {
            self.remove(key)?;
            return Err(io::Error::other("its checksum is wrong"));
        }
        file.set_modified(SystemTime::now())?;
        Ok(Some(entry))
    }

    pub(crate) fn remove(&self, key: &str) -> io::Result<()> {
        let entries = self.entries().into_iter().filter(|entry| entry.key == key);
        entries.map(|entry| self.path(&entry)).try_for_each(fs::remove_file)
    }

    /// Waits for whoever is writing an entry. What they leave behind when they are killed is overwritten.
    pub(crate) fn lock(&self) -> io::Result<File> {
        // An entry becomes kernel code, so only root may get at it.
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        let file = File::create(self.0.join("lock"))?;
        file.lock()?;
        Ok(file)
    }

    /// Makes room for an entry of `size` bytes, in place of any for `key`.
    pub(crate) fn draft<'a>(&'a self, key: &'a str, size: u64) -> io::Result<Draft<'a>> {
        let lock = self.lock()?;
        let file = File::create(self.draft_path())?;
        self.remove(key)?;
        let (mut entries, in_use) = (self.entries(), self.read(IN_USE));
        entries.sort_by_key(|entry| entry.key != in_use);
        entries.iter().skip(MOST_ENTRIES - 1).try_for_each(|entry| fs::remove_file(self.path(entry)))?;
        check_room(&self.0, size)?;
        let content = Hashing::new(BufWriter::with_capacity(CHUNK, file));
        Ok(Draft { store: self, key, content, _lock: lock })
    }

    fn draft_path(&self) -> PathBuf {
        self.0.join("draft")
    }

    /// It is on the disk before the modules load, so that it outlasts a kernel panic.
    pub(crate) fn begin_trial(&self, key: &str) -> io::Result<()> {
        let mut file = File::create(self.0.join(ON_TRIAL))?;
        file.write_all(key.as_bytes())?;
        file.sync_all()?;
        File::open(&self.0)?.sync_all()
    }

    /// Returns the key that was on trial, which is empty if none was.
    pub(crate) fn end_trial(&self) -> String {
        let key = self.read(ON_TRIAL);
        fs::remove_file(self.0.join(ON_TRIAL)).and_then(|()| File::open(&self.0)?.sync_all()).ok();
        key
    }

    pub(crate) fn note_in_use(&self, key: &str) -> io::Result<()> {
        fs::write(self.0.join(IN_USE), key)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.join(name)).unwrap_or_default()
    }
}

impl Draft<'_> {
    pub(crate) fn content(&mut self) -> &mut impl Write {
        &mut self.content
    }

    /// What it would be published as.
    pub(crate) fn entry(&self) -> Entry {
        Entry { key: self.key.into(), sha256: self.content.digest() }
    }

    pub(crate) fn publish(mut self) -> io::Result<Entry> {
        self.content.flush()?;
        self.content.inner.get_ref().sync_all()?;
        let entry = self.entry();
        fs::rename(self.store.draft_path(), self.store.path(&entry))?;
        File::open(&self.store.0)?.sync_all()?;
        Ok(entry)
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        fs::remove_file(self.store.draft_path()).ok();
    }
}

/// Fails if writing `size` more bytes to the disk of `path` could have a job evicted.
pub(crate) fn check_room(path: &Path, size: u64) -> io::Result<()> {
    let disk = rustix::fs::statvfs(path)?;
    let [all, free] = [disk.f_blocks, disk.f_bavail].map(|blocks| blocks.saturating_mul(disk.f_frsize));
    if free.saturating_sub(size) <= all / 100 * KEPT_FREE_PERCENT {
        let (size, free) = (size.div_ceil(1 << 20), free >> 20);
        return Err(io::Error::other(format!(
            "{size} MiB more would leave less than {KEPT_FREE_PERCENT}% of the disk free, which has {free} MiB left"
        )));
    }
    Ok(())
}

/// The directory itself is a mount point here.
pub(crate) fn purge(directory: &Path) -> io::Result<()> {
    for item in fs::read_dir(directory)? {
        let item = item?;
        if item.file_type()?.is_dir() {
            fs::remove_dir_all(item.path())
        } else {
            fs::remove_file(item.path())
        }?;
    }
    Ok(())
}
