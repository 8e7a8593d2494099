use serde::Deserialize;

use crate::Labels;

/// Declares the parts of an object's JSON that are read. Anything absent takes its default.
macro_rules! wire_objects {
    ($($vis:vis $name:ident { $($(#[$attr:meta])* $field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        $vis struct $name { $($(#[$attr])* $field: $type),* }
    )*};
}

/// An object that can be listed and watched.
pub trait Named {
    /// Its namespace, empty if it has none, and its name.
    fn key(&self) -> (&str, &str);
    /// The version of this copy.
    fn resource_version(&self) -> &str;
}

/// Whether one resource version is later than another of the same kind of object. Versions that are not
/// numbers cannot be ordered, and count as later whenever they differ.
pub fn is_newer(version: &str, than: &str) -> bool {
    match (version.parse::<u128>(), than.parse::<u128>()) {
        (Ok(version), Ok(than)) => version > than,
        _ => version != than,
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Meta {
    pub(crate) name: String,
    pub(crate) namespace: String,
    pub(crate) uid: String,
    pub(crate) resource_version: String,
    pub(crate) labels: Labels,
    pub(crate) annotations: Labels,
    pub(crate) creation_timestamp: Option<String>,
    pub(crate) deletion_timestamp: Option<String>,
    pub(crate) owner_references: Vec<Owner>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Owner {
    pub(crate) api_version: String,
    pub(crate) kind: String,
    pub(crate) name: String,
    pub(crate) uid: String,
    pub(crate) controller: bool,
}
