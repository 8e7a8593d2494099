//! A cluster in memory that carries out decisions, to bring a large fleet into mid-rollout quickly.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use gpu_driver_api::keys;
use gpu_driver_decide::{Cluster, Decision, Feedback, Input, Overview, ResourceKind, Site, Update, Write};
use gpu_driver_lab::{NAMESPACE, NodeSpec};
use gpu_driver_model::{Node, Pod};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

const GROUP_LABEL: &str = "example.com/group";
const VALIDATOR: &str = "nvidia-operator-validator";
const MOST_DECISIONS: usize = 1000;

pub(super) struct Simulation {
    cluster: Cluster,
    now: Timestamp,
    serial: u64,
    /// In the order of their names.
    nodes: Vec<Node>,
    driver_pods: BTreeMap<String, Pod>,
    drivers: BTreeMap<String, Value>,
    /// By the pool label that each selects.
    sets: BTreeMap<String, Value>,
}

impl Simulation {
    /// Nodes as large as the lab's, each with a job and a validator, shared evenly among the drivers.
    pub(super) fn new(nodes: usize, drivers: usize) -> Result<Self> {
        let mut simulation = Self {
            cluster: Cluster::new(Site::new(NAMESPACE, "registry.example/gpu-driver-operator:0.1.0")),
            now: Timestamp::now(),
            serial: 0,
            nodes: Vec::new(),
            driver_pods: BTreeMap::new(),
            drivers: BTreeMap::new(),
            sets: BTreeMap::new(),
        };
        let cluster = &mut simulation.cluster;
        cluster.apply(Input::GpuClusters(applied(&json!({"metadata": {"name": "gpu-cluster"}}))?));
        let labels = json!({"app": VALIDATOR});
        let validator = json!({
            "metadata": {"name": VALIDATOR, "namespace": NAMESPACE, "uid": VALIDATOR},
            "spec": {"template": {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "check"}]}}},
        });
        cluster.apply(Input::Outlines(applied(&validator)?));
        let train = json!({"name": "train", "resources": {"limits": {"nvidia.com/gpu": "1"}}});
        let job = json!({
            "metadata": {"name": "job", "namespace": "default", "uid": "job"},
            "spec": {"template": {"spec": {"containers": [train]}}},
        });
        for (index, spec) in NodeSpec::new("gpu-node").realistic().times(nodes).into_iter().enumerate() {
            let mut node =
                Node::deserialize(spec.label(GROUP_LABEL, &driver_name(index % drivers)).to_node())?;
            node.uid.clone_from(&node.name);
            simulation.start_pod("DaemonSet", &validator, &node.name)?;
            simulation.start_pod("Job", &job, &node.name)?;
            simulation.nodes.push(node);
            simulation.publish_node(index);
        }
        for (index, name) in (0..drivers).map(driver_name).enumerate() {
            let spec =
                json!({"nodeSelector": {GROUP_LABEL: name}, "upgradePolicy": {"maxParallelUpgrades": 5}});
            let driver = json!({"metadata": {"name": name, "uid": name}, "spec": spec});
            simulation.drivers.insert(name, driver);
            simulation.change_spec(index, "version", "580.105.08")?;
        }
        Ok(simulation)
    }

    pub(super) fn decide(&mut self) -> Decision {
        self.cluster.decide(self.now, &Feedback::default())
    }

    /// Carries out decisions until one finds the cluster as wanted.
    pub(super) fn run_until(&mut self, wanted: impl Fn(&Overview) -> bool) -> Result<Overview> {
        for _ in 0..MOST_DECISIONS {
            let decision = self.decide();
            if wanted(&decision.overview) {
                return Ok(decision.overview);
            }
            decision.writes.into_iter().try_for_each(|write| self.perform(write))?;
            self.start_driver_pods()?;
        }
        bail!(
            "the simulated cluster is stuck: {:?}, with {:?} due",
            self.cluster.explain(self.now).first(),
            self.decide().writes.first()
        )
    }

    pub(super) fn relabel(&mut self, node: usize, value: &str) {
        self.nodes[node].labels = self.nodes[node].labels.with("example.com/turn", Some(value));
        self.publish_node(node);
    }

    pub(super) fn forget_derived(&mut self) {
        self.cluster.forget_derived();
    }

    /// Sets a field of a driver's spec, as a new generation.
    pub(super) fn change_spec(&mut self, driver: usize, field: &str, value: &str) -> Result<()> {
        let generation = self.serial;
        self.edit_driver(&driver_name(driver), |driver| {
            (driver["spec"][field], driver["metadata"]["generation"]) = (value.into(), generation.into());
        })
    }

    fn perform(&mut self, write: Write) -> Result<()> {
        match write {
            Write::PatchNode { name, patch, .. } => {
                let index =
                    self.nodes.binary_search_by(|node| node.name.cmp(&name)).ok().context("no such node")?;
                patch.apply(&mut self.nodes[index]);
                self.publish_node(index);
            }
            Write::Fence(pod, token) => {
                let pod = self.driver_pods.get_mut(&pod.node).context("no such driver pod")?;
                pod.driver.as_mut().context("not a driver pod")?.fence = token;
                self.cluster.apply(Input::Pods(Update::Applied(pod.clone())));
            }
            Write::Evict(pod) | Write::DeletePod { pod, .. } => {
                if self.driver_pods.get(&pod.node).is_some_and(|driver| driver.uid == pod.uid) {
                    self.driver_pods.remove(&pod.node);
                }
                let mut gone = Pod::default();
                (gone.uid, gone.node) = (pod.uid, pod.node);
                self.cluster.apply(Input::Pods(Update::Deleted(gone)));
            }
            Write::PutDaemonSet(set) => {
                let mut set = serde_json::to_value(set)?;
                let pool = set["spec"]["template"]["spec"]["nodeSelector"][keys::POOL].as_str();
                let pool = pool.context("a DaemonSet selects no pool")?.to_owned();
                let old = self.sets.remove(&pool).unwrap_or_default();
                let generation = old["metadata"]["generation"].as_u64().unwrap_or(0)
                    + u64::from(old["spec"] != set["spec"]);
                set["metadata"]["uid"] = set["metadata"]["name"].clone();
                set["metadata"]["resourceVersion"] = self.next_version().into();
                set["metadata"]["generation"] = generation.into();
                set["status"] = json!({"observedGeneration": generation});
                self.cluster.apply(Input::Sets(applied(&set)?));
                self.sets.insert(pool, set);
            }
            Write::ApplyCompanion(companion) => {
                self.cluster.apply(Input::Companions(companion.kind, applied(&companion.body)?));
            }
            Write::SetFinalizers { resource, finalizers, .. }
                if resource.kind == ResourceKind::NvidiaDriver =>
            {
                self.edit_driver(&resource.name, |driver| {
                    driver["metadata"]["finalizers"] = finalizers.into()
                })?;
            }
            Write::SetStatus { resource, status, .. } if resource.kind == ResourceKind::NvidiaDriver => {
                self.edit_driver(&resource.name, |driver| driver["status"] = json!(status))?;
            }
            Write::SetStatus { status, .. } => {
                let gpu_cluster = json!({"metadata": {"name": "gpu-cluster"}, "status": status});
                self.cluster.apply(Input::GpuClusters(applied(&gpu_cluster)?));
            }
            other => bail!("the simulation cannot carry out {other:?}"),
        }
        Ok(())
    }

    /// Does the work of the DaemonSet controller and the kubelets.
    fn start_driver_pods(&mut self) -> Result<()> {
        let bare = self.nodes.iter().filter(|node| !self.driver_pods.contains_key(&node.name));
        let due = bare.filter_map(|node| {
            Some((node.name.clone(), self.sets.get(node.labels.get(keys::POOL)?)?.clone()))
        });
        for (node, set) in due.collect::<Vec<_>>() {
            let pod = self.start_pod("DaemonSet", &set, &node)?;
            self.driver_pods.insert(node, pod);
        }
        Ok(())
    }

    fn start_pod(&mut self, kind: &str, owner: &Value, node: &str) -> Result<Pod> {
        let (mut pod, version) = (owner["spec"]["template"].clone(), self.next_version());
        let metadata = &mut pod["metadata"];
        metadata["name"] =
            format!("{}-{version}", owner["metadata"]["name"].as_str().unwrap_or_default()).into();
        metadata["namespace"] = owner["metadata"]["namespace"].clone();
        metadata["uid"] = format!("{version:0>36}").into();
        metadata["resourceVersion"] = version.into();
        metadata["ownerReferences"] =
            json!([{"kind": kind, "uid": owner["metadata"]["uid"], "controller": true}]);
        pod["spec"]["nodeName"] = node.into();
        pod["status"] = json!({"phase": "Running", "containerStatuses": [{"ready": true}]});
        let pod = Pod::deserialize(pod)?;
        self.cluster.apply(Input::Pods(Update::Applied(pod.clone())));
        Ok(pod)
    }

    fn publish_node(&mut self, index: usize) {
        self.nodes[index].resource_version = self.next_version();
        self.cluster.apply(Input::Nodes(Update::Applied(self.nodes[index].clone())));
    }

    fn edit_driver(&mut self, name: &str, edit: impl FnOnce(&mut Value)) -> Result<()> {
        let version = self.next_version();
        let driver = self.drivers.get_mut(name).context("no such driver")?;
        edit(driver);
        driver["metadata"]["resourceVersion"] = version.into();
        self.cluster.apply(Input::Drivers(applied(driver)?));
        Ok(())
    }

    fn next_version(&mut self) -> String {
        self.serial += 1;
        self.serial.to_string()
    }
}

fn driver_name(index: usize) -> String {
    format!("group-{index}")
}

fn applied<'a, T: Deserialize<'a>>(object: &'a Value) -> Result<Update<T>> {
    Ok(Update::Applied(T::deserialize(object)?))
}
