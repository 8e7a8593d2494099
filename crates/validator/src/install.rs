//! Copying this program to where a container of another image can run it.
//!
//! It is linked dynamically, because it loads NVML. So its loader and libraries go with it, and it is started
//! as `DIR/ld.so --library-path DIR DIR/nvidia-validator`.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::{Error, files};

const MAPS: &str = "/proc/self/maps";

/// Copies this program, its loader and its libraries into `directory`.
pub fn copy_launcher(directory: &Path) -> Result<(), Error> {
    fs::create_dir_all(directory).map_err(|cause| Error::file("create", directory, cause))?;
    let maps = fs::read_to_string(MAPS).map_err(|cause| Error::file("read", MAPS, cause))?;
    let mapped: BTreeSet<_> =
        maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..]))).collect();
    for library in mapped {
        if let Some(name) = name_to_load_by(files::name(library)) {
            copy(library, &directory.join(name))?;
        }
    }
    copy(Path::new("/proc/self/exe"), &directory.join("nvidia-validator"))
}

/// The maps show the file behind a link, such as `libz.so.1.3` for `libz.so.1`.
fn name_to_load_by(file: &str) -> Option<String> {
    if file.starts_with("ld-") {
        return Some("ld.so".into());
    }
    let (stem, version) = file.split_once(".so.").filter(|_| file.starts_with("lib"))?;
    Some(format!("{stem}.so.{}", version.split('.').next()?))
}

fn copy(source: &Path, target: &Path) -> Result<(), Error> {
    // After a restart of the sandbox the old copy may still be running, and cannot be written to.
    files::remove(target)?;
    fs::copy(source, target)
        .and_then(|_| fs::set_permissions(target, fs::Permissions::from_mode(0o755)))
        .map_err(|cause| Error::file("write", target, cause))
}
