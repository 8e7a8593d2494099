//! How each of NVIDIA's programs is started.

use crate::DriverRoots;

/// A program in one of NVIDIA's images.
#[derive(Clone, Copy, Debug, Eq, PartialEq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Operand {
    /// The container toolkit.
    Toolkit,
    /// The device plugin.
    DevicePlugin,
    /// The MIG manager.
    MigManager,
    /// The VFIO manager.
    VfioManager,
    /// The DRA plugin for GPUs.
    GpuKubeletPlugin,
    /// The DRA plugin for compute domains.
    ComputeDomainKubeletPlugin,
}

impl Operand {
    /// It is also `argv[0]`, by which the device plugin's sidecar finds the process.
    pub(crate) fn program(self) -> &'static str {
        match self {
            Self::Toolkit => "nvidia-toolkit",
            Self::DevicePlugin => "nvidia-device-plugin",
            Self::MigManager => "nvidia-mig-manager",
            Self::VfioManager => "vfio-manage",
            Self::GpuKubeletPlugin => "gpu-kubelet-plugin",
            Self::ComputeDomainKubeletPlugin => "compute-domain-kubelet-plugin",
        }
    }

    pub(crate) fn is_dra_plugin(self) -> bool {
        matches!(self, Self::GpuKubeletPlugin | Self::ComputeDomainKubeletPlugin)
    }

    /// The validator's pod cannot start without these, so they must not wait for it.
    pub(crate) fn precedes_validator(self) -> bool {
        self == Self::Toolkit || self.is_dra_plugin()
    }

    /// The variables to set over the container's own, which `variable` reads if they are not empty.
    pub(crate) fn environment(
        self,
        roots: &DriverRoots,
        variable: impl Fn(&str) -> Option<String>,
        is_loaded: impl Fn(&str) -> bool,
    ) -> Vec<(&'static str, &str)> {
        let mut environment = roots.variables().to_vec();
        if self == Self::DevicePlugin {
            let features =
                [("GDRCOPY_ENABLED", "gdrdrv"), ("GDS_ENABLED", "nvidia_fs"), ("MOFED_ENABLED", "nvidia_fs")];
            let found =
                features.into_iter().filter(|(name, module)| variable(name).is_none() && is_loaded(module));
            environment.extend(found.map(|(name, _)| (name, "true")));
        }
        if self == Self::MigManager {
            environment.push((
                "WITH_SHUTDOWN_HOST_GPU_CLIENTS",
                if roots.is_host_driver() { "true" } else { "false" },
            ));
        }
        environment
    }

    /// What goes before the user's arguments.
    pub(crate) fn arguments(self, variable: impl Fn(&str) -> Option<String>) -> Vec<String> {
        let verbosity = variable("LOG_VERBOSITY").filter(|_| self.is_dra_plugin());
        verbosity.map(|level| vec!["-v".into(), level]).unwrap_or_default()
    }
}

/// The driver's parameters, such that its libraries make no device nodes.
pub(crate) fn masked_parameters(parameters: &str) -> String {
    let mask = |line| if line == "ModifyDeviceFiles: 1" { "ModifyDeviceFiles: 0" } else { line };
    parameters.lines().flat_map(|line| [mask(line), "\n"]).collect()
}
