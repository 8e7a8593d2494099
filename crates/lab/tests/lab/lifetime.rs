//! The lab leaves nothing behind, however its owner ends.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::Lab;
use rustix::process::{Pid, Signal, kill_process_group};

/// Set for the copy of a test that holds a lab and waits to be killed.
const OWNER: &str = "GPU_DRIVER_LAB_TEST_OWNER";
const REPORT: &str = "the lab has: ";

type Traces = (Vec<u32>, PathBuf);

fn traces_of(lab: &Lab) -> Traces {
    (lab.control_plane_pids(), lab.folder().to_owned())
}

fn is_running(pid: u32) -> bool {
    // An orphan stays a zombie where no init process collects it.
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

fn remain((pids, folder): &Traces) -> bool {
    pids.iter().copied().any(is_running) || folder.exists()
}

#[tokio::test]
async fn after_a_panic() -> Result<()> {
    let lab = Lab::builder().without_crds().start().await?;
    let traces = traces_of(&lab);
    assert_eq!(traces.0.iter().filter(|pid| is_running(**pid)).count(), 4);
    lab.freeze_api_server();
    let owner = std::thread::spawn(move || {
        let _lab = lab;
        std::panic::resume_unwind(Box::new("the test failed"));
    });
    assert!(owner.join().is_err());
    assert!(!remain(&traces));
    Ok(())
}

#[tokio::test]
async fn after_ctrl_c() -> Result<()> {
    signal_the_owner("lifetime::after_ctrl_c", Signal::INT).await
}

#[tokio::test]
async fn after_sigkill() -> Result<()> {
    signal_the_owner("lifetime::after_sigkill", Signal::KILL).await
}

async fn signal_the_owner(test: &str, signal: Signal) -> Result<()> {
    if std::env::var_os(OWNER).is_some() {
        // A shell starts background jobs with SIGINT ignored, so its default action cannot be counted on.
        let mut interrupts = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::interrupt())?;
        let lab = Lab::builder().without_crds().start().await?;
        println!("{REPORT}{}", serde_json::to_string(&traces_of(&lab))?);
        let _ = tokio::time::timeout(Duration::from_secs(120), interrupts.recv()).await;
        // Like the default action, this runs no destructor.
        std::process::exit(130);
    }
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["--exact", test, "--nocapture"]).env(OWNER, "1").stdout(Stdio::piped()).process_group(0);
    let mut owner = command.spawn()?;
    let mut lines = BufReader::new(owner.stdout.take().context("no output")?).lines().map_while(Result::ok);
    let report =
        lines.find_map(|line| Some(line.split_once(REPORT)?.1.to_owned())).context("no lab started")?;
    let traces: Traces = serde_json::from_str(&report)?;
    assert!(remain(&traces));

    // A terminal signals the whole foreground group.
    kill_process_group(Pid::from_child(&owner), signal)?;
    owner.wait()?;
    let deadline = Instant::now() + Duration::from_secs(60);
    while remain(&traces) {
        ensure!(Instant::now() < deadline, "some of {traces:?} remain");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}
