//! Runs a job on several threads: the process's OpenMP team if it has one, and rayon's otherwise.
//!
//! PyTorch's OpenMP workers spin between its ops, so a second pool would fight them for cores.

use std::any::Any;
use std::ffi::{c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, OnceLock};

type GompParallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

struct Pool {
    openmp: Option<GompParallel>,
    /// The process whose threads these are. A forked child has none of them, and would wait forever.
    process: u32,
}

fn pool() -> &'static Pool {
    static POOL: OnceLock<Pool> = OnceLock::new();
    POOL.get_or_init(|| Pool { openmp: find_openmp(), process: std::process::id() })
}

#[cfg(target_os = "linux")]
fn find_openmp() -> Option<GompParallel> {
    // SAFETY: the names are C strings, `RTLD_NOLOAD` runs no initialiser, and this is the
    // signature that every OpenMP runtime gives `GOMP_parallel`.
    unsafe {
        let loaded = libc::dlopen(c"libgomp.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let mut places = [libc::RTLD_DEFAULT, loaded].into_iter();
        let symbol = places.find_map(|place| {
            std::ptr::NonNull::new(libc::dlsym(place, c"GOMP_parallel".as_ptr()))
        })?;
        Some(std::mem::transmute::<*mut c_void, GompParallel>(symbol.as_ptr()))
    }
}

#[cfg(not(target_os = "linux"))]
fn find_openmp() -> Option<GompParallel> {
    None
}

struct Shared<'a> {
    job: &'a (dyn Fn() + Sync),
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

extern "C" fn enter(shared: *mut c_void) {
    // SAFETY: `run` passes a `Shared` that outlives the parallel region.
    let shared = unsafe { &*shared.cast::<Shared>() };
    if let (Err(payload), Ok(mut slot)) =
        (catch_unwind(AssertUnwindSafe(shared.job)), shared.panic.lock())
    {
        *slot = Some(payload);
    }
}

/// Calls `job` on at least one thread and at most `threads`, and waits for them.
pub fn run(threads: usize, job: &(dyn Fn() + Sync)) {
    let pool = pool();
    let job = &|| {
        crate::keeping_subnormals(job);
        // Stores that pass the cache by aren't ordered with the one that says a thread is done.
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 processor has SSE.
        unsafe {
            std::arch::x86_64::_mm_sfence()
        };
    };
    if threads <= 1 || pool.process != std::process::id() {
        return job();
    }
    let Some(parallel) = pool.openmp else {
        return rayon::in_place_scope(|scope| {
            (1..threads).for_each(|_| scope.spawn(|_| job()));
            job();
        });
    };
    let shared = Shared { job, panic: Mutex::new(None) };
    // SAFETY: `enter` doesn't unwind, and the call returns only after every thread has left it.
    unsafe { parallel(enter, (&raw const shared).cast_mut().cast(), threads as c_uint, 0) };
    if let Ok(Some(payload)) = shared.panic.into_inner() {
        resume_unwind(payload);
    }
}
