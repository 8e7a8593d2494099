//! The first step of an uninstall: refusing, or draining, while GPU pods need a driver that would go.

use std::pin::pin;

use futures::StreamExt;
use gpu_driver_api::keys;
use gpu_driver_decide::{Object, ResourceId, ResourceKind};
use gpu_driver_model::{Claim, Claims, Named};
use gpu_driver_node::{send, watch};
use gpu_driver_watch::api_resource;
use kube::Client;
use kube::api::{ApiResource, DeleteParams, ListParams};
use kube::core::Request;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use crate::removal::{GpuPods, Workloads};
use crate::waiting::{absent_is_fine, wait_until};
use crate::{Cleanup, Error};

/// Returns once no GPU pod would lose its driver, or at once if they are to be ignored.
pub(crate) async fn protect(client: &Client, options: &Cleanup) -> Result<(), Error> {
    if options.gpu_pods == GpuPods::Ignore {
        return Ok(());
    }
    let resources = resources_that_go(client, options).await?;
    let all: Vec<_> = resources.iter().map(|(id, _)| id.clone()).collect();
    let workloads = read_workloads(client, &options.namespace).await?;
    let pods = workloads.gpu_pods_of(&all);
    if pods.is_empty() {
        return Ok(());
    }
    if options.gpu_pods == GpuPods::Refuse {
        return Err(Error::GpuPodsRun(pods));
    }
    for (id, _) in resources.iter().filter(|(_, resource)| !is_drained_on_deletion(resource)) {
        if !workloads.gpu_pods_of(std::slice::from_ref(id)).is_empty() {
            return Err(Error::CannotDrain(describe(id)));
        }
    }
    drop(workloads);

    // The components stay until the NVIDIADrivers have gone, so that the other nodes work meanwhile.
    let (drivers, others): (Vec<_>, Vec<_>) =
        all.into_iter().partition(|id| id.kind == ResourceKind::NvidiaDriver);
    delete_and_wait(client, &drivers).await?;
    delete_and_wait(client, &others).await
}

/// Without the finalizer, the garbage collector would take the driver pods at once.
fn is_drained_on_deletion(resource: &Value) -> bool {
    let mut finalizers = resource["metadata"]["finalizers"].as_array().into_iter().flatten();
    finalizers.any(|name| name == keys::FINALIZER)
}

fn describe(id: &ResourceId) -> String {
    format!("{} {}", id.kind.api().kind, id.name)
}

async fn resources_that_go(client: &Client, options: &Cleanup) -> Result<Vec<(ResourceId, Value)>, Error> {
    let mut found = Vec::new();
    for &kind in ResourceKind::ALL {
        let list: Value = send(client, kind.requests().list(&ListParams::default()))
            .await
            .or_else(absent_is_fine)
            .map_err(Error::while_trying_to(format!("list {}", kind.api().plural)))?;
        for resource in list["items"].as_array().into_iter().flatten() {
            let name = resource["metadata"]["name"].as_str().unwrap_or_default();
            let id = ResourceId { kind, name: name.into() };
            if options.delete_crds || options.resources.contains(&id) {
                found.push((id, resource.clone()));
            }
        }
    }
    Ok(found)
}

async fn read_workloads(client: &Client, namespace: &str) -> Result<Workloads, Error> {
    Ok(Workloads {
        namespace: namespace.into(),
        daemon_sets: list(client, &api_resource("apps", "v1", "daemonsets"), Some(namespace)).await?,
        nodes: list(client, &api_resource("", "v1", "nodes"), None).await?,
        claims: read_claims(client).await?,
        pods: list(client, &api_resource("", "v1", "pods"), None).await?,
    })
}

async fn list<T>(client: &Client, kind: &ApiResource, namespace: Option<&str>) -> Result<Vec<T>, Error>
where
    T: Named + DeserializeOwned + Clone + Send + 'static,
{
    let what = format!("the {} are listed", kind.plural);
    wait_until(&what, watch(client, kind, namespace, "", ""), |_| true).await
}

/// From the newest version of the DRA API that the cluster serves, if it serves any.
async fn read_claims(client: &Client) -> Result<Claims, Error> {
    for version in Claim::VERSIONS {
        let claims = Request::new(format!("/apis/resource.k8s.io/{version}/resourceclaims"));
        match send::<IgnoredAny>(client, claims.list(&ListParams::default().limit(1))).await {
            Ok(_) => {
                let kind = api_resource("resource.k8s.io", version, "resourceclaims");
                return Ok(list::<Claim>(client, &kind, None).await?.into_iter().collect());
            }
            Err(error) if error.code() == Some(404) => {}
            Err(error) => return Err(Error::while_trying_to("list resourceclaims")(error)),
        }
    }
    Ok(Claims::default())
}

async fn delete_and_wait(client: &Client, resources: &[ResourceId]) -> Result<(), Error> {
    for id in resources {
        send::<IgnoredAny>(client, id.kind.requests().delete(&id.name, &DeleteParams::background()))
            .await
            .or_else(absent_is_fine)
            .map_err(Error::while_trying_to(format!("delete {}", describe(id))))?;
    }
    for id in resources {
        tracing::info!(
            "waiting until the operator has drained the nodes of {}; `kubectl gpu-driver status` shows what they wait for",
            describe(id)
        );
        wait_until_gone(client, id).await?;
    }
    Ok(())
}

/// There is no deadline, since a drain lasts as long as its budgets and jobs say.
async fn wait_until_gone(client: &Client, id: &ResourceId) -> Result<(), Error> {
    let changes = watch::<Object>(client, &id.kind.api(), None, "", &format!("metadata.name={}", id.name));
    let (mut changes, mut left) = (pin!(changes), Vec::new());
    while let Some(change) = changes.next().await {
        match change.into_update() {
            Ok(update) => {
                update.fold_into(&mut left);
                if left.is_empty() {
                    break;
                }
            }
            Err(error) if matches!(error.code(), Some(401 | 403)) => {
                return Err(Error::while_trying_to(format!("watch {}", describe(id)))(error));
            }
            Err(error) => tracing::warn!("watching {}: {error}", describe(id)),
        }
    }
    Ok(())
}
