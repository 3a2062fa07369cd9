//! Ops whose results share their argument's storage.

use qfuse_ir::{DType, Kind, Layout, NodeId, Op};

use super::Entry;
use crate::lowering::{Args, Lowering, Tensor, Value, wrap_dim};
use crate::{Result, decline};

pub const OPS: &[Entry] = &[
    ("aten.alias", |_, args| Ok(args["self"].clone())),
    ("aten.detach", |_, args| Ok(args["self"].clone())),
    ("aten.view", view),
    ("aten._unsafe_view", view),
    ("aten.permute", permute),
    ("aten.t", |cx, args| transpose(cx, args.this()?, 0, -1)),
    ("aten.transpose", |cx, args| {
        transpose(cx, args.this()?, args["dim0"].int()?, args["dim1"].int()?)
    }),
    ("aten.expand", expand),
    ("aten.squeeze", squeeze),
    ("aten.unsqueeze", |cx, args| Ok(unsqueeze(cx, args.this()?, args["dim"].int()?)?.into())),
    ("aten.slice", slice),
    ("aten.select", |cx, args| select(cx, args.this()?, args["dim"].int()?, args["index"].int()?)),
    ("aten.split", split),
    ("aten.split_with_sizes", split),
    ("aten.unbind", unbind),
];

/// The same elements in the same order, under another layout.
fn relaid(cx: &mut Lowering, this: &Tensor, layout: Layout) -> Result<Tensor> {
    Ok(Tensor { node: cx.reshape(this.node, &layout.shape)?, layout, ..*this })
}

fn view(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let this = args.this()?;
    if let Some(dtype) = args["dtype"].dtype() {
        return reinterpret(cx, this, dtype);
    }
    let mut shape = args["size"].ints()?;
    let known = shape
        .iter()
        .filter(|&&size| size != -1)
        .fold(1i64, |product, &size| product.saturating_mul(size));
    if let Some(size) = shape.iter_mut().find(|size| **size == -1 && known != 0) {
        *size = this.layout.numel() / known;
    }
    let node = cx.reshape(this.node, &shape)?;
    // Tracing may have seen other strides than eager's. Eager's `reshape` would then copy.
    Ok(match this.layout.reshape(&shape) {
        Some(layout) => Tensor { node, layout, ..*this }.into(),
        None => cx.fresh_contiguous(node),
    })
}

fn reinterpret(cx: &mut Lowering, this: &Tensor, dtype: DType) -> Result<Value> {
    let (from, to) = (this.dtype.size(), dtype.size());
    if dtype == DType::Bool && this.dtype != dtype {
        return decline("bytes other than 0 and 1 can't be bools");
    }
    let raw = match this.dtype {
        DType::Bool => cx.convert(this.node, DType::U8)?,
        _ => cx.apply(Op::Bitcast(DType::raw(from)), &[this.node])?,
    };
    let mut layout = this.layout.clone();
    let mut steps = [this.offset];
    let resized = if from == to {
        raw
    } else {
        let (Some(size), Some((1, outer))) = (
            layout.shape.last_mut(),
            layout.strides.split_last_mut().map(|(last, outer)| (*last, outer)),
        ) else {
            return decline("a view of another width needs a last stride of 1");
        };
        for count in outer.iter_mut().chain([size]).chain(&mut steps) {
            if *count * from % to != 0 {
                return decline("the layout doesn't divide into the wider dtype");
            }
            *count = *count * from / to;
        }
        if from > to {
            split_words(cx, raw, &layout.shape, to)?
        } else {
            join_words(cx, raw, &layout.shape, to)?
        }
    };
    let node =
        if dtype == DType::Bool { this.node } else { cx.apply(Op::Bitcast(dtype), &[resized])? };
    Ok(Tensor { node, dtype, layout, offset: steps[0], ..*this }.into())
}

/// Each word as several of `size` bytes, lowest first.
fn split_words(cx: &mut Lowering, words: NodeId, shape: &[i64], size: i64) -> Result<NodeId> {
    let count = cx.graph[words].dtype.size() / size;
    let words = cx.widen(words)?;
    let words = cx.reshape(words, &[&cx.graph[words].shape[..], &[1]].concat())?;
    let part = |n| {
        cx.with(Op::ShrU, words, (n * size * 8) as f64)
            .and_then(|shifted| cx.convert(shifted, DType::raw(size)))
    };
    let parts = (0..count).map(part).collect::<Result<_>>()?;
    let stacked = cx.concat(parts, shape.len())?;
    cx.reshape(stacked, shape)
}

/// Adjacent words as one of `size` bytes, the first lowest.
fn join_words(cx: &mut Lowering, words: NodeId, shape: &[i64], size: i64) -> Result<NodeId> {
    let (narrow, wide) = (cx.graph[words].dtype, DType::raw(size).widened());
    let mut joined = cx.graph.constant(wide, 0.0, shape)?;
    let count = size / narrow.size();
    for n in 0..count {
        let part = cx.slice(words, shape.len() - 1, n, shape[shape.len() - 1], count)?;
        let part = cx.convert(part, wide)?;
        let part = cx.with(Op::And, part, narrow.mask() as f64)?;
        let placed = cx.with(Op::Shl, part, (n * narrow.size() * 8) as f64)?;
        joined = cx.apply(Op::Or, &[joined, placed])?;
    }
    cx.convert(joined, DType::raw(size))
}

fn permuted(cx: &mut Lowering, this: &Tensor, order: Vec<usize>) -> Result<Value> {
    let layout = this.layout.permute(&order);
    let node = cx.graph.add(Kind::Permute(this.node, order), this.dtype, layout.shape.clone())?;
    Ok(Tensor { node, layout, ..*this }.into())
}

fn permute(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let this = args.this()?;
    permuted(
        cx,
        this,
        args["dims"]
            .ints()?
            .into_iter()
            .map(|dim| wrap_dim(dim, this.rank()))
            .collect::<Result<_>>()?,
    )
}

fn transpose(cx: &mut Lowering, this: &Tensor, first: i64, second: i64) -> Result<Value> {
    let (first, second) = (this.dim(first)?, this.dim(second)?);
    let swapped = |dim| {
        if dim == first {
            second
        } else if dim == second {
            first
        } else {
            dim
        }
    };
    permuted(cx, this, (0..this.rank()).map(swapped).collect())
}

fn expand(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (this, mut shape) = (args.this()?, args["size"].ints()?);
    let (mut own, mut strides) = (this.layout.dims().rev(), vec![0; shape.len()]);
    for dim in (0..shape.len()).rev().filter(|_| this.rank() > 0) {
        let (size, stride) = own.next().unwrap_or_else(|| (1, shape[dim + 1] * strides[dim + 1]));
        shape[dim] = if shape[dim] == -1 { size } else { shape[dim] };
        strides[dim] = if shape[dim] == size { stride } else { 0 };
    }
    Ok(Tensor {
        node: cx.broadcast(this.node, &shape)?,
        layout: Layout { shape, strides },
        ..*this
    }
    .into())
}

fn without(cx: &mut Lowering, this: &Tensor, dropped: impl Fn(usize) -> bool) -> Result<Value> {
    let kept: Vec<usize> =
        (0..this.rank()).filter(|&dim| this.shape()[dim] != 1 || !dropped(dim)).collect();
    Ok(relaid(cx, this, this.layout.permute(&kept))?.into())
}

fn squeeze(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let this = args.this()?;
    let dims =
        args["dim"].ints()?.into_iter().map(|dim| this.dim(dim)).collect::<Result<Vec<_>>>()?;
    without(cx, this, |dim| args["dim"].given().is_none() || dims.contains(&dim))
}

pub fn unsqueeze(cx: &mut Lowering, this: &Tensor, dim: i64) -> Result<Tensor> {
    let (dim, mut layout) = (wrap_dim(dim, this.rank() + 1)?, this.layout.clone());
    layout
        .strides
        .insert(dim, this.layout.dims().nth(dim).map_or(1, |(size, stride)| size * stride));
    layout.shape.insert(dim, 1);
    relaid(cx, this, layout)
}

pub fn narrow(
    cx: &mut Lowering,
    this: &Tensor,
    dim: usize,
    start: i64,
    length: i64,
    step: i64,
) -> Result<Tensor> {
    let (node, mut layout) = (cx.slice(this.node, dim, start, length, step)?, this.layout.clone());
    let offset = this.offset + start * layout.strides[dim];
    (layout.shape[dim], layout.strides[dim]) = (length, layout.strides[dim].saturating_mul(step));
    Ok(Tensor { node, layout, offset, ..*this })
}

/// The dimension, start and end that a call's Python-style bounds mean.
pub fn slice_bounds(args: &Args) -> Result<(usize, i64, i64)> {
    let this = args.this()?;
    let dim = wrap_dim(args["dim"].int()?, this.rank())?;
    let size = this.shape()[dim];
    let bound = |name, default| {
        args[name]
            .given()
            .map_or(Ok(default), Value::int)
            .map(|at| if at < 0 { at + size } else { at })
    };
    let start = bound("start", 0)?.clamp(0, size);
    Ok((dim, start, bound("end", size)?.clamp(start, size)))
}

fn slice(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let ((dim, start, end), step) = (slice_bounds(args)?, args["step"].int()?);
    if step <= 0 {
        return decline("a slice steps forwards");
    }
    Ok(narrow(
        cx,
        args.this()?,
        dim,
        start,
        ((end - start) as u64).div_ceil(step as u64) as i64,
        step,
    )?
    .into())
}

fn select(cx: &mut Lowering, this: &Tensor, dim: i64, index: i64) -> Result<Value> {
    let dim = wrap_dim(dim, this.rank())?;
    let one =
        narrow(cx, this, dim, if index < 0 { index + this.shape()[dim] } else { index }, 1, 1)?;
    without(cx, &one, |other| other == dim)
}

fn split(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let this = args.this()?;
    let dim = wrap_dim(args["dim"].int()?, this.rank())?;
    let size = this.shape()[dim];
    let lengths = match args["split_size"].int() {
        Ok(each) if each > 0 => {
            (0..size.max(1)).step_by(each as usize).map(|start| each.min(size - start)).collect()
        }
        Ok(_) => return decline("parts of no length"),
        Err(_) => args["split_sizes"].ints()?,
    };
    let mut end = 0;
    let part = |length| {
        end += length;
        narrow(cx, this, dim, end - length, length, 1).map(Value::from)
    };
    Ok(Value::List(lengths.into_iter().map(part).collect::<Result<_>>()?))
}

fn unbind(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (this, dim) = (args.this()?, args["dim"].int()?);
    let size = this.shape()[wrap_dim(dim, this.rank())?];
    Ok(Value::List((0..size).map(|index| select(cx, this, dim, index)).collect::<Result<_>>()?))
}
