//! Admission policies and webhooks, as shared clusters have them.
//!
//! The API server takes a moment to learn of one. So each also refuses the creation of a PodTemplate with
//! its own name, and a dry run of that tells whether it is in force.

mod policy;
mod webhook;

use anyhow::{Result, bail};
use http::Method;
use serde_json::{Value, json};

use crate::cluster::JSON;
use crate::{Lab, NAMESPACE, OPERATOR};

pub use webhook::{Answer, Review, Webhook};

const GROUP: &str = "admissionregistration.k8s.io";
const PROBE_RESOURCE: &str = "podtemplates";

/// The requests that a policy or webhook applies to; every part that is set must match.
#[derive(Clone, Debug)]
#[must_use]
pub struct Requests {
    operations: Vec<String>,
    resources: Vec<String>,
    conditions: Vec<String>,
}

impl Requests {
    /// Operations are `CREATE`, `UPDATE` (which a patch is too) and `DELETE`. Resources are plurals of any
    /// API group, such as `nodes`, `nvidiadrivers/status` or `pods/eviction` (which is created).
    pub fn new(operations: &[&str], resources: &[&str]) -> Self {
        let owned = |words: &[&str]| words.iter().map(|word| (*word).to_owned()).collect();
        Self { operations: owned(operations), resources: owned(resources), conditions: Vec::new() }
    }

    /// Only those for which this CEL expression over `object`, `oldObject` and `request` is true.
    pub fn when(mut self, expression: &str) -> Self {
        self.conditions.push(format!("({expression})"));
        self
    }

    /// Only those in this namespace.
    pub fn in_namespace(self, namespace: &str) -> Self {
        self.when(&format!("has(request.namespace) && request.namespace == {}", json!(namespace)))
    }

    /// Only the operator's, so that the test and the simulated kubelets stay free.
    pub fn by_operator(self) -> Self {
        self.when(&format!("request.userInfo.username == 'system:serviceaccount:{NAMESPACE}:{OPERATOR}'"))
    }

    fn rules(&self) -> Value {
        json!([
            {"apiGroups": ["*"], "apiVersions": ["*"], "operations": self.operations, "resources": self.resources},
            {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": [PROBE_RESOURCE]},
        ])
    }

    /// A CEL expression that is true for these requests, and for the probe of the admission called `name`.
    fn expression(&self, name: &str) -> String {
        let chosen = if self.conditions.is_empty() { "true".into() } else { self.conditions.join(" && ") };
        format!("request.resource.resource == '{PROBE_RESOURCE}' ? request.name == '{name}' : {chosen}")
    }
}

/// A policy or webhook in force, to be given to [`Lab::lift`]. Dropping it leaves it in force.
#[derive(Clone, Debug)]
pub struct Admission {
    name: String,
    /// The kinds of the objects that it consists of, which all have its name.
    kinds: Vec<&'static str>,
}

impl Admission {
    fn new(kinds: &[&'static str]) -> Self {
        Self { name: format!("rule-{:08x}.lab.example", fastrand::u32(..)), kinds: kinds.into() }
    }

    /// Its name, which the API server's refusals quote.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl Lab {
    /// Removes a policy or webhook, and returns once it has stopped applying.
    pub async fn lift(&self, admission: Admission) -> Result<()> {
        for kind in &admission.kinds {
            self.delete(kind, &admission.name).await?;
        }
        self.eventually(&format!("{} is lifted", admission.name), || self.send_probe(&admission)).await
    }

    async fn until_in_force(&self, admission: Admission, refusal: &str) -> Result<Admission> {
        let is_refused = || async {
            match self.send_probe(&admission).await.map_err(|error| format!("{error:#}")) {
                Ok(()) => bail!("it refuses nothing yet"),
                Err(error) if error.contains(&admission.name) && error.contains(refusal) => Ok(()),
                Err(error) => bail!(error),
            }
        };
        self.eventually(&format!("{} is in force", admission.name), is_refused).await?;
        Ok(admission)
    }

    async fn send_probe(&self, admission: &Admission) -> Result<()> {
        let template = json!({"spec": {"containers": [{"name": "probe", "image": "none"}]}});
        let probe = json!({"metadata": {"name": admission.name}, "template": template});
        let path = format!("/api/v1/namespaces/{NAMESPACE}/{PROBE_RESOURCE}?dryRun=All");
        self.cluster.send(Method::POST, &path, JSON, &probe).await.map(drop)
    }
}
