//! `cargo xtask image`: the container image, built without a container engine.

pub(crate) mod oci;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use self::oci::Layer;

const BINARIES: [&str; 3] = ["gpu-driver-operator", "driver-manager", "nvidia-validator"];

/// The parts of glibc that NVIDIA's libraries and `nvidia-smi` need. The runtime injects only the driver's files.
const FOR_THE_DRIVER: [&str; 4] = ["libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"];

/// Every GPU node pulls the image before its driver can start.
const SIZE_LIMIT: usize = 25_000_000;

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
    let archive = build(&options.name)?;
    if let Some(directory) = options.output.parent() {
        fs::create_dir_all(directory).with_context(|| format!("create {}", directory.display()))?;
    }
    fs::write(&options.output, &archive).with_context(|| format!("write {}", options.output.display()))?;
    println!("{}: {}, {:.1} MB", options.output.display(), options.name, archive.len() as f64 / 1e6);
    Ok(())
}

/// An OCI archive with the release binaries and the shared libraries that they need.
pub(crate) fn build(name: &str) -> Result<Vec<u8>> {
    ensure!(cfg!(target_os = "linux"), "this needs Linux; elsewhere, build the Containerfile");
    let mut layer = Layer::default();
    for binary in compile()? {
        layer.copy(&binary, &Path::new("usr/bin").join(binary.file_name().unwrap_or_default()))?;
        for library in shared_libraries(&binary)? {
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
    let archive = oci::archive(name, &layer, "/usr/bin/gpu-driver-operator")?;
    ensure!(archive.len() <= SIZE_LIMIT, "the image has {} bytes; the limit is {SIZE_LIMIT}", archive.len());
    Ok(archive)
}

/// Cargo says where the binaries are, so any target directory works.
fn compile() -> Result<Vec<PathBuf>> {
    let output = crate::cargo::command()
        .args(["build", "--release", "--workspace", "--message-format=json-render-diagnostics"])
        .args(BINARIES.iter().flat_map(|binary| ["--bin", binary]))
        .stderr(Stdio::inherit())
        .output()
        .context("run cargo")?;
    ensure!(output.status.success(), "the release build failed");
    let executable =
        |line: &str| Some(serde_json::from_str::<Value>(line).ok()?["executable"].as_str()?.into());
    Ok(String::from_utf8(output.stdout)?.lines().filter_map(executable).collect())
}

/// `ldd` lists none for a static program.
pub(crate) fn shared_libraries(program: &Path) -> Result<Vec<PathBuf>> {
    // Cargo sets a library path for its own children, which the image will not have.
    let output =
        Command::new("ldd").arg(program).env_remove("LD_LIBRARY_PATH").output().context("run ldd")?;
    let listing = String::from_utf8(output.stdout)?;
    Ok(listing.split_whitespace().filter(|word| word.starts_with('/')).map(PathBuf::from).collect())
}
