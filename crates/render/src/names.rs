//! Object names and label values. Whatever goes in, they are valid, and differ when it differs.

use gpu_driver_model::syntax;

use crate::fingerprint;

const LABEL_LENGTH: usize = 63;

/// `text` if it is a valid name and label value; else as much of it as can stay, and its fingerprint.
pub(crate) fn safe(text: &str) -> String {
    if text.len() <= LABEL_LENGTH && syntax::is_object_name(text) {
        text.into()
    } else {
        shortened(text, &fingerprint(&text))
    }
}

pub(crate) fn shortened(text: &str, suffix: &str) -> String {
    let plain: String =
        text.chars().map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' }).collect();
    let head = plain.trim_start_matches('-');
    let head = head.get(..LABEL_LENGTH - suffix.len() - 1).unwrap_or(head).trim_end_matches('-');
    if head.is_empty() { suffix.into() } else { format!("{head}-{suffix}") }
}

/// The value of the pool label on the nodes of the DaemonSet with this name.
pub fn pool_label(daemon_set: &str) -> String {
    safe(daemon_set)
}
