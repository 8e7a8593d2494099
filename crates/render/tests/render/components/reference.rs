//! Our objects against those that NVIDIA's operator made from the same resources.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use gpu_driver_lab::{read_yaml, workspace_root};
use gpu_driver_model::Labels;
use gpu_driver_render::Site;
use gpu_driver_render::components::{Runtime, has_same_settings};
use serde_json::{Map, Value, from_value, json};

use super::fixture::{Case, env, title};

/// What the API server fills in, by the name of the field.
const DEFAULTS: &str = r#"{
    "type": [""], "apiVersion": ["v1"], "defaultMode": [420], "resources": [{}], "securityContext": [{}], "metadata": [{}],
    "terminationMessagePath": ["/dev/termination-log"], "terminationMessagePolicy": ["File"], "restartPolicy": ["Always"],
    "terminationGracePeriodSeconds": [30], "dnsPolicy": ["ClusterFirst"], "schedulerName": ["default-scheduler"],
    "revisionHistoryLimit": [10], "successThreshold": [1], "scheme": ["HTTP"], "sessionAffinity": ["None"],
    "externalTrafficPolicy": ["Cluster"], "progressDeadlineSeconds": [600], "matchPolicy": ["Equivalent"],
    "namespaceSelector": [{}], "objectSelector": [{}], "scope": ["*"],
    "strategy": [{"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "25%", "maxSurge": "25%"}}]
}"#;

/// The differences that are meant, each with its reason.
const LIST: &str = "crates/render/tests/render/components/differences.txt";

fn folder() -> PathBuf {
    std::env::var_os("GPU_DRIVER_REFERENCE").expect("GPU_DRIVER_REFERENCE is not set").into()
}

/// Each recorded case, with the objects that NVIDIA's operator made of it.
fn cases() -> Vec<(Case, BTreeMap<String, Value>)> {
    let read = |file: std::io::Result<std::fs::DirEntry>| {
        let recorded: Value = serde_json::from_slice(&std::fs::read(file.unwrap().path()).unwrap()).unwrap();
        let mut case = Case::new(recorded["resources"][0].clone());
        case.site = Site::from_environment("gpu-operator", |name| match name {
            "VALIDATOR_IMAGE" => "registry.example/ours:v1".into(),
            "DRIVER_MANAGER_IMAGE" => "registry.example/ours:v1".into(),
            _ => recorded["operatorEnv"][name].as_str().unwrap_or_default().into(),
        });
        case.site.has_admission_policies = true;
        case.platform.has_service_monitors = recorded["serviceMonitorCRD"] == true;
        let runtime = recorded["nodes"][0]["containerRuntimeVersion"].as_str().unwrap();
        case.platform.runtimes = vec![Runtime::of(runtime, "v1.34.0", &Labels::default()).unwrap()];
        for (name, data) in recorded["configMaps"].as_object().unwrap() {
            case = case.with_config_map(name, data.clone());
        }
        let objects = ["daemonSets", "objects"].into_iter().flat_map(|key| recorded[key].as_array().unwrap());
        let objects = objects.filter(|object| !title(object).contains("nvidia-vgpu-manager"));
        (case, objects.map(|object| (title(object), object.clone())).collect())
    };
    let files =
        ["stack", "sandbox"].into_iter().flat_map(|name| std::fs::read_dir(folder().join(name)).unwrap());
    let cases: Vec<_> = files.map(read).collect();
    assert_eq!(cases.len(), 10);
    cases
}

/// The object in the shape that the list's paths describe.
fn outline(object: &Value) -> Value {
    let mut fields = object.as_object().unwrap().clone();
    let lift = |fields: &mut Map<String, Value>, key: &str| {
        if let Some(Value::Object(inner)) = fields.remove(key) {
            fields.extend(inner);
        }
    };
    lift(&mut fields, "metadata");
    lift(&mut fields, "spec");
    if let Some(mut template) = fields.remove("template") {
        for key in ["labels", "annotations"] {
            fields.insert(format!("pod {key}"), template["metadata"][key].take());
        }
        let names = |list: &Value| {
            list.as_array().into_iter().flatten().map(|it| it["name"].clone()).collect::<Vec<_>>()
        };
        fields.insert(
            "order".into(),
            json!([names(&template["spec"]["initContainers"]), names(&template["spec"]["containers"])]),
        );
        fields.extend(template["spec"].as_object().unwrap().clone());
        // The API server's copy of `serviceAccountName`.
        fields.remove("serviceAccount");
    }
    fields.into()
}

/// A map, or a list whose items can be told apart, by key.
fn members(field: &str, value: &Value) -> Option<BTreeMap<String, Value>> {
    let key = |item: &Value| match field {
        "volumeMounts" => item["mountPath"].as_str().map(String::from),
        "rules" => item["resources"][0].as_str().map(String::from),
        _ => item["name"].as_str().map(String::from),
    };
    match value {
        Value::Object(members) => Some(members.clone().into_iter().collect()),
        Value::Array(items) => Some(
            items
                .iter()
                .enumerate()
                .map(|(index, it)| (key(it).unwrap_or(index.to_string()), it.clone()))
                .collect(),
        ),
        Value::Null
            if ["labels", "annotations", "pod annotations", "env", "volumes", "volumeMounts"]
                .contains(&field) =>
        {
            Some(BTreeMap::new())
        }
        _ => None,
    }
}

fn differences(path: &[&str], theirs: &Value, ours: &Value, defaults: &Value, found: &mut Vec<String>) {
    let field = path.last().copied().unwrap_or_default();
    let is_default = ours.is_null() && defaults[field].as_array().is_some_and(|all| all.contains(theirs));
    if theirs == ours || is_default {
        return;
    }
    match (members(field, theirs), members(field, ours)) {
        (Some(theirs), Some(ours)) if !["command", "args", "verbs"].contains(&field) => {
            for key in theirs.keys().chain(ours.keys()).collect::<BTreeSet<_>>() {
                let [theirs, ours] = [&theirs, &ours].map(|all| all.get(key).unwrap_or(&Value::Null));
                differences(&[path, &[key.as_str()]].concat(), theirs, ours, defaults, found);
            }
        }
        _ => found.push(path.join(" > ")),
    }
}

/// One row of the list: objects, and the paths at which they differ.
struct Row {
    objects: Vec<String>,
    paths: Vec<String>,
}

fn listed() -> Vec<Row> {
    let list = std::fs::read_to_string(workspace_root().join(LIST)).unwrap();
    let quoted = |cell: &str| cell.split('`').skip(1).step_by(2).map(String::from).collect::<Vec<_>>();
    let rows = list.lines().filter(|line| line.starts_with("| `"));
    let rows = rows.map(|line| line.split('|').collect::<Vec<_>>());
    rows.map(|cells| Row { objects: quoted(cells[1]), paths: quoted(cells[2]) }).collect()
}

/// Whether `text` is `pattern`, in which `*` is any text within one step of a path.
fn matches(pattern: &str, text: &str) -> bool {
    match pattern.split_once('*') {
        None => pattern == text,
        Some((start, rest)) => text.strip_prefix(start).is_some_and(|text| {
            (0..=text.find(" > ").unwrap_or(text.len())).any(|taken| matches(rest, &text[taken..]))
        }),
    }
}

#[test]
#[ignore = "needs GPU_DRIVER_REFERENCE"]
fn the_list_has_every_difference_and_no_other() {
    let defaults = serde_json::from_str(DEFAULTS).unwrap();
    let mut found = BTreeSet::new();
    for (case, theirs) in cases() {
        let ours = case.objects();
        for name in theirs.keys().chain(ours.keys()) {
            let mut paths = Vec::new();
            match (theirs.get(name), ours.get(name)) {
                (Some(theirs), Some(ours)) => {
                    differences(&[], &outline(theirs), &outline(ours), &defaults, &mut paths)
                }
                (Some(_), None) => paths.push("left out".into()),
                _ => paths.push("added".into()),
            }
            found.extend(paths.into_iter().map(|path| (name.clone(), path)));
        }
    }

    let rows = listed();
    let is_in = |objects: &[String], paths: &[String], (object, path): &(String, String)| {
        objects.iter().any(|it| matches(it, object)) && paths.iter().any(|it| matches(it, path))
    };
    let unlisted = found.iter().filter(|it| !rows.iter().any(|row| is_in(&row.objects, &row.paths, it)));
    let unlisted: Vec<_> = unlisted.map(|(object, path)| format!("{object}: {path}")).collect();
    assert!(unlisted.is_empty(), "{LIST} does not list {unlisted:#?}");

    let occurs = |objects: &[String], paths: &[String]| found.iter().any(|it| is_in(objects, paths, it));
    let mut stale: Vec<&[String]> = Vec::new();
    for row in &rows {
        stale.extend(row.objects.chunks(1).filter(|object| !occurs(object, &row.paths)));
        stale.extend(row.paths.chunks(1).filter(|path| !occurs(&row.objects, path)));
    }
    assert!(stale.is_empty(), "{LIST} lists differences that are gone: {stale:#?}");
}

/// The workloads whose pods could not stay if the case were as given.
fn replaced(case: &Case, theirs: &BTreeMap<String, Value>) -> Vec<String> {
    let template = |object: &Value| from_value(object["spec"]["template"].clone()).unwrap();
    let workloads = case.objects().into_iter().filter(|(_, object)| object["spec"]["template"].is_object());
    workloads
        .filter(|(name, ours)| !has_same_settings(&template(&theirs[name]), &template(ours)))
        .map(|(name, _)| name)
        .collect()
}

#[test]
#[ignore = "needs GPU_DRIVER_REFERENCE"]
fn nvidias_pods_stay_unless_their_settings_changed() {
    for (case, theirs) in cases() {
        assert_eq!(replaced(&case, &theirs), [""; 0]);
        let relabelled = case
            .with("daemonsets.labels", json!({"helm.sh/chart": "ours"}))
            .with("validator.version", json!("v2"));
        assert_eq!(replaced(&relabelled, &theirs), [""; 0]);
        if case.platform.runtimes != [Runtime::CriO] {
            assert_eq!(replaced(&case.on(&[Runtime::Rke2]), &theirs), [""; 0]);
        }

        let is_policy = case.resource["kind"] == "ClusterPolicy";
        let exporter =
            if is_policy { "DaemonSet nvidia-dcgm-exporter" } else { "DaemonSet nvidia-dcgm-exporter-dra" };
        for (field, value) in [
            ("version", json!("v2")),
            ("env", env("OTHER", "1")),
            ("args", json!(["-d"])),
            ("resources", json!({"limits": {"cpu": "3"}})),
            ("config", json!({"name": "other"})),
            ("hpcJobMapping", json!({"enabled": true, "directory": "/jobs"})),
        ] {
            let changed = case
                .with(&format!("dcgmExporter.{field}"), value)
                .with_config_map("other", json!({"dcgm-metrics.csv": ""}));
            assert_eq!(replaced(&changed, &theirs), [exporter], "{field}");
        }
        let (field, value, workload) = match is_policy {
            true => ("toolkit.args", json!(["--debug"]), "DaemonSet nvidia-container-toolkit-daemonset"),
            false => (
                "draDriver.computeDomains.controller.env",
                env("A", "b"),
                "Deployment nvidia-dra-driver-controller",
            ),
        };
        assert_eq!(replaced(&case.with(field, value), &theirs), [workload]);
    }
}

#[test]
#[ignore = "needs GPU_DRIVER_REFERENCE"]
fn of_nvidias_defaults_only_the_validators_image_is_not_acted_on() {
    let defaults = cases().into_iter().filter(|(case, _)| case.site.config_maps.is_empty());
    for (case, _) in defaults {
        let notes = case.stack().not_acted_on;
        assert_eq!(notes.len(), usize::from(case.resource["kind"] == "ClusterPolicy"), "{notes:?}");
        assert!(notes.iter().all(|note| note.starts_with("spec.validator names an image")), "{notes:?}");
    }
}

#[test]
#[ignore = "needs GPU_DRIVER_REFERENCE"]
fn the_crds_of_compute_domains_accept_what_nvidias_do() {
    for ours in gpu_driver_api::compute_domain_crds() {
        let mut theirs =
            read_yaml(folder().join(format!("compute-domains/{}.yaml", ours.spec.names.plural))).unwrap();
        // The copy in NVIDIA's operator is behind the DRA driver's own in this, and in nothing else.
        if let Some(spec) = theirs[0].pointer_mut("/spec/versions/0/schema/openAPIV3Schema/properties/spec") {
            spec["required"] = json!(["channel"]);
            spec["properties"]["numNodes"] = json!({"type": "integer", "default": 0, "minimum": 0.0});
        }
        let mut found = Vec::new();
        differences(&[], &theirs[0]["spec"], &json!(ours.spec), &Value::Null, &mut found);
        // Our own words, and what the API server knows by itself.
        let harmless = ["description", "message", "listKind", "apiVersion", "kind", "metadata"];
        found.retain(|path| !harmless.contains(&path.rsplit(" > ").next().unwrap()));
        assert_eq!(found, [""; 0]);
    }
}

mod real_programs {
    use super::*;

    #[test]
    #[ignore = "needs NVIDIA_OPERATOR_SOURCE"]
    fn the_default_vgpu_layouts_are_nvidias() {
        let source = PathBuf::from(
            std::env::var_os("NVIDIA_OPERATOR_SOURCE").expect("NVIDIA_OPERATOR_SOURCE is not set"),
        );
        let theirs =
            read_yaml(source.join("assets/state-vgpu-device-manager/0500_configmap.yaml")).unwrap().remove(0);
        let ours = &Case::for_machines("kubevirt").objects()["ConfigMap default-vgpu-devices-config"];
        let [theirs, ours] = [&theirs, ours].map(|config_map| {
            let mut file = gpu_driver_lab::parse_yaml(config_map["data"]["config.yaml"].as_str().unwrap())
                .unwrap()
                .remove(0);
            file["vgpu-configs"]["default"].as_array_mut().unwrap().sort_by_key(Value::to_string);
            file
        });
        let mut found = Vec::new();
        differences(&[], &theirs, &ours, &Value::Null, &mut found);
        assert_eq!(found, [""; 0]);
    }
}
