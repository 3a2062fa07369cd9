//! Decides where a division by a shared divisor is done with its reciprocal, and what must be tested.
//!
//! With `r` the rounded `1 / s`, `q = x * r` and `fma(-fma(s, q, -x), r, q)` is the correctly
//! rounded `x / s` (Markstein), for positive `s` and so long as nothing overflows or underflows.
//! That holds for `s` within 2^-60 and 2^60, and `|x|` zero or within the same bounds. The code
//! tests those that aren't known, and divides truly when a test fails.

use qfuse_ir::{DType, Op};
use qfuse_plan::{Expr, Kernel, ValueId};

pub const BOUND: f64 = (1u64 << 60) as f64;
/// Where a small dividend makes the method inexact, the quotient is below 2^-40 and has the right
/// sign. Products may grow it by this much, and still no rounding or test below tells it from 0.
const SLACK: f64 = 256.0;

/// The tests that a division needs on its dividends.
pub struct Guards {
    pub large: bool,
    pub small: bool,
}

pub fn guards(kernel: &Kernel, quotient: ValueId) -> Option<Guards> {
    let Expr::Apply(Op::Div, operands) = &kernel[quotient].expr else { return None };
    let (x, divisor) = (kernel[operands[0]].facts, kernel[operands[1]].facts);
    let small = match kernel[quotient].dtype {
        _ if divisor.hi <= 0.0 => return None,
        DType::F32 => !x.whole && !x.fits(DType::F16) && !forgets_small(kernel, quotient, SLACK),
        DType::F64 if x.fits(DType::F32) => false,
        _ => return None,
    };
    Some(Guards { large: x.size() > BOUND, small })
}

/// Whether all that the kernel does with a value is the same for any tiny one of a given sign.
fn forgets_small(kernel: &Kernel, id: ValueId, slack: f64) -> bool {
    let mut users = kernel.iter().filter(|(_, user)| user.expr.operands().contains(&id));
    kernel.effects.iter().all(|effect| effect.value != id)
        && users.all(|(user, value)| {
            let Expr::Apply(op, operands) = &value.expr else { return false };
            let other = operands
                .iter()
                .rev()
                .find(|&&operand| operand != id)
                .map(|&operand| kernel[operand].facts);
            let apart = other.is_some_and(|other| other.lo > 1e-6 || other.hi < -1e-6);
            match op {
                Op::Round
                | Op::Trunc
                | Op::Cast(DType::I32 | DType::I64 | DType::F16 | DType::E4M3 | DType::E5M2) => {
                    true
                }
                Op::Ne if other.is_none() => true,
                Op::Lt | Op::Le | Op::Eq | Op::Ne => apart,
                Op::Neg | Op::Abs | Op::Select | Op::Cast(DType::BF16 | DType::F32) => {
                    forgets_small(kernel, user, slack)
                }
                Op::Min | Op::Max | Op::Minimum | Op::Maximum => {
                    apart && forgets_small(kernel, user, slack)
                }
                Op::Mul => other.is_some_and(|by| {
                    by.size() <= slack && forgets_small(kernel, user, slack / by.size().max(1.0))
                }),
                _ => false,
            }
        })
}
