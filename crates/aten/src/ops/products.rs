//! Products with a small matrix, such as the rotation before an FP4 cast.
//!
//! cuBLAS gives these to the tensor cores, 16 terms at a time, and so does a kernel. Its choice of
//! routine depends on the sizes and the settings, so each call is tried against it.

use qfuse_ir::Kind;

use super::Entry;
use crate::lowering::{Args, Lowering, Value};
use crate::trial::Followed;
use crate::{Result, decline};

pub const OPS: &[Entry] = &[("aten.mm", product)];

fn product(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (left, right) = (args.this()?, args["mat2"].tensor()?);
    let is_plain = cx.on_cuda() && args["out_dtype"].given().is_none();
    let node = match (left.shape(), right.shape()) {
        (&[rows, _], &[_, columns]) if is_plain => cx
            .graph
            .add(Kind::Product([left.node, right.node]), left.dtype, vec![rows, columns])
            .ok(),
        _ => None,
    };
    let Some(node) = node else {
        return decline("only a GPU's 16-bit product with a matrix of up to 128 by 128 is fused");
    };
    cx.follow(Followed::Order { dims: vec![1], hard: true }, None);
    Ok(cx.fresh_contiguous(node))
}
