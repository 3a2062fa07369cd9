//! Powers. Eager has a kernel of its own for each of a few exponents.

use qfuse_ir::{DType, Layout, Library, Math, NodeId, Op};

use super::Entry;
use super::elementwise::Elementwise;
use super::functions::{reciprocal_root, same_type, square_root, to_float};
use super::library::{self, Loop};
use crate::convert::{must_fit, result_type};
use crate::lowering::{Args, Lowering, Value};
use crate::{Number, Result, decline};

pub const OPS: &[Entry] = &[("aten.pow", |cx, args| match &args["exponent"] {
    Value::Tensor(_) => to_tensor(cx, args),
    exponent => to_number(cx, args, exponent.float()?),
})];

fn to_number(cx: &mut Lowering, args: &Args, exponent: f64) -> Result<Value> {
    let common = result_type(cx, &[&args["self"], &args["exponent"]])?;
    if common == DType::Bool || (common != args.this()?.dtype && common.is_int()) {
        return decline("a whole power of bools");
    }
    let e = Elementwise::in_type(cx, &[&args["self"]], common)?;
    if common != args.this()?.dtype && ![0.5, -0.5, -1.0].contains(&exponent) {
        let converted = Args(vec![("self", args["self"].clone()), ("dtype", Value::DType(common))]);
        let converted = super::lower(cx, "aten._to_copy", &converted)?;
        let converted = Args(vec![("self", converted), ("exponent", args["exponent"].clone())]);
        let power = to_number(cx, &converted, exponent)?;
        return Ok(cx.fresh(power.tensor()?.node, e.layout));
    }
    if common == DType::F16 && exponent != 2.0 && !cx.on_cuda() {
        cx.inexact("the CPU's vector library decides its last bits")?;
    }
    match exponent {
        0.0 => same_type(cx, args, |cx, x| cx.like(x, 1.0)),
        1.0 => super::lower(cx, "aten.clone", args),
        2.0 => same_type(cx, args, |cx, x| multiplied(cx, x, 2)),
        _ if common.is_int() && exponent < 0.0 => {
            decline("eager refuses a negative power of an integer")
        }
        _ if common.is_int() => {
            must_fit(&args["exponent"], common)?;
            same_type(cx, args, |cx, x| multiplied(cx, x, args["exponent"].int()?))
        }
        0.5 => square_root(cx, args),
        -0.5 => reciprocal_root(cx, args),
        -1.0 => to_float(cx, args, |cx, x| cx.onto(Op::Div, 1.0, x)),
        _ if common.is_narrow_float() => decline(library::TABULATED),
        3.0 => same_type(cx, args, |cx, x| multiplied(cx, x, 3)),
        -2.0 => same_type(cx, args, |cx, x| {
            multiplied(cx, x, 2).and_then(|square| cx.onto(Op::Div, 1.0, square))
        }),
        _ => by_library(cx, e, &args["self"], exponent),
    }
}

/// A positive whole power, by squaring.
fn multiplied(cx: &mut Lowering, x: NodeId, exponent: i64) -> Result<NodeId> {
    (0..exponent.ilog2()).rev().try_fold(x, |power, bit| {
        let square = cx.apply(Op::Mul, &[power, power])?;
        if exponent >> bit & 1 == 1 { cx.apply(Op::Mul, &[square, x]) } else { Ok(square) }
    })
}

fn by_library(cx: &mut Lowering, e: Elementwise, base: &Value, exponent: f64) -> Result<Value> {
    must_fit(&Value::Number(Number::Float(exponent)), e.common)?;
    let power = |cx: &mut Lowering, by: Loop, x: NodeId| {
        let operands = [x, cx.like(x, exponent)?];
        by.call(cx, Math::Pow, &operands)
    };
    if cx.on_cuda() {
        library::follow_anywhere(cx, &e);
        let result = e.operand(cx, base).and_then(|x| power(cx, Loop::Native, x))?;
        return e.finish(cx, result);
    }
    // Whether the vector loop and the scalar one keep the exponent as an `F64`.
    let (vector, scalar) = cx.choose(&[(true, true), (false, true), (false, false)]);
    library::by_loops(cx, e, &[base], None, |cx, by, x| {
        let keeps = if by == Loop::Vector { vector } else { scalar };
        if !keeps || cx.graph[x[0]].dtype == DType::F64 {
            return power(cx, if keeps { Loop::Scalar } else { by }, x[0]);
        }
        let exponent = cx.graph.constant(DType::F64, exponent, &cx.graph[x[0]].shape.clone())?;
        cx.apply(Op::Library(Library::Rounded, Math::Pow), &[x[0], exponent])
    })
}

fn to_tensor(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (base, exponent) = (&args["self"], args["exponent"].tensor()?);
    let mut e = Elementwise::new(cx, &[base, &args["exponent"]])?;
    let is_single = exponent
        .layout
        .strides
        .iter()
        .zip(exponent.shape())
        .all(|(&step, &size)| step == 0 || size == 1);
    if !e.common.is_float()
        || exponent.on_host
        || (is_single && e.common.is_narrow_float() && !cx.on_cuda())
    {
        return decline("eager chooses its kernel by the exponent's value");
    }
    if base.tensor().is_err() {
        must_fit(base, e.common)?;
        e.layout = Layout::contiguous(&e.layout.shape);
    }
    // A NaN skips the C library, but to the power 0 it is 1.
    let power = |cx: &mut Lowering, by: Loop, operands: &[NodeId]| {
        let arms = [
            cx.with(Op::Eq, operands[1], 0.0)?,
            cx.like(operands[0], 1.0)?,
            by.call(cx, Math::Pow, operands)?,
        ];
        if by == Loop::Scalar { cx.apply(Op::Select, &arms) } else { Ok(arms[2]) }
    };
    if !cx.on_cuda() {
        return library::by_loops(cx, e, &[base, &args["exponent"]], None, power);
    }
    library::follow_anywhere(cx, &e);
    let operands = [e.operand(cx, base)?, e.operand(cx, &args["exponent"])?];
    let result = power(cx, Loop::Native, &operands)?;
    e.finish(cx, result)
}
