//! Reading and writing any object as JSON, as an administrator.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use http::Method;
use serde_json::{Value, json};

use crate::cluster::{JSON, MERGE_PATCH, status_code};
use crate::{Lab, NAMESPACE};

/// Objects are named by kind and name. A namespaced object is in [`NAMESPACE`] unless its name is
/// written `namespace/name`. Unknown fields are refused, as kubectl has them refused.
impl Lab {
    /// Creates or updates `object` by server-side apply. Fields left out of a later call are removed.
    pub async fn apply(&self, object: Value) -> Result<Value> {
        let name = object["metadata"]["name"].as_str().context("the object has no name")?;
        let path = format!("{}/{name}?fieldManager=lab&force=true", self.collection_of(&object).await?);
        self.cluster.send(Method::PATCH, &path, "application/apply-patch+yaml", &object).await
    }

    /// Creates `object`, which must not exist.
    pub async fn create(&self, object: Value) -> Result<Value> {
        let path = format!("{}?fieldValidation=Strict", self.collection_of(&object).await?);
        self.cluster.send(Method::POST, &path, JSON, &object).await
    }

    /// Reads an object, which must exist.
    pub async fn get(&self, kind: &str, name: &str) -> Result<Value> {
        self.cluster.send(Method::GET, &self.cluster.path(kind, name).await?, JSON, &Value::Null).await
    }

    /// Reads an object if it exists.
    pub async fn find(&self, kind: &str, name: &str) -> Result<Option<Value>> {
        match self.get(kind, name).await {
            Err(error) if status_code(&error) == Some(404) => Ok(None),
            found => found.map(Some),
        }
    }

    /// The objects of all namespaces that match a label selector; `""` matches all.
    pub async fn list(&self, kind: &str, selector: &str) -> Result<Vec<Value>> {
        let escaped: String = selector.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let path = format!("{}?labelSelector={escaped}", self.cluster.resource(kind).await?.everywhere());
        match self.cluster.send(Method::GET, &path, JSON, &Value::Null).await?["items"].take() {
            Value::Array(items) => Ok(items),
            _ => Ok(Vec::new()),
        }
    }

    /// Applies a JSON merge patch, in which `null` removes a field.
    pub async fn patch(&self, kind: &str, name: &str, patch: Value) -> Result<Value> {
        let path = format!("{}?fieldValidation=Strict", self.cluster.path(kind, name).await?);
        self.cluster.send(Method::PATCH, &path, MERGE_PATCH, &patch).await
    }

    /// Merges `status` into the object's status.
    pub async fn patch_status(&self, kind: &str, name: &str, status: Value) -> Result<Value> {
        let path = format!("{}/status", self.cluster.path(kind, name).await?);
        self.cluster.send(Method::PATCH, &path, MERGE_PATCH, &json!({"status": status})).await
    }

    /// Asks for an object's deletion, without waiting for it to go.
    pub async fn delete(&self, kind: &str, name: &str) -> Result<()> {
        let path = self.cluster.path(kind, name).await?;
        let options = json!({"propagationPolicy": "Background"});
        self.cluster.send(Method::DELETE, &path, JSON, &options).await.map(drop)
    }

    /// Applies CRDs and waits until they are served.
    pub async fn apply_crds(&self, crds: Vec<Value>) -> Result<()> {
        let applied = futures::future::try_join_all(crds.into_iter().map(|crd| self.apply(crd))).await?;
        self.until_served(&applied).await
    }

    pub(crate) async fn until_served(&self, crds: &[Value]) -> Result<()> {
        for crd in crds {
            let name = crd["metadata"]["name"].as_str().unwrap_or_default();
            let kind = crd["spec"]["names"]["kind"].as_str().unwrap_or_default();
            self.eventually(&format!("CRD {name} is served"), || async {
                let crd = self.get("CustomResourceDefinition", name).await?;
                ensure!(condition(&crd, "Established")["status"] == "True", "it is not established");
                self.cluster.resource(kind).await
            })
            .await?;
        }
        Ok(())
    }

    async fn collection_of(&self, object: &Value) -> Result<String> {
        let kind = object["kind"].as_str().context("the object has no kind")?;
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or(NAMESPACE);
        Ok(self.cluster.resource(kind).await?.collection(namespace))
    }
}

/// The object's status condition of this type, or `null`.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

/// The documents of a YAML stream, less the empty ones.
pub fn parse_yaml(text: &str) -> Result<Vec<Value>> {
    let documents: Vec<Value> = serde_saphyr::from_multiple(text)?;
    Ok(documents.into_iter().filter(|document| !document.is_null()).collect())
}

/// The documents of a YAML file.
pub fn read_yaml(path: impl AsRef<Path>) -> Result<Vec<Value>> {
    let path = path.as_ref();
    let read = || parse_yaml(&std::fs::read_to_string(path)?);
    read().with_context(|| format!("reading {}", path.display()))
}
