//! What goes in and what comes out.

use std::collections::BTreeSet;

use gpu_driver_api::FieldError;
use gpu_driver_api::components::Component;
use gpu_driver_model::device_list::DeviceLists;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use crate::Companion;
use crate::components::Runtime;

/// Label on every object of a part, but not on its pods: the [name](Part::name) of the part.
pub const PART_LABEL: &str = "nvidia.com/gpu-driver.component";

/// What the cluster offers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Platform {
    /// The runtimes in use on GPU nodes. Each gets a toolkit DaemonSet, and the first gets NVIDIA's name for it.
    pub runtimes: Vec<Runtime>,
    /// The best version of `resource.k8s.io` that is served.
    pub dra_version: Option<String>,
    /// Whether the Prometheus operator's ServiceMonitor is served.
    pub has_service_monitors: bool,
    /// What grants GPUs by `NVIDIA_VISIBLE_DEVICES`.
    pub grants: Grants,
    /// The ConfigMaps in the operator's namespace that this operator has not written.
    pub others_config_maps: BTreeSet<String>,
    /// The keys of the drivers' startup taints, which stay until components have validated the node.
    pub startup_taints: BTreeSet<String>,
}

/// What the cluster shows of how containers are given GPUs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grants {
    /// Other people's device plugins, as `namespace/name`.
    pub other_plugins: Vec<(String, DeviceLists)>,
    /// Whether KAI or Run:ai shares GPUs.
    pub has_sharing_scheduler: bool,
    /// Whether the toolkit comes from NVIDIA's operator, under which any pod could count on the variable.
    pub was_taken_over: bool,
    /// Whether the resource's device plugin grants GPUs by the variable, or would have to with today's toolkits.
    pub own_plugin_sets_variable: bool,
}

/// All that a ClusterPolicy or a GPUCluster asks for, drivers aside.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Stack {
    /// The parts that are switched on, in the order in which they start on a node.
    pub parts: Vec<Part>,
    /// One sentence for each setting that has no effect.
    pub not_acted_on: Vec<String>,
    /// On how many nodes at a time a part's pods may be replaced.
    pub max_unavailable: Result<IntOrString, FieldError>,
    /// False if outdated pods are to stay until a person deletes them.
    pub replaces_pods: bool,
    /// The ConfigMaps whose presence or contents matter.
    pub config_maps: BTreeSet<String>,
    /// Why the toolkit honours `NVIDIA_VISIBLE_DEVICES`, if it does and the spec does not say so.
    pub why_visible_devices: Option<String>,
}

impl Stack {
    /// Fails the parts that depend on a field which could not be read, and so was left out of the resource.
    /// Returns whether the field concerns nothing but components.
    pub fn refuse(&mut self, unreadable: &FieldError) -> bool {
        let mut path = unreadable.field.split(['.', '[']).skip(1);
        let (section, field) = (path.next().unwrap_or_default(), path.next().unwrap_or_default());
        let (readers, is_ours_alone): (Option<&[&str]>, _) = match (section, field) {
            ("devicePlugin", _) | ("mig", _) => (Some(&["devicePlugin", "mps", "gfd"]), true),
            ("validator", _) => (Some(&["validator", "sandboxValidator"]), true),
            ("draDriver", _) => (Some(&["draDriver", "computeDomains"]), true),
            (
                "toolkit"
                | "dcgm"
                | "dcgmExporter"
                | "gfd"
                | "migManager"
                | "nodeStatusExporter"
                | "vfioManager"
                | "vgpuDeviceManager"
                | "sandboxDevicePlugin"
                | "kataSandboxDevicePlugin"
                | "ccManager",
                _,
            ) => (Some(&[section]), true),
            ("cdi", _) | ("operator", "runtimeClass") => (None, true),
            ("daemonsets" | "hostPaths", _) => (None, false),
            _ => return false,
        };
        for part in
            self.parts.iter_mut().filter(|part| readers.is_none_or(|names| names.contains(&part.name)))
        {
            part.objects = Err(unreadable.clone());
        }
        is_ours_alone
    }
}

/// One component, or the objects that several share.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Part {
    /// Its key in the spec, such as `devicePlugin`; or `runtimeClasses`.
    pub name: &'static str,
    /// What NVIDIA's operator calls it.
    pub state: &'static str,
    /// The row whose deploy label its pods follow. MPS follows the device plugin's.
    pub component: Option<&'static Component>,
    /// Whether its pods cannot start until the toolkit of this stack has set up the node's runtime.
    pub needs_toolkit: bool,
    /// Whether its pods hold a ResourceClaim, and so cannot end without the DRA driver.
    pub holds_claim: bool,
    /// Its objects. An error leaves the other parts whole.
    pub objects: Result<Objects, FieldError>,
}

/// The objects of a part.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Objects {
    /// Its DaemonSets.
    pub daemon_sets: Vec<Workload>,
    /// All else.
    pub companions: Vec<Companion>,
}

impl Objects {
    pub(crate) fn new(daemon_set: DaemonSet, companions: Vec<Companion>) -> Self {
        Self { daemon_sets: vec![Workload { daemon_set, runtime: None }], companions }
    }
}

/// A DaemonSet of a part.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Workload {
    /// The DaemonSet.
    pub daemon_set: DaemonSet,
    /// For a toolkit, the runtime that it sets up. [`Self::in_place_of`] keeps it to the nodes that have that.
    pub runtime: Option<Runtime>,
}
