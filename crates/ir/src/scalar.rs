//! What each op means on one element. Constant folding and the portable executor are built on
//! this, and generated code is tested against it.
//!
//! A scalar is its raw bits, zero-extended to a `u64`.

use crate::{DType, Library, Math, Op};

/// The value of an integer or a `Bool`.
#[inline(always)]
pub fn to_i64(dtype: DType, bits: u64) -> i64 {
    match dtype {
        DType::I8 => bits as i8 as i64,
        DType::I16 => bits as i16 as i64,
        DType::I32 => bits as i32 as i64,
        _ => bits as i64,
    }
}

/// The value of any scalar. Only an `I64` can be rounded.
#[inline(always)]
pub fn to_f64(dtype: DType, bits: u64) -> f64 {
    match dtype {
        DType::F64 => f64::from_bits(bits),
        _ if dtype.is_float() => to_f32(dtype, bits) as f64,
        _ => to_i64(dtype, bits) as f64,
    }
}

/// `value` as a scalar of `dtype`. A narrow float is rounded through `f32`.
#[inline(always)]
pub fn from_f64(dtype: DType, value: f64) -> u64 {
    match dtype {
        DType::F64 => value.to_bits(),
        DType::Bool => (value != 0.0) as u64,
        _ if dtype.is_float() => from_f32(dtype, value as f32),
        _ => value as i64 as u64 & dtype.mask(),
    }
}

#[inline(always)]
fn to_f32(dtype: DType, bits: u64) -> f32 {
    let bits = bits as u32;
    match (dtype, dtype.minifloat()) {
        (DType::BF16, _) => f32::from_bits(bits << 16),
        (_, Some(format)) => format.decode(bits),
        (DType::E8M0, _) if bits == 0xff => f32::NAN,
        (DType::E8M0, _) => f32::from_bits((bits << 23).max(1 << 22)),
        _ => f32::from_bits(bits),
    }
}

#[inline(always)]
fn from_f32(dtype: DType, value: f32) -> u64 {
    let size = value.abs().to_bits();
    u64::from(match (dtype, dtype.minifloat()) {
        (DType::BF16, _) if !value.is_nan() => (value.to_bits() + 0x7fff + (size >> 16 & 1)) >> 16,
        (DType::BF16, Some(format)) => format.nan_code(),
        (_, Some(format)) => format.encode(value),
        // The sign is dropped and ties go up. Code 0 is 2^-127, which is subnormal in an f32.
        (DType::E8M0, _) if size < 3 << 21 => 0,
        (DType::E8M0, _) => ((size + (1 << 22)) >> 23).min(0xff),
        _ => value.to_bits(),
    })
}

#[inline(always)]
fn cast(from: DType, to: DType, bits: u64) -> u64 {
    match (from.is_float(), to) {
        (true, DType::I32) => to_f64(from, bits) as i32 as u32 as u64,
        (true, _) => from_f64(to, to_f64(from, bits)),
        (false, DType::F32) => (to_i64(from, bits) as f32).to_bits() as u64,
        (false, DType::F64) => (to_i64(from, bits) as f64).to_bits(),
        (false, _) => to_i64(from, bits) as u64 & to.mask(),
    }
}

fn math(function: Math, x: f64, y: f64) -> f64 {
    match function {
        Math::Log1p => libm::log1p(x),
        Math::Expm1 => libm::expm1(x),
        Math::Pow => libm::pow(x, y),
        Math::Sqrt => x.sqrt(),
        Math::Fmod => x % y,
        Math::Rsqrt => 1.0 / x.sqrt(),
        Math::Exp => libm::exp(x),
        Math::Exp2 => libm::exp2(x),
        Math::Log => libm::log(x),
        Math::Log2 => libm::log2(x),
        Math::Tanh => libm::tanh(x),
        Math::Erf => libm::erf(x),
        Math::Sin => libm::sin(x),
        Math::Cos => libm::cos(x),
    }
}

macro_rules! float_ops {
    ($name:ident, $float:ty, $raw:ty) => {
        #[inline(always)]
        fn $name(op: Op, args: [u64; 3]) -> u64 {
            /// From here on, every number is whole.
            const WHOLE: $float = 1.0 / <$float>::EPSILON;
            let float = |n: usize| <$float>::from_bits(args[n] as $raw);
            let (a, b, c) = (float(0), float(1), float(2));
            let result = match op {
                Op::Eq => return (a == b) as u64,
                Op::Ne => return (a != b) as u64,
                Op::Lt => return (a < b) as u64,
                Op::Le => return (a <= b) as u64,
                Op::Neg => -a,
                Op::Abs => a.abs(),
                // Adding it rounds, in a form that vectorises with no rounding instruction.
                Op::Round if a.abs() < WHOLE => (a.abs() + WHOLE - WHOLE).copysign(a),
                Op::Round => a,
                Op::Floor => a.floor(),
                Op::Ceil => a.ceil(),
                Op::Trunc => a.trunc(),
                Op::Sqrt => a.sqrt(),
                Op::Math(function) | Op::Library(_, function) => {
                    math(function, a as f64, b as f64) as $float
                }
                Op::Add => a + b,
                Op::Sub => a - b,
                Op::Mul => a * b,
                Op::Div => a / b,
                Op::Rem => a % b,
                Op::Fma => a.mul_add(b, c),
                Op::Minimum | Op::Maximum if a.is_nan() => a,
                Op::Minimum if a == b => return args[0] | args[1],
                Op::Maximum if a == b => return args[0] & args[1],
                Op::Min | Op::Minimum if a < b => a,
                Op::Max | Op::Maximum if a > b => a,
                _ => b,
            };
            result.to_bits() as u64
        }
    };
}

float_ops!(eval_f32, f32, u32);
float_ops!(eval_f64, f64, u64);

#[inline(always)]
fn eval_int(op: Op, dtype: DType, [x, y, _]: [u64; 3]) -> u64 {
    let (a, b) = (to_i64(dtype, x), to_i64(dtype, y));
    let shifts_out = y >= dtype.bits() as u64;
    let result = match op {
        Op::Not if dtype == DType::Bool => a ^ 1,
        Op::Not => !a,
        Op::Neg => a.wrapping_neg(),
        Op::Abs => a.wrapping_abs(),
        Op::Add => a.wrapping_add(b),
        Op::Sub => a.wrapping_sub(b),
        Op::Mul => a.wrapping_mul(b),
        Op::Div | Op::Rem if b == 0 => 0,
        Op::Div => a.wrapping_div(b),
        Op::Rem => a.wrapping_rem(b),
        Op::Min => a.min(b),
        Op::Max => a.max(b),
        Op::MinU => x.min(y) as i64,
        Op::MaxU => x.max(y) as i64,
        Op::And => a & b,
        Op::Or => a | b,
        Op::Xor => a ^ b,
        Op::Shl | Op::ShrU if shifts_out => 0,
        Op::Shl => a << y,
        Op::ShrU => (x >> y) as i64,
        Op::Shr => a >> y.min(63),
        Op::Eq => (a == b) as i64,
        Op::Ne => (a != b) as i64,
        Op::Lt => (a < b) as i64,
        _ => (a <= b) as i64,
    };
    result as u64 & dtype.mask()
}

/// Applies a well-typed op. `dtype` is the first operand's; operands past the op's arity are
/// ignored. It never panics, whatever the bits.
#[inline(always)]
pub fn eval(op: Op, dtype: DType, args: [u64; 3]) -> u64 {
    match (op, dtype) {
        (Op::Cast(to), _) => cast(dtype, to, args[0]),
        (Op::Bitcast(_), _) => args[0],
        (Op::Library(Library::Rounded, _), _) => {
            from_f64(dtype, libm::pow(to_f64(dtype, args[0]), f64::from_bits(args[1])))
        }
        (Op::Philox(word), _) => crate::philox::block(args)[usize::from(word % 4)].into(),
        (Op::Select, _) => args[if args[0] != 0 { 1 } else { 2 }],
        (_, DType::F32) => eval_f32(op, args),
        (_, DType::F64) => eval_f64(op, args),
        _ => eval_int(op, dtype, args),
    }
}

/// The text of a scalar, which [`parse`] reads back.
pub fn show(dtype: DType, bits: u64) -> String {
    match dtype {
        DType::F64 => format!("{:?}", f64::from_bits(bits)),
        _ if dtype.is_float() => format!("{:?}", to_f32(dtype, bits)),
        _ => to_i64(dtype, bits).to_string(),
    }
}

/// The scalar that `text` spells, if it is a value of `dtype`.
pub fn parse(dtype: DType, text: &str) -> Option<u64> {
    match dtype {
        DType::F64 => Some(text.parse::<f64>().ok()?.to_bits()),
        _ if dtype.is_float() => Some(from_f32(dtype, text.parse().ok()?)),
        _ => {
            let (value, (least, greatest)) = (text.parse::<i64>().ok()?, dtype.int_range());
            (least..=greatest).contains(&value).then_some(value as u64 & dtype.mask())
        }
    }
}
