//! Downloads the programs from their projects' releases, checking the published checksums.

use std::fs::{self, Permissions};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use super::{ETCD_VERSION, HELM_VERSION};

/// Base URLs of the releases. The default is the official sites.
#[derive(Clone, Debug)]
pub struct ReleaseSites {
    /// Holds `v<version>/bin/linux/<arch>/<program>`.
    pub kubernetes: String,
    /// Holds `v<version>/etcd-v<version>-linux-<arch>.tar.gz`.
    pub etcd: String,
    /// Holds `helm-v<version>-linux-<arch>.tar.gz`.
    pub helm: String,
}

impl Default for ReleaseSites {
    fn default() -> Self {
        Self {
            kubernetes: "https://dl.k8s.io/release".into(),
            etcd: "https://github.com/etcd-io/etcd/releases/download".into(),
            helm: "https://get.helm.sh".into(),
        }
    }
}

impl ReleaseSites {
    pub(super) fn download_into(&self, kubernetes: &str, folder: &Path) -> Result<()> {
        for program in ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl"] {
            self.download_kubernetes(program, kubernetes, folder)?;
        }

        let arch = architecture()?;
        let release = format!("{}/v{ETCD_VERSION}", self.etcd);
        let url = format!("{release}/etcd-v{ETCD_VERSION}-linux-{arch}.tar.gz");
        unpack(&fetch_verified(&url, &format!("{release}/SHA256SUMS"))?, "etcd", folder)?;

        let url = format!("{}/helm-v{HELM_VERSION}-linux-{arch}.tar.gz", self.helm);
        unpack(&fetch_verified(&url, &format!("{url}.sha256sum"))?, "helm", folder)
    }

    pub(super) fn download_kubernetes(&self, program: &str, version: &str, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)?;
        // Releases are filed under all three numbers.
        let patch = if version.split('.').count() == 2 { ".0" } else { "" };
        let url = format!("{}/v{version}{patch}/bin/linux/{}/{program}", self.kubernetes, architecture()?);
        write_program(&folder.join(program), &fetch_verified(&url, &format!("{url}.sha256"))?)
    }
}

pub(super) fn architecture() -> Result<&'static str> {
    match (std::env::consts::OS, std::env::consts::ARCH) {
        ("linux", "x86_64") => Ok("amd64"),
        ("linux", "aarch64") => Ok("arm64"),
        (os, arch) => bail!("Kubernetes publishes no servers for {os} on {arch}"),
    }
}

fn fetch(url: &str) -> Result<Vec<u8>> {
    let output = Command::new("curl")
        .args(["--fail", "--silent", "--show-error", "--location", "--retry", "2", "--connect-timeout", "20"])
        .arg(url)
        .output()
        .context("running curl")?;
    ensure!(output.status.success(), "downloading {url}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(output.stdout)
}

pub(super) fn fetch_verified(url: &str, checksums_url: &str) -> Result<Vec<u8>> {
    let checksums = String::from_utf8(fetch(checksums_url)?)?;
    let file = url.rsplit('/').next().unwrap_or(url);
    // A line is a bare checksum, or a checksum and the file that it is for.
    let expected = checksums
        .lines()
        .find_map(|line| {
            let mut words = line.split_whitespace();
            let checksum = words.next()?;
            words.next().is_none_or(|name| name.ends_with(file)).then_some(checksum)
        })
        .with_context(|| format!("{checksums_url} has no checksum for {file}"))?;
    let content = fetch(url)?;
    let actual = sha256_hex(&content);
    ensure!(
        actual.eq_ignore_ascii_case(expected),
        "{url} has checksum {actual}, not the published {expected}"
    );
    Ok(content)
}

fn sha256_hex(content: &[u8]) -> String {
    Sha256::digest(content).iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(super) fn unpack(archive: &[u8], program: &str, folder: &Path) -> Result<()> {
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(archive)).entries()? {
        let mut entry = entry?;
        if entry.header().entry_type().is_file() && entry.path()?.ends_with(program) {
            let mut content = Vec::new();
            entry.read_to_end(&mut content)?;
            return write_program(&folder.join(program), &content);
        }
    }
    bail!("the release archive holds no {program}")
}

fn write_program(path: &Path, content: &[u8]) -> Result<()> {
    fs::write(path, content).with_context(|| format!("writing {}", path.display()))?;
    Ok(fs::set_permissions(path, Permissions::from_mode(0o755))?)
}
