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

/// The earliest of the moments that it is given.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Alarm(pub(super) Option<Uptime>);

impl Alarm {
    pub(super) fn set(&mut self, at: Uptime) {
        self.0 = Some(self.0.map_or(at, |earlier| earlier.min(at)));
    }

    /// Whether `at` has come. If not, the alarm is set for it.
    pub(super) fn is_due(&mut self, at: Uptime, now: Uptime) -> bool {
        if now < at {
            self.set(at);
        }
        at <= now
    }
}
