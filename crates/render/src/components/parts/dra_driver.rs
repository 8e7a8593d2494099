//! The DRA driver's pod on each node, and the classes of the GPUs that it offers.

use std::collections::BTreeMap;

use gpu_driver_api::keys::{self, deploy};
use gpu_driver_api::{FieldError, GpuClusterSpec, KubeletPlugin};
use k8s_openapi::api::core::v1::{GRPCAction, Probe};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde_json::{Value, json};

use crate::access::{MANAGE, READ, rule};
use crate::companion::DRA;
use crate::components::Objects;
use crate::components::claims::{GPUS, device_class};
use crate::components::context::{Context, Gpus, Identity};
use crate::components::helper::helper;
use crate::components::parts::dra::{DOMAINS, Driver, has_domains};
use crate::fields::HostPath;
use crate::pod::placement::{require, term};
use crate::pod::{Container, Mount, NODE_NAME, Timing, VALIDATIONS_DIR};
use crate::program::Program;
use crate::{Companion, quantity};

pub(crate) const IDENTITY: Identity = Identity {
    name: "draDriver",
    state: "state-dra-driver",
    deploy_label: Some(deploy::DRA_DRIVER),
    gpus: Gpus::Unaided,
};
const NAME: &str = "nvidia-dra-driver-kubelet-plugin";
const ACCOUNT: &str = "nvidia-dra-driver-kubeletplugin";

/// What differs between the two kubelet plugins.
struct Kind {
    path: &'static str,
    container: &'static str,
    command: &'static str,
    metrics_address: &'static str,
    health_port: i32,
    liveness_period: i32,
}

const FOR_GPUS: Kind = Kind {
    path: "spec.draDriver.gpus.kubeletPlugin",
    container: "gpus",
    command: "gpu-kubelet-plugin",
    metrics_address: ":8080",
    health_port: 51516,
    liveness_period: 30,
};
const FOR_DOMAINS: Kind = Kind {
    path: "spec.draDriver.computeDomains.kubeletPlugin",
    container: "compute-domains",
    command: "compute-domain-kubelet-plugin",
    metrics_address: ":8081",
    health_port: 51515,
    liveness_period: 10,
};

struct Plugin {
    kind: Kind,
    program: Program,
    /// `None` if it is not probed.
    health_port: Option<i32>,
}

impl Plugin {
    fn read(driver: &Driver, kind: Kind, given: Option<&KubeletPlugin>) -> Result<Self, FieldError> {
        let given = given.cloned().unwrap_or_default();
        let health = given.healthcheck.unwrap_or_default();
        let health_port = (health.enabled != Some(false)).then(|| health.port.unwrap_or(kind.health_port));
        if let Some(port) = health_port.filter(|port| !(1..=65535).contains(port)) {
            let problem = format!("{port} is not a port; use a number from 1 to 65535");
            return Err(FieldError::new(format!("{}.healthcheck.port", kind.path), problem));
        }
        Ok(Self { program: driver.program(kind.path, &given.env, &given.resources)?, kind, health_port })
    }

    fn settings(&self) -> Value {
        let port = self.health_port.filter(|port| *port != self.kind.health_port);
        json!({"program": self.program.settings(), "unprobed": self.health_port.is_none(), "healthPort": port})
    }

    fn container(&self, driver: &Driver, paths: &Paths) -> Container {
        let (registry, plugins) = (paths.kubelet.join("plugins_registry"), paths.kubelet.join("plugins"));
        let mut container = driver
            .container(self.kind.container, &self.program, self.kind.metrics_address)
            .launched(self.kind.command)
            .env("MASK_NVIDIA_DRIVER_PARAMS", "")
            .env("CDI_ROOT", "/var/run/cdi")
            .env("NVIDIA_MIG_CONFIG_DEVICES", "all")
            .env_from("NODE_NAME", NODE_NAME)
            .env("KUBELET_REGISTRAR_DIRECTORY_PATH", &registry)
            .env("KUBELET_PLUGINS_DIRECTORY_PATH", &plugins)
            .env("HEALTHCHECK_PORT", &self.health_port.unwrap_or(-1).to_string())
            .mounts([
                Mount::host("plugins-registry", &registry),
                Mount::host("plugins", &plugins).shared_with_host(),
                Mount::host("cdi", "/var/run/cdi"),
                validations().read_only(),
                Mount::host_root(&paths.root.path).read_only(),
                Mount::driver_root(&paths.driver),
            ]);
        if let Some(port) = self.health_port {
            #[allow(clippy::needless_update, reason = "later versions of Kubernetes have more fields")]
            let liveness = GRPCAction { port, service: Some("liveness".into()), ..GRPCAction::default() };
            let probe = Probe { grpc: Some(liveness), ..Probe::default() };
            container.spec.startup_probe = Timing { period: 1, timeout: 10, failures: 600 }.of(&probe);
            container.spec.liveness_probe =
                Timing { period: self.kind.liveness_period, timeout: 10, failures: 3 }.of(&probe);
        }
        container
    }
}

struct Paths {
    root: HostPath,
    driver: HostPath,
    kubelet: HostPath,
}

fn validations() -> Mount {
    Mount::host("validations", VALIDATIONS_DIR).created()
}

pub(crate) fn objects(context: &Context, spec: &GpuClusterSpec) -> Result<Objects, FieldError> {
    let driver = Driver::read(context, spec)?;
    let paths =
        Paths { root: context.host_root()?, driver: context.driver_dir()?, kubelet: context.kubelet_dir()? };
    let gpus = Plugin::read(
        &driver,
        FOR_GPUS,
        driver.section.gpus.as_ref().and_then(|it| it.kubelet_plugin.as_ref()),
    )?;
    let given = driver.section.compute_domains.as_ref().and_then(|it| it.kubelet_plugin.as_ref());
    let domains = has_domains(spec).then(|| Plugin::read(&driver, FOR_DOMAINS, given)).transpose()?;
    if let Some(port) =
        domains.as_ref().and_then(|it| it.health_port).filter(|it| Some(*it) == gpus.health_port)
    {
        let problem = format!("both kubelet plugins would listen on port {port}; give each its own");
        return Err(FieldError::new(format!("{}.healthcheck.port", FOR_GPUS.path), problem));
    }

    let mut pod = driver.pod(NAME, ACCOUNT);
    let has_gpu = [
        ("feature.node.kubernetes.io/pci-10de.present", "true"),
        ("feature.node.kubernetes.io/cpu-model.vendor_id", "NVIDIA"),
        (keys::GPU_PRESENT, "true"),
    ];
    require(&mut pod.spec, has_gpu.map(|(key, value)| term(key, "In", &[value])).into());
    pod.depends_on("hostRoot", paths.root.custom());
    pod.depends_on("driverDir", paths.driver.custom());
    pod.depends_on("kubeletDir", paths.kubelet.custom());
    pod.depends_on("gpus", gpus.settings());
    pod.depends_on("computeDomains", domains.as_ref().map(Plugin::settings));
    pod.depends_on("withoutComputeDomains", domains.is_none());
    pod.init_containers.push(driver_check(context, &paths, &gpus, domains.as_ref())?);

    let mut main =
        gpus.container(&driver, &paths).env("HOST_ROOT", "/host").env("IMAGE_NAME", &driver.image.reference);
    if driver.has_gate("PassthroughSupport") {
        main = main.mounts([
            Mount::host("lib-modules", "/lib/modules/").required().read_only().following_host(),
            Mount::host("sysfs", "/sys/").required().shared_with_host(),
            Mount::host("procfs", "/proc/").required().shared_with_host(),
        ]);
    }
    pod.containers.push(main);
    pod.containers.extend(
        domains.as_ref().map(|it| it.container(&driver, &paths).env("GPU_CLIQUE_LABEL_ENABLED", "true")),
    );

    let mut companions = account(context, &driver, domains.is_some());
    for (name, condition) in [
        (GPUS, "type == 'gpu'"),
        ("mig.nvidia.com", "type == 'mig'"),
        ("vfio.gpu.nvidia.com", "type == 'vfio'"),
    ] {
        companions.push(device_class(context, name, GPUS, &[condition])?);
    }
    Ok(Objects::new(context.daemon_set(pod)?, companions))
}

/// It gets the larger resources of the two plugins, so it meets the same quota and adds nothing to the pod's needs.
fn driver_check(
    context: &Context,
    paths: &Paths,
    gpus: &Plugin,
    domains: Option<&Plugin>,
) -> Result<Container, FieldError> {
    let mut program = gpus.program.without_arguments();
    if let Some(domains) = domains {
        raise(&mut program.limits, &domains.program.limits);
        raise(&mut program.requests, &domains.program.requests);
        // A request of one plugin may be above the limit of the other.
        let limited = program.requests.iter().filter(|(name, _)| program.limits.contains_key(*name));
        let limited = limited.map(|(name, amount)| (name.clone(), amount.clone())).collect();
        raise(&mut program.limits, &limited);
    }
    // GPUs may be bound to VFIO, so none has to answer.
    Ok(helper(context, "driver-validation", "driver", &program)?
        .providing_launcher()
        .env("WITH_WAIT", "true")
        .env("DRIVER_VALIDATION_SKIP_GPU_INIT", "true")
        .env("DISABLE_DEV_CHAR_SYMLINK_CREATION", "true")
        .env("HOST_ROOT", &paths.root.path)
        .env("DRIVER_INSTALL_DIR", &paths.driver.path)
        .env("DRIVER_INSTALL_DIR_CTR_PATH", "/driver-root")
        .mounts([
            Mount::host_root(&paths.root.path).read_only(),
            Mount::driver_root(&paths.driver),
            validations(),
        ]))
}

fn raise(amounts: &mut BTreeMap<String, Quantity>, at_least: &BTreeMap<String, Quantity>) {
    for (name, amount) in at_least {
        if amounts.get(name).and_then(quantity::thousandths) < quantity::thousandths(amount) {
            amounts.insert(name.clone(), amount.clone());
        }
    }
}

fn account(context: &Context, driver: &Driver, has_domains: bool) -> Vec<Companion> {
    let rules = vec![
        rule(DOMAINS, "computedomains", READ),
        rule(DRA, "resourceclaims", READ),
        rule(DRA, "resourceslices", "get list watch create update delete"),
        rule("", "nodes", "get list watch update patch"),
        rule("", "pods", READ),
    ];
    let mut account = context.account(ACCOUNT).cluster_role(ACCOUNT, rules);
    if has_domains {
        account = account.role(ACCOUNT, vec![rule(DOMAINS, "computedomaincliques", "get")]);
    }
    if driver.has_gate("MPSSupport") {
        account =
            account.role("nvidia-dra-driver-kubeletplugin-mps", vec![rule("apps", "deployments", MANAGE)]);
    }
    account.into_objects()
}
