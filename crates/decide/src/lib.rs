//! Everything the GPU driver operator decides, as a function of the cluster.
