//! The startup taint. It goes once the node has passed the checks of an upgrade, whoever supplies its driver.

use gpu_driver_api::Reason;
use gpu_driver_api::keys::{self, deploy};
use gpu_driver_model::Node;
use gpu_driver_render::Kind;
use gpu_driver_upgrade::{Fleet, Wait};

use super::node::{LinkState, NodeComponents};
use super::stacks::Stacks;
use crate::drivers::{AssessedNode, Assessment, Catalog, DriverIndex};
use crate::store::{NodeEntry, Store};

/// The components without which a job gets no GPU, or gets one that is about to be partitioned.
const NEEDED: [&str; 6] = [
    deploy::CONTAINER_TOOLKIT,
    deploy::OPERATOR_VALIDATOR,
    deploy::DEVICE_PLUGIN,
    deploy::MIG_MANAGER,
    deploy::DRA_DRIVER,
    deploy::DRA_VALIDATOR,
];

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
    let links = components.links.iter().filter(|link| link.state.is_due());
    let mut needed = links
        .map(|it| (it.state, &stacks.components[it.component]))
        .filter(|(_, it)| NEEDED.iter().any(|label| it.is(label)));
    if let Some((_, component)) = needed.find(|(state, _)| *state != LinkState::Ready) {
        return Some(format!("its {} is not ready", component.name));
    }
    // The MIG manager comes only once feature discovery has looked at the GPUs.
    let layout = node.labels.get(keys::MIG_CONFIG).filter(|layout| !["", "all-disabled"].contains(layout))?;
    let gets_manager = stacks.deployable(deploy::MIG_MANAGER).is_some()
        && [keys::MIG_CAPABLE, deploy::MIG_MANAGER].iter().all(|key| node.labels.get(key) != Some("false"));
    let state = node.labels.get(keys::MIG_CONFIG_STATE).unwrap_or("yet to be applied");
    (gets_manager && state != "success").then(|| format!("its MIG layout {layout} is {state}"))
}

/// What driver-manager found on the host before the last reboot does not count.
fn awaits_driver(AssessedNode { node, assessment, .. }: AssessedNode) -> bool {
    let is_outdated =
        node.annotations.get(keys::PRE_INSTALLED_BOOT_ID).is_some_and(|boot| boot != node.boot_id);
    let has_lost_hosts = node.labels.get(deploy::DRIVER) == Some(deploy::PRE_INSTALLED) && is_outdated;
    (assessment.is_due_pod && !assessment.is_ready() && !assessment.has_other_driver) || has_lost_hosts
}
