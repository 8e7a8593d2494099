//! The operator's promises, checked against what really happens. This shares no logic with the operator.

mod admission;
mod components;
mod gpus;
mod jobs;
mod maintenance;
mod memory;
mod requests;
mod rest;
mod trial;

use gpu_driver_api::keys;
use gpu_driver_model::{Node, Phase, Pod};
use jiff::Timestamp;

use crate::request::Body;
use crate::store::{Store, Template, modules, version};
use crate::world::STARTUP_TAINT;
use crate::{Orders, Request, World};

macro_rules! promises {
    ($($name:ident = $text:literal,)*) => {
        /// Something that must always hold.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Promise {
            $(#[doc = $text] $name,)*
        }

        impl Promise {
            /// Every promise.
            pub const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

promises! {
    Budget = "A node starts only within `maxParallelUpgrades` and `maxUnavailable`.",
    Jobs = "No driver is replaced under a GPU pod.",
    Cordons = "No one else's cordon is lifted.",
    OneDriver = "No node runs two drivers.",
    Paused = "No node starts while the rollout is paused, unless a person has named it.",
    Windows = "Outside the windows, a node starts only to go back, or in an expedited rollout.",
    Canary = "Until a new driver has soaked and been promoted, only canaries get it.",
    Unproven = "Until a new driver is proven, only a node with a slot gets it.",
    FirstInstall = "A node is labelled `upgrade-done` only once a driver has been ready on it.",
    MaxFailed = "With more than `maxFailedNodes` failed, a node starts only to roll back.",
    Rollback = "A DaemonSet differs from the spec only in a rollback, to a driver that has worked.",
    Abort = "Once a rollout is aborted, no node starts in order to get its driver.",
    CanarySelector = "A driver that has yet to work goes only to nodes that `canary.nodeSelector` matches or a person names.",
    NamedFirst = "No node starts ahead of one that a person has named.",
    Trail = "The version label names a driver that has run, and each release is recorded on its node.",
    PrePull = "A node is cordoned only once it has the new image.",
    IdleFirst = "No node starts ahead of one with fewer GPU pods.",
    WholeJob = "A job that fits the budget starts whole, and is not evicted while more of its nodes can be cordoned.",
    Steering = "Only a queued node steers pods away, and it refuses none.",
    Together = "No node is emptied before its group is cordoned, or returns before its group has the new driver.",
    StaysInService = "No node starts that is known to have a pod which may not be evicted.",
    WaitForIdle = "A busy node starts only once it has been tainted for `waitForIdleSeconds`.",
    Topology = "A node starts only within the budget of its domain.",
    DrainOnRestart = "Unless `drainOnRestart` is false, no driver pod is even restarted under a GPU pod.",
    Guards = "A node has the autoscaler annotations while it upgrades, and afterwards only those of others.",
    ScaleDown = "No node starts that an autoscaler is removing.",
    StartupTaint = "The startup taint stays until a driver has been ready on the node.",
    GpusWork = "A node returns to service only with all its GPUs, every test passed, and no unhealthy condition.",
    Marks = "A node has `whileUpgrading`'s label and annotation while it upgrades, and its own values otherwise.",
    ComponentsWait = "No component that works is restarted in a pause or outside the windows.",
    ComponentsSpareJobs = "The MIG manager is not restarted beside a GPU pod.",
    OneComponent = "Neither toolkit nor device plugin is restarted while the other restarts on that node.",
    Remembers = "No node starts in order to get a driver that has crashed on a released node, or that a node was lost with.",
    GivenBack = "In a pause, no node loses its first pod, unless a person has named it.",
    FaultyLast = "A node that is faulty already starts after the sound ones.",
    Claims = "A node that another tool has claimed is neither started nor uncordoned.",
    Maintenance = "No node is rebooted, reset or partitioned under a GPU pod.",
    OneReboot = "A request leads to one reboot.",
    NoFutileWrite = "With current watches, every write changes something.",
}

#[derive(Clone, Default, PartialEq, Hash)]
pub(crate) struct Findings {
    pub(crate) broken: Option<(Promise, String)>,
    /// A bit for each promise that the last step put to the test.
    pub(crate) tested: u64,
    /// How many times a person has named a node. Each may add a canary.
    pub(crate) named: usize,
    /// Each with the name of its driver, and the version.
    verdicts: Vec<(String, String, memory::Verdict)>,
    /// When each version was first ready on any node.
    first_ready: Vec<(String, Timestamp)>,
}

/// A cordon by an administrator.
#[derive(Clone, Copy, PartialEq, Hash)]
pub(crate) enum HandCordon {
    Visible,
    /// Set after a hand uncordon, with the earlier holder's record still there: it looks like that holder's.
    Disguised,
}

/// What the judge remembers of a node.
#[derive(Clone, Default, Hash)]
pub(crate) struct Memory {
    pub(crate) cordon: Option<HandCordon>,
    /// Someone else has set an autoscaler annotation.
    pub(crate) guarded: bool,
    /// It was uncordoned by hand in mid-upgrade, and the operator has not answered that.
    reopened: bool,
    /// It was taken out of its pool when the operator had yet to see its driver run.
    pub(crate) moved_early: bool,
    tainted_at: Option<Timestamp>,
    has_served: bool,
}

impl Memory {
    pub(crate) fn note_hand_cordon(&mut self, before: &Node, cordoned: bool) {
        let records = [keys::OPERATOR_CORDON, keys::MANAGER_CORDON];
        let disguised =
            records.iter().any(|key| matches!(before.annotations.get(key), Some("false" | "lent")));
        self.cordon = cordoned.then_some(if disguised { HandCordon::Disguised } else { HandCordon::Visible });
        self.reopened |= !cordoned && is_held(before);
    }
}

/// What the operator could rely on when it made a request.
#[derive(Clone, Copy, Default, PartialEq, Hash)]
pub(crate) struct Permit {
    /// The next pod would load the same modules.
    keeps_modules: bool,
    /// The policy did not waive the drain.
    drains_anyway: bool,
    saw_cordon: bool,
    saw_no_driver: bool,
}

impl Permit {
    /// For a pod that goes because the operator has changed its node's labels.
    pub(crate) const UNLABELLED: Self =
        Self { keeps_modules: false, drains_anyway: false, saw_cordon: true, saw_no_driver: false };
}

fn is_held_state(state: Option<&str>) -> bool {
    state.is_some_and(|state| !["upgrade-required", "upgrade-done"].contains(&state))
}

fn is_held(node: &Node) -> bool {
    is_held_state(node.labels.get(keys::UPGRADE_STATE))
}

fn is_failed(node: &Node) -> bool {
    node.labels.get(keys::UPGRADE_STATE) == Some("upgrade-failed")
}

impl World {
    /// The first promise that was broken, and how.
    pub fn broken(&self) -> Option<&(Promise, String)> {
        self.findings.broken.as_ref()
    }

    /// Whether the last step could have broken `promise`.
    pub fn has_tested(&self, promise: Promise) -> bool {
        self.findings.tested & (1 << promise as u32) != 0
    }

    fn check(&mut self, promise: Promise, holds: bool, how: impl FnOnce() -> String) {
        self.findings.tested |= 1 << promise as u32;
        if !holds {
            self.findings.broken.get_or_insert_with(|| (promise, how()));
        }
    }

    pub(crate) fn memory(&self, node: &str) -> Memory {
        self.machines.get(node).map(|machine| machine.memory.clone()).unwrap_or_default()
    }

    fn first_ready(&self, version: &str) -> Option<Timestamp> {
        self.findings.first_ready.iter().find(|(other, _)| other == version).map(|(_, at)| *at)
    }

    /// Judges a request as it is sent. A policy binds the operator once its watch has shown it.
    pub(crate) fn judge_request(&mut self, request: &Request, orders: &Orders) -> Permit {
        self.judge_jobs(request, orders);
        match &request.body {
            Body::PatchNode { name, .. } => {
                self.judge_admission(request, orders);
                let saw_driver =
                    self.view.drivers_on(name).any(|pod| pod.phase == Phase::Running && !pod.terminating);
                return Permit { saw_no_driver: !saw_driver, ..Permit::default() };
            }
            Body::PutSet { name, template, .. } => {
                self.judge_template(template);
                self.judge_reach(name, template);
            }
            Body::DeletePod { pod, successor, .. } => {
                self.judge_restart(pod);
                successor.iter().for_each(|pod| self.judge_new_pod(pod));
                return self.permit(pod).unwrap_or_default();
            }
            Body::CreatePod(pod) if pod.is_driver() => self.judge_new_pod(pod),
            _ => {}
        }
        Permit::default()
    }

    fn permit(&self, pod: &str) -> Option<Permit> {
        let pod = self.view.pods.get(pod)?;
        let (next, node) = (self.view.set_of(pod)?.template.newest(), self.view.nodes.get(&pod.node)?);
        let is_outdated = next.driver.as_ref()?.workload != pod.driver.as_ref()?.workload;
        let drains = self.view.owner(node).is_some_and(|driver| driver.policy()["drainOnRestart"] != false);
        Some(Permit {
            keeps_modules: modules(next) == modules(pod),
            drains_anyway: drains && is_outdated,
            saw_cordon: node.unschedulable,
            saw_no_driver: false,
        })
    }

    fn judge_template(&mut self, template: &Template) {
        let Some(driver) = self.view.drivers.iter().find(|driver| driver.uid == template.owner_uid).cloned()
        else {
            return;
        };
        let version = version(template.newest());
        if driver.spec["version"] != version {
            let may_roll_back = driver.policy()["onFailure"] != "Halt" || driver.is_aborted();
            let allowed = may_roll_back && driver.is_rolled_back();
            self.check(Promise::Rollback, allowed && self.first_ready(version).is_some(), || {
                format!("driver {} gets {version}, and its spec says {}", driver.name, driver.spec["version"])
            });
        }
    }

    pub(crate) fn judge_effect(&mut self, request: &Request, before: &Store) {
        self.check(Promise::NoFutileWrite, self.truth != *before, || {
            format!("`{request:?}` changed nothing")
        });
    }

    /// Judges the deletion of a pod that the operator has brought about.
    pub(crate) fn judge_removal(&mut self, pod: &Pod, permit: Permit) {
        if !pod.is_driver() || pod.phase != Phase::Running || pod.terminating {
            return;
        }
        // The two limits of this promise. No precondition can tie a write to the state of another object.
        let memory = self.memory(&pod.node);
        let excused =
            (permit.saw_cordon && memory.reopened) || (permit == Permit::UNLABELLED && memory.moved_early);
        let job = self.truth.jobs_on(&pod.node).next().map(|job| job.name.clone()).filter(|_| !excused);
        let promise = match permit {
            Permit { keeps_modules: false, .. } => Promise::Jobs,
            Permit { drains_anyway: true, .. } => Promise::DrainOnRestart,
            Permit { .. } => return,
        };
        self.check(promise, job.is_none(), || {
            format!("{} is deleted under {}", pod.name, job.unwrap_or_default())
        });
    }

    pub(crate) fn judge_start(&mut self, pod: &Pod, works: bool) {
        let running = self.truth.drivers_on(&pod.node).filter(|pod| pod.phase == Phase::Running).count();
        self.check(Promise::OneDriver, running == 1, || format!("{running} drivers run on {}", pod.node));
        if works {
            self.edit_machine(&pod.node, |machine| machine.memory.has_served = true);
            if self.first_ready(version(pod)).is_none() {
                self.findings.first_ready.push((version(pod).into(), self.now));
            }
        }
    }

    /// Judges a patch of the operator's or driver-manager's that has been made.
    pub(crate) fn judge_patch(&mut self, before: &Node, after: &Node, permit: Permit) {
        let (name, mut memory) = (&after.name, self.memory(&after.name));
        self.judge_steering(before, after);
        self.judge_claim(before, after);
        self.judge_return(before, after);
        self.judge_grant(before, after);
        self.judge_marks(after);
        self.judge_trail(before, after);
        let reopens = before.unschedulable && !after.unschedulable;
        if reopens || memory.cordon == Some(HandCordon::Visible) {
            let managers = after.annotations.contains(keys::MANAGER_CORDON);
            let foreign = memory.cordon == Some(HandCordon::Visible) || managers;
            self.check(Promise::Cordons, !(reopens && foreign), || format!("{name} is uncordoned"));
        }
        if is_held(before) || is_held(after) {
            let guards = keys::AUTOSCALER_GUARDS.map(|(key, _)| after.annotations.contains(key));
            let wanted = [is_held(after) || memory.guarded, is_held(after)];
            self.check(Promise::Guards, guards == wanted, || {
                format!("{name} has the annotations {guards:?}")
            });
        }
        self.judge_done_label(before, after);
        if before.has_taint(STARTUP_TAINT) && !after.has_taint(STARTUP_TAINT) {
            self.check(Promise::StartupTaint, memory.has_served, || format!("{name} loses its taint"));
        }

        memory.cordon = memory.cordon.filter(|_| after.unschedulable);
        let is_attached = after.labels.get(keys::POOL) != Some(keys::NO_POOL);
        let cordons = after.unschedulable && !before.unschedulable;
        memory.reopened &= !is_attached || (is_held(after) && !cordons);
        let pool = before.labels.get(keys::POOL).filter(|pool| *pool != keys::NO_POOL);
        memory.moved_early |= permit.saw_no_driver && pool.is_some() && pool != after.labels.get(keys::POOL);
        let is_tainted = after.has_taint(keys::WAITING_FOR_IDLE_TAINT);
        // The operator's clock is read before its patch is made.
        let stated = after.annotations.get(keys::PROGRESS).filter(|_| is_tainted).and_then(|progress| {
            serde_json::from_str::<serde_json::Value>(progress).ok()?["tainted"].as_str()?.parse().ok()
        });
        memory.tainted_at = memory.tainted_at.or(stated).filter(|_| is_tainted);
        self.edit_machine(name, |machine| machine.memory = memory);
    }
}
