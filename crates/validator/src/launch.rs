//! Starting one of NVIDIA's programs once the driver is there.

use std::ffi::OsString;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::pin::Pin;
use std::process::Command;
use std::time::Duration;

use tracing::info;

use crate::installation::{self, Trials};
use crate::ready::Validations;
use crate::rules::operand::masked_parameters;
use crate::settings::{VALIDATIONS, variable};
use crate::toolkit::Toolkit;
use crate::wake::Waiter;
use crate::{Connect, Error, Operand, files, mig_gate, recheck, vfio};

const PARAMETERS: &str = "/proc/driver/nvidia/params";
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Waits until `driver-ready` holds, and then replaces this process with the operand's program. The toolkit and the
/// two managers run as its children, until `stop`.
pub async fn launch(
    operand: Operand,
    arguments: &[OsString],
    connect: Connect<'_>,
    mut stop: Pin<Box<dyn Future<Output = ()>>>,
) -> Result<(), Error> {
    if operand == Operand::VfioManager {
        return vfio::supervise(connect, stop).await;
    }
    let validations = Validations(Path::new(VALIDATIONS));
    let (mut trials, mut waiter) = (Trials::new(LONGEST_PAUSE), Waiter::on(validations.0));
    let roots = tokio::select! {
        roots = waiter.until(async || recheck::find_driver(validations, operand, &mut trials).await) => roots,
        () = &mut stop => return Err(Error::Stopped),
    };
    drop(waiter);

    if operand.is_dra_plugin() && variable("MASK_NVIDIA_DRIVER_PARAMS").as_deref() == Some("true") {
        mask_parameters()?;
    }
    // These programs read the driver's root long after their start, when it may be another container's.
    let live_root = installation::live_root(roots.driver_root()).filter(|_| roots.is_container());
    let mounts =
        live_root.iter().flat_map(|root| [("DRIVER_ROOT_CTR_PATH", root), ("DEV_ROOT_CTR_PATH", root)]);
    let own = operand.environment(&roots, variable, files::is_loaded).into_iter();
    let mut environment: Vec<(_, OsString)> = own.map(|(name, value)| (name, value.into())).collect();
    environment.extend(mounts.map(|(name, root)| (name, root.into())));
    if operand == Operand::Toolkit {
        return Toolkit::new(validations, arguments, environment)?.supervise(connect, stop).await;
    }
    info!("starting {}", operand.program());
    let mut command = Command::new(operand.program());
    command.args(operand.arguments(variable)).args(arguments).envs(environment);
    if operand != Operand::MigManager {
        return Err(Error::file("run", operand.program(), command.exec()));
    }
    tokio::select! {
        error = mig_gate::supervise(command.into(), connect) => Err(error),
        () = stop => Ok(()),
    }
}

/// The mount is this container's alone.
fn mask_parameters() -> Result<(), Error> {
    let parameters =
        fs::read_to_string(PARAMETERS).map_err(|cause| Error::file("read", PARAMETERS, cause))?;
    // Every container has its own /dev, writable even where the image is not.
    let copy = Path::new("/dev/.nvidia-params");
    fs::write(copy, masked_parameters(&parameters)).map_err(|cause| Error::file("write", copy, cause))?;
    rustix::mount::mount_bind(copy, PARAMETERS).map_err(|cause| Error::file("mount over", PARAMETERS, cause))
}
