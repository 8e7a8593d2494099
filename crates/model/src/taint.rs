//! Taints, which are written back as a whole list and so must survive being read.

use k8s_openapi::api::core::v1::Taint;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::Deserialize;
use serde_json::{Value, json};

/// A taint with its date as text: Kubernetes takes dates, such as 9999-12-31, that a [`Time`] cannot hold.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct RawTaint {
    key: String,
    value: Option<String>,
    effect: String,
    time_added: Option<String>,
}

impl RawTaint {
    /// The taint, without its date if that is out of range.
    pub(crate) fn read(&self) -> Taint {
        Taint {
            key: self.key.clone(),
            value: self.value.clone(),
            effect: self.effect.clone(),
            time_added: self.time_added.as_ref().and_then(|text| text.parse().ok()).map(Time),
        }
    }

    pub(crate) fn has_far_date(&self) -> bool {
        self.time_added.is_some() && self.read().time_added.is_none()
    }
}

/// A taint's JSON, with its date put back if it is one of `far_dated`.
pub(crate) fn to_json(taint: &Taint, far_dated: &[RawTaint]) -> Value {
    let mut written = json!(taint);
    if let Some(original) = far_dated.iter().find(|original| original.read() == *taint) {
        written["timeAdded"] = json!(original.time_added);
    }
    written
}
