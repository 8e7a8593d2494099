//! From what a decision found to each resource's status and finalizer, the metrics, and `explain`.

mod attention;
mod blockers;
mod components;
mod conditions;
mod explain;
mod history;
mod overview;
mod resource;
mod stall;
mod summary;
mod verdict;
mod write;

pub(crate) use self::explain::explain;
pub(crate) use self::write::Statuses;
