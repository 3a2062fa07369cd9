//! Keeps a fault of qfuse or the machine from ending a user's program.

use std::panic::{self, AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

pyo3::create_exception!(
    qfuse._native,
    Fault,
    PyRuntimeError,
    "qfuse or the machine is at fault, and not the program, so PyTorch can do the work."
);

/// The attribute that marks an error which came after an input was written.
const IS_LATE: &str = "qfuse_has_written";

/// Marks an error as one after which the call mustn't be run again.
pub fn late(py: Python, error: PyErr) -> PyErr {
    error.value(py).setattr(IS_LATE, true).err().unwrap_or(error)
}

/// Whether an error came after an input was written.
#[pyfunction]
pub fn is_late(error: &Bound<PyAny>) -> bool {
    error.hasattr(IS_LATE).unwrap_or(true)
}

/// Where the latest panic was. It may have been on a worker thread.
static PLACE: Mutex<String> = Mutex::new(String::new());

fn place() -> MutexGuard<'static, String> {
    PLACE.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(feature = "test-hooks")]
pub mod hooks {
    use std::cell::Cell;

    thread_local!(static PLANTED: Cell<bool> = const { Cell::new(false) });
    thread_local!(static PLANTED_LATE: Cell<bool> = const { Cell::new(false) });

    /// Makes this thread's compilations panic, which is how a test sees that a panic is contained.
    #[pyo3::pyfunction]
    pub fn plant_panic(planted: bool) {
        PLANTED.set(planted);
    }

    /// The same for the end of each launch, when its kernels have run.
    #[pyo3::pyfunction]
    pub fn plant_late_panic(planted: bool) {
        PLANTED_LATE.set(planted);
    }

    pub fn panic_if_planted_late() {
        assert!(!PLANTED_LATE.get(), "a planted panic");
    }

    pub fn panic_if_planted() {
        assert!(!PLANTED.get(), "a planted panic");
    }
}

/// A panic becomes a message with its place, and is printed only if `RUST_BACKTRACE` is set.
pub fn quieten_panics() {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        *place() = info.location().map(|place| format!(" at {place}")).unwrap_or_default();
        if std::env::var_os("RUST_BACKTRACE").is_some_and(|setting| setting != "0") {
            print(info);
        }
    }));
}

/// Runs the compiler, [`contained`], on a stack that it and NVRTC fit in. A Python thread's own may
/// be of any size.
pub fn compiling<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    stacker::maybe_grow(4 << 20, 8 << 20, || contained(work))
}

/// The result of `work`, or the message of its panic.
pub fn contained<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        let message = payload.downcast_ref::<String>().map(String::as_str);
        let message = message.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        format!("a fault in the compiler{}: {message}", std::mem::take(&mut *place()))
    })
}
