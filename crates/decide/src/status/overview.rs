//! The cluster-wide figures for metrics.

use gpu_driver_placement::Gate;

use crate::drivers::{Counts, Facts};
use crate::report::Overview;

pub(super) fn of_cluster(facts: Facts, counts: &Counts) -> Overview {
    let mut overview = Overview {
        gpu_nodes: counts.gpu_nodes,
        has_discovery_labels: counts.has_discovery_labels,
        configured: facts.config.gate != Gate::Unconfigured,
        has_image_stream: facts.store.openshift.image_stream.is_some(),
        ..Overview::default()
    };
    add_driver_toolkit(facts, &mut overview);
    overview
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
