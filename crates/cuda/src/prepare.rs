//! Rewrites a kernel into the ops that an architecture has, and the forms that it runs fastest.

use qfuse_ir::{DType, Op};
use qfuse_plan::expand::{casts, extremes};
use qfuse_plan::{Builder, Expr, Facts, Kernel, ValueId};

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
                Some(extremes::reduction(b, op, operands[0], axes))
            }
            Expr::Apply(op @ (Op::Minimum | Op::Maximum), _) if !native_extremes => {
                Some(extremes::elementwise(b, op, operands[0], operands[1]))
            }
            Expr::Apply(Op::Cast(to), _) => convert(b, operands[0], to, architecture),
            Expr::Apply(Op::Round, _) => round_by_adding(b, operands[0]),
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
        _ if to == DType::I32 && from.is_float() => return clamp_as_integer(b, x),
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
    let Expr::Apply(op @ (Op::Minimum | Op::Maximum), operands) = b[x].expr.clone() else {
        return None;
    };
    if !b[operands[1]].facts.fits(DType::I32) {
        return None;
    }
    let inner = clamp_as_integer(b, operands[0]).unwrap_or_else(|| b.cast(operands[0], DType::I32));
    let bound = b.cast(operands[1], DType::I32);
    Some(b.apply(if op == Op::Minimum { Op::Min } else { Op::Max }, &[inner, bound]))
}
