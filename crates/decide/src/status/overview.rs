//! The cluster-wide figures for metrics.

use std::sync::Arc;

use gpu_driver_placement::Gate;

use crate::components::StackOutcome;
use crate::drivers::{AssessedNode, Facts, InCluster};
use crate::report::{ComponentReport, GpuReport, Overview};

/// Brings all but the drivers up to date.
pub(super) fn update(overview: &mut Overview, facts: Facts, stacks: &StackOutcome) {
    *overview = Overview {
        gpu_nodes: facts.counts.cluster.amount((), InCluster::HasGpu),
        has_discovery_labels: facts.counts.cluster.has((), InCluster::HasDiscoveryLabels),
        configured: facts.config.gate != Gate::Unconfigured,
        has_image_stream: facts.store.openshift.image_stream.is_some(),
        components: components(stacks),
        drivers: std::mem::take(&mut overview.drivers),
        gpus: overview.gpus.clone(),
        ..Overview::default()
    };
    update_gpus(&mut overview.gpus, facts);
    add_driver_toolkit(facts, overview);
}

fn components(outcome: &StackOutcome) -> Vec<ComponentReport> {
    let all = outcome.stacks.components.iter().zip(&outcome.progress);
    all.map(|(component, progress)| ComponentReport {
        resource: outcome.stacks.resources[component.resource].id.clone(),
        name: component.name,
        desired: progress.desired,
        ready: progress.ready,
        updated: progress.updated,
        is_failing: component.fault.is_some()
            || progress.fault.is_some()
            || component.unready_deployment.is_some()
            || progress.is_failing,
    })
    .collect()
}

/// Whoever serves metrics shares the report, which is copied only when a count changes.
fn update_gpus(report: &mut Arc<GpuReport>, facts: Facts) {
    if report.drivers.len() != facts.catalog.drivers.len() {
        Arc::make_mut(report).drivers =
            facts.catalog.drivers.iter().map(|driver| driver.id.clone()).collect();
    }
    for name in facts.changed {
        let offered = facts.node(name).and_then(|AssessedNode { assessment, .. }| {
            // A node that is being upgraded is meant to offer none for a while.
            let counts = !assessment.standing.is_admitted() || assessment.standing.is_failed();
            (assessment.has_gpu && counts)
                .then_some((assessment.upgraded_by.map(usize::from), assessment.gpus))
        });
        if report.nodes.get(name) != offered.as_ref() {
            let nodes = &mut Arc::make_mut(report).nodes;
            nodes.remove(name);
            nodes.extend(offered.map(|offered| (name.clone(), offered)));
        }
    }
}

/// Whether OpenShift's Driver Toolkit is used, and has an image for every node.
fn add_driver_toolkit(facts: Facts, overview: &mut Overview) {
    let site = &facts.store.site;
    let Some(openshift) = &site.openshift else { return };
    for (index, driver) in facts.catalog.drivers.iter_enumerated() {
        let recipe = driver.description.as_ref().map(|description| &description.recipe);
        let Some(recipe) = recipe.filter(|recipe| recipe.wants_toolkit(site)) else { continue };
        overview.toolkit = Some(recipe.uses_toolkit(site));
        for daemon_set in facts.catalog.daemon_sets_of(index).filter(|_| recipe.uses_toolkit(site)) {
            match &daemon_set.record.pool.rhcos {
                None => overview.rhcos_label_missing = true,
                Some(build) => overview.rhcos_image_missing |= !openshift.toolkit_images.contains_key(build),
            }
        }
    }
}
