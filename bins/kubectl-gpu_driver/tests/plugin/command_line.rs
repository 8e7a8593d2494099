//! What needs no cluster.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::fixture::{PLUGIN, Run};

async fn run(args: &[&str], input: &[u8]) -> Result<Run> {
    let folder = tempfile::tempdir()?;
    Run::of(&folder.path().join("no-kubeconfig"), args, input).await
}

#[tokio::test]
async fn mistakes_are_named() -> Result<()> {
    run(&["status"], b"").await?.says(1, &["cannot use the kubeconfig", "no-kubeconfig"])?;
    run(&["plan", "-f", "missing\x1b[2J.yaml"], b"")
        .await?
        .says(1, &["cannot open missing\\u{1b}[2J.yaml"])?;
    run(&["plan", "-f", "-"], &vec![b' '; 17 << 20]).await?.says(1, &["standard input", "16 MiB"])?;
    run(&["status", "-o", "wide"], b"").await?.says(2, &["json, yaml"])?;
    run(&["status", "--timeout", "5m"], b"").await?.says(2, &["--watch"])?;
    run(&["status", "-w", "--timeout", "soon"], b"").await?.says(2, &["such as 90m"])?;
    run(&["retry", "gpu-1", "--driver", "a"], b"").await?.says(2, &["cannot be used with"])
}

#[tokio::test]
async fn every_shell_gets_a_script() -> Result<()> {
    for shell in ["bash", "zsh", "fish", "powershell"] {
        run(&["completion", shell], b"").await?.says(0, &["kubectl-gpu_driver", "promote", "kubeconfig"])?;
    }
    Ok(())
}

#[test]
fn kubectl_can_ask_for_completions() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let helper = folder.path().join("kubectl_complete-gpu_driver");
    std::os::unix::fs::symlink(Path::new(PLUGIN), &helper)?;
    for (words, expected) in [
        (&["re"][..], "resume\nreboot\nrepair\nretry\n:4\n"),
        (&["status", "--w"], "--watch\n:4\n"),
        (&["explain", "-o", ""], "json\nyaml\n:4\n"),
        (&["plan", "-f", ""], ":0\n"),
        (&["o"], ":4\n"),
        (&["do"], "doctor\n:4\n"),
        (&["status", "--t"], "--timeout\n:4\n"),
        (&["bundle", ""], ":0\n"),
    ] {
        let printed = String::from_utf8(Command::new(&helper).args(words).output()?.stdout)?;
        ensure!(printed == expected, "{words:?} gave {printed:?}");
    }
    Ok(())
}

#[test]
fn a_closed_pipe_ends_it_quietly() -> Result<()> {
    // Closed by a process of its own: one that another test is starting may hold a copy of this end.
    let script = r#"exec 3> >(true); wait $!; exec "$0" completion bash >&3"#;
    let output = Command::new("bash").args(["-c", script, PLUGIN]).output()?;
    ensure!(output.status.code() == Some(141) && output.stderr.is_empty(), "{output:?}");
    Ok(())
}
