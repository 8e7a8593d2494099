//! Running `nvidia-smi`, and telling from its answer whether the driver works.

use std::path::{Path, PathBuf};
use std::process::Output;
use std::time::Duration;

use tokio::process::Command;

use crate::{HostDriver, chrooted, find_program};

/// Without persistence mode it initialises every GPU first, which takes seconds for each.
const TIMEOUT: Duration = Duration::from_secs(120);
const NO_GPU: i32 = 6;
/// The infoROM holds a GPU's logs and serial numbers. The GPU computes without them.
const DAMAGED_INFOROM: i32 = 14;

/// What `nvidia-smi` is asked.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Question {
    /// Do the driver and its GPUs answer?
    Gpus,
    /// Does the driver answer, even if it has no GPU?
    Driver,
    /// Which version is the driver?
    Version,
}

impl Question {
    /// Runs a command that starts `nvidia-smi`, and returns its output. An error holds what it said.
    pub async fn ask(self, mut nvidia_smi: Command) -> Result<String, String> {
        let output = tokio::time::timeout(TIMEOUT, nvidia_smi.args(self.arguments()).output()).await;
        let output = output.map_err(|_| format!("no answer within {} s", TIMEOUT.as_secs()))?;
        self.interpret(&output.map_err(|error| error.to_string())?)
    }

    fn arguments(self) -> &'static [&'static str] {
        match self {
            Self::Gpus => &[],
            // Like `--version`, which driver 535 lacks, this starts NVML and asks nothing of a GPU.
            Self::Driver => &["--help-query-gpu"],
            Self::Version => &["--query-gpu=driver_version", "--format=csv,noheader"],
        }
    }

    fn interpret(self, output: &Output) -> Result<String, String> {
        let code = output.status.code();
        let works = matches!(code, Some(0 | DAMAGED_INFOROM)) || (self, code) == (Self::Driver, Some(NO_GPU));
        let (out, errors) =
            (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        let answer = match self {
            // Warnings come in the same stream.
            Self::Version => out.lines().find(|line| line.starts_with(|first: char| first.is_ascii_digit())),
            Self::Gpus | Self::Driver => Some(&*out),
        };
        answer.filter(|_| works).map(Into::into).ok_or_else(|| {
            let said = out.trim().lines().chain(errors.trim().lines()).next().unwrap_or("no output");
            format!("{} ({})", said.replace(char::is_control, " "), output.status)
        })
    }
}

/// The node's own `nvidia-smi`, as a path inside the node's root.
pub fn find_on_host(host_root: &Path) -> Option<PathBuf> {
    find_program(host_root, "nvidia-smi")
}

pub(crate) async fn host_driver(host_root: &Path) -> HostDriver {
    let Some(program) = find_on_host(host_root) else { return HostDriver::Absent };
    let version = match chrooted(host_root, &program) {
        Ok(command) => Question::Version.ask(command).await,
        Err(error) => Err(error.to_string()),
    };
    version
        .map_or_else(HostDriver::Failing, |version| HostDriver::Working(version.escape_debug().to_string()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::ExitStatus;

    use super::*;

    fn answer(question: Question, code: i32, stdout: &str) -> Result<String, String> {
        question.interpret(&Output {
            status: ExitStatus::from_raw(code << 8),
            stdout: stdout.into(),
            stderr: Vec::new(),
        })
    }

    #[test]
    fn only_a_success_with_output_is_a_version() {
        let version = |code, stdout| answer(Question::Version, code, stdout);
        assert_eq!(version(0, "580.1\n580.1\n"), Ok("580.1".into()));
        assert_eq!(
            version(14, "WARNING: infoROM is corrupted at gpu 0000:01:00.0\n580.1\n"),
            Ok("580.1".into())
        );
        assert_eq!(version(0, "\n"), Err("no output (exit status: 0)".into()));
        assert_eq!(version(9, "mismatch\n"), Err("mismatch (exit status: 9)".into()));
        assert_eq!(version(15, "580.1\n"), Err("580.1 (exit status: 15)".into()));
    }

    #[test]
    fn each_question_passes_with_its_own_statuses() {
        let passing =
            |question| (0..=255).filter(|code| answer(question, *code, "1").is_ok()).collect::<Vec<_>>();
        assert_eq!(passing(Question::Gpus), [0, 14]);
        assert_eq!(passing(Question::Version), [0, 14]);
        assert_eq!(passing(Question::Driver), [0, 6, 14]);
    }
}
