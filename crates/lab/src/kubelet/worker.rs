//! The life of one pod on its simulated node.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::FutureExt;
use http::Method;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::ResourceExt;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::components::{self, Service, Services};
use super::status::{Obstacles, Progress, Report, Startup};
use super::{Kubelet, Power, builds, driver, manager, mig_manager, remedies};
use crate::RETRY_PAUSE;
use crate::cluster::{JSON, status_code};

/// A manager that ends sooner is never reported as running, which saves a write for most pods.
const QUIET_START: Duration = Duration::from_millis(500);
/// A real kubelet waits from 10 s up to 5 minutes.
const RESTART_BACK_OFF: Duration = Duration::from_secs(1);
/// How long a driver container that cannot unload stays. A real one stays for its whole grace period.
const KILL_DELAY: Duration = Duration::from_secs(1);

enum Outcome {
    Created,
    ManagerIsSlow,
    ManagerEnded(Result<(), String>),
    BackOffEnded,
    DriverBackOffEnded,
}

/// A pod since its node last booted. Dropping it ends whatever runs for it.
struct Run {
    boots: u32,
    progress: Progress,
    manager_started: bool,
    /// Whether its claims, if it has any, are prepared.
    is_prepared: bool,
    /// How many init containers have ended. They do not run again.
    completed: usize,
    startup: Startup,
    has_done_its_work: bool,
    /// The entry that its build has ended with.
    built: Option<String>,
    /// How often the driver container has exited because of what it found on the node.
    driver_failures: u32,
    /// Whether the first regular container runs now.
    is_running: bool,
    /// Whether a state that normally passes in an instant is worth reporting.
    report_early_states: bool,
    pending: JoinSet<Outcome>,
}

impl Run {
    fn start(spec: &PodSpec, boots: u32, delay: Duration, report_early_states: bool) -> Self {
        let mut run = Self {
            boots,
            progress: Progress::Creating,
            manager_started: false,
            is_prepared: false,
            completed: 0,
            startup: Startup::Unfinished,
            has_done_its_work: false,
            built: None,
            driver_failures: 0,
            is_running: false,
            report_early_states: report_early_states || !delay.is_zero(),
            pending: JoinSet::new(),
        };
        if run.report_early_states {
            run.pending.spawn(sleep(delay).map(|()| Outcome::Created));
        } else {
            run.advance(spec, Outcome::Created);
        }
        run
    }

    fn advance(&mut self, spec: &PodSpec, outcome: Outcome) {
        let has_manager = manager::container(spec).is_some();
        let failures = match self.progress {
            Progress::ManagerRunning { failures } | Progress::ManagerFailed { failures, .. } => failures,
            Progress::Creating | Progress::Initialized => 0,
        };
        self.report_early_states = matches!(outcome, Outcome::ManagerIsSlow);
        match outcome {
            Outcome::ManagerIsSlow => {}
            Outcome::DriverBackOffEnded => self.startup = Startup::Unfinished,
            Outcome::Created if !has_manager => self.progress = Progress::Initialized,
            Outcome::Created | Outcome::BackOffEnded => {
                self.manager_started = false;
                self.progress = Progress::ManagerRunning { failures };
            }
            Outcome::ManagerEnded(Ok(())) => {
                self.pending.abort_all();
                self.progress = Progress::Initialized;
            }
            Outcome::ManagerEnded(Err(message)) => {
                self.pending.spawn(sleep(RESTART_BACK_OFF).map(|()| Outcome::BackOffEnded));
                self.progress = Progress::ManagerFailed { failures: failures + 1, message };
            }
        }
    }

    /// Goes as far as the node's other pods allow, and says what is in the way.
    fn meet(&mut self, services: &Services, pod: &Pod, spec: &PodSpec) -> Obstacles {
        self.is_prepared |= spec.resource_claims.is_none() || services.can_handle_claims();
        let mut remaining = spec.init_containers.iter().flatten().enumerate().skip(self.completed);
        Obstacles {
            lacks_claims: !self.is_prepared,
            waits_in: remaining.find(|(_, container)| !services.lets_pass(container)).map(|(index, _)| index),
            fails_probe: components::keeps_checking(pod, spec) && !services.has(Service::Driver),
            xid: services.xid.filter(|_| components::keeps_checking(pod, spec)),
        }
    }

    /// Lets the first regular container do to the node's kernel what it does when it starts.
    async fn start_on_host(&mut self, kubelet: &Kubelet, pod: &Pod, spec: &PodSpec) -> Result<()> {
        if !manager::runs_driver(spec) {
            kubelet.hosts.start(pod, spec);
            self.startup = Startup::Finished;
            return Ok(());
        }
        if kubelet.world.borrow().faults.holds_loading(pod) {
            return Ok(());
        }
        builds::start_driver(kubelet, pod, spec).await?;
        let image = spec.containers.first().and_then(|container| container.image.as_deref());
        let is_old_build = kubelet.world.borrow().faults.lacks_digest_path(image.unwrap_or_default());
        let digest = driver::digest(spec).filter(|_| driver::is_compiling_image(pod) && !is_old_build);
        self.startup = match kubelet.hosts.start_driver(pod, digest).await {
            Ok(()) => Startup::Finished,
            Err(error) => {
                self.driver_failures += 1;
                self.pending.spawn(sleep(RESTART_BACK_OFF).map(|()| Outcome::DriverBackOffEnded));
                Startup::Failed(format!("{error:#}"))
            }
        };
        Ok(())
    }
}

struct Worker {
    kubelet: Arc<Kubelet>,
    run: Option<Run>,
    reboots: u32,
    reported: Option<Report>,
    /// What works on the node, if that matters to this pod.
    services: Option<watch::Receiver<Services>>,
    /// Whether the DRA plugin has claims to unprepare before the pod can end.
    has_prepared_claims: bool,
}

pub(super) async fn run(kubelet: Arc<Kubelet>, mut updates: watch::Receiver<Arc<Pod>>) {
    let mut world = kubelet.world.subscribe();
    let mut worker =
        Worker { kubelet, run: None, reboots: 0, reported: None, services: None, has_prepared_claims: false };
    loop {
        let pod = updates.borrow_and_update().clone();
        let Some(spec) = &pod.spec else { return };
        world.mark_unchanged();
        let node = spec.node_name.as_deref().filter(|_| components::depends_on_node(spec));
        worker.services = node.map(|node| worker.kubelet.services.watch(node));
        let failed = match worker.sync(&pod, spec).await {
            // The pod is gone, or another has its name: the watch is about to say so.
            Err(error) if matches!(status_code(&error), Some(404 | 409)) => false,
            Err(error) => {
                tracing::warn!("the kubelet will retry {}: {error:#}", pod.name_any());
                true
            }
            Ok(()) => false,
        };
        let outcome = async { worker.run.as_mut()?.pending.join_next().await };
        let node_changed = async { worker.services.as_mut()?.changed().await.ok() };
        tokio::select! {
            update = updates.changed() => if update.is_err() {
                return worker.stop(&pod, spec, Duration::ZERO).await;
            },
            _ = world.changed() => {}
            Some(()) = node_changed => {}
            () = sleep(RETRY_PAUSE), if failed => {}
            Some(outcome) = outcome => if let (Some(run), Ok(outcome)) = (&mut worker.run, outcome) {
                run.advance(spec, outcome);
            },
        }
    }
}

impl Worker {
    async fn sync(&mut self, pod: &Arc<Pod>, spec: &PodSpec) -> Result<()> {
        if self.kubelet.world.borrow().paused {
            self.reported = None;
            return Ok(());
        }
        let (machine, delay, held) = {
            let world = self.kubelet.world.borrow();
            let machine = spec.node_name.as_ref().and_then(|node| world.machines.get(node));
            (machine.copied().unwrap_or_default(), world.start_delay, world.faults.holds_terminating(pod))
        };
        let terminating = pod.metadata.deletion_timestamp.is_some();
        match machine.power {
            Power::Down => return Ok(()),
            Power::Removed => {
                self.has_prepared_claims = false;
                return self.remove(pod, spec, Duration::ZERO).await;
            }
            Power::Up if terminating && !held => return self.remove(pod, spec, grace_period(pod)).await,
            Power::Up if has_ended(pod) => {
                self.run = None;
                self.kubelet.services.set_ready(pod, spec, false);
                self.kubelet.hosts.stop(pod);
                return Ok(());
            }
            Power::Up if terminating => return Ok(()),
            Power::Up => {}
        }

        if let (Some(node), Some(_)) = (&spec.node_name, manager::container(spec)) {
            let image = spec.containers.first().and_then(|container| container.image.as_deref());
            let lost = self.kubelet.world.borrow().faults.gpus_lost_by(image.unwrap_or_default());
            self.kubelet.services.set_lost_gpus(node, lost);
        }
        if self.run.take_if(|run| run.boots != machine.boots).is_some() {
            self.reboots += 1;
        }
        let run = self.run.get_or_insert_with(|| Run::start(spec, machine.boots, delay, self.reboots > 0));
        let obstacles = self.services.as_ref().map(|services| run.meet(&services.borrow(), pod, spec));
        let obstacles = obstacles.unwrap_or_default();
        self.has_prepared_claims |= spec.resource_claims.is_some() && run.is_prepared;
        let mut report = Report::new(
            pod,
            spec,
            &run.progress,
            &obstacles,
            &self.kubelet.world.borrow().faults,
            self.reboots,
        );
        run.completed = run.completed.max(report.completed());
        let has_built = run.built.is_none() && (report.is_running() || report.has_run());
        if let Some(build) = builds::container(spec).filter(|_| has_built) {
            run.built = Some(builds::obtain(&self.kubelet, pod, spec, build).await?.0.to_string());
        }
        report.built = run.built.clone().unwrap_or_default();
        if report.is_running() && run.startup == Startup::Unfinished {
            run.startup = mig_manager::start(&self.kubelet, pod, spec).await?;
            if run.startup == Startup::Unfinished {
                run.start_on_host(&self.kubelet, pod, spec).await?;
            }
        }
        if report.has_run() && !run.has_done_its_work && self.reboots == 0 {
            run.startup = remedies::run(&self.kubelet, pod, spec).await?;
            builds::run_once(&self.kubelet, spec);
            run.has_done_its_work = true;
        }
        let report = report.with_startup(spec, &run.startup, run.driver_failures);
        run.is_running = report.is_running();
        if report.manager_can_run() {
            if !std::mem::replace(&mut run.manager_started, true) {
                run.pending.spawn(manager::run(self.kubelet.clone(), pod.clone()).map(Outcome::ManagerEnded));
                run.pending.spawn(sleep(QUIET_START).map(|()| Outcome::ManagerIsSlow));
            }
            if !run.report_early_states {
                return Ok(());
            }
        }
        let is_ready = report.is_ready();
        if self.reported.as_ref() != Some(&report) {
            self.patch_status(pod, report.to_status(pod, spec)).await?;
            self.reported = Some(report);
        }
        // Only now, so that no pod is seen ready before the one that it has waited for.
        self.kubelet.services.set_ready(pod, spec, is_ready);
        Ok(())
    }

    /// Stops the pod's containers. The simulated ones take their time, up to `patience`.
    async fn stop(&mut self, pod: &Pod, spec: &PodSpec, patience: Duration) {
        self.kubelet.services.set_ready(pod, spec, false);
        self.kubelet.managers.terminate(pod).await;
        let mut delay = Duration::ZERO;
        if self.run.take().is_some_and(|run| run.is_running) {
            delay = self.kubelet.world.borrow().stop_delay;
            if self.kubelet.hosts.terminate_driver(pod, spec).await.is_err() {
                delay = delay.max(KILL_DELAY);
            }
        }
        let processes = self.kubelet.running_in(&pod.uid().unwrap_or_default());
        futures::future::join_all(processes.iter().map(|process| process.stop(grace_period(pod)))).await;
        // Even a sleep of no length lasts until the timer's next tick.
        if !delay.min(patience).is_zero() {
            sleep(delay.min(patience)).await;
        }
        self.kubelet.hosts.stop(pod);
    }

    async fn remove(&mut self, pod: &Pod, spec: &PodSpec, patience: Duration) -> Result<()> {
        self.stop(pod, spec, patience).await;
        if self.kubelet.world.borrow().paused {
            return Ok(());
        }
        let lacks_plugin =
            self.services.as_ref().is_some_and(|services| !services.borrow().can_handle_claims());
        if self.has_prepared_claims && lacks_plugin && !has_ended(pod) {
            return Ok(());
        }
        self.has_prepared_claims = false;
        // The claim controller releases a claim when it sees that its pod has ended.
        if spec.resource_claims.is_some() && !has_ended(pod) {
            self.patch_status(pod, json!({"phase": "Failed"})).await?;
        }
        let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid()}});
        self.send(Method::DELETE, pod, "", JSON, &options).await
    }

    async fn patch_status(&self, pod: &Pod, status: Value) -> Result<()> {
        let patch = json!({"metadata": {"uid": pod.uid()}, "status": status});
        self.send(Method::PATCH, pod, "/status", "application/strategic-merge-patch+json", &patch).await
    }

    async fn send(&self, method: Method, pod: &Pod, suffix: &str, media: &str, body: &Value) -> Result<()> {
        let _permit = self.kubelet.requests.acquire().await?;
        let namespace = pod.namespace().unwrap_or_default();
        let path = format!("/api/v1/namespaces/{namespace}/pods/{}{suffix}", pod.name_any());
        self.kubelet.cluster.send(method, &path, media, body).await.map(drop)
    }
}

fn has_ended(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    matches!(phase, Some("Succeeded" | "Failed"))
}

fn grace_period(pod: &Pod) -> Duration {
    Duration::from_secs(pod.metadata.deletion_grace_period_seconds.unwrap_or(30).unsigned_abs())
}
