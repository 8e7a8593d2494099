//! The flags and environment of NVIDIA's operator, and our two subcommands.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::BoolishValueParser;
use clap::{ArgAction, CommandFactory, Parser, Subcommand};
use gpu_driver_controller::{Election, Settings, Site};
use jiff::{SignedDuration, Timestamp};

use crate::cleanup::CleanupArgs;
use crate::logging::Logging;

/// Installs and upgrades NVIDIA GPU drivers across a Kubernetes cluster. Without a subcommand it runs the controller.
#[derive(Debug, Parser)]
#[command(version, args_override_self = true)]
pub(crate) struct Args {
    #[command(subcommand)]
    pub(crate) command: Option<Command>,
    /// The namespace of the operator and its driver pods
    #[arg(long, env = "OPERATOR_NAMESPACE", global = true)]
    namespace: Option<String>,
    /// A kubeconfig file [default: KUBECONFIG, then the pod's ServiceAccount]
    #[arg(long, global = true)]
    pub(crate) kubeconfig: Option<PathBuf>,
    /// Where to serve /metrics; 0 turns it off
    #[arg(long, default_value = ":8080")]
    metrics_bind_address: String,
    /// Where to serve /healthz and /readyz; 0 turns them off
    #[arg(long, default_value = ":8081")]
    health_probe_bind_address: String,
    /// Take no lease and write nothing, but log what taking over from NVIDIA's operator would do
    #[arg(long)]
    pub(crate) observe: bool,
    /// Act only while holding the Lease that NVIDIA's operator also uses
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true", value_parser = BoolishValueParser::new())]
    leader_elect: bool,
    /// The namespace of that Lease [default: the operator's]
    #[arg(long)]
    leader_elect_namespace: Option<String>,
    /// How long a leader acts without a renewal, such as 60s; the lease lasts 5s longer [default: 10s]
    #[arg(long, value_parser = renew_deadline)]
    leader_lease_renew_deadline: Option<Duration>,
    #[command(flatten)]
    pub(crate) logging: Logging,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Create or update the three CRDs, and wait until they are served
    ApplyCrds,
    /// Remove the operator's finalizers, node labels, annotations and cordons
    Cleanup(CleanupArgs),
}

fn renew_deadline(text: &str) -> Result<Duration> {
    let duration =
        text.trim().parse::<SignedDuration>().ok().and_then(|duration| Duration::try_from(duration).ok());
    duration
        .filter(|duration| (1..=86_400).contains(&duration.as_secs()))
        .context("write a duration from 1s to 24h, such as 60s")
}

fn env(name: &str) -> String {
    std::env::var(name).unwrap_or_default().trim().into()
}

impl Args {
    /// Parses the command line. Long flags may have one dash, as Go programs allow.
    pub(crate) fn read() -> Self {
        let command = Self::command();
        let with_two_dashes = |argument: OsString| {
            let name = argument.to_str().and_then(|text| text.strip_prefix('-')?.split('=').next());
            let is_long = name.is_some() && command.get_arguments().any(|known| known.get_long() == name);
            if is_long { ["-".as_ref(), argument.as_os_str()].into_iter().collect() } else { argument }
        };
        Self::parse_from(std::env::args_os().map(with_two_dashes))
    }

    pub(crate) fn namespace(&self) -> Result<&str> {
        let namespace = self.namespace.as_deref().map(str::trim).filter(|name| !name.is_empty());
        checked(
            "OPERATOR_NAMESPACE",
            namespace.context(
                "OPERATOR_NAMESPACE is not set; set it, or --namespace, to the operator's namespace",
            )?,
        )
    }

    pub(crate) fn settings(&self) -> Result<Settings> {
        let site = Site::from_environment(self.namespace()?, env);

        let mut settings = Settings::new(site);
        let unless_off =
            |address: &String| Some(address.clone()).filter(|address| !["", "0"].contains(&address.as_str()));
        settings.metrics_address = unless_off(&self.metrics_bind_address);
        settings.probe_address = unless_off(&self.health_probe_bind_address);
        settings.stands_by = self.observe;
        if self.leader_elect {
            let given = self.leader_elect_namespace.as_deref().filter(|name| !name.is_empty());
            let namespace =
                given.map_or_else(|| self.namespace(), |name| checked("--leader-elect-namespace", name))?;
            // A container that restarts keeps its pod's name, and so resumes its own lease without waiting.
            let identity = Some(env("POD_NAME")).filter(|name| !name.is_empty());
            let identity = identity.unwrap_or_else(|| {
                format!("{}_{}_{}", env("HOSTNAME"), std::process::id(), Timestamp::now().as_nanosecond())
            });
            let mut election = Election::new(namespace, &identity);
            election.renew_deadline = self.leader_lease_renew_deadline.unwrap_or(election.renew_deadline);
            settings.election = Some(election);
        }
        Ok(settings)
    }
}

fn checked<'a>(source: &str, namespace: &'a str) -> Result<&'a str> {
    let valid = namespace.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
    ensure!(
        valid,
        "{source} is {namespace:?}, which is not a namespace; use lower-case letters, digits and `-`"
    );
    Ok(namespace)
}
