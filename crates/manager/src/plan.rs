//! Which path a run takes, and what it may do about a driver that is in use.

use std::fmt;

use gpu_driver_api::keys;
use gpu_driver_host::HostDriver;
use gpu_driver_model::eviction::is_drained;
use gpu_driver_model::{Claims, Controller, Node, Pod};

use crate::operands::is_dra_node;
use crate::{Error, Settings};

/// What a run found, and so what it did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The node has its own driver, of this version. **No driver container may start.**
    HostDriver(String),
    /// No driver was loaded: a first install, a reboot, or an old driver that unloaded itself as it stopped.
    NoDriver,
    /// The loaded driver has the configuration that is wanted, and stays.
    SameConfiguration,
    /// Another driver was loaded, and goes.
    Uninstalled,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::HostDriver(version) => write!(f, "driver {version} is installed on the host"),
            Self::NoDriver => f.write_str("no driver is loaded"),
            Self::SameConfiguration => {
                f.write_str("the loaded driver has the wanted configuration and stays")
            }
            Self::Uninstalled => f.write_str("the loaded driver is to be replaced"),
        }
    }
}

/// What the node's operating system says about its driver.
pub(crate) struct DriverOnNode {
    pub(crate) host_driver: HostDriver,
    pub(crate) loaded: bool,
    pub(crate) digest: Option<String>,
    pub(crate) has_run_driver_container: bool,
}

pub(crate) fn choose_path(found: DriverOnNode, settings: &Settings) -> Result<Outcome, Error> {
    match found.host_driver {
        HostDriver::Working(version) => Ok(Outcome::HostDriver(version)),
        _ if !found.loaded => Ok(Outcome::NoDriver),
        _ if settings.force_reinstall => Ok(Outcome::Uninstalled),
        HostDriver::Failing(why) if !found.has_run_driver_container => Err(Error::HostDriverFailing(why)),
        _ if !found.has_run_driver_container => Err(Error::ForeignDriver),
        _ if !settings.digest.is_empty() && found.digest.as_ref() == Some(&settings.digest) => {
            Ok(Outcome::SameConfiguration)
        }
        _ => Ok(Outcome::Uninstalled),
    }
}

/// A way to get workloads off the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Remedy {
    /// Ask the operator to cordon and evict, which it does when its upgrade budget has room for this node.
    AskForSlot,
    EvictGpuPods,
    Drain,
}

impl Remedy {
    /// The remedies that the node and the settings allow, mildest first.
    pub(crate) fn available(node: &Node, settings: &Settings) -> Vec<Self> {
        if is_operator_managed(node) {
            return vec![Self::AskForSlot];
        }
        // A pod with a GPU claim cannot end after the DRA plugin has stopped. So on a DRA node GPU pods are
        // evicted first, where otherwise a drain would follow a failed unload.
        let evicts = settings.gpu_pod_eviction || (settings.auto_drain && is_dra_node(node));
        [evicts.then_some(Self::EvictGpuPods), settings.auto_drain.then_some(Self::Drain)]
            .into_iter()
            .flatten()
            .collect()
    }

    /// Whether it takes this pod off the node. DaemonSet and static pods would only come back.
    pub(crate) fn removes(self, pod: &Pod, claims: &Claims, settings: &Settings) -> bool {
        let is_workload =
            matches!(pod.controller, Controller::None | Controller::Workload) && pod.driver.is_none();
        match self {
            Self::AskForSlot => is_workload && settings.driver_users.is_gpu_pod(pod, claims),
            Self::EvictGpuPods => {
                let has_gpu = (pod.requests_gpu && pod.occupies_node()) || settings.driver_users.names(pod);
                is_workload && (has_gpu || pod.may_hold_gpu_claim(claims))
            }
            Self::Drain => is_drained(pod, &settings.drain_selector),
        }
    }
}

pub(crate) fn is_operator_managed(node: &Node) -> bool {
    node.annotations.is_true(keys::UPGRADE_ENABLED)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::tests::read;

    #[test]
    fn each_finding_has_its_path() {
        use HostDriver::{Absent, Failing, Working};
        use Outcome::{NoDriver, SameConfiguration, Uninstalled};
        let failing = || Failing("mismatch".into());
        for (host_driver, loaded, stored, wanted, force, expected) in [
            (Working("580".into()), true, None, "1", "true", Some(Outcome::HostDriver("580".into()))),
            (Absent, false, Some("1"), "1", "false", Some(NoDriver)),
            (failing(), false, None, "1", "false", Some(NoDriver)),
            (Absent, true, Some("1"), "1", "false", Some(SameConfiguration)),
            (Absent, true, Some("1"), "1", "true", Some(Uninstalled)),
            (Absent, true, Some("1"), "2", "false", Some(Uninstalled)),
            (Absent, true, Some(""), "", "false", Some(Uninstalled)),
            (Absent, true, None, "1", "false", None),
            (Absent, true, None, "1", "true", Some(Uninstalled)),
            (failing(), true, Some("1"), "2", "false", Some(Uninstalled)),
            (failing(), true, None, "1", "true", Some(Uninstalled)),
            (failing(), true, None, "1", "false", None),
        ] {
            let case = format!("{host_driver:?} {loaded} {stored:?} {wanted} {force}");
            let settings = read(&[(keys::DIGEST_ENV, wanted), ("FORCE_REINSTALL", force)]).unwrap();
            let digest = stored.map(Into::into);
            let found =
                DriverOnNode { host_driver, loaded, digest, has_run_driver_container: stored.is_some() };
            assert_eq!(choose_path(found, &settings).ok(), expected, "{case}");
        }
    }

    #[test]
    fn the_operators_annotation_overrides_the_eviction_settings() {
        use Remedy::{AskForSlot, Drain, EvictGpuPods};
        let available = |evict, drain, dra: &str, managed: &str| {
            let mut node = Node::default();
            node.labels = [(keys::deploy::DRA_DRIVER, dra)].into_iter().collect();
            node.annotations = [(keys::UPGRADE_ENABLED, managed)].into_iter().collect();
            let settings = read(&[("ENABLE_GPU_POD_EVICTION", evict), ("ENABLE_AUTO_DRAIN", drain)]).unwrap();
            Remedy::available(&node, &settings)
        };
        assert_eq!(available("1", "1", "", "true"), [AskForSlot]);
        assert_eq!(available("1", "1", "", ""), [EvictGpuPods, Drain]);
        assert_eq!(available("0", "1", "", ""), [Drain]);
        assert_eq!(available("0", "1", "true", ""), [EvictGpuPods, Drain]);
        assert_eq!(available("0", "0", "true", ""), []);
    }
}
