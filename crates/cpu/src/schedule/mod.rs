//! Schedules a kernel as a list of steps that run on each chunk in turn.
//!
//! A step is a loop nest over some of the chunk's axes whose two innermost loops are one call: of
//! generated code, or of a plain routine such as a strided copy. Steps pass values through
//! scratch memory, which stays in the cache. So each scale is computed once, many to a vector.

mod copy;
mod loops;
mod low_bits;
mod prepare;
mod reciprocals;
pub mod routine;
mod stages;
mod step;
mod vectorize;

use std::cell::RefCell;
use std::sync::OnceLock;

use qfuse_plan::Kernel;

use crate::chunk::{Chunk, Chunks};
use crate::portable::Interpreter;
use crate::{Addresses, Engine, Error, FailedCheck, Isa};
use step::{Frame, Step};

/// Generates the code for a kernel.
pub fn engine(kernel: &Kernel, chunks: &Chunks, isa: Isa) -> Result<Box<dyn Engine>, Error> {
    Ok(match reciprocals::with_reciprocals(kernel, chunks, isa) {
        Some(quick) => Box::new(Hopeful {
            quick: Schedule::new(&quick, chunks, isa)?,
            careful: OnceLock::new(),
            kernel: kernel.clone(),
            isa,
        }),
        None => Box::new(Schedule::new(kernel, chunks, isa)?),
    })
}

struct Schedule {
    steps: Vec<Step>,
    scratch_bytes: usize,
}

impl Schedule {
    fn new(kernel: &Kernel, chunks: &Chunks, isa: Isa) -> Result<Schedule, Error> {
        stages::schedule(&prepare::prepare(kernel), chunks, isa)
    }
}

impl Engine for Schedule {
    unsafe fn run(&self, chunk: &Chunk, addresses: Addresses) -> Result<(), FailedCheck> {
        thread_local!(static FRAME: RefCell<Frame> = RefCell::default());
        FRAME.with_borrow_mut(|frame| {
            frame.reserve(self.scratch_bytes);
            // SAFETY: the caller vouches for the buffers, and the frame has the scratch memory.
            self.steps.iter().try_for_each(|step| unsafe { step.run(chunk, addresses, frame) })
        })
    }

    fn listing(&self) -> String {
        self.steps.iter().map(Step::to_string).collect()
    }
}

/// Runs a chunk with reciprocals, and again as the kernel was written if a check fails. A kernel
/// reads nothing that it writes, so the first try leaves no trace.
struct Hopeful {
    quick: Schedule,
    /// Most data never needs it, so it is generated on first use.
    careful: OnceLock<Box<dyn Engine>>,
    kernel: Kernel,
    isa: Isa,
}

impl Hopeful {
    fn careful(&self) -> Box<dyn Engine> {
        match Schedule::new(&self.kernel, &Chunks::new(&self.kernel), self.isa) {
            Ok(schedule) => Box::new(schedule),
            Err(_no_executable_memory) => Box::new(Interpreter::new(&self.kernel)),
        }
    }
}

impl Engine for Hopeful {
    unsafe fn run(&self, chunk: &Chunk, addresses: Addresses) -> Result<(), FailedCheck> {
        // SAFETY: the caller vouches for the buffers, and both engines make the same accesses.
        unsafe {
            let again = |_| self.careful.get_or_init(|| self.careful()).run(chunk, addresses);
            self.quick.run(chunk, addresses).or_else(again)
        }
    }

    fn listing(&self) -> String {
        self.quick.listing() + "; a chunk that fails a check runs again, with true divisions\n"
    }
}
