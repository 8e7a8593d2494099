//! The values that pods take from Secrets and ConfigMaps. They are read only so that their echoes can be masked.

use std::collections::BTreeSet;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use gpu_driver_model::syntax::is_object_name;
use kube::Client;
use serde_json::Value;

use super::Gathered;
use super::fields::is_listed_variable;
use crate::fetch::{Collection, text};

/// What some objects refer to.
#[derive(Default)]
pub(super) struct References {
    pub(super) secrets: BTreeSet<String>,
    /// Those that give variables, each with the key that does. Without a key, all do.
    config_maps: BTreeSet<(String, String)>,
}

impl References {
    pub(super) fn of<'a>(objects: impl IntoIterator<Item = &'a Value>) -> Self {
        let (mut found, mut open) = (Self::default(), Vec::from_iter(objects));
        while let Some(value) = open.pop() {
            open.extend(value.as_array().into_iter().flatten());
            let Some(members) = value.as_object() else { continue };
            open.extend(members.values());
            let secrets =
                [&value["secretRef"], &value["secretKeyRef"], &value["secret"]].map(|it| &it["name"]);
            let secrets = secrets.into_iter().chain([&value["secretName"], &value["secretEnv"]]);
            found.secrets.extend(secrets.map(text).filter(|name| is_object_name(name)).map(Into::into));
            for source in [&value["configMapRef"], &value["valueFrom"]["configMapKeyRef"]] {
                if is_object_name(text(&source["name"])) && !is_listed_variable(text(&value["name"])) {
                    found.config_maps.insert((text(&source["name"]).into(), text(&source["key"]).into()));
                }
            }
        }
        found
    }
}

fn entries(object: &Option<Value>) -> impl Iterator<Item = (&String, &Value)> {
    object.iter().filter_map(|object| object["data"].as_object()).flatten()
}

impl Gathered {
    /// Returns the names of the Secrets that exist, or may, and could not be read.
    pub(super) async fn learn_referenced_values(&mut self, client: &Client) -> BTreeSet<String> {
        let references = References::of(self.objects.iter().flat_map(|(_, objects)| objects));
        let own = |plural| Collection::v1("", plural, Some(&self.namespace));
        let mut unread = BTreeSet::new();
        for name in references.secrets {
            let secret = own("secrets").get(client, &name).await.unwrap_or_else(|error| {
                self.left_out
                    .push(format!("the masking of echoes of Secret {name}, which cannot be read: {error}"));
                unread.insert(name);
                None
            });
            for (_, encoded) in entries(&secret) {
                let value = STANDARD.decode(text(encoded)).unwrap_or_default();
                self.mask.add(&String::from_utf8_lossy(&value));
            }
        }
        for (name, taken) in references.config_maps {
            let config_map = own("configmaps").get(client, &name).await.unwrap_or_else(|error| {
                self.left_out.push(format!(
                    "the masking of echoes of ConfigMap {name}, which cannot be read: {error}"
                ));
                None
            });
            let is_withheld = |key: &str| key == taken || taken.is_empty() && !is_listed_variable(key);
            for (_, value) in entries(&config_map).filter(|(key, _)| is_withheld(key)) {
                self.mask.add(text(value));
            }
        }
        unread
    }
}
