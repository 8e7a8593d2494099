mod job;
mod recognition;
mod sharing;
mod wire;

use std::num::NonZeroU64;

use gpu_driver_api::Remedy;
use serde::Deserialize;

pub use self::job::Job;
pub use self::recognition::PodRecognition;
use crate::build::Build;
use crate::device_list::DeviceLists;
use crate::{Claims, Labels, Named, Second};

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
    /// The node that it is bound to or, for a DaemonSet's pod or a test pod, was made for. Else empty.
    pub node: String,
    /// Whether it was only made for that node, and the scheduler has yet to bind it.
    pub unscheduled: bool,
    /// Of a driver or a component: that nothing is wrong with it, and its kubelet has yet to report on it.
    pub awaits_kubelet: bool,
    /// All its labels.
    pub labels: Labels,
    /// Its phase.
    pub phase: Phase,
    /// Whether it has finished, and not with success.
    pub failed: bool,
    /// When it was created, by the API server's clock.
    pub created: Option<Second>,
    /// When its kubelet took it on, by the node's clock.
    pub started: Option<Second>,
    /// When it last became ready, by the node's clock. `None` while it is not.
    pub ready_since: Option<Second>,
    /// Whether it is running and all its containers are ready.
    pub ready: bool,
    /// Whether it is being deleted.
    pub terminating: bool,
    /// When its grace period ends, if it is terminating.
    pub killed: Option<Second>,
    /// What would bring it back.
    pub controller: Controller,
    /// Whether it has an emptyDir volume on disk.
    pub has_empty_dir: bool,
    /// Whether it has one in memory, such as for `/dev/shm`.
    pub has_memory_dir: bool,
    /// Whether it has the annotation that keeps Karpenter or cluster-autoscaler from evicting it.
    pub asks_to_stay: bool,
    /// Whether any container, init containers included, asks for a resource that stands for a GPU, such as
    /// `nvidia.com/gpu`, the pod asks a scheduler for a part of one by annotation, or it is no DaemonSet's and gets GPUs
    /// from NVIDIA's RuntimeClass by `NVIDIA_VISIBLE_DEVICES`.
    /// For a pod read by a [`PodRecognition`], whether it asks for one of the resources named there.
    pub requests_gpu: bool,
    /// The extended resources that its containers ask for, other than those known to stand for a GPU.
    pub resources: Box<[String]>,
    /// Whether any container asks for an `nvidia.com/` resource, as virtual machines with a vGPU do.
    pub requests_nvidia_device: bool,
    /// Whether it counts on `NVIDIA_VISIBLE_DEVICES` for GPUs that no device plugin has allocated to it.
    pub expects_visible_devices: bool,
    /// The date of the `kubectl rollout restart` that its template had. Else empty.
    pub restarted_at: Box<str>,
    /// Whether it names a RuntimeClass.
    pub has_runtime_class: bool,
    /// Whether it is a part of KAI or Run:ai, and shows that they share GPUs in this cluster.
    pub shows_gpu_sharing: bool,
    /// Whether its driver-manager init container is running or has yet to succeed.
    pub runs_manager: bool,
    /// The ResourceClaims that it uses, in its own namespace.
    pub claims: Box<[String]>,
    /// For a DaemonSet's pod: the node labels that its selector and required affinity name.
    pub selects_on: Box<[String]>,
    /// More about it, if it is labelled as a driver pod, a pre-pull pod or a test pod.
    pub driver: Option<Box<DriverPod>>,
    /// More about it, if it is no driver pod and a DaemonSet has placed it by a `nvidia.com/gpu.deploy.` label.
    pub component: Option<Box<ComponentPod>>,
    membership: job::Membership,
}

/// What decisions need of the pod of a component, besides [`Pod`]. Absent text is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ComponentPod {
    /// The UID of its DaemonSet.
    pub owner_uid: Box<str>,
    /// The fingerprint of its settings.
    pub workload: Box<str>,
    /// Its annotation [`PROFILES`](gpu_driver_api::keys::PROFILES).
    pub profiles: Box<str>,
    /// Why it is not scheduled, or which container keeps it from being ready, and why.
    pub trouble: Box<str>,
    /// Whether the trouble is an image that cannot be pulled.
    pub pull_failed: bool,
    /// Whether the trouble is a failure of any kind, and not only a wait.
    pub is_failing: bool,
    /// Whether one of its regular containers has been restarted.
    pub has_restarted: bool,
    /// Whether one of them has ever been started.
    pub has_run: bool,
    /// Whether the first, which is the component itself, is ready.
    pub first_container_is_ready: bool,
    /// What it writes as a device plugin, or honours as a toolkit.
    pub device_lists: DeviceLists,
    /// What it reports as a validator: what a sick GPU calls for, and which GPU has what fault.
    pub gpu_fault: Option<Box<(Remedy, String)>>,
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
    /// It pulls images, and may build modules.
    PrePull,
    /// It runs one of `validation.tests`, resets GPUs or reboots its node.
    Test,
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
    /// The restarts of all its regular containers, added up.
    pub all_restarts: u32,
    /// Since when it has not been ready, by the node's clock.
    pub unready_since: Option<Second>,
    /// Why it is not scheduled, or why a container is not running.
    pub trouble: String,
    /// Whether the trouble is an image that cannot be pulled.
    pub pull_failed: bool,
    /// Whether the images of all its regular containers are on the node.
    pub pulled: bool,
    /// Whether it uses the node's build cache.
    pub has_build_cache: bool,
    /// Of a pre-pull pod that does: how far it has come with the modules.
    pub build: Option<Box<Build>>,
    /// Of a pre-pull pod: its ServiceAccount.
    pub account: Box<str>,
}

impl DriverPod {
    /// Whether it has restarted too often to be waited for.
    pub fn is_crash_looping(&self) -> bool {
        const MOST_RESTARTS: u32 = 10;
        self.restarts > MOST_RESTARTS
    }
}

impl Pod {
    /// The job that it is a part of. The first of `more_labels` that it has names that; failing those, the
    /// label or annotation of a well-known controller or scheduler, or the Indexed Job that owns it.
    pub fn job<'a>(&'a self, more_labels: &'a [String]) -> Option<Job<'a>> {
        let named = more_labels
            .iter()
            .find_map(|key| Some((key.as_str(), self.labels.get(key).filter(|value| !value.is_empty())?)));
        let known = || self.membership.job.as_deref().map(|(kind, name)| (*kind, name.as_str()));
        let (kind, name) = named.or_else(known)?;
        Some(Job { namespace: &self.namespace, name, kind })
    }

    /// The name of the Job of `batch/v1` that owns it, and how often its index has failed before.
    pub fn batch_job(&self) -> Option<(&str, u32)> {
        self.membership.batch_job.as_deref().map(|(name, failures)| (name.as_str(), *failures))
    }

    /// A number that the pods of one ReplicaSet, StatefulSet or LeaderWorkerSet share. Do not store it.
    pub fn replica_of(&self) -> Option<NonZeroU64> {
        self.membership.replica_of
    }

    /// `namespace/name`.
    pub fn path(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// Whether it is labelled as a driver pod.
    pub fn is_driver(&self) -> bool {
        self.driver.as_ref().is_some_and(|driver| !matches!(driver.role, Role::PrePull | Role::Test))
    }

    /// A sentence about the pod of a driver or component that is not ready, with the kubelet's or scheduler's cause.
    pub fn why_not_ready(&self) -> String {
        let of_component = self.component.as_ref().map(|component| &*component.trouble);
        match self.driver.as_ref().map(|driver| driver.trouble.as_str()).or(of_component) {
            _ if self.terminating => format!("pod {} is terminating", self.name),
            None | Some("") => format!("pod {} is not ready", self.name),
            Some(trouble) => format!("pod {}: {trouble}", self.name),
        }
    }

    /// Whether it is bound to its node and has not finished. Only such a pod can hold a device.
    pub fn occupies_node(&self) -> bool {
        !self.unscheduled && self.phase != Phase::Finished
    }

    /// Whether it is a virtual machine, on a node for those. They have their GPUs under the names of models.
    pub fn is_machine(&self) -> bool {
        self.requests_nvidia_device && self.occupies_node() && self.controller != Controller::DaemonSet
    }

    /// Whether it holds a GPU only on behalf of other pods, and goes when they do: a scheduler's reservation
    /// pod, or the daemon of a compute domain.
    pub fn is_placeholder(&self) -> bool {
        match self.controller {
            Controller::None => sharing::is_reservation(&self.namespace, &self.labels),
            Controller::DaemonSet => sharing::is_compute_domain_daemon(&self.labels),
            Controller::Kubelet | Controller::Workload => false,
        }
    }

    /// Its DaemonSet as `namespace/name`, going by the pod's name. A name beyond 58 characters is cut there.
    pub fn daemon_set(&self) -> Option<String> {
        let prefix = self.daemon_set_prefix()?;
        Some(format!("{}/{}", self.namespace, prefix.strip_suffix('-').unwrap_or(prefix)))
    }

    /// Whether it belongs to this DaemonSet, going by the pod's name.
    pub fn is_of_daemon_set(&self, namespace: &str, name: &str) -> bool {
        const LONGEST_PREFIX: usize = 58;
        let Some(prefix) = self.daemon_set_prefix().filter(|_| self.namespace == namespace) else {
            return false;
        };
        prefix.strip_suffix('-') == Some(name) || (prefix.len() == LONGEST_PREFIX && name.starts_with(prefix))
    }

    /// The name of a DaemonSet's pod, less the five random characters that the API server appends.
    fn daemon_set_prefix(&self) -> Option<&str> {
        let length = self.name.len().checked_sub(5)?;
        self.name.get(..length).filter(|_| self.controller == Controller::DaemonSet)
    }

    /// Whether it occupies a node and uses a GPU, by request or by claim. A claim for admin access does
    /// not count; one that is unknown, or not yet seen allocated, does.
    pub fn uses_gpu(&self, claims: &Claims) -> bool {
        let counts = |name: &String| {
            claims.get(&self.namespace, name).is_none_or(|claim| !claim.allocated || claim.gpu)
        };
        self.occupies_node() && (self.requests_gpu || self.claims.iter().any(counts))
    }

    /// Whether the DRA plugin may still have to release a GPU for it, admin access included.
    pub fn may_hold_gpu_claim(&self, claims: &Claims) -> bool {
        let counts = |name: &String| {
            claims.get(&self.namespace, name).is_none_or(|claim| claim.gpu || claim.gpu_admin)
        };
        let is_on_node = !self.unscheduled && (self.phase != Phase::Finished || self.terminating);
        is_on_node && self.claims.iter().any(counts)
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
