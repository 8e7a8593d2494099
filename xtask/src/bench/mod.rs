//! Speed, requests and memory of the release binaries, against their targets.

mod builds;
mod decision;
mod driver_start;
mod fleet;
mod floor;
mod jobs;
mod listing;
mod manager;
mod observer;
mod plot;
mod real_node;
mod report;
mod rest;
mod scenario;
mod simulation;
mod stack;
mod statistics;
mod upgrade;
mod usage;

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gpu_driver_lab::{OPERATOR, workspace_binary};

use fleet::{Contents, Fleet};
use report::Report;
use scenario::{Experiment, Scenario, Trial};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// What to measure [default: all but the slow ones; with --nodes, overhead].
    scenarios: Vec<Scenario>,
    /// Use this many nodes instead of each scenario's own number.
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    nodes: Option<u16>,
    /// Upgrade this many nodes at once.
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    at_once: Option<u16>,
    /// Pods take this long to start during an upgrade.
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pod_start: Option<Duration>,
    /// Run the chart's default components, and driver-manager, on the nodes of every scenario.
    #[arg(long)]
    stack: bool,
    /// Measure this program, started with the arguments, variables and permissions of the chart's operator.
    #[arg(long, value_name = "PATH")]
    operator: Option<PathBuf>,
    /// Print each figure as one line of JSON.
    #[arg(long)]
    json: bool,
    /// Draw nodes upgraded over time, for the largest upgrade that is compared with the floor.
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    driver: driver_start::Inputs,
    /// For outage: how long the driver container takes to start, stock and cached, as driver-start has measured.
    #[arg(long, value_names = ["STOCK", "CACHED"], num_args = 2)]
    start_seconds: Vec<u32>,
    /// Use the binaries beside this one as they are.
    #[arg(long)]
    no_build: bool,
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let trials = scenario::trials(options);
    let has_floor = |trial: &Trial| matches!(trial.experiment, Experiment::Upgrade { floor: true, .. });
    ensure!(options.plot.is_none() || trials.iter().any(has_floor), "--plot needs overhead or slow-pods");
    if let Some(operator) = &options.operator {
        ensure!(operator.is_file(), "--operator names {}, which is not a file", operator.display());
    }
    if !options.no_build {
        return run_optimized();
    }
    if cfg!(debug_assertions) {
        eprintln!("This build is not optimized, so its times and its use of memory mean little.");
    }
    let mut report = Report::new(options.json);
    tokio::runtime::Runtime::new()?.block_on(async {
        for same_size in trials.chunk_by(|one, other| one.nodes == other.nodes) {
            tokio::select! {
                outcome = measure(same_size, options, &mut report) => if let Err(error) = outcome {
                    report.failed(&error);
                },
                _ = tokio::signal::ctrl_c() => bail!("interrupted"),
            }
        }
        report.conclude()
    })
}

/// The simulated kubelets and the floor run in this process, so it must be a release build too.
fn run_optimized() -> Result<()> {
    crate::cargo::run(["build", "--release", "--workspace", "--bins"])?;
    let running = std::env::current_exe()?;
    let optimized =
        running.ancestors().nth(2).context("xtask is not in a target folder")?.join("release/xtask");
    let error = Command::new(&optimized).args(std::env::args_os().skip(1)).arg("--no-build").exec();
    Err(error).with_context(|| format!("starting {}", optimized.display()))
}

/// Runs trials of one size. Those that need the same cluster share it.
async fn measure(trials: &[Trial], options: &Options, report: &mut Report) -> Result<()> {
    let mut shared = None;
    for trial in trials {
        report.begin(trial.to_string());
        let operator = options.operator.clone().map_or_else(|| workspace_binary(OPERATOR), Ok)?;
        if measure_without_fleet(trial, &operator, options, report).await? {
            continue;
        }
        let has_stack = options.stack || trial.experiment == Experiment::Stack;
        let contents = if has_stack { Contents::Stack } else { Contents::Drivers };
        shared.take_if(|fleet: &mut Fleet| fleet.contents != contents);
        let fleet = match &mut shared {
            Some(fleet) => fleet,
            None => shared.insert(Fleet::start(trial.nodes, operator, contents).await?),
        };
        match trial.experiment {
            Experiment::Manager => manager::measure(fleet, report).await?,
            Experiment::Restart => rest::restart(fleet, report).await?,
            Experiment::Plan => listing::plan(fleet, report).await?,
            Experiment::Settled => rest::settled(fleet, report).await?,
            Experiment::Upgrade { pace, floor } => {
                let curves = upgrade::paced(fleet, pace, floor, report).await?;
                if let Some((file, curves)) = options.plot.as_ref().zip(curves) {
                    let drawing = plot::draw(&trial.to_string(), &curves);
                    std::fs::write(file, drawing).with_context(|| format!("writing {}", file.display()))?;
                }
            }
            Experiment::Reaction => upgrade::reaction(fleet, report).await?,
            Experiment::Unlimited => upgrade::unlimited(fleet, report).await?,
            Experiment::UnrelatedPods => rest::unrelated_pods(fleet, report).await?,
            Experiment::Stack => stack::measure(fleet, report).await?,
            _ => bail!("{trial} needs no fleet"),
        }
    }
    Ok(())
}

/// Returns whether the trial is one of those that set up what they need by themselves.
async fn measure_without_fleet(
    trial: &Trial,
    operator: &Path,
    options: &Options,
    report: &mut Report,
) -> Result<bool> {
    match trial.experiment {
        Experiment::Decision => decision::measure(trial.nodes, report)?,
        Experiment::DriverStart => driver_start::measure(&options.driver, report)?,
        Experiment::RealNode => real_node::measure(report).await?,
        Experiment::Outage => real_node::outage(&options.start_seconds, report).await?,
        Experiment::Builds => builds::measure(trial.nodes, operator, report).await?,
        Experiment::Jobs => jobs::measure(operator, report).await?,
        _ => return Ok(false),
    }
    Ok(true)
}
