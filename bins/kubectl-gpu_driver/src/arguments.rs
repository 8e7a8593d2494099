use std::path::PathBuf;

use clap::{Parser, Subcommand, ValueEnum};
use gpu_driver_plugin::{MigrationTask, Remedy};
use jiff::{SignedDuration, Span, SpanRelativeTo};

/// Watch, explain, plan and steer GPU driver rollouts.
#[derive(Parser)]
#[command(name = "kubectl-gpu_driver", bin_name = "kubectl gpu-driver", version)]
#[command(
    after_help = "Exit status: 0 success, 1 error, 2 wrong usage, 3 a rollout is halted, a plan is blocked or doctor \
                  has found a problem, 4 --timeout has passed, 5 a watched status is not live."
)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// The kubeconfig file, in place of $KUBECONFIG or ~/.kube/config.
    #[arg(long, global = true, value_name = "FILE")]
    pub(crate) kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use.
    #[arg(long, global = true, value_name = "NAME")]
    pub(crate) context: Option<String>,
    /// The operator's namespace. By default it is read from the drivers' status.
    #[arg(short, long, global = true)]
    pub(crate) namespace: Option<String>,
    /// Print data in place of text.
    #[arg(short, long, global = true, value_name = "FORMAT")]
    pub(crate) output: Option<Output>,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Output {
    Json,
    Yaml,
}

#[derive(clap::Args)]
pub(crate) struct Which {
    /// An NVIDIADriver's name, or clusterpolicy/NAME. With one driver it may be left out.
    pub(crate) driver: Option<String>,
}

#[derive(clap::Args)]
pub(crate) struct Timed {
    #[command(flatten)]
    pub(crate) which: Which,
    /// End by itself after this time, such as 90m or 2d.
    #[arg(long = "for", value_name = "DURATION", value_parser = duration)]
    pub(crate) duration: Option<SignedDuration>,
}

#[derive(clap::Args)]
pub(crate) struct Asking {
    /// The nodes' names.
    #[arg(required_unless_present = "selector", value_name = "NODE")]
    pub(crate) nodes: Vec<String>,
    /// A label selector, in place of names. Nodes without GPUs are left out.
    #[arg(short = 'l', long, conflicts_with = "nodes")]
    pub(crate) selector: Option<String>,
    /// Show the plan, and write nothing.
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// Take the request back.
    #[arg(long, conflicts_with = "dry_run")]
    pub(crate) cancel: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum RepairStep {
    RestartPlugin,
    Reset,
    Reboot,
}

impl From<RepairStep> for Remedy {
    fn from(step: RepairStep) -> Self {
        match step {
            RepairStep::RestartPlugin => Self::RestartPlugin,
            RepairStep::Reset => Self::Reset,
            RepairStep::Reboot => Self::Reboot,
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct Migrate {
    /// Go back from this operator to NVIDIA's.
    #[arg(long)]
    pub(crate) back: bool,
    /// Confirm that the migration is complete. Exit with 3 if it is not.
    #[arg(long, conflicts_with_all = ["script", "repository", "chart", "chart_version", "values", "release"])]
    pub(crate) check: bool,
    /// Print only the commands, as a shell script.
    #[arg(long, conflicts_with = "output")]
    pub(crate) script: bool,
    /// Where you have pushed the operator's image. By default, the commands read $IMAGE_REPOSITORY.
    #[arg(long, conflicts_with = "back")]
    pub(crate) repository: Option<String>,
    /// The chart to install [default: charts/gpu-driver-operator, or nvidia/gpu-operator with --back].
    #[arg(long)]
    pub(crate) chart: Option<String>,
    /// Its version. With --back, by default the one that you ran.
    #[arg(long, value_name = "VERSION")]
    pub(crate) chart_version: Option<String>,
    /// The values that you gave NVIDIA's chart. By default, those that Helm has on record.
    #[arg(long, value_name = "FILE")]
    pub(crate) values: Option<PathBuf>,
    /// With --back, the name that NVIDIA's release had. By default, the one on record.
    #[arg(long, value_name = "NAME")]
    pub(crate) release: Option<String>,
    /// For the script: carry out one of its steps.
    #[arg(long, value_parser = task, conflicts_with_all = ["back", "check", "script"])]
    pub(crate) task: Option<MigrationTask>,
    /// For the script: its variable LIFT_CORDONS.
    #[arg(long, value_name = "ANSWER", value_parser = ["yes", "no"], requires = "task")]
    pub(crate) lift_cordons: Option<String>,
}

fn task(name: &str) -> Result<MigrationTask, &'static str> {
    MigrationTask::ALL
        .into_iter()
        .find(|task| task.name() == name)
        .ok_or("make the script again with this plugin")
}

fn duration(text: &str) -> Result<SignedDuration, &'static str> {
    let parsed = text.parse::<Span>().and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    parsed.ok().filter(SignedDuration::is_positive).ok_or("write a duration such as 90m, 2h or 3d")
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show the progress of each driver and component, the nodes in flight and what blocks them.
    Status {
        /// An NVIDIADriver's name, clusterpolicy/NAME or gpucluster/NAME. By default, all.
        driver: Option<String>,
        /// Follow the rollout. Exit with 0 when it is done, and with 3 when it has halted.
        #[arg(short, long)]
        watch: bool,
        /// Stop following after this time, such as 30m, and exit with 4.
        #[arg(long, requires = "watch", value_name = "DURATION", value_parser = duration)]
        timeout: Option<SignedDuration>,
    },
    /// Show each driver's last rollouts and its nodes' maintenance, and what they have cost.
    History {
        /// An NVIDIADriver's name, or clusterpolicy/NAME. By default, all drivers.
        driver: Option<String>,
    },
    /// Show a node's driver and components, its state, what it waits for and what to do.
    Explain {
        /// The node's name.
        node: String,
    },
    /// Show what applying a manifest would do to each node and component. Writes nothing.
    Plan {
        /// A YAML or JSON file, or - for standard input. May be repeated.
        #[arg(short, long, required = true, value_name = "FILE")]
        filename: Vec<PathBuf>,
        /// Plan for `kubectl apply --server-side`.
        #[arg(long)]
        server_side: bool,
        /// The field manager of that apply, such as helm.
        #[arg(long, default_value = "kubectl", requires = "server_side", value_name = "NAME")]
        field_manager: String,
        /// How long one wave is taken to last.
        #[arg(long, default_value_t = 10, value_name = "MINUTES")]
        wave_minutes: u16,
    },
    /// Show what taking over from NVIDIA's operator would do, or going back to it, and the commands for that.
    Migrate(Migrate),
    /// For the operator's --observe: print what taking over would do whenever it changes, until input ends.
    #[command(hide = true)]
    Observe,
    /// Let no new node start. Those that have lost a pod finish.
    Pause(Timed),
    /// Let a paused rollout go on.
    Resume(Which),
    /// Let a rollout go past its canaries.
    Promote(Which),
    /// End this rollout, and go back to the driver that worked before, outside windows too.
    Abort(Which),
    /// Have this rollout ignore windows and idle waits. Budgets still hold.
    Expedite(Timed),
    /// Have these nodes go next, even while the rollout is paused.
    Upgrade {
        /// The nodes' names.
        #[arg(required = true, value_name = "NODE")]
        nodes: Vec<String>,
    },
    /// Drain and reboot nodes, within the budget.
    Reboot(Asking),
    /// Repair nodes with a sick GPU, within the budget, by the least step that the fault calls for.
    Repair {
        #[command(flatten)]
        asking: Asking,
        /// Take at least this step.
        #[arg(long, default_value = "restart-plugin")]
        step: RepairStep,
    },
    /// Start a failed node again or, without a node, a halted or rolled-back rollout.
    Retry {
        /// The failed node.
        node: Option<String>,
        /// An NVIDIADriver's name, or clusterpolicy/NAME. With one driver it may be left out.
        #[arg(long, conflicts_with = "node")]
        driver: Option<String>,
    },
    /// Cordon a node and claim the cordon, so that no upgrade lifts it.
    Hold {
        /// The node's name.
        node: String,
    },
    /// Check what installs trip over, before the install or after it. Writes nothing.
    Doctor,
    /// Write one archive for a bug report, with only the fields that are known to be harmless.
    Bundle {
        /// The archive, which must not exist. By default, gpu-driver-bundle-TIME.tar.gz.
        file: Option<PathBuf>,
    },
    /// Print a completion script for kubectl-gpu_driver.
    Completion {
        /// The shell.
        shell: clap_complete::Shell,
    },
}
