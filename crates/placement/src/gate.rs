//! Whether NVIDIADriver resources are acted on.

use gpu_driver_api::{ClusterPolicy, GpuCluster, UpgradePolicy};

/// Whether NVIDIADriver resources are acted on. A closed gate leaves running drivers alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gate {
    /// They are.
    Open,
    /// There is only a ClusterPolicy, and it does not delegate.
    Disabled,
    /// There is neither a ClusterPolicy nor a GPUCluster.
    Unconfigured,
}

impl Gate {
    /// The gate under this configuration.
    pub fn new(policy: Option<&ClusterPolicy>, cluster: Option<&GpuCluster>) -> Self {
        match (policy, cluster) {
            (_, Some(_)) => Self::Open,
            (Some(policy), None) if delegates(policy) => Self::Open,
            (Some(_), None) => Self::Disabled,
            (None, None) => Self::Unconfigured,
        }
    }

    /// Why it is closed, if it is.
    pub const fn closed_because(self) -> Option<&'static str> {
        match self {
            Self::Open => None,
            Self::Disabled => {
                Some("useNvidiaDriverCRD is not enabled in ClusterPolicy and no GPUCluster exists")
            }
            Self::Unconfigured => Some("no ClusterPolicy or GPUCluster object found in the cluster"),
        }
    }
}

/// The ClusterPolicy in force: the oldest that is not being deleted, with the lowest name on a tie.
pub fn active_policy<'a>(policies: impl IntoIterator<Item = &'a ClusterPolicy>) -> Option<&'a ClusterPolicy> {
    let live = policies.into_iter().filter(|policy| policy.metadata.deletion_timestamp.is_none());
    live.min_by_key(|policy| (&policy.metadata.creation_timestamp, &policy.metadata.name))
}

/// Whether a ClusterPolicy hands drivers to NVIDIADriver resources.
pub fn delegates(policy: &ClusterPolicy) -> bool {
    policy.spec.driver.as_ref().is_some_and(|driver| driver.use_nvidia_driver_crd == Some(true))
}

/// The upgrade policy that a ClusterPolicy gives to NVIDIADrivers that have none. As for its own driver,
/// `autoUpgrade` is off unless it is set.
pub fn delegated_upgrade_policy(policy: &ClusterPolicy) -> Option<UpgradePolicy> {
    let mut given = policy.spec.driver.as_ref().filter(|_| delegates(policy))?.upgrade_policy.clone()?;
    given.auto_upgrade.get_or_insert(false);
    Some(given)
}

/// The host's root directory: the ClusterPolicy's if there is one, else the GPUCluster's; `/` when empty.
pub fn host_root<'a>(policy: Option<&'a ClusterPolicy>, cluster: Option<&'a GpuCluster>) -> &'a str {
    let paths =
        policy.map(|policy| &policy.spec.host_paths).or(cluster.map(|cluster| &cluster.spec.host_paths));
    paths.and_then(|paths| paths.as_ref()?.root_fs.as_deref()).filter(|root| !root.is_empty()).unwrap_or("/")
}
