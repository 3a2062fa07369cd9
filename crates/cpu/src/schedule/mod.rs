//! Schedules a kernel as a list of steps that run on each chunk in turn.
//!
//! A step is a loop nest over some of the chunk's axes whose two innermost loops are one call: of
//! generated code, or of a plain routine such as a strided copy. Steps pass values through
//! scratch memory, which stays in the cache. So each scale is computed once, many to a vector.

mod copy;
mod homes;
mod loops;
mod low_bits;
mod picks;
mod prepare;
mod reciprocals;
pub mod routine;
mod speculative;
mod stages;
mod step;
mod vectorize;

use std::cell::RefCell;

use qfuse_plan::Kernel;

use crate::chunk::{Chunk, Chunks};
use crate::{Addresses, Engine, Error, FailedCheck, Isa};
use speculative::Speculative;
use step::{Frame, Step};

/// Generates the code for a kernel.
pub fn engine(kernel: &Kernel, chunks: &Chunks, isa: Isa) -> Result<Box<dyn Engine>, Error> {
    let Some(quick) = reciprocals::with_reciprocals(kernel, isa) else {
        return Ok(Box::new(Schedule::new(kernel, chunks, isa)?));
    };
    let schedule = Schedule::new(&quick, chunks, isa)?;
    Ok(if reciprocals::is_checked(&quick) {
        Box::new(Speculative::new(schedule, kernel, chunks, isa))
    } else {
        Box::new(schedule)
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
