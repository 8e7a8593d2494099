//! Other objects that are watched.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use gpu_driver_api::keys;
use gpu_driver_model::{Named, Scheduling};
use k8s_openapi::api::apps::v1::DaemonSet;
use serde::Deserialize;
use serde_json::Value;

use crate::ResourceKind;

/// Any object, as JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "Value")]
pub struct Object(pub(crate) Value);

impl From<Value> for Object {
    fn from(mut value: Value) -> Self {
        crate::resource::remove(&mut value, &["metadata", "managedFields"]);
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
}

impl Named for Object {
    fn key(&self) -> (&str, &str) {
        ("", self.text("/metadata/name"))
    }

    fn resource_version(&self) -> &str {
        self.text("/metadata/resourceVersion")
    }
}

/// A DaemonSet in the operator's namespace.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "DaemonSet")]
pub struct Set(pub Box<DaemonSet>);

impl From<DaemonSet> for Set {
    fn from(mut set: DaemonSet) -> Self {
        set.metadata.managed_fields = None;
        Self(Box::new(set))
    }
}

impl Set {
    /// Whether its pods are labelled as driver pods.
    pub fn runs_driver(&self) -> bool {
        let label = |key| {
            self.0.spec.as_ref()?.template.metadata.as_ref()?.labels.as_ref()?.get(key).map(String::as_str)
        };
        matches!(label(keys::COMPONENT), Some(keys::DRIVER_COMPONENT | keys::HOST_MANAGER_COMPONENT))
            || label(keys::APP) == Some(keys::POLICY_VGPU_MANAGER_APP)
    }

    /// Where its pods go.
    pub fn scheduling(&self) -> Scheduling {
        Scheduling::from(&*self.0)
    }

    /// Whether only the counts in its status differ between two copies.
    pub(crate) fn same_intent(&self, other: &Self) -> bool {
        let (one, two) = (&self.0.metadata, &other.0.metadata);
        (
            &one.uid,
            one.generation,
            &one.deletion_timestamp,
            &one.labels,
            &one.annotations,
            &one.owner_references,
        ) == (
            &two.uid,
            two.generation,
            &two.deletion_timestamp,
            &two.labels,
            &two.annotations,
            &two.owner_references,
        ) && gpu_driver_placement::is_observed(&self.0) == gpu_driver_placement::is_observed(&other.0)
    }
}

impl Named for Set {
    fn key(&self) -> (&str, &str) {
        ("", self.0.metadata.name.as_deref().unwrap_or_default())
    }

    fn resource_version(&self) -> &str {
        self.0.metadata.resource_version.as_deref().unwrap_or_default()
    }
}

/// An installed CRD, reduced to the fields of ours that it would prune.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "Crd")]
pub struct Schema {
    name: String,
    resource_version: String,
    pub(crate) lacks: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Crd {
    metadata: Object,
    spec: CrdSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct CrdSpec {
    versions: Vec<Version>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Version {
    name: String,
    schema: BTreeMap<String, Fields>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    properties: BTreeMap<String, Fields>,
    #[serde(rename = "x-kubernetes-preserve-unknown-fields")]
    open: bool,
}

impl Fields {
    fn lacks(&self, ours: &Self, path: &str, found: &mut Vec<String>) {
        // Kubernetes' own types gain fields with its versions, which says nothing about the CRD.
        for (name, child) in ours.properties.iter().filter(|(name, _)| *name != "podSecurityContext") {
            match self.properties.get(name) {
                Some(theirs) => theirs.lacks(child, &format!("{path}{name}."), found),
                None if self.open => {}
                None => found.push(format!("{path}{name}")),
            }
        }
    }
}

/// The fields of our own CRDs.
static OURS: LazyLock<Vec<Crd>> = LazyLock::new(|| {
    let outline = |crd| serde_json::from_slice(&serde_json::to_vec(&crd).ok()?).ok();
    gpu_driver_api::crds().into_iter().filter_map(outline).collect()
});

impl From<Crd> for Schema {
    fn from(installed: Crd) -> Self {
        let name = installed.metadata.text("/name").to_owned();
        let ours = OURS.iter().filter(|crd| crd.metadata.text("/name") == name);
        let mut lacks = Vec::new();
        for version in ours.flat_map(|crd| &crd.spec.versions) {
            let theirs = installed
                .spec
                .versions
                .iter()
                .filter(|theirs| theirs.name == version.name)
                .flat_map(|theirs| theirs.schema.values());
            theirs.zip(version.schema.values()).for_each(|(theirs, ours)| theirs.lacks(ours, "", &mut lacks));
        }
        Self { name, resource_version: installed.metadata.text("/resourceVersion").into(), lacks }
    }
}

impl Schema {
    pub(crate) fn of(schemas: &BTreeMap<String, Self>, kind: ResourceKind) -> &[String] {
        schemas.get(kind.crd_name()).map_or(&[], |schema| &schema.lacks)
    }
}

impl Named for Schema {
    fn key(&self) -> (&str, &str) {
        ("", &self.name)
    }

    fn resource_version(&self) -> &str {
        &self.resource_version
    }
}
