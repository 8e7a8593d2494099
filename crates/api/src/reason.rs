/// Declares each reason once, with what it means and what to do about it.
macro_rules! reasons {
    ($($variant:ident = $text:literal, $meaning:literal, $advice:literal;)*) => {
        names! {
            /// Why a driver or a node is where it is. Conditions, Events, metrics and the plugin all use these.
            pub enum Reason {
                $(#[doc = $meaning] $variant = $text,)*
            }
        }

        impl Reason {
            /// What it means, as a sentence.
            pub const fn meaning(self) -> &'static str {
                match self {
                    $(Self::$variant => $meaning,)*
                }
            }

            /// What an administrator can do about it.
            pub const fn advice(self) -> &'static str {
                match self {
                    $(Self::$variant => $advice,)*
                }
            }
        }
    };
}

reasons! {
    Reconciled = "Reconciled",
        "Everything is as the spec asks.",
        "Nothing.";
    NoConfiguration = "NoConfiguration",
        "There is no GPUCluster, and no ClusterPolicy that delegates to NVIDIADrivers.",
        "Create a GPUCluster, or a ClusterPolicy with `driver.useNvidiaDriverCRD: true`.";
    ReconcileFailed = "ReconcileFailed",
        "The spec cannot be used, or the API server refused an object made from it.",
        "Correct the field that the message names.";
    MissingReference = "MissingReference",
        "A ConfigMap or Secret that the spec names does not exist, or lacks a key.",
        "Create it in the operator's namespace.";
    ConflictingNodeSelector = "ConflictingNodeSelector",
        "Two drivers select the same node, or a selector is not allowed.",
        "Change a selector so that one driver selects each node.";
    NoGpuNodes = "NoGPUNodes",
        "The driver owns no node.",
        "Check the selector, and that GPU nodes have `nvidia.com/gpu.present=true`.";
    NfdLabelsMissing = "NFDLabelsMissing",
        "No node has discovery labels, and none is labelled by hand.",
        "Install Node Feature Discovery, or label GPU nodes `nvidia.com/gpu.present=true`.";
    UnknownOs = "UnknownOS",
        "The node's operating system or kernel cannot be told.",
        "Install Node Feature Discovery, or set `osTag`.";
    DriverNotReady = "DriverNotReady",
        "A driver pod is missing or not ready.",
        "If it lasts, read the pod's events and logs.";
    OperandNotReady = "OperandNotReady",
        "A ClusterPolicy or GPUCluster waits for a component, for its own driver, or for the upgrade of an NVIDIADriver.",
        "Read the blockers in its status, or in that of the NVIDIADriver.";
    UntoleratedTaint = "UntoleratedTaint",
        "A taint keeps the driver pod off the node.",
        "Remove the taint, or add a toleration for it.";
    Upgrading = "Upgrading",
        "Nodes are being upgraded.",
        "Wait.";
    AutoUpgradeOff = "AutoUpgradeOff",
        "The driver pod is outdated and automatic upgrades are off.",
        "Empty the node and delete its driver pod, or set `upgradePolicy.autoUpgrade: true` (not for vGPU hosts or sandbox workloads).";
    WaitingForIdle = "WaitingForIdle",
        "The node starts once its GPU pods have ended.",
        "Wait, or end those pods. Under `waitForIdleSeconds`, they are evicted when that time is up.";
    WaitingForSlot = "WaitingForSlot",
        "As many nodes are upgrading as `maxParallelUpgrades` allows.",
        "Wait, or raise the limit.";
    TooManyUnavailable = "TooManyUnavailable",
        "As many nodes are cordoned or not ready as `maxUnavailable` allows.",
        "Bring nodes back, or raise the limit.";
    TopologyBudget = "TopologyBudget",
        "As many nodes of this domain are unavailable as `topology.maxUnavailable` allows.",
        "Bring nodes of the domain back, or raise the limit.";
    Skipped = "Skipped",
        "The node has the skip label.",
        "Remove the label `nvidia.com/gpu-driver-upgrade.skip`.";
    NodeNotReady = "NodeNotReady",
        "The node's kubelet is not ready.",
        "Repair or delete the node.";
    NodeBeingRemoved = "NodeBeingRemoved",
        "The node is being deleted, or an autoscaler is removing it.",
        "Nothing.";
    DriverUnavailable = "DriverUnavailable",
        "The driver that the node needs cannot be rolled out now.",
        "Read the `Error` condition of that driver, or take the DaemonSet that the message names off the node.";
    Paused = "Paused",
        "The rollout is paused.",
        "Run `kubectl gpu-driver resume`.";
    OutsideWindow = "OutsideWindow",
        "No maintenance window is open.",
        "Wait for `status.rollout.nextWindow`, change `windows`, or run `kubectl gpu-driver expedite`.";
    WaitingForCanary = "WaitingForCanary",
        "The canaries are upgrading or soaking.",
        "Wait.";
    AwaitingPromotion = "AwaitingPromotion",
        "The canaries have passed, and the policy asks for a person's consent.",
        "Run `kubectl gpu-driver promote`.";
    Halted = "Halted",
        "Too many nodes, or a canary, have failed, or the rollout was aborted with no driver to go back to.",
        "Fix or revert the spec, or remove what blocks the failed nodes.";
    RolledBack = "RolledBack",
        "The new driver failed or its rollout was aborted, and the one that worked before is in force.",
        "Change the spec, or run `kubectl gpu-driver retry`.";
    PrePulling = "PrePulling",
        "The new images are being pulled before the node is cordoned.",
        "Wait.";
    ImagePullFailed = "ImagePullFailed",
        "An image cannot be pulled.",
        "Correct the version, repository or pull secrets.";
    WaitingForJobs = "WaitingForJobs",
        "Pods that match `waitForCompletion.podSelector` still run.",
        "Wait, or set `waitForCompletion.timeoutSeconds`.";
    Evicting = "Evicting",
        "Pods are being evicted.",
        "Wait.";
    DisruptionBudget = "DisruptionBudget",
        "A PodDisruptionBudget forbids an eviction.",
        "Add replicas, or loosen the budget.";
    UnmanagedPod = "UnmanagedPod",
        "A pod that must go has no controller to bring it back.",
        "Delete the pod, or set `podDeletion.force: true`; in a drain, `drain.force`.";
    EmptyDirPod = "EmptyDirPod",
        "A pod that must go would lose its emptyDir.",
        "Delete the pod, or set `podDeletion.deleteEmptyDir: true`; in a drain, `drain.deleteEmptyDir`.";
    DaemonSetPod = "DaemonSetPod",
        "A DaemonSet pod or a static pod uses the GPU, and would come straight back.",
        "Add the DaemonSet to `podDeletion.daemonSets`, or take the pod off the node.";
    EvictionTimedOut = "EvictionTimedOut",
        "Pods were still there at the deadline.",
        "See why the pod does not end; look for finalizers and long grace periods.";
    Restarting = "Restarting",
        "The driver pod is being replaced.",
        "Wait.";
    DriverCrashLooping = "DriverCrashLooping",
        "A container of the new driver pod has restarted more than 10 times.",
        "Read its log, then fix or revert the spec.";
    RestartTimedOut = "RestartTimedOut",
        "The new driver pod was not ready within `restartTimeoutSeconds`.",
        "Read the pod's events and logs, then fix or revert the spec.";
    Validating = "Validating",
        "The validator pods are not ready on the new driver yet, or the node's GPUs are not all back.",
        "Wait.";
    ValidationFailed = "ValidationFailed",
        "No validator pod became ready on the new driver within `validation.timeoutSeconds`.",
        "Read its log, or correct `validation.podSelector`. The node is released when it passes.";
    WriteFailed = "WriteFailed",
        "The API server refused a write for this node.",
        "Read the message; check admission webhooks and the operator's permissions.";
    UnknownState = "UnknownState",
        "The node's upgrade state label has a value that this operator does not know.",
        "Remove the label `nvidia.com/gpu-driver-upgrade-state`.";
    PodRefused = "PodRefused",
        "Admission refuses or rewrites the driver pod, as a dry run has shown. No node is touched for it.",
        "Change the policy, Pod Security level or quota that the message quotes. If only the operator's dry run is refused, annotate the resource `nvidia.com/gpu-driver-upgrade.skip-dry-run=true`.";
    WriteUndone = "WriteUndone",
        "A webhook or another controller changes or undoes what the operator writes.",
        "Exempt what the message names from that webhook or controller. `kubectl get --show-managed-fields` names the last writer.";
    StaleView = "StaleView",
        "The operator cannot be sure that what it sees of the cluster is current, so no node starts or fails.",
        "It lists everything again by itself. If this lasts, check its permissions and its connection to the API server.";
    GpusMissing = "GPUsMissing",
        "At the end of `validation.timeoutSeconds`, the node offered fewer GPUs than before its upgrade.",
        "Read the logs of its driver and its plugin, then repair the node or revert the spec. It is released when they are back.";
    Testing = "Testing",
        "One of `validation.tests` is running on the node.",
        "Wait.";
    TestFailed = "TestFailed",
        "One of `validation.tests` has failed, or did not end in time.",
        "Read the message or the pod's log. Then correct the test or the driver, or run `kubectl gpu-driver retry`.";
    NodeUnhealthy = "NodeUnhealthy",
        "One of `validation.unhealthyConditions` has turned `True` on the new driver.",
        "Run `kubectl describe node`, then repair the node or revert the spec. It is released when the condition clears.";
    ComponentNotReady = "ComponentNotReady",
        "The pod of a component, such as the toolkit or the device plugin, is missing or not ready.",
        "If it lasts, run `kubectl gpu-driver explain NODE`, and read the log of the container that it names.";
    ComponentOutdated = "ComponentOutdated",
        "The pod of a component has earlier settings, and the update strategy is `OnDelete`.",
        "Delete the pod, or set `daemonsets.updateStrategy: RollingUpdate`.";
    UnknownRuntime = "UnknownRuntime",
        "The node reports no container runtime that the toolkit can set up.",
        "Set the runtime up yourself, and label the node `nvidia.com/gpu.deploy.container-toolkit=false`.";
    ClaimsHeld = "ClaimsHeld",
        "The DRA plugin is to go, and stays until the pods that hold GPU claims have ended.",
        "Wait, or end the pod that the message names.";
    ComponentsNotAskedFor = "ComponentsNotAskedFor",
        "Components are left as they are: a release that deployed drivers only has managed the resource, or its annotation says so.",
        "Annotate it `nvidia.com/gpu-driver.deploy-components=true`, or set the chart's `deployComponents`.";
    WaitingForGroup = "WaitingForGroup",
        "The node goes with the other nodes of its job or of its `together` group, and waits for them.",
        "Wait. If it lasts, run `kubectl gpu-driver explain` for the node that the message names.";
    GroupBlocked = "GroupBlocked",
        "Another node of its `together` group has failed or cannot start, and all must run one driver version.",
        "Remove what stops the node that the message names, or take that node's `together.key` label off.";
    GroupTooLarge = "GroupTooLarge",
        "Its `together` group has more nodes than may be out of service at once.",
        "Raise `maxParallelUpgrades`, `maxUnavailable` and any `topology.maxUnavailable` to the size of the group.";
    NoCanary = "NoCanary",
        "No node that is due the new driver, and can start, matches `canary.nodeSelector`.",
        "Label a node to match, change the selector, or name a canary with `kubectl gpu-driver upgrade NODE`.";
    FieldsLost = "FieldsLost",
        "A CRD has been replaced by one that drops fields, such as `paused`, so it is unknown what the spec asks for.",
        "Run `gpu-driver-operator apply-crds` or upgrade the chart, then apply the resource again. Remove NVIDIA's Helm release.";
}
