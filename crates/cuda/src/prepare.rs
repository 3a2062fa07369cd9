//! Rewrites a kernel into the ops that an architecture has, and the forms that it runs fastest.

use qfuse_ir::{DType, Op};
use qfuse_plan::expand::{casts, extremes};
use qfuse_plan::steps::{self, Machine};
use qfuse_plan::{Builder, Expr, Facts, Kernel, Plan, Rewrite, ValueId};

use crate::Architecture;

/// A number whose last bit is worth 1, for f32 values from 0 up to it.
const MAGIC: f64 = (1 << 23) as f64;
/// A warp holds a short list with an entry in each thread, and a shuffle picks from it.
const MACHINE: Machine = Machine { nan: Some(0x7fff_ffff), entries: 32, check: None };

/// The plan in the ops that the architecture has.
pub fn prepare(plan: &Plan, architecture: Architecture) -> Plan {
    let prepare = |kernel: &Kernel| {
        kernel
            .rewritten(|kernel| steps::respell(kernel, MACHINE))
            .rewritten(|kernel| expand_values(kernel, architecture))
    };
    Plan { kernels: plan.kernels.iter().map(prepare).collect(), temps: plan.temps.clone() }
}

fn expand_values(kernel: &Kernel, architecture: Architecture) -> Kernel {
    let native_extremes = architecture >= Architecture::AMPERE;
    kernel.map(|b, value, images| {
        let operands: Vec<ValueId> =
            value.expr.operands().iter().map(|id| images[id.index()]).collect();
        match value.expr {
            Expr::Reduce(op @ (Op::Minimum | Op::Maximum), _, axes) if !native_extremes => {
                Some(extremes::reduction(b, op, &operands, axes))
            }
            Expr::Apply(op @ (Op::Minimum | Op::Maximum), _) if !native_extremes => {
                Some(extremes::elementwise(b, op, operands[0], operands[1]))
            }
            Expr::Apply(Op::Cast(to), _) => convert(b, operands[0], to, architecture),
            Expr::Apply(Op::Select, _) if b.may(Rewrite::RoundByAdding) => {
                round_by_adding(b, &operands)
            }
            _ => None,
        }
    })
}

fn convert(b: &mut Builder, x: ValueId, to: DType, architecture: Architecture) -> Option<ValueId> {
    let (from, facts) = (b[x].dtype, b[x].facts);
    let native = match if to.is_narrow_float() { to } else { from } {
        DType::BF16 => from == DType::BF16 || architecture >= Architecture::AMPERE,
        DType::E4M3 => architecture >= Architecture::ADA,
        // The instruction saturates, where this format overflows to infinity.
        DType::E5M2 => {
            architecture >= Architecture::ADA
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

/// A choice between roundings of small sizes, as in the encoders of small floats. Each is done by
/// adding [`MAGIC`], which is subtracted once from the one that is chosen. A GPU has eight times
/// the throughput for additions that it has for roundings.
fn round_by_adding(b: &mut Builder, operands: &[ValueId]) -> Option<ValueId> {
    let chosen = [operands[0], raised(b, operands[1])?, raised(b, operands[2])?];
    let chosen = b.apply(Op::Select, &chosen);
    Some(b.with_number(Op::Sub, chosen, MAGIC))
}

/// A whole number plus [`MAGIC`], if it is a rounded size plus some even number, or such a choice.
fn raised(b: &mut Builder, id: ValueId) -> Option<ValueId> {
    let is_small = |facts: Facts| facts.lo >= 0.0 && !facts.negative_zero && facts.hi < MAGIC;
    let Expr::Apply(op, operands) = &b[id].expr else { return None };
    let (rounding, offset) = match (op, &operands[..]) {
        _ if b[id].dtype != DType::F32 || !is_small(b[id].facts) => return None,
        (Op::Sub, &[x, by]) if b.as_number(by) == Some(MAGIC) => return Some(x),
        (Op::Add, &[x, by]) => (x, b.as_number(by).filter(|by| by % 2.0 == 0.0)?),
        _ => (id, 0.0),
    };
    let x =
        b.as_apply(rounding, Op::Round).filter(|x| is_small(b[x[0]].facts) && offset >= 0.0)?[0];
    let addend = b.number(DType::F32, MAGIC + offset);
    Some(match b.as_apply(x, Op::Mul) {
        // A product with a power of two is exact wherever it is large enough to count.
        Some(&[size, by]) if b.as_bits(by).is_some() && b[by].facts.exact_reciprocal => {
            b.apply(Op::Fma, &[size, by, addend])
        }
        _ => b.apply(Op::Add, &[x, addend]),
    })
}

/// Moves a clamp to whole bounds after the conversion, which saturates on a GPU and keeps order.
/// A rounding before the clamp then merges with the conversion, and an f64 minimum is spared.
fn clamp_as_integer(b: &mut Builder, x: ValueId) -> Option<ValueId> {
    let (mut inner, mut clamps) = (x, Vec::new());
    while let Expr::Apply(op, operands) = &b[inner].expr {
        match op {
            Op::Minimum if b[operands[1]].facts.fits(DType::I32) => {
                clamps.push((Op::Min, operands[1]))
            }
            Op::Maximum if b[operands[1]].facts.fits(DType::I32) => {
                clamps.push((Op::Max, operands[1]))
            }
            // This changes only the sign of a zero.
            Op::Add if b.as_number(operands[1]) == Some(0.0) => {}
            _ => break,
        }
        inner = operands[0];
    }
    clamps.first()?;
    let mut converted = b.cast(inner, DType::I32);
    if b[x].dtype == DType::F64 {
        // An f64 NaN converts to the least integer. That is unspecified, but its low bits are the 0
        // that eager gives, where a clamp would make it the lowest code.
        let unrounded = b.as_apply(inner, Op::Round).map_or(inner, |operands| operands[0]);
        let arms = [b.apply(Op::Ne, &[unrounded; 2]), b.bits(DType::I32, 0), converted];
        converted = b.apply(Op::Select, &arms);
    }
    Some(clamps.into_iter().rev().fold(converted, |value, (op, bound)| {
        let bound = b.cast(bound, DType::I32);
        b.apply(op, &[value, bound])
    }))
}
