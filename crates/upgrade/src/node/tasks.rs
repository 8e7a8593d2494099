//! Taking on a node's due tasks once it is empty, and carrying them out one after another.
//!
//! Each step is recorded on the node before it is taken, so a crash neither repeats a reboot nor forgets one.

use gpu_driver_api::components::Pause;
use gpu_driver_api::keys::{self, deploy};
use gpu_driver_api::{Reason, Remedy, UpgradeState, Workload};
use gpu_driver_model::{NodePatch, Phase, Pod};

use super::state::NodeUpgrade;
use crate::checks::short_hash;
use crate::log::LogEntry;
use crate::maintenance::{health, requests};
use crate::next::{Next, name_pods};
use crate::outcome::{Action, TestPod};
use crate::task::{Task, TaskRecord};
use crate::{mode, pauses};

impl<'a> NodeUpgrade<'_, 'a> {
    /// Moves the due tasks into the record, and removes the annotations that asked for them.
    pub(super) fn take_tasks(&mut self, patch: &mut NodePatch) {
        let (node, due) = (self.member.node, self.member.due);
        if due.is_empty() {
            return;
        }
        let was_asked_for = due.repair.is_some() && matches!(requests::repair(node), Ok(Some(_)));
        if was_asked_for {
            patch.annotate(node, keys::REPAIR, None);
        }
        if requests::reboot(node) == Ok(requests::Reboot::Due) {
            patch.annotate(node, keys::REBOOT, None);
        }
        if due.repair.is_some() {
            self.progress.next_repair = None;
            self.progress.gpus =
                self.progress.gpus.max(Some(self.member.gpus.saturating_add(node.unhealthy_gpus)));
        }
        let tasks = &mut self.progress.tasks;
        for task in due.tasks() {
            // The steps of one repair stay, since they count against the node.
            let is_further_step = task.remedy().is_some() && !was_asked_for;
            tasks.retain(|old| old.task.kind() != task.kind() || (is_further_step && old.is_done));
            tasks.push(task.into());
        }
        tasks.sort_by_key(|it| (!it.is_done, if it.is_done { 0 } else { it.task.place_in_order() }));
        (self.progress.tests, self.progress.since) = (None, self.cx.now);

        let fault = due.repair.and_then(|_| health::fault(self.cx, self.member));
        self.log(patch, |entry| {
            entry.was_asked_for |= was_asked_for;
            entry.outcome.clear();
            fault.into_iter().for_each(|fault| entry.fault = fault.cause);
        });
    }

    /// The next step of the first unfinished task, unless that needs a driver which is not ready.
    pub(super) fn carry_out_task(&mut self) -> Option<Next<'a>> {
        if self.progress.failure == Some(Reason::RepairFailed) {
            return Some(Next::wait_with(Reason::RepairFailed, &*self.progress.cause));
        }
        let record = self.progress.unfinished_task()?.clone();
        let (waiting, failure) = record.task.reasons();
        let has_failed = self.progress.failure == Some(failure) || self.member.is_given_up();
        if has_failed && record.began.is_none() {
            return Some(Next::wait_with(self.progress.failure.unwrap_or(failure), &*self.progress.cause));
        }
        // Not for kured's claim: kured may be waiting for the lock, which is held for this very node.
        let quarantine = self.member.standing.claim.filter(|_| self.member.node.is_quarantined());
        if let Some(claim) = quarantine.filter(|_| record.began.is_none()) {
            return Some(Next::wait_with(Reason::NodeClaimed, claim));
        }
        let needs_driver =
            matches!(record.task, Task::Layout(_) | Task::Repair(Remedy::Reset | Remedy::RestartPlugin));
        if needs_driver && record.began.is_none() && !self.member.has_ready_pod() {
            return None;
        }
        let next = match &record.task {
            task if task.reboots() => self.reboot(&record),
            Task::Switch(workload) => self.switch(*workload),
            Task::Layout(layout) => self.partition(layout, &record),
            Task::Repair(Remedy::Reset) => self.reset(&record),
            Task::Repair(Remedy::RestartPlugin) => self.restart_plugin(&record),
            _ => self.leave_for_a_person(),
        };
        let is_waiting = next.wait.reason == waiting && !matches!(next.action, Some(Action::Patch { .. }));
        Some(if is_waiting { self.fail_after(self.cx.policy.restart_timeout, failure, next) } else { next })
    }

    fn reboot(&mut self, record: &TaskRecord) -> Next<'a> {
        let node = self.member.node;
        let clients = pauses::of_gpu_clients(Pause::First);
        // Their pods are not waited for before: one that hangs on a dead GPU ends only with the reboot.
        if record.began.is_none() {
            let mut patch = NodePatch::default();
            pauses::pause(node, clients, &mut patch);
            return self.keep_empty().unwrap_or_else(|| self.begin(patch, self.run_of_driver()));
        }
        if node.boot_id == record.boot {
            return self.await_reboot(record);
        }
        // A pod's status outlasts the boot until the kubelet gets to it. So all but the driver's are made anew.
        if node.not_ready {
            self.waiting("it has booted, and is not ready yet")
        } else if !record.stale.is_empty() && record.stale == self.run_of_driver() {
            self.waiting("it has booted, and its kubelet has yet to report on the driver pod")
        } else {
            self.stop(clients).unwrap_or_else(|| self.restart_components())
        }
    }

    fn await_reboot(&mut self, record: &TaskRecord) -> Next<'a> {
        let run = self.run_of_driver();
        if !run.is_empty() && run != record.stale {
            self.progress
                .tasks
                .iter_mut()
                .filter(|it| !it.is_done)
                .take(1)
                .for_each(|it| it.stale.clone_from(&run));
            let mut patch = NodePatch::default();
            self.record(self.state, &mut patch);
            return self.waiting("it has yet to go down").patching(patch);
        }
        match self.task_pod(record) {
            _ if self.member.node.not_ready => self.waiting("it is down"),
            None if self.state != UpgradeState::Failed => self.create_task_pod(record, Remedy::Reboot),
            Some(pod) if pod.driver.as_ref().is_some_and(|it| !it.trouble.is_empty()) => {
                self.waiting(pod.why_not_ready())
            }
            _ => self.waiting("its boot ID has not changed yet"),
        }
    }

    /// Stands for the driver pod while that is ready, and changes when its container restarts.
    fn run_of_driver(&self) -> Vec<String> {
        let ready = self.member.live_pod().filter(|pod| pod.ready);
        let restarts = |pod: &Pod| pod.driver.as_ref().map_or(0, |driver| driver.all_restarts);
        let since = |pod: &Pod| pod.ready_since.map_or(0, |it| it.timestamp().as_second());
        ready.map(|pod| format!("{} {} {}", pod.uid, restarts(pod), since(pod))).into_iter().collect()
    }

    fn reset(&mut self, record: &TaskRecord) -> Next<'a> {
        if record.began.is_none() {
            return self
                .keep_empty()
                .or_else(|| self.stop(pauses::of_gpu_clients(Pause::First)))
                .or_else(|| self.stop(pauses::of_gpu_clients(Pause::Last)))
                .unwrap_or_else(|| self.begin(NodePatch::default(), Vec::new()));
        }
        match self.task_pod(record) {
            None => self.create_task_pod(record, Remedy::Reset),
            Some(pod) if pod.phase != Phase::Finished || pod.terminating => {
                self.waiting(format!("resetting its GPU: {}", pod.why_not_ready()))
            }
            Some(pod) if pod.failed => {
                self.fail(Reason::RepairFailed, format!("the reset has failed: {}", pod.why_not_ready()))
            }
            Some(_) => self.restart_components(),
        }
    }

    fn restart_plugin(&mut self, record: &TaskRecord) -> Next<'a> {
        if record.began.is_none() {
            let plugins = self.cx.plugin_pods(self.member).map(|pod| pod.uid.clone()).collect();
            return self.begin(NodePatch::default(), plugins);
        }
        self.remove_stale_pods(record).unwrap_or_else(|| self.finish(NodePatch::default()))
    }

    fn leave_for_a_person(&mut self) -> Next<'a> {
        let cause = LogEntry::all(self.member.node).into_iter().next().unwrap_or_default().fault;
        self.fail(Reason::RepairFailed, format!("no step is left to try: {cause}"))
    }

    /// The MIG manager gets a new pod for it. That reads the layouts afresh, and knows nothing of an earlier failure.
    fn partition(&mut self, layout: &str, record: &TaskRecord) -> Next<'a> {
        let (node, mut patch) = (self.member.node, NodePatch::default());
        let is_wanted = node.labels.get(keys::MIG_CONFIG).is_some_and(|it| !it.is_empty())
            && node.labels.get(deploy::MIG_MANAGER).is_some_and(|it| it != "false");
        if !is_wanted {
            patch.label(node, keys::MIG_CONFIG_STATE, None);
            let unfinished = self.progress.tasks.iter_mut().find(|it| !it.is_done);
            unfinished.into_iter().for_each(|it| it.task = Task::Layout(String::new()));
            return self.finish(patch);
        }
        if record.began.is_none() {
            return self
                .keep_empty()
                .or_else(|| self.stop([deploy::MIG_MANAGER].into_iter()))
                .unwrap_or_else(|| {
                    patch.annotate(node, keys::MIG_GRANTED, Some(layout));
                    patch.label(node, keys::MIG_CONFIG_STATE, None);
                    pauses::end(node, Some("true"), &mut patch);
                    self.begin(patch, self.cx.validators(self.member).map(|pod| pod.uid.clone()).collect())
                });
        }
        match node.labels.get(keys::MIG_CONFIG_STATE) {
            Some("success") => self.remove_stale_pods(record).unwrap_or_else(|| self.finish(patch)),
            Some("failed") => {
                let detail = format!("the MIG manager cannot apply layout {layout}; its log says why");
                self.fail(Reason::MigFailed, detail)
            }
            state => self.waiting(format!("MIG layout {layout} is {}", state.unwrap_or("yet to be applied"))),
        }
    }

    /// The caller then takes the old driver off, if there is one, and sets the new workload's labels.
    fn switch(&mut self, workload: Workload) -> Next<'a> {
        self.keep_empty().or_else(|| self.stop(pauses::of_workload())).unwrap_or_else(|| {
            let (node, mut patch) = (self.member.node, NodePatch::default());
            patch.annotate(node, keys::SWITCHING_TO, Some(workload.as_str()));
            pauses::end(node, None, &mut patch);
            self.finish_with(patch)
        })
    }

    /// Someone may have uncordoned the node since it was emptied.
    fn keep_empty(&mut self) -> Option<Next<'a>> {
        self.restore_cordon().or_else(|| match mode::forbids(self.cx, self.member) {
            Some(reason) => Some(Next::wait_with(reason, "a pod has come onto the cordoned node")),
            None => self.empty_behind_fence(),
        })
    }

    /// The next step towards a node without the pods of these components.
    fn stop(&mut self, labels: impl Iterator<Item = &'static str> + Clone) -> Option<Next<'a>> {
        let (node, mut patch) = (self.member.node, NodePatch::default());
        pauses::pause(node, labels.clone(), &mut patch);
        if !patch.is_empty() {
            return Some(self.advance(patch));
        }
        let left: Vec<_> =
            self.member.pods.iter().filter(|pod| pauses::is_stopping(pod, node, labels.clone())).collect();
        (!left.is_empty()).then(|| self.waiting(format!("waiting for {} to stop", name_pods(&left))))
    }

    fn remove_stale_pods(&self, record: &TaskRecord) -> Option<Next<'a>> {
        let stale: Vec<_> = self.member.pods.iter().filter(|pod| record.stale.contains(&pod.uid)).collect();
        let live: Vec<_> = stale.iter().copied().filter(|pod| !pod.terminating).collect();
        let next = (!stale.is_empty()).then(|| self.waiting(format!("restarting {}", name_pods(&stale))))?;
        Some(if live.is_empty() { next } else { next.doing(Action::Evict(live)) })
    }

    fn task_pod(&self, record: &TaskRecord) -> Option<&'a Pod> {
        self.member.test_pods.iter().find(|pod| pod.name == record.pod)
    }

    fn create_task_pod(&mut self, record: &TaskRecord, remedy: Remedy) -> Next<'a> {
        let pod = TestPod::for_remedy(record.pod.clone(), remedy, self.cx.policy.restart_timeout);
        let creating = || Action::Test(Box::new(pod));
        self.keep_empty()
            .unwrap_or_else(|| self.waiting(format!("starting pod {}", record.pod)).doing(creating()))
    }

    fn waiting(&self, detail: impl Into<String>) -> Next<'a> {
        let reason = self.progress.unfinished_task().map_or(Reason::Restarting, |it| it.task.reasons().0);
        Next::wait_with(reason, detail)
    }

    fn advance(&mut self, patch: NodePatch) -> Next<'a> {
        self.progress.cause.clear();
        self.enter_with(UpgradeState::PodRestartRequired, patch, self.waiting(""))
    }

    fn begin(&mut self, patch: NodePatch, stale: Vec<String>) -> Next<'a> {
        let node = self.member.node;
        if let Some(record) = self.progress.tasks.iter_mut().find(|it| !it.is_done) {
            let run = short_hash(&format!("{} {} {}", node.name, node.uid, node.resource_version));
            record.pod = format!("gpu-driver-{}-{run}", record.task.kind());
            (record.began, record.boot, record.stale) = (Some(self.cx.now), node.boot_id.clone(), stale);
        }
        self.progress.since = self.cx.now;
        self.advance(patch)
    }

    /// The MIG instances are gone, and the manager's last word no longer holds.
    fn restart_components(&mut self) -> Next<'a> {
        let (node, mut patch) = (self.member.node, NodePatch::default());
        if node
            .labels
            .get(deploy::MIG_MANAGER)
            .is_some_and(|it| it.starts_with(deploy::PAUSED_FOR_MAINTENANCE))
        {
            patch.label(node, keys::MIG_CONFIG_STATE, None);
        }
        self.finish(patch)
    }

    fn finish(&mut self, mut patch: NodePatch) -> Next<'a> {
        pauses::end(self.member.node, Some("true"), &mut patch);
        self.finish_with(patch)
    }

    fn finish_with(&mut self, patch: NodePatch) -> Next<'a> {
        if let Some(record) = self.progress.tasks.iter_mut().find(|it| !it.is_done) {
            record.finish();
        }
        (self.progress.since, self.progress.gpus_dropped) = (self.cx.now, false);
        self.advance(patch)
    }

    /// What keeps a node out of service after its tasks, besides the checks of an upgrade.
    pub(super) fn unmet_after_tasks(&mut self) -> Option<Next<'a>> {
        let facts = self.member.maintenance.filter(|_| !self.progress.tasks.is_empty())?;
        let fault = health::fault(self.cx, self.member).filter(|_| self.progress.is_repair());
        let (failure, detail) = match (fault, facts.unready) {
            (Some(fault), _)
                if fault.source != health::Source::Monitor && self.state != UpgradeState::Failed =>
            {
                return Some(self.fail(Reason::RepairFailed, format!("it is still sick: {}", fault.cause)));
            }
            // A monitor needs time to see that the fault is gone.
            (Some(fault), _) => {
                (Reason::RepairFailed, format!("{}, and has yet to be cleared by its monitor", fault.cause))
            }
            (None, Some(unready)) => (Reason::ValidationFailed, unready.into()),
            (None, None) if self.progress.is_repair() && facts.tainted_gpus > 0 => {
                (Reason::GpusMissing, format!("{} of its GPUs are tainted", facts.tainted_gpus))
            }
            (None, None) => return None,
        };
        Some(self.await_validation(failure, Next::wait_with(Reason::Validating, detail)))
    }
}
