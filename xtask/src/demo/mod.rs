//! From the chart to a GPU pod, and then a driver upgrade, on a simulated fleet: watched live and then judged.

mod fleet;
mod summary;
mod view;
mod workload;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use futures::future::try_join_all;
use gpu_driver_lab::{GpuJob, Lab, NodeSpec, OPERATOR, OperatorOptions, workspace_binary};
use serde_json::json;

use fleet::Fleet;
use view::View;

/// The NVIDIADriver that the chart creates.
const DRIVER: &str = "default";
const OLD_VERSION: &str = "580.105.08";
const NEW_VERSION: &str = "595.91.07";
const CORDONED_BY_ADMINISTRATOR: &str = "ubuntu-5";
const MAX_UNAVAILABLE: usize = 4;
/// One for each operating system; each gets a canary.
const POOLS: usize = 2;
const PATIENCE: Duration = Duration::from_secs(180);
const BETWEEN_LOOKS: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Leave the cluster running until Ctrl-C, and print how to point kubectl at it.
    #[arg(long)]
    keep: bool,
    /// Roll out a driver that crashes: the canaries fail and are rolled back.
    #[arg(long)]
    bad_driver: bool,
    /// Install a GPUCluster, so that pods get their GPUs through ResourceClaims.
    #[arg(long)]
    dra: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    crate::cargo::run(["build", "--workspace", "--bins"])?;
    tokio::runtime::Runtime::new()?.block_on(async {
        println!("Starting etcd, kube-apiserver, kube-controller-manager and kube-scheduler.");
        let lab = Lab::start().await?;
        let outcome = tokio::select! {
            outcome = show(&lab, options) => outcome,
            _ = tokio::signal::ctrl_c() => bail!("interrupted"),
        };
        if options.keep {
            if let Err(error) = &outcome {
                println!("\nThe demo failed: {error:#}");
            }
            print_access(&lab);
            tokio::signal::ctrl_c().await?;
        }
        outcome
    })
}

async fn show(lab: &Lab, &Options { bad_driver, dra, .. }: &Options) -> Result<()> {
    ensure!(!dra || lab.has_dra(), "--dra needs Kubernetes 1.34 or later, and the lab's programs are older");
    let nodes = set_up(lab, dra).await?;
    let monitor = lab.monitor().await?;
    let mut change = json!({"version": NEW_VERSION});
    if bad_driver {
        lab.crash_loop(NEW_VERSION, 11);
        change["upgradePolicy"] = json!({"canary": {"nodes": 1}, "onFailure": "Rollback"});
        println!("Driver {NEW_VERSION} crashes on every node, and nobody knows yet.");
    }
    let change = json!({"spec": change});
    println!("\n$ kubectl patch nvidiadriver {DRIVER} --type merge --patch '{change}'\n");
    lab.set_start_delay(Duration::from_secs(1));
    lab.patch("NVIDIADriver", DRIVER, change).await?;

    let started = Instant::now();
    let mut view = View::new();
    let (fleet, ended) = loop {
        let fleet = Fleet::read(lab, dra).await?;
        view.draw(&fleet, started.elapsed());
        let ended =
            if bad_driver { fleet.has_rolled_back_to(OLD_VERSION) } else { fleet.is_ready_on(NEW_VERSION) };
        if ended || started.elapsed() > PATIENCE {
            break (fleet, ended);
        }
        tokio::time::sleep(BETWEEN_LOOKS).await;
    };

    let history = monitor.sync().await?;
    let mut findings = if bad_driver {
        summary::of_rollback(&fleet, &history)
    } else {
        summary::of_upgrade(&fleet, &history)
    };
    findings.extend(summary::of_gpus(&fleet));
    findings.extend(summary::of_safety(&fleet, &history, nodes));
    println!("\nRead from the cluster after {:.0} s:", started.elapsed().as_secs_f64());
    findings.iter().for_each(|finding| println!("  {finding}"));
    ensure!(ended, "the rollout did not end within {PATIENCE:?}\n{}", lab.diagnostics());
    ensure!(
        findings.iter().all(|finding| finding.holds),
        "the rollout broke a promise\n{}",
        lab.diagnostics()
    );
    Ok(())
}

/// Brings up the fleet on the old driver, and returns its size.
async fn set_up(lab: &Lab, dra: bool) -> Result<usize> {
    let mut nodes = NodeSpec::new("ubuntu").times(8);
    let rhel = NodeSpec::new("rhel").os("rhel", "9.6").kernel("5.14.0-570.12.1.el9_6.x86_64");
    nodes.extend(rhel.runtime("cri-o://1.34.1").times(4));
    println!(
        "Adding {} simulated GPU nodes: Ubuntu 24.04 with containerd, and RHEL 9.6 with CRI-O.",
        nodes.len()
    );
    let nodes = lab.add_nodes(nodes.into_iter().map(NodeSpec::needs_plugin)).await?;

    let request = if dra { "a ResourceClaim" } else { "nvidia.com/gpu" };
    println!("Deployment {} asks for a GPU through {request}.", workload::NAME);
    workload::create(lab, dra).await?;
    println!("  The scheduler says: {}", workload::refusal(lab).await?);

    println!("Installing the chart with driver {OLD_VERSION}, and starting the operator.");
    install(lab, dra).await?;

    println!("Starting a GPU job on every node. An administrator cordons {CORDONED_BY_ADMINISTRATOR}.");
    let jobs = nodes.iter().map(|node| GpuJob::scheduled_on(node));
    try_join_all(jobs.map(|job| lab.run_job(if dra { job.by_claim() } else { job }))).await?;
    lab.set_cordoned(CORDONED_BY_ADMINISTRATOR, true).await?;
    Ok(nodes.len())
}

/// Installs the chart, and tells of each step until the application has its GPU.
async fn install(lab: &Lab, dra: bool) -> Result<()> {
    let policy = json!({"maxParallelUpgrades": MAX_UNAVAILABLE - 1, "maxUnavailable": MAX_UNAVAILABLE});
    lab.install_chart(json!({
        "clusterPolicy": {"deployCR": !dra}, "gpuCluster": {"deployCR": dra},
        "driver": {"version": OLD_VERSION, "upgradePolicy": policy},
    }))
    .await?;
    lab.start_operator(workspace_binary(OPERATOR)?, OperatorOptions::default()).await?;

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

fn print_access(lab: &Lab) {
    println!("\nThe cluster stays up until Ctrl-C. In another terminal:\n");
    println!("  export KUBECONFIG={}", lab.kubeconfig().display());
    println!("  {} get nvidiadrivers,nodes,pods", lab.tools().path("kubectl").display());
    println!("\nThe logs of the operator and the control plane are in {}.", lab.folder().display());
}
