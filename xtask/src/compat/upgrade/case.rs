//! The ways in which the release may be installed, and be upgraded.

use std::fmt;

use serde_json::{Value, json};

#[derive(Clone, Copy, Debug)]
pub(super) struct Case {
    pub(super) setup: Setup,
    pub(super) method: Method,
    pub(super) in_mid_rollout: bool,
}

/// Which resources the chart makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Setup {
    /// A ClusterPolicy and an NVIDIADriver: the defaults.
    ClusterPolicy,
    /// A ClusterPolicy that runs the driver itself.
    PolicyDriver,
    /// A GPUCluster and an NVIDIADriver.
    GpuCluster,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    /// `helm upgrade --values`
    Upgrade,
    /// `helm upgrade --reuse-values`
    ReuseValues,
    /// `helm template --include-crds`, applied with kubectl.
    Template,
    /// The same without that flag, so that the release's CRDs stay.
    TemplateWithoutCrds,
}

impl Case {
    pub(super) fn all() -> Vec<Self> {
        let mut cases = Vec::new();
        for setup in [Setup::ClusterPolicy, Setup::GpuCluster] {
            for method in [Method::Upgrade, Method::ReuseValues, Method::Template] {
                cases.extend([false, true].map(|in_mid_rollout| Self { setup, method, in_mid_rollout }));
            }
        }
        cases.extend([
            Self { setup: Setup::PolicyDriver, method: Method::ReuseValues, in_mid_rollout: true },
            Self { setup: Setup::ClusterPolicy, method: Method::TemplateWithoutCrds, in_mid_rollout: false },
        ]);
        cases
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let moment = if self.in_mid_rollout { "MidRollout" } else { "AtRest" };
        write!(f, "{:?}/{:?}/{moment}", self.setup, self.method)
    }
}

impl Setup {
    pub(super) fn values(self) -> Value {
        let is_dra = self == Self::GpuCluster;
        json!({
            "clusterPolicy": {"deployCR": !is_dra}, "gpuCluster": {"deployCR": is_dra},
            "driver": {"nvidiaDriverCRD": {"enabled": self != Self::PolicyDriver}},
            // The release read none of these, so a values file may hold anything there.
            "toolkit": "elsewhere", "gfd": null, "devicePlugin": {"env": {"A": "b"}}, "draDriver": {"gpus": 8},
        })
    }

    /// The kind and name of the resource that has the components.
    pub(super) fn resource(self) -> (&'static str, &'static str) {
        match self {
            Self::ClusterPolicy | Self::PolicyDriver => ("ClusterPolicy", "cluster-policy"),
            Self::GpuCluster => ("GPUCluster", "gpu-cluster"),
        }
    }

    /// The DaemonSets that the chart's defaults put on every GPU node.
    pub(super) fn components(self) -> &'static [&'static str] {
        match self {
            Self::ClusterPolicy | Self::PolicyDriver => &[
                "nvidia-container-toolkit-daemonset",
                "nvidia-device-plugin-daemonset",
                "gpu-feature-discovery",
                "nvidia-dcgm-exporter",
                "nvidia-operator-validator",
            ],
            Self::GpuCluster => {
                &["nvidia-dra-driver-kubelet-plugin", "nvidia-dcgm-exporter-dra", "nvidia-dra-validator"]
            }
        }
    }
}

impl Method {
    pub(super) fn is_template(self) -> bool {
        matches!(self, Self::Template | Self::TemplateWithoutCrds)
    }
}
