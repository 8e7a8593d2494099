//! The flags and variables. Those that NVIDIA's validator has keep their names and defaults.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::{Arg, ArgAction, Args, ValueEnum};

use crate::Error;

pub(crate) const VALIDATIONS: &str = "/run/nvidia/validations";
pub(crate) const DRIVER_INSTALL_DIR: &str = "/run/nvidia/driver";

/// What one run does.
#[derive(Clone, Copy, Debug, Eq, PartialEq, ValueEnum)]
#[non_exhaustive]
pub enum Component {
    /// Find a working driver, and write driver-ready.
    Driver,
    /// Check that the runtime gave this container the driver, and write toolkit-ready.
    Toolkit,
    /// Count the GPUs, run a kernel on each, and write cuda-ready.
    Cuda,
    /// Wait until the node has allocatable GPUs, and write plugin-ready.
    Plugin,
    /// Run a kernel on the GPU of this container's claim, and write cuda-ready.
    Claim,
    /// Count the GPUs and run a kernel on each; write nothing.
    Gpu,
    /// Wait until toolkit-ready holds for the loaded driver.
    Wait,
    /// Keep checking that the validated driver is still there, and that its GPUs are well.
    Watch,
    /// Serve the node's state to Prometheus.
    Metrics,
    /// Check that the GPUDirect Storage module is loaded.
    NvidiaFs,
    /// Check that the GDRCopy module is loaded.
    Gdrcopy,
    /// Check that the GPUDirect RDMA module is loaded.
    NvidiaPeermem,
    /// Wait for the CC manager, and write cc-manager-ready.
    CcManager,
    /// Check that the GPUs are bound for passthrough, and write vfio-pci-ready.
    VfioPci,
    /// Check the vGPU manager, and write vgpu-manager-ready.
    VgpuManager,
    /// Check that there are vGPUs, and write vgpu-devices-ready.
    VgpuDevices,
    /// Do nothing until stopped.
    Idle,
    /// Only copy this program to the launcher's directory.
    Launcher,
    /// Reset the sick GPUs, or all if none is known to be. Nothing may have them open.
    Reset,
    /// Reboot the node, if it has the given boot ID.
    Reboot,
}

/// The settings of [`run`](crate::run), to be flattened into a command line.
#[derive(Clone, Debug, Args)]
#[command(mut_args = like_go)]
#[non_exhaustive]
pub struct Settings {
    /// What to do
    #[arg(long, short, env = "COMPONENT")]
    pub component: Component,
    /// Wait for the driver or a module, and do not fail
    #[arg(long, short, env = "WITH_WAIT", value_parser = boolean)]
    pub with_wait: bool,
    /// The longest pause between two runs of a failing nvidia-smi
    #[arg(long, short, env = "SLEEP_INTERVAL_SECONDS", default_value_t = 5)]
    pub sleep_interval_seconds: u32,
    /// Run the CUDA kernel
    #[arg(long, short = 'l', env = "WITH_WORKLOAD", value_parser = boolean, default_value_t = true)]
    pub with_workload: bool,
    /// Accept that NVML sees fewer GPUs than the PCI bus has
    #[arg(long, env = "DISABLE_GPU_COUNT_CHECK", value_parser = boolean)]
    pub disable_gpu_count_check: bool,
    /// After the driver, wait until the toolkit has set the container runtime up
    #[arg(long, env = "WAIT_FOR_TOOLKIT", value_parser = boolean)]
    pub wait_for_toolkit: bool,
    /// Watch the GPUs for XIDs, which keeps them open
    #[arg(long, env = "WATCH_GPUS", value_parser = boolean)]
    pub watch_gpus: bool,
    /// Wait until the CC manager is ready
    #[arg(long, env = "WAIT_FOR_CC_MANAGER", value_parser = boolean)]
    pub wait_for_cc_manager: bool,
    /// Wait until the sandbox validator has passed the check, and write nothing
    #[arg(long, env = "ONLY_WAIT", value_parser = boolean)]
    pub only_wait: bool,
    /// The boot that a reboot is to end
    #[arg(long, env = "BOOT_ID")]
    pub boot_id: Option<String>,
    /// This node
    #[arg(long, short, env = "NODE_NAME")]
    pub node_name: Option<String>,
    /// This pod
    #[arg(long, env = "POD_NAME")]
    pub pod_name: Option<String>,
    /// This pod's namespace
    #[arg(long, alias = "ns", env = "OPERATOR_NAMESPACE")]
    pub namespace: Option<String>,
    /// Where the ready files are
    #[arg(long, short, env = "OUTPUT_DIR", default_value = VALIDATIONS)]
    pub output_dir: PathBuf,
    /// First remove the ready files of every component
    #[arg(long, short = 'r', env = "CLEANUP_ALL", value_parser = boolean)]
    pub cleanup_all: bool,
    /// The node's root, as the node names it. It is mounted at /host
    #[arg(long, env = "HOST_ROOT", default_value = "/", value_parser = node_path)]
    pub host_root: String,
    /// The driver container's root, as the node names it
    #[arg(long, env = "DRIVER_INSTALL_DIR", default_value = DRIVER_INSTALL_DIR, value_parser = node_path)]
    pub driver_install_dir: String,
    /// Where that root is mounted
    #[arg(long, env = "DRIVER_INSTALL_DIR_CTR_PATH", default_value = DRIVER_INSTALL_DIR)]
    pub driver_install_dir_ctr_path: PathBuf,
    /// Load no module, and make no device node and no link in /dev/char
    #[arg(long, env = "DISABLE_DEV_CHAR_SYMLINK_CREATION", value_parser = boolean)]
    pub disable_dev_char_symlink_creation: bool,
    /// Accept a driver that has no GPU
    #[arg(long, env = "DRIVER_VALIDATION_SKIP_GPU_INIT", value_parser = boolean)]
    pub driver_validation_skip_gpu_init: bool,
    /// First copy this program there, with the libraries that it needs in another image
    #[arg(long, env = "LAUNCHER_DIR")]
    pub launcher_dir: Option<PathBuf>,
    /// The port for metrics
    #[arg(long, short = 'p', env = "METRICS_PORT")]
    pub metrics_port: Option<u16>,
    /// The address for metrics [default: all]
    #[arg(long, env = "METRICS_ADDRESS")]
    pub metrics_address: Option<IpAddr>,
    /// Accepted for NVIDIA's manifests, and without effect.
    #[arg(long, hide = true)]
    pub mig_strategy: Option<String>,
}

pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub(crate) fn required<'a>(value: &'a Option<String>, variable: &'static str) -> Result<&'a str, Error> {
    value.as_deref().filter(|text| !text.is_empty()).ok_or(Error::Unset(variable))
}

/// A switch may stand alone or have `=false` after it.
fn like_go(flag: Arg) -> Arg {
    if !matches!(flag.get_action(), ArgAction::SetTrue) {
        return flag;
    }
    let default = if flag.get_default_values().is_empty() { "false" } else { "true" };
    flag.action(ArgAction::Set)
        .value_name("BOOL")
        .num_args(0..=1)
        .require_equals(true)
        .default_value(default)
        .default_missing_value("true")
}

pub(crate) fn boolean(text: &str) -> Result<bool, &'static str> {
    gpu_driver_model::syntax::switch(text.trim()).ok_or("use true or false")
}

/// These paths go unquoted into `driver-ready`, which other people's shells read.
fn node_path(text: &str) -> Result<String, &'static str> {
    let is_plain = |character: char| character.is_alphanumeric() || "/._-+@:,=".contains(character);
    if text.starts_with('/') && text.chars().all(is_plain) {
        Ok(text.to_owned())
    } else {
        Err("use an absolute path without spaces, quotes or other characters that a shell interprets")
    }
}
