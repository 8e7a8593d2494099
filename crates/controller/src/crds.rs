//! Installing and upgrading the CRDs, which Helm does only once.

use gpu_driver_decide::Object;
use gpu_driver_node::send;
use gpu_driver_watch::api_resource;
use kube::api::{ApiResource, DynamicObject};
use kube::core::Request;
use kube::{Client, Resource};
use serde::de::IgnoredAny;

use crate::cleanup::wait_until;
use crate::{Error, requests};

fn crd_kind() -> ApiResource {
    api_resource("apiextensions.k8s.io", "v1", "customresourcedefinitions")
}

pub(crate) fn collection() -> Request {
    Request::new(DynamicObject::url_path(&crd_kind(), None))
}

/// Creates or updates the three CRDs, also over NVIDIA's, and waits until they are served.
pub async fn apply_crds(client: &Client) -> Result<(), Error> {
    for crd in gpu_driver_api::crds() {
        let name = crd.metadata.name.as_deref().unwrap_or_default();
        let request = requests::apply(&collection(), name, &crd);
        send::<IgnoredAny>(client, request)
            .await
            .map_err(Error::while_trying_to(format!("apply CRD {name}")))?;

        let watch =
            gpu_driver_node::watch::<Object>(client, &crd_kind(), None, "", &format!("metadata.name={name}"));
        let established = |crd: &Object| {
            let mut conditions = crd.json()["status"]["conditions"].as_array().into_iter().flatten();
            conditions.any(|condition| condition["type"] == "Established" && condition["status"] == "True")
        };
        wait_until(&format!("CRD {name} is served"), watch, |all| all.iter().any(established)).await?;
        tracing::info!("CRD {name} is up to date");
    }
    Ok(())
}
