//! Sums, products and bit operations.

use qfuse_ir::{DType, NodeId, Op};

use super::elementwise::Elementwise;
use super::{Entry, library};
use crate::convert::{compute_type, float_type, must_fit, result_type};
use crate::dialect::recognised;
use crate::lowering::{Args, Lowering, Value};
use crate::{Result, decline};

pub const OPS: &[Entry] = &[
    ("aten.add", |cx, args| add(cx, Op::Add, &args["self"], &args["other"], args)),
    ("aten.sub", |cx, args| add(cx, Op::Sub, &args["self"], &args["other"], args)),
    ("aten.rsub", |cx, args| add(cx, Op::Sub, &args["other"], &args["self"], args)),
    ("aten.mul", |cx, args| multiply(cx, &args["self"], &args["other"])),
    ("aten.addcmul", |cx, args| add_scaled(cx, args, Op::Mul)),
    ("aten.addcdiv", |cx, args| add_scaled(cx, args, Op::Div)),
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

/// `a * b + c` with one rounding, whatever eager's `add` does.
pub fn fused_multiply_add(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let e = Elementwise::new(cx, &[&args["c"], &args["a"]])?.numeric()?;
    let (c, a) = (e.operand(cx, &args["c"])?, e.operand(cx, &args["a"])?);
    let b = cx.converted(&args["b"], compute_type(e.common), &e.layout.shape)?;
    let sum = cx.multiply_add([a, b, c], true)?;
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
    let sum = cx.multiply_add([y, factor, x], contracts)?;
    e.finish(cx, sum)
}

/// The operands of a product or a quotient. CUDA keeps a host scalar on either side at full
/// precision, and the CPU any single element on the right.
pub fn factors(cx: &mut Lowering, e: &Elementwise, a: &Value, b: &Value) -> Result<[NodeId; 2]> {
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

/// `self + value * (tensor1 op tensor2)`, which the devices group and round differently.
fn add_scaled(cx: &mut Lowering, args: &Args, op: Op) -> Result<Value> {
    let (operands, value) = ([&args["self"], &args["tensor1"], &args["tensor2"]], &args["value"]);
    let e = Elementwise::new(cx, &operands)?.numeric()?;
    if operands.iter().any(|operand| operand.is_host_scalar())
        || (op == Op::Div && !e.common.is_float())
    {
        return decline("eager refuses these operands, or has another kernel for them");
    }
    must_fit(value, e.common)?;
    let [a, b, c] = operands.map(|operand| e.operand(cx, operand));
    let (a, b, c, scale) =
        (a?, b?, c?, cx.converted(value, compute_type(e.common), &e.layout.shape)?);
    let contracts = e.common.is_float() && cx.choose(&[true, false]);
    if e.common.is_float() {
        library::follow_anywhere(cx, &e);
    }
    let result = if cx.on_cuda() {
        let joined = cx.apply(op, &[b, c])?;
        let scaled = cx.multiply_add([scale, joined, a], e.common.is_float())?;
        if op == Op::Mul && contracts {
            let arms = [cx.with(Op::Eq, scale, 1.0)?, cx.multiply_add([b, c, a], true)?, scaled];
            cx.apply(Op::Select, &arms)?
        } else {
            scaled
        }
    } else {
        let scaled = cx.apply(Op::Mul, &[scale, b])?;
        let joined = cx.apply(op, &[scaled, c])?;
        if op == Op::Mul && contracts {
            cx.apply(Op::Fma, &[scaled, c, a])?
        } else {
            cx.apply(Op::Add, &[a, joined])?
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
    let result = cx.multiply_add(terms, contracts)?;
    e.finish(cx, result)
}

/// `x` with the sign of `model`.
pub fn with_sign(cx: &mut Lowering, x: NodeId, model: NodeId) -> Result<NodeId> {
    let dtype = cx.graph[x].dtype;
    let raw = Op::Bitcast(DType::raw(dtype.size()));
    let (own, other) = (cx.apply(raw, &[x])?, cx.apply(raw, &[model])?);
    let sign = cx.like(own, -((8 * dtype.size() - 1) as f64).exp2())?;
    let rest = cx.apply(Op::Not, &[sign])?;
    let parts = [cx.apply(Op::And, &[own, rest])?, cx.apply(Op::And, &[other, sign])?];
    let joined = cx.apply(Op::Or, &parts)?;
    cx.apply(Op::Bitcast(dtype), &[joined])
}

fn copysign(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (a, b) = (&args["self"], &args["other"]);
    let e = Elementwise::in_type(cx, &[a, b], float_type(cx, result_type(cx, &[a, b])?))?;
    let (x, y) = (e.operand(cx, a)?, e.operand(cx, b)?);
    let signed = with_sign(cx, x, y)?;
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
