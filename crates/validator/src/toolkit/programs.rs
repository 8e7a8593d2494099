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
const RUNTIMES: [&str; 3] =
    ["nvidia-container-runtime", "nvidia-container-runtime.cdi", "nvidia-container-runtime.legacy"];
/// Until the module is loaded, NVIDIA's scripts run plain runc. After a reboot, a job that has been given a GPU by
/// name would so start without it. With this its container fails to start, and the kubelet tries again.
const GUARD: &str = r#"for argument; do
    if [ "$option" = --bundle ] && ! grep -q '^nvidia ' /proc/modules &&
        grep -Eq '"NVIDIA_VISIBLE_DEVICES=(GPU-|MIG-|[0-9])|/nvidia-container-devices/' "$argument/config.json"; then
        echo 'this container has been given a GPU, and the NVIDIA driver is not loaded yet' >&2
        exit 1
    fi
    option=$argument
done"#;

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
            guard_runtimes(&self.path.join(PROGRAMS))?;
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

fn guard_runtimes(directory: &Path) -> io::Result<()> {
    for path in RUNTIMES.map(|name| directory.join(name)) {
        let script = files::text(&path).filter(|text| text.starts_with("#!"));
        if let Some((interpreter, rest)) = script.as_ref().and_then(|text| text.split_once('\n')) {
            fs::write(&path, format!("{interpreter}\n{GUARD}\n{rest}"))?;
        }
    }
    Ok(())
}

/// After a power cut, an empty program behind the default handler would let no pod start.
fn sync(directory: &Path) -> io::Result<()> {
    for path in files::list(directory).filter(|it| !it.is_symlink()) {
        if path.is_dir() { sync(&path) } else { File::open(path)?.sync_all() }?;
    }
    File::open(directory)?.sync_all()
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_container_with_a_gpu_of_its_own_does_not_start_before_the_driver() {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        fs::write(folder.join(RUNTIMES[0]), "#! /bin/sh\necho runc \"$@\"\n").unwrap();
        guard_runtimes(folder).unwrap();
        let script = files::text(folder.join(RUNTIMES[0])).unwrap().replace("/proc/modules", "modules");
        for (modules, config, starts) in [
            ("veth 1", r#""NVIDIA_VISIBLE_DEVICES=GPU-1234""#, false),
            ("nvidia_cspmu 1", r#""NVIDIA_VISIBLE_DEVICES=0,1""#, false),
            ("veth 1", r#""/var/run/nvidia-container-devices/GPU-1234""#, false),
            ("veth 1", r#""NVIDIA_VISIBLE_DEVICES=all""#, true),
            ("veth 1", r#""NVIDIA_VISIBLE_DEVICES=void""#, true),
            ("nvidia 1", r#""NVIDIA_VISIBLE_DEVICES=GPU-1234""#, true),
        ] {
            fs::write(folder.join("modules"), modules).unwrap();
            fs::write(folder.join("config.json"), config).unwrap();
            let arguments = ["-c", &script, "runtime", "create", "--bundle", ".", "id"];
            let output = Command::new("sh").args(arguments).current_dir(folder).output().unwrap();
            assert_eq!(output.stdout == b"runc create --bundle . id\n", starts, "{modules} {config}");
            assert_eq!(output.status.success(), starts);
        }
    }
}
