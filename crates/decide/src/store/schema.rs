//! The installed CRDs, which may be NVIDIA's or an older release's and so drop some of our fields.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use gpu_driver_model::Named;
use serde::Deserialize;

use super::object::Object;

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

impl Named for Schema {
    fn key(&self) -> (&str, &str) {
        ("", &self.name)
    }

    fn resource_version(&self) -> &str {
        &self.resource_version
    }
}
