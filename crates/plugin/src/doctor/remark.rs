//! What checks answer with.

use std::collections::BTreeMap;

use serde::Serialize;

use super::survey::Seen;
use crate::output::{count, some_of};

/// How bad a [`Finding`](crate::Finding) is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Verdict {
    /// Nothing is wrong.
    Ok,
    /// The check could not be made.
    Unchecked,
    /// It may be wrong, and a person must look.
    Warning,
    /// It keeps the operator, a driver or a component from working.
    Problem,
}

/// What a check has to say, before it is given the check's name.
pub(super) struct Remark {
    pub(super) verdict: Verdict,
    pub(super) message: String,
    pub(super) fix: Option<String>,
}

impl Remark {
    pub(super) fn ok(message: impl Into<String>) -> Self {
        Self { verdict: Verdict::Ok, message: message.into(), fix: None }
    }

    pub(super) fn new(verdict: Verdict, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { verdict, message: message.into(), fix: Some(fix.into()) }
    }
}

/// The remarks of one check, or why it could not be made.
pub(super) type Checked = Seen<Vec<Remark>>;

pub(super) fn or_ok(remarks: impl IntoIterator<Item = Remark>, all_is_well: impl Into<String>) -> Checked {
    let remarks: Vec<_> = remarks.into_iter().collect();
    Ok(if remarks.is_empty() { vec![Remark::ok(all_is_well)] } else { remarks })
}

/// Groups nodes by what was found on them, and names each group as `2 nodes (a, b)`.
pub(super) fn by_cause<'a, Cause: Ord>(
    found: impl Iterator<Item = (Cause, &'a str)>,
) -> impl Iterator<Item = (Cause, String)> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    found.for_each(|(cause, node)| groups.entry(cause).or_default().push(node));
    groups
        .into_iter()
        .map(|(cause, nodes)| (cause, format!("{} ({})", count(nodes.len(), "node"), some_of(&nodes))))
}
