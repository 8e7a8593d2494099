//! The checks of a node for virtual machines. Each writes the file that NVIDIA's validator would.

use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::StreamExt;
use gpu_driver_api::Workload;
use gpu_driver_api::keys::{CC_MODE_STATE, deploy};
use gpu_driver_host::{Host, LinuxHost};
use tracing::info;

use crate::cluster::{self, ThisNode};
use crate::files::{self, Draft};
use crate::installation::{Installation, Trials};
use crate::ready::Validations;
use crate::settings::required;
use crate::wake::Waiter;
use crate::{Component, Connect, Error, Settings};

const WORKLOAD_FILE: &str = "workload-type";
const PCI_DEVICES: &str = "/sys/bus/pci/devices";
const LOOK_AGAIN: Duration = Duration::from_millis(500);

/// Waits until the CC manager has set the GPUs' mode, where there is one.
pub(super) async fn await_cc_manager(settings: &Settings, connect: Connect<'_>) -> Result<(), Error> {
    let directory = &settings.output_dir;
    if settings.wait_for_cc_manager {
        let (mut nodes, mut waiter) = (cluster::follow_node(settings, connect)?, Waiter::on(directory));
        let mut node = None;
        while let Err(cause) =
            judge_cc_manager(node.as_ref(), directory.join(".cc-manager-ctr-ready").exists())
        {
            waiter.explain(&cause);
            tokio::select! {
                Some(Ok(changed)) = nodes.next() => node = Some(changed),
                () = waiter.changed(LOOK_AGAIN) => {}
            }
        }
        waiter.done();
    }
    write(directory, "cc-manager-ready", "")
}

/// The manager writes its file after a change that has failed too. That matters where the mode is asked for.
fn judge_cc_manager(node: Option<&ThisNode>, has_ready_file: bool) -> Result<(), &'static str> {
    let node = node.ok_or("the node has yet to be read")?;
    let needs_mode =
        node.label("nvidia.com/cc.capable") == Some("true") || node.label("nvidia.com/cc.mode").is_some();
    match node.label(CC_MODE_STATE) {
        _ if node.label(deploy::CC_MANAGER).is_none_or(|it| it == "false") => Ok(()),
        Some("failed") if needs_mode => Err("the CC manager has failed to set the GPUs' mode; read its log"),
        _ if !has_ready_file => Err("the CC manager is not ready"),
        _ => Ok(()),
    }
}

/// Makes one check, if it is for the node's workload.
pub(super) async fn check(settings: &Settings, connect: Connect<'_>) -> Result<(), Error> {
    let (directory, component) = (&settings.output_dir, settings.component);
    let mut waiter = Waiter::on(directory);
    if settings.only_wait {
        waiter.until(async || has_passed(directory, component)).await;
        return Ok(());
    }
    // The label that asks for a workload may be ahead of the switch. The deploy labels are not.
    let node = cluster::read_node(required(&settings.node_name, "NODE_NAME")?, connect).await?;
    let workload =
        if node.label(deploy::VFIO_MANAGER).is_some() { Workload::VmPassthrough } else { Workload::VmVgpu };
    ready_files(component).iter().try_for_each(|name| files::remove(&directory.join(name)))?;
    write(directory, WORKLOAD_FILE, workload.as_str())?;
    if workload != workload_of(component) {
        info!("nothing to check for the workload {workload}");
        return Ok(());
    }
    let mut trials = Trials::new(Duration::from_secs(settings.sleep_interval_seconds.into()));
    let look = async || {
        let is_on_host =
            component == Component::VgpuManager && find_vgpu_manager(settings, &mut trials).await?;
        devices_are_ready(component).map(|()| ready_files(component)[usize::from(is_on_host)])
    };
    write(directory, waiter.until(look).await, "")
}

fn workload_of(component: Component) -> Workload {
    if component == Component::VfioPci { Workload::VmPassthrough } else { Workload::VmVgpu }
}

fn ready_files(component: Component) -> &'static [&'static str] {
    match component {
        Component::VfioPci => &["vfio-pci-ready"],
        Component::VgpuManager => &["vgpu-manager-ready", "host-vgpu-manager-ready"],
        _ => &["vgpu-devices-ready"],
    }
}

/// The files may be from before a switch, so the devices are looked at again: a plugin finds them only as it starts.
fn has_passed(directory: &Path, component: Component) -> Result<(), Error> {
    let workload = files::text(directory.join(WORKLOAD_FILE)).and_then(|it| Workload::parse(it.trim()));
    let workload = workload.ok_or_else(|| Error::Gpu("the sandbox validator has yet to start".into()))?;
    // A plugin serves both workloads, and has a wait for each.
    let component = match workload {
        Workload::VmPassthrough if component != Component::VgpuManager => Component::VfioPci,
        Workload::VmVgpu if component == Component::VfioPci => return Ok(()),
        _ => component,
    };
    let names = ready_files(component);
    if !names.iter().any(|name| directory.join(name).exists()) {
        return Err(Error::Gpu(format!("the sandbox validator has yet to write {}", names[0])));
    }
    devices_are_ready(component)
}

/// Returns whether it is the host's.
async fn find_vgpu_manager(settings: &Settings, trials: &mut Trials) -> Result<bool, Error> {
    let on_host = Installation::on_host();
    let is_on_host = on_host.is_ok();
    let found = on_host.or_else(|_| Installation::in_directory(&settings.driver_install_dir_ctr_path));
    let found = found.map_err(|why| Error::driver(format!("no vGPU manager is installed: {why}")))?;
    let driver = Validations(&settings.output_dir).driver_now();
    trials.try_out(&found, &driver, false).await.map(|()| is_on_host).map_err(Error::driver)
}

fn devices_are_ready(component: Component) -> Result<(), Error> {
    let devices = LinuxHost::new().pci_devices().map_err(|error| Error::Gpu(error.to_string()))?;
    let gpus = || devices.iter().filter(|device| device.is_gpu());
    let path = |address: &str, file: &str| PathBuf::from_iter([PCI_DEVICES, address, file]);
    let number = |address: &str, file: &str| {
        files::text(path(address, file)).and_then(|it| it.trim().parse().ok()).unwrap_or(0_u32)
    };
    let is_vfio = |driver: &str| ["vfio-pci", "nvgrace_gpu_vfio_pci"].contains(&driver);
    let problem = match component {
        _ if gpus().next().is_none() => Some("the PCI bus has no GPU".into()),
        Component::VfioPci => gpus().find(|gpu| !gpu.driver.as_deref().is_some_and(is_vfio)).map(|gpu| {
            format!(
                "GPU {} is not bound to vfio-pci; look at the VFIO manager, and at the IOMMU",
                gpu.address
            )
        }),
        Component::VgpuManager if gpus().any(|gpu| number(&gpu.address, "sriov_numvfs") > 0) => gpus()
            .find(|gpu| number(&gpu.address, "sriov_numvfs") < number(&gpu.address, "sriov_totalvfs"))
            .map(|gpu| format!("not all virtual functions of GPU {} are enabled", gpu.address)),
        Component::VgpuManager => (!gpus().any(|gpu| path(&gpu.address, "mdev_supported_types").exists()))
            .then(|| "no GPU offers vGPU types yet".into()),
        _ => {
            // From Linux 6.8 on, a vGPU on a virtual function is no mediated device.
            let has_vgpu = |address: &str| {
                number(address, "nvidia/current_vgpu_type") > 0
                    || files::list(path(address, "")).any(|it| it.join("mdev_type").exists())
            };
            (!devices.iter().any(|it| has_vgpu(&it.address)))
                .then(|| "there is no vGPU; look at the vGPU device manager".into())
        }
    };
    problem.map_or(Ok(()), |problem| Err(Error::Gpu(problem)))
}

fn write(directory: &Path, name: &str, text: &str) -> Result<(), Error> {
    Draft::new(&directory.join(name), text.as_bytes(), 0o644)?.publish()?;
    info!("wrote {name}");
    Ok(())
}
