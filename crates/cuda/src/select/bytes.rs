//! The four bytes of a stored word, computed together.

use qfuse_ir::{DType, Op};
use qfuse_plan::{Rewrite, ValueId};

use super::{Lane, Selector, Term};
use crate::Architecture;

/// The most levels of ops in one expression.
const DEPTH: u32 = 16;
/// Multiplies a byte into all four places.
pub(super) const EVERY_BYTE: u32 = 0x0101_0101;

/// An integer that is a source within constant bounds.
struct Clamped {
    source: ValueId,
    lo: f64,
    hi: f64,
}

impl Selector<'_> {
    /// A word of the low byte of each lane.
    pub(super) fn bytes(&self, lanes: [Lane; 4]) -> Term {
        let wide = match self.shared_op(lanes) {
            Some((Op::Cast(to @ (DType::E4M3 | DType::E5M2)), x)) => {
                let two = |x: &[Lane]| {
                    Term::call(format!("pack_{to}"), x.iter().copied().map(Term::Element))
                };
                Some(Term::call("pack_halves", x[0].chunks(2).map(two)))
            }
            _ if self.kernel.switches.is_on(Rewrite::ComputeInBytes) => self.wide(lanes, DEPTH),
            _ => None,
        };
        wide.unwrap_or_else(|| one_by_one(lanes))
    }

    /// The same, if some conversion beneath can leave its results side by side. Logic, sums and
    /// left shifts carry nothing downwards, so they need only their operands' low bytes.
    fn wide(&self, lanes: [Lane; 4], depth: u32) -> Option<Term> {
        if let Some(word) = self.saturated(lanes).or_else(|| self.negative(lanes)) {
            return Some(word);
        }
        let ((op, operands), depth) = (self.shared_op(lanes)?, depth.checked_sub(1)?);
        let is_private = lanes.iter().all(|lane| self.users[lane.0.index()] == 1);
        if !is_private || !self.kernel[operands[0][0].0].dtype.is_int() {
            return None;
        }
        let sides = || {
            let words = [0, 1].map(|side| self.wide(operands[side], depth));
            words.iter().any(Option::is_some).then_some(())?;
            let [left, right] = words;
            let plain = |x| self.common(x).map_or_else(|| one_by_one(x), |x| every_byte(x as i64));
            Some([
                left.unwrap_or_else(|| plain(operands[0])),
                right.unwrap_or_else(|| plain(operands[1])),
            ])
        };
        match op {
            Op::Cast(to) | Op::Bitcast(to) if to.is_int() => self.wide(operands[0], depth),
            Op::And => sides().map(|[a, b]| a.infix("&", b)),
            Op::Or => sides().map(|[a, b]| a.infix("|", b)),
            Op::Xor => sides().map(|[a, b]| a.infix("^", b)),
            Op::Add => sides().map(|both| Term::call("add_bytes", both)),
            Op::Shl => {
                let places = self.common(operands[1]).filter(|n| (0.0..8.0).contains(n))? as i64;
                let kept = self.wide(operands[0], depth)?.infix("&", every_byte(0xff >> places));
                Some(kept.infix("<<", Term::Literal(places.to_string())))
            }
            _ => None,
        }
    }

    /// The constant that every lane is, if it is small.
    fn common(&self, lanes: [Lane; 4]) -> Option<f64> {
        let same = lanes.iter().all(|lane| lane.0 == lanes[0].0);
        self.number(lanes[0].0).filter(|x| same && x.abs() <= i32::MAX as f64)
    }

    fn clamped(&self, id: ValueId) -> Clamped {
        if let Some((op @ (Op::Min | Op::Max), &[x, bound])) = self.applied(id)
            && let Some(bound) = self.number(bound)
        {
            let inner = self.clamped(x);
            let apply = |end: f64| if op == Op::Min { end.min(bound) } else { end.max(bound) };
            return Clamped { lo: apply(inner.lo), hi: apply(inner.hi), ..inner };
        }
        Clamped { source: id, lo: f64::NEG_INFINITY, hi: f64::INFINITY }
    }

    /// Integers that a byte has. One instruction clamps and packs two, and from sm_86 on it also
    /// rounds and converts them, provided that any tighter clamp comes before it. NaN gives 0.
    fn saturated(&self, lanes: [Lane; 4]) -> Option<Term> {
        lanes.iter().all(|lane| self.kernel[lane.0].dtype == DType::I32).then_some(())?;
        [DType::U8, DType::I8].into_iter().find_map(|byte| {
            let operands = lanes.iter().map(|&lane| self.for_saturating(lane, byte));
            Some(Term::call(format!("saturate_{byte}"), operands.collect::<Option<Vec<_>>>()?))
        })
    }

    fn for_saturating(&self, (id, lane): Lane, byte: DType) -> Option<Term> {
        let Clamped { source, lo, hi } = self.clamped(id);
        let float = self.beneath(source, Op::Cast(DType::I32));
        // The clamp moves ahead of the conversion, where a NaN passes it and then becomes 0.
        let keeps_nan = self.architecture >= Architecture::AMPERE && lo <= 0.0 && hi >= 0.0;
        let float = float.filter(|&x| keeps_nan && self.kernel[x].dtype == DType::F32);
        (float.is_some() || source != id).then_some(())?;
        let facts = self.kernel[float.unwrap_or(source)].facts;
        let (least, most) = (byte.int_range().0 as f64, byte.int_range().1 as f64);
        let fits = |end: f64| (least..=most).contains(&end.trunc().clamp(lo, hi));
        (fits(facts.lo) && fits(facts.hi)).then_some(())?;

        let rounded = float.and_then(|x| self.beneath(x, Op::Round));
        let unclamped = rounded.or(float).unwrap_or(source);
        let mut term = Term::Element((unclamped, lane));
        // NVRTC 13 merges a maximum with 0 into a conversion to u8, and a GPU refuses the result as
        // an illegal instruction. A minimum keeps the two apart.
        let kept_apart = float.is_some() && byte == DType::U8 && !self.is_no_maximum(unclamped);
        let lowers = hi < most.min(facts.hi) || kept_apart;
        let (raise, lower, suffix) =
            if float.is_some() { ("maximum", "minimum", ".0f") } else { ("max", "min", "") };
        for (acts, name, bound) in
            [(lo > least.max(facts.lo), raise, lo), (lowers, lower, hi.min(most))]
        {
            if acts {
                term = Term::call(name, [term, Term::Literal(format!("{bound}{suffix}"))]);
            }
        }
        Some(match (rounded, float) {
            (Some(_), _) => Term::call("nearest_int", [term]),
            (_, Some(_)) => Term::call("__float2int_rz", [term]),
            _ => term,
        })
    }

    /// A small natural number that comes from a whole float. A sum converts it, eight times as fast.
    pub(super) fn by_adding(&self, (id, lane): Lane) -> Option<Term> {
        let Clamped { source, lo, hi } = self.clamped(id);
        let float = self.beneath(source, Op::Cast(DType::I32))?;
        let facts = self.kernel[float].facts;
        let is_small = lo <= 0.0
            && lo.max(facts.lo) >= 0.0
            && (0.0..65536.0).contains(&hi.min(facts.hi))
            && hi >= 0.0;
        (is_small && facts.whole && self.kernel[float].dtype == DType::F32).then_some(())?;
        let mut term = Term::Element((self.beneath(float, Op::Round).unwrap_or(float), lane));
        if hi < facts.hi {
            term = Term::call("minimum", [term, Term::Literal(format!("{hi}.0f"))]);
        }
        Some(Term::call("natural_of", [term]))
    }

    /// Whether no simplification can make a float the result of a maximum.
    fn is_no_maximum(&self, id: ValueId) -> bool {
        let Some((op, operands)) = self.applied(id) else { return true };
        let is_neutral = |x: &ValueId| matches!(self.number(*x).map(f64::abs), Some(0.0 | 1.0));
        match op {
            Op::Add | Op::Sub | Op::Mul | Op::Div => !operands.iter().any(is_neutral),
            _ => op == Op::Cast(DType::F32) && self.kernel[operands[0]].dtype.is_narrow_float(),
        }
    }

    /// `x < 0 ? flag : 0`, which is how a small float's sign gets into its code.
    fn negative(&self, lanes: [Lane; 4]) -> Option<Term> {
        let (Op::Select, arms) = self.shared_op(lanes)? else { return None };
        let (Op::Lt, sides) = self.shared_op(arms[0])? else { return None };
        let flag = self.common(arms[1])? as i64 & 0xff;
        let matches = self.common(arms[2]) == Some(0.0)
            && self.common(sides[1]) == Some(0.0)
            && self.kernel[sides[0][0].0].dtype == DType::F32;
        let ones = sides[0].map(|x| Term::call("is_negative", [Term::Element(x)]));
        matches.then(|| Term::call("saturate_u8", ones).infix("*", Term::word(flag as u32)))
    }
}

fn one_by_one(lanes: [Lane; 4]) -> Term {
    Term::call("pack_bytes", lanes.map(Term::Element))
}

fn every_byte(low: i64) -> Term {
    Term::word(low as u8 as u32 * EVERY_BYTE)
}
