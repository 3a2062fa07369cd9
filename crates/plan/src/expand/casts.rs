//! Conversions between `F32` and the narrow floats, in 32-bit integer and float arithmetic.

use qfuse_ir::{DType, Minifloat, Op, Specials};

use crate::{Builder, ValueId};

const SIZE: u64 = 0x7fff_ffff;
const EXPONENT: u64 = 0x7f80_0000;

fn select_bits(b: &mut Builder, condition: ValueId, bits: u32, otherwise: ValueId) -> ValueId {
    let constant = b.bits(b[otherwise].dtype, bits as u64);
    b.apply(Op::Select, &[condition, constant, otherwise])
}

/// Converts an `F32` to a narrow float.
pub fn encode(b: &mut Builder, x: ValueId, to: DType) -> ValueId {
    let code = match to.minifloat() {
        _ if to == DType::BF16 => encode_bf16(b, x),
        Some(format) => encode_minifloat(b, x, format),
        None => encode_e8m0(b, x),
    };
    let raw = b.cast(code, DType::raw(to.size()));
    b.bitcast(raw, to)
}

/// Converts a narrow float to `F32`.
pub fn decode(b: &mut Builder, x: ValueId) -> ValueId {
    let from = b[x].dtype;
    let raw = b.bitcast(x, DType::raw(from.size()));
    let code = b.cast(raw, DType::I32);
    match from.minifloat() {
        _ if from == DType::BF16 => {
            let bits = b.with_bits(Op::Shl, code, 16);
            b.bitcast(bits, DType::F32)
        }
        Some(format) => decode_minifloat(b, code, format),
        None => {
            let bits = b.with_bits(Op::Shl, code, 23);
            let bits = b.with_bits(Op::Max, bits, 1 << 22);
            let value = b.bitcast(bits, DType::F32);
            let nan = b.with_bits(Op::Eq, code, 0xff);
            select_bits(b, nan, f32::NAN.to_bits(), value)
        }
    }
}

fn encode_bf16(b: &mut Builder, x: ValueId) -> ValueId {
    let facts = b[x].facts;
    let mut bits = b.bitcast(x, DType::I32);
    if !facts.fits(DType::BF16) {
        // The two sums differ in their top halves only at a tie, which then goes to the even one.
        let [up, down] = [0x8000, 0x7fff].map(|half| b.with_bits(Op::Add, bits, half));
        let even = b.with_bits(Op::Or, down, !0x1_0000);
        bits = b.apply(Op::And, &[up, even]);
    }
    // Rounding could carry a NaN's payload into its sign, and truncation could drop all of it.
    if !facts.tidy_nan {
        let nan = b.apply(Op::Ne, &[x, x]);
        bits = select_bits(b, nan, f32::NAN.to_bits(), bits);
    }
    b.with_bits(Op::ShrU, bits, 16)
}

fn encode_e8m0(b: &mut Builder, x: ValueId) -> ValueId {
    let bits = b.bitcast(x, DType::I32);
    let size = b.with_bits(Op::And, bits, SIZE);
    let rounded = b.with_bits(Op::Add, size, 1 << 22);
    let code = b.with_bits(Op::ShrU, rounded, 23);
    let code = b.with_bits(Op::Min, code, 0xff);
    let least = b.with_bits(Op::Lt, size, 3 << 21);
    select_bits(b, least, 0, code)
}

/// Adds a power of two so large that the sum's last bit is the format's step at this size. The
/// addition does the rounding, and leaves the count of steps in the low bits. One product then adds
/// that count to the sum's exponent, at the top of the word.
fn encode_minifloat(b: &mut Builder, x: ValueId, format: Minifloat) -> ValueId {
    let (dropped, below) = (23 - format.mantissa as u64, 31 - format.sign().ilog2() as u64);
    let least_field = (128 - format.bias) as u64;
    let bits = b.bitcast(x, DType::I32);
    let size = bounded_size(b, x, format);
    let binade = b.with_bits(Op::And, size, EXPONENT);
    let binade = b.with_bits(Op::Max, binade, least_field << 23);
    // The even offset in the low bits takes the exponent's bias out of the code at no cost.
    let bias = (least_field + dropped) << format.mantissa;
    let unbias = bias.wrapping_neg() & (2 * format.sign() as u64 - 1);
    let factor = b.bits(DType::F32, ((127 + dropped) << 23) + unbias);
    let operands = [b.bitcast(binade, DType::F32), factor, b.bitcast(size, DType::F32)];
    let sum = b.apply(Op::Fma, &operands);
    let sum = b.bitcast(sum, DType::I32);
    let raised = b.with_bits(Op::Mul, sum, (1 << below) + (1 << (below - dropped)));

    let mut sign = b.with_bits(Op::And, bits, 1 << 31);
    if format.specials == Specials::UnsignedZero {
        let code = b.with_bits(Op::ShrU, raised, below);
        let zero = b.with_bits(Op::Eq, code, 0);
        sign = select_bits(b, zero, 0, sign);
    }
    let signed = b.apply(Op::Or, &[raised, sign]);
    b.with_bits(Op::ShrU, signed, below)
}

/// The bits of `|x|`. What overflows, and NaN, become the numbers that their codes would stand for
/// if the format's steps went on.
fn bounded_size(b: &mut Builder, x: ValueId, format: Minifloat) -> ValueId {
    let number = |code: u32| {
        let steps = (code - format.largest_code()) << (23 - format.mantissa);
        (format.largest().to_bits() + steps) as u64
    };
    let (overflow, nan) = (number(format.overflow_code()), number(format.nan_code()));
    let bits = b.bitcast(x, DType::I32);
    let mut size = b.with_bits(Op::And, bits, SIZE);
    if !b[x].facts.nan || overflow == nan {
        return b.with_bits(Op::Min, size, overflow);
    }
    // An ordered minimum keeps a NaN that comes second, and as an integer that is the greatest.
    let operands = [b.bits(DType::F32, overflow), b.bitcast(size, DType::F32)];
    size = b.apply(Op::Min, &operands);
    size = b.bitcast(size, DType::I32);
    b.with_bits(Op::Min, size, nan)
}

/// Subnormals are made by a subtraction of normal numbers, which never takes a slow path.
fn decode_minifloat(b: &mut Builder, code: ValueId, format: Minifloat) -> ValueId {
    let size = b.with_bits(Op::And, code, format.sign() as u64 - 1);
    let placed = b.with_bits(Op::Shl, size, 23 - format.mantissa as u64);
    let normal = b.with_bits(Op::Add, placed, ((127 - format.bias) as u64) << 23);
    let normal = b.bitcast(normal, DType::F32);
    let doubled = b.apply(Op::Add, &[normal, normal]);
    let subnormal = b.with_number(Op::Sub, doubled, 2f64.powi(1 - format.bias));
    let mut magnitude = b.apply(Op::Min, &[subnormal, normal]);
    if format.specials == Specials::Ieee {
        let infinite = b.with_bits(Op::Eq, size, format.overflow_code() as u64);
        magnitude = select_bits(b, infinite, f32::INFINITY.to_bits(), magnitude);
    }
    let nan = match format.specials {
        Specials::UnsignedZero => b.with_bits(Op::Eq, code, format.nan_code() as u64),
        _ => {
            let last_number = b.bits(DType::I32, format.overflow_code() as u64);
            b.apply(Op::Lt, &[last_number, size])
        }
    };
    let magnitude = select_bits(b, nan, f32::NAN.to_bits(), magnitude);
    let sign = b.with_bits(Op::Shl, code, 31 - format.sign().ilog2() as u64);
    let operands = [b.bitcast(magnitude, DType::I32), b.with_bits(Op::And, sign, 1 << 31)];
    let bits = b.apply(Op::Or, &operands);
    b.bitcast(bits, DType::F32)
}
