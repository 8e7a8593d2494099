//! What a person has asked of a rollout by annotation: pause it, expedite it, abort it, or take a node next.
//!
//! A value is a few words, in any order: which rollout is meant (its ID, its version, or `true` for the present
//! one), and for how long (a duration or a time). `true` and a duration depend on when they were first seen, so
//! that is recorded in the rollout, as a [`Request`].

use gpu_driver_api::{Request, Rollout};
use jiff::{Span, SpanRelativeTo, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

/// A value is quoted in status, and stored there.
const LONGEST_VALUE: usize = 200;

/// The value of one annotation, understood.
#[derive(Clone, Copy, Default)]
pub(crate) struct Asked<'a> {
    /// The ID or the version of the rollout that is meant. Without one, whichever is the present one.
    pub(crate) rollout: Option<&'a str>,
    pub(crate) until: Option<Timestamp>,
}

/// The value, unless it is empty or `false`.
pub(crate) fn if_set(value: Option<&str>) -> Option<&str> {
    value.map(str::trim).filter(|value| !value.is_empty() && *value != "false")
}

impl<'a> Asked<'a> {
    /// `None` if the value names two rollouts or two ends.
    pub(crate) fn read(value: &'a str, now: Timestamp) -> Option<Self> {
        let mut asked = Self::default();
        for word in value.split_whitespace().filter(|word| *word != "true") {
            let is_repeated = match end(word, now) {
                Some(end) => asked.until.replace(end).is_some(),
                None => asked.rollout.replace(word).is_some(),
            };
            if is_repeated {
                return None;
            }
        }
        (value.len() <= LONGEST_VALUE).then_some(asked)
    }

    /// Whether it can mean the rollout with this ID and version.
    pub(crate) fn means(&self, id: Option<&str>, version: Option<&str>) -> bool {
        self.rollout.is_none() || self.rollout == id || self.rollout == version
    }

    pub(crate) fn record(&self, value: &str, rollout: Option<&Rollout>) -> Request {
        let mut request = Request::default();
        request.value = Some(value.into());
        request.rollout = rollout.and_then(|rollout| rollout.id.clone());
        request.until = self.until.map(Time);
        request
    }
}

/// A time such as `2026-01-01T06:00:00Z`, or the end of a duration such as `90m` or `2d`. In whole seconds, as
/// status keeps it.
fn end(word: &str, now: Timestamp) -> Option<Timestamp> {
    let after_duration = || {
        let duration = word.parse::<Span>().ok()?.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
        now.checked_add(duration).ok().filter(|_| duration.is_positive())
    };
    let end = word.parse().ok().or_else(after_duration)?;
    // RFC 3339, in which status is written, has no years before 0.
    Timestamp::from_second((end.as_second() + i64::from(end.subsec_nanosecond() > 0)).max(0)).ok()
}

/// The start of a value, in quotes.
pub(crate) fn quoted(value: &str) -> String {
    format!("{:?}", value.chars().take(LONGEST_VALUE).collect::<String>())
}
