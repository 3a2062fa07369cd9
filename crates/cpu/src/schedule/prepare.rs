//! Rewrites a kernel into the ops and accesses that x86 vector code has.

use qfuse_ir::{DType, Library, Math, Op};
use qfuse_plan::expand::{casts, extremes, math, philox};
use qfuse_plan::{Access, Affine, Builder, Expr, Kernel, Sink, Table, Value, ValueId};

use super::low_bits;

/// The most accesses that may be interleaved.
const MOST_PHASES: i64 = 16;

pub fn prepare(kernel: &Kernel) -> Kernel {
    kernel.rewritten(low_bits::rewrite).rewritten(expand_values).rewritten(pack_stores)
}

/// Spells out the ops that x86 lacks, and reads narrow interleaved elements as words.
fn expand_values(kernel: &Kernel) -> Kernel {
    kernel.map(|b, value, images| match &value.expr {
        Expr::Load(_) | Expr::Lookup(..) => read_from_word(b, kernel, value, images),
        Expr::Reduce(op @ (Op::Minimum | Op::Maximum), operand, axes) => {
            let parts = kernel.leaves(*op, *operand);
            let parts: Vec<ValueId> = parts.iter().map(|part| images[part.index()]).collect();
            Some(extremes::reduction(b, *op, &parts, *axes))
        }
        Expr::Apply(op, operands) => {
            expand(b, *op, &operands.iter().map(|id| images[id.index()]).collect::<Vec<_>>())
        }
        _ => None,
    })
}

fn expand(b: &mut Builder, op: Op, operands: &[ValueId]) -> Option<ValueId> {
    let (x, from) = (operands[0], b[operands[0]].dtype);
    let in_software = |dtype: DType| dtype.is_narrow_float() && dtype != DType::F16;
    match op {
        Op::Cast(to) if in_software(to) => Some(casts::encode(b, x, to)),
        Op::Cast(_) if in_software(from) => Some(casts::decode(b, x)),
        Op::Minimum | Op::Maximum => Some(extremes::elementwise(b, op, x, operands[1])),
        Op::Math(function) => math::expand(b, function, x),
        Op::Philox(word) => Some(philox::word(b, word, operands)),
        Op::Rem if from.is_float() => Some(remainder(b, x, operands[1])),
        // An f64 quotient of 32-bit integers never rounds across a whole number.
        Op::Div | Op::Rem if from == DType::I32 => {
            let wide = [b.cast(x, DType::F64), b.cast(operands[1], DType::F64)];
            let quotient = b.apply(Op::Div, &wide);
            let mut result = b.cast(quotient, DType::I32);
            if op == Op::Rem {
                let product = b.apply(Op::Mul, &[result, operands[1]]);
                result = b.apply(Op::Sub, &[x, product]);
            }
            let arms = [b.with_bits(Op::Eq, operands[1], 0), b.bits(from, 0), result];
            Some(b.apply(Op::Select, &arms))
        }
        _ => None,
    }
}

/// That of two `F32`s is exact in `F64` while the quotient is small. The C library gets the rest.
fn remainder(b: &mut Builder, x: ValueId, y: ValueId) -> ValueId {
    let fmod = Op::Library(Library::C, Math::Fmod);
    if b[x].dtype == DType::F64 {
        return b.apply(fmod, &[x, y]);
    }
    let [sizes, wide] = [DType::F32, DType::F64].map(|dtype| {
        [x, y].map(|operand| {
            let size = b.apply(Op::Abs, &[operand]);
            b.cast(size, dtype)
        })
    });
    let quotient = b.apply(Op::Div, &wide);
    let factors = [b.apply(Op::Trunc, &[quotient]), wide[1]];
    let terms = [wide[0], b.apply(Op::Mul, &factors)];
    let rest = b.apply(Op::Sub, &terms);
    let [rest, bits] = [b.cast(rest, DType::F32), x].map(|value| b.bitcast(value, DType::I32));
    let parts = [rest, b.with_bits(Op::And, bits, 1 << 31)];
    let signed = b.apply(Op::Or, &parts);
    let factors = [sizes[1], b.number(DType::F32, 28f64.exp2())];
    let (limit, infinity) = (b.apply(Op::Mul, &factors), b.number(DType::F32, f64::INFINITY));
    let tests = [b.apply(Op::Lt, &[sizes[0], limit]), b.apply(Op::Lt, &[sizes[1], infinity])];
    let arms = [b.apply(Op::And, &tests), b.number(DType::F32, f64::NAN), x];
    let hard = b.apply(Op::Select, &arms);
    let arms = [arms[0], b.bitcast(signed, DType::F32), b.apply(fmod, &[hard, y])];
    b.apply(Op::Select, &arms)
}

/// An access as one of several that together fill memory along its fastest axis.
pub struct Interleaving {
    /// The first of them.
    pub first: Access,
    pub phase: i64,
    pub phases: i64,
}

/// How `access` interleaves with some of `all`, if they leave no gap, so that whole vectors of
/// their memory may be read or written.
pub fn interleaving<'a>(
    all: impl Iterator<Item = (&'a Value, &'a Access)>,
    dtype: DType,
    access: &Access,
) -> Option<Interleaving> {
    let (size, step) = (dtype.size(), access.at.fastest()?.1);
    let phases = step / size;
    if step % size != 0 || !(2..=MOST_PHASES).contains(&phases) {
        return None;
    }
    let alike = all.filter(|(value, other)| {
        value.dtype == dtype
            && other.buffer == access.buffer
            && other.at.terms() == access.at.terms()
    });
    let offsets: Vec<i64> = alike.map(|(_, other)| other.at.offset).collect();
    let within = (access.at.offset - offsets.iter().min()?) % step;
    let mut first = access.clone();
    first.at.offset -= within;
    let filled = (0..phases).all(|phase| offsets.contains(&(first.at.offset + phase * size)));
    (filled && within % size == 0).then_some(Interleaving { first, phase: within / size, phases })
}

/// Each write that isn't a scatter, with its value.
pub fn plain_stores(kernel: &Kernel) -> impl Iterator<Item = (&Value, &Access)> {
    let plain = kernel.effects.iter().filter(|effect| effect.scatter().is_none());
    plain.filter_map(|effect| Some((&kernel[effect.value], effect.access()?)))
}

/// How a load or a row lookup interleaves with those that read the same rows.
pub fn read_interleaving(kernel: &Kernel, value: &Value) -> Option<Interleaving> {
    let rows = |value: &Value| value.row_lookup().map(|(table, at)| (table.step, table.length, at));
    let reads = kernel.loads_and_rows().map(|(id, access)| (&kernel[id], access));
    interleaving(reads.filter(|read| rows(read.0) == rows(value)), value.dtype, value.access()?)
}

/// The word that holds a narrow interleaved element: its access, its dtype and the element's shift.
fn word_of(found: Interleaving, dtype: DType) -> Option<(Access, DType, u64)> {
    let (byte, all) = (found.phase * dtype.size(), found.phases * dtype.size());
    // An odd number of bytes ends in shorter words.
    let word = [4, 2, 1].into_iter().find(|word| byte / word * word + word <= all)?;
    let mut access = found.first;
    access.at.offset += byte / word * word;
    (dtype.size() < word).then_some((access, DType::raw(word), (byte % word * 8) as u64))
}

/// Takes a narrow element out of the word that it shares with its neighbours, which needs no shuffle.
fn read_from_word(
    b: &mut Builder,
    kernel: &Kernel,
    value: &Value,
    images: &[ValueId],
) -> Option<ValueId> {
    let (first, dtype, shift) = word_of(read_interleaving(kernel, value)?, value.dtype)?;
    let word = match value.row_lookup() {
        Some((table, at)) => b.lookup(Table { first, ..*table }, images[at.index()], dtype),
        None => b.load(first, dtype),
    };
    let word = b.cast(word, DType::I32);
    let shifted = b.with_bits(Op::ShrU, word, shift);
    let raw = b.cast(shifted, DType::raw(value.dtype.size()));
    if value.dtype == DType::Bool {
        let byte = b.cast(raw, DType::I32);
        return Some(b.with_bits(Op::Ne, byte, 0));
    }
    Some(b.bitcast(raw, value.dtype))
}

/// Joins narrow interleaved stores into stores of words.
fn pack_stores(kernel: &Kernel) -> Kernel {
    let mut b = Builder::like(kernel);
    let mut images = Vec::new();
    for value in &kernel.values {
        let image = b.copy(value, &images);
        b.assume(image, value.facts);
        images.push(image);
    }
    let mut words: Vec<(Access, DType, ValueId)> = Vec::new();
    for effect in &kernel.effects {
        let (value, dtype) = (images[effect.value.index()], kernel[effect.value].dtype);
        let stores = plain_stores(kernel);
        let found = match &effect.sink {
            Sink::Store(access) => {
                interleaving(stores, dtype, access).and_then(|found| word_of(found, dtype))
            }
            _ => None,
        };
        let Some((access, word, shift)) = found else {
            b.copy_effect(effect, &images, Affine::clone);
            continue;
        };
        let raw =
            if dtype == DType::Bool { value } else { b.bitcast(value, DType::raw(dtype.size())) };
        let bits = b.cast(raw, DType::I32);
        let placed = b.with_bits(Op::Shl, bits, shift);
        match words.iter_mut().find(|entry| entry.0 == access) {
            Some(entry) => entry.2 = b.apply(Op::Or, &[entry.2, placed]),
            None => words.push((access, word, placed)),
        }
    }
    for (access, dtype, bits) in words {
        let word = b.cast(bits, dtype);
        b.effect(word, Sink::Store(access));
    }
    b.finish()
}
