//! The metadata that says whose an object is.

use std::collections::BTreeMap;

use gpu_driver_api::keys;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

use crate::fields::text;
use crate::lists::string_map;
use crate::{Companion, CompanionKind, Site};

/// What all the objects of one driver or component carry.
pub(crate) struct Meta<'a> {
    pub(crate) site: &'a Site,
    labels: BTreeMap<String, String>,
    owners: Vec<OwnerReference>,
}

impl<'a> Meta<'a> {
    pub(crate) fn new<'l>(
        site: &'a Site,
        owners: Vec<OwnerReference>,
        labels: impl IntoIterator<Item = (&'l str, &'l str)>,
    ) -> Self {
        Self { site, owners, labels: string_map(labels.into_iter().chain([keys::MANAGED])) }
    }

    /// For an object in the operator's namespace.
    pub(crate) fn namespaced(&self, name: &str) -> ObjectMeta {
        ObjectMeta { namespace: Some(self.site.namespace.clone()), ..self.global(name) }
    }

    /// For an object that has no namespace.
    pub(crate) fn global(&self, name: &str) -> ObjectMeta {
        ObjectMeta {
            name: Some(name.into()),
            labels: Some(self.labels.clone()),
            owner_references: Some(self.owners.clone()),
            ..ObjectMeta::default()
        }
    }

    /// A ConfigMap that holds one file.
    pub(crate) fn config_map(&self, name: &str, key: &str, file: &str) -> Companion {
        let data = Some(string_map([(key, file)]));
        let config_map = ConfigMap { metadata: self.namespaced(name), data, ..ConfigMap::default() };
        Companion::new(CompanionKind::ConfigMap, name, &config_map)
    }
}

pub(crate) fn owner(api_version: &str, kind: &str, meta: &ObjectMeta) -> OwnerReference {
    OwnerReference {
        api_version: api_version.into(),
        kind: kind.into(),
        name: text(&meta.name).into(),
        uid: text(&meta.uid).into(),
        controller: Some(true),
        block_owner_deletion: Some(true),
    }
}

/// Adds labels under the keys that `meta` does not have yet.
pub(crate) fn labelled(mut meta: ObjectMeta, mut labels: BTreeMap<String, String>) -> ObjectMeta {
    labels.append(meta.labels.get_or_insert_default());
    ObjectMeta { labels: Some(labels), ..meta }
}
