//! The flags and environment variables, with the names and defaults of NVIDIA's manager.

mod values;

use std::time::Duration;

use gpu_driver_api::PodDeletion;
use gpu_driver_api::keys::{self, deploy};
use gpu_driver_model::eviction::Rules;
use gpu_driver_model::{DriverUsers, Node, Selector, syntax};

/// One setting, as a command line offers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting {
    /// Its environment variable.
    pub variable: &'static str,
    /// The value when it is not given.
    pub default: &'static str,
    /// What it does.
    pub help: &'static str,
}

macro_rules! settings {
    ($($variable:ident = $default:literal: $help:literal,)*) => {
        $(const $variable: Setting = Setting { variable: stringify!($variable), default: $default, help: $help };)*

        impl Setting {
            /// Every setting that has a flag.
            pub const ALL: &[Self] = &[$($variable),*];
        }
    };
}

settings! {
    NODE_NAME = "": "The node to prepare (required)",
    OPERATOR_NAMESPACE = "gpu-operator": "The namespace of the operand pods",
    ENABLE_GPU_POD_EVICTION = "true": "Evict GPU pods before an unload, unless the operator does",
    ENABLE_AUTO_DRAIN = "true": "Drain the whole node if the driver stays in use, unless the operator does",
    DRAIN_USE_FORCE = "false": "Also evict pods that have no controller",
    DRAIN_DELETE_EMPTYDIR_DATA = "false": "Also evict pods that have an emptyDir volume",
    DRAIN_POD_SELECTOR_LABEL = "": "Limit a full drain to the pods that match this label selector",
    DRAIN_TIMEOUT_SECONDS = "0s": "How long an eviction or drain may take, such as 300 or 5m; 0 is unlimited",
    NODE_LABEL_FOR_GPU_POD_EVICTION = "": "The key of one more node label to pause",
    GPU_POD_RESOURCES = "": "More extended resources that make a pod a GPU pod, separated by commas",
    RESTART_DAEMONSETS = "": "DaemonSets whose pods are restarted for an unload, as namespace/name, separated by commas",
    GPU_DIRECT_RDMA_ENABLED = "false": "Wait for the MOFED driver on nodes with a Mellanox device",
    USE_HOST_MOFED = "false": "The MOFED driver is installed on the host, not by a container",
    FORCE_REINSTALL = "false": "Unload the driver even if its configuration is unchanged",
}

/// NVIDIA's manager passes this on to `vfio-manage`; it has no flag.
const BIND_NVSWITCHES: Setting = Setting { variable: "BIND_NVSWITCHES", default: "false", help: "" };
/// Set by the operator in the VFIO manager's pod; it has no flag.
const FOR_VFIO: Setting = Setting { variable: "FOR_VFIO", default: "false", help: "" };

impl Setting {
    /// Its flag, without the leading dashes.
    pub fn flag(&self) -> String {
        self.variable.to_ascii_lowercase().replace('_', "-")
    }

    /// Whether it is a boolean, whose flag needs no value.
    pub fn is_switch(&self) -> bool {
        matches!(self.default, "true" | "false")
    }
}

/// A setting whose value cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{variable} is {value:?}: {advice}")]
#[non_exhaustive]
pub struct SettingError {
    /// The environment variable.
    pub variable: &'static str,
    /// The value that it, or its flag, has.
    pub value: String,
    /// What it must be instead.
    pub advice: String,
}

/// How long the procedure waits for things that have no setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timeouts {
    /// For the API server to come back, on each request.
    pub api: Duration,
    /// For paused operand pods to stop.
    pub operands: Duration,
    /// For a process to let go of the driver by itself.
    pub holders: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            api: Duration::from_secs(60),
            operands: Duration::from_secs(300),
            holders: Duration::from_secs(15),
        }
    }
}

/// What a run may do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// The node to prepare.
    pub node_name: String,
    /// The namespace of the operand pods.
    pub operator_namespace: String,
    /// Whether to evict GPU pods before an unload.
    pub gpu_pod_eviction: bool,
    /// Whether to drain the whole node when that is not enough.
    pub auto_drain: bool,
    /// What evictions may destroy.
    pub drain_rules: Rules,
    /// The pods that a full drain evicts.
    pub drain_selector: Selector,
    /// How long an eviction or drain may take. [`Duration::MAX`] if unlimited.
    pub drain_timeout: Duration,
    /// One more node label to pause.
    pub extra_label: Option<String>,
    /// The pods that use the driver. A run adds those that the operator has named on the node.
    pub driver_users: DriverUsers,
    /// Whether to wait for the MOFED driver.
    pub rdma: bool,
    /// Whether the host, not a container, provides MOFED.
    pub host_mofed: bool,
    /// Whether to unload a driver of the same configuration too.
    pub force_reinstall: bool,
    /// Whether the GPUs are for virtual machines. None is released then, and a driver of the host's is no obstacle.
    pub for_vfio: bool,
    /// Whether NVSwitches are released along with GPUs.
    pub unbind_nvswitches: bool,
    /// Identifies the driver that is to be installed. Empty if unknown.
    pub digest: String,
    /// The waits that have no variable.
    pub timeouts: Timeouts,
}

impl Settings {
    /// Reads and checks every setting. `lookup` gives the value of a variable, if it is set.
    pub fn read(lookup: impl Fn(&str) -> Option<String>) -> Result<Self, SettingError> {
        let source = Source(&lookup);
        let name = |text: &str| syntax::is_object_name(text).then(|| text.to_owned());
        let label = |key: &str| match key {
            "" => Some(None),
            // Pausing these would remove the manager's own pod.
            deploy::DRIVER | deploy::VGPU_MANAGER | keys::GPU_PRESENT | keys::OWNER | keys::POOL => None,
            _ => syntax::is_label_key(key).then(|| Some(key.to_owned())),
        };
        let selector = source.text(DRAIN_POD_SELECTOR_LABEL);
        let timeout = source.parse(
            DRAIN_TIMEOUT_SECONDS,
            values::duration,
            "use a duration such as 300, 5m or 1m30s",
        )?;
        Ok(Self {
            node_name: source.parse(NODE_NAME, name, "set it, or --node-name, to the name of the node")?,
            operator_namespace: source.parse(OPERATOR_NAMESPACE, name, "use the name of a namespace")?,
            gpu_pod_eviction: source.switch(ENABLE_GPU_POD_EVICTION)?,
            auto_drain: source.switch(ENABLE_AUTO_DRAIN)?,
            drain_rules: Rules::new(
                source.switch(DRAIN_USE_FORCE)?,
                source.switch(DRAIN_DELETE_EMPTYDIR_DATA)?,
            ),
            drain_selector: selector
                .parse()
                .map_err(|error| source.error(DRAIN_POD_SELECTOR_LABEL, error))?,
            drain_timeout: if timeout.is_zero() { Duration::MAX } else { timeout },
            extra_label: source.parse(
                NODE_LABEL_FOR_GPU_POD_EVICTION,
                label,
                "use the key of a node label that the driver pod does not select on",
            )?,
            driver_users: source.driver_users()?,
            rdma: source.switch(GPU_DIRECT_RDMA_ENABLED)?,
            host_mofed: source.switch(USE_HOST_MOFED)?,
            force_reinstall: source.switch(FORCE_REINSTALL)?,
            for_vfio: source.switch(FOR_VFIO)?,
            unbind_nvswitches: source.switch(BIND_NVSWITCHES)?,
            digest: lookup(keys::DIGEST_ENV).unwrap_or_default().trim().to_owned(),
            timeouts: Timeouts::default(),
        })
    }

    /// These settings, with what the operator's `podDeletion` says of the pods on `node`.
    pub(crate) fn for_node(&self, node: &Node) -> Self {
        let mut settings = self.clone();
        match node.annotations.get(keys::DRIVER_USERS).map(DriverUsers::from_annotation) {
            Some(Ok(named)) => settings.driver_users.extend(named),
            Some(Err(error)) => {
                tracing::warn!("ignoring the node annotation {}: {error}", keys::DRIVER_USERS)
            }
            None => {}
        }
        settings
    }
}

struct Source<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Source<'_> {
    fn text(&self, setting: Setting) -> String {
        let given = self.0(setting.variable).map(|text| text.trim().to_owned());
        given.filter(|text| !text.is_empty() || setting.is_switch()).unwrap_or_else(|| setting.default.into())
    }

    fn parse<T>(
        &self,
        setting: Setting,
        parse: impl Fn(&str) -> Option<T>,
        advice: &str,
    ) -> Result<T, SettingError> {
        parse(&self.text(setting)).ok_or_else(|| self.error(setting, advice))
    }

    fn switch(&self, setting: Setting) -> Result<bool, SettingError> {
        self.parse(setting, values::boolean, "use true or false")
    }

    fn list(&self, setting: Setting) -> Vec<String> {
        self.text(setting).split(',').map(str::trim).filter(|item| !item.is_empty()).map(Into::into).collect()
    }

    fn driver_users(&self) -> Result<DriverUsers, SettingError> {
        let mut named = PodDeletion::default();
        named.resources = Some(self.list(GPU_POD_RESOURCES));
        named.daemon_sets = Some(self.list(RESTART_DAEMONSETS));
        DriverUsers::new(&named).map_err(|error| {
            let setting = if error.field == "resources" { GPU_POD_RESOURCES } else { RESTART_DAEMONSETS };
            self.error(setting, error.problem)
        })
    }

    fn error(&self, setting: Setting, advice: impl ToString) -> SettingError {
        SettingError { variable: setting.variable, value: self.text(setting), advice: advice.to_string() }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn read(variables: &[(&str, &str)]) -> Result<Settings, SettingError> {
        let all = || variables.iter().chain(&[("NODE_NAME", "gpu-1")]);
        Settings::read(|name| all().find(|(variable, _)| *variable == name).map(|(_, value)| (*value).into()))
    }

    #[test]
    fn the_defaults_evict_and_drain_without_a_limit() {
        let settings = read(&[]).unwrap();
        assert!(settings.gpu_pod_eviction && settings.auto_drain && !settings.force_reinstall);
        assert_eq!((settings.drain_timeout, settings.drain_rules), (Duration::MAX, Rules::default()));
        assert_eq!(settings.operator_namespace, "gpu-operator");
    }

    #[test]
    fn an_empty_switch_is_false_and_an_empty_duration_is_the_default() {
        let settings = read(&[("ENABLE_AUTO_DRAIN", ""), ("DRAIN_TIMEOUT_SECONDS", "")]).unwrap();
        assert_eq!((settings.auto_drain, settings.drain_timeout), (false, Duration::MAX));
    }

    #[test]
    fn a_bad_value_is_an_error_that_names_its_variable() {
        for (variable, value) in [
            ("NODE_NAME", ""),
            ("NODE_NAME", "a,spec.nodeName=b"),
            ("OPERATOR_NAMESPACE", "a/b"),
            ("DRAIN_USE_FORCE", "maybe"),
            ("GPU_POD_RESOURCES", "example.com/vgpu, cpu"),
            ("RESTART_DAEMONSETS", "device-plugin"),
            ("DRAIN_TIMEOUT_SECONDS", "soon"),
            ("DRAIN_POD_SELECTOR_LABEL", "a in ("),
            ("NODE_LABEL_FOR_GPU_POD_EVICTION", "a=b"),
            ("NODE_LABEL_FOR_GPU_POD_EVICTION", deploy::DRIVER),
        ] {
            let message = read(&[(variable, value)]).unwrap_err().to_string();
            assert!(message.starts_with(&format!("{variable} is {value:?}: ")), "{message}");
        }
    }
}
