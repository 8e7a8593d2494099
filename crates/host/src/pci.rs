//! PCI devices, and which of them a new driver needs released.

pub(crate) const NVIDIA: u32 = 0x10de;
pub(crate) const MELLANOX: u32 = 0x15b3;
pub(crate) const VGA: u32 = 0x03_0000;
const CONTROLLER_3D: u32 = 0x03_0200;
const NVSWITCH: u32 = 0x06_8000;

/// A PCI function, as sysfs describes it.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct PciDevice {
    /// Such as `0000:01:00.0`.
    pub address: String,
    /// The vendor ID.
    pub vendor: u32,
    /// The class code.
    pub class: u32,
    /// The driver that it is bound to.
    pub driver: Option<String>,
    /// The only driver that may bind to it.
    pub driver_override: Option<String>,
    /// Whether it is an SR-IOV virtual function.
    pub virtual_function: bool,
    /// The address of a VGA device's audio function.
    pub companion: Option<String>,
}

impl PciDevice {
    /// An NVIDIA GPU without a driver.
    pub fn gpu(address: impl Into<String>) -> Self {
        Self { address: address.into(), vendor: NVIDIA, class: CONTROLLER_3D, ..Self::default() }
    }

    /// A Mellanox network adapter without a driver.
    pub fn mellanox(address: impl Into<String>) -> Self {
        Self { address: address.into(), vendor: MELLANOX, class: 0x02_0700, ..Self::default() }
    }

    /// The same device, bound to this driver through an override.
    #[must_use]
    pub fn bound_to(self, driver: &str) -> Self {
        Self { driver: Some(driver.into()), driver_override: Some(driver.into()), ..self }
    }

    /// Whether Mellanox made it.
    pub fn is_mellanox(&self) -> bool {
        self.vendor == MELLANOX
    }

    /// Whether it is a physical NVIDIA GPU, and not a bridge, an NVSwitch or an audio function.
    pub fn is_gpu(&self) -> bool {
        self.vendor == NVIDIA && matches!(self.class, VGA | CONTROLLER_3D) && !self.virtual_function
    }

    /// Those of `devices` that another driver has or has reserved, each GPU before its companion function.
    pub fn to_release(devices: &[Self], with_nvswitches: bool) -> Vec<&Self> {
        let is_wanted = |device: &&Self| {
            let class =
                matches!(device.class, VGA | CONTROLLER_3D) || with_nvswitches && device.class == NVSWITCH;
            device.vendor == NVIDIA && class && !device.virtual_function
        };
        let companion =
            |gpu: &Self| devices.iter().find(|other| gpu.companion.as_ref() == Some(&other.address));
        devices
            .iter()
            .filter(is_wanted)
            .flat_map(|gpu| [Some(gpu), companion(gpu)])
            .flatten()
            .filter(|device| device.driver.is_some() || device.driver_override.is_some())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_taken_physical_gpus_and_their_companions_are_released() {
        let vfio = |address| PciDevice::gpu(address).bound_to("vfio-pci");
        let devices = [
            PciDevice { class: 0x04_0300, ..vfio("audio") },
            PciDevice { class: VGA, companion: Some("audio".into()), ..vfio("vga") },
            PciDevice { driver: None, ..vfio("reserved") },
            PciDevice { virtual_function: true, ..vfio("virtual") },
            PciDevice { class: NVSWITCH, ..vfio("switch") },
            PciDevice::gpu("free"),
            PciDevice::mellanox("network").bound_to("vfio-pci"),
        ];
        let released = |switches| -> Vec<_> {
            PciDevice::to_release(&devices, switches).iter().map(|device| device.address.as_str()).collect()
        };
        assert_eq!(released(false), ["vga", "audio", "reserved"]);
        assert_eq!(released(true), ["vga", "audio", "reserved", "switch"]);
    }
}
