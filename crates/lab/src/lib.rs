//! A real Kubernetes control plane with simulated GPU nodes.
