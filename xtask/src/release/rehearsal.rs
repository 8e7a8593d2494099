//! A release to a registry on loopback, which is then used as by someone who has no checkout.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::{GpuJob, Lab, NodeSpec, OPERATOR, read_yaml};
use serde_json::json;

use super::parts::{self, Platform};
use super::publish::{self, Transport};
use super::{Layout, PLUGIN, Registry, VERSION, assemble, index, krew, output};
use crate::image::Profile;
use crate::json::{items, text};

const OTHER_DRIVER: &str = "580.105.08";
const PATIENCE: Duration = Duration::from_secs(300);

pub(super) fn run(profile: Profile) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    // First, so that a missing program does not wait for the build to be noticed.
    output(Command::new("skopeo").arg("--version"))?;
    let server = Server::start(scratch.path())?;
    let registry = Registry(format!("{}/gpu", server.address));

    let layout = Layout::new(scratch.path())?;
    parts::build(&layout, profile)?;
    assemble::run(&layout, &registry, "https://example.com/gpu-driver-operator")?;
    publish::push(&layout, &registry, Transport::PlainHttp)?;

    let operator = pull_operator(&registry, &scratch.path().join("pulled"))?;
    let plugin = unpack_plugin(&layout, scratch.path())?;
    tokio::runtime::Runtime::new()?.block_on(async {
        let lab = Lab::builder().without_crds().start().await?;
        let trial = tokio::time::timeout(PATIENCE, install_and_upgrade(&lab, &registry, &plugin));
        tokio::select! {
            outcome = trial => outcome.with_context(|| format!("no end within {PATIENCE:?}\n{}", lab.diagnostics()))?,
            outcome = crate::demo::operator::keep_running(&lab, &operator) => outcome,
        }
    })
}

async fn install_and_upgrade(lab: &Lab, registry: &Registry, plugin: &Path) -> Result<()> {
    let nodes = lab.add_nodes(NodeSpec::new("gpu").needs_plugin().times(2)).await?;
    let chart = format!("{}/{OPERATOR}", registry.charts());
    let release = [OPERATOR, &chart, "--version", VERSION, "--plain-http"];
    lab.helm(&[&["install"], &release[..]].concat()).await?;
    let deployment = lab.get("Deployment", OPERATOR).await?;
    let image = text(&deployment["spec"]["template"]["spec"]["containers"][0]["image"]);
    ensure!(image == registry.image(), "the chart runs {image}, not the pushed {}", registry.image());
    println!("Installed {chart}, which runs {image}.");

    for node in &nodes {
        lab.run_job(GpuJob::scheduled_on(node)).await?;
    }
    println!("The scheduler has given a pod a GPU on each node.");

    let change = format!("--set=driver.version={OTHER_DRIVER}");
    lab.helm(&[&["upgrade", "--reuse-values", &change], &release[..]].concat()).await?;
    lab.run_program(plugin, &["status", "--watch"]).await?;
    for node in &nodes {
        let pod = lab.driver_pod(node).await?;
        let image = text(&pod["spec"]["containers"][0]["image"]);
        ensure!(image.contains(OTHER_DRIVER), "the plugin's watch has ended, but {node} runs {image}");
    }
    println!("The released plugin has followed both nodes to driver {OTHER_DRIVER}.");
    Ok(())
}

/// The operator's program out of the image that the registry's index gives to this machine.
fn pull_operator(registry: &Registry, folder: &Path) -> Result<PathBuf> {
    let ends = [format!("docker://{}", registry.image()), format!("dir:{}", folder.display())];
    output(Command::new("skopeo").args(["copy", "--src-tls-verify=false"]).args(ends))?;
    let manifest = index::read(&folder.join("manifest.json"))?;
    let layer = text(&manifest["layers"][0]["digest"]).trim_start_matches("sha256:");
    let program = format!("usr/bin/{OPERATOR}");
    output(Command::new("tar").args(["--extract", "--file", layer, &program]).current_dir(folder))?;
    Ok(folder.join(program))
}

/// The plugin out of the archive that the krew manifest names for this machine, if its checksum is right.
fn unpack_plugin(layout: &Layout, folder: &Path) -> Result<PathBuf> {
    let manifest = read_yaml(layout.assets.join(krew::MANIFEST))?.pop().unwrap_or_default();
    let Platform { os, architecture } = Platform::of_this_machine();
    let labels = json!({"os": os, "arch": architecture});
    let entry = items(&manifest["spec"]["platforms"]).find(|it| it["selector"]["matchLabels"] == labels);
    let entry = entry.with_context(|| format!("the krew manifest has no platform {labels}"))?;
    let archive = layout.assets.join(text(&entry["uri"]).rsplit('/').next().unwrap_or_default());
    let checksum = output(Command::new("sha256sum").arg(&archive))?;
    ensure!(
        checksum.split(' ').next() == entry["sha256"].as_str(),
        "the krew manifest lacks the checksum {checksum}"
    );
    output(Command::new("tar").args(["--extract", "--file"]).arg(archive).current_dir(folder))?;
    Ok(folder.join(PLUGIN))
}

/// A registry, which ends when this is dropped.
struct Server {
    process: Child,
    address: SocketAddr,
}

impl Server {
    fn start(folder: &Path) -> Result<Self> {
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let settings = json!({
            "version": "0.1", "http": {"addr": address},
            "storage": {"filesystem": {"rootdirectory": folder.join("registry")}},
        });
        let file = folder.join("registry.json");
        fs::write(&file, settings.to_string())?;
        let log = folder.join("registry.log");
        let mut command = Command::new("docker-registry");
        let process =
            command.arg("serve").arg(file).stdout(Stdio::null()).stderr(fs::File::create(&log)?).spawn();
        let process = process.context("cannot run docker-registry; Debian's package has the same name")?;

        let (mut server, started) = (Self { process, address }, Instant::now());
        while TcpStream::connect(address).is_err() {
            let is_starting = server.process.try_wait()?.is_none() && started.elapsed() < PATIENCE;
            ensure!(
                is_starting,
                "docker-registry does not listen on {address}: {}",
                fs::read_to_string(&log)?
            );
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
