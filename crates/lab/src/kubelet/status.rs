//! The state of a pod's containers, and the status that a kubelet reports for it.

use std::hash::{DefaultHasher, Hash, Hasher};

use gpu_driver_api::keys::GPU_FAULT;
use gpu_driver_model::build::{BUILD_CONTAINER, BUILD_FAILED, SERVER_CONTAINER};
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use serde_json::{Value, json};

use super::faults::Faults;
use super::remedies::Xid;
use super::{builds, manager};
use crate::now;

/// How far a pod has come since its node booted.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Progress {
    Creating,
    ManagerRunning { failures: u32 },
    ManagerFailed { failures: u32, message: String },
    Initialized,
}

/// How far the first regular container has come on the node's kernel.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Startup {
    /// It has not yet done its work there: a driver has no modules loaded.
    #[default]
    Unfinished,
    /// It has exited with this message.
    Failed(String),
    Finished,
}

#[derive(Clone, Debug, PartialEq)]
enum State {
    NotStarted,
    Unpullable,
    /// An init container that runs until the node has what it waits for.
    Waiting,
    Crashing {
        restarts: u32,
        message: String,
    },
    Running {
        restarts: u32,
        ready: bool,
    },
    Completed,
    /// It was to run once, and has exited with this message.
    Failed(String),
}

/// How the rest of the node keeps a pod back.
#[derive(Default)]
pub(super) struct Obstacles {
    /// Its claims cannot be prepared, so no container starts.
    pub(super) lacks_claims: bool,
    /// The index of an init container that does not end yet.
    pub(super) waits_in: Option<usize>,
    /// Its probe finds no driver.
    pub(super) fails_probe: bool,
    /// What it reports as a validator.
    pub(super) xid: Option<Xid>,
}

/// Everything that a status is made from; an equal report need not be sent again.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Report {
    init: Vec<State>,
    main: Vec<State>,
    reboots: u32,
    xid: Option<Xid>,
    /// The termination message of its build.
    pub(super) built: String,
}

impl Report {
    pub(super) fn new(
        pod: &Pod,
        spec: &PodSpec,
        progress: &Progress,
        obstacles: &Obstacles,
        faults: &Faults,
        reboots: u32,
    ) -> Self {
        let runs_once = spec.restart_policy.as_deref() == Some("Never") || builds::container(spec).is_some();
        let held = faults.holds_unready(pod) || obstacles.fails_probe;
        let fault = |container: &Container| {
            let image = container.image.as_deref().unwrap_or_default();
            if faults.cannot_pull(image) {
                return Some(State::Unpullable);
            }
            let restarts = faults.crash_count(image).filter(|_| !runs_once)?;
            Some(State::Crashing { restarts, message: "simulated crash".into() })
        };

        let mut blocked = *progress == Progress::Creating || obstacles.lacks_claims;
        let mut init = Vec::new();
        for (index, container) in spec.init_containers.iter().flatten().enumerate() {
            let state = match (fault(container), container.name == manager::CONTAINER, progress) {
                _ if blocked => State::NotStarted,
                (Some(state), ..) => state,
                (None, true, Progress::ManagerRunning { failures }) => {
                    State::Running { restarts: *failures, ready: false }
                }
                (None, true, Progress::ManagerFailed { failures, message }) => {
                    State::Crashing { restarts: *failures, message: message.clone() }
                }
                (None, ..) if container.name == BUILD_CONTAINER => match faults.last_words_of(pod) {
                    Some(words) => State::Crashing { restarts: 1, message: words.into() },
                    None if faults.holds_loading(pod) => State::Waiting,
                    None => State::Completed,
                },
                (None, ..) if obstacles.waits_in == Some(index) => State::Waiting,
                (None, ..) => State::Completed,
            };
            blocked |= state != State::Completed;
            init.push(state);
        }
        let main = spec.containers.iter().map(|container| match fault(container) {
            _ if blocked => State::NotStarted,
            Some(state) => state,
            None if runs_once && !held && container.name != SERVER_CONTAINER => {
                faults.last_words_of(pod).map_or(State::Completed, |words| State::Failed(words.into()))
            }
            None => State::Running { restarts: 0, ready: !held },
        });
        Self { main: main.collect(), init, reboots, xid: obstacles.xid, built: String::new() }
    }

    /// Corrects the state of a first container that would run, by how its start went.
    pub(super) fn with_startup(mut self, spec: &PodSpec, startup: &Startup, failures: u32) -> Self {
        let (Some(container), Some(state)) = (spec.containers.first(), self.main.first_mut()) else {
            return self;
        };
        if let (State::Completed, Startup::Failed(message)) = (&state, startup) {
            *state = State::Failed(message.clone());
        }
        let State::Running { ready, .. } = *state else { return self };
        let is_probed = container.startup_probe.is_some() || container.readiness_probe.is_some();
        *state = match startup {
            Startup::Unfinished => State::Running { restarts: failures, ready: ready && !is_probed },
            Startup::Failed(message) => State::Crashing { restarts: failures, message: message.clone() },
            Startup::Finished => State::Running { restarts: failures, ready },
        };
        self
    }

    /// Whether the manager's turn has come, with nothing wrong with it or before it.
    pub(super) fn manager_can_run(&self) -> bool {
        self.init.iter().any(|state| matches!(state, State::Running { .. }))
    }

    /// Whether the first regular container runs.
    pub(super) fn is_running(&self) -> bool {
        matches!(self.main.first(), Some(State::Running { .. }))
    }

    /// Whether it was to run once, and has.
    pub(super) fn has_run(&self) -> bool {
        self.main.first() == Some(&State::Completed)
    }

    pub(super) fn is_ready(&self) -> bool {
        self.main.iter().all(|state| matches!(state, State::Running { ready: true, .. }))
    }

    /// How many init containers have ended.
    pub(super) fn completed(&self) -> usize {
        self.init.iter().take_while(|state| **state == State::Completed).count()
    }

    pub(super) fn to_status(&self, pod: &Pod, spec: &PodSpec) -> Value {
        let initialized = self.init.iter().all(|state| *state == State::Completed);
        let ready = self.is_ready();
        let phase = if self.main.iter().all(|state| *state == State::Completed) {
            "Succeeded"
        } else if self.main.iter().any(|state| matches!(state, State::Failed(_))) {
            "Failed"
        } else if self.main.iter().any(|state| matches!(state, State::NotStarted | State::Unpullable)) {
            "Pending"
        } else {
            "Running"
        };
        let not_started = if initialized { "ContainerCreating" } else { "PodInitializing" };
        let statuses = |containers: &[Container], states: &[State], is_init: bool| -> Vec<Value> {
            let status = |(container, state)| self.container_status(container, state, is_init, not_started);
            containers.iter().zip(states).map(status).collect()
        };
        let started = pod.status.as_ref().and_then(|status| status.start_time.as_ref());
        let mut conditions = vec![
            pod_condition(pod, "Initialized", initialized),
            pod_condition(pod, "ContainersReady", ready),
            pod_condition(pod, "Ready", ready),
        ];
        if let Some(Xid { number, calls_for: Some(remedy), .. }) = self.xid.filter(|_| ready) {
            let message = format!("GPU 0 (GPU-5d1a7e0c): XID {number}");
            conditions
                .push(json!({"type": GPU_FAULT, "status": "True", "reason": remedy, "message": message}));
        }
        json!({
            "phase": phase,
            "hostIP": "127.0.0.1",
            "podIP": (!self.built.is_empty()).then_some("127.0.0.1"),
            "startTime": started.map_or_else(|| json!(now()), |time| json!(time)),
            "conditions": conditions,
            "initContainerStatuses": statuses(spec.init_containers.as_deref().unwrap_or_default(), &self.init, true),
            "containerStatuses": statuses(&spec.containers, &self.main, false),
        })
    }

    fn container_status(
        &self,
        container: &Container,
        state: &State,
        is_init: bool,
        not_started: &str,
    ) -> Value {
        let image = container.image.as_deref().unwrap_or_default();
        let ended = |code: u8, reason: &str, message: &str| {
            json!({"terminated": {
                "exitCode": code, "reason": reason, "message": message, "startedAt": now(), "finishedAt": now(),
            }})
        };
        let mut status = json!({
            "name": container.name, "image": image, "imageID": image_id(image),
            "ready": false, "started": false, "restartCount": self.reboots,
        });
        let is_build = container.name == BUILD_CONTAINER;
        match state {
            State::NotStarted => {
                status["imageID"] = "".into();
                status["state"] = json!({"waiting": {"reason": not_started}});
            }
            State::Unpullable => {
                let message = format!("Back-off pulling image \"{image}\": ErrImagePull: {image}: not found");
                status["imageID"] = "".into();
                status["state"] = json!({"waiting": {"reason": "ImagePullBackOff", "message": message}});
            }
            State::Crashing { restarts, message } => {
                let back_off = format!("back-off 5m0s restarting failed container={}", container.name);
                status["restartCount"] = (self.reboots + restarts).into();
                status["state"] = json!({"waiting": {"reason": "CrashLoopBackOff", "message": back_off}});
                status["lastState"] = ended(if is_build { BUILD_FAILED } else { 1 }, "Error", message);
            }
            State::Waiting => {
                status["started"] = true.into();
                status["state"] = json!({"running": {"startedAt": now()}});
            }
            State::Running { restarts, ready } => {
                status["restartCount"] = (self.reboots + restarts).into();
                status["ready"] = (*ready).into();
                status["started"] = true.into();
                status["state"] = json!({"running": {"startedAt": now()}});
            }
            State::Failed(message) => status["state"] = ended(1, "Error", message),
            State::Completed => {
                status["ready"] = is_init.into();
                status["state"] = ended(0, "Completed", if is_build { &self.built } else { "" });
            }
        }
        status
    }
}

fn pod_condition(pod: &Pod, kind: &str, holds: bool) -> Value {
    let status = if holds { "True" } else { "False" };
    let mut earlier = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let unchanged = earlier.find(|condition| condition.type_ == kind && condition.status == status);
    let since = unchanged.map_or_else(|| json!(now()), |condition| json!(condition.last_transition_time));
    json!({"type": kind, "status": status, "lastTransitionTime": since})
}

fn image_id(image: &str) -> String {
    if image.contains('@') {
        return image.into();
    }
    let mut hasher = DefaultHasher::new();
    image.hash(&mut hasher);
    let repository = image.rsplit_once(':').map_or(image, |(repository, _)| repository);
    format!("{repository}@sha256:{:064x}", hasher.finish())
}
