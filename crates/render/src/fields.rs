//! Fields that drivers and components both have, checked.

use std::collections::BTreeMap;

use gpu_driver_api::FieldError;
use gpu_driver_model::syntax;

pub(crate) const DEFAULT_PULL_POLICY: &str = "IfNotPresent";

/// Unset and empty mean the same.
pub(crate) fn text(given: &Option<String>) -> &str {
    given.as_deref().unwrap_or_default()
}

/// The value of a field that has a fixed set of them, if it is set.
pub(crate) fn one_of(
    field: &str,
    given: &Option<String>,
    known: &[&'static str],
) -> Result<Option<&'static str>, FieldError> {
    let given = text(given);
    match known.iter().find(|it| **it == given) {
        None if !given.is_empty() => {
            Err(FieldError::new(field, format!("{given:?} is unknown; use one of {}", known.join(", "))))
        }
        found => Ok(found.copied()),
    }
}

/// A path on the nodes that has a default.
#[derive(Clone, Debug)]
pub(crate) struct HostPath {
    pub(crate) path: String,
    is_default: bool,
}

impl HostPath {
    pub(crate) fn read(field: &str, given: &Option<String>, default: &str) -> Result<Self, FieldError> {
        let given = Some(text(given)).filter(|it| !it.is_empty()).unwrap_or(default);
        let steps: Vec<_> = given.split('/').filter(|step| !["", "."].contains(step)).collect();
        if !given.starts_with('/')
            || steps.contains(&"..")
            || given.contains(|c: char| c.is_control() || c == ':')
        {
            let problem = format!(
                "{given:?} cannot be mounted; write an absolute path without `..` or `:`, such as {default}"
            );
            return Err(FieldError::new(field, problem));
        }
        let path = format!("/{}", steps.join("/"));
        Ok(Self { is_default: path == default, path })
    }

    /// The path, unless it is the default.
    pub(crate) fn custom(&self) -> Option<&str> {
        (!self.is_default).then_some(&self.path)
    }

    pub(crate) fn join(&self, below: &str) -> String {
        format!("{}/{below}", self.path.trim_end_matches('/'))
    }
}

pub(crate) fn labels(
    field: &str,
    given: &Option<BTreeMap<String, String>>,
) -> Result<BTreeMap<String, String>, FieldError> {
    match given
        .iter()
        .flatten()
        .find(|(key, value)| !syntax::is_label_key(key) || !syntax::is_label_value(value))
    {
        Some((key, value)) => Err(FieldError::new(
            field,
            format!("{key:?}: {value:?} is not a label; use at most 63 letters, digits, `-`, `_` and `.`"),
        )),
        None => Ok(given.clone().unwrap_or_default()),
    }
}

pub(crate) fn annotations(
    field: &str,
    given: &Option<BTreeMap<String, String>>,
) -> Result<BTreeMap<String, String>, FieldError> {
    match given.iter().flatten().find(|(key, _)| !syntax::is_label_key(&key.to_lowercase())) {
        Some((key, _)) => Err(FieldError::new(
            field,
            format!("{key:?} is not an annotation key; write one such as example.com/note"),
        )),
        None => Ok(given.clone().unwrap_or_default()),
    }
}

/// The `imagePullPolicy` of the section at `path`.
pub(crate) fn pull_policy(path: &str, given: &Option<String>) -> Result<&'static str, FieldError> {
    let known = ["Always", DEFAULT_PULL_POLICY, "Never"];
    Ok(one_of(&format!("{path}.imagePullPolicy"), given, &known)?.unwrap_or(DEFAULT_PULL_POLICY))
}

pub(crate) fn priority_class(given: &Option<String>) -> &str {
    Some(text(given)).filter(|name| !name.is_empty()).unwrap_or("system-node-critical")
}
