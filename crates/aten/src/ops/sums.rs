//! Reductions that add: sums, means, variances and vector norms.

use qfuse_ir::{DType, Math, NodeId, Op};

use super::Entry;
use super::folds::Folding;
use super::library::Loop;
use super::reduce::Over;
use crate::convert::{arithmetic, compute_type};
use crate::lowering::{Args, Lowering, Tensor, Value};
use crate::orders::cpu::{self, Summing, Vectors};
use crate::orders::cuda::Unrolling;
use crate::orders::rules;
use crate::trial::Followed;
use crate::{Result, decline};

pub const OPS: &[Entry] = &[
    ("aten.sum", |cx, args| sum(cx, args, false)),
    ("aten.mean", |cx, args| sum(cx, args, true)),
    ("aten.var", |cx, args| spread(cx, args, false, false)),
    ("aten.std", |cx, args| spread(cx, args, true, false)),
    ("aten.var_mean", |cx, args| spread(cx, args, false, true)),
    ("aten.std_mean", |cx, args| spread(cx, args, true, true)),
    ("aten.linalg_vector_norm", norm),
];

/// The bytes in the vectors that eager may have been built for.
pub const VECTOR_BYTES: [i64; 3] = [32, 64, 16];

/// Has a reduction's order checked if it must be eager's, and says whether it must.
pub fn follow_order(cx: &mut Lowering, tensor: &Tensor, over: &Over, precise: DType) -> bool {
    let matters = !cx.dialect.fast && precise.is_float() && tensor.layout.numel() > 0;
    if matters {
        cx.follow(Followed::Order { dims: over.dims.clone(), hard: true }, Some(precise));
    }
    matters
}

/// The dtype that a GPU's kernel reads. It widens 16-bit floats to `F32` as it loads them.
fn read_on_gpu(tensor: &Tensor, dtype: DType) -> DType {
    if tensor.dtype.is_narrow_float() && dtype == DType::F32 { tensor.dtype } else { dtype }
}

/// The sum or the mean of `x`, which is a tensor converted to `dtype` and widened.
pub fn total(
    cx: &mut Lowering,
    tensor: &Tensor,
    over: &Over,
    dtype: DType,
    x: NodeId,
    averages: bool,
) -> Result<NodeId> {
    let precise = cx.graph[x].dtype;
    if !follow_order(cx, tensor, over, precise) {
        return if averages { over.mean(cx, x) } else { over.reduce(cx, Op::Add, x) };
    }
    let sum = if cx.on_cuda() {
        let folding = Folding::new(tensor, read_on_gpu(tensor, dtype), over);
        let vector = if folding.dtype.is_narrow_float() { 8 } else { 4 };
        folding.on_gpu(cx, Unrolling { accumulators: 4, vector }, &rules::sum(), x)?[0]
    } else {
        let (folding, bytes) = (Folding::new(tensor, dtype, over), cx.choose(&VECTOR_BYTES));
        // Where 16-bit totals would be stored and added to again, eager sums a copy in `F32`.
        let folding = if averages || folding.walk.reduced.len() > 1 {
            Folding::new(tensor, precise, over)
        } else {
            folding
        };
        let vectors = Vectors::new(bytes, precise, folding.dtype);
        folding.sum_on_cpu(
            cx,
            &Summing { vectors, fused: rules::add(), plain: rules::add(), group: 1 },
            false,
            x,
        )?
    };
    // Eager's accumulators start from +0.
    let sum = cx.with(Op::Add, sum, 0.0)?;
    match (averages, cx.on_cuda()) {
        (false, _) => Ok(sum),
        (true, false) => cx.with(Op::Div, sum, over.count as f64),
        (true, true) => {
            let results = cx.like(sum, (tensor.layout.numel() / over.count) as f64)?;
            let factor = cx.with(Op::Div, results, tensor.layout.numel() as f64)?;
            cx.apply(Op::Mul, &[sum, factor])
        }
    }
}

fn sum(cx: &mut Lowering, args: &Args, averages: bool) -> Result<Value> {
    let (this, over) = (args.this()?, Over::new(args)?);
    let usual = if this.dtype.is_float() { this.dtype } else { DType::I64 };
    let dtype = arithmetic(args["dtype"].dtype().unwrap_or(usual))?;
    if averages && !dtype.is_float() {
        return decline("a mean of integers");
    }
    // A CPU's mean of 16-bit floats converts its input straight to `F32`.
    let x =
        cx.convert(this.node, if averages && !cx.on_cuda() { compute_type(dtype) } else { dtype })?;
    let x = cx.widen(x)?;
    let result = total(cx, this, &over, dtype, x, averages)?;
    over.finish(cx, result, dtype)
}

/// The mean, and the sum of the squared deviations from it. A CPU's are `F64`.
fn moments(cx: &mut Lowering, this: &Tensor, over: &Over, with_mean: bool) -> Result<[NodeId; 2]> {
    let x = cx.widen(this.node)?;
    let precise = if cx.on_cuda() { compute_type(this.dtype) } else { DType::F64 };
    if !follow_order(cx, this, over, precise) {
        let (deviation, mean) = over.centre(cx, x)?;
        let square = cx.apply(Op::Mul, &[deviation, deviation])?;
        return Ok([mean, over.reduce(cx, Op::Add, square)?]);
    }
    let (folding, wide) = (Folding::new(this, this.dtype, over), cx.convert(x, precise)?);
    let contracts = [0; 3].map(|_| cx.on_cuda() || cx.choose(&[true, false]));
    let parts = if cx.on_cuda() {
        folding.on_gpu(
            cx,
            Unrolling { accumulators: 2, vector: 2 },
            &rules::welford(contracts),
            x,
        )?
    } else if folding.walk.results() > 1 || with_mean || this.dtype.is_narrow_float() {
        let order =
            cpu::in_turn(&folding.walk, &rules::welford(contracts), cx.dialect.processors.threads);
        folding.fold(cx, order, wide)?
    } else {
        let mean = total(cx, this, over, this.dtype, x, true)?;
        follow_order(cx, this, over, precise);
        let mean = cx.convert(mean, precise)?;
        let (deviation, rules) = (cx.by_row(Op::Sub, wide, mean)?, rules::squares(false));
        let totals = folding.by_threads(
            cx,
            |range| cpu::deviations(&folding.walk, range, &rules),
            deviation,
        )?;
        vec![mean, folding.in_turn(cx, totals)?]
    };
    Ok([parts[0], parts[1]])
}

/// A variance or its root, perhaps with the mean.
fn spread(cx: &mut Lowering, args: &Args, is_root: bool, with_mean: bool) -> Result<Value> {
    let (this, over) = (args.this()?, Over::new(args)?);
    let correction =
        args["correction"].given().or(args["unbiased"].given()).map_or(Ok(1.0), Value::float)?;
    if !this.dtype.is_float() || over.count as f64 <= correction {
        return decline("eager refuses it, or warns that there are too few elements");
    }
    let [mean, squares] = moments(cx, this, &over, with_mean)?;
    let count = cx.like(squares, over.count as f64)?;
    let operands = [squares, cx.with(Op::Sub, count, correction)?];
    let variance = cx.apply(Op::Div, &operands)?;
    let result = if is_root { cx.apply(Op::Sqrt, &[variance])? } else { variance };
    let [result, mean] = [result, mean].map(|wide| cx.convert(wide, compute_type(this.dtype)));
    let (result, mean) = (over.finish(cx, result?, this.dtype)?, mean?);
    Ok(if with_mean {
        Value::List(vec![result, over.finish(cx, mean, this.dtype)?])
    } else {
        result
    })
}

fn norm(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (this, over, order) = (args.this()?, Over::new(args)?, args["ord"].float()?);
    let dtype = args["dtype"].dtype().unwrap_or(this.dtype);
    let widens = dtype == this.dtype || (dtype.is_float() && dtype.size() > this.dtype.size());
    if !this.dtype.is_float() || !widens || (order < 0.0 && over.count == 0) {
        return decline("eager refuses these dtypes, or this order for no elements");
    }
    let x = cx.convert(this.node, compute_type(dtype))?;
    let size = cx.apply(Op::Abs, &[x])?;
    let by = if cx.on_cuda() { Loop::Native } else { Loop::Scalar };
    let power =
        |cx: &mut Lowering, base, exponent: NodeId| by.call(cx, Math::Pow, &[base, exponent]);
    let result = match order {
        f64::INFINITY => over.extreme(cx, Op::Max, size)?,
        f64::NEG_INFINITY => over.extreme(cx, Op::Min, size)?,
        0.0 => {
            let is_counted = cx.with(Op::Ne, x, 0.0)?;
            let ones = cx.convert(is_counted, compute_type(dtype))?;
            added(cx, this, &over, dtype, ones, Terms::Sizes)?
        }
        _ if over.count == 1 => size,
        1.0 => added(cx, this, &over, dtype, size, Terms::Sizes)?,
        2.0 => added(cx, this, &over, dtype, x, Terms::Squares)
            .and_then(|sum| cx.apply(Op::Sqrt, &[sum]))?,
        _ => {
            let powers = cx.like(size, order).and_then(|order| power(cx, size, order))?;
            let sum = added(cx, this, &over, dtype, powers, Terms::Powers)?;
            let inverse = cx.like(sum, order).and_then(|order| cx.onto(Op::Div, 1.0, order))?;
            power(cx, sum, inverse)?
        }
    };
    over.finish(cx, result, dtype)
}

/// What a norm adds up.
#[derive(Clone, Copy, PartialEq)]
enum Terms {
    Sizes,
    /// The sum squares its operand.
    Squares,
    Powers,
}

fn added(
    cx: &mut Lowering,
    this: &Tensor,
    over: &Over,
    dtype: DType,
    x: NodeId,
    terms: Terms,
) -> Result<NodeId> {
    let (precise, squares) = (cx.graph[x].dtype, terms == Terms::Squares);
    if !follow_order(cx, this, over, precise) {
        let terms = if squares { cx.apply(Op::Mul, &[x, x])? } else { x };
        return over.reduce(cx, Op::Add, terms);
    }
    let rules = |contracts| if squares { rules::squares(contracts) } else { rules::sum() };
    if cx.on_cuda() {
        let folding = Folding::new(this, read_on_gpu(this, dtype), over);
        return Ok(folding.on_gpu(
            cx,
            Unrolling { accumulators: 4, vector: 4 },
            &rules(true),
            x,
        )?[0]);
    }
    let (folding, threads) = (Folding::new(this, dtype, over), cx.dialect.processors.threads);
    let is_built_on_sum = terms != Terms::Powers && cx.choose(&[true, false]);
    let contracts = squares && cx.choose(&[true, false]);
    let vectors = Vectors::new(cx.choose(&VECTOR_BYTES), precise, dtype);
    let group = if squares { cx.choose(&[4, i64::MAX, 2, 1]) } else { 1 };
    let summing =
        Summing { vectors, fused: rules(contracts).take, plain: rules(false).take, group };
    let order = match folding.walk.reduced[..] {
        _ if is_built_on_sum => return folding.sum_on_cpu(cx, &summing, true, x),
        [(count, 1)] if squares && dtype != DType::F16 => cpu::squares(count, &summing),
        _ => cpu::in_turn(&folding.walk, &rules(contracts), threads),
    };
    Ok(folding.fold(cx, order, x)?[0])
}
