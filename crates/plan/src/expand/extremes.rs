//! `Minimum` and `Maximum` for a target whose float minimum and maximum drop NaN.

use qfuse_ir::{DType, Op, scalar};

use crate::{AxisSet, Builder, ValueId};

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

/// A reduction by `Minimum` or `Maximum`, as integer reductions of the raw bits. The minimum and
/// the maximum of one value share all three.
pub fn reduction(b: &mut Builder, op: Op, x: ValueId, axes: AxisSet) -> ValueId {
    let dtype = b[x].dtype;
    let raw = DType::raw(dtype.size());
    let bits = b.bitcast(x, raw);
    let unsigned_max = b.reduce(Op::MaxU, bits, axes);
    if op == Op::Maximum && is_size(b, x) {
        return b.bitcast(unsigned_max, dtype);
    }
    let (signed_max, unsigned_min) =
        (b.reduce(Op::Max, bits, axes), b.reduce(Op::MinU, bits, axes));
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
    let far_size = b.with_bits(Op::And, far, raw.mask() >> 1);
    let number = b.with_bits(Op::Le, far_size, scalar::from_f64(dtype, f64::INFINITY));
    let result = b.apply(Op::Select, &[number, extreme, far]);
    b.bitcast(result, dtype)
}
