//! One run of NVIDIA's program.

use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::watch;

use crate::{Error, Operand};

/// The one sign that it gives, in every version and mode, of having done all that it was asked to.
const DONE: &str = "Waiting for signal";
/// It only edits files as it ends.
const TIME_TO_UNDO: Duration = Duration::from_secs(10);

/// Dropping it kills the toolkit, which then undoes nothing.
pub(super) struct Run {
    child: Child,
    is_done: watch::Receiver<bool>,
}

impl Run {
    pub(super) fn start(command: &mut Command) -> Result<Self, Error> {
        let started = command.stderr(Stdio::piped()).kill_on_drop(true).spawn();
        let mut child = started.map_err(|cause| Error::file("run", Operand::Toolkit.program(), cause))?;
        let (done, is_done) = watch::channel(false);
        if let Some(log) = child.stderr.take() {
            tokio::spawn(async move {
                let mut lines = BufReader::new(log).split(b'\n');
                while let Ok(Some(line)) = lines.next_segment().await {
                    let line = String::from_utf8_lossy(&line);
                    writeln!(std::io::stderr(), "{line}").ok();
                    if line.contains(DONE) {
                        done.send_replace(true);
                    }
                }
            });
        }
        Ok(Self { child, is_done })
    }

    pub(super) async fn until_done(&mut self) -> Result<(), Error> {
        if self.is_done.wait_for(|is_done| *is_done).await.is_ok() { Ok(()) } else { Err(self.ended().await) }
    }

    /// It never ends by itself when all is well.
    pub(super) async fn ended(&mut self) -> Error {
        let how = self.child.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string());
        Error::Runtime(format!("the toolkit ended ({how}); its log says why"))
    }

    /// Has it undo its work and end. If it was not done, or fails, it may leave a file half written.
    pub(super) async fn undoes_its_work(&mut self) -> bool {
        let was_done = *self.is_done.borrow();
        if let Some(pid) = self.child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            kill_process(pid, Signal::TERM).ok();
        }
        let end = tokio::time::timeout(TIME_TO_UNDO, self.child.wait()).await;
        self.kill().await;
        was_done && matches!(end, Ok(Ok(status)) if status.success())
    }

    pub(super) async fn kill(&mut self) {
        self.child.kill().await.ok();
    }
}
