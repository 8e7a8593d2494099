//! Parsing booleans and durations: every spelling that NVIDIA's manager accepts, and common near misses.

use std::time::Duration;

/// A variable that is set but empty is false, whatever its default.
pub(super) fn boolean(text: &str) -> Option<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "t" | "true" => Some(true),
        "" | "0" | "f" | "false" => Some(false),
        _ => None,
    }
}

/// Seconds, or numbers with units as in Go: `1m30s`, `1.5h`.
pub(super) fn duration(text: &str) -> Option<Duration> {
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let text = text.trim();
    let mut rest = text.strip_prefix('+').unwrap_or(text);
    if rest.chars().all(is_numeric) {
        return Duration::try_from_secs_f64(rest.parse().ok()?).ok();
    }
    let mut total = Duration::ZERO;
    while !rest.is_empty() {
        let (number, tail) = rest.split_at(rest.find(|c| !is_numeric(c))?);
        let (unit, tail) = tail.split_at(tail.find(is_numeric).unwrap_or(tail.len()));
        let seconds = match unit.trim() {
            "ns" => 1e-9,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1e-6,
            "ms" => 1e-3,
            "s" => 1.0,
            "m" => 60.0,
            "h" => 3600.0,
            _ => return None,
        };
        total =
            total.checked_add(Duration::try_from_secs_f64(number.parse::<f64>().ok()? * seconds).ok()?)?;
        rest = tail;
    }
    Some(total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn booleans() {
        for text in ["1", "t", "T", "true", "True", "TRUE", " true\n"] {
            assert_eq!(boolean(text), Some(true), "{text:?}");
        }
        for text in ["0", "f", "F", "false", "False", "FALSE", "", " "] {
            assert_eq!(boolean(text), Some(false), "{text:?}");
        }
        for text in ["yes", "2", "tru e"] {
            assert_eq!(boolean(text), None, "{text:?}");
        }
    }

    #[test]
    fn durations() {
        let in_milliseconds = [
            ("0", 0),
            ("0s", 0),
            ("300", 300_000),
            (" 5m ", 300_000),
            ("5 m", 300_000),
            ("1m30s", 90_000),
            ("1m 30s", 90_000),
            ("+1.5h", 5_400_000),
            (".5s", 500),
            ("2ms1000us1000µs1000000ns", 5),
        ];
        for (text, expected) in in_milliseconds {
            assert_eq!(duration(text), Some(Duration::from_millis(expected)), "{text:?}");
        }
        for text in ["-1s", "s", "+", "1m30", "1 30", "5d", "1.2.3s", "1e3", "inf", "99999999999999999999h"] {
            assert_eq!(duration(text), None, "{text:?}");
        }
    }
}
