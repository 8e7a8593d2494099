//! Which nodes a pod may go to.

use gpu_driver_api::keys;
use k8s_openapi::api::core::v1::{
    NodeAffinity, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PodAffinityTerm, PodSpec,
    Toleration,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use crate::lists::{non_empty, strings};

pub(crate) fn requirement(key: &str, operator: &str, values: &[&str]) -> NodeSelectorRequirement {
    NodeSelectorRequirement { key: key.into(), operator: operator.into(), values: non_empty(strings(values)) }
}

/// A term with one requirement of a node's labels.
pub(crate) fn term(key: &str, operator: &str, values: &[&str]) -> NodeSelectorTerm {
    NodeSelectorTerm { match_expressions: Some(vec![requirement(key, operator, values)]), match_fields: None }
}

/// The terms of a pod's required affinity. Without one, it has a term that requires nothing yet.
pub(crate) fn required_terms(spec: &PodSpec) -> Vec<NodeSelectorTerm> {
    let required = spec.affinity.as_ref().and_then(|affinity| {
        affinity.node_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.clone()
    });
    required.map_or_else(|| vec![NodeSelectorTerm::default()], |required| required.node_selector_terms)
}

/// The same terms, each with these further requirements.
pub(crate) fn narrowed(
    mut terms: Vec<NodeSelectorTerm>,
    more: &[NodeSelectorRequirement],
) -> Vec<NodeSelectorTerm> {
    for term in &mut terms {
        term.match_expressions.get_or_insert_default().extend_from_slice(more);
    }
    terms
}

/// Keeps a pod to the nodes that match one of `terms`, if there are any, in place of its node affinity.
pub(crate) fn require(spec: &mut PodSpec, terms: Vec<NodeSelectorTerm>) {
    spec.affinity.get_or_insert_default().node_affinity =
        non_empty(terms).map(|node_selector_terms| NodeAffinity {
            required_during_scheduling_ignored_during_execution: Some(NodeSelector { node_selector_terms }),
            ..NodeAffinity::default()
        });
}

/// For a pod's anti-affinity: being on one node with these pods.
pub(crate) fn beside(pods: LabelSelector) -> PodAffinityTerm {
    PodAffinityTerm {
        label_selector: Some(pods),
        topology_key: keys::HOSTNAME.into(),
        ..PodAffinityTerm::default()
    }
}

pub(crate) fn toleration(key: &str, effect: Option<&str>) -> Toleration {
    Toleration {
        key: Some(key.into()),
        operator: Some("Exists".into()),
        effect: effect.map(Into::into),
        ..Toleration::default()
    }
}

pub(crate) fn gpu_toleration() -> Toleration {
    toleration("nvidia.com/gpu", Some("NoSchedule"))
}
