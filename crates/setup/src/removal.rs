//! Which resources an uninstall deletes, and which GPU pods would lose their driver with them.

use std::collections::{HashMap, HashSet};

use gpu_driver_api::keys;
use gpu_driver_decide::{Object, ResourceId};
use gpu_driver_model::{Claims, DriverUsers, Node, Pod};

pub(crate) const NODES_AT_ONCE: usize = 16;

/// What to clean up.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Cleanup {
    /// The operator's namespace.
    pub namespace: String,
    /// The operator's Deployment, to scale to zero first. A running operator would undo the clean-up.
    pub stop_deployment: Option<String>,
    /// Leaves the node labels that NVIDIA's operator and the other GPU components select on.
    pub keep_shared_labels: bool,
    /// Deletes the CRDs, and so every driver resource and driver pod.
    pub delete_crds: bool,
    /// The resources that the caller deletes afterwards.
    pub resources: Vec<ResourceId>,
    /// The operator's image, which empties the nodes' build caches. Without it they stay.
    pub image: String,
    /// Pull secrets for that image.
    pub pull_secrets: Vec<String>,
    /// What to do while GPU pods need a driver that goes with those resources, or with the CRDs.
    pub gpu_pods: GpuPods,
}

/// What an uninstall does about GPU pods whose driver would go with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GpuPods {
    /// It goes ahead, and they lose their driver.
    #[default]
    Ignore,
    /// It stops before it has changed anything.
    Refuse,
    /// It deletes the resources first, and waits until the running operator has drained their nodes.
    Drain,
}

/// What is read to find the GPU pods.
pub(crate) struct Workloads {
    /// The operator's namespace.
    pub(crate) namespace: String,
    /// Those of that namespace.
    pub(crate) daemon_sets: Vec<Object>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) pods: Vec<Pod>,
    pub(crate) claims: Claims,
}

impl Workloads {
    /// The GPU pods on the nodes whose driver belongs to one of `resources`, as `namespace/name`, sorted.
    pub(crate) fn gpu_pods_of(&self, resources: &[ResourceId]) -> Vec<String> {
        let users_by_node: HashMap<_, _> =
            self.nodes_of(resources).map(|node| (&node.name, driver_users(node))).collect();
        let is_component = |pod: &Pod| pod.component.is_some() && pod.namespace == self.namespace;
        let needs_driver = |pod: &Pod| {
            let Some(users) = users_by_node.get(&pod.node) else { return false };
            let is_vm = pod.requests_nvidia_device && pod.occupies_node() && pod.driver.is_none();
            users.is_gpu_pod(pod, &self.claims) || (is_vm && !users.restarts(pod))
        };
        let of_users = self.pods.iter().filter(|pod| !is_component(pod) && !pod.is_placeholder());
        let mut found: Vec<_> = of_users.filter(|pod| needs_driver(pod)).map(Pod::path).collect();
        found.sort();
        found
    }

    /// Goes by owner references, as the garbage collector will.
    fn nodes_of(&self, resources: &[ResourceId]) -> impl Iterator<Item = &Node> {
        let metadata = self.daemon_sets.iter().map(|daemon_set| &daemon_set.json()["metadata"]);
        let owned = metadata.filter(|metadata| {
            let mut owners = metadata["ownerReferences"].as_array().into_iter().flatten();
            owners.any(|owner| {
                resources.iter().any(|id| owner["name"] == id.name && owner["kind"] == id.kind.api().kind)
            })
        });
        let uids: HashSet<_> = owned.filter_map(|metadata| metadata["uid"].as_str()).collect();
        let goes = |pod: &&Pod| {
            pod.is_driver() && pod.driver.as_ref().is_some_and(|it| uids.contains(it.owner_uid.as_str()))
        };
        let names: HashSet<_> = self.pods.iter().filter(goes).map(|pod| &pod.node).collect();
        self.nodes.iter().filter(move |node| names.contains(&node.name))
    }
}

/// The node has a copy of what its driver's `podDeletion` names.
fn driver_users(node: &Node) -> DriverUsers {
    let named = node.annotations.get(keys::DRIVER_USERS);
    named.and_then(|text| DriverUsers::from_annotation(text).ok()).unwrap_or_default()
}

/// The first few of `pods`, and how many more there are.
pub(crate) fn name_some(pods: &[String]) -> String {
    const MOST_NAMED: usize = 5;
    match pods.split_at_checked(MOST_NAMED) {
        Some((named, rest)) if !rest.is_empty() => format!("{} and {} more", named.join(", "), rest.len()),
        _ => pods.join(", "),
    }
}

#[cfg(test)]
mod tests {
    use gpu_driver_decide::ResourceKind;
    use serde_json::{Value, from_value, json};

    use super::*;

    fn pod(name: &str, node: &str, labels: Value, limits: Value) -> Value {
        json!({
            "metadata": {"name": name, "namespace": "ml", "labels": labels},
            "spec": {"nodeName": node, "containers": [{"resources": {"limits": limits}}]},
            "status": {"phase": "Running"},
        })
    }

    /// The nodes `a` and `b` have the drivers of the NVIDIADrivers of the same names. `host` has none of ours.
    fn workloads(mut pods: Vec<Value>) -> Workloads {
        let mut daemon_sets = Vec::new();
        for name in ["a", "b"] {
            let owners = json!([{"kind": "NVIDIADriver", "name": name}]);
            daemon_sets.push(json!({"metadata": {"uid": name, "ownerReferences": owners}}).into());
            let mut driver =
                pod(name, name, json!({"app.kubernetes.io/component": "nvidia-driver"}), json!({}));
            driver["metadata"]["ownerReferences"] =
                json!([{"kind": "DaemonSet", "uid": name, "controller": true}]);
            pods.push(driver);
        }
        let annotations = json!({keys::DRIVER_USERS: r#"{"podSelector": "app=notebook"}"#});
        let node =
            |name| from_value(json!({"metadata": {"name": name, "annotations": annotations}})).unwrap();
        Workloads {
            namespace: "gpu-operator".into(),
            daemon_sets,
            nodes: ["a", "b", "host"].map(node).into(),
            pods: pods.into_iter().map(|pod| from_value(pod).unwrap()).collect(),
            claims: Claims::default(),
        }
    }

    fn id(kind: ResourceKind, name: &str) -> [ResourceId; 1] {
        [ResourceId { kind, name: name.into() }]
    }

    #[test]
    fn only_pods_whose_driver_goes_count() {
        let job = |node| pod(&format!("on-{node}"), node, json!({}), json!({"nvidia.com/gpu": "1"}));
        let found = workloads(["a", "b", "host"].map(job).into());
        assert_eq!(found.gpu_pods_of(&id(ResourceKind::NvidiaDriver, "a")), ["ml/on-a"]);
        assert_eq!(found.gpu_pods_of(&id(ResourceKind::ClusterPolicy, "a")), [""; 0]);
    }

    #[test]
    fn named_pods_and_virtual_machines_count_and_finished_pods_do_not() {
        let mut finished = pod("finished", "a", json!({}), json!({"nvidia.com/gpu": "1"}));
        finished["status"]["phase"] = "Succeeded".into();
        let found = workloads(vec![
            finished,
            pod("web", "a", json!({}), json!({"cpu": "1"})),
            pod("vm", "a", json!({}), json!({"nvidia.com/GRID_T4-4Q": "1"})),
            pod("notebook", "a", json!({"app": "notebook"}), json!({})),
        ]);
        assert_eq!(found.gpu_pods_of(&id(ResourceKind::NvidiaDriver, "a")), ["ml/notebook", "ml/vm"]);
    }

    #[test]
    fn a_long_list_is_cut_short() {
        let pods = ["a", "b", "c", "d", "e", "f", "g"].map(String::from);
        assert_eq!(name_some(&pods[..5]), "a, b, c, d, e");
        assert_eq!(name_some(&pods), "a, b, c, d, e and 2 more");
    }
}
