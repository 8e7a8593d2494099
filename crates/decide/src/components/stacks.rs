//! The components of all resources.

use std::collections::BTreeSet;

use gpu_driver_api::keys;

use super::component::Component;
use super::resource::{self, ResourceStack};
use crate::config::Config;
use crate::store::{ResourceId, Store};

/// The components of all resources, as they follow from the specs, before any node is looked at.
#[derive(Clone, Debug, Default)]
pub(crate) struct Stacks {
    pub(crate) resources: Vec<ResourceStack>,
    /// Those of all resources, each resource's in the order of starting.
    pub(crate) components: Vec<Component>,
    pub(super) startup_taints: BTreeSet<String>,
}

impl Stacks {
    pub(crate) fn new(config: &Config, store: &Store) -> Self {
        let mut stacks = Self { startup_taints: store.startup_taints(), ..Self::default() };
        for policy in store.policies.values() {
            let is_in_force = config.policy_name() == policy.meta().name.as_deref();
            stacks.add(resource::of_policy(policy, stacks.resources.len(), is_in_force, store));
        }
        for cluster in store.gpu_clusters.values() {
            stacks.add(resource::of_gpu_cluster(cluster, stacks.resources.len(), store));
        }
        stacks
    }

    fn add(&mut self, (resource, components): (ResourceStack, Vec<Component>)) {
        self.resources.push(resource);
        self.components.extend(components);
    }

    pub(crate) fn position_of(&self, id: &ResourceId) -> Option<usize> {
        self.resources.iter().position(|resource| resource.id == *id)
    }

    /// Whether the contents or the presence of this ConfigMap matter to some component.
    pub(crate) fn reads_config_map(&self, name: &str) -> bool {
        self.resources.iter().any(|resource| resource.config_maps.contains(name))
    }

    /// The position of the component with this deploy label, if it is ours to run and can be.
    pub(super) fn deployable(&self, deploy_label: &str) -> Option<usize> {
        self.components.iter().position(|it| it.is(deploy_label) && !it.daemon_sets.is_empty())
    }

    /// The toolkit, if it is ours to run.
    pub(super) fn toolkit(&self) -> Option<&Component> {
        self.components.iter().find(|it| it.is(keys::deploy::CONTAINER_TOOLKIT) && !it.is_left_to_others)
    }
}
