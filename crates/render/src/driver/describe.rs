//! From NVIDIADriver and ClusterPolicy to [`Driver`].

use std::collections::BTreeMap;

use gpu_driver_api::{
    BuildCache, ClusterPolicy, ConfigMapName, DEFAULT_IMAGE, DriverType, EnvVar, FieldError,
    KernelModuleType, Manager, NvidiaDriver, Probe, Rdma, Sidecar, keys,
};
use gpu_driver_model::syntax;

use super::recipe::{Install, Launch, Module, PodOnly};
use super::startup::{DELAY, FAILURES, PERIOD, PRECOMPILED_DELAY};
use crate::fields::{annotations, labels, priority_class, pull_policy};
use crate::image::{self, Parts, parts};
use crate::lists::without_repeats;
use crate::meta::owner;
use crate::pod::placement::{gpu_toleration, toleration};
use crate::{Driver, Fallbacks, Kind, Recipe};

/// From this version on, GPUDirect Storage needs the open modules.
const GDS_NEEDS_OPEN: [u64; 3] = [2, 17, 5];

/// During a trial a DaemonSet's annotations hold the driver three times, and Kubernetes allows them 256 KiB.
const MOST_BYTES: usize = 75_000;

impl Kind {
    /// The kind of an NVIDIADriver.
    pub fn of(resource: &NvidiaDriver) -> Self {
        match resource.spec.driver_type {
            Some(DriverType::Vgpu) => Self::Vgpu,
            Some(DriverType::VgpuHostManager) => Self::VgpuHostManager,
            _ => Self::Gpu,
        }
    }
}

impl Driver {
    /// Checks an NVIDIADriver. `host_root` comes from the cluster's configuration.
    pub fn of_nvidia_driver(resource: &NvidiaDriver, host_root: &str) -> Result<Self, FieldError> {
        Self::of_nvidia_driver_with(resource, host_root, &Fallbacks::default())
    }

    /// The same, with images for what names no version.
    pub(super) fn of_nvidia_driver_with(
        resource: &NvidiaDriver,
        host_root: &str,
        images: &Fallbacks,
    ) -> Result<Self, FieldError> {
        let spec = &resource.spec;
        if !syntax::is_label_value(resource.metadata.name.as_deref().unwrap_or_default()) {
            return Err(FieldError::new(
                "metadata.name",
                "goes into a node label, so it may have 63 characters at most; create the driver under a shorter name",
            ));
        }
        let name = match spec.image.as_deref().unwrap_or(DEFAULT_IMAGE) {
            DEFAULT_IMAGE if text(&spec.version).is_empty() && images.driver.is_empty() => {
                return Err(FieldError::new(
                    "spec.version",
                    "is missing; set a driver version such as 580.65.06",
                ));
            }
            DEFAULT_IMAGE if !text(&spec.repository).is_empty() => "driver",
            DEFAULT_IMAGE if text(&spec.version).is_empty() => "",
            name => name,
        };
        let licence = spec.licensing_config.clone().unwrap_or_default();
        let rdma = spec.rdma.clone().unwrap_or_default();
        let install = Install {
            kind: Kind::of(resource),
            image: Parts::new("spec", [&spec.repository, &Some(name.into()), &spec.version])
                .or(&images.driver)?,
            os_tag: text(&spec.os_tag),
            precompiled: on(spec.use_precompiled),
            module_type: module_type(spec.kernel_module_type),
            args: ["init".into()].into_iter().chain(list(&spec.args)).collect(),
            env: env("spec.env", &spec.env)?,
            secret_env: text(&spec.secret_env),
            repo_config: config_map(&spec.repo_config),
            cert_config: config_map(&spec.cert_config),
            module_config: config_map(&spec.kernel_module_config),
            topology_config: config_map(&spec.virtual_topology_config),
            licence_secret: text(&licence.secret_name),
            licence_config: text(&licence.name),
            nls: licence.nls_enabled != Some(false),
            host_root: host_root.into(),
            ..with_rdma(&rdma)
        };
        if install.precompiled && image::is_pinned(&install.image) {
            return Err(FieldError::new(
                "spec.version",
                "a digest cannot serve several kernels; with usePrecompiled, set a branch such as \"580\"",
            ));
        }
        let pod = PodOnly {
            pull_policy: pull_policy("spec", &spec.image_pull_policy)?.into(),
            pull_secrets: list(&spec.image_pull_secrets),
            host_mofed_sources: on(rdma.use_host_mofed),
            resources: spec.resources.clone().unwrap_or_default(),
            startup_probe: startup_probe(
                &spec.startup_probe,
                if install.precompiled { PRECOMPILED_DELAY } else { DELAY },
            ),
            liveness_probe: health_probe(&spec.liveness_probe),
            readiness_probe: health_probe(&spec.readiness_probe),
            priority_class: priority_class(&spec.priority_class_name).into(),
            security_context: spec.pod_security_context.clone(),
            host_network: on(spec.host_network),
            ..PodOnly::default()
        };
        let mut driver = Self {
            recipe: Recipe { install, pod },
            startup_taint: spec.startup_taint.clone(),
            build_cache: spec.build_cache.clone().unwrap_or_default(),
            not_acted_on: open_modules_note("spec", spec.use_open_kernel_modules),
            default_images: BTreeMap::new(),
            pinned_parameters: None,
            owner: owner("nvidia.com/v1alpha1", "NVIDIADriver", &resource.metadata),
            labels: labels("spec.labels", &spec.labels)?,
            annotations: annotations("spec.annotations", &spec.annotations)?,
            tolerations: [gpu_toleration()].into_iter().chain(list(&spec.tolerations)).collect(),
        };
        if spec
            .node_affinity
            .iter()
            .any(|affinity| affinity.preferred_during_scheduling_ignored_during_execution.is_some())
        {
            driver.not_acted_on.push(
                "spec.nodeAffinity: preferred terms mean nothing for a pod that runs on every selected node"
                    .into(),
            );
        }
        driver.add_manager("spec.manager", &spec.manager)?;
        driver.add_sidecars(&spec.gds, &spec.gdrcopy, images)?;
        driver.finish()
    }

    /// Checks a ClusterPolicy's own driver.
    pub fn of_policy_driver(
        policy: &ClusterPolicy,
        host_root: &str,
        fallbacks: &Fallbacks,
    ) -> Result<Self, FieldError> {
        let (path, spec) = (Kind::PolicyDriver.path(), policy.spec.driver.clone().unwrap_or_default());
        let licence = spec.licensing_config.clone().unwrap_or_default();
        let install = Install {
            kind: Kind::PolicyDriver,
            image: parts!(path, spec).or(&fallbacks.driver)?,
            os_tag: text(&spec.os_tag),
            precompiled: on(spec.use_precompiled),
            module_type: module_type(spec.kernel_module_type),
            args: spec.args.clone().filter(|args| !args.is_empty()).unwrap_or_else(|| vec!["init".into()]),
            env: env("spec.driver.env", &spec.env)?,
            secret_env: text(&spec.secret_env),
            repo_config: spec.repo_config.and_then(|config| config.config_map_name).unwrap_or_default(),
            cert_config: config_map(&spec.cert_config),
            module_config: config_map(&spec.kernel_module_config),
            topology_config: spec.virtual_topology.and_then(|topology| topology.config).unwrap_or_default(),
            licence_secret: text(&licence.secret_name),
            licence_config: text(&licence.config_map_name),
            nls: on(licence.nls_enabled),
            host_root: host_root.into(),
            ..with_rdma(&spec.rdma.unwrap_or_default())
        };
        let pod = PodOnly {
            pull_policy: pull_policy(path, &spec.image_pull_policy)?.into(),
            pull_secrets: list(&spec.image_pull_secrets),
            host_mofed_sources: install.rdma_on_host_mofed,
            resources: spec.resources.unwrap_or_default(),
            startup_probe: startup_probe(&spec.startup_probe, DELAY),
            liveness_probe: health_probe(&spec.liveness_probe),
            readiness_probe: health_probe(&spec.readiness_probe),
            host_network: on(spec.host_network),
            ..PodOnly::default()
        };
        let mut driver = Self::in_policy(policy, Recipe { install, pod })?;
        driver.startup_taint = spec.startup_taint;
        driver.build_cache = spec.build_cache.unwrap_or_default();
        driver.not_acted_on = open_modules_note(path, spec.use_open_kernel_modules);
        driver.add_manager("spec.driver.manager", &spec.manager)?;
        driver.add_sidecars(&policy.spec.gds, &policy.spec.gdrcopy, fallbacks)?;
        driver.finish()
    }

    /// Checks a ClusterPolicy's vGPU manager.
    pub fn of_policy_vgpu_manager(
        policy: &ClusterPolicy,
        host_root: &str,
        fallbacks: &Fallbacks,
    ) -> Result<Self, FieldError> {
        let (path, spec) =
            (Kind::PolicyVgpuManager.path(), policy.spec.vgpu_manager.clone().unwrap_or_default());
        let install = Install {
            kind: Kind::PolicyVgpuManager,
            image: parts!(path, spec).or(&fallbacks.vgpu_manager)?,
            args: list(&spec.args),
            env: env("spec.vgpuManager.env", &spec.env)?,
            module_config: config_map(&spec.kernel_module_config),
            host_root: host_root.into(),
            ..Install::default()
        };
        let pod = PodOnly {
            pull_policy: pull_policy(path, &spec.image_pull_policy)?.into(),
            pull_secrets: list(&spec.image_pull_secrets),
            resources: spec.resources.unwrap_or_default(),
            host_network: on(spec.host_network),
            ..PodOnly::default()
        };
        let mut driver = Self::in_policy(policy, Recipe { install, pod })?;
        driver.add_manager("spec.vgpuManager.driverManager", &spec.driver_manager)?;
        driver.finish()
    }

    fn in_policy(policy: &ClusterPolicy, mut recipe: Recipe) -> Result<Self, FieldError> {
        let shared = policy.spec.daemonsets.clone().unwrap_or_default();
        recipe.install.no_toolkit = policy
            .spec
            .operator
            .as_ref()
            .is_some_and(|operator| operator.use_ocp_driver_toolkit == Some(false));
        recipe.pod.priority_class = priority_class(&shared.priority_class_name).into();
        recipe.pod.security_context = shared.pod_security_context;
        Ok(Self {
            recipe,
            startup_taint: None,
            build_cache: BuildCache::default(),
            not_acted_on: Vec::new(),
            default_images: BTreeMap::new(),
            pinned_parameters: None,
            owner: owner("nvidia.com/v1", "ClusterPolicy", &policy.metadata),
            labels: labels("spec.daemonsets.labels", &shared.labels)?,
            annotations: annotations("spec.daemonsets.annotations", &shared.annotations)?,
            tolerations: shared
                .tolerations
                .filter(|given| !given.is_empty())
                .unwrap_or_else(|| vec![gpu_toleration()]),
        })
    }

    fn add_manager(&mut self, path: &str, given: &Option<Manager>) -> Result<(), FieldError> {
        let (given, pod) = (given.clone().unwrap_or_default(), &mut self.recipe.pod);
        pod.manager_image = parts!(path, given).join()?.unwrap_or_default();
        pod.manager_pull_policy = pull_policy(path, &given.image_pull_policy)?.into();
        pod.manager_env = env(&format!("{path}.env"), &given.env)?;
        pod.pull_secrets.extend(list(&given.image_pull_secrets));
        Ok(())
    }

    fn add_sidecars(
        &mut self,
        gds: &Option<Sidecar>,
        gdrcopy: &Option<Sidecar>,
        fallbacks: &Fallbacks,
    ) -> Result<(), FieldError> {
        let Recipe { install, pod } = &mut self.recipe;
        for (path, given, fallback, module, launch) in [
            ("spec.gds", gds, &fallbacks.gds, &mut install.gds, &mut pod.gds),
            ("spec.gdrcopy", gdrcopy, &fallbacks.gdrcopy, &mut install.gdrcopy, &mut pod.gdrcopy),
        ] {
            let Some(given) = given.as_ref().filter(|given| on(given.enabled)) else { continue };
            if install.precompiled {
                return Err(FieldError::new(
                    format!("{path}.enabled"),
                    "is unsupported with usePrecompiled; turn one of them off",
                ));
            }
            *module = Some(Module {
                image: parts!(path, given).or(fallback)?,
                env: env(&format!("{path}.env"), &given.env)?,
            });
            *launch = Launch {
                pull_policy: pull_policy(path, &given.image_pull_policy)?.into(),
                args: list(&given.args),
            };
            pod.pull_secrets.extend(list(&given.image_pull_secrets));
        }
        let version = gds.as_ref().map(|gds| text(&gds.version)).unwrap_or_default();
        let numbers: Vec<u64> =
            version.trim_start_matches('v').split(['.', '-']).map_while(|part| part.parse().ok()).collect();
        let needs_open = version.starts_with("sha256") || numbers.as_slice() >= GDS_NEEDS_OPEN.as_slice();
        if install.gds.is_some()
            && needs_open
            && install.module_type == "proprietary"
            && !install.kind.is_policy()
        {
            return Err(FieldError::new(
                "spec.kernelModuleType",
                format!("GDS {version} needs the open kernel modules; set `open` or `auto`"),
            ));
        }
        Ok(())
    }

    /// Checks what both resources share, and clears what has no effect so that editing it restarts nothing.
    fn finish(mut self) -> Result<Self, FieldError> {
        let size = serde_json::to_string(&self.recipe).map_or(0, |json| json.len());
        let Recipe { install, pod } = &mut self.recipe;
        let path = install.kind.path();
        if size > MOST_BYTES {
            let problem = format!(
                "describes a pod of {size} bytes, and {MOST_BYTES} is the limit; move large values of env to secretEnv"
            );
            return Err(FieldError::new(path, problem));
        }
        if !install.os_tag.is_empty() && !image::is_tag(&install.os_tag) {
            return Err(FieldError::new(
                format!("{path}.osTag"),
                format!("{:?} cannot end an image tag; write one such as ubuntu24.04", install.os_tag),
            ));
        }
        if !install.host_root.starts_with('/') || install.host_root.split('/').any(|part| part == "..") {
            return Err(FieldError::new(
                "hostPaths.rootFS",
                format!("{:?} must be an absolute path without `..`", install.host_root),
            ));
        }
        self.startup_taint.take_if(|key| key.is_empty());
        if let Some(key) = &self.startup_taint {
            if !syntax::is_label_key(key) {
                return Err(FieldError::new(
                    format!("{path}.startupTaint"),
                    format!("{key:?} is not a taint key; give the key alone, without value or effect"),
                ));
            }
            self.tolerations.push(toleration(key, None));
        }

        if !install.licence_secret.is_empty() {
            install.licence_config.clear();
        }
        install.nls &= !(install.licence_secret.is_empty() && install.licence_config.is_empty());
        if install.precompiled {
            let secret = install.kind.is_policy().then_some(("secretEnv", &mut install.secret_env));
            for (field, value) in
                [("repoConfig", &mut install.repo_config), ("certConfig", &mut install.cert_config)]
                    .into_iter()
                    .chain(secret)
            {
                if !std::mem::take(value).is_empty() {
                    self.not_acted_on.push(format!("{path}.{field}: precompiled drivers download nothing"));
                }
            }
        }
        if install.kind.is_vgpu_host() && pod.liveness_probe.take().or(pod.readiness_probe.take()).is_some() {
            pod.readiness_probe = None;
            self.not_acted_on.push(format!("{path}: a vGPU host manager has no liveness or readiness probe"));
        }
        pod.pull_secrets = without_repeats(pod.pull_secrets.drain(..));
        self.tolerations = without_repeats(self.tolerations);
        Ok(self)
    }
}

fn on(flag: Option<bool>) -> bool {
    flag == Some(true)
}

fn text(given: &Option<String>) -> String {
    given.clone().unwrap_or_default()
}

fn list<T: Clone>(given: &Option<Vec<T>>) -> Vec<T> {
    given.clone().unwrap_or_default()
}

fn config_map(given: &Option<ConfigMapName>) -> String {
    given.as_ref().map(|given| text(&given.name)).unwrap_or_default()
}

fn module_type(given: Option<KernelModuleType>) -> String {
    given.unwrap_or(KernelModuleType::Auto).to_string()
}

fn with_rdma(rdma: &Rdma) -> Install {
    Install {
        rdma: on(rdma.enabled),
        rdma_on_host_mofed: on(rdma.enabled) && on(rdma.use_host_mofed),
        ..Install::default()
    }
}

fn open_modules_note(path: &str, given: Option<bool>) -> Vec<String> {
    Vec::from_iter(
        on(given)
            .then(|| format!("{path}.useOpenKernelModules is deprecated: set kernelModuleType to `open`")),
    )
}

fn env(field: &str, given: &Option<Vec<EnvVar>>) -> Result<Vec<EnvVar>, FieldError> {
    match given
        .iter()
        .flatten()
        .find(|var| var.name.is_empty() || var.name.contains('=') || var.name == keys::DIGEST_ENV)
    {
        Some(var) => Err(FieldError::new(
            field,
            format!(
                "{:?} cannot be set: a name must not be empty, hold `=` or be {}",
                var.name,
                keys::DIGEST_ENV
            ),
        )),
        None => Ok(list(given)),
    }
}

/// `given` over the defaults, field by field: delay, timeout, period and failures.
fn probe(given: &Probe, [delay, timeout, period, failures]: [i32; 4]) -> Probe {
    let mut probe = given.clone();
    probe.initial_delay_seconds.get_or_insert(delay);
    probe.timeout_seconds.get_or_insert(timeout);
    probe.period_seconds.get_or_insert(period);
    probe.success_threshold.get_or_insert(1);
    probe.failure_threshold.get_or_insert(failures);
    probe
}

fn startup_probe(given: &Option<Probe>, delay: i32) -> Probe {
    probe(&given.clone().unwrap_or_default(), [delay, 60, PERIOD, FAILURES])
}

/// `nvidia-smi` can take many seconds on a busy node, far beyond Kubernetes' default of one.
fn health_probe(given: &Option<Probe>) -> Option<Probe> {
    given.as_ref().filter(|given| **given != Probe::default()).map(|given| probe(given, [0, 60, 30, 3]))
}
