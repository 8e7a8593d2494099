//! The objects of a cluster: as they are, or as the operator's watches have shown them.

use std::collections::BTreeMap;

use gpu_driver_api::keys;
use gpu_driver_model::{Node, Pod, Scheduling, is_newer};
use gpu_driver_render::CompanionKind;
use k8s_openapi::api::apps::v1::DaemonSet;
use serde_json::Value;

use crate::shared::{Row, Shared, Table, digest};
use crate::{DEFAULT, TEAM, version_of};

/// One of the operator's watches. Each is in order, but any may be behind the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Watch {
    /// Nodes.
    Nodes,
    /// Pods.
    Pods,
    /// NVIDIADrivers and the ClusterPolicy.
    Drivers,
    /// DaemonSets, and their ServiceAccounts and the like.
    Sets,
}

impl Watch {
    /// Every watch.
    pub const ALL: [Self; 4] = [Self::Nodes, Self::Pods, Self::Drivers, Self::Sets];
}

/// An NVIDIADriver.
#[derive(Clone, Hash)]
pub(crate) struct Driver {
    pub(crate) name: String,
    pub(crate) uid: String,
    pub(crate) resource_version: u32,
    pub(crate) generation: i64,
    pub(crate) deleting: bool,
    pub(crate) finalizers: Vec<String>,
    pub(crate) annotations: BTreeMap<&'static str, String>,
    pub(crate) spec: Shared<Value>,
    pub(crate) status: Shared<Value>,
    /// The rollout that a wipe took out of status. It binds the operator until that stores one again.
    pub(crate) wiped_rollout: Shared<Value>,
}

impl Driver {
    pub(crate) fn policy(&self) -> &Value {
        &self.spec["upgradePolicy"]
    }

    pub(crate) fn rollout(&self) -> &Value {
        if self.status["rollout"].is_null() { &self.wiped_rollout } else { &self.status["rollout"] }
    }

    pub(crate) fn wipe_status(&mut self) {
        self.wiped_rollout = self.rollout().clone().into();
        self.status = Value::Null.into();
    }

    pub(crate) fn is_automatic(&self) -> bool {
        self.policy()["autoUpgrade"] != false
    }

    pub(crate) fn is_rolled_back(&self) -> bool {
        self.rollout()["phase"] == "RolledBack"
    }

    /// The version that its nodes should end up with.
    pub(crate) fn version_in_force(&self) -> &str {
        let last_ready = self.rollout()["lastReady"]["image"].as_str().filter(|_| self.is_rolled_back());
        last_ready.map(version_of).or(self.spec["version"].as_str()).unwrap_or_default()
    }
}

/// A DaemonSet as the operator wrote it, read once for the controller and the scheduler.
pub(crate) struct Template {
    pub(crate) object: DaemonSet,
    pub(crate) spec_digest: u64,
    pub(crate) owner_uid: String,
    pub(crate) scheduling: Scheduling,
    pub(crate) pod: Pod,
    /// Its anti-affinity keeps its pods off a node that has a driver pod.
    pub(crate) exclusive: bool,
    /// The pod that only the operator makes, while `pod` is that of the proven driver.
    pub(crate) on_trial: Option<Pod>,
}

impl Template {
    /// The pod that every node is to have in the end.
    pub(crate) fn newest(&self) -> &Pod {
        self.on_trial.as_ref().unwrap_or(&self.pod)
    }
}

/// A DaemonSet.
#[derive(Clone, Hash)]
pub(crate) struct Set {
    pub(crate) name: String,
    pub(crate) uid: String,
    pub(crate) resource_version: u32,
    pub(crate) generation: i64,
    pub(crate) template: Shared<Template>,
    /// The generation that the DaemonSet controller knows, and so the template from which it makes pods.
    pub(crate) observed: Option<(i64, Shared<Template>)>,
    pub(crate) desired: i32,
}

#[derive(Clone, Hash)]
pub(crate) struct Companion {
    pub(crate) key: String,
    pub(crate) kind: CompanionKind,
    pub(crate) body: Value,
}

macro_rules! rows {
    ($($type:ty: $key:ident),*) => {$(
        impl Row for $type {
            fn key(&self) -> &str {
                &self.$key
            }
        }
    )*};
}
rows!(Node: name, Pod: name, Driver: name, Set: name, Companion: key);

#[derive(Clone, PartialEq, Hash)]
pub(crate) enum Object {
    Node(Shared<Node>),
    Pod(Shared<Pod>),
    Driver(Shared<Driver>),
    /// The spec of the ClusterPolicy.
    Policy(Shared<Value>),
    Set(Shared<Set>),
    Companion(Shared<Companion>),
}

impl Object {
    pub(crate) fn node(node: Node) -> Self {
        let taints: Vec<_> = node.taints.iter().map(|taint| &taint.key).collect();
        let spec = (&node.labels, &node.annotations, node.unschedulable, taints);
        let raised: Vec<_> = node.conditions.iter().map(|condition| condition.since).collect();
        let identity = digest(&(
            &node.uid,
            &node.resource_version,
            spec,
            (node.allocatable_gpus, node.unhealthy_gpus),
            raised,
            node.not_ready,
            &node.boot_id,
        ));
        Self::Node(Shared::known_by(identity, node))
    }

    pub(crate) fn watch(&self) -> Watch {
        match self {
            Self::Node(_) => Watch::Nodes,
            Self::Pod(_) => Watch::Pods,
            Self::Driver(_) | Self::Policy(_) => Watch::Drivers,
            Self::Set(_) | Self::Companion(_) => Watch::Sets,
        }
    }
}

/// What a watch reports.
#[derive(Clone, PartialEq, Hash)]
pub(crate) struct Event {
    pub(crate) object: Object,
    pub(crate) exists: bool,
}

#[derive(Clone, Default, PartialEq, Hash)]
pub(crate) struct Store {
    pub(crate) nodes: Table<Node>,
    pub(crate) pods: Table<Pod>,
    pub(crate) drivers: Table<Driver>,
    /// Null in a world without components.
    pub(crate) policy: Shared<Value>,
    pub(crate) sets: Table<Set>,
    pub(crate) companions: Table<Companion>,
}

impl Store {
    pub(crate) fn apply(&mut self, Event { object, exists }: &Event) {
        match object {
            Object::Node(node) => {
                // The answer to a request can be ahead of the watch.
                let is_old = |known: &Shared<Node>| is_newer(&known.resource_version, &node.resource_version);
                if !(*exists && self.nodes.get(&node.name).is_some_and(is_old)) {
                    self.nodes.put(node, *exists);
                }
            }
            Object::Pod(pod) => self.pods.put(pod, *exists),
            Object::Driver(driver) => self.drivers.put(driver, *exists),
            Object::Policy(spec) => self.policy = spec.clone(),
            Object::Set(set) => self.sets.put(set, *exists),
            Object::Companion(companion) => self.companions.put(companion, *exists),
        }
    }

    pub(crate) fn pods_on<'a>(&'a self, node: &'a str) -> impl Iterator<Item = &'a Shared<Pod>> {
        self.pods.iter().filter(move |pod| pod.node == node)
    }

    pub(crate) fn drivers_on<'a>(&'a self, node: &'a str) -> impl Iterator<Item = &'a Shared<Pod>> {
        self.pods_on(node).filter(|pod| pod.is_driver())
    }

    /// GPU pods, terminating ones included.
    pub(crate) fn jobs_on<'a>(&'a self, node: &'a str) -> impl Iterator<Item = &'a Shared<Pod>> {
        self.pods_on(node).filter(|pod| pod.requests_gpu)
    }

    pub(crate) fn set_of(&self, pod: &Pod) -> Option<&Shared<Set>> {
        let of_driver = pod.driver.as_ref().map(|it| &*it.owner_uid);
        let owner = of_driver.or(pod.component.as_ref().map(|it| &*it.owner_uid))?;
        self.sets.iter().find(|set| set.uid == owner)
    }

    /// The driver that should be on a node.
    pub(crate) fn owner(&self, node: &Node) -> Option<&Shared<Driver>> {
        let has_gpu = node.labels.is_true(keys::GPU_PRESENT) || node.labels.is_true(keys::nfd::GPU[0]);
        let named = node.labels.get(TEAM).into_iter().chain([DEFAULT]);
        named.filter_map(|name| self.drivers.get(name)).find(|driver| has_gpu && !driver.deleting)
    }
}

/// The driver version that a pod runs or pulls.
pub(crate) fn version(pod: &Pod) -> &str {
    pod.driver.as_ref().map_or("", |driver| version_of(&driver.image))
}

/// Identifies the modules that a driver pod loads.
pub(crate) fn modules(pod: &Pod) -> &str {
    pod.driver.as_ref().map_or("", |driver| &driver.digest)
}
