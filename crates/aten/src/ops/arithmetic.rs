//! Sums, products, quotients and bit operations.

use qfuse_ir::{DType, NodeId, Op};

use super::Entry;
use super::elementwise::Elementwise;
use crate::convert::{compute_type, float_type, must_fit, result_type};
use crate::dialect::{Division, recognised};
use crate::lowering::{Args, Lowering, Value};
use crate::{Result, decline};

pub const OPS: &[Entry] = &[
    ("aten.add", |cx, args| add(cx, Op::Add, &args["self"], &args["other"], args)),
    ("aten.sub", |cx, args| add(cx, Op::Sub, &args["self"], &args["other"], args)),
    ("aten.rsub", |cx, args| add(cx, Op::Sub, &args["other"], &args["self"], args)),
    ("aten.mul", |cx, args| multiply(cx, &args["self"], &args["other"])),
    ("aten.div", |cx, args| match args["rounding_mode"].text() {
        None => divide(cx, args),
        Some(mode) => divide_integers(cx, args, Op::Div, mode == "floor"),
    }),
    ("aten.floor_divide", |cx, args| divide_integers(cx, args, Op::Div, true)),
    ("aten.remainder", |cx, args| divide_integers(cx, args, Op::Rem, true)),
    ("aten.fmod", |cx, args| divide_integers(cx, args, Op::Rem, false)),
    ("aten.lerp", lerp),
    ("aten.copysign", copysign),
    ("aten.bitwise_and", |cx, args| on_bits(cx, args, Op::And)),
    ("aten.bitwise_or", |cx, args| on_bits(cx, args, Op::Or)),
    ("aten.bitwise_xor", |cx, args| on_bits(cx, args, Op::Xor)),
    ("aten.bitwise_not", |cx, args| on_bits(cx, args, Op::Not)),
    ("aten.bitwise_left_shift", |cx, args| on_bits(cx, args, Op::Shl)),
    ("aten.bitwise_right_shift", |cx, args| on_bits(cx, args, Op::Shr)),
    ("aten.__lshift__", |cx, args| on_bits(cx, args, Op::Shl)),
    ("aten.__rshift__", |cx, args| on_bits(cx, args, Op::Shr)),
];

/// `a * b + c`, with one rounding if it `contracts`.
fn multiply_add(cx: &mut Lowering, [a, b, c]: [NodeId; 3], contracts: bool) -> Result<NodeId> {
    if contracts {
        return cx.apply(Op::Fma, &[a, b, c]);
    }
    let product = cx.apply(Op::Mul, &[a, b])?;
    cx.apply(Op::Add, &[c, product])
}

/// `a * b + c` with one rounding, whatever eager's `add` does.
pub fn fused_multiply_add(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let e = Elementwise::new(cx, &[&args["c"], &args["a"]])?.numeric()?;
    let (c, a) = (e.operand(cx, &args["c"])?, e.operand(cx, &args["a"])?);
    let b = cx.converted(&args["b"], compute_type(e.common), &e.layout.shape)?;
    let sum = multiply_add(cx, [a, b, c], true)?;
    e.finish(cx, sum)
}

fn add(cx: &mut Lowering, op: Op, a: &Value, b: &Value, args: &Args) -> Result<Value> {
    let alpha = &args["alpha"];
    let e = Elementwise::new(cx, &[a, b])?;
    if op == Op::Sub && [a, b].iter().any(|operand| result_type(cx, &[operand]) == Ok(DType::Bool))
    {
        return decline("subtraction isn't defined on bool");
    }
    let [x, y] = [a, b]
        .map(|operand| e.operand_or_direct(cx, operand, cx.on_cuda() && operand.is_host_scalar()));
    let (x, y) = (x?, y?);
    if alpha.float() == Ok(1.0) {
        let sum = cx.apply(op, &[x, y])?;
        return e.finish(cx, sum);
    }
    let e = e.numeric()?;
    must_fit(alpha, e.common)?;
    if e.common.is_narrow_float()
        || (e.common.is_float() && (a.is_host_scalar() || b.is_host_scalar()))
    {
        cx.inexact("with this alpha, eager's rounding depends on the layout")?;
    }
    let factor = cx.converted(alpha, compute_type(e.common), &e.layout.shape)?;
    let factor = if op == Op::Sub { cx.apply(Op::Neg, &[factor])? } else { factor };
    let contracts =
        e.common.is_float() && recognised(cx.dialect.add_contracts, "sum with an alpha")?;
    let sum = multiply_add(cx, [y, factor, x], contracts)?;
    e.finish(cx, sum)
}

/// The operands of a product or a quotient. CUDA keeps a host scalar on either side at full
/// precision, and the CPU any single element on the right.
fn factors(cx: &mut Lowering, e: &Elementwise, a: &Value, b: &Value) -> Result<[NodeId; 2]> {
    let single = b.tensor().is_ok_and(|tensor| tensor.layout.numel() == 1);
    let (left, right) =
        (cx.on_cuda() && a.is_host_scalar(), b.is_host_scalar() || (single && !cx.on_cuda()));
    Ok([e.operand_or_direct(cx, a, left)?, e.operand_or_direct(cx, b, right)?])
}

fn multiply(cx: &mut Lowering, a: &Value, b: &Value) -> Result<Value> {
    let e = Elementwise::new(cx, &[a, b])?;
    let operands = factors(cx, &e, a, b)?;
    let product = cx.apply(Op::Mul, &operands)?;
    e.finish(cx, product)
}

fn divide(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (a, b) = (&args["self"], &args["other"]);
    let e = Elementwise::in_type(cx, &[a, b], float_type(cx, result_type(cx, &[a, b])?))?;
    let [x, y] = factors(cx, &e, a, b)?;
    let division = if b.is_host_scalar() { cx.dialect.division } else { Some(Division::True) };
    let quotient = match recognised(division, "division by a number")? {
        Division::ByReciprocal(dtype) => {
            let divisor = cx.converted(b, dtype.max(compute_type(e.common)), &[])?;
            let reciprocal = cx.onto(Op::Div, 1.0, divisor)?;
            let reciprocal = cx.convert(reciprocal, compute_type(e.common))?;
            let reciprocal = cx.broadcast(reciprocal, &e.layout.shape)?;
            cx.apply(Op::Mul, &[x, reciprocal])?
        }
        Division::True => cx.apply(Op::Div, &[x, y])?,
    };
    e.finish(cx, quotient)
}

/// The quotient or the remainder of a division that rounds down if `floors`, and else towards 0.
fn divide_integers(cx: &mut Lowering, args: &Args, op: Op, floors: bool) -> Result<Value> {
    let (a, b) = (&args["self"], &args["other"]);
    let e = Elementwise::new(cx, &[a, b])?.numeric()?;
    if e.common.is_float() {
        return decline("only integers have a fused rounding division and remainder");
    }
    let (x, y) = (e.operand(cx, a)?, e.operand(cx, b)?);
    if !cx.on_cuda() {
        let nonzero = cx.with(Op::Ne, y, 0.0)?;
        cx.graph.check(nonzero, "ZeroDivisionError")?;
    }
    let power_of_two = b
        .int()
        .ok()
        .filter(|&n| n > 0 && n.count_ones() == 1 && floors && must_fit(b, e.common).is_ok());
    let result = match power_of_two {
        Some(n) if op == Op::Div => cx.with(Op::Shr, x, n.ilog2() as f64)?,
        Some(_) => {
            let mask = cx.with(Op::Sub, y, 1.0)?;
            cx.apply(Op::And, &[x, mask])?
        }
        None if !floors => cx.apply(op, &[x, y])?,
        None => {
            let (truncated, remainder) = (cx.apply(op, &[x, y])?, cx.apply(Op::Rem, &[x, y])?);
            let signs = cx.apply(Op::Xor, &[remainder, y])?;
            let tests = [cx.with(Op::Ne, remainder, 0.0)?, cx.with(Op::Lt, signs, 0.0)?];
            let floored = if op == Op::Div {
                cx.with(Op::Sub, truncated, 1.0)?
            } else {
                cx.apply(Op::Add, &[truncated, y])?
            };
            let differs = cx.apply(Op::And, &tests)?;
            cx.apply(Op::Select, &[differs, floored, truncated])?
        }
    };
    e.finish(cx, result)
}

/// A step from the nearer end.
fn lerp(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let operands = [&args["self"], &args["end"], &args["weight"]];
    let e = Elementwise::new(cx, &operands)?;
    let alike =
        operands.iter().all(|x| x.tensor().ok().is_none_or(|t| t.dtype == e.common && !t.on_host));
    if !alike || !matches!(e.common, DType::F32 | DType::F64) {
        return decline("only f32 and f64 tensors of one dtype have a fused lerp");
    }
    let [start, end, weight] = operands.map(|operand| e.operand(cx, operand));
    let (start, end, weight) = (start?, end?, weight?);
    let size = cx.apply(Op::Abs, &[weight])?;
    let near_start = cx.with(Op::Lt, size, 0.5)?;
    let factors = [near_start, weight, cx.with(Op::Sub, weight, 1.0)?];
    let terms = [
        cx.apply(Op::Select, &factors)?,
        cx.apply(Op::Sub, &[end, start])?,
        cx.apply(Op::Select, &[near_start, start, end])?,
    ];
    let contracts = recognised(cx.dialect.lerp_contracts, "lerp")?;
    let result = multiply_add(cx, terms, contracts)?;
    e.finish(cx, result)
}

fn copysign(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (a, b) = (&args["self"], &args["other"]);
    let e = Elementwise::in_type(cx, &[a, b], float_type(cx, result_type(cx, &[a, b])?))?;
    let (x, y) = (e.operand(cx, a)?, e.operand(cx, b)?);
    let bits = cx.apply(Op::Bitcast(DType::raw(compute_type(e.common).size())), &[y])?;
    let size = cx.apply(Op::Abs, &[x])?;
    let arms = [cx.with(Op::Lt, bits, 0.0)?, cx.apply(Op::Neg, &[size])?, size];
    let signed = cx.apply(Op::Select, &arms)?;
    e.finish(cx, signed)
}

fn on_bits(cx: &mut Lowering, args: &Args, op: Op) -> Result<Value> {
    let operands: Vec<&Value> =
        [&args["self"], &args["other"]].into_iter().filter_map(Value::given).collect();
    let e = Elementwise::new(cx, &operands)?;
    let nodes = operands.iter().map(|operand| match e.common {
        DType::Bool => cx.converted(operand, DType::Bool, &e.layout.shape),
        _ => e.operand(cx, operand),
    });
    let nodes = nodes.collect::<Result<Vec<_>>>()?;
    let result = cx.apply(op, &nodes)?;
    e.finish(cx, result)
}
