//! Pods that pull a DaemonSet's images onto a node and, with the build cache, build its modules there.

use gpu_driver_api::keys;
use gpu_driver_model::build::{BUILD_CONTAINER, DIRECTORY, PORT, SERVER_CONTAINER};
use gpu_driver_model::pod_spec;
use gpu_driver_placement::workload_fingerprint;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{
    Capabilities, Container, EnvVar, Pod, PodSpec, Probe, ResourceRequirements, SELinuxOptions,
    SecurityContext, TCPSocketAction, Toleration, Volume, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::build_cache::{self, CACHE_VOLUME, INSTALLER, Offers};
use super::containers::{MELLANOX_VOLUME, MOFED_VOLUME, OS_RELEASE_VOLUME};
use super::files::SUBSCRIPTION_PREFIX;
use crate::lists::{string_map, strings, without_repeats};
use crate::pod::launcher::{self, VALIDATOR};
use crate::pod::{self, Mount, NO_DEVICES};
use crate::{Trial, fingerprint};

/// The limits of a build. Past them it is slowed or ended, and no job is.
const BUILD_LIMITS: [(&str, &str); 3] = [("cpu", "4"), ("memory", "4Gi"), ("ephemeral-storage", "8Gi")];
const OTHER_LIMITS: [(&str, &str); 2] = [("cpu", "1"), ("memory", "256Mi")];

/// The pods that prepare the nodes of one DaemonSet.
#[derive(Clone, Copy, Debug)]
pub struct PrePull<'a>(pub &'a DaemonSet);

impl PrePull<'_> {
    fn images(&self) -> Vec<(Option<String>, Option<String>)> {
        let containers = pod_spec(self.0)
            .into_iter()
            .flat_map(|spec| spec.containers.iter().chain(spec.init_containers.iter().flatten()));
        without_repeats(containers.map(|it| (it.image.clone(), it.image_pull_policy.clone())))
    }

    /// The value of their [`keys::PRE_PULL`] label. It changes with the images and the pull secrets, and for a pod that
    /// builds, with the driver's settings. The API server's defaults are not in it, which a template on trial lacks.
    pub fn id(&self) -> String {
        let pulls = (self.images(), pod_spec(self.0).map(|spec| &spec.image_pull_secrets));
        if self.building().is_none() {
            return fingerprint(&pulls);
        }
        let settings = self.0.spec.as_ref().and_then(|spec| workload_fingerprint(&spec.template));
        fingerprint(&(pulls, settings, Offers(self.0).is_read()))
    }

    /// The [`Self::id`] of the template that `trial` may replace.
    pub fn proven_id(&self, trial: &Trial) -> String {
        let mut proven = self.0.clone();
        proven.spec.get_or_insert_default().template = trial.proven.clone();
        PrePull(&proven).id()
    }

    /// The pod for one node. It has no privileges.
    pub fn pod(&self, node: &str) -> Pod {
        self.building().map_or_else(|| self.pulling_pod(node), |spec| self.on(node, spec))
    }

    /// The same, but it builds nothing, and so needs nothing of the host's.
    pub fn pulling_pod(&self, node: &str) -> Pod {
        let containers = self.images().into_iter().enumerate().map(pull).collect();
        self.on(node, PodSpec { containers, ..PodSpec::default() })
    }

    /// A pod that builds, and then stays to serve the modules to the nodes of this `class`.
    pub fn builder(&self, node: &str, class: &str) -> Option<Pod> {
        let mut spec = self.building()?;
        let server = server(spec.init_containers.as_ref()?.first()?);
        let pulls = std::mem::replace(&mut spec.containers, vec![server]);
        spec.init_containers.get_or_insert_default().extend(pulls);
        let mut pod = self.on(node, spec);
        pod.metadata.labels.get_or_insert_default().insert(keys::BUILDER.into(), class.into());
        // It must keep no idle node from being removed. Karpenter goes by the owner, and the other by the annotation.
        pod.metadata.annotations =
            Some(string_map([("cluster-autoscaler.kubernetes.io/daemonset-pod", "true")]));
        pod.metadata.owner_references.get_or_insert_default().push(OwnerReference {
            api_version: "apps/v1".into(),
            kind: "DaemonSet".into(),
            name: self.0.metadata.name.clone()?,
            uid: self.0.metadata.uid.clone()?,
            ..OwnerReference::default()
        });
        Some(pod)
    }

    fn on(&self, node: &str, spec: PodSpec) -> Pod {
        let driver = pod_spec(self.0);
        let spec = PodSpec {
            service_account_name: driver.and_then(|spec| spec.service_account_name.clone()),
            image_pull_secrets: driver.and_then(|spec| spec.image_pull_secrets.clone()),
            ..spec
        };
        let mut pod =
            bound_to(node, &format!("nvidia-driver-pre-pull-{}", fingerprint(&(node, self.id()))), spec);
        let owners = self.0.metadata.owner_references.iter().flatten();
        pod.metadata.namespace.clone_from(&self.0.metadata.namespace);
        pod.metadata.labels = Some([(keys::PRE_PULL.into(), self.id())].into());
        pod.metadata.owner_references = Some(
            owners.map(|owner| OwnerReference { block_owner_deletion: None, ..owner.clone() }).collect(),
        );
        pod
    }

    /// `None` without the build cache. Such a driver has no sidecar with an image of its own.
    fn building(&self) -> Option<PodSpec> {
        let spec = pod_spec(self.0)?;
        let named = |name: &str| spec.init_containers.iter().flatten().find(|it| it.name == name);
        let (installer, manager) = (named(INSTALLER)?, named(keys::MANAGER_CONTAINER)?);
        let (build, mut volumes) = build(spec)?;
        // An emptyDir would make `kubectl drain` refuse the node.
        volumes.push(Mount::host(launcher::VOLUME, &format!("{DIRECTORY}/launcher")).created().volume);
        let pull_manager = confined(Container {
            // The pod is tried again until it succeeds, and only our own program is sure to.
            command: Some(strings(&launcher::command(&["--version"]))),
            volume_mounts: Some(vec![launcher::mount().read_only().place]),
            ..pull((0, (manager.image.clone(), manager.image_pull_policy.clone())))
        });
        Some(PodSpec {
            init_containers: Some(vec![confined(installer.clone()), build]),
            containers: vec![pull_manager],
            volumes: Some(volumes),
            // So that a mirror which comes back needs nobody.
            restart_policy: Some("OnFailure".into()),
            host_network: spec.host_network,
            dns_policy: spec.dns_policy.clone(),
            ..PodSpec::default()
        })
    }
}

/// It does not matter whether the command exists.
fn pull((index, (image, image_pull_policy)): (usize, (Option<String>, Option<String>))) -> Container {
    Container {
        name: format!("pull-{index}"),
        image,
        image_pull_policy,
        command: Some(vec!["true".into()]),
        env: Some(vec![no_devices()]),
        security_context: Some(SecurityContext {
            allow_privilege_escalation: Some(false),
            capabilities: Some(Capabilities { drop: Some(vec!["ALL".into()]), add: None }),
            ..SecurityContext::default()
        }),
        ..Container::default()
    }
}

fn no_devices() -> EnvVar {
    EnvVar { name: NO_DEVICES.0.into(), value: Some(NO_DEVICES.1.into()), value_from: None }
}

/// The driver container with only what compiling reads, and its volumes.
fn build(driver_pod: &PodSpec) -> Option<(Container, Vec<Volume>)> {
    let driver = driver_pod.containers.first()?;
    let is_needed = |volume: &&Volume| {
        let of_host =
            [CACHE_VOLUME, OS_RELEASE_VOLUME, MOFED_VOLUME, MELLANOX_VOLUME].contains(&&*volume.name);
        of_host || volume.name.starts_with(SUBSCRIPTION_PREFIX) || volume.config_map.is_some()
    };
    let volumes: Vec<_> = driver_pod.volumes.iter().flatten().filter(is_needed).cloned().collect();
    let mounts = driver.volume_mounts.iter().flatten().filter(|mount| {
        mount.name == launcher::VOLUME || volumes.iter().any(|volume| volume.name == mount.name)
    });
    let mounts = mounts.map(|it| VolumeMount { read_only: Some(it.name != CACHE_VOLUME), ..it.clone() });
    let env = driver.env.iter().flatten().filter(|it| it.name != NO_DEVICES.0).cloned();
    let mut command = strings(&launcher::command(&["build-cache", "build", "--"]));
    command.extend(driver.command.clone()?);
    let container = Container {
        name: BUILD_CONTAINER.into(),
        image: driver.image.clone(),
        image_pull_policy: driver.image_pull_policy.clone(),
        command: Some(command),
        args: driver.args.clone(),
        env: Some(env.chain([no_devices()]).collect()),
        env_from: driver.env_from.clone(),
        volume_mounts: Some(mounts.collect()),
        resources: Some(limited_to(&BUILD_LIMITS)),
        // A package manager needs the runtime's default capabilities.
        security_context: Some(using_the_cache()),
        ..Container::default()
    };
    Some((container, volumes))
}

fn server(installer: &Container) -> Container {
    let image = installer.image.as_deref().unwrap_or_default();
    let server = pod::Container::new(SERVER_CONTAINER, image, &Default::default())
        .command(&[VALIDATOR, "build-cache", "serve"])
        .env_from("POD_IP", "status.podIP")
        .mount(build_cache::cache().read_only());
    let listens = TCPSocketAction { port: IntOrString::Int(PORT.into()), host: None };
    let probe = Probe { tcp_socket: Some(listens), period_seconds: Some(1), ..Probe::default() };
    Container { startup_probe: Some(Probe { failure_threshold: Some(60), ..probe }), ..confined(server.spec) }
}

/// Root, as the owner of the cache, and of the SELinux type that may use a directory of the host's.
fn using_the_cache() -> SecurityContext {
    SecurityContext {
        run_as_user: Some(0),
        allow_privilege_escalation: Some(false),
        se_linux_options: Some(SELinuxOptions { type_: Some("spc_t".into()), ..SELinuxOptions::default() }),
        ..SecurityContext::default()
    }
}

/// A container of ours that may do nothing but use the cache.
pub(super) fn confined(container: Container) -> Container {
    let security_context = SecurityContext {
        capabilities: Some(Capabilities { drop: Some(vec!["ALL".into()]), add: None }),
        read_only_root_filesystem: Some(true),
        ..using_the_cache()
    };
    Container {
        security_context: Some(security_context),
        resources: Some(limited_to(&OTHER_LIMITS)),
        ..container
    }
}

/// With no request, it fits onto a full node and gets only the time that jobs leave over.
fn limited_to(limits: &[(&str, &str)]) -> ResourceRequirements {
    let each = |amount: fn(&str) -> &str| {
        Some(limits.iter().map(|(name, limit)| ((*name).into(), Quantity(amount(limit).into()))).collect())
    };
    ResourceRequirements { limits: each(|limit| limit), requests: each(|_| "0"), claims: None }
}

/// A pod that runs once on `node`, whatever its taints, and has no token.
pub(super) fn bound_to(node: &str, name: &str, spec: PodSpec) -> Pod {
    let spec = PodSpec {
        node_name: Some(node.into()),
        restart_policy: spec.restart_policy.or(Some("Never".into())),
        automount_service_account_token: Some(false),
        tolerations: Some(vec![Toleration { operator: Some("Exists".into()), ..Toleration::default() }]),
        termination_grace_period_seconds: Some(0),
        ..spec
    };
    Pod {
        metadata: ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() },
        spec: Some(spec),
        status: None,
    }
}
