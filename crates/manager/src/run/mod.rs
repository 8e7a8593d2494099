//! One run of `uninstall_driver`: what it does for each [`Outcome`], and the clean-up that ends every run.

mod daemon_sets;
mod kernel;
mod pause;
mod unload;
mod workloads;

use gpu_driver_api::keys::{self, deploy};
use gpu_driver_host::{Host, HostDriver};
use gpu_driver_model::cordon::{self, Holder};
use gpu_driver_model::operands::restore;
use gpu_driver_node::{NodeEditor, NodePods, Start};
use kube::Client;
use tracing::info;

use crate::operands::Operands;
use crate::plan::{DriverOnNode, choose_path};
use crate::{Error, Outcome, Settings};

pub(crate) use self::kernel::find_driver;

/// What driver-manager writes to [`keys::SAFE_LOAD`] to ask the operator for a drain. Driver images write
/// other values there, which it must not remove.
const SLOT_REQUEST: &str = "driver-manager";

/// Prepares the node for a driver container. `stop` ends the run early, as a termination signal does.
///
/// However the run ends, paused labels are restored and the manager's cordon is released, also those of
/// an earlier run that was killed. If that fails, the result is an error. Give it a client whose
/// `default_retry` is off.
pub async fn uninstall_driver(
    client: &Client,
    host: &dyn Host,
    settings: &Settings,
    stop: impl Future<Output = ()>,
) -> Result<Outcome, Error> {
    let mut stop = std::pin::pin!(stop);
    let node = NodeEditor::open(client, &settings.node_name, settings.timeouts.api);
    let node = node.await.map_err(Error::during("read the node"))?;
    let settings = &settings.for_node(node.node());
    let mut run = Run { client, host, settings, node };

    let prepared = unless_stopped(&mut stop, run.prepare()).await;
    let outcome = Error::combine(prepared, run.put_node_back().await)?;

    // The wait for the MOFED network driver has no limit, so it comes after the node has been put back.
    if matches!(outcome, Outcome::NoDriver | Outcome::Uninstalled) {
        unless_stopped(stop, kernel::wait_for_mofed(host, settings)).await?;
    }
    Ok(outcome)
}

async fn unless_stopped<T>(
    stop: impl Future<Output = ()>,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    tokio::select! {
        biased;
        () = stop => Err(Error::Interrupted),
        result = work => result,
    }
}

struct Run<'a> {
    client: &'a Client,
    host: &'a dyn Host,
    settings: &'a Settings,
    node: NodeEditor,
}

impl Run<'_> {
    async fn prepare(&mut self) -> Result<Outcome, Error> {
        let found = find_driver(self.host).await?;
        if self.settings.for_vfio {
            return self.make_way_for_vfio(&found).await;
        }
        let outcome = choose_path(found, self.settings)?;
        info!("{outcome}");
        match outcome {
            Outcome::HostDriver(_) => self.mark_pre_installed().await?,
            Outcome::NoDriver => {
                self.restart_operands_without_driver().await?;
                kernel::remove_driver_root(self.host)?;
                kernel::free_devices(self.host, self.settings).await?;
                // The digest outlives the modules, and the next image may not overwrite it.
                self.host.forget_digest()?;
            }
            Outcome::SameConfiguration => {
                // Operands have the old driver container's files mounted, so they restart even though the
                // modules stay.
                let (node, settings) = (self.node.node(), self.settings);
                self.stop_each([Operands::ordinary(node, settings), Operands::dra_plugin(node, settings)])
                    .await?;
                kernel::remove_driver_root(self.host)?;
            }
            Outcome::Uninstalled => {
                self.unload_driver().await?;
                kernel::remove_driver_root(self.host)?;
                kernel::free_devices(self.host, self.settings).await?;
            }
        }
        Ok(outcome)
    }

    /// Machines may be running, so no GPU is released. The VFIO manager takes each from a driver of the host's.
    async fn make_way_for_vfio(&mut self, found: &DriverOnNode) -> Result<Outcome, Error> {
        let is_containers = found.host_driver == HostDriver::Absent && found.has_run_driver_container;
        if !(found.loaded && is_containers) {
            info!("no driver of a container is loaded");
            return Ok(Outcome::NoDriver);
        }
        self.unload_driver().await?;
        kernel::remove_driver_root(self.host)?;
        Ok(Outcome::Uninstalled)
    }

    /// A driver container unloads idle modules as it stops, and operands then run on with its files. After a
    /// reboot they have started afresh, and only the DRA plugin is restarted.
    async fn restart_operands_without_driver(&mut self) -> Result<(), Error> {
        let (node, settings) = (self.node.node(), self.settings);
        let dra_plugin = Operands::dra_plugin(node, settings);
        if self.host.has_run_driver_container() || self.host.has_validated_driver() {
            let ordinary = Operands::ordinary(node, settings).without_awaiting_claim_holders();
            self.stop_each([ordinary, dra_plugin]).await
        } else {
            self.stop_each([dra_plugin]).await
        }
    }

    /// The label has the operator take this pod off. The boot ID lets the operator look again after a reboot.
    async fn mark_pre_installed(&mut self) -> Result<(), Error> {
        let marked = self.node.edit(|node, patch| {
            patch.label(node, deploy::DRIVER, Some(deploy::PRE_INSTALLED));
            patch.annotate(node, keys::PRE_INSTALLED_BOOT_ID, Some(&node.boot_id));
        });
        marked.await.map(drop).map_err(Error::during("label the node as having its own driver"))
    }

    /// Resumes the operands and releases the cordon. The second is tried even if the first fails.
    async fn put_node_back(&mut self) -> Result<(), Error> {
        let resumed = self.restore_metadata().await;
        let released = self.node.edit(|node, patch| cordon::release(node, Holder::Manager, patch)).await;
        if matches!(released, Ok(true)) {
            let state = if self.node.node().unschedulable {
                "stays cordoned for someone else"
            } else {
                "is schedulable"
            };
            info!("released the cordon; the node {state}");
        }
        Error::combine(resumed, released.map(drop).map_err(Error::during("release the cordon")))
    }

    /// Resumes the operands, and withdraws driver-manager's request for a drain if there is one.
    async fn restore_metadata(&mut self) -> Result<(), Error> {
        let resumed = self.node.edit(|node, patch| {
            restore(node, patch);
            if node.annotations.get(keys::SAFE_LOAD) == Some(SLOT_REQUEST) {
                patch.annotate(node, keys::SAFE_LOAD, None);
            }
        });
        if resumed.await.map_err(Error::during("restore the node's labels"))? {
            info!("restored the node's labels and annotations");
        }
        Ok(())
    }

    async fn watch_pods(&mut self, start: Start) -> Result<NodePods, Error> {
        let pods = NodePods::watch(self.client, &self.settings.node_name, start, self.settings.timeouts.api);
        pods.await.map_err(Error::during("list the node's pods"))
    }
}
