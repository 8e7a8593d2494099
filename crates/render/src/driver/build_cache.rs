//! What the build cache adds to a driver pod. None of it is in a fingerprint, so a change restarts nothing.

use gpu_driver_model::build::{DIRECTORY, OFFERS, Offer, POD_UID, SETTINGS};
use gpu_driver_model::pod_spec;
use k8s_openapi::api::apps::v1::DaemonSet;
use serde_json::json;

use super::blueprint::Blueprint;
use crate::pod::launcher::{self, VALIDATOR};
use crate::pod::{Container, Mount, Pod};
use crate::{Companion, CompanionKind, Driver, Kind, Site, fingerprint};

/// The init container that provides the hook.
pub(super) const INSTALLER: &str = "build-cache";
pub(super) const CACHE_VOLUME: &str = "build-cache";
pub(super) const OFFERS_VOLUME: &str = "build-offers";
pub(super) const VOLUMES: [&str; 3] = [CACHE_VOLUME, OFFERS_VOLUME, launcher::VOLUME];
const HOOK: &str = "BASH_ENV";
const OFFERS_SUFFIX: &str = "-builds";

pub(super) fn is_own_variable(name: &str, value: &str) -> bool {
    name == SETTINGS || (name == HOOK && value.starts_with(launcher::DIRECTORY))
}

pub(super) fn cache() -> Mount {
    Mount::host(CACHE_VOLUME, DIRECTORY).created()
}

impl Driver {
    /// Whether its spec turns the build cache on.
    pub fn asks_for_build_cache(&self) -> bool {
        self.build_cache.enabled == Some(true)
    }

    /// Why its pods do without the build cache that its spec asks for.
    pub fn why_no_build_cache(&self, site: &Site) -> Option<&'static str> {
        let (install, asked) = (&self.recipe.install, &self.build_cache);
        if !self.asks_for_build_cache() {
            return (asked.share == Some(true)).then_some("`share` needs `enabled` too");
        }
        let obstacles = [
            (install.precompiled, "a precompiled driver compiles nothing"),
            (![Kind::Gpu, Kind::PolicyDriver].contains(&install.kind), "it does not serve vGPU drivers"),
            (site.openshift.is_some(), "it does not serve OpenShift"),
            (
                install.gds.is_some() || install.gdrcopy.is_some(),
                "GDS and GDRCopy may need the kernel headers, which it leaves out",
            ),
            (install.env.iter().any(|it| it.name == HOOK), "it needs the variable BASH_ENV, which env sets"),
            (site.validator_image.is_empty(), "VALIDATOR_IMAGE is not set on the operator"),
        ];
        obstacles.into_iter().find_map(|(applies, why)| applies.then_some(why))
    }

    /// Adds it to the pod of the DaemonSet with this `name`.
    pub(super) fn add_build_cache(&self, pod: &mut Pod, blueprint: &Blueprint, name: &str) {
        let Blueprint { install, site, .. } = blueprint;
        if !self.asks_for_build_cache() || self.why_no_build_cache(site).is_some() {
            return;
        }
        let mut installer = blueprint
            .container(INSTALLER, &site.validator_image, &blueprint.pod.manager_pull_policy)
            .unprivileged()
            .command(&[VALIDATOR, "build-cache", "install", launcher::DIRECTORY])
            .mount(launcher::mount());
        installer.pull_secrets.extend_from_slice(&site.validator_pull_secrets);
        pod.init_containers.push(installer);

        let mut env = install.env.clone();
        env.sort_by(|one, other| one.name.cmp(&other.name));
        let offers = Mount::config_map(OFFERS_VOLUME, &Offers::name(name), OFFERS.0).optional().read_only();
        let hooked = |driver: Container| {
            driver
                .env(HOOK, &format!("{}/hook.sh", launcher::DIRECTORY))
                .env(SETTINGS, &fingerprint(&(&install.args, env, &install.secret_env)))
                .env_from(POD_UID, "metadata.uid")
                .mounts([cache(), launcher::mount().read_only()])
                .mounts((self.build_cache.share == Some(true)).then_some(offers))
        };
        if let Some(driver) = pod.containers.first_mut() {
            *driver = hooked(driver.clone());
        }
    }
}

/// The ConfigMap that tells the nodes of one DaemonSet what its builders serve. No node's pod may write it.
#[derive(Clone, Copy, Debug)]
pub struct Offers<'a>(pub &'a DaemonSet);

impl Offers<'_> {
    /// Its name, given that of the DaemonSet.
    pub fn name(daemon_set: &str) -> String {
        format!("{daemon_set}{OFFERS_SUFFIX}")
    }

    /// The name of the DaemonSet, given its own.
    pub fn daemon_set(config_map: &str) -> Option<&str> {
        config_map.strip_suffix(OFFERS_SUFFIX)
    }

    /// Whether the DaemonSet's pods read it.
    pub fn is_read(&self) -> bool {
        let mut volumes = pod_spec(self.0).into_iter().flat_map(|spec| spec.volumes.iter().flatten());
        volumes.any(|volume| volume.name == OFFERS_VOLUME)
    }

    /// It goes with the DaemonSet.
    pub fn listing(&self, offers: &[Offer]) -> Companion {
        let set = &self.0.metadata;
        let name = Self::name(set.name.as_deref().unwrap_or_default());
        let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": set.name, "uid": set.uid});
        let lines: String = offers.iter().map(|offer| format!("{offer}\n")).collect();
        let object = json!({
            "apiVersion": "v1", "kind": "ConfigMap",
            "metadata": {"name": name, "namespace": set.namespace, "ownerReferences": [owner]},
            "data": {OFFERS.1: lines},
        });
        Companion::new(CompanionKind::ConfigMap, &name, &object)
    }
}
