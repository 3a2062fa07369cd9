//! A stored word as fields of bits, each taken from some value.
//!
//! Codes are packed by shifts, masks and casts, spelled in many ways. Only where each bit ends up
//! matters, and fields that lie alike in different bytes are moved together.

use qfuse_ir::{DType, Op};
use qfuse_plan::{Expr, ValueId};

use super::bytes::EVERY_BYTE;
use super::{Lane, Selector, Term};

/// The most levels of ops that are followed.
const DEPTH: u32 = 40;
/// Fields are moved together if there are at least this many.
const TOGETHER: usize = 3;

/// Each bit of the `int` that holds a value: a bit of some value, or else 0.
pub(super) type Bits = [Bit; 32];
type Bit = Option<(ValueId, u32)>;

#[derive(Clone, Copy)]
struct Field {
    source: Lane,
    from: u32,
    to: u32,
    width: u32,
}

impl Field {
    /// What fields must share to be moved together.
    fn kind(&self) -> Option<[u32; 3]> {
        (self.from % 8 + self.width <= 8 && self.to % 8 + self.width <= 8).then_some([
            self.from,
            self.to % 8,
            self.width,
        ])
    }

    /// Whether a later field has the same bits of a low byte, and goes less than a byte further.
    fn is_near(&self, later: &Field) -> bool {
        (self.from, self.width) == (later.from, later.width)
            && self.from + self.width <= 8
            && later.to < self.to + 8
    }
}

impl Selector<'_> {
    /// A word of these integers, which have `size` bytes each. Any bytes after them are left open.
    pub(super) fn packed(&self, lanes: &[Lane], size: u32) -> Term {
        let mut fields: Vec<Field> = Vec::new();
        for (n, &(id, lane)) in (0..).zip(lanes) {
            for (at, bit) in (0..8 * size).zip(self.bits(id, DEPTH)) {
                let Some((source, from)) = bit else { continue };
                let to = n * 8 * size + at;
                match fields.last_mut() {
                    Some(last)
                        if (last.source, last.from + last.width, last.to + last.width)
                            == ((source, lane), from, to) =>
                    {
                        last.width += 1
                    }
                    _ => fields.push(Field { source: (source, lane), from, to, width: 1 }),
                }
            }
        }
        let mut terms = Vec::new();
        while let Some(&first) = fields.first() {
            let alike = |field: &Field| first.kind().is_some() && field.kind() == first.kind();
            let alike: Vec<Field> = fields.iter().copied().filter(alike).collect();
            let near: Vec<Field> =
                fields.iter().copied().filter(|it| first.is_near(it)).take(4).collect();
            let (term, together) = if alike.len() >= TOGETHER {
                (self.in_bytes(&alike), alike)
            } else if near.len() >= TOGETHER {
                (self.by_weights(&near), near)
            } else {
                (self.one_field(first), vec![first])
            };
            fields.retain(|field| together.iter().all(|moved| moved.to != field.to));
            terms.push(term);
        }
        // No two have a bit in common, and a GPU shifts and adds in one instruction.
        terms.into_iter().reduce(|sum, term| sum.infix("+", term)).unwrap_or(Term::word(0))
    }

    fn one_field(&self, Field { source, from, to, width }: Field) -> Term {
        let word = self
            .by_adding(source)
            .unwrap_or_else(|| Term::call("(unsigned)", [Term::Element(source)]));
        let is_last = from + width >= self.possible(source.0).1 || to + width == 32;
        let field = shifted(word, -(from as i32));
        shifted(
            if is_last { field } else { field.infix("&", Term::word((1 << width) - 1)) },
            to as i32,
        )
    }

    /// Whether a field is all that the byte which it is taken from can have.
    fn fills_its_byte(&self, &Field { source, from, width, .. }: &Field) -> bool {
        let ((first, end), byte) = (self.possible(source.0), from / 8 * 8);
        byte.max(first) >= from && end.min(byte + 8) <= from + width
    }

    /// Near fields get a byte each, and one instruction adds those with the weight of their places.
    fn by_weights(&self, fields: &[Field]) -> Term {
        let Field { from, to, width, .. } = fields[0];
        let mut word = self.bytes([0, 1, 2, 3].map(|n| fields[n.min(fields.len() - 1)].source));
        if !fields.iter().all(|field| self.fills_its_byte(field)) {
            word = word.infix("&", Term::word((((1 << width) - 1) << from) * EVERY_BYTE));
        }
        let weights = fields.iter().rev().fold(0, |all, field| all << 8 | 1 << (field.to - to));
        shifted(Term::call("weigh_bytes", [word, Term::word(weights)]), to as i32 - from as i32)
    }

    fn in_bytes(&self, fields: &[Field]) -> Term {
        let Field { from, to, width, .. } = fields[0];
        let of_byte = |byte| fields.iter().find(|field| field.to / 8 == byte).unwrap_or(&fields[0]);
        let sources = [0, 1, 2, 3].map(|byte| of_byte(byte).source);
        let word = match from / 8 {
            0 => self.bytes(sources),
            byte => Term::call(format!("pack_bytes<{byte}>"), sources.map(Term::Element)),
        };
        let moved = shifted(word, (to % 8) as i32 - (from % 8) as i32);
        let mask = fields.iter().map(|field| ((1 << width) - 1) << field.to).sum();
        if fields.len() == 4 && fields.iter().all(|field| self.fills_its_byte(field)) {
            moved
        } else {
            moved.infix("&", Term::word(mask))
        }
    }

    /// The first bit of a value that may be set, and the one after the last.
    fn possible(&self, id: ValueId) -> (u32, u32) {
        let value = &self.kernel[id];
        let (lo, hi) = self.range(id);
        match value.dtype {
            dtype if dtype.is_float() => (0, dtype.bits()),
            _ if lo >= 0.0 => (value.facts.low_zeros, 32 - (hi as u32).leading_zeros()),
            _ => (value.facts.low_zeros, 32),
        }
    }

    /// Its least and greatest value. This knows that a GPU converts NaN to 0, and saturates.
    fn range(&self, id: ValueId) -> (f64, f64) {
        let facts = self.kernel[id].facts;
        let (lo, hi) = match self.applied(id) {
            Some((Op::Cast(DType::I32), &[x])) if self.kernel[x].dtype == DType::F32 => {
                (self.kernel[x].facts.lo.trunc().min(0.0), self.kernel[x].facts.hi.trunc().max(0.0))
            }
            Some((op @ (Op::Min | Op::Max), &[x, bound])) => {
                let Some(bound) = self.number(bound) else { return (facts.lo, facts.hi) };
                let (clamp, (lo, hi)) =
                    (if op == Op::Min { f64::min } else { f64::max }, self.range(x));
                (clamp(lo, bound), clamp(hi, bound))
            }
            _ => (facts.lo, facts.hi),
        };
        (lo.max(facts.lo), hi.min(facts.hi))
    }

    fn bits(&self, id: ValueId, depth: u32) -> Bits {
        if let Some(&known) = self.known_bits.borrow().get(&id) {
            return known;
        }
        let (first, end) = self.possible(id);
        let itself = || {
            std::array::from_fn(|n| (first..end).contains(&(n as u32)).then_some((id, n as u32)))
        };
        let bits = depth
            .checked_sub(1)
            .and_then(|depth| self.moved_bits(id, depth))
            .unwrap_or_else(itself);
        self.known_bits.borrow_mut().insert(id, bits);
        bits
    }

    /// Those of an op that only moves or drops its operands' bits.
    fn moved_bits(&self, id: ValueId, depth: u32) -> Option<Bits> {
        let ((op, operands), to) = (self.applied(id)?, self.kernel[id].dtype);
        let from = self.kernel[operands[0]].dtype;
        let is_held_as_int =
            |dtype: DType| dtype.size() <= 4 && !matches!(dtype, DType::F32 | DType::Bool);
        (is_held_as_int(from) && is_held_as_int(to)).then_some(())?;
        let constant = match self.kernel[operands[operands.len() - 1]].expr {
            Expr::Const(bits) => Some(bits as usize),
            _ => None,
        };
        let x = || self.bits(operands[0], depth);
        let each = |bit: &dyn Fn(&Bits, usize) -> Bit| {
            let x = x();
            Some(std::array::from_fn(|n| bit(&x, n)))
        };
        match (op, constant) {
            (Op::Cast(_), _) if from.is_float() || to.is_float() => None,
            (Op::Cast(_) | Op::Bitcast(_), _) => {
                let (top, is_signed) =
                    (to.bits() as usize - 1, matches!(to, DType::I8 | DType::I16));
                each(&|x, n| x[n.min(top)].filter(|_| n <= top || is_signed))
            }
            (Op::Shl, Some(by @ 0..32)) => each(&|x, n| x[n.checked_sub(by)?]),
            (Op::Shr, Some(by @ 0..32)) => each(&|x, n| x[(n + by).min(31)]),
            (Op::ShrU, Some(by @ 0..32)) => each(&|x, n| *x.get(n + by)?),
            (Op::And, Some(mask)) => each(&|x, n| x[n].filter(|_| mask >> n & 1 == 1)),
            (Op::Or | Op::Xor | Op::Add, None) => {
                let (x, y) = (x(), self.bits(operands[1], depth));
                let are_apart = x.iter().zip(&y).all(|(a, b)| a.is_none() || b.is_none());
                are_apart.then(|| std::array::from_fn(|n| x[n].or(y[n])))
            }
            _ => None,
        }
    }
}

fn shifted(word: Term, left: i32) -> Term {
    match left {
        0 => word,
        _ => word.infix(if left > 0 { "<<" } else { ">>" }, Term::Literal(left.abs().to_string())),
    }
}
