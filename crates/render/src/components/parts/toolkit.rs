//! The container toolkit: one DaemonSet for each runtime in use.

use std::path::Path;

use gpu_driver_api::FieldError;
use gpu_driver_api::keys::deploy;
use k8s_openapi::api::apps::v1::DaemonSet;

use crate::access::rule;
use crate::components::context::{Context, Gpus, Identity};
use crate::components::handover::Handover;
use crate::components::helper::{PROBE_TIMEOUT, UNTIL_READY, launcher_probe};
use crate::components::policy::{DEFAULT_CLASS, Injection, Policy};
use crate::components::{Objects, Runtime, Workload};
use crate::fields::{HostPath, one_of};
use crate::pod::{Container, Mount, NAMESPACE, NODE_NAME, Pod, Timing};
use crate::program::{Env, Image, Program, image, program};

pub(crate) const IDENTITY: Identity = Identity {
    name: "toolkit",
    state: "state-container-toolkit",
    deploy_label: Some(deploy::CONTAINER_TOOLKIT),
    gpus: Gpus::Unaided,
};

const PATH: &str = "spec.toolkit";
const NAME: &str = "nvidia-container-toolkit-daemonset";
const ACCOUNT: &str = "nvidia-container-toolkit";
const HOOKS_DIR: &str = "/usr/share/containers/oci/hooks.d";
/// Tells the launcher who writes containerd's config.
const DISTRIBUTION: &str = "KUBERNETES_DISTRIBUTION";
/// The variables in which users give paths of the host.
const PATH_VARIABLES: &[&str] = &[
    "CONTAINERD_CONFIG",
    "CRIO_CONFIG",
    "DOCKER_CONFIG",
    "RUNTIME_CONFIG",
    "RUNTIME_CONFIG_SOURCE",
    "RUNTIME_DROP_IN_CONFIG",
    "RUNTIME_DROP_IN_CONFIG_HOST_PATH",
    "CONTAINERD_SOCKET",
    "DOCKER_SOCKET",
    "RUNTIME_SOCKET",
    "NRI_SOCKET",
];

/// Whether it says where the runtime's files are.
pub(crate) fn is_path_variable(name: &str) -> bool {
    PATH_VARIABLES.contains(&name) || name == DISTRIBUTION
}

pub(crate) fn is_runtime_volume(name: &str) -> bool {
    ["containerd-", "crio-", "docker-", "nri-"].iter().any(|prefix| name.starts_with(prefix))
}

/// Where a runtime keeps its files.
struct Layout {
    /// What the toolkit calls the runtime.
    family: &'static str,
    config: &'static str,
    drop_in: Option<&'static str>,
    socket: Option<&'static str>,
    /// The file that a distribution writes for its own containerd to start from.
    source: Option<&'static str>,
}

impl Layout {
    fn of(runtime: Runtime) -> Self {
        let containerd = |config, socket, source| Self {
            family: "containerd",
            config,
            drop_in: Some("/etc/containerd/conf.d/99-nvidia.toml"),
            socket: Some(socket),
            source,
        };
        let generated = |config, socket| containerd(config, socket, Some(config));
        let k3s_socket = "/run/k3s/containerd/containerd.sock";
        match runtime {
            Runtime::Containerd => {
                containerd("/etc/containerd/config.toml", "/run/containerd/containerd.sock", None)
            }
            Runtime::K3s => generated("/var/lib/rancher/k3s/agent/etc/containerd/config.toml", k3s_socket),
            Runtime::Rke2 => generated("/var/lib/rancher/rke2/agent/etc/containerd/config.toml", k3s_socket),
            Runtime::K0s => Self {
                drop_in: Some("/etc/k0s/containerd.d/99-nvidia.toml"),
                ..generated("/etc/k0s/containerd.toml", "/run/k0s/containerd.sock")
            },
            Runtime::MicroK8s => containerd(
                "/var/snap/microk8s/current/args/containerd-template.toml",
                "/var/snap/microk8s/common/run/containerd.sock",
                Some("/var/snap/microk8s/current/args/containerd.toml"),
            ),
            Runtime::CriO => Self {
                family: "crio",
                config: "/etc/crio/config.toml",
                drop_in: Some("/etc/crio/crio.conf.d/99-nvidia.conf"),
                socket: None,
                source: None,
            },
            Runtime::Docker => Self {
                family: "docker",
                config: "/etc/docker/daemon.json",
                drop_in: None,
                socket: Some("/var/run/docker.sock"),
                source: None,
            },
        }
    }

    /// That of the node's runtime, unless the user's `RUNTIME` names another family.
    fn chosen(runtime: Runtime, env: &Env) -> Result<Self, FieldError> {
        let given = env.get("RUNTIME").map(String::from);
        let family = one_of("spec.toolkit.env RUNTIME", &given, &["containerd", "crio", "docker"])?;
        let other = family.filter(|family| *family != Self::of(runtime).family).and_then(Runtime::parse);
        Ok(Self::of(other.unwrap_or(runtime)))
    }
}

pub(crate) fn objects(context: &Context, policy: &Policy) -> Result<Objects, FieldError> {
    let section = policy.spec.toolkit.clone().unwrap_or_default();
    let (image, program) = (image!(PATH, section, context.site(), toolkit)?, program!(PATH, section)?);
    policy.injection(context)?;
    // As it stops, it asks whether it is being removed from its node, or only replaced.
    let account = context
        .account(ACCOUNT)
        .role(ACCOUNT, vec![rule("apps", "daemonsets", "list")])
        .cluster_role("nvidia-container-toolkit-read-nodes", vec![rule("", "nodes", "get")]);
    let mut objects = Objects { daemon_sets: Vec::new(), companions: account.into_objects() };
    for &runtime in &context.platform().runtimes {
        let mut pod = Pod::new(NAME, ACCOUNT);
        if !objects.daemon_sets.is_empty() {
            pod.name = format!("{NAME}-{runtime}");
            pod.selector.insert("nvidia.com/gpu-driver.runtime".into(), runtime.to_string());
        }
        let daemon_set = daemon_set(context, policy, pod, runtime, &image, &program)?;
        objects.daemon_sets.push(Workload { daemon_set, runtime: Some(runtime) });
    }
    Ok(objects)
}

fn daemon_set(
    context: &Context,
    policy: &Policy,
    mut pod: Pod,
    runtime: Runtime,
    image: &Image,
    given: &Program,
) -> Result<DaemonSet, FieldError> {
    let (injection, install_dir) = (policy.injection(context)?, policy.toolkit_dir()?);
    let layout = Layout::chosen(runtime, &given.env)?;
    // Paths count only as far as this runtime uses them, so that one runtime's change restarts no other.
    let mut program = given.clone();
    for name in PATH_VARIABLES.iter().chain(&["RUNTIME"]) {
        program.env.take(name);
    }
    pod.runs(Some(image), &program);
    // As with NVIDIA's operator. Under another name, the handler would be none that the pods ask for.
    program.env.take("CONTAINERD_RUNTIME_CLASS");
    check_outputs(&given.env, &install_dir)?;
    pod.depends_on("runtime", [runtime.as_str(), layout.family]);
    // The first release's pods have written a drop-in that k0s 1.36 does not start with, and remove it as they end.
    pod.depends_on("versionedDropIn", runtime == Runtime::K0s);
    pod.depends_on("installDir", install_dir.custom());
    pod.depends_on("withoutCdi", !policy.has_cdi());
    injection.record(&mut pod);
    pod.spec.host_pid = Some(true);

    let has_own_hooks = layout.family == "crio" && context.site().openshift.is_none();
    let hooks = if has_own_hooks { HOOKS_DIR } else { "/run/containers/oci/hooks.d" };
    let mut main = Container::new("nvidia-container-toolkit-ctr", &image.reference, &program)
        .launched("toolkit")
        .writing_shared_files()
        .env("ROOT", &install_dir.path)
        .env("RUNTIME", layout.family)
        .env("NVIDIA_CONTAINER_RUNTIME_MODES_CDI_DEFAULT_KIND", "management.nvidia.com/gpu")
        .env("NVIDIA_VISIBLE_DEVICES", "void")
        .envs(Handover::of(context, policy).toolkit_env)
        .env("TOOLKIT_PID_FILE", "/run/nvidia/toolkit/toolkit.pid")
        .env_from("NRI_NAMESPACE", NAMESPACE)
        .env_from("OPERATOR_NAMESPACE", NAMESPACE)
        .env_from("NODE_NAME", NODE_NAME)
        .env_if_some(DISTRIBUTION, layout.source.map(|_| runtime.as_str()))
        .reading_host(&context.host_root()?)
        .mounts([
            Mount::host("toolkit-root", "/run/nvidia/toolkit").created(),
            Mount::validations(),
            Mount::host("toolkit-install-dir", &install_dir.path),
            Mount::host("crio-hooks", hooks).at(HOOKS_DIR),
            Mount::driver_root(&context.driver_dir()?),
            Mount::cdi_specs(),
        ]);
    if policy.has_cdi() {
        main = main.envs([
            ("CDI_ENABLED", "true"),
            ("NVIDIA_RUNTIME_SET_AS_DEFAULT", "false"),
            ("CRIO_CONFIG_MODE", "config"),
        ]);
    } else if layout.family == "crio" {
        main = main.env("CRIO_CONFIG_MODE", if injection == Injection::Hook { "hook" } else { "config" });
    }
    main = match (injection, layout.family) {
        (Injection::RuntimeClass(class), "containerd") => main.env("CONTAINERD_RUNTIME_CLASS", class),
        (Injection::RuntimeClass(class), _) if class != DEFAULT_CLASS => {
            main.env("NVIDIA_RUNTIME_NAME", class)
        }
        _ => main,
    };
    main = match injection {
        Injection::Nri => with_nri_socket(main, &mut pod, &given.env)?,
        // A host that is set up already may not let the runtime's directories be created.
        _ if leaves_runtime_alone(given) => {
            // They still count for the fingerprint, as in the first release.
            with_runtime_files(main.clone(), &mut pod, &layout, &given.env)?;
            main
        }
        _ => with_runtime_files(main, &mut pod, &layout, &given.env)?,
    };
    main.spec.startup_probe = UNTIL_READY.of(&launcher_probe("toolkit"));
    main.spec.readiness_probe =
        Timing { period: 10, timeout: PROBE_TIMEOUT, failures: 2 }.of(&launcher_probe("toolkit"));
    main.spec.liveness_probe =
        Timing { period: 10, timeout: PROBE_TIMEOUT, failures: 3 }.of(&launcher_probe("toolkit-alive"));

    let check = policy.driver_check(context, &mut pod, &policy.check("driver").unwrap_or_default())?;
    pod.init_containers.push(check.providing_launcher());
    pod.containers.push(main);
    context.daemon_set(pod)
}

fn leaves_runtime_alone(given: &Program) -> bool {
    let flag =
        given.args.iter().rev().find_map(|it| it.trim_start_matches('-').strip_prefix("no-runtime-config"));
    let value =
        flag.map(|rest| rest.strip_prefix('=').unwrap_or("true")).or(given.env.get("NO_RUNTIME_CONFIG"));
    value.and_then(gpu_driver_model::syntax::switch) == Some(true)
}

/// What the toolkit writes elsewhere stays in its container, and the runtime would be pointed at nothing.
fn check_outputs(env: &Env, install_dir: &HostPath) -> Result<(), FieldError> {
    for name in ["ROOT", "TOOLKIT_INSTALL_DIR", "CDI_OUTPUT_DIR"] {
        let Some(path) = env.get(name).filter(|it| !it.is_empty()) else { continue };
        let mounted = [install_dir.path.as_str(), "/var/run/cdi", "/run/cdi", "/run/nvidia/toolkit"];
        if !mounted.iter().any(|it| Path::new(path).starts_with(it)) {
            let advice = if name == "CDI_OUTPUT_DIR" {
                "leave it unset"
            } else {
                "set spec.toolkit.installDir instead"
            };
            return Err(FieldError::new(
                format!("{PATH}.env {name}"),
                format!("{path:?} is not mounted from the host; {advice}"),
            ));
        }
    }
    Ok(())
}

/// A file of the host, which the toolkit reaches through a mount of its directory.
struct HostFile {
    on_host: HostPath,
    mount: Mount,
    in_container: String,
}

impl HostFile {
    /// The path in the first of `variables` that is set, else `default`.
    fn read(
        env: &Env,
        variables: &[&str],
        default: &str,
        volume: &str,
        mount_path: &str,
    ) -> Result<Self, FieldError> {
        let given =
            variables.iter().find_map(|name| Some((*name, env.get(name).filter(|it| !it.is_empty())?)));
        let field = format!("{PATH}.env {}", given.unwrap_or_default().0);
        let on_host = HostPath::read(&field, &given.map(|(_, path)| path.into()), default)?;
        let Some((directory, file)) =
            on_host.path.rsplit_once('/').filter(|(directory, _)| !directory.is_empty())
        else {
            let problem =
                format!("{:?} is not a file in a directory; write a path such as {default}", on_host.path);
            return Err(FieldError::new(field, problem));
        };
        Ok(Self {
            mount: Mount::host(volume, directory).at(mount_path),
            in_container: format!("{mount_path}{file}"),
            on_host,
        })
    }
}

fn with_nri_socket(main: Container, pod: &mut Pod, env: &Env) -> Result<Container, FieldError> {
    let socket = HostFile::read(
        env,
        &["NRI_SOCKET"],
        "/var/run/nri/nri.sock",
        "nri-socket",
        "/runtime/nri-sock-dir/",
    )?;
    pod.depends_on("nriSocket", socket.on_host.custom());
    Ok(main
        .env("ENABLE_NRI_PLUGIN", "true")
        .env("NRI_SOCKET", &socket.in_container)
        .mount(socket.mount.created()))
}

fn with_runtime_files(
    mut main: Container,
    pod: &mut Pod,
    layout: &Layout,
    env: &Env,
) -> Result<Container, FieldError> {
    let family = layout.family;
    let [own_config, own_socket] =
        ["CONFIG", "SOCKET"].map(|what| format!("{}_{what}", family.to_uppercase()));

    let variables = [own_config.as_str(), "RUNTIME_CONFIG"];
    let config =
        HostFile::read(env, &variables, layout.config, &format!("{family}-config"), "/runtime/config-dir/")?;
    pod.depends_on("config", config.on_host.custom());
    main =
        main.envs(variables.map(|name| (name, config.in_container.as_str()))).mount(config.mount.created());

    if let Some(default) = layout.drop_in {
        let volume = format!("{family}-drop-in-config");
        let variables = ["RUNTIME_DROP_IN_CONFIG", "RUNTIME_DROP_IN_CONFIG_HOST_PATH"];
        let drop_in = HostFile::read(env, &variables, default, &volume, "/runtime/config-dir.d/")?;
        pod.depends_on("dropIn", drop_in.on_host.custom());
        main = main
            .env(variables[0], &drop_in.in_container)
            .env(variables[1], &drop_in.on_host.path)
            .mount(drop_in.mount.created());
    }
    if let Some(default) = layout.socket {
        let variables = [own_socket.as_str(), "RUNTIME_SOCKET"];
        let socket =
            HostFile::read(env, &variables, default, &format!("{family}-socket"), "/runtime/sock-dir/")?;
        pod.depends_on("socket", socket.on_host.custom());
        main = main.envs(variables.map(|name| (name, socket.in_container.as_str()))).mount(socket.mount);
    }

    // A user who has moved the configuration out of the distribution's directory has moved its source too.
    let is_beside = |source: &&str| {
        Path::new(source).parent().is_some_and(|it| Path::new(&config.on_host.path).starts_with(it))
    };
    let default = layout.source.filter(is_beside).map(|path| format!("file={path}"));
    let given = env.get("RUNTIME_CONFIG_SOURCE").filter(|it| !it.is_empty());
    let is_implied = config.on_host.custom().is_none() && given == default.as_deref();
    pod.depends_on("configSource", given.filter(|_| !is_implied));
    let in_container = |source: &str| {
        source.strip_prefix("file=").map_or_else(|| source.into(), |path| format!("file=/host{path}"))
    };
    let sources = given
        .or(default.as_deref())
        .map(|list| list.split(',').map(str::trim).map(in_container).collect::<Vec<String>>().join(","));
    Ok(main.env_if_some("RUNTIME_CONFIG_SOURCE", sources.as_deref()))
}
