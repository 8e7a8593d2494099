//! What the chart renders from its values. These tests need helm alone.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::{Tools, chart_folder, parse_yaml, read_yaml, workspace_root};
use serde_json::{Value, json};

const DIGEST: &str = "sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

fn helm(args: &[&str], values: &Value) -> Result<String> {
    helm_with(&chart_folder(), args, values)
}

fn helm_with(chart: &Path, args: &[&str], values: &Value) -> Result<String> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, values.to_string())?;
    let mut helm = Command::new(Tools::find()?.path("helm"));
    helm.env("KUBECONFIG", "/dev/null").args(args).arg("release").arg(chart);
    let output = helm.args(["--namespace=gpu-operator", "--values"]).arg(file.path()).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

pub(crate) fn notes(values: Value) -> Result<String> {
    let output = helm(&["install", "--dry-run=client"], &values)?;
    Ok(output.split_once("\nNOTES:").context("there are no notes")?.1.into())
}

pub(crate) struct Manifests(Vec<Value>);

impl Manifests {
    pub(crate) fn render(values: Value) -> Result<Self> {
        parse_yaml(&helm(&["template"], &values)?).map(Self)
    }

    pub(crate) fn first(&self, kind: &str) -> &Value {
        self.0.iter().find(|object| object["kind"] == kind).unwrap_or(&Value::Null)
    }

    pub(crate) fn named(&self, kind: &str, name: &Value) -> &Value {
        let is_it = |object: &&Value| object["kind"] == kind && object["metadata"]["name"] == *name;
        self.0.iter().find(is_it).unwrap_or(&Value::Null)
    }

    pub(crate) fn operator(&self) -> &Value {
        &self.first("Deployment")["spec"]["template"]["spec"]["containers"][0]
    }

    pub(crate) fn variable(&self, name: &str) -> Vec<&Value> {
        let env = self.operator()["env"].as_array().into_iter().flatten();
        env.filter(|variable| variable["name"] == name).map(|variable| &variable["value"]).collect()
    }
}

/// The driver as an NVIDIADriver and as a ClusterPolicy describe it.
fn both_forms(mut driver: Value) -> Result<[Value; 2]> {
    let delegated = Manifests::render(json!({"driver": driver}))?.first("NVIDIADriver")["spec"].clone();
    driver["nvidiaDriverCRD"] = json!({"enabled": false});
    let own = Manifests::render(json!({"driver": driver}))?;
    ensure!(own.first("NVIDIADriver").is_null());
    Ok([delegated, own.first("ClusterPolicy")["spec"]["driver"].clone()])
}

/// A value for every field of the upgrade policy that NVIDIA's chart lacks.
pub(crate) fn policy_additions() -> Value {
    json!({
        "restartTimeoutSeconds": 0, "paused": false,
        "validation": {
            "podSelector": "!skip", "timeoutSeconds": 0, "gpuCount": false, "unhealthyConditions": ["GpuXidError"],
            "tests": [{
                "name": "burn-in", "image": "registry.example/burn-in:1", "command": ["burn"], "args": ["60"],
                "env": [{"name": "A", "value": "b"}], "resources": {"limits": {"memory": "8Gi"}}, "timeoutSeconds": 0,
            }],
        },
        "whileUpgrading": {"labels": {"example.com/managed": "false"}, "annotations": {"example.com/why": "driver"}},
        "windows": [{"days": ["Sat"], "start": "22:00", "end": "06:00", "timeZone": "Europe/Berlin"}],
        "canary": {"nodes": "10%", "soakSeconds": 2_000_000, "manual": false}, "maxFailedNodes": 0,
        "onFailure": "Rollback", "prePull": true, "order": "IdleFirst", "waitForIdleSeconds": 60,
        "jobs": {"labels": ["example.com/run"]}, "together": {"key": "nvidia.com/gpu.clique"},
        "topology": {"key": "rack", "maxUnavailable": 1}, "drainOnRestart": true,
    })
}

#[test]
fn the_defaults_delegate_to_one_default_driver_and_ignore_nothing() -> Result<()> {
    let manifests = Manifests::render(json!({}))?;
    let policy = &manifests.first("ClusterPolicy")["spec"];
    assert_eq!(policy["driver"]["useNvidiaDriverCRD"], true);
    assert_eq!(policy["operator"]["use_ocp_driver_toolkit"], false);
    assert_eq!(manifests.first("NVIDIADriver")["spec"]["default"], true);
    assert_eq!(manifests.variable("DRIVER_MANAGER_IMAGE"), [&manifests.operator()["image"]]);
    for kind in ["GPUCluster", "PodDisruptionBudget", "ServiceMonitor", "PrometheusRule", "ConfigMap"] {
        assert!(manifests.first(kind).is_null(), "{kind} is optional");
    }
    assert!(!notes(json!({}))?.contains("not acted on"));
    Ok(())
}

#[test]
fn a_default_version_goes_to_the_operator_and_not_into_a_resource() -> Result<()> {
    let manifests = Manifests::render(json!({"gds": {"enabled": true}}))?;
    let spec = &manifests.first("NVIDIADriver")["spec"];
    for unset in [&spec["version"], &spec["gds"]["version"], &spec["upgradePolicy"]["maxParallelUpgrades"]] {
        assert!(unset.is_null(), "{spec}");
    }
    assert_eq!(manifests.variable("DEFAULT_DRIVER_IMAGE"), ["nvcr.io/nvidia/driver:595.91.07"]);
    let off = Manifests::render(json!({"driver": {"upgradePolicy": {"together": {"key": ""}}}}))?;
    assert_eq!(off.first("NVIDIADriver")["spec"]["upgradePolicy"]["together"]["key"], "");
    Ok(())
}

#[test]
fn false_zero_numbers_and_negated_selectors_arrive_as_meant() -> Result<()> {
    let forms = both_forms(json!({
        "version": 580, "imagePullPolicy": "Always", "osTag": "rhel9", "startupTaint": "example.com/no-driver",
        "env": [{"name": "FLAG", "value": false}, {"name": "SIZE", "value": 20_000_000}],
        "licensingConfig": {"secretName": "licence", "nlsEnabled": false},
        "startupProbe": {"initialDelaySeconds": 0},
        "upgradePolicy": {
            "autoUpgrade": false, "maxUnavailable": 0, "maxParallelUpgrades": 0,
            "waitForCompletion": {"podSelector": "!batch"}, "drain": {"podSelector": "!keep,a in (b)"},
            "gpuPodDeletion": {"timeoutSeconds": 0, "podSelector": "!cpu"},
        },
    }))?;
    for driver in forms {
        assert_eq!(driver["version"], "580");
        assert_eq!(driver["imagePullPolicy"], "Always");
        assert_eq!([&driver["osTag"], &driver["startupTaint"]], ["rhel9", "example.com/no-driver"]);
        assert_eq!([&driver["env"][0]["value"], &driver["env"][1]["value"]], ["false", "20000000"]);
        assert_eq!(driver["licensingConfig"], json!({"secretName": "licence", "nlsEnabled": false}));
        assert_eq!(driver["startupProbe"]["initialDelaySeconds"], 0);
        let policy = &driver["upgradePolicy"];
        assert_eq!(policy["autoUpgrade"], false);
        assert_eq!([&policy["maxUnavailable"], &policy["maxParallelUpgrades"]], [0, 0]);
        assert_eq!(policy["waitForCompletion"]["podSelector"], "!batch");
        assert_eq!(policy["drain"]["podSelector"], "!keep,a in (b)");
        let deletion =
            json!({"timeoutSeconds": 0, "podSelector": "!cpu", "force": false, "deleteEmptyDir": false});
        assert_eq!(policy["podDeletion"], deletion);
        assert!(policy["gpuPodDeletion"].is_null());
    }
    Ok(())
}

#[test]
fn the_whole_upgrade_policy_reaches_both_kinds() -> Result<()> {
    for driver in both_forms(json!({"upgradePolicy": policy_additions()}))? {
        for (field, value) in policy_additions().as_object().into_iter().flatten() {
            assert_eq!(driver["upgradePolicy"][field], *value, "{field}");
        }
    }
    Ok(())
}

#[test]
fn each_kind_gets_its_own_names_for_configuration_sources() -> Result<()> {
    let [delegated, own] = both_forms(json!({
        "repoConfig": {"configMapName": "repos"}, "virtualTopology": {"config": "topology"},
        "licensingConfig": {"configMapName": "licence"},
    }))?;
    let names = ["repos", "topology", "licence"];
    assert_eq!(
        ["repoConfig", "virtualTopologyConfig", "licensingConfig"].map(|key| &delegated[key]["name"]),
        names
    );
    let own_names = [
        &own["repoConfig"]["configMapName"],
        &own["virtualTopology"]["config"],
        &own["licensingConfig"]["configMapName"],
    ];
    assert_eq!(own_names, names);
    Ok(())
}

#[test]
fn placement_reaches_the_nvidia_driver() -> Result<()> {
    let manifests = Manifests::render(json!({
        "driver": {"nvidiaDriverCRD": {"nodeSelector": {"gpu": true, "role": ""}}},
        "daemonsets": {"priorityClassName": "high", "labels": {"team": "ml"}},
    }))?;
    let driver = &manifests.first("NVIDIADriver")["spec"];
    assert_eq!(driver["nodeSelector"], json!({"gpu": "true", "role": ""}));
    assert_eq!(driver["default"], false, "a default driver may not have a selector");
    assert_eq!(driver["priorityClassName"], "high");
    assert_eq!(driver["labels"], json!({"team": "ml"}));
    assert_eq!(manifests.first("ClusterPolicy")["spec"]["daemonsets"]["labels"], json!({"team": "ml"}));
    Ok(())
}

#[test]
fn images_take_digests_and_the_managers_stays_out_of_the_resources() -> Result<()> {
    let manifests = Manifests::render(json!({
        "operator": {"repository": "registry.example:5000/ops", "version": DIGEST, "imagePullSecrets": ["a", "b"]},
        "driver": {"manager": {"repository": "registry.example", "image": "other-manager", "version": DIGEST}},
    }))?;
    assert_eq!(
        manifests.operator()["image"],
        format!("registry.example:5000/ops/gpu-driver-operator@{DIGEST}")
    );
    assert_eq!(
        manifests.variable("DRIVER_MANAGER_IMAGE"),
        [&json!(format!("registry.example/other-manager@{DIGEST}"))]
    );
    assert_eq!(manifests.variable("DRIVER_MANAGER_PULL_SECRETS"), ["a,b"]);
    for kind in ["NVIDIADriver", "ClusterPolicy"] {
        assert!(!manifests.first(kind).to_string().contains("other-manager"));
    }

    let env = json!([{"name": "DRIVER_MANAGER_IMAGE", "value": "mine"}]);
    let manifests =
        Manifests::render(json!({"operator": {"image": "registry.example/whole:v1", "env": env}}))?;
    assert_eq!(manifests.operator()["image"], "registry.example/whole:v1");
    assert_eq!(manifests.variable("DRIVER_MANAGER_IMAGE"), ["mine"]);
    Ok(())
}

#[test]
fn nvidias_operator_image_and_unknown_components_are_set_aside_with_a_note() -> Result<()> {
    let values = json!({
        "operator": {"repository": "nvcr.io/nvidia", "image": "gpu-operator", "version": "v26.7.0"},
        "kataManager": {"enabled": true}, "driver": {"useOpenKernelModules": true},
    });
    let image = Manifests::render(values.clone())?.operator()["image"].clone();
    assert_eq!(image, concat!("gpu-driver-operator:", env!("CARGO_PKG_VERSION")));
    let notes = notes(values)?;
    assert!(notes.contains("name NVIDIA's operator"), "{notes}");
    assert!(notes.contains("not acted on:\n  - driver.useOpenKernelModules\n  - kataManager"), "{notes}");
    Ok(())
}

#[test]
fn empty_and_quoted_values_are_taken_as_by_nvidias_chart() -> Result<()> {
    let manifests = Manifests::render(json!({
        "nameOverride": null, "gds": {"resources": null},
        "daemonsets": {"updateStrategy": null, "rollingUpdate": null},
        "driver": {"kernelModuleType": "", "rdma": null, "upgradePolicy": {"maxUnavailable": "2"}},
    }))?;
    let driver = &manifests.first("NVIDIADriver")["spec"];
    assert_eq!(driver["upgradePolicy"]["maxUnavailable"], 2);
    assert!(driver["kernelModuleType"].is_null());
    Ok(())
}

#[test]
fn switches_and_numbers_in_quotes_mean_the_same() -> Result<()> {
    let plain = json!({
        "operator": {"upgradeCRD": false, "replicas": 2}, "keepResources": false, "platform": {"openshift": false},
        "gpuCluster": {"deployCR": false}, "psa": {"enabled": false}, "gds": {"enabled": false}, "toolkit": {"enabled": true},
        "driver": {"usePrecompiled": false, "startupProbe": {"periodSeconds": 5}, "upgradePolicy": {"drain": {"enable": false}}},
    });
    for (key, value) in [
        ("enabled", json!(false)),
        ("nvidiaDriverCRD", json!({"enabled": false})),
        ("hostNetwork", json!(true)),
    ] {
        let mut values = plain.clone();
        values["driver"][key] = value;
        let quoted = in_quotes(&values);
        assert_eq!(helm(&["template"], &quoted)?, helm(&["template"], &values)?, "{quoted}");
    }
    Ok(())
}

fn in_quotes(value: &Value) -> Value {
    match value {
        Value::Object(members) => members.iter().map(|(key, value)| (key, in_quotes(value))).collect(),
        Value::Bool(_) | Value::Number(_) => value.to_string().into(),
        _ => value.clone(),
    }
}

#[test]
fn no_value_for_nvidias_chart_makes_our_pods_ask_for_an_image_that_was_not_pushed() -> Result<()> {
    let version = env!("CARGO_PKG_VERSION");
    for (mut operator, tag) in [
        (json!({"image": "gpu-operator"}), version),
        (json!({"version": "v24.9.2"}), version),
        (json!({"image": "nvidia/gpu-operator", "version": "main-latest"}), version),
        (json!({"image": "gpu-operator", "version": DIGEST}), version),
        (json!({"image": "gpu-operator", "version": "nightly"}), "nightly"),
    ] {
        operator["repository"] = "mirror.example".into();
        let values = json!({"operator": operator, "driver": {"manager": {"repository": "mirror.example"}}});
        let manifests = Manifests::render(values)?;
        let pushed = json!(format!("mirror.example/gpu-driver-operator:{tag}"));
        assert_eq!(manifests.operator()["image"], pushed);
        assert_eq!(
            ["VALIDATOR_IMAGE", "DRIVER_MANAGER_IMAGE"].map(|name| manifests.variable(name)),
            [[&pushed]; 2]
        );
    }
    Ok(())
}

#[test]
fn a_new_driver_version_leaves_the_operators_pod_alone() -> Result<()> {
    let deployment = |values| anyhow::Ok(Manifests::render(values)?.first("Deployment").clone());
    assert_eq!(
        deployment(json!({"driver": {"version": 570.144}, "gds": {"version": "2"}}))?,
        deployment(json!({}))?
    );
    Ok(())
}

#[test]
fn openshifts_prometheus_may_find_its_targets() -> Result<()> {
    let name = json!("gpu-driver-operator-prometheus");
    let manifests =
        Manifests(parse_yaml(&helm(&["template", "--api-versions=security.openshift.io/v1"], &json!({}))?)?);
    assert_eq!(manifests.named("RoleBinding", &name)["subjects"][0]["name"], "prometheus-k8s");
    assert_eq!(
        manifests.named("Role", &name)["rules"][0]["resources"],
        json!(["services", "endpoints", "pods"])
    );
    assert!(Manifests::render(json!({}))?.named("Role", &name).is_null());
    Ok(())
}

mod real_programs {
    use super::*;

    /// Each file that has one of `values` null, empty or in quotes.
    fn with_one_changed(values: &Value) -> Vec<Value> {
        let Some(members) = values.as_object().filter(|members| !members.is_empty()) else {
            let empty = match values {
                Value::Array(_) => json!({}),
                Value::Object(_) => json!([]),
                _ => json!(""),
            };
            return [Value::Null, empty, in_quotes(values)].into_iter().filter(|it| it != values).collect();
        };
        let below = members
            .iter()
            .flat_map(|(key, value)| with_one_changed(value).into_iter().map(move |it| json!({key: it})));
        below.collect()
    }

    #[test]
    #[ignore = "needs NVIDIA's chart"]
    fn whatever_nvidias_chart_takes_ours_takes() -> Result<()> {
        let source = std::env::var_os("NVIDIA_OPERATOR_SOURCE").context("set NVIDIA_OPERATOR_SOURCE")?;
        let theirs = Path::new(&source).join("deployments/gpu-operator");
        let mut defaults = read_yaml(theirs.join("values.yaml"))?.remove(0);
        defaults.as_object_mut().context("no values")?.remove("node-feature-discovery");
        let mut refused = Vec::new();
        for values in with_one_changed(&defaults) {
            if let Err(error) = helm(&["template"], &values)
                && helm_with(&theirs, &["template"], &values).is_ok()
            {
                refused.push(format!("{values}: {error}"));
            }
        }
        ensure!(refused.is_empty(), "{}", refused.join("\n"));
        Ok(())
    }
}

#[test]
fn the_quota_names_every_priority_class_in_use_and_can_be_left_out() -> Result<()> {
    let manifests = Manifests::render(json!({"daemonsets": {"priorityClassName": "high"}}))?;
    let scope = &manifests.first("ResourceQuota")["spec"]["scopeSelector"]["matchExpressions"][0];
    assert_eq!(scope["values"], json!(["system-node-critical", "system-cluster-critical", "high"]));
    assert!(
        Manifests::render(json!({"resourceQuota": {"enabled": false}}))?.first("ResourceQuota").is_null()
    );
    Ok(())
}

#[test]
fn bad_values_are_refused_by_name() {
    let own_driver = json!({"nvidiaDriverCRD": {"enabled": false}});
    for (values, named) in [
        (json!({"driver": {"version": 580.1}}), "version"),
        (json!({"driver": {"upgradePolicy": {"maxUnavailable": "abc"}}}), "maxUnavailable"),
        (json!({"driver": {"upgradePolicy": {"canary": {"node": 1}}}}), "node"),
        (json!({"uninstall": {"gpuPods": "Evict"}}), "gpuPods"),
        (json!({"keepResources": true, "operator": {"cleanupCRD": true}}), "keepResources"),
        (
            json!({"clusterPolicy": {"deployCR": false}, "gpuCluster": {"deployCR": true}, "driver": own_driver}),
            "driver.nvidiaDriverCRD.enabled",
        ),
    ] {
        let error = helm(&["template"], &values).unwrap_err().to_string();
        assert!(error.contains(named), "{values}: {error}");
    }
}

#[test]
fn uninstall_options_reach_the_hook_and_the_resources() -> Result<()> {
    let render = |mut values: Value| {
        values["operator"]["upgradeCRD"] = false.into();
        values["uninstall"]["hook"] = true.into();
        let manifests = Manifests::render(values)?;
        let args = &manifests.first("Job")["spec"]["template"]["spec"]["containers"][0]["args"];
        let kept = ["ClusterPolicy", "NVIDIADriver"].map(|kind| {
            manifests.first(kind)["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"
        });
        let args: Vec<String> = serde_json::from_value(args.clone())?;
        let image = &manifests.first("Job")["spec"]["template"]["spec"]["containers"][0]["image"];
        assert_eq!(args[2].strip_prefix("--image="), image.as_str());
        anyhow::Ok((args[3..].join(" "), kept))
    };
    let refuse = "--gpu-pods=refuse --resource=nvidiadriver/default --resource=clusterpolicy/cluster-policy";
    let keep_labels = "--keep-shared-labels";
    let extra = |name, annotations| json!({"apiVersion": "nvidia.com/v1alpha1", "kind": "NVIDIADriver", "metadata": {"name": name, "annotations": annotations}});
    let extras = [extra("goes", json!({})), extra("stays", json!({"helm.sh/resource-policy": "keep"}))];
    let no_resources = json!({"clusterPolicy": {"deployCR": false}, "driver": {"nvidiaDriverCRD": {"deployDefaultCR": false}}});
    for (values, args, is_kept) in [
        (json!({}), refuse.to_owned(), false),
        (json!({"uninstall": {"gpuPods": "Drain"}}), refuse.replace("refuse", "drain"), false),
        (json!({"extraObjects": extras}), format!("{refuse} --resource=nvidiadriver/goes"), false),
        (json!({"operator": {"keepSharedLabels": true}}), format!("{keep_labels} {refuse}"), false),
        (json!({"keepResources": true}), keep_labels.into(), true),
        (json!({"operator": {"cleanupCRD": true}}), "--delete-crds --gpu-pods=refuse".into(), true),
        (no_resources, String::new(), false),
    ] {
        assert_eq!(render(values.clone())?, (args, [is_kept; 2]), "{values}");
    }
    Ok(())
}

#[test]
fn argo_cd_gets_hooks_that_it_may_run_on_every_sync_and_removes_the_resources_first() -> Result<()> {
    for (values, option) in [
        (json!({"gpuCluster": {"deployCR": true}}), json!("Delete=confirm")),
        (json!({"uninstall": {"gpuPods": "Drain"}}), Value::Null),
        (json!({"keepResources": true}), json!("Delete=false")),
    ] {
        for object in Manifests::render(values)?.0 {
            let annotation = |key: &str| &object["metadata"]["annotations"][key];
            // One of these anywhere would turn all of Helm's hooks off.
            assert!(annotation("argocd.argoproj.io/hook").is_null(), "{object}");
            if !annotation("helm.sh/hook").is_null() {
                assert_eq!(object["metadata"]["name"], "gpu-driver-operator-apply-crds");
                assert_eq!(annotation("helm.sh/hook-delete-policy"), "before-hook-creation,hook-succeeded");
            }
            let is_resource = object["apiVersion"].as_str().is_some_and(|it| it.starts_with("nvidia.com/"));
            let removal =
                ["sync-wave", "sync-options"].map(|key| annotation(&format!("argocd.argoproj.io/{key}")));
            let expected =
                if is_resource { [json!("1"), option.clone()] } else { [Value::Null, Value::Null] };
            assert_eq!(removal, expected.each_ref(), "{object}");
        }
    }
    Ok(())
}

#[test]
fn the_examples_for_argo_cd_and_flux_have_values_that_the_chart_acts_on() -> Result<()> {
    for (file, kind, pointer) in [
        ("argocd.yaml", "Application", "/spec/source/helm/valuesObject"),
        ("flux.yaml", "HelmRelease", "/spec/values"),
    ] {
        let example = Manifests(read_yaml(workspace_root().join("docs/examples").join(file))?);
        let notes = notes(example.first(kind).pointer(pointer).context("there are no values")?.clone())?;
        ensure!(!notes.contains("not acted on") && notes.contains("registry.example.com/gpu/"), "{notes}");
    }
    Ok(())
}

#[test]
fn optional_objects_render() -> Result<()> {
    let on = json!({"enabled": true});
    let manifests = Manifests::render(json!({
        "platform": {"openshift": true}, "gpuCluster": {"deployCR": true}, "hostPaths": {"rootFS": "/host"},
        "operator": {"metrics": {"serviceMonitor": on, "prometheusRule": on, "dashboard": on}},
        "extraObjects": [
            {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "{{ .Release.Name }}-a"}},
            "apiVersion: v1\nkind: LimitRange\nmetadata:\n  name: {{ .Release.Name }}-b\n  labels: {{ include \"gpu-operator.labels\" . | nindent 4 }}",
        ],
    }))?;
    assert_eq!(manifests.first("GPUCluster")["spec"]["hostPaths"]["rootFS"], "/host");
    assert_eq!(manifests.first("SecurityContextConstraints")["runAsUser"]["type"], "MustRunAsRange");
    assert!(
        manifests.first("Deployment")["spec"]["template"]["spec"]["securityContext"]["runAsUser"].is_null()
    );
    assert_eq!(
        ["Secret", "LimitRange"].map(|kind| &manifests.first(kind)["metadata"]["name"]),
        ["release-a", "release-b"]
    );

    let port = &manifests.first("Service")["spec"]["ports"][0]["name"];
    assert_eq!(manifests.first("ServiceMonitor")["spec"]["endpoints"][0]["port"], *port);
    assert!(
        manifests.first("PrometheusRule").to_string().contains("GPU driver {{ $labels.driver }} has halted")
    );
    let dashboard =
        manifests.first("ConfigMap")["data"]["gpu-drivers.json"].as_str().context("no dashboard")?;
    assert_eq!(serde_json::from_str::<Value>(dashboard)?["title"], "GPU drivers");
    Ok(())
}
