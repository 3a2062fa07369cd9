//! A fusing compiler for quantization graphs that keeps every bit.
//!
//! ```
//! use qfuse::{Graph, Target};
//!
//! let graph: Graph = "
//!     %x: f32[2,4] = input
//!     %size: f32[2,4] = abs %x
//!     %peak: f32[2,1] = reduce maximum %size
//!     output %peak
//! ".parse()?;
//! let program = qfuse::compile(&graph, Target::host()?)?;
//!
//! let x: [f32; 8] = [1.0, -3.0, 2.0, 0.0, 0.5, 0.25, -0.125, 0.0];
//! let mut peak = [0f32; 2];
//! program.run(&[bytemuck::cast_slice(&x)], &mut [bytemuck::cast_slice_mut(&mut peak)])?;
//! assert_eq!(peak, [3.0, 0.5]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod log;
mod program;
mod target;

pub use program::{KernelReport, Memory, Program, Queue};
pub use qfuse_cpu::Isa;
pub use qfuse_cuda::{Architecture, Stream};
pub use qfuse_ir::{Graph, Origin, ParseError};
pub use target::Target;

use log::Stage;
use program::Kernels;
use qfuse_plan::Switches;

/// What can go wrong in compiling or running.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The target can't be used, for this reason.
    #[error("{0}")]
    Target(String),
    /// One of the graph's checks failed, with this message.
    #[error("{0}")]
    Check(String),
    /// The arguments don't suit the program.
    #[error("{0}")]
    Arguments(String),
}

impl Error {
    fn target(cause: impl std::error::Error) -> Error {
        Error::Target(cause.to_string())
    }
}

/// Compiles a graph. Its passes recurse to a bounded depth, which takes under 1 MiB of stack.
pub fn compile(graph: &Graph, target: Target) -> Result<Program, Error> {
    // Constants and ranges are worked out with this thread's arithmetic.
    qfuse_cpu::keeping_subnormals(|| pipeline(graph, target))
}

/// The whole pipeline, after a front end has made the graph.
fn pipeline(graph: &Graph, target: Target) -> Result<Program, Error> {
    log::show(Stage::Ir, || graph.to_string());

    // Simplify and fuse: the same for every target, within the target's limits.
    let switches =
        Switches::from_environment().map_err(|cause| Error::Arguments(cause.to_string()))?;
    let plan = qfuse_plan::fuse(graph, &target.limits(), switches);
    log::show(Stage::Plan, || plan.to_string());

    // Schedule and emit.
    let kernels = match target {
        Target::Cpu(isa) => Kernels::Cpu(
            plan.kernels
                .iter()
                .map(|kernel| qfuse_cpu::Executable::new(kernel, isa))
                .collect::<Result<_, _>>()
                .map_err(Error::target)?,
        ),
        Target::Cuda(architecture) => Kernels::Cuda(
            qfuse_cuda::Executable::compile_all(graph, &plan.kernels, architecture)
                .map_err(Error::target)?,
        ),
    };
    let program = Program::new(graph, target, plan, kernels);
    log::show(Stage::Code, || program.kernels().map(|kernel| kernel.code).collect());
    Ok(program)
}
