//! What several components of a ClusterPolicy read from it.

use gpu_driver_api::{Check, ClusterPolicySpec, FieldError};
use gpu_driver_model::syntax;

use super::Runtime;
use super::context::Context;
use super::helper::helper;
use crate::fields::{HostPath, one_of, text};
use crate::pod::{Container, Mount, NODE_NAME, Pod};
use crate::program::{Env, Program, program};

pub(crate) const DEFAULT_CLASS: &str = "nvidia";
pub(crate) const NRI_ANNOTATION: &str = "nvidia.cdi.k8s.io/container.";

/// How pods that request no GPU get all of them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Injection<'a> {
    RuntimeClass(&'a str),
    /// By an annotation that the toolkit's NRI plugin reads.
    Nri,
    /// By an OCI hook that CRI-O runs for every container.
    Hook,
}

/// The settings of a ClusterPolicy that more than one part reads.
pub(crate) struct Policy<'a> {
    pub(crate) spec: &'a ClusterPolicySpec,
    pub(crate) has_plugin: bool,
    pub(crate) has_dcgm: bool,
    pub(crate) has_cc_manager: bool,
}

impl Policy<'_> {
    pub(crate) fn has_cdi(&self) -> bool {
        self.spec.cdi.as_ref().is_none_or(|cdi| cdi.enabled != Some(false))
    }

    pub(crate) fn asks_for_nri(&self) -> bool {
        self.spec.cdi.as_ref().is_some_and(|cdi| cdi.nri_plugin_enabled == Some(true))
    }

    pub(crate) fn runtime_class(&self) -> Result<&str, FieldError> {
        match self.spec.operator.as_ref().map_or("", |operator| text(&operator.runtime_class)) {
            "" => Ok(DEFAULT_CLASS),
            name if syntax::is_object_name(name) && name.len() <= 63 && !name.contains('.') => Ok(name),
            name => Err(FieldError::new(
                "spec.operator.runtimeClass",
                format!(
                    "{name:?} cannot name a runtime handler; use at most 63 lower-case letters, digits and `-`"
                ),
            )),
        }
    }

    pub(crate) fn injection(&self, context: &Context) -> Result<Injection<'_>, FieldError> {
        let needs = |what: &str| {
            Err(FieldError::new(
                "spec.cdi.nriPluginEnabled",
                format!("needs {what}; turn that on, or this off"),
            ))
        };
        match self.asks_for_nri() {
            true if !self.has_cdi() => needs("spec.cdi.enabled"),
            true if !context.shared.has_toolkit => needs("spec.toolkit.enabled"),
            true => Ok(Injection::Nri),
            // A pod names its RuntimeClass for all nodes or for none.
            false if !self.has_cdi() && context.platform().runtimes == [Runtime::CriO] => Ok(Injection::Hook),
            false => self.runtime_class().map(Injection::RuntimeClass),
        }
    }

    /// Gives these containers of a pod all of the node's GPUs.
    pub(crate) fn give_gpus(
        &self,
        context: &Context,
        pod: &mut Pod,
        containers: &[&str],
    ) -> Result<(), FieldError> {
        let injection = self.injection(context)?;
        injection.record(pod);
        match injection {
            Injection::RuntimeClass(class) => pod.spec.runtime_class_name = Some(class.into()),
            Injection::Nri => pod.annotations.extend(
                containers
                    .iter()
                    .map(|name| (format!("{NRI_ANNOTATION}{name}"), "management.nvidia.com/gpu=all".into())),
            ),
            Injection::Hook => {}
        }
        Ok(())
    }

    pub(crate) fn toolkit_dir(&self) -> Result<HostPath, FieldError> {
        let given = self.spec.toolkit.as_ref().and_then(|toolkit| toolkit.install_dir.clone());
        HostPath::read("spec.toolkit.installDir", &given, "/usr/local/nvidia")
    }

    /// Tells a program that writes CDI specs to do so, and which hook to name in them.
    pub(crate) fn writing_cdi_specs(
        &self,
        context: &Context,
        pod: &mut Pod,
        container: Container,
    ) -> Result<Container, FieldError> {
        pod.depends_on("withoutCdi", !self.has_cdi());
        let container = container.mount(Mount::cdi_specs()).flag("CDI_ENABLED", self.has_cdi());
        if !self.has_cdi() {
            return Ok(container);
        }
        pod.depends_on("withoutToolkit", !context.shared.has_toolkit);
        if !context.shared.has_toolkit {
            return Ok(container);
        }
        let directory = self.toolkit_dir()?;
        pod.depends_on("toolkitDir", directory.custom());
        Ok(container.env("NVIDIA_CDI_HOOK_PATH", &directory.join("toolkit/nvidia-cdi-hook")))
    }

    /// Tells a program how MIG devices are offered.
    pub(crate) fn offering_mig(&self, pod: &mut Pod, container: Container) -> Result<Container, FieldError> {
        let given = self.spec.mig.as_ref().and_then(|mig| mig.strategy.clone());
        let strategy = one_of("spec.mig.strategy", &given, &["none", "single", "mixed"])?;
        pod.depends_on("migStrategy", strategy);
        let monitors = (strategy != Some("none")).then_some("all");
        Ok(container
            .env_if_some("MIG_STRATEGY", strategy)
            .env_if_some("NVIDIA_MIG_MONITOR_DEVICES", monitors))
    }

    /// How one of the validator's checks is run: with the validator's resources, and its own variables.
    pub(crate) fn check(&self, name: &str) -> Result<Program, FieldError> {
        let section = self.spec.validator.clone().unwrap_or_default();
        let check: Option<Check> = match name {
            "driver" => section.driver.clone(),
            "toolkit" => section.toolkit.clone(),
            "cuda" => section.cuda.clone(),
            "plugin" => section.plugin.clone(),
            "vfioPCI" => section.vfio_pci.clone(),
            "vgpuManager" => section.vgpu_manager.clone(),
            "vgpuDevices" => section.vgpu_devices.clone(),
            _ => None,
        };
        let env = Env::read(&format!("spec.validator.{name}"), &check.and_then(|check| check.env))?;
        Ok(Program { env, ..program!("spec.validator", section)?.without_arguments() })
    }

    /// The init container that waits for the node's driver. Outside the validator's own pod, pass a `program` that
    /// has no error: the validator reports that one.
    pub(crate) fn driver_check(
        &self,
        context: &Context,
        pod: &mut Pod,
        program: &Program,
    ) -> Result<Container, FieldError> {
        let (root, driver_dir) = (context.host_root()?, context.driver_dir()?);
        pod.depends_on("hostRoot", root.custom());
        pod.depends_on("driverDir", driver_dir.custom());
        Ok(helper(context, "driver-validation", "driver", program)?
            .writing_shared_files()
            .env("WITH_WAIT", "true")
            .env_from("NODE_NAME", NODE_NAME)
            .reading_host(&root)
            .reading_driver(&driver_dir)
            .mount(Mount::validations().shared_with_host())
            .mount(Mount::host("host-dev-char", &root.join("dev/char")).at("/host-dev-char")))
    }

    /// The init container that waits until the validator has seen the toolkit work. A fault in the validator's
    /// section is the validator's to report, and stops no other part.
    pub(crate) fn toolkit_wait(&self, context: &Context) -> Result<Container, FieldError> {
        let program = self.check("toolkit").unwrap_or_default();
        Ok(helper(context, "toolkit-validation", "wait", &program)?
            .mount(Mount::validations().following_host()))
    }
}

impl Injection<'_> {
    pub(crate) fn record(self, pod: &mut Pod) {
        match self {
            Self::RuntimeClass(class) => {
                pod.depends_on("runtimeClass", (class != DEFAULT_CLASS).then_some(class))
            }
            Self::Nri => pod.depends_on("nri", true),
            Self::Hook => pod.depends_on("hook", true),
        }
    }
}
