//! Whether admission would let a node's next driver pod in, and the pods that are to test it.
//!
//! A decision offers a dry run for each DaemonSet that owes some node a pod. The ledger makes it before such
//! a node is disturbed, and reports a refusal back, which then holds those nodes.

use std::sync::Arc;

use gpu_driver_api::ValidationTest;
use gpu_driver_render::{TestGpus, TestPods, fingerprint};
use gpu_driver_upgrade::Wait;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::PodTemplateSpec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::assessment::AssessedNode;
use super::counts::InPool;
use super::facts::Facts;
use super::index::{DaemonSetIndex, DriverIndex};
use crate::decision::{DryRun, RefusalKind};

/// The DaemonSets of one driver whose pods can be tried.
pub(super) struct NewPods(Vec<NewPod>);

struct NewPod {
    daemon_set: DaemonSetIndex,
    dry_run: DryRun,
    refusal: Option<(RefusalKind, Wait)>,
    /// During a trial, the new pod is created while the old one is still there.
    overlaps: bool,
}

impl NewPods {
    pub(super) fn new(facts: Facts, driver: DriverIndex) -> Self {
        let skips = facts.catalog.drivers[driver].skips_dry_run;
        let all = facts.catalog.daemon_sets_by_driver[driver].iter().copied();
        let owing = all.filter(|index| !skips && facts.counts.daemon_sets.has(*index, InPool::IsOwedPod));
        let tests = facts.catalog.drivers[driver].policy.tests();
        let with_tests = |pod: NewPod| {
            let of_tests: Vec<_> = tests.clone().filter_map(|test| pod.of_test(facts, test)).collect();
            [pod].into_iter().chain(of_tests)
        };
        Self(owing.filter_map(|index| NewPod::new(facts, index)).flat_map(with_tests).collect())
    }

    /// A node that has given up its driver needs another, whether or not that can be tested.
    fn of(&self, assessed: AssessedNode) -> impl Iterator<Item = &NewPod> + use<'_> {
        let (index, has_driver) = (assessed.assessment.owing_daemon_set(), assessed.assessment.is_in_place());
        let can_wait = has_driver && !assessed.assessment.standing.has_given_up_its_driver();
        self.0
            .iter()
            .filter(move |it| Some(it.daemon_set) == index && (it.dry_run.test.is_none() || can_wait))
    }

    /// The templates whose dry runs must pass before this node is disturbed.
    pub(super) fn templates(&self, assessed: AssessedNode) -> Vec<Arc<str>> {
        self.of(assessed).map(|it| it.dry_run.template.clone()).collect()
    }

    /// Why this node cannot get a new pod.
    pub(super) fn hold(&self, assessed: AssessedNode) -> Option<&Wait> {
        self.of(assessed).find_map(|it| it.hold(assessed.driver_pod().is_none()))
    }

    /// Why this node's writes wait although nothing has been refused.
    pub(super) fn unanswered(&self, assessed: AssessedNode) -> Option<&Wait> {
        let mut refusals = self.of(assessed).filter_map(|it| it.refusal.as_ref());
        refusals.find(|(kind, _)| *kind == RefusalKind::Unanswered).map(|(_, wait)| wait)
    }

    /// A refusal that holds some node.
    pub(super) fn refusal(&self) -> Option<Wait> {
        self.0.iter().find_map(|it| it.hold(it.dry_run.pod_is_missing)).cloned()
    }

    pub(super) fn dry_runs(&self) -> impl Iterator<Item = DryRun> {
        self.0.iter().map(|it| it.dry_run.clone())
    }
}

impl NewPod {
    fn hold(&self, pod_is_missing: bool) -> Option<&Wait> {
        let (kind, wait) = self.refusal.as_ref()?;
        match kind {
            RefusalKind::Denied => Some(wait),
            RefusalKind::OnePodTooMany => (pod_is_missing || self.overlaps).then_some(wait),
            RefusalKind::Unanswered => None,
        }
    }

    /// The pod of a test that follows this one, as it would be on the node with the most GPUs.
    fn of_test(&self, facts: Facts, test: &ValidationTest) -> Option<Self> {
        let counts = facts.counts.daemon_sets.of(self.daemon_set);
        let most = counts
            .filter_map(|(what, _)| if let InPool::OwedWithGpus(gpus) = what { Some(*gpus) } else { None })
            .max();
        let amount = most.map(|gpus| gpus.to_string());
        let gpus = amount.iter().map(|amount| ("nvidia.com/gpu", amount.as_str())).collect();
        let pods = TestPods(facts.store.daemon_set(&self.dry_run.daemon_set)?);
        let name = format!("gpu-driver-test-{}-dry-run", test.name.as_ref()?);
        let pod = pods.pod(&name, "dry-run", test, TestGpus::Resources(&gpus), None)?;
        let pod = PodTemplateSpec { metadata: Some(pod.metadata), spec: pod.spec };
        let template: Arc<str> = format!("{}/{}", self.dry_run.template, fingerprint(&pod)).into();
        Some(Self {
            daemon_set: self.daemon_set,
            refusal: facts.feedback.refused_pods.get(&template).cloned(),
            overlaps: true,
            dry_run: DryRun {
                template,
                pod_is_missing: false,
                test: Some(Arc::new(pod)),
                ..self.dry_run.clone()
            },
        })
    }

    /// `None` while the template is about to change, or the pod would be refused for lack of its ServiceAccount.
    fn new(facts: Facts, index: DaemonSetIndex) -> Option<Self> {
        let daemon_set = &facts.catalog.daemon_sets[index];
        if daemon_set.replacement.is_some() || daemon_set.lacks_companion {
            return None;
        }
        let pod_is_missing = facts.counts.daemon_sets.has(index, InPool::LacksOwedPod);
        let dry_run = DryRun { pod_is_missing, ..DryRun::of(facts.store.daemon_set(&daemon_set.name)?) };
        Some(Self {
            daemon_set: index,
            refusal: facts.feedback.refused_pods.get(&dry_run.template).cloned(),
            overlaps: daemon_set.is_on_trial(),
            dry_run,
        })
    }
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
