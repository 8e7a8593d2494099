//! Development tasks: tests, the demo and generated files.

mod bench;
mod cargo;
mod compat;
mod demo;
mod generate;
mod image;
mod json;
mod node_test;
mod proof;
mod release;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use gpu_driver_lab::{ToolSearch, Tools};

/// Development tasks of gpu-driver-operator.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install the chart, run a GPU pod and upgrade the driver, on a real control plane with simulated nodes.
    Demo(demo::Options),
    /// Measure speed, requests and memory against their targets.
    Bench(bench::Options),
    /// Run all tests. Those that need NVIDIA's files are ignored unless GPU_DRIVER_REFERENCE is set.
    Test {
        /// The version of Kubernetes, such as 1.29, the oldest that the chart accepts.
        #[arg(long, value_name = "VERSION")]
        kubernetes: Option<String>,
        /// Passed to the test binaries, such as part of a test's name.
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Model-check and simulate the operator at length.
    Prove(proof::ProveOptions),
    /// Inject faults into rollouts on a real control plane.
    Chaos(proof::ChaosOptions),
    /// Write the CRDs, the API reference and the table of reasons from the Rust types.
    Generate {
        /// Write nothing, and fail if a file is out of date.
        #[arg(long)]
        check: bool,
    },
    /// Upgrade from each release's operator and chart, and check that no pod restarts.
    Compat(compat::Options),
    /// Write the container image as an OCI archive, without a container engine.
    Image(image::Options),
    /// Build, assemble, publish or rehearse a release.
    Release(release::Options),
    /// Test the chart and the image on a real kernel and kubelet, in QEMU.
    NodeTest(node_test::Options),
    /// Print the path of one of the lab's programs, installing them if needed.
    Tool {
        /// Such as helm or kubectl.
        program: String,
    },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo(options) => demo::run(&options),
        Task::Bench(options) => bench::run(&options),
        Task::Test { kubernetes, args } => test(kubernetes.as_deref(), &args),
        Task::Prove(options) => proof::prove(&options),
        Task::Chaos(options) => proof::chaos(&options),
        Task::Generate { check } => generate::run(check),
        Task::Compat(options) => compat::run(&options),
        Task::Image(options) => image::run(&options),
        Task::Release(options) => release::run(&options),
        Task::NodeTest(options) => node_test::run(&options),
        Task::Tool { program } => {
            println!("{}", Tools::find()?.path(&program).display());
            Ok(())
        }
    }
}

fn test(kubernetes: Option<&str>, args: &[String]) -> Result<()> {
    // Now, so that a download counts against no test's deadline.
    let tools = match kubernetes {
        Some(version) => ToolSearch::from_environment()?.install(version)?,
        None => Tools::find()?,
    };
    // Tests run binaries of other packages, which `cargo test` does not promise to build.
    cargo::run(["build", "--workspace", "--all-targets"])?;

    let run = |targets: &str, harness_args: &[&str]| {
        let mut tests = cargo::command();
        tests.args(["test", "--workspace", "--no-fail-fast", targets, "--"]).args(harness_args).args(args);
        if std::env::var_os("RUST_TEST_THREADS").is_none() {
            // Tests on a control plane spend much of their time waiting.
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            tests.env("RUST_TEST_THREADS", (2 * cores).to_string());
        }
        if kubernetes.is_some() {
            tools.pass_to(&mut tests);
        }
        let status = tests.status().context("running cargo")?;
        ensure!(status.success(), "the tests ended with {status}");
        Ok(())
    };
    // A test marked `#[ignore]` needs the reference folder or, in a module `real_programs`, a program's path.
    let include_ignored = gpu_driver_lab::reference_folder().is_ok()
        && !args.iter().any(|arg| matches!(arg.as_str(), "--ignored" | "--include-ignored"));
    let with_reference = ["--include-ignored", "--skip", "real_programs::"];
    let tests = run("--tests", if include_ignored { &with_reference } else { &[] });
    // Apart from the others, because in documentation `ignore` marks code that is not meant to compile.
    let examples = run("--doc", &[]);
    tests.and(examples)
}
