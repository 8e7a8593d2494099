//! Installing and upgrading the CRDs, which Helm does only once.

use gpu_driver_api::{keys, may_replace_compute_domain_crd};
use gpu_driver_decide::Object;
use gpu_driver_node::send;
use gpu_driver_watch::api_resource;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{ApiResource, DynamicObject, GetParams, Patch, PatchParams};
use kube::core::Request;
use kube::{Client, Resource, ResourceExt};
use serde::de::IgnoredAny;

use crate::Error;
use crate::waiting::wait_until;

fn crd_kind() -> ApiResource {
    api_resource("apiextensions.k8s.io", "v1", "customresourcedefinitions")
}

pub(crate) fn collection() -> Request {
    Request::new(DynamicObject::url_path(&crd_kind(), None))
}

/// Creates or updates the operator's three CRDs, also over NVIDIA's, and waits until they are served. Those of
/// compute domains are updated only where they are ours: they may belong to someone else's DRA driver.
pub async fn apply_crds(client: &Client) -> Result<(), Error> {
    for crd in gpu_driver_api::crds() {
        apply(client, &crd).await?;
    }
    for mut crd in gpu_driver_api::compute_domain_crds() {
        let name = crd.name_any();
        match send(client, collection().get(&name, &GetParams::default())).await {
            Ok(installed) if may_replace_compute_domain_crd(&installed, &crd) => {
                // Someone else may replace it between the read and the write.
                crd.metadata.resource_version = installed.metadata.resource_version;
                apply(client, &crd).await?;
            }
            Ok(_) => {
                tracing::info!("CRD {name} is someone else's or a later release's, and is left as it is")
            }
            Err(error) if error.code() == Some(404) => apply(client, &crd).await?,
            Err(error) => return Err(Error::while_trying_to(format!("read CRD {name}"))(error)),
        }
    }
    Ok(())
}

async fn apply(client: &Client, crd: &CustomResourceDefinition) -> Result<(), Error> {
    let name = &crd.name_any();
    let request =
        collection().patch(name, &PatchParams::apply(keys::FIELD_MANAGER).force(), &Patch::Apply(crd));
    send::<IgnoredAny>(client, request).await.map_err(Error::while_trying_to(format!("apply CRD {name}")))?;

    let watch =
        gpu_driver_node::watch::<Object>(client, &crd_kind(), None, "", &format!("metadata.name={name}"));
    let established = |crd: &Object| {
        let mut conditions = crd.json()["status"]["conditions"].as_array().into_iter().flatten();
        conditions.any(|condition| condition["type"] == "Established" && condition["status"] == "True")
    };
    wait_until(&format!("CRD {name} is served"), watch, |all| all.iter().any(established)).await?;
    tracing::info!("CRD {name} is up to date");
    Ok(())
}
