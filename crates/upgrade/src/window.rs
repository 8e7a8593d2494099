//! Weekly maintenance windows.

use gpu_driver_api::FieldError;
use jiff::civil::{Date, Time, Weekday};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

const DAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

#[derive(Clone, Debug)]
pub(crate) struct Window {
    days: Vec<Weekday>,
    start: Time,
    end: Time,
    zone: TimeZone,
}

/// Whether nodes may start now, and when that changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Opening {
    Open { until: Option<Timestamp> },
    Closed { next: Option<Timestamp> },
}

impl Window {
    pub(crate) fn read(given: &gpu_driver_api::Window) -> Result<Self, FieldError> {
        let zone = match given.time_zone.as_deref().map(str::trim) {
            None | Some("") => TimeZone::UTC,
            Some(name) => TimeZone::get(name).ok().filter(|zone| !zone.is_unknown()).ok_or_else(|| {
                FieldError::new(
                    "timeZone",
                    format!("{name:?} is not a time zone; use an IANA name such as Europe/Berlin"),
                )
            })?,
        };
        Ok(Self {
            days: given.days.iter().flatten().map(|day| weekday(day)).collect::<Result<_, _>>()?,
            start: time("start", given.start.as_deref())?,
            end: time(
                "end",
                given.end.as_deref().map(|end| if end.trim() == "24:00" { "00:00" } else { end }),
            )?,
            zone,
        })
    }

    /// When the window opens and closes, if it opens on `date`. A time that daylight saving skips is moved
    /// forward by the length of the gap.
    fn on(&self, date: Date) -> Option<(Timestamp, Timestamp)> {
        if !self.days.is_empty() && !self.days.contains(&date.weekday()) {
            return None;
        }
        let last_day = if self.end > self.start { date } else { date.tomorrow().ok()? };
        let instant = |date: Date, time| self.zone.to_timestamp(date.to_datetime(time)).ok();
        Some((instant(date, self.start)?, instant(last_day, self.end)?)).filter(|(start, end)| start < end)
    }
}

fn weekday(given: &str) -> Result<Weekday, FieldError> {
    let name = given.trim().to_lowercase();
    let index = DAYS.iter().position(|day| name.len() >= 3 && day.starts_with(&name));
    index.and_then(|index| Weekday::from_monday_zero_offset(index as i8).ok()).ok_or_else(|| {
        FieldError::new("days", format!("{given:?} is not a day; list each one, such as [Sat, Sun]"))
    })
}

fn time(field: &str, given: Option<&str>) -> Result<Time, FieldError> {
    let text = given.unwrap_or_default().trim();
    let parsed = text.split_once(':').filter(|(_, minute)| minute.len() == 2);
    parsed
        .and_then(|(hour, minute)| Time::new(hour.parse().ok()?, minute.parse().ok()?, 0, 0).ok())
        .ok_or_else(|| {
            FieldError::new(
                field,
                format!("{text:?} is not a time of day; write it in quotes, such as \"22:30\""),
            )
        })
}

pub(crate) fn opening(windows: &[Window], now: Timestamp) -> Opening {
    if windows.is_empty() {
        return Opening::Open { until: None };
    }
    // From yesterday, whose window may still be open, to two weeks on: daylight saving can swallow a
    // short weekly window whole.
    let spans = windows.iter().flat_map(|window| {
        let today = window.zone.to_datetime(now).date();
        (-1..=14).filter_map(move |offset: i64| window.on(today.checked_add(offset.days()).ok()?))
    });
    let (open, later): (Vec<_>, Vec<_>) =
        spans.filter(|(_, end)| *end > now).partition(|(start, _)| *start <= now);
    match open.iter().map(|(_, end)| *end).max() {
        Some(until) => Opening::Open { until: Some(until) },
        None => Opening::Closed { next: later.iter().map(|(start, _)| *start).min() },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(days: &[&str], start: &str, end: &str, now: &str) -> String {
        let given =
            serde_json::json!({"days": days, "start": start, "end": end, "timeZone": "Europe/Berlin"});
        let window = Window::read(&serde_json::from_value(given).unwrap()).unwrap();
        match opening(&[window], now.parse().unwrap()) {
            Opening::Open { until } => format!("until {}", until.unwrap()),
            Opening::Closed { next } => format!("from {}", next.unwrap()),
        }
    }

    #[test]
    fn a_window_crosses_midnight_from_the_day_it_names() {
        assert_eq!(at(&["Fri"], "22:00", "06:00", "2026-01-03T02:00Z"), "until 2026-01-03T05:00:00Z");
        assert_eq!(at(&["friday"], "22:00", "06:00", "2026-01-03T05:00Z"), "from 2026-01-09T21:00:00Z");
        assert_eq!(at(&[], "0:00", "24:00", "2026-01-03T05:00Z"), "until 2026-01-03T23:00:00Z");
    }

    #[test]
    fn a_window_follows_the_clocks() {
        // In 2026 Berlin's clocks go forward on 29 March and back on 25 October.
        assert_eq!(at(&["Sat"], "22:00", "06:00", "2026-03-28T21:00Z"), "until 2026-03-29T04:00:00Z");
        assert_eq!(at(&["Sat"], "22:00", "06:00", "2026-10-24T20:00Z"), "until 2026-10-25T05:00:00Z");
        assert_eq!(at(&["Sun"], "02:30", "05:00", "2026-03-28T12:00Z"), "from 2026-03-29T01:30:00Z");
        assert_eq!(at(&["Sun"], "02:00", "03:00", "2026-03-23T12:00Z"), "from 2026-04-05T00:00:00Z");
    }
}
