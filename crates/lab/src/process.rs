//! Child processes and scratch files that cannot outlive the lab.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::locked;

/// Its standard input closes however this process ends, SIGKILL included.
const REAPER: &str = r#"read -r _; kill -s KILL -- "-$1"; sleep 1; rm -rf -- "$2""#;

/// A process group and a folder, both removed on drop or when this process dies.
pub(crate) struct Sandbox {
    folder: PathBuf,
    /// Leads the group, so that the group's id stays ours while its members come and go.
    leader: Child,
    reaper: Child,
    members: Mutex<Vec<Arc<Process>>>,
}

impl Sandbox {
    pub(crate) fn new() -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("gpu-driver-lab-").tempdir_in(scratch_root())?.keep();
        let shell = |script: &str| {
            let mut command = Command::new("/bin/sh");
            command.args(["-c", script, "gpu-driver-lab"]).process_group(0);
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
            command
        };
        let leader = shell("read -r _").spawn().context("starting /bin/sh")?;
        let reaper = shell(REAPER).arg(leader.id().to_string()).arg(&folder).spawn()?;
        Ok(Self { folder, leader, reaper, members: Mutex::default() })
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn group(&self) -> i32 {
        self.leader.id().cast_signed()
    }

    /// Starts `command` with its output appended to `<name>.log`.
    pub(crate) fn spawn(&self, name: &str, command: &mut Command) -> Result<Arc<Process>> {
        let log = self.folder.join(format!("{name}.log"));
        let file = File::options().create(true).append(true).open(&log)?;
        command.process_group(self.group()).stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file);
        let child = command.spawn().with_context(|| format!("starting {:?}", command.get_program()))?;
        let process = Arc::new(Process { name: name.into(), pid: child.id(), child: Mutex::new(child), log });
        locked(&self.members).push(process.clone());
        Ok(process)
    }

    /// Runs `command` to its end and returns its standard output; a failure carries its standard error.
    pub(crate) async fn output(&self, mut command: Command) -> Result<String> {
        command.process_group(self.group()).stdin(Stdio::null());
        let program = command.get_program().to_owned();
        let output = tokio::process::Command::from(command).kill_on_drop(true).output().await;
        let output = output.with_context(|| format!("starting {program:?}"))?;
        let stdout = String::from_utf8_lossy(&output.stdout);
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{program:?} ended with {}: {stderr}{stdout}", output.status);
        Ok(stdout.into_owned())
    }

    /// Kills every member, waits for them and removes the folder.
    pub(crate) fn clear(&self) {
        // The leader is not waited for until drop, so the id cannot have been reused.
        let _ = kill_process_group(Pid::from_child(&self.leader), Signal::KILL);
        for member in locked(&self.members).drain(..) {
            let _ = locked(&member.child).wait();
        }
        let _ = fs::remove_dir_all(&self.folder);
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.clear();
        let _ = self.reaper.kill();
        let _ = self.reaper.wait();
        let _ = self.leader.wait();
    }
}

/// Memory-backed storage if there is room for etcd's preallocated files; containers often have 64 MiB.
fn scratch_root() -> PathBuf {
    const ROOM: u64 = 2 << 30;
    match rustix::fs::statvfs("/dev/shm") {
        Ok(space) if space.f_bavail.saturating_mul(space.f_frsize) > ROOM => "/dev/shm".into(),
        _ => std::env::temp_dir(),
    }
}

/// A member of a [`Sandbox`].
pub(crate) struct Process {
    pub(crate) name: String,
    pub(crate) pid: u32,
    child: Mutex<Child>,
    pub(crate) log: PathBuf,
}

impl Process {
    pub(crate) fn exit_status(&self) -> Option<ExitStatus> {
        locked(&self.child).try_wait().ok().flatten()
    }

    /// Does nothing once the process has ended, when its id may belong to another.
    pub(crate) fn signal(&self, signal: Signal) {
        let mut child = locked(&self.child);
        if matches!(child.try_wait(), Ok(None)) {
            let _ = kill_process(Pid::from_child(&child), signal);
            // Threads stop one by one, and until then the process still answers.
            while signal == Signal::STOP && has_unstopped_thread(child.id()) {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }

    pub(crate) async fn exited(&self) -> ExitStatus {
        loop {
            if let Some(status) = self.exit_status() {
                return status;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// SIGTERM, then SIGKILL after `grace`, as a kubelet does.
    pub(crate) async fn stop(&self, grace: Duration) -> ExitStatus {
        self.signal(Signal::TERM);
        if tokio::time::timeout(grace, self.exited()).await.is_err() {
            self.signal(Signal::KILL);
        }
        self.exited().await
    }

    pub(crate) fn log_text(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub(crate) fn log_tail(&self) -> String {
        let text = self.log_text();
        let lines: Vec<_> = text.lines().collect();
        let state = self.exit_status().map_or("running".into(), |status| status.to_string());
        format!("--- {} ({state}) ---\n{}", self.name, lines[lines.len().saturating_sub(30)..].join("\n"))
    }
}

fn has_unstopped_thread(pid: u32) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let mut states = threads.filter_map(|thread| fs::read_to_string(thread.path().join("stat")).ok());
    states.any(|stat| stat.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with(['R', 'S', 'D'])))
}
