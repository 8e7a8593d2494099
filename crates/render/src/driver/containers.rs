//! The driver pod and its containers.

use gpu_driver_api::{EnvVar, keys};
use k8s_openapi::api::core::v1::{
    EnvFromSource, Lifecycle, LifecycleHandler, PodSpec, Probe, ResourceRequirements, SecretEnvSource,
};

use super::blueprint::{Blueprint, Toolkit};
use super::files::{self, PROBE_CONFIG_MAP, PROBE_SCRIPT_KEY, TRUSTED_CA};
use super::recipe::{Launch, Module};
use super::startup::{self, DELAY, PRECOMPILED_DELAY};
use crate::fields::text;
use crate::pod::{Container, HOST_ROOT_VOLUME, Mount, NAMESPACE, NO_DEVICES, NODE_NAME, Pod, Timing, exec};
use crate::program::Program;
use crate::{Kind, image};

pub(crate) const DRIVER_CONTAINER: &str = "nvidia-driver-ctr";
pub(crate) const VGPU_MANAGER_CONTAINER: &str = "nvidia-vgpu-manager-ctr";
pub(crate) const PROBE_VOLUME: &str = "driver-startup-probe-script";
pub(crate) const VFIO_VOLUME: &str = "vfio";
pub(super) const OS_RELEASE_VOLUME: &str = "host-os-release";
pub(super) const MOFED_VOLUME: &str = "mlnx-ofed-usr-src";
pub(super) const MELLANOX_VOLUME: &str = "run-mellanox-drivers";
const TOOLKIT_VOLUME: &str = "shared-nvidia-driver-toolkit";
/// The order in which stored templates have them. The volumes of the spec and the OS follow.
const VOLUMES: &[&str] = &[
    "run-nvidia",
    "var-log",
    "dev-log",
    OS_RELEASE_VOLUME,
    "cgroup",
    VFIO_VOLUME,
    "run-nvidia-fabricmanager",
    "run-nvidia-topologyd",
    MOFED_VOLUME,
    MELLANOX_VOLUME,
    HOST_ROOT_VOLUME,
    "host-sys",
    "firmware-search-path",
    "host-sys-devices-system",
    "nv-firmware",
    PROBE_VOLUME,
    TOOLKIT_VOLUME,
    TRUSTED_CA,
];
/// 14 is a damaged infoROM, on a GPU that works.
const LISTS_GPUS: &str = "nvidia-smi -L || [ $? -eq 14 ]";
const PROBE_SCRIPT: &str = "/usr/local/bin/startup-probe.sh";
const TOOLKIT_DIRECTORY: &str = "/mnt/shared-nvidia-driver-toolkit";
const TOOLKIT_ENTRYPOINT: &str = "ocp_dtk_entrypoint";
/// Arguments reach the installer as `"$@"`, so the shell never reads them as code.
const AFTER_DRIVER: &str = r#"echo 'waiting for the driver'; until [ -d /run/nvidia/driver/usr/src ] && grep -q '^nvidia ' /proc/modules; do sleep 1; done; exec "$0" "$@""#;
const WITHDRAW_READINESS: &str =
    "rm -f /run/nvidia/validations/.driver-ctr-ready /run/nvidia/validations/.driver-daemons-status";
const VGPU_MODULES_ARE_LOADED: &str =
    "[ -e /sys/module/nvidia/refcnt ] && [ -e /sys/module/nvidia_vgpu_vfio/refcnt ]";
/// While a component still holds a GPU, the entry point stops its daemons, fails to unload, and then waits to be killed.
/// That is the rule at an upgrade, so the node waits all of these seconds. The script gives each daemon five.
const TIME_TO_STOP: i64 = 10;

/// How a sidecar that loads one more module differs from the other.
pub(crate) struct ModuleSidecar {
    pub(crate) name: &'static str,
    installer: &'static str,
    module: &'static str,
    toolkit_argument: &'static str,
}

pub(crate) const GDS: ModuleSidecar = ModuleSidecar {
    name: "nvidia-fs-ctr",
    installer: "nvidia-gds-driver",
    module: "nvidia_fs",
    toolkit_argument: "nv-fs-ctr-run-with-dtk",
};
pub(crate) const GDRCOPY: ModuleSidecar = ModuleSidecar {
    name: "nvidia-gdrcopy-ctr",
    installer: "nvidia-gdrcopy-driver",
    module: "gdrdrv",
    toolkit_argument: "gdrcopy-ctr-run-with-dtk",
};

fn run_nvidia() -> Mount {
    Mount::host("run-nvidia", "/run/nvidia").created()
}

fn mellanox_drivers() -> Mount {
    Mount::host(MELLANOX_VOLUME, "/run/mellanox/drivers").created().following_host()
}

fn logs() -> [Mount; 2] {
    [Mount::host("var-log", "/var/log"), Mount::host("dev-log", "/dev/log")]
}

/// What building and loading the modules takes.
fn build_mounts() -> [Mount; 3] {
    [
        Mount::host(OS_RELEASE_VOLUME, "/etc/os-release").at("/host-etc/os-release").read_only(),
        Mount::host("firmware-search-path", "/sys/module/firmware_class/parameters/path"),
        Mount::host("nv-firmware", "/run/nvidia/driver/lib/firmware").created().at("/lib/firmware"),
    ]
}

fn toolkit_directory() -> Mount {
    Mount::empty_dir(TOOLKIT_VOLUME, TOOLKIT_DIRECTORY)
}

fn probe(command: &[&str], timing: &gpu_driver_api::Probe) -> Probe {
    Probe {
        initial_delay_seconds: timing.initial_delay_seconds,
        timeout_seconds: timing.timeout_seconds,
        period_seconds: timing.period_seconds,
        success_threshold: timing.success_threshold,
        failure_threshold: timing.failure_threshold,
        ..exec(command)
    }
}

fn sidecar_probe(script: &str, period: i32, failures: i32) -> Option<Probe> {
    let probe = Probe {
        initial_delay_seconds: Some(period),
        success_threshold: Some(1),
        ..exec(&["sh", "-c", script])
    };
    Timing { period, timeout: 10, failures }.of(&probe)
}

fn pairs(env: &[EnvVar]) -> impl Iterator<Item = (&str, &str)> {
    env.iter().map(|it| (it.name.as_str(), text(&it.value)))
}

pub(crate) fn sort_volumes(spec: &mut PodSpec) {
    let position = |name: &str| VOLUMES.iter().position(|it| *it == name).unwrap_or(VOLUMES.len());
    spec.volumes.get_or_insert_default().sort_by_key(|volume| position(&volume.name));
}

impl Blueprint<'_> {
    /// The pod, less its placement and metadata.
    pub(crate) fn pod(&self, name: &str, account: &str, digest: &str) -> Pod {
        let Self { install, pod: given, .. } = self;
        let mut pod = Pod::new(name, account);
        pod.init_containers.push(self.manager(digest));
        pod.containers.push(self.driver(digest));
        pod.containers.extend(install.rdma.then(|| self.peermem()));
        pod.containers.extend(install.gds.as_ref().map(|it| self.module(&GDS, it, &given.gds)));
        pod.containers.extend(install.gdrcopy.as_ref().map(|it| self.module(&GDRCOPY, it, &given.gdrcopy)));
        pod.containers.extend(self.toolkit.as_ref().map(|toolkit| self.toolkit(toolkit, digest)));
        if install.kind.is_policy() && install.host_root != "/" {
            for all in [&mut pod.init_containers, &mut pod.containers] {
                *all = all.drain(..).map(|it| it.envs_last([("HOST_ROOT", &*install.host_root)])).collect();
            }
        }
        pod.use_host_network(given.host_network);
        pod.spec.host_pid = Some(true);
        pod.spec.host_ipc = (install.kind == Kind::PolicyVgpuManager).then_some(true);
        pod.spec.priority_class_name = Some(given.priority_class.clone());
        pod.spec.security_context.clone_from(&given.security_context);
        pod.spec.termination_grace_period_seconds =
            Some(if install.kind.is_vgpu_host() { 120 } else { TIME_TO_STOP });
        pod
    }

    pub(super) fn container(&self, name: &str, image: &str, pull_policy: &str) -> Container {
        let (pull_policy, pull_secrets) = (Some(pull_policy.into()), self.pod.pull_secrets.clone());
        let mut container =
            Container::new(name, image, &Program { pull_policy, pull_secrets, ..Program::default() });
        let given = self.pod.resources.clone();
        container.spec.resources = Some(ResourceRequirements {
            limits: given.limits,
            requests: given.requests,
            ..ResourceRequirements::default()
        });
        if name == keys::MANAGER_CONTAINER { container } else { container.writing_shared_files() }
    }

    fn with_rdma(&self, container: Container) -> Container {
        container
            .flag("GPU_DIRECT_RDMA_ENABLED", self.install.rdma)
            .flag("USE_HOST_MOFED", self.install.rdma_on_host_mofed)
    }

    fn with_modules(&self, container: Container) -> Container {
        container
            .flag("GDS_ENABLED", self.install.gds.is_some())
            .flag("GDRCOPY_ENABLED", self.install.gdrcopy.is_some())
    }

    fn secret_env(&self) -> Option<Vec<EnvFromSource>> {
        let secret = SecretEnvSource { name: self.install.secret_env.clone(), optional: None };
        (!secret.name.is_empty())
            .then(|| vec![EnvFromSource { secret_ref: Some(secret), ..EnvFromSource::default() }])
    }

    fn mofed_sources(&self) -> Mount {
        let path = "/run/mellanox/drivers/usr/src";
        let on_host = if self.pod.host_mofed_sources { "/usr/src" } else { path };
        Mount::host(MOFED_VOLUME, on_host).created().at(path).following_host()
    }

    fn manager(&self, digest: &str) -> Container {
        let evicts = self.install.kind != Kind::PolicyVgpuManager;
        let is_default = self.pod.manager_image.is_empty();
        let image = if is_default { &self.site.manager_image } else { &self.pod.manager_image };
        let mut container = self
            .container(keys::MANAGER_CONTAINER, image, &self.pod.manager_pull_policy)
            .command(&["driver-manager"])
            .args(&["uninstall_driver"])
            .env_from("NODE_NAME", NODE_NAME)
            .envs([
                NO_DEVICES,
                ("ENABLE_GPU_POD_EVICTION", if evicts { "true" } else { "false" }),
                ("ENABLE_AUTO_DRAIN", "false"),
                ("DRAIN_USE_FORCE", "false"),
                ("DRAIN_POD_SELECTOR_LABEL", ""),
                ("DRAIN_TIMEOUT_SECONDS", "0s"),
                ("DRAIN_DELETE_EMPTYDIR_DATA", "false"),
            ])
            .env_from("OPERATOR_NAMESPACE", NAMESPACE)
            .env(keys::DIGEST_ENV, digest)
            .mount(run_nvidia().shared_with_host())
            .mount(Mount::host_root(&self.install.host_root).read_only())
            .mount(Mount::host("host-sys", "/sys").required())
            .mounts(evicts.then(mellanox_drivers));
        if is_default {
            container.pull_secrets.extend_from_slice(&self.site.manager_pull_secrets);
        }
        self.with_rdma(container).envs_last(pairs(&self.pod.manager_env))
    }

    fn with_driver_env(&self, container: Container, digest: &str) -> Container {
        let install = self.install;
        let mut container = container
            .envs([NO_DEVICES])
            .env_from("NODE_NAME", NODE_NAME)
            .env_from("NODE_IP", "status.hostIP")
            .env(keys::DIGEST_ENV, digest)
            .env_if_some("KERNEL_MODULE_TYPE", Some(&*install.module_type).filter(|it| !it.is_empty()))
            .flag("OPEN_KERNEL_MODULES_ENABLED", install.module_type == "open");
        if let Some((version, proxy)) = self.openshift {
            let (http, https, no) = (proxy.http.as_str(), proxy.https.as_str(), proxy.no_proxy.as_str());
            let vars = [
                ("OPENSHIFT_VERSION", version),
                ("HTTP_PROXY", http),
                ("HTTPS_PROXY", https),
                ("NO_PROXY", no),
                ("http_proxy", http),
                ("https_proxy", https),
                ("no_proxy", no),
            ];
            container = container.envs(vars.into_iter().filter(|(_, value)| !value.is_empty()));
        }
        if let Some(Toolkit { rhcos, image: None }) = self.toolkit {
            container = container.flag("RHCOS_IMAGE_MISSING", true).env("RHCOS_VERSION", rhcos);
        }
        self.with_rdma(self.with_modules(container)).envs_last(pairs(&install.env))
    }

    fn driver_mounts(&self) -> Vec<Mount> {
        let mut mounts = vec![run_nvidia().shared_with_host()];
        mounts.extend(logs());
        mounts.extend(build_mounts());
        if self.install.kind.is_vgpu_host() {
            mounts.extend([Mount::host("cgroup", "/sys/fs/cgroup"), Mount::host(VFIO_VOLUME, "/dev/vfio")]);
        }
        if self.install.kind != Kind::PolicyVgpuManager {
            mounts.extend([
                Mount::host("run-nvidia-fabricmanager", "/run/nvidia-fabricmanager").created(),
                Mount::host("run-nvidia-topologyd", "/run/nvidia-topologyd").created(),
                self.mofed_sources(),
                mellanox_drivers(),
                Mount::host("host-sys-devices-system", "/sys/devices/system").required(),
                Mount::config_map(PROBE_VOLUME, PROBE_CONFIG_MAP, PROBE_SCRIPT)
                    .executable()
                    .sub_path(PROBE_SCRIPT_KEY),
            ]);
        }
        let trusts_proxy_ca = self.openshift.is_some_and(|(_, proxy)| !proxy.trusted_ca.is_empty());
        mounts.extend(trusts_proxy_ca.then(files::trusted_ca));
        mounts.extend(self.optional.clone());
        mounts
    }

    fn driver(&self, digest: &str) -> Container {
        let own_entrypoint = self.install.kind == Kind::PolicyVgpuManager;
        let name = if own_entrypoint { VGPU_MANAGER_CONTAINER } else { DRIVER_CONTAINER };
        let container = self.container(name, &self.image, &self.pod.pull_policy);
        let container = if own_entrypoint { container } else { container.command(&["nvidia-driver"]) };
        let mut container =
            self.with_driver_env(container, digest).args(&self.install.args).mounts(self.driver_mounts());
        let spec = &mut container.spec;
        spec.env_from = self.secret_env();
        if own_entrypoint {
            // A ClusterPolicy has no field for this probe's timing.
            spec.startup_probe = sidecar_probe(VGPU_MODULES_ARE_LOADED, 10, 120);
        } else if self.install.kind.is_vgpu_host() {
            spec.startup_probe = Some(probe(&["sh", "-c", VGPU_MODULES_ARE_LOADED], &self.pod.startup_probe));
        } else {
            let exec = exec(&["/bin/sh", "-c", WITHDRAW_READINESS]).exec;
            spec.lifecycle = Some(Lifecycle {
                pre_stop: Some(LifecycleHandler { exec, ..LifecycleHandler::default() }),
                ..Lifecycle::default()
            });
            let lists_gpus = |timing| probe(&["sh", "-c", LISTS_GPUS], timing);
            // The chart gives a precompiled driver the longer delay too.
            let delays = [DELAY, if self.install.precompiled { PRECOMPILED_DELAY } else { DELAY }];
            let works = probe(&["sh", PROBE_SCRIPT], &self.pod.startup_probe);
            spec.startup_probe = Some(startup::quick(works, &delays));
            spec.liveness_probe = self.pod.liveness_probe.as_ref().map(lists_gpus);
            spec.readiness_probe = self.pod.readiness_probe.as_ref().map(lists_gpus);
        }
        self.through_toolkit(container, "nv-ctr-run-with-dtk")
    }

    fn sidecar_mounts(&self, run_nvidia: Mount) -> impl Iterator<Item = Mount> {
        let [var_log, dev_log] = logs();
        [run_nvidia, var_log, dev_log.read_only()].into_iter().chain(self.optional.clone())
    }

    fn peermem(&self) -> Container {
        let mut container = self
            .container("nvidia-peermem-ctr", &self.image, &self.pod.pull_policy)
            .command(&["nvidia-driver"])
            .args(&["reload_nvidia_peermem"])
            .envs([NO_DEVICES])
            .flag("USE_HOST_MOFED", self.install.rdma_on_host_mofed)
            .mounts(self.sidecar_mounts(run_nvidia().shared_with_host()))
            .mount(mellanox_drivers());
        let check = "nvidia-driver probe_nvidia_peermem";
        container.spec.startup_probe = sidecar_probe(check, 10, 120);
        container.spec.liveness_probe = sidecar_probe(check, 30, 1);
        container
    }

    fn module(&self, sidecar: &ModuleSidecar, module: &Module, launch: &Launch) -> Container {
        let mut container = self
            .container(sidecar.name, &image::with_suffix(&module.image, self.os_tag), &launch.pull_policy)
            .command(&["bash", "-c", AFTER_DRIVER, sidecar.installer, "install"])
            .args(&launch.args)
            .envs_last(pairs(&module.env))
            .mounts(self.sidecar_mounts(run_nvidia().following_host()));
        container.spec.env_from = self.secret_env();
        container.spec.startup_probe =
            sidecar_probe(&format!("grep -q '^{} ' /proc/modules", sidecar.module), 10, 120)
                .map(startup::every_second);
        self.through_toolkit(container, sidecar.toolkit_argument)
    }

    /// With the Driver Toolkit, a container hands its build to the toolkit's through a shared directory.
    fn through_toolkit(&self, container: Container, argument: &str) -> Container {
        match self.toolkit {
            Some(_) => container.command(&[TOOLKIT_ENTRYPOINT]).args(&[argument]).mount(toolkit_directory()),
            None => container,
        }
    }

    fn toolkit(&self, toolkit: &Toolkit, digest: &str) -> Container {
        let script = format!(
            "until [ -f {TOOLKIT_DIRECTORY}/dir_prepared ]; do echo 'waiting for the driver container'; sleep 10; done; \
             exec {TOOLKIT_DIRECTORY}/{TOOLKIT_ENTRYPOINT} dtk-build-driver"
        );
        let [var_log, _] = logs();
        let container = self
            .container("openshift-driver-toolkit-ctr", toolkit.image.unwrap_or(&self.image), "IfNotPresent")
            .command(&["bash", "-c", &script])
            .envs([("RHCOS_VERSION", toolkit.rhcos), NO_DEVICES, (keys::DIGEST_ENV, digest)])
            .mounts([toolkit_directory(), var_log, self.mofed_sources()])
            .mounts(build_mounts());
        self.with_modules(container).flag("RHCOS_IMAGE_MISSING", toolkit.image.is_none())
    }
}
