//! Nodes that change between the device plugin and DRA.

use gpu_driver_api::keys::deploy::{DEVICE_PLUGIN, DRA_DRIVER};
use gpu_driver_decide::{ResourceId, ResourceKind};
use gpu_driver_model::Pod;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::gate::job;
use super::*;

const NODES: [&str; 3] = ["gpu-0", "gpu-1", "gpu-2"];
const NOW: Timestamp = Timestamp::UNIX_EPOCH;

/// Nodes with a job each, on which pods start at once.
struct Fleet(Sim);

impl Fleet {
    fn new(serves_dra: bool) -> Self {
        let image = |name: &str| if name.ends_with("_IMAGE") { "registry.example/it:1" } else { "" }.into();
        let mut fleet = Self(Sim::new(Site::from_environment("gpu-operator", image)));
        if serves_dra {
            fleet.0.apply(Input::DraVersion("v1"));
        }
        for name in NODES {
            let info =
                json!({"osImage": "Ubuntu 24.04.1 LTS", "containerRuntimeVersion": "containerd://2.1.0"});
            let metadata = json!({"name": name, "uid": name, "labels": {keys::GPU_PRESENT: "true"}});
            let status = json!({"nodeInfo": info, "allocatable": {"nvidia.com/gpu": "8"}});
            fleet.0.apply(Input::Nodes(applied(json!({"metadata": metadata, "status": status}))));
        }
        fleet
    }

    fn submit(&mut self, version: &str, kind: &str, metadata: Value, spec: Value) {
        let object = json!({"apiVersion": format!("nvidia.com/{version}"), "kind": kind, "metadata": metadata, "spec": spec});
        self.0.submit(&object, NOW).unwrap();
    }

    fn set_policy(&mut self, mut spec: Value) {
        spec["driver"]["useNvidiaDriverCRD"] = true.into();
        self.submit("v1", "ClusterPolicy", json!({"name": "policy"}), spec);
    }

    fn set_driver(&mut self, policy: Value) {
        let spec = json!({"version": "580.65.06", "upgradePolicy": policy});
        self.submit("v1alpha1", "NVIDIADriver", json!({"name": "default"}), spec);
    }

    fn set_gpu_cluster(&mut self, annotations: Value, is_enabled: bool) {
        let metadata = json!({"name": "gpu-cluster", "annotations": annotations});
        self.submit("v1alpha1", "GPUCluster", metadata, json!({"draDriver": {"enabled": is_enabled}}));
    }

    fn run_job(&mut self, node: &str, holds_claim: bool) {
        let mut job = job();
        job["metadata"]["name"] = format!("job-{node}").into();
        job["metadata"]["ownerReferences"] = json!([{"kind": "Job", "uid": "job", "controller": true}]);
        if holds_claim {
            job["spec"]["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": "gpu"}]);
        }
        self.0.run_pod(from_value(job).unwrap(), node);
    }

    fn jobs(&self) -> Vec<Pod> {
        self.0.objects().pods().filter(|pod| pod.namespace == "team").cloned().collect()
    }

    fn labelled(&self, label: &str) -> usize {
        self.0.objects().nodes.values().filter(|node| node.labels.is_true(label)).count()
    }

    /// Makes the writes of one decision. Returns whether anything came of it.
    fn step(&mut self) -> bool {
        let writes = self.0.decide(NOW, &Feedback::default()).writes;
        let made = writes.into_iter().filter(|write| self.0.write(write.clone())).count();
        self.0.run_daemon_sets() | self.0.run_kubelets() | (made > 0)
    }

    /// Returns the most nodes that were without a plugin's pod, or cordoned, at one moment.
    fn settle(&mut self) -> usize {
        let mut most_out = 0;
        for _ in 0..200 {
            if !self.step() {
                return most_out;
            }
            let objects = self.0.objects();
            let is_plugin =
                |pod: &Pod| pod.selects_on.iter().any(|it| it == DEVICE_PLUGIN || it == DRA_DRIVER);
            let is_out = |node: &&Node| node.unschedulable || !objects.pods_on(&node.name).any(is_plugin);
            most_out = most_out.max(objects.nodes.values().filter(is_out).count());
        }
        panic!("it never stops writing: {:?}", self.0.decide(NOW, &Feedback::default()).writes);
    }

    fn status(&self) -> String {
        json!(self.0.objects().gpu_clusters.values().next().unwrap().status).to_string()
    }

    /// In a pause, beside a ClusterPolicy.
    fn deleting_gpu_cluster(jobs: usize) -> Self {
        let mut fleet = Self::new(true);
        fleet.set_gpu_cluster(json!({}), true);
        fleet.set_policy(json!({}));
        fleet.set_driver(json!({"paused": true}));
        fleet.settle();
        NODES[..jobs].iter().for_each(|node| fleet.run_job(node, true));
        let id = ResourceId { kind: ResourceKind::GpuCluster, name: "gpu-cluster".into() };
        fleet.0.edit_resource(&id, |meta, _| meta.deletion_timestamp = Some(Time(NOW)));
        fleet
    }

    fn under_policy(serves_dra: bool, has_driver: bool) -> Self {
        let mut fleet = Self::new(serves_dra);
        fleet.set_policy(json!({}));
        if has_driver {
            fleet.set_driver(json!({}));
        }
        fleet.settle();
        NODES.iter().for_each(|node| fleet.run_job(node, false));
        assert_eq!(fleet.labelled(DEVICE_PLUGIN), 3);
        fleet
    }
}

#[test]
fn a_gpu_cluster_takes_nodes_one_at_a_time_and_none_if_it_cannot_serve_them() {
    let unmanaged = json!({keys::DEPLOY_COMPONENTS: "false"});
    for (serves_dra, annotations, is_enabled, changes) in [
        (true, json!({}), true, true),
        (true, json!({}), false, false),
        (true, unmanaged, true, false),
        (false, json!({}), true, false),
    ] {
        let case = format!("{serves_dra} {annotations} {is_enabled}");
        let mut fleet = Fleet::under_policy(serves_dra, true);
        fleet.set_gpu_cluster(annotations, is_enabled);
        assert_eq!(fleet.settle(), usize::from(changes), "{case}");
        let (old, new) = if changes { (0, 3) } else { (3, 0) };
        let found = (fleet.jobs().len(), fleet.labelled(DEVICE_PLUGIN), fleet.labelled(DRA_DRIVER));
        assert_eq!(found, (old, old, new), "{case}");
    }
}

#[test]
fn nodes_with_a_driver_of_their_own_change_when_idle_in_turn_and_not_in_a_pause() {
    let mut fleet = Fleet::under_policy(true, false);
    fleet.set_gpu_cluster(json!({}), true);
    assert_eq!((fleet.settle(), fleet.jobs().len(), fleet.labelled(DRA_DRIVER)), (0, 3, 0));
    assert!(fleet.status().contains("keeps its present plugin until the node has no GPU pod"));

    fleet.set_policy(json!({"driver": {"upgradePolicy": {"paused": true}}}));
    fleet.jobs().into_iter().for_each(|job| fleet.0.remove_pod(job));
    assert_eq!((fleet.settle(), fleet.labelled(DRA_DRIVER)), (0, 0));
    assert!(fleet.status().contains("until the pause ends"));

    fleet.set_policy(json!({}));
    assert_eq!((fleet.settle(), fleet.labelled(DRA_DRIVER)), (1, 3));
}

#[test]
fn dra_does_not_come_to_the_jobs_of_a_plugin_that_has_gone() {
    let mut fleet = Fleet::under_policy(true, false);
    fleet.set_policy(json!({"devicePlugin": {"enabled": false}}));
    fleet.set_gpu_cluster(json!({}), true);
    fleet.settle();
    assert_eq!(fleet.labelled(DRA_DRIVER), 0);
    fleet.jobs().into_iter().for_each(|job| fleet.0.remove_pod(job));
    fleet.settle();
    assert_eq!(fleet.labelled(DRA_DRIVER), 3);
}

#[test]
fn a_gpu_cluster_without_a_plugin_keeps_no_node_by_coming_first() {
    let mut fleet = Fleet::new(true);
    fleet.set_gpu_cluster(json!({}), false);
    fleet.set_driver(json!({}));
    fleet.settle();
    fleet.set_policy(json!({}));
    fleet.settle();
    assert_eq!((fleet.labelled(DEVICE_PLUGIN), fleet.labelled(DRA_DRIVER)), (3, 0));
}

#[test]
fn a_deleted_gpu_cluster_hands_its_nodes_to_the_device_plugin_through_the_gate() {
    let mut fleet = Fleet::deleting_gpu_cluster(2);
    assert_eq!((fleet.settle(), fleet.jobs().len()), (0, 2));

    fleet.0.remove_pod(fleet.jobs().remove(0));
    fleet.set_driver(json!({}));
    assert_eq!((fleet.settle(), fleet.jobs().len(), fleet.labelled(DEVICE_PLUGIN)), (1, 0, 3));
}

#[test]
fn a_deleted_gpu_cluster_keeps_its_plugin_on_idle_nodes_until_their_turn() {
    let mut fleet = Fleet::deleting_gpu_cluster(0);
    assert_eq!((fleet.settle(), fleet.labelled(DRA_DRIVER)), (0, 3));
    assert!(fleet.status().contains("until its turn"));
    fleet.set_driver(json!({}));
    assert_eq!((fleet.settle(), fleet.labelled(DEVICE_PLUGIN)), (1, 3));
}
