//! The verifier: what targets take for granted about a kernel, checked.
//!
//! `kernel` has the rules that hold for every kernel, even between the steps of a pass. `memory` has
//! those that need the buffers: of a whole plan, or of the kernel that a rewrite started from.

mod kernel;
mod memory;

/// The rule that a kernel or a plan breaks, and where.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Fault(String);

/// The outcome of a check whose caller says where it was made.
type Checked = Result<(), String>;

macro_rules! require {
    ($holds:expr, $($message:tt)*) => {
        let holds: bool = $holds;
        if !holds {
            return Err(format!($($message)*));
        }
    };
}
use require;

/// The greatest value of `at` over these extents, or `i64::MAX` if it is greater still.
fn furthest(at: &crate::Affine, extents: &[i64]) -> i64 {
    let steps = at.terms().iter().map(|&(axis, step)| step.saturating_mul(extents[axis] - 1));
    steps.fold(at.offset, i64::saturating_add)
}
