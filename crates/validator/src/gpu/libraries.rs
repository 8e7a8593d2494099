//! Finding the libraries that the runtime injected.
//!
//! They are where the node's distribution keeps them, and may come with neither a loader cache nor links.

use std::env;
use std::path::{Path, PathBuf};

use crate::files;
use crate::installation::LIBRARIES;

/// Where device plugins of some clouds mount the driver.
const MOUNTED: [&str; 2] = ["usr/local/nvidia/lib64", "usr/local/nvidia/lib"];

/// The file of a library such as `libcuda`. If there is none, its usual name, for the loader to try.
pub(super) fn locate(library: &str) -> PathBuf {
    let chosen = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let usual = LIBRARIES.iter().chain(&MOUNTED).map(|directory| Path::new("/").join(directory));
    let directories: Vec<_> =
        env::split_paths(&chosen).filter(|path| path.is_absolute()).chain(usual).collect();

    let (name, prefix) = (format!("{library}.so.1"), format!("{library}.so."));
    let linked = directories.iter().map(|directory| directory.join(&name)).find(|file| file.exists());
    let versioned =
        || directories.iter().flat_map(files::list).find(|file| files::name(file).starts_with(&prefix));
    linked.or_else(versioned).unwrap_or_else(|| name.into())
}

pub(super) fn not_injected(library: &str, error: &dyn std::error::Error) -> String {
    let cause = error.source().unwrap_or(error);
    format!(
        "the runtime did not give this container a usable {library} ({cause}); look at the toolkit or the DRA plugin on this node"
    )
}
