//! `gpu-driver-node` as another project would use it, with annotation keys of its own.

use std::time::Duration;

use anyhow::{Result, ensure};
use gpu_driver_node::{NodeEditor, cordon, release};
use serde_json::json;

use crate::fixture::{Case, scenarios};
use crate::tap::Trouble;

/// A trimmed node does not keep this annotation.
const RECORD: &str = "example.com/was-cordoned";

scenarios![
    one_call_cordons_and_one_releases,
    own_key_leaves_an_administrators_cordon,
    own_key_can_be_claimed,
    cordon_between_read_and_patch_stays,
    lost_answers_change_nothing,
    bad_key_or_node_is_refused,
    any_annotation_can_be_removed,
];

async fn one_call_cordons_and_one_releases(case: Case<'_>) -> Result<()> {
    let client = case.client();
    let before = case.state().await?;
    for key in [RECORD, "nvidia.com/example", "no-prefix"] {
        for _ in 0..2 {
            ensure!(cordon(&client, &case.name, key).await?.unschedulable);
        }
        let state = case.state().await?;
        ensure!(state["cordoned"] == true && state["annotations"][key] == "false", "{state}");
        for _ in 0..2 {
            ensure!(!release(&client, &case.name, key).await?.unschedulable);
        }
        case.is_as(&before).await?;
    }
    ensure!(case.tap.writes().len() == 6, "a repeated call wrote: {:?}", case.tap.writes());
    Ok(())
}

async fn own_key_leaves_an_administrators_cordon(case: Case<'_>) -> Result<()> {
    case.lab.set_cordoned(&case.name, true).await?;
    let before = case.state().await?;
    cordon(&case.client(), &case.name, RECORD).await?;
    ensure!(case.state().await?["annotations"][RECORD] == "true");
    release(&case.client(), &case.name, RECORD).await?;
    case.is_as(&before).await
}

async fn own_key_can_be_claimed(case: Case<'_>) -> Result<()> {
    cordon(&case.client(), &case.name, RECORD).await?;
    case.annotate(RECORD, Some("true")).await?;
    ensure!(release(&case.client(), &case.name, RECORD).await?.unschedulable);
    ensure!(case.state().await?["annotations"][RECORD].is_null());
    Ok(())
}

async fn cordon_between_read_and_patch_stays(case: Case<'_>) -> Result<()> {
    case.tap.cause(Trouble::HoldFirstAnswer);
    let administrator = async {
        case.tap.holds_an_answer().await;
        case.lab.set_cordoned(&case.name, true).await?;
        case.tap.let_go();
        anyhow::Ok(())
    };
    let program = async { Ok(cordon(&case.client(), &case.name, RECORD).await?) };
    tokio::try_join!(program, administrator)?;
    ensure!(case.tap.exchanges().iter().any(|exchange| exchange.code == 409), "there was no conflict");
    ensure!(release(&case.client(), &case.name, RECORD).await?.unschedulable);
    Ok(())
}

async fn lost_answers_change_nothing(case: Case<'_>) -> Result<()> {
    let before = case.state().await?;
    case.tap.cause(Trouble::LoseFirstAnswers);
    cordon(&case.client(), &case.name, RECORD).await?;
    ensure!(case.state().await?["annotations"][RECORD] == "false");
    release(&case.client(), &case.name, RECORD).await?;
    case.is_as(&before).await
}

async fn bad_key_or_node_is_refused(case: Case<'_>) -> Result<()> {
    let before = case.state().await?;
    for (node, key, code, named) in
        [(&*case.name, "not a key", 422, "not a key"), ("absent", RECORD, 404, "absent")]
    {
        let error = cordon(&case.client(), node, key).await.err();
        let says_why =
            error.as_ref().is_some_and(|it| it.code() == Some(code) && it.to_string().contains(named));
        ensure!(says_why, "{error:?}");
    }
    case.is_as(&before).await
}

async fn any_annotation_can_be_removed(case: Case<'_>) -> Result<()> {
    let mut editor = NodeEditor::open(&case.client(), &case.name, Duration::from_secs(30)).await?;
    for value in [Some("set"), None] {
        editor.edit(|node, patch| patch.annotate(node, RECORD, value)).await?;
        ensure!(case.state().await?["annotations"][RECORD] == json!(value));
    }
    Ok(())
}
