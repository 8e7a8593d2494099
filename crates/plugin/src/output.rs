//! Printing reports. They quote pod names and containers' messages, which any cluster user can choose, so all
//! text is escaped.

use std::collections::HashSet;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use crate::Error;

/// How a report is printed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// For people.
    Text,
    /// For people at a terminal.
    ColouredText,
    /// One JSON object.
    Json,
    /// One YAML document.
    Yaml,
}

/// The answer of a command.
pub trait Report {
    /// The whole report. It has no terminal escape sequences but those for its own colours.
    fn print(&self, format: Format) -> Result<String, Error>;
}

/// `text` on one line, with control characters and those that reorder or hide text spelled out.
pub fn harmless(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        let is_invisible = matches!(
            character,
            '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}'
        );
        if character.is_control() || is_invisible {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

fn disarm(value: &mut Value) {
    match value {
        Value::String(text) => *text = harmless(text),
        Value::Array(items) => items.iter_mut().for_each(disarm),
        Value::Object(members) => members.values_mut().for_each(disarm),
        _ => {}
    }
}

/// Prints `report` as data, or as the text that `write` makes.
pub(crate) fn print(
    report: &impl Serialize,
    format: Format,
    write: impl FnOnce(&mut Page),
) -> Result<String, Error> {
    if matches!(format, Format::Text | Format::ColouredText) {
        let mut page = Page { text: String::new(), coloured: format == Format::ColouredText };
        write(&mut page);
        return Ok(page.text);
    }
    let mut value = serde_json::to_value(report).map_err(|error| Error::Format(error.to_string()))?;
    disarm(&mut value);
    if format == Format::Json {
        return Ok(format!("{value:#}\n"));
    }
    serde_saphyr::to_string(&value).map_err(|error| Error::Format(error.to_string()))
}

/// What a line means, and so its colour.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tone {
    Plain,
    Heading,
    Good,
    Busy,
    Bad,
}

/// Text for people. Everything goes through [`harmless`] on its way in.
pub(crate) struct Page {
    text: String,
    coloured: bool,
}

impl Page {
    pub(crate) fn line(&mut self, tone: Tone, text: impl AsRef<str>) {
        let text = harmless(text.as_ref().trim_end_matches(' '));
        let code = match tone {
            Tone::Plain => None,
            Tone::Heading => Some(1),
            Tone::Good => Some(32),
            Tone::Busy => Some(33),
            Tone::Bad => Some(31),
        };
        self.text += &match code.filter(|_| self.coloured) {
            Some(code) => format!("\x1b[{code}m{text}\x1b[0m\n"),
            None => text + "\n",
        };
    }

    /// An empty line, unless the page is empty or already ends in one.
    pub(crate) fn gap(&mut self) {
        if !self.text.is_empty() && !self.text.ends_with("\n\n") {
            self.text.push('\n');
        }
    }

    /// Indented columns. Without rows there is no heading either.
    pub(crate) fn table<const N: usize>(&mut self, heading: [&str; N], rows: Vec<(Tone, [String; N])>) {
        if rows.is_empty() {
            return;
        }
        let all = [(Tone::Heading, heading.map(String::from))].into_iter().chain(rows);
        let all: Vec<_> = all.map(|(tone, cells)| (tone, cells.map(|cell| harmless(&cell)))).collect();
        let widths: [_; N] = std::array::from_fn(|column| {
            all.iter().map(|(_, cells)| cells[column].chars().count()).max().unwrap_or(0)
        });
        for (tone, cells) in all {
            let padded = cells.iter().zip(widths).map(|(cell, width)| {
                format!("  {cell}{}", " ".repeat(width.saturating_sub(cell.chars().count())))
            });
            self.line(tone, padded.collect::<String>());
        }
    }
}

/// The lines of the page `after` that `before` lacks in the same section, with that section's heading.
pub(crate) fn new_lines(before: &str, after: &str) -> String {
    // Columns move with the widest cell, and a heading starts with a name that stays.
    let placed = |page: &str| {
        let sections = page.split("\n\n").flat_map(|section| {
            let name = section.split(':').next().unwrap_or_default();
            section.lines().map(move |line| place(name, line))
        });
        sections.collect::<HashSet<_>>()
    };
    let (known, mut text) = (placed(before), String::new());
    for section in after.split("\n\n") {
        let name = section.split(':').next().unwrap_or_default();
        let is_new = |line: &str| !known.contains(&place(name, line));
        if section.lines().any(is_new) {
            let shown = section.lines().enumerate().filter(|(index, line)| *index == 0 || is_new(line));
            text.extend(shown.flat_map(|(_, line)| [line, "\n"]));
        }
    }
    text
}

fn place(section: &str, line: &str) -> String {
    [section].into_iter().chain(line.split_whitespace()).collect::<Vec<_>>().join(" ")
}

/// `1 node` or `2 nodes`.
pub(crate) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The first few names, and how many more there are.
pub(crate) fn some_of<T: AsRef<str>>(names: &[T]) -> String {
    const SHOWN: usize = 3;
    let shown = names.iter().take(SHOWN).map(AsRef::as_ref).collect::<Vec<_>>().join(", ");
    match names.len().saturating_sub(SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// The same for names from `status.blockers`, which [may be cut](is_cut) and then has only some of them.
pub(crate) fn some_of_blockers<T: AsRef<str>>(names: &[T], is_cut: bool) -> String {
    let named = some_of(names);
    match named.strip_suffix(" more").and_then(|rest| rest.rsplit_once(" and ")) {
        Some((shown, more)) if is_cut => format!("{shown} and at least {more} more"),
        _ => named,
    }
}

/// Whether status may have left blockers out.
pub(crate) fn is_cut(status: &gpu_driver_api::Status) -> bool {
    status.blockers.len() >= gpu_driver_api::MOST_BLOCKERS
}

/// The time since then, as kubectl writes ages.
pub(crate) fn age(since: Timestamp, now: Timestamp) -> String {
    duration(now.as_second() - since.as_second())
}

/// A number of seconds, in one unit.
pub(crate) fn duration(seconds: i64) -> String {
    match seconds.max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_new_lines_are_repeated_under_their_headings() {
        let before = "a: ready\n  1/2 updated\n  n1  Evicting\n\nb: ready\n  2/2 updated\n";
        let after = "a: ready\n  2/2 updated\n  n1    Evicting\n\nb: ready\n  2/2 updated\n";
        assert_eq!(new_lines(before, after), "a: ready\n  2/2 updated\n");
        assert_eq!(new_lines(after, after), "");
    }

    const HOSTILE: &str = "a\x1b]0;title\x07\u{9b}2J\u{202e}\r\nü";

    #[test]
    fn a_list_that_was_cut_is_not_counted_as_whole() {
        let names = ["a", "b", "c", "d", "e"];
        assert_eq!(some_of_blockers(&names, false), "a, b, c and 2 more");
        assert_eq!(some_of_blockers(&names, true), "a, b, c and at least 2 more");
    }

    #[test]
    fn no_format_lets_cluster_text_steer_the_terminal() {
        for format in [Format::Text, Format::Json, Format::Yaml] {
            let printed = print(&[HOSTILE], format, |page| {
                page.line(Tone::Bad, HOSTILE);
                page.table(["A"], vec![(Tone::Good, [HOSTILE.into()])]);
            });
            let printed = printed.unwrap();
            assert!(printed.chars().all(|c| matches!(c, ' '..='~' | '\n' | 'ü')), "{printed:?}");
            assert!(printed.contains("u{1b}]0;title") && printed.contains('ü'), "{printed:?}");
        }
    }

    #[test]
    fn colour_wraps_whole_lines() {
        let printed = print(&(), Format::ColouredText, |page| page.line(Tone::Bad, "no\x1b[0m"));
        assert_eq!(printed.unwrap(), "\x1b[31mno\\u{1b}[0m\x1b[0m\n");
    }
}
