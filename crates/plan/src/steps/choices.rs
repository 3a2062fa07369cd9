//! Rewrites for values that are chosen among a few constants, as a minifloat's spacing is.

use qfuse_ir::{DType, Op};

use crate::rewrite::Proposal;
use crate::{Builder, ValueId};

/// The most selects that a choice may have.
const MOST_SELECTS: usize = 8;
/// Adding this many steps to a number that is far smaller rounds it to a whole step.
const STEPS_THAT_ROUND: f64 = (1 << 23) as f64;

/// A chain of selects. Each gives its constant or else goes on, and the last is given otherwise.
struct Choice {
    cases: Vec<(ValueId, f64)>,
    otherwise: f64,
}

impl Choice {
    fn of(b: &Builder, mut id: ValueId) -> Option<Choice> {
        let mut cases = Vec::new();
        while let Some(&[condition, yes, no]) =
            b.as_apply(id, Op::Select).filter(|_| cases.len() < MOST_SELECTS)
        {
            cases.push((condition, b.as_number(yes)?));
            id = no;
        }
        Some(Choice { otherwise: b.as_number(id).filter(|_| !cases.is_empty())?, cases })
    }

    /// The same choice, among what `change` makes of the constants.
    fn map(&self, b: &mut Builder, dtype: DType, change: impl Fn(f64) -> f64) -> ValueId {
        let last = b.number(dtype, change(self.otherwise));
        self.cases.iter().rev().fold(last, |rest, &(condition, value)| {
            let arms = [condition, b.number(dtype, change(value)), rest];
            b.apply(Op::Select, &arms)
        })
    }

    /// The first threshold, if the choice goes by `x` and doubles at each power of two from there.
    fn doubles_from(&self, b: &Builder, x: ValueId) -> Option<f64> {
        let threshold = |condition| {
            b.as_apply(condition, Op::Lt)
                .filter(|sides| sides[0] == x)
                .and_then(|sides| b.as_number(sides[1]))
        };
        let (first, least) = (threshold(self.cases[0].0)?, self.cases[0].1);
        let doubled = |value: f64, times: usize| value * (1 << times) as f64;
        let mut cases = self.cases.iter().enumerate();
        let doubles = cases.all(|(n, case)| {
            (threshold(case.0), case.1) == (Some(doubled(first, n)), doubled(least, n))
        }) && self.otherwise == doubled(least, self.cases.len())
            && b[x].facts.hi < doubled(first, self.cases.len());
        (doubles && first.to_bits() << 12 == 0 && (1e-30..1e30).contains(&first)).then_some(first)
    }
}

/// The divisor is a choice among powers of two, so its reciprocal is a choice too.
pub fn divide_by_choice(b: &mut Builder, p: &Proposal) -> Option<ValueId> {
    let (Op::Div, &[x, divisor]) = (p.op, p.operands) else { return None };
    let choice = Choice::of(b, divisor).filter(|_| b[divisor].facts.exact_reciprocal)?;
    let operands = [x, choice.map(b, p.dtype, f64::recip)];
    Some(b.apply(Op::Mul, &operands))
}

/// `round(x / step) * step`, where the step is a choice among moderate powers of two, and `x` is
/// neither negative nor many steps. A sum with 2^23 steps has just that spacing.
pub fn round_to_step(b: &mut Builder, p: &Proposal) -> Option<ValueId> {
    let (Op::Mul, DType::F32, &[whole, step]) = (p.op, p.dtype, p.operands) else { return None };
    let (whole, step) =
        if b.as_apply(step, Op::Round).is_some() { (step, whole) } else { (whole, step) };
    let &[x, inverse] = b.as_apply(b.as_apply(whole, Op::Round)?[0], Op::Mul)? else { return None };
    let (choice, steps, size) = (Choice::of(b, step)?, b[step].facts, b[x].facts);
    let is_moderate = steps.exact_reciprocal && steps.lo > 1e-30 && steps.hi < 1e30;
    let is_small = size.lo >= 0.0 && !size.negative_zero && size.hi <= steps.lo * STEPS_THAT_ROUND;
    if !is_moderate || !is_small || choice.map(b, p.dtype, f64::recip) != inverse {
        return None;
    }
    let large = match choice.doubles_from(b, x) {
        // The step is then a multiple of `x` with its mantissa cleared. `Max` drops a NaN, and the sum keeps it.
        Some(first) => {
            let raised = b.with_number(Op::Max, x, first / 2.0);
            let bits = b.bitcast(raised, DType::I32);
            let exponent = b.with_bits(Op::And, bits, 0x7f80_0000);
            let places =
                (choice.cases[0].1 * STEPS_THAT_ROUND / (first / 2.0)).log2().round() as i64;
            let scaled = b.with_bits(Op::Add, exponent, (places << 23) as u64);
            b.bitcast(scaled, DType::F32)
        }
        None => choice.map(b, p.dtype, |step| step * STEPS_THAT_ROUND),
    };
    let sum = b.apply(Op::Add, &[x, large]);
    Some(b.apply(Op::Sub, &[sum, large]))
}
