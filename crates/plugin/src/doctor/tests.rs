use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::dry_run::DryRun;
use super::survey::{Resources, Seen};
use super::*;
use crate::OperatorStatus;

const NFD: &str = "feature.node.kubernetes.io";

fn typed<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

fn node(os: &str, runtime: &str) -> Value {
    let labels = json!({
        format!("{NFD}/pci-10de.present"): "true",
        format!("{NFD}/system-os_release.ID"): os,
        format!("{NFD}/system-os_release.VERSION_ID"): "12",
    });
    let info = json!({"containerRuntimeVersion": runtime, "osImage": "Odd Linux"});
    json!({"metadata": {"name": "gpu-1", "labels": labels}, "status": {"nodeInfo": info}})
}

/// A cluster before the install, with nothing wrong.
fn healthy() -> Survey {
    Survey {
        namespace: "gpu".into(),
        operator: OperatorStatus::new(OperatorState::Absent, "no operator holds the lease"),
        deployment: None,
        namespace_object: Ok(Some(json!({}))),
        crds: Ok(Vec::new()),
        resources: Ok(Resources::default()),
        nodes: Ok(typed(json!([node("ubuntu", "containerd://1.7.2")]))),
        all_daemon_sets: Ok(Vec::new()),
        others_pods: Ok(Vec::new()),
        daemon_sets: Vec::new(),
        pods: Ok(Vec::new()),
        quotas: Ok(Vec::new()),
        limit_ranges: Vec::new(),
        dry_run: DryRun::Admitted,
    }
}

fn on(node: Value) -> Survey {
    Survey { nodes: Ok(typed(json!([node]))), ..healthy() }
}

/// A GPUCluster, and a driver with these settings.
fn with_dra(mut driver: Value) -> Seen<Resources> {
    driver["version"] = json!("580.65.06");
    Ok(Resources {
        drivers: typed(json!([{"metadata": {"name": "all", "uid": "1"}, "spec": driver}])),
        gpu_clusters: typed(
            json!([{"metadata": {"name": "gpu-cluster", "uid": "2"}, "spec": {"draDriver": {}}}]),
        ),
        ..Resources::default()
    })
}

#[track_caller]
fn finds(survey: &Survey, check: &str, verdict: Verdict, words: &str) {
    let mut findings = diagnose(survey, Timestamp::UNIX_EPOCH).findings;
    findings.retain(|finding| finding.check == check);
    let is_expected = |finding: &Finding| {
        let needs_fix = matches!(verdict, Verdict::Problem | Verdict::Warning);
        finding.verdict == verdict && finding.message.contains(words) && (finding.fix.is_some() || !needs_fix)
    };
    assert!(findings.iter().any(is_expected), "no {verdict:?} with {words:?} in {findings:#?}");
}

#[test]
fn a_healthy_cluster_passes_every_check() {
    let diagnosis = diagnose(&healthy(), Timestamp::UNIX_EPOCH);
    assert_eq!(diagnosis.count(Verdict::Ok), diagnosis.findings.len(), "{diagnosis:#?}");
    finds(&healthy(), "os", Verdict::Ok, "ubuntu12");
    finds(&healthy(), "runtime", Verdict::Ok, "containerd://1.7.2");
}

#[test]
fn discovery_labels_are_missing_or_of_another_form() {
    let labelled = |labels| on(json!({"metadata": {"name": "gpu-1", "labels": labels}}));
    finds(&labelled(json!({})), "discovery", Verdict::Problem, "no node has discovery labels");
    let by_device = labelled(json!({format!("{NFD}/pci-0302_10de_2330.present"): "true"}));
    finds(&by_device, "discovery", Verdict::Warning, "(gpu-1): there seems to be a GPU");
    finds(&labelled(json!({"nvidia.com/gpu.present": "true"})), "discovery", Verdict::Warning, "neither MIG");
}

#[test]
fn an_os_needs_a_tag_unless_the_driver_names_one() {
    let unknown = || on(node("", "cri-o://1.33.0"));
    finds(&unknown(), "os", Verdict::Problem, "Odd Linux");
    finds(
        &Survey { resources: with_dra(json!({"osTag": "odd"})), ..unknown() },
        "os",
        Verdict::Ok,
        "no node",
    );
    let debian = || on(node("debian", "cri-o://1.33.0"));
    finds(&debian(), "os", Verdict::Warning, "-debian12");
    let own_image = with_dra(json!({"repository": "registry.example/gpu"}));
    finds(&Survey { resources: own_image, ..debian() }, "os", Verdict::Ok, "debian12");
}

#[test]
fn a_runtime_needs_cdi_for_the_plugin_that_the_node_gets() {
    for (runtime, with_toolkit, with_dra_driver) in [
        ("containerd://1.6.33", Verdict::Problem, Verdict::Problem),
        ("containerd://1.7.23-k3s2", Verdict::Ok, Verdict::Warning),
        ("containerd://2.1.0", Verdict::Ok, Verdict::Ok),
        ("cri-o://1.29.1", Verdict::Ok, Verdict::Ok),
        ("other://1.0", Verdict::Problem, Verdict::Warning),
    ] {
        let survey = on(node("ubuntu", runtime));
        finds(&survey, "runtime", with_toolkit, runtime);
        finds(&Survey { resources: with_dra(json!({})), ..survey }, "runtime", with_dra_driver, runtime);
    }
}

#[test]
fn a_quota_must_have_room_for_every_pod_that_it_counts() {
    let under =
        |spec| Survey { quotas: Ok(vec![json!({"metadata": {"name": "team"}, "spec": spec})]), ..healthy() };
    finds(
        &under(json!({"hard": {"pods": "5"}})),
        "quota",
        Verdict::Problem,
        "5 more pods, and 6 are to come",
    );
    finds(&under(json!({"hard": {"pods": "1k"}})), "quota", Verdict::Ok, "");
    finds(&under(json!({"hard": {"pods": "0"}, "scopes": ["Terminating"]})), "quota", Verdict::Ok, "");

    let mut survey = under(json!({"hard": {"limits.memory": "1Ti"}}));
    finds(&survey, "quota", Verdict::Warning, "without limits.memory");
    survey.limit_ranges =
        vec![json!({"spec": {"limits": [{"type": "Container", "default": {"memory": "1Gi"}}]}})];
    finds(&survey, "quota", Verdict::Ok, "");

    survey.dry_run = DryRun::RefusedByQuota("insufficient quota to match these scopes".into());
    finds(&survey, "quota", Verdict::Ok, "");
    finds(&Survey { deployment: Some(json!({})), ..survey }, "quota", Verdict::Problem, "insufficient");
}

#[test]
fn rivals_are_found_before_the_install_and_after() {
    let beside = |name: &str, labels: Value| {
        let daemon_set = json!({"metadata": {"namespace": "other", "name": name}, "spec": {"template": {"metadata": {"labels": labels}}}});
        Survey { all_daemon_sets: Ok(typed(json!([daemon_set]))), ..healthy() }
    };
    let installer = beside("installer", json!({"k8s-app": "nvidia-driver-installer"}));
    finds(&installer, "rivals", Verdict::Problem, "(gpu-1): DaemonSet other/installer");
    // Secrets are not read, which must hide no rival.
    let reads_secret = with_dra(json!({"secretEnv": "licence"}));
    finds(&Survey { resources: reads_secret, ..installer }, "rivals", Verdict::Problem, "other/installer");
    finds(
        &beside("nvidia-device-plugin", json!({})),
        "rivals",
        Verdict::Warning,
        "other/nvidia-device-plugin",
    );
    finds(&beside("fluent-bit", json!({})), "rivals", Verdict::Ok, "");
}

#[test]
fn pods_that_count_on_the_variable_are_named_unless_a_plugin_grants_gpus_by_it() {
    let container = json!({"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]});
    let spec = json!({"nodeName": "gpu-1", "runtimeClassName": "nvidia", "containers": [container]});
    let pod = json!({"metadata": {"namespace": "team", "name": "notebook"}, "spec": spec});
    let survey = Survey { others_pods: Ok(typed(json!([pod]))), ..healthy() };
    finds(&survey, "gpuAccess", Verdict::Warning, "1 pod (team/notebook)");
    let hami = json!([{"metadata": {"namespace": "kube-system", "name": "hami-device-plugin"}}]);
    finds(&Survey { all_daemon_sets: Ok(typed(hami)), ..survey }, "gpuAccess", Verdict::Ok, "");
}

#[test]
fn crds_of_other_versions_are_told_apart() {
    let with = |edit: fn(&mut Value)| {
        let mut crds: Vec<_> = gpu_driver_api::crds().iter().map(|crd| json!(crd)).collect();
        edit(&mut crds[0]);
        Survey { crds: Ok(crds), deployment: Some(json!({})), ..healthy() }
    };
    fn spec(crd: &mut Value) -> &mut serde_json::Map<String, Value> {
        let fields = crd.pointer_mut("/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties");
        fields.unwrap().as_object_mut().unwrap()
    }
    finds(&with(|_| ()), "crds", Verdict::Ok, "this release");
    finds(
        &with(|crd| _ = spec(crd).remove("upgradePolicy")),
        "crds",
        Verdict::Problem,
        "drops spec.upgradePolicy",
    );
    finds(
        &with(|crd| _ = spec(crd).insert("new".into(), json!({}))),
        "crds",
        Verdict::Warning,
        "know spec.new",
    );
    finds(
        &with(|crd| crd["status"] = json!({"storedVersions": ["v2"]})),
        "crds",
        Verdict::Problem,
        "version v2",
    );
    finds(
        &with(|crd| *crd = json!({})),
        "crds",
        Verdict::Problem,
        "nvidiadrivers.nvidia.com is not installed",
    );
}

#[test]
fn without_a_dry_run_pod_security_goes_by_the_label() {
    for (level, verdict) in
        [("privileged", Verdict::Ok), ("baseline", Verdict::Problem), ("", Verdict::Unchecked)]
    {
        let namespace = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": level}}});
        let dry_run = DryRun::NotMade("you may not".into());
        finds(
            &Survey { namespace_object: Ok(Some(namespace)), dry_run, ..healthy() },
            "podSecurity",
            verdict,
            "",
        );
    }
}
