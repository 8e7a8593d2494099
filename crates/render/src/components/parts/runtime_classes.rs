//! The RuntimeClasses for the handlers that the toolkit adds to each node's runtime.

use std::collections::BTreeSet;

use gpu_driver_api::{FieldError, keys};
use k8s_openapi::api::node::v1::RuntimeClass;

use crate::components::Objects;
use crate::components::context::{Context, Gpus, Identity};
use crate::components::policy::Policy;
use crate::lists::string_map;
use crate::meta::labelled;
use crate::{Companion, CompanionKind};

pub(crate) const IDENTITY: Identity =
    Identity { name: "runtimeClasses", state: "pre-requisites", deploy_label: None, gpus: Gpus::Unaided };

pub(crate) fn objects(context: &Context, policy: &Policy) -> Result<Objects, FieldError> {
    // With contradictory settings, the classes that exist must stay as they are.
    policy.injection(context)?;
    let mut names = BTreeSet::from([policy.runtime_class()?]);
    if policy.has_cdi() {
        names.extend(["nvidia-cdi", "nvidia-legacy"]);
    }
    let class = |name: &str| {
        let metadata = labelled(context.meta.global(name), string_map([(keys::COMPONENT, "gpu-operator")]));
        let class = RuntimeClass { metadata, handler: name.into(), ..RuntimeClass::default() };
        Companion::new(CompanionKind::RuntimeClass, name, &class)
    };
    Ok(Objects { daemon_sets: Vec::new(), companions: names.into_iter().map(class).collect() })
}
