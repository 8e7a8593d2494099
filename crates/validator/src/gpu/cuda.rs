//! Running our kernel through CUDA's driver interface.

#![expect(unsafe_code, reason = "loading a library and launching a kernel are unsafe in any binding")]

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::result::{self, DriverError, ctx, device, module, primary_ctx};
use cudarc::driver::sys::{self, CUresult};
use libloading::Library;
use tracing::info;

use super::libraries::{locate, not_injected};
use super::nvml;
use crate::rules::gpus::{check_kernel_output, kernel_input};

const PTX: &str = concat!(include_str!("scramble.ptx"), "\0");
const THREADS: u32 = 256;

/// libcuda loads these by name to compile PTX. Once loaded, they are found wherever they are.
const COMPILER: [&str; 2] = ["libnvidia-gpucomp", "libnvidia-ptxjitcompiler"];

/// Everything that a run calls. cudarc panics on a symbol that is missing, so they are looked up first.
const SYMBOLS: [&str; 17] = [
    "cuCtxSetCurrent",
    "cuCtxSynchronize",
    "cuDeviceGet",
    "cuDeviceGetCount",
    "cuDevicePrimaryCtxRelease_v2",
    "cuDevicePrimaryCtxRetain",
    "cuGetErrorName",
    "cuGetErrorString",
    "cuInit",
    "cuLaunchKernel",
    "cuMemAlloc_v2",
    "cuMemFree_v2",
    "cuMemcpyDtoH_v2",
    "cuMemcpyHtoD_v2",
    "cuModuleGetFunction",
    "cuModuleLoadData",
    "cuModuleUnload",
];

/// Only a GPU that refuses needs it.
const UUID_SYMBOL: &str = "cuDeviceGetUuid_v2";

/// CUDA, loaded and started.
pub(super) struct Cuda {
    devices: i32,
}

impl Cuda {
    pub(super) fn open() -> Result<Self, String> {
        load()?;
        match result::init().and_then(|()| device::get_count()) {
            Ok(devices) => Ok(Self { devices }),
            Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => Ok(Self { devices: 0 }),
            Err(error) => Err(format!("CUDA does not start: {}", describe(error))),
        }
    }

    pub(super) fn devices(&self) -> usize {
        self.devices.try_into().unwrap_or_default()
    }

    pub(super) fn run_on_each(&self) -> Result<(), String> {
        for index in 0..self.devices {
            match run_on(index) {
                Ok(output) => {
                    check_kernel_output(&output).map_err(|wrong| format!("on GPU {index} {wrong}"))?;
                    info!("GPU {index} computed {} values correctly", output.len());
                }
                Err(error) if may_be_busy(error) => {
                    let excuse = uuid(index).and_then(nvml::usage).and_then(|usage| usage.excuse());
                    let failed = |why| {
                        format!("the kernel does not run on GPU {index}: {}, and {why}", describe(error))
                    };
                    info!("GPU {index} is left alone: {}", excuse.map_err(failed)?);
                }
                Err(error) => {
                    return Err(format!("the kernel does not run on GPU {index}: {}", describe(error)));
                }
            }
        }
        Ok(())
    }
}

fn load() -> Result<(), String> {
    // SAFETY: these are the driver's libraries, which are made to be loaded. None is ever unloaded.
    let keep = |name| unsafe { Library::new(locate(name)) }.map(std::mem::forget);
    for name in COMPILER {
        // Which of them exist depends on the driver's version.
        keep(name).ok();
    }
    keep("libcuda").map_err(|error| not_injected("libcuda", &error))?;
    SYMBOLS.into_iter().try_for_each(require)
}

fn require(symbol: &str) -> Result<(), String> {
    // SAFETY: as in `load`. cudarc asks for libcuda.so.1, and gets the library that is loaded under that name.
    let library = unsafe { sys::is_culib_present().then(|| sys::culib()) };
    let library = library.ok_or("the libcuda in this container is not the driver's libcuda.so.1")?;
    // SAFETY: the address is not used.
    let found = unsafe { library.get::<*const c_void>(symbol.as_bytes()) };
    found.map(drop).map_err(|_| format!("libcuda lacks {symbol}; the driver is too old"))
}

/// What CUDA says when another process has the GPU to itself, or has all of its memory.
fn may_be_busy(error: DriverError) -> bool {
    matches!(
        error.0,
        CUresult::CUDA_ERROR_OUT_OF_MEMORY
            | CUresult::CUDA_ERROR_CONTEXT_ALREADY_IN_USE
            | CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE
    )
}

fn uuid(index: i32) -> Result<[u8; 16], String> {
    require(UUID_SYMBOL)?;
    let uuid = device::get(index).and_then(device::get_uuid);
    let uuid = uuid.map_err(|error| format!("CUDA does not tell its UUID: {}", describe(error)))?;
    Ok(uuid.bytes.map(|byte| u8::from_ne_bytes(byte.to_ne_bytes())))
}

fn describe(error: DriverError) -> String {
    match (error.error_string(), error.error_name()) {
        (Ok(text), Ok(name)) => format!("{} ({})", text.to_string_lossy(), name.to_string_lossy()),
        _ => format!("error {}", error.0 as u32),
    }
}

fn run_on(index: i32) -> Result<Vec<u32>, DriverError> {
    let gpu = device::get(index)?;
    // SAFETY: the context is of a device that CUDA gave, and is released once, after its last use. That
    // also frees whatever a failed run left in it.
    unsafe {
        let context = primary_ctx::retain(gpu)?;
        let output = ctx::set_current(context).and_then(|()| scramble(kernel_input()));
        primary_ctx::release(gpu).ok();
        output
    }
}

fn scramble(mut values: Vec<u32>) -> Result<Vec<u32>, DriverError> {
    let mut count = values.len() as u32;
    // SAFETY: the PTX ends in a zero byte. The arguments have the kernel's types, and the buffer holds `count`
    // values, beyond which the kernel touches nothing. Both are freed after the kernel has ended.
    unsafe {
        let code = module::load_data(PTX.as_ptr().cast())?;
        let kernel = module::get_function(code, c"scramble".into())?;
        let mut buffer = result::malloc_sync(size_of_val(values.as_slice()))?;
        result::memcpy_htod_sync(buffer, &values)?;
        let blocks = count.div_ceil(THREADS);
        let mut arguments = [(&raw mut buffer).cast(), (&raw mut count).cast()];
        result::launch_kernel(kernel, (blocks, 1, 1), (THREADS, 1, 1), 0, ptr::null_mut(), &mut arguments)?;
        ctx::synchronize()?;
        result::memcpy_dtoh_sync(&mut values, buffer)?;
        result::free_sync(buffer)?;
        module::unload(code)?;
    }
    Ok(values)
}
