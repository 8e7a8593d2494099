//! What every part of a stack is built from.

use std::collections::BTreeSet;

use gpu_driver_api::{DaemonSetSettings, FieldError, HostPaths, UpdateStrategy, components, keys};
use gpu_driver_model::syntax;
use k8s_openapi::api::rbac::v1::PolicyRule;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::{Objects, PART_LABEL, Part, Platform, Stack};
use crate::access::{Account, MANAGE, privileged, rule};
use crate::fields::{HostPath, text};
use crate::meta::Meta;
use crate::{Content, Site};

pub(crate) const DEFAULT_DRIVER_DIR: &str = "/run/nvidia/driver";
pub(crate) const DEFAULT_KUBELET_DIR: &str = "/var/lib/kubelet";

/// The fixed facts of a part.
#[derive(Clone, Copy)]
pub(crate) struct Identity {
    pub(crate) name: &'static str,
    pub(crate) state: &'static str,
    pub(crate) deploy_label: Option<&'static str>,
    pub(crate) gpus: Gpus,
}

/// How a part's pods get to the GPUs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Gpus {
    /// They need no help, or no GPUs.
    Unaided,
    FromToolkit,
    FromClaim,
}

/// The settings that a ClusterPolicy and a GPUCluster have in common, and the cluster around them.
pub(crate) struct Shared<'a> {
    pub(crate) site: &'a Site,
    pub(crate) platform: &'a Platform,
    pub(crate) owner: OwnerReference,
    pub(crate) daemon_sets: DaemonSetSettings,
    pub(crate) host_paths: HostPaths,
    pub(crate) has_toolkit: bool,
}

impl Shared<'_> {
    pub(crate) fn part(
        &self,
        identity: Identity,
        build: impl FnOnce(&Context) -> Result<Objects, FieldError>,
    ) -> Part {
        let state = (self.owner.kind == "GPUCluster").then_some((keys::STATE_DRIVER.0, identity.state));
        let labels = state.into_iter().chain([(PART_LABEL, identity.name)]);
        let meta = Meta::new(self.site, vec![self.owner.clone()], labels);
        Part {
            name: identity.name,
            state: identity.state,
            component: identity.deploy_label.and_then(components::with_label),
            needs_toolkit: self.has_toolkit && identity.gpus == Gpus::FromToolkit,
            holds_claim: identity.gpus == Gpus::FromClaim,
            objects: build(&Context { shared: self, identity, meta }),
        }
    }

    pub(crate) fn stack(
        &self,
        parts: Vec<Part>,
        not_acted_on: Vec<String>,
        config_maps: BTreeSet<String>,
    ) -> Stack {
        let replaces_pods = self.daemon_sets.update_strategy != Some(UpdateStrategy::OnDelete);
        let max_unavailable = self.max_unavailable();
        Stack { parts, not_acted_on, max_unavailable, replaces_pods, config_maps, why_visible_devices: None }
    }

    fn max_unavailable(&self) -> Result<IntOrString, FieldError> {
        let given =
            self.daemon_sets.rolling_update.as_ref().map_or("", |update| text(&update.max_unavailable));
        match (given.parse(), given.strip_suffix('%').map(str::parse::<u8>)) {
            _ if given.is_empty() => Ok(IntOrString::Int(1)),
            (Ok(nodes @ 1..), _) => Ok(IntOrString::Int(nodes)),
            (_, Some(Ok(percent @ 1..=100))) => Ok(IntOrString::String(format!("{percent}%"))),
            _ => Err(FieldError::new(
                "spec.daemonsets.rollingUpdate.maxUnavailable",
                format!("{given:?} is not a number of nodes; write one above 0, or a percentage such as 25%"),
            )),
        }
    }
}

/// The surroundings of the part that is being built. Paths are checked as they are asked for, so that a bad one
/// fails only the parts that use it.
pub(crate) struct Context<'a> {
    pub(crate) shared: &'a Shared<'a>,
    pub(crate) identity: Identity,
    pub(crate) meta: Meta<'a>,
}

impl Context<'_> {
    pub(crate) fn site(&self) -> &Site {
        self.shared.site
    }

    pub(crate) fn platform(&self) -> &Platform {
        self.shared.platform
    }

    pub(crate) fn host_root(&self) -> Result<HostPath, FieldError> {
        HostPath::read("spec.hostPaths.rootFS", &self.shared.host_paths.root_fs, "/")
    }

    pub(crate) fn driver_dir(&self) -> Result<HostPath, FieldError> {
        HostPath::read(
            "spec.hostPaths.driverInstallDir",
            &self.shared.host_paths.driver_install_dir,
            DEFAULT_DRIVER_DIR,
        )
    }

    pub(crate) fn kubelet_dir(&self) -> Result<HostPath, FieldError> {
        HostPath::read(
            "spec.hostPaths.kubeletRootDir",
            &self.shared.host_paths.kubelet_root_dir,
            DEFAULT_KUBELET_DIR,
        )
    }

    /// The ConfigMap that `field` names, which must exist and have `key`, unless that is empty.
    pub(crate) fn config_map(&self, field: &str, name: &str, key: &str) -> Result<&Content, FieldError> {
        let namespace = &self.site().namespace;
        let problem = match self.site().config_maps.get(name) {
            Some(content) if key.is_empty() || content.keys.iter().any(|it| it == key) => return Ok(content),
            Some(_) => format!("ConfigMap {namespace}/{name} has no key {key:?}; add it"),
            None if syntax::is_object_name(name) => {
                format!("ConfigMap {namespace}/{name} does not exist; create it")
            }
            None => {
                format!("{name:?} is not a ConfigMap's name; use lower-case letters, digits, `-` and `.`")
            }
        };
        Err(FieldError::new(field, problem))
    }

    /// An account of pods on GPU nodes, which OpenShift lets be privileged.
    pub(crate) fn account<'a>(&'a self, name: &'a str) -> Account<'a> {
        let account = Account::confined(&self.meta, name, granted_elsewhere(name).into_iter().collect());
        match self.site().openshift {
            Some(_) => account.role(&format!("{name}-scc"), vec![privileged()]),
            None => account,
        }
    }
}

/// What a role that is not among an account's objects may grant it. NVIDIA's operator leaves such roles behind,
/// and one of ours outlasts its setting until the last pod has been replaced.
fn granted_elsewhere(account: &str) -> Option<PolicyRule> {
    match account {
        "nvidia-operator-validator" => Some(rule("", "pods", MANAGE)),
        "nvidia-dra-driver-kubeletplugin" => Some(rule("apps", "deployments", MANAGE)),
        _ => None,
    }
}
