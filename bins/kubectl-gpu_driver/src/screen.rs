//! Standard output, which may be a terminal, a file or a pipe that closes early.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use gpu_driver_plugin::{Format, Report};

use crate::arguments::Output;

/// Whoever read the output has gone, as `head` does.
#[derive(Debug)]
pub(crate) struct Closed;

impl std::fmt::Display for Closed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("standard output is closed")
    }
}

pub(crate) fn write(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(anyhow::Error::msg(Closed)),
        written => Ok(written?),
    }
}

pub(crate) struct Screen {
    format: Format,
    /// Whether a report replaces the one before.
    pub(crate) redraws: bool,
    has_shown: bool,
}

impl Screen {
    pub(crate) fn new(output: Option<Output>) -> Self {
        let terminal =
            io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
        let coloured = terminal && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let format = match output {
            Some(Output::Json) => Format::Json,
            Some(Output::Yaml) => Format::Yaml,
            None if coloured => Format::ColouredText,
            None => Format::Text,
        };
        Self { format, redraws: terminal && output.is_none(), has_shown: false }
    }

    /// Whether it takes text that stays, as a file or a pipe does.
    pub(crate) fn is_log(&self) -> bool {
        self.format == Format::Text && !self.redraws
    }

    pub(crate) fn show(&mut self, report: &impl Report) -> Result<()> {
        write(&report.print(self.format)?)
    }

    /// Shows one of a series of reports.
    pub(crate) fn update(&mut self, report: &impl Report) -> Result<()> {
        let is_first = !std::mem::replace(&mut self.has_shown, true);
        let text = report.print(self.format)?;
        write(&match self.format {
            // From the top of the screen, since lines that wrap make counting them back unreliable.
            _ if self.redraws && is_first => format!("\x1b[H\x1b[2J{text}"),
            _ if self.redraws => format!("\x1b[H{}\x1b[J", text.replace('\n', "\x1b[K\n")),
            Format::Yaml if !is_first => format!("---\n{text}"),
            Format::Text if !is_first => format!("\n{text}"),
            _ => text,
        })
    }
}
