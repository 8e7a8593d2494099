//! The values that put our operator where NVIDIA's is, and leave the resources as they are.

use serde_json::{Value, json};

use super::installation::Installation;
use crate::fetch::{items, text};

/// Our chart sets these itself, or has no use for them.
const NOT_CARRIED_OVER: [&str; 4] =
    ["DRIVER_MANAGER_IMAGE", "OPERATOR_NAMESPACE", "VALIDATOR_IMAGE", "WATCH_NAMESPACE"];

pub(super) fn for_our_chart(found: &Installation, repository: Option<&str>) -> Value {
    let mut operator = json!({"keepSharedLabels": true});
    if let Some(repository) = repository {
        operator["repository"] = repository.into();
    }
    if let Some(pod) = found.theirs.as_ref().map(|deployment| &deployment["spec"]["template"]["spec"]) {
        let secrets: Vec<_> = items(&pod["imagePullSecrets"]).iter().map(|secret| &secret["name"]).collect();
        let variables = items(&pod["containers"][0]["env"]).iter();
        let env: Vec<_> = variables.filter(|it| !NOT_CARRIED_OVER.contains(&text(&it["name"]))).collect();
        let copied = ["nodeSelector", "tolerations", "affinity", "priorityClassName"]
            .map(|key| (key, pod[key].clone()));
        for (key, value) in
            copied.into_iter().chain([("imagePullSecrets", json!(secrets)), ("env", json!(env))])
        {
            if !value.is_null() && value != json!([]) {
                operator[key] = value;
            }
        }
    }
    let mut values = json!({
        "operator": operator,
        "clusterPolicy": {"deployCR": false},
        "driver": {"nvidiaDriverCRD": {"deployDefaultCR": false}},
    });
    if found.is_openshift {
        values["platform"] = json!({"openshift": true});
    }
    values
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
