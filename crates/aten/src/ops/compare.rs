//! Comparisons, masks, and the ops that choose: `where`, `minimum`, `maximum` and `clamp`.

use qfuse_ir::{DType, Layout, NodeId, Op};

use super::Entry;
use super::elementwise::{Elementwise, broadcast_shape, layout_as};
use crate::convert::{arithmetic, must_fit, result_type};
use crate::dialect::recognised;
use crate::lowering::{Args, Lowering, Value};
use crate::{Number, Result, ZeroTie, decline, strides};

pub const OPS: &[Entry] = &[
    ("aten.eq", |cx, args| compare(cx, args, Op::Eq, false)),
    ("aten.ne", |cx, args| compare(cx, args, Op::Ne, false)),
    ("aten.lt", |cx, args| compare(cx, args, Op::Lt, false)),
    ("aten.le", |cx, args| compare(cx, args, Op::Le, false)),
    ("aten.gt", |cx, args| compare(cx, args, Op::Lt, true)),
    ("aten.ge", |cx, args| compare(cx, args, Op::Le, true)),
    ("aten.isnan", |cx, args| test(cx, args, |cx, x| cx.apply(Op::Ne, &[x, x]))),
    ("aten.isinf", is_infinite),
    ("aten.isposinf", |cx, args| is_number(cx, args, f64::INFINITY)),
    ("aten.isneginf", |cx, args| is_number(cx, args, f64::NEG_INFINITY)),
    ("aten.logical_not", |cx, args| test(cx, args, |cx, x| cx.with(Op::Eq, x, 0.0))),
    ("aten.logical_and", |cx, args| logical(cx, args, Op::And)),
    ("aten.logical_or", |cx, args| logical(cx, args, Op::Or)),
    ("aten.logical_xor", |cx, args| logical(cx, args, Op::Xor)),
    ("aten.where", choose),
    ("aten.masked_fill", masked_fill),
    ("aten.nan_to_num", nan_to_num),
    ("aten.minimum", |cx, args| extreme_of_two(cx, args, Op::Min)),
    ("aten.maximum", |cx, args| extreme_of_two(cx, args, Op::Max)),
    ("aten.clamp", |cx, args| clamp(cx, &args["self"], &args["min"], &args["max"])),
    ("aten.clamp_min", |cx, args| clamp(cx, &args["self"], &args["min"], &Value::None)),
    ("aten.clamp_max", |cx, args| clamp(cx, &args["self"], &Value::None, &args["max"])),
    ("aten.hardtanh", hardtanh),
    ("aten.relu", |cx, args| {
        clamp(cx, &args["self"], &Value::Number(Number::Bool(false)), &Value::None)
    }),
];

fn compare(cx: &mut Lowering, args: &Args, op: Op, swapped: bool) -> Result<Value> {
    let (a, b) = (&args["self"], &args["other"]);
    let e = Elementwise::new(cx, &[a, b])?;
    let (x, y) = (e.operand(cx, a)?, e.operand(cx, b)?);
    let result = cx.apply(op, &if swapped { [y, x] } else { [x, y] })?;
    Ok(cx.fresh(result, e.layout))
}

fn test(
    cx: &mut Lowering,
    args: &Args,
    holds: impl FnOnce(&mut Lowering, NodeId) -> Result<NodeId>,
) -> Result<Value> {
    let e = Elementwise::new(cx, &[&args["self"]])?;
    let x = e.operand(cx, &args["self"])?;
    let result = holds(cx, x)?;
    Ok(cx.fresh(result, e.layout))
}

fn is_number(cx: &mut Lowering, args: &Args, number: f64) -> Result<Value> {
    if !args.this()?.dtype.is_float() {
        return decline("the op is fused only for floats");
    }
    test(cx, args, |cx, x| cx.with(Op::Eq, x, number))
}

/// Eager compares the absolute value with a number, and gives zeros for integers.
fn is_infinite(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let this = args.this()?;
    if !this.dtype.is_float() {
        let never = cx.graph.constant(DType::Bool, 0.0, this.shape())?;
        return Ok(cx.fresh(never, strides::preserved(&this.layout)));
    }
    let size = super::lower(cx, "aten.abs", args)?;
    compare(
        cx,
        &Args(vec![("self", size), ("other", Value::Number(Number::Float(f64::INFINITY)))]),
        Op::Eq,
        false,
    )
}

fn logical(cx: &mut Lowering, args: &Args, op: Op) -> Result<Value> {
    let (a, b) = (&args["self"], &args["other"]);
    let e = Elementwise::new(cx, &[a, b])?;
    let (x, y) = (e.operand(cx, a)?, e.operand(cx, b)?);
    let truths = [cx.convert(x, DType::Bool)?, cx.convert(y, DType::Bool)?];
    let result = cx.apply(op, &truths)?;
    Ok(cx.fresh(result, e.layout))
}

/// `yes` where the mask holds and `no` elsewhere, as a new tensor.
pub fn select(
    cx: &mut Lowering,
    mask: &Value,
    yes: &Value,
    no: &Value,
    common: DType,
    layout: Layout,
) -> Result<Value> {
    if mask.tensor()?.dtype != DType::Bool {
        return decline("the mask isn't bool");
    }
    let e = Elementwise { common: arithmetic(common)?, layout };
    let arms = [
        cx.converted(mask, DType::Bool, &e.layout.shape)?,
        e.operand(cx, yes)?,
        e.operand(cx, no)?,
    ];
    let chosen = cx.apply(Op::Select, &arms)?;
    e.finish(cx, chosen)
}

fn choose(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (mask, yes, no) = (&args["condition"], &args["self"], &args["other"]);
    let (common, shape) = (result_type(cx, &[yes, no])?, broadcast_shape(&[mask, yes, no])?);
    [yes, no].iter().try_for_each(|arm| must_fit(arm, common))?;
    let layout = strides::elementwise(
        &shape,
        &[layout_as(mask, None), layout_as(yes, Some(common)), layout_as(no, Some(common))],
    );
    select(cx, mask, yes, no, common, layout)
}

fn masked_fill(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (this, mask, value) = (args.this()?, &args["mask"], &args["value"]);
    must_fit(value, this.dtype)?;
    if value.tensor().is_ok_and(|value| value.dtype != this.dtype) {
        return decline("a fill value of another dtype may not fit");
    }
    select(
        cx,
        mask,
        value,
        &args["self"],
        this.dtype,
        Layout::contiguous(&broadcast_shape(&[&args["self"], mask])?),
    )
}

fn nan_to_num(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let this = args.this()?;
    let e =
        Elementwise { common: arithmetic(this.dtype)?, layout: strides::preserved(&this.layout) };
    let x = e.operand(cx, &args["self"])?;
    let mut result = x;
    if this.dtype.is_float() {
        let widest = if this.dtype == DType::F64 { f64::MAX } else { f32::MAX as f64 };
        let largest = this.dtype.minifloat().map_or(widest, |format| format.largest() as f64);
        let found = [
            cx.apply(Op::Ne, &[x, x])?,
            cx.with(Op::Eq, x, f64::INFINITY)?,
            cx.with(Op::Eq, x, f64::NEG_INFINITY)?,
        ];
        for ((name, default), found) in
            [("nan", 0.0), ("posinf", largest), ("neginf", -largest)].into_iter().zip(found)
        {
            let replacement = e.operand(
                cx,
                args[name].given().unwrap_or(&Value::Number(Number::Float(default))),
            )?;
            result = cx.apply(Op::Select, &[found, replacement, result])?;
        }
    }
    e.finish(cx, result)
}

/// The lesser or the greater, by `Op::Min` or `Op::Max`. A NaN on either side is the result.
fn extreme(
    cx: &mut Lowering,
    op: Op,
    first: NodeId,
    second: NodeId,
    tie: Option<ZeroTie>,
) -> Result<NodeId> {
    if !cx.graph[first].dtype.is_float() {
        return cx.apply(op, &[first, second]);
    }
    let (winner, loser) = match recognised(tie, "order of zeros and NaN")? {
        ZeroTie::Ordered => {
            return cx
                .apply(if op == Op::Min { Op::Minimum } else { Op::Maximum }, &[first, second]);
        }
        ZeroTie::First => (first, second),
        ZeroTie::Second => (second, first),
    };
    let arms = [cx.apply(Op::Ne, &[loser, loser])?, loser, cx.apply(op, &[loser, winner])?];
    cx.apply(Op::Select, &arms)
}

pub fn extreme_of_two(cx: &mut Lowering, args: &Args, op: Op) -> Result<Value> {
    let (a, b) = (&args["self"], &args["other"]);
    let e = Elementwise::new(cx, &[a, b])?;
    let (x, y) = (e.operand(cx, a)?, e.operand(cx, b)?);
    let result = extreme(cx, op, x, y, cx.dialect.extreme_tie)?;
    e.finish(cx, result)
}

fn clamp(cx: &mut Lowering, this: &Value, min: &Value, max: &Value) -> Result<Value> {
    let operands: Vec<&Value> = [this, min, max].into_iter().filter_map(Value::given).collect();
    let common = result_type(cx, &operands)?;
    let (e, tie) = match operands.get(1) {
        Some(Value::Tensor(_)) => {
            (Elementwise::in_type(cx, &operands, common)?, cx.dialect.extreme_tie)
        }
        Some(_) => {
            let layout = strides::elementwise(
                this.tensor()?.shape(),
                &[layout_as(this, Some(common).filter(|_| !cx.on_cuda()))],
            );
            (Elementwise { common: arithmetic(common)?, layout }, cx.dialect.clamp_tie)
        }
        None => return decline("a clamp without bounds"),
    };
    let e = e.numeric()?;
    let mut result = e.operand(cx, this)?;
    for (op, bound) in [(Op::Max, min), (Op::Min, max)] {
        let (least, greatest) = common.int_range();
        let idle = bound
            .int()
            .is_ok_and(|bound| if op == Op::Max { bound < least } else { bound > greatest });
        if bound.given().is_none() || (idle && common.is_int() && cx.dialect.wide_clamp_bounds) {
            continue;
        }
        must_fit(bound, common)?;
        let bound = e.operand(cx, bound)?;
        result = extreme(cx, op, result, bound, tie)?;
    }
    e.finish(cx, result)
}

/// A clamp into a tensor that is laid out like its argument.
fn hardtanh(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let this = args.this()?;
    if !this.dtype.is_float() {
        return decline("only floats have a fused hardtanh");
    }
    let clamped = clamp(cx, &args["self"], &args["min_val"], &args["max_val"])?;
    Ok(cx.fresh(clamped.tensor()?.node, strides::preserved(&this.layout)))
}
