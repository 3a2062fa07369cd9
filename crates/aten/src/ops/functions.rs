//! Functions of one tensor.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use qfuse_ir::{DType, Math, NodeId, Op};

use super::Entry;
use super::elementwise::Elementwise;
use crate::convert::{float_type, result_type};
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
    ("aten.pow", power),
    ("aten.exp", |cx, args| math(cx, args, Math::Exp)),
    ("aten.exp2", |cx, args| math(cx, args, Math::Exp2)),
    ("aten.log", |cx, args| math(cx, args, Math::Log)),
    ("aten.log2", |cx, args| math(cx, args, Math::Log2)),
    ("aten.tanh", |cx, args| math(cx, args, Math::Tanh)),
    ("aten.erf", |cx, args| math(cx, args, Math::Erf)),
    ("aten.sin", |cx, args| math(cx, args, Math::Sin)),
    ("aten.cos", |cx, args| math(cx, args, Math::Cos)),
    ("aten.sigmoid", |cx, args| logistic(cx, args, |cx, x| cx.like(x, 1.0))),
    ("aten.silu", |cx, args| floats_only(args).and_then(|()| logistic(cx, args, |_, x| Ok(x)))),
    ("aten.gelu", gelu),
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

fn same_type(
    cx: &mut Lowering,
    args: &Args,
    f: impl FnOnce(&mut Lowering, NodeId) -> Result<NodeId>,
) -> Result<Value> {
    map(cx, args, Elementwise::new(cx, &[&args["self"]])?.numeric()?, f)
}

fn to_float(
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

fn floats_only(args: &Args) -> Result<()> {
    if args.this()?.dtype.is_float() { Ok(()) } else { decline("the op takes only floats") }
}

fn sign(cx: &mut Lowering, x: NodeId) -> Result<NodeId> {
    let below = [cx.with(Op::Lt, x, 0.0)?, cx.like(x, -1.0)?, cx.like(x, 0.0)?];
    let above = [cx.onto(Op::Lt, 0.0, x)?, cx.like(x, 1.0)?, cx.apply(Op::Select, &below)?];
    cx.apply(Op::Select, &above)
}

fn round(cx: &mut Lowering, args: &Args, op: Op) -> Result<Value> {
    if args["decimals"].given().is_some() {
        return decline("it is fused only without `decimals`");
    }
    same_type(
        cx,
        args,
        |cx, x| if cx.graph[x].dtype.is_float() { cx.apply(op, &[x]) } else { Ok(x) },
    )
}

fn square_root(cx: &mut Lowering, args: &Args) -> Result<Value> {
    // Rounding to 16 bits hides the last bit of an f32 root.
    if !cx.on_cuda() && !args.this()?.dtype.is_narrow_float() {
        cx.inexact("the CPU's vector library doesn't round it correctly")?;
    }
    to_float(cx, args, |cx, x| cx.apply(Op::Sqrt, &[x]))
}

fn reciprocal_root(cx: &mut Lowering, args: &Args) -> Result<Value> {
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

fn power(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (Ok(this), Ok(exponent)) = (args.this(), args["exponent"].float()) else {
        return decline("only constant powers, and whole powers of 2, are fused");
    };
    let common = result_type(cx, &[&args["self"], &args["exponent"]])?;
    if common != this.dtype {
        return decline("a power that changes the dtype");
    }
    if common == DType::F16 && exponent != 2.0 && !cx.on_cuda() {
        cx.inexact("the CPU's vector library decides its last bits")?;
    }
    match exponent {
        2.0 => same_type(cx, args, |cx, x| cx.apply(Op::Mul, &[x, x])),
        _ if !common.is_float() => decline("an integer power other than the square"),
        1.0 => super::lower(cx, "aten.clone", args),
        // Eager multiplies these out, and on a CPU rounds a 16-bit product each time.
        3.0 | -2.0 if !common.is_narrow_float() => same_type(cx, args, |cx, x| {
            let square = cx.apply(Op::Mul, &[x, x])?;
            if exponent < 0.0 {
                cx.onto(Op::Div, 1.0, square)
            } else {
                cx.apply(Op::Mul, &[square, x])
            }
        }),
        0.5 => square_root(cx, args),
        -0.5 => reciprocal_root(cx, args),
        -1.0 => to_float(cx, args, |cx, x| cx.onto(Op::Div, 1.0, x)),
        _ => decline("only the powers 1/2, 1, 2, 3, -1/2, -1 and -2 are fused"),
    }
}

/// CUDA's eager kernels call the same functions that qfuse's do. The CPU's are a vector library's.
fn library_function(cx: &Lowering, args: &Args) -> Result<()> {
    match args.this()?.dtype {
        _ if cx.on_cuda() => Ok(()),
        DType::F64 => decline("the CPU has no fused f64 library functions"),
        _ => cx.inexact("the CPU's vector library decides its last bits"),
    }
}

fn math(cx: &mut Lowering, args: &Args, function: Math) -> Result<Value> {
    if !cx.on_cuda() && matches!(function, Math::Sin | Math::Cos) {
        return decline("the CPU has no fused sine or cosine");
    }
    library_function(cx, args)?;
    to_float(cx, args, |cx, x| cx.apply(Op::Math(function), &[x]))
}

/// `numerator(x) / (1 + exp(-x))`.
fn logistic(
    cx: &mut Lowering,
    args: &Args,
    numerator: fn(&mut Lowering, NodeId) -> Result<NodeId>,
) -> Result<Value> {
    library_function(cx, args)?;
    to_float(cx, args, |cx, x| {
        let negated = cx.apply(Op::Neg, &[x])?;
        let decay = cx.apply(Op::Math(Math::Exp), &[negated])?;
        let operands = [numerator(cx, x)?, cx.onto(Op::Add, 1.0, decay)?];
        cx.apply(Op::Div, &operands)
    })
}

fn gelu(cx: &mut Lowering, args: &Args) -> Result<Value> {
    floats_only(args)?;
    library_function(cx, args)?;
    let approximates = args["approximate"].text() == Some("tanh");
    if approximates {
        cx.inexact("eager's compiler chooses where it fuses a multiply and an add")?;
    }
    to_float(cx, args, |cx, x| {
        let step = if approximates {
            let operands = [cx.apply(Op::Mul, &[x, x])?, cx.with(Op::Mul, x, 0.044715)?, x];
            let cubic = cx.apply(Op::Fma, &operands)?;
            let scaled = cx.with(Op::Mul, cubic, FRAC_2_SQRT_PI * FRAC_1_SQRT_2)?;
            cx.apply(Op::Math(Math::Tanh), &[scaled])?
        } else {
            let scaled = cx.with(Op::Mul, x, FRAC_1_SQRT_2)?;
            cx.apply(Op::Math(Math::Erf), &[scaled])?
        };
        let operands = [cx.with(Op::Mul, x, 0.5)?, cx.onto(Op::Add, 1.0, step)?];
        cx.apply(Op::Mul, &operands)
    })
}
