//! Running a program that belongs to another root file system.

use std::ffi::CString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Stdio;

use tokio::process::Command;

/// A command that runs with `root` as its root directory, and is killed when dropped.
///
/// `program` is a path inside `root`.
pub fn chrooted(root: &Path, program: &Path) -> io::Result<Command> {
    let root = CString::new(root.as_os_str().as_bytes())?;
    let mut command = Command::new(program);
    command.stdin(Stdio::null()).kill_on_drop(true);
    let enter_root = move || {
        rustix::process::chroot(root.as_c_str())?;
        Ok(rustix::process::chdir(c"/")?)
    };
    // SAFETY: between fork and exec the closure makes two system calls, and neither allocates nor locks.
    #[expect(unsafe_code, reason = "the standard library has no stable way to start a program in a chroot")]
    unsafe {
        command.pre_exec(enter_root)
    };
    Ok(command)
}
