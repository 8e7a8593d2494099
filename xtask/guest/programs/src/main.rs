//! Stands in for NVIDIA's container toolkit, its runtime and the device plugin in `cargo xtask node-test`.
//!
//! It acts as the program whose name it is started under, and knows only the chart's default: containerd with CDI.

mod cdi;
mod device_plugin;
mod grpc;
mod runtime;
mod toolkit;

use std::env;

use anyhow::{Context, Result, bail};

fn main() -> Result<()> {
    match env::args().next().unwrap_or_default().as_str() {
        "nvidia-toolkit" => toolkit::run(),
        "nvidia-device-plugin" => device_plugin::run(),
        path if path.ends_with(runtime::PROGRAM) => runtime::run(),
        other => bail!("there is no stand-in for {other:?}"),
    }
}

/// No setting has a default, so that one which the pod or the launcher omits is noticed.
fn setting(name: &str) -> Result<String> {
    env::var(name).with_context(|| format!("read the variable {name}"))
}
