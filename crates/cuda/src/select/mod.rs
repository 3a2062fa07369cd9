//! Instruction selection: which values are computed together, or several lanes at a time.
//!
//! A GPU has half the throughput for minima, conversions and logic that it has for f32 arithmetic,
//! and those are most of a quantizer. So they are done on whole words where the bits are the same:
//! on two 16-bit floats (`pairs`), or on the four bytes of a stored word (`bytes`). Packed codes
//! are put in place by the bit (`fields`).

mod bytes;
mod fields;
mod pairs;
mod term;

use std::cell::RefCell;

use qfuse_ir::{DType, Op, scalar};
use qfuse_plan::division::{self, Method};
use qfuse_plan::{Axis, Expr, Kernel, Rewrite, ValueId};
use rustc_hash::FxHashMap;

use crate::Architecture;
use crate::schedule::Split;
use crate::streams::Stream;
pub use term::{Lane, Term};

/// A reciprocal pays for itself once a thread has this many dividends for it.
const SHARED_BY: i64 = 4;

/// How a value is computed.
pub enum Form {
    /// As its expression says.
    Plain,
    /// One element at a time, with an operand's op folded in.
    Folded(Term),
    /// As a word of two neighbours along an axis.
    Pair(Term, Axis),
    /// With the reciprocal of a shared divisor.
    Quotient(Method),
    /// From `E4M3`, two neighbours along an axis at a time.
    Widened(Axis),
    /// As square roots that share one test of their operands.
    Root,
    /// An extreme of these words of two floats, whose lanes are neighbours if there is an axis.
    Extreme(Vec<Term>, DType, Option<Axis>),
    /// A sum of the squares of this value.
    Squares(ValueId),
}

impl Form {
    pub fn method(&self) -> Option<&Method> {
        if let Form::Quotient(method) = self { Some(method) } else { None }
    }
}

/// The load of a quotient's dividend, if one instruction makes an f32 of that wherever it is needed.
/// An f16 may take two. Kernels with loops or shared draws are quicker without this.
pub fn loaded_dividend(kernel: &Kernel, quotient: ValueId) -> Option<ValueId> {
    let mut x = kernel[quotient].expr.operands()[0];
    if let Expr::Apply(Op::Cast(DType::F32), ref narrow) = kernel[x].expr {
        x = narrow[0];
    }
    let is_loaded = matches!(kernel[x].dtype, DType::BF16 | DType::F32)
        && matches!(kernel[x].expr, Expr::Load(_));
    (is_loaded && kernel.serial.is_empty() && crate::sharing::shared(kernel).is_none()).then_some(x)
}

pub struct Selector<'a> {
    kernel: &'a Kernel,
    splits: &'a [Split],
    architecture: Architecture,
    /// How many ops and effects use each value.
    users: Vec<u32>,
    known_bits: RefCell<FxHashMap<ValueId, fields::Bits>>,
}

impl<'a> Selector<'a> {
    pub fn new(kernel: &'a Kernel, splits: &'a [Split], architecture: Architecture) -> Self {
        Selector {
            kernel,
            splits,
            architecture,
            users: kernel.users(),
            known_bits: RefCell::default(),
        }
    }

    pub fn form(&self, id: ValueId) -> Form {
        let special = match self.kernel[id].expr {
            Expr::Reduce(Op::Add, operand, _) => self.squares(operand),
            Expr::Reduce(..) => self.extreme_of_pairs(id),
            Expr::Apply(Op::Div, _) => self.quotient(id),
            Expr::Apply(Op::Cast(DType::F32), ref x) if self.kernel[x[0]].dtype == DType::E4M3 => {
                self.pair_axis(id).map(Form::Widened)
            }
            Expr::Apply(Op::Sqrt, _) => (self.kernel[id].dtype == DType::F32
                && self.held(id) >= 2 * SHARED_BY)
                .then_some(Form::Root),
            Expr::Apply(..) => self.pair(id).or_else(|| self.folded(id).map(Form::Folded)),
            _ => None,
        };
        special.unwrap_or(Form::Plain)
    }

    /// The values that a form of `id` reads.
    pub fn inputs(&self, id: ValueId, form: &Form) -> Vec<ValueId> {
        match form {
            Form::Plain | Form::Root | Form::Widened(_) => self.kernel[id].expr.operands().to_vec(),
            Form::Quotient(method) => [self.kernel[id].expr.operands(), method.bounds()].concat(),
            Form::Folded(term) | Form::Pair(term, _) => term.inputs(),
            Form::Extreme(terms, ..) => terms.iter().flat_map(Term::inputs).collect(),
            Form::Squares(x) => vec![*x],
        }
    }

    /// The words of a stored run that has `vector` positions.
    pub fn words(&self, stream: &Stream, vector: i64) -> Vec<Term> {
        let lanes: Vec<Lane> =
            (0..vector).flat_map(|lane| stream.values.iter().map(move |&id| (id, lane))).collect();
        let each = |name: &str, lane: &Lane| Term::call(name, [Term::Element(*lane)]);
        let size = stream.dtype.size();
        let by_fields =
            self.kernel.switches.is_on(Rewrite::ComputeInBytes) && stream.dtype.is_int();
        // A short last word is filled up with its last lane.
        fn filled<const N: usize>(lanes: &[Lane]) -> [Lane; N] {
            std::array::from_fn(|n| lanes[n.min(lanes.len() - 1)])
        }
        match (stream.dtype, size) {
            (_, 1 | 4) if by_fields => {
                lanes.chunks(4 / size as usize).map(|word| self.packed(word, size as u32)).collect()
            }
            (_, 1) => lanes.chunks(4).map(|word| self.bytes(filled(word))).collect(),
            (_, 2) => lanes.chunks(2).map(|word| self.halves(filled(word))).collect(),
            (_, 4) => lanes.iter().map(|lane| each("word_of", lane)).collect(),
            _ => lanes.iter().flat_map(|x| [each("word_of", x), each("top_word_of", x)]).collect(),
        }
    }

    fn applied(&self, id: ValueId) -> Option<(Op, &'a [ValueId])> {
        match &self.kernel[id].expr {
            Expr::Apply(op, operands) => Some((*op, operands)),
            _ => None,
        }
    }

    /// The operand of a value that applies `wanted`.
    fn beneath(&self, id: ValueId, wanted: Op) -> Option<ValueId> {
        self.applied(id).filter(|applied| applied.0 == wanted).map(|applied| applied.1[0])
    }

    /// The op that every lane applies, and the lanes of each operand.
    fn shared_op<const N: usize>(&self, lanes: [Lane; N]) -> Option<(Op, Vec<[Lane; N]>)> {
        let (op, first) = self.applied(lanes[0].0)?;
        let from = self.kernel[first[0]].dtype;
        let alike = |&(id, _): &Lane| {
            self.beneath(id, op).is_some_and(|operand| self.kernel[operand].dtype == from)
        };
        let operand = |n| lanes.map(|(id, lane)| (self.kernel[id].expr.operands()[n], lane));
        lanes.iter().all(alike).then(|| (op, (0..first.len()).map(operand).collect()))
    }

    fn number(&self, id: ValueId) -> Option<f64> {
        let Expr::Const(bits) = self.kernel[id].expr else { return None };
        Some(scalar::to_f64(self.kernel[id].dtype, bits))
    }

    fn folded(&self, id: ValueId) -> Option<Term> {
        let (op, operands) = self.applied(id)?;
        let (name, x) = match (op, self.applied(operands[0])?) {
            (Op::Cast(DType::F32), (Op::Cast(DType::BF16), x))
                if self.paired(operands[0]).is_none() =>
            {
                ("round_bf16", x[0])
            }
            (Op::Cast(DType::I32), (Op::Round, x)) => ("nearest_int", x[0]),
            _ => return None,
        };
        Some(Term::call(name, [Term::Element((x, 0))]))
    }

    fn held(&self, id: ValueId) -> i64 {
        self.kernel[id].axes.iter().map(|axis| self.splits[axis].registers()).product()
    }

    fn quotient(&self, id: ValueId) -> Option<Form> {
        let sharers = division::sharers(self.kernel, id, |axis| self.splits[axis].registers());
        let divisor = self.kernel[id].expr.operands()[1];
        // A plain division branches on its operands, so a thread's quotients wait for one another. That
        // counts where threads share draws, and so are too few to take turns.
        let are_few = self.splits.iter().any(|split| split.apart.is_some());
        let is_positive =
            self.kernel[divisor].facts.lo > 0.0 && self.kernel[id].dtype == DType::F32;
        // A quotient of f16 operands needs no test but of its divisor.
        let is_bounded =
            self.kernel[id].expr.operands().iter().all(|&x| self.kernel[x].facts.fits(DType::F16))
                && self.kernel[id].dtype == DType::F32
                && self.held(id) >= 2 * SHARED_BY;
        let pays = sharers >= SHARED_BY
            || is_bounded
            || self.number(divisor).is_some()
            || (is_positive && are_few);
        pays.then(|| division::method(self.kernel, id))?.map(Form::Quotient)
    }

    /// A float sum's roundings are the target's, and squares can't cancel, so they may go unrounded.
    fn squares(&self, product: ValueId) -> Option<Form> {
        let (Op::Mul, &[x, y]) = self.applied(product)? else { return None };
        (x == y && self.kernel[x].dtype.is_float()).then_some(Form::Squares(x))
    }
}
