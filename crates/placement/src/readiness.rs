//! Whether a DaemonSet is ready, and whether it is stale and can be deleted.

use std::collections::BTreeMap;
use std::fmt;

use gpu_driver_model::{Controller, Node, Phase, Pod, Scheduling, Selector};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{PodSpec, PodTemplateSpec};

use crate::{REVISION_LABEL, Revision, workload_fingerprint};

/// Whether a DaemonSet is ready and, if not, the first reason why.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Readiness {
    /// Every node that should have a pod has a ready one with the current workload, and no other has one.
    Ready,
    /// Its status is older than its spec, and proves nothing.
    NotObserved,
    /// A taint keeps its pod off a node that it selects.
    Tainted {
        /// The node.
        node: String,
        /// The taint, as `key=value:effect`.
        taint: String,
    },
    /// This many nodes lack their pod.
    Missing(usize),
    /// This many pods are on nodes that should have none.
    Misplaced(usize),
    /// This many pods run an earlier workload.
    Outdated(usize),
    /// This many pods are not ready.
    Unready(usize),
}

impl fmt::Display for Readiness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ready => write!(f, "all pods are ready"),
            Self::NotObserved => write!(f, "the DaemonSet controller has not seen the latest change"),
            Self::Tainted { node, taint } => {
                write!(f, "node {node} has the taint {taint}, which the pod does not tolerate")
            }
            Self::Missing(count) => write!(f, "pods missing: {count}"),
            Self::Misplaced(count) => write!(f, "pods on nodes that should have none: {count}"),
            Self::Outdated(count) => write!(f, "pods outdated: {count}"),
            Self::Unready(count) => write!(f, "pods not ready: {count}"),
        }
    }
}

/// Counts of what keeps an `OnDelete` DaemonSet from being ready. [`readiness`] fills one in from lists of
/// nodes and pods. A caller that visits every node anyway, as the operator does, can fill in its own.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Census {
    /// A selected node without a pod, and the taint that keeps it off.
    pub tainted: Option<(String, String)>,
    /// Other selected nodes without a pod.
    pub missing: usize,
    /// Pods on nodes that are not selected.
    pub misplaced: usize,
    /// Pods with an earlier workload.
    pub outdated: usize,
    /// Pods that are not ready.
    pub unready: usize,
}

impl Census {
    /// Counts a selected node that has no pod.
    pub fn lacks_pod(&mut self, node: &Node, scheduling: &Scheduling) {
        match scheduling.untolerated(node) {
            Some(taint) => {
                _ = self.tainted.get_or_insert_with(|| (node.name.clone(), Scheduling::show(taint)))
            }
            None => self.missing += 1,
        }
    }

    /// The readiness of the DaemonSet that was counted.
    pub fn judge(&self, set: &DaemonSet) -> Readiness {
        match self {
            _ if !is_observed(set) => Readiness::NotObserved,
            Self { tainted: Some((node, taint)), .. } => {
                Readiness::Tainted { node: node.clone(), taint: taint.clone() }
            }
            Self { missing: count @ 1.., .. } => Readiness::Missing(*count),
            Self { misplaced: count @ 1.., .. } => Readiness::Misplaced(*count),
            Self { outdated: count @ 1.., .. } => Readiness::Outdated(*count),
            Self { unready: count @ 1.., .. } => Readiness::Unready(*count),
            _ => Readiness::Ready,
        }
    }
}

/// Whether a DaemonSet's status describes its current spec.
pub fn is_observed(set: &DaemonSet) -> bool {
    set.status
        .as_ref()
        .and_then(|status| status.observed_generation)
        .is_some_and(|seen| Some(seen) >= set.metadata.generation)
}

/// The readiness of any DaemonSet. The lists may hold objects that have nothing to do with it.
///
/// Under `OnDelete`, a pod from an earlier template is as good as new if only placement (node
/// selector, affinity, tolerations) or pod metadata has changed since. `RollingUpdate` needs updated,
/// available and desired to be equal.
pub fn readiness(set: &DaemonSet, revisions: &[Revision], nodes: &[Node], pods: &[Pod]) -> Readiness {
    let (Some(spec), Some(status)) = (&set.spec, &set.status) else { return Readiness::NotObserved };
    let uid = set.metadata.uid.as_deref().unwrap_or_default();
    let selector = Selector::from(&spec.selector);
    let owns = |pod: &&Pod| {
        pod.controller == Controller::DaemonSet
            && pod.phase != Phase::Finished
            && Some(&pod.namespace) == set.metadata.namespace.as_ref()
            && selector.matches(&pod.labels)
            && pod.driver.as_ref().is_none_or(|driver| driver.owner_uid == uid)
    };
    let by_node: BTreeMap<_, _> = pods.iter().filter(owns).map(|pod| (pod.node.as_str(), pod)).collect();
    let is_current =
        |revision: &&Revision| revision.owner_uid == uid && same_workload(&revision.template, &spec.template);
    let current: Vec<_> =
        revisions.iter().filter(is_current).map(|revision| Some(revision.hash.as_str())).collect();
    let scheduling = Scheduling::from(set);

    let mut census = Census::default();
    for node in nodes {
        match (scheduling.selects(&node.name, &node.labels), by_node.get(node.name.as_str())) {
            (true, Some(pod)) => {
                census.outdated += usize::from(!current.contains(&pod.labels.get(REVISION_LABEL)));
                census.unready += usize::from(!pod.ready || pod.terminating);
            }
            (true, None) => census.lacks_pod(node, &scheduling),
            (false, pod) => census.misplaced += usize::from(pod.is_some()),
        }
    }
    if spec.update_strategy.as_ref().and_then(|strategy| strategy.type_.as_deref()) != Some("OnDelete") {
        let short =
            |count: Option<i32>| status.desired_number_scheduled.abs_diff(count.unwrap_or(0)) as usize;
        let tainted = census.tainted.filter(|_| status.desired_number_scheduled == 0);
        census = Census {
            tainted,
            outdated: short(status.updated_number_scheduled),
            unready: short(status.number_available),
            ..Census::default()
        };
    }
    census.judge(set)
}

fn same_workload(one: &PodTemplateSpec, other: &PodTemplateSpec) -> bool {
    let workload = |template: &PodTemplateSpec| {
        template.spec.clone().map(|spec| PodSpec {
            node_selector: None,
            affinity: None,
            tolerations: None,
            ..spec
        })
    };
    match (workload_fingerprint(one), workload_fingerprint(other)) {
        (Some(one), Some(other)) => one == other,
        _ => workload(one) == workload(other),
    }
}

/// Whether a DaemonSet can be deleted: it has no pod, wants none, and selects no node. One whose nodes
/// are all tainted is not stale. The caller must also keep one that a node is waiting to move to.
pub fn is_stale<'a>(set: &DaemonSet, nodes: impl IntoIterator<Item = &'a Node>) -> bool {
    let empty = set
        .status
        .as_ref()
        .is_some_and(|status| status.desired_number_scheduled == 0 && status.number_misscheduled == 0);
    let scheduling = Scheduling::from(set);
    is_observed(set) && empty && !nodes.into_iter().any(|node| scheduling.selects(&node.name, &node.labels))
}
