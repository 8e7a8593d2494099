//! The CRDs against the contract, and against the CRDs of NVIDIA's operator where those are at hand.

use gpu_driver_api::{ClusterPolicy, crds};
use serde_json::{Value, json};

fn schema(crd: &Value) -> &Value {
    &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
}

/// Every place where an object that is stored under `theirs` would be pruned, refused or defaulted
/// otherwise under `ours`.
fn compare(theirs: &Value, ours: &Value, path: &str, found: &mut Vec<String>) {
    for keyword in ["type", "default", "minimum", "pattern"] {
        let (mine, other) = (&ours[keyword], &theirs[keyword]);
        let same = mine == other || (mine.is_number() && mine.as_f64() == other.as_f64());
        let looser =
            mine.is_null() && (["pattern", "minimum"].contains(&keyword) || path.starts_with(".status"));
        // Theirs turns MIG off on nodes that nobody has chosen a layout for.
        let is_safer = (path, keyword) == (".spec.migManager.config.default", "default") && mine == "";
        if !same && !looser && !is_safer {
            found.push(format!("{path}: {keyword} is {mine}, not {other}"));
        }
    }
    let list = |schema: &Value, keyword: &str| schema[keyword].as_array().cloned().unwrap_or_default();
    if ours["enum"].is_array() && !list(theirs, "enum").iter().all(|value| list(ours, "enum").contains(value))
    {
        found.push(format!("{path}: enum is narrower"));
    }
    if !list(ours, "required").iter().all(|name| list(theirs, "required").contains(name)) {
        found.push(format!("{path}: more is required"));
    }
    for (name, child) in theirs["properties"].as_object().into_iter().flatten() {
        match ours["properties"].get(name) {
            Some(mine) => compare(child, mine, &format!("{path}.{name}"), found),
            None if ours["x-kubernetes-preserve-unknown-fields"] == true => {}
            None if path.is_empty() => {}
            None => found.push(format!("{path}.{name} is pruned")),
        }
    }
    for keyword in ["items", "additionalProperties"].into_iter().filter(|keyword| theirs[keyword].is_object())
    {
        compare(&theirs[keyword], &ours[keyword], &format!("{path}[]"), found);
    }
}

#[test]
#[ignore = "needs GPU_DRIVER_REFERENCE"]
fn nothing_stored_under_the_reference_crds_is_pruned_or_refused() {
    let reference = std::env::var_os("GPU_DRIVER_REFERENCE").expect("GPU_DRIVER_REFERENCE is not set");
    for crd in crds() {
        let file = std::path::Path::new(&reference).join(format!("crds/{}.yaml", crd.spec.names.plural));
        let theirs: Value = serde_saphyr::from_str(&std::fs::read_to_string(file).unwrap()).unwrap();
        let ours = serde_json::to_value(&crd).unwrap();
        let mut found = Vec::new();
        compare(schema(&theirs), schema(&ours), "", &mut found);
        // Unset, it counts jobs and groups, so the API server must leave it so.
        found.retain(|it| !it.ends_with(".upgradePolicy.maxParallelUpgrades: default is null, not 1"));
        assert_eq!(found, [""; 0], "{}", crd.spec.names.kind);

        let columns =
            |crd: &Value| crd["spec"]["versions"][0]["additionalPrinterColumns"].as_array().unwrap().clone();
        for (other, mine) in columns(&theirs).iter().zip(columns(&ours)) {
            assert_eq!(
                ["name", "type", "jsonPath"].map(|key| &mine[key]),
                ["name", "type", "jsonPath"].map(|key| &other[key])
            );
        }
        let short_names = theirs["spec"]["names"]["shortNames"].as_array().cloned().unwrap_or_default();
        assert_eq!(
            crd.spec.names.short_names.unwrap_or_default(),
            short_names.iter().flat_map(Value::as_str).collect::<Vec<_>>()
        );
    }
}

#[test]
fn auto_upgrade_defaults_to_on_for_a_driver_and_off_for_a_policy() {
    let all = serde_json::to_value(crds()).unwrap();
    let default = |parent: &Value| {
        parent["properties"]["upgradePolicy"]["properties"]["autoUpgrade"]["default"].clone()
    };
    assert_eq!(default(&schema(&all[0])["properties"]["spec"]), true);
    assert_eq!(default(&schema(&all[1])["properties"]["spec"]["properties"]["driver"]), false);
}

#[test]
fn a_cluster_policy_keeps_the_fields_that_are_not_read() {
    let manifest = json!({
        "apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "metadata": {"name": "policy"},
        "spec": {"toolkit": {"enabled": true}, "driver": {"version": "580", "later": [1]}},
    });
    let policy: ClusterPolicy = serde_json::from_value(manifest.clone()).unwrap();
    assert_eq!(serde_json::to_value(policy).unwrap(), manifest);
}
