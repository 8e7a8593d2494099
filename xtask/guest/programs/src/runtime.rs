//! The program behind the `nvidia` handler: runc, after adding the devices that a container's environment names.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::cdi;

pub(crate) const PROGRAM: &str = "nvidia-container-runtime";
pub(crate) const MANAGEMENT_KIND: &str = "management.nvidia.com/gpu";
/// Where this file lies beside the program, only a privileged container gets what its environment names.
pub(crate) const ONLY_PRIVILEGED: &str = "only-privileged";

pub(crate) fn run() -> Result<()> {
    let args: Vec<_> = env::args().skip(1).collect();
    let value_of = |flag: &str| args.iter().skip_while(|arg| *arg != flag).nth(1);
    // Only the command that creates a container has a bundle.
    if let Some(bundle) = value_of("--bundle")
        && let Err(error) = inject(&Path::new(bundle).join("config.json"))
    {
        // containerd takes the cause from this log.
        let entry = json!({"level": "error", "msg": format!("{error:#}")});
        fs::write(value_of("--log").context("runc has no log")?, entry.to_string())?;
        return Err(error);
    }
    Err(Command::new("runc").args(&args).exec()).context("start runc")
}

fn inject(file: &Path) -> Result<()> {
    let mut config: Value = serde_json::from_slice(&fs::read(file)?)?;
    let variables = config["process"]["env"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let wanted =
        variables.filter_map(|variable| variable.strip_prefix("NVIDIA_VISIBLE_DEVICES=")).next_back();
    let mut capabilities = config["process"]["capabilities"]["bounding"].as_array().into_iter().flatten();
    let is_heard = capabilities.any(|capability| capability == "CAP_SYS_ADMIN")
        || !env::current_exe()?.with_file_name(ONLY_PRIVILEGED).exists();
    let edits = match wanted.filter(|_| is_heard) {
        None | Some("" | "void") => return Ok(()),
        Some(device) => cdi::read(MANAGEMENT_KIND, device)?,
    };
    for mount in edits.mounts {
        let mount =
            json!({"source": mount.host_path, "destination": mount.container_path, "options": mount.options});
        push(&mut config["mounts"], mount);
    }
    for node in edits.device_nodes {
        let rule = json!({"allow": true, "type": "c", "major": node["major"], "minor": node["minor"], "access": "rwm"});
        push(&mut config["linux"]["resources"]["devices"], rule);
        push(&mut config["linux"]["devices"], node);
    }
    Ok(fs::write(file, config.to_string())?)
}

fn push(list: &mut Value, item: Value) {
    match list.as_array_mut() {
        Some(items) => items.push(item),
        None => *list = json!([item]),
    }
}
