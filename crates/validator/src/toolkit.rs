//! Looking at what the toolkit has done to the runtime: from its own container, and from the validator's pod.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tracing::info;

use crate::Error;
use crate::files::{self, HOST};
use crate::launch::variable;
use crate::ready::Validations;
use crate::rules::runtime::{Launch, Mark, Mode, Sighting};
use crate::settings::boolean;

const LAUNCH: &str = ".toolkit-launch.json";
const RESTORE: &str = ".toolkit-restore.json";
const CDI_SPECS: &str = "/var/run/cdi";
const HOOKS: &str = "/usr/share/containers/oci/hooks.d";
const CRIO_SOCKET: &str = "/host/run/crio/crio.sock";
const PID_FILE: &str = "/host/run/nvidia/toolkit/toolkit.pid";

/// Records that this process is about to become the toolkit.
pub(crate) async fn announce_launch(validations: Validations<'_>) -> Result<(), Error> {
    let (path, driver) = (validations.0.join(LAUNCH), validations.driver_now());
    let pause =
        files::load::<Launch>(&path).and_then(|last| last.pause_before_next(&driver, SystemTime::now()));
    let mut launch =
        Launch { at: SystemTime::now(), pid: std::process::id(), driver, configured: None, set_up: None };
    if let Some(pause) = pause {
        // Without a record, the probes pass nothing in the meantime.
        files::remove(&path)?;
        info!("the toolkit ended soon after its last start, so this one pauses for {} s", pause.as_secs());
        tokio::time::sleep(pause).await;
    }
    files::store(&path, &launch)?;
    // It is compared with the times of files, whose clock lags a little behind the system's.
    launch.at = files::modified(&path).unwrap_or(launch.at);
    files::store(&path, &launch)
}

/// The record of the toolkit that runs now. An earlier container's says nothing about this one.
fn current_launch(validations: Validations<'_>) -> Option<Launch> {
    files::load::<Launch>(&validations.0.join(LAUNCH)).filter(|launch| is_running(Path::new("/"), launch.pid))
}

fn is_running(root: &Path, pid: u32) -> bool {
    root.join(format!("proc/{pid}")).exists()
}

/// The startup and readiness probe.
pub(crate) fn check_set_up(validations: Validations<'_>) -> Result<(), Error> {
    let before = current_launch(validations)
        .ok_or_else(|| Error::Runtime("the toolkit has not started yet".into()))?;
    let mut launch = before.clone();
    let verdict = launch.advance(&look(&before), SystemTime::now());
    if launch != before {
        files::store(&validations.0.join(LAUNCH), &launch)?;
    }
    verdict.map_err(|why| Error::Runtime(why.into()))
}

/// The liveness probe. It fails only where a restart of the toolkit helps.
pub(crate) fn check_alive(validations: Validations<'_>) -> Result<(), Error> {
    let Some(launch) = current_launch(validations) else { return Ok(()) };
    if launch.is_for_other_version(&validations.driver_now()) {
        return Err(Error::Runtime("another version of the driver was loaded under the toolkit".into()));
    }
    let (path, now) = (validations.0.join(RESTORE), SystemTime::now());
    match launch.needs_restore(&look(&launch), files::load(&path), now) {
        Some(loss) => {
            files::store(&path, &now)?;
            Err(Error::Runtime(format!("{loss}; restarting the toolkit restores it")))
        }
        None => Ok(()),
    }
}

/// For a pod that has the node's root mounted: whether a container created now gets the GPUs.
pub(crate) fn check_from_outside(validations: Validations<'_>) -> Result<(), Error> {
    let host = Path::new(HOST);
    let is_alive = |pid| is_running(host, pid) || !is_running(host, 1);
    let why = match files::load::<Launch>(&validations.0.join(LAUNCH)).filter(|launch| is_alive(launch.pid)) {
        Some(launch) if launch.is_for_other_version(&validations.driver_now()) => {
            "the toolkit still serves the last driver"
        }
        Some(Launch { set_up: Some(_), .. }) => return Ok(()),
        Some(_) => "the toolkit has not set the runtime up yet",
        // A pod that NVIDIA's operator started has no launcher. It has run since before the adoption.
        None if files::text(PID_FILE).and_then(|pid| pid.trim().parse().ok()).is_some_and(is_alive) => {
            return Ok(());
        }
        None => "the toolkit has not started on this node",
    };
    Err(Error::Runtime(why.into()))
}

fn look(launch: &Launch) -> Sighting {
    let is_on = |name| variable(name).is_some_and(|value| boolean(&value) == Ok(true));
    let runtime = variable("RUNTIME").unwrap_or_default();
    let mode = match variable("CRIO_CONFIG_MODE").as_deref() {
        _ if is_on("ENABLE_NRI_PLUGIN") => Mode::Nri,
        Some("hook") if runtime == "crio" => Mode::Hook,
        _ => Mode::Config,
    };
    let socket = match runtime.as_str() {
        _ if mode != Mode::Config => None,
        "crio" => Some(PathBuf::from(CRIO_SOCKET)),
        _ => variable("RUNTIME_SOCKET").map(PathBuf::from),
    };
    // Docker reloads its config in place. The others make their socket anew as they start.
    let restarts = runtime != "docker" && variable("RUNTIME_RESTART_MODE").as_deref() != Some("none");
    let taken_up = match &socket {
        _ if mode == Mode::Nri => has_socket(launch.pid),
        Some(socket) if restarts => files::modified(socket) >= Some(launch.at),
        _ => true,
    };
    let refuses =
        |socket| UnixStream::connect(socket).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused);
    let specs = files::list(CDI_SPECS).filter(|spec| mentions(spec, "management.nvidia.com/gpu"));
    Sighting {
        mode,
        marks: marks(mode),
        needs_cdi: is_on("CDI_ENABLED"),
        cdi_spec: specs.filter_map(files::modified).max(),
        taken_up,
        // Once it is set up, the runtime is spared a connection at every probe.
        runtime_answers: launch.set_up.is_some() || !socket.is_some_and(refuses),
    }
}

fn marks(mode: Mode) -> BTreeSet<Mark> {
    let holds = |name, word: &str| variable(name).is_some_and(|path| mentions(Path::new(&path), word));
    let imported = variable("RUNTIME_DROP_IN_CONFIG_HOST_PATH")
        .and_then(|path| Some(format!("{}/", Path::new(&path).parent()?.display())));
    let found = match mode {
        Mode::Nri => vec![],
        Mode::Hook => vec![(Mark::Hook, files::list(HOOKS).any(|hook| mentions(&hook, "nvidia")))],
        Mode::Config => vec![
            (Mark::DropIn, holds("RUNTIME_DROP_IN_CONFIG", "nvidia")),
            (Mark::MainConfig, holds("RUNTIME_CONFIG", "nvidia")),
            (Mark::Import, imported.is_some_and(|directory| holds("RUNTIME_CONFIG", &directory))),
        ],
    };
    found.into_iter().filter_map(|(mark, is_there)| is_there.then_some(mark)).collect()
}

fn mentions(file: &Path, word: &str) -> bool {
    files::text(file).is_some_and(|text| text.contains(word))
}

/// In NRI mode the toolkit opens no socket but the one to the runtime.
fn has_socket(pid: u32) -> bool {
    let descriptors = files::list(format!("/proc/{pid}/fd"));
    descriptors
        .filter_map(|link| link.read_link().ok())
        .any(|target| target.to_string_lossy().starts_with("socket:"))
}
