//! The fields of ours that NVIDIA's CRDs lack.

use serde_json::Value;

/// Where an NVIDIADriver and a ClusterPolicy describe a driver.
const DRIVER_SECTIONS: [&str; 2] = ["spec", "spec.driver"];
/// What NVIDIA's CRDs lack there.
const DRIVER_FIELDS: &[&str] = &[
    "buildCache",
    "osTag",
    "startupTaint",
    "upgradePolicy.canary",
    "upgradePolicy.drainOnRestart",
    "upgradePolicy.jobs",
    "upgradePolicy.maxFailedNodes",
    "upgradePolicy.onFailure",
    "upgradePolicy.order",
    "upgradePolicy.paused",
    "upgradePolicy.podDeletion.daemonSets",
    "upgradePolicy.podDeletion.podSelector",
    "upgradePolicy.podDeletion.resources",
    "upgradePolicy.podDeletion.virtualMachines",
    "upgradePolicy.prePull",
    "upgradePolicy.repair",
    "upgradePolicy.restartTimeoutSeconds",
    "upgradePolicy.shareBudget",
    "upgradePolicy.together",
    "upgradePolicy.topology",
    "upgradePolicy.validation",
    "upgradePolicy.waitForIdleSeconds",
    "upgradePolicy.whileUpgrading",
    "upgradePolicy.windows",
];
pub(super) const GPU_CLUSTER_FIELDS: [&str; 2] = ["spec.draDriver.enabled", "spec.hostPaths.rootFS"];

/// The fields that `resource` sets and NVIDIA's CRDs lack. Of a section, its members are named: the CRD of
/// an earlier release may have only some.
pub(super) fn fields_at_risk(resource: &Value) -> Vec<String> {
    let of_drivers = DRIVER_SECTIONS
        .iter()
        .flat_map(|section| DRIVER_FIELDS.iter().map(move |it| format!("{section}.{it}")));
    // A ClusterPolicy has `hostPaths.rootFS` under NVIDIA's CRD too.
    let of_kind = GPU_CLUSTER_FIELDS.into_iter().filter(|_| resource["kind"] == "GPUCluster");
    let mut found = Vec::new();
    for path in of_drivers.chain(of_kind.map(String::from)) {
        match path.split('.').try_fold(resource, |value, name| value.get(name)) {
            Some(Value::Object(members)) if !members.is_empty() => {
                found.extend(members.keys().map(|name| format!("{path}.{name}")));
            }
            Some(_) => found.push(path),
            None => {}
        }
    }
    found
}
