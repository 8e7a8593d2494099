//! The long forms of the checks in `crates/proof`.

use anyhow::{Context, Result, bail, ensure};

#[derive(clap::Args)]
pub(crate) struct ProveOptions {
    /// Faults in each history of the model checker, beyond those of the tests. Each multiplies the time.
    #[arg(long, default_value_t = 1)]
    extra_faults: u8,
    /// How many histories to simulate.
    #[arg(long, default_value_t = 150)]
    seeds: u64,
}

#[derive(clap::Args)]
pub(crate) struct ChaosOptions {
    /// Chooses the faults.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The size of the fleet at the start.
    #[arg(long, default_value_t = 50)]
    nodes: usize,
    /// How many faults to inject.
    #[arg(long, default_value_t = 200)]
    faults: usize,
}

pub(crate) fn prove(options: &ProveOptions) -> Result<()> {
    let status = crate::cargo::command()
        .args([
            "test",
            "--workspace",
            "--no-fail-fast",
            "--test=model",
            "--test=simulation",
            "--",
            "--show-output",
        ])
        .env("GPU_DRIVER_EXTRA_FAULTS", options.extra_faults.to_string())
        .env("GPU_DRIVER_SEEDS", format!("0..{}", options.seeds))
        .status()
        .context("running cargo")?;
    ensure!(status.success(), "the checks ended with {status}");
    Ok(())
}

pub(crate) fn chaos(&ChaosOptions { seed, nodes, faults }: &ChaosOptions) -> Result<()> {
    crate::cargo::run(["build", "--workspace", "--bins"])?;
    println!("Starting a control plane with {nodes} simulated nodes, for {faults} faults from seed {seed}.");
    let outcome = tokio::runtime::Runtime::new()?.block_on(async {
        tokio::select! {
            outcome = gpu_driver_proof::chaos(seed, nodes, faults, |line| println!("{line}")) => outcome,
            _ = tokio::signal::ctrl_c() => bail!("interrupted"),
        }
    })?;
    println!("\n{outcome}");
    Ok(())
}
