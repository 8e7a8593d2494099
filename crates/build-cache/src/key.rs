//! The key of a build: a digest of all that its modules depend on.
//!
//! It goes by the files of the image and not by its name, since a tag can be pushed again.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use gpu_driver_host::{Host, LinuxHost};
use gpu_driver_model::build::SETTINGS;

use crate::environment::{kernel_release, variable};
use crate::{digest, script};

/// The header of a `.run` file has the checksum of the rest.
const HEADER: u64 = 8192;
/// They name the compiler, among all else.
const PACKAGE_DATABASES: [&str; 3] =
    ["/var/lib/dpkg/status", "/var/lib/rpm/rpmdb.sqlite", "/var/lib/rpm/Packages"];
const MOFED: &str = "/run/mellanox/drivers/usr/src/ofa_kernel";

/// The key for this container, or why the cache cannot serve it. The entry point's functions come on standard input.
pub(crate) fn of_container(entry_point: &Path) -> Result<String, String> {
    let mut declarations = Vec::new();
    io::stdin().read_to_end(&mut declarations).map_err(|error| error.to_string())?;
    if variable("DRIVER_TYPE") == "vgpu" {
        return Err("a vGPU image chooses its driver as it starts".into());
    }
    if kernel_release().contains("fips") {
        return Err("a FIPS kernel needs packages of its own".into());
    }
    script::recognise(&String::from_utf8_lossy(&declarations))
        .map_err(|why| format!("its entry point is not recognised: {why}"))?;
    compute(entry_point).map_err(|error| format!("its files cannot be read: {error}"))
}

fn compute(entry_point: &Path) -> io::Result<String> {
    let module_type = variable("KERNEL_MODULE_TYPE");
    let mut parts = vec![
        digest::of(File::open(entry_point)?)?,
        digest::of(File::open("/proc/version")?)?,
        std::env::consts::ARCH.into(),
        variable("DRIVER_VERSION"),
        variable(SETTINGS),
        module_type.clone(),
    ];
    for package in matching("/drivers/*.run") {
        parts.push(digest::of(File::open(package)?.take(HEADER))?);
    }
    let mut files = PACKAGE_DATABASES.map(PathBuf::from).to_vec();
    let devices = LinuxHost::new().pci_devices().unwrap_or_default();
    // The installer then chooses by the models of the GPUs.
    if !["open", "proprietary"].contains(&module_type.as_str()) {
        let gpus = devices.iter().filter(|device| device.is_gpu());
        let models =
            gpus.map(|gpu| fs::read_to_string(format!("/sys/bus/pci/devices/{}/device", gpu.address)));
        parts.extend(models.collect::<io::Result<BTreeSet<_>>>()?);
    }
    if variable("GPU_DIRECT_RDMA_ENABLED") == "true" && devices.iter().any(|device| device.is_mellanox()) {
        parts.push("rdma".into());
        files.extend(["*", "*/*"].iter().flat_map(|it| matching(&format!("{MOFED}/{it}/Module.symvers"))));
    }
    for file in files.iter().filter(|file| file.exists()) {
        parts.push(digest::of(File::open(file)?)?);
    }
    digest::of(parts.join("\0").as_bytes())
}

/// In the order of their names.
fn matching(pattern: &str) -> Vec<PathBuf> {
    glob::glob(pattern).into_iter().flatten().flatten().collect()
}
