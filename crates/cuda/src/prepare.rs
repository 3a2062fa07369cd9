//! Rewrites a kernel into the ops that an architecture has, and the forms that it runs fastest.

use qfuse_ir::{DType, Op};
use qfuse_plan::expand::{casts, extremes};
use qfuse_plan::{Builder, Expr, Facts, Kernel, Rewrite, ValueId};

use crate::Architecture;

/// The first architectures with bf16 conversions and NaN-keeping minima, and with FP8 conversions.
const AMPERE: Architecture = Architecture(80);
const ADA: Architecture = Architecture(89);

pub fn prepare(kernel: &Kernel, architecture: Architecture) -> Kernel {
    kernel.map(|b, value, images| {
        let operands: Vec<ValueId> =
            value.expr.operands().iter().map(|id| images[id.index()]).collect();
        let native_extremes = architecture >= AMPERE;
        match value.expr {
            Expr::Reduce(op @ (Op::Minimum | Op::Maximum), _, axes) if !native_extremes => {
                Some(extremes::reduction(b, op, &operands, axes))
            }
            Expr::Apply(op @ (Op::Minimum | Op::Maximum), _) if !native_extremes => {
                Some(extremes::elementwise(b, op, operands[0], operands[1]))
            }
            Expr::Apply(Op::Cast(to), _) => convert(b, operands[0], to, architecture),
            Expr::Apply(Op::Round, _) if b.may(Rewrite::RoundByAdding) => {
                round_by_adding(b, operands[0])
            }
            _ => None,
        }
    })
}

fn convert(b: &mut Builder, x: ValueId, to: DType, architecture: Architecture) -> Option<ValueId> {
    let (from, facts) = (b[x].dtype, b[x].facts);
    let native = match if to.is_narrow_float() { to } else { from } {
        DType::BF16 => from == DType::BF16 || architecture >= AMPERE,
        DType::E4M3 => architecture >= ADA,
        // The instruction saturates, where this format overflows to infinity.
        DType::E5M2 => {
            architecture >= ADA
                && (from == DType::E5M2
                    || DType::E5M2.minifloat().is_some_and(|f| facts.size() <= f.largest() as f64))
        }
        DType::E4M3Fnuz | DType::E5M2Fnuz | DType::E8M0 => false,
        _ if to == DType::I32 && from.is_float() && b.may(Rewrite::ClampAsInteger) => {
            return clamp_as_integer(b, x);
        }
        _ => true,
    };
    match to {
        _ if native => None,
        DType::F32 => Some(casts::decode(b, x)),
        // A GPU's NaN has every mantissa bit set, whatever it came from.
        _ => {
            let mut untidy: Facts = facts;
            untidy.tidy_nan = !facts.nan;
            b.assume(x, untidy);
            Some(casts::encode(b, x, to))
        }
    }
}

/// Rounds a small size by adding and subtracting a number whose last bit is worth 1. A GPU has
/// eight times the throughput for additions that it has for roundings.
fn round_by_adding(b: &mut Builder, x: ValueId) -> Option<ValueId> {
    const MAGIC: f64 = (1 << 23) as f64;
    let facts = b[x].facts;
    (b[x].dtype == DType::F32 && facts.lo >= 0.0 && !facts.negative_zero && facts.hi <= MAGIC).then(
        || {
            let raised = b.with_number(Op::Add, x, MAGIC);
            b.with_number(Op::Sub, raised, MAGIC)
        },
    )
}

/// Moves a clamp to whole bounds after the conversion, which saturates on a GPU and keeps order.
/// A rounding before the clamp then merges with the conversion, and an f64 minimum is spared.
fn clamp_as_integer(b: &mut Builder, x: ValueId) -> Option<ValueId> {
    let (mut inner, mut clamps) = (x, Vec::new());
    while let Expr::Apply(op @ (Op::Minimum | Op::Maximum), operands) = &b[inner].expr
        && b[operands[1]].facts.fits(DType::I32)
    {
        clamps.push((if *op == Op::Minimum { Op::Min } else { Op::Max }, operands[1]));
        inner = operands[0];
    }
    clamps.first()?;
    let converted = b.cast(inner, DType::I32);
    let clamped = clamps.into_iter().rev().fold(converted, |value, (op, bound)| {
        let bound = b.cast(bound, DType::I32);
        b.apply(op, &[value, bound])
    });
    if b[x].dtype == DType::F32 {
        return Some(clamped);
    }
    // An f64 NaN converts to the least integer. That is unspecified, but its low bits are the 0
    // that eager gives, where a clamp would make it the lowest code.
    let nan = b.apply(Op::Ne, &[inner, inner]);
    Some(b.apply(Op::Select, &[nan, converted, clamped]))
}
