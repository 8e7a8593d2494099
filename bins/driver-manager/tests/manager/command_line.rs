//! The binary itself, without a cluster.

use std::process::Command;

use anyhow::{Result, ensure};
use gpu_driver_manager::Setting;

/// The exit status, and everything printed.
pub(crate) fn run(arguments: &[&str], variables: &[(&str, &str)]) -> Result<(Option<i32>, String)> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_driver-manager"));
    let output = command.args(arguments).env_clear().envs(variables.iter().copied()).output()?;
    Ok((output.status.code(), String::from_utf8([output.stdout, output.stderr].concat())?))
}

#[test]
fn exit_statuses_are_those_of_nvidias_manager() -> Result<()> {
    for (arguments, expected) in
        [(["--help"], 0), (["-version"], 0), (["--no-such-flag"], 1), (["reinstall"], 3)]
    {
        ensure!(run(&arguments, &[])?.0 == Some(expected), "{arguments:?}");
    }
    Ok(())
}

#[test]
fn the_help_and_the_manual_list_every_setting() -> Result<()> {
    let (_, help) = run(&["--help"], &[])?;
    let manual = std::fs::read_to_string(gpu_driver_lab::workspace_root().join("docs/driver-manager.md"))?;
    for setting in Setting::ALL {
        ensure!(help.contains(&format!("--{}", setting.flag())) && help.contains(setting.variable), "{help}");
        ensure!(manual.contains(setting.variable), "the manual lacks {}", setting.variable);
    }
    Ok(())
}

#[test]
fn a_bad_value_is_reported_before_a_cluster_is_looked_for() -> Result<()> {
    let variables = [("NODE_NAME", "gpu-1"), ("DRAIN_TIMEOUT_SECONDS", "soon")];
    let (status, output) = run(&["uninstall_driver"], &variables)?;
    ensure!(status == Some(1) && output.contains(r#"DRAIN_TIMEOUT_SECONDS is "soon""#), "{output}");

    let (status, output) = run(&["--drain-timeout-seconds", "5m", "preflight_check"], &variables)?;
    ensure!(status == Some(1) && output.contains("set KUBECONFIG"), "the flag does not win: {output}");
    Ok(())
}
