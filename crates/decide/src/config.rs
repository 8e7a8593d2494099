//! What the ClusterPolicy and the GPUCluster say for the whole cluster.

use gpu_driver_api::ClusterPolicy;
use gpu_driver_api::keys::DEPLOY_COMPONENTS;
use gpu_driver_model::Node;
use gpu_driver_placement::{Components, Gate, active_policy, host_root};
use gpu_driver_render::Kind;

use crate::decision::Write;
use crate::store::{Loss, ResourceKind, Store};

/// On OpenShift, any other namespace may be shared with other operators.
const OWN_NAMESPACE_ON_OPENSHIFT: &str = "nvidia-gpu-operator";

#[derive(Clone, Debug)]
pub(crate) struct Config {
    /// Whether NVIDIADrivers are acted on.
    pub(crate) gate: Gate,
    pub(crate) host_root: String,
    /// The ClusterPolicy in force.
    pub(crate) policy: Option<ClusterPolicy>,
    /// What a replaced CRD has taken from that ClusterPolicy or from the GPUCluster. Drivers inherit from both.
    pub(crate) loss: Option<Loss>,
    has_gpu_cluster: bool,
    /// Whether the GPUCluster offers GPUs, and does not only turn NVIDIADrivers on.
    has_dra_plugin: bool,
    /// Whether the GPUCluster has not been told to leave components alone.
    pub(crate) deploys_components: bool,
}

impl Config {
    pub(crate) fn new(store: &Store) -> Self {
        let policy = active_policy(store.policies.values().map(|policy| &policy.object));
        let stored_policy = policy.and_then(|policy| store.policies.get(policy.metadata.name.as_ref()?));
        let stored_cluster = store.gpu_clusters.values().find(|it| it.meta().deletion_timestamp.is_none());
        let gpu_cluster = stored_cluster.map(|cluster| &cluster.object);
        let loss = stored_policy
            .and_then(|it| store.fields_of(ResourceKind::ClusterPolicy, it).loss())
            .or_else(|| store.fields_of(ResourceKind::GpuCluster, stored_cluster?).loss());
        Self {
            gate: Gate::new(policy, gpu_cluster),
            host_root: host_root(policy, gpu_cluster).into(),
            policy: policy.cloned(),
            loss,
            has_gpu_cluster: gpu_cluster.is_some(),
            deploys_components: gpu_cluster.is_some_and(|it| {
                it.metadata
                    .annotations
                    .as_ref()
                    .and_then(|all| all.get(DEPLOY_COMPONENTS))
                    .is_none_or(|it| it == "true")
            }),
            has_dra_plugin: gpu_cluster
                .is_some_and(|it| it.spec.dra_driver.as_ref().is_none_or(|dra| dra.enabled != Some(false))),
        }
    }

    /// Where on a host the driver container's root is.
    pub(crate) fn driver_dir(&self) -> &str {
        let given =
            self.policy.as_ref().and_then(|it| it.spec.host_paths.as_ref()?.driver_install_dir.as_deref());
        given.filter(|path| !path.is_empty()).unwrap_or("/run/nvidia/driver")
    }

    /// The name of the ClusterPolicy in force.
    pub(crate) fn policy_name(&self) -> Option<&str> {
        self.policy.as_ref()?.metadata.name.as_deref()
    }

    /// The components whose deploy labels belong on a node that has this kind of driver. `None` if there
    /// is neither a ClusterPolicy nor a GPUCluster; the node's labels are then left alone.
    pub(crate) fn components(
        &self,
        node: &Node,
        has_gpu: bool,
        driver: Option<Kind>,
        is_served_by_dra: impl Fn() -> bool,
    ) -> Option<Components> {
        let stays = || is_served_by_dra() || driver.is_some_and(Kind::is_vgpu_host);
        let is_for_dra = self.has_dra_plugin || (self.has_gpu_cluster && stays());
        match &self.policy {
            None if !self.has_gpu_cluster => None,
            _ if !has_gpu => Some(Components::NONE),
            Some(policy) if !is_for_dra || driver.is_some_and(Kind::is_policy) => {
                Some(Components::of_policy(node, policy))
            }
            _ => Some(Components::of_gpu_cluster(node, driver.is_some_and(Kind::is_vgpu_host))),
        }
    }

    /// Labels the operator's namespace for privileged pods, if the ClusterPolicy's `psa` asks for that.
    pub(crate) fn pod_security_labels(&self, store: &Store) -> Option<Write> {
        let is_asked_for = self.policy.as_ref()?.spec.psa.as_ref()?.enabled == Some(true);
        let is_own = store.site.openshift.is_none() || store.site.namespace == OWN_NAMESPACE_ON_OPENSHIFT;
        let labels = &store.namespace.as_ref()?.json()["metadata"]["labels"];
        let keys = ["enforce", "audit", "warn"].map(|mode| format!("pod-security.kubernetes.io/{mode}"));
        let lacks_one = keys.iter().any(|key| labels[key] != "privileged");
        (is_asked_for && is_own && lacks_one)
            .then(|| Write::LabelNamespace(keys.map(|key| (key, "privileged".into())).into()))
    }
}
