//! Lowers ATen calls to primitives, with eager PyTorch's promotion, rounding and strides spelled out.
//!
//! What differs between devices and releases is in the [`Dialect`]. A call whose bits can't be
//! matched, or that eager would refuse, is [`Declined`] with a reason, and then runs in PyTorch.

mod call;
mod convert;
mod dialect;
mod lowering;
mod ops;
mod orders;
mod region;
mod strides;
mod trial;

pub use call::{Arg, Call, Described, Number, Operand, TensorType};
pub use dialect::{Device, Dialect, Division, Processors, ZeroTie};
pub use ops::{is_view, supported_ops};
pub use region::{Draws, Lowered, Region, Returned, Update};
pub use trial::{Question, Trial};

/// Why a call is left to PyTorch.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Declined(pub String);

impl From<qfuse_ir::Invalid> for Declined {
    fn from(invalid: qfuse_ir::Invalid) -> Declined {
        Declined(invalid.to_string())
    }
}

type Result<T> = std::result::Result<T, Declined>;

fn decline<T>(reason: impl Into<String>) -> Result<T> {
    Err(Declined(reason.into()))
}
