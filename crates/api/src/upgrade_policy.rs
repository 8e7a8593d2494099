use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

section! {
    /// How driver pods are replaced across the fleet.
    pub struct UpgradePolicy {
        /// Whether the operator drains nodes and replaces outdated driver pods.
        #[schemars(extend("default" = true))]
        auto_upgrade: bool,
        /// How many nodes upgrade at once. 0 is unlimited. When unset, one node, job or group goes at a time.
        #[schemars(range(min = 0))]
        max_parallel_upgrades: i64,
        /// How many nodes may be cordoned or not ready, for any cause: a number or a percentage, rounded up.
        #[schemars(extend("default" = "25%"))]
        max_unavailable: IntOrString,
        /// Jobs to wait for before anything is evicted.
        wait_for_completion: WaitForCompletion,
        /// How GPU pods are evicted.
        pod_deletion: PodDeletion,
        /// A full drain, for when evicting the GPU pods fails.
        drain: Drain,
        /// Seconds for the new driver pod to become ready, or for a reboot, reset or MIG layout, before the node fails. 1800 when unset; 0 is unlimited.
        #[schemars(range(min = 0))]
        restart_timeout_seconds: i64,
        /// What must pass before a node is released.
        validation: Validation,
        /// Labels and annotations that a node has from its cordon to its release.
        while_upgrading: WhileUpgrading,
        /// No new node starts. Nodes that have lost a pod finish, and the others are given back.
        paused: bool,
        /// When set, nodes start only inside one of these.
        windows: Vec<Window>,
        /// Nodes that go first.
        canary: Canary,
        /// When set, failed nodes give up their parallel slot, and the rollout halts once more than this many have failed.
        #[schemars(range(min = 0))]
        max_failed_nodes: i64,
        /// What happens when the new driver fails on a canary or beyond the limit: `Rollback` (the default) or `Halt`.
        on_failure: OnFailure,
        /// Pulls the new images on a node before cordoning it. On when unset.
        pre_pull: bool,
        /// The order of the queue: `ByJob` (the default), `Name` or `IdleFirst`.
        order: Order,
        /// How the pods of one job are recognised, besides by the labels of well-known controllers.
        jobs: Jobs,
        /// Nodes that must run one driver version, such as those of an NVLink rack.
        together: Together,
        /// Unless `order` is `Name`: seconds for which a busy node is only tainted `PreferNoSchedule`, in the hope that it empties.
        #[schemars(range(min = 0))]
        wait_for_idle_seconds: i64,
        /// A budget for each rack, zone or other domain, besides the overall one.
        topology: Topology,
        /// Whether a change that only restarts the pod evicts GPU pods first. On when unset, and always on for
        /// a precompiled driver.
        drain_on_restart: bool,
        /// When set, nodes with a sick GPU are repaired. Otherwise they are only reported.
        repair: Repair,
        /// Other tools that take nodes out of service, and take turns with this one.
        share_budget: ShareBudget,
    }
}

section! {
    /// The repair of sick GPUs.
    pub struct Repair {
        /// Whether it starts without being asked. On when unset.
        enabled: bool,
        /// How many steps a node gets in a day, before it is left cordoned for a person. 3 when unset.
        #[schemars(range(min = 1))]
        max_attempts: i64,
        /// No repair starts while more nodes than this are sick: a number or a percentage, rounded up. 20% when unset.
        max_unhealthy_nodes: IntOrString,
    }
}

section! {
    /// Other tools that take nodes out of service.
    pub struct ShareBudget {
        /// Whether to hold kured's lock while nodes are out, and to wait while kured holds it. On when unset.
        kured: bool,
        /// Whether each node waits for a `NodeMaintenance` of NVIDIA's maintenance-operator.
        node_maintenance: bool,
        /// Where those are made. `default` when unset, as for the Network Operator.
        node_maintenance_namespace: String,
    }
}

names! {
    /// What a sick GPU calls for, the least first.
    pub enum Remedy {
        /// Restart the device plugin. Jobs go on.
        RestartPlugin = "RestartPlugin",
        /// Empty the node, and reset the GPU.
        Reset = "Reset",
        /// Drain the node, and reboot it.
        Reboot = "Reboot",
        /// A person must look at the hardware.
        Inspect = "Inspect",
    }
}

section! {
    /// Jobs that may finish before their node is emptied.
    pub struct WaitForCompletion {
        /// A label selector for their pods. Empty means none.
        pod_selector: String,
        /// Seconds to wait for them. 0 is unlimited.
        #[schemars(range(min = 0), extend("default" = 0))]
        timeout_seconds: i64,
    }
}

section! {
    /// Eviction of the pods that use a GPU.
    pub struct PodDeletion {
        /// Also evicts pods that would not come back, or that ask not to be disrupted.
        #[schemars(extend("default" = false))]
        force: bool,
        /// Seconds for all of them to go. 0 is unlimited.
        #[schemars(range(min = 0), extend("default" = 300))]
        timeout_seconds: i64,
        /// Also evicts pods with an emptyDir on disk, whose data is lost.
        #[schemars(extend("default" = false))]
        delete_empty_dir: bool,
        /// Also evicts virtual machines that have a GPU. Otherwise their node waits until they have ended.
        virtual_machines: bool,
        /// A label selector for pods that use a GPU without requesting one.
        pod_selector: String,
        /// More extended resources that make a pod a GPU pod, such as `example.com/vgpu`. A final `*` matches any ending.
        resources: Vec<String>,
        /// DaemonSets, as `namespace/name`, whose pods hold the driver and cannot be paused. They are restarted for the unload.
        daemon_sets: Vec<String>,
    }
}

section! {
    /// Eviction of every pod but those of DaemonSets.
    pub struct Drain {
        /// Whether to drain when evicting the GPU pods fails.
        #[schemars(extend("default" = false))]
        enable: bool,
        /// Also evicts pods that would not come back, or that ask not to be disrupted.
        #[schemars(extend("default" = false))]
        force: bool,
        /// A label selector that limits the drain. Empty means all pods.
        pod_selector: String,
        /// Seconds for all of them to go. 0 is unlimited.
        #[schemars(range(min = 0), extend("default" = 300))]
        timeout_seconds: i64,
        /// Also evicts pods with an emptyDir on disk, whose data is lost.
        #[schemars(extend("default" = false))]
        delete_empty_dir: bool,
    }
}

section! {
    /// The check of a new driver.
    pub struct Validation {
        /// A label selector for the pods that must become ready on the new driver. `app=nvidia-operator-validator` when unset.
        pod_selector: String,
        /// Seconds for those pods to become ready and the GPUs to return, before the node fails. 600 when unset; 0 is unlimited.
        #[schemars(range(min = 0))]
        timeout_seconds: i64,
        /// Whether the node must offer as many GPUs as before its upgrade. On when unset.
        gpu_count: bool,
        /// Pods that run in turn on the cordoned node, with all its GPUs. Each must succeed.
        tests: Vec<ValidationTest>,
        /// Node conditions that fail a node on the new driver: `TYPE=True`, `TYPE=False`, or a type alone, which means `False` if it ends in `Ready` or `Healthy`.
        unhealthy_conditions: Vec<String>,
    }
}

section! {
    /// A program that tries a node's GPUs, and exits with 0 if they work.
    pub struct ValidationTest {
        /// Its name: at most 30 lower-case letters, digits and dashes. Required.
        name: String,
        /// Its image, as a whole reference. It is pulled with the driver's pull secrets. Required.
        image: String,
        /// Replaces the image's entry point.
        command: Vec<String>,
        /// Its arguments.
        args: Vec<String>,
        /// Its environment.
        env: Vec<crate::EnvVar>,
        /// Its compute resources. All the node's GPUs are added, unless these name some.
        resources: crate::Resources,
        /// Seconds for it to start and end, before the node fails. 600 when unset; 0 is unlimited.
        #[schemars(range(min = 0))]
        timeout_seconds: i64,
    }
}

section! {
    /// What tells health monitors and other automation to keep off a node. Earlier values are restored.
    pub struct WhileUpgrading {
        /// Node labels.
        labels: BTreeMap<String, String>,
        /// Node annotations.
        annotations: BTreeMap<String, String>,
    }
}

section! {
    /// A weekly maintenance window.
    pub struct Window {
        /// The days on which it opens, such as `Sat` or `Saturday`. Every day when unset.
        days: Vec<String>,
        /// When it opens, as `HH:MM`.
        start: String,
        /// When it closes, as `HH:MM`. A time that is not after `start` is on the next day.
        end: String,
        /// An IANA time zone, such as `Europe/Berlin`. UTC when unset.
        time_zone: String,
    }
}

section! {
    /// Nodes that try a new driver before the rest.
    pub struct Canary {
        /// How many: a number or a percentage, rounded up. At least one from each pool. 1 when unset.
        nodes: IntOrString,
        /// Labels that they must have. A pool in which no node has them gets no canary.
        node_selector: std::collections::BTreeMap<String, String>,
        /// Seconds for which they must stay healthy.
        #[schemars(range(min = 0))]
        soak_seconds: i64,
        /// After the soak, waits for `kubectl gpu-driver promote`.
        manual: bool,
    }
}

section! {
    /// How the pods of one job are recognised.
    pub struct Jobs {
        /// More keys of pod labels. Pods of one namespace with the same value of one are a job.
        labels: Vec<String>,
    }
}

section! {
    /// Nodes that are emptied together, and return to service only when all of them have passed.
    pub struct Together {
        /// The node label whose value names the group. `nvidia.com/gpu.clique` when unset; `""` turns groups off.
        key: String,
    }
}

section! {
    /// A budget for each failure domain.
    pub struct Topology {
        /// The node label that names the domain. Nodes without it form one domain.
        key: String,
        /// How many nodes of a domain may be unavailable: a number or a percentage, rounded up. 1 when unset.
        max_unavailable: IntOrString,
    }
}

names! {
    /// What a rollout does when the new driver fails.
    pub enum OnFailure {
        /// Start no more nodes.
        Halt = "Halt",
        /// Return to the driver that healthy nodes ran when the rollout began.
        Rollback = "Rollback",
    }
}

names! {
    /// The order in which queued nodes start.
    pub enum Order {
        /// By node name.
        Name = "Name",
        /// Fewest GPU pods first, then by name.
        IdleFirst = "IdleFirst",
        /// Idle nodes first, then the nodes of each job together, then by name.
        ByJob = "ByJob",
    }
}
