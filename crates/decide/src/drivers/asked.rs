//! The annotations with which a person steers a driver's rollout.

use gpu_driver_api::keys;
use gpu_driver_render::{Kind, Recipe};
use gpu_driver_upgrade::Release;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::driver::Driver;
use crate::store::Store;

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
    /// Reports the annotations that have no effect, and drops those that would have too much.
    pub(super) fn check_asked(&mut self, store: &Store) {
        let missing = store.fields_missing_from_crd(self.id.kind);
        // Without a record of the rollout that they were meant for, they would apply to every later one.
        if missing.iter().any(|path| ["status.rollout", "status.rollout.abort"].contains(&&**path)) {
            for (key, value) in
                [(keys::EXPEDITE, self.asked.expedite.take()), (keys::ABORT, self.asked.abort.take())]
            {
                let note = format!("annotation {key} needs newer CRDs; run `gpu-driver-operator apply-crds`");
                self.not_acted_on.extend(value.map(|_| note));
            }
        }
    }

    /// The note for a ClusterPolicy that is asked to steer a rollout, though it runs no driver.
    pub(crate) fn asked_in_vain(&self) -> Option<String> {
        let Asked { pause, expedite, abort } = &self.asked;
        let all = [(keys::PAUSE, pause), (keys::EXPEDITE, expedite), (keys::ABORT, abort)];
        let (key, _) = all.into_iter().find(|(_, value)| value.is_some() && self.kind.is_policy())?;
        Some(format!("annotation {key}: it runs no driver of its own; annotate each NVIDIADriver"))
    }

    /// [`Self::release`], with its versions and what has been asked of it.
    pub(super) fn steered_release(&self) -> Release<'_> {
        let mut release = self.release();
        release.pause = self.asked.pause.as_deref();
        release.expedite = self.asked.expedite.as_deref();
        release.abort = self.asked.abort.as_deref();
        release.version = version_of(self.spec_recipe.as_ref().map_or("", Recipe::image));
        release.version_in_force = version_of(self.description.as_ref().map_or("", |it| it.recipe.image()));
        release
    }
}

/// The tag of an image or, if it has none, its digest.
pub(super) fn version_of(image: &str) -> &str {
    let (name, digest) = image.split_once('@').unwrap_or((image, ""));
    let file = name.rsplit('/').next().unwrap_or_default();
    file.split_once(':').map_or(digest, |(_, tag)| tag)
}
