//! The launcher's own check of a driver that was loaded after `driver-ready` was written.
//!
//! A container that restarts does not run its init containers again, and NVIDIA's validator never looks twice.

use std::path::Path;

use crate::components::check_sidecars;
use crate::installation::{Installation, Trials, live_root};
use crate::ready::{Step, Validations};
use crate::rules::roots::DRIVER_MOUNT;
use crate::{DriverRoots, Error, Operand, devices};

/// Where the driver is, by `driver-ready` or else by a look at the place where it was.
pub(crate) async fn find_driver(
    validations: Validations<'_>,
    operand: Operand,
    trials: &mut Trials,
) -> Result<DriverRoots, Error> {
    let stale = match validations.roots() {
        Ok(roots) => return Ok(roots),
        Err(stale) => stale,
    };
    // Only our validator writes this record, and it validates every new driver.
    if !operand.precedes_validator() && validations.record(Step::Cuda).is_some() {
        return Err(stale);
    }
    let roots = validations.roots_of_replaced_driver().ok_or(stale)?;

    let installation = if roots.is_host_driver() {
        Installation::on_host()
    } else {
        Installation::in_directory(&live_root(roots.driver_root()).unwrap_or_else(|| DRIVER_MOUNT.into()))
    };
    let (installation, driver) = (installation.map_err(Error::Driver)?, validations.driver_now());
    trials.try_out(&installation, &driver, operand.is_dra_plugin()).await.map_err(Error::Driver)?;
    check_sidecars(validations, &roots)?;
    if validations.record(Step::Driver).is_some_and(|record| !record.leaves_devices) {
        devices::prepare(&roots, &devices::dev_root(&roots, Path::new(DRIVER_MOUNT))).await;
    }
    Ok(roots)
}
