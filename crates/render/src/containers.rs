//! The containers of a driver pod.

use gpu_driver_api::keys;
use k8s_openapi::api::core::v1::{
    Container, EnvFromSource, EnvVar, EnvVarSource, ExecAction, Lifecycle, LifecycleHandler,
    ObjectFieldSelector, Probe, ResourceRequirements, SELinuxOptions, SecretEnvSource, SecurityContext,
    VolumeMount,
};

use crate::companions::PROBE_SCRIPT_KEY;
use crate::driver::{Launch, Module};
use crate::mounts::{Mounts, mount, read_only};
use crate::pod::{Blueprint, HOST_ROOT_VOLUME, PROBE_VOLUME, TOOLKIT_VOLUME, Toolkit, VFIO_VOLUME};
use crate::{Kind, image};

pub(crate) const DRIVER_CONTAINER: &str = "nvidia-driver-ctr";
pub(crate) const VGPU_MANAGER_CONTAINER: &str = "nvidia-vgpu-manager-ctr";
/// 14 is a damaged infoROM, on a GPU that works.
const LISTS_GPUS: &str = "nvidia-smi -L || [ $? -eq 14 ]";
const PROBE_SCRIPT: &str = "/usr/local/bin/startup-probe.sh";
const TOOLKIT_DIRECTORY: &str = "/mnt/shared-nvidia-driver-toolkit";
const TOOLKIT_ENTRYPOINT: &str = "ocp_dtk_entrypoint";
pub(crate) const NO_DEVICES: (&str, &str) = ("NVIDIA_VISIBLE_DEVICES", "void");
/// Arguments reach the installer as `"$@"`, so the shell never reads them as code.
const AFTER_DRIVER: &str = r#"until [ -d /run/nvidia/driver/usr/src ] && grep -q '^nvidia ' /proc/modules; do echo 'waiting for the driver'; sleep 10; done; exec "$0" "$@""#;
const WITHDRAW_READINESS: &str =
    "rm -f /run/nvidia/validations/.driver-ctr-ready /run/nvidia/validations/.driver-daemons-status";
const VGPU_MODULES_ARE_LOADED: &str =
    "[ -e /sys/module/nvidia/refcnt ] && [ -e /sys/module/nvidia_vgpu_vfio/refcnt ]";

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

/// An environment in which a later value replaces an earlier one of the same name.
#[derive(Default)]
struct Env(Vec<EnvVar>);

impl Env {
    fn put(mut self, var: EnvVar) -> Self {
        self.0.retain(|other| other.name != var.name);
        self.0.push(var);
        self
    }

    fn set(self, (name, value): (&str, &str)) -> Self {
        self.put(EnvVar {
            name: name.into(),
            value: (!value.is_empty()).then(|| value.into()),
            value_from: None,
        })
    }

    fn all<'a>(self, vars: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        vars.into_iter().fold(self, Self::set)
    }

    fn flag(self, name: &str, on: bool) -> Self {
        self.all(on.then_some((name, "true")))
    }

    fn field(self, name: &str, path: &str) -> Self {
        let field_ref = Some(ObjectFieldSelector { field_path: path.into(), api_version: None });
        self.put(EnvVar {
            name: name.into(),
            value: None,
            value_from: Some(EnvVarSource { field_ref, ..EnvVarSource::default() }),
        })
    }

    fn given(self, vars: &[gpu_driver_api::EnvVar]) -> Self {
        self.all(vars.iter().map(|var| (var.name.as_str(), var.value.as_deref().unwrap_or_default())))
    }
}

fn words(words: &[&str]) -> Option<Vec<String>> {
    Some(words.iter().map(|word| (*word).into()).collect())
}

fn both_ways(mount: VolumeMount) -> VolumeMount {
    VolumeMount { mount_propagation: Some("Bidirectional".into()), ..mount }
}

fn from_host(mount: VolumeMount) -> VolumeMount {
    VolumeMount { mount_propagation: Some("HostToContainer".into()), ..mount }
}

fn mellanox_drivers() -> VolumeMount {
    from_host(mount("run-mellanox-drivers", "/run/mellanox/drivers"))
}

fn mofed_sources() -> VolumeMount {
    from_host(mount("mlnx-ofed-usr-src", "/run/mellanox/drivers/usr/src"))
}

fn os_release() -> VolumeMount {
    read_only(mount("host-os-release", "/host-etc/os-release"))
}

fn firmware() -> [VolumeMount; 2] {
    [
        mount("firmware-search-path", "/sys/module/firmware_class/parameters/path"),
        mount("nv-firmware", "/lib/firmware"),
    ]
}

fn probe(command: &[&str], timing: &gpu_driver_api::Probe) -> Probe {
    Probe {
        exec: Some(ExecAction { command: words(command) }),
        initial_delay_seconds: timing.initial_delay_seconds,
        timeout_seconds: timing.timeout_seconds,
        period_seconds: timing.period_seconds,
        success_threshold: timing.success_threshold,
        failure_threshold: timing.failure_threshold,
        ..Probe::default()
    }
}

fn sidecar_probe(script: &str, period: i32, failures: i32) -> Option<Probe> {
    Some(Probe {
        exec: Some(ExecAction { command: words(&["sh", "-c", script]) }),
        initial_delay_seconds: Some(period),
        timeout_seconds: Some(10),
        period_seconds: Some(period),
        success_threshold: Some(1),
        failure_threshold: Some(failures),
        ..Probe::default()
    })
}

impl Blueprint<'_> {
    fn container(
        &self,
        name: &str,
        image: &str,
        pull_policy: &str,
        env: Env,
        mounts: Vec<VolumeMount>,
    ) -> Container {
        let root = Some(self.install.host_root.as_str())
            .filter(|root| self.install.kind.is_policy() && *root != "/");
        let env = env.all(root.map(|root| ("HOST_ROOT", root))).0;
        let resources = self.pod.resources.clone();
        Container {
            name: name.into(),
            image: Some(image.into()),
            image_pull_policy: Some(pull_policy.into()),
            env: (!env.is_empty()).then_some(env),
            volume_mounts: Some(mounts),
            resources: Some(ResourceRequirements {
                limits: resources.limits,
                requests: resources.requests,
                ..ResourceRequirements::default()
            }),
            security_context: Some(SecurityContext {
                privileged: Some(true),
                se_linux_options: (name != keys::MANAGER_CONTAINER)
                    .then(|| SELinuxOptions { level: Some("s0".into()), ..SELinuxOptions::default() }),
                ..SecurityContext::default()
            }),
            ..Container::default()
        }
    }

    fn with_rdma(&self, env: Env) -> Env {
        env.flag("GPU_DIRECT_RDMA_ENABLED", self.install.rdma)
            .flag("USE_HOST_MOFED", self.install.rdma_on_host_mofed)
    }

    fn with_modules(&self, env: Env) -> Env {
        env.flag("GDS_ENABLED", self.install.gds.is_some())
            .flag("GDRCOPY_ENABLED", self.install.gdrcopy.is_some())
    }

    fn secret_env(&self) -> Option<Vec<EnvFromSource>> {
        let secret = SecretEnvSource { name: self.install.secret_env.clone(), optional: None };
        (!secret.name.is_empty())
            .then(|| vec![EnvFromSource { secret_ref: Some(secret), ..EnvFromSource::default() }])
    }

    pub(crate) fn manager(&self, digest: &str) -> Container {
        let evicts = self.install.kind != Kind::PolicyVgpuManager;
        let env = Env::default()
            .field("NODE_NAME", "spec.nodeName")
            .all([
                NO_DEVICES,
                ("ENABLE_GPU_POD_EVICTION", if evicts { "true" } else { "false" }),
                ("ENABLE_AUTO_DRAIN", "false"),
                ("DRAIN_USE_FORCE", "false"),
                ("DRAIN_POD_SELECTOR_LABEL", ""),
                ("DRAIN_TIMEOUT_SECONDS", "0s"),
                ("DRAIN_DELETE_EMPTYDIR_DATA", "false"),
            ])
            .field("OPERATOR_NAMESPACE", "metadata.namespace")
            .set((keys::DIGEST_ENV, digest));
        let mut mounts = vec![
            both_ways(mount("run-nvidia", "/run/nvidia")),
            from_host(read_only(mount(HOST_ROOT_VOLUME, "/host"))),
            mount("host-sys", "/sys"),
        ];
        mounts.extend(evicts.then(mellanox_drivers));
        let image = if self.pod.manager_image.is_empty() {
            &self.site.manager_image
        } else {
            &self.pod.manager_image
        };
        Container {
            command: words(&["driver-manager"]),
            args: words(&["uninstall_driver"]),
            ..self.container(
                keys::MANAGER_CONTAINER,
                image,
                &self.pod.manager_pull_policy,
                self.with_rdma(env).given(&self.pod.manager_env),
                mounts,
            )
        }
    }

    pub(crate) fn containers(&self, digest: &str) -> Vec<Container> {
        let mut all = vec![self.driver(digest)];
        all.extend(self.install.rdma.then(|| self.peermem()));
        all.extend(self.install.gds.as_ref().map(|gds| self.module(&GDS, gds, &self.pod.gds)));
        all.extend(
            self.install.gdrcopy.as_ref().map(|gdrcopy| self.module(&GDRCOPY, gdrcopy, &self.pod.gdrcopy)),
        );
        all.extend(self.toolkit.as_ref().map(|toolkit| self.toolkit(toolkit, digest)));
        all
    }

    fn driver_env(&self, digest: &str) -> Env {
        let install = self.install;
        let mut env = Env::default()
            .set(NO_DEVICES)
            .field("NODE_NAME", "spec.nodeName")
            .field("NODE_IP", "status.hostIP")
            .set((keys::DIGEST_ENV, digest));
        if !install.module_type.is_empty() {
            env = env
                .set(("KERNEL_MODULE_TYPE", &install.module_type))
                .flag("OPEN_KERNEL_MODULES_ENABLED", install.module_type == "open");
        }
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
            env = env.all(vars.into_iter().filter(|(_, value)| !value.is_empty()));
        }
        if let Some(Toolkit { rhcos, image: None }) = self.toolkit {
            env = env.flag("RHCOS_IMAGE_MISSING", true).set(("RHCOS_VERSION", rhcos));
        }
        self.with_rdma(self.with_modules(env)).given(&install.env)
    }

    fn driver_mounts(&self) -> Vec<VolumeMount> {
        let mut mounts = vec![
            both_ways(mount("run-nvidia", "/run/nvidia")),
            mount("var-log", "/var/log"),
            mount("dev-log", "/dev/log"),
            os_release(),
        ];
        mounts.extend(firmware());
        if self.install.kind.is_vgpu_host() {
            mounts.extend([mount("cgroup", "/sys/fs/cgroup"), mount(VFIO_VOLUME, "/dev/vfio")]);
        }
        if self.install.kind != Kind::PolicyVgpuManager {
            mounts.extend([
                mount("run-nvidia-fabricmanager", "/run/nvidia-fabricmanager"),
                mount("run-nvidia-topologyd", "/run/nvidia-topologyd"),
                mofed_sources(),
                mellanox_drivers(),
                mount("host-sys-devices-system", "/sys/devices/system"),
                VolumeMount { sub_path: Some(PROBE_SCRIPT_KEY.into()), ..mount(PROBE_VOLUME, PROBE_SCRIPT) },
            ]);
        }
        mounts.extend(self.trusts_proxy_ca().then(|| Mounts::trusted_ca().1));
        mounts.extend(self.optional.mounts.clone());
        mounts
    }

    fn driver(&self, digest: &str) -> Container {
        let own_entrypoint = self.install.kind == Kind::PolicyVgpuManager;
        let name = if own_entrypoint { VGPU_MANAGER_CONTAINER } else { DRIVER_CONTAINER };
        let mut container = Container {
            command: words(&["nvidia-driver"]).filter(|_| !own_entrypoint),
            args: Some(self.install.args.clone()).filter(|args| !args.is_empty()),
            env_from: self.secret_env(),
            ..self.container(
                name,
                &self.image,
                &self.pod.pull_policy,
                self.driver_env(digest),
                self.driver_mounts(),
            )
        };
        if own_entrypoint {
            // A ClusterPolicy has no field for this probe's timing.
            container.startup_probe = sidecar_probe(VGPU_MODULES_ARE_LOADED, 10, 120);
        } else if self.install.kind.is_vgpu_host() {
            container.startup_probe =
                Some(probe(&["sh", "-c", VGPU_MODULES_ARE_LOADED], &self.pod.startup_probe));
        } else {
            let exec = Some(ExecAction { command: words(&["/bin/sh", "-c", WITHDRAW_READINESS]) });
            container.lifecycle = Some(Lifecycle {
                pre_stop: Some(LifecycleHandler { exec, ..LifecycleHandler::default() }),
                ..Lifecycle::default()
            });
            container.startup_probe = Some(probe(&["sh", PROBE_SCRIPT], &self.pod.startup_probe));
            container.liveness_probe =
                self.pod.liveness_probe.as_ref().map(|timing| probe(&["sh", "-c", LISTS_GPUS], timing));
            container.readiness_probe =
                self.pod.readiness_probe.as_ref().map(|timing| probe(&["sh", "-c", LISTS_GPUS], timing));
        }
        self.through_toolkit(container, "nv-ctr-run-with-dtk")
    }

    fn sidecar_mounts(&self, run_nvidia: VolumeMount) -> Vec<VolumeMount> {
        let common = [run_nvidia, mount("var-log", "/var/log"), read_only(mount("dev-log", "/dev/log"))];
        common.into_iter().chain(self.optional.mounts.clone()).collect()
    }

    fn peermem(&self) -> Container {
        let env = Env::default().set(NO_DEVICES).flag("USE_HOST_MOFED", self.install.rdma_on_host_mofed);
        let mut mounts = self.sidecar_mounts(both_ways(mount("run-nvidia", "/run/nvidia")));
        mounts.push(mellanox_drivers());
        let check = "nvidia-driver probe_nvidia_peermem";
        Container {
            command: words(&["nvidia-driver"]),
            args: words(&["reload_nvidia_peermem"]),
            startup_probe: sidecar_probe(check, 10, 120),
            liveness_probe: sidecar_probe(check, 30, 1),
            ..self.container("nvidia-peermem-ctr", &self.image, &self.pod.pull_policy, env, mounts)
        }
    }

    fn module(&self, sidecar: &ModuleSidecar, module: &Module, launch: &Launch) -> Container {
        let image = image::with_suffix(&module.image, self.os_tag);
        let mounts = self.sidecar_mounts(from_host(mount("run-nvidia", "/run/nvidia")));
        let container = Container {
            command: words(&["bash", "-c", AFTER_DRIVER, sidecar.installer, "install"]),
            args: Some(launch.args.clone()).filter(|args| !args.is_empty()),
            env_from: self.secret_env(),
            startup_probe: sidecar_probe(&format!("grep -q '^{} ' /proc/modules", sidecar.module), 10, 120),
            ..self.container(
                sidecar.name,
                &image,
                &launch.pull_policy,
                Env::default().given(&module.env),
                mounts,
            )
        };
        self.through_toolkit(container, sidecar.toolkit_argument)
    }

    /// With the Driver Toolkit, a container hands its build to the toolkit's through a shared directory.
    fn through_toolkit(&self, mut container: Container, argument: &str) -> Container {
        if self.toolkit.is_some() {
            container.command = words(&[TOOLKIT_ENTRYPOINT]);
            container.args = words(&[argument]);
            container.volume_mounts.get_or_insert_default().push(mount(TOOLKIT_VOLUME, TOOLKIT_DIRECTORY));
        }
        container
    }

    fn toolkit(&self, toolkit: &Toolkit, digest: &str) -> Container {
        let env =
            Env::default().all([("RHCOS_VERSION", toolkit.rhcos), NO_DEVICES, (keys::DIGEST_ENV, digest)]);
        let env = self.with_modules(env).flag("RHCOS_IMAGE_MISSING", toolkit.image.is_none());
        let mut mounts = vec![
            mount(TOOLKIT_VOLUME, TOOLKIT_DIRECTORY),
            mount("var-log", "/var/log"),
            mofed_sources(),
            os_release(),
        ];
        mounts.extend(firmware());
        let script = format!(
            "until [ -f {TOOLKIT_DIRECTORY}/dir_prepared ]; do echo 'waiting for the driver container'; sleep 10; done; \
             exec {TOOLKIT_DIRECTORY}/{TOOLKIT_ENTRYPOINT} dtk-build-driver"
        );
        Container {
            command: words(&["bash", "-c", &script]),
            ..self.container(
                "openshift-driver-toolkit-ctr",
                toolkit.image.unwrap_or(&self.image),
                "IfNotPresent",
                env,
                mounts,
            )
        }
    }
}
