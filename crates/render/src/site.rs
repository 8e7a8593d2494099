//! What rendering needs to know of the cluster.

use std::collections::BTreeMap;

use gpu_driver_model::{Named, syntax};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::fingerprint;

/// The cluster around a driver or component.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Site {
    /// The operator's namespace, where driver pods run.
    pub namespace: String,
    /// The image of driver-manager, for drivers that name none. Changing it restarts no pod.
    pub manager_image: String,
    /// Pull secrets for that image.
    pub manager_pull_secrets: Vec<String>,
    /// The image of the validator and launcher in components' pods. Changing it restarts no pod.
    pub validator_image: String,
    /// Pull secrets for that image.
    pub validator_pull_secrets: Vec<String>,
    /// Images for a ClusterPolicy or GPUCluster that names none.
    pub fallbacks: Fallbacks,
    /// The installation's images, where there is no fallback either. Changing them restarts no pod.
    pub default_images: Fallbacks,
    /// Whether GPU nodes run CRI-O, which mounts RHEL subscriptions by itself.
    pub cri_o: bool,
    /// Whether ValidatingAdmissionPolicy is served.
    pub has_admission_policies: bool,
    /// Whether another driver-manager than this release's runs on some node, or would in a new driver pod.
    pub has_other_manager: bool,
    /// Present on OpenShift.
    pub openshift: Option<OpenShift>,
    /// The ConfigMaps of the namespace.
    pub config_maps: BTreeMap<String, Content>,
    /// The Secrets of the namespace.
    pub secrets: BTreeMap<String, Content>,
}

impl Site {
    /// A plain cluster with no ConfigMap or Secret, whose validator is in the image of driver-manager.
    pub fn new(namespace: &str, manager_image: &str) -> Self {
        Self {
            namespace: namespace.into(),
            manager_image: manager_image.into(),
            validator_image: manager_image.into(),
            ..Self::default()
        }
    }

    /// The same, with the images that the operator's environment names. `env` is empty for what is unset.
    pub fn from_environment(namespace: &str, env: impl Fn(&str) -> String) -> Self {
        let either = |first: &str, second: &str| {
            Some(env(first)).filter(|it| !it.is_empty()).unwrap_or_else(|| env(second))
        };
        let names = |list: String| {
            list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(Into::into).collect()
        };
        Self {
            manager_pull_secrets: names(env("DRIVER_MANAGER_PULL_SECRETS")),
            validator_image: either("VALIDATOR_IMAGE", "DRIVER_MANAGER_IMAGE"),
            validator_pull_secrets: names(either("VALIDATOR_PULL_SECRETS", "DRIVER_MANAGER_PULL_SECRETS")),
            fallbacks: Fallbacks::read(&env),
            default_images: Fallbacks::read(|name| env(&format!("DEFAULT_{name}"))),
            ..Self::new(namespace, &env("DRIVER_MANAGER_IMAGE"))
        }
    }
}

/// Images from the operator's environment. Empty where unset.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fallbacks {
    /// `DRIVER_IMAGE`
    pub driver: String,
    /// `GDS_IMAGE`
    pub gds: String,
    /// `GDRCOPY_IMAGE`
    pub gdrcopy: String,
    /// `VGPU_MANAGER_IMAGE`
    pub vgpu_manager: String,
    /// `CONTAINER_TOOLKIT_IMAGE`
    pub toolkit: String,
    /// `DEVICE_PLUGIN_IMAGE`
    pub device_plugin: String,
    /// `GFD_IMAGE`
    pub gfd: String,
    /// `DCGM_IMAGE`
    pub dcgm: String,
    /// `DCGM_EXPORTER_IMAGE`
    pub dcgm_exporter: String,
    /// `MIG_MANAGER_IMAGE`
    pub mig_manager: String,
    /// `DRA_DRIVER_IMAGE`
    pub dra_driver: String,
    /// `VFIO_MANAGER_IMAGE`
    pub vfio_manager: String,
    /// `VGPU_DEVICE_MANAGER_IMAGE`
    pub vgpu_device_manager: String,
    /// `SANDBOX_DEVICE_PLUGIN_IMAGE`
    pub sandbox_device_plugin: String,
    /// `KATA_SANDBOX_DEVICE_PLUGIN_IMAGE`
    pub kata_sandbox_device_plugin: String,
    /// `CC_MANAGER_IMAGE`
    pub cc_manager: String,
}

impl Fallbacks {
    fn read(env: impl Fn(&str) -> String) -> Self {
        Self {
            driver: env("DRIVER_IMAGE"),
            gds: env("GDS_IMAGE"),
            gdrcopy: env("GDRCOPY_IMAGE"),
            vgpu_manager: env("VGPU_MANAGER_IMAGE"),
            toolkit: env("CONTAINER_TOOLKIT_IMAGE"),
            device_plugin: env("DEVICE_PLUGIN_IMAGE"),
            gfd: env("GFD_IMAGE"),
            dcgm: env("DCGM_IMAGE"),
            dcgm_exporter: env("DCGM_EXPORTER_IMAGE"),
            mig_manager: env("MIG_MANAGER_IMAGE"),
            dra_driver: env("DRA_DRIVER_IMAGE"),
            vfio_manager: env("VFIO_MANAGER_IMAGE"),
            vgpu_device_manager: env("VGPU_DEVICE_MANAGER_IMAGE"),
            sandbox_device_plugin: env("SANDBOX_DEVICE_PLUGIN_IMAGE"),
            kata_sandbox_device_plugin: env("KATA_SANDBOX_DEVICE_PLUGIN_IMAGE"),
            cc_manager: env("CC_MANAGER_IMAGE"),
        }
    }
}

/// What is special about an OpenShift cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OpenShift {
    /// Its version, as major.minor.
    pub version: String,
    /// The Driver Toolkit's image for each RHCOS build.
    pub toolkit_images: BTreeMap<String, String>,
    /// The cluster-wide proxy.
    pub proxy: Proxy,
}

/// OpenShift's cluster-wide proxy. Empty where unset.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Proxy {
    /// `HTTP_PROXY`
    pub http: String,
    /// `HTTPS_PROXY`
    pub https: String,
    /// `NO_PROXY`
    pub no_proxy: String,
    /// The name of the ConfigMap with further certificates to trust.
    pub trusted_ca: String,
}

/// What is kept of a ConfigMap or Secret: its keys and a fingerprint, never its values.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "Wire")]
#[non_exhaustive]
pub struct Content {
    /// Its name.
    pub name: String,
    /// The version of this copy.
    pub resource_version: String,
    /// The keys of its `data`, sorted.
    pub keys: Vec<String>,
    /// Changes with its values.
    pub fingerprint: String,
    /// The same for each of `keys`, shortened. `None` if there are over a hundred.
    pub by_key: Option<BTreeMap<String, String>>,
    /// The same for each layout, if it holds a MIG manager's file.
    pub by_layout: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct Wire {
    metadata: k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta,
    #[serde(default)]
    data: BTreeMap<String, String>,
    /// Only Secrets have one.
    r#type: Option<String>,
}

impl From<Wire> for Content {
    fn from(Wire { metadata, data, r#type }: Wire) -> Self {
        // Fingerprints end up on pods. Salted with the UID, they let nobody test guesses at a Secret.
        let salt = r#type.and(metadata.uid);
        let layouts = data.get("config.yaml").and_then(|file| mig_layouts(file));
        Self {
            by_key: one_by_one(&data, &salt),
            by_layout: layouts.and_then(|(layouts, rest)| one_by_one(&layouts, &rest)),
            name: metadata.name.unwrap_or_default(),
            resource_version: metadata.resource_version.unwrap_or_default(),
            fingerprint: fingerprint(&(salt, &data)),
            keys: data.into_keys().collect(),
        }
    }
}

/// Each is taken together with what all have in `common`.
fn one_by_one(
    values: &BTreeMap<String, impl Serialize>,
    common: &impl Serialize,
) -> Option<BTreeMap<String, String>> {
    let short = |value| fingerprint(&(common, value)).chars().take(10).collect();
    (values.len() <= 100).then(|| values.iter().map(|(name, value)| (name.clone(), short(value))).collect())
}

/// The layouts that a node label can name, and the rest of the file.
fn mig_layouts(file: &str) -> Option<(BTreeMap<String, Value>, Value)> {
    const LAYOUTS: &str = "mig-configs";
    let mut rest: Value = file.contains(LAYOUTS).then(|| serde_saphyr::from_str(file).ok())??;
    let Value::Object(layouts) = rest.get_mut(LAYOUTS)?.take() else { return None };
    let can_be_named = |(name, _): &(String, Value)| !name.is_empty() && syntax::is_label_value(name);
    Some((layouts.into_iter().filter(can_be_named).collect(), rest))
}

impl Named for Content {
    fn key(&self) -> (&str, &str) {
        ("", &self.name)
    }

    fn resource_version(&self) -> &str {
        &self.resource_version
    }
}
