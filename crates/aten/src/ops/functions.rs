//! Functions of one tensor.

use qfuse_ir::{Library, Math, NodeId, Op};

use super::Entry;
use super::elementwise::Elementwise;
use super::library::{self, Loop};
use crate::convert::{compute_type, float_type};
use crate::lowering::{Args, Lowering, Value};
use crate::{Result, decline};

pub const OPS: &[Entry] = &[
    ("aten.neg", |cx, args| same_type(cx, args, |cx, x| cx.apply(Op::Neg, &[x]))),
    ("aten.abs", |cx, args| same_type(cx, args, |cx, x| cx.apply(Op::Abs, &[x]))),
    ("aten.sign", |cx, args| same_type(cx, args, sign)),
    ("aten.sgn", |cx, args| same_type(cx, args, sign)),
    ("aten.round", |cx, args| round(cx, args, Op::Round)),
    ("aten.floor", |cx, args| round(cx, args, Op::Floor)),
    ("aten.ceil", |cx, args| round(cx, args, Op::Ceil)),
    ("aten.trunc", |cx, args| round(cx, args, Op::Trunc)),
    ("aten.reciprocal", |cx, args| to_float(cx, args, |cx, x| cx.onto(Op::Div, 1.0, x))),
    ("aten.sqrt", square_root),
    ("aten.rsqrt", reciprocal_root),
    ("aten.exp", |cx, args| math(cx, args, Math::Exp)),
    ("aten.expm1", |cx, args| math(cx, args, Math::Expm1)),
    ("aten.log1p", |cx, args| math(cx, args, Math::Log1p)),
    ("aten.log", |cx, args| math(cx, args, Math::Log)),
    ("aten.log2", |cx, args| math(cx, args, Math::Log2)),
    ("aten.tanh", |cx, args| math(cx, args, Math::Tanh)),
    ("aten.erf", |cx, args| math(cx, args, Math::Erf)),
    ("aten.sin", |cx, args| math(cx, args, Math::Sin)),
    ("aten.cos", |cx, args| math(cx, args, Math::Cos)),
];

fn map(
    cx: &mut Lowering,
    args: &Args,
    e: Elementwise,
    f: impl FnOnce(&mut Lowering, NodeId) -> Result<NodeId>,
) -> Result<Value> {
    let x = e.operand(cx, &args["self"])?;
    let result = f(cx, x)?;
    e.finish(cx, result)
}

pub fn same_type(
    cx: &mut Lowering,
    args: &Args,
    f: impl FnOnce(&mut Lowering, NodeId) -> Result<NodeId>,
) -> Result<Value> {
    map(cx, args, Elementwise::new(cx, &[&args["self"]])?.numeric()?, f)
}

pub fn to_float(
    cx: &mut Lowering,
    args: &Args,
    f: impl FnOnce(&mut Lowering, NodeId) -> Result<NodeId>,
) -> Result<Value> {
    map(
        cx,
        args,
        Elementwise::in_type(cx, &[&args["self"]], float_type(cx, args.this()?.dtype))?,
        f,
    )
}

fn sign(cx: &mut Lowering, x: NodeId) -> Result<NodeId> {
    let below = [cx.with(Op::Lt, x, 0.0)?, cx.like(x, -1.0)?, cx.like(x, 0.0)?];
    let above = [cx.onto(Op::Lt, 0.0, x)?, cx.like(x, 1.0)?, cx.apply(Op::Select, &below)?];
    cx.apply(Op::Select, &above)
}

fn round(cx: &mut Lowering, args: &Args, op: Op) -> Result<Value> {
    match args["decimals"].given().map_or(Ok(0), Value::int)? {
        0 if args["decimals"].given().is_none() || args.this()?.dtype.is_float() => {}
        decimals => return round_to_decimals(cx, args, decimals),
    }
    same_type(
        cx,
        args,
        |cx, x| if cx.graph[x].dtype.is_float() { cx.apply(op, &[x]) } else { Ok(x) },
    )
}

fn round_to_decimals(cx: &mut Lowering, args: &Args, decimals: i64) -> Result<Value> {
    let e = Elementwise::new(cx, &[&args["self"]])?;
    if !e.common.is_float() || decimals.abs() > 22 {
        return decline("only floats are rounded to decimals, and to at most 22");
    }
    let (power_type, step_type) = cx.choose(&[
        (compute_type(e.common), compute_type(e.common)),
        (e.common, e.common),
        (e.common, compute_type(e.common)),
    ]);
    library::follow_anywhere(cx, &e);
    let x = e.operand(cx, &args["self"])?;
    let power = cx.like(x, (0..decimals.abs()).fold(1.0, |power, _| power * 10.0))?;
    let power = cx.through(power, power_type)?;
    let [there, back] = if decimals < 0 { [Op::Div, Op::Mul] } else { [Op::Mul, Op::Div] };
    let scaled = cx.apply(there, &[x, power])?;
    let scaled = cx.through(scaled, step_type)?;
    let whole = cx.apply(Op::Round, &[scaled])?;
    let result = cx.apply(back, &[whole, power])?;
    e.finish(cx, result)
}

pub fn square_root(cx: &mut Lowering, args: &Args) -> Result<Value> {
    // Rounding to 16 bits hides the last bit of an f32 root.
    if cx.on_cuda() || cx.dialect.fast || args.this()?.dtype.is_narrow_float() {
        return to_float(cx, args, |cx, x| cx.apply(Op::Sqrt, &[x]));
    }
    math(cx, args, Math::Sqrt)
}

pub fn reciprocal_root(cx: &mut Lowering, args: &Args) -> Result<Value> {
    if cx.on_cuda() {
        return math(cx, args, Math::Rsqrt);
    }
    if args.this()?.dtype.is_narrow_float() {
        cx.inexact("eager rounds it differently in its vector and scalar loops")?;
    }
    to_float(cx, args, |cx, x| {
        cx.apply(Op::Sqrt, &[x]).and_then(|root| cx.onto(Op::Div, 1.0, root))
    })
}

/// A function that a CPU computes with one library for every layout.
fn math(cx: &mut Lowering, args: &Args, function: Math) -> Result<Value> {
    let e = Elementwise::in_type(cx, &[&args["self"]], float_type(cx, args.this()?.dtype))?;
    if library::takes_native(cx, &e, &[function]) {
        return map(cx, args, e, |cx, x| Loop::Native.call(cx, function, &[x]));
    }
    library::unless_tabulated(&e)?;
    library::follow_anywhere(cx, &e);
    let library = match function {
        Math::Log1p | Math::Expm1 => cx.choose(&[Library::Sleef, Library::Mkl, Library::C]),
        _ => cx.choose(&[Library::Mkl, Library::Sleef, Library::C]),
    };
    map(cx, args, e, |cx, x| cx.apply(Op::Library(library, function), &[x]))
}
