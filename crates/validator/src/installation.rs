//! A driver's files on the node, and whether its `nvidia-smi` works.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use gpu_driver_host::chrooted;
use gpu_driver_host::nvidia_smi::{self, Question};
use tokio::process::Command;

use crate::files::HOST;
use crate::rules::tie::Instance;

/// A driver's directory may also hold its files directly.
const PROGRAMS: [&str; 8] =
    ["", "usr/bin", "usr/sbin", "bin", "sbin", "usr/local/bin", "usr/local/sbin", "opt/bin"];
pub(crate) const LIBRARIES: [&str; 11] = [
    "",
    "usr/lib64",
    "usr/lib/x86_64-linux-gnu",
    "usr/lib/aarch64-linux-gnu",
    "lib64",
    "lib/x86_64-linux-gnu",
    "lib/aarch64-linux-gnu",
    "usr/lib",
    "lib",
    "usr/local/lib",
    "usr/local/glibc/usr/lib",
];
const WSL_PROGRAM: &str = "usr/lib/wsl/lib/nvidia-smi";

const FIRST_PAUSE: Duration = Duration::from_millis(250);

/// A root directory with an `nvidia-smi` in it.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct Installation {
    root: PathBuf,
    /// Inside the root, as is the library.
    program: PathBuf,
    /// Set for a bare directory of driver files, which has no loader to run under.
    library: Option<PathBuf>,
}

impl Installation {
    pub(crate) fn on_host() -> Result<Self, String> {
        let program = nvidia_smi::find_on_host(Path::new(HOST)).ok_or("no nvidia-smi")?;
        Ok(Self { root: HOST.into(), program, library: None })
    }

    pub(crate) fn in_directory(root: &Path) -> Result<Self, String> {
        let library = find(root, &LIBRARIES, "libnvidia-ml.so.1").ok_or("no libnvidia-ml.so.1")?;
        let program = find(root, &PROGRAMS, "nvidia-smi").ok_or("no nvidia-smi")?;
        Ok(Self { root: root.into(), program, library: (!root.join("dev").is_dir()).then_some(library) })
    }

    pub(crate) fn is_whole_system(&self) -> bool {
        self.library.is_none()
    }

    pub(crate) fn nvidia_smi(&self) -> Result<Command, String> {
        Ok(match &self.library {
            None => chrooted(&self.root, &Path::new("/").join(&self.program))
                .map_err(|error| error.to_string())?,
            Some(library) => {
                let mut command = Command::new(self.root.join(&self.program));
                command.env("LD_PRELOAD", self.root.join(library)).stdin(Stdio::null()).kill_on_drop(true);
                command
            }
        })
    }

    /// Runs `nvidia-smi`. An error holds what it said.
    pub(crate) async fn try_out(&self, skip_gpus: bool) -> Result<(), String> {
        let question = if skip_gpus { Question::Driver } else { Question::Gpus };
        question.ask(self.nvidia_smi()?).await.map(drop).map_err(|why| format!("nvidia-smi fails: {why}"))
    }
}

/// Where a driver container's root, which the node calls `directory`, shows below the node's root.
///
/// A container that restarts mounts a new root there. A mount of the directory itself goes on showing the old one.
pub(crate) fn live_root(directory: &str) -> Option<PathBuf> {
    let root = Path::new(HOST).join(directory.trim_start_matches('/'));
    root.join("dev").is_dir().then_some(root)
}

/// WSL has the driver on its Windows side, and no module.
pub(crate) fn is_wsl() -> bool {
    Path::new(HOST).join(WSL_PROGRAM).metadata().is_ok_and(|program| program.len() > 0)
}

/// Links are not followed: in a directory of driver files they may mean its root or the node's. An empty file
/// is what is left where a runtime once mounted the real one.
fn find(root: &Path, directories: &[&str], name: &str) -> Option<PathBuf> {
    let mut candidates = directories.iter().map(|directory| Path::new(directory).join(name));
    candidates
        .find(|path| root.join(path).symlink_metadata().is_ok_and(|file| !file.is_dir() && file.len() > 0))
}

/// Runs a failing `nvidia-smi` again at once when the driver changes, and otherwise ever more rarely.
pub(crate) struct Trials {
    longest_pause: Duration,
    failures: Vec<Failure>,
}

struct Failure {
    of: (Installation, Instance),
    why: String,
    pause: Duration,
    at: Instant,
}

impl Trials {
    pub(crate) fn new(longest_pause: Duration) -> Self {
        Self { longest_pause, failures: Vec::new() }
    }

    pub(crate) async fn try_out(
        &mut self,
        installation: &Installation,
        driver: &Instance,
        skip_gpus: bool,
    ) -> Result<(), String> {
        let of = (installation.clone(), driver.clone());
        self.failures.retain(|failure| failure.of.1 == *driver);
        let pause = match self.failures.iter().find(|failure| failure.of == of) {
            Some(last) if last.at.elapsed() < last.pause => return Err(last.why.clone()),
            Some(last) => (last.pause * 2).min(self.longest_pause).max(FIRST_PAUSE),
            None => FIRST_PAUSE,
        };
        self.failures.retain(|failure| failure.of != of);
        let result = installation.try_out(skip_gpus).await;
        if let Err(why) = &result {
            self.failures.push(Failure { of, why: why.clone(), pause, at: Instant::now() });
        }
        result
    }
}
