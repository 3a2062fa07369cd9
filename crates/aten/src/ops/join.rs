//! Ops that build a tensor from parts.

use super::Entry;
use super::views::{narrow, unsqueeze};
use crate::convert::{must_fit, result_type};
use crate::lowering::{Args, Lowering, Tensor, Value, wrap_dim};
use crate::{Result, decline, strides};

pub const OPS: &[Entry] = &[
    ("aten.cat", |cx, args| cat(cx, args["tensors"].list(), args["dim"].int()?)),
    ("aten.stack", stack),
    ("aten.roll", roll),
    ("aten.constant_pad_nd", pad),
];

fn cat(cx: &mut Lowering, values: &[Value], dim: i64) -> Result<Value> {
    let dtype = result_type(cx, &values.iter().collect::<Vec<_>>())?;
    let tensors = values.iter().map(Value::tensor).collect::<Result<Vec<_>>>()?;
    // An empty vector may stand among tensors of any shape.
    let parts: Vec<&Tensor> =
        tensors.iter().copied().filter(|tensor| tensor.shape() != [0]).collect();
    let Some(first) = parts.first() else { return decline("there is nothing to join") };
    let dim = wrap_dim(dim, first.rank())?;
    let nodes = parts.iter().map(|part| cx.convert(part.node, dtype)).collect::<Result<_>>()?;
    let joined = cx.concat(nodes, dim)?;
    let layout =
        strides::suggested(&cx.graph[joined].shape, tensors.iter().map(|tensor| &tensor.layout));
    Ok(cx.fresh(joined, layout))
}

fn stack(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let dim = args["dim"].int()?;
    let tensors = args["tensors"].list().iter().map(Value::tensor).collect::<Result<Vec<_>>>()?;
    let parts =
        tensors.iter().map(|tensor| unsqueeze(cx, tensor, dim)).collect::<Result<Vec<_>>>()?;
    if tensors.into_iter().chain(&parts).any(|tensor| strides::looks_channels_last(&tensor.layout))
    {
        return decline("eager's strides for a stack of channels-last tensors vary");
    }
    cat(cx, &parts.into_iter().map(Value::from).collect::<Vec<_>>(), dim)
}

fn roll(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (this, shifts, mut dims) = (args.this()?, args["shifts"].ints()?, args["dims"].ints()?);
    let mut node = this.node;
    if dims.is_empty() {
        (node, dims) = (cx.reshape(node, &[this.layout.numel()])?, vec![0]);
    }
    if dims.len() != shifts.len()
        || this.layout.numel() == 0
        || strides::looks_channels_last(&this.layout)
    {
        return decline("eager refuses these shifts, or its strides vary");
    }
    for (&shift, &dim) in shifts.iter().zip(&dims) {
        let dim = wrap_dim(dim, cx.graph[node].shape.len())?;
        let size = cx.graph[node].shape[dim];
        let moved = shift.rem_euclid(size);
        let parts = vec![
            cx.slice(node, dim, size - moved, moved, 1)?,
            cx.slice(node, dim, 0, size - moved, 1)?,
        ];
        node = cx.concat(parts, dim)?;
    }
    let node = cx.reshape(node, this.shape())?;
    Ok(cx.fresh_contiguous(node))
}

fn pad(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (this, pads) = (args.this()?, args["pad"].ints()?);
    must_fit(&args["value"], this.dtype)?;
    let sides = || (0..this.rank()).rev().zip(pads.chunks_exact(2));
    let mut cropped = this.clone();
    for (dim, side) in sides() {
        let length = this.shape()[dim] + side[0].min(0) + side[1].min(0);
        cropped = narrow(cx, &cropped, dim, -side[0].min(0), length, 1)?;
    }
    if pads.iter().all(|&pad| pad <= 0) {
        return Ok(cx.fresh(cropped.node, strides::preserved(&cropped.layout)));
    }
    let mut node = cropped.node;
    for (dim, side) in sides().filter(|(_, side)| side[0] > 0 || side[1] > 0) {
        let mut shape = cx.graph[node].shape.clone();
        let [before, after] = [side[0], side[1]].map(|length| {
            shape[dim] = length.max(0);
            cx.converted(&args["value"], this.dtype, &shape)
        });
        node = cx.concat(vec![before?, node, after?], dim)?;
    }
    let layout = strides::suggested(&cx.graph[node].shape, [&this.layout].into_iter());
    Ok(cx.fresh(node, layout))
}
