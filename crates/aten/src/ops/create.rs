//! Copies, conversions and new tensors.

use qfuse_ir::{DType, Kind, Layout, Op};

use super::Entry;
use crate::convert::{arithmetic, must_fit, result_type};
use crate::lowering::{Args, Lowering, Value};
use crate::trial::Followed;
use crate::{Number, Result, decline, strides};

const ZERO: Value = Value::Number(Number::Float(0.0));
const ONE: Value = Value::Number(Number::Float(1.0));

pub const OPS: &[Entry] = &[
    ("aten._to_copy", |cx, args| like(cx, args, &args["self"])),
    ("aten.clone", |cx, args| like(cx, args, &args["self"])),
    ("aten.lift_fresh_copy", |cx, args| Ok(cx.fresh_contiguous(args.this()?.node))),
    ("aten.copy", copy),
    ("aten.fill", |cx, args| like(cx, args, &args["value"])),
    ("aten.zero", |cx, args| like(cx, args, &ZERO)),
    ("aten.zeros_like", |cx, args| like(cx, args, &ZERO)),
    ("aten.ones_like", |cx, args| like(cx, args, &ONE)),
    ("aten.full_like", |cx, args| like(cx, args, &args["fill_value"])),
    ("aten.zeros", |cx, args| full(cx, args, &ZERO)),
    ("aten.ones", |cx, args| full(cx, args, &ONE)),
    ("aten.full", |cx, args| full(cx, args, &args["fill_value"])),
    ("aten.new_zeros", |cx, args| full(cx, args, &ZERO)),
    ("aten.new_ones", |cx, args| full(cx, args, &ONE)),
    ("aten.new_full", |cx, args| full(cx, args, &args["fill_value"])),
    ("aten.empty", |cx, args| match args["memory_format"].text() {
        None | Some("contiguous_format") => full(cx, args, anything(cx)?),
        Some(_) => decline("only a row-major one is fused"),
    }),
    ("aten.empty_like", |cx, args| like(cx, args, anything(cx)?)),
    ("aten.new_empty", |cx, args| full(cx, args, anything(cx)?)),
    ("aten.scalar_tensor", |cx, args| {
        filled(
            cx,
            &args["s"],
            args["dtype"].dtype().unwrap_or(cx.dialect.default_float),
            Layout::default(),
        )
    }),
    ("aten.arange", arange),
    ("aten.linspace", linspace),
    ("aten.repeat", repeat),
];

/// What an `empty` tensor holds.
fn anything(cx: &Lowering) -> Result<&'static Value> {
    if cx.dialect.is_deterministic {
        return decline("with deterministic algorithms, eager fills an empty tensor");
    }
    Ok(&ZERO)
}

fn filled(cx: &mut Lowering, value: &Value, dtype: DType, layout: Layout) -> Result<Value> {
    must_fit(value, dtype)?;
    let node = cx.converted(value, dtype, &layout.shape)?;
    Ok(cx.fresh(node, layout))
}

/// `value` in a tensor like `self`, unless the call names another dtype or memory format.
fn like(cx: &mut Lowering, args: &Args, value: &Value) -> Result<Value> {
    let this = args.this()?;
    let layout = strides::in_format(&this.layout, args["memory_format"].text())?;
    filled(cx, value, args["dtype"].dtype().unwrap_or(this.dtype), layout)
}

fn copy(cx: &mut Lowering, args: &Args) -> Result<Value> {
    if strides::may_overlap_unnoticed(&args.this()?.layout) {
        return decline("it writes to a tensor that may overlap itself");
    }
    let written = like(cx, args, &args["src"])?;
    Ok(args.this()?.in_place(written))
}

fn full(cx: &mut Lowering, args: &Args, value: &Value) -> Result<Value> {
    let inferred = result_type(cx, &[args["self"].given().unwrap_or(value)])?;
    filled(
        cx,
        value,
        args["dtype"].dtype().unwrap_or(inferred),
        Layout::contiguous(&args["size"].ints()?),
    )
}

fn repeat(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (this, counts) = (args.this()?, args["repeats"].ints()?);
    let Some(added) = counts.len().checked_sub(this.rank()) else {
        return decline("there are fewer counts than dimensions");
    };
    let sizes = [&vec![1; added], this.shape()].concat();
    let paired = |outer: &dyn Fn(usize) -> i64| -> Vec<i64> {
        (0..sizes.len()).flat_map(|dim| [outer(dim), sizes[dim]]).collect()
    };
    let node = cx.reshape(this.node, &paired(&|_| 1))?;
    let node = cx.broadcast(node, &paired(&|dim| counts[dim]))?;
    let shape: Vec<i64> = counts.iter().zip(&sizes).map(|(count, size)| count * size).collect();
    let node = cx.reshape(node, &shape)?;
    Ok(cx.fresh_contiguous(node))
}

fn arange(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let bound = |name, default| {
        let small = args[name]
            .given()
            .map_or(Ok(default), Value::int)
            .ok()
            .filter(|value| value.abs() < 1 << 24);
        small.map_or_else(|| decline("only a range of small whole numbers is fused"), Ok)
    };
    let (start, end, step) = (bound("start", 0)?, bound("end", 0)?, bound("step", 1)?);
    let dtype = args["dtype"].dtype().unwrap_or(DType::I64);
    if step == 0 || (end - start) * step < 0 || dtype.is_narrow_float() || dtype == DType::Bool {
        return decline("eager refuses this range, or rounds along it");
    }
    [start, end]
        .iter()
        .try_for_each(|&value| must_fit(&Value::Number(Number::Int(value)), dtype))?;
    let count = (end - start).unsigned_abs().div_ceil(step.unsigned_abs()) as i64;
    let positions = cx.graph.add(Kind::Iota, DType::I32, vec![count])?;
    let scaled = cx.with(Op::Mul, positions, step as f64)?;
    let values = cx.with(Op::Add, scaled, start as f64)?;
    let values = cx.convert(values, dtype)?;
    Ok(cx.fresh_contiguous(values))
}

/// Each half counts from its own end. Eager rounds some steps to 16 bits.
fn linspace(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (count, dtype) =
        (args["steps"].int()?, args["dtype"].dtype().unwrap_or(cx.dialect.default_float));
    if !arithmetic(dtype)?.is_float() || !(0..=1 << 24).contains(&count) {
        return decline("only up to 2^24 evenly spaced floats are fused");
    }
    let [start, end] = ["start", "end"].map(|name| {
        args[name].float().and_then(|_| must_fit(&args[name], dtype))?;
        cx.converted(&args[name], dtype, &[count]).and_then(|node| cx.widen(node))
    });
    let (start, end) = (start?, end?);
    let (contracts, step_type) = (cx.choose(&[true, false]), cx.choose(&[dtype.widened(), dtype]));
    cx.follow(Followed::Function(Layout::default()), None);
    let span = cx.apply(Op::Sub, &[end, start])?;
    let steps = cx.like(span, (count - 1) as f64)?;
    let operands = [cx.through(span, step_type)?, cx.through(steps, step_type)?];
    let step = cx.apply(Op::Div, &operands)?;
    let (step, place) = (cx.through(step, step_type)?, cx.coordinate(&[count], 0)?);
    let (is_early, left) =
        (cx.with(Op::Lt, place, (count / 2) as f64)?, cx.onto(Op::Sub, (count - 1) as f64, place)?);
    let (back, place) =
        (cx.apply(Op::Neg, &[step])?, cx.apply(Op::Select, &[is_early, place, left])?);
    let place = cx.convert(place, dtype.widened())?;
    let (step, place) =
        (cx.apply(Op::Select, &[is_early, step, back])?, cx.through(place, step_type)?);
    let from = cx.apply(Op::Select, &[is_early, start, end])?;
    let values = if contracts && step_type == dtype.widened() {
        cx.apply(Op::Fma, &[step, place, from])?
    } else {
        let moved = cx.apply(Op::Mul, &[step, place])?;
        let terms = [from, cx.through(moved, step_type)?];
        cx.apply(Op::Add, &terms)?
    };
    let values = cx.convert(if count == 1 { start } else { values }, dtype)?;
    Ok(cx.fresh_contiguous(values))
}
