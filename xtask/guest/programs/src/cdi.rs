//! Container Device Interface specs: what a container must be given to use the driver.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{major, minor};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::setting;

const DRIVER_FILES: [&str; 3] = [
    "usr/bin/nvidia-smi",
    "usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1",
    "usr/lib/x86_64-linux-gnu/libcuda.so.1",
];
/// The guest has one GPU.
const DEVICE_NODES: [&str; 5] =
    ["dev/nvidia0", "dev/nvidiactl", "dev/nvidia-modeset", "dev/nvidia-uvm", "dev/nvidia-uvm-tools"];

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Edits {
    /// In the form of the OCI runtime specification too.
    pub(crate) device_nodes: Vec<Value>,
    pub(crate) mounts: Vec<Mount>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Mount {
    pub(crate) host_path: PathBuf,
    pub(crate) container_path: PathBuf,
    pub(crate) options: Vec<String>,
}

/// Publishes one device, and finds the driver by the variables of the file `driver-ready`.
pub(crate) fn write(kind: &str, device: &str) -> Result<()> {
    let edits = Edits {
        device_nodes: DEVICE_NODES.into_iter().map(device_node).collect::<Result<_>>()?,
        mounts: DRIVER_FILES.into_iter().map(mount).collect::<Result<_>>()?,
    };
    let spec =
        json!({"cdiVersion": "0.5.0", "kind": kind, "devices": [{"name": device, "containerEdits": edits}]});
    let draft = spec_file(kind).with_extension("draft");
    fs::write(&draft, spec.to_string()).with_context(|| format!("write {}", draft.display()))?;
    Ok(fs::rename(draft, spec_file(kind))?)
}

pub(crate) fn read(kind: &str, device: &str) -> Result<Edits> {
    let text = fs::read(spec_file(kind)).with_context(|| format!("read the CDI spec of {kind}"))?;
    let spec: Value = serde_json::from_slice(&text)?;
    let found = spec["devices"].as_array().into_iter().flatten().find(|each| each["name"] == device);
    Ok(Edits::deserialize(
        &found.with_context(|| format!("no CDI device {kind}={device}"))?["containerEdits"],
    )?)
}

fn spec_file(kind: &str) -> PathBuf {
    format!("/var/run/cdi/{}.json", kind.replace('/', "-")).into()
}

fn device_node(name: &str) -> Result<Value> {
    let number = inspect("DEV_ROOT_CTR_PATH", name)?.rdev();
    Ok(json!({"path": format!("/{name}"), "type": "c", "major": major(number), "minor": minor(number)}))
}

fn mount(name: &str) -> Result<Mount> {
    inspect("DRIVER_ROOT_CTR_PATH", name)?;
    Ok(Mount {
        host_path: Path::new(&setting("NVIDIA_DRIVER_ROOT")?).join(name),
        container_path: Path::new("/").join(name),
        options: ["ro", "nosuid", "nodev", "bind"].map(String::from).into(),
    })
}

fn inspect(root_setting: &str, name: &str) -> Result<fs::Metadata> {
    let path = Path::new(&setting(root_setting)?).join(name);
    path.metadata().with_context(|| format!("find {}", path.display()))
}
