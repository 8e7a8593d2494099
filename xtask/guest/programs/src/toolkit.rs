//! The container toolkit: sets containerd up, and undoes that when it is stopped.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tokio::net::UnixStream;
use tokio::signal::unix::{SignalKind, signal};

use crate::{cdi, runtime, setting};

const CRI: &str = r#"plugins."io.containerd.grpc.v1.cri""#;

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn run() -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    ensure!(
        setting("RUNTIME")? == "containerd" && setting("CDI_ENABLED")? == "true",
        "not containerd with CDI"
    );
    let (config_file, drop_in) = (setting("RUNTIME_CONFIG")?, setting("RUNTIME_DROP_IN_CONFIG")?);
    let import = format!("imports = [{:?}]\n", setting("RUNTIME_DROP_IN_CONFIG_HOST_PATH")?);
    let config = fs::read_to_string(&config_file).with_context(|| format!("read {config_file}"))?;
    // A toolkit that was killed has left its import.
    let config = config.replace(&import, "");

    let runtime = install_runtime()?;
    cdi::write(runtime::MANAGEMENT_KIND, "all")?;
    // An imported file replaces all of a plugin's settings, so it repeats those that there are.
    fs::write(&drop_in, format!("{config}{}", handlers(&runtime)?))?;
    fs::write(&config_file, format!("{import}{config}"))?;
    restart_containerd().await?;
    println!("containerd is set up");

    terminate.recv().await;
    fs::write(&config_file, config)?;
    fs::remove_file(&drop_in)?;
    restart_containerd().await?;
    println!("containerd is as it was");
    Ok(())
}

/// The folder has the same path on the host. An earlier copy may be running, so it is replaced by renaming.
fn install_runtime() -> Result<PathBuf> {
    let folder = Path::new(&setting("ROOT")?).join("toolkit");
    let (draft, program) = (folder.join("draft"), folder.join(runtime::PROGRAM));
    fs::create_dir_all(&folder)?;
    fs::copy(env::current_exe()?, &draft)?;
    fs::rename(draft, &program)?;
    Ok(program)
}

/// The guest's configuration has only dotted keys, so more can follow it.
fn handlers(runtime: &Path) -> Result<String> {
    let mut lines = vec![format!("{CRI}.enable_cdi = true\n")];
    for handler in [&setting("CONTAINERD_RUNTIME_CLASS")?, "nvidia-cdi", "nvidia-legacy"] {
        let key = format!("{CRI}.containerd.runtimes.{handler}");
        lines.push(format!("{key}.runtime_type = \"io.containerd.runc.v2\"\n"));
        lines.push(format!("{key}.options.BinaryName = {runtime:?}\n"));
    }
    Ok(lines.concat())
}

async fn restart_containerd() -> Result<()> {
    let socket = setting("RUNTIME_SOCKET")?;
    // It may still be starting from the last time.
    for _ in 0..120 {
        if let Ok(connection) = UnixStream::connect(&socket).await {
            let peer = connection.peer_cred()?.pid().and_then(Pid::from_raw);
            return Ok(kill_process(
                peer.context("containerd cannot be seen without hostPID")?,
                Signal::HUP,
            )?);
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
    bail!("nothing listens on {socket}")
}
