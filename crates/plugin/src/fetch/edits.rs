//! Writing to objects. One that is gone needs no change.

use gpu_driver_node::{RequestError, send};
use kube::Client;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{Collection, name_of};
use crate::Error;

const MANAGER: &str = "kubectl-gpu-driver";
const MOST_CONFLICTS: usize = 10;

fn params() -> PatchParams {
    PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() }
}

impl Collection {
    fn failure(&self, verb: &str, name: &str) -> impl FnOnce(RequestError) -> Error + use<> {
        Error::during(format!("{verb} {}/{name}", self.0.url_path.rsplit('/').next().unwrap_or_default()))
    }

    fn settle(&self, verb: &str, name: &str, answer: Result<IgnoredAny, RequestError>) -> Result<(), Error> {
        match answer {
            Err(error) if error.code() != Some(404) => Err(self.failure(verb, name)(error)),
            _ => Ok(()),
        }
    }

    /// As [`Collection::get`], with an error that names the object.
    pub(crate) async fn find(&self, client: &Client, name: &str) -> Result<Option<Value>, Error> {
        self.get(client, name).await.map_err(self.failure("read", name))
    }

    pub(crate) async fn patch(&self, client: &Client, name: &str, patch: &Value) -> Result<(), Error> {
        self.settle("patch", name, send(client, self.0.patch(name, &params(), &Patch::Merge(patch))).await)
    }

    /// What the API server would store.
    pub(crate) async fn try_patch(&self, client: &Client, name: &str, patch: &Value) -> Result<Value, Error> {
        let request = self.0.patch(name, &params().dry_run(), &Patch::Merge(patch));
        send(client, request).await.map_err(self.failure("patch", name))
    }

    /// Sends the merge patch that `decide` makes of the object, and starts over if that has changed meanwhile.
    pub(crate) async fn edit(
        &self,
        client: &Client,
        name: &str,
        subresource: Option<&str>,
        decide: impl Fn(&Value) -> Option<Value>,
    ) -> Result<(), Error> {
        let mut conflicts = 0;
        while let Some(live) = self.find(client, name).await? {
            let Some(mut patch) = decide(&live) else { break };
            patch["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"].clone();
            let request = match subresource {
                Some(part) => self.0.patch_subresource(part, name, &params(), &Patch::Merge(patch)),
                None => self.0.patch(name, &params(), &Patch::Merge(patch)),
            };
            match send(client, request).await {
                Err(error) if error.code() == Some(409) && conflicts < MOST_CONFLICTS => conflicts += 1,
                answer => return self.settle("patch", name, answer),
            }
        }
        Ok(())
    }

    pub(crate) async fn apply(&self, client: &Client, object: &Value) -> Result<(), Error> {
        let request =
            self.0.patch(name_of(object), &PatchParams::apply(MANAGER).force(), &Patch::Apply(object));
        send::<IgnoredAny>(client, request).await.map(drop).map_err(self.failure("write", name_of(object)))
    }

    pub(crate) async fn scale(&self, client: &Client, name: &str, replicas: u64) -> Result<(), Error> {
        let patch = Patch::Merge(json!({"spec": {"replicas": replicas}}));
        self.settle(
            "scale",
            name,
            send(client, self.0.patch_subresource("scale", name, &params(), &patch)).await,
        )
    }

    pub(crate) async fn delete(&self, client: &Client, name: &str) -> Result<(), Error> {
        self.settle("delete", name, send(client, self.0.delete(name, &DeleteParams::background())).await)
    }

    pub(crate) async fn delete_all(&self, client: &Client, selection: ListParams) -> Result<(), Error> {
        self.settle(
            "delete",
            "",
            send(client, self.0.delete_collection(&DeleteParams::default(), &selection)).await,
        )
    }
}
