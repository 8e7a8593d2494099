//! The container toolkit: installs the runtime program, adds it to containerd's files, and undoes that when stopped.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use tokio::signal::unix::{SignalKind, signal};
use toml::{Table, Value};

use crate::{cdi, runtime, setting};

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn run() -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    ensure!(
        setting("RUNTIME")? == "containerd" && setting("CDI_ENABLED")? == "true",
        "not containerd with CDI"
    );
    // The real one ends like this whenever it loses a race for containerd's process ID.
    if setting("RUNTIME_RESTART_MODE")? != "none" {
        return Ok(());
    }
    let runtime = install_runtime()?;
    cdi::write(runtime::MANAGEMENT_KIND, "all")?;

    let (config_file, drop_in) = (setting("RUNTIME_CONFIG")?, setting("RUNTIME_DROP_IN_CONFIG")?);
    let source = setting("RUNTIME_CONFIG_SOURCE")?;
    let source = read(source.strip_prefix("file=").context("the config's source is not a file")?)?;
    fs::write(&drop_in, with_handlers(source, &runtime)?.to_string())?;
    let mut config = read(&config_file)?;
    let import = Path::new(&setting("RUNTIME_DROP_IN_CONFIG_HOST_PATH")?).with_file_name("*.toml");
    config.insert("imports".into(), vec![import.display().to_string()].into());
    fs::write(&config_file, config.to_string())?;
    eprintln!("Waiting for signal");

    terminate.recv().await;
    Ok(fs::remove_file(&drop_in)?)
}

fn read(path: &str) -> Result<Table> {
    Ok(fs::read_to_string(path).with_context(|| format!("read {path}"))?.parse()?)
}

/// The folder has the same path on the host.
fn install_runtime() -> Result<PathBuf> {
    let folder = Path::new(&setting("ROOT")?).join("toolkit");
    let program = folder.join(runtime::PROGRAM);
    fs::create_dir_all(&folder)?;
    fs::copy(env::current_exe()?, &program)?;
    // The real one's default, too.
    let accepts = env::var("ACCEPT_NVIDIA_VISIBLE_DEVICES_ENVVAR_WHEN_UNPRIVILEGED");
    if accepts.is_ok_and(|accepts| accepts == "false") {
        fs::write(folder.join(runtime::ONLY_PRIVILEGED), "")?;
    }
    Ok(program)
}

/// An imported file replaces all of a plugin's settings, so it repeats those that there are.
fn with_handlers(mut config: Table, runtime: &Path) -> Result<Table> {
    let cri = section(&mut config, &["plugins", "io.containerd.grpc.v1.cri"])?;
    cri.insert("enable_cdi".into(), true.into());
    for name in [&setting("CONTAINERD_RUNTIME_CLASS")?, "nvidia-cdi", "nvidia-legacy"] {
        let handler = section(cri, &["containerd", "runtimes", name])?;
        handler.insert("runtime_type".into(), "io.containerd.runc.v2".into());
        section(handler, &["options"])?.insert("BinaryName".into(), runtime.display().to_string().into());
    }
    Ok(config)
}

fn section<'a>(table: &'a mut Table, path: &[&str]) -> Result<&'a mut Table> {
    path.iter().try_fold(table, |table, key| {
        let value = table.entry(*key).or_insert(Value::Table(Table::new()));
        value.as_table_mut().with_context(|| format!("{key} is not a table"))
    })
}
