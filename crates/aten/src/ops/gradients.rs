//! Ops that only backward passes call.

use qfuse_ir::{DType, Layout, Op};

use super::Entry;
use super::elementwise::Elementwise;
use super::writes::{select_scatter, slice_scatter};
use crate::lowering::{Args, Lowering, Value};
use crate::{Result, decline};

pub const OPS: &[Entry] = &[
    ("aten.slice_backward", |cx, args| into_zeros(cx, args, slice_scatter)),
    ("aten.select_backward", |cx, args| into_zeros(cx, args, select_scatter)),
    ("aten.threshold_backward", threshold),
];

/// Writes the gradient of a view into zeros of the whole tensor's shape.
fn into_zeros(
    cx: &mut Lowering,
    args: &Args,
    write: fn(&mut Lowering, &Args) -> Result<Value>,
) -> Result<Value> {
    let (gradient, shape) = (&args["grad_output"], args["input_sizes"].ints()?);
    let zeros = cx.graph.constant(gradient.tensor()?.dtype, 0.0, &shape)?;
    let zeros = cx.fresh(zeros, Layout::contiguous(&shape));
    write(cx, &Args([vec![("self", zeros), ("src", gradient.clone())], args.0.clone()].concat()))
}

fn threshold(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let e = Elementwise::new(cx, &[&args["self"], &args["grad_output"]])?;
    if args["threshold"].float()? != 0.0 || e.common == DType::Bool {
        return decline("only the threshold of a ReLU is fused");
    }
    let x = e.operand(cx, &args["self"])?;
    let arms = [cx.with(Op::Le, x, 0.0)?, cx.like(x, 0.0)?, e.operand(cx, &args["grad_output"])?];
    let passed = cx.apply(Op::Select, &arms)?;
    e.finish(cx, passed)
}
