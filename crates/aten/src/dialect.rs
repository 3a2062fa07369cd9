//! How the running PyTorch computes on one kind of device.

use qfuse_ir::DType;

use crate::{Result, decline};

/// The kind of device, which decides whose library functions eager calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Device {
    Cpu,
    Cuda,
}

/// Which of two zeros of opposite sign a minimum or a maximum gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum ZeroTie {
    First,
    Second,
    /// -0 counts as less than +0.
    Ordered,
}

/// How a tensor is divided by a host scalar.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Division {
    True,
    /// As a product with the reciprocal, which is taken in this type.
    ByReciprocal(DType),
}

/// What eager shares a reduction among, which decides the order of its additions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Processors {
    /// A GPU's multiprocessors, or 1 for a CPU.
    pub count: i64,
    /// The threads that each runs.
    pub threads: i64,
}

/// The arithmetic that differs by device and release, as probed from the running PyTorch. An answer
/// that qfuse can't reproduce is `None`, and the ops that need it are declined.
#[derive(Clone, Debug, PartialEq)]
pub struct Dialect {
    /// The kind of device.
    pub device: Device,
    /// The dtype that a Python float gives an integer tensor.
    pub default_float: DType,
    /// The division by a host scalar.
    pub division: Option<Division>,
    /// Whether a cast to `E4M3` saturates. Otherwise overflow gives NaN.
    pub e4m3_saturates: Option<bool>,
    /// Whether a cast to `E8M0` takes all between its two least values up. Otherwise it takes the nearer.
    pub e8m0_rounds_subnormals_up: Option<bool>,
    /// Whether the casts to the other narrow floats round to even and don't saturate.
    pub other_casts_are_standard: bool,
    /// Whether `F64` goes to a narrow float in one rounding. Otherwise it goes through `F32`.
    pub f64_rounds_once: Option<bool>,
    /// The same for `F16`, which Arm has an instruction for.
    pub f64_to_f16_rounds_once: Option<bool>,
    /// Whether a CPU wraps a negative float that it casts to `U16`, in all of eager's loops.
    pub u16_casts_wrap: bool,
    /// Whether an integer clamp takes a bound past its dtype's range. Otherwise it raises.
    pub wide_clamp_bounds: bool,
    /// The tie in a clamp to numbers, where the clamped value is first.
    pub clamp_tie: Option<ZeroTie>,
    /// The tie in `minimum`, `maximum` and a clamp to tensors.
    pub extreme_tie: Option<ZeroTie>,
    /// Whether `a + alpha * b` is one FMA. Otherwise the product is rounded.
    pub add_contracts: Option<bool>,
    /// The same for the last two steps of `lerp`.
    pub lerp_contracts: Option<bool>,
    /// On a CPU it changes with `torch.set_num_threads`.
    pub processors: Processors,
    /// Whether eager hands the CPU ops that oneDNN has to it.
    pub uses_onednn: bool,
    /// Whether `torch.use_deterministic_algorithms` is on.
    pub is_deterministic: bool,
    /// A number that changes with the settings by which eager picks a routine of cuBLAS.
    pub blas_settings: isize,
    /// Whether a CUDA graph is being captured. A generator's state is then in device memory.
    pub is_capturing: bool,
    /// Whether speed comes before the last bits.
    pub fast: bool,
}

impl Dialect {
    /// That of a PyTorch which has answered no probe.
    pub fn unknown(device: Device, default_float: DType) -> Dialect {
        Dialect {
            device,
            default_float,
            division: None,
            e4m3_saturates: None,
            e8m0_rounds_subnormals_up: None,
            other_casts_are_standard: false,
            f64_rounds_once: None,
            f64_to_f16_rounds_once: None,
            u16_casts_wrap: false,
            wide_clamp_bounds: false,
            clamp_tie: None,
            extreme_tie: None,
            add_contracts: None,
            lerp_contracts: None,
            processors: Processors { count: 1, threads: 1 },
            uses_onednn: false,
            is_deterministic: false,
            blas_settings: 0,
            is_capturing: false,
            fast: false,
        }
    }
}

/// A probe's answer about `what`, if it had one.
pub(crate) fn recognised<T>(answer: Option<T>, what: &str) -> Result<T> {
    answer.map_or_else(|| decline(format!("qfuse doesn't recognise this PyTorch's {what}")), Ok)
}
