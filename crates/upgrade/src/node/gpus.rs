//! Whether a node offers as many GPUs on its new driver as it did on the old one.

use gpu_driver_api::Reason;
use gpu_driver_model::{DaemonSetOutline, Pod, Second};
use jiff::SignedDuration;

use super::state::NodeUpgrade;
use super::validators::will_run_on;
use crate::next::Next;
use crate::progress::deadline;
use crate::task::Task;

/// A kubelet reports its devices every 10 s.
const REPORTING_DELAY: SignedDuration = SignedDuration::from_secs(12);

impl<'a> NodeUpgrade<'_, 'a> {
    /// Notes the count, as long as the node has the driver that it began with. So the first count stands
    /// through every retry and rollback.
    pub(super) fn count_gpus(&mut self) {
        let progress = &mut self.progress;
        if progress.gpus.is_none() && progress.replace.is_none() && progress.failure.is_none() {
            progress.gpus = Some(self.member.gpus).filter(|count| *count > 0);
        }
        // Such as another plugin, which counts shared GPUs differently.
        if self.member.has_other_work() {
            progress.gpus = progress.gpus.map(|_| 1);
        }
    }

    /// How many GPUs the node must offer. A test needs at least one. Those of a vGPU host are not counted.
    fn gpus_wanted(&self) -> u32 {
        let policy = self.cx.policy;
        let before = self
            .progress
            .gpus
            .filter(|_| !policy.checks.skips_gpu_count && !self.cx.hosts_machines(self.member));
        // A layout has a count of its own, which the MIG manager has checked. `all-enabled` has no instance.
        let before = self.progress.tasks.iter().fold(before, |count, it| match &it.task {
            Task::Layout(name) if name != "all-enabled" => count.min(Some(1)),
            Task::Layout(_) | Task::Switch(_) => None,
            _ => count,
        });
        before.unwrap_or(0).max(self.next_test().is_some().into())
    }

    /// What the node's GPUs still wait for, or `None` once all are known to be back.
    pub(super) fn unmet_gpu_count(&self) -> Option<Next<'a>> {
        let (offered, wanted) = (self.member.gpus, self.gpus_wanted());
        if wanted == 0 {
            return None;
        }
        let detail = match self.progress.gpus {
            _ if offered >= wanted => return self.doubt_count(),
            Some(before) => format!("it offers {offered} of the {before} GPUs that it had"),
            None => "it offers no GPU to test".into(),
        };
        Some(Next::wait_with(Reason::Validating, detail))
    }

    /// The kubelet goes on showing a stopped plugin's devices for a while. So a count is believed only once
    /// the node's plugin is ready, and the count has been seen to drop or the kubelet has had time to report.
    fn doubt_count(&self) -> Option<Next<'a>> {
        let due = || self.cx.fleet.plugins.iter().filter(|plugin| will_run_on(plugin, self.member.node));
        let first = due().next()?;
        let Some(pod) = due().find_map(|plugin| self.ready_pod_of(plugin)) else {
            let detail =
                format!("its GPUs are counted once {}/{} has a ready pod on it", first.namespace, first.name);
            return Some(Next::wait_with(Reason::Validating, detail));
        };
        let driver_started = self.member.live_pod()?.started;
        let ready_since =
            pod.ready_since.filter(|it| Some(*it) >= driver_started && !self.progress.gpus_dropped)?;
        // Any report since the old plugin stopped is true. A new pod starts after that, and long before it is ready.
        let stopped = pod.started.filter(|it| Some(*it) >= driver_started).unwrap_or(ready_since);
        let reported =
            deadline(Second::timestamp(stopped), Some(REPORTING_DELAY)).filter(|at| self.cx.now < *at)?;
        let detail = "its GPUs are counted once the kubelet has reported what the restarted plugin found";
        Some(Next { deadline: Some(reported), ..Next::wait_with(Reason::Validating, detail) })
    }

    fn ready_pod_of(&self, plugin: &DaemonSetOutline) -> Option<&'a Pod> {
        let mut ready = self.member.pods.iter().filter(|pod| pod.ready && !pod.terminating);
        ready.find(|pod| pod.is_of_daemon_set(&plugin.namespace, &plugin.name))
    }
}
