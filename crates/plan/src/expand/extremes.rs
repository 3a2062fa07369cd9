//! `Minimum` and `Maximum` for a target whose float minimum and maximum drop NaN.

use qfuse_ir::{DType, Op, scalar};

use crate::{AxisSet, Builder, Rewrite, ValueId};

/// An elementwise `Minimum` or `Maximum`.
pub fn elementwise(b: &mut Builder, op: Op, x: ValueId, y: ValueId) -> ValueId {
    let (ordered, tie) = if op == Op::Maximum { (Op::Max, Op::And) } else { (Op::Min, Op::Or) };
    if op == Op::Maximum && is_size(b, x) && is_size(b, y) {
        let raw = [x, y].map(|value| b.bitcast(value, DType::raw(b[value].dtype.size())));
        let greater = b.apply(Op::MaxU, &raw);
        return b.bitcast(greater, b[x].dtype);
    }
    let (x, y) = if b[x].facts.nan { (y, x) } else { (x, y) };
    let (first, second, dtype) = (b[x].facts, b[y].facts, b[x].dtype);
    let mut result = b.apply(ordered, &[x, y]);
    if (first.negative_zero && second.may_be_zero())
        || (second.negative_zero && first.may_be_zero())
    {
        let raw = [x, y].map(|value| b.bitcast(value, DType::raw(dtype.size())));
        let signed = b.apply(tie, &raw);
        let operands = [b.apply(Op::Eq, &[x, y]), b.bitcast(signed, dtype), result];
        result = b.apply(Op::Select, &operands);
    }
    let nan = b.apply(Op::Ne, &[x, x]);
    b.apply(Op::Select, &[nan, x, result])
}

/// Whether every element that is a number has its sign bit clear. As unsigned integers such
/// floats are in order, with every NaN above them.
fn is_size(b: &Builder, x: ValueId) -> bool {
    b[x].facts.lo >= 0.0 && !b[x].facts.negative_zero
}

/// A reduction by `Minimum` or `Maximum` of all of `parts`, as integer reductions of the raw bits.
/// The minimum and the maximum of one value share all three.
pub fn reduction(b: &mut Builder, op: Op, parts: &[ValueId], axes: AxisSet) -> ValueId {
    let (dtype, sizes) = (b[parts[0]].dtype, parts.iter().all(|&x| is_size(b, x)));
    let halves: Option<Vec<_>> = parts.iter().map(|&x| compare_f16_as_bits(b, x)).collect();
    let Some(keys) = halves else {
        let keys: Vec<_> = parts.iter().map(|&x| b.bitcast(x, DType::raw(dtype.size()))).collect();
        let infinity = scalar::from_f64(dtype, f64::INFINITY);
        let result = extreme_key(b, op, &keys, axes, sizes, infinity);
        return b.bitcast(result, dtype);
    };
    let infinity = scalar::from_f64(DType::F16, f64::INFINITY) << 16;
    let key = extreme_key(b, op, &keys, axes, sizes, infinity);
    let lowered = b.with_bits(Op::ShrU, key, 16);
    let raw = b.cast(lowered, DType::U16);
    let half = b.bitcast(raw, DType::F16);
    b.cast(half, dtype)
}

/// A widened f16, or its size, is ordered as its own bits are in the top half of a lane.
fn compare_f16_as_bits(b: &mut Builder, x: ValueId) -> Option<ValueId> {
    let signed = b.as_apply(x, Op::Abs).map(|operands| operands[0]);
    let half = b.as_apply(signed.unwrap_or(x), Op::Cast(DType::F32))?[0];
    if b[half].dtype != DType::F16 || !b.may(Rewrite::CompareF16AsBits) {
        return None;
    }
    let raw = b.bitcast(half, DType::U16);
    let wide = b.cast(raw, DType::I32);
    let key = b.with_bits(Op::Shl, wide, 16);
    Some(if signed.is_some() { b.with_bits(Op::And, key, 0x7fff_0000) } else { key })
}

/// The extreme of some floats' bits. `sizes` says that no number among them has its sign bit set.
fn extreme_key(
    b: &mut Builder,
    op: Op,
    keys: &[ValueId],
    axes: AxisSet,
    sizes: bool,
    infinity: u64,
) -> ValueId {
    let reduce = |b: &mut Builder, op| {
        let combined = keys[1..].iter().fold(keys[0], |total, &key| b.apply(op, &[total, key]));
        b.reduce(op, combined, axes)
    };
    let unsigned_max = reduce(b, Op::MaxU);
    if op == Op::Maximum && sizes {
        return unsigned_max;
    }
    let (signed_max, unsigned_min) = (reduce(b, Op::Max), reduce(b, Op::MinU));
    // `near` is the extreme if it has the wanted sign, and a NaN of that sign if there is one.
    // Otherwise every element has the other sign, and the extreme is the one least in size.
    let (near, far) =
        if op == Op::Maximum { (signed_max, unsigned_max) } else { (unsigned_max, signed_max) };
    let negative = b.with_bits(Op::Lt, near, 0);
    let arms = if op == Op::Maximum {
        [negative, unsigned_min, near]
    } else {
        [negative, near, unsigned_min]
    };
    let extreme = b.apply(Op::Select, &arms);
    let far_size = b.with_bits(Op::And, far, b[far].dtype.mask() >> 1);
    let number = b.with_bits(Op::Le, far_size, infinity);
    b.apply(Op::Select, &[number, extreme, far])
}
