//! From the API server's JSON to the requests that upgrade a network driver. The driver runs in a DaemonSet
//! with the update strategy `OnDelete`, so a node gets the new image when its pod is deleted.

use std::collections::BTreeMap;

use std::error::Error;
use std::fmt;

use gpu_driver_model::{Node, Pod};
use gpu_driver_upgrade::{Action, Fleet, Member, Need, Policy, Profile, Wait, plan};
use jiff::Timestamp;
use serde_json::{Value, json};

/// A request to the API server. Patches are JSON merge patches.
pub(crate) enum Request {
    PatchNode { name: String, patch: Value },
    PatchPod { uid: String, patch: Value },
    EvictPod { uid: String },
    DeletePod { uid: String },
}

pub(crate) struct Operator {
    pub(crate) profile: Profile,
    policy: Policy,
    image: String,
}

impl Operator {
    /// `policy` has the fields of an NVIDIADriver's `upgradePolicy`.
    pub(crate) fn new(image: &str, policy: Value) -> Result<Self, Box<dyn Error>> {
        let profile = Profile::new("example.com/nic-driver", "app=nic-driver", &["example.com/rdma-*"])?;
        let policy = Policy::new(&serde_json::from_value(policy)?)?.with_profile(profile.clone());
        Ok(Self { profile, policy, image: image.into() })
    }

    /// What to send now, and what each unfinished node waits for.
    ///
    /// Here every node patch shows in `nodes` by the next call. An operator that reads nodes from a watch
    /// must also set `Member::admitting`, and one with canaries must store `Plan::rollout`.
    pub(crate) fn reconcile(
        &self,
        nodes: &[Value],
        pods: &[Value],
        now: Timestamp,
    ) -> serde_json::Result<(Vec<Request>, BTreeMap<usize, Wait>)> {
        let nodes = nodes.iter().map(|json| self.profile.read_node(json)).collect::<Result<Vec<_>, _>>()?;
        let mut pods = pods.iter().map(|json| self.profile.read_pod(json)).collect::<Result<Vec<_>, _>>()?;
        pods.sort_by(|a, b| a.node.cmp(&b.node));

        let mut members = Vec::new();
        for (node, standing) in &nodes {
            let first = pods.partition_point(|pod| pod.node < node.name);
            let end = pods.partition_point(|pod| pod.node <= node.name);
            let on_node = &pods[first..end];
            members.push(Member::new(node, standing, on_node, self.need(on_node)));
        }

        let plan = plan(&Fleet::new(&members), &self.policy, now);
        let steps = plan.steps.into_iter();
        let requests = steps.flat_map(|step| self.requests(members[step.member].node, step.action));
        Ok((requests.collect(), plan.waits))
    }

    fn need(&self, pods: &[Pod]) -> Need {
        let mut drivers = pods.iter().filter(|pod| !pod.terminating).filter_map(|pod| pod.driver.as_ref());
        if drivers.any(|driver| driver.image != self.image) { Need::Reinstall } else { Need::None }
    }

    fn requests(&self, node: &Node, action: Action) -> Vec<Request> {
        match action {
            // `detach` is set only for `Need::Move`, which this operator never reports.
            Action::Patch { patch, .. } => {
                let patch = patch.to_json(&node.resource_version);
                vec![Request::PatchNode { name: node.name.clone(), patch }]
            }
            Action::Fence(pod, value) => {
                let patch = json!({"metadata": {"annotations": {&self.profile.keys().fence: value}}});
                vec![Request::PatchPod { uid: pod.uid.clone(), patch }]
            }
            Action::Evict(pods) => {
                pods.iter().map(|pod| Request::EvictPod { uid: pod.uid.clone() }).collect()
            }
            // See `Action` for the preconditions that each deletion must carry on a real cluster.
            Action::Replace(pod) | Action::Discard(pod) => vec![Request::DeletePod { uid: pod.uid.clone() }],
            // Planned only under a policy with `prePull`, which this operator does not offer.
            Action::PrePull | Action::Test(_) => Vec::new(),
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PatchNode { name, patch } => write!(f, "patch node {name} {patch}"),
            Self::PatchPod { uid, patch } => write!(f, "patch pod {uid} {patch}"),
            Self::EvictPod { uid } => write!(f, "evict pod {uid}"),
            Self::DeletePod { uid } => write!(f, "delete pod {uid}"),
        }
    }
}
