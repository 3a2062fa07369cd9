//! The few calls of the CUDA driver that loading and launching take.
//!
//! Kernels belong to no context, as the CUDA runtime's don't. Each runs in its stream's, which for
//! the default stream is the current one, so it is ordered with PyTorch's in a green context too.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};
use std::sync::{LazyLock, Mutex, PoisonError};

use libloading::Library;

use crate::Error;
use crate::nvrtc::{self, Nvrtc};

/// The name of the function in every cubin.
pub const ENTRY: &CStr = c"qfuse_kernel";

/// The statuses for an invalid image, no binary for this GPU, and a newer toolchain's code.
const UNREADABLE: [c_int; 3] = [200, 209, 222];

/// A driver object. It is a pointer that only the driver follows, from any thread.
type Handle = usize;

/// A `CUkernel`, which the driver loads into a context when it is first launched there.
#[derive(Clone, Copy)]
pub struct Function(Handle);

/// `CU_STREAM_CAPTURE_STATUS_INVALIDATED` and `CU_STREAM_CAPTURE_MODE_THREAD_LOCAL`.
const INVALIDATED: c_int = 2;
const THREAD_LOCAL: c_int = 1;

/// `CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES`, which a launch must raise to have more than
/// this beside what reductions take.
const MOST_SHARED: c_int = 8;
const UNASKED_SHARED: u32 = 32 << 10;

/// The first driver whose stream capture takes overlapping launches, which is CUDA 12.3's.
const CAPTURES_OVERLAP: c_int = 12030;
/// `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION`.
const OVERLAP: c_uint = 6;
/// `CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION`.
const CLUSTER: c_uint = 4;

/// How a kernel is launched.
#[derive(Clone, Copy)]
pub struct Shape {
    pub grid: [u32; 3],
    pub threads: u32,
    /// The blocks in a cluster, which are neighbours along the grid's first dimension.
    pub cluster: u32,
    /// The shared memory that it has besides what it declares.
    pub shared_bytes: u32,
    /// Whether its code waits for the kernel before it, and so may start while that one runs.
    pub waits: bool,
}

/// `CUlaunchAttribute`, whose value is a union of 64 bytes.
#[repr(C, align(8))]
struct Attribute {
    id: c_uint,
    padding: c_uint,
    value: [c_uint; 16],
}

impl Attribute {
    fn new(id: c_uint, words: &[c_uint]) -> Attribute {
        Attribute { id, padding: 0, value: std::array::from_fn(|n| *words.get(n).unwrap_or(&0)) }
    }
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

/// `cuLibraryLoadData`. After the image come two sets of options: keys, values and their number.
type Load = unsafe extern "C" fn(
    *mut Handle,
    *const u8,
    *mut c_int,
    *mut *mut c_void,
    c_uint,
    *mut c_int,
    *mut *mut c_void,
    c_uint,
) -> c_int;

/// A `CUdevice`, and its primary context.
#[derive(Clone, Copy)]
struct Device {
    handle: c_int,
    primary: Handle,
}

struct Driver {
    describe: unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int,
    init: unsafe extern "C" fn(c_uint) -> c_int,
    device: unsafe extern "C" fn(*mut c_int, c_int) -> c_int,
    retain: unsafe extern "C" fn(*mut Handle, c_int) -> c_int,
    current: unsafe extern "C" fn(*mut Handle) -> c_int,
    current_device: unsafe extern "C" fn(*mut c_int) -> c_int,
    push: unsafe extern "C" fn(Handle) -> c_int,
    pop: unsafe extern "C" fn(*mut Handle) -> c_int,
    load: Load,
    function: unsafe extern "C" fn(*mut Handle, Handle, *const c_char) -> c_int,
    launch: Launch,
    set_attribute: unsafe extern "C" fn(c_int, c_int, Handle, c_int) -> c_int,
    capture_status: unsafe extern "C" fn(Handle, *mut c_int) -> c_int,
    begin_capture: unsafe extern "C" fn(Handle, c_int) -> c_int,
    end_capture: unsafe extern "C" fn(Handle, *mut Handle) -> c_int,
    version: c_int,
    /// Each device that has been used, by its ordinal.
    devices: Mutex<Vec<(i32, Device)>>,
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
            current_device: *library.get("cuCtxGetDevice")?,
            push: *library.get("cuCtxPushCurrent_v2")?,
            pop: *library.get("cuCtxPopCurrent_v2")?,
            load: *library.get("cuLibraryLoadData")?,
            function: *library.get("cuLibraryGetKernel")?,
            set_attribute: *library.get("cuKernelSetAttribute")?,
            launch: *library.get("cuLaunchKernelEx")?,
            capture_status: *library.get("cuStreamIsCapturing")?,
            begin_capture: *library.get("cuStreamBeginCapture_v2")?,
            end_capture: *library.get("cuStreamEndCapture")?,
            version,
            devices: Mutex::default(),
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
        let error = Error::Driver { call, cause };
        Err(match UNREADABLE.contains(&status).then(nvrtc::get) {
            Some(Ok(&Nvrtc { version: [major, minor], .. })) => {
                Error::Load { cause: error.to_string(), nvrtc: format!("{major}.{minor}") }
            }
            _ => error,
        })
    }

    fn device(&self, ordinal: i32) -> Result<Device, Error> {
        let mut devices = self.devices.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = devices.iter().find(|known| known.0 == ordinal) {
            return Ok(known.1);
        }
        let (mut handle, mut primary) = (0, 0);
        // SAFETY: each call writes one local.
        unsafe {
            self.check("cuInit", (self.init)(0))?;
            self.check("cuDeviceGet", (self.device)(&mut handle, ordinal))?;
            self.check("cuDevicePrimaryCtxRetain", (self.retain)(&mut primary, handle))?;
        }
        devices.push((ordinal, Device { handle, primary }));
        Ok(Device { handle, primary })
    }

    /// Whether this thread's context is one of the device's.
    fn is_current(&self, device: Device) -> Result<bool, Error> {
        let (mut context, mut owner) = (0, 0);
        // SAFETY: the call writes one local.
        self.check("cuCtxGetCurrent", unsafe { (self.current)(&mut context) })?;
        if context == device.primary || context == 0 {
            return Ok(context == device.primary);
        }
        // SAFETY: as above.
        self.check("cuCtxGetDevice", unsafe { (self.current_device)(&mut owner) })?;
        Ok(owner == device.handle)
    }
}

/// While this lives, a context of a device is current on this thread: the one that already was, or
/// else its primary one.
pub struct Context {
    driver: &'static Driver,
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
    let device = driver.device(device)?;
    let pushed = !driver.is_current(device)?;
    if pushed {
        // SAFETY: the context is retained for good.
        driver.check("cuCtxPushCurrent", unsafe { (driver.push)(device.primary) })?;
    }
    Ok(Context { driver, pushed })
}

impl Context {
    /// Loads a cubin that NVRTC made. It stays loaded, since a stream or a graph may yet run it.
    pub fn load(&self, cubin: &[u8]) -> Result<Function, Error> {
        let (driver, mut library, mut function) = (self.driver, 0, 0);
        let (image, keys, values) = (cubin.as_ptr(), null_mut(), null_mut());
        // SAFETY: the image is whole, as the cache has checked, and the driver copies it. There are
        // no options to read, and each call writes one local.
        unsafe {
            let status = (driver.load)(&mut library, image, keys, values, 0, keys, values, 0);
            driver.check("cuLibraryLoadData", status)?;
            let status = (driver.function)(&mut function, library, ENTRY.as_ptr());
            driver.check("cuLibraryGetKernel", status)?;
        }
        Ok(Function(function))
    }

    /// # Safety
    /// As for [`crate::restart_failed_capture`].
    pub unsafe fn restart_failed_capture(&self, stream: usize) -> Result<bool, Error> {
        let (driver, mut status) = (self.driver, 0);
        // SAFETY: the caller vouches for the stream, and the calls write only locals.
        unsafe {
            driver.check("cuStreamIsCapturing", (driver.capture_status)(stream, &mut status))?;
            if status == INVALIDATED {
                // It ends the capture, gives no graph, and reports the failure that is known.
                (driver.end_capture)(stream, &mut 0);
                driver
                    .check("cuStreamBeginCapture", (driver.begin_capture)(stream, THREAD_LOCAL))?;
            }
        }
        Ok(status == INVALIDATED)
    }

    /// # Safety
    /// The stream is one of this device's, and the function may be run with these parameters.
    pub unsafe fn launch(
        &self,
        function: Function,
        shape: Shape,
        stream: usize,
        parameters: &mut [*mut c_void],
    ) -> Result<(), Error> {
        if shape.shared_bytes > UNASKED_SHARED {
            let mut device = 0;
            // SAFETY: the first call writes one local, and the caller vouches for the function.
            unsafe {
                self.driver.check("cuCtxGetDevice", (self.driver.current_device)(&mut device))?;
                let status = (self.driver.set_attribute)(
                    MOST_SHARED,
                    shape.shared_bytes as c_int,
                    function.0,
                    device,
                );
                self.driver.check("cuKernelSetAttribute", status)?;
            }
        }
        let both = [Attribute::new(CLUSTER, &[shape.cluster, 1, 1]), Attribute::new(OVERLAP, &[1])];
        let overlaps = shape.waits && self.driver.version >= CAPTURES_OVERLAP;
        let attributes = match (shape.cluster > 1, overlaps) {
            (true, true) => &both[..],
            (true, false) => &both[..1],
            (false, true) => &both[1..],
            (false, false) => &[],
        };
        let configuration = Configuration {
            grid: shape.grid,
            block: [shape.threads, 1, 1],
            shared_bytes: shape.shared_bytes,
            stream,
            attributes: attributes.as_ptr(),
            attribute_count: attributes.len() as c_uint,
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
