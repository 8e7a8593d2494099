//! Which text of an object goes into a bug report: that of the fields listed here. No I/O.
//!
//! All other text is withheld, so a new field, or somebody's own, gives nothing away. Names of fields, numbers
//! and switches stay.

use gpu_driver_api::keys;
use serde_json::Value;

use crate::fetch::text;

pub(super) const WITHHELD: &str = "[REDACTED]";

/// Kept with all that is in them.
const WHOLE: &str = "abort affinity allocatable blockers canary capabilities components conditions expedite \
    finalizers hard history labels limits matchLabels nodeAffinity nodeInfo nodeSelector notActedOn \
    ownerReferences pause platform requests scopeSelector selector taints tolerations topology used valueFrom windows";
/// Kept where they hold text, or a list of it.
const TEXT: &str = "about acquireTime apiVersion canaries claimName configMapName creationTimestamp daemonSets \
    default defaultWorkload deletionTimestamp driverInstallDir driverType finishedAt holderIdentity id image imageID \
    imagePullPolicy imagePullSecrets installDir kernelModuleType key kind kubeletRootDir maxSurge maxUnavailable \
    message mode mountPath mountPropagation name namespace nextWindow nodeName onFailure order osTag phase \
    podSelector priorityClassName reason renewTime repository resourceVersion resources restartPolicy retried \
    revision root rootFS runtimeClass runtimeClassName scopes secretEnv secretName serviceAccountName soakingSince \
    startTime startedAt startupTaint state strategy subPath time type uid unhealthyConditions updateStrategy version";
/// The variables whose values are kept, besides those that name an image.
const VARIABLES: &str = "ACCEPT_NVIDIA_VISIBLE_DEVICES_AS_VOLUME_MOUNTS \
    ACCEPT_NVIDIA_VISIBLE_DEVICES_ENVVAR_WHEN_UNPRIVILEGED CDI_ENABLED CDI_OUTPUT_DIR COMPONENT CONFIG_FILE \
    CONTAINERD_CONFIG CONTAINERD_RUNTIME_CLASS CONTAINERD_SET_AS_DEFAULT CONTAINERD_SOCKET CRIO_CONFIG \
    DEVICE_ID_STRATEGY DEVICE_LIST_STRATEGY DRAIN_DELETE_EMPTYDIR_DATA DRAIN_POD_SELECTOR_LABEL \
    DRAIN_TIMEOUT_SECONDS DRAIN_USE_FORCE DRIVER_CONFIG_DIGEST DRIVER_INSTALL_DIR \
    DRIVER_INSTALL_DIR_CTR_PATH DRIVER_VERSION ENABLE_AUTO_DRAIN ENABLE_GPU_POD_EVICTION FEATURE_GATES \
    GPU_DIRECT_RDMA_ENABLED HOST_ROOT KERNEL_MODULE_TYPE KUBERNETES_DISTRIBUTION LAUNCHER_DIR MIG_STRATEGY \
    MPS_ROOT NO_PROXY NVIDIA_DRIVER_CAPABILITIES NVIDIA_DRIVER_ROOT NVIDIA_RUNTIME_NAME \
    NVIDIA_RUNTIME_SET_AS_DEFAULT NVIDIA_VISIBLE_DEVICES OPERATOR_NAMESPACE PATH PROCESS_TO_SIGNAL ROOT \
    RUNTIME RUNTIME_CONFIG RUNTIME_CONFIG_SOURCE RUNTIME_DROP_IN_CONFIG RUNTIME_SOCKET TOOLKIT_INSTALL_DIR \
    USE_HOST_MOFED no_proxy";
/// The annotations that are kept start with one of these.
const ANNOTATIONS: [&str; 6] = [
    "nvidia.com/gpu-driver",
    "nvidia.com/driver-manager.",
    "cluster-autoscaler.kubernetes.io/",
    "karpenter.sh/",
    "deprecated.daemonset.",
    "meta.helm.sh/",
];
/// These hold specs and pod templates as JSON, to which the lists apply in turn.
const NESTED: [&str; 3] = ["pod", keys::DAEMON_SET_RECORD, keys::DAEMON_SET_MEMORY];
/// Copies of the object itself, which add size and nothing else.
const DROPPED: [&str; 2] = ["managedFields", "kubectl.kubernetes.io/last-applied-configuration"];

fn is_in(list: &str, name: &str) -> bool {
    list.split(' ').any(|listed| listed == name)
}

pub(super) fn is_listed_variable(name: &str) -> bool {
    is_in(VARIABLES, name) || name.ends_with("_IMAGE")
}

/// Withholds all text that is not listed.
pub(super) fn keep_listed(object: &mut Value) {
    filter("", object, false);
}

/// `value` is that of `field`, or an item of it.
fn filter(field: &str, value: &mut Value, is_listed: bool) {
    match value {
        Value::Object(members) => {
            members.retain(|key, _| !DROPPED.contains(&key.as_str()));
            let has_listed_value = members.get("name").is_some_and(|name| is_listed_variable(text(name)));
            for (key, member) in members {
                let is_listed = match (field, key.as_str()) {
                    ("annotations", key) => ANNOTATIONS.iter().any(|start| key.starts_with(start)),
                    ("env", "value") => has_listed_value,
                    ("hostPath", "path") => true,
                    (_, key) if is_in(WHOLE, key) => continue,
                    (_, key) => is_in(TEXT, key),
                };
                filter(key, member, is_listed);
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| filter(field, item, is_listed)),
        Value::String(json) if NESTED.contains(&field) => {
            let mut inner = serde_json::from_str(json).unwrap_or_else(|_| Value::from(WITHHELD));
            keep_listed(&mut inner);
            *json = inner.to_string();
        }
        Value::String(text) if !is_listed && !text.is_empty() => *text = WITHHELD.into(),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn no_copy_of_a_credential_survives() {
        let env = |name: &str, value: &str| json!([{"name": name, "value": value}]);
        let holding = |value: &str| json!({"install": {"env": env("NGC_API_KEY", value)}}).to_string();
        let mut object = json!({
            "metadata": {
                "managedFields": [{"fieldsV1": {"v:\"leak-managed\"": {}}}],
                "annotations": {
                    "kubectl.kubernetes.io/last-applied-configuration": holding("leak-applied"),
                    "nvidia.com/gpu-driver.memory": json!({"lastReady": {"pod": holding("leak-memory")}}).to_string(),
                    "nvidia.com/gpu-driver.record": "{\"name\": \"leak-cut",
                    "example.com/api-token": "leak-annotation",
                    "example.com/values": "env:\n- name: DB_PASS\n  value: leak-yaml\n",
                    "labels": "leak-named-as-a-field",
                },
            },
            "spec": {
                "env": [
                    {"name": "REPO_PASSWORD", "value": "leak \"quoted\" and spaced"},
                    {"name": "HTTPS_PROXY", "value": "http://me:leak%40url/x@proxy.example:3128"},
                    {"name": "INNOCENT", "value": "leak-innocent"},
                    {"name": "CONFIG", "value": r#"{"repo": {"name": "leak-json"}}"#},
                ],
                "args": ["--password", "leak-argument"],
                "httpGet": {"path": "/leak-path", "httpHeaders": [{"name": "PATH", "value": "leak-header"}]},
                "unknown": {"password": "leak-field", "innocent": ["leak-item"]},
            },
            "status": {"rollout": {"lastReady": {"pod": holding("leak-last-ready")}}},
        });
        keep_listed(&mut object);
        let json = object.to_string();
        assert!(!json.contains("leak"), "{json}");
        assert!(["NGC_API_KEY", "HTTPS_PROXY", "api-token"].iter().all(|it| json.contains(it)), "{json}");
    }

    #[test]
    fn ordinary_settings_stay_readable() {
        let mut object = json!({
            "annotations": {keys::PAUSE: "true"},
            "env": [{"name": "DRIVER_VERSION", "value": "580.65.06"}, {"name": "PATH", "value": "/bin"}],
            "image": "registry.example/driver:580@sha256:abc",
            "tolerations": [{"key": "nvidia.com/gpu", "value": "present"}],
            "secretEnv": "licence",
            "unknown": [1, true],
            "pod": r#"{"install":{"secretEnv":"licence"},"tolerations":[{"key":"nvidia.com/gpu"}]}"#,
        });
        let before = object.clone();
        keep_listed(&mut object);
        assert_eq!(object, before);
    }
}
