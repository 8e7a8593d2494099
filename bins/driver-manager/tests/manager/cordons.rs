//! Other people's cordons stay, and ours never does.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures::future::try_join_all;
use gpu_driver_api::keys::{self, deploy};
use gpu_driver_host::HostDriver;
use gpu_driver_manager::{Error, Outcome};
use gpu_driver_model::cordon::{Holder, cordon};
use gpu_driver_node::NodeEditor;
use serde_json::json;

use crate::fixture::{Case, OLD, is_release, scenarios};
use crate::tap::Trouble;

const UPGRADE: [&str; 5] = ["record and cordon", "evict", "pause", "restore", "unrecord and uncordon"];

scenarios![
    schedulable_node_is_reopened,
    cordoned_node_stays_cordoned,
    failed_drain_reopens_a_schedulable_node,
    failed_drain_leaves_a_cordoned_node,
    reboot_leaves_an_administrators_cordon,
    killed_after_each_write,
    terminated_during_each_write,
    stale_record_is_replaced,
    every_path_releases_what_a_dead_run_left,
    unreadable_record_does_not_uncordon,
    administrator_claims_the_cordon,
    outage_during_release_keeps_the_record,
    conflict_is_decided_afresh,
    operator_takes_the_cordon_over,
];

async fn schedulable_node_is_reopened(case: Case<'_>) -> Result<()> {
    case.lab.run_job(case.job("train")).await?;
    let before = case.state().await?;
    case.succeeds_with(Outcome::Uninstalled).await?;
    case.took(&UPGRADE)?;
    case.is_as(&before).await
}

async fn cordoned_node_stays_cordoned(case: Case<'_>) -> Result<()> {
    case.lab.run_job(case.job("train")).await?;
    case.lab.set_cordoned(&case.name, true).await?;
    let before = case.state().await?;
    case.succeeds_with(Outcome::Uninstalled).await?;
    case.took(&["record", "evict", "pause", "restore", "unrecord"])?;
    case.is_as(&before).await
}

async fn fail_a_drain(case: &mut Case<'_>) -> Result<()> {
    let job = case.protected_job().await?;
    let before = case.state().await?;
    case.set("DRAIN_TIMEOUT_SECONDS", "2");
    case.fails_with(&[&job, "DRAIN_TIMEOUT_SECONDS"]).await?;
    let refused = case.tap.exchanges().iter().filter(|exchange| exchange.code == 429).count();
    ensure!(refused <= 3, "{refused} evictions in 2 s: they are retried without a pause");
    ensure!(case.has_pod(&job).await? && case.host.changes().is_empty());
    case.is_as(&before).await
}

async fn failed_drain_reopens_a_schedulable_node(mut case: Case<'_>) -> Result<()> {
    fail_a_drain(&mut case).await?;
    case.took(&["record and cordon", "unrecord and uncordon"])
}

async fn failed_drain_leaves_a_cordoned_node(mut case: Case<'_>) -> Result<()> {
    case.lab.set_cordoned(&case.name, true).await?;
    fail_a_drain(&mut case).await?;
    case.took(&["record", "unrecord"])
}

async fn reboot_leaves_an_administrators_cordon(case: Case<'_>) -> Result<()> {
    case.lab.set_cordoned(&case.name, true).await?;
    case.host.reboot();
    case.succeeds_with(Outcome::NoDriver).await?;
    ensure!(case.tap.exchanges().len() == 1, "a reboot costs one read: {:?}", case.tap.exchanges());
    ensure!(case.state().await?["cordoned"] == true);
    Ok(())
}

/// A node of each kind for each write of an upgrade, with the answer to that write held back.
async fn held_after_each_write<'a>(first: &Case<'a>) -> Result<Vec<Case<'a>>> {
    let prepare = |(write, cordoned)| async move {
        let case = first.sibling(format!("{write}-{cordoned}")).await?;
        case.lab.run_job(case.job("train")).await?;
        case.lab.set_cordoned(&case.name, cordoned).await?;
        case.tap.cause(Trouble::HoldAfterWrite(write));
        Ok(case)
    };
    try_join_all((1..=UPGRADE.len()).flat_map(|write| [(write, false), (write, true)]).map(prepare)).await
}

async fn killed_after_each_write(first: Case<'_>) -> Result<()> {
    let kill_and_rerun = async |case: Case<'_>| {
        let before = case.state().await?;
        tokio::select! {
            result = case.run_until(std::future::pending()) => bail!("{} ended with {result:?}", case.name),
            () = case.tap.holds_an_answer() => case.tap.cause(Trouble::None),
        }
        case.succeeds_with(if case.is_loaded()? { Outcome::Uninstalled } else { Outcome::NoDriver }).await?;
        case.is_as(&before).await
    };
    try_join_all(held_after_each_write(&first).await?.into_iter().map(kill_and_rerun)).await.map(drop)
}

async fn terminated_during_each_write(first: Case<'_>) -> Result<()> {
    let terminate = async |case: Case<'_>| {
        let before = case.state().await?;
        let (signal, signalled) = tokio::sync::oneshot::channel();
        let send_signal = async {
            case.tap.holds_an_answer().await;
            drop::<tokio::sync::oneshot::Sender<()>>(signal);
            case.tap.let_go();
        };
        let (result, ()) =
            tokio::join!(case.run_until(async { signalled.await.unwrap_or_default() }), send_signal);
        let result = result?;
        ensure!(matches!(result, Err(Error::Interrupted)), "{} ended with {result:?}", case.name);
        case.is_as(&before).await
    };
    try_join_all(held_after_each_write(&first).await?.into_iter().map(terminate)).await.map(drop)
}

async fn stale_record_is_replaced(case: Case<'_>) -> Result<()> {
    let before = case.state().await?;
    case.annotate(keys::MANAGER_CORDON, Some("true")).await?;
    case.succeeds_with(Outcome::Uninstalled).await?;
    case.took(&["record and cordon", "pause", "restore", "unrecord and uncordon"])?;
    case.is_as(&before).await
}

async fn every_path_releases_what_a_dead_run_left(first: Case<'_>) -> Result<()> {
    let paths = [
        Outcome::NoDriver,
        Outcome::SameConfiguration,
        Outcome::HostDriver("580".into()),
        Outcome::Uninstalled,
    ];
    for (index, path) in paths.into_iter().enumerate() {
        let mut case = first.sibling(index).await?;
        let metadata = json!({
            "labels": {deploy::DEVICE_PLUGIN: deploy::PAUSED},
            "annotations": {keys::MANAGER_CORDON: "false", keys::SAFE_LOAD: "driver-manager"},
        });
        case.lab
            .patch("Node", &case.name, json!({"metadata": metadata, "spec": {"unschedulable": true}}))
            .await?;
        match &path {
            Outcome::NoDriver => case.host.reboot(),
            Outcome::SameConfiguration => case.set(keys::DIGEST_ENV, OLD),
            Outcome::HostDriver(version) => case.host.set_host_driver(HostDriver::Working(version.clone())),
            _ => {}
        }
        case.succeeds_with(path).await?;
        let state = case.state().await?;
        ensure!(state["cordoned"] == false && state["labels"][deploy::DEVICE_PLUGIN] == "true", "{state}");
        ensure!(
            [keys::MANAGER_CORDON, keys::SAFE_LOAD].iter().all(|key| state["annotations"][key].is_null())
        );
    }
    Ok(())
}

async fn unreadable_record_does_not_uncordon(case: Case<'_>) -> Result<()> {
    case.lab.set_cordoned(&case.name, true).await?;
    let before = case.state().await?;
    case.annotate(keys::MANAGER_CORDON, Some("perhaps")).await?;
    case.succeeds_with(Outcome::Uninstalled).await?;
    case.took(&["pause", "restore", "unrecord"])?;
    case.is_as(&before).await
}

/// Upgrades the node, and does something else while the manager's cordon waits for a disruption budget.
async fn while_cordoned(case: &Case<'_>, meanwhile: impl Future<Output = Result<()>>) -> Result<()> {
    let job = case.protected_job().await?;
    let interfere = async {
        case.until("the manager has cordoned", |state| state["cordoned"] == true).await?;
        meanwhile.await?;
        case.lab.delete("PodDisruptionBudget", &job).await
    };
    tokio::try_join!(case.succeeds_with(Outcome::Uninstalled), interfere).map(drop)
}

async fn administrator_claims_the_cordon(case: Case<'_>) -> Result<()> {
    while_cordoned(&case, case.annotate(keys::MANAGER_CORDON, Some("true"))).await?;
    ensure!(case.state().await?["cordoned"] == true);
    case.took(&["record and cordon", "evict", "pause", "restore", "unrecord"])
}

async fn operator_takes_the_cordon_over(case: Case<'_>) -> Result<()> {
    let admit = async {
        let mut node = NodeEditor::open(&case.lab.client(), &case.name, Duration::from_secs(30)).await?;
        Ok(node.edit(|node, patch| cordon(node, Holder::Operator, patch)).await.map(drop)?)
    };
    while_cordoned(&case, admit).await?;
    let state = case.state().await?;
    ensure!(
        state["cordoned"] == true && state["annotations"] == json!({keys::OPERATOR_CORDON: "false"}),
        "{state}"
    );
    case.took(&["record and cordon", "evict", "pause", "restore"])
}

async fn outage_during_release_keeps_the_record(mut case: Case<'_>) -> Result<()> {
    let before = case.state().await?;
    case.timeouts.api = Duration::from_secs(2);
    case.tap.cause(Trouble::Outage(is_release));
    case.fails_with(&["cannot release the cordon"]).await?;
    let state = case.state().await?;
    ensure!(state["cordoned"] == true && state["annotations"][keys::MANAGER_CORDON] == "false", "{state}");

    case.tap.cause(Trouble::None);
    case.succeeds_with(Outcome::NoDriver).await?;
    case.is_as(&before).await
}

/// A user switches the paused operand off just before the manager would restore it.
async fn conflict_is_decided_afresh(case: Case<'_>) -> Result<()> {
    case.tap.cause(Trouble::HoldAfterWrite(2));
    let interfere = async {
        case.tap.holds_an_answer().await;
        case.lab.label_node(&case.name, json!({deploy::DEVICE_PLUGIN: "false"})).await?;
        case.tap.let_go();
        Ok(())
    };
    tokio::try_join!(case.succeeds_with(Outcome::Uninstalled), interfere)?;
    ensure!(case.tap.exchanges().iter().any(|exchange| exchange.code == 409), "there was no conflict");
    ensure!(case.state().await?["labels"][deploy::DEVICE_PLUGIN] == "false");
    case.took(&["record and cordon", "pause", "unrecord and uncordon"])
}
