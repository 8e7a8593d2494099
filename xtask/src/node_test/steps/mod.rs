//! What the node test shows. Each step starts where the last one ended.

mod driver;
mod stack;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::is_ready;
use serde_json::{Value, json};

use super::node::RealNode;
use super::{NODE, REPOSITORY, Startup, Suite, TAG};
use crate::image::Profile;

pub(super) async fn run(node: &RealNode, suite: Suite, profile: Profile) -> Result<()> {
    step("the node joins", join(node)).await?;
    match suite {
        Suite::Driver => driver::run(node).await,
        Suite::Stack => stack::run(node, profile).await,
    }
}

pub(super) async fn measure(node: &RealNode, profile: Profile) -> Result<[Startup; 2]> {
    join(node).await?;
    Ok([stack::install(node, profile).await?, stack::upgrade(node, profile).await?])
}

/// A step returns the evidence that is worth showing.
async fn step(title: &str, work: impl Future<Output = Result<String>>) -> Result<()> {
    let started = Instant::now();
    let evidence = work.await.with_context(|| format!("FAILED: {title}"))?;
    println!("ok: {title} ({} s)", started.elapsed().as_secs());
    evidence.lines().for_each(|line| println!("    {}", line.trim_start()));
    Ok(())
}

async fn join(node: &RealNode) -> Result<String> {
    node.until("the node is ready", async || {
        ensure!(is_ready(&node.object().await?), "it is not");
        Ok(())
    })
    .await?;
    node.lab.label_node(NODE, json!({keys::GPU_PRESENT: "true"})).await?;
    let object = node.object().await?;
    let info = |field: &str| object["status"]["nodeInfo"][field].as_str().unwrap_or_default();
    Ok(format!(
        "Linux {}, {}, kubelet {}",
        info("kernelVersion"),
        info("containerRuntimeVersion"),
        info("kubeletVersion")
    ))
}

/// The chart's defaults with the guest's images. Components that have no stand-in are off.
fn chart_values(driver_version: &str) -> Value {
    json!({
        "operator": {"repository": REPOSITORY, "version": TAG, "upgradeCRD": false},
        "driver": {
            "repository": REPOSITORY, "version": driver_version,
            "startupProbe": {"initialDelaySeconds": 1, "periodSeconds": 2},
        },
        "toolkit": {"repository": REPOSITORY, "image": "toolkit", "version": TAG},
        "devicePlugin": {"repository": REPOSITORY, "image": "device-plugin", "version": TAG},
        "dcgmExporter": {"enabled": false},
        "gfd": {"enabled": false},
        "migManager": {"enabled": false},
    })
}
