use crate::{HostPaths, Status};

section! {
    /// The parts of a GPUCluster that bear on drivers. All others are kept and not acted on.
    #[derive(kube::CustomResource)]
    #[kube(group = "nvidia.com", version = "v1alpha1", kind = "GPUCluster", root = "GpuCluster")]
    #[kube(plural = "gpuclusters", shortname = "gc", status = "Status", derive = "PartialEq")]
    #[kube(doc = "Configuration of a cluster that offers GPUs through DRA. It turns NVIDIADriver resources on.")]
    #[kube(printcolumn(name = "Status", type_ = "string", json_path = ".status.state"))]
    #[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
    pub struct GpuClusterSpec {
        /// Where things are on the nodes.
        host_paths: HostPaths,
    } ..
}
