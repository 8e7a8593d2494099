//! driver-manager against a real API server, with no more permissions than NVIDIA's operator gives it.
//!
//! The procedure runs on in-memory hosts: the binary would unload this machine's driver. Its system calls
//! and signal handling are tested by `cargo xtask node-test`.

mod busy;
mod command_line;
mod cordons;
mod evictions;
mod fixture;
mod library;
mod paths;
mod preflight;
mod tap;
mod with_operator;

/// The scenarios of one test share a lab, since starting one costs more than any of them.
#[tokio::test]
async fn cordon_scenarios() -> anyhow::Result<()> {
    fixture::run(&[cordons::SCENARIOS, library::SCENARIOS]).await
}

#[tokio::test]
async fn driver_scenarios() -> anyhow::Result<()> {
    fixture::run(&[paths::SCENARIOS, busy::SCENARIOS, preflight::SCENARIOS]).await
}

#[tokio::test]
async fn eviction_scenarios() -> anyhow::Result<()> {
    fixture::run(&[evictions::SCENARIOS]).await
}
