//! Summaries of samples.

use std::time::Duration;

/// The nearest-rank percentile, in milliseconds. Without samples it is NaN, which meets no target.
pub(super) fn percentile_ms(samples: &[Duration], percent: usize) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort();
    let rank = (sorted.len() * percent).div_ceil(100);
    sorted.get(rank.saturating_sub(1)).map_or(f64::NAN, |sample| sample.as_secs_f64() * 1000.0)
}

/// The most spans that were open at one moment. One without an end is still open.
pub(super) fn most_at_once<T: Ord>(spans: impl IntoIterator<Item = (T, Option<T>)>) -> usize {
    let mut edges = Vec::new();
    for (start, end) in spans {
        edges.push((start, 1));
        edges.extend(end.map(|end| (end, -1)));
    }
    edges.sort();
    let levels = edges.iter().scan(0_isize, |open, (_, step)| {
        *open += step;
        Some(*open)
    });
    levels.max().unwrap_or(0).unsigned_abs()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_samples() {
        let samples: Vec<_> = (1..=100).rev().map(Duration::from_secs).collect();
        assert_eq!([50, 99, 100].map(|percent| percentile_ms(&samples, percent)), [50e3, 99e3, 100e3]);
        assert!(percentile_ms(&[], 50).is_nan());
    }

    #[test]
    fn spans_that_only_touch_do_not_overlap() {
        assert_eq!(most_at_once([(0, Some(1)), (1, Some(2))]), 1);
        assert_eq!(most_at_once([(0, None), (1, Some(3)), (2, Some(4)), (5, None)]), 3);
    }
}
