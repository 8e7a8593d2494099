//! A fleet that carries out the planner's steps. New driver pods stay pending until a test starts them.

use std::collections::BTreeMap;

use gpu_driver_api::{Rollout, RolloutPhase, keys};
use gpu_driver_model::eviction::is_protected;
use gpu_driver_model::{
    BatchJobs, Controller, DaemonSetOutline, DisruptionBudget, DriverPod, Node, Phase, Pod,
};
use gpu_driver_upgrade::{Action, Fleet, Member, Need, Policy, Pull, Standing, Tally, Wait, plan};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, from_value, json};

pub(crate) struct Host {
    pub(crate) node: Node,
    pub(crate) driver: Pod,
    pub(crate) pods: Vec<Pod>,
    pub(crate) gpus: u32,
    pub(crate) test_pods: Vec<Pod>,
    pub(crate) need: Need,
    pub(crate) pool: &'static str,
    pub(crate) pull: Pull<'static>,
    pub(crate) admitting: bool,
    pub(crate) backing_off: bool,
    /// No step for it has any effect.
    pub(crate) loses_writes: bool,
    pub(crate) passed_fence: &'static str,
    /// Everything done to it but node patches.
    pub(crate) done: Vec<&'static str>,
}

impl Host {
    /// How many annotations it has, besides the record of its last upgrade.
    pub(crate) fn traces(&self) -> usize {
        self.node.annotations.iter().filter(|(key, _)| *key != keys::LAST_UPGRADE).count()
    }

    pub(crate) fn label(&mut self, key: &str, value: &str) {
        self.node.labels = self.node.labels.with(key, Some(value));
    }

    pub(crate) fn annotate(&mut self, key: &str, value: &str) {
        self.node.annotations = self.node.annotations.with(key, Some(value));
    }

    pub(crate) fn add_job(&mut self) -> &mut Pod {
        let mut pod = Pod::default();
        (pod.namespace, pod.name) = ("ml".into(), format!("job-{}", self.pods.len()));
        (pod.phase, pod.ready, pod.requests_gpu) = (Phase::Running, true, true);
        (pod.controller, pod.labels) = (Controller::Workload, [("app", "train")].into_iter().collect());
        self.pods.push_mut(pod)
    }

    pub(crate) fn start_driver(&mut self) {
        (self.driver.phase, self.driver.ready) = (Phase::Running, true);
    }

    pub(crate) fn crash(&mut self, restarts: u32) {
        (self.driver.phase, self.driver.ready) = (Phase::Running, false);
        self.driver.driver.as_mut().unwrap().restarts = restarts;
    }

    fn renew_driver(&mut self, how: &'static str) {
        let uid = format!("{}'", self.driver.uid);
        (self.driver, self.need) = (Pod::default(), Need::None);
        (self.driver.uid, self.driver.driver) = (uid, Some(Box::new(DriverPod::default())));
        self.done.push(how);
    }

    fn carry_out(&mut self, action: Deed) {
        match action {
            _ if self.loses_writes => {}
            Deed::Patch(patch, detach) => {
                patch.apply(&mut self.node);
                self.node.resource_version =
                    (self.node.resource_version.parse::<u32>().unwrap() + 1).to_string();
                if detach {
                    self.renew_driver("detach");
                }
            }
            Deed::Fence(token) => {
                self.driver.driver.as_mut().unwrap().fence = token;
                self.done.push("fence");
            }
            Deed::Evict(names) => {
                self.pods.iter_mut().for_each(|pod| pod.terminating |= names.contains(&pod.name));
                self.done.push("evict");
            }
            Deed::Delete(how) => self.renew_driver(how),
            Deed::Pull => self.pull = Pull::Pulling,
            Deed::Test(metadata) => self.test_pods.push(from_value(json!({"metadata": metadata})).unwrap()),
        }
    }
}

/// An [`Action`] that no longer borrows the fleet.
enum Deed {
    Patch(gpu_driver_model::NodePatch, bool),
    Fence(String),
    Evict(Vec<String>),
    Delete(&'static str),
    Pull,
    Test(Value),
}

/// The annotations that steer a rollout.
#[derive(Default)]
pub(crate) struct Asked {
    pub(crate) pause: Option<String>,
    pub(crate) expedite: Option<String>,
    pub(crate) abort: Option<String>,
}

#[derive(Default)]
pub(crate) struct Rig {
    pub(crate) hosts: Vec<Host>,
    pub(crate) policy: Policy,
    pub(crate) now: Timestamp,
    pub(crate) budgets: Vec<DisruptionBudget>,
    pub(crate) jobs: Option<BatchJobs>,
    /// The pods whose eviction the last plan asked for in vain.
    pub(crate) refused: Vec<String>,
    pub(crate) daemon_sets: Vec<DaemonSetOutline>,
    pub(crate) plugin: Option<DaemonSetOutline>,
    pub(crate) hold: Option<Wait>,
    pub(crate) on_trial: bool,
    pub(crate) revision: &'static str,
    pub(crate) promote: Option<String>,
    pub(crate) retry: Option<&'static str>,
    pub(crate) asked: Asked,
    pub(crate) has_no_earlier_driver: bool,
    pub(crate) notes: Vec<String>,
    pub(crate) rollout: Rollout,
    pub(crate) waits: BTreeMap<usize, Wait>,
    /// The nodes that the last plan had steps for, in its order.
    pub(crate) stepped: Vec<usize>,
    pub(crate) tally: Tally,
    pub(crate) wake_at: Option<Timestamp>,
}

impl Rig {
    /// Nodes that all need new modules, at midnight on a Thursday.
    pub(crate) fn new(nodes: usize, policy: Value) -> Self {
        let host = |index| {
            let metadata = json!({"name": format!("gpu-{index:02}"), "resourceVersion": "1"});
            let mut host = Host {
                node: from_value(json!({"metadata": metadata})).unwrap(),
                driver: Pod::default(),
                pods: Vec::new(),
                gpus: 0,
                test_pods: Vec::new(),
                need: Need::None,
                pool: "ubuntu",
                pull: Pull::NotStarted,
                admitting: false,
                backing_off: false,
                loses_writes: false,
                passed_fence: "",
                done: Vec::new(),
            };
            host.driver.uid = "pod".into();
            host.driver.driver = Some(Box::default());
            host.start_driver();
            Host { need: Need::Reinstall, ..host }
        };
        let now = "2026-01-01T00:00:00Z".parse().unwrap();
        let mut rig = Self { hosts: (0..nodes).map(host).collect(), now, revision: "new", ..Self::default() };
        rig.set_policy(policy);
        rig
    }

    pub(crate) fn set_policy(&mut self, policy: Value) {
        self.policy = Policy::new(&from_value(policy).unwrap()).unwrap();
    }

    /// Makes one plan and carries it out. Returns whether it changed anything.
    pub(crate) fn pass(&mut self) -> bool {
        let standings: Vec<_> = self.hosts.iter().map(|host| Standing::of(&host.node)).collect();
        let members = self.hosts.iter().zip(&standings).map(|(host, standing)| {
            let mut member =
                Member::with_driver_pod(&host.node, standing, &host.pods, Some(&host.driver), host.need);
            (member.pool, member.pull, member.admitting) = (host.pool, host.pull, host.admitting);
            member.passed_fence = host.passed_fence;
            member.backing_off = host.backing_off;
            member.on_trial = self.on_trial;
            (member.gpus, member.test_pods) = (host.gpus, &host.test_pods);
            member
        });
        let members: Vec<_> = members.collect();
        let mut fleet = Fleet::new(&members);
        let plugins: Vec<_> = self.plugin.iter().collect();
        (fleet.plugins, fleet.jobs) = (&plugins, self.jobs.as_ref());
        (fleet.budgets, fleet.daemon_sets, fleet.hold) =
            (&self.budgets, &self.daemon_sets, self.hold.as_ref());
        (fleet.release.revision, fleet.release.stored) = (self.revision, Some(&self.rollout));
        (fleet.release.promote, fleet.release.retry) = (self.promote.as_deref(), self.retry);
        fleet.release.can_roll_back = !self.has_no_earlier_driver;
        (fleet.release.version, fleet.release.pause) = ("2.0", self.asked.pause.as_deref());
        (fleet.release.expedite, fleet.release.abort) =
            (self.asked.expedite.as_deref(), self.asked.abort.as_deref());

        let mut plan = plan(&fleet, &self.policy, self.now);
        self.notes = std::mem::take(&mut plan.report.notes);
        self.stepped = plan.steps.iter().map(|step| step.member).collect();
        self.refused.clear();
        plan.steps.retain_mut(|step| {
            let Action::Evict(pods) = &mut step.action else { return true };
            let refused = pods.extract_if(.., |pod| is_protected(pod, &self.budgets));
            self.refused.extend(refused.map(|pod| pod.name.clone()));
            !pods.is_empty()
        });
        let deed = |action| match action {
            Action::Patch { patch, detach, .. } => Deed::Patch(patch, detach),
            Action::Fence(_, token) => Deed::Fence(token),
            Action::Evict(pods) => Deed::Evict(pods.iter().map(|pod| pod.name.clone()).collect()),
            Action::Replace(_) => Deed::Delete("replace"),
            Action::Discard(_) => Deed::Delete("discard"),
            Action::PrePull => Deed::Pull,
            Action::Test(pod) => Deed::Test(json!({"name": pod.name, "labels": {keys::TEST: pod.test.name}})),
        };
        let deeds: Vec<_> = plan.steps.into_iter().map(|step| (step.member, deed(step.action))).collect();
        let changed = !deeds.is_empty() || plan.report.rollout != self.rollout;
        (self.rollout, self.waits, self.tally, self.wake_at) =
            (plan.report.rollout, plan.waits, plan.report.tally, plan.report.wake_at);
        let mut test_pods_changed = false;
        for (host, standing) in self.hosts.iter_mut().zip(&standings) {
            let is_spent =
                |pod: &&mut Pod| host.need != Need::None || !standing.keeps_test_pod(pod, Some(&host.driver));
            for pod in host.test_pods.iter_mut().filter(is_spent) {
                test_pods_changed |= !std::mem::replace(&mut pod.terminating, true);
            }
            // One that runs stays until a test ends it.
            host.test_pods.retain(|pod| !pod.terminating || pod.phase == Phase::Running);
        }
        deeds.into_iter().for_each(|(member, deed)| self.hosts[member].carry_out(deed));
        changed || test_pods_changed
    }

    /// Plans until nothing is left to do, and describes each node as `state/Reason`, with a `*` if it is
    /// cordoned. States are given without `upgrade-` and `-required`, and the queue as `queued`.
    #[track_caller]
    pub(crate) fn settle(&mut self) -> Vec<String> {
        assert!((0..50).any(|_| !self.pass()), "the planner never stops writing");
        let describe = |(index, host): (usize, &Host)| {
            let label = host.node.labels.get(keys::UPGRADE_STATE).unwrap_or("none");
            let state =
                label.replace("upgrade-required", "queued").replace("upgrade-", "").replace("-required", "");
            let wait = self.waits.get(&index);
            let reason = wait.map(|wait| format!("/{}", wait.reason)).unwrap_or_default();
            format!("{}{state}{reason}", if host.node.unschedulable { "*" } else { "" })
        };
        self.hosts.iter().enumerate().map(describe).collect()
    }

    /// Settles, and gives the indexes of the nodes that have been admitted.
    #[track_caller]
    pub(crate) fn admitted(&mut self) -> Vec<usize> {
        self.settle();
        (0..self.hosts.len()).filter(|index| Standing::of(&self.hosts[*index].node).is_admitted()).collect()
    }

    #[track_caller]
    pub(crate) fn after(&mut self, seconds: i64) -> Vec<String> {
        self.now += SignedDuration::from_secs(seconds);
        self.settle()
    }

    /// Lets the pods that are going go and the new drivers start, until the fleet rests. Returns who started together.
    #[track_caller]
    pub(crate) fn waves(&mut self) -> Vec<Vec<usize>> {
        let mut waves = Vec::new();
        loop {
            let admitted = self.admitted();
            if admitted.is_empty() || waves.last() == Some(&admitted) {
                return waves;
            }
            self.finish(&admitted);
            waves.push(admitted);
        }
    }

    /// Sees these nodes through their upgrades.
    #[track_caller]
    pub(crate) fn finish(&mut self, nodes: &[usize]) {
        self.settle();
        nodes.iter().for_each(|node| self.hosts[*node].pods.retain(|pod| !pod.terminating));
        self.settle();
        nodes.iter().for_each(|node| self.hosts[*node].start_driver());
        self.settle();
    }

    pub(crate) fn wakes_in(&self) -> Option<i64> {
        self.wake_at.map(|at| at.duration_since(self.now).as_secs())
    }

    pub(crate) fn phase(&self) -> RolloutPhase {
        self.rollout.phase.unwrap()
    }

    /// Adds a disruption budget that lets no job go.
    pub(crate) fn protect_jobs(&mut self) {
        let budget = json!({
            "metadata": {"name": "keep", "namespace": "ml"}, "spec": {"selector": {"matchLabels": {"app": "train"}}},
        });
        self.budgets.push(from_value(budget).unwrap());
    }

    /// Adds a DaemonSet that is to put a validator on every node.
    pub(crate) fn expect_validators(&mut self) {
        let template = json!({"metadata": {"labels": {"app": "nvidia-operator-validator"}}});
        self.daemon_sets.push(from_value(json!({"spec": {"template": template}})).unwrap());
    }
}
