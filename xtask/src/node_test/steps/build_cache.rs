//! The build cache under a real kubelet, and the time for which an upgrade takes the node out of service.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{NAMESPACE, OPERATOR, OperatorOptions};
use gpu_driver_model::build::{DIRECTORY, Source, Start};
use serde_json::{Value, json};

use super::stack::is_whole;
use super::{healing, step, values_with_operator_outside, workload};
use crate::node_test::node::RealNode;
use crate::node_test::{DRIVER_VERSIONS as VERSIONS, DriverStart, Product};

const ERROR: &str = "nv.c:12:3: error: too few arguments";

pub(super) async fn run(node: &RealNode, product: &Product) -> Result<()> {
    step("a first install compiles, and the modules are served", first_install(node, product)).await?;
    let job = workload::start_gpu_job(node, "beside-build").await?;
    step("a compile error shows in status, and the job runs on", compile_error(node, &job)).await?;
    let upgrade =
        async { Ok(format!("out of service for {:.1?}", upgrade(node, DriverStart::default()).await?)) };
    step("an upgrade starts from modules that were built under the job", upgrade).await?;
    expect_source(node, &Source::Cached).await?;
    step("the node comes back from a power cut with no mirror", reboot_without_mirror(node)).await?;
    step("an uninstall empties the cache", uninstall(node)).await
}

/// The time from cordon to uncordon. With the build cache, it also checks a reboot with no mirror.
pub(super) async fn outage(node: &RealNode, product: &Product, start: DriverStart) -> Result<Duration> {
    install(node, product, json!({"enabled": true})).await?;
    workload::start_gpu_job(node, "through-upgrade").await?;
    let outage = upgrade(node, start).await?;
    if product.is_current {
        reboot_without_mirror(node).await?;
    }
    Ok(outage)
}

async fn install(node: &RealNode, product: &Product, build_cache: Value) -> Result<()> {
    let mut values = values_with_operator_outside(VERSIONS[0]);
    if product.is_current {
        values["driver"]["buildCache"] = build_cache;
    }
    let (chart, file) = (product.chart.to_string_lossy(), node.lab.folder().join("values"));
    std::fs::write(&file, values.to_string())?;
    let file = file.to_string_lossy();
    node.lab
        .helm(&["install", OPERATOR, &chart, "--values", &file, "--namespace", NAMESPACE, "--skip-crds"])
        .await?;
    node.lab.start_operator(product.program(OPERATOR)?, OperatorOptions::default()).await?;
    is_whole(node).await
}

async fn first_install(node: &RealNode, product: &Product) -> Result<String> {
    install(node, product, json!({"enabled": true, "share": true})).await?;
    let is_offered = async || {
        let lists = node.lab.list("ConfigMap", "").await?;
        let offer = lists.iter().find_map(|it| it["data"]["offers"].as_str()?.lines().next());
        offer.map(str::to_owned).context("nothing is offered")
    };
    let url = node.until("the builder serves", is_offered).await?;
    let checksum = node.guest.shell(&format!("wget -qO- {url} | sha256sum | cut -c-64")).await?;
    ensure!(url.ends_with(&format!("-{checksum}.tar")), "{url} has the checksum {checksum}");
    let log = node.log(&builder(node).await?, "build").await?;
    ensure!(!log.contains("compiling"), "the builder has compiled again:\n{log}");
    Ok(url)
}

async fn builder(node: &RealNode) -> Result<Value> {
    node.lab.list("Pod", keys::BUILDER).await?.pop().context("there is no builder")
}

async fn compile_error(node: &RealNode, job: &str) -> Result<String> {
    node.edit_driver(json!({"version": VERSIONS[1], "env": [{"name": "COMPILER_ERROR", "value": ERROR}]}))
        .await?;
    let is_shown = async || {
        let blocker = node.driver().await?["status"]["blockers"][0].clone();
        ensure!(blocker["reason"] == "BuildFailed" && blocker.to_string().contains(ERROR), "{blocker}");
        Ok(blocker.to_string())
    };
    let blocker = node.until("status has the error", is_shown).await?;
    node.is_untouched(job).await?;
    node.expect_loaded(VERSIONS[0]).await?;
    Ok(blocker)
}

async fn upgrade(node: &RealNode, start: DriverStart) -> Result<Duration> {
    let variable = |name: &str, seconds: u32| json!({"name": name, "value": seconds.to_string()});
    let each_compile = start.stock.saturating_sub(start.cached) / 2;
    let env = [variable("USER_SPACE_SECONDS", start.cached), variable("COMPILE_SECONDS", each_compile)];
    node.edit_driver(json!({"version": VERSIONS[1], "env": env})).await?;
    let is_cordoned = async |wanted: bool| {
        ensure!((node.object().await?["spec"]["unschedulable"] == true) == wanted, "not yet");
        Ok(Instant::now())
    };
    let cordoned = node.until("the node is cordoned", async || is_cordoned(true).await).await?;
    let released = node.until("the node is released", async || is_cordoned(false).await).await?;
    is_whole(node).await?;
    node.expect_loaded(VERSIONS[1]).await?;
    let record = node.object().await?["metadata"]["annotations"][keys::LAST_UPGRADE].take();
    println!("    the node's record: {}", record.as_str().unwrap_or_default());
    Ok(released - cordoned)
}

async fn expect_source(node: &RealNode, source: &Source) -> Result<()> {
    let pod = node.lab.driver_pod(crate::node_test::NODE).await?;
    let is_reported = async || {
        let start = Start::of(&serde_json::from_value(node.object().await?)?);
        ensure!(
            start.as_ref().is_some_and(|it| it.source == *source && pod["metadata"]["uid"] == it.pod),
            "{start:?}"
        );
        Ok(())
    };
    node.until(&format!("the modules are {source}"), is_reported).await?;
    let log = node.log(&pod, "nvidia-driver-ctr").await?;
    ensure!(!log.contains("compiling"), "the driver container has compiled:\n{log}");
    Ok(())
}

async fn reboot_without_mirror(node: &RealNode) -> Result<String> {
    node.guest.shell("touch /var/log/mirror-is-down").await?;
    let evidence = healing::reboot(node, VERSIONS[1]).await?;
    expect_source(node, &Source::Cached).await?;
    Ok(evidence)
}

async fn uninstall(node: &RealNode) -> Result<String> {
    let before = node.guest.shell(&format!("ls {DIRECTORY}/entries | grep -c tar$")).await?;
    node.lab.kubectl(&["delete", "pods", "--all", "--namespace=default"]).await?;
    node.lab.uninstall_chart().await?;
    node.expect(&format!("ls -A {DIRECTORY}"), "").await?;
    Ok(format!("it had {before} entries"))
}
