//! The simulated kubelets: one watch on pods, and one task for each bound pod.

mod builds;
pub(crate) mod components;
pub(crate) mod devices;
mod driver;
mod faults;
mod hosts;
mod manager;
mod mig_manager;
mod remedies;
mod status;
mod worker;

use std::collections::{HashMap, HashSet};
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::watcher::{self, Event};
use kube::{Api, ResourceExt};
use tokio::sync::{Notify, Semaphore, watch};
use tokio::task::JoinSet;

use crate::cluster::Cluster;
use crate::process::Process;
use crate::{RETRY_PAUSE, locked};

use faults::Faults;
pub use faults::{Fault, Pods};
pub use remedies::Xid;

/// Long enough that a caller who does not wait for a pod to go is found out.
const STOP_DELAY: Duration = Duration::from_millis(300);

pub(crate) struct Kubelet {
    cluster: Arc<Cluster>,
    /// Every pod's task looks again when this changes.
    world: watch::Sender<World>,
    /// Real processes that stand for a pod's container, by the pod's UID.
    processes: Mutex<Vec<(String, Arc<Process>)>>,
    /// Each request in flight takes a connection, and so a file descriptor.
    requests: Semaphore,
    must_list: Notify,
    hosts: hosts::Hosts,
    builds: builds::Builds,
    pub(crate) services: components::Nodes,
    managers: manager::Managers,
}

#[derive(Default)]
struct World {
    machines: HashMap<String, Machine>,
    faults: Faults,
    start_delay: Duration,
    stop_delay: Duration,
    /// Whether what was seen of the pods is void until they have been listed again.
    paused: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Machine {
    power: Power,
    boots: u32,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Power {
    #[default]
    Up,
    Down,
    Removed,
}

impl Kubelet {
    pub(crate) fn new(cluster: Arc<Cluster>, runs_manager: bool) -> Self {
        Self {
            cluster,
            world: watch::Sender::new(World { stop_delay: STOP_DELAY, ..World::default() }),
            processes: Mutex::default(),
            requests: Semaphore::new(32),
            must_list: Notify::new(),
            hosts: hosts::Hosts::default(),
            builds: builds::Builds::default(),
            services: components::Nodes::default(),
            managers: manager::Managers::new(runs_manager),
        }
    }

    /// Starts and stops no pod until [`Kubelet::list_again`].
    pub(crate) fn pause(&self) {
        self.world.send_modify(|world| world.paused = true);
    }

    pub(crate) fn list_again(&self) {
        self.must_list.notify_one();
    }

    pub(crate) fn set_ready(&self, node: &str, ready: bool) {
        self.change_machine(node, |machine| machine.power = if ready { Power::Up } else { Power::Down });
    }

    pub(crate) fn reboot(&self, node: &str) {
        self.hosts.reboot(node);
        self.services.reboot(node);
        self.change_machine(node, |machine| {
            *machine = Machine { power: Power::Up, boots: machine.boots + 1 }
        });
    }

    pub(crate) fn remove_node(&self, node: &str) {
        self.hosts.forget(node);
        self.builds.forget(node);
        self.services.forget(node);
        self.change_machine(node, |machine| machine.power = Power::Removed);
    }

    fn change_machine(&self, node: &str, change: impl FnOnce(&mut Machine)) {
        self.world.send_if_modified(|world| {
            let machine = world.machines.entry(node.into()).or_default();
            let before = *machine;
            change(machine);
            *machine != before
        });
    }

    /// Has `process` stopped when the pod is deleted, and before the pod goes.
    pub(crate) fn attach(&self, pod_uid: String, process: Arc<Process>) {
        locked(&self.processes).push((pod_uid, process));
    }

    pub(crate) fn running_in(&self, pod_uid: &str) -> Vec<Arc<Process>> {
        let processes = locked(&self.processes);
        let running =
            processes.iter().filter(|(uid, process)| uid == pod_uid && process.exit_status().is_none());
        running.map(|(_, process)| process.clone()).collect()
    }
}

pub(crate) async fn run(kubelet: Arc<Kubelet>) {
    let api = Api::<Pod>::all(kubelet.cluster.client.clone());
    let watch_pods = || watcher::watcher(api.clone(), watcher::Config::default().fields("spec.nodeName!="));
    let mut events = pin!(watch_pods());
    let mut ends_pause = false;
    // Dropping a sender tells the pod's task that the pod is gone.
    let mut pods: HashMap<String, watch::Sender<Arc<Pod>>> = HashMap::new();
    let mut listed = HashSet::new();
    let mut workers = JoinSet::new();
    loop {
        let event = tokio::select! {
            Some(event) = events.next() => event,
            () = kubelet.must_list.notified() => {
                events.set(watch_pods());
                ends_pause = true;
                continue;
            }
        };
        if let Ok(Event::InitApply(pod)) = &event {
            listed.extend(pod.uid());
        }
        match event {
            Ok(Event::Apply(mut pod) | Event::InitApply(mut pod)) => {
                pod.metadata.managed_fields = None;
                let uid = pod.uid().unwrap_or_default();
                if let Some(updates) = pods.get(&uid) {
                    updates.send_replace(Arc::new(pod));
                } else {
                    let (updates, receiver) = watch::channel(Arc::new(pod));
                    workers.spawn(worker::run(kubelet.clone(), receiver));
                    pods.insert(uid, updates);
                }
            }
            Ok(Event::Delete(pod)) => drop(pods.remove(&pod.uid().unwrap_or_default())),
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitDone) => {
                pods.retain(|uid, _| listed.contains(uid));
                if std::mem::take(&mut ends_pause) {
                    kubelet.world.send_modify(|world| world.paused = false);
                }
            }
            Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
        }
        while workers.try_join_next().is_some() {}
    }
}
