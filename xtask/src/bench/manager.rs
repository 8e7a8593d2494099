//! The driver-manager binary after a reboot. It runs in a user namespace with a scratch folder as its
//! root, so it can neither see nor change this machine's modules, devices and mounts.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{NAMESPACE, workspace_binary};
use serde_json::Value;
use tokio::task::block_in_place;

use super::fleet::Fleet;
use super::report::Report;
use super::statistics::percentile_ms;
use super::usage;

const RUNS: usize = 20;
const GPUS: usize = 8;

pub(super) async fn measure(fleet: &Fleet, report: &mut Report) -> Result<()> {
    let (lab, node) = (&fleet.lab, &fleet.nodes[0]);
    let pod = lab.driver_pod(node).await?["spec"].take();
    let kubeconfig = lab.kubeconfig_for(pod["serviceAccountName"].as_str().unwrap_or("default")).await?;
    let binary = workspace_binary("driver-manager")?;
    let root = tempfile::tempdir_in(lab.folder())?;
    furnish(root.path(), &binary, &kubeconfig)?;

    let mut command = Command::new("unshare");
    command
        .args(["--map-root-user", "--mount", "--root"])
        .arg(root.path())
        .arg(&binary)
        .arg("uninstall_driver");
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command.env("KUBECONFIG", &kubeconfig).envs(variables(&pod, node)?);

    let version = async || anyhow::Ok(lab.get("Node", node).await?["metadata"]["resourceVersion"].take());
    let before = version().await?;
    let times = block_in_place(|| after_each_reboot(root.path(), || time(&mut command)))?;
    // Watching the memory of so short a process takes a core, so these runs are not timed.
    let peaks = block_in_place(|| after_each_reboot(root.path(), || peak_rss_mib(&mut command)))?;
    ensure!(version().await? == before, "driver-manager changed {node}, so it had something to do");

    report.note("start to exit, median", percentile_ms(&times, 50), "ms");
    report.figure(
        &format!("start to exit, slowest of {RUNS}"),
        percentile_ms(&times, 100),
        "ms",
        Some(100.0),
    );
    report.figure("peak RSS", peaks.into_iter().fold(f64::NAN, f64::max), "MiB", Some(10.0));
    Ok(())
}

/// Measures [`RUNS`] times. A reboot empties `/run`, where driver-manager leaves a sign that it has run.
fn after_each_reboot<T>(root: &Path, mut measure: impl FnMut() -> Result<T>) -> Result<Vec<T>> {
    let state = root.join("run/nvidia");
    let reboot_and_measure = |_| {
        fs::remove_dir_all(&state)?;
        fs::create_dir(&state)?;
        measure()
    };
    (0..RUNS).map(reboot_and_measure).collect()
}

/// Makes `root` a node with GPUs and no driver, and copies in what the binary needs to run.
fn furnish(root: &Path, binary: &Path, kubeconfig: &Path) -> Result<()> {
    let libraries = Command::new("ldd").arg(binary).output().context("running ldd")?.stdout;
    let libraries = String::from_utf8(libraries)?;
    let libraries = libraries.split_whitespace().filter(|word| word.starts_with('/')).map(PathBuf::from);
    let config: Value = serde_json::from_slice(&fs::read(kubeconfig)?)?;
    let authority = config["clusters"][0]["cluster"]["certificate-authority"].as_str().map(PathBuf::from);
    for file in libraries.chain(authority).chain([binary.into(), kubeconfig.into()]) {
        let copy = root.join(file.strip_prefix("/")?);
        fs::create_dir_all(copy.parent().unwrap_or(root))?;
        fs::copy(&file, copy).with_context(|| format!("copying {}", file.display()))?;
    }
    for gpu in 0..GPUS {
        let device = root.join(format!("sys/bus/pci/devices/0000:{gpu:02x}:00.0"));
        fs::create_dir_all(&device)?;
        fs::write(device.join("vendor"), "0x10de\n")?;
        fs::write(device.join("class"), "0x030200\n")?;
    }
    ["host/etc", "run/nvidia"].iter().try_for_each(|folder| Ok(fs::create_dir_all(root.join(folder))?))
}

/// The environment that the operator gives the init container.
fn variables<'a>(pod: &'a Value, node: &'a str) -> Result<Vec<(&'a str, &'a str)>> {
    let mut containers = pod["initContainers"].as_array().into_iter().flatten();
    let manager = containers.find(|container| container["name"] == keys::MANAGER_CONTAINER);
    let variables = manager.context("the driver pod has no driver-manager")?["env"].as_array();
    let read = |variable: &'a Value| {
        let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
            Some("spec.nodeName") => node,
            Some("metadata.namespace") => NAMESPACE,
            _ => variable["value"].as_str()?,
        };
        Some((variable["name"].as_str()?, value))
    };
    Ok(variables.into_iter().flatten().filter_map(read).collect())
}

fn time(command: &mut Command) -> Result<Duration> {
    let started = Instant::now();
    let output = command.output().context("running unshare, which is part of util-linux")?;
    let elapsed = started.elapsed();
    let log = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success() && log.contains("no driver is loaded"), "not the reboot path: {log}");
    Ok(elapsed)
}

fn peak_rss_mib(command: &mut Command) -> Result<f64> {
    let mut child = command.stderr(Stdio::null()).spawn()?;
    let mut peak = f64::NAN;
    // The figure is gone once the process has ended, so this keeps the last one before.
    while let Ok(so_far) = usage::peak_rss_mib(child.id()) {
        peak = so_far;
    }
    ensure!(child.wait()?.success(), "driver-manager failed");
    Ok(peak)
}
