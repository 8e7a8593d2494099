//! Whether a node's components work: for its return from maintenance, and for its startup taint. That goes once the
//! node has passed the checks of an upgrade, whoever supplies its driver.

use gpu_driver_api::Reason;
use gpu_driver_api::keys::{self, deploy};
use gpu_driver_model::Node;
use gpu_driver_render::Kind;
use gpu_driver_upgrade::{Fleet, Wait};

use super::layout;
use super::node::{LinkState, NodeComponents};
use super::stacks::Stacks;
use crate::drivers::{AssessedNode, Assessment, Catalog, DriverIndex};
use crate::store::{NodeEntry, Store};

/// The components without which a job gets no GPU, or gets one that is about to be partitioned.
const NEEDED: [&str; 12] = [
    deploy::CONTAINER_TOOLKIT,
    deploy::OPERATOR_VALIDATOR,
    deploy::DEVICE_PLUGIN,
    deploy::MIG_MANAGER,
    deploy::DRA_DRIVER,
    deploy::DRA_VALIDATOR,
    deploy::CC_MANAGER,
    deploy::VFIO_MANAGER,
    deploy::VGPU_DEVICE_MANAGER,
    deploy::SANDBOX_VALIDATOR,
    deploy::SANDBOX_DEVICE_PLUGIN,
    deploy::KATA_SANDBOX_DEVICE_PLUGIN,
];

/// Notes in `assessment` which component a node that is out of service, or sick, still waits for.
pub(crate) fn note_unready(
    node: &Node,
    components: &NodeComponents,
    stacks: &Stacks,
    assessment: &mut Assessment,
) {
    if !assessment.standing.is_in_maintenance() && node.sickness.is_none() {
        return;
    }
    let gets_labels = assessment.awaited_components.is_some()
        || assessment.patch.iter().any(|patch| NEEDED.iter().any(|label| patch.changes_label(label)));
    let has_manager =
        components.links.iter().any(|it| stacks.components[it.component].is(deploy::MIG_MANAGER));
    let layout = node.annotations.get(keys::MIG_GRANTED).filter(|layout| has_manager && !layout.is_empty());
    let unapplied = layout.filter(|_| !node.labels.contains(keys::MIG_CONFIG_STATE));
    let unready = gets_labels
        .then(|| "it is being set up".into())
        .or_else(|| unready_component(components, stacks))
        .or_else(|| Some(format!("its MIG layout {} is yet to be applied", unapplied?)));
    assessment.unready = unready.map(Into::into);
}

fn unready_component(components: &NodeComponents, stacks: &Stacks) -> Option<String> {
    let unready =
        components.links.iter().filter(|link| link.state.is_due() && link.state != LinkState::Ready);
    let mut needed = unready.map(|link| &stacks.components[link.component]);
    needed
        .find(|it| NEEDED.iter().any(|label| it.is(label)))
        .map(|it| format!("its {} is not ready", it.name))
}

/// Plans the taint's removal in `assessment`, or notes what the node waits for.
pub(crate) fn check_joining(
    node: &Node,
    entry: &NodeEntry,
    components: &NodeComponents,
    stacks: &Stacks,
    catalog: &Catalog,
    store: &Store,
    assessment: &mut Assessment,
) {
    if !assessment.has_gpu || !catalog.startup_taints.iter().any(|key| node.has_taint(key)) {
        return;
    }
    let Some((key, driver)) =
        taint_and_driver(assessment, catalog, store).filter(|(key, _)| node.has_taint(key))
    else {
        return;
    };
    assessment.depends_on_other_pods = true;
    let assessed = AssessedNode { node, entry, assessment };
    let mut member = assessed.member();
    member.pool = assessment.destination.daemon_set().map_or("", |index| &catalog.daemon_sets[index].name);
    let plugins: Vec<_> = store.outlines.plugins.iter().collect();
    let mut fleet = Fleet::default();
    (fleet.daemon_sets, fleet.plugins) = (&store.outlines.all, &plugins);

    let unmet =
        unready_part(assessed, components, stacks).map(|detail| Wait::new(Reason::Validating, detail));
    match catalog.drivers[driver].policy.check_joining(&fleet, &member, assessment.unknown_gpus().or(unmet)) {
        Some(mut joining) => {
            joining.wait.detail = format!("it keeps the taint {key} for now: {}", joining.wait.detail);
            (assessment.joining, assessment.joins_under) = (Some(Box::new(joining)), Some(driver));
        }
        None => assessment.patch.get_or_insert_default().taint(node, key, None),
    }
}

/// The node's driver or, if it has none of ours, the ClusterPolicy's that is turned off.
fn taint_and_driver<'a>(
    assessment: &Assessment,
    catalog: &'a Catalog,
    store: &'a Store,
) -> Option<(&'a str, DriverIndex)> {
    if let Some(owner) = assessment.owner {
        return Some((catalog.drivers[owner].description.as_ref()?.startup_taint.as_ref()?, owner));
    }
    let mut retired =
        catalog.drivers.iter_enumerated().filter(|(_, it)| it.kind == Kind::PolicyDriver && it.is_retired());
    retired.find_map(|(index, driver)| {
        let spec = store.policies.get(&driver.id.name)?.object.spec.driver.as_ref()?;
        Some((spec.startup_taint.as_deref().filter(|_| spec.enabled == Some(false))?, index))
    })
}

fn unready_part(assessed: AssessedNode, components: &NodeComponents, stacks: &Stacks) -> Option<String> {
    let (node, assessment) = (assessed.node, assessed.assessment);
    if awaits_driver(assessed) {
        return Some("it has no ready driver".into());
    }
    // Its deploy labels, and with them its components, may be still to come.
    if assessment.patch.is_some()
        || assessment.awaited_components.is_some()
        || assessment.standing.is_admitted()
    {
        return Some("it is being set up".into());
    }
    unready_component(components, stacks).or_else(|| {
        stacks.deployable(deploy::MIG_MANAGER)?;
        let state = node.labels.get(keys::MIG_CONFIG_STATE).unwrap_or("yet to be applied");
        Some(format!("its MIG layout {} is {state}", layout::awaited_before_jobs(&node.labels)?))
    })
}

/// What driver-manager found on the host before the last reboot does not count.
fn awaits_driver(AssessedNode { node, assessment, .. }: AssessedNode) -> bool {
    let is_outdated =
        node.annotations.get(keys::PRE_INSTALLED_BOOT_ID).is_some_and(|boot| boot != node.boot_id);
    let has_lost_hosts = node.labels.get(deploy::DRIVER) == Some(deploy::PRE_INSTALLED) && is_outdated;
    (assessment.is_due_pod && !assessment.is_ready() && !assessment.has_other_driver) || has_lost_hosts
}
