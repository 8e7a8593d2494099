names! {
    /// Where a node is in a driver upgrade: the value of [`keys::UPGRADE_STATE`](crate::keys::UPGRADE_STATE).
    pub enum UpgradeState {
        /// Queued for a slot.
        Required = "upgrade-required",
        /// Admitted and about to be cordoned. Read, but never written: admission and cordon are one patch.
        CordonRequired = "cordon-required",
        /// Waiting for the selected jobs to end.
        WaitForJobsRequired = "wait-for-jobs-required",
        /// GPU pods are being evicted.
        PodDeletionRequired = "pod-deletion-required",
        /// The whole node is being drained.
        DrainRequired = "drain-required",
        /// The driver pod is being replaced.
        PodRestartRequired = "pod-restart-required",
        /// Waiting for the validator.
        ValidationRequired = "validation-required",
        /// About to be uncordoned. Read, but never written: uncordon and finish are one patch.
        UncordonRequired = "uncordon-required",
        /// Up to date.
        Done = "upgrade-done",
        /// A step failed. The node goes on by itself once the cause is gone.
        Failed = "upgrade-failed",
    }
}

impl UpgradeState {
    /// Whether a node in this state has been admitted and has not finished. Failed nodes count.
    pub const fn in_progress(self) -> bool {
        !matches!(self, Self::Required | Self::Done)
    }
}
