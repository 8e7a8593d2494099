//! Container runtimes, told apart as far as the toolkit must.

use gpu_driver_model::Labels;

/// A node's container runtime. A distribution that keeps containerd in a place of its own counts as another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Runtime {
    /// containerd in its usual place.
    Containerd,
    /// CRI-O.
    CriO,
    /// Docker Engine.
    Docker,
    /// The containerd of k3s.
    K3s,
    /// The containerd of RKE2.
    Rke2,
    /// The containerd of k0s.
    K0s,
    /// The containerd of MicroK8s.
    MicroK8s,
}

impl Runtime {
    /// Every runtime.
    pub const ALL: &[Self] =
        &[Self::Containerd, Self::CriO, Self::Docker, Self::K3s, Self::Rke2, Self::K0s, Self::MicroK8s];

    /// The runtime of a node, from its `status.nodeInfo` and its labels. `None` if the toolkit does not know it.
    pub fn of(container_runtime_version: &str, kubelet_version: &str, labels: &Labels) -> Option<Self> {
        let (name, version) = container_runtime_version.split_once("://")?;
        let build = kubelet_version.split_once('+').map_or("", |(_, build)| build);
        Some(match name {
            "cri-o" => Self::CriO,
            "docker" => Self::Docker,
            // RKE2 ships the containerd of k3s, so only its kubelet tells it apart.
            "containerd" if build.starts_with("rke2") => Self::Rke2,
            "containerd" if build.starts_with("k0s") => Self::K0s,
            "containerd" if build.starts_with("k3s") || version.contains("-k3s") => Self::K3s,
            "containerd" if labels.is_true("microk8s.io/cluster") => Self::MicroK8s,
            "containerd" => Self::Containerd,
            _ => return None,
        })
    }

    /// Its spelling in labels and names.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Containerd => "containerd",
            Self::CriO => "crio",
            Self::Docker => "docker",
            Self::K3s => "k3s",
            Self::Rke2 => "rke2",
            Self::K0s => "k0s",
            Self::MicroK8s => "microk8s",
        }
    }

    /// The runtime with this spelling, if there is one.
    pub fn parse(text: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|runtime| runtime.as_str() == text)
    }
}

impl std::fmt::Display for Runtime {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.as_str())
    }
}
