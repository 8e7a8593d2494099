//! Drivers: from resources to each node's owner, pool and upgrade.
//!
//! The `catalog` follows from the resources, and a node's `assessment` from that and the node. `counts` adds those up, and
//! `state` has the drivers that have changed write their DaemonSets and advance their upgrades.

pub(crate) mod anchors;
mod asked;
mod assessment;
mod builder_pods;
mod builders;
mod catalog;
mod counts;
mod daemon_set;
mod driver;
mod facts;
mod former;
mod identity;
mod index;
mod members;
mod memory;
mod new_pods;
mod ownership;
mod pools;
mod pre_pull;
mod reasons;
mod rollback;
mod selection;
pub(crate) mod sharing;
mod state;
mod test_pods;
mod trial;
mod upgrades;
mod upkeep;
mod waits;

pub(crate) use self::assessment::{AssessedNode, Assessment, PluginTurn, assess};
pub(crate) use self::catalog::Catalog;
pub(crate) use self::counts::{Counts, InCluster, InPool, OfDriver};
pub(crate) use self::driver::{Driver, Source};
pub(crate) use self::facts::{Assessments, Facts};
pub(crate) use self::index::{DaemonSetIndex, DriverIndex, PerDriver};
pub(crate) use self::memory::remembers_hold_on_components;
pub(crate) use self::new_pods::dry_run_pod;
pub(crate) use self::state::Drivers;
pub(crate) use self::upgrades::Upgrade;
