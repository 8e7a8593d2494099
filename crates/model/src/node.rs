use gpu_driver_api::keys;
use k8s_openapi::api::core::v1::Taint;
use serde::Deserialize;

use crate::meta::Meta;
use crate::taint::RawTaint;
use crate::{Labels, Named, Second, syntax};

/// The annotations that nearly every node has, and that nobody sets by hand. They are not kept.
const ROUTINE_ANNOTATIONS: [&str; 6] = [
    "csi.volume.kubernetes.io/",
    "kubeadm.alpha.kubernetes.io/",
    "kubectl.kubernetes.io/",
    "nfd.node.kubernetes.io/",
    "node.alpha.kubernetes.io/",
    "volumes.kubernetes.io/",
];
/// Stands for a value that is longer than [`Node::LONGEST_ANNOTATION`].
const TOO_LONG: &str = "\0";

/// What decisions need of a Node.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Wire")]
#[non_exhaustive]
pub struct Node {
    /// Its name.
    pub name: String,
    /// Its UID.
    pub uid: String,
    /// The version of this copy.
    pub resource_version: String,
    /// All its labels.
    pub labels: Labels,
    /// Its `nvidia.com/` annotations, those that hold off autoscalers, and other tools' claims on it.
    pub annotations: Labels,
    /// Other people's annotations. See [`Node::annotation`].
    pub(crate) other_annotations: Labels,
    /// Whether it is cordoned.
    pub unschedulable: bool,
    /// Its taints. A date that is out of range shows as none, and a [`NodePatch`](crate::NodePatch) keeps it.
    pub taints: Vec<Taint>,
    pub(crate) far_dated_taints: Box<[RawTaint]>,
    /// Whether its `Ready` condition is anything but `True`.
    pub not_ready: bool,
    /// Whether it is being deleted.
    pub deleting: bool,
    /// The OS, as the kubelet names it.
    pub os_image: String,
    /// The running kernel.
    pub kernel: String,
    /// Changes with every boot.
    pub boot_id: String,
    /// The container runtime, such as `containerd://2.1.0`.
    pub runtime: String,
    /// The kubelet's version, whose suffix tells some distributions, as in `v1.34.1+k3s1`.
    pub kubelet_version: String,
    /// How many GPUs, shares of GPUs and MIG devices a device plugin has made allocatable.
    pub allocatable_gpus: u32,
    /// The same by resource name, less those of which there is none.
    pub gpu_resources: Labels,
    /// How many of those the plugin has, and has found unhealthy.
    pub unhealthy_gpus: u32,
    /// Since when it has not been ready.
    pub not_ready_since: Option<Second>,
    /// Its conditions, less `Ready` and those of Kubernetes that are `False`. Heartbeats and messages are not kept.
    pub conditions: Box<[NodeCondition]>,
    /// Its condition [`keys::GPU_UNHEALTHY`].
    pub sickness: Option<Box<Sickness>>,
}

/// What the operator has found wrong with a node's GPUs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sickness {
    /// False while it may only be a kubelet or a plugin that is restarting.
    pub is_certain: bool,
    /// The kind of fault, in one word.
    pub reason: String,
    /// The GPU, the cause and the remedy.
    pub message: String,
    /// Since when.
    pub since: Option<Second>,
}

/// A node condition that is `True` or `False`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeCondition {
    /// Its type.
    pub name: Box<str>,
    /// Its status.
    pub holds: bool,
    /// Since when, by the clock of whoever set it.
    pub since: Option<Second>,
    /// The reason that they give.
    pub reason: Box<str>,
}

impl NodeCondition {
    /// The condition of this type.
    pub fn new(name: &str, holds: bool, since: Option<Second>) -> Self {
        Self { name: name.into(), holds, since, reason: Box::default() }
    }
}

/// What a [`Node`] knows of one annotation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Annotation<'a> {
    /// Its value, or `None` if the node does not have it.
    Known(Option<&'a str>),
    /// It was dropped to save memory.
    Unknown,
}

impl Node {
    /// The longest value that [`Node::annotation`] is sure to know, in bytes.
    pub const LONGEST_ANNOTATION: usize = 256;

    /// Any annotation, also one that [`Node::annotations`] does not show.
    pub fn annotation(&self, key: &str) -> Annotation<'_> {
        match self.annotations.get(key).or_else(|| self.other_annotations.get(key)) {
            Some(TOO_LONG) => Annotation::Unknown,
            None if Self::is_routine_annotation(key) => Annotation::Unknown,
            value => Annotation::Known(value),
        }
    }

    /// Whether this is one of the annotations of Kubernetes or Node Feature Discovery that are never known.
    pub fn is_routine_annotation(key: &str) -> bool {
        ROUTINE_ANNOTATIONS.iter().any(|prefix| key.starts_with(prefix))
    }

    /// Takes from a later copy what changes often and calls for no new decision: its version, and other
    /// people's annotations.
    pub fn follow(&mut self, later: &Self) {
        self.resource_version.clone_from(&later.resource_version);
        self.other_annotations.clone_from(&later.other_annotations);
    }

    /// Whether [`Node::annotations`] shows this annotation when the real node has it. Others are dropped to
    /// save memory.
    pub fn keeps_annotation(key: &str) -> bool {
        key.starts_with("nvidia.com/")
            || [keys::QUARANTINE, keys::KURED_REBOOT].contains(&key)
            || keys::AUTOSCALER_GUARDS.iter().any(|(guard, _)| *guard == key)
    }

    /// The tool that its annotations show to be at work on it, in words.
    pub fn claim(&self) -> Option<&'static str> {
        if self.is_quarantined() {
            Some("NVSentinel has it in quarantine, as the annotation quarantineHealthEventIsCordoned says")
        } else {
            let is_rebooting = self.annotations.contains(keys::KURED_REBOOT);
            is_rebooting.then_some(
                "kured is to reboot it, as the annotation weave.works/kured-reboot-in-progress says",
            )
        }
    }

    /// Whether NVSentinel has it in quarantine.
    pub fn is_quarantined(&self) -> bool {
        self.annotations.get(keys::QUARANTINE).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    /// Whether it has a taint with this key.
    pub fn has_taint(&self, key: &str) -> bool {
        self.taints.iter().any(|taint| taint.key == key)
    }

    /// Whether it is being deleted, or an autoscaler has begun to remove it.
    pub fn is_being_removed(&self) -> bool {
        self.deleting || keys::AUTOSCALER_REMOVAL_TAINTS.iter().any(|key| self.has_taint(key))
    }
}

impl Named for Node {
    fn key(&self) -> (&str, &str) {
        ("", &self.name)
    }

    fn resource_version(&self) -> &str {
        &self.resource_version
    }
}

wire_objects! {
    Wire { metadata: Meta, spec: Spec, status: Status }
    Spec { unschedulable: bool, taints: Vec<RawTaint> }
    Status { conditions: Vec<Condition>, node_info: Info, allocatable: Labels, capacity: Labels }
    Condition { r#type: String, status: String, reason: String, message: String, last_transition_time: Option<String> }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Info {
    os_image: String,
    kernel_version: String,
    #[serde(rename = "bootID")]
    boot_id: String,
    container_runtime_version: String,
    kubelet_version: String,
}

fn gpu_resources(allocatable: &Labels) -> Labels {
    let is_gpu = |name: &str| name.starts_with("nvidia.com/gpu") || name.starts_with("nvidia.com/mig-");
    allocatable.iter().filter(|(name, amount)| is_gpu(name) && *amount != "0").collect()
}

fn count_gpus(resources: &Labels) -> u32 {
    // Kubernetes writes 2000 as `2k`.
    let count = |amount: &str| amount.replace('k', "000").parse().unwrap_or(0);
    resources.iter().map(|(_, it)| count(it)).fold(0, u32::saturating_add)
}

fn other_annotations(all: &Labels) -> Labels {
    let others =
        all.iter().filter(|(key, _)| !Node::keeps_annotation(key) && !Node::is_routine_annotation(key));
    others
        .map(|(key, value)| (key, if value.len() > Node::LONGEST_ANNOTATION { TOO_LONG } else { value }))
        .collect()
}

fn conditions(all: &[Condition]) -> Box<[NodeCondition]> {
    const BUILT_IN: [&str; 4] = ["MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable"];
    let tells = |it: &&Condition| {
        !["Ready", keys::GPU_UNHEALTHY].contains(&&*it.r#type)
            && (it.status == "True" || (it.status == "False" && !BUILT_IN.contains(&&*it.r#type)))
    };
    all.iter()
        .filter(tells)
        .map(|it| NodeCondition {
            reason: it.reason.as_str().into(),
            ..NodeCondition::new(&it.r#type, it.status == "True", it.since())
        })
        .collect()
}

fn sickness(all: &[Condition]) -> Option<Box<Sickness>> {
    let own = all.iter().find(|it| it.r#type == keys::GPU_UNHEALTHY && it.status != "False")?;
    let (reason, message) = (own.reason.clone(), syntax::one_line(&own.message));
    Some(Box::new(Sickness { is_certain: own.status == "True", reason, message, since: own.since() }))
}

/// A name that the plugin no longer offers, as after a new MIG layout, keeps its capacity for five minutes.
fn unhealthy_gpus(capacity: &Labels, offered: &Labels) -> u32 {
    let is_in_use = |name: &str| offered.contains(name) || offered.iter().next().is_none();
    let in_use: Labels = gpu_resources(capacity).iter().filter(|(name, _)| is_in_use(name)).collect();
    count_gpus(&in_use).saturating_sub(count_gpus(offered))
}

impl Condition {
    fn since(&self) -> Option<Second> {
        Second::parse(self.last_transition_time.as_deref())
    }
}

impl From<Wire> for Node {
    fn from(Wire { metadata, spec, status }: Wire) -> Self {
        let gpu_resources = gpu_resources(&status.allocatable);
        let not_ready = status.conditions.iter().find(|it| it.r#type == "Ready" && it.status != "True");
        Self {
            name: metadata.name,
            uid: metadata.uid,
            resource_version: metadata.resource_version,
            labels: metadata.labels,
            annotations: metadata.annotations.iter().filter(|(key, _)| Self::keeps_annotation(key)).collect(),
            other_annotations: other_annotations(&metadata.annotations),
            unschedulable: spec.unschedulable,
            taints: spec.taints.iter().map(RawTaint::read).collect(),
            far_dated_taints: spec.taints.into_iter().filter(RawTaint::has_far_date).collect(),
            not_ready: not_ready.is_some(),
            not_ready_since: not_ready.and_then(Condition::since),
            deleting: metadata.deletion_timestamp.is_some(),
            os_image: status.node_info.os_image,
            kernel: status.node_info.kernel_version,
            boot_id: status.node_info.boot_id,
            runtime: status.node_info.container_runtime_version,
            kubelet_version: status.node_info.kubelet_version,
            allocatable_gpus: count_gpus(&gpu_resources),
            unhealthy_gpus: unhealthy_gpus(&status.capacity, &gpu_resources),
            gpu_resources,
            conditions: conditions(&status.conditions),
            sickness: sickness(&status.conditions),
        }
    }
}
