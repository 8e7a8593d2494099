//! Asking the node's own `nvidia-smi` for its driver version.

use std::io;
use std::path::Path;
use std::process::Output;
use std::time::Duration;

use crate::{HostDriver, chrooted};

const DIRECTORIES: [&str; 6] = ["usr/local/sbin", "usr/local/bin", "usr/sbin", "usr/bin", "sbin", "bin"];

/// Without persistence mode it initialises every GPU first, which takes seconds for each.
const TIMEOUT: Duration = Duration::from_secs(120);

pub(super) async fn query(host_root: &Path) -> HostDriver {
    // An absolute link resolves only inside the host root, so links are not followed here.
    let mut candidates = DIRECTORIES.iter().map(|directory| Path::new(directory).join("nvidia-smi"));
    let Some(program) = candidates.find(|path| host_root.join(path).symlink_metadata().is_ok()) else {
        return HostDriver::Absent;
    };
    match tokio::time::timeout(TIMEOUT, run(host_root, &Path::new("/").join(program))).await {
        Ok(Ok(output)) => interpret(&output),
        Ok(Err(error)) if error.kind() == io::ErrorKind::NotFound => HostDriver::Absent,
        Ok(Err(error)) => HostDriver::Failing(error.to_string()),
        Err(_) => HostDriver::Failing(format!("no answer within {} s", TIMEOUT.as_secs())),
    }
}

async fn run(host_root: &Path, program: &Path) -> io::Result<Output> {
    chrooted(host_root, program)?.args(["--query-gpu=driver_version", "--format=csv,noheader"]).output().await
}

fn interpret(output: &Output) -> HostDriver {
    let first_line = |bytes: &[u8]| {
        let text = String::from_utf8_lossy(bytes);
        text.trim().lines().next().map(|line| line.escape_debug().to_string())
    };
    match first_line(&output.stdout) {
        Some(version) if output.status.success() => HostDriver::Working(version),
        line => {
            let said = line.or_else(|| first_line(&output.stderr)).unwrap_or_else(|| "no output".into());
            HostDriver::Failing(format!("{said} ({})", output.status))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::ExitStatus;

    use super::*;

    fn answer(code: i32, stdout: &str) -> HostDriver {
        interpret(&Output {
            status: ExitStatus::from_raw(code << 8),
            stdout: stdout.into(),
            stderr: Vec::new(),
        })
    }

    #[test]
    fn only_a_success_with_output_is_a_working_driver() {
        assert_eq!(answer(0, "580.1\n580.1\n"), HostDriver::Working("580.1".into()));
        assert_eq!(answer(0, "\n"), HostDriver::Failing("no output (exit status: 0)".into()));
        assert_eq!(answer(9, "mismatch\n"), HostDriver::Failing("mismatch (exit status: 9)".into()));
    }
}
