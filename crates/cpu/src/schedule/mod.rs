//! Schedules a kernel as a list of steps that run on each chunk in turn.
//!
//! A step is a loop nest over some of the chunk's axes whose two innermost loops are one call: of
//! generated code, or of a plain routine such as a strided copy. Steps pass values through
//! scratch memory, which stays in the cache. So each scale is computed once, many to a vector.

mod copy;
mod folds;
mod homes;
mod loops;
mod low_bits;
mod picks;
mod placed;
mod prepare;
mod reciprocals;
pub mod routine;
mod speculative;
mod stages;
mod step;
mod vectorize;
mod windows;

use std::cell::RefCell;

use qfuse_plan::steps::{self, Machine};
use qfuse_plan::{Axis, Kernel};

use crate::chunk::{Chunk, Chunks};
use crate::{Addresses, Engine, Error, FailedCheck, Isa};
use reciprocals::UNREPORTED;
use speculative::Speculative;
use step::{Frame, Step};
pub use windows::picks_columns;

/// Generates the code for a kernel.
pub fn engine(kernel: &Kernel, chunks: &Chunks, isa: Isa) -> Result<Box<dyn Engine>, Error> {
    let check = kernel.serial.is_empty().then_some(UNREPORTED);
    let machine = Machine { nan: None, entries: routine::lanes(isa) as usize, check };
    let respelled = kernel.rewritten(|kernel| steps::respell(kernel, machine));
    let quick = reciprocals::with_reciprocals(&respelled, isa).unwrap_or(respelled);
    let schedule = Schedule::new(&quick, chunks, isa)?;
    Ok(if reciprocals::is_checked(&quick) {
        Box::new(Speculative::new(schedule, kernel, chunks, isa))
    } else {
        Box::new(schedule)
    })
}

/// Steps that run once, or for each position along a serial axis of some extent.
struct Section {
    serial: Option<(Axis, i64)>,
    steps: Vec<Step>,
}

struct Schedule {
    sections: Vec<Section>,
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
            self.sections.iter().try_for_each(|Section { serial, steps }| {
                let mut run = |chunk: &Chunk| {
                    // SAFETY: the caller vouches for the buffers, and the frame has the scratch.
                    steps.iter().try_for_each(|step| unsafe { step.run(chunk, addresses, frame) })
                };
                match *serial {
                    Some((axis, extent)) => chunk.each_step(axis, extent, run),
                    None => run(chunk),
                }
            })
        })
    }

    fn listing(&self) -> String {
        let section = |Section { serial, steps }: &Section| {
            let steps: String = steps.iter().map(Step::to_string).collect();
            match serial {
                Some((axis, extent)) => format!(
                    "; for each of the {extent} steps along a{axis}\n{steps}; end of the step\n"
                ),
                None => steps,
            }
        };
        self.sections.iter().map(section).collect()
    }
}
