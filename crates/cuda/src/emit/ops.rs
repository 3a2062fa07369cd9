//! Each primitive op as a C expression.
//!
//! A narrow integer is held extended in an `int`, and a narrow float as its bits. Operands are
//! names, array elements or bracketed literals, so they need no brackets of their own.

use qfuse_ir::{DType, Math, Op, scalar};
use qfuse_plan::Value;

pub fn c_type(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "bool",
        DType::I64 => "long long",
        DType::F32 => "float",
        DType::F64 => "double",
        _ => "int",
    }
}

pub fn memory_type(dtype: DType) -> &'static str {
    match (dtype, dtype.size()) {
        (DType::I8, _) => "signed char",
        (DType::I16, _) => "short",
        (_, 1) => "unsigned char",
        (_, 2) => "unsigned short",
        _ => c_type(dtype),
    }
}

/// Extends the low bits that a narrow dtype has.
pub fn extend(dtype: DType, x: &str) -> String {
    format!("({}){x}", memory_type(dtype))
}

pub fn literal(dtype: DType, bits: u64) -> String {
    let value = scalar::to_f64(dtype, bits);
    let text = match dtype {
        DType::Bool => (bits != 0).to_string(),
        DType::F32 if !value.is_finite() => format!("__int_as_float({bits:#x})"),
        DType::F64 if !value.is_finite() => format!("__longlong_as_double({bits:#x})"),
        DType::F32 => format!("{:?}f", value as f32),
        DType::F64 => format!("{value:?}"),
        DType::I32 | DType::I64 if bits == 1 << (dtype.bits() - 1) => {
            format!("(({}){bits:#x})", c_type(dtype))
        }
        DType::I64 => format!("{}LL", bits as i64),
        _ if dtype.is_int() => scalar::to_i64(dtype, bits).to_string(),
        _ => format!("{bits:#x}"),
    };
    if text.starts_with('-') { format!("({text})") } else { text }
}

pub fn expression(op: Op, operands: &[(String, &Value)], result: &Value) -> String {
    let ((a, first), (b, last)) = (&operands[0], &operands[operands.len() - 1]);
    let symbol = match op {
        Op::Cast(to) => return cast(first.dtype, to, a),
        Op::Bitcast(to) => return bitcast(first.dtype, to, a),
        Op::Select => return format!("{a} ? {} : {b}", operands[1].0),
        Op::Fma => return format!("fma({a}, {}, {b})", operands[1].0),
        Op::Library(_, function) => return format!("__{}f({a})", function.name()),
        Op::Not => return format!("{}{a}", if first.dtype == DType::Bool { '!' } else { '~' }),
        Op::Add => "+",
        Op::Sub | Op::Neg => "-",
        Op::Mul => "*",
        Op::Div => "/",
        Op::Rem => "%",
        Op::And => "&",
        Op::Or => "|",
        Op::Xor => "^",
        Op::Shl => "<<",
        Op::Shr | Op::ShrU => ">>",
        Op::Eq => "==",
        Op::Ne => "!=",
        Op::Lt => "<",
        Op::Le => "<=",
        _ => "",
    };
    if first.dtype.is_float() {
        float(op, symbol, a, b, first, last)
    } else {
        integer(op, symbol, a, b, last, result)
    }
}

fn float(op: Op, symbol: &str, a: &str, b: &str, first: &Value, last: &Value) -> String {
    let suffix = if last.dtype == DType::F32 { "f" } else { "" };
    let call = |name: &str| format!("{name}{suffix}({a})");
    // `fmin` and `fmax` differ from the op only where `b` is NaN or the zero that loses a tie.
    let facts = last.facts;
    match op {
        Op::Neg => format!("-{a}"),
        Op::Abs => call("fabs"),
        Op::Round => call("rint"),
        Op::Math(Math::Pow) => format!("pow{suffix}({a}, {b})"),
        Op::Floor | Op::Ceil | Op::Trunc | Op::Sqrt | Op::Math(_) => call(&op.to_string()),
        Op::Rem => format!("fmod{suffix}({a}, {b})"),
        Op::Minimum | Op::Maximum => format!("{op}({a}, {b})"),
        Op::Min if !facts.nan && !facts.may_be_zero() => format!("fmin{suffix}({a}, {b})"),
        Op::Max if !facts.nan && !facts.negative_zero => format!("fmax{suffix}({a}, {b})"),
        Op::Min => format!("{} ? {a} : {b}", compare(Op::Lt, "<", (a, first), (b, last))),
        Op::Max => format!("{} ? {a} : {b}", compare(Op::Lt, "<", (b, last), (a, first))),
        _ if op.compares() => compare(op, symbol, (a, first), (b, last)),
        _ => format!("{a} {symbol} {b}"),
    }
}

/// A comparison of floats, written so that NVRTC 13 gets it right.
fn compare(op: Op, symbol: &str, (a, left): (&str, &Value), (b, right): (&str, &Value)) -> String {
    let (x, y) = (left.facts, right.facts);
    // It would take `0 <= fabsf(x)` to hold for NaN too.
    if (op == Op::Lt && x.hi < y.lo) || (op == Op::Le && x.hi <= y.lo) {
        format!("(is_eq({a}, {a}) & is_eq({b}, {b}))")
    } else if x.may_be_zero() && y.may_be_zero() {
        format!("is_{op}({a}, {b})")
    } else {
        format!("{a} {symbol} {b}")
    }
}

/// Signed overflow and long shifts are undefined in C, so both are kept out unless they can't occur.
fn integer(op: Op, symbol: &str, a: &str, b: &str, last: &Value, result: &Value) -> String {
    let (signed, bits) = (c_type(last.dtype), last.dtype.bits());
    let unsigned = if bits == 64 { "unsigned long long" } else { "unsigned" };
    let may_wrap = result.facts.size() >= i32::MAX as f64;
    let short_shift = last.facts.lo >= 0.0 && last.facts.hi < bits as f64;
    match op {
        Op::Neg => format!("({signed})(0 - ({unsigned}){a})"),
        Op::Abs => format!("({signed})({a} < 0 ? 0 - ({unsigned}){a} : {a})"),
        Op::Add | Op::Sub | Op::Mul if may_wrap => {
            format!("({signed})(({unsigned}){a} {symbol} {b})")
        }
        Op::Div if last.facts.lo <= 0.0 => {
            format!("{b} == 0 ? 0 : {b} == -1 ? ({signed})(0 - ({unsigned}){a}) : {a} / {b}")
        }
        Op::Rem if last.facts.lo <= 0.0 => format!("{b} == 0 || {b} == -1 ? 0 : {a} % {b}"),
        Op::Min | Op::Max => format!("{op}({a}, {b})"),
        Op::MinU | Op::MaxU => format!(
            "({signed}){}(({unsigned}){a}, ({unsigned}){b})",
            if op == Op::MinU { "min" } else { "max" }
        ),
        Op::Shl | Op::ShrU if short_shift => format!("({signed})(({unsigned}){a} {symbol} {b})"),
        Op::Shl | Op::ShrU => {
            format!("({unsigned}){b} < {bits} ? ({signed})(({unsigned}){a} {symbol} {b}) : 0")
        }
        Op::Shr if !short_shift => format!("{a} >> min(({unsigned}){b}, ({unsigned}){})", bits - 1),
        _ => format!("{a} {symbol} {b}"),
    }
}

pub fn cast(from: DType, to: DType, x: &str) -> String {
    match (from, to) {
        (_, DType::BF16 | DType::E4M3 | DType::E5M2) => format!("pack_{to}({x}, 0.0f)"),
        (_, DType::F16) => format!("to_f16({x})"),
        (DType::BF16, _) => format!("__int_as_float((unsigned){x} << 16)"),
        (DType::E5M2, _) => format!("from_f16({x} << 8)"),
        (DType::F16 | DType::E4M3, _) => format!("from_{from}({x})"),
        // A cast in C would be undefined out of range, and these saturate.
        (DType::F32 | DType::F64, DType::I32) => format!("__{}2int_rz({x})", c_type(from)),
        (DType::F32 | DType::F64, DType::I64) => format!("__{}2ll_rz({x})", c_type(from)),
        (_, DType::Bool) => format!("{x} != 0"),
        _ => extend(to, x),
    }
}

pub fn bitcast(from: DType, to: DType, x: &str) -> String {
    match (from, to) {
        (DType::F32, _) => format!("__float_as_int({x})"),
        (_, DType::F32) => format!("__int_as_float({x})"),
        (DType::F64, _) => format!("__double_as_longlong({x})"),
        (_, DType::F64) => format!("__longlong_as_double({x})"),
        _ => extend(to, x),
    }
}
