//! The fleet as the API server shows it at one moment.

use anyhow::Result;
use gpu_driver_api::{Reason, RolloutPhase, State, UpgradeState, keys};
use gpu_driver_lab::{Gangs, Lab, is_ready};
use serde_json::Value;

use super::{DRIVER, workload};
use crate::json::{items, text};

pub(super) struct Fleet {
    pub(super) driver: Value,
    /// The status of the ClusterPolicy or the GPUCluster.
    stack: Value,
    pub(super) nodes: Vec<Node>,
    /// The node on which the user's application runs.
    pub(super) serving_on: Option<String>,
}

#[derive(Clone, PartialEq)]
pub(super) struct Node {
    pub(super) name: String,
    pub(super) state: Option<UpgradeState>,
    pub(super) cordoned: bool,
    /// Whether it has had a reboot, a repair or a layout.
    pub(super) is_maintained: bool,
    /// The training job or the application that has a pod on it.
    pub(super) job: Option<String>,
    /// How many it offers, as allocatable or in ResourceSlices.
    pub(super) gpus: usize,
    /// The tag of the driver's image, such as `595.91.07-rhel9`; empty without a driver pod.
    pub(super) tag: String,
    /// The driver pod in a word, as kubectl would put it.
    pub(super) pod: String,
}

const READY: &str = "Ready";

impl Node {
    pub(super) fn runs(&self, version: &str) -> bool {
        self.pod == READY && self.tag.starts_with(version)
    }

    fn is_in_progress(&self) -> bool {
        self.state.is_some_and(UpgradeState::in_progress)
    }
}

impl Fleet {
    pub(super) async fn read(lab: &Lab, dra: bool) -> Result<Self> {
        // The status first, so that the nodes are at least as new as what it claims about them.
        let driver = lab.get("NVIDIADriver", DRIVER).await?;
        let (kind, name) =
            if dra { ("GPUCluster", "gpu-cluster") } else { ("ClusterPolicy", "cluster-policy") };
        let stack = lab.get(kind, name).await?["status"].take();
        let slices = if dra { lab.list("ResourceSlice", "").await? } else { Vec::new() };
        let (nodes, pods) = tokio::try_join!(lab.worker_nodes(), lab.list("Pod", ""))?;
        let node = |node: &Value| {
            let name = text(&node["metadata"]["name"]);
            let here = pods.iter().filter(|pod| pod["spec"]["nodeName"] == name);
            let is_driver =
                |pod: &&Value| pod["metadata"]["labels"][keys::COMPONENT] == keys::DRIVER_COMPONENT;
            let pod = here.clone().find(is_driver).unwrap_or(&Value::Null);
            let own_slices = slices.iter().filter(|slice| slice["spec"]["nodeName"] == name);
            let published: usize = own_slices.map(|slice| items(&slice["spec"]["devices"]).count()).sum();
            Node {
                gpus: published + text(&node["status"]["allocatable"]["nvidia.com/gpu"]).parse().unwrap_or(0),
                name: name.into(),
                state: UpgradeState::parse(text(&node["metadata"]["labels"][keys::UPGRADE_STATE])),
                cordoned: node["spec"]["unschedulable"] == true,
                is_maintained: text(&node["metadata"]["annotations"][keys::MAINTENANCE_LOG]).contains("Done"),
                job: here.clone().find_map(job_of).map(Into::into),
                tag: text(&pod["spec"]["containers"][0]["image"])
                    .rsplit(':')
                    .next()
                    .unwrap_or_default()
                    .into(),
                pod: describe(pod).into(),
            }
        };
        let serving = pods.iter().find(|pod| job_of(pod) == Some(workload::NAME) && is_ready(pod));
        let serving_on = serving.map(|pod| text(&pod["spec"]["nodeName"]).into());
        Ok(Self { driver, stack, nodes: nodes.iter().map(node).collect(), serving_on })
    }

    /// The components that run on nodes, each with whether it is ready on all of them.
    pub(super) fn components(&self) -> impl Iterator<Item = (&str, bool)> {
        let on_nodes = items(&self.stack["components"]).filter(|it| it["desired"] != 0);
        on_nodes.map(|it| (text(&it["name"]), it["ready"] == self.nodes.len()))
    }

    /// Whether the components are ready, every node offers GPUs, and the application has one.
    pub(super) fn serves_gpus(&self) -> bool {
        self.components().count() > 0
            && self.components().all(|(_, is_ready)| is_ready)
            && self.nodes.iter().all(|node| node.gpus > 0)
            && self.serving_on.is_some()
    }

    pub(super) fn is_ready_on(&self, version: &str) -> bool {
        self.driver["status"]["state"] == State::Ready.as_str() && self.has_settled_on(version)
    }

    pub(super) fn has_rolled_back_to(&self, version: &str) -> bool {
        self.phase() == RolloutPhase::RolledBack.as_str() && self.has_settled_on(version)
    }

    fn has_settled_on(&self, version: &str) -> bool {
        self.driver["status"]["observedGeneration"] == self.driver["metadata"]["generation"]
            && self.nodes.iter().all(|node| node.runs(version) && !node.is_in_progress())
            && self.serves_gpus()
    }

    pub(super) fn phase(&self) -> &str {
        text(&self.driver["status"]["rollout"]["phase"])
    }

    /// What the driver's status says of a node that has failed for this reason.
    pub(super) fn blocker(&self, reason: Reason) -> Option<String> {
        let blocker = items(&self.driver["status"]["blockers"]).find(|it| it["reason"] == reason.as_str())?;
        Some(format!("{}: {}", text(&blocker["node"]), text(&blocker["message"])))
    }

    pub(super) fn headline(&self) -> String {
        let status = &self.driver["status"];
        let count = |name: &str| status["nodes"][name].as_u64().unwrap_or_default();
        let [updated, desired, upgrading, failed] = ["updated", "desired", "upgrading", "failed"].map(count);
        let (state, phase) = (text(&status["state"]), self.phase());
        format!("{state} ({phase}): {updated}/{desired} updated, {upgrading} upgrading, {failed} failed")
    }
}

fn describe(pod: &Value) -> &str {
    match pod["status"]["containerStatuses"][0]["state"]["waiting"]["reason"].as_str() {
        _ if pod.is_null() => "none",
        _ if !pod["metadata"]["deletionTimestamp"].is_null() => "Terminating",
        _ if is_ready(pod) => READY,
        Some(reason) => reason,
        None => "Starting",
    }
}

fn job_of(pod: &Value) -> Option<&str> {
    let is_application = pod["metadata"]["labels"]["app"] == workload::NAME;
    is_application.then_some(workload::NAME).or_else(|| Gangs::job_of(pod))
}
