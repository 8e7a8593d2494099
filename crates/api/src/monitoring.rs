//! The sections of the components that report metrics.

use std::collections::BTreeMap;

use crate::ConfigMapName;

component! {
    /// DCGM as a service of its own.
    pub struct Dcgm {
        /// Whether it runs. When unset, on in a ClusterPolicy and off in a GPUCluster.
        enabled: bool,
        /// Deprecated and not acted on: DCGM listens on port 5555 of its pod.
        host_port: i32,
    }
}

component! {
    /// The exporter of GPU metrics.
    pub struct DcgmExporter {
        /// Whether it runs. On when unset.
        enabled: bool,
        /// Annotations for its pods. Those in `daemonsets` win.
        annotations: BTreeMap<String, String>,
        /// A ConfigMap whose `dcgm-metrics.csv` lists the metrics. Pods are replaced when its contents change.
        config: ConfigMapName,
        /// Adds the labels of the pod that uses a GPU to its metrics.
        enable_pod_labels: bool,
        /// Adds the UID of the pod that uses a GPU to its metrics.
        #[serde(rename = "enablePodUID")]
        enable_pod_uid: bool,
        /// Regular expressions for the pod labels to add. All are added when there is none.
        pod_label_allowlist_regex: Vec<String>,
        /// Lets it see the host's processes.
        #[serde(rename = "hostPID")]
        host_pid: bool,
        /// Adds the job of a workload manager, such as Slurm, to the metrics.
        hpc_job_mapping: JobMapping,
        /// Its Service.
        service: ExporterService,
        /// Its ServiceMonitor, for the Prometheus operator.
        service_monitor: ServiceMonitorSettings,
    }
}

section! {
    /// Where a workload manager says which job uses which GPU.
    pub struct JobMapping {
        /// Whether the files are read. Off when unset.
        enabled: bool,
        /// Their directory on the nodes. `/var/lib/dcgm-exporter/job-mapping` when unset.
        directory: String,
    } ..
}

section! {
    /// The exporter's Service.
    pub struct ExporterService {
        /// `ClusterIP` (the default), `NodePort` or `LoadBalancer`.
        r#type: String,
        /// `Cluster` (the default), or `Local` to reach only the exporter on the caller's node.
        internal_traffic_policy: String,
    } ..
}

section! {
    /// How Prometheus scrapes an exporter.
    pub struct ServiceMonitorSettings {
        /// Creates the ServiceMonitor, if the cluster has that kind. Off when unset.
        enabled: bool,
        /// The time between scrapes, such as `15s`.
        interval: String,
        /// The time that a scrape may take.
        scrape_timeout: String,
        /// Lets the exporter's labels win over Prometheus' own.
        honor_labels: bool,
        /// Labels for the ServiceMonitor.
        additional_labels: BTreeMap<String, String>,
        /// Rules that rewrite the labels of each target.
        relabelings: Vec<Relabeling>,
    } ..
}

section! {
    /// One of Prometheus' relabeling rules.
    pub struct Relabeling {
        /// What it does, such as `replace`, `keep` or `drop`.
        #[schemars(extend("default" = "replace"))]
        action: String,
        /// The labels whose values it reads.
        source_labels: Vec<String>,
        /// What those values are joined with.
        separator: String,
        /// What the joined value must match.
        regex: String,
        /// The divisor for `hashmod`.
        modulus: i64,
        /// The value that it writes.
        replacement: String,
        /// The label that it writes.
        target_label: String,
    } ..
}

component! {
    /// The exporter of each node's validation results.
    pub struct NodeStatusExporter {
        /// Whether it runs. Off when unset.
        enabled: bool,
    }
}
