//! The ways in which a release may be installed, and be upgraded.

use std::fmt;

use serde_json::{Value, json};

pub(super) const RELEASES: [Release; 2] = [
    Release { commit: "7b43ec6ec3f1eb87736b32fed4ee8955dfee8816", has_components: false },
    Release { commit: "fff8e82f069d6efea9fb47779b334311b5a3949f", has_components: true },
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Release {
    pub(super) commit: &'static str,
    pub(super) has_components: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Case {
    pub(super) release: Release,
    pub(super) setup: Setup,
    pub(super) method: Method,
    pub(super) moment: Moment,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Moment {
    AtRest,
    /// The first node waits for its new driver, which has worked nowhere yet.
    MidTrial,
    /// The first node is done, and the second waits for its new driver.
    MidRollout,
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
    pub(super) fn all(release: Release) -> Vec<Self> {
        let case = |setup, method, moment| Self { release, setup, method, moment };
        let mut cases = Vec::new();
        for setup in [Setup::ClusterPolicy, Setup::GpuCluster] {
            for method in [Method::Upgrade, Method::ReuseValues, Method::Template] {
                cases.extend([Moment::AtRest, Moment::MidRollout].map(|moment| case(setup, method, moment)));
            }
            cases.push(case(setup, Method::Upgrade, Moment::MidTrial));
        }
        cases.extend([
            case(Setup::PolicyDriver, Method::ReuseValues, Moment::MidRollout),
            case(Setup::ClusterPolicy, Method::TemplateWithoutCrds, Moment::AtRest),
        ]);
        cases
    }

    pub(super) fn values(self) -> Value {
        let is_dra = self.setup == Setup::GpuCluster;
        let mut values = json!({
            "clusterPolicy": {"deployCR": !is_dra}, "gpuCluster": {"deployCR": is_dra},
            "driver": {"nvidiaDriverCRD": {"enabled": self.setup != Setup::PolicyDriver}},
        });
        if !self.release.has_components {
            // It read none of these, so a values file may hold anything there.
            values["toolkit"] = "elsewhere".into();
            values["gfd"] = Value::Null;
            values["devicePlugin"] = json!({"env": {"A": "b"}});
            values["draDriver"] = json!({"gpus": 8});
        }
        values
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.7}/{:?}/{:?}/{:?}", self.release.commit, self.setup, self.method, self.moment)
    }
}

impl Moment {
    /// The place of the node that waits for its new driver.
    pub(super) fn waiting_node(self) -> Option<usize> {
        match self {
            Self::AtRest => None,
            Self::MidTrial => Some(0),
            Self::MidRollout => Some(1),
        }
    }
}

impl Setup {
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
