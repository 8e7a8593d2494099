//! Watching the GPUs for XIDs and for the driver's advice. What is found goes into the file of [`SickGpus`].

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use gpu_driver_api::Remedy;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION;
use nvml_wrapper::{Device, Nvml};
use tracing::{info, warn};

use super::nvml;
use crate::ready::Validations;
use crate::rules::xids;
use crate::sick::{GpuFault, SickGpus};

/// The GPUs are let go within this time.
const WAIT: Duration = Duration::from_millis(500);
/// A new recovery action comes with an XID. This is for a driver that sends none.
const ASK_AGAIN: Duration = Duration::from_secs(30);

struct Gpu<'a> {
    index: u32,
    uuid: String,
    device: Device<'a>,
}

/// Has the GPUs open while `may_watch` holds. A thread of its own, since a broken GPU can block a call for ever.
pub(crate) fn watch(directory: PathBuf, may_watch: Arc<AtomicBool>) -> std::io::Result<()> {
    let run = move || {
        let mut said = String::new();
        loop {
            let may_watch = || may_watch.load(Ordering::Relaxed);
            if !may_watch() {
                std::thread::sleep(WAIT);
                continue;
            }
            let watched = nvml::open().and_then(|nvml| follow(&nvml, Validations(&directory), may_watch));
            if let Some(why) = watched.err().filter(|why| *why != said) {
                warn!("XIDs go unseen: {why}");
                said = why;
            }
            let until = Instant::now() + ASK_AGAIN;
            while may_watch() && Instant::now() < until {
                std::thread::sleep(WAIT);
            }
        }
    };
    std::thread::Builder::new().spawn(run).map(drop)
}

/// Ends too once a GPU needs a reset, which nobody could give it while it is open here.
fn follow(nvml: &Nvml, validations: Validations<'_>, may_watch: impl Fn() -> bool) -> Result<(), String> {
    let failed = |error: NvmlError| format!("NVML: {error}");
    let open = |index| {
        let device = nvml.device_by_index(index).ok()?;
        Some(Gpu { index, uuid: device.uuid().ok()?, device })
    };
    let gpus: Vec<_> = (0..nvml.device_count().map_err(failed)?).filter_map(open).collect();
    let (mut events, xid_errors) = (nvml.create_event_set().map_err(failed)?, EventTypes::CRITICAL_XID_ERROR);
    for gpu in
        gpus.iter().filter(|it| it.device.supported_event_types().is_ok_and(|it| it.contains(xid_errors)))
    {
        events = gpu.device.register_events(xid_errors, events).map_err(|it| failed(it.error))?;
    }
    let mut sick = SickGpus::load(validations);
    info!("watching {} GPU(s) for XIDs", gpus.len());

    let mut next_question = Instant::now();
    while may_watch() {
        let (mut found, before) = (Vec::new(), sick.clone());
        let event = events.wait(WAIT.as_millis() as u32);
        if let Ok(event) = &event
            && let Some(XidError::Value(xid)) = event.event_data
        {
            // A GPU that is lost may not even tell its index.
            let gpu = gpus.iter().find(|gpu| event.device.index().is_ok_and(|index| index == gpu.index));
            let gpu =
                gpu.or_else(|| gpus.iter().find(|gpu| matches!(gpu.device.index(), Err(NvmlError::GpuLost))));
            info!("XID {xid} on GPU {}", gpu.map_or("unknown", |gpu| &gpu.uuid));
            found.extend(gpu.zip(xids::remedy(xid)).map(|(gpu, remedy)| (gpu, remedy, format!("XID {xid}"))));
        }
        if !matches!(event, Err(NvmlError::Timeout)) || next_question <= Instant::now() {
            for gpu in &gpus {
                if let Some((remedy, why)) = gpu.advice() {
                    sick.advised.insert(gpu.uuid.clone());
                    found.push((gpu, remedy, why.into()));
                } else if matches!(gpu.recovery_action(), Ok(0)) {
                    sick.note_no_advice(&gpu.uuid);
                }
            }
            next_question = Instant::now() + ASK_AGAIN;
        }
        for (gpu, remedy, why) in found {
            let cause = format!("GPU {} ({}): {why}", gpu.index, gpu.uuid);
            if sick.note(&gpu.uuid, GpuFault { remedy, cause: cause.clone() }) {
                warn!("{cause}");
            }
        }
        if sick != before {
            sick.store(validations).map_err(|error| error.to_string())?;
        }
        if sick.await_reset() {
            break;
        }
        // With a lost GPU in the set, the wait fails at once.
        if event.is_err_and(|error| !matches!(error, NvmlError::Timeout)) {
            std::thread::sleep(WAIT);
        }
    }
    info!("letting go of the GPUs");
    Ok(())
}

impl Gpu<'_> {
    fn recovery_action(&self) -> Result<u64, NvmlError> {
        let mut values = self.device.field_values_for(&[FieldId(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)])?;
        match values.pop().ok_or(NvmlError::NoData)??.value? {
            SampleValue::U32(action) => Ok(action.into()),
            SampleValue::U64(action) => Ok(action),
            _ => Err(NvmlError::NotSupported),
        }
    }

    fn advice(&self) -> Option<(Remedy, &'static str)> {
        // A driver without the field still tells of a lost GPU, in answer to any question.
        match self.recovery_action().or_else(|_| self.device.memory_info().map(|_| 0)) {
            Ok(action) => xids::recovery(action),
            Err(NvmlError::GpuLost) => Some((Remedy::Reboot, "it has fallen off the bus")),
            Err(NvmlError::ResetRequired) => xids::recovery(1),
            Err(_) => None,
        }
    }
}
