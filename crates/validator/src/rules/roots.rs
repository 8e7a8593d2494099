//! The content of `driver-ready`.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Where NVIDIA's images have the node's root and the driver's root mounted.
const HOST_MOUNT: &str = "/host";
pub(crate) const DRIVER_MOUNT: &str = "/driver-root";

/// Where a node's driver and its device nodes are. It displays as the file `driver-ready`.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DriverRoots {
    on_host: bool,
    driver_root: String,
    devices_on_host: bool,
    dev_root: String,
}

impl DriverRoots {
    /// A driver that is installed on the node itself.
    pub fn host(host_root: &str) -> Self {
        Self { on_host: true, ..Self::beside_host(host_root, host_root) }
    }

    /// A driver container, whose root has its own `dev`.
    pub fn container(root: &str) -> Self {
        Self { devices_on_host: false, ..Self::beside_host(root, root) }
    }

    /// A directory of driver files, whose device nodes are the node's.
    pub fn beside_host(root: &str, host_root: &str) -> Self {
        Self { on_host: false, driver_root: root.into(), devices_on_host: true, dev_root: host_root.into() }
    }

    /// Reads the file, which may be one that NVIDIA's validator wrote.
    pub fn parse(text: &str) -> Option<Self> {
        let value = |key: &str| text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
        Some(Self {
            on_host: value("IS_HOST_DRIVER")?.parse().ok()?,
            driver_root: value("NVIDIA_DRIVER_ROOT")?.into(),
            devices_on_host: value("DEV_ROOT_CTR_PATH")? == HOST_MOUNT,
            dev_root: value("NVIDIA_DEV_ROOT")?.into(),
        })
    }

    /// Whether the driver is installed on the node itself.
    pub fn is_host_driver(&self) -> bool {
        self.on_host
    }

    pub(crate) fn is_container(&self) -> bool {
        !self.devices_on_host
    }

    /// The directory that holds the driver's files, as the node names it.
    pub(crate) fn driver_root(&self) -> &str {
        &self.driver_root
    }

    /// The directory that holds `dev`, as the node names it.
    pub(crate) fn dev_root(&self) -> &str {
        &self.dev_root
    }

    pub(crate) fn variables(&self) -> [(&'static str, &str); 5] {
        let mount = |on_host| if on_host { HOST_MOUNT } else { DRIVER_MOUNT };
        [
            ("IS_HOST_DRIVER", if self.on_host { "true" } else { "false" }),
            ("NVIDIA_DRIVER_ROOT", &self.driver_root),
            ("DRIVER_ROOT_CTR_PATH", mount(self.on_host)),
            ("NVIDIA_DEV_ROOT", &self.dev_root),
            ("DEV_ROOT_CTR_PATH", mount(self.devices_on_host)),
        ]
    }
}

impl fmt::Display for DriverRoots {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.variables().iter().try_for_each(|(key, value)| writeln!(formatter, "{key}={value}"))
    }
}
