//! What people, autoscalers and bad luck do to a cluster.

use std::collections::VecDeque;

use gpu_driver_api::keys::{self, nfd};
use gpu_driver_model::{Controller, Node, NodeCondition, Phase, Pod, Second};
use k8s_openapi::api::core::v1::Taint;
use serde_json::{Value, json};

use super::{Admission, News, World};
use crate::judge::HandCordon;
use crate::store::{Driver, Object, Set, Watch};
use crate::{DEFAULT, FAULTY, GPUS, JOB, MARK, OLD, RACK, TEAM};

/// The taint that joining nodes have, and that every driver names as its `startupTaint`.
pub(crate) const STARTUP_TAINT: &str = "example.com/no-driver-yet";

/// Keeps a driver's resource versions beyond those of an earlier one of the same name.
pub(crate) const VERSIONS_PER_DRIVER: u32 = 100_000;

/// Something done to the cluster. One that makes no sense at the time does nothing.
#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    /// The operator is killed. The next one lists everything afresh.
    Crash,
    /// A watch falls behind, until it has caught up.
    Stall(Watch),
    /// A watch delivers nothing more, and stays open.
    Silence(Watch),
    /// The silent watches time out, and go on from where they were.
    Reconnect,
    /// A policy or a webhook is installed in place of the last one, or that is removed.
    Admit(Option<Admission>),
    /// A driver's spec gets this version.
    Version(&'static str, &'static str),
    /// The component of this section of the ClusterPolicy is switched on, with this version.
    Component(&'static str, &'static str),
    /// A node turns out to be able to partition its GPUs.
    MigCapable(String),
    /// A driver's pod changes, but not its modules.
    Tune(&'static str),
    /// A field of a driver's upgrade policy gets this value.
    Switch(&'static str, &'static str, bool),
    /// A driver's current rollout is promoted.
    Promote(&'static str),
    /// A driver's rollout is retried.
    Retry(&'static str),
    /// A driver gets this annotation, which names its current rollout.
    Ask(&'static str, &'static str),
    /// A driver gets the pause annotation, or loses it.
    PauseByAnnotation(&'static str, bool),
    /// A person has a node go next.
    Name(String),
    /// A driver is created, with the policy of another.
    Create(&'static str),
    /// A driver is deleted.
    Delete(&'static str),
    /// A driver loses its status, at a time when its DaemonSets have an up-to-date copy of the rollout.
    WipeStatus(&'static str),
    /// The same, and it gets a new UID, as from a backup, while the operator is down.
    Restore(&'static str),
    /// A node is labelled for this driver.
    Assign(String, &'static str),
    /// An administrator cordons a node.
    Cordon(String),
    /// An administrator uncordons a node.
    Uncordon(String),
    /// An administrator claims the operator's cordon.
    Claim(String),
    /// The scheduler binds a GPU job to a node, if it is schedulable and has a ready driver.
    Job(String),
    /// The same, with a job that cannot be evicted.
    BareJob(String),
    /// The same, with a pod of the one job that has the label [`JOB`].
    JobPod(String),
    /// The jobs on a node end.
    JobsEnd(String),
    /// An administrator deletes a node's driver pod.
    DeleteDriverPod(String),
    /// A node joins. Its name must be new.
    Join(String),
    /// A node is deleted.
    Leave(String),
    /// A node becomes ready, or not.
    Ready(String, bool),
    /// A node reboots.
    Reboot(String),
    /// Someone asks for a node's reboot.
    AskReboot(String),
    /// A GPU of a node has a fault that a reset cures.
    Xid(String),
    /// A node gets a label, with this value.
    Label(String, &'static str, &'static str),
    /// A node's discovery labels return, or vanish.
    Discovered(String, bool),
    /// An autoscaler begins to remove a node, or thinks better of it.
    ScaleDown(String, bool),
    /// Someone else keeps autoscalers from removing a node.
    Guard(String),
    /// A node gets a device plugin, and offers its GPUs from now on.
    Plugin(String),
    /// A health monitor raises the condition [`FAULTY`] on a node, or clears it.
    Unhealthy(String, bool),
    /// The driver container of a node crashes, and comes up again.
    CrashDriver(String),
    /// The plugin of a node finds one of its GPUs unhealthy.
    LoseGpu(String),
    /// NVSentinel cordons a node and claims it, or lets it go. It leaves a cordon that was there before.
    Quarantine(String, bool),
    /// Someone gives a node that is in service its name as the label and the annotation [`MARK`].
    OwnMark(String),
}

/// Every third node has another OS.
fn discover(node: &mut Node, present: bool) {
    let (id, version, image) = match node.name.bytes().next_back().map(|letter| letter % 3) {
        Some(0) => ("rhel", "9.6", "Red Hat Enterprise Linux 9.6 (Plow)"),
        _ => ("ubuntu", "24.04", "Ubuntu 24.04.2 LTS"),
    };
    node.os_image = image.into();
    for (key, value) in [(nfd::GPU[0], "true"), (nfd::OS_ID, id), (nfd::OS_VERSION, version)] {
        node.labels = node.labels.with(key, present.then_some(value));
    }
}

fn taint(node: &mut Node, key: &str, present: bool) {
    if node.has_taint(key) != present {
        node.taints.retain(|taint| taint.key != key);
        node.taints.extend(present.then(|| Taint {
            key: key.into(),
            effect: "NoSchedule".into(),
            ..Taint::default()
        }));
    }
}

impl World {
    pub(crate) fn inject(&mut self, fault: &Fault) {
        match fault {
            Fault::Tune(driver) => {
                self.remember_abort(driver);
                self.forget_verdicts(driver, true);
            }
            Fault::Version(driver, _) | Fault::Retry(driver) | Fault::Delete(driver) => {
                self.forget_verdicts(driver, false)
            }
            Fault::Leave(node) => self.remember_loss(node),
            _ => {}
        }
        match fault {
            Fault::Crash => {
                self.view = self.truth.clone();
                (self.backlogs, self.flights, self.doubts) = Default::default();
                self.silent = [false; 4];
                self.news.push(News::Restart);
            }
            Fault::Silence(watch) => {
                self.silent[*watch as usize] = true;
                self.inject(&Fault::Stall(*watch));
            }
            Fault::Reconnect => self.silent = [false; 4],
            Fault::Admit(admission) => self.admission = *admission,
            Fault::Stall(watch) => _ = self.backlogs[*watch as usize].get_or_insert_with(VecDeque::new),
            Fault::Version(driver, version) => {
                self.edit_spec(driver, |spec| spec["version"] = json!(version))
            }
            Fault::Component(section, version) => self.set_component(section, version),
            Fault::MigCapable(node) => {
                self.edit_node(node, |node| node.labels = node.labels.with(keys::MIG_CAPABLE, Some("true")))
            }
            Fault::Tune(driver) => self.edit_spec(driver, |spec| {
                let cpu = if spec["resources"]["limits"]["cpu"] == "2" { "3" } else { "2" };
                spec["resources"] = json!({"limits": {"cpu": cpu}});
            }),
            Fault::Switch(driver, field, on) => {
                self.edit_spec(driver, |spec| spec["upgradePolicy"][field] = json!(on))
            }
            Fault::Promote(driver) => self.edit_driver(driver, |driver| {
                let id = driver.rollout()["id"].as_str().unwrap_or_default().to_owned();
                driver.annotations.insert(keys::PROMOTE, id);
            }),
            Fault::Ask(driver, key) => self.edit_driver(driver, |driver| {
                if let Some(id) = driver.rollout()["id"].as_str().map(String::from) {
                    driver.annotations.insert(key, id);
                }
            }),
            Fault::PauseByAnnotation(driver, paused) => self.edit_driver(driver, |driver| {
                driver.annotations.remove(keys::PAUSE);
                driver.annotations.extend(paused.then(|| (keys::PAUSE, "true".into())));
            }),
            Fault::Name(node) => {
                self.findings.named += 1;
                self.edit_node(node, |node| {
                    node.annotations = node.annotations.with(keys::UPGRADE_NEXT, Some("true"))
                });
            }
            Fault::Retry(driver) => self.edit_driver(driver, |driver| {
                driver.annotations.entry(keys::RETRY).or_default().push('+');
            }),
            Fault::Create(name) => {
                let policy = self.truth.drivers.iter().next().map(|driver| driver.policy().clone());
                if let Some(policy) = policy.filter(|_| self.truth.drivers.get(name).is_none()) {
                    self.add_driver(name, &policy);
                }
            }
            Fault::Delete(name) => {
                // The last one stays, to lend its policy. One without its finalizer yet is not protected.
                let others = self.truth.drivers.iter().any(|other| other.name != *name && !other.deleting);
                self.edit_driver(name, |driver| driver.deleting |= others && !driver.finalizers.is_empty());
            }
            Fault::WipeStatus(name) if self.is_backed_up(name) => self.edit_driver(name, Driver::wipe_status),
            Fault::Restore(name) if self.is_backed_up(name) => self.restore(name),
            Fault::WipeStatus(_) | Fault::Restore(_) => {}
            Fault::Assign(node, team) => {
                self.edit_node(node, |node| node.labels = node.labels.with(TEAM, Some(team)))
            }
            Fault::Cordon(node) => self.cordon_by_hand(node, true),
            Fault::Uncordon(node) => self.cordon_by_hand(node, false),
            Fault::Claim(name) => {
                let is_held =
                    |node: &Node| node.unschedulable && node.annotations.contains(keys::OPERATOR_CORDON);
                if self.truth.nodes.get(name).is_some_and(|node| is_held(node)) {
                    self.edit_node(name, |node| {
                        node.annotations = node.annotations.with(keys::OPERATOR_CORDON, Some("true"));
                    });
                    self.edit_machine(name, |machine| machine.memory.cordon = Some(HandCordon::Visible));
                }
            }
            Fault::Job(node) => self.bind_job(node, Controller::Workload, None),
            Fault::JobPod(node) => self.bind_job(node, Controller::Workload, Some("train")),
            Fault::BareJob(node) => self.bind_job(node, Controller::None, None),
            Fault::JobsEnd(node) => self.remove_pods(node, |pod| pod.requests_gpu),
            Fault::DeleteDriverPod(node) => {
                let pod = self.truth.drivers_on(node).next().cloned();
                pod.iter().for_each(|pod| self.delete_pod(pod));
            }
            Fault::Join(name) if self.machines.get(name).is_none() => {
                self.join(name);
                // It keeps its startup taint until the plugin, if there is one, offers GPUs.
                let has_plugin = self.truth.policy["devicePlugin"]["version"].is_string();
                self.edit_machine(name, |machine| machine.has_plugin = has_plugin);
            }
            Fault::Join(_) => {}
            Fault::Leave(name) => {
                if let Some(node) = self.truth.nodes.get(name).cloned() {
                    self.publish(Object::Node(node), false);
                    self.remove_pods(name, |_| true);
                }
            }
            Fault::Ready(node, ready) => self.edit_node(node, |node| node.not_ready = !ready),
            Fault::Reboot(node) => self.reboot(node),
            Fault::AskReboot(name) => {
                self.edit_machine(name, |machine| machine.owes_reboot = true);
                self.edit_node(name, |node| {
                    node.annotations = node.annotations.with(keys::REBOOT, Some("true"))
                });
            }
            Fault::Xid(node) => self.sicken(node),
            Fault::Label(node, key, value) => {
                self.edit_node(node, |node| node.labels = node.labels.with(key, Some(value)))
            }
            Fault::Discovered(node, present) => self.edit_node(node, |node| discover(node, *present)),
            Fault::ScaleDown(node, begun) => {
                self.edit_node(node, |node| taint(node, keys::AUTOSCALER_REMOVAL_TAINTS[0], *begun));
            }
            Fault::Plugin(name) => {
                self.edit_machine(name, |machine| machine.has_plugin = true);
                self.offer_gpus(name, GPUS);
            }
            Fault::Unhealthy(name, is_raised) => {
                let raised = is_raised.then(|| NodeCondition::new(FAULTY, true, Second::of(self.now)));
                self.edit_node(name, |node| node.conditions = raised.into_iter().collect());
            }
            Fault::CrashDriver(node) => {
                for pod in self.truth.clone().drivers_on(node).filter(|pod| pod.ready) {
                    self.edit_pod(&pod.name, |pod| pod.driver.iter_mut().for_each(|it| it.all_restarts += 1));
                }
            }
            Fault::LoseGpu(node) => self.edit_node(node, |node| node.unhealthy_gpus = 1),
            Fault::Quarantine(name, begins) => {
                if self
                    .truth
                    .nodes
                    .get(name)
                    .is_some_and(|it| it.annotations.contains(keys::QUARANTINE) != *begins)
                {
                    self.edit_node(name, |node| {
                        node.annotations = node.annotations.with(keys::QUARANTINE, begins.then_some("True"))
                    });
                    if *begins || self.memory(name).cordon.is_some() {
                        self.cordon_by_hand(name, *begins);
                    }
                }
            }
            Fault::OwnMark(name) => {
                if self.truth.nodes.get(name).is_some_and(|node| !node.unschedulable) {
                    self.edit_machine(name, |machine| machine.has_own_mark = true);
                    self.edit_node(name, |node| {
                        node.labels = node.labels.with(MARK, Some(name));
                        node.annotations = node.annotations.with(MARK, Some(name));
                    });
                }
            }
            Fault::Guard(name) => {
                let (key, value) = keys::AUTOSCALER_GUARDS[0];
                if self.truth.nodes.get(name).is_some_and(|node| !node.annotations.contains(key)) {
                    self.edit_node(name, |node| node.annotations = node.annotations.with(key, Some(value)));
                    self.edit_machine(name, |machine| machine.memory.guarded = true);
                }
            }
        }
    }

    pub(super) fn add_driver(&mut self, name: &str, policy: &Value) {
        let mut spec = json!({"version": OLD, "upgradePolicy": policy, "startupTaint": STARTUP_TAINT});
        if name == DEFAULT {
            spec["default"] = json!(true);
        } else {
            spec["nodeSelector"] = json!({TEAM: name});
        }
        let driver = Driver {
            name: name.into(),
            uid: self.new_uid(),
            resource_version: self.serial * VERSIONS_PER_DRIVER,
            generation: 1,
            deleting: false,
            finalizers: Vec::new(),
            annotations: Default::default(),
            spec: spec.into(),
            status: Value::Null.into(),
            wiped_rollout: Value::Null.into(),
        };
        self.publish(Object::Driver(driver.into()), true);
    }

    /// Whether a driver's DaemonSets are anchored and have all that matters of its rollout, and the operator
    /// has seen that.
    fn is_backed_up(&self, name: &str) -> bool {
        let Some(driver) = self.truth.drivers.get(name).filter(|driver| !driver.deleting) else {
            return false;
        };
        let has_copy = |set: &Set| {
            let annotations = set.template.object.metadata.annotations.as_ref();
            let text = annotations.and_then(|all| all.get(keys::DAEMON_SET_MEMORY));
            let memory: Value = text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
            let (copy, original) = (&memory["rollout"], driver.rollout());
            let fields = ["id", "canaries", "canariesPassed", "soakingSince", "retried", "lastReady"];
            fields.iter().all(|field| copy[field] == original[field])
                && (copy["phase"] == "RolledBack") == driver.is_rolled_back()
        };
        let mut sets = self.truth.sets.iter().filter(|set| set.template.owner_uid == driver.uid).peekable();
        self.view.sets == self.truth.sets
            && sets.peek().is_some()
            && sets.all(|set| has_copy(set) && self.is_anchored(set))
    }

    fn restore(&mut self, name: &str) {
        let Some(mut driver) = self.truth.drivers.get(name).map(|driver| Driver::clone(driver)) else {
            return;
        };
        driver.wipe_status();
        driver.uid = self.new_uid();
        driver.resource_version = self.serial * VERSIONS_PER_DRIVER;
        self.publish(Object::Driver(driver.into()), true);
        self.inject(&Fault::Crash);
    }

    fn edit_spec(&mut self, name: &str, edit: impl FnOnce(&mut Value)) {
        self.edit_driver(name, |driver| {
            let mut spec = Value::clone(&driver.spec);
            edit(&mut spec);
            driver.spec = spec.into();
        });
    }

    fn cordon_by_hand(&mut self, name: &str, cordoned: bool) {
        // Kubernetes does not show a second cordon on a cordoned node.
        let Some(node) = self.truth.nodes.get(name).filter(|node| node.unschedulable != cordoned).cloned()
        else {
            return;
        };
        self.edit_node(name, |node| node.unschedulable = cordoned);
        self.edit_machine(name, |machine| machine.memory.note_hand_cordon(&node, cordoned));
    }

    fn bind_job(&mut self, name: &str, controller: Controller, part_of: Option<&str>) {
        let is_open = |node: &Node| !node.unschedulable && !node.not_ready;
        let has_room = self.truth.jobs_on(name).count() < 2;
        let has_driver = self.truth.drivers_on(name).any(|pod| pod.ready && !pod.terminating);
        if has_room && has_driver && self.truth.nodes.get(name).is_some_and(|node| is_open(node)) {
            let mut job = Pod::default();
            (job.namespace, job.node, job.controller) = ("ml".into(), name.into(), controller);
            (job.phase, job.ready, job.requests_gpu) = (Phase::Running, true, true);
            job.labels = job.labels.with(JOB, part_of);
            self.add_pod(job);
        }
    }

    pub(super) fn remove_pods(&mut self, node: &str, chosen: fn(&Pod) -> bool) {
        for pod in self.truth.clone().pods_on(node).filter(|pod| chosen(pod)) {
            self.publish(Object::Pod(pod.clone()), false);
        }
    }

    fn join(&mut self, name: &str) {
        let mut node = Node::default();
        (node.name, node.uid, node.resource_version) = (name.into(), self.new_uid(), "1".into());
        let rack = (self.machines.iter().count() / 2).to_string();
        node.labels = [(keys::HOSTNAME, name), (RACK, &rack)].into_iter().collect();
        (node.boot_id, node.runtime) = ("boot".into(), "containerd://2.1.0".into());
        discover(&mut node, true);
        taint(&mut node, STARTUP_TAINT, true);
        self.edit_machine(name, |_| ());
        self.publish(Object::node(node), true);
    }

    pub(super) fn reboot(&mut self, name: &str) {
        if self.truth.nodes.get(name).is_none() {
            return;
        }
        self.edit_node(name, |node| node.boot_id.push('+'));
        self.edit_machine(name, |machine| machine.loaded = None);
        self.remove_pods(name, |pod| pod.requests_gpu);
        for pod in self.truth.clone().pods_on(name).filter(|pod| pod.is_driver() || pod.component.is_some()) {
            self.edit_pod(&pod.name, |pod| {
                (pod.phase, pod.ready, pod.runs_manager) = (Phase::Pending, false, pod.is_driver())
            });
        }
    }
}
