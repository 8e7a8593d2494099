//! Creating and deleting the pods that run `validation.tests`, reset GPUs or reboot a node.

use std::sync::LazyLock;

use gpu_driver_api::keys::deploy;
use gpu_driver_api::{Reason, components};
use gpu_driver_render::{TestGpus, TestPods};
use gpu_driver_upgrade::{Need, TestPod, Wait};
use k8s_openapi::api::apps::v1::DaemonSet;

use super::assessment::AssessedNode;
use super::facts::Facts;
use crate::decision::Write;

/// Adds the write for a test's pod to `writes`, and for the claim template that it needs if that is missing.
pub(super) fn create(
    facts: Facts,
    assessed: AssessedNode,
    wanted: &TestPod,
    writes: &mut Vec<Write>,
) -> Option<()> {
    let (pods, node) = (TestPods(model(facts, assessed)?), assessed.node);
    if let Some(remedy) = wanted.remedy {
        let paths = [&*facts.config.host_root, facts.config.driver_dir()];
        let pod = pods.remedy_pod(&wanted.name, node, remedy, &facts.store.site, paths)?;
        writes.push(Write::CreatePod(node.name.clone(), Box::new(pod)));
        return Some(());
    }
    let gpus = match facts.store.dra_version.zip(device_class(assessed)) {
        Some((version, class)) => {
            let template = pods.claim_template(class, version);
            let exists = facts.store.companion(template.kind, &template.name).is_some();
            let write = Write::ApplyCompanion(template);
            if !exists && !writes.contains(&write) {
                writes.push(write);
            }
            TestGpus::Claim(class)
        }
        None => TestGpus::Resources(&node.gpu_resources),
    };
    let seconds = wanted.timeout.map(|timeout| timeout.as_secs());
    let pod = pods.pod(&wanted.name, &node.name, &wanted.test, gpus, seconds)?;
    writes.push(Write::CreatePod(node.name.clone(), Box::new(pod)));
    Some(())
}

/// Why a node without a driver pod must not be emptied for its maintenance.
pub(super) fn hold(facts: Facts, assessed: AssessedNode) -> Option<&'static Wait> {
    static NO_MODEL: LazyLock<Wait> = LazyLock::new(|| {
        let detail =
            "the operator runs neither a driver nor a validator, and so no pod for it; deploy the components";
        Wait::new(Reason::BadRequest, detail)
    });
    let may_need_pod = assessed.assessment.switches_to.is_none();
    (may_need_pod && model(facts, assessed).is_none()).then_some(&NO_MODEL)
}

/// The DaemonSet whose account and owners the pod gets: the driver's, or a validator's.
fn model<'a>(facts: Facts<'a>, assessed: AssessedNode) -> Option<&'a DaemonSet> {
    let of_driver =
        assessed.assessment.destination.daemon_set().map(|index| &*facts.catalog.daemon_sets[index].name);
    let validators = [deploy::OPERATOR_VALIDATOR, deploy::SANDBOX_VALIDATOR, deploy::DRA_VALIDATOR];
    let validators = validators.into_iter().filter_map(|label| components::with_label(label)?.daemon_set);
    of_driver.into_iter().chain(validators).find_map(|name| facts.store.daemon_set(name))
}

/// The class to claim, unless a device plugin offers the node's GPUs. MIG devices may be parts of the whole
/// GPUs beside them, so that both could never be had at once.
fn device_class(assessed: AssessedNode) -> Option<&'static str> {
    let slices = &assessed.entry.slices;
    let is_mig_only =
        slices.iter().all(|it| it.whole_gpus == 0) && slices.iter().any(|it| it.mig_devices > 0);
    let class = if is_mig_only { "mig.nvidia.com" } else { "gpu.nvidia.com" };
    (assessed.node.allocatable_gpus == 0 && !slices.is_empty()).then_some(class)
}

/// Deletes a test pod whose result has been recorded, or is no longer wanted.
pub(super) fn delete_spent(assessed: AssessedNode) -> Option<Write> {
    let assessment = assessed.assessment;
    let driver = assessed.driver_pod().filter(|_| assessment.need() == Need::None);
    let is_of_joining = |name| assessment.joining.as_ref().is_some_and(|it| it.test_pods.contains(name));
    let mut live = assessed.test_pods().filter(|pod| !pod.terminating && !is_of_joining(&pod.name));
    let spent = live.find(|pod| !assessment.standing.keeps_test_pod(pod, driver))?;
    Some(Write::delete_pod(spent))
}
