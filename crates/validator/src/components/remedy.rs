//! The two things that the operator has done on a node that it has emptied: a GPU reset, and a reboot.

use std::path::Path;

use gpu_driver_host::{chrooted, find_program};
use tokio::process::Command;
use tracing::{info, warn};

use crate::files::HOST;
use crate::installation::Installation;
use crate::ready::Validations;
use crate::settings::required;
use crate::sick::SickGpus;
use crate::{Error, Settings};

/// The pod may be started again after the reboot, which it knows by the boot ID.
pub(super) async fn reboot(settings: &Settings) -> Result<(), Error> {
    if Validations(&settings.output_dir).driver_now().boot != required(&settings.boot_id, "BOOT_ID")? {
        info!("the node has rebooted since this pod was made");
        return Ok(());
    }
    let host = Path::new(HOST);
    let (program, arguments) = find_program(host, "systemctl")
        .map(|program| (program, &["reboot"][..]))
        .or_else(|| Some((find_program(host, "reboot")?, &[][..])))
        .ok_or_else(|| Error::Runtime("cannot reboot: the host has neither systemctl nor reboot".into()))?;
    let mut command =
        chrooted(host, &Path::new("/").join(&program)).map_err(|cause| Error::file("run", program, cause))?;
    info!("rebooting the node");
    let answer = output_of(command.args(arguments).env("SYSTEMD_IGNORE_CHROOT", "1")).await;
    answer.map(drop).map_err(|why| Error::Runtime(format!("cannot reboot: {why}")))
}

/// Resets the GPUs that are known to be sick or, if none is, all.
pub(super) async fn reset(settings: &Settings) -> Result<(), Error> {
    let validations = Validations(&settings.output_dir);
    let driver = Installation::in_directory(&settings.driver_install_dir_ctr_path)
        .or_else(|_| Installation::on_host());
    let driver = driver.map_err(|why| Error::driver(format!("cannot find the driver: {why}")))?;
    let nvidia_smi = async |arguments: &[&str]| {
        let answer = output_of(driver.nvidia_smi().map_err(Error::Gpu)?.args(arguments)).await;
        answer.map_err(|why| Error::Gpu(format!("nvidia-smi {}: {why}", arguments.first().unwrap_or(&""))))
    };

    let mut sick = SickGpus::load(validations);
    let modes = nvidia_smi(&["--query-gpu=uuid,persistence_mode", "--format=csv,noheader"]).await?;
    let all =
        modes.lines().filter_map(|line| line.split_once(", ")).filter(|(uuid, _)| uuid.starts_with("GPU-"));
    let gpus: Vec<_> =
        all.filter(|(uuid, _)| sick.faults.is_empty() || sick.faults.contains_key(*uuid)).collect();
    if gpus.is_empty() || gpus.len() < sick.faults.len() {
        return Err(Error::Gpu("the driver no longer sees the GPU to reset".into()));
    }
    // The persistence daemon keeps a GPU open.
    let set_persistence = async |mode: &str| {
        for (uuid, _) in gpus.iter().filter(|(_, was)| was.trim() == "Enabled") {
            _ = nvidia_smi(&["-pm", mode, "--id", uuid]).await.inspect_err(|error| warn!("{error}"));
        }
    };
    set_persistence("0").await;
    let uuids = gpus.iter().map(|(uuid, _)| *uuid).collect::<Vec<_>>().join(",");
    let reset = nvidia_smi(&["--gpu-reset", "--id", &uuids]).await;
    set_persistence("1").await;
    reset?;
    info!("reset {uuids}");
    sick.faults.clear();
    sick.store(validations)
}

async fn output_of(command: &mut Command) -> Result<String, String> {
    let output = command.output().await.map_err(|error| error.to_string())?;
    let (out, errors) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    if output.status.success() {
        Ok(out.into())
    } else {
        Err(format!("{} {} ({})", out.trim(), errors.trim(), output.status))
    }
}
