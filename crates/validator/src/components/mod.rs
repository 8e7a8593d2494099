//! What each container of ours does.

mod driver;
mod fault;
mod metrics;
mod mig;
mod remedy;
mod report;
mod sandbox;
mod watch;

use std::fs;
use std::path::{Path, PathBuf};

use futures::StreamExt;
use gpu_driver_api::keys::deploy::DEVICE_PLUGIN;
use tracing::info;

pub(crate) use self::driver::check_sidecars;
use crate::ready::{Record, Step, Validations};
use crate::settings::VALIDATIONS;
use crate::settings::variable;
use crate::wake::Waiter;
use crate::{Component, Connect, Error, Settings, cluster, gpu, install, toolkit};

/// Runs one component to its end. `watch`, `idle` and `metrics` end only with an error.
pub async fn run(settings: &Settings, connect: Connect<'_>) -> Result<(), Error> {
    let validations = Validations(&settings.output_dir);
    let against_bus = settings.component != Component::Claim && !settings.disable_gpu_count_check;
    let check_gpus = gpu::check(against_bus, settings.with_workload);
    if let Some(launcher) = &settings.launcher_dir {
        install::copy_launcher(launcher)?;
    }
    if ![Component::Gpu, Component::Idle, Component::Launcher].contains(&settings.component) {
        prepare(settings)?;
    }
    match settings.component {
        Component::Gpu => check_gpus.await.map(drop),
        Component::Driver => driver::validate(settings, connect).await,
        Component::NvidiaFs => driver::validate_module(settings, driver::NVIDIA_FS).await,
        Component::Gdrcopy => driver::validate_module(settings, driver::GDRCOPY).await,
        Component::NvidiaPeermem => driver::validate_module(settings, driver::PEERMEM).await,
        Component::Toolkit => {
            conclude(validations, Step::Toolkit, async { gpu::reach_driver().await.map(|()| true) }).await
        }
        Component::Cuda => {
            conclude(validations, Step::Cuda, mig::between_partitionings(settings, connect, check_gpus)).await
        }
        Component::Claim => conclude(validations, Step::Cuda, check_gpus).await,
        Component::Plugin => tokio::select! {
            result = conclude(validations, Step::Plugin, await_devices(settings, connect)) => result,
            // The plugin waits for a new validation then, which the main container brings about.
            () = watch::until_replaced(validations) => Ok(()),
        },
        Component::Wait => {
            Waiter::on(validations.0).until(async || validations.check(Step::Toolkit)).await;
            info!("toolkit-ready holds");
            Ok(())
        }
        Component::Watch => watch::keep_checking(settings, connect).await,
        Component::Metrics => metrics::serve(settings, connect).await,
        Component::CcManager => sandbox::await_cc_manager(settings, connect).await,
        Component::VfioPci | Component::VgpuManager | Component::VgpuDevices => {
            sandbox::check(settings, connect).await
        }
        Component::Idle => std::future::pending().await,
        Component::Launcher => Ok(()),
        Component::Reset => remedy::reset(settings).await,
        Component::Reboot => remedy::reboot(settings).await,
    }
}

fn prepare(settings: &Settings) -> Result<(), Error> {
    let directory = &settings.output_dir;
    fs::create_dir_all(directory).map_err(|cause| Error::file("create", directory, cause))?;
    if settings.cleanup_all {
        Step::ALL.into_iter().try_for_each(|step| Validations(directory).withdraw(step))?;
    }
    Ok(())
}

/// Writes or withdraws a step's file. The check says whether the node has devices to offer.
async fn conclude(
    validations: Validations<'_>,
    step: Step,
    check: impl Future<Output = Result<bool, Error>>,
) -> Result<(), Error> {
    // All steps vouch for one driver. If another was loaded between two, the main container finds that out.
    let previous = step.previous().and_then(|previous| validations.record(previous));
    let driver = previous.map_or_else(|| validations.driver_now(), |record| record.driver);
    match check.await {
        Ok(has_devices) => {
            validations.publish(step, &Record { nothing_to_offer: !has_devices, ..Record::of(driver) })
        }
        Err(error) => validations.withdraw(step).and(Err(error)),
    }
}

async fn await_devices(settings: &Settings, connect: Connect<'_>) -> Result<bool, Error> {
    if Validations(&settings.output_dir).record(Step::Cuda).is_some_and(|record| record.nothing_to_offer) {
        info!("every GPU is in MIG mode without an instance, so the device plugin has nothing to offer");
        return Ok(false);
    }
    let (mut nodes, mut waiter) =
        (cluster::follow_node(settings, connect)?, Waiter::on(&settings.output_dir));
    while let Some(node) = nodes.next().await {
        match node.map(|node| (node.allocatable(), node.label(DEVICE_PLUGIN) == Some("false"))) {
            Ok((..=0, true)) => {
                info!("this node gets no device plugin, by its label {DEVICE_PLUGIN}");
                return Ok(false);
            }
            Ok((..=0, false)) => {
                waiter.explain(&"the node has no allocatable GPU; look at its device plugin")
            }
            Ok((count, _)) => {
                waiter.done();
                info!("the node has {count} allocatable device(s)");
                return Ok(true);
            }
            Err(error) => waiter.explain(&error),
        }
    }
    Err(Error::Cluster("the watch of the node ended".into()))
}

/// A question of the kubelet's.
#[derive(Clone, Copy, Debug, Eq, PartialEq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Probe {
    /// Is the validated driver still there?
    Validator,
    /// Has the toolkit set the runtime up?
    Toolkit,
    /// Can the toolkit go on without a restart?
    ToolkitAlive,
}

/// Answers a probe, from the variables and mounts of the container that it runs in.
pub fn probe(probe: Probe) -> Result<(), Error> {
    let usual = Validations(Path::new(VALIDATIONS));
    match probe {
        Probe::Toolkit => toolkit::check_set_up(usual),
        Probe::ToolkitAlive => toolkit::check_alive(usual),
        Probe::Validator => {
            let path = |name, default: &str| PathBuf::from(variable(name).unwrap_or_else(|| default.into()));
            let driver_mount = path("DRIVER_INSTALL_DIR_CTR_PATH", crate::settings::DRIVER_INSTALL_DIR);
            watch::health(Validations(&path("OUTPUT_DIR", VALIDATIONS)), &driver_mount).map_err(Error::driver)
        }
    }
}
