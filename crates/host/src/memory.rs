//! A node's operating system, in memory.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use async_trait::async_trait;

use crate::{Error, Holder, Host, HostDriver, Module, Modules, MountCheck, PciDevice};

/// Something that was done to a [`MemoryHost`] through the [`Host`] trait, and had an effect.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Change {
    /// The ready markers were removed.
    MarkersRemoved,
    /// This module was unloaded.
    Unloaded(String),
    /// The driver root was unmounted.
    Unmounted,
    /// The device at this address was released.
    Unbound(String),
}

/// A [`Host`] that keeps the kernel's rules in memory. Clones share one node.
#[derive(Clone, Debug, Default)]
pub struct MemoryHost(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    host_driver: HostDriver,
    /// Each module, with the one that it depends on.
    modules: Vec<(String, Option<String>)>,
    /// Each module that holds a reference which the kernel does not list, with the one that it holds.
    pins: Vec<(String, String)>,
    holders: Vec<Holder>,
    digest: Option<String>,
    mounted: bool,
    ready_markers: bool,
    devices: Vec<PciDevice>,
    mofed_ready: bool,
    changes: Vec<Change>,
}

impl MemoryHost {
    /// A freshly booted node without a driver.
    pub fn new() -> Self {
        Self::default()
    }

    /// Does what a driver container does: loads the modules, stores its digest and mounts its root.
    pub fn load_driver(&self, digest: &str) {
        self.load_module("nvidia", None);
        self.load_module("nvidia_uvm", Some("nvidia"));
        self.load_module("nvidia_modeset", Some("nvidia"));
        let mut state = self.state();
        state.digest = Some(digest.to_owned());
        state.mounted = true;
        state.ready_markers = true;
    }

    /// Loads one module, unless it is loaded.
    pub fn load_module(&self, name: &str, depends_on: Option<&str>) {
        let mut state = self.state();
        if state.modules.iter().all(|(loaded, _)| loaded != name) {
            state.modules.push((name.to_owned(), depends_on.map(str::to_owned)));
        }
    }

    /// Lets the module `by` hold a reference on `module` for as long as it is loaded, as `symbol_get` does.
    pub fn pin(&self, module: &str, by: &str) {
        self.state().pins.push((by.to_owned(), module.to_owned()));
    }

    /// Lets a process hold a device: `/dev/nvidia-uvm` pins `nvidia_uvm`, and any other pins `nvidia`.
    pub fn open(&self, holder: Holder) {
        self.state().holders.push(holder);
    }

    /// Ends the processes that match.
    pub fn close(&self, matches: impl Fn(&Holder) -> bool) {
        self.state().holders.retain(|holder| !matches(holder));
    }

    /// Sets what the node's own `nvidia-smi` says.
    pub fn set_host_driver(&self, driver: HostDriver) {
        self.state().host_driver = driver;
    }

    /// Plugs a device in.
    pub fn add_device(&self, device: PciDevice) {
        self.state().devices.push(device);
    }

    /// Does what the MOFED container does once its driver is loaded.
    pub fn announce_mofed(&self) {
        self.state().mofed_ready = true;
    }

    /// Forgets modules, processes and everything under `/run`.
    pub fn reboot(&self) {
        let mut state = self.state();
        let old = std::mem::take(&mut *state);
        *state = State { host_driver: old.host_driver, devices: old.devices, ..State::default() };
    }

    /// What was done since the last boot, oldest first.
    pub fn changes(&self) -> Vec<Change> {
        self.state().changes.clone()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn module(&self, name: &str) -> Module {
        let dependents = self.modules.iter().filter(|(_, needs)| needs.as_deref() == Some(name));
        let dependents: Vec<_> = dependents.map(|(dependent, _)| dependent.clone()).collect();
        let pinned =
            |holder: &Holder| if holder.device == "/dev/nvidia-uvm" { "nvidia_uvm" } else { "nvidia" };
        let users = self.holders.iter().filter(|holder| pinned(holder) == name).count()
            + self.pins.iter().filter(|(_, pinned)| pinned == name).count();
        Module {
            name: name.to_owned(),
            references: (dependents.len() + users) as i64,
            dependents,
            live: true,
        }
    }
}

#[async_trait]
impl Host for MemoryHost {
    async fn host_driver(&self) -> HostDriver {
        self.state().host_driver.clone()
    }

    fn modules(&self) -> Result<Modules, Error> {
        let state = self.state();
        Ok(Modules(state.modules.iter().map(|(name, _)| state.module(name)).collect()))
    }

    fn holders(&self) -> Vec<Holder> {
        self.state().holders.clone()
    }

    fn sees_all_processes(&self) -> bool {
        true
    }

    fn loaded_digest(&self) -> Result<Option<String>, Error> {
        Ok(self.state().digest.clone())
    }

    fn forget_digest(&self) -> Result<(), Error> {
        self.state().digest = Some(String::new());
        Ok(())
    }

    fn has_run_driver_container(&self) -> bool {
        self.state().digest.is_some()
    }

    fn remove_ready_markers(&self) -> Result<(), Error> {
        let mut state = self.state();
        if std::mem::take(&mut state.ready_markers) {
            state.changes.push(Change::MarkersRemoved);
        }
        Ok(())
    }

    async fn unload(&self, module: &str) -> Result<(), Error> {
        let mut state = self.state();
        let Some(index) = state.modules.iter().position(|(name, _)| name == module) else { return Ok(()) };
        if state.module(module).references > 0 {
            return Err(Error::ModuleBusy(module.to_owned()));
        }
        state.modules.remove(index);
        state.pins.retain(|(by, _)| by != module);
        state.changes.push(Change::Unloaded(module.to_owned()));
        Ok(())
    }

    fn unmount_driver_root(&self) -> Result<(), Error> {
        let mut state = self.state();
        if std::mem::take(&mut state.mounted) {
            state.changes.push(Change::Unmounted);
        }
        Ok(())
    }

    fn remove_pid_file(&self) -> Result<(), Error> {
        Ok(())
    }

    fn pci_devices(&self) -> Result<Vec<PciDevice>, Error> {
        Ok(self.state().devices.clone())
    }

    async fn unbind(&self, address: &str) -> Result<(), Error> {
        let mut state = self.state();
        if let Some(device) = state.devices.iter_mut().find(|device| device.address == address) {
            device.driver = None;
            device.driver_override = None;
            state.changes.push(Change::Unbound(address.to_owned()));
        }
        Ok(())
    }

    fn mofed_container_ready(&self) -> bool {
        self.state().mofed_ready
    }

    fn check_mounts(&self) -> Vec<MountCheck> {
        Vec::new()
    }
}
