//! Objects that more than one resource uses.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub(crate) const IMAGE_PATTERN: &str = r"[a-zA-Z0-9\-]+";

/// An environment variable.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct EnvVar {
    /// Its name.
    pub name: String,
    /// Its value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
}

names! {
    /// Which kernel modules to install.
    pub enum KernelModuleType {
        /// The driver image chooses by GPU model.
        Auto = "auto",
        /// The open modules.
        Open = "open",
        /// The proprietary modules.
        Proprietary = "proprietary",
    }
}

section! {
    /// Compute resources of a container.
    pub struct Resources {
        /// The most that it may use.
        limits: BTreeMap<String, Quantity>,
        /// What is reserved for it.
        requests: BTreeMap<String, Quantity>,
    }
}

section! {
    /// The timing of a probe. A field that is left out keeps its default.
    pub struct Probe {
        /// Seconds before the first check.
        initial_delay_seconds: i32,
        /// Seconds that one check may take.
        #[schemars(range(min = 1))]
        timeout_seconds: i32,
        /// Seconds between checks.
        #[schemars(range(min = 1))]
        period_seconds: i32,
        /// Passes in a row that count as success.
        #[schemars(range(min = 1))]
        success_threshold: i32,
        /// Failures in a row that count as failure.
        #[schemars(range(min = 1))]
        failure_threshold: i32,
    }
}

section! {
    /// The init container that prepares a node for the driver.
    pub struct Manager {
        /// Registry and path of its image.
        repository: String,
        /// Name of its image. With no image, repository or version, the operator's `DRIVER_MANAGER_IMAGE` is used.
        #[schemars(regex(pattern = IMAGE_PATTERN))]
        image: String,
        /// Tag or `sha256:` digest of its image.
        version: String,
        /// `Always`, `Never` or `IfNotPresent` (the default).
        image_pull_policy: String,
        /// Names of pull secrets.
        image_pull_secrets: Vec<String>,
        /// Its environment.
        env: Vec<EnvVar>,
    }
}

section! {
    /// A container that loads one more kernel module beside the driver.
    pub struct Sidecar {
        /// Whether it runs. Off by default.
        enabled: bool,
        /// Registry and path of its image.
        repository: String,
        /// Name of its image.
        #[schemars(regex(pattern = IMAGE_PATTERN))]
        image: String,
        /// Tag or `sha256:` digest of its image.
        version: String,
        /// `Always`, `Never` or `IfNotPresent` (the default).
        image_pull_policy: String,
        /// Names of pull secrets.
        image_pull_secrets: Vec<String>,
        /// Arguments after `install`.
        args: Vec<String>,
        /// Its environment.
        env: Vec<EnvVar>,
    }
}

section! {
    /// Keeping the compiled kernel modules. A change restarts nothing, and reaches a node with its next driver pod.
    pub struct BuildCache {
        /// Builds the modules before a node is drained, and keeps them on it for reboots. Off by default.
        enabled: bool,
        /// Has one node build for all of its pool that have its kernel, which then trust it. Off by default.
        share: bool,
    }
}

section! {
    /// GPUDirect RDMA.
    pub struct Rdma {
        /// Loads `nvidia-peermem`. Off by default.
        enabled: bool,
        /// The host, not a container, provides the MOFED drivers.
        use_host_mofed: bool,
    }
}

section! {
    /// A ConfigMap in the operator's namespace.
    pub struct ConfigMapName {
        /// Its name. Empty means none.
        name: String,
    }
}

section! {
    /// Where things are on the nodes.
    pub struct HostPaths {
        /// The host's root directory. Empty means `/`.
        #[serde(rename = "rootFS")]
        root_fs: String,
        /// Where other components look for the driver. Driver pods always use `/run/nvidia/driver`.
        driver_install_dir: String,
        /// The kubelet's directory, for other components.
        #[schemars(extend("default" = "/var/lib/kubelet"))]
        kubelet_root_dir: String,
    } ..
}
