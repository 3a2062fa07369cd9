//! Ops on a float's exponent, which are exact where the general library functions aren't.

use qfuse_ir::{DType, NodeId, Op};

use super::Entry;
use super::elementwise::{Elementwise, broadcast_shape};
use super::lookup::take;
use crate::convert::{arithmetic, compute_type, float_type};
use crate::lowering::{Args, Lowering, Value};
use crate::{Result, decline, strides};

/// The exponent of the least subnormal `F32`.
const LEAST_EXPONENT: f64 = -149.0;

pub const OPS: &[Entry] =
    &[("aten.frexp", frexp), ("aten.ldexp", ldexp), ("aten.signbit", signbit)];

/// The bits in the mantissa of `F32` or `F64`, and its bias.
fn fields(dtype: DType) -> (f64, f64) {
    if dtype == DType::F64 { (52.0, 1023.0) } else { (23.0, 127.0) }
}

/// Two to an `I32` power for which that is a normal number.
fn power_of_two(cx: &mut Lowering, exponent: NodeId, dtype: DType) -> Result<NodeId> {
    let (mantissa, bias) = fields(dtype);
    let field = cx.with(Op::Add, exponent, bias)?;
    let field = cx.convert(field, DType::raw(dtype.size()))?;
    let bits = cx.with(Op::Shl, field, mantissa)?;
    cx.apply(Op::Bitcast(dtype), &[bits])
}

/// Two to the power of an `F32` that is a whole number, an infinity or NaN.
fn exp2_of_whole(cx: &mut Lowering, x: NodeId) -> Result<NodeId> {
    let raised = cx.with(Op::Max, x, -252.0)?;
    let limited = cx.with(Op::Min, raised, 254.0)?;
    let n = cx.convert(limited, DType::I32)?;
    let half = cx.with(Op::Shr, n, 1.0)?;
    let rest = cx.apply(Op::Sub, &[n, half])?;
    let halves = [power_of_two(cx, half, DType::F32)?, power_of_two(cx, rest, DType::F32)?];
    let arms = [cx.apply(Op::Ne, &[x, x])?, x, cx.apply(Op::Mul, &halves)?];
    cx.apply(Op::Select, &arms)
}

/// A finite, nonzero float scaled to be normal, and the `I32` exponent of its leading bit.
fn normalized(cx: &mut Lowering, x: NodeId) -> Result<(NodeId, NodeId)> {
    let dtype = cx.graph[x].dtype;
    let (mantissa, bias) = fields(dtype);
    let size = cx.apply(Op::Abs, &[x])?;
    let subnormal = cx.with(Op::Lt, size, (1.0 - bias).exp2())?;
    let factors = [subnormal, cx.like(x, 64f64.exp2())?, cx.like(x, 1.0)?];
    let factor = cx.apply(Op::Select, &factors)?;
    let normal = cx.apply(Op::Mul, &[x, factor])?;
    let bits = cx.apply(Op::Bitcast(DType::raw(dtype.size())), &[normal])?;
    let field = cx.with(Op::ShrU, bits, mantissa)?;
    let field = cx.convert(field, DType::I32)?;
    let field = cx.with(Op::And, field, 2.0 * bias + 1.0)?;
    let biases = [subnormal, cx.like(field, bias + 64.0)?, cx.like(field, bias)?];
    let bias = cx.apply(Op::Select, &biases)?;
    Ok((normal, cx.apply(Op::Sub, &[field, bias])?))
}

/// Whether a float is neither zero, an infinity nor NaN.
fn is_ordinary(cx: &mut Lowering, x: NodeId) -> Result<NodeId> {
    let size = cx.apply(Op::Abs, &[x])?;
    let tests = [cx.onto(Op::Lt, 0.0, size)?, cx.with(Op::Lt, size, f64::INFINITY)?];
    cx.apply(Op::And, &tests)
}

fn frexp(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let layout = strides::preserved(&args.this()?.layout);
    let e = Elementwise { layout, ..Elementwise::new(cx, &[&args["self"]])? };
    if !e.common.is_float() {
        return decline("the op takes only floats");
    }
    let (x, dtype) = (e.operand(cx, &args["self"])?, compute_type(e.common));
    let ((normal, leading), ordinary) = (normalized(cx, x)?, is_ordinary(cx, x)?);
    let (mantissa, bias) = fields(dtype);
    let bits = cx.apply(Op::Bitcast(DType::raw(dtype.size())), &[normal])?;
    let field = cx.with(Op::And, bits, (2.0 * bias + 1.0) * mantissa.exp2())?;
    let rest = cx.apply(Op::Xor, &[bits, field])?;
    let fraction = cx.with(Op::Or, rest, (bias - 1.0) * mantissa.exp2())?;
    let arms = [ordinary, cx.apply(Op::Bitcast(dtype), &[fraction])?, x];
    let fraction = cx.apply(Op::Select, &arms)?;
    let arms = [ordinary, cx.with(Op::Add, leading, 1.0)?, cx.like(leading, 0.0)?];
    let exponent = cx.apply(Op::Select, &arms)?;
    let exponent = cx.fresh(exponent, e.layout.clone());
    Ok(Value::List(vec![e.finish(cx, fraction)?, exponent]))
}

fn ldexp(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (this, other) = (args.this()?, args["other"].tensor()?);
    if !this.dtype.is_float() || this.dtype == DType::F64 || !other.dtype.is_int() {
        return decline("only a float of up to 32 bits and an integer exponent are fused");
    }
    if other.shape() != this.shape() && this.rank() == 0 {
        return decline("a 0-d tensor is scaled by many exponents");
    }
    let shape = broadcast_shape(&[&args["self"], &args["other"]])?;
    // Eager writes to a tensor like `self`, which it lays out anew only if it has to resize it.
    let layout = if shape == this.shape() {
        strides::preserved(&this.layout)
    } else {
        strides::elementwise(&shape, &[this.layout.clone(), other.layout.clone()])
    };
    let e = Elementwise { common: arithmetic(this.dtype)?, layout };
    let n = cx.converted(&args["other"], DType::I32, &e.layout.shape)?;
    let n = cx.with(Op::Max, n, -400.0)?;
    let n = cx.with(Op::Min, n, 400.0)?;
    // The product is exact in f64, so it is rounded only once.
    let x = e.operand(cx, &args["self"])?;
    let factors = [cx.convert(x, DType::F64)?, power_of_two(cx, n, DType::F64)?];
    let product = cx.apply(Op::Mul, &factors)?;
    let product = cx.convert(product, DType::F32)?;
    e.finish(cx, product)
}

fn signbit(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let e = Elementwise::new(cx, &[&args["self"]])?.numeric()?;
    let x = e.operand(cx, &args["self"])?;
    let bits = cx.apply(Op::Bitcast(DType::raw(compute_type(e.common).size())), &[x])?;
    let negative = cx.with(Op::Lt, bits, 0.0)?;
    Ok(cx.fresh(negative, e.layout))
}

/// A rounding of `log2`. For each exponent, `steps` has the least float with that exponent for which
/// eager's result is one more than it.
pub fn rounded_log2(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let e = Elementwise::in_type(cx, &[&args["self"]], float_type(cx, args.this()?.dtype))?;
    let x = e.operand(cx, &args["self"])?;
    let (_, exponent) = normalized(cx, x)?;
    let position = cx.with(Op::Sub, exponent, LEAST_EXPONENT)?;
    let step = take(cx, args["steps"].tensor()?.node, position)?;
    let arms = [cx.apply(Op::Le, &[step, x])?, cx.with(Op::Add, exponent, 1.0)?, exponent];
    let whole = cx.apply(Op::Select, &arms)?;
    let whole = cx.convert(whole, DType::F32)?;
    // Below 1 the logarithm is negative, and so is a zero that it rounds to.
    let size = cx.apply(Op::Abs, &[whole])?;
    let arms = [cx.with(Op::Lt, x, 1.0)?, cx.apply(Op::Neg, &[size])?, whole];
    let mut result = cx.apply(Op::Select, &arms)?;
    let numbers = [cx.onto(Op::Le, 0.0, x)?, result, cx.like(x, f64::NAN)?];
    result = cx.apply(Op::Select, &numbers)?;
    for (special, value) in [(0.0, f64::NEG_INFINITY), (f64::INFINITY, f64::INFINITY)] {
        let arms = [cx.with(Op::Eq, x, special)?, cx.like(x, value)?, result];
        result = cx.apply(Op::Select, &arms)?;
    }
    e.finish(cx, result)
}

/// `exp2`, or two to a power, of what is known to be whole.
pub fn whole_power(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let e = Elementwise::in_type(cx, &[&args["self"]], DType::F32)?;
    let x = e.operand(cx, &args["self"])?;
    let power = exp2_of_whole(cx, x)?;
    if args["row_major"].is_true() {
        return Ok(cx.fresh_contiguous(power));
    }
    e.finish(cx, power)
}
