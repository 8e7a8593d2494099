//! What a resource asks for that this operator does not do.

use std::collections::BTreeMap;

use gpu_driver_api::{ClusterPolicy, GpuCluster};
use serde_json::Value;

/// Components that NVIDIA's operator deploys unless they are switched off, and those that it deploys only on request.
const POLICY_COMPONENTS: (&[&str], &[&str]) = (
    &["toolkit", "devicePlugin", "dcgm", "dcgmExporter", "gfd", "migManager", "validator"],
    &["nodeStatusExporter"],
);
const SANDBOX_COMPONENTS: (&[&str], &[&str]) = (
    &["vfioManager", "vgpuDeviceManager", "sandboxDevicePlugin"],
    &["kataSandboxDevicePlugin", "kataManager", "ccManager"],
);
const CLUSTER_COMPONENTS: (&[&str], &[&str]) = (&["draDriver", "dcgmExporter"], &["dcgm"]);

fn enabled(
    spec: &BTreeMap<String, Value>,
    (by_default, on_request): (&[&'static str], &[&'static str]),
) -> Vec<&'static str> {
    let is_on = |name: &&&str, default| {
        spec.get(**name).is_some_and(|settings| settings["enabled"].as_bool().unwrap_or(default))
    };
    by_default
        .iter()
        .filter(|name| is_on(name, true))
        .chain(on_request.iter().filter(|name| is_on(name, false)))
        .copied()
        .collect()
}

fn not_deployed(components: &[&str]) -> Option<String> {
    (!components.is_empty()).then(|| {
        format!(
            "this operator deploys drivers only, and not these enabled components: {}",
            components.join(", ")
        )
    })
}

pub(crate) fn of_policy(policy: &ClusterPolicy) -> Option<String> {
    let mut components = enabled(&policy.spec.other, POLICY_COMPONENTS);
    if policy.spec.sandbox_workloads.as_ref().is_some_and(|sandbox| sandbox.enabled == Some(true)) {
        components.extend(enabled(&policy.spec.other, SANDBOX_COMPONENTS));
    }
    not_deployed(&components)
}

pub(crate) fn of_gpu_cluster(cluster: &GpuCluster) -> Option<String> {
    not_deployed(&enabled(&cluster.spec.other, CLUSTER_COMPONENTS))
}

pub(crate) fn of_schema(lacks: &[String]) -> Option<String> {
    (!lacks.is_empty()).then(|| {
        format!(
            "the installed CRD lacks these fields, until `gpu-driver-operator apply-crds` is run: {}",
            lacks.join(", ")
        )
    })
}
