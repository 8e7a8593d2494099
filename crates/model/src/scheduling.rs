use std::collections::BTreeMap;

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{NodeAffinity, NodeSelectorTerm, PodSpec, Taint, Toleration};

use crate::{Labels, Node, Requirement, Selector, SelectorError};

/// Taints that the DaemonSet controller tolerates for every pod, with their effects.
const ALWAYS_TOLERATED: &[(&str, &str)] = &[
    ("node.kubernetes.io/not-ready", "NoExecute"),
    ("node.kubernetes.io/unreachable", "NoExecute"),
    ("node.kubernetes.io/disk-pressure", "NoSchedule"),
    ("node.kubernetes.io/memory-pressure", "NoSchedule"),
    ("node.kubernetes.io/pid-pressure", "NoSchedule"),
    ("node.kubernetes.io/unschedulable", "NoSchedule"),
];

/// Where a DaemonSet puts its pods: a node selector, required affinity and tolerations.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scheduling {
    selector: Selector,
    /// The terms of the required node affinity. If there are any, one of them must match.
    terms: Vec<Term>,
    tolerations: Vec<Toleration>,
    host_network: bool,
}

#[derive(Clone, Debug, PartialEq)]
struct Term {
    labels: Selector,
    /// Requirements on the node's name: `true` for `In` and `false` for `NotIn`, with the names.
    name: Vec<(bool, Vec<String>)>,
}

impl Term {
    fn new(term: &NodeSelectorTerm) -> Result<Self, SelectorError> {
        let mut labels = term
            .match_expressions
            .iter()
            .flatten()
            .map(Requirement::try_from)
            .collect::<Result<Vec<_>, _>>()?;
        let name = term.match_fields.iter().flatten().map(|field| {
            match (field.key.as_str(), field.operator.as_str()) {
                ("metadata.name", operator @ ("In" | "NotIn")) => {
                    Ok((operator == "In", field.values.clone().unwrap_or_default()))
                }
                (key, operator) => Err(SelectorError::Requirement(format!("{key} {operator}"))),
            }
        });
        let name = name.collect::<Result<Vec<_>, _>>()?;
        if labels.is_empty() && name.is_empty() {
            // Kubernetes reads an empty term as "no node".
            labels.push(Requirement::never());
        }
        Ok(Self { labels: labels.into_iter().collect(), name })
    }
}

impl Scheduling {
    /// The nodes that a selector and the required terms of an affinity choose.
    pub fn new(
        selector: Option<&BTreeMap<String, String>>,
        affinity: Option<&NodeAffinity>,
    ) -> Result<Self, SelectorError> {
        let required = affinity
            .and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref());
        let terms = match required.map(|required| required.node_selector_terms.as_slice()) {
            None => Vec::new(),
            // One term must match, so an empty list selects no node, just as an empty term does.
            Some([]) => vec![Term::new(&NodeSelectorTerm::default())?],
            Some(terms) => terms.iter().map(Term::new).collect::<Result<_, _>>()?,
        };
        Ok(Self {
            selector: selector
                .into_iter()
                .flatten()
                .map(|(key, value)| Requirement::equal(key, value))
                .collect::<Result<_, _>>()?,
            terms,
            ..Self::default()
        })
    }

    /// The plain node selector.
    pub fn selector(&self) -> &Selector {
        &self.selector
    }

    /// Every label that the selector or the affinity tests.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        let selectors = std::iter::once(&self.selector).chain(self.terms.iter().map(|term| &term.labels));
        selectors.flat_map(Selector::requirements).map(Requirement::key)
    }

    /// Whether the selector and the affinity choose a node with this name and these labels.
    pub fn selects(&self, name: &str, labels: &Labels) -> bool {
        self.selects_by(name, |requirement| requirement.accepts(labels.get(requirement.key())))
    }

    /// As [`Self::selects`], but `holds` says whether the node meets each requirement on a label.
    pub fn selects_by(&self, name: &str, holds: impl Fn(&Requirement) -> bool) -> bool {
        let all = |selector: &Selector| selector.requirements().iter().all(&holds);
        let named = |term: &Term| {
            term.name.iter().all(|(wanted, names)| names.iter().any(|other| other == name) == *wanted)
        };
        all(&self.selector)
            && (self.terms.is_empty() || self.terms.iter().any(|term| all(&term.labels) && named(term)))
    }

    /// A taint that keeps a new pod off `node`.
    pub fn untolerated<'a>(&self, node: &'a Node) -> Option<&'a Taint> {
        node.taints.iter().find(|taint| taint.effect != "PreferNoSchedule" && !self.tolerates(taint))
    }

    /// A taint as `kubectl taint` spells it.
    pub fn show(taint: &Taint) -> String {
        match taint.value.as_deref() {
            None | Some("") => format!("{}:{}", taint.key, taint.effect),
            Some(value) => format!("{}={value}:{}", taint.key, taint.effect),
        }
    }

    /// Whether this toleration is for this taint.
    pub fn covers(toleration: &Toleration, taint: &Taint) -> bool {
        let unset_or = |field: &Option<String>, value: &str| {
            field.as_deref().is_none_or(|field| field.is_empty() || field == value)
        };
        let same_value =
            toleration.value.as_deref().unwrap_or_default() == taint.value.as_deref().unwrap_or_default();
        unset_or(&toleration.key, &taint.key)
            && unset_or(&toleration.effect, &taint.effect)
            && (toleration.operator.as_deref() == Some("Exists") || same_value)
    }

    fn tolerates(&self, taint: &Taint) -> bool {
        ALWAYS_TOLERATED.contains(&(&taint.key, &taint.effect))
            || (self.host_network && taint.key == "node.kubernetes.io/network-unavailable")
            || self.tolerations.iter().any(|toleration| Self::covers(toleration, taint))
    }
}

impl From<&PodSpec> for Scheduling {
    fn from(spec: &PodSpec) -> Self {
        let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
        let nowhere = |_| Self { selector: [Requirement::never()].into_iter().collect(), ..Self::default() };
        Self {
            tolerations: spec.tolerations.clone().unwrap_or_default(),
            host_network: spec.host_network == Some(true),
            ..Self::new(spec.node_selector.as_ref(), affinity).unwrap_or_else(nowhere)
        }
    }
}

impl From<&DaemonSet> for Scheduling {
    fn from(set: &DaemonSet) -> Self {
        pod_spec(set).map(Self::from).unwrap_or_default()
    }
}

/// The spec of a DaemonSet's pods.
pub fn pod_spec(set: &DaemonSet) -> Option<&PodSpec> {
    set.spec.as_ref()?.template.spec.as_ref()
}
