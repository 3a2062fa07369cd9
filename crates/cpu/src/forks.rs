//! Whether this process is a forked child, which has its parent's thread pools but not their threads.

use std::sync::OnceLock;

/// Whether a fork made this process, before or after this library was loaded.
pub fn is_forked() -> bool {
    static ORIGINAL: OnceLock<Option<u32>> = OnceLock::new();
    let process = std::process::id();
    *ORIGINAL.get_or_init(|| (forks_since_exec() == 0).then_some(process)) != Some(process)
}

/// glibc counts them, so that a child can tell an initialisation that its parent left unfinished.
/// While one runs, its control word holds that count above two bits of state. Unlike the flag in
/// `/proc/self/stat`, this is also there in a sandbox.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn forks_since_exec() -> i32 {
    use std::cell::Cell;

    thread_local! {
        static CONTROL: Cell<libc::pthread_once_t> = const { Cell::new(libc::PTHREAD_ONCE_INIT) };
        static SEEN: Cell<i32> = const { Cell::new(0) };
    }

    extern "C" fn look() {
        SEEN.set(CONTROL.get() >> 2);
    }

    // SAFETY: the control word is initialised, this thread's alone and in a `Cell`, and `look`
    // doesn't unwind.
    CONTROL.with(|control| unsafe { libc::pthread_once(control.as_ptr(), look) });
    SEEN.get()
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn forks_since_exec() -> i32 {
    0
}
