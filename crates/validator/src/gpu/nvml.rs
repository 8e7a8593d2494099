//! What NVML sees.

use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::ComputeMode;
use nvml_wrapper::error::NvmlError;

use super::libraries::{locate, not_injected};
use crate::rules::gpus::{Inventory, Usage, nvml_names};

const LIBRARY: &str = "libnvidia-ml";

pub(super) fn open() -> Result<Nvml, String> {
    Nvml::builder().lib_path(locate(LIBRARY).as_os_str()).init().map_err(|error| match error {
        NvmlError::LibloadingError(error) => not_injected(LIBRARY, &error),
        error => format!("NVML does not start: {error}"),
    })
}

pub(super) fn driver_version(nvml: &Nvml) -> Result<String, String> {
    nvml.sys_driver_version().map_err(|error| format!("NVML does not tell the driver's version: {error}"))
}

pub(super) fn inventory() -> Result<Inventory, String> {
    let nvml = open()?;
    let count = nvml.device_count().map_err(|error| format!("NVML cannot count the GPUs: {error}"))?;
    let mut inventory = Inventory { driver_version: driver_version(&nvml)?, gpus: 0, in_mig_mode: 0 };
    for index in 0..count {
        let gpu = match nvml.device_by_index(index) {
            // The count can include GPUs that were not given to this container.
            Err(NvmlError::NoPermission) => continue,
            gpu => gpu.map_err(|error| format!("NVML cannot open GPU {index}: {error}"))?,
        };
        inventory.gpus += 1;
        // A GPU without MIG answers with an error.
        inventory.in_mig_mode += usize::from(gpu.mig_mode().is_ok_and(|mode| mode.current != 0));
    }
    Ok(inventory)
}

/// By its UUID, since CUDA and NVML number the GPUs differently.
pub(super) fn usage(uuid: [u8; 16]) -> Result<Usage, String> {
    let (nvml, [whole, instance]) = (open()?, nvml_names(uuid));
    let gpu = nvml.device_by_uuid(whole.as_str()).or_else(|_| nvml.device_by_uuid(instance));
    let gpu = gpu.map_err(|error| format!("NVML cannot open {whole}: {error}"))?;
    let (used_bytes, free_bytes) = gpu.memory_info().map_or((0, 0), |memory| (memory.used, memory.free));
    Ok(Usage {
        mode: gpu.compute_mode().unwrap_or(ComputeMode::Default),
        processes: gpu.running_compute_processes_count().unwrap_or(0),
        used_bytes,
        free_bytes,
    })
}
