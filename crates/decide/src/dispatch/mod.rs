//! Which of a decision's writes are sent now, and what has become of earlier ones.
//!
//! The caller does the sending and reads the clock, so the model checker runs this very code.
//!
//! | File | Answers |
//! |---|---|
//! | `ledger` | May this write go now? It asks all the others |
//! | `in_flight` | Is there room for it, without starving another driver or namespace? |
//! | `failures` | Has it failed, or have many like it? |
//! | `fights` | Does someone keep undoing it? |
//! | `freshness`, `catch_up` | Is the view that it rests on known to be current? |
//! | `dry_runs` | Will admission let the new driver pod in? |

mod catch_up;
mod dry_runs;
mod error;
mod failures;
mod fights;
mod freshness;
mod in_flight;
mod ledger;
#[cfg(test)]
mod tests;
mod uptime;

pub use self::error::WriteError;
pub use self::freshness::Read;
pub use self::ledger::{Dispatch, Ledger};
pub use self::uptime::Uptime;
