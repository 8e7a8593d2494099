//! The cluster-wide figures for metrics.

use gpu_driver_placement::Gate;

use crate::components::{LinkState, StackOutcome, Trouble};
use crate::drivers::{AssessedNode, Counts, Driver, Facts};
use crate::report::{ComponentReport, DriverGpus, GpuReport, NodeGpus, Overview};

pub(super) fn of_cluster(facts: Facts, counts: &Counts, stacks: &StackOutcome) -> Overview {
    let mut overview = Overview {
        gpu_nodes: counts.gpu_nodes,
        has_discovery_labels: counts.has_discovery_labels,
        configured: facts.config.gate != Gate::Unconfigured,
        has_image_stream: facts.store.openshift.image_stream.is_some(),
        components: components(facts, stacks),
        gpus: gpus(facts, counts),
        ..Overview::default()
    };
    add_driver_toolkit(facts, &mut overview);
    overview
}

fn components(facts: Facts, outcome: &StackOutcome) -> Vec<ComponentReport> {
    let is_its_own_failure = |trouble: &Trouble| {
        let AssessedNode { node, assessment, .. } = facts.nodes[trouble.node];
        trouble.link.state != LinkState::Ready && !node.not_ready && !assessment.standing.is_admitted()
    };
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
            || progress.troubles.iter().any(is_its_own_failure),
    })
    .collect()
}

fn gpus(facts: Facts, counts: &Counts) -> GpuReport {
    let none_yet =
        |driver: &Driver| DriverGpus { driver: driver.id.clone(), in_service: 0, out_of_service: 0 };
    let mut report = GpuReport {
        drivers: facts.catalog.drivers.iter().map(none_yet).collect(),
        names: String::new(),
        nodes: Vec::with_capacity(counts.gpu_nodes),
    };
    for AssessedNode { node, assessment, .. } in facts.nodes {
        let (standing, offered) = (&assessment.standing, assessment.gpus);
        let (driver, is_in_upgrade) = (assessment.upgraded_by.map(usize::from), standing.is_admitted());
        if let Some(sums) = driver.map(|position| &mut report.drivers[position]) {
            if is_in_upgrade {
                sums.out_of_service += u64::from(standing.gpus_before().unwrap_or(offered));
            } else {
                sums.in_service += u64::from(offered);
            }
        }
        // A node that is being upgraded is meant to offer none for a while.
        if assessment.has_gpu && (!is_in_upgrade || standing.is_failed()) {
            let start = report.names.len();
            report.names.push_str(&node.name);
            report.nodes.push(NodeGpus { name: start..report.names.len(), driver, offered });
        }
    }
    report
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
