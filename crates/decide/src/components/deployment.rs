//! The Deployment of the compute domains' controller. Any change to its template restarts its pod, so a
//! working one keeps its template until its own settings change.

use gpu_driver_placement::workload_fingerprint;
use gpu_driver_render::Companion;
use gpu_driver_render::components::has_same_settings;
use k8s_openapi::api::apps::v1::Deployment;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::decision::Write;
use crate::objects::is_subset;
use crate::store::{Object, Store};

/// `None` if the live one is right.
pub(super) fn write(
    mut wanted: Companion,
    live: Option<&Object>,
    owner_uid: &str,
    store: &Store,
) -> Option<Write> {
    if let Some(owners) = wanted.body["metadata"]["ownerReferences"].as_array_mut() {
        owners.extend(store.anchor_reference(owner_uid).map(|anchor| json!(anchor)));
    }
    let Some(live) = live else { return Some(Write::ApplyCompanion(wanted)) };
    if is_available(live.json()) && has_settings_of(live, &wanted) == Some(true) {
        wanted.body["spec"]["template"] = live.json()["spec"]["template"].clone();
    }
    if is_subset(&wanted.body, live.json()) {
        return None;
    }
    wanted.body["metadata"]["resourceVersion"] = live.json()["metadata"]["resourceVersion"].clone();
    Some(Write::ApplyCompanion(wanted))
}

fn has_settings_of(live: &Object, wanted: &Companion) -> Option<bool> {
    let template = |json| Some(Deployment::deserialize(json).ok()?.spec?.template);
    let (live, wanted) = (template(live.json())?, template(&wanted.body)?);
    let fingerprint_fits =
        workload_fingerprint(&live).is_none_or(|it| Some(it) == workload_fingerprint(&wanted));
    Some(fingerprint_fits && has_same_settings(&live, &wanted))
}

fn is_available(deployment: &Value) -> bool {
    deployment["status"]["availableReplicas"].as_u64().is_some_and(|available| available > 0)
}

pub(super) fn why_not_ready(name: &str, live: Option<&Object>) -> Option<String> {
    let Some(live) = live.map(Object::json) else {
        return Some(format!("Deployment {name} does not exist yet"));
    };
    let status = &live["status"];
    let is_rolled_out = status["observedGeneration"] == live["metadata"]["generation"]
        && is_available(live)
        && status["updatedReplicas"] == status["replicas"];
    let mut conditions = status["conditions"].as_array().into_iter().flatten();
    let refusal = conditions.find(|it| it["type"] == "ReplicaFailure").and_then(|it| it["message"].as_str());
    (!is_rolled_out)
        .then(|| format!("Deployment {name}: {}", refusal.unwrap_or("its newest pod is not available")))
}
