//! The `F32` library functions as polynomials, within two units in the last place.
//!
//! The coefficients are least-squares fits at Chebyshev nodes, lowest power first.

use std::f64::consts::{LN_2, LOG2_E};

use qfuse_ir::{DType, Math, Op};

use crate::{Builder, ValueId};

/// `(exp(r) - 1 - r) / r^2` for `|r| <= ln(2) / 2`.
const EXP: [f64; 6] = [0.5, 0.166666672, 0.041666463, 0.00833329838, 0.00139336765, 0.000198993192];
/// `(atanh(s) / s - 1) / s^2` in `s^2`, for `|s| <= 3 - 2 sqrt(2)`.
const ATANH: [f64; 4] = [0.333333343, 0.200000614, 0.142753512, 0.116668031];
/// `(tanh(x) / x - 1) / x^2` in `x^2`, for `|x| <= 0.625`.
const TANH: [f64; 6] =
    [-0.333333343, 0.133333012, -0.0539586246, 0.0217636358, -0.00832640938, 0.00227271183];
/// `erf(x) / x - 1` in `x^2`, for `|x| <= 1`.
const ERF: [f64; 7] = [
    0.128379166,
    -0.37612626,
    0.112835974,
    -0.0268543288,
    0.00518931216,
    -0.000801885501,
    7.88249745e-5,
];
/// `ln(erfc(1 + t))` for `0 <= t <= 3`.
const LOG_ERFC: [f64; 10] = [
    -1.84960556,
    -2.63896799,
    -0.84310168,
    -0.0415877327,
    0.0101002986,
    -0.00207742723,
    0.000333992124,
    -3.76769931e-5,
    2.50274843e-6,
    -6.58286581e-8,
];
/// The leading bits of `ln(2)`, few enough that a product with an exponent is exact.
const LN_2_HIGH: f64 = 0.693359375;

/// `function(x)`, or `None` where there is no expansion.
pub fn expand(b: &mut Builder, function: Math, x: ValueId) -> Option<ValueId> {
    match function {
        Math::Rsqrt => {
            let operands = [b.number(b[x].dtype, 1.0), b.apply(Op::Sqrt, &[x])];
            Some(b.apply(Op::Div, &operands))
        }
        _ if b[x].dtype != DType::F32 => None,
        Math::Exp => Some(exp(b, x)),
        Math::Exp2 => Some(exp2(b, x)),
        Math::Log | Math::Log2 => Some(log(b, x, function)),
        Math::Tanh => Some(tanh(b, x)),
        Math::Erf => Some(erf(b, x)),
        _ => None,
    }
}

fn number(b: &mut Builder, value: f64) -> ValueId {
    b.number(DType::F32, value)
}

/// `x * factor + addend`.
fn scale_add(b: &mut Builder, x: ValueId, factor: f64, addend: ValueId) -> ValueId {
    let factor = number(b, factor);
    b.apply(Op::Fma, &[x, factor, addend])
}

fn polynomial(b: &mut Builder, x: ValueId, coefficients: &[f64]) -> ValueId {
    let mut sum = number(b, coefficients[coefficients.len() - 1]);
    for &coefficient in coefficients.iter().rev().skip(1) {
        let coefficient = number(b, coefficient);
        sum = b.apply(Op::Fma, &[sum, x, coefficient]);
    }
    sum
}

/// Limits `x` and keeps NaN.
fn clamp(b: &mut Builder, x: ValueId, lo: f64, hi: f64) -> ValueId {
    let (lo, hi) = (number(b, lo), number(b, hi));
    let raised = b.apply(Op::Max, &[lo, x]);
    b.apply(Op::Min, &[hi, raised])
}

/// `exp(r) * 2^n`. The power is applied in two halves, so that each is a normal number.
fn scaled_exp(b: &mut Builder, r: ValueId, n: ValueId) -> ValueId {
    let operands = [polynomial(b, r, &EXP), b.apply(Op::Mul, &[r, r]), r];
    let excess = b.apply(Op::Fma, &operands);
    let mut result = b.with_number(Op::Add, excess, 1.0);
    let n = b.cast(n, DType::I32);
    let half = b.with_bits(Op::Shr, n, 1);
    for part in [half, b.apply(Op::Sub, &[n, half])] {
        let field = b.with_bits(Op::Add, part, 127);
        let bits = b.with_bits(Op::Shl, field, 23);
        let power = b.bitcast(bits, DType::F32);
        result = b.apply(Op::Mul, &[result, power]);
    }
    result
}

fn exp(b: &mut Builder, x: ValueId) -> ValueId {
    let x = clamp(b, x, -105.0, 89.0);
    let n = b.with_number(Op::Mul, x, LOG2_E);
    let n = b.apply(Op::Round, &[n]);
    let r = scale_add(b, n, -LN_2_HIGH, x);
    let r = scale_add(b, n, LN_2_HIGH - LN_2, r);
    scaled_exp(b, r, n)
}

fn exp2(b: &mut Builder, x: ValueId) -> ValueId {
    let x = clamp(b, x, -152.0, 129.0);
    let n = b.apply(Op::Round, &[x]);
    let fraction = b.apply(Op::Sub, &[x, n]);
    let r = b.with_number(Op::Mul, fraction, LN_2);
    scaled_exp(b, r, n)
}

/// With `x = m * 2^e` and `m` near 1, `ln(m)` is `2 atanh((m - 1) / (m + 1))`.
fn log(b: &mut Builder, x: ValueId, function: Math) -> ValueId {
    let subnormal = b.with_number(Op::Lt, x, f32::MIN_POSITIVE as f64);
    let raised = b.with_number(Op::Mul, x, 2f64.powi(24));
    let normal = b.apply(Op::Select, &[subnormal, raised, x]);
    let bits = b.bitcast(normal, DType::I32);
    let centred = b.with_bits(Op::Sub, bits, 0.5f32.sqrt().to_bits() as u64);
    let field = b.with_bits(Op::Shr, centred, 23);
    let shift = b.with_bits(Op::Shl, field, 23);
    let m = b.apply(Op::Sub, &[bits, shift]);
    let m = b.bitcast(m, DType::F32);
    let lowered = b.with_bits(Op::Sub, field, 24);
    let e = b.apply(Op::Select, &[subnormal, lowered, field]);
    let e = b.cast(e, DType::F32);

    let (f, sum) = (b.with_number(Op::Sub, m, 1.0), b.with_number(Op::Add, m, 1.0));
    let s = b.apply(Op::Div, &[f, sum]);
    let square = b.apply(Op::Mul, &[s, s]);
    let series = polynomial(b, square, &ATANH.map(|coefficient| 2.0 * coefficient));
    // 2s is f - s f, so the exact f leads and rounding touches only the small rest.
    let operands = [series, square, b.apply(Op::Neg, &[f])];
    let rest = b.apply(Op::Fma, &operands);
    let log_m = b.apply(Op::Fma, &[s, rest, f]);
    let result = if function == Math::Log2 {
        scale_add(b, log_m, LOG2_E, e)
    } else {
        let low = scale_add(b, e, LN_2 - LN_2_HIGH, log_m);
        scale_add(b, e, LN_2_HIGH, low)
    };

    let operands = [b.with_number(Op::Lt, x, f64::INFINITY), result, x];
    let operands = [
        b.with_number(Op::Eq, x, 0.0),
        number(b, f64::NEG_INFINITY),
        b.apply(Op::Select, &operands),
    ];
    let operands =
        [b.with_number(Op::Lt, x, 0.0), number(b, f64::NAN), b.apply(Op::Select, &operands)];
    b.apply(Op::Select, &operands)
}

/// An odd function that is `near` where `size < edge` and `far` elsewhere, for positive `x`.
fn odd(
    b: &mut Builder,
    x: ValueId,
    size: ValueId,
    edge: f64,
    near: ValueId,
    far: ValueId,
) -> ValueId {
    let is_near = b.with_number(Op::Lt, size, edge);
    let magnitude = b.apply(Op::Select, &[is_near, near, far]);
    let bits = b.bitcast(x, DType::I32);
    let operands = [b.bitcast(magnitude, DType::I32), b.with_bits(Op::And, bits, 1 << 31)];
    let signed = b.apply(Op::Or, &operands);
    b.bitcast(signed, DType::F32)
}

fn tanh(b: &mut Builder, x: ValueId) -> ValueId {
    let size = b.apply(Op::Abs, &[x]);
    let square = b.apply(Op::Mul, &[size, size]);
    let operands = [polynomial(b, square, &TANH), b.apply(Op::Mul, &[square, size]), size];
    let near = b.apply(Op::Fma, &operands);
    let doubled = b.apply(Op::Add, &[size, size]);
    let grown = exp(b, doubled);
    let operands = [number(b, -2.0), b.with_number(Op::Add, grown, 1.0)];
    let gap = b.apply(Op::Div, &operands);
    let far = b.with_number(Op::Add, gap, 1.0);
    odd(b, x, size, 0.625, near, far)
}

fn erf(b: &mut Builder, x: ValueId) -> ValueId {
    let size = b.apply(Op::Abs, &[x]);
    let square = b.apply(Op::Mul, &[size, size]);
    let operands = [polynomial(b, square, &ERF), size, size];
    let near = b.apply(Op::Fma, &operands);
    let past_one = b.with_number(Op::Sub, size, 1.0);
    let past_one = clamp(b, past_one, 0.0, 3.0);
    let exponent = polynomial(b, past_one, &LOG_ERFC);
    let operands = [number(b, 1.0), exp(b, exponent)];
    let far = b.apply(Op::Sub, &operands);
    odd(b, x, size, 1.0, near, far)
}
