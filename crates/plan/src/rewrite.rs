//! The exact rewrites. Each rule gives the same bits as the op it replaces, under the precondition
//! that its comment states, apart from what the op leaves unspecified.

use qfuse_ir::{DType, Op, scalar};

use crate::steps::choices;
use crate::{Builder, Expr, Facts, Rewrite, ValueId};

/// An op that is about to be added.
pub(crate) struct Proposal<'a> {
    pub op: Op,
    pub operands: &'a [ValueId],
    pub dtype: DType,
    pub facts: Facts,
}

type Rule = fn(&mut Builder, &Proposal) -> Option<ValueId>;

const RULES: &[(Rewrite, Rule)] = &[
    (Rewrite::FoldConstants, fold_constants),
    (Rewrite::FoldConstants, fold_lists),
    (Rewrite::DropNeutralOperand, drop_neutral_operand),
    (Rewrite::DropIdleOp, drop_idle_op),
    (Rewrite::DecideComparison, decide_comparison),
    (Rewrite::SimplifySelect, simplify_select),
    (Rewrite::ShortenConversions, shorten_conversions),
    (Rewrite::NarrowIntegers, narrow_integers),
    (Rewrite::NarrowIntegers, narrow_packing),
    (Rewrite::MergeShifts, merge_shifts),
    (Rewrite::DivideByPowerOfTwo, divide_by_power_of_two),
    (Rewrite::DivideByChoice, choices::divide_by_choice),
    (Rewrite::RoundToStep, choices::round_to_step),
    (Rewrite::SaturateInTheCast, saturate_in_the_cast),
    (Rewrite::TestBoolDirectly, test_bool_directly),
    (Rewrite::StraightThrough, straight_through),
    (Rewrite::ShiftBoolBySelecting, shift_bool_by_selecting),
];

/// What the first rule that applies makes of the proposal.
pub(crate) fn simplify(builder: &mut Builder, proposal: &Proposal) -> Option<ValueId> {
    let switches = builder.kernel().switches;
    RULES.iter().filter(|rule| switches.is_on(rule.0)).find_map(|rule| rule.1(builder, proposal))
}

/// Every operand is a constant. Library functions stay, since their bits belong to the target.
fn fold_constants(b: &mut Builder, p: &Proposal) -> Option<ValueId> {
    if matches!(p.op, Op::Math(_) | Op::Library(..)) {
        return None;
    }
    let mut args = [0; 3];
    for (arg, &operand) in args.iter_mut().zip(p.operands) {
        *arg = b.as_bits(operand)?;
    }
    Some(b.bits(p.dtype, scalar::eval(p.op, b[p.operands[0]].dtype, args)))
}

/// The same, where some are lists of constants that are read at one position.
fn fold_lists(b: &mut Builder, p: &Proposal) -> Option<ValueId> {
    let (length, at) = p.operands.iter().find_map(|&id| match &b[id].expr {
        Expr::Constants(bits, at) if !matches!(p.op, Op::Math(_) | Op::Library(..)) => {
            Some((bits.len(), at.clone()))
        }
        _ => None,
    })?;
    let each = |n: usize| {
        let mut args = [0; 3];
        for (arg, &operand) in args.iter_mut().zip(p.operands) {
            *arg = match &b[operand].expr {
                Expr::Constants(bits, own) if (bits.len(), own) == (length, &at) => bits[n],
                _ => b.as_bits(operand)?,
            };
        }
        Some(scalar::eval(p.op, b[p.operands[0]].dtype, args))
    };
    let bits = (0..length).map(each).collect::<Option<_>>()?;
    Some(b.constants(p.dtype, bits, at))
}

/// A constant operand leaves the other as it is, or alone decides the result.
fn drop_neutral_operand(b: &mut Builder, p: &Proposal) -> Option<ValueId> {
    let &[left, right] = p.operands else { return None };
    let commutes = matches!(p.op, Op::Add | Op::Mul | Op::And | Op::Or | Op::Xor);
    let (x, constant) =
        if commutes && b.as_bits(left).is_some() { (right, left) } else { (left, right) };
    let (bits, dtype, facts) = (b.as_bits(constant)?, b[x].dtype, b[x].facts);
    let value = scalar::to_f64(dtype, bits);
    let ones = if dtype == DType::Bool { 1 } else { dtype.mask() };
    let covers =
        facts.lo >= 0.0 && bits & bits.wrapping_add(1) == 0 && facts.hi <= value && bits < 1 << 53;
    match p.op {
        // -0 + 0 is +0.
        Op::Add if value == 0.0 && (bits != 0 || !facts.negative_zero) => Some(x),
        Op::Sub | Op::Or | Op::Xor | Op::Shl | Op::Shr | Op::ShrU if bits == 0 => Some(x),
        Op::Mul | Op::Div if value == 1.0 => Some(x),
        Op::And if bits == ones || covers => Some(x),
        Op::And if bits == 0 => Some(constant),
        Op::Or if bits == ones => Some(constant),
        _ => None,
    }
}

/// The operand's facts leave a clamp, a rounding or an absolute value nothing to do.
fn drop_idle_op(b: &mut Builder, p: &Proposal) -> Option<ValueId> {
    let (first, last) = (p.operands[0], p.operands[p.operands.len() - 1]);
    let (x, y) = (b[first].facts, b[last].facts);
    // Whether `high` is never below `low`, and has its bits where they are equal.
    let above = |high: &Facts, low: &Facts| {
        high.lo > low.hi
            || (high.lo == low.hi && (high.lo != 0.0 || !(high.negative_zero || low.negative_zero)))
    };
    let (first_wins, last_wins) = match p.op {
        Op::Round | Op::Floor | Op::Ceil | Op::Trunc => return x.whole.then_some(first),
        // The sign of a NaN stays cleared, as reductions on the raw bits count on.
        Op::Abs => return (x.lo >= 0.0 && !x.negative_zero && !x.nan).then_some(first),
        Op::Not => return Some(b.as_apply(first, Op::Not)?[0]),
        Op::Max | Op::Maximum => (above(&x, &y), above(&y, &x)),
        Op::Min | Op::Minimum => (above(&y, &x), above(&x, &y)),
        _ => return None,
    };
    let ordered = matches!(p.op, Op::Min | Op::Max);
    if first == last || (first_wins && !y.nan && !(ordered && x.nan)) {
        Some(first)
    } else {
        (last_wins && (ordered || !x.nan)).then_some(last)
    }
}

/// The operands' ranges decide a comparison.
fn decide_comparison(b: &mut Builder, p: &Proposal) -> Option<ValueId> {
    let (&[left, right], true) = (p.operands, p.op.compares()) else { return None };
    let (x, y) = (b[left].facts, b[right].facts);
    let numbers = !x.nan && !y.nan;
    // The bounds of a wide integer are rounded.
    if b[left].dtype == DType::I64 && x.size().max(y.size()) >= 2f64.powi(53) {
        return None;
    }
    let answer = match p.op {
        Op::Lt if x.lo >= y.hi => false,
        Op::Lt if numbers && x.hi < y.lo => true,
        Op::Le if x.lo > y.hi => false,
        Op::Le if numbers && x.hi <= y.lo => true,
        Op::Eq | Op::Ne if x.lo > y.hi || x.hi < y.lo => p.op == Op::Ne,
        Op::Eq | Op::Ne if numbers && left == right => p.op == Op::Eq,
        _ => return None,
    };
    Some(b.bits(DType::Bool, answer as u64))
}

/// A select has a known condition or equal arms, or spells a minimum or a maximum.
fn simplify_select(b: &mut Builder, p: &Proposal) -> Option<ValueId> {
    let (Op::Select, &[condition, yes, no]) = (p.op, p.operands) else { return None };
    match &b[condition].expr {
        Expr::Const(0) => Some(no),
        Expr::Const(_) => Some(yes),
        _ if yes == no => Some(yes),
        Expr::Apply(Op::Not, inner) => Some(b.apply(Op::Select, &[inner[0], no, yes])),
        Expr::Apply(Op::Lt, sides) if sides[..] == [yes, no] => Some(b.apply(Op::Min, &[yes, no])),
        Expr::Apply(Op::Lt, sides) if sides[..] == [no, yes] => Some(b.apply(Op::Max, &[yes, no])),
        _ => None,
    }
}

/// A conversion follows one that lost nothing, or nothing that the second would keep.
fn shorten_conversions(b: &mut Builder, p: &Proposal) -> Option<ValueId> {
    let (x, to) = (p.operands[0], p.dtype);
    let middle = b[x].dtype;
    match (p.op, &b[x].expr) {
        (Op::Cast(_) | Op::Bitcast(_), _) if middle == to => Some(x),
        (Op::Bitcast(_), Expr::Apply(Op::Bitcast(_), inner)) => Some(b.bitcast(inner[0], to)),
        (Op::Cast(_), Expr::Apply(Op::Cast(_), inner)) => {
            let (source, from) = (inner[0], b[inner[0]].dtype);
            // An integer drops the sign of a zero, and so do some FP8 types.
            let keeps_zero = !from.is_float() || middle.size() > 1 && middle.is_float();
            // `narrow_integers` goes through 32 bits on purpose.
            let narrowed = from == DType::I64 && to.is_float();
            // Out of range, a target may count on how its own conversion from a float overflows.
            let overflows =
                from.is_int() && middle.is_float() && to.is_int() && !b[source].facts.fits(to);
            let lossless = b[source].facts.fits(middle) && keeps_zero && !narrowed && !overflows;
            let truncates =
                from.is_int() && middle.is_int() && to.is_int() && to.size() <= middle.size();
            ((lossless || truncates) && (from == to || Op::Cast(to).result(&[from]).is_some()))
                .then(|| b.cast(source, to))
        }
        _ => None,
    }
}

/// A 64-bit integer op has operands and a result that fit 32 bits.
fn narrow_integers(b: &mut Builder, p: &Proposal) -> Option<ValueId> {
    let x = p.operands[0];
    let small = |facts: &Facts| facts.size() <= i32::MAX as f64;
    if let Op::Cast(to) = p.op {
        let from = b[x].dtype;
        let wide = (to == DType::I64 && from.is_float()) || (from == DType::I64 && to.is_float());
        return (wide && small(&b[x].facts)).then(|| {
            let narrow = b.cast(x, DType::I32);
            b.cast(narrow, to)
        });
    }
    let wide = |id: &&ValueId| b[**id].dtype == DType::I64;
    let shifts = matches!(p.op, Op::Shl | Op::Shr) && b[p.operands[1]].facts.hi >= 32.0;
    if matches!(p.op, Op::Bitcast(_) | Op::ShrU | Op::Philox(_)) || shifts || !small(&p.facts) {
        return None;
    }
    p.operands.iter().find(wide)?;
    if !p.operands.iter().filter(wide).all(|&id| small(&b[id].facts)) {
        return None;
    }
    let narrow =
        |&id: &ValueId| if b[id].dtype == DType::I64 { b.cast(id, DType::I32) } else { id };
    let operands: Vec<ValueId> = p.operands.iter().map(narrow).collect();
    let result = b.apply(p.op, &operands);
    Some(b.cast(result, p.dtype))
}

/// Only the low half is kept of 64 bits into which narrower fields have been shifted.
fn narrow_packing(b: &mut Builder, p: &Proposal) -> Option<ValueId> {
    let (Op::Cast(DType::I32), Expr::Apply(op, operands)) = (p.op, &b[p.operands[0]].expr) else {
        return None;
    };
    let is_widened = |id: ValueId| b.as_apply(id, Op::Cast(DType::I64)).is_some();
    let is_shifted = |id: ValueId| {
        b.as_apply(id, Op::Shl)
            .is_some_and(|of| is_widened(of[0]) && b.as_bits(of[1]).is_some_and(|by| by < 32))
    };
    let is_packing = match op {
        Op::Add | Op::Or => operands.iter().any(|&id| is_widened(id) || is_shifted(id)),
        _ => is_shifted(p.operands[0]),
    };
    (is_packing && b[p.operands[0]].dtype == DType::I64)
        .then_some((*op, [operands[0], *operands.last()?]))
        .map(|(op, operands)| {
            let low = operands.map(|id| b.cast(id, DType::I32));
            b.apply(op, &low)
        })
}

/// A left shift by a constant undoes a right shift, or discards what a mask or a cast cleared.
fn merge_shifts(b: &mut Builder, p: &Proposal) -> Option<ValueId> {
    let (Op::Shl, &[x, count]) = (p.op, p.operands) else { return None };
    let places = b.as_bits(count).filter(|&places| places < p.dtype.bits() as u64)?;
    let kept = p.dtype.mask() >> places;
    match &b[x].expr {
        Expr::Apply(Op::Shr | Op::ShrU, inner) if inner[1] == count => {
            Some(b.with_bits(Op::And, inner[0], kept << places))
        }
        Expr::Apply(Op::And, inner) if b.as_bits(inner[1])? & kept == kept => {
            Some(b.apply(Op::Shl, &[inner[0], count]))
        }
        Expr::Apply(Op::Cast(_), inner) if b[inner[0]].dtype.is_int() => {
            let narrow = b[inner[0]].dtype;
            let source = b.as_apply(inner[0], Op::Cast(narrow))?[0];
            (b[source].dtype == p.dtype && kept <= narrow.mask())
                .then(|| b.apply(Op::Shl, &[source, count]))
        }
        _ => None,
    }
}

/// The divisor's reciprocal is exact, and is shared by many dividends.
fn divide_by_power_of_two(b: &mut Builder, p: &Proposal) -> Option<ValueId> {
    let (Op::Div, &[x, divisor]) = (p.op, p.operands) else { return None };
    if !b[divisor].facts.exact_reciprocal || b[x].axes.within(b[divisor].axes) {
        return None;
    }
    let reciprocal = match b.as_apply(divisor, Op::Bitcast(DType::F32)) {
        // Only the exponent's bits are set. Inverted, they make twice the reciprocal, as they do
        // for a zero and an infinity.
        Some(&[bits]) if b[bits].facts.low_zeros >= 23 => {
            let inverted = b.with_bits(Op::Xor, bits, 0x7f80_0000);
            let twice = b.bitcast(inverted, DType::F32);
            b.with_number(Op::Mul, twice, 0.5)
        }
        _ => {
            let one = b.number(p.dtype, 1.0);
            b.apply(Op::Div, &[one, divisor])
        }
    };
    Some(b.apply(Op::Mul, &[x, reciprocal]))
}

/// A clamp that keeps NaN, with bounds no tighter than the format's, precedes a saturating cast.
fn saturate_in_the_cast(b: &mut Builder, p: &Proposal) -> Option<ValueId> {
    let (Op::Cast(DType::E4M3), Expr::Apply(op, operands)) = (p.op, &b[p.operands[0]].expr) else {
        return None;
    };
    let (x, bound) = match op {
        Op::Min | Op::Max => (operands[1], b[operands[0]].facts),
        Op::Minimum | Op::Maximum => (operands[0], b[operands[1]].facts),
        _ => return None,
    };
    let largest = Facts::of(DType::E4M3).hi;
    let loose = if matches!(op, Op::Min | Op::Minimum) {
        bound.lo >= largest
    } else {
        bound.hi <= -largest
    };
    (loose && !bound.nan).then(|| b.cast(x, DType::E4M3))
}

/// A bool that was made a number is compared with zero.
fn test_bool_directly(b: &mut Builder, p: &Proposal) -> Option<ValueId> {
    let (Op::Ne, &[x, zero]) = (p.op, p.operands) else { return None };
    let source = b.as_apply(x, Op::Cast(DType::I32))?[0];
    (b[source].dtype == DType::Bool && b.as_bits(zero) == Some(0)).then_some(source)
}

/// `round(x) - x` is exact in any float type that has `x`, and so is `x` plus that. Both stay, for
/// their NaN and their zero's sign, but no rounding after them can act.
fn straight_through(b: &mut Builder, p: &Proposal) -> Option<ValueId> {
    let is_residual = |operands: &[ValueId], x: ValueId| {
        operands[1] == x && b.as_apply(operands[0], Op::Round) == Some(&[x])
    };
    let is_restored =
        |x, other| b.as_apply(other, Op::Sub).is_some_and(|inner| is_residual(inner, x));
    let x = match (p.op, p.operands) {
        (Op::Sub, &[_, x]) if is_residual(p.operands, x) => x,
        (Op::Add, &[x, other] | &[other, x]) if is_restored(x, other) => x,
        _ => return None,
    };
    Some(b.apply_as_it_is(p, p.facts.as_exact_as(&b[x].facts)))
}

/// A bool that was made a number is shifted by a constant.
fn shift_bool_by_selecting(b: &mut Builder, p: &Proposal) -> Option<ValueId> {
    let (Op::Shl, &[x, count]) = (p.op, p.operands) else { return None };
    let source = b.as_apply(x, Op::Cast(DType::I32))?[0];
    let places =
        b.as_bits(count).filter(|&places| places < 31 && b[source].dtype == DType::Bool)?;
    let arms = [source, b.bits(p.dtype, 1 << places), b.bits(p.dtype, 0)];
    Some(b.apply(Op::Select, &arms))
}
