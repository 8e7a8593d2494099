//! Objects that have no type of their own here.

use gpu_driver_model::Named;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::Deserialize;
use serde_json::Value;

/// Any object, as JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "Value")]
pub struct Object(pub(crate) Value);

impl From<Value> for Object {
    fn from(mut value: Value) -> Self {
        remove_field(&mut value, &["metadata", "managedFields"]);
        Self(value)
    }
}

impl Object {
    /// The object, without its managed fields.
    pub fn json(&self) -> &Value {
        &self.0
    }

    /// The string at a JSON pointer, or an empty one.
    pub(crate) fn text(&self, pointer: &str) -> &str {
        self.0.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    pub(crate) fn label(&self, key: &str) -> Option<&str> {
        self.0["metadata"]["labels"][key].as_str()
    }

    pub(crate) fn owners(&self) -> Vec<OwnerReference> {
        Vec::deserialize(&self.0["metadata"]["ownerReferences"]).unwrap_or_default()
    }

    pub(crate) fn has_finalizer(&self, name: &str) -> bool {
        self.0["metadata"]["finalizers"].as_array().is_some_and(|all| all.iter().any(|it| it == name))
    }

    pub(crate) fn is_deleting(&self) -> bool {
        !self.0["metadata"]["deletionTimestamp"].is_null()
    }
}

impl Named for Object {
    fn key(&self) -> (&str, &str) {
        ("", self.text("/metadata/name"))
    }

    fn resource_version(&self) -> &str {
        self.text("/metadata/resourceVersion")
    }
}

/// Takes the field at `path` out of a JSON object.
pub(crate) fn remove_field(value: &mut Value, path: &[&str]) -> Option<Value> {
    let (last, parents) = path.split_last()?;
    let parent = parents.iter().try_fold(value, |value, key| value.get_mut(key))?;
    parent.as_object_mut()?.remove(*last)
}
