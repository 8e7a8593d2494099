//! The init container that prepares a node for a GPU driver.

mod arguments;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::error::ErrorKind;
use gpu_driver_host::LinuxHost;
use gpu_driver_manager::{Outcome, Settings, Verdict, preflight_check, uninstall_driver};
use kube::Client;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::arguments::{Arguments, UNINSTALL};

/// The kubelet shows the end of this file in the pod's status, up to this many bytes.
const TERMINATION_LOG: (&str, usize) = ("/dev/termination-log", 4096);
/// Time for the DaemonSet controller to remove the pod, so that it does not show as crashing.
const HOST_DRIVER_WAIT: Duration = Duration::from_secs(60);

fn main() -> ExitCode {
    let arguments = match Arguments::parse(std::env::args_os()) {
        Ok(arguments) => arguments,
        Err(error) => {
            error.print().ok();
            return ExitCode::from(match error.kind() {
                ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => 0,
                ErrorKind::InvalidSubcommand => 3,
                _ => 1,
            });
        }
    };
    // kube logs each failed request as an error, even one that is then repeated.
    let filter = Targets::new().with_default(LevelFilter::INFO).with_target("kube_client", LevelFilter::OFF);
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).finish().with(filter).init();
    match run(&arguments) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let message = format!("{error:#}");
            tracing::error!("{message}");
            write_termination_message(&message);
            ExitCode::FAILURE
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn run(arguments: &Arguments) -> Result<()> {
    let settings = arguments.settings()?;
    let client = connect(arguments.kubeconfig())?;
    if arguments.subcommand() == Some(UNINSTALL) {
        uninstall(&client, &settings).await
    } else {
        preflight(&client, &settings).await
    }
}

async fn uninstall(client: &Client, settings: &Settings) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut stop = async || {
        tokio::select! {
            _ = terminate.recv() => (),
            _ = interrupt.recv() => (),
        }
    };
    if let Outcome::HostDriver(version) =
        uninstall_driver(client, &LinuxHost::new(), settings, stop()).await?
    {
        tokio::time::timeout(HOST_DRIVER_WAIT, stop()).await.ok();
        bail!("driver {version} is installed on the host, so this node needs no driver pod");
    }
    tracing::info!("the node is ready for the driver container");
    Ok(())
}

async fn preflight(client: &Client, settings: &Settings) -> Result<()> {
    let checks = preflight_check(client, &LinuxHost::new(), settings).await;
    checks.iter().try_for_each(|check| writeln!(std::io::stdout(), "{check}"))?;
    let failed = checks.iter().filter(|check| check.verdict == Verdict::Failed);
    let failed: Vec<_> = failed.map(|check| check.subject.as_str()).collect();
    ensure!(failed.is_empty(), "these checks failed: {}", failed.join(", "));
    Ok(())
}

fn connect(kubeconfig: Option<OsString>) -> Result<Client> {
    match kubeconfig {
        Some(list) => gpu_driver_node::connect(&Vec::from_iter(std::env::split_paths(&list)))
            .with_context(|| format!("KUBECONFIG is {list:?}, which cannot be used")),
        None => gpu_driver_node::connect(&[]).context("no cluster to talk to; set KUBECONFIG"),
    }
}

/// Outside a pod the file does not exist, and the log has the message anyway.
fn write_termination_message(message: &str) {
    let (path, limit) = TERMINATION_LOG;
    if let Ok(mut file) = std::fs::File::options().write(true).truncate(true).open(path) {
        file.write_all(&message.as_bytes()[..message.floor_char_boundary(limit)]).ok();
    }
}
