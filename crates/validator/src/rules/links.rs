//! The driver's device nodes, and their links in `/dev/char`.
//!
//! systemd grants a container its devices by those links. The driver makes none, so without ours a reload of
//! systemd takes the GPUs from running containers.

use std::collections::BTreeSet;

/// A character device, by its path below `/dev`.
#[derive(Debug)]
pub(crate) struct Device {
    pub(crate) name: String,
    pub(crate) major: u32,
    pub(crate) minor: u32,
}

impl Device {
    pub(crate) fn link_name(&self) -> String {
        format!("{}:{}", self.major, self.minor)
    }
}

/// The major numbers in `/proc/devices`.
pub(crate) struct Majors {
    pub(crate) gpu: Option<u32>,
    pub(crate) uvm: Option<u32>,
    caps: Option<u32>,
}

impl Majors {
    pub(crate) fn parse(devices: &str) -> Self {
        let major = |wanted: &str| {
            let entries = devices.lines().filter_map(|line| line.trim().split_once(' '));
            entries.filter(|(_, name)| *name == wanted).find_map(|(major, _)| major.parse().ok())
        };
        // It was nvidia-frontend before driver 550.
        let gpu = major("nvidia").or(major("nvidia-frontend"));
        Self { gpu, uvm: major("nvidia-uvm"), caps: major("nvidia-caps") }
    }

    /// The nodes that belong to no single GPU.
    pub(crate) fn control_devices(&self) -> Vec<Device> {
        let devices = [
            ("nvidiactl", self.gpu, 255),
            ("nvidia-modeset", self.gpu, 254),
            ("nvidia-uvm", self.uvm, 0),
            ("nvidia-uvm-tools", self.uvm, 1),
        ];
        devices.into_iter().filter_map(|(name, major, minor)| device(name.into(), major, minor)).collect()
    }

    /// Everything to link, whether it exists yet or not: MIG's nodes appear when an instance is made.
    pub(crate) fn linked_devices(&self, gpus: &BTreeSet<u32>, mig_minors: &str) -> Vec<Device> {
        if gpus.is_empty() {
            return Vec::new();
        }
        let is_wanted = |capability: &str| match capability.strip_prefix("gpu") {
            Some(rest) => {
                rest.split('/').next().and_then(|gpu| gpu.parse().ok()).is_some_and(|gpu| gpus.contains(&gpu))
            }
            None => matches!(capability, "config" | "monitor"),
        };
        let capabilities = mig_minors.lines().filter_map(|line| {
            let (_, minor) = line.split_once(' ').filter(|(capability, _)| is_wanted(capability))?;
            let minor = minor.trim().parse().ok()?;
            device(format!("nvidia-caps/nvidia-cap{minor}"), self.caps, minor)
        });
        let cards = gpus.iter().filter_map(|minor| device(format!("nvidia{minor}"), self.gpu, *minor));
        self.control_devices().into_iter().chain(cards).chain(capabilities).collect()
    }
}

fn device(name: String, major: Option<u32>, minor: u32) -> Option<Device> {
    Some(Device { name, major: major?, minor })
}

/// The minor number of a node such as `nvidia3`.
pub(crate) fn gpu_minor(name: &str) -> Option<u32> {
    name.strip_prefix("nvidia")?.parse().ok()
}

/// Whether CDI specs name this node, so that the runtime refuses GPU containers when it goes.
pub(crate) fn is_essential(name: &str) -> bool {
    matches!(name, "nvidiactl" | "nvidia-modeset" | "nvidia-uvm" | "nvidia-uvm-tools")
        || gpu_minor(name).is_some()
}
