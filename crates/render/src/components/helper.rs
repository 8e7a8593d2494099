//! The containers that run `nvidia-validator`, and the launcher that it puts into other images.

use gpu_driver_api::FieldError;
use k8s_openapi::api::core::v1::Probe;
use k8s_openapi::api::rbac::v1::PolicyRule;

use super::context::Context;
use crate::access::rule;
use crate::fields::HostPath;
use crate::pod::launcher::{self, VALIDATOR};
use crate::pod::{Container, Mount, NAMESPACE, POD_NAME, Timing, exec};
use crate::program::Program;

/// The init container that only provides the launcher, in a pod that has no other of ours.
pub(crate) const LAUNCHER_CONTAINER: &str = "launcher";

/// Our probes only read files, so a slow one means a busy node. Failing it would restart the toolkit, and so the runtime.
pub(crate) const PROBE_TIMEOUT: i32 = 60;
/// For a startup probe that waits for the node, however long that takes.
pub(crate) const UNTIL_READY: Timing = Timing { period: 1, timeout: PROBE_TIMEOUT, failures: i32::MAX };

/// A container of the validator's image that runs one of its components.
pub(crate) fn helper(
    context: &Context,
    name: &str,
    component: &str,
    program: &Program,
) -> Result<Container, FieldError> {
    let site = context.site();
    if site.validator_image.is_empty() {
        let problem = "the operator knows no image for it; set VALIDATOR_IMAGE on the operator's Deployment";
        return Err(FieldError::new("spec.validator", problem));
    }
    let mut container = Container::new(name, &site.validator_image, program)
        .command(&[VALIDATOR])
        .env("COMPONENT", component);
    container.spec.security_context.get_or_insert_default().run_as_user = Some(0);
    container.pull_secrets.extend(site.validator_pull_secrets.iter().cloned());
    Ok(container)
}

/// The main container of a validator's pod, which is ready for as long as the checks still hold.
pub(crate) fn watcher(context: &Context, name: &str, program: &Program) -> Result<Container, FieldError> {
    let mut container = helper(context, name, "watch", program)?
        .env_from("POD_NAME", POD_NAME)
        .env_from("OPERATOR_NAMESPACE", NAMESPACE)
        .mount(Mount::empty_dir("validator-state", "/var/lib/nvidia-validator"));
    let probe = exec(&[VALIDATOR, "probe", "validator"]);
    container.spec.startup_probe = UNTIL_READY.of(&probe);
    container.spec.readiness_probe = Timing { period: 5, timeout: PROBE_TIMEOUT, failures: 1 }.of(&probe);
    Ok(container)
}

/// What the [`watcher`] does to its own pod: it gives the cause of a fault in its status, and deletes it when
/// another driver is loaded, so that the checks run again.
pub(crate) fn watcher_rules() -> Vec<PolicyRule> {
    vec![rule("", "pods", "delete"), rule("", "pods/status", "patch")]
}

/// A probe of a container that was [launched](Container::launched).
pub(crate) fn launcher_probe(subject: &str) -> Probe {
    exec(&launcher::command(&["probe", subject]))
}

impl Container {
    /// Has a helper copy the launcher to where the pod's other containers find it.
    pub(crate) fn providing_launcher(self) -> Self {
        self.env("LAUNCHER_DIR", launcher::DIRECTORY).mount(launcher::mount())
    }

    /// Starts the image's program through the launcher, which tells it where the node's driver is.
    pub(crate) fn launched(self, program: &str) -> Self {
        self.command(&launcher::command(&["launch", program, "--"])).mount(launcher::mount().read_only())
    }

    /// Lets it read the host's files.
    pub(crate) fn reading_host(self, root: &HostPath) -> Self {
        self.mount(Mount::host_root(&root.path).read_only()).env_if_some("HOST_ROOT", root.custom())
    }

    /// Shows a helper the driver container's files, under the path that they have on the host.
    pub(crate) fn reading_driver(self, directory: &HostPath) -> Self {
        self.mount(Mount::driver_root(directory).at(&directory.path))
            .env_if_some("DRIVER_INSTALL_DIR", directory.custom())
            .env_if_some("DRIVER_INSTALL_DIR_CTR_PATH", directory.custom())
    }
}
