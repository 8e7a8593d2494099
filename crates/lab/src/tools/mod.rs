//! Finds the control plane's programs, installing pinned versions when the machine has none.

mod checkers;
mod releases;

use std::collections::BTreeMap;
use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub use releases::ReleaseSites;

const KUBERNETES_VERSION: &str = "1.34.3";
const ETCD_VERSION: &str = "3.4.16";
const HELM_VERSION: &str = "4.2.0";
const FOLDER_VARIABLE: &str = "GPU_DRIVER_LAB_TOOLS";
const PROGRAMS: [&str; 6] =
    ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl", "helm"];

/// Where to look for the programs, in the order of the fields.
#[derive(Clone, Debug)]
pub struct ToolSearch {
    /// A folder that must hold all of them.
    pub folder: Option<PathBuf>,
    /// Folders searched for all of them, and then for a conda client.
    pub path: Vec<PathBuf>,
    /// Where pinned versions are installed.
    pub cache: PathBuf,
    /// Where they are downloaded from when there is no conda client.
    pub sites: ReleaseSites,
}

/// The paths of etcd, the Kubernetes servers, kubectl and helm.
#[derive(Clone, Debug)]
pub struct Tools(BTreeMap<&'static str, PathBuf>);

impl Tools {
    /// Finds or installs the programs as the environment says. Blocks while installing.
    pub fn find() -> Result<Self> {
        ToolSearch::from_environment()?.find()
    }

    /// The path of one program. A name that the lab does not manage is left to `PATH`.
    pub fn path(&self, program: &str) -> PathBuf {
        self.0.get(program).cloned().unwrap_or_else(|| program.into())
    }

    /// Makes the labs that `command` starts use these programs, which must all be in one folder.
    pub fn pass_to(&self, command: &mut Command) {
        command.env(FOLDER_VARIABLE, self.path("etcd").with_file_name(""));
    }

    fn all_in(folders: &[PathBuf]) -> Result<Self> {
        let locate =
            |name| Ok((name, first_in(folders, name).with_context(|| format!("{name} is missing"))?));
        PROGRAMS.into_iter().map(locate).collect::<Result<_>>().map(Self)
    }
}

impl ToolSearch {
    /// Reads `GPU_DRIVER_LAB_TOOLS`, `PATH` and the user's cache folder.
    pub fn from_environment() -> Result<Self> {
        Ok(Self {
            folder: env::var_os(FOLDER_VARIABLE).filter(|value| !value.is_empty()).map(PathBuf::from),
            path: env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect(),
            cache: cache_folder()?,
            sites: ReleaseSites::default(),
        })
    }

    /// Finds the programs, or installs them into the cache.
    pub fn find(&self) -> Result<Tools> {
        if let Some(folder) = &self.folder {
            return Tools::all_in(&[std::path::absolute(folder)?])
                .with_context(|| format!("{FOLDER_VARIABLE} names {}", folder.display()));
        }
        Tools::all_in(&self.path).or_else(|_| self.install(KUBERNETES_VERSION))
    }

    /// Finds a kubelet, or installs one into the cache. Only a test with a real node needs it.
    pub fn find_kubelet(&self) -> Result<PathBuf> {
        let prefix = self.cache.join(format!("kubelet-{KUBERNETES_VERSION}"));
        let folders: Vec<_> =
            self.folder.iter().chain(&self.path).cloned().chain([prefix.join("bin")]).collect();
        if let Some(kubelet) = first_in(&folders, "kubelet") {
            return Ok(kubelet);
        }
        match self.conda_client() {
            Some(client) => {
                install_with_conda(&client, &prefix, &[format!("kubernetes-node={KUBERNETES_VERSION}")])
            }
            None => self.sites.download_kubernetes("kubelet", KUBERNETES_VERSION, &prefix.join("bin")),
        }
        .context("put a kubelet on PATH")?;
        Ok(prefix.join("bin/kubelet"))
    }

    fn conda_client(&self) -> Option<PathBuf> {
        ["micromamba", "mamba", "conda"].iter().find_map(|name| first_in(&self.path, name))
    }

    /// Installs the programs into the cache, unless they are there, with this version of Kubernetes, such as
    /// `1.29` or `1.29.4`. All of them are then in one folder.
    pub fn install(&self, kubernetes: &str) -> Result<Tools> {
        let numbers: Result<Vec<u32>, _> = kubernetes.split('.').map(str::parse).collect();
        ensure!(
            matches!(numbers.as_deref(), Ok([1, _] | [1, _, _])),
            "{kubernetes:?} is no version of Kubernetes: write it as 1.29 or 1.29.4"
        );
        fs::create_dir_all(&self.cache).with_context(|| format!("creating {}", self.cache.display()))?;
        let prefix =
            self.cache.join(format!("kubernetes-{kubernetes}-etcd-{ETCD_VERSION}-helm-{HELM_VERSION}"));
        let programs = prefix.join("bin");
        let complete = prefix.join("complete");

        // Tests start labs from many threads and processes at once.
        let lock = File::create(self.cache.join("install.lock"))?;
        lock.lock().context("waiting for another lab to install the programs")?;
        if complete.exists()
            && let Ok(tools) = Tools::all_in(std::slice::from_ref(&programs))
        {
            return Ok(tools);
        }
        if prefix.exists() {
            fs::remove_dir_all(&prefix).context("removing an interrupted installation")?;
        }
        eprintln!("Installing Kubernetes {kubernetes}, etcd and helm into {}", prefix.display());
        let packages = [
            format!("kubernetes-server={kubernetes}"),
            format!("kubernetes-client={kubernetes}"),
            format!("kubernetes-helm={HELM_VERSION}"),
            format!("etcd={ETCD_VERSION}"),
        ];
        match self.conda_client() {
            Some(client) => install_with_conda(&client, &prefix, &packages),
            None => self.sites.download_into(kubernetes, &programs),
        }
        .with_context(|| format!("set {FOLDER_VARIABLE} to a folder that holds {}", PROGRAMS.join(", ")))?;
        let tools = Tools::all_in(&[programs])?;
        File::create(complete)?;
        Ok(tools)
    }
}

pub(crate) fn cache_folder() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute())
        .or_else(|| env::home_dir().map(|home| home.join(".cache")))
        .context("there is no home folder: set XDG_CACHE_HOME")?;
    Ok(base.join("gpu-driver-lab"))
}

fn first_in(folders: &[PathBuf], program: &str) -> Option<PathBuf> {
    folders.iter().map(|folder| folder.join(program)).find(|path| path.is_file())
}

fn install_with_conda(client: &Path, prefix: &Path, packages: &[String]) -> Result<()> {
    let output = Command::new(client)
        .args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"])
        .arg(prefix)
        .args(packages)
        .output()
        .with_context(|| format!("running {}", client.display()))?;
    ensure!(
        output.status.success(),
        "{} failed: {}",
        client.display(),
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(())
}
