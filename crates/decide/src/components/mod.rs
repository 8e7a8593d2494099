//! Components: from a ClusterPolicy or a GPUCluster to the pods that make a node's GPUs usable.
//!
//! `gpu-driver-stack` says what each component's objects are. This stage says what to write.
//!
//! | File | Answers |
//! |---|---|
//! | `resource` | Are a resource's components managed at all, and which does it ask for? |
//! | `ownership` | Whose is an object that has the name of one of ours? |
//! | `component`, `daemon_set`, `deployment` | Is each object as it should be, or to be adopted? |
//! | `grants` | What grants GPUs by `NVIDIA_VISIBLE_DEVICES`, and which pods count on that in vain? |
//! | `removal` | What is no longer wanted, and in which order may it go? |
//! | `node` | For one node: which components are due, which are kept off, and how is each? |
//! | `gate` | May a pod that works be restarted now? |
//! | `rollout` | Which DaemonSets are written, and which pods are replaced now? |
//! | `settling` | Which new pods are ready, and hold the rest all the same? |
//! | `trouble` | Why does a component not work on a node? |

mod component;
mod daemon_set;
mod deployment;
mod gate;
mod grants;
mod node;
mod ownership;
mod removal;
mod resource;
mod rollout;
mod settling;
mod trouble;

use gpu_driver_api::keys;
use gpu_driver_upgrade::Hold;

pub(crate) use self::component::Component;
pub(crate) use self::gate::Gate;
pub(crate) use self::grants::pods_in_vain;
pub(crate) use self::node::{LinkState, NodeComponents, assess};
pub(crate) use self::resource::ResourceStack;
pub(crate) use self::rollout::Progress;
pub(crate) use self::trouble::{Trouble, describe, driver_is_missing};
use crate::config::Config;
use crate::decision::Decision;
use crate::drivers::Facts;
use crate::store::{ResourceId, Store};

/// The components of all resources, as they follow from the specs, before any node is looked at.
#[derive(Clone, Debug, Default)]
pub(crate) struct Stacks {
    pub(crate) resources: Vec<ResourceStack>,
    /// Those of all resources, each resource's in the order of starting.
    pub(crate) components: Vec<Component>,
}

impl Stacks {
    pub(crate) fn new(config: &Config, store: &Store) -> Self {
        let mut stacks = Self::default();
        for policy in store.policies.values() {
            let is_in_force = config.policy_name() == policy.meta().name.as_deref();
            resource::add_policy(&mut stacks, policy, is_in_force, store);
        }
        for cluster in store.gpu_clusters.values() {
            resource::add_gpu_cluster(&mut stacks, cluster, store);
        }
        stacks
    }

    pub(crate) fn position_of(&self, id: &ResourceId) -> Option<usize> {
        self.resources.iter().position(|resource| resource.id == *id)
    }

    /// Whether the contents or the presence of this ConfigMap matter to some component.
    pub(crate) fn reads_config_map(&self, name: &str) -> bool {
        self.resources.iter().any(|resource| resource.config_maps.contains(name))
    }

    /// The toolkit, if it is ours to run.
    fn toolkit(&self) -> Option<&Component> {
        self.components.iter().find(|it| it.is(keys::deploy::CONTAINER_TOOLKIT) && !it.is_left_to_others)
    }
}

/// What one decision found out about the components, for status.
pub(crate) struct StackOutcome<'a> {
    pub(crate) stacks: &'a Stacks,
    gate: Gate,
    /// By position in [`Facts::nodes`].
    pub(crate) nodes: &'a [&'a NodeComponents],
    /// By position in [`Stacks::components`].
    pub(crate) progress: Vec<Progress>,
    /// By position in [`Stacks::resources`]: the nodes on which its DRA plugin cannot go yet, and why.
    pub(crate) claims: Vec<Vec<(&'a str, Hold)>>,
}

/// Adds the writes for all components to `decision`, after those of the drivers.
pub(crate) fn decide<'a>(
    facts: Facts<'a>,
    stacks: &'a Stacks,
    nodes: &'a [&'a NodeComponents],
    gate: Gate,
    decision: &mut Decision,
) -> StackOutcome<'a> {
    let progress = rollout::advance(facts, stacks, nodes, &gate, decision);
    let claims =
        (0..stacks.resources.len()).map(|it| removal::advance(facts, stacks, it, &progress, decision));
    StackOutcome { stacks, gate, nodes, claims: claims.collect(), progress }
}
