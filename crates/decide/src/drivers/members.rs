//! A driver's nodes, as the state machine in `gpu-driver-upgrade` wants them described.

use gpu_driver_upgrade::{Member, Need, Pull, Wait};

use super::assessment::AssessedNode;
use super::builders::Builders;
use super::facts::Facts;
use super::index::DriverIndex;
use super::new_pods::NewPods;
use super::pre_pull;
use crate::decision::Target;

#[derive(Clone, Copy)]
pub(super) struct Members<'a> {
    pub(super) facts: Facts<'a>,
    pub(super) driver: DriverIndex,
    pub(super) new_pods: &'a NewPods,
    pub(super) builders: &'a Builders,
    /// Whether none of them may start.
    pub(super) is_held: bool,
    /// Why a DaemonSet or a companion that some of them need cannot be created.
    pub(super) cannot_create: Option<&'a Wait>,
}

impl<'a> Members<'a> {
    /// `None` unless the node falls under this driver's policy.
    pub(super) fn get(self, name: &str) -> Option<Member<'a>> {
        let assessed = self.facts.node(name).filter(|it| it.assessment.governed_by() == Some(self.driver))?;
        if assessed.assessment.caretaker.is_some() {
            let mut member = describe(self.facts, assessed);
            (member.hold, member.settling) = (super::test_pods::hold(self.facts, assessed), false);
            return Some(member);
        }
        let mut member = describe(self.facts, assessed);
        member.hold = member.hold.or_else(|| self.new_pods.hold(assessed));
        if let (Pull::NotStarted, Some(builder)) = (member.pull, self.builders.awaited_by(assessed)) {
            member.pull = Pull::AwaitsBuilder(builder);
        }
        if member.settling && self.is_held && keeps_refused_daemon_set(self.facts, assessed) {
            member.settling = false;
        }
        if self.cannot_create.is_some() && assessed.assessment.destination.new_pool().is_some() {
            member.settling = false;
            member.hold = self.cannot_create;
        }
        if lacks_companion_for_new_pod(self.facts, assessed) {
            member.hold = member.hold.or(self.cannot_create);
        }
        // Without its pod selectors and checks, a node that has started cannot tell what to wait for, so it stands still.
        let is_unreadable = self.facts.catalog.drivers[self.driver].has_unreadable_pod_selector;
        // So does one whose GPUs cannot be counted.
        member.settling |=
            (is_unreadable || assessed.assessment.has_unknown_gpus) && member.standing.is_admitted();
        Some(member)
    }
}

/// A DaemonSet that cannot be written stays as it is, so its nodes finish their upgrades against that.
fn keeps_refused_daemon_set(facts: Facts, assessed: AssessedNode) -> bool {
    let assessment = assessed.assessment;
    let Some(index) = assessment.due_daemon_set().filter(|index| assessment.source == Some(*index)) else {
        return false;
    };
    facts.feedback.objects.contains_key(&Target::DaemonSet(facts.catalog.daemon_sets[index].name.clone()))
}

fn lacks_companion_for_new_pod(facts: Facts, assessed: AssessedNode) -> bool {
    let assessment = assessed.assessment;
    let destination = assessment.due_daemon_set().map(|index| &facts.catalog.daemon_sets[index]);
    assessment.need() != Need::None && destination.is_some_and(|daemon_set| daemon_set.lacks_companion)
}

fn describe<'a>(facts: Facts<'a>, assessed: AssessedNode<'a>) -> Member<'a> {
    let AssessedNode { node, entry, assessment } = assessed;
    let destination = assessment.due_daemon_set().map(|index| &facts.catalog.daemon_sets[index]);
    let mut member = assessed.member();
    member.pool = destination.map_or("", |daemon_set| &daemon_set.name);
    (member.pull, member.changes_at) =
        destination.map_or((Pull::Done, None), |it| pre_pull::state(assessed, it, facts.now));
    member.version = &assessment.version;
    member.on_trial = destination.is_some_and(|daemon_set| daemon_set.is_on_trial());
    member.maintenance = Some(assessed.maintenance());
    member.other_work = &assessment.work;
    member.lacks_other_pods = assessment.lacks_component_pods;
    let runs = assessed.driver_pod().and_then(|pod| pod.driver.as_ref()).map(|pod| &pod.workload);
    member.keeps_its_driver = match member.need {
        Need::None => !assessment.work.is_empty(),
        Need::Restart => runs == destination.map(|it| &it.workload),
        _ => false,
    };
    member.hold = assessment.hold.as_deref();
    member.settling = assessment.is_settling(facts.catalog);
    member.passed_fence = &entry.passed_fence;
    member.admitting = facts.feedback.admitting.contains(&node.name);
    member.backing_off = facts.feedback.nodes.get(&node.name).is_some_and(|failure| failure.backing_off);
    member
}
