/// What a wait asks of a person.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attention {
    /// Nothing: it ends by itself, or at a deadline.
    None,
    /// It is as someone has chosen, and has no end until they decide otherwise.
    Decision,
    /// Something is in the way.
    Repair,
}

/// Declares each reason once, with what it asks of a person, what it means and what to do about it.
macro_rules! reasons {
    ($($variant:ident = $text:literal, $attention:ident, $meaning:literal, $advice:literal;)*) => {
        names! {
            /// Why a driver or a node is where it is. Conditions, Events, metrics and the plugin all use these.
            pub enum Reason {
                $(#[doc = $meaning] $variant = $text,)*
            }
        }

        impl Reason {
            /// What a node that waits for this asks of a person.
            pub const fn attention(self) -> Attention {
                match self {
                    $(Self::$variant => Attention::$attention,)*
                }
            }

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
    Reconciled = "Reconciled", None,
        "Everything is as the spec asks.",
        "Nothing.";
    NoConfiguration = "NoConfiguration", Repair,
        "There is no GPUCluster, and no ClusterPolicy that delegates to NVIDIADrivers.",
        "Create a GPUCluster, or a ClusterPolicy with `driver.useNvidiaDriverCRD: true`.";
    ReconcileFailed = "ReconcileFailed", Repair,
        "The spec cannot be used, or the API server refused an object made from it.",
        "Correct the field that the message names.";
    MissingReference = "MissingReference", Repair,
        "A ConfigMap or Secret that the spec names does not exist, or lacks a key.",
        "Create it in the operator's namespace.";
    ConflictingNodeSelector = "ConflictingNodeSelector", Repair,
        "Two drivers select the same node, or a selector is not allowed.",
        "Change a selector so that one driver selects each node.";
    NoGpuNodes = "NoGPUNodes", None,
        "The driver owns no node.",
        "Check the selector, and that GPU nodes have `nvidia.com/gpu.present=true`.";
    NfdLabelsMissing = "NFDLabelsMissing", None,
        "No node has discovery labels, and none is labelled by hand.",
        "Install Node Feature Discovery, or label GPU nodes `nvidia.com/gpu.present=true`.";
    UnknownOs = "UnknownOS", Repair,
        "The node's operating system or kernel cannot be told.",
        "Install Node Feature Discovery, or set `osTag`.";
    DriverNotReady = "DriverNotReady", None,
        "A driver pod is missing or not ready.",
        "If it lasts, read the pod's events and logs.";
    OperandNotReady = "OperandNotReady", None,
        "A ClusterPolicy or GPUCluster waits for a component, for its own driver, or for the upgrade of an NVIDIADriver.",
        "Read the blockers in its status, or in that of the NVIDIADriver.";
    UntoleratedTaint = "UntoleratedTaint", Repair,
        "A taint keeps the driver pod off the node.",
        "Remove the taint, or add a toleration for it.";
    Upgrading = "Upgrading", None,
        "Nodes are being upgraded.",
        "Wait.";
    AutoUpgradeOff = "AutoUpgradeOff", Decision,
        "The driver pod is outdated and automatic upgrades are off.",
        "Empty the node and delete its driver pod, or set `upgradePolicy.autoUpgrade: true` (not for vGPU hosts).";
    WaitingForIdle = "WaitingForIdle", Decision,
        "The node starts once its GPU pods have ended.",
        "Wait, or end those pods. Under `waitForIdleSeconds`, they are evicted when that time is up.";
    WaitingForSlot = "WaitingForSlot", None,
        "As many nodes are upgrading as `maxParallelUpgrades` allows: when unset, one node, job or group.",
        "Wait, or raise the limit.";
    TooManyUnavailable = "TooManyUnavailable", Repair,
        "As many nodes are cordoned or not ready as `maxUnavailable` allows.",
        "Bring nodes back, or raise the limit.";
    TopologyBudget = "TopologyBudget", Repair,
        "As many nodes of this domain are unavailable as `topology.maxUnavailable` allows.",
        "Bring nodes of the domain back, or raise the limit.";
    Skipped = "Skipped", Decision,
        "The node has the skip label.",
        "Remove the label `nvidia.com/gpu-driver-upgrade.skip`.";
    NodeNotReady = "NodeNotReady", Repair,
        "The node's kubelet is not ready.",
        "Repair or delete the node.";
    NodeBeingRemoved = "NodeBeingRemoved", None,
        "The node is being deleted, or an autoscaler is removing it.",
        "Nothing.";
    DriverUnavailable = "DriverUnavailable", Repair,
        "The driver that the node needs cannot be rolled out now.",
        "Read the `Error` condition of that driver, or take the DaemonSet that the message names off the node.";
    Paused = "Paused", Decision,
        "The rollout is paused.",
        "Run `kubectl gpu-driver resume`.";
    OutsideWindow = "OutsideWindow", None,
        "No maintenance window is open.",
        "Wait for `status.rollout.nextWindow`, change `windows`, or run `kubectl gpu-driver expedite`.";
    WaitingForCanary = "WaitingForCanary", None,
        "The canaries are upgrading or soaking.",
        "Wait.";
    AwaitingPromotion = "AwaitingPromotion", Decision,
        "The canaries have passed, and `canary.manual` asks for a person's consent.",
        "Run `kubectl gpu-driver promote`.";
    Halted = "Halted", Repair,
        "Too many nodes, or a canary, have failed or been lost, or the rollout was aborted with no driver to go back to.",
        "Fix or revert the spec, remove what blocks the failed nodes, or run `kubectl gpu-driver retry`.";
    RolledBack = "RolledBack", Repair,
        "The new driver failed or its rollout was aborted, and the one that worked before is in force.",
        "Change the spec, or run `kubectl gpu-driver retry`.";
    PrePulling = "PrePulling", None,
        "The new images are being pulled, or the modules built, before the node is cordoned.",
        "Wait.";
    ImagePullFailed = "ImagePullFailed", Repair,
        "An image cannot be pulled.",
        "Correct the version, repository or pull secrets.";
    WaitingForJobs = "WaitingForJobs", None,
        "Pods that match `waitForCompletion.podSelector` still run.",
        "Wait, or set `waitForCompletion.timeoutSeconds`.";
    Evicting = "Evicting", None,
        "Pods are being evicted.",
        "Wait.";
    DisruptionBudget = "DisruptionBudget", None,
        "A PodDisruptionBudget forbids an eviction.",
        "Add replicas, or loosen the budget.";
    UnmanagedPod = "UnmanagedPod", Repair,
        "A pod that must go has no controller to bring it back.",
        "Delete the pod, or set `podDeletion.force: true`; in a drain, `drain.force`.";
    EmptyDirPod = "EmptyDirPod", Repair,
        "A pod that must go would lose an emptyDir on disk.",
        "Delete the pod, or set `podDeletion.deleteEmptyDir: true`; in a drain, `drain.deleteEmptyDir`.";
    DaemonSetPod = "DaemonSetPod", Repair,
        "A DaemonSet pod or a static pod uses the GPU, and would come straight back.",
        "Add the DaemonSet to `podDeletion.daemonSets`, or take the pod off the node.";
    EvictionTimedOut = "EvictionTimedOut", Repair,
        "Pods were still there at the deadline.",
        "See why the pod does not end; look for finalizers and long grace periods.";
    Restarting = "Restarting", None,
        "The driver pod is being replaced.",
        "Wait.";
    DriverCrashLooping = "DriverCrashLooping", Repair,
        "A container of the new driver pod has restarted more than 10 times.",
        "Read its log, then fix or revert the spec.";
    RestartTimedOut = "RestartTimedOut", Repair,
        "The new driver pod was not ready within `restartTimeoutSeconds`.",
        "Read the pod's events and logs, then fix or revert the spec.";
    Validating = "Validating", None,
        "The validator pods are not ready on the new driver yet, or the node's GPUs are not all back.",
        "Wait.";
    ValidationFailed = "ValidationFailed", Repair,
        "No validator pod became ready on the new driver within `validation.timeoutSeconds`.",
        "Read its log, or correct `validation.podSelector`. The node is released when it passes.";
    WriteFailed = "WriteFailed", Repair,
        "The API server refused a write for this node.",
        "Read the message; check admission webhooks and the operator's permissions.";
    UnknownState = "UnknownState", Repair,
        "The node's upgrade state label has a value that this operator does not know.",
        "Remove the label `nvidia.com/gpu-driver-upgrade-state`.";
    PodRefused = "PodRefused", Repair,
        "Admission refuses or rewrites the driver pod, as a dry run has shown. No node is touched for it.",
        "Change the policy, Pod Security level or quota that the message quotes. If only the operator's dry run is refused, annotate the resource `nvidia.com/gpu-driver-upgrade.skip-dry-run=true`.";
    WriteUndone = "WriteUndone", Repair,
        "A webhook or another controller changes or undoes what the operator writes.",
        "Exempt what the message names from that webhook or controller. `kubectl get --show-managed-fields` names the last writer.";
    StaleView = "StaleView", None,
        "The operator cannot be sure that what it sees of the cluster is current, so no node starts or fails.",
        "It lists everything again by itself. If this lasts, check its permissions and its connection to the API server.";
    GpusMissing = "GPUsMissing", Repair,
        "At the end of `validation.timeoutSeconds`, the node offered fewer GPUs than before its upgrade.",
        "Read the logs of its driver and its plugin, then repair the node or revert the spec. It is released when they are back.";
    Testing = "Testing", None,
        "One of `validation.tests` is running on the node.",
        "Wait.";
    TestFailed = "TestFailed", Repair,
        "One of `validation.tests` has failed, or did not end in time.",
        "Read the message or the pod's log. Then correct the test or the driver, or run `kubectl gpu-driver retry`.";
    NodeUnhealthy = "NodeUnhealthy", Repair,
        "One of `validation.unhealthyConditions` shows a fault on the new driver.",
        "Run `kubectl describe node`, then repair the node or revert the spec. It is released when the condition clears.";
    ComponentNotReady = "ComponentNotReady", None,
        "The pod of a component, such as the toolkit or the device plugin, is missing or not ready.",
        "If it lasts, run `kubectl gpu-driver explain NODE`, and read the log of the container that it names.";
    ComponentOutdated = "ComponentOutdated", Decision,
        "The pod of a component has earlier settings, and the update strategy is `OnDelete`.",
        "Delete the pod, or set `daemonsets.updateStrategy: RollingUpdate`.";
    UnknownRuntime = "UnknownRuntime", Repair,
        "The node reports no container runtime that the toolkit can set up.",
        "Set the runtime up yourself, and label the node `nvidia.com/gpu.deploy.container-toolkit=false`.";
    ClaimsHeld = "ClaimsHeld", None,
        "The DRA plugin is to go, and stays until the pods that hold GPU claims have ended.",
        "Wait, or end the pod that the message names.";
    ComponentsNotAskedFor = "ComponentsNotAskedFor", None,
        "Components are left as they are: a release that deployed drivers only has managed the resource, or its annotation says so.",
        "Annotate it `nvidia.com/gpu-driver.deploy-components=true`, or set the chart's `deployComponents`.";
    WaitingForGroup = "WaitingForGroup", None,
        "The node goes with the other nodes of its job or of its `together` group, and waits for them.",
        "Wait. If it lasts, run `kubectl gpu-driver explain` for the node that the message names.";
    GroupBlocked = "GroupBlocked", Repair,
        "Another node of its `together` group has failed or cannot start, and all must run one driver version.",
        "Remove what stops the node that the message names, or set that node's `together.key` label to an empty value.";
    GroupTooLarge = "GroupTooLarge", Repair,
        "Its `together` group has more nodes than may be out of service at once.",
        "Raise `maxParallelUpgrades`, `maxUnavailable` and any `topology.maxUnavailable` to the size of the group.";
    NoCanary = "NoCanary", Repair,
        "No node that is due the new driver, and can start, matches `canary.nodeSelector`.",
        "Label a node to match, change the selector, or name a canary with `kubectl gpu-driver upgrade NODE`.";
    FieldsLost = "FieldsLost", Repair,
        "A CRD has been replaced by one that drops fields, such as `paused`, so it is unknown what the spec asks for.",
        "Run `gpu-driver-operator apply-crds` or upgrade the chart, then apply the resource again. Remove NVIDIA's Helm release.";
    DoNotDisrupt = "DoNotDisrupt", Repair,
        "A pod that must go asks not to be disrupted, by an annotation of Karpenter or cluster-autoscaler.",
        "Wait for it to end, delete it, or set `podDeletion.force: true`; in a drain, `drain.force`.";
    JobWouldFail = "JobWouldFail", Repair,
        "A pod that must go belongs to a Job that an eviction would fail for good.",
        "Wait for the Job, or set `podDeletion.force: true`. A `podFailurePolicy` that ignores `DisruptionTarget` makes a Job evictable.";
    NodeClaimed = "NodeClaimed", Repair,
        "Another tool, such as NVSentinel or kured, is repairing or rebooting the node.",
        "Wait. If that tool has stopped, remove the mark that the message names.";
    AlreadyUnhealthy = "AlreadyUnhealthy", None,
        "The node is faulty on its present driver, so it goes last and is judged against how it was.",
        "Repair the node. It holds no other back.";
    FailedInService = "FailedInService", Repair,
        "The new driver broke on the node after its release, while the rollout was still running.",
        "Read the message, then fix or revert the spec, or run `kubectl gpu-driver retry`. If the node is at fault, give it the skip label.";
    SelectsNoNode = "SelectsNoNode", Repair,
        "An edit of the selector would leave the driver with no node, and no other driver takes them.",
        "Correct the selector. If you mean to take the driver off every node, run `kubectl gpu-driver promote`.";
    NoGroup = "NoGroup", Repair,
        "No node of the driver has the label that `together.key` names.",
        "Correct the key, label the nodes, or set it to `\"\"`.";
    MigFailed = "MIGFailed", Repair,
        "The MIG manager has not applied the node's layout.",
        "Read the log of its pod on the node, and correct `nvidia.com/mig.config`.";
    CannotList = "CannotList", Repair,
        "The operator may not list a kind of object that it must know here.",
        "Upgrade the chart, or add that kind to the operator's ClusterRole.";
    Rebooting = "Rebooting", None,
        "The node is empty, and is being rebooted.",
        "Wait.";
    RebootTimedOut = "RebootTimedOut", Repair,
        "The node did not come back with a new boot ID within `restartTimeoutSeconds`.",
        "Look at its console, and power-cycle it. It goes on by itself once it has booted.";
    Repairing = "Repairing", None,
        "The node's device plugin is being restarted, or its GPU reset.",
        "Wait.";
    RepairFailed = "RepairFailed", Repair,
        "A GPU is still sick after every step that was allowed, or its fault needs a person.",
        "See to the hardware that the message names, then run `kubectl gpu-driver repair NODE`.";
    TooManyUnhealthy = "TooManyUnhealthy", Repair,
        "More nodes are sick than `repair.maxUnhealthyNodes` allows, so none is repaired.",
        "Look for a common cause. If there is none, raise the limit.";
    Partitioning = "Partitioning", None,
        "The node is empty, and its MIG layout is being applied.",
        "Wait.";
    Switching = "Switching", None,
        "The node is empty, and the components of its old workload are stopping.",
        "Wait.";
    SwitchFailed = "SwitchFailed", Repair,
        "The components of the node's old workload did not stop within `restartTimeoutSeconds`.",
        "See why the pod that the message names does not end, then run `kubectl gpu-driver retry`.";
    MaintenanceHalted = "MaintenanceHalted", Repair,
        "The same reboot, MIG layout or switch of workload has failed on another node.",
        "Mend the node that the message names, or give it the skip label.";
    BadRequest = "BadRequest", Repair,
        "A label or annotation of the node asks for something that is not known, so nothing is changed.",
        "Correct the value that the message names.";
    BuildFailed = "BuildFailed", Repair,
        "The new driver's modules cannot be built for the node's kernel. The node stays in service.",
        "Read the message, or the log of the pod that it names. Then correct the version or the package repositories.";
    WaitingForOtherTool = "WaitingForOtherTool", None,
        "The node's turn has come, and kured or the maintenance-operator has yet to allow it.",
        "Wait, or change `shareBudget`.";
}
