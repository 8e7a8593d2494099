names! {
    /// Why a driver or a node is where it is. Conditions, Events, metrics and the plugin all use these.
    pub enum Reason {
        /// Everything is as the spec asks.
        Reconciled = "Reconciled",
        /// There is neither a ClusterPolicy nor a GPUCluster.
        NoConfiguration = "NoConfiguration",
        /// The spec cannot be used, or the API server refused an object made from it.
        ReconcileFailed = "ReconcileFailed",
        /// A ConfigMap or Secret that the spec names does not exist, or lacks a key.
        MissingReference = "MissingReference",
        /// Two drivers select the same node, or a selector is not allowed.
        ConflictingNodeSelector = "ConflictingNodeSelector",
        /// The driver owns no node.
        NoGpuNodes = "NoGPUNodes",
        /// No node has discovery labels, and none is labelled by hand.
        NfdLabelsMissing = "NFDLabelsMissing",
        /// The node's operating system or kernel cannot be told.
        UnknownOs = "UnknownOS",
        /// A driver pod is missing or not ready.
        DriverNotReady = "DriverNotReady",
        /// A taint keeps the driver pod off the node.
        UntoleratedTaint = "UntoleratedTaint",
        /// The driver pod is outdated and automatic upgrades are off.
        AutoUpgradeOff = "AutoUpgradeOff",
        /// The node starts once its GPU pods have ended.
        WaitingForIdle = "WaitingForIdle",
        /// As many nodes are upgrading as `maxParallelUpgrades` allows.
        WaitingForSlot = "WaitingForSlot",
        /// As many nodes are cordoned or not ready as `maxUnavailable` allows.
        TooManyUnavailable = "TooManyUnavailable",
        /// As many nodes of this domain are unavailable as `topology.maxUnavailable` allows.
        TopologyBudget = "TopologyBudget",
        /// The node has the skip label.
        Skipped = "Skipped",
        /// The node's kubelet is not ready.
        NodeNotReady = "NodeNotReady",
        /// The node is being deleted, or an autoscaler is removing it.
        NodeBeingRemoved = "NodeBeingRemoved",
        /// The driver that the node needs cannot be rolled out now.
        DriverUnavailable = "DriverUnavailable",
        /// The rollout is paused.
        Paused = "Paused",
        /// No maintenance window is open.
        OutsideWindow = "OutsideWindow",
        /// The canaries are upgrading or soaking.
        WaitingForCanary = "WaitingForCanary",
        /// The canaries have passed, and the policy asks for a person's consent.
        AwaitingPromotion = "AwaitingPromotion",
        /// Too many nodes, or a canary, have failed.
        Halted = "Halted",
        /// The new driver failed, and the last one that was ready everywhere is in force.
        RolledBack = "RolledBack",
        /// The new images are being pulled before the node is cordoned.
        PrePulling = "PrePulling",
        /// An image cannot be pulled.
        ImagePullFailed = "ImagePullFailed",
        /// Pods that match `waitForCompletion.podSelector` still run.
        WaitingForJobs = "WaitingForJobs",
        /// Pods are being evicted.
        Evicting = "Evicting",
        /// A PodDisruptionBudget forbids an eviction.
        DisruptionBudget = "DisruptionBudget",
        /// A pod that must go has no controller to bring it back.
        UnmanagedPod = "UnmanagedPod",
        /// A pod that must go would lose its emptyDir.
        EmptyDirPod = "EmptyDirPod",
        /// A DaemonSet pod or a static pod uses the GPU, and would come straight back.
        DaemonSetPod = "DaemonSetPod",
        /// Pods were still there at the deadline.
        EvictionTimedOut = "EvictionTimedOut",
        /// The driver pod is being replaced.
        Restarting = "Restarting",
        /// A container of the new driver pod has restarted more than 10 times.
        DriverCrashLooping = "DriverCrashLooping",
        /// The new driver pod was not ready within `restartTimeoutSeconds`.
        RestartTimedOut = "RestartTimedOut",
        /// The validator pod is not ready yet.
        Validating = "Validating",
        /// The validator pod was not ready within `validation.timeoutSeconds`.
        ValidationFailed = "ValidationFailed",
        /// The API server refused a write for this node.
        WriteFailed = "WriteFailed",
        /// The node's upgrade state label has a value that this operator does not know.
        UnknownState = "UnknownState",
    }
}

impl Reason {
    /// What an administrator can do about it.
    pub const fn advice(self) -> &'static str {
        match self {
            Self::Reconciled => "Nothing.",
            Self::NoConfiguration => {
                "Create a GPUCluster, or a ClusterPolicy with `driver.useNvidiaDriverCRD: true`."
            }
            Self::ReconcileFailed => "Correct the field that the message names.",
            Self::MissingReference => "Create it in the operator's namespace.",
            Self::ConflictingNodeSelector => "Change a selector so that one driver selects each node.",
            Self::NoGpuNodes => "Check the selector, and that GPU nodes have `nvidia.com/gpu.present=true`.",
            Self::NfdLabelsMissing => {
                "Install Node Feature Discovery, or label GPU nodes `nvidia.com/gpu.present=true`."
            }
            Self::UnknownOs => "Install Node Feature Discovery, or set `osTag`.",
            Self::DriverNotReady => "If it lasts, read the pod's events and logs.",
            Self::UntoleratedTaint => "Remove the taint, or add a toleration for it.",
            Self::AutoUpgradeOff => {
                "Set `upgradePolicy.autoUpgrade: true`, or empty the node and delete its driver pod."
            }
            Self::WaitingForIdle => "Wait, or end those pods.",
            Self::WaitingForSlot => "Wait, or raise the limit.",
            Self::TooManyUnavailable => "Bring nodes back, or raise the limit.",
            Self::TopologyBudget => "Bring nodes of the domain back, or raise the limit.",
            Self::Skipped => "Remove the label `nvidia.com/gpu-driver-upgrade.skip`.",
            Self::NodeNotReady => "Repair or delete the node.",
            Self::NodeBeingRemoved => "Nothing.",
            Self::DriverUnavailable => "Read the `Error` condition of that driver.",
            Self::Paused => "Run `kubectl gpu-driver resume`.",
            Self::OutsideWindow => "Wait for `status.rollout.nextWindow`, or change `windows`.",
            Self::WaitingForCanary => "Wait.",
            Self::AwaitingPromotion => "Run `kubectl gpu-driver promote`.",
            Self::Halted => "Fix or revert the spec, or remove what blocks the failed nodes.",
            Self::RolledBack => "Change the spec, or run `kubectl gpu-driver retry`.",
            Self::PrePulling => "Wait.",
            Self::ImagePullFailed => "Correct the version, repository or pull secrets.",
            Self::WaitingForJobs => "Wait, or set `waitForCompletion.timeoutSeconds`.",
            Self::Evicting => "Wait.",
            Self::DisruptionBudget => "Add replicas, or loosen the budget.",
            Self::UnmanagedPod => "Delete the pod, or set `podDeletion.force: true`.",
            Self::EmptyDirPod => "Delete the pod, or set `podDeletion.deleteEmptyDir: true`.",
            Self::DaemonSetPod => "Take it off the node, through its DaemonSet or its manifest.",
            Self::EvictionTimedOut => {
                "See why the pod does not end; look for finalizers and long grace periods."
            }
            Self::Restarting => "Wait.",
            Self::DriverCrashLooping => "Read its log, then fix or revert the spec.",
            Self::RestartTimedOut => "Read the pod's events and logs, then fix or revert the spec.",
            Self::Validating => "Wait.",
            Self::ValidationFailed => "Read its log. The node is released when it passes.",
            Self::WriteFailed => "Read the message; check admission webhooks and the operator's permissions.",
            Self::UnknownState => "Remove the label `nvidia.com/gpu-driver-upgrade-state`.",
        }
    }
}
