//! Reductions, and the check that one feeds.

use qfuse_ir::{DType, Kind, NodeId, Op};

use super::Entry;
use super::compare::extreme_of_two;
use crate::convert::arithmetic;
use crate::lowering::{Args, Lowering, Value};
use crate::{Result, decline};

pub const OPS: &[Entry] = &[
    ("aten.amin", |cx, args| extreme(cx, args, Op::Min)),
    ("aten.amax", |cx, args| extreme(cx, args, Op::Max)),
    ("aten.aminmax", |cx, args| {
        Ok(Value::List(vec![extreme(cx, args, Op::Min)?, extreme(cx, args, Op::Max)?]))
    }),
    ("aten.min", |cx, args| extreme_by_overload(cx, args, Op::Min)),
    ("aten.max", |cx, args| extreme_by_overload(cx, args, Op::Max)),
    ("aten.argmin", |cx, args| position(cx, args, Op::Min)),
    ("aten.argmax", |cx, args| position(cx, args, Op::Max)),
    ("aten.all", |cx, args| truth(cx, args, Op::Min)),
    ("aten.any", |cx, args| truth(cx, args, Op::Max)),
    ("aten._assert_async", check),
];

/// The dimensions that a call reduces.
pub struct Over {
    pub dims: Vec<usize>,
    /// The result's shape, with 1 for each of them, and as the call returns it.
    pub kept: Vec<i64>,
    shape: Vec<i64>,
    pub count: i64,
}

impl Over {
    pub fn new(args: &Args) -> Result<Over> {
        let this = args.this()?;
        arithmetic(this.dtype)?;
        let dims =
            args["dim"].ints()?.into_iter().map(|dim| this.dim(dim)).collect::<Result<Vec<_>>>()?;
        Ok(Over::of(this.shape(), &dims, args["keepdim"].is_true()))
    }

    /// No `dims` stands for all of them.
    pub fn of(shape: &[i64], dims: &[usize], keeps_dims: bool) -> Over {
        let mut over = Over { dims: Vec::new(), kept: Vec::new(), shape: Vec::new(), count: 1 };
        for (dim, &size) in shape.iter().enumerate() {
            let reduced = dims.is_empty() || dims.contains(&dim);
            over.dims.extend(reduced.then_some(dim));
            over.kept.push(if reduced { 1 } else { size });
            over.count *= if reduced { size } else { 1 };
            over.shape.extend(over.kept.last().filter(|_| !reduced || keeps_dims));
        }
        over
    }

    pub fn reduce(&self, cx: &mut Lowering, op: Op, x: NodeId) -> Result<NodeId> {
        Ok(cx.graph.add(Kind::Reduce(op, x), cx.graph[x].dtype, self.kept.clone())?)
    }

    /// The least or the greatest, by `Op::Min` or `Op::Max`. A NaN is the result if there is one.
    pub fn extreme(&self, cx: &mut Lowering, op: Op, x: NodeId) -> Result<NodeId> {
        match (op, cx.graph[x].dtype.is_float()) {
            _ if self.count == 0 => decline("there is no extreme of no elements"),
            (Op::Min, true) => self.reduce(cx, Op::Minimum, x),
            (_, true) => self.reduce(cx, Op::Maximum, x),
            _ => self.reduce(cx, op, x),
        }
    }

    /// A mean whose sum is in any order.
    pub fn mean(&self, cx: &mut Lowering, x: NodeId) -> Result<NodeId> {
        let sum = self.reduce(cx, Op::Add, x)?;
        cx.with(Op::Div, sum, self.count as f64)
    }

    /// `x` less its mean, and that mean.
    pub fn centre(&self, cx: &mut Lowering, x: NodeId) -> Result<(NodeId, NodeId)> {
        let mean = self.mean(cx, x)?;
        Ok((cx.by_row(Op::Sub, x, mean)?, mean))
    }

    pub fn finish(&self, cx: &mut Lowering, node: NodeId, dtype: DType) -> Result<Value> {
        let node = cx.convert(node, dtype)?;
        let node = cx.reshape(node, &self.shape)?;
        Ok(cx.fresh_contiguous(node))
    }
}

fn extreme(cx: &mut Lowering, args: &Args, op: Op) -> Result<Value> {
    let (this, over) = (args.this()?, Over::new(args)?);
    let x = cx.widen(this.node)?;
    let result = over.extreme(cx, op, x)?;
    over.finish(cx, result, this.dtype)
}

fn extreme_by_overload(cx: &mut Lowering, args: &Args, op: Op) -> Result<Value> {
    match (args["other"].given(), args["dim"].given()) {
        (Some(_), _) => extreme_of_two(cx, args, op),
        (_, Some(_)) => Ok(Value::List(vec![extreme(cx, args, op)?, first_extreme(cx, args, op)?])),
        _ => extreme(cx, args, op),
    }
}

fn position(cx: &mut Lowering, args: &Args, op: Op) -> Result<Value> {
    if args.this()?.dtype == DType::Bool {
        decline("the op isn't defined on bool")
    } else {
        first_extreme(cx, args, op)
    }
}

/// The index of the first NaN, or else of the first extreme.
fn first_extreme(cx: &mut Lowering, args: &Args, op: Op) -> Result<Value> {
    let (this, over) = (args.this()?, Over::new(args)?);
    let x = cx.widen(this.node)?;
    let best = over.extreme(cx, op, x)?;
    let best = cx.broadcast(best, this.shape())?;
    let tests = [cx.apply(Op::Eq, &[x, best])?, cx.apply(Op::Ne, &[x, x])?];
    let along: Vec<i64> = this
        .shape()
        .iter()
        .zip(&over.kept)
        .map(|(&size, &kept)| if kept == 1 { size } else { 1 })
        .collect();
    let indices = cx.graph.add(Kind::Iota, DType::I32, vec![over.count])?;
    let indices = cx.reshape(indices, &along)?;
    let indices = cx.broadcast(indices, this.shape())?;
    // Some element passes the tests, so the last index can stand for those that don't.
    let arms = [cx.apply(Op::Or, &tests)?, indices, cx.like(indices, (over.count - 1) as f64)?];
    let candidates = cx.apply(Op::Select, &arms)?;
    let first = over.reduce(cx, Op::Min, candidates)?;
    over.finish(cx, first, DType::I64)
}

fn truth(cx: &mut Lowering, args: &Args, op: Op) -> Result<Value> {
    let (this, over) = (args.this()?, Over::new(args)?);
    if matches!(&args["dim"], Value::List(dims) if dims.is_empty()) {
        return decline("an empty list of dimensions");
    }
    let truths = cx.convert(this.node, DType::Bool)?;
    let x = cx.widen(truths)?;
    let result = match over.count {
        0 => cx.graph.constant(DType::I32, f64::from(op == Op::Min), &over.kept)?,
        _ => over.reduce(cx, op, x)?,
    };
    over.finish(cx, result, if this.dtype == DType::U8 { DType::U8 } else { DType::Bool })
}

/// A check of `all(mask)` is a check of each element, which needs no reduction.
fn check(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let this = args.this()?;
    if this.layout.numel() != 1 {
        return decline("an assertion takes one element");
    }
    let mut holds = cx.convert(this.node, DType::Bool)?;
    let mut node = holds;
    loop {
        node = match &cx.graph[node].kind {
            Kind::Reshape(source) | Kind::Reduce(Op::Min, source) => *source,
            Kind::Apply(Op::Cast(DType::I32), source)
                if cx.graph[source[0]].dtype == DType::Bool =>
            {
                source[0]
            }
            Kind::Apply(Op::Ne, sides) if cx.graph[sides[1]].kind == Kind::Const(0) => sides[0],
            _ => break,
        };
        if cx.graph[node].dtype == DType::Bool {
            holds = node;
        }
    }
    cx.graph.check(
        holds,
        args["assert_msg"]
            .text()
            .unwrap_or("Expected Tensor with single nonzero value, but got zero"),
    )?;
    Ok(Value::None)
}
