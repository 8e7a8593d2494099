//! One container, with the volumes that it needs.

use k8s_openapi::api::core::v1::{
    self as core, ContainerPort, EnvVar, EnvVarSource, ExecAction, ObjectFieldSelector, Probe, ResourceClaim,
    SELinuxOptions, SecurityContext, Volume,
};

use super::Mount;
use crate::fields::DEFAULT_PULL_POLICY;
use crate::lists::{non_empty, strings};
use crate::program::{Env, Program};

pub(crate) const NODE_NAME: &str = "spec.nodeName";
pub(crate) const POD_NAME: &str = "metadata.name";
pub(crate) const NAMESPACE: &str = "metadata.namespace";
pub(crate) const NO_DEVICES: (&str, &str) = ("NVIDIA_VISIBLE_DEVICES", "void");

#[derive(Clone)]
pub(crate) struct Container {
    pub(crate) spec: core::Container,
    pub(super) volumes: Vec<Volume>,
    pub(crate) pull_secrets: Vec<String>,
    /// Set last, over the built-in variables.
    users_env: Env,
}

impl Container {
    /// A privileged container that runs `program`.
    pub(crate) fn new(name: &str, image: &str, program: &Program) -> Self {
        let spec = core::Container {
            name: name.into(),
            image: Some(image.into()),
            image_pull_policy: Some(program.pull_policy.as_deref().unwrap_or(DEFAULT_PULL_POLICY).into()),
            args: non_empty(program.args.clone()),
            resources: program.resources(),
            security_context: Some(SecurityContext { privileged: Some(true), ..SecurityContext::default() }),
            ..core::Container::default()
        };
        Self {
            spec,
            volumes: Vec::new(),
            pull_secrets: program.pull_secrets.clone(),
            users_env: program.env.clone(),
        }
    }

    pub(crate) fn unprivileged(mut self) -> Self {
        self.spec.security_context = None;
        self
    }

    /// Keeps the files that it writes on the host readable to other containers under SELinux.
    pub(crate) fn writing_shared_files(mut self) -> Self {
        let level = SELinuxOptions { level: Some("s0".into()), ..SELinuxOptions::default() };
        self.spec.security_context.get_or_insert_default().se_linux_options = Some(level);
        self
    }

    pub(crate) fn command(mut self, command: &[&str]) -> Self {
        self.spec.command = Some(strings(command));
        self
    }

    pub(crate) fn args(mut self, args: &[impl AsRef<str>]) -> Self {
        self.spec.args = non_empty(args.iter().map(|it| it.as_ref().into()).collect());
        self
    }

    /// Sets a variable, in place of any of that name.
    pub(crate) fn env(self, name: &str, value: &str) -> Self {
        self.variable(EnvVar {
            name: name.into(),
            value: (!value.is_empty()).then(|| value.into()),
            value_from: None,
        })
    }

    pub(crate) fn envs<'a>(self, pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        pairs.into_iter().fold(self, |container, (name, value)| container.env(name, value))
    }

    /// As [`Self::envs`], but each goes to the end, where its value can refer to all others.
    pub(crate) fn envs_last<'a>(self, pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        pairs.into_iter().fold(self, |mut container, (name, value)| {
            container.spec.env.get_or_insert_default().retain(|known| known.name != name);
            container.env(name, value)
        })
    }

    pub(crate) fn env_if_some(self, name: &str, value: Option<&str>) -> Self {
        self.envs(value.map(|value| (name, value)))
    }

    /// Sets a variable to `true` if the switch is on.
    pub(crate) fn flag(self, name: &str, is_on: bool) -> Self {
        self.env_if_some(name, is_on.then_some("true"))
    }

    /// Sets a variable to a field of the pod.
    pub(crate) fn env_from(self, name: &str, field: &str) -> Self {
        let field_ref = Some(ObjectFieldSelector { field_path: field.into(), api_version: None });
        let value_from = Some(EnvVarSource { field_ref, ..EnvVarSource::default() });
        self.variable(EnvVar { name: name.into(), value: None, value_from })
    }

    fn variable(mut self, variable: EnvVar) -> Self {
        let env = self.spec.env.get_or_insert_default();
        match env.iter_mut().find(|known| known.name == variable.name) {
            Some(known) => *known = variable,
            None => env.push(variable),
        }
        self
    }

    pub(crate) fn mount(mut self, mount: Mount) -> Self {
        self.spec.volume_mounts.get_or_insert_default().push(mount.place);
        self.volumes.push(mount.volume);
        self
    }

    pub(crate) fn mounts(self, mounts: impl IntoIterator<Item = Mount>) -> Self {
        mounts.into_iter().fold(self, Self::mount)
    }

    pub(crate) fn port(mut self, name: &str, number: i32) -> Self {
        let port = ContainerPort {
            name: Some(name.into()),
            container_port: number,
            protocol: Some("TCP".into()),
            ..ContainerPort::default()
        };
        self.spec.ports.get_or_insert_default().push(port);
        self
    }

    pub(crate) fn claim(mut self, name: &str) -> Self {
        self.spec.resources.get_or_insert_default().claims =
            Some(vec![ResourceClaim { name: name.into(), request: None }]);
        self
    }

    pub(super) fn finish(mut self) -> core::Container {
        let users_env = std::mem::take(&mut self.users_env);
        self.envs(users_env.iter()).spec
    }
}

/// When a probe runs, in seconds, and how often in a row it may fail.
#[derive(Clone, Copy)]
pub(crate) struct Timing {
    pub(crate) period: i32,
    pub(crate) timeout: i32,
    pub(crate) failures: i32,
}

impl Timing {
    pub(crate) fn of(self, action: &Probe) -> Option<Probe> {
        Some(Probe {
            period_seconds: Some(self.period),
            timeout_seconds: Some(self.timeout),
            failure_threshold: Some(self.failures),
            ..action.clone()
        })
    }
}

pub(crate) fn exec(command: &[&str]) -> Probe {
    Probe { exec: Some(ExecAction { command: Some(strings(command)) }), ..Probe::default() }
}
