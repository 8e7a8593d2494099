//! Installs and upgrades NVIDIA GPU drivers across a Kubernetes cluster.

fn main() {}
