//! A large fleet in memory, with the default components, that is quickly brought into mid-rollout.

use anyhow::{Result, bail};
use gpu_driver_api::keys;
use gpu_driver_decide::{Decision, Feedback, Input, Overview, Site, Update};
use gpu_driver_lab::{NAMESPACE, NodeSpec};
use gpu_driver_model::{Node, Pod};
use gpu_driver_sim::Sim;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

const GROUP_LABEL: &str = "example.com/group";
const MOST_DECISIONS: usize = 20_000;

pub(super) struct Simulation {
    cluster: Sim,
    now: Timestamp,
    nodes: Vec<String>,
    drivers: Vec<Value>,
}

impl Simulation {
    /// Nodes as large as the lab's, each with a job, shared evenly among the drivers.
    pub(super) fn new(nodes: usize, drivers: usize) -> Result<Self> {
        let image =
            |name: &str| if name.ends_with("_IMAGE") { "registry.example/image:1" } else { "" }.into();
        let (mut cluster, now) = (Sim::new(Site::from_environment(NAMESPACE, image)), Timestamp::now());
        let spec = json!({"driver": {"useNvidiaDriverCRD": true}, "dcgm": {"enabled": false}});
        let metadata = json!({"name": "cluster-policy"});
        let policy = json!({"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "metadata": metadata, "spec": spec});
        cluster.submit(&policy, now)?;

        let train = json!({"name": "train", "resources": {"limits": {"nvidia.com/gpu": "1"}}});
        let owners = json!([{"kind": "Job", "uid": "job", "controller": true}]);
        let metadata = json!({"namespace": "default", "ownerReferences": owners});
        let mut job = Pod::deserialize(json!({"metadata": metadata, "spec": {"containers": [train]}}))?;
        let mut names = Vec::new();
        for (index, spec) in NodeSpec::new("gpu-node").realistic().times(nodes).into_iter().enumerate() {
            let mut node =
                Node::deserialize(spec.label(GROUP_LABEL, &driver_name(index % drivers)).to_node())?;
            (node.uid, job.name) = (node.name.clone(), format!("job-{index}"));
            cluster.run_pod(job.clone(), &node.name);
            names.push(node.name.clone());
            cluster.apply(Input::Nodes(Update::Applied(node)));
        }

        let driver = |name| {
            let metadata = json!({"name": name, "finalizers": [keys::FINALIZER]});
            let spec =
                json!({"nodeSelector": {GROUP_LABEL: name}, "upgradePolicy": {"maxParallelUpgrades": 5}});
            json!({"apiVersion": "nvidia.com/v1alpha1", "kind": "NVIDIADriver", "metadata": metadata, "spec": spec})
        };
        let all = (0..drivers).map(driver_name).map(driver).collect();
        let mut simulation = Self { cluster, now, nodes: names, drivers: all };
        (0..drivers).try_for_each(|index| simulation.change_spec(index, "version", "580.105.08"))?;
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
            decision.writes.into_iter().for_each(|write| _ = self.cluster.write(write));
            self.cluster.run_kubelets();
        }
        bail!(
            "the simulated cluster is stuck: {:?}, with {:?} due",
            self.cluster.explain(self.now).first(),
            self.decide().writes.first()
        )
    }

    pub(super) fn relabel(&mut self, node: usize, value: &str) {
        let relabel = |node: &mut Node| node.labels = node.labels.with("example.com/turn", Some(value));
        self.cluster.edit_node(&self.nodes[node], relabel);
    }

    pub(super) fn set_cordon(&mut self, node: usize, is_cordoned: bool) {
        self.cluster.edit_node(&self.nodes[node], |node| node.unschedulable = is_cordoned);
    }

    /// Carries out decisions until there is nothing to write. No kubelet moves meanwhile.
    pub(super) fn finish_writes(&mut self) -> Result<()> {
        for _ in 0..MOST_DECISIONS {
            let writes = self.decide().writes;
            if writes.into_iter().map(|write| self.cluster.write(write)).filter(|is_made| *is_made).count()
                == 0
            {
                return Ok(());
            }
        }
        bail!("the writes do not end: {:?}", self.decide().writes.first())
    }

    pub(super) fn forget_derived(&mut self) {
        self.cluster.forget_derived();
    }

    /// Sets a field of a driver's spec, as a new generation.
    pub(super) fn change_spec(&mut self, driver: usize, field: &str, value: &str) -> Result<()> {
        self.drivers[driver]["spec"][field] = value.into();
        self.cluster.submit(&self.drivers[driver], self.now)?;
        Ok(())
    }
}

fn driver_name(index: usize) -> String {
    format!("group-{index}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_node_runs_the_default_components() -> Result<()> {
        let overview = Simulation::new(4, 2)?.run_until(|overview| {
            !overview.components.is_empty()
                && overview.components.iter().all(|it| it.ready == it.desired)
                && overview.components.iter().filter(|it| it.ready == 4).count() >= 5
        })?;
        assert_eq!(overview.drivers.len(), 2);
        Ok(())
    }
}
