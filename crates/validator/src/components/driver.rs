//! Finding the node's driver: the operator's container, the node's own, or one that someone else put there.

use std::path::Path;
use std::time::Duration;

use futures::StreamExt;
use gpu_driver_api::keys::deploy::CONTAINER_TOOLKIT;
use tracing::info;

use crate::files::{self, Draft};
use crate::installation::{Installation, Trials, is_wsl, live_root};
use crate::ready::{Record, Step, Validations};
use crate::rules::tie::{Instance, Stale};
use crate::wake::Waiter;
use crate::{Connect, DriverRoots, Error, Settings, cluster, devices, toolkit};

/// The operator mounts its probe into every driver container, so it shows in that container's root.
const OPERATORS_PROBE: &str = "usr/local/bin/startup-probe.sh";
/// driver-manager leaves this before a driver container starts.
const OPERATORS_STATE: &str = "/host/run/nvidia/nvidia-driver.state";

/// A module that a sidecar of the driver pod loads.
#[derive(Clone, Copy)]
pub(super) struct Extra {
    /// In `.driver-ctr-ready`.
    key: &'static str,
    module: &'static str,
    file: &'static str,
}

pub(super) const NVIDIA_FS: Extra =
    Extra { key: "GDS_ENABLED", module: "nvidia_fs", file: "nvidia-fs-ready" };
pub(super) const GDRCOPY: Extra = Extra { key: "GDRCOPY_ENABLED", module: "gdrdrv", file: "gdrcopy-ready" };
pub(super) const PEERMEM: Extra =
    Extra { key: "GPU_DIRECT_RDMA_ENABLED", module: "nvidia_peermem", file: "nvidia-peermem-ready" };

impl Extra {
    fn check(self) -> Result<(), Error> {
        if files::is_loaded(self.module) {
            return Ok(());
        }
        Err(Error::Driver(format!("module {} is not loaded; look at the driver pod's sidecars", self.module)))
    }

    fn publish(self, settings: &Settings) -> Result<(), Error> {
        Draft::new(&settings.output_dir.join(self.file), b"", 0o644)?.publish()
    }
}

pub(super) async fn validate_module(settings: &Settings, extra: Extra) -> Result<(), Error> {
    once_or_until(settings, async || extra.check()).await?;
    extra.publish(settings)
}

pub(super) async fn validate(settings: &Settings, connect: Connect<'_>) -> Result<(), Error> {
    let validations = Validations(&settings.output_dir);
    let mut trials = Trials::new(Duration::from_secs(settings.sleep_interval_seconds.into()));
    let (roots, driver) = once_or_until(settings, async || find(settings, &mut trials).await).await?;
    let kind = if roots.is_host_driver() { "the node's own" } else { &settings.driver_install_dir };
    info!("the driver works: {kind}");

    let dev_root = devices::dev_root(&roots, &settings.driver_install_dir_ctr_path);
    let leaves_devices = settings.disable_dev_char_symlink_creation || is_wsl();
    if !leaves_devices {
        devices::prepare(&roots, &dev_root).await;
        devices::make_links(&roots, &dev_root);
    }
    extras(validations).try_for_each(|extra| extra.publish(settings))?;
    let devices = devices::essential(&dev_root);
    let record = Record { roots: Some(roots), devices, leaves_devices, ..Record::of(driver) };
    validations.publish(Step::Driver, &record)?;
    if settings.wait_for_toolkit { await_toolkit(settings, connect).await } else { Ok(()) }
}

async fn once_or_until<T>(
    settings: &Settings,
    mut look: impl AsyncFnMut() -> Result<T, Error>,
) -> Result<T, Error> {
    if settings.with_wait { Ok(Waiter::on(&settings.output_dir).until(look).await) } else { look().await }
}

/// The modules that the driver container has announced.
fn extras(validations: Validations<'_>) -> impl Iterator<Item = Extra> {
    let marker = files::text(validations.container_marker()).unwrap_or_default();
    [NVIDIA_FS, GDRCOPY, PEERMEM].into_iter().filter(move |extra| {
        let mut entries = marker.lines().filter_map(|line| line.split_once(':'));
        entries.any(|(key, value)| key.trim() == extra.key && value.trim().eq_ignore_ascii_case("true"))
    })
}

pub(crate) fn check_sidecars(validations: Validations<'_>, roots: &DriverRoots) -> Result<(), Error> {
    if roots.is_host_driver() { Ok(()) } else { extras(validations).try_for_each(Extra::check) }
}

async fn find(settings: &Settings, trials: &mut Trials) -> Result<(DriverRoots, Instance), Error> {
    let validations = Validations(&settings.output_dir);
    // NVIDIA's driver manager leaves the files of the driver that it unloads.
    Step::ALL.into_iter().try_for_each(|step| validations.remove_if_stale(step))?;
    let before = validations.driver_now();
    let roots = choose(settings, trials, &before).await?;
    // The node's own nvidia-smi loads the module if it has to. Any other change voids the check.
    let driver = validations.driver_now();
    if before.module.is_some() {
        before.is_still(&driver).map_err(Error::driver)?;
    }
    if driver.module.is_none() && !settings.driver_validation_skip_gpu_init && !is_wsl() {
        return Err(Error::driver(Stale::Unloaded));
    }
    check_sidecars(validations, &roots)?;
    Ok((roots, driver))
}

/// Every place is tried at every look, since the node's own driver may be late in a boot.
async fn choose(settings: &Settings, trials: &mut Trials, driver: &Instance) -> Result<DriverRoots, Error> {
    let directory = &settings.driver_install_dir;
    let mount = &live_root(directory).unwrap_or_else(|| settings.driver_install_dir_ctr_path.clone());
    let skip_gpus = settings.driver_validation_skip_gpu_init;
    let installed = Installation::in_directory(mount);
    let is_operators = installed.is_ok()
        && (driver.container || mount.join(OPERATORS_PROBE).exists() || Path::new(OPERATORS_STATE).exists());

    let on_host = match Installation::on_host() {
        _ if is_wsl() => Ok(()),
        _ if is_operators => Err("the operator's driver container is in charge".into()),
        Ok(host) => trials.try_out(&host, driver, skip_gpus).await,
        Err(why) => Err(why),
    };
    let Err(on_host) = on_host else { return Ok(DriverRoots::host(&settings.host_root)) };

    let in_directory = match installed {
        Ok(_) if is_operators && !driver.container => Stale::ContainerNotReady.to_string(),
        Ok(found) => match trials.try_out(&found, driver, skip_gpus).await {
            Ok(()) if found.is_whole_system() => return Ok(DriverRoots::container(directory)),
            Ok(()) => return Ok(DriverRoots::beside_host(directory, &settings.host_root)),
            Err(why) => why,
        },
        Err(why) => why,
    };
    Err(Error::Driver(format!(
        "no working driver. In {directory}: {in_directory}. On the node itself: {on_host}"
    )))
}

/// The next container gets its GPUs as it is created. Created too early it would fail, and sit out the
/// kubelet's back-off.
async fn await_toolkit(settings: &Settings, connect: Connect<'_>) -> Result<(), Error> {
    let validations = Validations(&settings.output_dir);
    let (mut waiter, key) = (Waiter::on(validations.0), CONTAINER_TOOLKIT);
    let left_out = async {
        let mut nodes = cluster::follow_node(settings, connect)?;
        while let Some(node) = nodes.next().await {
            match node {
                Ok(node) if node.label(key).is_none_or(|value| value == "false") => break,
                Ok(_) => {}
                Err(error) => tracing::warn!("{error}"),
            }
        }
        Ok::<_, Error>(())
    };
    tokio::select! {
        biased;
        () = waiter.until(async || toolkit::check_from_outside(validations)) => info!("the runtime is set up"),
        Ok(()) = async { left_out.await.inspect_err(|error| tracing::warn!("{error}")) } => {
            info!("this node gets no toolkit, by its label {key}");
        }
    }
    waiter.done();
    Ok(())
}
