//! The parts of a Pod's JSON that are read.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use gpu_driver_api::{Remedy, keys};
use k8s_openapi::api::core::v1::NodeAffinity;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::job::Membership;
use super::{ComponentPod, Controller, DriverPod, Phase, Role, sharing};
use crate::build::{self, Build, Entry};
use crate::device_list::{DeviceLists, VISIBLE_DEVICES};
use crate::meta::Meta;
use crate::{Labels, Second, Selector, syntax};

const PULL_FAILURES: &[&str] = &["ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"];
/// Reasons that the kubelet gives only once the image is there.
const AFTER_PULL: &[&str] = &["CreateContainerError", "CreateContainerConfigError", "RunContainerError"];
/// So many bytes fit into a line of status, beside the names of the test and its pod.
const LAST_WORDS: usize = 240;

wire_objects! {
    pub(super) Pod { metadata: Meta, spec: Spec, status: Status }
    Spec {
        node_name: String,
        node_selector: Labels,
        affinity: Affinity,
        init_containers: Vec<Container>,
        containers: Vec<Container>,
        volumes: Vec<Volume>,
        resource_claims: Vec<PodClaim>,
        runtime_class_name: String,
        service_account_name: String,
    }
    Affinity { node_affinity: NodeAffinity }
    Container {
        name: String,
        image: String,
        args: Vec<String>,
        env: Vec<Env>,
        resources: Resources,
        security_context: SecurityContext,
    }
    Env { name: String, value: String, value_from: Option<IgnoredAny> }
    SecurityContext { privileged: bool, capabilities: Capabilities }
    Capabilities { add: Vec<String> }
    Resources { limits: BTreeMap<String, serde_json::Value>, requests: BTreeMap<String, serde_json::Value> }
    Volume { empty_dir: Option<EmptyDir> }
    EmptyDir { medium: String }
    PodClaim { resource_claim_name: Option<String> }
    Status {
        phase: String,
        message: String,
        conditions: Vec<Condition>,
        init_container_statuses: Vec<ContainerStatus>,
        container_statuses: Vec<ContainerStatus>,
        resource_claim_statuses: Vec<PodClaim>,
        extended_resource_claim_status: Option<PodClaim>,
        start_time: Option<String>,
        #[serde(rename = "podIP")]
        pod_ip: String,
    }
    Condition { r#type: String, status: String, reason: String, message: String, last_transition_time: Option<String> }
    ContainerStatus { name: String, ready: bool, restart_count: u32, state: State, last_state: State }
    State { waiting: Option<Cause>, running: Option<IgnoredAny>, terminated: Option<Cause> }
    Cause { reason: String, message: String, exit_code: i32 }
}

/// The kubelet gives the end of a failed container's log, whose last lines say the most.
fn end_of(log: &str) -> String {
    let start = log.ceil_char_boundary(log.len().saturating_sub(LAST_WORDS));
    format!("{}{}", if start > 0 { "…" } else { "" }, &log[start..])
}

fn asks_to_stay(annotations: &Labels) -> bool {
    // Karpenter also takes a duration here.
    let is_set = |key| annotations.get(key).is_some_and(|value| !["", "false"].contains(&value));
    is_set("karpenter.sh/do-not-disrupt")
        || is_set("karpenter.sh/do-not-evict")
        || annotations.get("cluster-autoscaler.kubernetes.io/safe-to-evict") == Some("false")
}

impl Spec {
    fn all_containers(&self) -> impl Iterator<Item = &Container> {
        self.init_containers.iter().chain(&self.containers)
    }

    /// The extended resources that any container asks for.
    fn extended_resources(&self) -> BTreeSet<&str> {
        self.all_containers()
            .flat_map(|container| container.resources.limits.iter().chain(&container.resources.requests))
            // Charts often write `nvidia.com/gpu: 0` for "none".
            .filter(|(name, amount)| name.contains('/') && *amount != "0" && *amount != 0)
            .map(|(name, _)| name.as_str())
            .collect()
    }

    fn has_nvidia_runtime(&self) -> bool {
        self.runtime_class_name.starts_with("nvidia")
    }

    /// An image's variables cannot be seen, so NVIDIA's RuntimeClass stands for them.
    fn sets_visible_devices(&self, container: &Container) -> bool {
        match container.env.iter().rfind(|env| env.name == VISIBLE_DEVICES) {
            Some(env) => env.value_from.is_some() || !["", "void", "none"].contains(&env.value.as_str()),
            None => self.has_nvidia_runtime(),
        }
    }

    /// Whether it has an emptyDir on disk, and whether one in memory.
    fn empty_dirs(&self) -> (bool, bool) {
        let all = || self.volumes.iter().filter_map(|volume| volume.empty_dir.as_ref());
        (all().any(|it| it.medium.is_empty()), all().any(|it| !it.medium.is_empty()))
    }

    fn required_terms(&self) -> impl Iterator<Item = &k8s_openapi::api::core::v1::NodeSelectorTerm> {
        let required = &self.affinity.node_affinity.required_during_scheduling_ignored_during_execution;
        required.iter().flat_map(|selector| &selector.node_selector_terms)
    }

    /// The DaemonSet controller pins each pod to its node with one field requirement.
    fn pinned_node(&self) -> Option<&String> {
        self.required_terms()
            .flat_map(|term| term.match_fields.iter().flatten())
            .find_map(|field| field.values.as_ref()?.first())
    }

    fn selected_keys(&self) -> Box<[String]> {
        let affinity = self.required_terms().flat_map(|term| term.match_expressions.iter().flatten());
        self.node_selector
            .iter()
            .map(|(key, _)| key)
            .chain(affinity.map(|each| each.key.as_str()))
            .map(Into::into)
            .collect()
    }
}

impl Container {
    /// As NVIDIA's runtime judges it.
    fn is_privileged(&self) -> bool {
        let SecurityContext { privileged, capabilities } = &self.security_context;
        *privileged || capabilities.add.iter().any(|name| name == "ALL" || name.ends_with("SYS_ADMIN"))
    }
}

impl ContainerStatus {
    fn succeeded(&self) -> bool {
        self.state.terminated.as_ref().is_some_and(|end| end.exit_code == 0)
    }

    fn waits_for(&self, reasons: &[&str]) -> bool {
        self.state.waiting.as_ref().is_some_and(|cause| reasons.contains(&cause.reason.as_str()))
    }

    fn trouble(&self) -> Option<String> {
        let cause =
            self.state.waiting.as_ref().or(self.state.terminated.as_ref().filter(|_| !self.succeeded()))?;
        if ["", "PodInitializing", "ContainerCreating"].contains(&cause.reason.as_str()) {
            return None;
        }
        // The last words of a crashed container say more than the kubelet's back-off notice.
        let last_words = self.last_state.terminated.as_ref().filter(|end| !end.message.is_empty());
        let ended =
            last_words.filter(|_| cause.reason == "CrashLoopBackOff").or(self.state.terminated.as_ref());
        let detail = ended.map_or_else(|| cause.message.clone(), |end| end_of(&end.message));
        Some(format!("container {}: {} {detail}", self.name, cause.reason))
    }

    /// What a container that runs, and is not ready, said when it last ended. Validators of earlier releases
    /// report only this way.
    fn last_words(&self) -> Option<String> {
        let end = self.last_state.terminated.as_ref().filter(|end| !end.message.is_empty())?;
        Some(format!("container {}: {}", self.name, end_of(&end.message)))
    }
}

impl Status {
    fn unready_containers(&self) -> impl Iterator<Item = &ContainerStatus> {
        self.init_container_statuses.iter().chain(&self.container_statuses).filter(|it| !it.ready)
    }

    /// What the kubelet or the scheduler says is wrong.
    fn trouble(&self) -> Option<String> {
        let unscheduled = self.conditions.iter().find(|condition| condition.reason == "Unschedulable");
        let of_container = self.unready_containers().find_map(ContainerStatus::trouble);
        of_container.or_else(|| Some(unscheduled?.message.clone()))
    }

    /// The cause that a validator gives. It outlasts a reboot, so it counts only while its writer runs.
    fn reported(&self) -> Option<String> {
        self.container_statuses.iter().find(|it| !it.ready && it.state.running.is_some())?;
        let is_report = |it: &&Condition| it.r#type == keys::DRIVER_USABLE && it.status == "False";
        Some(self.conditions.iter().find(is_report)?.message.clone())
    }

    /// A remedy that only a later validator knows is left to a person.
    fn gpu_fault(&self) -> Option<Box<(Remedy, String)>> {
        let fault = self.conditions.iter().find(|it| it.r#type == keys::GPU_FAULT && it.status == "True")?;
        Some(Box::new((
            Remedy::parse(&fault.reason).unwrap_or(Remedy::Inspect),
            syntax::one_line(&fault.message),
        )))
    }

    /// How a pod that runs once has failed.
    fn failure(&self) -> Option<String> {
        let mut ends = self.container_statuses.iter().filter_map(|it| it.state.terminated.as_ref());
        let Cause { reason, message, exit_code } = ends.find(|end| end.exit_code != 0)?;
        let colon = if message.is_empty() { "" } else { ": " };
        Some(format!("exit code {exit_code} ({reason}){colon}{}", end_of(message)))
    }

    /// The kubelet repeats a build that has failed, and its last end stands meanwhile.
    fn build(&self) -> Build {
        let Some(container) =
            self.init_container_statuses.iter().find(|it| it.name == build::BUILD_CONTAINER)
        else {
            return Build::Pending;
        };
        let serves = |it: &ContainerStatus| it.name == build::SERVER_CONTAINER && it.ready;
        let address = self.pod_ip.parse().ok().filter(|_| self.container_statuses.iter().any(serves));
        match container.state.terminated.as_ref().or(container.last_state.terminated.as_ref()) {
            Some(end) if end.exit_code == i32::from(build::BUILD_FAILED) => {
                Build::Failed(syntax::one_line(&end.message))
            }
            Some(end) => match (Entry::parse(&end.message), address) {
                (Some(entry), Some(ip)) => Build::Offered(entry, SocketAddr::new(ip, build::PORT)),
                (Some(entry), None) => Build::Built(entry),
                (None, _) => Build::Skipped(syntax::one_line(&end.message)),
            },
            None if container.state.running.is_some() => Build::Running,
            None if container.waits_for(AFTER_PULL) => Build::Skipped("its container cannot start".into()),
            None => Build::Pending,
        }
    }

    fn pull_failed(&self) -> bool {
        self.unready_containers().any(|container| container.waits_for(PULL_FAILURES))
    }
}

impl Pod {
    fn role(&self) -> Option<Role> {
        let labels = &self.metadata.labels;
        match labels.get(keys::COMPONENT) {
            Some(keys::DRIVER_COMPONENT) => Some(Role::Driver),
            Some(keys::HOST_MANAGER_COMPONENT) => Some(Role::HostManager),
            _ if labels.get(keys::APP) == Some(keys::POLICY_VGPU_MANAGER_APP) => Some(Role::HostManager),
            _ if labels.contains(keys::TEST) => Some(Role::Test),
            _ => labels.contains(keys::PRE_PULL).then_some(Role::PrePull),
        }
    }

    /// Trims the pod as usual, but with another vendor's driver and devices in place of NVIDIA's.
    pub(super) fn for_other_driver(
        self,
        driver_pods: &Selector,
        fence_key: &str,
        is_device: impl Fn(&str) -> bool,
    ) -> super::Pod {
        let is_driver = driver_pods.matches(&self.metadata.labels);
        let driver = is_driver.then(|| Box::new(self.driver(Role::Driver, fence_key)));
        let requests_gpu = self.spec.extended_resources().into_iter().any(is_device);
        let resources = self.spec.extended_resources().into_iter().map(Into::into).collect();
        super::Pod { driver, requests_gpu, resources, requests_nvidia_device: false, ..self.into() }
    }

    fn controller_uid(&self) -> &str {
        self.metadata.owner_references.iter().find(|owner| owner.controller).map_or("", |owner| &owner.uid)
    }

    fn component(&self) -> Option<ComponentPod> {
        let Self { metadata, spec, status } = self;
        spec.node_selector.iter().find(|(key, _)| key.starts_with(keys::deploy::PREFIX))?;
        // Components wait for each other in their init containers, whose names so tell what for.
        let waiting = || {
            let mut all = status.init_container_statuses.iter();
            let running = all.find(|container| container.state.running.is_some())?;
            Some(format!("it waits in init container {}", running.name))
        };
        let last_words = || status.unready_containers().find_map(ContainerStatus::last_words);
        let trouble = status.trouble().or_else(|| status.reported()).or_else(last_words).or_else(waiting);
        let env = spec.containers.iter().flat_map(|container| &container.env);
        Some(ComponentPod {
            device_lists: DeviceLists::of(env.map(|it| (it.name.as_str(), it.value.as_str()))),
            owner_uid: self.controller_uid().into(),
            workload: metadata.annotations.get(keys::WORKLOAD_FINGERPRINT).unwrap_or_default().into(),
            profiles: metadata.annotations.get(keys::PROFILES).unwrap_or_default().into(),
            trouble: syntax::one_line(trouble.as_ref().unwrap_or(&status.message)).into(),
            pull_failed: status.pull_failed(),
            gpu_fault: status.gpu_fault(),
            is_failing: status.trouble().is_some(),
            has_restarted: status.container_statuses.iter().any(|container| container.restart_count > 0),
            has_run: status.container_statuses.iter().any(|it| {
                it.restart_count > 0 || it.state.running.is_some() || it.last_state.terminated.is_some()
            }),
            first_container_is_ready: spec.containers.first().is_some_and(|first| {
                status.container_statuses.iter().any(|it| it.name == first.name && it.ready)
            }),
        })
    }

    fn driver(&self, role: Role, fence_key: &str) -> DriverPod {
        let Self { metadata, spec, status } = self;
        let annotation = |key| metadata.annotations.get(key).unwrap_or_default().to_owned();
        let mut env = spec.all_containers().flat_map(|container| &container.env);
        let digest = env.find(|env| env.name == keys::DIGEST_ENV && !env.value.is_empty());
        let manager = spec.init_containers.iter().find(|container| container.name == keys::MANAGER_CONTAINER);
        let has_image = |container: &&ContainerStatus| {
            container.state.running.is_some()
                || container.state.terminated.is_some()
                || container.last_state.terminated.is_some()
                || container.waits_for(AFTER_PULL)
        };
        let has_build_cache =
            spec.all_containers().flat_map(|it| &it.env).any(|it| it.name == build::SETTINGS);
        let trouble = (role == Role::Test).then(|| status.failure()).flatten().or_else(|| status.trouble());
        let trouble = trouble.or_else(|| status.unready_containers().find_map(ContainerStatus::last_words));
        let unready = status.conditions.iter().find(|it| it.r#type == "Ready" && it.status != "True");
        DriverPod {
            all_restarts: status
                .container_statuses
                .iter()
                .map(|it| it.restart_count)
                .fold(0, u32::saturating_add),
            unready_since: Second::parse(unready.and_then(|it| it.last_transition_time.as_deref())),
            role,
            created: metadata.creation_timestamp.as_deref().and_then(|text| text.parse().ok()),
            owner_uid: self.controller_uid().into(),
            digest: digest.map(|env| env.value.clone()).unwrap_or_default(),
            workload: annotation(keys::WORKLOAD_FINGERPRINT),
            fence: annotation(fence_key),
            image: spec.containers.first().map(|container| container.image.clone()).unwrap_or_default(),
            manager_image: manager.map(|container| container.image.clone()).unwrap_or_default(),
            restarts: status.unready_containers().map(|container| container.restart_count).max().unwrap_or(0),
            trouble: syntax::one_line(trouble.as_ref().unwrap_or(&status.message)),
            pull_failed: status.pull_failed(),
            pulled: status.container_statuses.iter().filter(has_image).count() == spec.containers.len(),
            has_build_cache,
            build: (has_build_cache && role == Role::PrePull).then(|| Box::new(status.build())),
            account: if role == Role::PrePull { spec.service_account_name.as_str() } else { "" }.into(),
        }
    }
}

impl From<Pod> for super::Pod {
    fn from(pod: Pod) -> Self {
        let driver = pod.role().map(|role| Box::new(pod.driver(role, keys::FENCE)));
        let component = if driver.is_none() { pod.component().map(Box::new) } else { None };
        let Pod { metadata, spec, status } = pod;
        let controller = match metadata.owner_references.iter().find(|owner| owner.controller) {
            _ if metadata.annotations.contains("kubernetes.io/config.mirror") => Controller::Kubelet,
            Some(owner) if owner.kind == "DaemonSet" => Controller::DaemonSet,
            Some(_) => Controller::Workload,
            None => Controller::None,
        };
        let phase = match status.phase.as_str() {
            "" | "Pending" => Phase::Pending,
            "Succeeded" | "Failed" => Phase::Finished,
            _ => Phase::Running,
        };
        let awaits_kubelet = (driver.is_some() || component.is_some())
            && phase == Phase::Pending
            && status.init_container_statuses.is_empty()
            && status.container_statuses.is_empty()
            && status.trouble().is_none();
        let of_daemon_set = controller == Controller::DaemonSet;
        let is_test = driver.as_ref().is_some_and(|driver| driver.role == Role::Test);
        let pinned = spec.pinned_node().filter(|_| (of_daemon_set || is_test) && spec.node_name.is_empty());
        let manager_done = status
            .init_container_statuses
            .iter()
            .any(|each| each.name == keys::MANAGER_CONTAINER && each.succeeded());
        let claims = spec.resource_claims.iter().chain(&status.resource_claim_statuses);
        let claims = claims.chain(&status.extended_resource_claim_status);
        let resources = spec.extended_resources();
        let other_resources = resources.iter().filter(|name| !sharing::is_gpu_resource(name));
        let readiness = status.conditions.iter().find(|each| each.r#type == "Ready" && each.status == "True");
        let requests_resource = resources.iter().any(|name| sharing::is_gpu_resource(name));
        let asks_for_share = sharing::asks_for_share(&metadata.annotations);
        let is_allocated = requests_resource || !spec.resource_claims.is_empty();
        let by_variable = || spec.all_containers().filter(|container| spec.sets_visible_devices(container));
        // A DaemonSet's pod, such as a monitor's, sees GPUs this way and would come straight back. Our RuntimeClass can
        // have any name.
        let asks_runtime = !spec.runtime_class_name.is_empty()
            && !of_daemon_set
            && !is_allocated
            && by_variable().next().is_some();
        let (has_empty_dir, has_memory_dir) = spec.empty_dirs();
        let arguments = spec.containers.iter().flat_map(|container| &container.args);
        Self {
            node: pinned.unwrap_or(&spec.node_name).clone(),
            unscheduled: pinned.is_some(),
            awaits_kubelet,
            phase,
            failed: status.phase == "Failed",
            created: Second::parse(metadata.creation_timestamp.as_deref()),
            started: Second::parse(status.start_time.as_deref()),
            ready_since: Second::parse(readiness.and_then(|ready| ready.last_transition_time.as_deref())),
            ready: status.phase == "Running"
                && !status.container_statuses.is_empty()
                && status.container_statuses.iter().all(|container| container.ready),
            terminating: metadata.deletion_timestamp.is_some(),
            killed: Second::parse(metadata.deletion_timestamp.as_deref()),
            controller,
            has_empty_dir,
            has_memory_dir,
            asks_to_stay: asks_to_stay(&metadata.annotations),
            requests_gpu: requests_resource || asks_for_share || asks_runtime,
            expects_visible_devices: asks_for_share
                || (!is_allocated && by_variable().any(|it| !it.is_privileged())),
            restarted_at: metadata.annotations.get(keys::RESTARTED_AT).unwrap_or_default().into(),
            has_runtime_class: !spec.runtime_class_name.is_empty(),
            shows_gpu_sharing: sharing::shows_gpu_sharing(&metadata.namespace, arguments),
            resources: other_resources.map(ToString::to_string).collect(),
            requests_nvidia_device: resources.iter().any(|name| name.starts_with("nvidia.com/")),
            runs_manager: phase == Phase::Pending
                && !manager_done
                && spec.init_containers.iter().any(|container| container.name == keys::MANAGER_CONTAINER),
            claims: claims.filter_map(|claim| claim.resource_claim_name.clone()).collect(),
            selects_on: if of_daemon_set { spec.selected_keys() } else { Box::default() },
            driver,
            component: component.filter(|_| of_daemon_set),
            membership: Membership::of(&metadata),
            name: metadata.name,
            namespace: metadata.namespace,
            uid: metadata.uid,
            resource_version: metadata.resource_version,
            labels: metadata.labels,
        }
    }
}
