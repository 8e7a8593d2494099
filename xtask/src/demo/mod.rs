//! From the chart to a GPU pod, and then a driver upgrade under training jobs, on a simulated fleet: watched live and then judged.

mod fleet;
mod maintenance;
pub(crate) mod operator;
mod picture;
mod readme;
mod summary;
mod terminal;
mod view;
mod workload;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use gpu_driver_lab::{Gangs, Lab, NAMESPACE, NodeSpec, OPERATOR, workspace_binary};
use serde_json::json;

use fleet::Fleet;
use summary::{Finding, LostGpu};
use terminal::Terminal;
use view::View;

/// The NVIDIADriver that the chart creates.
const DRIVER: &str = "default";
const OLD_VERSION: &str = "580.105.08";
const NEW_VERSION: &str = "595.91.07";
const CORDONED_BY_ADMINISTRATOR: &str = "ubuntu-5";
const GPUS: u32 = 8;
/// The nodes of each training job. As many stay idle as the largest has, so one interruption each is enough.
const JOBS: [usize; 3] = [3, 2, 2];
/// How long a node may take to offer its GPUs under `--bad-driver`. The default is ten minutes.
const VALIDATION_SECONDS: u32 = 25;
const MAX_UNAVAILABLE: usize = 4;
/// One for each operating system; each gets a canary.
const POOLS: usize = 2;
const PATIENCE: Duration = Duration::from_secs(300);
const BETWEEN_LOOKS: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Leave the cluster running until Ctrl-C, and print how to point kubectl at it.
    #[arg(long)]
    keep: bool,
    /// Roll out a driver that starts but loses a GPU: the canaries fail and are rolled back.
    #[arg(long)]
    bad_driver: bool,
    /// In place of the upgrade, a GPU falls sick under a job, and is repaired.
    #[arg(long, conflicts_with_all = ["dra", "bad_driver", "mig", "readme", "picture"])]
    sick_gpu: bool,
    /// In place of the upgrade, every node is relabelled for MIG at once.
    #[arg(long, conflicts_with_all = ["dra", "bad_driver", "readme", "picture"])]
    mig: bool,
    /// Install a GPUCluster, so that pods get their GPUs through ResourceClaims.
    #[arg(long)]
    dra: bool,
    /// Afterwards, run the README's helm and kubectl commands as they are written.
    #[arg(long, conflicts_with_all = ["dra", "bad_driver"])]
    readme: bool,
    /// Draw `kubectl gpu-driver status --watch` in mid-rollout into this SVG file. Needs util-linux's `script`.
    #[arg(long, value_name = "FILE", conflicts_with = "bad_driver")]
    picture: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    crate::cargo::run(["build", "--workspace", "--bins"])?;
    tokio::runtime::Runtime::new()?.block_on(async {
        println!("Starting etcd, kube-apiserver, kube-controller-manager and kube-scheduler.");
        let (lab, binary) = (Lab::start().await?, workspace_binary(OPERATOR)?);
        tokio::select! {
            outcome = play(&lab, options) => outcome,
            outcome = operator::keep_running(&lab, &binary) => outcome,
        }
    })
}

async fn play(lab: &Lab, options: &Options) -> Result<()> {
    let terminal = Terminal::new(lab)?;
    // Held here, so that the jobs go on restarting in a cluster that is kept.
    let mut gangs = None;
    let story = async {
        let gangs = gangs.insert(set_up(lab, options.dra).await?);
        let started = Instant::now();
        let findings = match options {
            Options { sick_gpu: true, .. } => maintenance::sick_gpu(lab, &terminal, gangs).await?,
            Options { mig: true, .. } => maintenance::mig(lab, &terminal, gangs).await?,
            _ => roll_out(lab, &terminal, gangs, options).await?,
        };
        println!("\nRead from the cluster after {:.0} s:", started.elapsed().as_secs_f64());
        findings.iter().for_each(|finding| println!("  {finding}"));
        ensure!(findings.iter().all(|finding| finding.holds), "a promise was broken\n{}", lab.diagnostics());
        if options.readme {
            readme::run_commands(&terminal).await?;
        }
        anyhow::Ok(())
    };
    let outcome = tokio::select! {
        outcome = story => outcome,
        _ = tokio::signal::ctrl_c() => bail!("interrupted"),
    };
    if options.keep {
        if let Err(error) = &outcome {
            println!("\nThe demo failed: {error:#}");
        }
        println!(
            "\nThe cluster stays up until Ctrl-C. For kubectl, its plugin and helm in another terminal:\n"
        );
        terminal.exports().iter().for_each(|line| println!("  {line}"));
        println!("\nThe logs of the operator and the control plane are in {}.", lab.folder().display());
        tokio::signal::ctrl_c().await?;
    }
    outcome
}

/// The resources belong to Helm. Had anything else set the version, the next `helm upgrade` would meet a conflict.
fn upgrade_command(bad_driver: bool) -> String {
    let mut values = vec![format!("driver.version={NEW_VERSION}")];
    if bad_driver {
        let deadline = format!("validation.timeoutSeconds={VALIDATION_SECONDS}");
        let policy = ["canary.nodes=1", &deadline];
        values.extend(policy.map(|value| format!("driver.upgradePolicy.{value}")));
    }
    let values = values.join(" \\\n    --set ");
    format!(
        "helm upgrade {OPERATOR} charts/{OPERATOR} --namespace {NAMESPACE} --reuse-values \\\n    --set {values}"
    )
}

async fn roll_out(
    lab: &Lab,
    terminal: &Terminal<'_>,
    gangs: &Gangs,
    options: &Options,
) -> Result<Vec<Finding>> {
    let monitor = lab.monitor().await?;
    if options.bad_driver {
        lab.lose_gpus(NEW_VERSION, 1);
        println!(
            "Driver {NEW_VERSION} starts, but finds only {} of {GPUS} GPUs. Nobody knows yet.",
            GPUS - 1
        );
    }
    let command = upgrade_command(options.bad_driver);
    println!("\n$ {command}\n");
    lab.set_start_delay(Duration::from_secs(1));
    terminal.run(&command).await?;

    let picture = async {
        match &options.picture {
            Some(file) => picture::take(terminal, file, PATIENCE).await,
            None => Ok(()),
        }
    };
    let has_ended = |fleet: &Fleet| match options.bad_driver {
        true => fleet.has_rolled_back_to(OLD_VERSION),
        false => fleet.is_ready_on(NEW_VERSION),
    };
    let (lost_gpu, ()) = tokio::try_join!(follow(lab, gangs, options.dra, has_ended), picture)?;
    lab.await_gangs(gangs).await?;

    let (fleet, history) = (Fleet::read(lab, options.dra).await?, monitor.sync().await?);
    let mut findings = Vec::new();
    if options.bad_driver {
        findings.extend(lost_gpu.findings());
        findings.extend(summary::of_rollback(&fleet, &history));
    } else {
        findings.extend(summary::of_upgrade(&fleet, &history));
    }
    findings.push(summary::of_jobs(gangs));
    findings.extend(summary::of_gpus(&fleet, 1));
    findings.extend(summary::of_safety(&fleet, &history));
    Ok(findings)
}

/// Shows the rollout until it has ended.
async fn follow(lab: &Lab, gangs: &Gangs, dra: bool, has_ended: impl Fn(&Fleet) -> bool) -> Result<LostGpu> {
    let (started, mut view, mut lost_gpu) = (Instant::now(), View::new(), LostGpu::default());
    loop {
        let fleet = Fleet::read(lab, dra).await?;
        view.draw(&fleet, gangs, started.elapsed());
        lost_gpu.look(&fleet);
        if has_ended(&fleet) {
            return Ok(lost_gpu);
        }
        ensure!(
            started.elapsed() < PATIENCE,
            "the rollout did not end within {PATIENCE:?}\n{}",
            lab.diagnostics()
        );
        tokio::time::sleep(BETWEEN_LOOKS).await;
    }
}

/// Brings up the fleet on the old driver, with its jobs.
async fn set_up(lab: &Lab, dra: bool) -> Result<Gangs> {
    ensure!(!dra || lab.has_dra(), "--dra needs Kubernetes 1.34 or later, and the lab's programs are older");
    let mut nodes = NodeSpec::new("ubuntu").times(8);
    let rhel = NodeSpec::new("rhel").os("rhel", "9.6").kernel("5.14.0-570.12.1.el9_6.x86_64");
    nodes.extend(rhel.runtime("cri-o://1.34.1").times(4));
    println!(
        "Adding {} simulated GPU nodes: Ubuntu 24.04 with containerd, and RHEL 9.6 with CRI-O.",
        nodes.len()
    );
    lab.add_nodes(nodes.into_iter().map(|node| node.gpus(GPUS).needs_plugin())).await?;

    let request = if dra { "a ResourceClaim" } else { "nvidia.com/gpu" };
    println!("Deployment {} asks for a GPU through {request}.", workload::NAME);
    workload::create(lab, dra).await?;
    println!("  The scheduler says: {}", workload::refusal(lab).await?);

    println!("Installing the chart with driver {OLD_VERSION}, and starting the operator.");
    install(lab, dra).await?;

    println!("An administrator cordons {CORDONED_BY_ADMINISTRATOR}.");
    lab.set_cordoned(CORDONED_BY_ADMINISTRATOR, true).await?;
    println!(
        "Starting training jobs on {JOBS:?} whole nodes. Each restarts whole when any of its pods goes."
    );
    if dra { lab.run_gangs_by_claim(&JOBS, GPUS).await } else { lab.run_gangs(&JOBS, GPUS).await }
}

/// Installs the chart, and tells of each step until the application has its GPU.
async fn install(lab: &Lab, dra: bool) -> Result<()> {
    let policy = json!({"maxParallelUpgrades": MAX_UNAVAILABLE - 1, "maxUnavailable": MAX_UNAVAILABLE});
    lab.install_chart(json!({
        "clusterPolicy": {"deployCR": !dra}, "gpuCluster": {"deployCR": dra},
        "driver": {"version": OLD_VERSION, "upgradePolicy": policy},
    }))
    .await?;

    let (started, mut told) = (Instant::now(), BTreeSet::new());
    loop {
        let fleet = Fleet::read(lab, dra).await?;
        let driver = ("the driver", fleet.nodes.iter().all(|node| node.runs(OLD_VERSION)));
        let ready = [driver].into_iter().chain(fleet.components()).filter(|(_, is_ready)| *is_ready);
        let placed = fleet
            .serving_on
            .iter()
            .map(|node| format!("the scheduler has given {} a GPU on {node}", workload::NAME));
        for step in ready.map(|(name, _)| format!("{name} is ready on every node")).chain(placed) {
            if told.insert(step.clone()) {
                println!("{:5.1}s  {step}", started.elapsed().as_secs_f64());
            }
        }
        if fleet.is_ready_on(OLD_VERSION) {
            return Ok(());
        }
        ensure!(
            started.elapsed() < PATIENCE,
            "the installation did not end within {PATIENCE:?}\n{}",
            lab.diagnostics()
        );
        tokio::time::sleep(BETWEEN_LOOKS).await;
    }
}
