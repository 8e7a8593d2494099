//! The annotations with which a person steers a driver's rollout.

use gpu_driver_api::keys;
use gpu_driver_render::{Kind, Recipe};
use gpu_driver_upgrade::Release;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::assessment::version_of;
use super::driver::Driver;

#[derive(Clone, Debug, Default)]
pub(super) struct Asked {
    pause: Option<String>,
    expedite: Option<String>,
    abort: Option<String>,
}

impl Asked {
    pub(super) fn of(meta: &ObjectMeta, kind: Kind) -> Self {
        // A ClusterPolicy has one rollout, which is its driver's.
        let annotations = meta.annotations.as_ref().filter(|_| kind != Kind::PolicyVgpuManager);
        let value = |key| annotations?.get(key).cloned();
        Self { pause: value(keys::PAUSE), expedite: value(keys::EXPEDITE), abort: value(keys::ABORT) }
    }
}

impl Driver {
    /// [`Self::release`], with its versions and what has been asked of it.
    pub(super) fn steered_release(&self) -> Release<'_> {
        let mut release = self.release();
        release.keeps_records = true;
        release.pause = self.asked.pause.as_deref();
        release.expedite = self.asked.expedite.as_deref();
        release.abort = self.asked.abort.as_deref();
        release.version = version_of(self.spec_recipe.as_ref().map_or("", Recipe::image));
        release.version_in_force = version_of(self.description.as_ref().map_or("", |it| it.recipe.image()));
        release
    }
}
