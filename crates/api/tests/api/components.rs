//! The table of components against what NVIDIA's operator does with the same resources.

use std::collections::BTreeSet;

use gpu_driver_api::components::{self, Component, NodeRole};
use gpu_driver_api::keys::deploy;
use serde_json::{Value, from_value, json};

/// A resource that has every component's section, each as given.
fn resource(section: &Value, sandbox: bool) -> Value {
    let mut spec = json!({"sandboxWorkloads": {"enabled": sandbox}});
    for key in components::ALL.iter().filter_map(|component| component.spec_key) {
        spec[key] = section.clone();
    }
    json!({"metadata": {}, "spec": spec})
}

fn spec_keys(components: impl Iterator<Item = &'static Component>) -> String {
    components.filter_map(|component| component.spec_key).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_section_is_on_by_its_switch_or_else_by_default() {
    let policy = |section, sandbox| {
        spec_keys(components::enabled_by_policy(&from_value(resource(&section, sandbox)).unwrap()))
    };
    let usual = "toolkit devicePlugin dcgm dcgmExporter gfd migManager validator";
    let sandbox = "vfioManager vgpuDeviceManager sandboxDevicePlugin";
    assert_eq!(policy(json!({}), false), usual);
    assert_eq!(policy(json!({}), true), format!("{usual} {sandbox}"));
    assert_eq!(
        policy(json!({"enabled": true}), true),
        format!("{usual} nodeStatusExporter {sandbox} kataSandboxDevicePlugin kataManager ccManager")
    );
    assert_eq!(policy(json!({"enabled": false}), true), "");

    let cluster = |resource| spec_keys(components::enabled_by_gpu_cluster(&from_value(resource).unwrap()));
    assert_eq!(cluster(resource(&json!({}), false)), "draDriver dcgmExporter");
    assert_eq!(cluster(resource(&json!({"enabled": true}), false)), "draDriver dcgmExporter dcgm");
    assert_eq!(cluster(json!({"metadata": {}, "spec": {}})), "");
}

#[test]
fn each_role_has_its_deploy_labels() {
    let expected = [
        (
            NodeRole::Container,
            "driver container-toolkit device-plugin gpu-feature-discovery dcgm dcgm-exporter \
             node-status-exporter operator-validator client",
        ),
        (NodeRole::MigCapable, "mig-manager"),
        (
            NodeRole::Kubevirt,
            "client sandbox-validator cc-manager sandbox-device-plugin vfio-manager kata-manager",
        ),
        (
            NodeRole::Kata,
            "client sandbox-validator cc-manager kata-sandbox-device-plugin vfio-manager kata-manager",
        ),
        (
            NodeRole::Vgpu,
            "client sandbox-validator cc-manager sandbox-device-plugin vgpu-manager vgpu-device-manager",
        ),
        (NodeRole::Dra, "driver dra-driver dra-validator dcgm-dra dcgm-exporter-dra"),
        (NodeRole::DraVgpuHost, "vgpu-manager"),
    ];
    for (role, suffixes) in expected {
        let found: BTreeSet<_> = components::for_role(role)
            .filter_map(|it| it.deploy_label.strip_prefix(deploy::PREFIX))
            .collect();
        assert_eq!(found, suffixes.split_whitespace().collect(), "{role:?}");
    }
}
