//! What replaces a component's pods, and what does not.

use gpu_driver_api::keys;
use gpu_driver_render::components::{Runtime, has_same_settings};
use serde_json::{Value, from_value, json};

use super::fields::all_fields;
use super::fixture::{Case, env};

/// The parts, of those in both, whose pods are replaced.
fn restarted(before: &Case, after: &Case) -> String {
    let before = before.fingerprints();
    let changed =
        after.fingerprints().into_iter().filter(|(part, new)| before.get(part).is_some_and(|old| old != new));
    changed.map(|(part, _)| part).collect::<Vec<_>>().join(" ")
}

/// A fingerprint that changes here restarts that component in every cluster that upgrades the operator. Each
/// part has one with no field set and one with all set; only the second may change, and only for a new field.
#[test]
fn fingerprints_are_pinned() {
    let mut lines = Vec::new();
    for (case, fields) in all_fields() {
        let plain = match case.resource["spec"]["sandboxWorkloads"]["mode"].as_str() {
            Some(mode) => Case::for_machines(mode),
            None if case.resource["kind"] == "GPUCluster" => Case::gpu_cluster(),
            None => Case::policy(),
        };
        let set = fields.into_iter().filter(|(path, _)| !path.to_lowercase().ends_with("enabled"));
        let full = set.fold(case, |case, (path, value)| case.with(&path, value));
        let full = full.with("devicePlugin.config.default", json!("shared")).fingerprints();
        lines.extend(
            plain.fingerprints().into_iter().map(|(part, plain)| format!("{part} {plain} {}\n", full[part])),
        );
    }
    let mixed = Case::policy().on(Runtime::ALL);
    for case in [
        mixed.clone(),
        mixed.with("cdi.enabled", json!(false)),
        mixed.with("cdi.nriPluginEnabled", json!(true)),
    ] {
        lines.push(format!("toolkit {}\n", case.fingerprints()["toolkit"]));
    }
    assert_eq!(lines.concat(), include_str!("fingerprints.txt"), "\n{}", lines.concat());
}

#[test]
fn a_setting_restarts_only_the_components_that_use_it() {
    let policy = Case::policy().configured();
    let gpu_users = "dcgm dcgmExporter devicePlugin gfd migManager mps toolkit validator";
    for (path, value, expected) in [
        ("toolkit.version", json!("v2"), "toolkit"),
        ("toolkit.installDir", json!("/opt/nvidia"), "devicePlugin migManager toolkit"),
        ("devicePlugin.env", env("A", ""), "devicePlugin"),
        ("devicePlugin.version", json!("v2"), "devicePlugin gfd mps"),
        ("devicePlugin.mps.root", json!("/mps"), "devicePlugin mps"),
        ("devicePlugin.enabled", json!(false), "validator"),
        ("mig.strategy", json!("mixed"), "devicePlugin gfd mps"),
        ("gds.enabled", json!(true), "devicePlugin"),
        ("dcgm.enabled", json!(false), "dcgmExporter"),
        ("validator.resources.limits.cpu", json!("1"), "validator"),
        ("validator.driver.env", env("A", "b"), "validator"),
        ("hostPaths.kubeletRootDir", json!("/kubelet"), "dcgmExporter"),
        ("operator.runtimeClass", json!("gpu"), gpu_users),
        ("cdi.nriPluginEnabled", json!(true), gpu_users),
        ("cdi.enabled", json!(false), "devicePlugin migManager toolkit"),
        ("driver.version", json!("580"), ""),
    ] {
        assert_eq!(restarted(&policy, &policy.with(path, value)), expected, "{path}");
    }
    for (name, data, expected) in [
        ("plugin.config", json!({"shared": "new", "other": "b"}), "devicePlugin gfd mps"),
        ("metrics", json!({"dcgm-metrics.csv": "new"}), "dcgmExporter"),
        ("layouts", json!({"config.yaml": "new"}), "migManager"),
        ("clients", json!({"clients.yaml": "new"}), "migManager"),
        ("unrelated", json!({"a": "new"}), ""),
    ] {
        assert_eq!(restarted(&policy, &policy.with_config_map(name, data)), expected, "{name}");
    }
    let cluster = Case::gpu_cluster();
    for (path, value, expected) in [
        ("draDriver.featureGates", json!({"MPSSupport": false}), "computeDomains draDriver"),
        ("draDriver.computeDomains.enabled", json!(false), "draDriver"),
        ("draDriver.computeDomains.controller.env", env("A", "b"), "computeDomains"),
        ("draDriver.gpus.kubeletPlugin.healthcheck.enabled", json!(false), "draDriver"),
    ] {
        assert_eq!(restarted(&cluster, &cluster.with(path, value)), expected, "{path}");
    }
}

/// Guards against a field that is written into a pod and forgotten in the fingerprint, and the other way round.
#[test]
fn the_fingerprint_changes_when_adoption_would_see_a_change() {
    for (case, fields) in all_fields() {
        let before = case.objects();
        for (path, value) in fields {
            for (name, object) in case.with(&path, value).objects() {
                let (Some(old), new) = (before.get(&name), &object["spec"]["template"]) else { continue };
                let old = &old["spec"]["template"];
                if new.is_null() {
                    continue;
                }
                let [old_print, new_print] =
                    [old, new].map(|it| &it["metadata"]["annotations"][keys::WORKLOAD_FINGERPRINT]);
                let is_same =
                    has_same_settings(&from_value(old.clone()).unwrap(), &from_value(new.clone()).unwrap());
                assert!(is_same || old_print != new_print, "{path} changes {name} and restarts nothing");
                assert!(
                    old_print == new_print || old["spec"] != new["spec"],
                    "{path} restarts {name} for nothing"
                );
            }
        }
    }
}

#[test]
fn labels_scheduling_and_a_new_operator_restart_nothing() {
    let harmless = [
        "labels",
        "annotations",
        "tolerations",
        "priorityClassName",
        "imagePullSecrets",
        "updateStrategy",
        "rollingUpdate",
        "service",
        "serviceMonitor",
    ];
    for (case, fields) in all_fields() {
        let fields =
            fields.into_iter().filter(|(path, _)| path.split('.').any(|step| harmless.contains(&step)));
        let mut changed = fields.fold(case.clone(), |case, (path, value)| case.with(&path, value));
        changed.site.validator_image = "registry.example/ours:v2".into();
        changed.site.manager_image = "registry.example/ours:v2".into();
        changed.site.validator_pull_secrets = vec!["new".into()];
        changed.site.default_images.toolkit = "registry.example/toolkit:v2".into();
        changed.site.fallbacks.device_plugin = "registry.example/plugin:v2".into();
        changed.site.default_images.dra_driver = "registry.example/dra:v2".into();
        changed.resource["metadata"]["uid"] = json!("another");
        assert_ne!(changed.objects(), case.objects());
        assert_eq!(restarted(&case, &changed), "");
    }
}

#[test]
fn another_spelling_of_the_same_restarts_nothing() {
    let empty = json!({"enabled": true, "imagePullPolicy": "IfNotPresent", "args": [], "env": [], "resources": {}, "hostNetwork": false, "version": ""});
    let spelt_out = [
        ("toolkit", empty.clone()),
        ("dcgm", empty),
        ("toolkit.installDir", json!("/usr/local/nvidia/")),
        ("toolkit.env", env("CONTAINERD_SOCKET", "/run/containerd/containerd.sock")),
        ("cdi", json!({"enabled": true, "nriPluginEnabled": false})),
        ("operator.runtimeClass", json!("nvidia")),
        ("devicePlugin", json!({"mps": {"root": "/run/nvidia/mps"}, "config": {"name": "", "default": ""}})),
        ("migManager.config", json!({"name": "default-mig-parted-config", "default": "all-disabled"})),
        (
            "hostPaths",
            json!({"rootFS": "/", "driverInstallDir": "/run/nvidia/driver", "kubeletRootDir": "/var/lib/kubelet"}),
        ),
        ("daemonsets.podSecurityContext", json!({})),
        ("draDriver.gpus.kubeletPlugin.healthcheck", json!({"enabled": true, "port": 51516})),
        ("draDriver.computeDomains", json!({"enabled": true, "controller": {}})),
    ];
    for case in [Case::policy(), Case::gpu_cluster()] {
        let same = spelt_out.iter().fold(case.clone(), |case, (path, value)| case.with(path, value.clone()));
        assert_eq!(same.fingerprints(), case.fingerprints());
    }
    let with = |names: [&str; 2], cpu: Value, memory: &str| {
        let section = json!({"env": names.map(|name| json!({"name": name})), "resources": {"limits": {"cpu": cpu, "memory": memory}}});
        Case::policy().with("gfd", section)
    };
    assert_eq!(
        restarted(&with(["A", "B"], json!(2), "1Gi"), &with(["B", "A"], json!("2000m"), "1024Mi")),
        ""
    );
}
