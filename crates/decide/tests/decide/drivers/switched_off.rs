//! A node whose deploy label says that it is to have no driver pod.

use gpu_driver_model::{Node, Scheduling};

use super::*;

/// One node in the pool of an up-to-date DaemonSet.
struct Pool {
    cluster: Cluster,
    set: WatchedDaemonSet,
    node: Node,
}

impl Pool {
    fn new(deploy_label: &str) -> Self {
        let mut cluster = cluster();
        let metadata = json!({"name": "default", "uid": "driver", "finalizers": [keys::FINALIZER]});
        cluster.apply(Input::Drivers(applied(json!({"metadata": metadata, "spec": {"version": "1"}}))));
        let set = stored(&mut cluster, 1).unwrap();
        let mut labels = json!(set.0)["spec"]["template"]["spec"]["nodeSelector"].take();
        (labels[keys::GPU_PRESENT], labels[keys::deploy::DRIVER]) = ("true".into(), deploy_label.into());
        let status = json!({"nodeInfo": {"osImage": "Ubuntu 24.04"}});
        let node: Node =
            from_value(json!({"metadata": {"name": "gpu", "labels": labels}, "status": status})).unwrap();
        cluster.apply(Input::Nodes(Update::Applied(node.clone())));
        let mut pool = Self { cluster, set: set.clone(), node };
        pool.store(set);
        pool
    }

    /// The same, as the second release has left it.
    fn of_earlier_release(deploy_label: &str) -> Self {
        let mut pool = Self::new(deploy_label);
        let mut set = json!(pool.set.0);
        set["spec"]["template"]["spec"]["nodeSelector"][keys::deploy::DRIVER] = "true".into();
        let record = &mut set["metadata"]["annotations"][keys::DAEMON_SET_RECORD];
        *record = record.as_str().unwrap().replace(r#""ignoresDeployLabel":true,"#, "").into();
        pool.store(WatchedDaemonSet(from_value(set).unwrap()));
        pool
    }

    fn store(&mut self, mut set: WatchedDaemonSet) {
        let before = &self.set.0;
        let generation = before.metadata.generation.unwrap() + i64::from(before.spec != set.0.spec);
        let version = before.metadata.resource_version.as_ref().unwrap().parse::<i64>().unwrap() + 1;
        (set.0.metadata.uid, set.0.metadata.generation) = (Some("set".into()), Some(generation));
        set.0.metadata.resource_version = Some(version.to_string());
        set.0.status = from_value(json!({"observedGeneration": generation})).unwrap();
        self.cluster.apply(Input::Sets(Update::Applied(set.clone())));
        self.set = set;
    }

    /// Gives the node a driver pod, and a job that cannot be evicted.
    fn run(&mut self, phase: &str) {
        let mut pod = json!(self.set.0)["spec"]["template"].take();
        pod["metadata"]["namespace"] = "gpu-operator".into();
        pod["metadata"]["ownerReferences"] = json!([{"kind": "DaemonSet", "uid": "set", "controller": true}]);
        pod["spec"]["nodeName"] = "gpu".into();
        pod["status"] = json!({"phase": phase, "containerStatuses": [{"ready": phase == "Running"}]});
        self.cluster.apply(Input::Pods(applied(pod)));
        let spec =
            json!({"nodeName": "gpu", "containers": [{"resources": {"limits": {"nvidia.com/gpu": "1"}}}]});
        let metadata = json!({"namespace": "team", "name": "job", "uid": "job"});
        self.cluster.apply(Input::Pods(applied(
            json!({"metadata": metadata, "spec": spec, "status": {"phase": "Running"}}),
        )));
    }

    /// Carries out the writes of some decisions, those to the node only if `labels_node`.
    fn settle(&mut self, now: &str, labels_node: bool) {
        for _ in 0..6 {
            for write in self.cluster.decide(now.parse().unwrap(), &Feedback::default()).writes {
                match write {
                    Write::PutDaemonSet(set) if set.metadata.name == self.set.0.metadata.name => {
                        self.store(WatchedDaemonSet(set))
                    }
                    Write::ApplyCompanion(it) => {
                        _ = self.cluster.apply(Input::Companions(it.kind, Update::Applied(it.body.into())))
                    }
                    Write::PatchNode { patch, .. } if labels_node => {
                        patch.apply(&mut self.node);
                        self.cluster.apply(Input::Nodes(Update::Applied(self.node.clone())));
                    }
                    Write::DeletePod { pod, .. } => panic!("{pod:?} is deleted"),
                    _ => {}
                }
            }
        }
    }

    fn selects_node(&self) -> bool {
        Scheduling::from(&*self.set.0).selects("gpu", &self.node.labels)
    }

    fn selects_on_deploy_label(&self) -> bool {
        Scheduling::from(&*self.set.0).keys().any(|key| key == keys::deploy::DRIVER)
    }
}

const LATER: &str = "2026-01-01T00:02:00Z";
const MUCH_LATER: &str = "2026-01-01T00:04:00Z";

#[test]
fn a_running_driver_stays_until_its_node_is_drained() {
    for value in ["false", keys::deploy::PRE_INSTALLED] {
        let mut pool = Pool::new(value);
        pool.run("Running");
        pool.settle(NOW, true);
        assert!(pool.selects_node(), "{value}");
        assert!(pool.node.labels.get(keys::UPGRADE_STATE).is_some_and(|state| state != "upgrade-done"));
    }
}

#[test]
fn a_pod_that_has_not_started_goes_without_disturbing_the_jobs_of_a_host_driver() {
    for value in ["false", keys::deploy::PRE_INSTALLED] {
        let mut pool = Pool::new(value);
        pool.run("Pending");
        pool.settle(NOW, true);
        assert!(!pool.selects_node() && !pool.node.unschedulable, "{value}");
    }
}

#[test]
fn a_node_is_in_its_pool_only_while_it_is_switched_on() {
    let mut pool = Pool::new("false");
    for value in ["false", "true", keys::deploy::PRE_INSTALLED, ""] {
        pool.node.labels = pool.node.labels.with(keys::deploy::DRIVER, Some(value));
        pool.cluster.apply(Input::Nodes(Update::Applied(pool.node.clone())));
        pool.settle(NOW, true);
        assert_eq!(pool.selects_node(), ["true", ""].contains(&value), "{value}");
        assert_eq!(pool.node.labels.get(keys::OWNER), Some("default"));
    }
}

#[test]
fn an_earlier_daemon_set_drops_the_deploy_label_only_well_after_such_nodes_have_left() {
    for value in ["false", keys::deploy::PRE_INSTALLED] {
        let mut pool = Pool::of_earlier_release(value);
        for (now, labels_node) in [(NOW, false), (LATER, false), (LATER, true)] {
            pool.settle(now, labels_node);
            assert!(pool.selects_on_deploy_label() && !pool.selects_node(), "{value} {now}");
        }
        pool.settle(MUCH_LATER, true);
        assert!(!pool.selects_on_deploy_label() && !pool.selects_node(), "{value}");
    }
}

#[test]
fn dropping_the_deploy_label_restarts_no_pod() {
    let mut pool = Pool::of_earlier_release("true");
    pool.run("Running");
    for now in [NOW, LATER] {
        pool.settle(now, true);
        assert!(pool.selects_node() && !pool.node.unschedulable);
        assert_eq!(pool.node.labels.get(keys::UPGRADE_STATE), Some("upgrade-done"));
    }
    assert!(!pool.selects_on_deploy_label());
}
