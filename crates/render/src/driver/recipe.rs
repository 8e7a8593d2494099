//! The one description that every kind of driver becomes.

use std::collections::BTreeMap;

use gpu_driver_api::{BuildCache, EnvVar, Probe, Resources, keys};
use gpu_driver_placement::Split;
use k8s_openapi::api::core::v1::{PodSecurityContext, Toleration};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::{Deserialize, Serialize};

use crate::{Site, fingerprint};

/// Which resource, or part of one, a driver comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Kind {
    /// An NVIDIADriver of type `gpu`.
    #[default]
    Gpu,
    /// An NVIDIADriver of type `vgpu`.
    Vgpu,
    /// An NVIDIADriver of type `vgpu-host-manager`.
    VgpuHostManager,
    /// A ClusterPolicy's `driver`.
    PolicyDriver,
    /// A ClusterPolicy's `vgpuManager`.
    PolicyVgpuManager,
}

impl Kind {
    /// Whether it is part of a ClusterPolicy.
    pub const fn is_policy(self) -> bool {
        matches!(self, Self::PolicyDriver | Self::PolicyVgpuManager)
    }

    /// Whether it serves virtual machines from the host.
    pub const fn is_vgpu_host(self) -> bool {
        matches!(self, Self::VgpuHostManager | Self::PolicyVgpuManager)
    }

    /// The node label that switches its pods on.
    pub const fn deploy_label(self) -> &'static str {
        if self.is_vgpu_host() { keys::deploy::VGPU_MANAGER } else { keys::deploy::DRIVER }
    }

    /// Where its fields are in the resource.
    pub const fn path(self) -> &'static str {
        match self {
            Self::PolicyDriver => "spec.driver",
            Self::PolicyVgpuManager => "spec.vgpuManager",
            _ => "spec",
        }
    }
}

/// A driver, checked and with its defaults filled in.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Driver {
    /// What its pods run.
    pub recipe: Recipe,
    /// The key of a taint to remove once a new node has passed validation.
    pub startup_taint: Option<String>,
    /// Settings that were given and have no effect, each as a sentence.
    pub not_acted_on: Vec<String>,
    pub(crate) build_cache: BuildCache,
    pub(crate) owner: OwnerReference,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) annotations: BTreeMap<String, String>,
    pub(crate) tolerations: Vec<Toleration>,
    /// The [module parameters](Recipe::parameters) that its pods count as having, whatever the ConfigMap holds now.
    pub pinned_parameters: Option<String>,
    /// What its DaemonSets are to remember in [`Record::default_images`](crate::Record).
    pub(crate) default_images: BTreeMap<String, String>,
}

/// Everything that needs a new pod when it changes.
///
/// Its JSON is stored in status for rollbacks, and fingerprinted: fields may be added, unset by
/// default, but never renamed or moved.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Recipe {
    pub(crate) install: Install,
    pub(crate) pod: PodOnly,
}

/// What changes the modules on the node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Install {
    pub(crate) kind: Kind,
    pub(crate) image: String,
    pub(crate) os_tag: String,
    pub(crate) precompiled: bool,
    pub(crate) module_type: String,
    pub(crate) args: Vec<String>,
    pub(crate) env: Vec<EnvVar>,
    pub(crate) secret_env: String,
    pub(crate) rdma: bool,
    pub(crate) rdma_on_host_mofed: bool,
    pub(crate) gds: Option<Module>,
    pub(crate) gdrcopy: Option<Module>,
    pub(crate) repo_config: String,
    pub(crate) cert_config: String,
    pub(crate) module_config: String,
    pub(crate) topology_config: String,
    pub(crate) licence_secret: String,
    pub(crate) licence_config: String,
    pub(crate) nls: bool,
    pub(crate) host_root: String,
    pub(crate) no_toolkit: bool,
}

/// A further kernel module, loaded by a sidecar.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Module {
    pub(crate) image: String,
    pub(crate) env: Vec<EnvVar>,
}

/// What changes the pod and leaves the modules alone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodOnly {
    pub(crate) pull_policy: String,
    pub(crate) pull_secrets: Vec<String>,
    /// Empty means the operator's default image, so that upgrading the operator changes no fingerprint.
    pub(crate) manager_image: String,
    pub(crate) manager_pull_policy: String,
    pub(crate) manager_env: Vec<EnvVar>,
    pub(crate) gds: Launch,
    pub(crate) gdrcopy: Launch,
    pub(crate) host_mofed_sources: bool,
    pub(crate) resources: Resources,
    pub(crate) startup_probe: Probe,
    pub(crate) liveness_probe: Option<Probe>,
    pub(crate) readiness_probe: Option<Probe>,
    pub(crate) priority_class: String,
    pub(crate) security_context: Option<PodSecurityContext>,
    pub(crate) host_network: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Launch {
    pub(crate) pull_policy: String,
    pub(crate) args: Vec<String>,
}

impl Recipe {
    /// The driver image, without a pool's suffix.
    pub fn image(&self) -> &str {
        &self.install.image
    }

    /// Whether it can be rendered for nodes whose OS is unknown.
    pub fn suits_any_os(&self) -> bool {
        !self.install.os_tag.is_empty() || crate::image::is_pinned(&self.install.image)
    }

    /// What divides its nodes into pools.
    pub fn split(&self, site: &Site) -> Split {
        match self.install.kind {
            _ if self.install.precompiled => Split::Kernel,
            Kind::PolicyDriver | Kind::PolicyVgpuManager if !self.uses_toolkit(site) => Split::Os,
            _ if site.openshift.is_some() => Split::Rhcos,
            _ => Split::Os,
        }
    }

    /// Whether it would use OpenShift's Driver Toolkit if the cluster has one.
    pub fn wants_toolkit(&self, site: &Site) -> bool {
        site.openshift.is_some() && !self.install.precompiled && !self.install.no_toolkit
    }

    /// Whether OpenShift's Driver Toolkit builds its modules.
    pub fn uses_toolkit(&self, site: &Site) -> bool {
        self.wants_toolkit(site)
            && site.openshift.as_ref().is_some_and(|openshift| !openshift.toolkit_images.is_empty())
    }

    /// Whether its pods get OpenShift's version and proxy even without the Driver Toolkit.
    pub(crate) fn is_always_told_of_openshift(&self) -> bool {
        self.install.kind.is_policy() && !self.install.precompiled
    }

    /// Fingerprints of what its pods take from OpenShift, which [`Self::revision`] leaves out: one for the
    /// version and the proxy, and one for the Driver Toolkit's image of each of these RHCOS builds.
    pub fn platform(&self, site: &Site, builds: impl Iterator<Item = String>) -> BTreeMap<String, String> {
        let Some(openshift) = &site.openshift else { return BTreeMap::new() };
        let is_told = self.uses_toolkit(site) || self.is_always_told_of_openshift();
        let told = is_told.then_some((&openshift.version, &openshift.proxy));
        let mut platform = BTreeMap::from([("cluster".into(), fingerprint(&told))]);
        for build in builds.filter(|_| self.uses_toolkit(site)) {
            platform.insert(format!("rhcos-{build}"), fingerprint(&openshift.toolkit_images.get(&build)));
        }
        platform
    }
}
