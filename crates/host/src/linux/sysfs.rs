//! PCI and DRM devices in sysfs.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use rustix::io::Errno;

use crate::pci::{MELLANOX, NVIDIA, VGA};
use crate::{Error, PciDevice};

pub(super) fn pci_devices(directory: &Path) -> Result<Vec<PciDevice>, Error> {
    let entries = match fs::read_dir(directory) {
        Ok(entries) => entries,
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        Err(cause) => return Err(Error::file("list", directory, cause)),
    };
    let mut devices: Vec<_> = entries.flatten().filter_map(|entry| describe(&entry.path())).collect();
    devices.sort_by(|a, b| a.address.cmp(&b.address));
    Ok(devices)
}

/// A GPU's companion function has NVIDIA's vendor ID too, so two vendors cover all that is needed.
fn describe(device: &Path) -> Option<PciDevice> {
    let text = |name| fs::read_to_string(device.join(name)).ok().map(|text| text.trim().to_owned());
    let number = |name| u32::from_str_radix(text(name)?.trim_start_matches("0x"), 16).ok();
    let vendor = number("vendor").filter(|vendor| matches!(*vendor, NVIDIA | MELLANOX))?;
    let class = number("class")?;
    Some(PciDevice {
        address: device.file_name()?.to_str()?.to_owned(),
        vendor,
        class,
        driver: link_name(&device.join("driver")),
        driver_override: text("driver_override").filter(|name| !matches!(name.as_str(), "" | "(null)")),
        virtual_function: device.join("physfn").symlink_metadata().is_ok(),
        companion: (class == VGA).then(|| companion(device)).flatten(),
    })
}

fn companion(device: &Path) -> Option<String> {
    let address =
        |entry: fs::DirEntry| Some(entry.file_name().to_str()?.strip_prefix("consumer:pci:")?.to_owned());
    let consumers = fs::read_dir(device).ok()?.flatten().filter_map(address);
    consumers.filter(|address| device.with_file_name(address).exists()).min()
}

pub(super) fn unbind(directory: &Path, address: &str) -> Result<(), Error> {
    let device = directory.join(address);
    let write =
        |path: &Path, text: &str| fs::File::options().write(true).open(path)?.write_all(text.as_bytes());

    let path = device.join("driver_override");
    write(&path, "\n").map_err(|cause| Error::file("clear", &path, cause))?;

    let path = device.join("driver/unbind");
    match write(&path, address) {
        // Both mean that the device has no driver any more.
        Err(cause) if !matches!(Errno::from_io_error(&cause), Some(Errno::NOENT | Errno::NODEV)) => {
            Err(Error::file("write to", path, cause))
        }
        _ => Ok(()),
    }
}

/// The paths below `/dev` of the DRM devices that `nvidia_drm` serves.
pub(super) fn nvidia_drm_devices(class: &Path) -> Vec<String> {
    let is_nvidia =
        |card: &fs::DirEntry| link_name(&card.path().join("device/driver")).as_deref() == Some("nvidia");
    let cards = fs::read_dir(class).into_iter().flatten().flatten().filter(is_nvidia);
    cards.map(|card| format!("dri/{}", card.file_name().to_string_lossy())).collect()
}

fn link_name(link: &Path) -> Option<String> {
    Some(fs::read_link(link).ok()?.file_name()?.to_str()?.to_owned())
}
