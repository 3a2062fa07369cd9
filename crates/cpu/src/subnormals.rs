//! The processor mode that flushes subnormals to zero, which kernels and the compiler assume is off.

use std::hint::black_box;

/// Whether this thread flushes subnormals, as after `torch.set_flush_denormal(True)`.
pub fn flushes_subnormals() -> bool {
    black_box(black_box(f32::MIN_POSITIVE) * 0.5) * 2.0 != f32::MIN_POSITIVE
}

/// Runs `job` with subnormals kept. A worker inherits the mode of the thread that started it, and
/// keeps that after the other has left it.
#[cfg(target_arch = "x86_64")]
pub fn keeping_subnormals<T>(job: impl FnOnce() -> T) -> T {
    use std::arch::asm;

    /// Flush-to-zero and denormals-are-zero.
    const FLUSHING: u32 = 0x8040;

    struct Mode(u32);

    impl Mode {
        fn set(&self) {
            // SAFETY: the value is this thread's own, with at most two modes cleared.
            unsafe { asm!("ldmxcsr [{}]", in(reg) &self.0, options(nostack, readonly)) };
        }
    }

    impl Drop for Mode {
        fn drop(&mut self) {
            self.set();
        }
    }

    let mut found = 0u32;
    // SAFETY: it writes four bytes to a local.
    unsafe { asm!("stmxcsr [{}]", in(reg) &mut found, options(nostack, preserves_flags)) };
    if found & FLUSHING == 0 {
        return job();
    }
    let _restored = Mode(found);
    std::mem::ManuallyDrop::new(Mode(found & !FLUSHING)).set();
    job()
}

/// Runs `job`. The mode is reset only on x86.
#[cfg(not(target_arch = "x86_64"))]
pub fn keeping_subnormals<T>(job: impl FnOnce() -> T) -> T {
    job()
}
