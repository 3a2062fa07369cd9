//! Writes: those to an operand's own memory, and the ops that give a tensor with a part replaced.

use qfuse_ir::{DType, Kind, NodeId, Op, Write};

use super::Entry;
use super::elementwise::broadcast_shape;
use super::lookup::{checked, indexed_dims};
use super::views::{slice_bounds, unsqueeze};
use crate::convert::{arithmetic, must_fit};
use crate::lowering::{Args, Lowering, Tensor, Value, wrap_dim};
use crate::{Result, decline, strides};

pub const OPS: &[Entry] = &[
    ("aten.copy_", |cx, args| write(cx, args.this()?, &args["src"], 1)),
    ("qfuse.write", |cx, args| {
        write(cx, args["target"].tensor()?, &args["value"], args["versions"].int()?)
    }),
    ("aten.slice_scatter", slice_scatter),
    ("aten.select_scatter", select_scatter),
    ("aten.index_put", index_put),
    ("aten.index_copy", index_copy),
    ("aten.index_fill", index_fill),
];

fn write(cx: &mut Lowering, this: &Tensor, value: &Value, versions: i64) -> Result<Value> {
    let Kind::Input(input) = cx.graph[this.node].kind else {
        return decline("it writes to a tensor that is no input");
    };
    if this.layout.may_overlap() {
        return decline("it writes to a tensor that may overlap itself");
    }
    let (node, layout) = (cx.converted(value, this.dtype, this.shape())?, this.layout.clone());
    let origin = cx.graph.origin();
    cx.graph.write(Write { input, layout, offset: 0, node, positions: None, origin })?;
    cx.written.push((input, this.storage, versions));
    Ok(Tensor { node, ..this.clone() }.into())
}

/// The result of an op that stands for a write into `this`.
fn changed(cx: &mut Lowering, this: &Tensor, node: NodeId) -> Result<Value> {
    if this.layout.may_overlap() {
        return decline("it writes to a tensor that may overlap itself");
    }
    Ok(this.in_place(cx.fresh(node, strides::preserved(&this.layout))))
}

fn overwrite(
    cx: &mut Lowering,
    this: &Tensor,
    part: NodeId,
    dim: usize,
    [start, step]: [i64; 2],
) -> Result<Value> {
    let operands = [this.node, cx.convert(part, this.dtype)?];
    let node = cx.graph.add(
        Kind::Overwrite { operands, dim, start, step },
        this.dtype,
        this.shape().to_vec(),
    )?;
    let is_whole = cx.graph[part].shape == this.shape();
    // `x[i] += y` ends by writing a slice to itself.
    let reshaped = |&id: &NodeId| {
        if let Kind::Reshape(source) = cx.graph[id].kind { Some(source) } else { None }
    };
    let same = Kind::Slice { source: this.node, dim, start, step };
    let is_idle =
        std::iter::successors(Some(operands[1]), reshaped).any(|id| cx.graph[id].kind == same);
    changed(
        cx,
        this,
        if is_whole {
            operands[1]
        } else if is_idle {
            this.node
        } else {
            node
        },
    )
}

pub fn slice_scatter(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let ((dim, start, end), step, part) =
        (slice_bounds(args)?, args["step"].int()?, args["src"].tensor()?);
    let count = |step| ((end - start) as u64).div_ceil(step as u64) as i64;
    if step < 1 || part.shape().get(dim) != Some(&count(step)) {
        return decline("the part doesn't fit the slice");
    }
    overwrite(cx, args.this()?, part.node, dim, [start, step])
}

pub fn select_scatter(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (this, index) = (args.this()?, args["index"].int()?);
    let dim = wrap_dim(args["dim"].int()?, this.rank())?;
    let part = unsqueeze(cx, args["src"].tensor()?, dim as i64)?;
    overwrite(
        cx,
        this,
        part.node,
        dim,
        [if index < 0 { index + this.shape()[dim] } else { index }, 1],
    )
}

fn index_copy(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (this, index, source) = (args.this()?, args["index"].tensor()?, args["source"].tensor()?);
    let (dim, mut shape) = (wrap_dim(args["dim"].int()?, this.rank())?, this.shape().to_vec());
    shape[dim] = index.layout.numel();
    if index.dtype != DType::I64
        || index.rank() > 1
        || (source.dtype, source.shape()) != (this.dtype, &shape)
    {
        return decline("eager refuses these operands, or reshapes them");
    }
    let positions = checked(cx, &args["index"], this.shape()[dim], false)?;
    let positions = cx.reshape(positions, &[shape[dim]])?;
    let node = put(cx, [this.node, source.node, positions], dim)?;
    Ok(this.in_place(cx.fresh_contiguous(node)))
}

fn index_fill(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (this, index) = (args.this()?, args["index"].tensor()?);
    let (dim, mut shape) = (wrap_dim(args["dim"].int()?, this.rank())?, this.shape().to_vec());
    shape[dim] = index.layout.numel();
    if index.dtype != DType::I64 || index.rank() > 1 || matches!(args["value"], Value::Tensor(_)) {
        return decline("eager refuses these indices, or reads the value");
    }
    must_fit(&args["value"], arithmetic(this.dtype)?)?;
    let positions = checked(cx, &args["index"], this.shape()[dim], true)?;
    let operands = [
        this.node,
        cx.converted(&args["value"], this.dtype, &shape)?,
        cx.reshape(positions, &[shape[dim]])?,
    ];
    let node = put(cx, operands, dim)?;
    changed(cx, this, node)
}

fn put(cx: &mut Lowering, operands: [NodeId; 3], dim: usize) -> Result<NodeId> {
    if operands.iter().any(|&node| cx.graph[node].numel() == 0) {
        return decline("eager may not check the indices of an empty write");
    }
    if cx.on_cuda() && cx.dialect.is_deterministic {
        return decline("with deterministic algorithms, eager sorts the indices");
    }
    let (dtype, shape) = (cx.graph[operands[0]].dtype, cx.graph[operands[0]].shape.clone());
    Ok(cx.graph.add(Kind::Put(operands, dim), dtype, shape)?)
}

/// A value for each element of `shape`. Eager drops the leading dimensions of size 1 that are too many.
fn spread(cx: &mut Lowering, values: &Tensor, shape: &[i64]) -> Result<NodeId> {
    let extra = values.rank().saturating_sub(shape.len());
    let node = cx.reshape(values.node, &values.shape()[extra..])?;
    cx.broadcast(node, shape)
}

fn goes_by_rows(x: &Tensor) -> bool {
    let dims = x.shape().iter().zip(&x.layout.strides);
    dims.filter(|&(&size, &stride)| size > 1 && stride > 0)
        .map(|dim| dim.1)
        .is_sorted_by(|a, b| a > b)
}

fn index_put(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (this, values) = (args.this()?, args["values"].tensor()?);
    if args["accumulate"].is_true() || values.dtype != this.dtype {
        return decline("only a plain write of the tensor's own dtype is fused");
    }
    let (first, indices) = indexed_dims(args["indices"].list())?;
    if let [Value::Tensor(mask @ Tensor { dtype: DType::Bool, .. })] = indices[..] {
        return masked(cx, this, first, mask, values);
    }
    let Some(after) = this.shape().get(first + indices.len()..) else {
        return decline("there are more indices than dimensions");
    };
    let (before, indexed) = this.shape()[..first + indices.len()].split_at(first);
    let shape = broadcast_shape(&indices)?;
    let tensors = indices.iter().filter_map(|index| index.tensor().ok());
    if !cx.on_cuda()
        && shape.iter().filter(|&&size| size > 1).count() > 1
        && !tensors.chain([values]).all(goes_by_rows)
    {
        return decline("eager takes repeated indices in the order of their memory");
    }
    let mut positions = cx.graph.constant(DType::I32, 0.0, &shape)?;
    for (&index, &size) in indices.iter().zip(indexed) {
        let along = checked(cx, index, size, true)?;
        let terms = [cx.with(Op::Mul, positions, size as f64)?, cx.broadcast(along, &shape)?];
        positions = cx.apply(Op::Add, &terms)?;
    }
    let (count, slices) =
        (shape.iter().product(), spread(cx, values, &[before, &shape, after].concat())?);
    let operands = [
        cx.reshape(this.node, &[before, &[indexed.iter().product()], after].concat())?,
        cx.reshape(slices, &[before, &[count], after].concat())?,
        cx.reshape(positions, &[count])?,
    ];
    let node = put(cx, operands, first)?;
    let node = cx.reshape(node, this.shape())?;
    changed(cx, this, node)
}

/// The same value wherever a mask over some dimensions is true.
fn masked(
    cx: &mut Lowering,
    this: &Tensor,
    first: usize,
    mask: &Tensor,
    values: &Tensor,
) -> Result<Value> {
    let end = first + mask.rank();
    if mask.rank() == 0 || this.shape().get(first..end) != Some(mask.shape()) {
        return decline("the mask doesn't fit the tensor");
    }
    let after = &this.shape()[end..];
    let spread_over = &values.shape()[..values.rank().saturating_sub(after.len())];
    if spread_over.iter().any(|&size| size != 1) {
        return decline("the number of values depends on the mask");
    }
    let is_chosen = cx.reshape(mask.node, &[mask.shape(), &vec![1; after.len()]].concat())?;
    let values = spread(cx, values, after)?;
    let values = cx.broadcast(values, this.shape())?;
    let arms = [cx.broadcast(is_chosen, this.shape())?, cx.widen(values)?, cx.widen(this.node)?];
    let chosen = cx.apply(Op::Select, &arms)?;
    let node = cx.convert(chosen, this.dtype)?;
    changed(cx, this, node)
}
