//! The objects on a real API server.

use anyhow::{Result, ensure};
use gpu_driver_lab::Lab;
use gpu_driver_render::components::Runtime;
use serde_json::{Value, json};

use super::fields::all_fields;
use super::fixture::{objects_of, title};

/// Whether `stored` has all that `written` sets.
fn contains(stored: &Value, written: &Value) -> bool {
    match (stored, written) {
        (Value::Object(_), Value::Object(fields)) => {
            fields.iter().all(|(key, it)| contains(&stored[key], it))
        }
        (Value::Array(stored), Value::Array(written)) => {
            stored.len() == written.len()
                && stored.iter().zip(written).all(|(stored, written)| contains(stored, written))
        }
        _ => stored == written,
    }
}

#[tokio::test]
async fn every_object_is_stored_as_written() -> Result<()> {
    let lab = Lab::builder().without_manager().start().await?;
    // The objects' owner does not exist, so the garbage collector would delete them.
    lab.stop_controllers().await;
    lab.patch(
        "Namespace",
        "gpu-operator",
        json!({"metadata": {"labels": {"resource.kubernetes.io/admin-access": "true"}}}),
    )
    .await?;
    let amounts = ["0.5", "1000m", "1.5Gi", "2048Ki", "0.1Ki", "1500000", "1e3", "100u", "0", "1024"];
    let limits: serde_json::Map<_, _> =
        (0..).zip(amounts).map(|(index, it)| (format!("kubernetes.io/r{index}"), json!(it))).collect();
    for (case, fields) in all_fields() {
        if case.resource["kind"] == "GPUCluster" && !lab.has_dra() {
            return Ok(());
        }
        let set = fields.into_iter().filter(|(path, _)| !path.to_lowercase().ends_with("enabled"));
        let mut case = set
            .fold(case, |case, (path, value)| case.with(&path, value))
            .on(Runtime::ALL)
            .with("devicePlugin.config.default", json!("shared"))
            .with("draDriver.featureGates", json!({"MPSSupport": true, "PassthroughSupport": true}))
            .with(
                "draDriver.computeDomains.controller",
                json!({"resources": {"limits": limits}, "env": [{"name": "A", "value": ""}]}),
            )
            .with("daemonsets.tolerations", json!([{"key": "", "operator": "Exists", "effect": ""}]));
        case.platform.has_service_monitors = false;
        for object in case.stack().parts.iter().flat_map(objects_of) {
            let stored = lab.apply(object.clone()).await?;
            ensure!(
                contains(&stored, &object),
                "{} was stored as {stored}\nbut written as {object}",
                title(&object)
            );
        }
    }
    Ok(())
}
