//! Layer and RMS norms, which often feed a quantizer.

use qfuse_ir::{DType, Math, NodeId, Op};

use super::Entry;
use super::folds::Folding;
use super::reduce::Over;
use super::sums::{VECTOR_BYTES, follow_order, total};
use crate::convert::{arithmetic, compute_type};
use crate::lowering::{Args, Lowering, Tensor, Value};
use crate::orders::cpu::{self, Vectors};
use crate::orders::{cuda, rules};
use crate::{Result, decline};

pub const OPS: &[Entry] =
    &[("aten.native_layer_norm", layer_norm), ("aten._fused_rms_norm", rms_norm)];

/// A norm's arguments, once they are known to fit together. Its nodes are widened and broadcast.
struct Norm<'a> {
    input: &'a Tensor,
    over: Over,
    x: NodeId,
    weight: Option<NodeId>,
    bias: Option<NodeId>,
    eps: f64,
    /// Whether a GPU's kernel loads vectors.
    has_vectors: bool,
}

impl<'a> Norm<'a> {
    fn new(cx: &mut Lowering, args: &'a Args) -> Result<Norm<'a>> {
        let (input, shape) = (args["input"].tensor()?, args["normalized_shape"].ints()?);
        let given = ["weight", "bias"].map(|name| args[name].tensor().ok());
        if !arithmetic(input.dtype)?.is_float() || input.layout.numel() == 0 {
            return decline("only a norm of some floats is fused");
        }
        let fits = |given: &&Tensor| given.dtype == input.dtype && given.shape() == shape;
        if shape.is_empty() || !input.shape().ends_with(&shape) || !given.iter().flatten().all(fits)
        {
            return decline("the weights don't have the input's dtype and last dimensions");
        }
        let dims: Vec<usize> = (input.rank() - shape.len()..input.rank()).collect();
        let over = Over::of(input.shape(), &dims, true);
        let is_aligned = |tensor: &Tensor| !tensor.layout.is_contiguous() || tensor.skew() % 4 == 0;
        let has_vectors = input.dtype != DType::F64
            && over.count % 4 == 0
            && over.count <= 1 << 24
            && given.into_iter().flatten().chain([input]).all(is_aligned);
        let [weight, bias] = given.map(|given| {
            given
                .map(|given| {
                    cx.widen(given.node).and_then(|node| cx.broadcast(node, input.shape()))
                })
                .transpose()
        });
        let usual = if input.dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
        let eps = args["eps"].given().map_or(Ok(usual), Value::float)?;
        Ok(Norm {
            input,
            over,
            x: cx.widen(input.node)?,
            weight: weight?,
            bias: bias?,
            eps,
            has_vectors,
        })
    }

    fn mean(&self, cx: &mut Lowering, sum: NodeId) -> Result<NodeId> {
        cx.with(Op::Div, sum, self.over.count as f64)
    }

    /// The reciprocal of the root of a mean square.
    fn factor(&self, cx: &mut Lowering, square: NodeId) -> Result<NodeId> {
        let padded = cx.with(Op::Add, square, self.eps)?;
        if cx.on_cuda() {
            return cx.apply(Op::Math(Math::Rsqrt), &[padded]);
        }
        let root = cx.apply(Op::Sqrt, &[padded])?;
        cx.onto(Op::Div, 1.0, root)
    }

    fn finish(
        &self,
        cx: &mut Lowering,
        result: NodeId,
        rows: &[NodeId],
        dtype: DType,
    ) -> Result<Value> {
        let result = cx.convert(result, self.input.dtype)?;
        let mut results = vec![cx.fresh_contiguous(result)];
        for &row in rows {
            results.push(self.over.finish(cx, row, dtype)?);
        }
        Ok(Value::List(results))
    }
}

/// Where eager's compiler has seen that there is no weight, and has made an FMA of the bias and the
/// product before it.
#[derive(Clone, Copy, PartialEq)]
enum Fusing {
    All,
    /// The first product of each four is shared with the case that has no bias.
    AllButFirst,
    Apart,
}

fn layer_norm(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let norm = Norm::new(cx, args)?;
    let Norm { input, ref over, x, weight, bias, .. } = norm;
    let (folding, precise) = (Folding::of_rows(input, over), compute_type(input.dtype));
    let (is_ordered, mut contracts) = (follow_order(cx, input, over, precise), true);
    let moments = if !is_ordered {
        let (deviation, mean) = over.centre(cx, x)?;
        let square = cx.apply(Op::Mul, &[deviation, deviation])?;
        vec![mean, over.reduce(cx, Op::Add, square)?]
    } else if cx.on_cuda() {
        let rules = rules::thread_moments(cx.choose(&[true, false]));
        let order = if norm.has_vectors {
            cuda::vector_norm(over.count, &rules)
        } else {
            cuda::scalar_norm(over.count)
        };
        folding.fold(cx, order, x)?
    } else {
        let bytes = cx.choose(&VECTOR_BYTES);
        contracts = cx.choose(&[true, false]);
        let vectors = Vectors::new(bytes, precise, input.dtype);
        // The compiler fuses the steps of the scalar loop only for this dtype.
        let in_tail = contracts && input.dtype == DType::F16;
        let mut moments =
            folding.fold(cx, cpu::moments(over.count, vectors, [contracts, in_tail]), x)?;
        if over.count < vectors.elements {
            // Lanes that have taken nothing are joined too, which matters where the mean is huge.
            let sizes = [moments[0], cx.apply(Op::Mul, &[moments[0], moments[0]])?];
            for (moment, size) in moments.iter_mut().zip(sizes) {
                let terms = [size, cx.like(size, 0.0)?, *moment];
                *moment = cx.multiply_add(terms, false)?;
            }
        }
        moments
    };
    let (mean, variance) = (moments[0], norm.mean(cx, moments[1])?);
    let factor = norm.factor(cx, variance)?;
    let (centred, spread) = (cx.by_row(Op::Sub, x, mean)?, cx.broadcast(factor, input.shape())?);
    let scaled = if input.dtype.is_narrow_float() && is_ordered && !cx.on_cuda() {
        let shift =
            cx.apply(Op::Neg, &[factor]).and_then(|less| cx.apply(Op::Mul, &[less, mean]))?;
        let terms = [x, spread, cx.broadcast(shift, input.shape())?];
        cx.multiply_add(terms, contracts)?
    } else {
        cx.apply(Op::Mul, &[centred, spread])?
    };
    let usual = match cx.on_cuda() {
        true if norm.has_vectors => [Fusing::AllButFirst, Fusing::Apart, Fusing::All],
        false if input.dtype.is_narrow_float() => [Fusing::Apart, Fusing::All, Fusing::AllButFirst],
        _ => [Fusing::All, Fusing::Apart, Fusing::AllButFirst],
    };
    let fusing = if weight.is_none() && bias.is_some() { cx.choose(&usual) } else { Fusing::Apart };
    let result = match (weight, bias) {
        (None, Some(bias)) if fusing != Fusing::Apart => {
            let fused = cx.multiply_add([spread, centred, bias], contracts)?;
            if fusing == Fusing::All {
                fused
            } else {
                let place = cx.coordinate(&[input.layout.numel() / over.count, over.count], 1)?;
                let lane =
                    cx.reshape(place, input.shape()).and_then(|n| cx.with(Op::And, n, 3.0))?;
                let arms =
                    [cx.with(Op::Eq, lane, 0.0)?, cx.apply(Op::Add, &[scaled, bias])?, fused];
                cx.apply(Op::Select, &arms)?
            }
        }
        (Some(weight), None) if cx.on_cuda() && norm.has_vectors => {
            cx.apply(Op::Mul, &[weight, scaled])?
        }
        (None, None) if cx.on_cuda() && norm.has_vectors => scaled,
        _ => {
            let terms = [
                scaled,
                weight.map_or_else(|| cx.like(x, 1.0), Ok)?,
                bias.map_or_else(|| cx.like(x, 0.0), Ok)?,
            ];
            cx.multiply_add(terms, contracts)?
        }
    };
    norm.finish(cx, result, &[mean, factor], if cx.on_cuda() { precise } else { input.dtype })
}

fn rms_norm(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let norm = Norm::new(cx, args)?;
    let Norm { input, ref over, x, weight, .. } = norm;
    let (folding, precise) = (Folding::of_rows(input, over), compute_type(input.dtype));
    let square = if !cx.on_cuda() || !follow_order(cx, input, over, precise) {
        if !cx.on_cuda() && !input.layout.is_contiguous() {
            return decline("it is fused only for a contiguous input, since eager's strides vary");
        }
        let squares = cx.apply(Op::Mul, &[x, x])?;
        total(cx, input, over, precise, squares, true)?
    } else if norm.has_vectors {
        let sum = folding.fold(cx, cuda::vector_norm(over.count, &rules::squares(true)), x)?[0];
        norm.mean(cx, sum)?
    } else {
        let moments = folding.fold(cx, cuda::scalar_norm(over.count), x)?;
        let terms = [moments[0], moments[0], norm.mean(cx, moments[1])?];
        cx.multiply_add(terms, true)?
    };
    let factor = norm.factor(cx, square)?;
    let scaled = cx.by_row(Op::Mul, x, factor)?;
    let result = weight.map_or(Ok(scaled), |weight| cx.apply(Op::Mul, &[scaled, weight]))?;
    norm.finish(cx, result, &[factor], precise)
}
