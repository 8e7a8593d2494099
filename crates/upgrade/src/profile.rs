//! Whose driver is upgraded: which keys its upgrades use, and which pods are its own and its users'.

use std::sync::{Arc, LazyLock};

use gpu_driver_api::{FieldError, keys};
use gpu_driver_model::{PodRecognition, Selector, syntax};

use crate::keys::Keys;

const NVIDIA_PREFIX: &str = "nvidia.com/gpu-driver";
const NVIDIA_VALIDATOR: &str = "app=nvidia-operator-validator";

/// What NVIDIA's own operator leaves on a node that it is upgrading.
const NVIDIA_OPERATOR_ANNOTATIONS: &[&str] =
    &[keys::REFERENCE_CORDON, keys::REFERENCE_WAIT_START, keys::REFERENCE_VALIDATION_START];

static NVIDIA: LazyLock<Profile> = LazyLock::new(|| Profile {
    keys: Arc::new(Keys::with_prefix(NVIDIA_PREFIX)),
    validator: NVIDIA_VALIDATOR.parse().ok().map(Arc::new),
    other_vendor: None,
});

/// Which driver is upgraded. The default is NVIDIA's GPU driver.
///
/// For another driver, give the profile to [`Policy::with_profile`](crate::Policy::with_profile), and read
/// objects with [`Profile::read_node`], [`Profile::read_pod`] and [`Profile::read_claim`]. Deserializing
/// them directly keeps only what matters for NVIDIA's. Wherever this crate says "GPU", read "device".
///
/// ```
/// use gpu_driver_upgrade::Profile;
///
/// let profile = Profile::new("example.com/nic-driver", "app=nic-driver", &["example.com/rdma-*"])?;
/// assert_eq!(profile.keys().state, "example.com/nic-driver-upgrade-state");
/// # Ok::<(), gpu_driver_api::FieldError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Profile {
    keys: Arc<Keys>,
    /// The pods that validate a new driver, where the policy names none.
    validator: Option<Arc<Selector>>,
    /// `None` for NVIDIA's GPU driver, which `gpu-driver-model` recognises by itself.
    other_vendor: Option<Box<OtherVendor>>,
}

#[derive(Clone, Debug)]
pub(crate) struct OtherVendor {
    pub(crate) pods: PodRecognition,
    pub(crate) dra_drivers: Vec<String>,
}

impl Profile {
    /// A profile for a driver other than NVIDIA's GPU driver.
    ///
    /// - `prefix` starts each of the [`Keys`], such as `example.com/nic-driver`.
    /// - `driver_pods` is a label selector that matches the driver's pods, and no others in any namespace.
    /// - `devices` say which pods use the driver. A name with a `/` is an extended resource that such
    ///   pods request, and may end in `*` to match any ending. A name without is a DRA driver, such as
    ///   `nic.example.com`, whose devices they claim. The policy's `podDeletion.podSelector` adds more pods.
    pub fn new(prefix: &str, driver_pods: &str, devices: &[&str]) -> Result<Self, FieldError> {
        let keys = checked_keys(prefix)?;
        let driver_pods = checked_selector(driver_pods)?;
        devices.iter().try_for_each(|name| check_device(name))?;
        let (resources, dra_drivers) =
            devices.iter().map(ToString::to_string).partition(|name| name.contains('/'));
        let pods = PodRecognition::new(driver_pods, resources, keys.fence.clone());
        let other_vendor = Some(Box::new(OtherVendor { pods, dra_drivers }));
        Ok(Self { keys: Arc::new(keys), validator: None, other_vendor })
    }

    /// The labels, annotations and taint that upgrades of this driver use.
    pub fn keys(&self) -> &Keys {
        &self.keys
    }

    pub(crate) fn nvidia() -> &'static Self {
        &NVIDIA
    }

    pub(crate) fn is_nvidia(&self) -> bool {
        self.other_vendor.is_none()
    }

    pub(crate) fn other_vendor(&self) -> Option<&OtherVendor> {
        self.other_vendor.as_deref()
    }

    pub(crate) fn default_validator(&self) -> Option<&Selector> {
        self.validator.as_deref()
    }

    /// The node annotations of the operator that managed this driver before, which a takeover removes.
    pub(crate) fn predecessor_annotations(&self) -> &'static [&'static str] {
        if self.is_nvidia() { NVIDIA_OPERATOR_ANNOTATIONS } else { &[] }
    }
}

impl Default for Profile {
    fn default() -> Self {
        NVIDIA.clone()
    }
}

fn checked_keys(prefix: &str) -> Result<Keys, FieldError> {
    if prefix == NVIDIA_PREFIX {
        let problem = format!("{prefix:?} belongs to NVIDIA's GPU driver; use the default profile for that");
        return Err(FieldError::new("prefix", problem));
    }
    let keys = Keys::with_prefix(prefix);
    // The cordon's key is the longest, so the others are valid if it is.
    if !prefix.contains('/') || !syntax::is_label_key(&keys.cordon) {
        let problem = format!(
            "{prefix:?} cannot start a label key; write a domain and a name of at most 21 characters, \
             such as example.com/nic-driver"
        );
        return Err(FieldError::new("prefix", problem));
    }
    Ok(keys)
}

fn checked_selector(driver_pods: &str) -> Result<Selector, FieldError> {
    let selector: Selector = driver_pods.parse().map_err(|error| FieldError::new("driver_pods", error))?;
    // A driver pod is never evicted, so a selector this wide would leave jobs on the node.
    if selector.matches(&Default::default()) {
        let problem =
            "matches pods without labels; name a label of the driver's pods, such as app=nic-driver";
        return Err(FieldError::new("driver_pods", problem));
    }
    Ok(selector)
}

fn check_device(name: &str) -> Result<(), FieldError> {
    let is_valid = syntax::is_resource_pattern(name) || syntax::is_object_name(name);
    if is_valid {
        return Ok(());
    }
    let problem = format!(
        "{name:?} is neither a resource, such as example.com/rdma or example.com/*, nor a DRA driver, \
         such as nic.example.com"
    );
    Err(FieldError::new("devices", problem))
}
