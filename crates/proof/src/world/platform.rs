//! The DaemonSet controller, the kubelets, and driver-manager as far as the operator meets it.

use std::collections::{BTreeMap, BTreeSet};

use gpu_driver_api::keys;
use gpu_driver_model::cordon::{self, Holder};
use gpu_driver_model::{Node, NodePatch, Phase, Pod};

use super::{Step, World};
use crate::judge::{Memory, Permit};
use crate::shared::{Row, Shared};
use crate::store::{Object, Set, modules, version};
use crate::{CRASHING, GPUS, LOSSY, MISSING, POLICY, UNSOUND};

/// What is true of a node but is in no object.
#[derive(Clone, Default, Hash)]
pub(crate) struct Machine {
    name: String,
    pub(super) pods_made: u32,
    /// By DaemonSet.
    pub(crate) component_pods_made: BTreeMap<String, u32>,
    /// The digest of the modules in its kernel.
    pub(super) loaded: Option<String>,
    pub(crate) pulled: BTreeSet<String>,
    /// Whether it offers the GPUs that its driver finds. Other nodes offer none.
    pub(crate) has_plugin: bool,
    pub(crate) has_own_mark: bool,
    pub(crate) is_sick: bool,
    pub(crate) owes_reboot: bool,
    /// The tests that have passed, each after the UID of the driver pod that it ran on.
    pub(crate) passed: BTreeSet<(String, String)>,
    pub(crate) memory: Memory,
}

impl Row for Machine {
    fn key(&self) -> &str {
        &self.name
    }
}

/// What the kubelet, or the pod's driver-manager, does next.
enum Work {
    Bind,
    Remove,
    FailPull,
    Pull,
    AskForSlot,
    Test,
    Cordon,
    Evict(String),
    Start,
    StartComponent,
}

fn wants(set: &Set, node: &Node) -> bool {
    set.observed.as_ref().is_some_and(|(_, template)| template.scheduling.selects(&node.name, &node.labels))
}

impl World {
    pub(crate) fn edit_machine<T>(&mut self, name: &str, edit: impl FnOnce(&mut Machine) -> T) -> T {
        let known = self.machines.get(name).map(|machine| Machine::clone(machine));
        let mut machine = known.unwrap_or_else(|| Machine { name: name.into(), ..Machine::default() });
        let result = edit(&mut machine);
        self.machines.put(&machine.into(), true);
        result
    }

    pub(super) fn platform_steps(&self) -> impl Iterator<Item = Step> {
        let Self { truth, .. } = self;
        let is_behind = |set: &&Shared<Set>| {
            set.observed.as_ref().is_none_or(|(generation, _)| *generation != set.generation)
                || set.desired != self.desired(set)
                || self.is_ownerless(set)
        };
        let needs_work =
            |node: &&Shared<Node>| self.unwanted_pod(node).is_some() || self.lacking_set(node).is_some();
        let sets = truth.sets.iter().filter(is_behind).map(|set| Step::Observe(set.name.clone()));
        let nodes = truth.nodes.iter().filter(needs_work).map(|node| Step::Reconcile(node.name.clone()));
        let pods = truth.pods.iter().filter(|pod| self.work(pod).is_some());
        sets.chain(nodes).chain(pods.map(|pod| Step::Kubelet(pod.name.clone())))
    }

    /// The operator only tells none from some.
    fn desired(&self, set: &Set) -> i32 {
        self.truth.nodes.iter().any(|node| wants(set, node)).into()
    }

    fn is_ownerless(&self, set: &Set) -> bool {
        set.template.owner_uid != POLICY
            && !self.truth.drivers.iter().any(|driver| driver.uid == set.template.owner_uid)
            && !self.is_anchored(set)
    }

    /// Whether a companion, whose UID is its key, is among its owners.
    pub(super) fn is_anchored(&self, set: &Set) -> bool {
        let mut owners = set.template.object.metadata.owner_references.iter().flatten();
        owners.any(|owner| self.truth.companions.get(&owner.uid).is_some())
    }

    pub(super) fn observe(&mut self, name: &str) {
        let Some(set) = self.truth.sets.get(name).cloned() else { return };
        if self.is_ownerless(&set) {
            return self.publish(Object::Set(set), false);
        }
        let set = Set { observed: Some((set.generation, set.template.clone())), ..Set::clone(&set) };
        self.put_set(Set { desired: self.desired(&set), ..set });
    }

    fn is_unwanted(&self, pod: &Pod, node: &Node) -> bool {
        let set = self.truth.set_of(pod);
        // Of two pods the controller keeps one that is scheduled, and then the older.
        let rank = |pod: &Pod| (pod.unscheduled, pod.uid.len(), pod.uid.clone());
        let is_kept_instead = |other: &Pod| {
            other.uid != pod.uid
                && !other.terminating
                && self.truth.set_of(other) == set
                && rank(other) < rank(pod)
        };
        let is_excess = || self.truth.drivers_on(&node.name).any(|other| is_kept_instead(other));
        !pod.terminating && (set.is_none_or(|set| !wants(set, node)) || is_excess())
    }

    fn unwanted_pod<'a>(&'a self, node: &'a Node) -> Option<&'a Shared<Pod>> {
        let mut of_sets =
            self.truth.pods_on(&node.name).filter(|pod| pod.is_driver() || pod.component.is_some());
        of_sets.find(|pod| self.is_unwanted(pod, node))
    }

    fn lacking_set(&self, node: &Node) -> Option<&Shared<Set>> {
        let of_sets =
            || self.truth.pods_on(&node.name).filter(|pod| pod.is_driver() || pod.component.is_some());
        let has_pod = |set| of_sets().any(|pod| self.truth.set_of(pod) == Some(set));
        let may_create = self.refusal_of_new_pods().is_none();
        self.truth.sets.iter().find(|set| may_create && !has_pod(set) && wants(set, node))
    }

    pub(super) fn reconcile(&mut self, name: &str) {
        let Some(node) = self.truth.nodes.get(name).cloned() else { return };
        if let Some(pod) = self.unwanted_pod(&node).cloned() {
            self.judge_removal(&pod, Permit::UNLABELLED);
            self.delete_pod(&pod);
        } else if let Some(set) = self.lacking_set(&node).cloned()
            && let Some((_, template)) = &set.observed
        {
            let mut pod = template.pod.clone();
            pod.node = name.into();
            if pod.component.is_some() {
                return self.add_component_pod(&set, pod);
            }
            pod.driver.iter_mut().for_each(|driver| driver.owner_uid.clone_from(&set.uid));
            self.add_pod(pod);
            self.edit_machine(name, |machine| machine.memory.moved_early = false);
        }
    }

    fn work(&self, pod: &Pod) -> Option<Work> {
        if pod.phase != Phase::Pending && !pod.terminating {
            return self.has_layout_to_apply(pod).then_some(Work::StartComponent);
        }
        let node = self.truth.nodes.get(&pod.node).filter(|node| !node.not_ready)?;
        if pod.terminating {
            return Some(Work::Remove);
        } else if pod.component.is_some() {
            return self.component_can_start(pod).then_some(Work::StartComponent);
        } else if pod.labels.contains(keys::TEST) {
            return Some(Work::Test);
        } else if pod.unscheduled {
            let is_alone = self.truth.drivers_on(&node.name).count() == 1;
            return is_alone.then_some(Work::Bind);
        } else if version(pod) == MISSING {
            return (!pod.driver.as_ref()?.pull_failed).then_some(Work::FailPull);
        } else if !pod.is_driver() {
            return Some(Work::Pull);
        }
        // The controller's pods are bound as they are made, and wait here for their anti-affinity instead.
        let has_rival = pod.name == pod.uid
            && self.truth.drivers_on(&node.name).any(|other| other.uid != pod.uid && !other.unscheduled);
        // The DaemonSet controller removes a pod in less time than a driver takes to start.
        if self.is_unwanted(pod, node) || (has_rival && self.truth.set_of(pod)?.template.exclusive) {
            return None;
        }
        let loaded = self.machines.get(&node.name)?.loaded.as_deref();
        let mut jobs = self.truth.jobs_on(&node.name).peekable();
        let must_empty = loaded.is_some_and(|loaded| loaded != modules(pod)) && jobs.peek().is_some();
        let managed = node.annotations.is_true(keys::UPGRADE_ENABLED);
        match must_empty {
            _ if managed && node.annotations.contains(keys::SAFE_LOAD) => None,
            false => Some(Work::Start),
            true if managed => Some(Work::AskForSlot),
            true if !(node.unschedulable && node.annotations.contains(keys::MANAGER_CORDON)) => {
                Some(Work::Cordon)
            }
            true => jobs.find(|job| !job.terminating).map(|job| Work::Evict(job.name.clone())),
        }
    }

    pub(super) fn run_kubelet(&mut self, name: &str) {
        let Some(pod) = self.truth.pods.get(name).cloned() else { return };
        let Some((work, node)) = self.work(&pod).zip(self.truth.nodes.get(&pod.node).cloned()) else {
            return;
        };
        let mut patch = NodePatch::default();
        if pod.runs_manager && matches!(work, Work::Remove | Work::Start) {
            patch.annotate(&node, keys::SAFE_LOAD, None);
            cordon::release(&node, Holder::Manager, &mut patch);
        }
        match work {
            Work::AskForSlot => patch.annotate(&node, keys::SAFE_LOAD, Some("driver-manager")),
            Work::Cordon => cordon::cordon(&node, Holder::Manager, &mut patch),
            _ => {}
        }
        if !patch.is_empty() {
            self.patch_node(&node.name, &patch, Permit::default());
        }
        match work {
            Work::AskForSlot | Work::Cordon => {}
            Work::Bind => self.edit_pod(name, |pod| pod.unscheduled = false),
            Work::Remove => self.publish(Object::Pod(pod), false),
            Work::Evict(job) => self.edit_pod(&job, |job| job.terminating = true),
            Work::FailPull => {
                self.edit_pod(name, |pod| pod.driver.iter_mut().for_each(|it| it.pull_failed = true))
            }
            Work::Pull => {
                self.edit_machine(&node.name, |machine| machine.pulled.insert(version(&pod).into()));
                self.edit_pod(name, |pod| pod.phase = Phase::Finished);
            }
            Work::Test if self.run_remedy(&pod) => {}
            Work::Test => self.run_test(&pod),
            Work::Start => self.start_driver(&pod),
            Work::StartComponent => self.start_component(&pod),
        }
    }

    fn run_test(&mut self, test: &Pod) {
        let driver =
            self.truth.drivers_on(&test.node).find(|pod| pod.ready && version(pod) != UNSOUND).cloned();
        if let Some((driver, name)) = driver.as_ref().zip(test.labels.get(keys::TEST)) {
            self.edit_machine(&test.node, |machine| machine.passed.insert((driver.uid.clone(), name.into())));
        }
        self.edit_pod(&test.name, |pod| {
            (pod.unscheduled, pod.phase, pod.failed) = (false, Phase::Finished, driver.is_none())
        });
    }

    pub(super) fn offer_gpus(&mut self, name: &str, count: u32) {
        if self.machines.get(name).is_some_and(|machine| machine.has_plugin) {
            self.edit_node(name, |node| {
                node.allocatable_gpus = count;
                node.gpu_resources = [("nvidia.com/gpu", count.to_string())].into_iter().collect();
            });
        }
    }

    fn start_driver(&mut self, pod: &Pod) {
        let works = version(pod) != CRASHING;
        // driver-manager stops the components before it unloads a driver.
        if self
            .machines
            .get(&pod.node)
            .and_then(|it| it.loaded.as_deref())
            .is_some_and(|it| it != modules(pod))
        {
            self.remove_pods(&pod.node, |pod| pod.component.is_some());
        }
        self.offer_gpus(&pod.node, GPUS - u32::from(version(pod) == LOSSY));
        self.edit_machine(&pod.node, |machine| {
            machine.loaded = works.then(|| modules(pod).into());
            machine.pulled.insert(version(pod).into());
        });
        self.edit_pod(&pod.name, |pod| {
            (pod.phase, pod.ready, pod.runs_manager) = (Phase::Running, works, false);
            pod.driver.iter_mut().for_each(|driver| driver.restarts = if works { 0 } else { 11 });
        });
        self.judge_start(pod, works);
    }
}
