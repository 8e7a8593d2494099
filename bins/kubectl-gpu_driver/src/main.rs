//! `kubectl gpu-driver`: watch, explain, plan and steer GPU driver rollouts.

mod arguments;
mod completion;
mod migrate;
mod observe;
mod screen;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::Parser;
use gpu_driver_plugin::{self as plugin, Chore, Manifest, Nodes, Outcome, PlanOptions, StatusWatch};
use kube::Client;

use crate::arguments::{Arguments, Asking, Command, Timed};
use crate::screen::Screen;

const HALTED: u8 = 3;
const TIMED_OUT: u8 = 4;
const NOT_LIVE: u8 = 5;
/// What a shell reports for a program that a closed pipe has ended.
const PIPE_CLOSED: u8 = 141;

/// A watch has ended without learning how the rollout ends.
#[derive(Debug)]
struct Inconclusive {
    exit_status: u8,
    why: String,
}

impl std::fmt::Display for Inconclusive {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.why)
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let mut words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
    let outcome = if words.next().is_some_and(|program| program.contains(completion::KUBECTL_HELPER)) {
        screen::write(&completion::for_kubectl(&words.collect::<Vec<_>>())).map(|()| true)
    } else {
        run(Arguments::parse()).await
    };
    match outcome {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => HALTED.into(),
        Err(error) if error.is::<screen::Closed>() => PIPE_CLOSED.into(),
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "error: {}", plugin::harmless(&in_words(&error)));
            error.downcast_ref::<Inconclusive>().map_or(ExitCode::FAILURE, |it| it.exit_status.into())
        }
    }
}

/// The chain of causes, less those that the one before already quotes.
fn in_words(error: &anyhow::Error) -> String {
    error
        .chain()
        .map(ToString::to_string)
        .reduce(|said, cause| if said.contains(&cause) { said } else { format!("{said}: {cause}") })
        .unwrap_or_default()
}

/// Returns false if a rollout has halted, or would, or if `doctor` has found a problem.
async fn run(arguments: Arguments) -> Result<bool> {
    let mut screen = Screen::new(arguments.output);
    let (client, namespace) = (|| connect(&arguments), arguments.namespace.as_deref());
    let done = match &arguments.command {
        Command::Completion { shell } => return screen::write(&completion::script(*shell)).map(|()| true),
        Command::Status { driver, watch, timeout } => {
            let client = client()?;
            return within(*timeout, status(&client, namespace, driver.as_deref(), *watch, screen)).await;
        }
        Command::Explain { node } => {
            return screen.show(&plugin::explain(&client()?, namespace, node).await?).map(|()| true);
        }
        Command::Plan { filename, server_side, field_manager, wave_minutes } => {
            let manifest = read(filename)?;
            let mut options = PlanOptions::default();
            options.server_side = server_side.then(|| field_manager.clone());
            options.wave_time = jiff::SignedDuration::from_mins((*wave_minutes).into());
            let plan = plugin::plan(&client()?, namespace, &manifest, options).await?;
            return screen.show(&plan).map(|()| plan.completes());
        }
        Command::Migrate(flags) => return migrate::migrate(&client()?, &arguments, flags, screen).await,
        Command::Observe => {
            let namespace = namespace.context("give the operator's namespace with -n")?;
            return observe::observe(&client()?, namespace, screen).await.map(|()| true);
        }
        Command::History { driver } => {
            return screen.show(&plugin::history(&client()?, driver.as_deref()).await?).map(|()| true);
        }
        Command::Doctor => {
            let diagnosis = plugin::doctor(&client()?, namespace).await?;
            return screen.show(&diagnosis).map(|()| !diagnosis.has_problems());
        }
        Command::Bundle { file } => {
            return screen
                .show(&plugin::bundle(&client()?, namespace, file.as_deref()).await?)
                .map(|()| true);
        }
        Command::Reboot(asking) => return ask(&client()?, namespace, Chore::Reboot, asking, screen).await,
        Command::Repair { asking, step } => {
            return ask(&client()?, namespace, Chore::Repair((*step).into()), asking, screen).await;
        }
        Command::Abort(which) => plugin::abort(&client()?, which.driver.as_deref()).await?,
        Command::Expedite(Timed { which, duration }) => {
            plugin::expedite(&client()?, which.driver.as_deref(), *duration).await?
        }
        Command::Upgrade { nodes } => plugin::upgrade(&client()?, nodes).await?,
        Command::Pause(Timed { which, duration: Some(duration) }) => {
            plugin::pause_for(&client()?, which.driver.as_deref(), *duration).await?
        }
        Command::Pause(Timed { which, duration: None }) => {
            plugin::pause(&client()?, which.driver.as_deref()).await?
        }
        Command::Resume(which) => plugin::resume(&client()?, which.driver.as_deref()).await?,
        Command::Promote(which) => plugin::promote(&client()?, which.driver.as_deref()).await?,
        Command::Retry { node: Some(node), .. } => plugin::retry_node(&client()?, node).await?,
        Command::Retry { node: None, driver } => plugin::retry(&client()?, driver.as_deref()).await?,
        Command::Hold { node } => plugin::hold(&client()?, node).await?,
    };
    screen.show(&done).map(|()| true)
}

async fn ask(
    client: &Client,
    namespace: Option<&str>,
    chore: Chore,
    asking: &Asking,
    mut screen: Screen,
) -> Result<bool> {
    let nodes = asking.selector.as_deref().map_or(Nodes::Named(&asking.nodes), Nodes::Selected);
    if asking.dry_run {
        let plan = plugin::plan_chore(client, namespace, chore, nodes).await?;
        return screen.show(&plan).map(|()| plan.completes());
    }
    let done = match asking.cancel {
        true => plugin::withdraw(client, namespace, chore, nodes).await?,
        false => plugin::ask_for(client, namespace, chore, nodes).await?,
    };
    screen.show(&done).map(|()| true)
}

async fn within(
    limit: Option<jiff::SignedDuration>,
    watch: impl Future<Output = Result<bool>>,
) -> Result<bool> {
    let Some(limit) = limit else { return watch.await };
    tokio::time::timeout(limit.unsigned_abs(), watch).await.unwrap_or_else(|_| {
        bail!(Inconclusive { exit_status: TIMED_OUT, why: format!("timed out after {limit:#}") })
    })
}

async fn status(
    client: &Client,
    namespace: Option<&str>,
    driver: Option<&str>,
    follows: bool,
    mut screen: Screen,
) -> Result<bool> {
    let (mut watch, mut overview) = StatusWatch::start_in(client, namespace, driver).await?;
    if !follows {
        return screen.show(&overview).map(|()| true);
    }
    screen.update(&overview)?;
    while !watch.has_ended(&overview) {
        let before = std::mem::replace(&mut overview, watch.next().await?);
        let has_changed = before.operator.state != overview.operator.state
            || before.drivers != overview.drivers
            || before.stacks != overview.stacks;
        if screen.is_log() {
            screen::write(&overview.changes_since(&before)?)?;
        } else if screen.redraws || has_changed {
            screen.update(&overview)?;
        }
    }
    if let Some(why) = overview.why_unknown() {
        bail!(Inconclusive { exit_status: NOT_LIVE, why: format!("cannot follow the rollout: {why}") });
    }
    Ok(overview.outcome == Outcome::Done)
}

fn read(files: &[PathBuf]) -> Result<Manifest> {
    let mut manifest = Manifest::default();
    for file in files {
        manifest.append(if file == Path::new("-") {
            Manifest::read("standard input", std::io::stdin().lock())?
        } else {
            let name = file.display().to_string();
            Manifest::read(&name, std::fs::File::open(file).with_context(|| format!("cannot open {name}"))?)?
        });
    }
    Ok(manifest)
}

fn connect(arguments: &Arguments) -> Result<Client> {
    gpu_driver_client::connect(arguments.kubeconfig.as_deref(), arguments.context.as_deref())
        .context("cannot use the kubeconfig; check --kubeconfig and --context")
}
