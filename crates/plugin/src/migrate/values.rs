//! The values with which a chart takes the resources over as they are.
//!
//! They start from the user's own. Whatever goes into a resource or a ConfigMap is then read from the cluster, which
//! has the defaults of the chart that made it, and every edit since.

pub(super) mod resources;

use gpu_driver_decide::ResourceKind;
use serde_json::{Value, json};

use super::installation::Installation;
use super::release::{DISCOVERY, NVIDIA, release_of};
use super::shell::MigrateOptions;
use crate::Error;
use crate::fetch::{items, text};
use crate::json::{at, leaves, merge, put, remove};

const DEFAULTS: &str = include_str!("chart_defaults.yaml");
const IMAGE_PARTS: [&str; 3] = ["repository", "image", "version"];
/// Our chart sets these itself, or has no use for them.
const NOT_CARRIED_OVER: [&str; 4] =
    ["DRIVER_MANAGER_IMAGE", "OPERATOR_NAMESPACE", "VALIDATOR_IMAGE", "WATCH_NAMESPACE"];
/// The sections whose image is that of NVIDIA's operator or driver manager. Under our chart it is ours.
pub(super) const OWN_PROGRAMS: [&str; 4] =
    ["validator", "nodeStatusExporter", "driver.manager", "vgpuManager.driverManager"];
const OURS_ONLY: [&str; 7] = [
    "keepResources",
    "uninstall",
    "resourceQuota",
    "deployComponents",
    "operator.observe",
    "operator.keepSharedLabels",
    "operator.replicas",
];

pub(super) fn as_map(values: &Value) -> Value {
    Some(values).filter(|it| it.is_object()).cloned().unwrap_or(json!({}))
}

/// What the user gave NVIDIA's chart.
pub(super) fn given_to_nvidias<'a>(
    found: &'a Installation,
    options: &'a MigrateOptions,
) -> Option<&'a Value> {
    options
        .values
        .as_ref()
        .or(found.their_release().or(found.saved.as_ref()).map(|it| it.values_for_nvidia()))
}

/// The same, less what names NVIDIA's operator, under whatever our release has been given.
pub(super) fn given_to_ours(found: &Installation, options: &MigrateOptions) -> Value {
    let mut values = given_to_nvidias(found, options).map_or(json!({}), as_map);
    for section in ["operator", "validator", "nodeStatusExporter"] {
        IMAGE_PARTS.iter().for_each(|part| _ = remove(&mut values, &format!("{section}.{part}")));
    }
    // The ServiceMonitor that these have shaped stays, and a second one would double every alert.
    remove(&mut values, "operator.metrics.serviceMonitor");
    merge(&mut values, found.our_release().map_or(json!({}), |it| as_map(&it.values)));
    values
}

pub(super) fn for_our_chart(found: &Installation, options: &MigrateOptions) -> Result<Value, Error> {
    let given = given_to_ours(found, options);
    let mut values = given.clone();
    remove(&mut values, "operator.observe");
    if let Some(theirs) = &found.theirs {
        put_pod_settings(&mut values, &theirs["spec"]["template"]["spec"]);
    }
    resources::put_into(&mut values, found);
    for section in OWN_PROGRAMS {
        // A driver manager that the user has built stays in use.
        let is_nvidias = [NVIDIA, "gpu-operator-validator", "k8s-driver-manager"]
            .contains(&text(at(&values, &format!("{section}.image"))));
        for path in IMAGE_PARTS.map(|part| format!("{section}.{part}")).iter().filter(|_| is_nvidias) {
            put(&mut values, path, at(&given, path).clone());
        }
    }
    let defaults = serde_saphyr::from_str(DEFAULTS).map_err(|error| Error::Format(error.to_string()))?;
    remove_defaults(&mut values, &defaults, &given);

    if let Some(repository) = &options.repository {
        put(&mut values, "operator.repository", repository.as_str().into());
    }
    put(&mut values, "operator.keepSharedLabels", true.into());
    // These drivers were there before the release, so removing it leaves them.
    let keeps = !["true", "\"true\""].contains(&at(&values, "operator.cleanupCRD").to_string().as_str());
    if found.stack_of_chart().is_some() && given["keepResources"].is_null() {
        put(&mut values, "keepResources", keeps.into());
    }
    if found.is_openshift {
        put(&mut values, "platform.openshift", true.into());
    }
    Ok(values)
}

/// Where the operator runs. Under Argo CD or OLM there are no values that say so.
fn put_pod_settings(values: &mut Value, pod: &Value) {
    let secrets: Vec<_> = items(&pod["imagePullSecrets"]).iter().map(|secret| &secret["name"]).collect();
    let variables = items(&pod["containers"][0]["env"]).iter();
    let env: Vec<_> = variables.filter(|it| !NOT_CARRIED_OVER.contains(&text(&it["name"]))).collect();
    let copied =
        ["nodeSelector", "tolerations", "affinity", "priorityClassName"].map(|key| (key, pod[key].clone()));
    for (key, value) in copied.into_iter().chain([("imagePullSecrets", json!(secrets)), ("env", json!(env))])
    {
        if values["operator"][key].is_null() {
            put(values, &format!("operator.{key}"), value);
        }
    }
}

/// Removes what the user has not written and the chart would give anyway, so that its later defaults apply.
fn remove_defaults(values: &mut Value, defaults: &Value, given: &Value) {
    let Some(members) = values.as_object_mut() else { return };
    members.retain(|key, value| {
        let is_given = given.get(key).is_some();
        // An empty value there takes the place of one in `daemonsets`.
        if key != "daemonsets" || defaults.get(key).is_some() {
            remove_defaults(value, &defaults[key], &given[key]);
        }
        let is_empty = ["\"\"", "[]", "{}"].contains(&value.to_string().as_str());
        let is_default =
            *value == defaults[key] || (is_empty && (value.is_object() || defaults[key].is_null()));
        is_given || !is_default
    });
}

/// Whether the values say where our image is.
pub(super) fn names_image(values: &Value) -> bool {
    !text(&values["operator"]["repository"]).is_empty() || text(&values["operator"]["image"]).contains('/')
}

/// The values for the operator alone.
pub(super) fn for_standby(values: &Value) -> Value {
    let mut alone = json!({"clusterPolicy": {"deployCR": false}, "driver": {"nvidiaDriverCRD": {"deployDefaultCR": false}}});
    for path in ["operator", "platform", "resourceQuota", "nameOverride", "driver.manager"] {
        put(&mut alone, path, at(values, path).clone());
    }
    for path in ["operator.runtimeClass", "operator.cleanupCRD"] {
        remove(&mut alone, path);
    }
    alone
}

pub(super) fn for_nvidias_chart(found: &Installation, release: &str, options: &MigrateOptions) -> Value {
    let ours = found.our_release().map_or(json!({}), |it| as_map(&it.values));
    let former = given_to_nvidias(found, options).map(as_map).unwrap_or_else(|| {
        let mut values = ours.clone();
        let image = IMAGE_PARTS.map(|part| format!("operator.{part}"));
        OURS_ONLY
            .into_iter()
            .chain(image.iter().map(String::as_str))
            .for_each(|path| _ = remove(&mut values, path));
        values
    });
    let mut values = former.clone();
    if !ours["extraObjects"].is_null() {
        put(&mut values, "extraObjects", ours["extraObjects"].clone());
    }
    resources::put_into(&mut values, found);
    for path in OWN_PROGRAMS.iter().flat_map(|section| IMAGE_PARTS.map(|part| format!("{section}.{part}"))) {
        if at(&values, &path).is_null() {
            put(&mut values, &path, at(&former, &path).clone());
        }
    }
    // NVIDIA's chart would make it the default, which has no selector.
    if found.of_chart(ResourceKind::NvidiaDriver).is_some_and(|it| it["spec"]["default"] != true) {
        put(&mut values, "driver.nvidiaDriverCRD.deployDefaultCR", false.into());
    }

    let is_releases =
        |it: &Value| release_of(it) == Some(release) && it["metadata"]["namespace"] == *found.namespace;
    if !found.discovery.iter().any(is_releases) {
        put(&mut values, "nfd.enabled", false.into());
    } else if let Some(own) = found.releases.iter().find(|it| it.name == release && it.chart == DISCOVERY) {
        put(&mut values, "nfd.enabled", true.into());
        merge(&mut values, json!({DISCOVERY: as_map(&own.values)}));
    }
    values
}

/// The values that the user has set and that `values` have otherwise, in words.
pub(super) fn overruled(given: &Value, values: &Value) -> Option<String> {
    let ours = ["clusterPolicy.deployCR", "driver.nvidiaDriverCRD.deployDefaultCR", "operator.observe"];
    in_words(differences(given, values).filter(|path| !ours.contains(&path.as_str())), values)
}

/// The same for the way back, where an unset value gets a default that is not known here.
pub(super) fn changed_since(former: &Value, values: &Value) -> Option<String> {
    let mut paths: Vec<_> = differences(former, values).collect();
    let is_unset = |path: &&str| at(former, path).is_null() && !at(values, path).is_null();
    let has_moved = values["driver"]["nvidiaDriverCRD"]["enabled"] == true;
    let matter = [
        ("driver.version", true),
        ("driver.nvidiaDriverCRD.enabled", has_moved),
        ("nfd.enabled", values["nfd"]["enabled"] == false),
    ];
    paths.extend(
        matter
            .into_iter()
            .filter(|(_, matters)| *matters)
            .map(|(path, _)| path)
            .filter(is_unset)
            .map(String::from),
    );
    in_words(paths.into_iter(), values)
}

/// Quotes do not count, and an empty value is as good as none.
fn differences<'a>(given: &'a Value, values: &'a Value) -> impl Iterator<Item = String> + 'a {
    let plain = |value: Option<&Value>| match value.map(Value::to_string).as_deref() {
        None | Some("null" | "[]" | "{}" | "false") => String::new(),
        Some(text) => text.replace('"', "").replace("\\n", ""),
    };
    let differing = leaves(given).into_iter().filter(move |(keys, value)| {
        plain(Some(value)) != plain(keys.iter().try_fold(values, |inner, key| inner.get(key)))
    });
    differing.map(|(keys, _)| keys.join("."))
}

fn in_words(paths: impl Iterator<Item = String>, values: &Value) -> Option<String> {
    let show = |path: String| match at(values, &path) {
        Value::String(text) if !text.contains('\n') => format!("{path}={text}"),
        value @ (Value::Bool(_) | Value::Number(_)) => format!("{path}={value}"),
        _ => path,
    };
    paths.map(show).reduce(|all, next| format!("{all}, {next}"))
}

/// A variable of the operator that `values` install.
pub(super) fn variable(values: &Value, name: &str) -> String {
    let operator = &values["operator"];
    if name == "DRIVER_MANAGER_IMAGE" {
        let repository = operator["repository"].as_str().unwrap_or("IMAGE_REPOSITORY");
        return format!("{repository}/gpu-driver-operator:{}", env!("CARGO_PKG_VERSION"));
    }
    items(&operator["env"]).iter().find(|it| it["name"] == name).map_or("", |it| text(&it["value"])).into()
}
