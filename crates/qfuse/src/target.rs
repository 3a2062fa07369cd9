//! What a graph is compiled for.

use std::fmt;

use qfuse_plan::Limits;

use crate::{Architecture, Error, Isa};

/// A processor to compile for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Target {
    /// This machine's CPU.
    Cpu(Isa),
    /// An NVIDIA GPU. Compiling needs NVRTC, but no device.
    Cuda(Architecture),
}

impl Target {
    /// This machine's CPU, with the instruction set that `QFUSE_CPU` names or else its best.
    pub fn host() -> Result<Target, Error> {
        let isa = match std::env::var("QFUSE_CPU") {
            Ok(name) if !name.is_empty() => name.parse().map_err(Error::target)?,
            _ => Isa::best(),
        };
        if isa.is_available() {
            Ok(Target::Cpu(isa))
        } else {
            Err(Error::target(qfuse_cpu::Error::Unavailable(isa)))
        }
    }

    pub(crate) fn limits(self) -> Limits {
        match self {
            Target::Cpu(_) => qfuse_cpu::LIMITS,
            Target::Cuda(architecture) => qfuse_cuda::limits(architecture),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Target::Cpu(isa) => write!(f, "{isa}"),
            Target::Cuda(architecture) => write!(f, "cuda sm_{}", architecture.0),
        }
    }
}
