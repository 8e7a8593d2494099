//! Logs, set up by the `--zap-*` flags that charts for NVIDIA's operator pass.

use std::fmt;

use clap::builder::BoolishValueParser;
use clap::{ArgAction, ValueEnum};
use jiff::Timestamp;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::FormatTime;
use tracing_subscriber::prelude::*;

#[derive(Debug, clap::Args)]
pub(crate) struct Logging {
    /// debug, info, warn, error, or a positive number for debug [default: info]
    #[arg(long, global = true, value_parser = level)]
    zap_log_level: Option<Level>,
    /// How times are written
    #[arg(long, global = true, value_enum, default_value = "rfc3339")]
    zap_time_encoding: Clock,
    /// Plain lines at debug level, unless other flags say otherwise
    #[arg(long, global = true, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true", value_parser = BoolishValueParser::new())]
    zap_devel: bool,
    /// The form of a line [default: json]
    #[arg(long, global = true, value_enum)]
    zap_encoder: Option<Encoder>,
    /// Accepted for compatibility; logs carry causes, not stack traces
    #[arg(long, global = true, value_parser = ["info", "error", "panic"])]
    zap_stacktrace_level: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Encoder {
    Json,
    Console,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Clock {
    Epoch,
    Millis,
    #[value(alias = "nanos")]
    Nano,
    Iso8601,
    Rfc3339,
    Rfc3339nano,
}

impl FormatTime for Clock {
    fn format_time(&self, w: &mut Writer<'_>) -> fmt::Result {
        let now = Timestamp::now();
        match self {
            Self::Epoch => write!(w, "{}.{:06}", now.as_second(), now.subsec_microsecond()),
            Self::Millis => write!(w, "{}", now.as_millisecond()),
            Self::Nano => write!(w, "{}", now.as_nanosecond()),
            Self::Iso8601 => write!(w, "{now:.3}"),
            Self::Rfc3339 => write!(w, "{now:.0}"),
            Self::Rfc3339nano => write!(w, "{now:.9}"),
        }
    }
}

fn level(text: &str) -> Result<Level, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "info" => Ok(Level::INFO),
        "warn" => Ok(Level::WARN),
        "error" | "panic" => Ok(Level::ERROR),
        other if other == "debug" || other.parse::<u32>().is_ok_and(|number| number > 0) => Ok(Level::DEBUG),
        _ => Err("use debug, info, warn, error or a positive number"),
    }
}

impl Logging {
    pub(crate) fn start(&self) {
        let level = self.zap_log_level.unwrap_or(if self.zap_devel { Level::DEBUG } else { Level::INFO });
        // Only our own lines: kube logs whole responses, which may be Secrets, when it cannot decode one.
        let filter = Targets::new().with_target("gpu_driver", level);
        let lines = tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
            .with_timer(self.zap_time_encoding)
            .with_target(false);
        let console = self.zap_encoder.map_or(self.zap_devel, |encoder| encoder == Encoder::Console);
        let lines = if console { lines.boxed() } else { lines.json().flatten_event(true).boxed() };
        tracing_subscriber::registry().with(lines).with(filter).init();
    }
}
