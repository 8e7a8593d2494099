//! What the node test shows. Each step starts where the last one ended.

mod build_cache;
mod claims;
mod discovery;
mod driver;
mod healing;
mod maintenance;
mod sharing;
mod stack;
mod tokens;
mod workload;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{CONTROL_PLANE_NODE, OPERATOR, OperatorOptions, is_ready};
use serde_json::{Value, json};

use super::images::Image;
use super::node::RealNode;
use super::{DriverStart, NODE, Product, REPOSITORY, Startup, Suite, TAG};
use crate::image::{Profile, compile};

pub(super) async fn run(node: &RealNode, suite: Suite, product: &Product) -> Result<()> {
    let profile = product.profile;
    step("the node joins", join(node)).await?;
    match suite {
        // These end with no driver pod.
        Suite::BuildCache => return build_cache::run(node, product).await,
        Suite::Driver => return driver::run(node).await,
        Suite::Stack => stack::run(node, profile).await?,
        Suite::Maintenance => maintenance::run(node, profile).await?,
        Suite::Sharing => sharing::run(node, profile).await?,
        Suite::Claims => claims::run(node, profile).await?,
    }
    step("the pods are confined to their node, and none was refused", tokens::are_confined(node)).await
}

pub(super) async fn measure(node: &RealNode, profile: Profile) -> Result<[Startup; 2]> {
    join(node).await?;
    Ok([stack::install(node, profile).await?, stack::upgrade(node, profile).await?])
}

pub(super) async fn outage(node: &RealNode, product: &Product, start: DriverStart) -> Result<Duration> {
    join(node).await?;
    build_cache::outage(node, product, start).await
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
    if !node.images.is_real(Image::NodeFeatureDiscovery) {
        node.lab.label_node(NODE, json!({keys::GPU_PRESENT: "true"})).await?;
    }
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
    let image = |image: Image, enabled: bool| json!({"enabled": enabled, "repository": REPOSITORY, "image": image.name(), "version": TAG});
    let mut dra_driver = image(Image::DraDriver, true);
    // They need NVLink and its daemon.
    dra_driver["computeDomains"] = json!({"enabled": false});
    json!({
        "operator": {"repository": REPOSITORY, "version": TAG, "upgradeCRD": false},
        "driver": {"repository": REPOSITORY, "version": driver_version},
        "toolkit": image(Image::Toolkit, true),
        "devicePlugin": image(Image::DevicePlugin, true),
        "gfd": image(Image::DevicePlugin, false),
        "migManager": image(Image::MigManager, false),
        "vfioManager": image(Image::VfioManager, true),
        "sandboxDevicePlugin": {"enabled": false},
        "draDriver": dra_driver,
        "dcgmExporter": {"enabled": false},
    })
}

/// The operator runs outside the guest, as it would on a control plane node, and takes none of the guest's time.
fn values_with_operator_outside(driver_version: &str) -> Value {
    let mut values = chart_values(driver_version);
    values["operator"]["nodeSelector"] = json!({keys::HOSTNAME: CONTROL_PLANE_NODE});
    values
}

async fn start_operator(node: &RealNode, profile: Profile) -> Result<()> {
    let operator = compile(&[OPERATOR], profile)?.pop().context("cargo built no operator")?;
    node.lab.start_operator(operator, OperatorOptions::default()).await.map(drop)
}
