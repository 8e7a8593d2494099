//! Making the driver's device nodes and their links.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use gpu_driver_host::{Host, LinuxHost, chrooted, find_program};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use tracing::{info, warn};

use crate::DriverRoots;
use crate::files::{self, HOST};
use crate::installation::live_root;
use crate::rules::links::{Device, Majors, gpu_minor, is_essential};

/// The node's `/dev/char`.
const LINKS: &str = "/host-dev-char";
/// Loading `nvidia` initialises every GPU.
const LOAD_TIMEOUT: Duration = Duration::from_secs(120);

/// The directory with the driver's `dev` in it, given where the driver container's root is mounted.
pub(crate) fn dev_root(roots: &DriverRoots, driver_mount: &Path) -> PathBuf {
    if !roots.is_container() {
        return HOST.into();
    }
    live_root(roots.dev_root()).unwrap_or_else(|| driver_mount.into())
}

fn majors() -> Majors {
    Majors::parse(&files::text("/proc/devices").unwrap_or_default())
}

/// The control nodes that the loaded modules have, and this root lacks.
pub(crate) fn missing_controls(dev_root: &Path) -> Vec<Device> {
    let mut devices = majors().control_devices();
    devices.retain(|device| dev_root.join("dev").join(&device.name).symlink_metadata().is_err());
    devices
}

/// Tries every one, and returns the last failure.
pub(crate) fn make_controls(dev_root: &Path) -> Result<(), String> {
    let mut outcome = Ok(());
    for device in missing_controls(dev_root) {
        match make_node(&dev_root.join("dev").join(&device.name), &device) {
            Ok(()) => info!("made /dev/{}", device.name),
            // The driver's probe, or another pod of ours, was quicker.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => outcome = Err(format!("cannot make /dev/{}: {error}", device.name)),
        }
    }
    outcome
}

pub(crate) fn essential(dev_root: &Path) -> Vec<String> {
    let names = files::list(dev_root.join("dev")).map(|path| files::name(&path).to_owned());
    names.filter(|name| is_essential(name)).collect::<BTreeSet<_>>().into_iter().collect()
}

/// Loads the modules and makes their control nodes. What fails here is a warning: the validator's main container
/// tries a missing node again, and reports it.
pub(crate) async fn prepare(roots: &DriverRoots, dev_root: &Path) {
    if roots.is_host_driver() || roots.is_container() {
        for module in ["nvidia", "nvidia_uvm", "nvidia_modeset"] {
            if let Err(why) = load(dev_root, module).await {
                warn!("cannot load module {module}: {why}");
            }
        }
    }
    let majors = majors();
    if majors.gpu.is_none() || majors.uvm.is_none() {
        warn!("/proc/devices lacks nvidia or nvidia-uvm, so some device nodes and links are left out");
    }
    if let Err(why) = make_controls(dev_root) {
        warn!("{why}");
    }
}

pub(crate) fn make_links(roots: &DriverRoots, dev_root: &Path) {
    let on_bus =
        LinuxHost::new().pci_devices().unwrap_or_default().into_iter().filter(|device| device.is_gpu());
    let mut gpus: BTreeSet<u32> = (0..).zip(on_bus).map(|(minor, _)| minor).collect();
    gpus.extend(essential(dev_root).iter().filter_map(|name| gpu_minor(name)));
    let mig_minors = files::text("/proc/driver/nvidia-caps/mig-minors").unwrap_or_default();
    if let Err(error) = link(&majors().linked_devices(&gpus, &mig_minors), Path::new(roots.dev_root())) {
        warn!(
            "cannot make the links in /dev/char, so a reload of systemd may take GPUs from containers: {error}"
        );
    }
}

async fn load(root: &Path, module: &str) -> Result<(), String> {
    if files::is_loaded(module) {
        return Ok(());
    }
    let program = find_program(root, "modprobe").ok_or("no modprobe")?;
    let mut command = chrooted(root, &program).map_err(|error| error.to_string())?;
    // What it says goes to this container's log.
    match tokio::time::timeout(LOAD_TIMEOUT, command.arg(module).status()).await {
        Ok(Ok(status)) if status.success() => Ok(()),
        Ok(Ok(status)) => Err(format!("modprobe ended with {status}")),
        Ok(Err(error)) => Err(error.to_string()),
        Err(_) => Err(format!("no answer within {} s", LOAD_TIMEOUT.as_secs())),
    }
}

fn make_node(path: &Path, device: &Device) -> io::Result<()> {
    mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), makedev(device.major, device.minor))?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o666))
}

/// Also corrects links to an earlier driver's root, and removes those under an earlier major number.
fn link(devices: &[Device], dev_root: &Path) -> io::Result<()> {
    let mut missing: BTreeMap<_, _> = devices.iter().map(|device| (device.link_name(), device)).collect();
    let names: BTreeSet<_> = devices.iter().map(|device| files::name(Path::new(&device.name))).collect();
    let target = |device: &Device| dev_root.join("dev").join(&device.name);
    for link in files::list(LINKS) {
        let Ok(found) = link.read_link() else { continue };
        let is_right = |device: &&Device| {
            let is_udevs = found == Path::new("..").join(&device.name);
            found == target(device) || is_udevs && Path::new(HOST).join("dev").join(&device.name).exists()
        };
        let wanted = missing.get(files::name(&link));
        if wanted.is_some_and(is_right) {
            missing.remove(files::name(&link));
        } else if wanted.is_some() || names.contains(files::name(&found)) {
            fs::remove_file(&link).ok();
        }
    }
    missing.iter().try_for_each(|(name, device)| match symlink(target(device), Path::new(LINKS).join(name)) {
        // The toolkit's pod and the validator's do this at the same time.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        result => result,
    })
}
