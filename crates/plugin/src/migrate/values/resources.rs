//! From the resources that a chart has made, back to the values that make them.

use gpu_driver_decide::ResourceKind;
use serde_json::{Value, json};

use crate::fetch::{name_of, text};
use crate::json::{as_map, at, put, remove};
use crate::migrate::installation::Installation;

/// The sections of a ClusterPolicy or GPUCluster that the values have under the same name.
const SECTIONS: [&str; 23] = [
    "ccManager",
    "cdi",
    "daemonsets",
    "dcgm",
    "dcgmExporter",
    "devicePlugin",
    "draDriver",
    "gdrcopy",
    "gds",
    "gfd",
    "hostPaths",
    "kataSandboxDevicePlugin",
    "mig",
    "migManager",
    "nodeStatusExporter",
    "psa",
    "sandboxDevicePlugin",
    "sandboxWorkloads",
    "toolkit",
    "validator",
    "vfioManager",
    "vgpuDeviceManager",
    "vgpuManager",
];
/// NVIDIA's chart adds these to `daemonsets.labels`.
pub(crate) const CHART_LABELS: [&str; 2] = ["helm.sh/chart", "app.kubernetes.io/managed-by"];
/// What an NVIDIADriver has of the section `daemonsets`, each with its empty value.
const POD_SETTINGS: [(&str, &str); 5] = [
    ("labels", "{}"),
    ("annotations", "{}"),
    ("tolerations", "[]"),
    ("priorityClassName", "\"\""),
    ("podSecurityContext", "{}"),
];
/// Where the values differ from a ClusterPolicy's driver, or from an NVIDIADriver.
const RENAMED: [(&str, &str); 6] = [
    ("upgradePolicy.podDeletion", "upgradePolicy.gpuPodDeletion"),
    ("repoConfig.name", "repoConfig.configMapName"),
    ("licensingConfig.name", "licensingConfig.configMapName"),
    ("virtualTopologyConfig.name", "virtualTopology.config"),
    ("driverType", "nvidiaDriverCRD.driverType"),
    ("nodeSelector", "nvidiaDriverCRD.nodeSelector"),
];

/// Replaces every value that goes into a resource or into one of their ConfigMaps.
pub(super) fn put_into(values: &mut Value, found: &Installation) {
    let (policy, cluster) =
        (found.of_chart(ResourceKind::ClusterPolicy), found.of_chart(ResourceKind::GpuCluster));
    put(values, "clusterPolicy.deployCR", policy.is_some().into());
    put(values, "gpuCluster.deployCR", cluster.is_some().into());
    SECTIONS.iter().for_each(|section| _ = remove(values, section));
    put(values, "driver", json!({}));
    for spec in [policy, cluster].into_iter().flatten().map(|it| &it["spec"]) {
        for section in SECTIONS.into_iter().filter(|section| spec[section].is_object()) {
            put(values, section, spec[section].clone());
        }
        put(values, "operator.runtimeClass", spec["operator"]["runtimeClass"].clone());
    }
    if let Some(labels) = values.pointer_mut("/daemonsets/labels").and_then(Value::as_object_mut) {
        labels.retain(|key, _| !CHART_LABELS.contains(&key.as_str()));
    }
    if found.stack_of_chart().is_some() && values["daemonsets"]["tolerations"].is_null() {
        put(values, "daemonsets.tolerations", json!([]));
    }
    if let Some(policy) = policy {
        put_policys_driver(values, policy, found.is_openshift);
    }
    let own = found.of_chart(ResourceKind::NvidiaDriver);
    if let Some(driver) = own {
        put_nvidia_driver(values, driver);
    }
    let has_drivers = found.resources.iter().any(|(kind, _)| *kind == ResourceKind::NvidiaDriver);
    if policy.is_none() {
        put(values, "driver.enabled", (has_drivers || cluster.is_none()).into());
        put(values, "driver.nvidiaDriverCRD.enabled", true.into());
    }
    let delegates = values["driver"]["nvidiaDriverCRD"]["enabled"] == true;
    put(values, "driver.nvidiaDriverCRD.deployDefaultCR", (own.is_some() || !delegates).into());
    for (from, to) in RENAMED {
        let value = remove(&mut values["driver"], from);
        if !value.is_null() {
            put(&mut values["driver"], to, value);
        }
    }
    remove(values, "driver.virtualTopologyConfig");
    put_config_maps(values, found);
}

fn put_policys_driver(values: &mut Value, policy: &Value, is_openshift: bool) {
    let spec = &policy["spec"];
    let mut driver = as_map(&spec["driver"]);
    let delegates = remove(&mut driver, "useNvidiaDriverCRD") == true;
    if delegates {
        driver = json!({"enabled": driver["enabled"] != false});
        put(&mut driver, "upgradePolicy", spec["driver"]["upgradePolicy"].clone());
    } else {
        put_running_version(&mut driver, policy);
    }
    // Where these are unset, the charts' defaults would turn them on and off.
    let upgrades = driver["upgradePolicy"]["autoUpgrade"] == true;
    put(&mut driver, "upgradePolicy.autoUpgrade", upgrades.into());
    let uses_toolkit = spec["operator"]["use_ocp_driver_toolkit"].as_bool().unwrap_or(is_openshift);
    put(values, "operator.use_ocp_driver_toolkit", uses_toolkit.into());
    put(&mut driver, "nvidiaDriverCRD.enabled", delegates.into());
    put(values, "driver", driver);
}

fn put_nvidia_driver(values: &mut Value, resource: &Value) {
    let mut driver = as_map(&resource["spec"]);
    put_running_version(&mut driver, resource);
    for section in ["gds", "gdrcopy"] {
        put(values, section, remove(&mut driver, section));
    }
    for (key, empty) in POD_SETTINGS {
        let or_empty = |value: Value| if value.is_null() { empty.parse().unwrap_or_default() } else { value };
        let (own, shared) = (or_empty(remove(&mut driver, key)), or_empty(values["daemonsets"][key].clone()));
        let is_default_class = own == "" && shared == "system-node-critical";
        if own != shared && !is_default_class {
            put(&mut driver, &format!("nvidiaDriverCRD.daemonsets.{key}"), own);
        }
    }
    // The charts have no values for these, so they stay in the resource.
    for key in ["default", "nodeAffinity"] {
        remove(&mut driver, key);
    }
    if driver["upgradePolicy"].is_null() {
        put(&mut driver, "upgradePolicy", values["driver"]["upgradePolicy"].clone());
    }
    put(&mut driver, "enabled", true.into());
    put(&mut driver, "nvidiaDriverCRD.enabled", true.into());
    put(values, "driver", driver);
}

/// Under our chart a resource may name no version. Under NVIDIA's it would then get that chart's default.
fn put_running_version(driver: &mut Value, resource: &Value) {
    if text(&driver["version"]).is_empty() {
        put(driver, "version", resource["status"]["rollout"]["version"].clone());
    }
}

fn put_config_maps(values: &mut Value, found: &Installation) {
    for section in ["devicePlugin", "dcgmExporter", "migManager"] {
        let name = text(at(values, &format!("{section}.config.name")));
        let Some(config_map) = found.config_maps.iter().find(|it| name_of(it) == name) else { continue };
        let data = if section == "dcgmExporter" {
            &config_map["data"]["dcgm-metrics.csv"]
        } else {
            &config_map["data"]
        };
        put(values, &format!("{section}.config.create"), true.into());
        put(values, &format!("{section}.config.data"), data.clone());
    }
}
