//! A bad value is named, and fails only the parts that use it.

use gpu_driver_api::FieldError;
use gpu_driver_render::components::Stack;
use serde_json::{Value, json};

use super::fixture::{Case, env};

fn failed(stack: &Stack) -> String {
    stack
        .parts
        .iter()
        .filter(|part| part.objects.is_err())
        .map(|part| part.name)
        .collect::<Vec<_>>()
        .join(" ")
}

fn assert_fails(case: &Case, path: &str, value: Value, parts: &str) {
    let stack = case.with(path, value.clone()).stack();
    assert_eq!(failed(&stack), parts, "{path}: {value}");
    for error in stack.parts.iter().filter_map(|part| part.objects.as_ref().err()) {
        assert!(error.field.starts_with(&format!("spec.{path}")), "{path}: {error}");
        assert!(error.problem.contains("; ") && !error.problem.contains('\n'), "no fix on one line: {error}");
    }
}

#[test]
fn in_a_cluster_policy() {
    let case = Case::policy()
        .configured()
        .with("dcgmExporter.serviceMonitor.enabled", json!(true))
        .with_config_map("empty", json!({}));
    let with_pods = "toolkit validator devicePlugin mps dcgm dcgmExporter gfd migManager nodeStatusExporter";
    let gpu_users = "runtimeClasses toolkit validator devicePlugin mps dcgm dcgmExporter gfd migManager";
    for (path, value, parts) in [
        ("toolkit.version", json!("v1 beta"), "toolkit"),
        ("toolkit.env", env("CONTAINERD_CONFIG", "config.toml"), "toolkit"),
        ("toolkit.env", env("RUNTIME_SOCKET", "/"), "toolkit"),
        ("toolkit.env", env("RUNTIME", "podman"), "toolkit"),
        ("toolkit.installDir", json!("/opt/../etc"), "toolkit devicePlugin migManager"),
        ("gfd.env", env("A=B\n", ""), "gfd"),
        ("gfd.env", json!([{"name": "A", "valueFrom": {}}]), "gfd"),
        ("gfd.imagePullPolicy", json!("Sometimes"), "gfd"),
        ("gfd.imagePullSecrets", json!(["a,b"]), "gfd"),
        ("dcgm.resources", json!({"limits": {"cpu": "much"}}), "dcgm"),
        ("dcgm.resources", json!({"limits": {"cpu": "-1"}}), "dcgm"),
        ("dcgm.resources", json!({"limits": {"cpu": "9e99"}}), "dcgm"),
        ("dcgm.resources", json!({"limits": {"cpu": "500m"}, "requests": {"cpu": 1}}), "dcgm"),
        ("validator.resources", json!({"limits": {"cpu": ""}}), "validator"),
        ("validator.toolkit.env", json!([{}]), "validator"),
        ("devicePlugin.config.name", json!("missing"), "devicePlugin mps gfd"),
        ("devicePlugin.config.default", json!("missing"), "devicePlugin mps gfd"),
        ("dcgmExporter.config.name", json!("empty"), "dcgmExporter"),
        ("migManager.config.name", json!("Bad\nName"), "migManager"),
        ("migManager.gpuClientsConfig.name", json!("empty"), "migManager"),
        ("mig.strategy", json!("both"), "devicePlugin mps gfd"),
        ("dcgmExporter.env", env("DCGM_EXPORTER_LISTEN", ":http"), "dcgmExporter"),
        ("dcgmExporter.service.type", json!("ExternalName"), "dcgmExporter"),
        ("dcgmExporter.serviceMonitor.interval", json!("15"), "dcgmExporter"),
        ("dcgmExporter.serviceMonitor.scrapeTimeout", json!("1s1m"), "dcgmExporter"),
        ("dcgmExporter.serviceMonitor.relabelings", json!([{"action": "explode"}]), "dcgmExporter"),
        ("hostPaths.kubeletRootDir", json!("kubelet"), "dcgmExporter"),
        ("daemonsets.labels", json!({"a": "b c"}), with_pods),
        ("operator.runtimeClass", json!("a.b"), gpu_users),
    ] {
        assert_fails(&case, path, value, parts);
    }
    assert_fails(&case.with("cdi.enabled", json!(false)), "cdi.nriPluginEnabled", json!(true), gpu_users);
    let without_toolkit = case.with("toolkit.enabled", json!(false));
    assert_fails(&without_toolkit, "cdi.nriPluginEnabled", json!(true), &gpu_users.replace(" toolkit", ""));
}

#[test]
fn in_a_gpu_cluster() {
    for (path, value, parts) in [
        ("draDriver.featureGates", json!({"A=true,B": true}), "draDriver computeDomains"),
        ("draDriver.imagePullPolicy", json!("always"), "draDriver computeDomains"),
        ("draDriver.gpus.kubeletPlugin.healthcheck.port", json!(70000), "draDriver"),
        ("draDriver.gpus.kubeletPlugin.healthcheck.port", json!(51515), "draDriver"),
        ("draDriver.computeDomains.controller.env", json!([{"name": ""}]), "computeDomains"),
    ] {
        assert_fails(&Case::gpu_cluster(), path, value, parts);
    }
}

#[test]
fn a_budget_is_a_number_or_a_percentage() {
    let budget = |text: &str| {
        let stack = Case::gpu_cluster().with("daemonsets.rollingUpdate.maxUnavailable", json!(text)).stack();
        assert_eq!(failed(&stack), "");
        json!(stack.max_unavailable.ok())
    };
    assert_eq!(["", "3", "100%"].map(budget), [json!(1), json!(3), json!("100%")]);
    assert!(["0", "0%", "101%", "-1", "one", "%"].map(budget).iter().all(Value::is_null));
}

#[test]
fn a_field_that_could_not_be_read_fails_its_readers() {
    let refuse = |field: &str| {
        let mut stack = Case::policy().stack();
        let is_ours_alone = stack.refuse(&FieldError::new(field, "invalid type"));
        (failed(&stack), is_ours_alone)
    };
    assert_eq!(refuse("spec.dcgm.env[0].value"), ("dcgm".into(), true));
    assert_eq!(refuse("spec.devicePlugin"), ("devicePlugin mps gfd".into(), true));
    assert_eq!(refuse("spec.daemonsets.labels"), (Case::policy().part_names(), false));
    assert_eq!(refuse("spec.driver.version"), (String::new(), false));
}
