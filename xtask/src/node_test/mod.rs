//! `cargo xtask node-test`: the chart and the image on a real kernel, containerd and kubelet.

mod disk;
mod guest;
mod node;
mod startup;
mod steps;
mod trace;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use clap::ValueEnum;
use gpu_driver_lab::{Lab, workspace_root};

use self::guest::Guest;
use self::node::RealNode;
pub(crate) use self::startup::Startup;
use crate::image::Profile;

const NODE: &str = "gpu-node";
/// No image is ever pulled from here: all are imported when the guest boots.
const REPOSITORY: &str = "localhost";
/// Of every image but the driver's.
const TAG: &str = "test";
/// The image of the last has no digest path.
const DRIVER_VERSIONS: [&str; 4] = ["1.0.0", "2.0.0", "3.0.0", "4.0.0"];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Which steps to run, each suite on a new guest [default: all].
    suites: Vec<Suite>,
    /// Use unoptimized binaries, which build faster and run slower.
    #[arg(long)]
    unoptimized: bool,
    /// After each suite, keep the cluster, and run the lines of standard input on the node until it ends.
    #[arg(long)]
    shell: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Suite {
    /// driver-manager and upgrades, with no component deployed.
    Driver,
    /// From the chart to a pod that runs nvidia-smi, with the validator and the launcher.
    Stack,
}

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn run(options: &Options) -> Result<()> {
    let (started, folder) = (Instant::now(), folder());
    let profile = if options.unoptimized { Profile::Dev } else { Profile::Release };
    disk::build_parts(&folder, profile)?;
    let suites = if options.suites.is_empty() { Suite::value_variants() } else { &options.suites };
    for suite in suites {
        let node = boot(&folder).await?;
        let outcome = steps::run(&node, *suite, profile).await;
        node.save_logs(&folder).await;
        if options.shell {
            outcome.as_ref().inspect_err(|error| eprintln!("{error:#}")).ok();
            offer_shell(&node).await?;
        }
        outcome.with_context(|| format!("the guest's logs are in {}", folder.display()))?;
    }
    println!("passed in {} s", started.elapsed().as_secs());
    Ok(())
}

/// How a GPU became allocatable after the first install, and after an upgrade.
pub(crate) async fn measure(profile: Profile) -> Result<[Startup; 2]> {
    let folder = folder();
    disk::build_parts(&folder, profile)?;
    let node = boot(&folder).await?;
    let outcome = steps::measure(&node, profile).await;
    node.save_logs(&folder).await;
    outcome.with_context(|| format!("the guest's logs are in {}", folder.display()))
}

fn folder() -> PathBuf {
    workspace_root().join("target/node-test")
}

async fn boot(folder: &Path) -> Result<RealNode> {
    let lab = Lab::start().await?;
    lab.expect_real_node(NODE);
    let api_server = disk::assemble(folder, &lab).await?;
    let guest = Guest::boot(folder, &api_server).await?;
    Ok(RealNode { lab, guest })
}

async fn offer_shell(node: &RealNode) -> Result<()> {
    println!("KUBECONFIG={}\nEach line now runs on the node, as root.", node.lab.kubeconfig().display());
    // On another thread, because the lab's tasks run on this one.
    while let Some(line) = tokio::task::spawn_blocking(|| std::io::stdin().lines().next()).await? {
        println!("{}", node.guest.shell(&line?).await.unwrap_or_else(|error| format!("{error:#}")));
    }
    Ok(())
}
