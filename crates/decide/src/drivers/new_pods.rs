//! Whether admission would let a node's next driver pod in.
//!
//! A decision offers a dry run for each DaemonSet that owes some node a pod. The ledger makes it before such
//! a node is disturbed, and reports a refusal back, which then holds those nodes.

use std::sync::Arc;

use gpu_driver_api::Reason;
use gpu_driver_upgrade::{Hold, Need};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::PodTemplateSpec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::assessment::AssessedNode;
use super::facts::Facts;
use super::index::{DaemonSetIndex, DriverIndex};
use crate::decision::{DryRun, RefusalKind};

/// The DaemonSets of one driver whose pods can be tried.
pub(super) struct NewPods(Vec<NewPod>);

struct NewPod {
    daemon_set: DaemonSetIndex,
    dry_run: DryRun,
    refusal: Option<Hold>,
    refusal_kind: Option<RefusalKind>,
    /// During a trial, the new pod is created while the old one is still there.
    overlaps: bool,
}

impl NewPods {
    pub(super) fn new(facts: Facts, driver: DriverIndex, nodes: &[AssessedNode]) -> Self {
        let mut all = Self(Vec::new());
        if facts.catalog.drivers[driver].skips_dry_run {
            return all;
        }
        for &assessed in nodes {
            let Some(index) = owing_daemon_set(assessed) else { continue };
            let position = all.0.iter().position(|it| it.daemon_set == index).or_else(|| {
                all.0.push(NewPod::new(facts, index)?);
                Some(all.0.len() - 1)
            });
            if let Some(position) = position.filter(|_| assessed.driver_pod().is_none()) {
                all.0[position].dry_run.pod_is_missing = true;
            }
        }
        all
    }

    fn of(&self, assessed: AssessedNode) -> Option<&NewPod> {
        let mut all = self.0.iter().peekable();
        all.peek()?;
        let index = owing_daemon_set(assessed)?;
        all.find(|it| it.daemon_set == index)
    }

    /// The template whose dry run must pass before this node is disturbed.
    pub(super) fn template(&self, assessed: AssessedNode) -> Option<Arc<str>> {
        Some(self.of(assessed)?.dry_run.template.clone())
    }

    /// Why this node cannot get a new pod.
    pub(super) fn hold(&self, assessed: AssessedNode) -> Option<&Hold> {
        self.of(assessed)?.hold(assessed.driver_pod().is_none())
    }

    /// Why this node's writes wait although nothing has been refused.
    pub(super) fn unanswered(&self, assessed: AssessedNode) -> Option<&Hold> {
        let new_pod = self.of(assessed).filter(|it| it.refusal_kind == Some(RefusalKind::Unanswered))?;
        new_pod.refusal.as_ref()
    }

    /// A refusal that holds some node.
    pub(super) fn refusal(&self) -> Option<Hold> {
        self.0.iter().find_map(|it| it.hold(it.dry_run.pod_is_missing)).cloned()
    }

    pub(super) fn dry_runs(&self) -> impl Iterator<Item = DryRun> {
        self.0.iter().map(|it| it.dry_run.clone())
    }
}

impl NewPod {
    fn hold(&self, pod_is_missing: bool) -> Option<&Hold> {
        match self.refusal_kind? {
            RefusalKind::Denied => self.refusal.as_ref(),
            RefusalKind::OnePodTooMany => self.refusal.as_ref().filter(|_| pod_is_missing || self.overlaps),
            RefusalKind::Unanswered => None,
        }
    }

    /// `None` while the template is about to change, or the pod would be refused for lack of its ServiceAccount.
    fn new(facts: Facts, index: DaemonSetIndex) -> Option<Self> {
        let daemon_set = &facts.catalog.daemon_sets[index];
        if daemon_set.replacement.is_some() || daemon_set.lacks_companion {
            return None;
        }
        let dry_run = DryRun::of(facts.store.daemon_set(&daemon_set.name)?);
        let refusal = facts.feedback.refused_pods.get(&dry_run.template);
        Some(Self {
            daemon_set: index,
            refusal: refusal.map(|refusal| Hold::new(Reason::PodRefused, &*refusal.message)),
            refusal_kind: refusal.map(|refusal| refusal.kind),
            overlaps: daemon_set.is_on_trial(),
            dry_run,
        })
    }
}

/// The DaemonSet that is to give this node a pod in place of the one that it has, or that it lacks.
fn owing_daemon_set(assessed: AssessedNode) -> Option<DaemonSetIndex> {
    let assessment = assessed.assessment;
    let needs_pod = assessment.need() != Need::None || !assessment.is_in_place();
    assessment.due_daemon_set().filter(|_| needs_pod && assessment.hold.is_none())
}

/// A pod like those that the DaemonSet controller would create. Policies often go by a pod's owner.
pub(crate) fn dry_run_pod(daemon_set: &DaemonSet) -> Option<PodTemplateSpec> {
    let name = daemon_set.metadata.name.clone()?;
    let mut pod = daemon_set.spec.as_ref()?.template.clone();
    let metadata = pod.metadata.get_or_insert_default();
    // A fixed name, so that a refusal which quotes it reads the same each time.
    metadata.name = Some(format!("{name}-dry-run"));
    metadata.generate_name = Some(format!("{name}-"));
    metadata.owner_references = Some(vec![OwnerReference {
        api_version: "apps/v1".into(),
        kind: "DaemonSet".into(),
        name,
        uid: daemon_set.metadata.uid.clone()?,
        controller: Some(true),
        block_owner_deletion: None,
    }]);
    Some(pod)
}
