//! Ways to make pods misbehave, which apply also to pods that already exist.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::components::{DEVICE_PLUGIN_APP, DRA_PLUGIN_APP, TOOLKIT_APP, VALIDATOR_APP};
use crate::Lab;
use crate::workloads::COMPONENT_LABEL;

/// A choice of pods; every part that is set must match.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Pods {
    node: Option<String>,
    name: Option<String>,
    image: Option<String>,
    labels: BTreeMap<String, String>,
}

impl Pods {
    /// Every pod.
    pub fn all() -> Self {
        Self::default()
    }

    /// GPU driver pods.
    pub fn drivers() -> Self {
        Self::all().label(COMPONENT_LABEL, "nvidia-driver")
    }

    /// Validators, the operator's or those of [`Lab::add_validator`].
    pub fn validators() -> Self {
        Self::app(VALIDATOR_APP)
    }

    /// The container toolkit's pods, for any runtime.
    pub fn toolkits() -> Self {
        Self::app(TOOLKIT_APP)
    }

    /// The device plugin's pods.
    pub fn device_plugins() -> Self {
        Self::app(DEVICE_PLUGIN_APP)
    }

    /// The DRA kubelet plugin's pods.
    pub fn dra_plugins() -> Self {
        Self::app(DRA_PLUGIN_APP)
    }

    /// The pods with this `app` label.
    pub fn app(name: &str) -> Self {
        Self::all().label("app", name)
    }

    /// Only those on this node.
    pub fn on(self, node: &str) -> Self {
        Self { node: Some(node.into()), ..self }
    }

    /// Only those whose name starts with this.
    pub fn named(self, prefix: &str) -> Self {
        Self { name: Some(prefix.into()), ..self }
    }

    /// Only those with a container whose image contains this.
    pub fn image(self, part: &str) -> Self {
        Self { image: Some(part.into()), ..self }
    }

    /// Only those with this label.
    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.labels.insert(key.into(), value.into());
        self
    }

    fn matches(&self, pod: &Pod) -> bool {
        let Some(spec) = &pod.spec else { return false };
        let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
        let mut images = containers.filter_map(|container| container.image.as_ref());
        self.node.as_ref().is_none_or(|node| spec.node_name.as_ref() == Some(node))
            && self.name.as_ref().is_none_or(|prefix| pod.name_any().starts_with(prefix))
            && self.image.as_ref().is_none_or(|part| images.any(|image| image.contains(part)))
            && self.labels.iter().all(|(key, value)| pod.labels().get(key) == Some(value))
    }
}

/// A fault in force, to be given to [`Lab::release`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fault(u64);

enum Rule {
    Unpullable { image: String },
    CrashLoop { image: String, restarts: u32 },
    NoDigestPath { image: String },
    LosesGpus { image: String, count: u32 },
    FailsRun { pods: Pods, last_words: String },
    FailsLayout(String),
    Loading(Pods),
    Unready(Pods),
    Terminating(Pods),
}

#[derive(Default)]
pub(super) struct Faults {
    rules: BTreeMap<Fault, Rule>,
    issued: u64,
}

impl Faults {
    pub(super) fn cannot_pull(&self, name: &str) -> bool {
        self.rules.values().any(|rule| matches!(rule, Rule::Unpullable { image } if name.contains(image)))
    }

    pub(super) fn crash_count(&self, name: &str) -> Option<u32> {
        self.rules.values().rev().find_map(|rule| match rule {
            Rule::CrashLoop { image, restarts } if name.contains(image) => Some(*restarts),
            _ => None,
        })
    }

    pub(super) fn lacks_digest_path(&self, name: &str) -> bool {
        self.rules.values().any(|rule| matches!(rule, Rule::NoDigestPath { image } if name.contains(image)))
    }

    pub(super) fn gpus_lost_by(&self, name: &str) -> u32 {
        let lost = self.rules.values().find_map(|rule| match rule {
            Rule::LosesGpus { image, count } if name.contains(image) => Some(*count),
            _ => None,
        });
        lost.unwrap_or(0)
    }

    pub(super) fn last_words_of(&self, pod: &Pod) -> Option<&str> {
        self.rules.values().find_map(|rule| match rule {
            Rule::FailsRun { pods, last_words } if pods.matches(pod) => Some(last_words.as_str()),
            _ => None,
        })
    }

    pub(super) fn fails_layout(&self, name: &str) -> bool {
        self.rules.values().any(|rule| matches!(rule, Rule::FailsLayout(layout) if layout == name))
    }

    pub(super) fn holds_loading(&self, pod: &Pod) -> bool {
        self.rules.values().any(|rule| matches!(rule, Rule::Loading(pods) if pods.matches(pod)))
    }

    pub(super) fn holds_unready(&self, pod: &Pod) -> bool {
        self.rules.values().any(|rule| matches!(rule, Rule::Unready(pods) if pods.matches(pod)))
    }

    pub(super) fn holds_terminating(&self, pod: &Pod) -> bool {
        self.rules.values().any(|rule| matches!(rule, Rule::Terminating(pods) if pods.matches(pod)))
    }
}

impl Lab {
    /// Containers whose image contains `image` wait in `ImagePullBackOff`.
    pub fn fail_pulls(&self, image: &str) -> Fault {
        self.inject(Rule::Unpullable { image: image.into() })
    }

    /// Containers whose image contains `image` are in `CrashLoopBackOff` with this restart count.
    /// Pods with `restartPolicy: Never` are spared: they are taken to run something else than its entry point.
    pub fn crash_loop(&self, image: &str, restarts: u32) -> Fault {
        self.inject(Rule::CrashLoop { image: image.into(), restarts })
    }

    /// Driver images that contain `image` are old builds: like precompiled ones and the vGPU manager, they
    /// neither read nor store the digest, and so crash over any modules that are in use.
    pub fn without_digest_path(&self, image: &str) -> Fault {
        self.inject(Rule::NoDigestPath { image: image.into() })
    }

    /// Driver images that contain `image` start and turn ready, but their nodes offer `count` GPUs fewer.
    pub fn lose_gpus(&self, image: &str, count: u32) -> Fault {
        self.inject(Rule::LosesGpus { image: image.into(), count })
    }

    /// Those of these pods that have `restartPolicy: Never` exit with status 1, and this as the end of their log.
    /// In those that build modules, the build fails with it.
    pub fn fail_runs(&self, pods: Pods, last_words: &str) -> Fault {
        self.inject(Rule::FailsRun { pods, last_words: last_words.into() })
    }

    /// MIG managers fail to apply this layout, and leave the components that they have stopped paused.
    pub fn fail_layout(&self, name: &str) -> Fault {
        self.inject(Rule::FailsLayout(name.into()))
    }

    /// These driver pods start, but do not yet load their modules. One that has no startup or readiness
    /// probe is ready all the same. In those that build modules, the build does not end.
    pub fn hold_loading(&self, pods: Pods) -> Fault {
        self.inject(Rule::Loading(pods))
    }

    /// These pods run but are not ready.
    pub fn hold_unready(&self, pods: Pods) -> Fault {
        self.inject(Rule::Unready(pods))
    }

    /// These pods, once deleted, stay terminating.
    pub fn hold_terminating(&self, pods: Pods) -> Fault {
        self.inject(Rule::Terminating(pods))
    }

    /// Ends one fault.
    pub fn release(&self, fault: Fault) {
        self.kubelet.world.send_modify(|world| drop(world.faults.rules.remove(&fault)));
    }

    /// Ends every fault.
    pub fn release_all(&self) {
        self.kubelet.world.send_modify(|world| world.faults.rules.clear());
    }

    /// How long pods take from binding to running, from now on. It begins at zero.
    pub fn set_start_delay(&self, delay: Duration) {
        self.kubelet.world.send_modify(|world| world.start_delay = delay);
    }

    /// How long running pods take to stop once deleted, from now on, if their grace period allows. They hold
    /// their GPUs until then. It begins at 300 ms.
    pub fn set_stop_delay(&self, delay: Duration) {
        self.kubelet.world.send_modify(|world| world.stop_delay = delay);
    }

    fn inject(&self, rule: Rule) -> Fault {
        let mut fault = Fault(0);
        self.kubelet.world.send_modify(|world| {
            world.faults.issued += 1;
            fault = Fault(world.faults.issued);
            world.faults.rules.insert(fault, rule);
        });
        fault
    }
}
