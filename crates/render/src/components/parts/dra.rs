//! What the DRA driver's kubelet plugins and the controller of compute domains share.

use gpu_driver_api::{DraDriver, FieldError, GpuClusterSpec, Resources, Variable, keys};

use crate::components::claims;
use crate::components::context::Context;
use crate::lists::string_map;
use crate::pod::{APP_NAME, Container, NAMESPACE, Pod};
use crate::program::{Image, Program, image};

pub(crate) const PATH: &str = "spec.draDriver";
/// The API group of compute domains.
pub(crate) const DOMAINS: &str = "resource.nvidia.com";

pub(crate) fn has_domains(spec: &GpuClusterSpec) -> bool {
    spec.dra_driver.as_ref().and_then(|driver| driver.compute_domains.as_ref()?.enabled) != Some(false)
}

pub(crate) struct Driver {
    pub(crate) section: DraDriver,
    pub(crate) image: Image,
    /// The value of `FEATURE_GATES`.
    pub(crate) gates: Option<String>,
}

impl Driver {
    pub(crate) fn read(context: &Context, spec: &GpuClusterSpec) -> Result<Self, FieldError> {
        claims::version(context)?;
        let section = spec.dra_driver.clone().unwrap_or_default();
        let mut gates = Vec::new();
        for (name, is_on) in section.feature_gates.iter().flatten() {
            if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric()) {
                let problem = format!("{name:?} is not a feature gate; write one such as MPSSupport");
                return Err(FieldError::new("spec.draDriver.featureGates", problem));
            }
            gates.push(format!("{name}={is_on}"));
        }
        let image = image!(PATH, section, context.site(), dra_driver)?;
        Ok(Self { section, image, gates: (!gates.is_empty()).then(|| gates.join(",")) })
    }

    pub(crate) fn has_gate(&self, name: &str) -> bool {
        self.section.feature_gates.as_ref().and_then(|gates| gates.get(name)) == Some(&true)
    }

    pub(crate) fn program(
        &self,
        path: &str,
        env: &Option<Vec<Variable>>,
        resources: &Option<Resources>,
    ) -> Result<Program, FieldError> {
        Program::read(path, env, resources)?.pulled_with(
            PATH,
            &self.section.image_pull_policy,
            &self.section.image_pull_secrets,
        )
    }

    pub(crate) fn pod(&self, name: &str, account: &str) -> Pod {
        let mut pod = Pod::new(name, account);
        pod.labels = string_map([(keys::COMPONENT, name), (APP_NAME, "nvidia-dra-driver")]);
        pod.depends_on("image", &self.image.in_spec);
        pod.depends_on("featureGates", &self.gates);
        pod
    }

    /// `metrics_address` must differ between the containers of a pod.
    pub(crate) fn container(&self, name: &str, program: &Program, metrics_address: &str) -> Container {
        Container::new(name, &self.image.reference, program)
            .env("HTTP_ENDPOINT", metrics_address)
            .env("METRICS_PATH", "/metrics")
            .env("LOG_VERBOSITY", "4")
            .env("NVIDIA_VISIBLE_DEVICES", "void")
            .env_from("NAMESPACE", NAMESPACE)
            .env_if_some("FEATURE_GATES", self.gates.as_deref())
    }
}
