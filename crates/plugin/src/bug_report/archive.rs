//! The archive: its limits, and saving it whole or not at all.

use std::io;
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use jiff::Timestamp;
use serde_json::Value;

use crate::{Error, harmless};

// Before compression.
const LARGEST_ARCHIVE: usize = 64 << 20;
const LARGEST_LIST: usize = 12 << 20;
const LARGEST_TEXT: usize = 256 << 10;

pub(super) struct Archive {
    folder: String,
    time: Timestamp,
    files: Vec<(String, String)>,
    room: usize,
}

impl Archive {
    pub(super) fn new(folder: &str, time: Timestamp) -> Self {
        Self { folder: folder.into(), time, files: Vec::new(), room: LARGEST_ARCHIVE - LARGEST_TEXT }
    }

    fn add(&mut self, name: &str, contents: String) {
        self.room = self.room.saturating_sub(contents.len());
        self.files.push((name.into(), contents));
    }

    /// Adds a JSON array of as many of the first objects as fit, and says if that is not all.
    pub(super) fn add_objects(&mut self, name: &str, objects: &[Value]) -> Option<String> {
        const SEPARATOR: &str = ",\n";
        let mut room = self.room.min(LARGEST_LIST);
        let fitting = objects.iter().map(|object| format!("{object:#}")).map_while(|json| {
            room = room.checked_sub(json.len() + 2 * SEPARATOR.len())?;
            Some(json)
        });
        let fitting: Vec<_> = fitting.collect();
        self.add(name, format!("[{}]\n", fitting.join(SEPARATOR)));
        let (cut, all) = (objects.len() - fitting.len(), objects.len());
        (cut > 0).then(|| format!("the last {cut} of the {all} objects of {name}, for their size"))
    }

    /// Adds as many of the last lines as fit, and says if that is not all.
    pub(super) fn add_text(&mut self, name: &str, text: &str) -> Option<String> {
        let lines = fitting(text.lines().rev(), self.room.min(LARGEST_TEXT));
        let is_cut = lines.len() < text.lines().count();
        self.add(name, lines.into_iter().rev().collect());
        is_cut.then(|| format!("the start of {name}, for its size"))
    }

    /// There is always room for this one.
    pub(super) fn add_summary(&mut self, text: &str) {
        self.files.insert(0, ("summary.txt".into(), fitting(text.lines(), LARGEST_TEXT).concat()));
    }

    pub(super) fn file_names(&self) -> Vec<String> {
        self.files.iter().map(|(name, _)| name.clone()).collect()
    }

    /// Only its owner may read the file.
    pub(super) fn save(&self, path: &Path) -> Result<(), Error> {
        let save = || {
            let draft = tempfile::NamedTempFile::new_in(folder_of(path))?;
            let mut tar = tar::Builder::new(GzEncoder::new(draft.as_file(), Compression::default()));
            for (name, contents) in &self.files {
                let mut header = tar::Header::new_gnu();
                header.set_size(contents.len() as u64);
                header.set_mode(0o644);
                header.set_mtime(self.time.as_second().unsigned_abs());
                tar.append_data(&mut header, format!("{}/{name}", self.folder), contents.as_bytes())?;
            }
            tar.into_inner()?.finish()?.sync_all()?;
            draft.persist_noclobber(path).map(drop).map_err(|failure| failure.error)
        };
        save().map_err(|cause| cannot_write(path, cause))
    }
}

/// The lines that fit, made safe to print.
fn fitting<'a>(lines: impl Iterator<Item = &'a str>, mut room: usize) -> Vec<String> {
    let safe = lines.map(|line| line.split('\t').map(harmless).collect::<Vec<_>>().join("\t") + "\n");
    safe.map_while(|line| {
        room = room.checked_sub(line.len())?;
        Some(line)
    })
    .collect()
}

/// Fails before anything is gathered, where saving would fail afterwards.
pub(super) fn check_destination(path: &Path) -> Result<(), Error> {
    let refusal = |kind, problem| Err(cannot_write(path, io::Error::new(kind, problem)));
    if path == Path::new("-") {
        refusal(io::ErrorKind::InvalidInput, "an archive does not go to standard output; name a file")
    } else if path.symlink_metadata().is_ok() {
        refusal(io::ErrorKind::AlreadyExists, "it exists; name a new file")
    } else {
        tempfile::tempfile_in(folder_of(path)).map(drop).map_err(|cause| cannot_write(path, cause))
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn cannot_write(path: &Path, cause: io::Error) -> Error {
    Error::File { path: path.display().to_string(), problem: cause.to_string() }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_does_not_fit_is_cut_and_named() {
        let mut archive = Archive::new("a", Timestamp::UNIX_EPOCH);
        let log: String = (0..100_000).map(|number| format!("line\t{number}\x1b\n")).collect();
        assert!(archive.add_text("log", &log).is_some());
        let kept = &archive.files[0].1;
        assert!(kept.len() <= LARGEST_TEXT && kept.ends_with("line\t99999\\u{1b}\n"));

        archive.room = 30;
        let note = archive.add_objects("list", &[json!("first of two"), json!("second of two")]);
        assert_eq!(note.unwrap(), "the last 1 of the 2 objects of list, for their size");
        assert_eq!(archive.files[1].1, "[\"first of two\"]\n");
    }

    #[test]
    fn a_file_that_has_appeared_meanwhile_stays_and_no_draft_does() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("report.tar.gz");
        check_destination(&path).unwrap();
        std::fs::write(&path, "theirs").unwrap();
        assert!(Archive::new("a", Timestamp::UNIX_EPOCH).save(&path).is_err());
        assert_eq!(std::fs::read_to_string(&path).unwrap(), "theirs");
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
