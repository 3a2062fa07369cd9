//! The few calls of the CUDA driver that loading and launching take.
//!
//! Kernels live in each device's primary context, which PyTorch and the CUDA runtime also use.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};
use std::sync::{LazyLock, Mutex, PoisonError};

use libloading::Library;

use crate::Error;
use crate::nvrtc::{self, Nvrtc};

/// The name of the function in every module.
pub const ENTRY: &CStr = c"qfuse_kernel";

/// The statuses for an invalid image, no binary for this GPU, and a newer toolchain's code.
const UNREADABLE: [c_int; 3] = [200, 209, 222];

/// A driver object. It is a pointer that only the driver follows, from any thread.
type Handle = usize;

#[derive(Clone, Copy)]
pub struct Function(Handle);

/// The first driver whose stream capture takes overlapping launches, which is CUDA 12.3's.
const CAPTURES_OVERLAP: c_int = 12030;
/// `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION`.
const OVERLAP: c_uint = 6;

/// How a kernel is launched.
#[derive(Clone, Copy)]
pub struct Shape {
    pub grid: [u32; 3],
    pub threads: u32,
    /// Whether its code waits for the kernel before it, and so may start while that one runs.
    pub waits: bool,
}

/// `CUlaunchAttribute`, whose value is a union of 64 bytes.
#[repr(C)]
struct Attribute {
    id: c_uint,
    value: [u64; 8],
}

/// `CUlaunchConfig`.
#[repr(C)]
struct Configuration {
    grid: [c_uint; 3],
    block: [c_uint; 3],
    shared_bytes: c_uint,
    stream: Handle,
    attributes: *const Attribute,
    attribute_count: c_uint,
}

type Launch =
    unsafe extern "C" fn(&Configuration, Handle, *mut *mut c_void, *mut *mut c_void) -> c_int;

struct Driver {
    describe: unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int,
    init: unsafe extern "C" fn(c_uint) -> c_int,
    device: unsafe extern "C" fn(*mut c_int, c_int) -> c_int,
    retain: unsafe extern "C" fn(*mut Handle, c_int) -> c_int,
    current: unsafe extern "C" fn(*mut Handle) -> c_int,
    push: unsafe extern "C" fn(Handle) -> c_int,
    pop: unsafe extern "C" fn(*mut Handle) -> c_int,
    load: unsafe extern "C" fn(*mut Handle, *const u8) -> c_int,
    function: unsafe extern "C" fn(*mut Handle, Handle, *const c_char) -> c_int,
    launch: Launch,
    version: c_int,
    /// Each device that has been used, with its primary context.
    contexts: Mutex<Vec<(i32, Handle)>>,
    _library: Library,
}

fn load() -> Result<Driver, libloading::Error> {
    // SAFETY: the driver's initialisers ask nothing of the caller, the signatures are those of
    // cuda.h, and the library lives as long as the pointers into it.
    unsafe {
        let library = Library::new("libcuda.so.1")?;
        let mut version = 0;
        library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("cuDriverGetVersion")?(
            &mut version,
        );
        Ok(Driver {
            describe: *library.get("cuGetErrorString")?,
            init: *library.get("cuInit")?,
            device: *library.get("cuDeviceGet")?,
            retain: *library.get("cuDevicePrimaryCtxRetain")?,
            current: *library.get("cuCtxGetCurrent")?,
            push: *library.get("cuCtxPushCurrent_v2")?,
            pop: *library.get("cuCtxPopCurrent_v2")?,
            load: *library.get("cuModuleLoadData")?,
            function: *library.get("cuModuleGetFunction")?,
            launch: *library.get("cuLaunchKernelEx")?,
            version,
            contexts: Mutex::default(),
            _library: library,
        })
    }
}

impl Driver {
    fn check(&self, call: &'static str, status: c_int) -> Result<(), Error> {
        if status == 0 {
            return Ok(());
        }
        let mut text = null();
        // SAFETY: the driver sets `text` to a static C string, or leaves it null.
        let cause = unsafe {
            (self.describe)(status, &mut text);
            if text.is_null() {
                format!("error {status}")
            } else {
                CStr::from_ptr(text).to_string_lossy().into()
            }
        };
        Err(Error::Driver { call, cause })
    }

    fn primary_context(&self, ordinal: i32) -> Result<Handle, Error> {
        let mut contexts = self.contexts.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = contexts.iter().find(|known| known.0 == ordinal) {
            return Ok(known.1);
        }
        let (mut device, mut context) = (0, 0);
        // SAFETY: each call writes one local.
        unsafe {
            self.check("cuInit", (self.init)(0))?;
            self.check("cuDeviceGet", (self.device)(&mut device, ordinal))?;
            self.check("cuDevicePrimaryCtxRetain", (self.retain)(&mut context, device))?;
        }
        contexts.push((ordinal, context));
        Ok(context)
    }
}

/// While this lives, a device's primary context is current on this thread.
pub struct Context {
    driver: &'static Driver,
    pub device: i32,
    pushed: bool,
}

pub fn enter(device: i32) -> Result<Context, Error> {
    static DRIVER: LazyLock<Result<Driver, Error>> = LazyLock::new(|| {
        load().map_err(|cause| Error::Library {
            library: "the CUDA driver",
            cause: cause.to_string(),
        })
    });
    let driver = DRIVER.as_ref().map_err(Error::clone)?;
    let (wanted, mut current) = (driver.primary_context(device)?, 0);
    // SAFETY: the first call writes a local, and the second takes a context that is retained for good.
    unsafe {
        driver.check("cuCtxGetCurrent", (driver.current)(&mut current))?;
        if current != wanted {
            driver.check("cuCtxPushCurrent", (driver.push)(wanted))?;
        }
    }
    Ok(Context { driver, device, pushed: current != wanted })
}

impl Context {
    /// Loads a cubin that NVRTC made. It stays loaded, since a stream or a graph may yet run it.
    pub fn load(&self, cubin: &[u8]) -> Result<Function, Error> {
        let (mut module, mut function) = (0, 0);
        // SAFETY: the image is whole, as the cache has checked, and each call writes one local.
        unsafe {
            let status = (self.driver.load)(&mut module, cubin.as_ptr());
            self.driver.check("cuModuleLoadData", status).map_err(|cause| match nvrtc::get() {
                Ok(&Nvrtc { version: [major, minor], .. }) if UNREADABLE.contains(&status) => {
                    Error::Load { cause: cause.to_string(), nvrtc: format!("{major}.{minor}") }
                }
                _ => cause,
            })?;
            self.driver.check(
                "cuModuleGetFunction",
                (self.driver.function)(&mut function, module, ENTRY.as_ptr()),
            )?;
        }
        Ok(Function(function))
    }

    /// # Safety
    /// The function was loaded on this device, and may be run with these parameters.
    pub unsafe fn launch(
        &self,
        function: Function,
        shape: Shape,
        stream: usize,
        parameters: &mut [*mut c_void],
    ) -> Result<(), Error> {
        let overlap = Attribute { id: OVERLAP, value: [1, 0, 0, 0, 0, 0, 0, 0] };
        let configuration = Configuration {
            grid: shape.grid,
            block: [shape.threads, 1, 1],
            shared_bytes: 0,
            stream,
            attributes: &overlap,
            attribute_count: (shape.waits && self.driver.version >= CAPTURES_OVERLAP).into(),
        };
        // SAFETY: the caller vouches for the function and its parameters, which the driver copies.
        let status = unsafe {
            (self.driver.launch)(&configuration, function.0, parameters.as_mut_ptr(), null_mut())
        };
        self.driver.check("cuLaunchKernelEx", status)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: this undoes the push in `enter`, and writes a local.
            unsafe { (self.driver.pop)(&mut 0) };
        }
    }
}
