//! Finds or installs the programs that test the chart's alerts and its health check.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::releases::{architecture, fetch_verified, unpack};
use super::{ToolSearch, first_in, install_with_conda};

const PROMETHEUS_VERSION: &str = "2.42.0";
const PROMETHEUS_RELEASES: &str = "https://github.com/prometheus/prometheus/releases/download";
/// The version of the language that Argo CD runs.
const LUA_VERSION: &str = "5.1.5";

impl ToolSearch {
    /// Finds promtool, or installs it into the cache from the system's packages or from Prometheus's releases.
    pub fn find_promtool(&self) -> Result<PathBuf> {
        self.find_or_install("promtool", |folder| {
            // Newer distributions give it a package of its own.
            unpack_from_apt(&["promtool", "prometheus"], "promtool", folder).or_else(|apt| {
                download_promtool(folder).with_context(|| format!("apt-get was tried first: {apt:#}"))
            })
        })
    }

    /// Finds Lua 5.1, or installs it into the cache from conda-forge or from the system's packages.
    pub fn find_lua(&self) -> Result<PathBuf> {
        self.find_or_install("lua5.1", |folder| {
            let Some(client) = self.conda_client() else {
                return unpack_from_apt(&["lua5.1"], "lua5.1", folder);
            };
            install_with_conda(&client, &folder.join("conda"), &[format!("lua={LUA_VERSION}")])?;
            Ok(std::os::unix::fs::symlink("conda/bin/lua", folder.join("lua5.1"))?)
        })
    }

    /// `install` must put `program` into the empty folder that it is given.
    fn find_or_install(&self, program: &str, install: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let folders: Vec<_> = self.folder.iter().chain(&self.path).cloned().collect();
        if let Some(found) = first_in(&folders, program) {
            return Ok(found);
        }
        fs::create_dir_all(&self.cache).with_context(|| format!("creating {}", self.cache.display()))?;
        let lock = File::create(self.cache.join(format!("{program}.lock")))?;
        lock.lock().with_context(|| format!("waiting for another test to install {program}"))?;

        let folder = self.cache.join(program);
        if !folder.join("complete").exists() {
            if folder.exists() {
                fs::remove_dir_all(&folder).context("removing an interrupted installation")?;
            }
            fs::create_dir(&folder)?;
            install(&folder).with_context(|| format!("put {program} on PATH"))?;
            File::create(folder.join("complete"))?;
        }
        Ok(folder.join(program))
    }
}

/// Takes one program out of the first of these packages that exists. That needs no root, and starts no service.
fn unpack_from_apt(packages: &[&str], program: &str, folder: &Path) -> Result<()> {
    let work = tempfile::tempdir_in(folder)?;
    fs::create_dir_all(work.path().join("lists/partial"))?;
    let apt_get = |args: &[&str]| {
        let mut command = Command::new("apt-get");
        command.arg("-o").arg(format!("Dir::State::Lists={}", work.path().join("lists").display()));
        command.arg("-o").arg(format!("Dir::Cache={}", work.path().display()));
        run(command.args(args).current_dir(work.path()))
    };
    apt_get(&["update"])?;
    let mut downloaded = Ok(());
    for package in packages {
        downloaded = apt_get(&["download", package]);
        if downloaded.is_ok() {
            break;
        }
    }
    downloaded?;

    let mut files = fs::read_dir(work.path())?.flatten().map(|entry| entry.path());
    let package = files.find(|path| path.extension().is_some_and(|it| it == "deb"));
    let root = work.path().join("root");
    run(Command::new("dpkg-deb").arg("--extract").arg(package.context("no package came")?).arg(&root))?;
    fs::rename(root.join("usr/bin").join(program), folder.join(program))
        .with_context(|| format!("the package holds no {program}"))
}

fn download_promtool(folder: &Path) -> Result<()> {
    let release = format!("{PROMETHEUS_RELEASES}/v{PROMETHEUS_VERSION}");
    let url = format!("{release}/prometheus-{PROMETHEUS_VERSION}.linux-{}.tar.gz", architecture()?);
    unpack(&fetch_verified(&url, &format!("{release}/sha256sums.txt"))?, "promtool", folder)
}

fn run(command: &mut Command) -> Result<()> {
    let output = command.output().with_context(|| format!("running {}", command.get_program().display()))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
