//! Time as the ledger counts it.

use std::ops::Add;
use std::time::Duration;

/// A moment on a monotonic clock, as the time since any fixed start. The wall clock would not do, since
/// it can jump.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Uptime(pub Duration);

impl Add<Duration> for Uptime {
    type Output = Self;

    fn add(self, later: Duration) -> Self {
        Self(self.0.saturating_add(later))
    }
}
