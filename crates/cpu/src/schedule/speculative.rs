//! Runs a chunk with reciprocals, and again as the kernel was written if a check fails.
//!
//! A chunk writes over what it reads only after its last check, so the first try leaves no trace.

use std::sync::OnceLock;

use qfuse_plan::Kernel;

use super::Schedule;
use crate::chunk::{Chunk, Chunks};
use crate::portable::Interpreter;
use crate::{Addresses, Engine, FailedCheck, Isa};

pub struct Speculative {
    quick: Schedule,
    /// Most data never needs it, so it is generated on first use, from the fields below.
    careful: OnceLock<Box<dyn Engine>>,
    kernel: Kernel,
    chunks: Chunks,
    isa: Isa,
}

impl Speculative {
    pub(super) fn new(quick: Schedule, kernel: &Kernel, chunks: &Chunks, isa: Isa) -> Speculative {
        let (kernel, chunks) = (kernel.clone(), chunks.clone());
        Speculative { quick, careful: OnceLock::new(), kernel, chunks, isa }
    }

    fn generate_careful(&self) -> Box<dyn Engine> {
        match Schedule::new(&self.kernel, &self.chunks, self.isa) {
            Ok(schedule) => Box::new(schedule),
            Err(_no_executable_memory) => Box::new(
                Interpreter::new(&self.kernel).expect("its functions have been found before"),
            ),
        }
    }
}

impl Engine for Speculative {
    unsafe fn run(&self, chunk: &Chunk, addresses: Addresses) -> Result<(), FailedCheck> {
        let careful = || self.careful.get_or_init(|| self.generate_careful());
        // SAFETY: the caller vouches for the buffers, and both engines make the same accesses.
        unsafe { self.quick.run(chunk, addresses).or_else(|_| careful().run(chunk, addresses)) }
    }

    fn listing(&self) -> String {
        let careful = self.careful.get().map_or("; none has yet\n".into(), |each| each.listing());
        let quick = self.quick.listing();
        format!(
            "{quick}; a chunk that fails a check runs again, as the kernel is spelled\n{careful}"
        )
    }
}
