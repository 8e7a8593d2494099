//! The mount table, and detaching the driver container's root.

use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};

use crate::Error;

#[derive(Debug, Default)]
pub(super) struct Table(Vec<Mount>);

#[derive(Debug)]
struct Mount {
    point: PathBuf,
    writable: bool,
    shared: bool,
}

impl Table {
    /// Reads the format of `/proc/self/mountinfo`.
    pub(super) fn parse(text: &str) -> Self {
        let parse_line = |line: &str| {
            let mut fields = line.split(' ').skip(4);
            let point = unescape(fields.next()?).into();
            let writable = fields.next()?.split(',').any(|option| option == "rw");
            let shared = fields.take_while(|field| *field != "-").any(|field| field.starts_with("shared:"));
            Some(Mount { point, writable, shared })
        };
        Self(text.lines().filter_map(parse_line).collect())
    }

    pub(super) fn is_mount_point(&self, path: &Path) -> bool {
        self.topmost(path).is_some()
    }

    pub(super) fn is_shared(&self, path: &Path) -> bool {
        self.topmost(path).is_some_and(|mount| mount.shared)
    }

    pub(super) fn is_writable(&self, path: &Path) -> bool {
        self.topmost(path).is_some_and(|mount| mount.writable)
    }

    fn topmost(&self, path: &Path) -> Option<&Mount> {
        self.0.iter().rfind(|mount| mount.point == path)
    }

    /// The mounts at or below `root`, outermost first.
    fn under(&self, root: &Path) -> Vec<&Path> {
        let points = self.0.iter().map(|mount| mount.point.as_path());
        let mut points: Vec<_> = points.filter(|point| point.starts_with(root)).collect();
        points.sort();
        points
    }
}

fn unescape(field: &str) -> String {
    field.replace(r"\040", " ").replace(r"\011", "\t").replace(r"\012", "\n").replace(r"\134", r"\")
}

/// Detaches lazily until nothing is mounted at or below `root`.
///
/// Detaching a mount takes those below it along, but a container that restarted has stacked several.
pub(super) fn detach_all(root: &Path, read_table: impl Fn() -> Result<Table, Error>) -> Result<(), Error> {
    let mut before = usize::MAX;
    let mut refusal = Errno::BUSY;
    loop {
        let table = read_table()?;
        let points = table.under(root);
        if points.is_empty() {
            return Ok(());
        }
        if points.len() >= before {
            return Err(Error::file("unmount", root, refusal));
        }
        before = points.len();
        for point in points {
            match unmount(point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
                Ok(()) => break,
                Err(errno) => refusal = errno,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mounts_below_the_driver_root_are_found_outermost_first() {
        let table = Table::parse(
            "3 2 0:1 / /run/nvidia/driver/a\\040b rw - tmpfs x rw\n\
             2 1 0:1 / /run/nvidia/driver ro shared:4 master:1 - overlay x rw\n\
             4 1 0:1 / /run/nvidia/driver-2 rw - tmpfs shared:1 rw\n\
             damaged",
        );
        let root = Path::new("/run/nvidia/driver");
        assert_eq!(table.under(root), [root, &root.join("a b")]);
        assert!(table.is_shared(root) && !table.is_writable(root));
        assert!(!table.is_shared(Path::new("/run/nvidia/driver-2")));
    }
}
