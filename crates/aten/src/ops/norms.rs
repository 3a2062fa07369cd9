//! Layer and RMS norms, which often feed a quantizer. Each needs a float sum.

use qfuse_ir::{DType, NodeId, Op};

use super::Entry;
use super::reduce::{FLOAT_SUM, Over};
use crate::convert::{arithmetic, compute_type};
use crate::lowering::{Args, Lowering, Tensor, Value};
use crate::{Result, decline};

pub const OPS: &[Entry] =
    &[("aten.native_layer_norm", layer_norm), ("aten._fused_rms_norm", rms_norm)];

fn layer_norm(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (input, over) = normalized_part(cx, args)?;
    let x = cx.widen(input.node)?;
    let (centred, mean) = over.centre(cx, x)?;
    let (result, factor) = scale(cx, args, &over, centred, args["eps"].float()?)?;
    let dtype = if cx.on_cuda() { compute_type(input.dtype) } else { input.dtype };
    Ok(Value::List(vec![result, over.finish(cx, mean, dtype)?, over.finish(cx, factor, dtype)?]))
}

fn rms_norm(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (input, over) = normalized_part(cx, args)?;
    if !cx.on_cuda() && !input.layout.is_contiguous() {
        return decline("it is fused only for a contiguous input, since eager's strides vary");
    }
    let usual = if input.dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
    let x = cx.widen(input.node)?;
    let eps = args["eps"].given().map_or(Ok(usual), Value::float)?;
    let (result, factor) = scale(cx, args, &over, x, eps)?;
    Ok(Value::List(vec![result, over.finish(cx, factor, compute_type(input.dtype))?]))
}

/// The input and its last dimensions, once the arguments are known to fit together.
fn normalized_part<'a>(cx: &Lowering, args: &'a Args) -> Result<(&'a Tensor, Over)> {
    let (input, shape) = (args["input"].tensor()?, args["normalized_shape"].ints()?);
    let fits = |name| {
        let alike = |given: &Tensor| given.dtype == input.dtype && given.shape() == shape;
        args[name].given().is_none_or(|given| given.tensor().is_ok_and(alike))
    };
    if !arithmetic(input.dtype)?.is_float() || input.layout.numel() == 0 {
        return decline("only a norm of some floats is fused");
    }
    if shape.is_empty() || !input.shape().ends_with(&shape) || !fits("weight") || !fits("bias") {
        return decline("the weights don't have the input's dtype and last dimensions");
    }
    cx.inexact(FLOAT_SUM)?;
    let dims: Vec<usize> = (input.rank() - shape.len()..input.rank()).collect();
    Ok((input, Over::of(input.shape(), &dims, true)))
}

/// `x` over its root mean square with the weights applied, and that root's reciprocal.
fn scale(
    cx: &mut Lowering,
    args: &Args,
    over: &Over,
    x: NodeId,
    eps: f64,
) -> Result<(Value, NodeId)> {
    let input = args["input"].tensor()?;
    let square = cx.apply(Op::Mul, &[x, x])?;
    let mean = over.mean(cx, square, 0.0)?;
    let padded = cx.with(Op::Add, mean, eps)?;
    let root = cx.apply(Op::Sqrt, &[padded])?;
    let factor = cx.onto(Op::Div, 1.0, root)?;
    let operands = [x, cx.broadcast(factor, input.shape())?];
    let mut result = cx.apply(Op::Mul, &operands)?;
    for (name, op) in [("weight", Op::Mul), ("bias", Op::Add)] {
        if let Some(given) = args[name].given() {
            let given = cx.converted(given, input.dtype, input.shape())?;
            let operands = [result, cx.widen(given)?];
            result = cx.apply(op, &operands)?;
        }
    }
    let result = cx.convert(result, input.dtype)?;
    Ok((cx.fresh_contiguous(result), factor))
}
