//! The container toolkit: running it, and telling others whether the runtime is set up.

mod containerd;
mod daemon;
mod drafts;
mod guard;
mod programs;
mod record;
mod run;
mod successor;
mod supervisor;
mod take_up;

use std::path::Path;

pub(crate) use self::supervisor::Toolkit;
use crate::Error;
use crate::files::{self, HOST};
use crate::ready::Validations;
use crate::rules::runtime::Launch;

const PID_FILE: &str = "/host/run/nvidia/toolkit/toolkit.pid";

/// The record of the toolkit that runs now. An earlier container's says nothing about this one.
fn current_launch(validations: Validations<'_>) -> Option<Launch> {
    files::load::<Launch>(&validations.0.join(record::FILE))
        .filter(|launch| is_running(Path::new("/"), launch.pid))
}

fn is_running(root: &Path, pid: u32) -> bool {
    root.join(format!("proc/{pid}")).exists()
}

fn verdict(launch: Launch) -> Result<(), Error> {
    launch
        .set_up
        .map(drop)
        .ok_or_else(|| Error::Runtime(launch.cause.unwrap_or_else(|| record::NOT_SET_UP.into())))
}

/// The startup and readiness probe.
pub(crate) fn check_set_up(validations: Validations<'_>) -> Result<(), Error> {
    verdict(
        current_launch(validations)
            .ok_or_else(|| Error::Runtime("the toolkit has not started yet".into()))?,
    )
}

/// The liveness probe. It fails only where a restart of the toolkit helps.
pub(crate) fn check_alive(validations: Validations<'_>) -> Result<(), Error> {
    if current_launch(validations)
        .is_some_and(|launch| launch.is_for_other_version(&validations.driver_now()))
    {
        return Err(Error::Runtime("another version of the driver was loaded under the toolkit".into()));
    }
    Ok(())
}

/// For a pod that has the node's root mounted: whether a container created now gets the GPUs.
pub(crate) fn check_from_outside(validations: Validations<'_>) -> Result<(), Error> {
    let host = Path::new(HOST);
    let is_alive = |pid| is_running(host, pid) || !is_running(host, 1);
    let why = match files::load::<Launch>(&validations.0.join(record::FILE))
        .filter(|launch| is_alive(launch.pid))
    {
        Some(launch) if launch.is_for_other_version(&validations.driver_now()) => {
            "the toolkit still serves the last driver"
        }
        Some(launch) => return verdict(launch),
        // A pod that NVIDIA's operator started has no launcher. It has run since before the adoption.
        None if files::text(PID_FILE).and_then(|pid| pid.trim().parse().ok()).is_some_and(is_alive) => {
            return Ok(());
        }
        None => "the toolkit has not started on this node",
    };
    Err(Error::Runtime(why.into()))
}
