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
    let words: Vec<_> = text.split_whitespace().collect();
    let splits_number =
        |pair: &[&str]| !pair[0].ends_with(char::is_alphabetic) && !pair[1].starts_with(char::is_alphabetic);
    if words.windows(2).any(splits_number) {
        return None;
    }
    let with_unit = words.concat() + if text.contains(char::is_alphabetic) { "" } else { "s" };
    with_unit.parse::<kube::core::Duration>().ok().filter(|it| !it.is_negative()).map(Into::into)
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
