//! Every label and annotation that the operator or driver-manager reads or writes.

/// Node label: `true` on a node that has an NVIDIA GPU.
pub const GPU_PRESENT: &str = "nvidia.com/gpu.present";
/// Node label: the name of the NVIDIADriver that owns the node.
pub const OWNER: &str = "nvidia.com/gpu-operator.driver.owner";
/// Node label: which driver DaemonSet serves the node.
pub const POOL: &str = "nvidia.com/gpu-driver.pool";
/// The value of [`POOL`] that matches no DaemonSet, and so keeps every driver pod off the node.
pub const NO_POOL: &str = "none";
/// The node's container runtime, which decides the toolkit DaemonSet that it is in. On such a DaemonSet, an
/// annotation with the same value.
pub const RUNTIME: &str = "nvidia.com/gpu-driver.runtime";
/// Node label: someone else's plugin serves the node, so ours keeps off. No deploy label can say that, since NVIDIA's
/// MIG manager sets those to `true`.
pub const OTHER_PLUGIN: &str = "nvidia.com/gpu-driver.other-plugin";
/// Annotation on a toolkit's DaemonSet: a scheduler has been seen to share GPUs by `NVIDIA_VISIBLE_DEVICES`.
pub const SHARES_GPUS: &str = "nvidia.com/gpu-driver.shares-gpus";
/// Node label: the version of the driver that runs on the node, made a valid label.
pub const VERSION: &str = "nvidia.com/gpu-driver.version";
/// Node label: the workload of a node when sandbox workloads are on.
pub const WORKLOAD: &str = "nvidia.com/gpu.workload.config";
/// Node label: the [`UpgradeState`](crate::UpgradeState).
pub const UPGRADE_STATE: &str = "nvidia.com/gpu-driver-upgrade-state";
/// Node label: `true` keeps the node from starting an upgrade.
pub const UPGRADE_SKIP: &str = "nvidia.com/gpu-driver-upgrade.skip";
/// Node label: the [`UPGRADE_SKIP`] beside it was set by the way back to NVIDIA's operator, and not by a user.
pub const HELD_FOR_WAY_BACK: &str = "nvidia.com/gpu-driver-upgrade.held-for-way-back";
/// Node label: the GPU model, from GPU Feature Discovery.
pub const GPU_PRODUCT: &str = "nvidia.com/gpu.product";
/// Node label: how many GPUs it has, from GPU Feature Discovery.
pub const GPU_COUNT: &str = "nvidia.com/gpu.count";
/// Node label: its NVLink domain, from GPU Feature Discovery.
pub const GPU_CLIQUE: &str = "nvidia.com/gpu.clique";
/// Node label: whether the GPUs support MIG.
pub const MIG_CAPABLE: &str = "nvidia.com/mig.capable";
/// Node label: the MIG layout wanted.
pub const MIG_CONFIG: &str = "nvidia.com/mig.config";
/// Node label: how far the MIG manager has come with that layout.
pub const MIG_CONFIG_STATE: &str = "nvidia.com/mig.config.state";
/// Condition of a validator's pod: `False`, with the cause, while the validated driver is not usable. Else absent.
pub const DRIVER_USABLE: &str = "nvidia.com/DriverUsable";
/// Condition of a validator's pod: `True` while a GPU has a fault, with the [`Remedy`](crate::Remedy) as its reason.
pub const GPU_FAULT: &str = "nvidia.com/GPUFault";
/// Node condition: `True` while a GPU is sick, and `Unknown` while that is in doubt. Else absent.
pub const GPU_UNHEALTHY: &str = "nvidia.com/GPUUnhealthy";
/// Node label: whether the GPUs run in confidential mode, or `failed`.
pub const CC_MODE_STATE: &str = "nvidia.com/cc.mode.state";
/// Node label: how far the vGPU device manager has come with the node's layout.
pub const VGPU_CONFIG_STATE: &str = "nvidia.com/vgpu.config.state";
/// Node label: set inside a vGPU guest.
pub const VGPU_HOST_DRIVER: &str = "nvidia.com/vgpu.host-driver-version";
/// Node label: the kubelet's host name.
pub const HOSTNAME: &str = "kubernetes.io/hostname";
/// Node label: the architecture of its CPUs.
pub const ARCH: &str = "kubernetes.io/arch";
/// On the operator's namespace: lets the DRA validator and DCGM claim GPUs that are in use.
pub const ADMIN_ACCESS: &str = "resource.kubernetes.io/admin-access";

/// Node annotation: `true` while the operator, not driver-manager, cordons and evicts.
pub const UPGRADE_ENABLED: &str = "nvidia.com/gpu-driver-upgrade-enabled";
/// Node annotation: `true` sends the node through cordon, eviction and validation.
pub const UPGRADE_REQUESTED: &str = "nvidia.com/gpu-driver-upgrade-requested";
/// Node annotation: `true`, or the ID or version of a rollout, has the node go next, even in a pause.
pub const UPGRADE_NEXT: &str = "nvidia.com/gpu-driver-upgrade.next";
/// Node annotation: what the latest rollout to touch the node has cost there, as JSON.
pub const LAST_UPGRADE: &str = "nvidia.com/gpu-driver-upgrade.last";
/// Node annotation: set by a driver pod that needs an empty node. The pod waits until the operator has
/// evicted the GPU pods and removed the annotation.
pub const SAFE_LOAD: &str = "nvidia.com/gpu-driver-upgrade.driver-wait-for-safe-load";
/// Node annotation: the operator's record of an upgrade that is queued or under way, as JSON.
pub const PROGRESS: &str = "nvidia.com/gpu-driver-upgrade.progress";
/// Node annotation: what `whileUpgrading` has put on the node and what was there before, as JSON.
pub const EARLIER_VALUES: &str = "nvidia.com/gpu-driver-upgrade.earlier-values";
/// Node annotation: what `podDeletion` says of the pods that use the driver, as JSON, for driver-manager.
pub const DRIVER_USERS: &str = "nvidia.com/gpu-driver-upgrade.driver-users";
/// Node annotation: the components that did not work on it before their settings changed, with commas between.
pub const BROKEN_BEFORE: &str = "nvidia.com/gpu-driver.broken-before";
/// Node annotation: `true`, or the node's present boot ID, asks for a reboot.
pub const REBOOT: &str = "nvidia.com/gpu-driver.reboot";
/// Node annotation: `true`, or the [`Remedy`](crate::Remedy) to begin with, asks for a repair.
pub const REPAIR: &str = "nvidia.com/gpu-driver.repair";
/// Node annotation: its latest reboots, repairs, layouts and switches, as JSON.
pub const MAINTENANCE_LOG: &str = "nvidia.com/gpu-driver.maintenance-log";
/// Node annotation: the layout that its MIG manager is shown in place of [`MIG_CONFIG`].
pub const MIG_GRANTED: &str = "nvidia.com/gpu-driver.mig-config";
/// The field manager of a MIG manager's writes, if it is shown [`MIG_GRANTED`].
pub const MIG_GATE: &str = "gpu-driver-mig-gate";
/// Node annotation: the workload whose components it gets, from when those of the old one have stopped.
pub const SWITCHING_TO: &str = "nvidia.com/gpu-driver.switching-to";
/// Node annotation of NVSentinel: `True` while it has the node in quarantine. Any uncordon cancels its repair.
pub const QUARANTINE: &str = "quarantineHealthEventIsCordoned";
/// Node annotation of kured: it is about to reboot the node, or doing so.
pub const KURED_REBOOT: &str = "weave.works/kured-reboot-in-progress";
/// Annotation of kured's DaemonSet: the nodes that it is rebooting, as JSON.
pub const KURED_LOCK: &str = "weave.works/kured-node-lock";
/// Node annotation: the node has a build cache, and how its latest driver container got its modules, as JSON.
pub const BUILD_CACHE: &str = "nvidia.com/gpu-driver.build-cache";
/// Node annotation: the node's boot ID when it joined its pool.
pub const POOL_BOOT_ID: &str = "nvidia.com/gpu-driver.pool-boot-id";
/// Node annotation: the node's boot ID when driver-manager found a driver on the host.
pub const PRE_INSTALLED_BOOT_ID: &str = "nvidia.com/driver-manager.pre-installed-boot-id";
/// Node annotation: whether the node was cordoned before the operator cordoned it.
pub const OPERATOR_CORDON: &str = "nvidia.com/gpu-driver-operator.node-initial-state.unschedulable";
/// Node annotation: whether the node was cordoned before driver-manager cordoned it.
pub const MANAGER_CORDON: &str = "nvidia.com/driver-manager.node-initial-state.unschedulable";
/// Node annotation of NVIDIA's operator: present when the cordon is an administrator's.
pub const REFERENCE_CORDON: &str = "nvidia.com/gpu-driver-upgrade.node-initial-state.unschedulable";
/// Node annotation of NVIDIA's operator: when the wait for jobs began, in Unix seconds.
pub const REFERENCE_WAIT_START: &str = "nvidia.com/gpu-driver-upgrade-wait-for-pod-completion-start-time";
/// Node annotation of NVIDIA's operator: when validation began, in Unix seconds.
pub const REFERENCE_VALIDATION_START: &str = "nvidia.com/gpu-driver-upgrade-validation-start-time";
/// Node annotations, with their values, that keep autoscalers from removing a node.
pub const AUTOSCALER_GUARDS: [(&str, &str); 2] = [
    ("cluster-autoscaler.kubernetes.io/scale-down-disabled", "true"),
    ("karpenter.sh/do-not-disrupt", "true"),
];

/// Node taint: steers new pods away from a busy node that is queued for an upgrade.
pub const WAITING_FOR_IDLE_TAINT: &str = "nvidia.com/gpu-driver-upgrade.waiting-for-idle";
/// Node taint: steers new pods from a node that is queued for an upgrade to those that have had theirs.
pub const OUTDATED_TAINT: &str = "nvidia.com/gpu-driver-upgrade.outdated";
/// Node taints that autoscalers set on a node that they are removing.
pub const AUTOSCALER_REMOVAL_TAINTS: &[&str] =
    &["ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted", "karpenter.sh/disruption"];

/// Pod label: `true` exempts the pod from a full drain.
pub const DRAIN_SKIP: &str = "nvidia.com/gpu-driver-upgrade-drain.skip";
/// Annotation of a CRD of compute domains: a number that rises with each change to its schema. Absent, it is 1.
pub const CRD_REVISION: &str = "nvidia.com/gpu-driver.crd-revision";
/// Label on an Eviction: whether a pod on the node asks for it. Admission then checks that it is the same node.
pub const FROM_NODE: &str = "nvidia.com/gpu-driver.from-node";
/// Pod label: marks a pod that pulls images, and may build modules, ahead of an upgrade. The value identifies them.
pub const PRE_PULL: &str = "nvidia.com/gpu-driver.pre-pull";
/// Pod label: marks a pre-pull pod that builds for other nodes too. The value stands for their kernel and GPU model.
pub const BUILDER: &str = "nvidia.com/gpu-driver.builder";
/// Pod annotation: marks a pod of the proven driver that was made while another was on trial. As a label, it marks a
/// pod that the second release kept from being scheduled.
pub const TRIAL: &str = "nvidia.com/gpu-driver.trial";
/// Node label, with a fingerprint appended, by which the second release let such a pod in.
pub const TRIAL_NODE_PREFIX: &str = "nvidia.com/gpu-driver.trial-";
/// Annotation that NVIDIA's operator puts on what it writes.
pub const WRITTEN_BY_NVIDIA: &str = "nvidia.com/last-applied-hash";
/// Pod annotation: what `kubectl rollout restart` writes into a template.
pub const RESTARTED_AT: &str = "kubectl.kubernetes.io/restartedAt";
/// Pod annotation: a fingerprint for each profile of the device plugin's ConfigMap, or each MIG layout.
pub const PROFILES: &str = "nvidia.com/gpu-driver.profiles";
/// Pod label: marks a pod that runs one of `validation.tests`. The value is the test's name.
pub const TEST: &str = "nvidia.com/gpu-driver-upgrade.test";
/// Pod annotation: the fingerprint of everything that needs a new pod when it changes.
pub const WORKLOAD_FINGERPRINT: &str = "nvidia.com/gpu-driver.workload";
/// Label of a driver pod that reads a ConfigMap or Secret: the same fingerprint, less their contents.
pub const SETTINGS_FINGERPRINT: &str = "nvidia.com/gpu-driver.settings";
/// Pod annotation: a marker written to a driver pod after a cordon. A watch is ordered, so
/// once the marker shows on the pod watch, so has every pod that was bound before the cordon. The operator
/// honours it, but proves the same by reading.
pub const FENCE: &str = "nvidia.com/gpu-driver-upgrade.fence";
/// Label on pods and DaemonSets: the name of the application.
pub const APP: &str = "app";
/// Label on pods and DaemonSets: [`DRIVER_COMPONENT`] or [`HOST_MANAGER_COMPONENT`].
pub const COMPONENT: &str = "app.kubernetes.io/component";
/// The component of a GPU or vGPU guest driver.
pub const DRIVER_COMPONENT: &str = "nvidia-driver";
/// The component of a vGPU host driver.
pub const HOST_MANAGER_COMPONENT: &str = "nvidia-vgpu-host-manager";
/// The [`APP`] of a ClusterPolicy's own driver.
pub const POLICY_DRIVER_APP: &str = "nvidia-driver-daemonset";
/// The [`APP`] of a ClusterPolicy's vGPU manager.
pub const POLICY_VGPU_MANAGER_APP: &str = "nvidia-vgpu-manager-daemonset";
/// Label on pods and DaemonSets: the OS tag of the pool.
pub const OS_VERSION: &str = "nvidia.com/node.os-version";
/// Label on pods and DaemonSets: whether the image holds precompiled modules.
pub const PRECOMPILED: &str = "nvidia.com/precompiled";
/// Label on pods and DaemonSets: the kernel of a precompiled pool.
pub const PRECOMPILED_KERNEL: &str = "nvidia.com/precompiled.kernel-version";
/// Label, with its value, on the objects that make up a driver.
pub const STATE_DRIVER: (&str, &str) = ("nvidia.com/gpu-operator.state", "state-driver");
/// The name under which the operator applies objects.
pub const FIELD_MANAGER: &str = "gpu-driver-operator";
/// Label, with its value, on the objects that this operator has written.
pub const MANAGED: (&str, &str) = ("nvidia.com/gpu-driver.managed", "true");
/// Label on pods and DaemonSets: `true` when OpenShift's Driver Toolkit builds the modules.
pub const TOOLKIT: &str = "openshift.driver-toolkit";
/// Label on DaemonSets: the RHCOS build of the pool.
pub const TOOLKIT_RHCOS: &str = "openshift.driver-toolkit.rhcos";
/// Label on pods and DaemonSets: `true` when the Driver Toolkit has no image for the build.
pub const TOOLKIT_IMAGE_MISSING: &str = "openshift.driver-toolkit.rhcos-image-missing";
/// DaemonSet annotation, as JSON: its pool, and what it inherited if it was taken over from NVIDIA's
/// operator.
pub const DAEMON_SET_RECORD: &str = "nvidia.com/gpu-driver.record";
/// DaemonSet annotation: the name of its NVIDIADriver, or `clusterpolicy/` and that of its ClusterPolicy.
pub const DAEMON_SET_RESOURCE: &str = "nvidia.com/gpu-driver.resource";
/// DaemonSet annotation, as JSON: a copy of its resource's rollout, and the drivers of its latest templates.
pub const DAEMON_SET_MEMORY: &str = "nvidia.com/gpu-driver.memory";
/// On a component's DaemonSet that was taken over: the fingerprint that its pods without one count as having.
pub const DAEMON_SET_ADOPTED: &str = "nvidia.com/gpu-driver.adopted";
/// Label on the ClusterRole that is the second owner of a driver resource's objects: the resource's UID.
pub const ANCHOR: &str = "nvidia.com/gpu-driver.anchor";
/// Label on the ClusterRole whose fate shows how a driver resource was deleted: the resource's UID.
pub const WITNESS: &str = "nvidia.com/gpu-driver.witness";

/// Annotation on a driver resource: the `status.rollout.id` that may go past its canaries.
pub const PROMOTE: &str = "nvidia.com/gpu-driver-upgrade.promote";
/// Annotation on a driver resource: each new value starts a halted or rolled-back rollout again.
pub const RETRY: &str = "nvidia.com/gpu-driver-upgrade.retry";
/// Annotation on a driver resource: `true`, a duration or a time. No node starts until then.
pub const PAUSE: &str = "nvidia.com/gpu-driver-upgrade.pause";
/// Annotation on a driver resource: `true`, or the ID or version of the rollout that is to ignore windows and
/// idle waits. A duration or a time may follow.
pub const EXPEDITE: &str = "nvidia.com/gpu-driver-upgrade.expedite";
/// Annotation on a driver resource: `true`, or the ID or version of the rollout that is to be rolled back now.
pub const ABORT: &str = "nvidia.com/gpu-driver-upgrade.abort";
/// Annotation on a driver resource: `true` upgrades nodes without first trying the new pod in a dry run.
pub const SKIP_DRY_RUN: &str = "nvidia.com/gpu-driver-upgrade.skip-dry-run";
/// On a ClusterPolicy or GPUCluster: `true` has its components deployed, and `false` leaves them as they are.
pub const DEPLOY_COMPONENTS: &str = "nvidia.com/gpu-driver.deploy-components";
/// Finalizer that keeps a driver resource until its nodes have been drained and released.
pub const FINALIZER: &str = "nvidia.com/gpu-driver-drain";
/// The finalizer that NVIDIA's operator puts on a GPUCluster. This operator does its job, and removes it.
pub const REFERENCE_FINALIZER: &str = "gpucluster.nvidia.com/dra-resourceclaim";

/// Container environment variable: identifies what a driver pod installs.
pub const DIGEST_ENV: &str = "DRIVER_CONFIG_DIGEST";
/// The name of the init container that runs driver-manager.
pub const MANAGER_CONTAINER: &str = "k8s-driver-manager";
/// The name of the Lease that elects the leader. NVIDIA's operator uses the same one.
pub const LEASE: &str = "53822513.nvidia.com";

/// Node labels written by Node Feature Discovery.
pub mod nfd {
    /// What all of them start with.
    pub const PREFIX: &str = "feature.node.kubernetes.io/";
    /// Any of these is `true` on a node with an NVIDIA GPU.
    pub const GPU: &[&str] = &[
        "feature.node.kubernetes.io/pci-10de.present",
        "feature.node.kubernetes.io/pci-0302_10de.present",
        "feature.node.kubernetes.io/pci-0300_10de.present",
    ];
    /// The OS, such as `ubuntu`.
    pub const OS_ID: &str = "feature.node.kubernetes.io/system-os_release.ID";
    /// The OS version, such as `24.04`.
    pub const OS_VERSION: &str = "feature.node.kubernetes.io/system-os_release.VERSION_ID";
    /// The OS version up to its first dot.
    pub const OS_MAJOR: &str = "feature.node.kubernetes.io/system-os_release.VERSION_ID.major";
    /// The RHCOS build.
    pub const OSTREE: &str = "feature.node.kubernetes.io/system-os_release.OSTREE_VERSION";
    /// The kernel release.
    pub const KERNEL: &str = "feature.node.kubernetes.io/kernel-version.full";
}

/// Node labels that switch each component on. A component runs where its label is `true`.
pub mod deploy {
    pub use crate::components::labels::*;

    /// What all of them start with.
    pub const PREFIX: &str = "nvidia.com/gpu.deploy.";
    /// What driver-manager puts in a value to stop a component for the time of an upgrade.
    pub const PAUSED: &str = "paused-for-driver-upgrade";
    /// The value with which the operator stops a component for a reboot, a repair, a layout or a switch.
    pub const PAUSED_FOR_MAINTENANCE: &str = "paused-for-maintenance";
    /// What these values start with, and those with which NVIDIA's managers stop a component.
    pub const ANY_PAUSE: &str = "paused-for-";
    /// The value of [`DRIVER`] on a node whose driver is installed on the host.
    pub const PRE_INSTALLED: &str = "pre-installed";
    /// The label that, when `false`, takes every component off the node, the driver too.
    pub const OPERANDS: &str = "nvidia.com/gpu.deploy.operands";
}
