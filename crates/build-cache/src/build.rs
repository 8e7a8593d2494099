//! Building the modules while the node's jobs run.
//!
//! The container has no privileges and none of the running driver's mounts. That, and not the hook, is what keeps it
//! from the loaded driver.

use std::collections::{HashSet, VecDeque};
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::{fs, thread};

use gpu_driver_model::build::Source;

use crate::attempt::Attempt;
use crate::environment::variable;
use crate::outcome::{Doing, Error, Outcome};
use crate::state::State;
use crate::store::{Store, check_room};
use crate::tools::SHIMS;
use crate::{key, lookup};

/// Headers, user space and object files, in the container's own files.
const SCRATCH: u64 = 4 << 30;
/// The compiler's output goes only here.
const INSTALLER_LOG: &str = "/var/log/nvidia-installer.log";
const LAST_LINES: usize = 3;
const KILLED: &str = "the compiler was killed, as it is when memory runs out";

pub(crate) fn run(store: &Store, command: &[OsString]) -> Result<Outcome, Error> {
    let attempt = match Attempt::last() {
        None | Some(Attempt::Failed(_) | Attempt::Built(_)) => {
            // This stands if the container is killed.
            Attempt::Skipped(KILLED.into()).remember().doing("note the attempt")?;
            attempt(store, command)
        }
        Some(last) => last,
    };
    attempt.remember().doing("note the attempt")?;
    Ok(match attempt {
        Attempt::Built(entry) => Outcome::BuildEnded(entry.to_string()),
        Attempt::Rejected(last_lines) | Attempt::Failed(last_lines) => Outcome::BuildFailed(last_lines),
        Attempt::Skipped(why) => Outcome::BuildEnded(format!("nothing was built, because {why}")),
    })
}

fn attempt(store: &Store, command: &[OsString]) -> Attempt {
    let (status, output) = match run_entry_point(command) {
        Ok(end) => end,
        Err(error) => return Attempt::Skipped(format!("the entry point cannot be run: {error}")),
    };
    match State::load() {
        Err(_) => Attempt::Skipped("the entry point is not recognised".into()),
        Ok(State { source: Some(Source::Declined(why)), .. }) => Attempt::Skipped(why),
        Ok(State { found: Some(entry), .. }) => Attempt::Built(entry),
        Ok(State { key, .. }) if status.success() => match lookup::save(store, &key) {
            Ok(entry) => Attempt::Built(entry),
            Err(error) => Attempt::Skipped(format!("the modules could not be saved: {error}")),
        },
        Ok(_) => {
            let log = fs::read(INSTALLER_LOG).unwrap_or_default();
            io::stdout().write_all(&log).ok();
            judge_failure(&String::from_utf8_lossy(&log), &output)
        }
    }
}

/// Whether there is anything to compile.
pub(crate) async fn begin(store: &Store, entry_point: &Path, subcommand: &str) -> Result<bool, Error> {
    let state = match key::of_container(entry_point) {
        Ok(key) if subcommand == "init" => look_up(store, key).await,
        Ok(_) => State::declined("its subcommand is not init".into()),
        Err(why) => State::declined(why),
    };
    state.store()?;
    Ok(matches!(state.source, Some(Source::Compiled(_))))
}

async fn look_up(store: &Store, key: String) -> State {
    // A driver that has just become ready may be saving these very modules.
    store.lock().ok();
    match lookup::find(store, &key).await {
        Ok((entry, source)) => State { key, found: Some(entry), source: Some(source), ..State::default() },
        Err(why) => match check_room(Path::new("/"), SCRATCH) {
            Ok(()) => State { key, source: Some(Source::Compiled(why)), ..State::default() },
            Err(error) => State::declined(error.to_string()),
        },
    }
}

/// Passes its output on, and returns the last lines of that.
fn run_entry_point(command: &[OsString]) -> io::Result<(ExitStatus, Vec<String>)> {
    let (program, arguments) = command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    // For the entry point's lock.
    fs::create_dir_all("/run/nvidia")?;
    // When the node runs out of memory, this goes before any job.
    fs::write("/proc/self/oom_score_adj", "1000").ok();
    let (path, shims) = (variable("PATH"), Path::new(&variable("BASH_ENV")).with_file_name(SHIMS));
    let (output, input) = io::pipe()?;
    let mut child = Command::new(program)
        .args(arguments)
        .env("PATH", format!("{}:{path}", shims.display()))
        .env("BUILD_CACHE_PATH", path)
        // This goes by the container's limit.
        .env("BUILD_CACHE_JOBS", thread::available_parallelism()?.to_string())
        .stdout(input.try_clone()?)
        .stderr(input)
        .spawn()?;
    let mut last = VecDeque::new();
    for line in BufReader::new(output).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        writeln!(io::stdout(), "{line}")?;
        last.extend(Some(line).filter(|line| !line.trim().is_empty()));
        last.drain(..last.len().saturating_sub(LAST_LINES));
    }
    Ok((child.wait()?, last.into()))
}

/// Gives the compiler's last errors, or else the installer's first. A failure before that is in the entry point's `output`.
fn judge_failure(installer_log: &str, output: &[String]) -> Attempt {
    if installer_log.contains("Killed signal terminated program") {
        return Attempt::Skipped(KILLED.into());
    }
    let lines = || installer_log.lines().map(str::trim);
    // The log has each error several times.
    let mut seen = HashSet::new();
    let errors: Vec<_> = lines().filter(|line| line.contains(" error: ") && seen.insert(*line)).collect();
    match (&errors[errors.len().saturating_sub(LAST_LINES)..], lines().find(|it| it.starts_with("ERROR:"))) {
        ([], None) => Attempt::Failed(output.join("\n")),
        ([], Some(first)) => Attempt::Rejected(first.into()),
        (last, _) => Attempt::Rejected(last.join("\n")),
    }
}
