//! The chart's defaults, for those who cannot read its `values.yaml`.

use anyhow::Result;
use serde_json::Value;

/// A template cannot read `values.yaml`, and `helm upgrade --reuse-values` does not. `migrate` leaves the defaults
/// out of the values that it writes.
pub(super) const PLACES: [&str; 2] =
    ["charts/gpu-driver-operator/defaults.yaml", "crates/plugin/src/migrate/chart_defaults.yaml"];
const NOTICE: &str =
    "Generated from the chart's values.yaml, less its empty values, by `cargo xtask generate`.";

pub(super) fn file() -> Result<String> {
    let mut values = gpu_driver_lab::read_yaml(gpu_driver_lab::chart_folder().join("values.yaml"))?.remove(0);
    let mig_layout = values["migManager"]["config"]["default"].clone();
    remove_empty(&mut values);
    // Here empty is not unset: the CRD would fill in `all-disabled`.
    values["migManager"]["config"]["default"] = mig_layout;
    Ok(format!("# {NOTICE}\n{}", serde_saphyr::to_string(&values)?))
}

fn remove_empty(value: &mut Value) {
    let Value::Object(members) = value else { return };
    members.values_mut().for_each(remove_empty);
    members.retain(|_, member| !["\"\"", "[]", "{}"].contains(&member.to_string().as_str()));
}
