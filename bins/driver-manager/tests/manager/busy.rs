//! A driver that is in use is never half removed.

use anyhow::{Context, Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_host::Holder;
use gpu_driver_manager::{Error, Outcome};
use serde_json::Value;

use crate::fixture::{Case, DEVICE_PLUGIN, scenarios};

scenarios![
    slot_is_asked_for_and_awaited,
    drained_node_needs_no_slot,
    operand_that_holds_the_driver_needs_no_slot,
    request_is_withdrawn_on_termination,
    upgrades_turned_off_while_waiting,
    holders_that_outlast_the_slot_are_named,
    hopeless_run_disturbs_nothing,
    references_within_the_driver_are_no_obstacle,
    unexplained_user_of_a_top_module_stops_the_unload,
];

fn is_asking(state: &Value) -> bool {
    state["annotations"][keys::SAFE_LOAD].is_string()
}

async fn under_the_operator(case: &Case<'_>) -> Result<Value> {
    case.annotate(keys::UPGRADE_ENABLED, Some("true")).await?;
    case.state().await
}

async fn slot_is_asked_for_and_awaited(case: Case<'_>) -> Result<()> {
    let job = case.lab.run_job(case.job("train")).await?;
    let before = under_the_operator(&case).await?;
    let operator = async {
        case.until("the manager asks", is_asking).await?;
        ensure!(case.host.changes().is_empty() && case.has_pod(&job).await?);
        case.lab.delete("Pod", &job).await?;
        let gone =
            || async { case.lab.find("Pod", &job).await?.is_none().then_some(()).context("it is there") };
        case.lab.eventually("the job is gone", gone).await?;
        case.took(&["ask"])?;
        case.annotate(keys::SAFE_LOAD, None).await
    };
    tokio::try_join!(case.succeeds_with(Outcome::Uninstalled), operator)?;
    case.took(&["ask", "pause", "restore"])?;
    case.is_as(&before).await
}

async fn drained_node_needs_no_slot(case: Case<'_>) -> Result<()> {
    under_the_operator(&case).await?;
    case.succeeds_with(Outcome::Uninstalled).await?;
    let is_consistent = |uri: &str| uri.contains("/pods?") && !uri.contains("resourceVersion=");
    ensure!(!case.tap.exchanges().iter().any(|each| is_consistent(&each.uri)), "{:?}", case.tap.exchanges());
    case.took(&["pause", "restore"])
}

async fn operand_that_holds_the_driver_needs_no_slot(case: Case<'_>) -> Result<()> {
    let plugin = case.running_pod(DEVICE_PLUGIN).await?;
    let uid = plugin["metadata"]["uid"].as_str().context("no UID")?;
    case.host.open(Holder::new(7, "plugin", "/dev/nvidiactl").in_pod(uid));
    under_the_operator(&case).await?;
    case.succeeds_with(Outcome::Uninstalled).await?;
    case.took(&["pause", "restore"])
}

async fn request_is_withdrawn_on_termination(case: Case<'_>) -> Result<()> {
    case.lab.run_job(case.job("train")).await?;
    let before = under_the_operator(&case).await?;
    let result = case.run_until(async { drop(case.until("the manager asks", is_asking).await) }).await?;
    ensure!(matches!(result, Err(Error::Interrupted)), "{result:?}");
    case.took(&["ask", "withdraw"])?;
    case.is_as(&before).await
}

async fn upgrades_turned_off_while_waiting(case: Case<'_>) -> Result<()> {
    case.lab.run_job(case.job("train")).await?;
    under_the_operator(&case).await?;
    let turn_off = async {
        case.until("the manager asks", is_asking).await?;
        case.annotate(keys::UPGRADE_ENABLED, None).await
    };
    tokio::try_join!(case.succeeds_with(Outcome::Uninstalled), turn_off)?;
    case.took(&["ask", "withdraw", "record and cordon", "evict", "pause", "restore", "unrecord and uncordon"])
}

async fn holders_that_outlast_the_slot_are_named(case: Case<'_>) -> Result<()> {
    let pod = case.lab.run_job(case.job("privileged").without_gpu()).await?;
    let uid = case.lab.get("Pod", &pod).await?["metadata"]["uid"].take();
    case.host.open(Holder::new(7, "python3", "/dev/nvidia-uvm").in_pod(uid.as_str().context("no UID")?));
    case.host.open(Holder::new(8, "Xorg", "/dev/nvidia0"));
    under_the_operator(&case).await?;
    let operator = async {
        case.until("the manager asks", is_asking).await?;
        case.annotate(keys::SAFE_LOAD, None).await
    };
    let in_pod = format!("process 7 (python3) holds /dev/nvidia-uvm in pod {pod}");
    let named = [&in_pod, "process 8 (Xorg) holds /dev/nvidia0 outside any pod"];
    tokio::try_join!(case.fails_with(&named), operator)?;
    ensure!(case.host.changes().is_empty());
    case.took(&["ask"])
}

async fn hopeless_run_disturbs_nothing(mut case: Case<'_>) -> Result<()> {
    case.lab.run_job(case.job("train")).await?;
    case.host.load_module("nv_peer_mem", Some("nvidia"));
    case.set("ENABLE_AUTO_DRAIN", "true");
    case.fails_with(&["nvidia is needed by module nv_peer_mem"]).await?;
    ensure!(case.host.changes().is_empty());
    case.took(&[])
}

async fn references_within_the_driver_are_no_obstacle(case: Case<'_>) -> Result<()> {
    case.host.pin("nvidia", "nvidia_modeset");
    case.succeeds_with(Outcome::Uninstalled).await
}

async fn unexplained_user_of_a_top_module_stops_the_unload(case: Case<'_>) -> Result<()> {
    case.host.pin("nvidia_uvm", "some_profiler");
    let before = case.state().await?;
    case.fails_with(&["nvidia_uvm has 1 user"]).await?;
    ensure!(case.host.changes().is_empty(), "{:?}", case.host.changes());
    case.is_as(&before).await
}
