//! Arithmetic on two 16-bit floats in one word.
//!
//! Eager computes in f32 and then rounds to 16 bits. For a sum, a difference or a product of 16-bit
//! operands that is the same as rounding once, since f32 has more than twice their digits.

use qfuse_ir::{DType, Op, scalar};
use qfuse_plan::{Axis, Expr, Rewrite, ValueId};

use super::{Form, Lane, Selector, Term};
use crate::Architecture;

/// The most levels of ops in one expression.
const DEPTH: u32 = 8;

impl Selector<'_> {
    fn has_pairs(&self, dtype: DType) -> bool {
        matches!(dtype, DType::BF16 | DType::F16)
            && self.architecture >= Architecture::AMPERE
            && self.kernel.switches.is_on(Rewrite::ComputeInPairs)
    }

    /// The fastest axis of a value, if a thread holds neighbours along it.
    pub(super) fn pair_axis(&self, id: ValueId) -> Option<Axis> {
        self.kernel[id].axes.iter().rev().find(|&axis| self.splits[axis].vector > 1)
    }

    /// For a rounding to 16 bits of arithmetic that can be done in pairs, its lanes and their axis.
    pub(super) fn paired(&self, id: ValueId) -> Option<([Lane; 2], Axis)> {
        let dtype = self.kernel[id].dtype;
        let x = self.beneath(id, Op::Cast(dtype)).filter(|_| self.has_pairs(dtype))?;
        let lanes = [(x, 0), (x, 1)];
        self.narrow_op(lanes, dtype).and(self.pair_axis(id)).map(|axis| (lanes, axis))
    }

    pub(super) fn pair(&self, id: ValueId) -> Option<Form> {
        let (lanes, axis) = self.paired(id)?;
        Some(Form::Pair(self.arithmetic(lanes, self.kernel[id].dtype, DEPTH)?, axis))
    }

    /// A word of two values of a 16-bit dtype.
    pub(super) fn halves(&self, lanes: [Lane; 2]) -> Term {
        let unpaired = lanes.iter().all(|lane| self.paired(lane.0).is_none());
        match self.shared_op(lanes) {
            Some((Op::Cast(to), x)) if to.is_float() && unpaired => converted(x[0], to),
            _ if self.kernel[lanes[0].0].dtype.is_float() => {
                Term::call("join_halves", lanes.map(Term::Element))
            }
            _ => Term::call("pack_halves", lanes.map(Term::Element)),
        }
    }

    /// Two f32 values, rounded to `dtype`.
    fn rounded(&self, lanes: [Lane; 2], dtype: DType, depth: u32) -> Term {
        if let Some(narrow) = self.widened_from(lanes, dtype) {
            return self.halves(narrow);
        }
        if let [Some(low), Some(high)] = lanes.map(|lane| self.number(lane.0)) {
            let [low, high] = [low, high].map(|x| scalar::from_f64(dtype, x) as u32);
            return Term::word(low | high << 16);
        }
        self.arithmetic(lanes, dtype, depth).unwrap_or_else(|| converted(lanes, dtype))
    }

    fn widened_from(&self, lanes: [Lane; 2], dtype: DType) -> Option<[Lane; 2]> {
        let (op, operands) = self.shared_op(lanes)?;
        (op == Op::Cast(DType::F32) && self.kernel[operands[0][0].0].dtype == dtype)
            .then(|| operands[0])
    }

    /// The one op that gives both lanes, and its operands, if `dtype` has them all. Only a value
    /// with one user is followed, so that none is computed twice.
    fn narrow_op(&self, lanes: [Lane; 2], dtype: DType) -> Option<(Op, Vec<[Lane; 2]>)> {
        let (op, operands) = self.shared_op(lanes)?;
        let is_private = lanes.iter().all(|lane| self.users[lane.0.index()] == 1);
        let fit = operands.iter().flatten().all(|lane| self.kernel[lane.0].facts.fits(dtype));
        let exists = matches!(op, Op::Add | Op::Sub | Op::Mul | Op::Minimum | Op::Maximum);
        (is_private && fit && exists).then_some((op, operands))
    }

    /// Two results of such an op, rounded to `dtype`.
    fn arithmetic(&self, lanes: [Lane; 2], dtype: DType, depth: u32) -> Option<Term> {
        let ((op, operands), depth) = (self.narrow_op(lanes, dtype)?, depth.checked_sub(1)?);
        let words = operands.iter().map(|&x| self.rounded(x, dtype, depth));
        Some(Term::call(format!("{op}_{dtype}x2"), words))
    }

    /// A minimum or a maximum of widened 16-bit floats, or of their sizes.
    pub(super) fn extreme_of_pairs(&self, id: ValueId) -> Option<Form> {
        let Expr::Reduce(op @ (Op::Minimum | Op::Maximum), operand, _) = self.kernel[id].expr
        else {
            return None;
        };
        let parts = self.kernel.leaves(op, operand);
        let (words, axis): (Vec<[Lane; 2]>, _) = match parts.as_chunks() {
            (twos, []) => (twos.iter().map(|&[a, b]| [(a, 0), (b, 0)]).collect(), None),
            _ => {
                (parts.iter().map(|&x| [(x, 0), (x, 1)]).collect(), Some(self.pair_axis(operand)?))
            }
        };
        let of = |dtype: DType| {
            let word = |&lanes: &[Lane; 2]| match self.shared_op(lanes)? {
                (Op::Abs, x) => {
                    let signed = self.halves(self.widened_from(x[0], dtype)?);
                    Some(Term::call(format!("abs_{dtype}x2"), [signed]))
                }
                _ => Some(self.halves(self.widened_from(lanes, dtype)?)),
            };
            let terms = words.iter().map(word).collect::<Option<_>>()?;
            self.has_pairs(dtype).then_some(Form::Extreme(terms, dtype, axis))
        };
        of(DType::BF16).or_else(|| of(DType::F16))
    }
}

fn converted(lanes: [Lane; 2], dtype: DType) -> Term {
    Term::call(format!("pack_{dtype}"), lanes.map(Term::Element))
}
