//! `cargo xtask image`: the container image, built without a container engine.

pub(crate) mod oci;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use self::oci::{Layer, Packing};

pub(crate) const BINARIES: [&str; 4] =
    ["gpu-driver-operator", "driver-manager", "nvidia-validator", "kubectl-gpu_driver"];
pub(crate) const ENTRYPOINT: &str = "/usr/bin/gpu-driver-operator";

/// The parts of glibc that NVIDIA's libraries and `nvidia-smi` need. The runtime injects only the driver's files.
const FOR_THE_DRIVER: [&str; 4] = ["libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"];

/// Every GPU node pulls the image before its driver can start.
const SIZE_LIMIT: usize = 25_000_000;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Profile {
    Release,
    /// Unoptimized, for tests.
    Dev,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// The name that the image gets when a container runtime imports the archive
    #[arg(long, default_value = concat!("localhost/gpu-driver-operator:", env!("CARGO_PKG_VERSION")))]
    name: String,
    /// Where to write the archive
    #[arg(long, default_value = "target/gpu-driver-operator.tar")]
    output: PathBuf,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let archive = build(&options.name, Profile::Release)?;
    if let Some(directory) = options.output.parent() {
        fs::create_dir_all(directory).with_context(|| format!("create {}", directory.display()))?;
    }
    fs::write(&options.output, &archive).with_context(|| format!("write {}", options.output.display()))?;
    println!("{}: {}, {:.1} MB", options.output.display(), options.name, archive.len() as f64 / 1e6);
    Ok(())
}

/// The image as an OCI archive.
pub(crate) fn build(name: &str, profile: Profile) -> Result<Vec<u8>> {
    let layer = files(profile)?;
    if profile == Profile::Dev {
        return oci::archive(name, &layer, ENTRYPOINT, Packing::Plain);
    }
    let archive = oci::archive(name, &layer, ENTRYPOINT, Packing::Gzip)?;
    ensure!(archive.len() <= SIZE_LIMIT, "the image has {} bytes; the limit is {SIZE_LIMIT}", archive.len());
    Ok(archive)
}

/// The binaries and the shared libraries that they need.
pub(crate) fn files(profile: Profile) -> Result<Layer> {
    files_of(&compile(&BINARIES, profile)?, profile)
}

pub(crate) fn files_of(binaries: &[PathBuf], profile: Profile) -> Result<Layer> {
    ensure!(cfg!(target_os = "linux"), "this needs Linux; elsewhere, build the Containerfile");
    let mut layer = Layer::default();
    for binary in binaries {
        let content = if profile == Profile::Dev { stripped(binary)? } else { binary.clone() };
        layer.copy(&content, &Path::new("usr/bin").join(binary.file_name().unwrap_or_default()))?;
        for library in shared_libraries(binary)? {
            layer.copy(&library, &library)?;
            if library.ends_with("libc.so.6") {
                for part in FOR_THE_DRIVER.map(|name| library.with_file_name(name)) {
                    layer.copy(&part, &part)?;
                }
            }
        }
    }
    // The toolkit's hook refreshes the loader's cache only in an image that has one.
    layer.add_empty(Path::new("etc/ld.so.cache"));
    Ok(layer)
}

/// Cargo says where the binaries are, so any target directory works.
pub(crate) fn compile(binaries: &[&str], profile: Profile) -> Result<Vec<PathBuf>> {
    let output = crate::cargo::command()
        .args(["build", "--workspace", "--message-format=json-render-diagnostics"])
        .args((profile == Profile::Release).then_some("--release"))
        .args(binaries.iter().flat_map(|binary| ["--bin", binary]))
        .stderr(Stdio::inherit())
        .output()
        .context("run cargo")?;
    ensure!(output.status.success(), "the build failed");
    let executable =
        |line: &str| Some(serde_json::from_str::<Value>(line).ok()?["executable"].as_str()?.into());
    Ok(String::from_utf8(output.stdout)?.lines().filter_map(executable).collect())
}

/// A copy without symbols, which are half of an unoptimized program.
pub(crate) fn stripped(binary: &Path) -> Result<PathBuf> {
    let copy = binary.with_extension("stripped");
    let status = Command::new("strip").arg("-o").arg(&copy).arg(binary).status().context("run strip")?;
    ensure!(status.success(), "strip ended with {status}");
    Ok(copy)
}

/// `ldd` lists none for a static program.
pub(crate) fn shared_libraries(program: &Path) -> Result<Vec<PathBuf>> {
    // Cargo sets a library path for its own children, which the image will not have.
    let output =
        Command::new("ldd").arg(program).env_remove("LD_LIBRARY_PATH").output().context("run ldd")?;
    let listing = String::from_utf8(output.stdout)?;
    Ok(listing.split_whitespace().filter(|word| word.starts_with('/')).map(PathBuf::from).collect())
}
