//! Exact rewrites of what leads up to a cast to a narrow integer, which keeps only low bits.
//!
//! They follow only values that have one user, so nothing is computed twice.

use qfuse_ir::{DType, Op, scalar};
use qfuse_plan::{Builder, Expr, Facts, Kernel, Rewrite, ValueId};

/// No whole number that is carried in a float's low bits is larger than this, and nor is any step
/// on the way to it, of which there are at most [`STEPS`].
const SMALL: f64 = 65536.0;
const STEPS: u32 = 16;

pub fn rewrite(kernel: &Kernel) -> Kernel {
    let users = kernel.users();
    kernel.map(|b, value, images| match &value.expr {
        Expr::Apply(Op::Cast(to), operands)
            if to.is_int() && to.size() < 4 && kernel[operands[0]].dtype == DType::I32 =>
        {
            let low =
                Pass { kernel, users: &users, images, b }.keep_low_bits(operands[0], to.bits());
            Some(b.cast(low, *to))
        }
        _ => None,
    })
}

struct Pass<'a> {
    kernel: &'a Kernel,
    users: &'a [u32],
    images: &'a [ValueId],
    b: &'a mut Builder,
}

/// The number whose last bit is worth 1, with room for a small number of either sign.
fn magic(dtype: DType) -> f64 {
    1.5 * if dtype == DType::F64 { 2f64.powi(52) } else { 2f64.powi(23) }
}

fn is_small_and_whole(facts: &Facts) -> bool {
    facts.whole && facts.size() <= SMALL
}

/// `(x >> down & mask) << up` with one shift, where all but `x` are constants.
fn move_field(b: &mut Builder, [field, up]: [ValueId; 2]) -> Option<ValueId> {
    let constant = |id: ValueId| if let Expr::Const(bits) = b[id].expr { Some(bits) } else { None };
    let with_constant = |id: ValueId| match &b[id].expr {
        Expr::Apply(op, operands) => Some((*op, operands[0], constant(*operands.get(1)?)?)),
        _ => None,
    };
    let (Op::And, shifted, mask) = with_constant(field)? else { return None };
    let (right @ (Op::Shr | Op::ShrU), x, down @ 0..32) = with_constant(shifted)? else {
        return None;
    };
    let up = constant(up).filter(|&up| up < 32)?;
    let moved = b.with_bits(if up > down { Op::Shl } else { right }, x, up.abs_diff(down));
    Some(b.with_bits(Op::And, moved, ((mask as u32) << up).into()))
}

impl<'a> Pass<'a> {
    /// The op and the operands of a value that has one user.
    fn private(&self, id: ValueId) -> Option<(Op, &'a [ValueId])> {
        match &self.kernel[id].expr {
            Expr::Apply(op, operands) if self.users[id.index()] == 1 => Some((*op, operands)),
            _ => None,
        }
    }

    fn image(&self, id: ValueId) -> ValueId {
        self.images[id.index()]
    }

    fn number(&self, id: ValueId) -> Option<f64> {
        let Expr::Const(bits) = self.kernel[id].expr else { return None };
        Some(scalar::to_f64(self.kernel[id].dtype, bits))
    }

    /// An `I32` with the same low `count` bits. Sums, products, logic and left shifts carry
    /// nothing downwards, so their operands need no more.
    fn keep_low_bits(&mut self, id: ValueId, count: u32) -> ValueId {
        let Some((op, operands)) = self.private(id) else { return self.image(id) };
        let (x, from) = (operands[0], self.kernel[operands[0]].dtype);
        let simpler = match op {
            Op::Cast(_) if from.is_float() => self.round_by_adding(x),
            _ if !self.b.may(Rewrite::KeepLowBits) => None,
            Op::Cast(_) if from.is_int() && from.bits() >= count => match self.private(x) {
                Some((Op::Cast(_), &[wide])) if self.kernel[wide].dtype == DType::I32 => {
                    Some(self.keep_low_bits(wide, count))
                }
                _ => None,
            },
            Op::Add | Op::Sub | Op::Mul | Op::And | Op::Or | Op::Xor => {
                let low = [x, operands[1]].map(|operand| self.keep_low_bits(operand, count));
                Some(self.b.apply(op, &low))
            }
            Op::Shl => {
                let shift = [self.keep_low_bits(x, count), self.image(operands[1])];
                let moved = self.private(x).and_then(|_| move_field(self.b, shift));
                moved.or_else(|| Some(self.b.apply(op, &shift)))
            }
            Op::Select => {
                let [yes, no] = [1, 2].map(|arm| self.keep_low_bits(operands[arm], count));
                Some(self.b.apply(op, &[self.image(x), yes, no]))
            }
            _ => None,
        };
        simpler.unwrap_or(self.image(id))
    }

    /// A small whole float comes from a rounding. Adding the magic number there does the rounding
    /// and the conversion at once, and leaves the integer in the low 16 bits.
    fn round_by_adding(&mut self, x: ValueId) -> Option<ValueId> {
        let value = &self.kernel[x];
        if !self.b.may(Rewrite::RoundByAdding) || !is_small_and_whole(&value.facts) {
            return None;
        }
        let biased = self.biased(x, STEPS, [f64::NEG_INFINITY, f64::INFINITY])?;
        let bits = self.b.bitcast(biased, DType::raw(value.dtype.size()));
        Some(self.b.cast(bits, DType::I32))
    }

    /// A whole value plus the magic number, if a rounding is saved on the way. `limits` are those
    /// of the clamps that directly follow.
    ///
    /// The sum is inexact for a value past 2^22, but stays on its side of every small bound. Since
    /// the result is small, some clamp has then replaced it.
    fn biased(&mut self, id: ValueId, steps: u32, limits: [f64; 2]) -> Option<ValueId> {
        const NONE: [f64; 2] = [f64::NEG_INFINITY, f64::INFINITY];
        let (kernel, (op, operands)) = (self.kernel, self.private(id)?);
        let (dtype, steps) = (kernel[id].dtype, steps.checked_sub(1)?);
        let small = |id: ValueId| is_small_and_whole(&kernel[id].facts);
        match (op, operands) {
            (Op::Round, &[x]) => Some(self.add_magic(x, 0.0, limits)),
            (Op::Add | Op::Sub, &[x, step]) if small(step) => {
                // An even step leaves ties as they were.
                let even = self.number(step).filter(|step| step % 2.0 == 0.0);
                if let (Some((Op::Round, &[inner])), Some(step)) = (self.private(x), even) {
                    return Some(self.add_magic(
                        inner,
                        if op == Op::Add { step } else { -step },
                        NONE,
                    ));
                }
                let biased = self.biased(x, steps, NONE)?;
                Some(self.b.apply(op, &[biased, self.image(step)]))
            }
            (Op::Min | Op::Max | Op::Minimum | Op::Maximum, &[first, second]) => {
                let side = usize::from(self.number(first).is_none());
                let bound = self.number(operands[side]).filter(|_| small(operands[side]))?;
                // With its bound second, an ordered clamp drops NaN, so it must stay where it is.
                let limits = match op {
                    Op::Min | Op::Max if side == 1 => NONE,
                    Op::Min | Op::Minimum => [limits[0], limits[1].min(bound)],
                    _ => [limits[0].max(bound), limits[1]],
                };
                let mut biased = [self.biased([second, first][side], steps, limits)?; 2];
                biased[side] = self.b.number(dtype, bound + magic(dtype));
                Some(self.b.apply(op, &biased))
            }
            (Op::Select, &[condition, yes, no]) => {
                let arms = [yes, no].map(|arm| (arm, self.biased(arm, steps, NONE)));
                arms[0].1.or(arms[1].1)?;
                let [yes, no] = arms.map(|(arm, biased)| {
                    biased.unwrap_or_else(|| {
                        self.b.with_number(Op::Add, self.image(arm), magic(dtype))
                    })
                });
                Some(self.b.apply(op, &[self.image(condition), yes, no]))
            }
            _ => None,
        }
    }

    /// `x` plus the magic number and an even offset.
    fn add_magic(&mut self, x: ValueId, offset: f64, limits: [f64; 2]) -> ValueId {
        let dtype = self.kernel[x].dtype;
        let addend = self.b.number(dtype, magic(dtype) + offset);
        let rounded = self.round_to_bf16_by_splitting(x, limits).unwrap_or(self.image(x));
        let sum = self.b.apply(Op::Add, &[rounded, addend]);
        match self.private(x) {
            // A product with a power of two is exact wherever it is neither tiny nor huge.
            Some((Op::Mul, &[a, factor])) if self.kernel[factor].facts.exact_reciprocal => {
                let fused = self.b.apply(Op::Fma, &[self.image(a), self.image(factor), addend]);
                self.b.assume(fused, self.b[sum].facts);
                fused
            }
            _ => sum,
        }
    }

    /// A value is rounded to bf16 and then to a whole number, and is or will be bounded by numbers
    /// that bf16 has. Clamped first, it can't overflow `65536 x - round(65535 x)`, which is `x` in
    /// 8 bits with ties to even. That differs only in subnormals and the sign of a zero.
    fn round_to_bf16_by_splitting(&mut self, id: ValueId, limits: [f64; 2]) -> Option<ValueId> {
        let (Op::Cast(DType::F32), &[narrow]) = self.private(id)? else { return None };
        let (Op::Cast(DType::BF16), &[x]) = self.private(narrow)? else { return None };
        let facts = self.kernel[id].facts;
        let [lo, hi] = [limits[0].max(facts.lo), limits[1].min(facts.hi)];
        let in_bf16 = |value| scalar::to_f64(DType::BF16, scalar::from_f64(DType::BF16, value));
        let usable =
            lo <= hi && [lo, hi].iter().all(|&end| end.abs() <= SMALL && in_bf16(end) == end);
        if !usable || !self.b.may(Rewrite::RoundToBf16BySplitting) {
            return None;
        }
        let x = self.image(x);
        let bounds = [lo, hi].map(|end| self.b.number(DType::F32, end));
        let raised = self.b.apply(Op::Max, &[bounds[0], x]);
        let x = self.b.apply(Op::Min, &[bounds[1], raised]);
        let operands =
            [x, self.b.number(DType::F32, 65536.0), self.b.with_number(Op::Mul, x, -65535.0)];
        let rounded = self.b.apply(Op::Fma, &operands);
        let mut known = self.b[rounded].facts;
        (known.lo, known.hi) = (lo, hi);
        self.b.assume(rounded, known);
        Some(rounded)
    }
}
