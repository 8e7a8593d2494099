//! Another controller, which undoes what the operator writes.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use futures::StreamExt;
use http::Method;
use kube::api::DynamicObject;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::cluster::{MERGE_PATCH, status_code};
use crate::{Lab, RETRY_PAUSE};

/// The controller of [`Lab::add_rival`]. It stops when dropped.
#[must_use]
pub struct Rival {
    writes: Arc<AtomicUsize>,
    _watch: JoinSet<()>,
}

impl Rival {
    /// How many patches it has made.
    pub fn writes(&self) -> usize {
        self.writes.load(Ordering::Relaxed)
    }
}

impl Lab {
    /// Starts a controller that shows `undo` each object of `kind`, now and whenever it changes, and at once
    /// applies the merge patch that it returns, if any.
    pub async fn add_rival(
        &self,
        kind: &str,
        undo: impl Fn(&Value) -> Option<Value> + Send + 'static,
    ) -> Result<Rival> {
        let (cluster, resource) = (self.cluster.clone(), self.cluster.resource(kind).await?);
        let api = Api::<DynamicObject>::all_with(self.client(), &resource.api_resource(kind));
        let writes = Arc::new(AtomicUsize::new(0));
        let (counter, mut watch) = (writes.clone(), JoinSet::new());
        watch.spawn(async move {
            let mut objects = pin!(watcher(api, watcher::Config::default()).applied_objects());
            while let Some(object) = objects.next().await {
                let Ok(object) = object else {
                    tokio::time::sleep(RETRY_PAUSE).await;
                    continue;
                };
                let Some(mut patch) = undo(&json!(object)) else { continue };
                // On a conflict the watch brings the newer object, so no write is counted twice.
                patch["metadata"]["resourceVersion"] = json!(object.resource_version());
                let collection = resource.collection(&object.namespace().unwrap_or_default());
                let path = format!("{collection}/{}", object.name_any());
                match cluster.send(Method::PATCH, &path, MERGE_PATCH, &patch).await {
                    Ok(_) => _ = counter.fetch_add(1, Ordering::Relaxed),
                    Err(error) if matches!(status_code(&error), Some(404 | 409)) => {}
                    Err(error) => eprintln!("the rival controller failed: {error:#}"),
                }
            }
        });
        Ok(Rival { writes, _watch: watch })
    }
}
