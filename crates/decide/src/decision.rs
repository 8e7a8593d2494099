//! What a decision is made of, and what the caller reports back.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use gpu_driver_api::{Reason, Status, UpgradeState, keys};
use gpu_driver_model::{Node, NodePatch, Pod};
use gpu_driver_render::{Companion, CompanionKind};
use gpu_driver_upgrade::{Transition, Wait, earlier};
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::PodTemplateSpec;

use crate::report::Overview;
use crate::share::Share;
use crate::store::ResourceId;

/// What to do now.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Decision {
    /// The writes that are due, the pressing ones first. Each is asked for again until its effect is
    /// seen. Writes with the same [`Write::target`] must not be in flight together.
    pub writes: Vec<Write>,
    /// When to decide again if nothing changes before.
    pub wake_at: Option<Timestamp>,
    /// Counts for metrics.
    pub overview: Overview,
    /// How many nodes it had to look at.
    pub nodes_assessed: usize,
    /// The pods that the [`Ledger`](crate::Ledger) may want to try.
    pub(crate) dry_runs: Vec<DryRun>,
    /// By the name of each node that a driver has writes for, and by the UID of each component pod to delete.
    pub(crate) origins: BTreeMap<String, Origin>,
}

/// What the ledger must know about the writes for one node.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    /// The UID of its driver's resource, or the name of the component.
    pub(crate) driver: Arc<str>,
    /// Each [`DryRun::template`] that must pass before it is disturbed.
    pub(crate) new_pods: Vec<Arc<str>>,
}

/// A pod of a driver, a test or a component to create in a dry run, to learn whether admission would let the real one in.
#[derive(Clone, Debug, PartialEq)]
pub struct DryRun {
    pub(crate) daemon_set: String,
    /// Identifies the DaemonSet at one generation.
    pub(crate) template: Arc<str>,
    /// Whether a node that should have its pod has none at all.
    pub(crate) pod_is_missing: bool,
    /// The pod of a test, to try in place of the DaemonSet's own.
    pub(crate) test: Option<Arc<PodTemplateSpec>>,
}

impl DryRun {
    /// The dry run for the present template of a DaemonSet.
    pub(crate) fn of(live: &DaemonSet) -> Self {
        let (uid, generation) = (live.metadata.uid.as_deref(), live.metadata.generation);
        Self {
            daemon_set: live.metadata.name.clone().unwrap_or_default(),
            template: format!("{}/{}", uid.unwrap_or_default(), generation.unwrap_or(0)).into(),
            pod_is_missing: false,
            test: None,
        }
    }
}

/// What admission has said to a [`DryRun`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum RefusalKind {
    Denied,
    /// The namespace has as many pods as its quota allows, so there is room once the old pod has gone.
    OnePodTooMany,
    /// A webhook or the API server is in trouble. Nodes wait as they are, since that may be over in a moment.
    Unanswered,
}

impl Decision {
    pub(crate) fn origin(&self, write: &Write) -> Option<&Origin> {
        self.origins.get(write.node().or(write.component_pod().map(|pod| pod.uid.as_str()))?)
    }

    /// Asks for another decision at `at`, unless an earlier one has been asked for.
    pub(crate) fn wake(&mut self, at: Option<Timestamp>) {
        self.wake_at = earlier(self.wake_at, at);
    }
}

/// What has become of earlier writes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Feedback {
    /// Nodes with a patch in flight that takes a slot. Keep one here until the node has been read back.
    pub admitting: BTreeSet<String>,
    /// Writes for a node that keep failing, by its name.
    pub nodes: BTreeMap<String, Failure>,
    /// Other writes that keep failing.
    pub objects: BTreeMap<Target, Failure>,
    /// The components' pods whose deletion has been sent and not seen yet: by UID, the node of each.
    pub(crate) restarting: BTreeMap<String, String>,
    /// By [`DryRun::template`].
    pub(crate) refused_pods: BTreeMap<Arc<str>, (RefusalKind, Wait)>,
    /// Why the view of the cluster is not known to be current.
    pub(crate) stale_view: Option<String>,
}

impl Feedback {
    /// Why the writes to `target` keep failing, as a reason not to start an upgrade.
    pub(crate) fn refusal(&self, target: &Target) -> Option<Wait> {
        let mut wait = self.objects.get(target)?.wait.clone();
        if wait.reason != Reason::WriteUndone {
            wait.reason = Reason::ReconcileFailed;
        }
        Some(wait)
    }

    /// Whether the two differ in something that may matter to any node.
    pub(crate) fn differs_for_all(&self, other: &Self) -> bool {
        let failures = |all: &'_ Self| {
            all.objects.iter().map(|(target, it)| (target.clone(), it.wait.clone())).collect::<Vec<_>>()
        };
        failures(self) != failures(other)
            || self.refused_pods != other.refused_pods
            || self.stale_view != other.stale_view
    }

    pub(crate) fn nodes_that_differ<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a String> {
        let failing = self.nodes.keys().chain(other.nodes.keys());
        let changed = failing.filter(|node| self.nodes.get(*node) != other.nodes.get(*node));
        let only_in = |one: &'a Self, other: &'a Self| {
            one.restarting
                .iter()
                .filter(|(pod, _)| !other.restarting.contains_key(*pod))
                .map(|(_, node)| node)
        };
        let restarts = only_in(self, other).chain(only_in(other, self));
        changed.chain(self.admitting.symmetric_difference(&other.admitting)).chain(restarts)
    }
}

/// A write that failed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Failure {
    /// With what the API server said.
    pub wait: Wait,
    /// Whether it is too soon to try again.
    pub backing_off: bool,
    /// Whether it was refused for what it is, as by a policy, so that the same write would fail again.
    pub(crate) is_denied: bool,
}

impl Failure {
    /// A failure with this message.
    pub fn new(message: String, backing_off: bool) -> Self {
        Self { wait: Wait::new(Reason::WriteFailed, message), backing_off, is_denied: false }
    }
}

/// One pod, and no other of the same name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PodRef {
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Its UID.
    pub uid: String,
    /// The version that was seen.
    pub resource_version: String,
    /// Its node.
    pub node: String,
    /// It is deleted for a component's own update. A refusal is then no failure of its node, and stops no driver.
    pub(crate) is_component_update: bool,
}

impl From<&Pod> for PodRef {
    fn from(pod: &Pod) -> Self {
        Self {
            namespace: pod.namespace.clone(),
            name: pod.name.clone(),
            uid: pod.uid.clone(),
            resource_version: pod.resource_version.clone(),
            node: pod.node.clone(),
            is_component_update: false,
        }
    }
}

/// One request.
#[derive(Clone, Debug, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "most are patches")]
pub enum Write {
    /// Patch a node.
    PatchNode {
        /// Its name.
        name: String,
        /// The API server must refuse the patch unless the node is still at this version.
        resource_version: String,
        /// The changes.
        patch: NodePatch,
        /// See [`Feedback::admitting`].
        takes_slot: bool,
        /// A change of state to report once it is made, and the driver that it belongs to.
        transition: Option<(ResourceId, Transition)>,
    },
    /// Prove that the pod watch has shown every pod that was bound to this driver pod's node before its cordon.
    /// The [`Ledger`](crate::Ledger) does so by reading, and reports it with
    /// [`Input::Fenced`](crate::Input::Fenced).
    Fence(PodRef, String),
    /// Evict a pod.
    Evict(PodRef),
    /// Delete one of the operator's pods.
    DeletePod {
        /// The pod.
        pod: PodRef,
        /// If given, the API server must refuse unless the pod is still at this version.
        resource_version: Option<String>,
        /// The pod to create straight afterwards, before the DaemonSet controller can make another.
        successor: Option<Box<k8s_openapi::api::core::v1::Pod>>,
    },
    /// Create a pod of the operator's, such as a pre-pull pod or a test pod, on the node with this name.
    CreatePod(String, Box<k8s_openapi::api::core::v1::Pod>),
    /// Create a DaemonSet or, if it has a resource version, replace it. Send it
    /// [`as_stored`](gpu_driver_render::trial::as_stored).
    PutDaemonSet(Box<DaemonSet>),
    /// Delete a DaemonSet.
    DeleteDaemonSet {
        /// Its name.
        name: String,
        /// The version at which it was found to be stale.
        resource_version: String,
    },
    /// Apply a companion.
    ApplyCompanion(Companion),
    /// Delete the companion with this name and UID.
    DeleteCompanion(CompanionKind, String, String),
    /// Set the finalizers of a resource.
    SetFinalizers {
        /// The resource.
        resource: ResourceId,
        /// The write must be refused unless the resource is still at this version.
        resource_version: String,
        /// All its finalizers.
        finalizers: Vec<String>,
    },
    /// Replace the status of a resource.
    SetStatus {
        /// The resource.
        resource: ResourceId,
        /// The write must be refused unless the resource is still at this version.
        resource_version: String,
        /// The status.
        status: Box<Status>,
        /// False if only counts and details have changed, so that it can wait a moment.
        urgent: bool,
        /// What it is the first to say needs a person, to report once it is made.
        notices: Vec<Notice>,
    },
    /// Add these labels to the operator's namespace.
    LabelNamespace(BTreeMap<String, String>),
    /// Take a turn from another tool, or give it back.
    Share(Box<Share>),
}

/// A wait that needs a person, for an Event.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notice {
    /// The node that it is about. Without one, it is about the resource.
    pub node: Option<String>,
    /// Whether something is in the way. Otherwise the wait is as someone has chosen.
    pub is_warning: bool,
    /// The reason, the cause and what to do.
    pub message: String,
}

/// What a write changes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Target {
    /// A node or its driver pod, by the node's name.
    Node(String),
    /// Another pod, by its UID.
    Pod(String),
    /// A DaemonSet.
    DaemonSet(String),
    /// A companion.
    Companion(CompanionKind, String),
    /// The status of a custom resource.
    Resource(ResourceId),
    /// The finalizers of a custom resource.
    Finalizers(ResourceId),
    /// The operator's namespace.
    Namespace,
    /// The lock on kured's DaemonSet, by the namespace and the name of that.
    KuredLock(String, String),
    /// A NodeMaintenance, likewise.
    NodeMaintenance(String, String),
}

impl Write {
    /// A patch that neither starts nor ends an upgrade.
    pub(crate) fn patch_node(node: &Node, patch: NodePatch) -> Self {
        Self::PatchNode {
            name: node.name.clone(),
            resource_version: node.resource_version.clone(),
            patch,
            takes_slot: false,
            transition: None,
        }
    }

    pub(crate) fn delete_pod(pod: impl Into<PodRef>) -> Self {
        Self::DeletePod { pod: pod.into(), resource_version: None, successor: None }
    }

    /// The same for a pod that has not started, and must stay if it has since.
    pub(crate) fn discard_pod(pod: &Pod) -> Self {
        let resource_version = Some(pod.resource_version.clone());
        Self::DeletePod { pod: pod.into(), resource_version, successor: None }
    }

    /// What it changes.
    pub fn target(&self) -> Target {
        match self {
            Self::PatchNode { name, .. } | Self::CreatePod(name, _) => Target::Node(name.clone()),
            Self::DeletePod { pod, .. } if pod.is_component_update => Target::Pod(pod.uid.clone()),
            Self::Fence(pod, _) | Self::DeletePod { pod, .. } => Target::Node(pod.node.clone()),
            Self::Evict(pod) => Target::Pod(pod.uid.clone()),
            Self::PutDaemonSet(set) => Target::DaemonSet(set.metadata.name.clone().unwrap_or_default()),
            Self::DeleteDaemonSet { name, .. } => Target::DaemonSet(name.clone()),
            Self::ApplyCompanion(Companion { kind, name, .. }) | Self::DeleteCompanion(kind, name, _) => {
                Target::Companion(*kind, name.clone())
            }
            Self::SetFinalizers { resource, .. } => Target::Finalizers(resource.clone()),
            Self::SetStatus { resource, .. } => Target::Resource(resource.clone()),
            Self::LabelNamespace(_) => Target::Namespace,
            Self::Share(share) => match (&**share, share.object()) {
                (Share::KuredLock { .. }, (namespace, name)) => Target::KuredLock(namespace.into(), name),
                (_, (namespace, name)) => Target::NodeMaintenance(namespace.into(), name),
            },
        }
    }

    pub(crate) fn is_for_daemon_set(&self) -> bool {
        matches!(self, Self::PutDaemonSet(_) | Self::DeleteDaemonSet { .. })
    }

    /// Whether it only marks a node as queued, by label or taint. A node can start its upgrade without either,
    /// so the write can wait until more pressing ones are done.
    pub fn only_informs(&self) -> bool {
        matches!(self, Self::PatchNode { patch, takes_slot: false, .. }
            if (!patch.is_empty() && patch.changes_only(&[keys::OUTDATED_TAINT]))
                || (patch.new_label(keys::UPGRADE_STATE) == Some(UpgradeState::Required.as_str())
                    && patch.changes_only(&[keys::UPGRADE_STATE, keys::PROGRESS, keys::OUTDATED_TAINT])))
    }

    /// The pod that it deletes, if that is a component's and has earlier settings.
    pub(crate) fn component_pod(&self) -> Option<&PodRef> {
        if let Self::DeletePod { pod, .. } = self {
            Some(pod).filter(|pod| pod.is_component_update)
        } else {
            None
        }
    }

    /// The node that it is for, if any. The update of a component's pod is for none.
    pub fn node(&self) -> Option<&str> {
        match self {
            Self::DeletePod { pod, .. } if pod.is_component_update => None,
            Self::PatchNode { name, .. } | Self::CreatePod(name, _) => Some(name),
            Self::Fence(pod, _) | Self::DeletePod { pod, .. } | Self::Evict(pod) => Some(&pod.node),
            _ => None,
        }
    }
}

/// What it is for, worded to follow "cannot".
impl fmt::Display for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PatchNode { name, .. } => write!(f, "patch node {name}"),
            Self::Fence(pod, _) => write!(f, "check that every pod on node {} is known", pod.node),
            Self::Evict(pod) => write!(f, "evict pod {}/{}", pod.namespace, pod.name),
            Self::DeletePod { pod, .. } => write!(f, "delete pod {}/{}", pod.namespace, pod.name),
            Self::CreatePod(node, pod)
                if pod.metadata.labels.iter().any(|it| it.contains_key(keys::TEST)) =>
            {
                let runs_test = pod.spec.iter().any(|it| it.host_pid.is_none());
                write!(f, "create a {} pod on {node}", if runs_test { "test" } else { "maintenance" })
            }
            Self::CreatePod(node, pod)
                if pod.metadata.labels.iter().any(|it| it.contains_key(keys::PRE_PULL)) =>
            {
                write!(f, "create a pre-pull pod on {node}")
            }
            Self::CreatePod(node, _) => write!(f, "create a driver pod on {node}"),
            Self::PutDaemonSet(set) => {
                write!(f, "write DaemonSet {}", set.metadata.name.as_deref().unwrap_or_default())
            }
            Self::DeleteDaemonSet { name, .. } => write!(f, "delete DaemonSet {name}"),
            Self::ApplyCompanion(companion) => write!(f, "write {:?} {}", companion.kind, companion.name),
            Self::DeleteCompanion(kind, name, _) => write!(f, "delete {kind:?} {name}"),
            Self::SetFinalizers { resource, .. } => write!(f, "set the finalizers of {resource}"),
            Self::SetStatus { resource, .. } => write!(f, "write the status of {resource}"),
            Self::LabelNamespace(_) => f.write_str("label the operator's namespace"),
            Self::Share(share) => match (&**share, share.object()) {
                (Share::KuredLock { .. }, (namespace, name)) => {
                    write!(f, "write the lock on DaemonSet {namespace}/{name}")
                }
                (_, (namespace, name)) => write!(f, "write NodeMaintenance {namespace}/{name}"),
            },
        }
    }
}
