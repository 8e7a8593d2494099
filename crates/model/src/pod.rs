mod recognition;
mod wire;

use serde::Deserialize;

pub use self::recognition::PodRecognition;
use crate::{Claims, Labels, Named};

/// What decisions need of a Pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "wire::Pod")]
#[non_exhaustive]
pub struct Pod {
    /// Its name.
    pub name: String,
    /// Its namespace.
    pub namespace: String,
    /// Its UID.
    pub uid: String,
    /// The version of this copy.
    pub resource_version: String,
    /// The node that it is bound to or, for a DaemonSet's pod, was made for. Else empty.
    pub node: String,
    /// All its labels.
    pub labels: Labels,
    /// Its phase.
    pub phase: Phase,
    /// Whether it is running and all its containers are ready.
    pub ready: bool,
    /// Whether it is being deleted.
    pub terminating: bool,
    /// What would bring it back.
    pub controller: Controller,
    /// Whether it has an emptyDir volume.
    pub has_empty_dir: bool,
    /// Whether any container, init containers included, asks for `nvidia.com/gpu*` or `nvidia.com/mig-*`.
    /// For a pod read by a [`PodRecognition`], whether it asks for one of the resources named there.
    pub requests_gpu: bool,
    /// Whether any container asks for an `nvidia.com/` resource, as virtual machines with a vGPU do.
    pub requests_nvidia_device: bool,
    /// Whether its driver-manager init container is running or has yet to succeed.
    pub runs_manager: bool,
    /// The ResourceClaims that it uses, in its own namespace.
    pub claims: Box<[String]>,
    /// For a DaemonSet's pod: the node labels that its selector and required affinity name.
    pub selects_on: Box<[String]>,
    /// More about it, if it is labelled as a driver pod or a pre-pull pod.
    pub driver: Option<Box<DriverPod>>,
}

/// The phase of a pod.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Phase {
    /// Its containers have not all started.
    #[default]
    Pending,
    /// Running, or not known to have stopped.
    Running,
    /// Succeeded or failed.
    Finished,
}

/// What would bring a pod back after an eviction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Controller {
    /// Nothing.
    #[default]
    None,
    /// A DaemonSet, on the same node.
    DaemonSet,
    /// The kubelet: it mirrors a static pod.
    Kubelet,
    /// A workload controller, on any node.
    Workload,
}

/// What one of the operator's pods is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// A GPU or vGPU guest driver.
    #[default]
    Driver,
    /// A vGPU host driver.
    HostManager,
    /// It only pulls images.
    PrePull,
}

/// What decisions need of a driver pod, besides [`Pod`]. Absent text is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct DriverPod {
    /// What it is for.
    pub role: Role,
    /// When it was created.
    pub created: Option<k8s_openapi::jiff::Timestamp>,
    /// The UID of its controller.
    pub owner_uid: String,
    /// Its `DRIVER_CONFIG_DIGEST`.
    pub digest: String,
    /// Its workload fingerprint.
    pub workload: String,
    /// Its fence annotation.
    pub fence: String,
    /// The image of its first container.
    pub image: String,
    /// The image of its driver-manager.
    pub manager_image: String,
    /// The most restarts of any container that is not ready.
    pub restarts: u32,
    /// Why it is not scheduled, or why a container is not running.
    pub trouble: String,
    /// Whether the trouble is an image that cannot be pulled.
    pub pull_failed: bool,
    /// Whether the images of all its regular containers are on the node.
    pub pulled: bool,
}

impl DriverPod {
    /// Whether it has restarted too often to be waited for.
    pub fn is_crash_looping(&self) -> bool {
        const MOST_RESTARTS: u32 = 10;
        self.restarts > MOST_RESTARTS
    }
}

impl Pod {
    /// `namespace/name`.
    pub fn path(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// Whether it is labelled as a driver pod.
    pub fn is_driver(&self) -> bool {
        self.driver.as_ref().is_some_and(|driver| driver.role != Role::PrePull)
    }

    /// A sentence about a driver pod that is not ready, with the kubelet's or scheduler's cause.
    pub fn why_not_ready(&self) -> String {
        match self.driver.as_ref().map(|driver| driver.trouble.as_str()) {
            _ if self.terminating => format!("pod {} is terminating", self.name),
            None | Some("") => format!("pod {} is not ready", self.name),
            Some(trouble) => format!("pod {}: {trouble}", self.name),
        }
    }

    /// Whether it is unfinished and uses a GPU, by request or by claim. A claim for admin access does
    /// not count; one that is unknown, or not yet seen allocated, does.
    pub fn uses_gpu(&self, claims: &Claims) -> bool {
        let counts = |name: &String| {
            claims.get(&self.namespace, name).is_none_or(|claim| !claim.allocated || claim.gpu)
        };
        self.phase != Phase::Finished && (self.requests_gpu || self.claims.iter().any(counts))
    }

    /// Whether the DRA plugin may still have to release a GPU for it, admin access included.
    pub fn may_hold_gpu_claim(&self, claims: &Claims) -> bool {
        let counts = |name: &String| {
            claims.get(&self.namespace, name).is_none_or(|claim| claim.gpu || claim.gpu_admin)
        };
        (self.phase != Phase::Finished || self.terminating) && self.claims.iter().any(counts)
    }
}

impl Named for Pod {
    fn key(&self) -> (&str, &str) {
        (&self.namespace, &self.name)
    }

    fn resource_version(&self) -> &str {
        &self.resource_version
    }
}
