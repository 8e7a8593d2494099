//! DeviceClasses and claims, in the version of their API that the cluster serves.

use gpu_driver_api::FieldError;
use k8s_openapi::api::core::v1::PodResourceClaim;
use serde_json::json;

use crate::companion::DRA;
use crate::components::context::Context;
use crate::pod::Pod;
use crate::{Companion, CompanionKind};

/// The name of the DRA driver of GPUs, and of its class of whole GPUs.
pub(crate) const GPUS: &str = "gpu.nvidia.com";

/// The version of the API to write.
pub(crate) fn version<'a>(context: &'a Context) -> Result<&'a str, FieldError> {
    context.platform().dra_version.as_deref().ok_or_else(|| {
        FieldError::new(
            format!("spec.{}", if context.identity.name.starts_with("dcgm") { context.identity.name } else { "draDriver" }),
            "the cluster does not serve resource.k8s.io; turn on Dynamic Resource Allocation, or use a ClusterPolicy",
        )
    })
}

/// A class of the devices of `driver` whose attributes meet all `conditions`, such as `type == 'gpu'`.
pub(crate) fn device_class(
    context: &Context,
    name: &str,
    driver: &str,
    conditions: &[&str],
) -> Result<Companion, FieldError> {
    let mut terms = vec![format!("device.driver == '{driver}'")];
    terms.extend(conditions.iter().map(|condition| format!("device.attributes['{driver}'].{condition}")));
    let class = json!({
        "apiVersion": format!("{DRA}/{}", version(context)?),
        "kind": "DeviceClass",
        "metadata": context.meta.global(name),
        "spec": {"selectors": [{"cel": {"expression": terms.join(" && ")}}]},
    });
    Ok(Companion::new(CompanionKind::DeviceClass, name, &class))
}

/// A claim for admin access, which takes no device away from other pods.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    pub(crate) template: &'static str,
    /// Its name in the pod, and that of its one request.
    pub(crate) name: &'static str,
    pub(crate) class: &'static str,
    /// All of the node's devices, or else one.
    pub(crate) takes_all: bool,
}

impl Claim {
    pub(crate) const fn all_gpus(template: &'static str) -> Self {
        Self { template, name: "admin-gpus", class: GPUS, takes_all: true }
    }

    pub(crate) fn template(self, context: &Context) -> Result<Companion, FieldError> {
        let version = version(context)?;
        let mut request =
            json!({"deviceClassName": self.class, "adminAccess": true, "allocationMode": "All"});
        if !self.takes_all {
            (request["allocationMode"], request["count"]) = ("ExactCount".into(), 1.into());
        }
        Ok(Companion::claim_template(
            version,
            json!(context.meta.namespaced(self.template)),
            self.name,
            request,
        ))
    }

    pub(crate) fn give_to(self, pod: &mut Pod) {
        pod.spec.resource_claims = Some(vec![PodResourceClaim {
            name: self.name.into(),
            resource_claim_template_name: Some(self.template.into()),
            ..PodResourceClaim::default()
        }]);
    }
}
