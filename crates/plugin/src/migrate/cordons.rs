//! The cordons that only a person can tell the owner of.

use gpu_driver_api::{UpgradeState, keys};
use gpu_driver_model::Node;
use kube::Client;
use kube::api::ListParams;
use serde_json::{Value, json};

use crate::Error;
use crate::fetch::{Collection, name_of, text};
use crate::output::count;
use crate::snapshot::Snapshot;

/// The nodes that are cordoned in the middle of an upgrade by NVIDIA's operator. That keeps no record of its own
/// cordon, and Kubernetes does not show whether someone has cordoned the node since.
pub(super) fn in_doubt(snapshot: &Snapshot) -> Vec<String> {
    let has_record = |node: &Node| {
        [keys::REFERENCE_CORDON, keys::OPERATOR_CORDON].iter().any(|key| node.annotations.contains(key))
    };
    let is_in_doubt = |node: &&Node| {
        let state = node.labels.get(keys::UPGRADE_STATE).and_then(UpgradeState::parse);
        node.unschedulable
            && state.is_some_and(UpgradeState::in_progress)
            && !has_record(node)
            && !node.labels.contains(keys::POOL)
    };
    snapshot.objects().nodes.values().filter(is_in_doubt).map(|node| node.name.clone()).collect()
}

/// Records those cordons as ours, once a person has agreed. NVIDIA's operator may have gone on since the last time, so
/// a node that it has finished loses the record: its next cordon is someone else's.
pub(super) async fn hand_over(client: &Client) -> Result<String, Error> {
    let nodes = Collection::v1("", "nodes", None);
    let of_nvidia = ListParams::default().labels(&format!("{},!{}", keys::UPGRADE_STATE, keys::POOL));
    let all =
        nodes.list_trimmed(client, of_nvidia, |node| Some(node).filter(|it| correction(it).is_some())).await;
    let all = all.map_err(Error::during("list nodes"))?;
    for node in &all {
        nodes.edit(client, name_of(node), None, correction).await?;
    }
    Ok(format!("the record of {} has changed", count(all.len(), "cordon")))
}

fn correction(node: &Value) -> Option<Value> {
    let (labels, annotations) = (&node["metadata"]["labels"], &node["metadata"]["annotations"]);
    let in_upgrade =
        UpgradeState::parse(text(&labels[keys::UPGRADE_STATE])).is_some_and(UpgradeState::in_progress);
    let is_nvidias =
        in_upgrade && node["spec"]["unschedulable"] == true && annotations[keys::REFERENCE_CORDON].is_null();
    let record = match annotations[keys::OPERATOR_CORDON].as_str() {
        // Our operator keeps its own record.
        _ if !labels[keys::POOL].is_null() => return None,
        None if is_nvidias => Some("false"),
        Some("false") if !is_nvidias => None,
        _ => return None,
    };
    Some(json!({"metadata": {"annotations": {keys::OPERATOR_CORDON: record}}}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_cordon_of_an_upgrade_under_way_is_recorded_as_ours() {
        let (ours, removed) = (Some(json!("false")), Some(Value::Null));
        for (state, annotations, expected) in [
            ("pod-restart-required", json!({}), ours),
            ("pod-restart-required", json!({keys::REFERENCE_CORDON: "true"}), None),
            ("pod-restart-required", json!({keys::OPERATOR_CORDON: "true"}), None),
            ("upgrade-done", json!({keys::OPERATOR_CORDON: "false"}), removed),
        ] {
            let metadata = json!({"labels": {keys::UPGRADE_STATE: state}, "annotations": annotations});
            let patch = correction(&json!({"metadata": metadata, "spec": {"unschedulable": true}}));
            assert_eq!(
                patch.map(|it| it["metadata"]["annotations"][keys::OPERATOR_CORDON].clone()),
                expected,
                "{metadata}"
            );
        }
    }
}
