//! The kubelets. Every pod starts, every build and test passes, and every node gets its GPUs back.

use gpu_driver_api::keys;
use gpu_driver_model::build::{Build, Entry, PORT};
use gpu_driver_model::{Phase, Pod};
use gpu_driver_upgrade::Standing;

use crate::state::Sim;

fn is_test(pod: &Pod) -> bool {
    pod.driver.is_some() && pod.labels.contains(keys::TEST)
}

/// Whether a pod is ending, or is one of the operator's that has yet to start and shows no trouble.
fn is_under_way(pod: &Pod) -> bool {
    let is_sound = pod.driver.as_ref().is_some_and(|it| it.trouble.is_empty())
        || pod.component.as_ref().is_some_and(|it| !it.is_failing);
    pod.terminating || (is_sound && pod.phase != Phase::Finished && (!pod.ready || is_test(pod)))
}

impl Sim {
    /// Takes up what was under way in the objects that were [applied](Self::apply). Components get there at once,
    /// and other pods when the kubelets next run.
    pub fn resume_kubelets(&mut self) {
        for name in self.objects.nodes.keys().cloned().collect::<Vec<_>>() {
            self.move_pods_on(&name, |pod| pod.component.is_some());
            if self.objects.nodes.get(&name).is_some_and(|node| !Standing::of(node).is_failed()) {
                self.return_gpus(&name);
            }
            if self.objects.pods_on(&name).any(is_under_way) {
                self.unsettled.insert(name);
            }
        }
    }

    /// Lets every pod that is starting or ending do so, and the DaemonSet controller follow. Returns whether there
    /// was any.
    pub fn run_kubelets(&mut self) -> bool {
        let nodes = std::mem::take(&mut self.unsettled);
        let any = nodes.iter().filter(|node| self.move_pods_on(node, |_| true)).count() > 0;
        self.run_daemon_sets();
        any
    }

    /// Binds a new pod to a node, where it starts at once.
    pub fn run_pod(&mut self, mut pod: Pod, node: &str) {
        if pod.is_driver() {
            // Pods that were waiting for a driver, such as the validator, now become ready.
            for mut waiting in self.pods_where(node, |pod| !pod.ready && pod.phase != Phase::Finished) {
                waiting.ready = true;
                self.put_pod(waiting);
            }
            self.return_gpus(node);
        }
        self.serial += 1;
        (pod.uid, pod.node) = (format!("planned-{}", self.serial), node.into());
        self.start(pod);
    }

    fn move_pods_on(&mut self, node: &str, is_chosen: impl Fn(&Pod) -> bool) -> bool {
        let is_up = self.objects.nodes.get(node).is_some_and(|node| !node.not_ready);
        let pods = self.pods_where(node, |pod| is_up && is_chosen(pod) && is_under_way(pod));
        let any = !pods.is_empty();
        pods.into_iter().for_each(|pod| if pod.terminating { self.remove_pod(pod) } else { self.start(pod) });
        any
    }

    fn start(&mut self, mut pod: Pod) {
        (pod.phase, pod.ready) =
            if is_test(&pod) { (Phase::Finished, false) } else { (Phase::Running, true) };
        (pod.runs_manager, pod.awaits_kubelet) = (false, false);
        if let Some(driver) = &mut pod.driver {
            driver.pulled = true;
            if let Some(build) = driver.build.as_deref_mut().filter(|it| !matches!(it, Build::Offered(..))) {
                let entry = Entry { key: pod.name.clone(), sha256: String::new() };
                *build = Build::Offered(entry, ([0; 4], PORT).into());
            }
        }
        self.do_its_work(&pod);
        self.put_pod(pod);
    }

    /// What a pod does to its node as it starts.
    fn do_its_work(&mut self, pod: &Pod) {
        let Some(node) = self.objects.nodes.get(&pod.node) else { return };
        let has_layout = node.annotations.get(keys::MIG_GRANTED).is_some_and(|layout| !layout.is_empty());
        let applies_layout = has_layout && pod.selects_on.iter().any(|it| it == keys::deploy::MIG_MANAGER);
        if applies_layout && !node.labels.contains(keys::MIG_CONFIG_STATE) {
            self.edit_node(&pod.node, |node| {
                node.labels = node.labels.with(keys::MIG_CONFIG_STATE, Some("success"))
            });
        } else if is_test(pod) && pod.name.starts_with("gpu-driver-re") {
            // A repair is taken to work, also in the eyes of other people's monitors.
            self.edit_node(&pod.node, |node| node.conditions = Box::default());
            self.return_gpus(&pod.node);
            if pod.labels.get(keys::TEST) == Some("reboot") {
                self.reboot(&pod.node);
            }
        }
    }

    fn reboot(&mut self, name: &str) {
        let boot = format!("{:032x}", self.serial);
        self.edit_node(name, |node| node.boot_id = boot);
        for mut pod in self.pods_where(name, Pod::is_driver) {
            pod.driver.iter_mut().for_each(|driver| driver.all_restarts += 1);
            self.put_pod(pod);
        }
    }

    /// A node in mid-upgrade gets back the GPUs that it had.
    pub(crate) fn return_gpus(&mut self, name: &str) {
        let Some(node) = self.objects.nodes.get(name) else { return };
        if let Some(had) = Standing::of(node).gpus_before().filter(|had| node.allocatable_gpus < *had) {
            self.edit_node(name, |node| (node.allocatable_gpus, node.unhealthy_gpus) = (had, 0));
        }
    }
}
