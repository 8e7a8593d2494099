//! One node: which driver it should have, what it has, and the labels that follow.
//!
//! [`assess`] goes through `others` (does someone else run its driver?), `destination` (where does it
//! belong?), `placing` (how does that compare with what it has?), `moving` (may it leave a DaemonSet now?),
//! `unproven` (does a trial need a pod made?), `maintenance` (whose budget, and which workload?) and `labels`, with `plugin` (may it change to or from DRA now?).

mod assessor;
mod destination;
mod labels;
mod maintenance;
mod moving;
mod others;
mod placing;
mod plugin;
mod result;
mod unproven;
mod version;

use gpu_driver_model::Node;

use self::assessor::Assessor;
pub(crate) use self::result::{AssessedNode, Assessment, PluginTurn, TrialChore};
pub(crate) use self::version::add_version_label;
use super::catalog::Catalog;
use crate::config::Config;
use crate::store::{NodeEntry, Store};

pub(crate) fn assess(
    node: &Node,
    entry: &NodeEntry,
    config: &Config,
    catalog: &Catalog,
    store: &Store,
) -> Assessment {
    let mut assessor = Assessor::new(node, entry, config, catalog, store);
    assessor.choose_owner();
    let driver = assessor.owner().map(|owner| owner.kind);
    let components = config.components(node, assessor.found.has_gpu, driver, || assessor.is_served_by_dra());
    assessor.found.is_due_pod = assessor.is_due_pod(components);
    if assessor.yield_to_other_driver(components) {
        return assessor.finish();
    }
    assessor.choose_destination();
    assessor.found.situation = assessor.place(components);
    assessor.choose_caretaker();
    assessor.compare_workloads();
    assessor.label(components);
    assessor.finish()
}
