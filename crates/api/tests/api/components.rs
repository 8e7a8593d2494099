//! The table of components against what NVIDIA's operator does with the same resources.

use std::collections::BTreeSet;

use gpu_driver_api::components::{self, NodeRole};
use gpu_driver_api::keys::deploy;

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
