use crate::{DaemonSetSettings, Dcgm, DcgmExporter, DraDriver, HostPaths, Status};

section! {
    /// The components that offer GPUs to pods through Dynamic Resource Allocation.
    #[derive(kube::CustomResource)]
    #[kube(group = "nvidia.com", version = "v1alpha1", kind = "GPUCluster", root = "GpuCluster")]
    #[kube(plural = "gpuclusters", shortname = "gc", status = "Status", derive = "PartialEq")]
    #[kube(doc = "Configuration of a cluster that offers GPUs through DRA. It turns NVIDIADriver resources on.")]
    #[kube(printcolumn(name = "Status", type_ = "string", json_path = ".status.state"))]
    #[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
    pub struct GpuClusterSpec {
        /// Where things are on the nodes.
        host_paths: HostPaths,
        /// Settings of the components' pods.
        daemonsets: DaemonSetSettings,
        /// The DRA driver, which offers GPUs as ResourceSlices.
        dra_driver: DraDriver,
        /// DCGM as a service of its own. Without it, the exporter runs DCGM inside itself.
        dcgm: Dcgm,
        /// The exporter of GPU metrics. Off without this section.
        dcgm_exporter: DcgmExporter,
    } ..
}
