//! What the operator makes of the surveyed cluster, or would once it is installed.

use gpu_driver_decide::{Feedback, Input, NodeReport, Resource, Update, Write};
use gpu_driver_model::{Claim, Node};
use gpu_driver_placement::has_gpu;
use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::survey::{Resources, Seen, Survey};
use crate::Snapshot;

/// The fields of a driver that name a ConfigMap or Secret.
const SOURCES: [&str; 7] = [
    "secretEnv",
    "licensingConfig",
    "repoConfig",
    "certConfig",
    "kernelModuleConfig",
    "virtualTopologyConfig",
    "virtualTopology",
];

pub(super) struct Rehearsal {
    /// The cluster's resources or, before the install, those of the chart.
    pub(super) resources: Resources,
    pub(super) gpu_nodes: Vec<(Node, NodeReport)>,
    /// The `status.notActedOn` of the resources that have components.
    pub(super) notes: Vec<String>,
}

/// The chart's default NVIDIADriver. No check depends on its version.
pub(super) fn default_driver() -> Value {
    json!({"metadata": {"name": "default", "uid": "default"}, "spec": {"default": true, "version": "0"}})
}

/// The chart's default ClusterPolicy, as far as it decides which pods a node gets.
fn default_policy() -> Value {
    let on = json!({"enabled": true});
    json!({"metadata": {"name": "cluster-policy", "uid": "cluster-policy"}, "spec": {
        "driver": {"useNvidiaDriverCRD": true},
        "toolkit": on, "devicePlugin": on, "gfd": on, "dcgmExporter": on, "validator": {},
        "dcgm": {"enabled": false},
    }})
}

fn add<T: DeserializeOwned>(all: &mut Vec<T>, resource: Value) {
    all.extend(serde_json::from_value(resource).ok());
}

/// ConfigMaps and Secrets are not surveyed, and a driver that missed one would be given no node.
fn without_sources<T: Clone + Serialize + DeserializeOwned>(
    all: &[Resource<T>],
    driver: &str,
) -> Vec<Resource<T>> {
    let mut all = all.to_vec();
    for resource in &mut all {
        let mut object = json!(resource.object);
        if let Some(Value::Object(fields)) = object.pointer_mut(driver) {
            fields.retain(|field, _| !SOURCES.contains(&field.as_str()));
        }
        if let Ok(object) = serde_json::from_value(object) {
            resource.object = object;
        }
    }
    all
}

impl Rehearsal {
    pub(super) fn new(survey: &Survey, now: Timestamp) -> Seen<Self> {
        let (nodes, mut resources) = (survey.nodes.clone()?, survey.resources.clone()?);
        if !resources.is_configured() {
            add(&mut resources.policies, default_policy());
            if resources.drivers.is_empty() {
                add(&mut resources.drivers, default_driver());
            }
        }
        let mut snapshot = Snapshot::new(survey.site());
        let inputs = [
            Input::DraVersion(Claim::VERSIONS[0]),
            Input::Nodes(Update::Listed(nodes)),
            Input::Drivers(Update::Listed(without_sources(&resources.drivers, "/spec"))),
            Input::Policies(Update::Listed(without_sources(&resources.policies, "/spec/driver"))),
            Input::GpuClusters(Update::Listed(resources.gpu_clusters.clone())),
            Input::Outlines(Update::Listed(survey.all_daemon_sets.clone().unwrap_or_default())),
            Input::Sets(Update::Listed(survey.daemon_sets.clone())),
            Input::Pods(Update::Listed(
                survey.pods.iter().chain(&survey.others_pods).flatten().cloned().collect(),
            )),
        ];
        inputs.into_iter().for_each(|input| snapshot.apply(input));

        let reports = snapshot.cluster.explain(now).into_iter();
        let with_node =
            reports.filter_map(|report| Some((snapshot.objects().nodes.get(&report.name)?.clone(), report)));
        let gpu_nodes = with_node.filter(|(node, _)| has_gpu(node)).collect();
        // Twice, because a resource's status is written only once its finalizers are right.
        write_status(&mut snapshot, now);
        write_status(&mut snapshot, now);
        let notes = snapshot.stacks().flat_map(|(_, status)| status.not_acted_on.clone()).collect();
        Ok(Self { resources, gpu_nodes, notes })
    }
}

fn write_status(snapshot: &mut Snapshot, now: Timestamp) {
    for write in snapshot.cluster.decide(now, &Feedback::default()).writes {
        if matches!(write, Write::SetFinalizers { .. } | Write::SetStatus { .. }) {
            snapshot.cluster.write(write);
        }
    }
}
