//! The NVIDIADriver, ClusterPolicy and GPUCluster resources, and the labels around them.
