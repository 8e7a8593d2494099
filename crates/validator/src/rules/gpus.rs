//! Which GPUs the driver must see, and what the kernel must compute on them.

use gpu_driver_host::PciDevice;
use nvml_wrapper::enum_wrappers::device::ComputeMode;

/// More than one block of threads, and not a whole number of them, so that the kernel's bounds check counts.
const VALUES: u32 = 1000;
/// As in `gpu/scramble.ptx`.
const FACTOR: u32 = 2_654_435_761;
/// Less than any process takes, and more than an idle GPU shows.
const IN_USE: u64 = 20 << 20;
/// More than a CUDA context takes.
const ENOUGH: u64 = 1 << 30;

/// What NVML reports.
#[derive(Debug)]
pub(crate) struct Inventory {
    pub(crate) driver_version: String,
    pub(crate) gpus: usize,
    pub(crate) in_mig_mode: usize,
}

/// The GPUs that no other driver has or has reserved. One with no driver counts: `nvidia` failed to take it.
pub(crate) fn for_the_driver(devices: &[PciDevice]) -> Vec<&PciDevice> {
    let is_ours = |device: &&PciDevice| {
        let claimant = device.driver.as_deref().or(device.driver_override.as_deref());
        device.is_gpu() && claimant.is_none_or(|driver| driver == "nvidia")
    };
    devices.iter().filter(is_ours).collect()
}

impl Inventory {
    /// More GPUs than the bus has are fine: some virtual machines and sandboxes show no PCI devices.
    pub(crate) fn compare_with_bus(&self, on_bus: &[&PciDevice]) -> Result<(), String> {
        if self.gpus < on_bus.len() {
            let describe = |gpu: &&PciDevice| match gpu.driver {
                Some(_) => gpu.address.clone(),
                None => format!("{} without a driver", gpu.address),
            };
            return Err(format!(
                "NVML sees {} of the {} GPUs on the PCI bus ({}); look for NVRM in the node's kernel log",
                self.gpus,
                on_bus.len(),
                on_bus.iter().map(describe).collect::<Vec<_>>().join(", "),
            ));
        }
        if self.gpus == 0 { Err("NVML sees no GPU".into()) } else { Ok(()) }
    }

    /// With MIG, CUDA shows one instance and may hide every other GPU, or shows none if there is no instance.
    pub(crate) fn compare_with_cuda(&self, devices: usize) -> Result<(), String> {
        let expected = if self.in_mig_mode == 0 { self.gpus } else { (self.gpus - self.in_mig_mode).min(1) };
        if devices < expected {
            return Err(format!("CUDA sees {devices} of the {} GPUs that NVML sees", self.gpus));
        }
        Ok(())
    }
}

/// What NVML says about a GPU on which CUDA found no room. What it does not tell is zero.
#[derive(Debug)]
pub(crate) struct Usage {
    pub(crate) mode: ComputeMode,
    /// It may leave out those of other containers, whose memory still shows.
    pub(crate) processes: u32,
    pub(crate) used_bytes: u64,
    pub(crate) free_bytes: u64,
}

impl Usage {
    /// Why the GPU may be sound all the same. A broken one that is idle gives CUDA the same errors.
    pub(crate) fn excuse(&self) -> Result<&'static str, String> {
        let has_memory_taken = self.used_bytes >= IN_USE;
        match self.mode {
            ComputeMode::Prohibited => Ok("its compute mode prohibits all use"),
            ComputeMode::ExclusiveProcess | ComputeMode::ExclusiveThread
                if self.processes > 0 || has_memory_taken =>
            {
                Ok("another process has it to itself")
            }
            _ if has_memory_taken && self.free_bytes < ENOUGH => Ok("other processes have its memory"),
            _ => Err(format!(
                "NVML shows no reason: compute mode {:?}, {} process(es), {} MiB used, {} MiB free",
                self.mode,
                self.processes,
                self.used_bytes >> 20,
                self.free_bytes >> 20
            )),
        }
    }
}

/// The names that NVML may have for a device of CUDA's: as a whole GPU, or as a MIG instance.
pub(crate) fn nvml_names(uuid: [u8; 16]) -> [String; 2] {
    let mut digits = format!("{:032x}", u128::from_be_bytes(uuid));
    [20, 16, 12, 8].into_iter().for_each(|at| digits.insert(at, '-'));
    ["GPU", "MIG"].map(|kind| format!("{kind}-{digits}"))
}

pub(crate) fn kernel_input() -> Vec<u32> {
    (0..VALUES).map(|index| !index.rotate_left(11)).collect()
}

pub(crate) fn check_kernel_output(output: &[u32]) -> Result<(), String> {
    for ((index, input), found) in (0..).zip(kernel_input()).zip(output) {
        let expected = input.wrapping_mul(FACTOR).wrapping_add(index);
        if *found != expected {
            return Err(format!("the kernel computed {found} for value {index}, where {expected} is right"));
        }
    }
    Ok(())
}
