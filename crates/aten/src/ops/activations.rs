//! Functions that eager builds from library functions, in a vector loop or a scalar one.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E};

use qfuse_ir::{DType, Math, NodeId, Op};

use super::Entry;
use super::arithmetic::with_sign;
use super::elementwise::Elementwise;
use super::library::{self, Loop};
use crate::convert::float_type;
use crate::lowering::{Args, Lowering, Value};
use crate::{Result, decline};

pub const OPS: &[Entry] = &[
    ("aten.exp2", |cx, args| {
        function(cx, args, &[Math::Exp2], |cx, by, x| by.call(cx, Math::Exp2, &[x]))
    }),
    ("aten.sigmoid", |cx, args| {
        function(cx, args, &[Math::Exp], |cx, by, x| {
            cx.like(x, 1.0).and_then(|one| logistic(cx, by, one, x))
        })
    }),
    ("aten.silu", |cx, args| {
        floats_only(args)?;
        function(cx, args, &[Math::Exp], |cx, by, x| logistic(cx, by, x, x))
    }),
    ("aten.softplus", softplus),
    ("aten.gelu", gelu),
];

/// Abramowitz and Stegun's 7.1.26 for `erf`: the factor in its variable, and its polynomial.
const ERF_SCALE: f64 = 0.3275911;
const ERF: [f64; 5] = [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429];
/// The bits of the coefficients of oneDNN's exponential, and of its least argument.
const ONEDNN_EXP: [u32; 6] =
    [0x3f80_0000, 0x3f7f_fffb, 0x3eff_fee3, 0x3e2a_ad40, 0x3d2b_9d0d, 0x3c07_cfce];
const ONEDNN_LEAST: u32 = 0xc2ae_ac50;
/// Past this many elements, each thread gets a share of a `gelu`.
const SHARED_GELU: i64 = 16384;

fn floats_only(args: &Args) -> Result<()> {
    if args.this()?.dtype.is_float() { Ok(()) } else { decline("the op takes only floats") }
}

fn function(
    cx: &mut Lowering,
    args: &Args,
    called: &[Math],
    formula: impl Fn(&mut Lowering, Loop, NodeId) -> Result<NodeId>,
) -> Result<Value> {
    let e = Elementwise::in_type(cx, &[&args["self"]], float_type(cx, args.this()?.dtype))?;
    if library::takes_native(cx, &e, called) {
        let x = e.operand(cx, &args["self"])?;
        let result = formula(cx, Loop::Native, x)?;
        return e.finish(cx, result);
    }
    library::unless_tabulated(&e)?;
    library::by_loops(cx, e, &[&args["self"]], None, |cx, by, x| formula(cx, by, x[0]))
}

/// `numerator / (1 + exp(-x))`.
fn logistic(cx: &mut Lowering, by: Loop, numerator: NodeId, x: NodeId) -> Result<NodeId> {
    let negated = cx.apply(Op::Neg, &[x])?;
    let decay = by.call(cx, Math::Exp, &[negated])?;
    let operands = [numerator, cx.onto(Op::Add, 1.0, decay)?];
    cx.apply(Op::Div, &operands)
}

fn softplus(cx: &mut Lowering, args: &Args) -> Result<Value> {
    floats_only(args)?;
    let (beta, threshold) = (args["beta"].float()?, args["threshold"].float()?);
    function(cx, args, &[Math::Log1p], |cx, by, x| {
        let scaled = cx.with(Op::Mul, x, beta)?;
        let growth = by.call(cx, Math::Exp, &[scaled])?;
        let soft = by.call(cx, Math::Log1p, &[growth])?;
        let arms = [cx.onto(Op::Lt, threshold, scaled)?, x, cx.with(Op::Div, soft, beta)?];
        cx.apply(Op::Select, &arms)
    })
}

/// Lowest power first.
fn polynomial(cx: &mut Lowering, x: NodeId, terms: &[f64]) -> Result<NodeId> {
    let highest = cx.like(x, terms[terms.len() - 1])?;
    terms.iter().rev().skip(1).try_fold(highest, |sum, &term| {
        let operands = [sum, x, cx.like(x, term)?];
        cx.apply(Op::Fma, &operands)
    })
}

/// The `erf` of the CPU's vector loops in `F32`, given their exponential.
fn approximate_erf(
    cx: &mut Lowering,
    x: NodeId,
    exp: fn(&mut Lowering, NodeId) -> Result<NodeId>,
) -> Result<NodeId> {
    let (size, square) = (cx.apply(Op::Abs, &[x])?, cx.apply(Op::Mul, &[x, x])?);
    let denominator = polynomial(cx, size, &[1.0, ERF_SCALE])?;
    let (t, negated) = (cx.onto(Op::Div, 1.0, denominator)?, cx.apply(Op::Neg, &[square])?);
    let decay = exp(cx, negated).and_then(|decay| cx.apply(Op::Neg, &[decay]))?;
    let operands = [cx.apply(Op::Mul, &[decay, t])?, polynomial(cx, t, &ERF)?, cx.like(x, 1.0)?];
    let (positive, one) = (cx.apply(Op::Fma, &operands)?, cx.like(x, 1.0)?);
    let factors = [positive, with_sign(cx, one, x)?];
    cx.apply(Op::Mul, &factors)
}

/// oneDNN's exponential of what isn't positive.
fn onednn_exp(cx: &mut Lowering, x: NodeId) -> Result<NodeId> {
    let least = f32::from_bits(ONEDNN_LEAST).into();
    let limited = cx.with(Op::Max, x, least)?;
    let near = polynomial(cx, limited, &[0.5, LOG2_E])?;
    let whole = cx.apply(Op::Floor, &[near])?;
    let operands = [whole, cx.like(x, -LN_2)?, limited];
    let rest = cx.apply(Op::Fma, &operands)?;
    let field = cx.convert(whole, DType::I32).and_then(|whole| cx.with(Op::Add, whole, 126.0))?;
    let half_power = cx.with(Op::Shl, field, 23.0)?;
    let terms = ONEDNN_EXP.map(|bits| f32::from_bits(bits).into());
    let factors =
        [polynomial(cx, rest, &terms)?, cx.apply(Op::Bitcast(DType::F32), &[half_power])?];
    let half = cx.apply(Op::Mul, &factors)?;
    cx.with(Op::Mul, half, 2.0)
}

fn gelu(cx: &mut Lowering, args: &Args) -> Result<Value> {
    floats_only(args)?;
    let (this, e) = (args.this()?, Elementwise::new(cx, &[&args["self"]])?);
    let approximates = args["approximate"].text() == Some("tanh");
    let contracts = !approximates || cx.choose(&[true, false]);
    let formula = |cx: &mut Lowering, by: Loop, x: NodeId| {
        let step = if approximates {
            let square = cx.apply(Op::Mul, &[x, x])?;
            let terms = [cx.like(x, 0.044715)?, cx.apply(Op::Mul, &[square, x])?, x];
            let cubic = cx.multiply_add(terms, contracts)?;
            let scaled = cx.with(Op::Mul, cubic, FRAC_2_SQRT_PI * FRAC_1_SQRT_2)?;
            by.call(cx, Math::Tanh, &[scaled])?
        } else {
            let scaled = cx.with(Op::Mul, x, FRAC_1_SQRT_2)?;
            match (by, cx.graph[x].dtype) {
                (Loop::Vector, DType::F32) => {
                    approximate_erf(cx, scaled, |cx, x| Loop::Vector.call(cx, Math::Exp, &[x]))?
                }
                _ => by.call(cx, Math::Erf, &[scaled])?,
            }
        };
        let operands = [cx.with(Op::Mul, x, 0.5)?, cx.onto(Op::Add, 1.0, step)?];
        cx.apply(Op::Mul, &operands)
    };
    let (count, x) = (this.layout.numel(), e.operand(cx, &args["self"])?);
    let result = if library::takes_native(cx, &e, &[Math::Erf]) {
        formula(cx, Loop::Native, x)?
    } else if cx.dialect.uses_onednn
        && !approximates
        && e.common == DType::F32
        && count > 1
        && this.layout.is_contiguous()
    {
        library::follow_anywhere(cx, &e);
        let (scaled, half) = (cx.with(Op::Mul, x, FRAC_1_SQRT_2)?, cx.with(Op::Mul, x, 0.5)?);
        let operands = [approximate_erf(cx, scaled, onednn_exp)?, half, half];
        cx.apply(Op::Fma, &operands)?
    } else {
        let grain = (count > SHARED_GELU).then(|| (count / cx.dialect.processors.threads).max(1));
        return library::by_loops(cx, e, &[&args["self"]], grain, |cx, by, x| {
            formula(cx, by, x[0])
        });
    };
    e.finish(cx, result)
}
