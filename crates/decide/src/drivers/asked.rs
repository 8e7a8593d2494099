//! The annotations with which a person steers a driver's rollout.

use gpu_driver_api::{Rollout, keys};
use gpu_driver_render::Kind;
use gpu_driver_upgrade::Release;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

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

    /// Drops the annotations that would have too much effect under a CRD that lacks these fields, with a note for each.
    pub(super) fn drop_unrecordable(&mut self, missing: &[String]) -> Vec<String> {
        // Without a record of the rollout that they were meant for, they would apply to every later one.
        if !missing.iter().any(|path| ["status.rollout", "status.rollout.abort"].contains(&&**path)) {
            return Vec::new();
        }
        let dropped = [(keys::EXPEDITE, self.expedite.take()), (keys::ABORT, self.abort.take())];
        let note =
            |(key, _)| format!("annotation {key} needs newer CRDs; run `gpu-driver-operator apply-crds`");
        dropped.into_iter().filter(|(_, value)| value.is_some()).map(note).collect()
    }

    /// The note for a ClusterPolicy that is asked to steer a rollout, though it runs no driver.
    pub(super) fn in_vain(&self) -> Option<String> {
        let all = [(keys::PAUSE, &self.pause), (keys::EXPEDITE, &self.expedite), (keys::ABORT, &self.abort)];
        let (key, _) = all.into_iter().find(|(_, value)| value.is_some())?;
        Some(format!("annotation {key}: it runs no driver of its own; annotate each NVIDIADriver"))
    }

    /// Whether this rollout has been aborted, or is about to be by an annotation with its ID.
    pub(super) fn aborts(&self, stored: &Rollout) -> bool {
        let is_new = stored.abort.as_ref().is_none_or(|seen| seen.value != self.abort);
        stored.aborted == Some(true) || (is_new && self.abort.is_some() && self.abort == stored.id)
    }

    pub(super) fn steer<'a>(&'a self, release: &mut Release<'a>) {
        release.pause = self.pause.as_deref();
        release.expedite = self.expedite.as_deref();
        release.abort = self.abort.as_deref();
    }
}
