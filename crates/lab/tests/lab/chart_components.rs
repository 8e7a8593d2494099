//! What the chart renders from the components' values. These tests need helm alone.

use anyhow::{Context, Result};
use gpu_driver_lab::{chart_folder, read_yaml, reference_folder};
use serde_json::{Value, json};

use crate::chart_values::{Manifests, notes};

const SECTIONS: [&str; 11] = [
    "cdi",
    "mig",
    "toolkit",
    "devicePlugin",
    "gfd",
    "dcgm",
    "dcgmExporter",
    "migManager",
    "nodeStatusExporter",
    "validator",
    "draDriver",
];
const ANNOTATION: &str = "nvidia.com/gpu-driver.deploy-components";

/// The values, with both resources and nodes for each.
pub(crate) fn for_both_kinds(mut values: Value) -> Value {
    values["gpuCluster"] = json!({"deployCR": true});
    values["driver"] = json!({"nvidiaDriverCRD": {"enabled": false}});
    values
}

/// Values of the wrong kind, which the first release accepted because it never read them.
pub(crate) fn junk() -> Value {
    json!({
        "operator": {"runtimeClass": ["a"]}, "hostPaths": {"driverInstallDir": {"a": 1}},
        "toolkit": "elsewhere", "gfd": [1], "cdi": false, "mig": {"strategy": ["single"]}, "dcgm": {"version": 4.5},
        "devicePlugin": {"enabled": "maybe", "env": {"A": "b"}, "config": 1, "old": 1},
        "dcgmExporter": {"env": ["B=c"], "serviceMonitor": true},
        "draDriver": {"gpus": {"kubeletPlugin": {"healthcheck": {"port": "high"}}}, "featureGates": {"A": 3}},
    })
}

fn not_acted_on(values: Value) -> Result<Vec<String>> {
    Ok(notes(values)?.lines().filter_map(|line| line.strip_prefix("  - ")).map(String::from).collect())
}

/// A value for every field that `schema` describes.
fn sample_of(schema: &Value) -> Value {
    if let Some(choices) = schema["enum"].as_array() {
        return choices[0].clone();
    }
    match (schema["type"].as_str(), schema["properties"].as_object()) {
        (_, Some(fields)) => fields.iter().map(|(name, field)| (name.clone(), sample_of(field))).collect(),
        (Some("object"), None) => json!({"key": sample_of(&schema["additionalProperties"])}),
        (Some("array"), _) => json!([sample_of(&schema["items"])]),
        (Some("boolean"), _) => json!(schema["default"] != true),
        (Some("integer"), _) => json!(7),
        _ if schema["pattern"].as_str().is_some_and(|pattern| pattern.contains("ms")) => json!("7s"),
        _ => json!("7"),
    }
}

#[test]
fn the_defaults_turn_on_nvidias_components_and_name_their_images() -> Result<()> {
    let manifests = Manifests::render(for_both_kinds(json!({"operator": {"imagePullSecrets": ["a", "b"]}})))?;
    let (policy, cluster) =
        (&manifests.first("ClusterPolicy")["spec"], &manifests.first("GPUCluster")["spec"]);
    let enabled: Vec<_> = SECTIONS.into_iter().filter(|name| policy[name]["enabled"] == true).collect();
    assert_eq!(enabled, ["cdi", "toolkit", "devicePlugin", "gfd", "dcgmExporter", "migManager"]);
    assert_eq!([&policy["dcgm"]["enabled"], &cluster["dcgm"]["enabled"]], [false; 2]);
    assert_eq!(cluster["dcgmExporter"], policy["dcgmExporter"]);
    assert_eq!(cluster["daemonsets"], policy["daemonsets"]);
    assert_eq!(cluster["draDriver"]["computeDomains"]["enabled"], true);

    assert_eq!(manifests.variable("VALIDATOR_IMAGE"), [&manifests.operator()["image"]]);
    assert_eq!(manifests.variable("VALIDATOR_PULL_SECRETS"), ["a,b"]);
    for (name, image) in [
        ("CONTAINER_TOOLKIT", "k8s/container-toolkit:v1.20.0"),
        ("DEVICE_PLUGIN", "k8s-device-plugin:v0.20.0"),
        ("GFD", "k8s-device-plugin:v0.20.0"),
        ("DCGM", "cloud-native/dcgm:4.6.0-1-ubuntu24.04"),
        ("DCGM_EXPORTER", "k8s/dcgm-exporter:4.6.0-4.8.3-distroless"),
        ("MIG_MANAGER", "cloud-native/k8s-mig-manager:v0.15.0"),
        ("DRA_DRIVER", "dra-driver-nvidia-gpu:v0.5.0"),
    ] {
        let expected = json!(format!("nvcr.io/nvidia/{image}"));
        assert_eq!(manifests.variable(&format!("DEFAULT_{name}_IMAGE")), [&expected]);
    }
    Ok(())
}

/// Null takes a key out of the values, which is how `--reuse-values` from the first release leaves them.
#[test]
fn missing_and_unfit_values_give_the_default_components() -> Result<()> {
    let defaults = Manifests::render(for_both_kinds(json!({})))?;
    let mut missing: Value = SECTIONS.into_iter().map(|name| (name, Value::Null)).collect();
    missing["operator"] = json!({"runtimeClass": null});
    missing["hostPaths"] = json!({"driverInstallDir": null});
    for values in [missing, junk()] {
        let manifests = Manifests::render(for_both_kinds(values))?;
        for kind in ["ClusterPolicy", "GPUCluster", "Deployment"] {
            assert_eq!(manifests.first(kind), defaults.first(kind));
        }
    }
    let listed = [
        "cdi",
        "dcgm.version",
        "dcgmExporter.env[0]",
        "dcgmExporter.serviceMonitor",
        "devicePlugin.config",
        "devicePlugin.enabled",
        "devicePlugin.env",
        "devicePlugin.old",
        "draDriver.featureGates.A",
        "draDriver.gpus.kubeletPlugin.healthcheck.port",
        "gfd",
        "hostPaths.driverInstallDir",
        "mig.strategy",
        "operator.runtimeClass",
        "toolkit",
    ];
    assert_eq!(not_acted_on(junk())?, listed);
    Ok(())
}

#[test]
#[ignore = "needs GPU_DRIVER_REFERENCE"]
fn every_field_of_nvidias_crds_can_be_set() -> Result<()> {
    for (kind, file) in [("ClusterPolicy", "clusterpolicies"), ("GPUCluster", "gpuclusters")] {
        let crd = read_yaml(reference_folder()?.join(format!("crds/{file}.yaml")))?.remove(0);
        let spec = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"];
        let mut values = sample_of(spec);
        let sections = values.as_object_mut().context("the spec has no fields")?;
        sections.retain(|name, _| SECTIONS.contains(&name.as_str()) || name == "hostPaths");
        // These two run our image, and nothing validates virtual machines.
        let unused = ["repository", "image", "version", "vfioPCI", "vgpuDevices", "vgpuManager"];
        for name in ["validator", "nodeStatusExporter"] {
            if let Some(Value::Object(fields)) = sections.get_mut(name) {
                fields.retain(|field, _| !unused.contains(&field.as_str()));
            }
        }
        let manifests = Manifests::render(for_both_kinds(values.clone()))?;
        for (name, section) in values.as_object().into_iter().flatten() {
            assert_eq!(manifests.first(kind)["spec"][name], *section, "{kind} {name}");
        }
    }
    Ok(())
}

#[test]
fn false_numbers_and_empty_text_reach_the_components_as_meant() -> Result<()> {
    let manifests = Manifests::render(for_both_kinds(json!({
        "toolkit": {"enabled": "false", "repository": "", "image": "mirror.example/toolkit:v1", "version": ""},
        "gfd": {"env": [{"name": "A", "value": false}, {"name": "B", "value": 20_000_000}], "resources": {"limits": {"cpu": 0.5}}},
        "migManager": {"config": {"default": ""}}, "dcgmExporter": {"annotations": {"a": "", "b": true}},
        "draDriver": {"enabled": false, "featureGates": {"A": false}, "gpus": {"kubeletPlugin": {"healthcheck": {"port": "52000"}}}},
    })))?;
    let policy = &manifests.first("ClusterPolicy")["spec"];
    assert_eq!(policy["toolkit"]["enabled"], false);
    assert_eq!(manifests.variable("DEFAULT_CONTAINER_TOOLKIT_IMAGE"), ["mirror.example/toolkit:v1"]);
    assert_eq!([&policy["gfd"]["env"][0]["value"], &policy["gfd"]["env"][1]["value"]], ["false", "20000000"]);
    assert_eq!(policy["gfd"]["resources"], json!({"limits": {"cpu": "0.5"}}));
    assert_eq!(policy["migManager"]["config"], json!({"default": ""}));
    assert_eq!(policy["dcgmExporter"]["annotations"], json!({"a": "", "b": "true"}));
    let dra = &manifests.first("GPUCluster")["spec"]["draDriver"];
    assert_eq!([&dra["enabled"], &dra["featureGates"]["A"]], [false; 2]);
    assert_eq!(dra["gpus"]["kubeletPlugin"]["healthcheck"]["port"], 52000);
    Ok(())
}

#[test]
fn config_maps_are_made_from_values_and_named_in_the_resource() -> Result<()> {
    let manifests = Manifests::render(json!({
        "keepResources": true,
        "devicePlugin": {"config": {"create": true, "name": "sharing", "default": "a", "data": {"a": "version: v1\n", "b": {"version": "v1"}}}},
        "dcgmExporter": {"config": {"create": true, "data": "TEMP, gauge, {{ heat }}\n"}},
        "migManager": {"config": {"create": true, "name": "profiles", "data": {"config.yaml": "version: v1"}}},
    }))?;
    let policy = &manifests.first("ClusterPolicy")["spec"];
    assert_eq!(policy["devicePlugin"]["config"], json!({"name": "sharing", "default": "a"}));
    for (section, data) in [
        ("devicePlugin", json!({"a": "version: v1\n", "b": "version: v1"})),
        ("dcgmExporter", json!({"dcgm-metrics.csv": "TEMP, gauge, {{ heat }}\n"})),
        ("migManager", json!({"config.yaml": "version: v1"})),
    ] {
        let made = manifests.named("ConfigMap", &policy[section]["config"]["name"]);
        assert_eq!(made["data"], data);
        assert_eq!(made["metadata"]["annotations"]["helm.sh/resource-policy"], "keep");
    }

    let forgotten = json!({"devicePlugin": {"config": {"name": "mine", "data": {"a": "b"}}}});
    assert!(Manifests::render(forgotten.clone())?.first("ConfigMap").is_null());
    assert_eq!(not_acted_on(forgotten)?, ["devicePlugin.config.data"]);
    Ok(())
}

#[test]
fn deploy_components_becomes_an_annotation_only_when_it_is_set() -> Result<()> {
    for (value, expected) in
        [(json!(null), json!(null)), (json!(true), json!("true")), (json!(false), json!("false"))]
    {
        let manifests =
            Manifests::render(json!({"deployComponents": value, "gpuCluster": {"deployCR": true}}))?;
        let annotation = |kind| &manifests.first(kind)["metadata"]["annotations"][ANNOTATION];
        assert_eq!(
            ["ClusterPolicy", "GPUCluster", "NVIDIADriver"].map(annotation),
            [&expected, &expected, &json!(null)]
        );
    }
    Ok(())
}

#[test]
fn a_cluster_policy_whose_nodes_all_follow_the_gpu_cluster_has_no_components() -> Result<()> {
    let values = json!({"gpuCluster": {"deployCR": true}});
    let manifests = Manifests::render(values.clone())?;
    let policy = &manifests.first("ClusterPolicy")["spec"];
    for name in ["toolkit", "devicePlugin", "gfd", "dcgm", "dcgmExporter", "migManager", "nodeStatusExporter"]
    {
        assert_eq!(policy[name], json!({"enabled": false}), "{name}");
    }
    assert_eq!(manifests.first("GPUCluster")["spec"]["dcgmExporter"]["enabled"], true);
    assert!(notes(values)?.contains("Every GPU node follows the GPUCluster"));
    Ok(())
}

#[test]
#[ignore = "needs GPU_DRIVER_REFERENCE"]
fn the_defaults_are_nvidias_and_so_are_the_discovery_settings() -> Result<()> {
    let theirs = read_yaml(reference_folder()?.join("samples/values.yaml"))?.remove(0);
    let mut sections: Value = SECTIONS.into_iter().map(|name| (name, theirs[name].clone())).collect();
    // The one default that differs: theirs destroys partitions.
    assert_eq!(
        std::mem::replace(&mut sections["migManager"]["config"]["default"], "".into()),
        "all-disabled"
    );
    let ours = read_yaml(chart_folder().join("values.yaml"))?.remove(0);
    let own_image = [
        "nodeStatusExporter.image",
        "nodeStatusExporter.repository",
        "validator.image",
        "validator.repository",
    ];
    assert_eq!(not_acted_on(sections.clone())?, own_image);
    let (given, default) =
        (Manifests::render(for_both_kinds(sections))?, Manifests::render(for_both_kinds(json!({})))?);
    for kind in ["ClusterPolicy", "GPUCluster"] {
        assert_eq!(given.first(kind), default.first(kind));
    }
    assert_eq!(ours["hostPaths"], theirs["hostPaths"]);

    let discovery = read_yaml(chart_folder().with_file_name("node-feature-discovery-values.yaml"))?.remove(0);
    for part in ["master", "worker"] {
        assert_eq!(discovery[part]["config"], theirs["node-feature-discovery"][part]["config"]);
    }
    Ok(())
}
