//! NVRTC, loaded at run time. A copy that the process already has, such as PyTorch's, comes first.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use libloading::Library;

use crate::{Architecture, Error};

/// Contraction into FMAs would change bits. `--minimal` leaves out headers that take most of the time.
pub const OPTIONS: [&CStr; 3] = [c"--fmad=false", c"--minimal", c"--std=c++17"];
const NAMES: [&str; 3] = ["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"];

type Program = *mut c_void;
type Size = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type Fetch = unsafe extern "C" fn(Program, *mut u8) -> c_int;

pub struct Nvrtc {
    pub version: [c_int; 2],
    create: unsafe extern "C" fn(
        *mut Program,
        *const c_char,
        *const c_char,
        c_int,
        *const c_void,
        *const c_void,
    ) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, *const *const c_char) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    log: (Size, Fetch),
    cubin: (Size, Fetch),
    _library: Library,
}

pub fn get() -> Result<&'static Nvrtc, Error> {
    static NVRTC: LazyLock<Result<Nvrtc, Error>> = LazyLock::new(|| {
        load().map_err(|cause| Error::Library { library: "NVRTC", cause: cause.to_string() })
    });
    NVRTC.as_ref().map_err(Error::clone)
}

#[cfg(unix)]
fn already_loaded(name: &str) -> Option<Library> {
    // SAFETY: with `RTLD_NOLOAD` no initialiser runs.
    unsafe {
        libloading::os::unix::Library::open(Some(name), libc::RTLD_LAZY | libc::RTLD_NOLOAD)
            .ok()
            .map(Library::from)
    }
}

#[cfg(not(unix))]
fn already_loaded(_: &str) -> Option<Library> {
    None
}

fn load() -> Result<Nvrtc, libloading::Error> {
    // SAFETY: NVRTC's initialisers ask nothing of the caller, the signatures are those of nvrtc.h,
    // and the library lives as long as the pointers into it.
    unsafe {
        let found = NAMES
            .into_iter()
            .find_map(already_loaded)
            .or_else(|| NAMES.into_iter().find_map(|name| Library::new(name).ok()));
        let library = found.map_or_else(|| Library::new(NAMES[0]), Ok)?;
        let (mut major, mut minor) = (0, 0);
        library.get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("nvrtcVersion")?(
            &mut major, &mut minor,
        );
        Ok(Nvrtc {
            version: [major, minor],
            create: *library.get("nvrtcCreateProgram")?,
            compile: *library.get("nvrtcCompileProgram")?,
            destroy: *library.get("nvrtcDestroyProgram")?,
            log: (*library.get("nvrtcGetProgramLogSize")?, *library.get("nvrtcGetProgramLog")?),
            cubin: (*library.get("nvrtcGetCUBINSize")?, *library.get("nvrtcGetCUBIN")?),
            _library: library,
        })
    }
}

impl Nvrtc {
    /// Compiles all the way to machine code, since PTX may hold instructions that the device lacks.
    pub fn cubin(&self, source: &str, architecture: Architecture) -> Result<Vec<u8>, Error> {
        let text =
            |text: &str| CString::new(text).map_err(|cause| Error::Compile(cause.to_string()));
        let (source, target) =
            (text(source)?, text(&format!("--gpu-architecture=sm_{}", architecture.0))?);
        let options: Vec<*const c_char> =
            OPTIONS.iter().map(|option| option.as_ptr()).chain([target.as_ptr()]).collect();
        // SAFETY: the strings outlive the calls, each buffer has the size that NVRTC asked for,
        // and the program is used by this thread alone until it is destroyed.
        unsafe {
            let mut program = null_mut();
            if (self.create)(&mut program, source.as_ptr(), c"qfuse.cu".as_ptr(), 0, null(), null())
                != 0
            {
                return Err(Error::Compile("it can't create a program".into()));
            }
            let compiled = (self.compile)(program, options.len() as c_int, options.as_ptr()) == 0;
            let (size_of, fetch) = if compiled { self.cubin } else { self.log };
            let mut size = 0;
            size_of(program, &mut size);
            let mut bytes = vec![0; size];
            let fetched = size > 0 && fetch(program, bytes.as_mut_ptr()) == 0;
            (self.destroy)(&mut program);
            if compiled && fetched {
                Ok(bytes)
            } else {
                Err(Error::Compile(String::from_utf8_lossy(&bytes).trim_end_matches('\0').into()))
            }
        }
    }
}
