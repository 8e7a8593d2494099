//! Checks a GPU node, and starts NVIDIA's components on it.

mod build_cache;
mod signals;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Parser;
use gpu_driver_validator::{
    Component, Error, Operand, Probe, Settings, launch, probe, write_termination_message,
};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::signals::with_signals;

/// Checks a GPU node
#[derive(Parser)]
#[command(name = "nvidia-validator", version, args_override_self = true)]
#[command(
    after_help = "Inside other containers: nvidia-validator launch, probe and build-cache, each with --help"
)]
struct Check {
    #[command(flatten)]
    settings: Settings,
    /// A kubeconfig file to use in place of the pod's ServiceAccount
    #[arg(long, env = "KUBECONFIG")]
    kubeconfig: Option<OsString>,
}

/// These run among the variables of NVIDIA's containers, so they read none of the settings.
#[derive(Parser)]
#[command(name = "nvidia-validator")]
enum Guest {
    /// Wait for the driver, and then become one of NVIDIA's programs
    Launch {
        operand: Operand,
        /// More arguments for that program
        #[arg(last = true)]
        arguments: Vec<OsString>,
    },
    /// Answer one of the kubelet's probes
    Probe { question: Probe },
    /// Keep and share the modules that the driver container compiles
    #[command(subcommand)]
    BuildCache(gpu_driver_build_cache::Command),
}

fn main() -> ExitCode {
    // kube logs each failed request as an error, even one that is then repeated.
    let filter = Targets::new().with_default(LevelFilter::INFO).with_target("kube_client", LevelFilter::OFF);
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).finish().with(filter).init();
    let is_guest = std::env::args_os()
        .nth(1)
        .is_some_and(|word| word == "launch" || word == "probe" || word == "build-cache");
    let outcome =
        if is_guest { Guest::try_parse().map(run_guest) } else { Check::try_parse().map(run_check) };
    outcome.unwrap_or_else(|error| {
        error.print().ok();
        if !error.use_stderr() {
            return ExitCode::SUCCESS;
        }
        write_termination_message(&error.to_string());
        ExitCode::FAILURE
    })
}

fn run_check(Check { settings, kubeconfig }: Check) -> ExitCode {
    let connect = connector(kubeconfig);
    let runs_for_ever = matches!(settings.component, Component::Watch | Component::Idle | Component::Metrics);
    report(with_signals(async |stop| {
        tokio::select! {
            result = gpu_driver_validator::run(&settings, &connect) => Ok(result?),
            () = stop => if runs_for_ever { Ok(()) } else { bail!(Error::Stopped) },
        }
    }))
}

fn connector(kubeconfig: Option<OsString>) -> impl Fn() -> Result<kube::Client, String> {
    let files: Vec<_> =
        kubeconfig.iter().filter(|list| !list.is_empty()).flat_map(std::env::split_paths).collect();
    move || gpu_driver_node::connect(&files).map_err(|error| error.to_string())
}

fn run_guest(guest: Guest) -> ExitCode {
    match guest {
        Guest::Launch { operand, arguments } => report(with_signals(async |stop| {
            Ok(launch(operand, &arguments, &connector(std::env::var_os("KUBECONFIG")), stop).await?)
        })),
        Guest::BuildCache(command) => build_cache::run(&command, connector(std::env::var_os("KUBECONFIG"))),
        // The kubelet puts the output into an event. The termination message is the container's, not ours.
        Guest::Probe { question } => probe(question).map_or_else(
            |error| {
                eprintln!("{error}");
                ExitCode::FAILURE
            },
            |()| ExitCode::SUCCESS,
        ),
    }
}

fn report(result: Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    tracing::error!("{error}");
    if !matches!(error.downcast_ref(), Some(Error::Stopped)) {
        write_termination_message(&error.to_string());
    }
    ExitCode::FAILURE
}
