//! What runs once, before and after the GPU driver operator: applying its CRDs, and cleaning up behind it.
//!
//! The program that uses this crate chooses the TLS library, with features of `kube`.

mod build_caches;
mod claim_holders;
mod cleanup;
mod crds;
mod gpu_pods;
mod helm;
mod removal;
mod waiting;

pub use cleanup::cleanup;
pub use crds::apply_crds;
pub use gpu_driver_decide::{ResourceId, ResourceKind};
pub use helm::{call_off_uninstall, helm_record};
pub use removal::{Cleanup, GpuPods};

/// Why it cannot go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A request failed.
    #[error("cannot {doing}")]
    Request {
        /// What it was for.
        doing: String,
        /// The cause.
        source: gpu_driver_node::RequestError,
    },
    /// Something did not happen in time.
    #[error("gave up waiting until {0}; it is safe to run this again")]
    TimedOut(String),
    /// Cleaning up would take the DRA plugin from under this pod. Nothing has been changed.
    #[error(
        "pod {0} holds a ResourceClaim, and could not end without the DRA plugin; end it or delete the GPUCluster \
         first, or keep the plugin with --keep-shared-labels"
    )]
    ClaimHeld(String),
    /// These pods would lose their driver. Nothing has been changed.
    #[error(
        "nothing was changed, because GPU pods would lose their driver: {}. End them and try again, or set the \
         chart's value uninstall.gpuPods (the flag --gpu-pods) to Drain or Ignore, or keep the drivers with \
         keepResources=true",
        removal::name_some(.0)
    )]
    GpuPodsRun(Vec<String>),
    /// Deleting this resource would not drain its nodes. Nothing has been changed.
    #[error(
        "nothing was changed, because {0} has GPU pods and lacks the operator's finalizer, so its nodes would \
         not be drained; start the operator and try again, or end the pods"
    )]
    CannotDrain(String),
}

impl Error {
    /// Whether a clean-up has declined to go on because of pods that run. Trying again at once would not help.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::ClaimHeld(_) | Self::GpuPodsRun(_) | Self::CannotDrain(_))
    }

    fn while_trying_to(doing: impl Into<String>) -> impl FnOnce(gpu_driver_node::RequestError) -> Self {
        |source| Self::Request { doing: doing.into(), source }
    }
}
