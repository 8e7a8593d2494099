//! `docs/troubleshooting.md`: an introduction, and one row for each reason.

use gpu_driver_api::Reason;

pub(super) const NOTICE: &str = "Generated from crates/api/src/reason.rs and xtask/src/generate/troubleshooting.md by `cargo xtask generate`.";

pub(super) fn page() -> String {
    let mut reasons = Reason::ALL.to_vec();
    reasons.sort_by_key(|reason| reason.as_str().to_lowercase());
    let rows =
        reasons.iter().map(|reason| format!("| `{reason}` | {} | {} |\n", reason.meaning(), reason.advice()));
    format!("{}{}", include_str!("troubleshooting.md"), rows.collect::<String>())
}
