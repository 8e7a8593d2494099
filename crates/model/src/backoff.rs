//! How long to pause between attempts.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

/// Enough doublings to take any first pause to any longest one.
const MOST_DOUBLINGS: u32 = 40;

/// Pauses that double with each failure. Each is shortened by up to half at random, so that clients
/// which failed together do not retry together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
}

impl Backoff {
    /// The first pause is at most `first`, and none is above `longest`.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest }
    }

    /// The pause after this many failures in a row, counted from one. The same `seed` gives the same pause.
    pub fn pause(self, failures: u32, seed: u64) -> Duration {
        // The library adds its jitter on top, up to as much again.
        let mut pauses = ExponentialBuilder::new()
            .with_min_delay(self.first / 2)
            .with_max_delay(self.longest / 2)
            .without_max_times()
            .with_jitter()
            .with_jitter_seed(seed)
            .build();
        let doublings = failures.saturating_sub(1).min(MOST_DOUBLINGS);
        pauses.nth(doublings as usize).unwrap_or(self.longest).min(self.longest)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn pauses_double_up_to_the_longest_and_differ_by_seed() {
        let backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(10));
        for (failures, most_millis) in [(1, 1000), (2, 2000), (4, 8000), (5, 10_000), (u32::MAX, 10_000)] {
            let pauses: BTreeSet<_> = (0..50).map(|seed| backoff.pause(failures, seed).as_millis()).collect();
            assert!(pauses.iter().all(|pause| (most_millis / 2..=most_millis).contains(pause)), "{pauses:?}");
            assert!(pauses.len() > 25, "{pauses:?}");
        }
    }
}
