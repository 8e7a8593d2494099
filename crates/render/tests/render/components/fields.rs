//! What each field does.

use gpu_driver_api::keys;
use gpu_driver_render::OpenShift;
use gpu_driver_render::components::PART_LABEL;
use serde_json::{Value, json};

use super::fixture::{Case, FOR_MACHINES, env, named, objects_of, variable};

/// The sections of a ClusterPolicy that are not about components.
const NOT_OURS: &[&str] = &[
    "driver",
    "gds",
    "gdrcopy",
    "psa",
    "sandboxWorkloads",
    "vgpuManager",
    "operator.use_ocp_driver_toolkit",
];

/// Every field at or below `path`, with a valid value that is not its default.
fn samples(path: &str, schema: &Value, found: &mut Vec<(String, Value)>) {
    let name = path.rsplit('.').next().unwrap();
    let value = match (name, schema["type"].as_str()) {
        _ if NOT_OURS.contains(&path) => return,
        ("env", _) => env("SAMPLE", "1"),
        ("limits" | "requests", _) => json!({"memory": "1Gi"}),
        ("podSecurityContext", _) => json!({"runAsGroup": 7}),
        ("tolerations", _) => json!([{"operator": "Exists"}]),
        ("relabelings", _) => json!([{"action": "drop", "sourceLabels": ["a"], "regex": "b"}]),
        ("featureGates", _) => json!({"Sample": false}),
        ("imagePullPolicy", _) => json!("Always"),
        ("updateStrategy", _) => json!("OnDelete"),
        ("maxUnavailable", _) => json!("30%"),
        ("strategy", _) => json!("mixed"),
        ("defaultMode", _) => json!("off"),
        ("type", _) => json!("NodePort"),
        ("internalTrafficPolicy", _) => json!("Local"),
        ("interval" | "scrapeTimeout", _) => json!("1m30s"),
        ("installDir" | "root" | "directory" | "rootFS" | "driverInstallDir" | "kubeletRootDir", _) => {
            json!("/other")
        }
        ("enabled", _) => json!(false),
        (_, Some("boolean")) => json!(true),
        ("port", _) if path.contains("gpus") => json!(2345),
        (_, Some("integer")) => json!(1234),
        (_, Some("string")) => json!("other"),
        (_, Some("array")) => json!(["other"]),
        _ => match schema["properties"].as_object() {
            None => json!({"other": "other"}),
            Some(fields) => {
                return fields.iter().for_each(|(name, it)| {
                    samples(format!("{path}.{name}").trim_start_matches('.'), it, found)
                });
            }
        },
    };
    found.push((path.into(), value));
}

/// Each kind with all switched on, and samples for all its fields.
pub(crate) fn all_fields() -> Vec<(Case, Vec<(String, Value)>)> {
    let crds = json!(gpu_driver_api::crds());
    let of = |case: Case, crd: &Value| {
        let mut found = Vec::new();
        samples(
            "",
            &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"],
            &mut found,
        );
        let case = case
            .configured()
            .with("dcgmExporter.serviceMonitor.enabled", json!(true))
            .with("dcgmExporter.hpcJobMapping.enabled", json!(true))
            .with_config_map(
                "other",
                json!({"shared": "", "dcgm-metrics.csv": "", "config.yaml": "", "clients.yaml": ""}),
            );
        (case, found)
    };
    let mode_of = |path: &str| match path.split('.').next().unwrap() {
        "kataSandboxDevicePlugin" | "ccManager" => "kata",
        section if FOR_MACHINES.contains(&section) => "kubevirt",
        _ if path.starts_with("validator.vfio") || path.starts_with("validator.vgpu") => "kubevirt",
        _ => "",
    };
    let policy = |mode: &str| {
        let (case, fields) =
            of(if mode.is_empty() { Case::policy() } else { Case::for_machines(mode) }, &crds[1]);
        (case, fields.into_iter().filter(|(path, _)| mode_of(path) == mode).collect())
    };
    vec![policy(""), policy("kubevirt"), policy("kata"), of(Case::gpu_cluster(), &crds[2])]
}

#[test]
fn every_field_has_an_effect_or_is_reported() {
    let without_fingerprints = |case: &Case| {
        let mut objects = case.objects();
        for annotations in
            objects.values_mut().filter_map(|it| it.pointer_mut("/spec/template/metadata/annotations"))
        {
            annotations[keys::WORKLOAD_FINGERPRINT].take();
        }
        let stack = case.stack();
        (objects, stack.max_unavailable, stack.replaces_pods)
    };
    let mut reported = Vec::new();
    for (case, fields) in all_fields() {
        assert!(fields.len() > 20);
        assert_eq!(case.stack().not_acted_on, [""; 0]);
        let before = without_fingerprints(&case);
        for (path, value) in fields {
            let changed = case.with(&path, value);
            let is_reported = !changed.stack().not_acted_on.is_empty();
            assert_ne!(without_fingerprints(&changed) != before, is_reported, "{path}");
            reported.extend(is_reported.then_some(path));
        }
    }
    reported.sort();
    reported.dedup();
    let expected = "cdi.default dcgm.hostPort migManager.config.default nodeStatusExporter.image nodeStatusExporter.repository \
        nodeStatusExporter.version validator.image validator.repository validator.version";
    assert_eq!(reported.join(" "), expected);
}

#[test]
fn a_validator_comes_only_with_another_component() {
    let all = "runtimeClasses toolkit validator devicePlugin mps dcgm dcgmExporter gfd migManager nodeStatusExporter";
    assert_eq!(Case::policy().part_names(), all);
    let sections =
        ["toolkit", "devicePlugin", "dcgm", "dcgmExporter", "gfd", "migManager", "nodeStatusExporter"];
    let off =
        sections.iter().fold(Case::policy(), |case, section| case.with(section, json!({"enabled": false})));
    assert_eq!(off.part_names(), "");
    let only_discovery = off.with("gfd", json!({}));
    assert_eq!(only_discovery.part_names(), "runtimeClasses validator gfd");
    assert!(only_discovery.stack().parts.iter().all(|part| !part.needs_toolkit));
    assert_eq!(Case::policy().stack().parts.iter().filter(|part| part.needs_toolkit).count(), 7);

    let cluster = Case::gpu_cluster();
    assert_eq!(cluster.part_names(), "draDriver computeDomains validator dcgm dcgmExporter");
    assert_eq!(cluster.stack().parts.iter().filter(|part| part.holds_claim).count(), 3);
    let no_driver = cluster.with("draDriver.enabled", json!(false));
    assert_eq!(no_driver.part_names(), "validator dcgm dcgmExporter");
    assert_eq!(no_driver.with("dcgm", json!({})).with("dcgmExporter", Value::Null).part_names(), "");
    let no_domains = cluster.with("draDriver.computeDomains.enabled", json!(false));
    assert!(
        !no_domains
            .objects()
            .keys()
            .any(|name| name.contains("compute-domain") || name.contains("controller"))
    );
}

#[test]
fn an_image_comes_from_the_spec_then_nvidias_variable_then_the_default() {
    let image = |case: &Case| case.pod("nvidia-dcgm")["containers"][0]["image"].clone();
    let mut case = Case::policy();
    assert_eq!(image(&case), "registry.example/dcgm_image:v1");
    case.site.fallbacks.dcgm = "mirror.example/dcgm:v2".into();
    assert_eq!(image(&case), "mirror.example/dcgm:v2");
    assert_eq!(image(&case.with("dcgm.version", json!("v3"))), "mirror.example/dcgm:v3");
    assert_eq!(image(&case.with("dcgm.image", json!("own.example/dcgm:v4"))), "own.example/dcgm:v4");

    let mut bare = Case::policy();
    bare.site.default_images.dcgm.clear();
    assert!(!bare.part_names().contains("dcgm "));
    let asked = bare.with("dcgm", json!({})).stack();
    assert_eq!(asked.parts[5].objects.as_ref().unwrap_err().field, "spec.dcgm.image");
}

#[test]
fn every_object_is_owned_and_labelled_and_no_selector_can_be_broken() {
    let labels = json!({"app": "x", "app.kubernetes.io/name": "x", "app.kubernetes.io/part-of": "x", PART_LABEL: "x", "team": "ml"});
    for case in
        [Case::policy(), Case::gpu_cluster()].map(|case| case.with("daemonsets.labels", labels.clone()))
    {
        for part in case.stack().parts {
            for object in objects_of(&part) {
                let (meta, pod) = (&object["metadata"], &object["spec"]["template"]["metadata"]["labels"]);
                assert_eq!(meta["ownerReferences"][0]["uid"], case.resource["metadata"]["uid"]);
                assert_eq!(
                    [&meta["labels"][PART_LABEL], &meta["labels"][keys::MANAGED.0]],
                    [part.name, "true"]
                );
                if pod.is_object() {
                    assert!(
                        pod["team"] == "ml"
                            && pod[PART_LABEL].is_null()
                            && meta["labels"]["app"] == meta["name"]
                    );
                    assert!(
                        object["spec"]["selector"]["matchLabels"]
                            .as_object()
                            .unwrap()
                            .iter()
                            .all(|(key, it)| pod[key] == *it)
                    );
                }
            }
        }
    }
}

#[test]
fn arguments_and_variables_reach_the_program_as_text() {
    let case = Case::policy().with("devicePlugin.args", json!(["--flag=$(reboot); x"])).with(
        "gfd.env",
        json!([{"name": "NODE_NAME", "value": "first"}, {"name": "NODE_NAME", "value": "last"}]),
    );
    let plugin = &case.pod("nvidia-device-plugin-daemonset")["containers"][0];
    assert_eq!(plugin["args"], json!(["--flag=$(reboot); x"]));
    assert_eq!(plugin["command"].as_array().unwrap()[4..], ["launch", "device-plugin", "--"]);
    assert!(case.pod("nvidia-device-plugin-mps-control-daemon")["containers"][0]["args"].is_null());
    let discovery = case.pod("gpu-feature-discovery");
    assert_eq!(
        *named(&discovery["containers"][0]["env"], "NODE_NAME"),
        json!({"name": "NODE_NAME", "value": "last"})
    );
}

#[test]
fn the_config_manager_can_be_pulled_and_finds_its_process() {
    let mut case = Case::policy().configured().with("devicePlugin.imagePullSecrets", json!(["plugin"]));
    case.site.validator_pull_secrets = vec!["ours".into()];
    assert_eq!(
        case.pod("gpu-feature-discovery")["imagePullSecrets"],
        json!([{"name": "ours"}, {"name": "plugin"}])
    );
    let mps = case.pod("nvidia-device-plugin-mps-control-daemon");
    assert_eq!(
        named(&mps["containers"][1]["env"], "PROCESS_TO_SIGNAL")["value"],
        mps["containers"][0]["command"][0]
    );
    assert_eq!(Vec::from_iter(case.stack().config_maps), ["clients", "layouts", "metrics", "plugin.config"]);
}

#[test]
fn the_exporter_follows_its_variables() {
    let with = |name, value| Case::policy().with("dcgmExporter.env", env(name, value));
    let pod = |case: &Case| case.pod("nvidia-dcgm-exporter");
    assert_eq!(variable(&pod(&Case::policy()), "DCGM_REMOTE_HOSTENGINE_INFO"), Some("nvidia-dcgm:5555"));
    assert_eq!(pod(&with("DCGM_REMOTE_HOSTENGINE_INFO", "localhost:5555"))["hostNetwork"], true);

    let moved = with("DCGM_EXPORTER_LISTEN", ":9500");
    assert_eq!(pod(&moved)["containers"][0]["startupProbe"]["httpGet"]["port"], 9500);
    assert_eq!(moved.objects()["Service nvidia-dcgm-exporter"]["spec"]["ports"][0]["targetPort"], 9500);
    assert_eq!(
        pod(&with("DCGM_EXPORTER_WEB_CONFIG_FILE", "/a"))["containers"][0]["livenessProbe"]["tcpSocket"]["port"],
        9400
    );

    let rights = |case: Case| {
        (
            pod(&case)["automountServiceAccountToken"] == true,
            case.objects().contains_key("ClusterRole nvidia-dcgm-exporter-read-pods"),
        )
    };
    assert_eq!(rights(with("DCGM_EXPORTER_CONFIGMAP_DATA", "none")), (false, false));
    assert_eq!(rights(with("DCGM_EXPORTER_CONFIGMAP_DATA", "a:b")), (true, false));
    assert_eq!(rights(with("DCGM_EXPORTER_KUBERNETES_ENABLE_POD_UID", "true")), (true, true));
}

#[test]
fn objects_are_of_the_kinds_and_versions_that_the_cluster_serves() {
    let mut case = Case::gpu_cluster().with("dcgmExporter.serviceMonitor.enabled", json!(true));
    case.platform.dra_version = Some("v1beta1".into());
    (case.platform.has_service_monitors, case.site.has_admission_policies) = (false, false);
    let objects = case.objects();
    assert!(!objects.keys().any(|name| name.starts_with("ServiceMonitor") || name.starts_with("Validating")));
    assert_eq!(objects["DeviceClass gpu.nvidia.com"]["apiVersion"], "resource.k8s.io/v1beta1");
    let request =
        &objects["ResourceClaimTemplate nvidia-dcgm-admin"]["spec"]["spec"]["devices"]["requests"][0];
    assert_eq!(request["adminAccess"], true);

    case.platform.dra_version = None;
    assert!(
        case.stack()
            .parts
            .iter()
            .all(|part| part.objects.as_ref().is_err_and(|it| it.problem.contains("resource.k8s.io")))
    );
}

#[test]
fn on_openshift_every_daemon_set_may_be_privileged() {
    for mut case in [Case::policy(), Case::gpu_cluster()] {
        assert!(!json!(case.objects()).to_string().contains("securitycontextconstraints"));
        case.site.openshift = Some(OpenShift::default());
        let objects = case.objects();
        for daemon_set in objects.values().filter(|it| it["kind"] == "DaemonSet") {
            let account = daemon_set["spec"]["template"]["spec"]["serviceAccountName"].as_str().unwrap();
            assert_eq!(objects[&format!("RoleBinding {account}-scc")]["subjects"][0]["name"], account);
            assert_eq!(
                objects[&format!("Role {account}-scc")]["rules"][0]["resourceNames"],
                json!(["privileged"])
            );
        }
    }
}

#[test]
fn a_misspelt_field_is_reported_while_its_component_is_on() {
    let case = Case::policy().with("gfd.verison\n", json!("v2"));
    assert_eq!(case.stack().not_acted_on, ["spec.gfd.verison is not a known field"]);
    assert_eq!(case.with("gfd.enabled", json!(false)).stack().not_acted_on, [""; 0]);
}
