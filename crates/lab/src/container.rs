//! Turns a pod's container into a command on this machine.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use crate::NAMESPACE;
use crate::cluster::Cluster;

/// `binary` with the arguments and environment of the pod's first container, and the permissions of its
/// ServiceAccount. Arguments that start with one of `overridden` are left out.
pub(crate) async fn command_for(
    cluster: &Cluster,
    binary: &Path,
    pod_name: &str,
    pod_spec: &Value,
    overridden: &[&str],
) -> Result<Command> {
    let container = &pod_spec["containers"][0];
    let words = |field: &str| container[field].as_array().into_iter().flatten().filter_map(Value::as_str);
    let arguments = words("command").skip(1).chain(words("args"));
    let mut command = Command::new(binary);
    command.args(arguments.filter(|argument| !overridden.iter().any(|flag| argument.starts_with(flag))));

    let account = pod_spec["serviceAccountName"].as_str().unwrap_or("default");
    command.env_clear().env("HOSTNAME", pod_name).env("KUBECONFIG", cluster.kubeconfig_for(account).await?);
    for variable in container["env"].as_array().into_iter().flatten() {
        let name = variable["name"].as_str().context("a variable has no name")?;
        let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
            Some("metadata.name") => pod_name,
            Some("metadata.namespace") => NAMESPACE,
            None if variable["valueFrom"].is_null() => variable["value"].as_str().unwrap_or_default(),
            _ => bail!("the lab cannot supply {name} from {}", variable["valueFrom"]),
        };
        command.env(name, value);
    }
    Ok(command)
}
