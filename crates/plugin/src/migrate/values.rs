//! The values with which a chart takes the resources over as they are.
//!
//! They start from the user's own. Whatever goes into a resource or a ConfigMap is then read from the cluster, which
//! has the defaults of the chart that made it, and every edit since.

pub(super) mod resources;

use std::collections::BTreeSet;

use gpu_driver_decide::ResourceKind;
use serde_json::{Value, json};

use super::installation::Installation;
use super::release::{DISCOVERY, NVIDIA, release_of};
use super::shell::MigrateOptions;
use crate::Error;
use crate::fetch::{items, text};
use crate::json::{as_map, at, leaves, merge, put, remove};

const DEFAULTS: &str = include_str!("chart_defaults.yaml");
const IMAGE_PARTS: [&str; 3] = ["repository", "image", "version"];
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
    // That was about NVIDIA's CRDs. A takeover needs ours.
    remove(&mut values, "operator.upgradeCRD");
    merge(&mut values, found.our_release().map_or(json!({}), |it| as_map(&it.values)));
    values
}

pub(super) fn for_our_chart(found: &Installation, options: &MigrateOptions) -> Result<Value, Error> {
    let given = given_to_ours(found, options);
    let mut values = given.clone();
    remove(&mut values, "operator.observe");
    let pod_of = |deployment: &Value| deployment["spec"]["template"]["spec"].clone();
    if let Some(ours) = found.ours.as_ref().filter(|_| found.our_release().is_none()).map(pod_of) {
        let image = text(&ours["containers"][0]["image"]);
        let repository = image.rsplit_once('/').map(|(repository, _)| repository);
        put(&mut values, "operator.repository", json!(repository));
        put_pod_settings(&mut values, &ours);
    }
    if let Some(theirs) = &found.theirs {
        put_pod_settings(&mut values, &pod_of(theirs));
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
    let env: Vec<_> = variables.filter(|it| is_users(text(&it["name"]))).collect();
    let copied =
        ["nodeSelector", "tolerations", "affinity", "priorityClassName"].map(|key| (key, pod[key].clone()));
    for (key, value) in copied.into_iter().chain([("imagePullSecrets", json!(secrets)), ("env", json!(env))])
    {
        if values["operator"][key].is_null() {
            put(values, &format!("operator.{key}"), value);
        }
    }
}

/// Whether a variable of the operator is not one that the charts set themselves.
fn is_users(variable: &str) -> bool {
    let of_charts =
        ["DRIVER_MANAGER_", "VALIDATOR_", "DEFAULT_"].iter().any(|start| variable.starts_with(start));
    !of_charts && !["OPERATOR_NAMESPACE", "WATCH_NAMESPACE", "POD_NAME"].contains(&variable)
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
    // NVIDIA's chart would take away its selector or its own tolerations, and so drivers from nodes.
    let own_settings = remove(&mut values, "driver.nvidiaDriverCRD.daemonsets");
    let has_own = own_settings.as_object().is_some_and(|it| it.keys().any(|key| key != "priorityClassName"));
    if has_own || found.of_chart(ResourceKind::NvidiaDriver).is_some_and(|it| it["spec"]["default"] != true) {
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

/// The values that NVIDIA's chart would have otherwise if it were given only the `former` ones, in words.
pub(super) fn changed_since(found: &Installation, former: &Value, values: &Value) -> Option<String> {
    let recorded = found.former_release();
    let mut then = recorded.map_or_else(likely_defaults, |it| it.defaults.clone());
    merge(&mut then, as_map(former));
    // What neither the chart nor the user has ever named is a default of the CRD. The chart has no use for our policy.
    let ours = found.our_release().map_or(&Value::Null, |it| &it.values);
    let is_chosen = |path: &String| {
        let is_ours = !at(ours, path).is_null() && !path.starts_with("driver.upgradePolicy.");
        is_ours || !at(&then, path).is_null()
    };
    let changed: BTreeSet<_> =
        differences(values, &then).filter(is_chosen).chain(differences(former, values)).collect();
    in_words(changed.into_iter(), values)
}

/// Those of NVIDIA's chart, where it is not on record. Its driver's version is never guessed.
fn likely_defaults() -> Value {
    let mut defaults = serde_saphyr::from_str(DEFAULTS).unwrap_or_default();
    let driver = json!({"version": "unknown", "nvidiaDriverCRD": {"enabled": false}, "upgradePolicy": {"maxParallelUpgrades": 1}});
    merge(&mut defaults, json!({"driver": driver, "nfd": {"enabled": true}}));
    defaults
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

#[cfg(test)]
mod tests {
    use super::super::release::{OURS, Release};
    use super::*;

    fn with_policy(name: &str, spec: Value) -> Installation {
        let metadata = json!({"name": name, "labels": {"helm.sh/chart": "gpu-operator-v26.7.0", "app.kubernetes.io/managed-by": "Helm"}});
        let resources = vec![(ResourceKind::ClusterPolicy, json!({"metadata": metadata, "spec": spec}))];
        Installation { resources, ..Installation::default() }
    }

    fn given(values: Value) -> MigrateOptions {
        MigrateOptions { values: Some(values), ..MigrateOptions::default() }
    }

    #[test]
    fn what_runs_wins_over_the_users_values_and_defaults_are_left_out() {
        let toolkit = json!({"enabled": true, "image": "container-toolkit", "version": "v1.17.0"});
        let found = with_policy("cluster-policy", json!({"driver": {"version": "2"}, "toolkit": toolkit}));
        let own = json!({"driver": {"version": "1"}, "operator": {"upgradeCRD": false, "version": "v26.7.0"}, "extraObjects": ["a"]});
        let values = for_our_chart(&found, &given(own.clone())).unwrap();
        assert_eq!(values["toolkit"], json!({"version": "v1.17.0"}));
        assert_eq!(values["operator"], json!({"keepSharedLabels": true}));
        assert_eq!(values["extraObjects"], own["extraObjects"]);
        assert_eq!(values["driver"]["upgradePolicy"]["autoUpgrade"], false);
        assert_eq!(overruled(&given_to_ours(&found, &given(own)), &values).unwrap(), "driver.version=2");
    }

    #[test]
    fn a_policy_that_no_chart_made_stays_outside_with_its_driver_on() {
        let values = for_our_chart(&with_policy("gpu-cluster-policy", json!({})), &given(json!({}))).unwrap();
        assert_eq!(values["clusterPolicy"]["deployCR"], false);
        assert_eq!(values["driver"], json!({"nvidiaDriverCRD": {"deployDefaultCR": false}}));
    }

    #[test]
    fn an_nvidia_driver_keeps_its_own_tolerations_in_both_directions() {
        let mut found = with_policy("cluster-policy", json!({"driver": {"useNvidiaDriverCRD": true}}));
        let metadata = json!({"name": "default", "labels": {"app.kubernetes.io/managed-by": "Helm"}});
        let spec = json!({"default": true, "tolerations": [{"operator": "Exists"}]});
        found.resources.push((ResourceKind::NvidiaDriver, json!({"metadata": metadata, "spec": spec})));
        let options = |values: &Value| values["driver"]["nvidiaDriverCRD"].clone();
        let ours = options(&for_our_chart(&found, &given(json!({}))).unwrap());
        assert_eq!(ours, json!({"daemonsets": {"tolerations": spec["tolerations"]}}));
        assert_eq!(options(&for_nvidias_chart(&found, NVIDIA, &given(json!({}))))["deployDefaultCR"], false);
    }

    #[test]
    fn the_way_back_names_what_has_first_been_set_since() {
        let spec = json!({"driver": {"version": "1", "kernelModuleType": "open"}, "mig": {"strategy": "mixed"}, "cdi": {"default": false}});
        let mut found = with_policy("cluster-policy", spec);
        found.releases.push(Release {
            chart: OURS.into(),
            values: json!({"mig": {"strategy": "mixed"}}),
            ..Release::default()
        });
        let former = json!({"driver": {"version": "1"}});
        let values = for_nvidias_chart(&found, NVIDIA, &given(former.clone()));
        let said = changed_since(&found, &former, &values).unwrap();
        assert!(
            said.contains("driver.kernelModuleType=open") && said.contains("mig.strategy=mixed"),
            "{said}"
        );
        assert!(!said.contains("driver.version") && !said.contains("cdi"), "{said}");
    }
}
