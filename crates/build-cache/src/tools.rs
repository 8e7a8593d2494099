//! The few files that must be shell.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// The folder of programs that come first in a build's `PATH`.
pub(crate) const SHIMS: &str = "shims";

/// The hook comes last, and whole or not at all: bash passes over a `BASH_ENV` that is missing.
pub(crate) fn install(directory: &Path) -> io::Result<()> {
    let shims = directory.join(SHIMS);
    fs::create_dir_all(&shims)?;
    // The installer tries to unload what `lsmod` lists, and gives up when it may not.
    write(&shims.join("lsmod"), "#!/bin/sh\n")?;
    write(&shims.join("make"), include_str!("make.sh"))?;
    write(&directory.join("hook.sh"), include_str!("hook.sh"))
}

fn write(path: &Path, script: &str) -> io::Result<()> {
    let draft = path.with_extension("draft");
    fs::write(&draft, script)?;
    fs::set_permissions(&draft, Permissions::from_mode(0o755))?;
    fs::rename(draft, path)
}
