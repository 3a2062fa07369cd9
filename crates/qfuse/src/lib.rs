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

pub mod log;
mod pipeline;
mod program;
pub mod settings;
mod target;

pub use program::{KernelReport, Memory, Program, Queue};
pub use qfuse_cpu::Isa;
pub use qfuse_cuda::{Architecture, Stream};
pub use qfuse_ir::{Graph, Origin, ParseError};
pub use target::Target;

use pipeline::Code;
use program::Kernels;

/// What can go wrong in compiling or running.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The target can't be used, for this reason.
    #[error("{0}")]
    Target(String),
    /// The graph needs a library function or an instruction that the target or the process lacks.
    #[error("{0}")]
    Function(String),
    /// One of the graph's checks failed, with this message.
    #[error("{0}")]
    Check(String),
    /// The target failed, for this reason, after a part of an input had been written.
    #[error("{0}")]
    Unfinished(String),
    /// The arguments don't suit the program.
    #[error("{0}")]
    Arguments(String),
}

impl Error {
    fn target(cause: impl std::error::Error + 'static) -> Error {
        let any: &dyn std::error::Error = &cause;
        match (any.downcast_ref(), any.downcast_ref()) {
            (Some(qfuse_cpu::Error::Function(_)), _)
            | (_, Some(qfuse_cuda::Error::Function(_))) => Error::Function(cause.to_string()),
            _ => Error::Target(cause.to_string()),
        }
    }
}

/// Compiles a graph. Its passes recurse to a bounded depth, which takes under 1 MiB of stack.
pub fn compile(graph: &Graph, target: Target) -> Result<Program, Error> {
    let (plan, code) = pipeline::run(graph, target)?;
    let kernels = match code {
        Code::Cpu(kernels) => Kernels::Cpu(kernels),
        Code::Cuda(sources, architecture) => Kernels::Cuda(
            qfuse_cuda::Executable::compile_all(sources, architecture).map_err(Error::target)?,
        ),
    };
    Ok(Program::new(graph, target, plan, kernels))
}

/// What the compiler makes of a graph, as text.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Listing {
    /// The fused kernels, in their text form.
    pub plan: String,
    /// The code of each kernel in turn: CUDA C, or a schedule with its disassembly.
    pub code: String,
}

/// Generates the code that [`compile`] would, to be read. For a GPU that takes no NVRTC.
pub fn listing(graph: &Graph, target: Target) -> Result<Listing, Error> {
    let (plan, code) = pipeline::run(graph, target)?;
    Ok(Listing { plan: plan.to_string(), code: code.listing() })
}
