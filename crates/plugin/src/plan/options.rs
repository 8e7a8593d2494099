//! What a plan assumes.

use jiff::SignedDuration;

/// How a manifest would be applied, and what is assumed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlanOptions {
    /// The field manager of a server-side apply. Without one, the apply is kubectl's client-side one.
    pub server_side: Option<String>,
    /// How long a wave takes, which decides how many fit into a window.
    pub wave_time: SignedDuration,
}

impl Default for PlanOptions {
    fn default() -> Self {
        Self { server_side: None, wave_time: SignedDuration::from_mins(10) }
    }
}
