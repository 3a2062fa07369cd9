//! Ops whose indices are data: gathers, table lookups, searches and small scatters.

use qfuse_ir::{DType, Kind, Layout, Node, NodeId, Op};

use super::Entry;
use super::elementwise::broadcast_shape;
use super::reduce::Over;
use crate::convert::{arithmetic, compute_type, must_fit, result_type};
use crate::lowering::{Args, Lowering, Tensor, Value, wrap_dim};
use crate::{Result, decline, strides};

/// The most positions along its dimension that a scatter may write.
const MOST_SCATTERED: i64 = 16;
/// The most that it may add into, and the most candidates that a gather compares its index with.
const MOST_SUMMED: i64 = 32;
const MOST_CANDIDATES: i64 = 256;

pub const OPS: &[Entry] = &[
    ("aten.gather", gather),
    ("aten.index", index),
    ("aten.index_select", |cx, args| {
        let this = args.this()?;
        if args["index"].tensor()?.rank() != 1 {
            return decline("only a vector of indices is fused");
        }
        rows(cx, this, wrap_dim(args["dim"].int()?, this.rank())?, &[&args["index"]], false)
    }),
    ("aten.embedding", |cx, args| match args["weight"].tensor()? {
        weight if weight.rank() == 2 => rows(cx, weight, 0, &[&args["indices"]], false),
        _ => decline("an embedding is a matrix"),
    }),
    ("aten.bucketize", |cx, args| search(cx, args, &args["boundaries"], args["right"].is_true())),
    ("aten.searchsorted", |cx, args| {
        let right = args["right"].is_true() || args["side"].text() == Some("right");
        search(cx, args, &args["sorted_sequence"], right)
    }),
    ("aten.scatter", scatter),
    ("aten.scatter_add", scatter_add),
];

/// The elements of `table`, in row-major order, at the `I32` positions.
pub fn take(cx: &mut Lowering, table: NodeId, positions: NodeId) -> Result<NodeId> {
    let (dtype, shape) = (cx.graph[table].dtype, cx.graph[positions].shape.clone());
    let flat = cx.reshape(table, &[cx.graph[table].numel()])?;
    Ok(cx.graph.add(Kind::Take([flat, positions]), dtype, shape)?)
}

/// Indices as `I32`, checked to be below `size`. If it `wraps`, negative ones count from the end.
pub fn checked(cx: &mut Lowering, indices: &Value, size: i64, wraps: bool) -> Result<NodeId> {
    let indices = indices.tensor()?;
    if !matches!(indices.dtype, DType::I32 | DType::I64) || indices.on_host {
        return decline("the indices aren't integers on the same device");
    }
    let least = if wraps { -size } else { 0 };
    let tests =
        [cx.onto(Op::Le, least as f64, indices.node)?, cx.with(Op::Lt, indices.node, size as f64)?];
    let inside = cx.apply(Op::And, &tests)?;
    cx.graph.check(inside, "index out of range")?;
    let narrow = cx.convert(indices.node, DType::I32)?;
    if !wraps {
        return Ok(narrow);
    }
    let arms = [cx.with(Op::Lt, narrow, 0.0)?, cx.with(Op::Add, narrow, size as f64)?, narrow];
    cx.apply(Op::Select, &arms)
}

/// Looks up the dimensions of `table` from `first` on, by an `I32` coordinate for each. Those have
/// the result's shape, which starts and ends with the table's other dimensions.
fn look_up(
    cx: &mut Lowering,
    table: NodeId,
    first: usize,
    coordinates: &[NodeId],
) -> Result<Value> {
    let Node { dtype, shape, .. } = cx.graph[table].clone();
    if shape.contains(&0) {
        return decline("eager may not check indices into an empty tensor");
    }
    let (before, rest) = shape.split_at(first);
    let (indexed, after) = rest.split_at(coordinates.len());
    let mut positions = coordinates[0];
    for (&along, &size) in coordinates.iter().zip(indexed).skip(1) {
        let outer = cx.with(Op::Mul, positions, size as f64)?;
        positions = cx.apply(Op::Add, &[outer, along])?;
    }
    let end = cx.graph[positions].shape.len() - after.len();
    let table = cx.reshape(table, &[before, &[indexed.iter().product()], after].concat())?;
    // The dimensions before the indexed ones are part of a row too.
    let operands = [rotate(cx, table, first + 1, first)?, rotate(cx, positions, end, first)?];
    let shape = cx.graph[operands[1]].shape.clone();
    let picked = cx.graph.add(Kind::Take(operands), dtype, shape)?;
    let picked = rotate(cx, picked, end, end - first)?;
    Ok(cx.fresh_contiguous(picked))
}

/// Moves a tensor's first `count` dimensions behind the others of its first `among`.
fn rotate(cx: &mut Lowering, node: NodeId, among: usize, count: usize) -> Result<NodeId> {
    let mut order: Vec<usize> = (0..cx.graph[node].shape.len()).collect();
    order[..among].rotate_left(count);
    cx.permute(node, order)
}

fn gather(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (this, shape) = (args.this()?, args["index"].tensor()?.shape());
    let dim = wrap_dim(args["dim"].int()?, this.rank())?;
    let fits = |d: usize| d == dim || shape[d] <= this.shape()[d];
    if this.rank() == 0 {
        return decline("a 0-d tensor has nothing to index");
    }
    if shape.len() != this.rank() || !(0..this.rank()).all(fits) {
        return decline("the indices don't fit the tensor");
    }
    let mut table = this.node;
    for d in (0..this.rank()).filter(|&d| d != dim) {
        table = cx.slice(table, d, 0, shape[d], 1)?;
    }
    let along = checked(cx, &args["index"], this.shape()[dim], false)?;
    let is_computed = cx.storages[this.storage].is_some();
    if is_computed && shape[dim] == 1 && (1..=MOST_CANDIDATES).contains(&this.shape()[dim]) {
        return pick(cx, table, dim, along);
    }
    look_up(cx, table, dim, &[along])
}

/// One of a few candidates along a dimension, by a reduction. They then needn't be stored.
fn pick(cx: &mut Lowering, candidates: NodeId, dim: usize, chosen: NodeId) -> Result<Value> {
    let Node { dtype, shape, .. } = cx.graph[candidates].clone();
    let raw = if dtype.is_float() { DType::raw(dtype.size()) } else { dtype };
    let recast = |cx: &mut Lowering, node, to| {
        if raw == dtype { Ok(node) } else { cx.apply(Op::Bitcast(to), &[node]) }
    };
    let bits = recast(cx, candidates, raw)?;
    let (bits, sides) =
        (cx.widen(bits)?, [cx.coordinate(&shape, dim)?, cx.broadcast(chosen, &shape)?]);
    let arms = [cx.apply(Op::Eq, &sides)?, bits, cx.like(bits, 0.0)?];
    let masked = cx.apply(Op::Select, &arms)?;
    let picked = Over::of(&shape, &[dim], true).reduce(cx, Op::MaxU, masked)?;
    let picked = cx.convert(picked, raw)?;
    let picked = recast(cx, picked, dtype)?;
    Ok(cx.fresh_contiguous(picked))
}

/// Indexes the dimensions from `first` on, and keeps those around them whole.
fn rows(
    cx: &mut Lowering,
    this: &Tensor,
    first: usize,
    indices: &[&Value],
    wraps: bool,
) -> Result<Value> {
    let Some(after) = this.shape().get(first + indices.len()..) else {
        return decline("there are more indices than dimensions");
    };
    let shape = [&this.shape()[..first], &broadcast_shape(indices)?, after].concat();
    let mut coordinates = Vec::new();
    for (&index, &size) in indices.iter().zip(&this.shape()[first..]) {
        let along = checked(cx, index, size, wraps)?;
        let along =
            cx.reshape(along, &[index.tensor()?.shape(), &vec![1; after.len()]].concat())?;
        coordinates.push(cx.broadcast(along, &shape)?);
    }
    look_up(cx, this.node, first, &coordinates)
}

/// The first dimension that has an index, and the indices.
pub fn indexed_dims(given: &[Value]) -> Result<(usize, Vec<&Value>)> {
    let first = given.iter().take_while(|index| index.given().is_none()).count();
    let indices: Vec<&Value> = given[first..].iter().map_while(Value::given).collect();
    if indices.is_empty() || given[first + indices.len()..].iter().any(|i| i.given().is_some()) {
        return decline("the indexed dimensions aren't neighbours");
    }
    Ok((first, indices))
}

fn index(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (this, (first, indices)) = (args.this()?, indexed_dims(args["indices"].list())?);
    let tensors = indices.iter().map(|index| index.tensor()).collect::<Result<Vec<_>>>()?;
    let is_vector = this.rank() == 1;
    if !is_vector && !tensors.iter().chain([&this]).all(|tensor| tensor.layout.is_contiguous()) {
        return decline("it is fused only for contiguous operands, since eager's strides vary");
    }
    let picked = rows(cx, this, first, &indices, true)?.tensor()?.node;
    let layout = indexed_layout(this, first, &tensors, &cx.graph[picked].shape);
    Ok(cx.fresh(picked, layout))
}

/// Eager iterates elementwise over the indices, reshaped to the result's rank, and over the tensor,
/// which doesn't move along them.
fn indexed_layout(this: &Tensor, first: usize, indices: &[&Tensor], shape: &[i64]) -> Layout {
    let (before, after) =
        (&this.layout.strides[..first], &this.layout.strides[first + indices.len()..]);
    let middle = &shape[first..shape.len() - after.len()];
    let strides = [before, &vec![0; middle.len()], after].concat();
    let padded = [&vec![1; first], middle, &vec![1; after.len()]].concat();
    let reshaped = indices.iter().filter_map(|index| {
        let expanded =
            Layout { shape: middle.to_vec(), strides: strides::broadcast(&index.layout, middle) };
        let wide = if index.dtype == DType::I64 { expanded } else { strides::preserved(&expanded) };
        wide.reshape(&padded)
    });
    let operands: Vec<Layout> =
        [Layout { shape: shape.to_vec(), strides }].into_iter().chain(reshaped).collect();
    strides::elementwise(shape, &operands)
}

/// Eager's binary search, step by step, so that NaN and unsorted boundaries give the same.
fn search(cx: &mut Lowering, args: &Args, boundaries: &Value, right: bool) -> Result<Value> {
    let (this, table) = (args.this()?, boundaries.tensor()?);
    let (&[count], None) = (table.shape(), args["sorter"].given()) else {
        return decline("only a search in one sorted vector is fused");
    };
    let common = arithmetic(result_type(cx, &[&args["self"], boundaries])?)?;
    if common == DType::Bool || this.on_host || (this.rank() == 0 && this.dtype != table.dtype) {
        return decline("eager refuses these operands, or converts them its own way");
    }
    let [x, table] = [this, table].map(|t| cx.through(t.node, common));
    let (x, table) = (x?, table?);
    let mut start = cx.graph.constant(DType::I32, 0.0, this.shape())?;
    let mut end = cx.like(start, count as f64)?;
    // Between the codes of some number of bits, every range halves evenly and its end is known.
    let halves_evenly = (count + 1).count_ones() == 1;
    for bit in (0..(count as u64).checked_ilog2().map_or(0, |bits| bits + 1)).rev() {
        let middle = if halves_evenly {
            cx.with(Op::Add, start, ((1i64 << bit) - 1) as f64)?
        } else {
            let sum = cx.apply(Op::Add, &[start, end])?;
            cx.with(Op::Shr, sum, 1.0)?
        };
        let (boundary, next) = (take(cx, table, middle)?, cx.with(Op::Add, middle, 1.0)?);
        let mut goes_left = cx.apply(if right { Op::Lt } else { Op::Le }, &[x, boundary])?;
        if !halves_evenly {
            let is_done = cx.apply(Op::Eq, &[start, end])?;
            goes_left = cx.apply(Op::Or, &[goes_left, is_done])?;
            end = cx.apply(Op::Select, &[goes_left, middle, end])?;
        }
        start = cx.apply(Op::Select, &[goes_left, start, next])?;
    }
    let found =
        cx.convert(start, if args["out_int32"].is_true() { DType::I32 } else { DType::I64 })?;
    Ok(cx.fresh_contiguous(found))
}

/// Each element asks, of a few writes in turn, whether it is the one written.
fn scatter(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (this, shape) = (args.this()?, args["index"].tensor()?.shape());
    let dim = wrap_dim(args["dim"].int()?, this.rank())?;
    let source = args["src"].given().unwrap_or(&args["value"]);
    let covers = shape.len() == this.rank()
        && (0..this.rank()).all(|d| d == dim || shape[d] == this.shape()[d])
        && source.tensor().ok().is_none_or(|src| (src.shape(), src.dtype) == (shape, this.dtype));
    if !covers || shape[dim] > MOST_SCATTERED || args["reduce"].given().is_some() {
        return decline("only a plain scatter of a few values into every row is fused");
    }
    must_fit(source, arithmetic(this.dtype)?)?;
    let indices = checked(cx, &args["index"], this.shape()[dim], false)?;
    let values = cx.converted(source, this.dtype, shape)?;
    let (values, own) = (cx.widen(values)?, cx.coordinate(this.shape(), dim)?);
    let mut result = cx.convert(this.node, compute_type(this.dtype))?;
    for write in 0..shape[dim] {
        let [index, value] = [indices, values].map(|node| {
            cx.slice(node, dim, write, 1, 1).and_then(|one| cx.broadcast(one, this.shape()))
        });
        let here = cx.apply(Op::Eq, &[index?, own])?;
        result = cx.apply(Op::Select, &[here, value?, result])?;
    }
    let result = cx.convert(result, this.dtype)?;
    Ok(cx.fresh_contiguous(result))
}

/// Each element sums the integers that name it.
fn scatter_add(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (this, source, shape) =
        (args.this()?, args["src"].tensor()?, args["index"].tensor()?.shape());
    let dim = wrap_dim(args["dim"].int()?, this.rank())?;
    if !arithmetic(this.dtype)?.is_int() || source.dtype != this.dtype {
        return decline("only integers are fused, since the order of a float sum varies");
    }
    let covers = [shape.len(), source.rank()] == [this.rank(); 2]
        && (0..this.rank())
            .all(|d| shape[d] <= source.shape()[d] && (d == dim || shape[d] == this.shape()[d]));
    if !covers || (shape[dim] > MOST_SCATTERED && this.shape()[dim] > MOST_SUMMED) {
        return decline(
            "only a scatter of a few values, or into a few places, of every row is fused",
        );
    }
    let mut values = cx.widen(source.node)?;
    for (d, &size) in shape.iter().enumerate() {
        values = cx.slice(values, d, 0, size, 1)?;
    }
    let indices = checked(cx, &args["index"], this.shape()[dim], false)?;
    let paired = |places: i64| [&shape[..dim], &[places], &shape[dim..]].concat();
    let all = paired(this.shape()[dim]);
    let [indices, values] = [indices, values]
        .map(|node| cx.reshape(node, &paired(1)).and_then(|node| cx.broadcast(node, &all)));
    let (sides, values) = ([indices?, cx.coordinate(&all, dim)?], values?);
    let arms = [cx.apply(Op::Eq, &sides)?, values, cx.like(values, 0.0)?];
    let named = cx.apply(Op::Select, &arms)?;
    let sums = Over::of(&all, &[dim + 1], true).reduce(cx, Op::Add, named)?;
    let terms = [cx.widen(this.node)?, cx.reshape(sums, this.shape())?];
    let result = cx.apply(Op::Add, &terms)?;
    let result = cx.convert(result, this.dtype)?;
    Ok(cx.fresh_contiguous(result))
}

/// A function of a 16-bit float, from a table of what eager gives for each of them.
pub fn tabulated(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let this = args.this()?;
    if args["dense_only"].is_true() && (this.rank() == 0 || !this.layout.is_dense()) {
        return decline("eager rounds it differently where the inner stride isn't 1");
    }
    let code = cx.apply(Op::Bitcast(DType::U16), &[this.node])?;
    let code = cx.widen(code)?;
    let result = take(cx, args["table"].tensor()?.node, code)?;
    if args["row_major"].is_true() {
        return Ok(cx.fresh_contiguous(result));
    }
    Ok(cx.fresh(result, strides::elementwise(this.shape(), std::slice::from_ref(&this.layout))))
}
