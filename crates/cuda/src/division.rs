//! Decides where a division by a shared divisor is done with its reciprocal, and what must be tested.
//!
//! With `r` the rounded `1 / s`, `q = x * r` and `fma(-fma(s, q, -x), r, q)` is the correctly
//! rounded `x / s` (Markstein), for positive `s` and so long as nothing overflows or underflows.
//! That holds for `s` within 2^-60 and 2^60, and `|x|` zero or within the same bounds. The code
//! tests those that aren't known, and divides truly when a test fails.

use qfuse_ir::{DType, Op};
use qfuse_plan::{Expr, Kernel, Rewrite, ValueId};

pub const BOUND: f64 = (1u64 << 60) as f64;
/// Where a small dividend makes the method inexact, the quotient is below 2^-40 and has the right
/// sign. Products may grow it by this much, and still no rounding or test below tells it from 0.
const SLACK: f64 = 256.0;

/// The tests that a division needs on its dividends.
pub struct Guards {
    pub large: Large,
    pub small: bool,
}

/// What is known of how large the dividends are.
pub enum Large {
    /// None is larger than all these `F32` values, or than [`BOUND`] if there are none.
    BoundedBy(Vec<ValueId>),
    Unknown,
}

pub fn guards(kernel: &Kernel, quotient: ValueId) -> Option<Guards> {
    let Expr::Apply(Op::Div, operands) = &kernel[quotient].expr else { return None };
    let (x, divisor) = (kernel[operands[0]].facts, kernel[operands[1]].facts);
    let small = match kernel[quotient].dtype {
        _ if divisor.hi <= 0.0 || !kernel.switches.is_on(Rewrite::DivideByReciprocal) => {
            return None;
        }
        DType::F32 => !x.whole && !x.fits(DType::F16) && !forgets_small(kernel, quotient, SLACK),
        DType::F64 if x.fits(DType::F32) => false,
        _ => return None,
    };
    let bounds = if x.size() <= BOUND {
        Some(Vec::new())
    } else {
        extremes(kernel, operands[0], operands[1])
    };
    Some(Guards { large: bounds.map_or(Large::Unknown, Large::BoundedBy), small })
}

/// Reductions that bound the dividends and are ready with the divisor, as in most quantizers.
fn extremes(kernel: &Kernel, dividend: ValueId, divisor: ValueId) -> Option<Vec<ValueId>> {
    let beneath = |id: ValueId, wanted: Op| match &kernel[id].expr {
        Expr::Apply(op, operands) if *op == wanted => Some(operands[0]),
        _ => None,
    };
    let x = beneath(dividend, Op::Cast(DType::F64)).unwrap_or(dividend);
    let find = |wanted: Op, of_sizes: bool| {
        let found = kernel.iter().find(|(_, value)| {
            let Expr::Reduce(op, operand, _) = value.expr else { return false };
            let ready =
                value.phase <= kernel[divisor].phase && value.axes.within(kernel[divisor].axes);
            let source = if of_sizes { beneath(operand, Op::Abs) } else { Some(operand) };
            op == wanted && source == Some(x) && value.dtype == DType::F32 && ready
        });
        found.map(|entry| entry.0)
    };
    let both = || Some(vec![find(Op::Minimum, false)?, find(Op::Maximum, false)?]);
    find(Op::Maximum, true).map(|peak| vec![peak]).or_else(both)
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
