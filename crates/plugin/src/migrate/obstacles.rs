//! What would cost a job its GPU, or a node its driver, if NVIDIA's operator took the cluster back now.

use std::collections::BTreeSet;

use gpu_driver_api::keys::{self, nfd};
use gpu_driver_api::{RolloutPhase, UpgradeState};
use gpu_driver_model::{Claims, DriverUsers, Node, Pod};
use gpu_driver_render::{Driver, Record};
use gpu_driver_sim::Objects;
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{Client, ResourceExt};

use crate::output::some_of;
use crate::{Error, OperatorState, OperatorStatus, Snapshot};

const TOOLKIT: &str = "nvidia-container-toolkit-daemonset";
const MPS_DAEMON: &str = "nvidia-device-plugin-mps-control-daemon";

/// Each with its remedy. Once NVIDIA's operator is at work there is nothing left to prevent.
pub(super) async fn find(client: &Client, namespace: &str) -> Result<Vec<String>, Error> {
    if OperatorStatus::look_up(client, namespace).await.state == OperatorState::Nvidia {
        return Ok(Vec::new());
    }
    let snapshot = Snapshot::load(client, Some(namespace)).await?;
    // NVIDIA's chart names its driver manager, and so begins a rollout that the held nodes never take part in.
    let is_held = snapshot.objects().nodes.values().any(|node| {
        node.labels.contains(keys::HELD_FOR_WAY_BACK) && node.labels.contains(keys::UPGRADE_SKIP)
    });
    let mut found: Vec<_> =
        snapshot.drivers().filter(|_| !is_held).filter_map(|it| unfinished_rollout(&it)).collect();
    found.extend(of_nodes(snapshot.objects()));
    found.extend(of_daemon_sets(snapshot.objects(), namespace));
    Ok(found)
}

fn unfinished_rollout(driver: &crate::drivers::Driver) -> Option<String> {
    let phase =
        driver.rollout()?.phase.filter(|phase| driver.runs_driver && *phase != RolloutPhase::Complete)?;
    Some(format!(
        "the rollout of {} is {phase}, and NVIDIA's operator would give the spec's driver to every node; let it \
         finish, or set the version that runs",
        driver.id
    ))
}

fn of_nodes(cluster: &Objects) -> impl Iterator<Item = String> {
    let has_driver =
        |node: &&Node| node.labels.contains(keys::POOL) && cluster.pods_on(&node.name).any(Pod::is_driver);
    let named = |wanted: &dyn Fn(&Node) -> bool| {
        let nodes = cluster.nodes.values().filter(has_driver).filter(|node| wanted(node));
        let names: Vec<_> = nodes.map(|node| &node.name).collect();
        (!names.is_empty()).then(|| some_of(&names))
    };
    let state = |node: &Node| node.labels.get(keys::UPGRADE_STATE).and_then(UpgradeState::parse);
    let in_upgrade = named(&|node| state(node).is_some_and(UpgradeState::in_progress));
    let undiscovered = named(&|node| {
        !nfd::GPU.iter().any(|key| node.labels.get(key) == Some("true")) || !node.labels.contains(nfd::OS_ID)
    });
    let in_upgrade = in_upgrade.map(|nodes| format!("nodes are in mid-upgrade: {nodes}; let them finish"));
    let undiscovered = undiscovered.map(|nodes| {
        format!(
            "NVIDIA's operator would take the driver off nodes that lack the labels of Node Feature Discovery: {nodes}; \
             install that"
        )
    });
    in_upgrade.into_iter().chain(undiscovered)
}

fn of_daemon_sets(cluster: &Objects, namespace: &str) -> Vec<String> {
    let mut found = Vec::new();
    let mut systems_of_policy = BTreeSet::new();
    for (name, set) in &cluster.sets {
        let pods = cluster.pods().filter(|pod| pod.is_of_daemon_set(namespace, name));
        let nodes: Vec<_> = pods.filter_map(|pod| cluster.nodes.get(&pod.node)).collect();
        let pool = Record::of(&set.0).pool;
        if set.runs_driver()
            && !nodes.is_empty()
            && owner(&set.0, "ClusterPolicy").is_some()
            && pool.kernel.is_none()
        {
            systems_of_policy.insert(pool.os_tag);
        }
        let in_service = nodes.iter().filter(|node| !is_drained(cluster, node));
        let in_service: Vec<_> = in_service.map(|node| &node.name).collect();
        let fate = match name.as_str() {
            _ if in_service.is_empty() => continue,
            MPS_DAEMON => "restart",
            // It gives this one a rolling update, which no label holds back.
            _ if name.starts_with(keys::POLICY_VGPU_MANAGER_APP) => "restart",
            _ if is_unknown_to_nvidia(cluster, &set.0) => "replace",
            _ => continue,
        };
        found.push(format!(
            "NVIDIA's operator would {fate} DaemonSet {name}, which the jobs on {} need; drain those nodes with `kubectl drain`",
            some_of(&in_service)
        ));
    }
    if systems_of_policy.len() > 1 {
        found.push(format!(
            "under a ClusterPolicy, NVIDIA's operator gives all nodes the driver of one OS, and these run {}; remove the \
             nodes of the other OS, or first set driver.nvidiaDriverCRD.enabled=true",
            Vec::from_iter(systems_of_policy).join(" and ")
        ));
    }
    let of_drivers = cluster.drivers.values().map(|it| &it.object.spec.os_tag);
    let of_policies =
        cluster.policies.values().filter_map(|it| Some(&it.object.spec.driver.as_ref()?.os_tag));
    if of_drivers.chain(of_policies).flatten().any(|tag| !tag.is_empty()) {
        found.push(
            "NVIDIA's operator does not know osTag, and would pull another image; remove that field".into(),
        );
    }
    found
}

fn is_drained(cluster: &Objects, node: &Node) -> bool {
    let named =
        node.annotations.get(keys::DRIVER_USERS).and_then(|text| DriverUsers::from_annotation(text).ok());
    let (users, claims) = (named.unwrap_or_default(), Claims::default());
    let is_job = |pod: &Pod| {
        let is_machine = pod.requests_nvidia_device && pod.occupies_node();
        pod.component.is_none() && (is_machine || users.is_gpu_pod(pod, &claims))
    };
    node.unschedulable && !cluster.pods_on(&node.name).any(is_job)
}

fn owner<'a>(set: &'a DaemonSet, kind: &str) -> Option<&'a str> {
    set.owner_references().iter().find(|owner| owner.kind == kind).map(|owner| &*owner.name)
}

/// Whether we have made a DaemonSet under a name that NVIDIA's operator does not expect.
pub(super) fn is_unknown_to_nvidia(cluster: &Objects, set: &DaemonSet) -> bool {
    let name = set.name_any();
    let Some(record) = Record::read(set) else {
        return name.starts_with(TOOLKIT) && name != TOOLKIT && set.labels().contains_key(keys::MANAGED.0);
    };
    let Some(resource) = owner(set, "NVIDIADriver").and_then(|name| cluster.drivers.get(name)) else {
        return set
            .spec
            .iter()
            .flat_map(|it| &it.selector.match_labels)
            .any(|it| it.contains_key(keys::POOL));
    };
    // The name ends with a hash of the resource's UID, which a restore changes.
    Driver::of_nvidia_driver(&resource.object, "/").is_ok_and(|driver| {
        driver.daemon_set_name(&record.pool).rsplit('-').next() != name.rsplit('-').next()
    })
}
