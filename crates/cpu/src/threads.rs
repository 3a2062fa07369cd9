//! Runs a job on several threads: the process's OpenMP team if it has one, and rayon's otherwise.
//!
//! PyTorch's OpenMP workers spin between its ops, so a second pool would fight them for cores.
//! A forked child may have inherited either pool without its threads, and so starts one of its own.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CStr, c_int, c_uint, c_void};
use std::mem::transmute;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex};

use rayon::{Scope, ThreadPool, ThreadPoolBuilder};

type Symbol = NonNull<c_void>;
type Job<'a> = &'a (dyn Fn() + Sync);
type GompParallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

static OPENMP: LazyLock<Option<GompParallel>> = LazyLock::new(|| {
    // SAFETY: this is the signature that every OpenMP runtime gives the function.
    in_openmp(c"GOMP_parallel").map(|symbol| unsafe { transmute::<Symbol, GompParallel>(symbol) })
});

fn in_openmp(name: &CStr) -> Option<Symbol> {
    crate::library::symbol(c"libgomp.so.1", name)
}

/// Sets how deeply OpenMP regions may nest and still have a team, and gives the old limit. At 0
/// every region runs on its caller alone, however many threads it asks for.
pub fn swap_parallel_levels(levels: u8) -> u8 {
    let names = [c"omp_get_max_active_levels", c"omp_set_max_active_levels"];
    let [Some(get), Some(set)] = names.map(in_openmp) else { return 0 };
    // SAFETY: the standard gives them these signatures, and takes any limit that isn't negative.
    unsafe {
        let old = transmute::<Symbol, unsafe extern "C" fn() -> c_int>(get)();
        transmute::<Symbol, unsafe extern "C" fn(c_int)>(set)(levels.into());
        old.try_into().unwrap_or(u8::MAX)
    }
}

struct Shared<'a> {
    job: Job<'a>,
    /// How many threads are to run the job, and how many have come for it.
    wanted: usize,
    arrived: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

extern "C" fn enter(shared: *mut c_void) {
    // SAFETY: `on_openmp` passes a `Shared` that outlives the parallel region.
    let shared = unsafe { &*shared.cast::<Shared>() };
    if shared.arrived.fetch_add(1, Ordering::Relaxed) >= shared.wanted {
        return;
    }
    if let (Err(payload), Ok(mut slot)) =
        (catch_unwind(AssertUnwindSafe(shared.job)), shared.panic.lock())
    {
        *slot = Some(payload);
    }
}

/// libgomp ends the workers that a region leaves out, and the next full one has to start them
/// again. So every region has the whole team, and the surplus threads return at once.
fn on_openmp(parallel: GompParallel, team: usize, wanted: usize, job: Job) {
    let shared = Shared { job, wanted, arrived: AtomicUsize::new(0), panic: Mutex::new(None) };
    // SAFETY: `enter` doesn't unwind, and the call returns only after every thread has left it.
    unsafe { parallel(enter, (&raw const shared).cast_mut().cast(), team as c_uint, 0) };
    if let Ok(Some(payload)) = shared.panic.into_inner() {
        resume_unwind(payload);
    }
}

fn in_scope<'a>(scope: &Scope<'a>, wanted: usize, job: Job<'a>) {
    (1..wanted).for_each(|_| scope.spawn(move |_| job()));
    job();
}

/// Each calling thread has its own pool, as in OpenMP, so there is no lock to inherit.
fn on_own_pool(team: usize, wanted: usize, job: Job) {
    thread_local!(static POOL: RefCell<Option<(u32, ThreadPool)>> = const { RefCell::new(None) });
    POOL.with_borrow_mut(|pool| {
        let process = std::process::id();
        // Dropping another process's pool would signal threads that aren't here.
        std::mem::forget(pool.take_if(|(owner, _)| *owner != process));
        if pool.as_ref().is_none_or(|(_, pool)| pool.current_num_threads() < team - 1) {
            let built = ThreadPoolBuilder::new().num_threads(team - 1).build();
            *pool = built.ok().map(|built| (process, built));
        }
        match pool {
            Some((_, pool)) => pool.in_place_scope(|scope| in_scope(scope, wanted, job)),
            None => job(),
        }
    });
}

/// Calls `job` on at least one thread and at most `wanted`, of a team of `team`, and waits for them.
pub fn run(team: usize, wanted: usize, job: Job) {
    debug_assert!(wanted <= team.max(1));
    let job = &|| {
        crate::keeping_subnormals(job);
        // Stores that pass the cache by aren't ordered with the one that says a thread is done.
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 processor has SSE.
        unsafe {
            std::arch::x86_64::_mm_sfence()
        };
    };
    if wanted <= 1 {
        job();
    } else if crate::is_forked() {
        on_own_pool(team, wanted, job);
    } else if let Some(parallel) = *OPENMP {
        on_openmp(parallel, team, wanted, job);
    } else {
        rayon::in_place_scope(|scope| in_scope(scope, wanted, job));
    }
}
