//! Emptying a node's build cache at an uninstall.

use gpu_driver_api::keys;

use super::build_cache::cache;
use super::pre_pull::{bound_to, confined};
use crate::pod::launcher::VALIDATOR;
use crate::pod::{Container, Pod};
use crate::{Site, fingerprint};

/// The pod that empties the build cache of one node, from an image that has `nvidia-validator`.
pub fn purge_pod(node: &str, site: &Site) -> k8s_openapi::api::core::v1::Pod {
    let mut container = Container::new("purge", &site.validator_image, &Default::default())
        .command(&[VALIDATOR, "build-cache", "purge"])
        .mount(cache());
    container.pull_secrets.clone_from(&site.validator_pull_secrets);
    container.spec = confined(container.spec);
    let spec = Pod { containers: vec![container], ..Pod::default() }.into_spec();
    let name = format!("nvidia-driver-purge-{}", fingerprint(&node));
    let mut pod = bound_to(node, &name, spec);
    pod.metadata.labels = Some([(keys::APP.into(), PURGE_APP.into())].into());
    pod
}

/// The `app` label of a [`purge_pod`].
pub const PURGE_APP: &str = "nvidia-driver-purge";
