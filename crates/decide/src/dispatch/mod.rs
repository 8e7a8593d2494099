//! Which of a decision's writes are sent now, and what has become of earlier ones.
//!
//! The caller does the sending and reads the clock, so the model checker runs this very code.

mod failures;
mod fences;
mod ledger;
#[cfg(test)]
mod tests;
mod uptime;

pub use self::failures::WriteError;
pub use self::ledger::{Dispatch, Ledger};
pub use self::uptime::Uptime;
