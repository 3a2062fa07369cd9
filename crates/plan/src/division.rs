//! Decides where a division by a shared divisor is done with its reciprocal, and what must be tested.
//!
//! With `r` the rounded `1 / s`, `q = x * r` and `fma(-fma(s, q, -x), r, q)` is the correctly
//! rounded `x / s` (Markstein), so long as nothing overflows or underflows. With a negative `s`, a
//! zero may get the wrong sign.
//! That holds for `s` within 2^-60 and 2^60, and `|x|` zero or within the same bounds. A target
//! tests those that aren't known, and divides truly when a test fails.

use std::cell::Cell;

use qfuse_ir::{DType, Op, scalar};

use crate::{Axis, Expr, Kernel, Rewrite, Value, ValueId};

/// Ordinary operands lie between this and its reciprocal.
pub const BOUND: f64 = (1u64 << 60) as f64;
/// Up to this divisor, no bf16 but 0 has a quotient or a product with the reciprocal that is 0.
const KEEPS_BF16_FROM_ZERO: f64 = (1 << 12) as f64;
/// Where a small dividend makes the method inexact, the quotient is below 2^-40 and has the right
/// sign. Products may grow it by this much, and still no rounding or test below tells it from 0.
const SLACK: f64 = 256.0;
/// The most uses of a quotient that are followed. Paths that part and meet again can be very many.
const FOLLOWED: u32 = 256;

/// How one quotient is computed.
pub struct Method {
    /// Whether the product with the reciprocal needs the two FMAs.
    pub corrected: bool,
    /// A larger divisor must be divided by truly.
    pub largest_divisor: f64,
    /// How large dividends are found.
    pub large: Large,
    /// Whether small dividends must be tested for.
    pub small: bool,
    /// Whether the divisor may be negative, so that its size is tested.
    pub any_sign: bool,
}

/// What is known of how large the dividends are.
pub enum Large {
    /// None is larger than all these `F32` values. If there are none, no test is needed.
    /// They are ready with the divisor, but may come after the quotient among the kernel's values.
    BoundedBy(Vec<ValueId>),
    /// They may be as large as their dtype allows.
    Unknown,
}

impl Method {
    /// The values that its tests read, besides the operands.
    pub fn bounds(&self) -> &[ValueId] {
        if let Large::BoundedBy(bounds) = &self.large { bounds } else { &[] }
    }
}

/// How many quotients use one element of this one's divisor, in a box with these extents.
pub fn sharers(kernel: &Kernel, quotient: ValueId, extent: impl Fn(Axis) -> i64) -> i64 {
    let (axes, divisor) = (kernel[quotient].axes, kernel[quotient].expr.operands()[1]);
    let alike = kernel.values.iter().filter(|value| {
        value.axes == axes && matches!(&value.expr, Expr::Apply(Op::Div, of) if of[1] == divisor)
    });
    alike.count() as i64 * (axes - kernel[divisor].axes).iter().map(extent).product::<i64>()
}

/// The method for a division, if it has one. Whether its divisor is shared is the target's to say.
pub fn method(kernel: &Kernel, quotient: ValueId) -> Option<Method> {
    let Expr::Apply(Op::Div, operands) = &kernel[quotient].expr else { return None };
    let (x, divisor) = (kernel[operands[0]].facts, kernel[operands[1]].facts);
    let corrected = !product_suffices(kernel, quotient);
    let any_sign = divisor.lo < 0.0
        && (!corrected || loses_sign_of_zero(kernel, quotient, &Cell::new(FOLLOWED)));
    if (divisor.hi <= 0.0 && !any_sign) || !kernel.switches.is_on(Rewrite::DivideByReciprocal) {
        return None;
    }
    let forgets = |tested_for_zero| {
        forgets_small(kernel, quotient, SLACK, tested_for_zero, &Cell::new(FOLLOWED))
    };
    let (small, largest_divisor) = match kernel[quotient].dtype {
        DType::F32 if !corrected || x.whole || x.fits(DType::F16) || forgets(false) => {
            (false, BOUND)
        }
        DType::F32 if x.fits(DType::BF16) && forgets(true) => (false, KEEPS_BF16_FROM_ZERO),
        DType::F32 => (true, BOUND),
        DType::F64 if x.fits(DType::F32) => (false, BOUND),
        _ => return None,
    };
    let bounds = if x.size() <= BOUND || !corrected {
        Some(Vec::new())
    } else {
        extremes(kernel, operands[0], operands[1])
    };
    let large = bounds.map_or(Large::Unknown, Large::BoundedBy);
    Some(Method { corrected, largest_divisor, large, small, any_sign })
}

/// Whether operands of a 16-bit type have a quotient that is only rounded to that type. It is then
/// never as near to a tie as the product is to it, as trying every pair shows. The exception is a
/// subnormal f16, so those must go on to be rounded to whole numbers.
fn product_suffices(kernel: &Kernel, quotient: ValueId) -> bool {
    let ends_in = |ops: &[Op]| kernel[quotient].dtype == DType::F32 && only(kernel, quotient, ops);
    let fit = |dtype| kernel[quotient].expr.operands().iter().all(|&x| kernel[x].facts.fits(dtype));
    (fit(DType::BF16) && ends_in(&[Op::Cast(DType::BF16)]))
        || (fit(DType::F16) && ends_in(&[Op::Cast(DType::F16), Op::Cast(DType::F32), Op::Round]))
}

/// Whether all that is done with a value is these ops, one after another.
fn only(kernel: &Kernel, id: ValueId, ops: &[Op]) -> bool {
    let Some((next, rest)) = ops.split_first() else { return true };
    every_user(kernel, id, |user, op, _| op == *next && only(kernel, user, rest))
}

/// Whether a value is used only by elementwise ops, for each of which `holds` is true.
fn every_user(
    kernel: &Kernel,
    id: ValueId,
    holds: impl Fn(ValueId, Op, &[ValueId]) -> bool,
) -> bool {
    let mut users = kernel.iter().filter(|(_, user)| user.expr.operands().contains(&id));
    kernel.effects.iter().all(|effect| effect.value != id)
        && users.all(|(user, value)| {
            matches!(&value.expr, Expr::Apply(op, operands) if holds(user, *op, operands))
        })
}

/// Whether all that the kernel does with a value is the same for -0 as for +0.
fn loses_sign_of_zero(kernel: &Kernel, id: ValueId, left: &Cell<u32>) -> bool {
    every_user(kernel, id, |user, op, operands| match op {
        _ if op.compares() => true,
        Op::Abs | Op::Cast(DType::I32 | DType::I64) => true,
        Op::Add if operands.iter().any(|&x| !kernel[x].facts.negative_zero) => true,
        Op::Fma if !kernel[operands[2]].facts.negative_zero => true,
        Op::Div if operands[1] == id => false,
        Op::Div
        | Op::Cast(DType::F32 | DType::F16 | DType::BF16)
        | Op::Neg
        | Op::Round
        | Op::Floor
        | Op::Ceil
        | Op::Trunc
        | Op::Add
        | Op::Sub
        | Op::Mul
        | Op::Min
        | Op::Max
        | Op::Minimum
        | Op::Maximum
        | Op::Select => {
            left.replace(left.get().saturating_sub(1)) > 0 && loses_sign_of_zero(kernel, user, left)
        }
        _ => false,
    })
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
            let is_x = |part| Some(x) == if of_sizes { beneath(part, Op::Abs) } else { Some(part) };
            op == wanted
                && value.dtype == DType::F32
                && ready
                && kernel.leaves(op, operand).into_iter().any(is_x)
        });
        found.map(|entry| entry.0)
    };
    let both = || Some(vec![find(Op::Minimum, false)?, find(Op::Maximum, false)?]);
    find(Op::Maximum, true).map(|peak| vec![peak]).or_else(both)
}

/// Whether all that the kernel does with a value is the same for any tiny one of a given sign,
/// apart from comparing it with 0 if it may be `tested_for_zero`.
fn forgets_small(
    kernel: &Kernel,
    id: ValueId,
    slack: f64,
    tested_for_zero: bool,
    left: &Cell<u32>,
) -> bool {
    let follow = |user, slack, tested_for_zero| {
        left.replace(left.get().saturating_sub(1)) > 0
            && forgets_small(kernel, user, slack, tested_for_zero, left)
    };
    every_user(kernel, id, |user, op, operands| {
        let other = operands.iter().rev().find(|&&x| x != id).map(|&x| &kernel[x]);
        let apart = other.is_some_and(is_far_from_zero);
        let other = other.map(|other| other.facts);
        let is_zero = other.is_some_and(|other| other.size() == 0.0);
        match op {
            Op::Round
            | Op::Trunc
            | Op::Cast(DType::I32 | DType::I64 | DType::F16 | DType::E4M3 | DType::E5M2) => true,
            Op::Ne if other.is_none() => true,
            Op::Lt | Op::Le | Op::Eq | Op::Ne => apart || (is_zero && tested_for_zero),
            Op::Neg | Op::Abs | Op::Select => follow(user, slack, tested_for_zero),
            Op::Cast(DType::BF16 | DType::F32) => follow(user, slack, false),
            Op::Max | Op::Maximum
                if other
                    .is_some_and(|other| other.lo > 1e-6 && (op == Op::Maximum || !other.nan)) =>
            {
                true
            }
            Op::Bitcast(DType::I32) => takes_only_sign(kernel, user),
            Op::Min | Op::Max | Op::Minimum | Op::Maximum => {
                (apart || is_zero) && follow(user, slack, tested_for_zero)
            }
            Op::Mul => other.is_some_and(|by| {
                by.size() <= slack && follow(user, slack / by.size().max(1.0), false)
            }),
            Op::Add | Op::Fma => is_lost_in_the_sum(kernel, id, operands, slack),
            _ => false,
        }
    })
}

fn takes_only_sign(kernel: &Kernel, bits: ValueId) -> bool {
    every_user(kernel, bits, |_, op, operands| {
        let by = &kernel[operands[operands.len() - 1]].expr;
        matches!((op, by), (Op::And, Expr::Const(0x8000_0000)) | (Op::ShrU, Expr::Const(31)))
    })
}

fn is_far_from_zero(value: &Value) -> bool {
    match &value.expr {
        Expr::Entry(list, _) => {
            list.iter().all(|&bits| scalar::to_f64(value.dtype, bits).abs() > 1e-6)
        }
        _ => value.facts.lo > 1e-6 || value.facts.hi < -1e-6,
    }
}

/// Whether a sum or an FMA adds a tiny value, or a small multiple of it, to a constant of 1 or more, or to
/// what is never less than 1.
fn is_lost_in_the_sum(kernel: &Kernel, id: ValueId, operands: &[ValueId], slack: f64) -> bool {
    let (addend, factors) =
        (&kernel[operands[operands.len() - 1]], &operands[..operands.len() - 1]);
    (addend.facts.lo >= 1.0
        || (matches!(addend.expr, Expr::Const(_)) && addend.facts.size() >= 1.0))
        && factors.iter().all(|&x| x == id || kernel[x].facts.size() <= slack)
}
