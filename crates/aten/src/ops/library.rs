//! Whose library functions eager calls, for which elements.
//!
//! On a GPU they are those that NVRTC has. On a CPU, a loop over contiguous elements calls a vector
//! library, and any other loop the C library. Some releases leave a vector loop's tail to the latter.

use qfuse_ir::{DType, Layout, Library, Math, NodeId, Op};

use super::elementwise::{Elementwise, layout_as};
use crate::convert::compute_type;
use crate::lowering::{Lowering, Value};
use crate::orders::cpu::{self, GRAIN};
use crate::trial::Followed;
use crate::{Result, decline, strides};

/// A trial has at least this many elements, so that it can have every 16-bit value.
const TRIED: i64 = 1 << 16;
/// Rows of this length have a tail for every width of vector.
const ODD_ROW: i64 = 63;
/// The functions that a CPU's kernels have as polynomials, which are quicker than a call.
const POLYNOMIALS: [Math; 6] =
    [Math::Exp, Math::Exp2, Math::Log, Math::Log2, Math::Tanh, Math::Erf];

/// The functions whose `F64` form on a GPU changes with NVRTC's `--fmad`, which kernels must have off.
const CONTRACTED: [Math; 4] = [Math::Log, Math::Log2, Math::Log1p, Math::Pow];

/// What `explain` says of a 16-bit function if no table stands in for it.
pub const TABULATED: &str = "its 16-bit results depend on where an element is";

/// The kind of loop that computes an element.
#[derive(Clone, Copy, PartialEq)]
pub enum Loop {
    /// The target's own functions serve.
    Native,
    Vector,
    Scalar,
}

impl Loop {
    pub fn call(self, cx: &mut Lowering, function: Math, operands: &[NodeId]) -> Result<NodeId> {
        let is_wide = cx.graph[operands[0]].dtype == DType::F64;
        if self == Loop::Native && is_wide && CONTRACTED.contains(&function) {
            cx.inexact("eager's compiler fuses some steps of its f64 form, and qfuse's doesn't")?;
        }
        let op = match self {
            Loop::Native => Op::Math(function),
            Loop::Vector => Op::Library(Library::Sleef, function),
            Loop::Scalar => Op::Library(Library::C, function),
        };
        cx.apply(op, operands)
    }
}

/// Whether the target's own functions serve. A GPU's are checked, as NVRTC's release isn't eager's.
pub fn takes_native(cx: &mut Lowering, e: &Elementwise, functions: &[Math]) -> bool {
    if cx.on_cuda() && !cx.dialect.fast {
        follow_anywhere(cx, e);
    }
    let has_polynomials =
        e.common != DType::F64 && functions.iter().all(|each| POLYNOMIALS.contains(each));
    cx.on_cuda() || (cx.dialect.fast && has_polynomials)
}

/// A table of eager's answers is quicker than a call, and is what a declined 16-bit function gets.
pub fn unless_tabulated(e: &Elementwise) -> Result<()> {
    if e.common.is_narrow_float() { decline(TABULATED) } else { Ok(()) }
}

/// Has an op checked that is the same in every loop.
pub fn follow_anywhere(cx: &mut Lowering, e: &Elementwise) {
    follow(cx, e, Layout::contiguous(&[TRIED + 7]));
}

fn follow(cx: &mut Lowering, e: &Elementwise, typical: Layout) {
    if e.layout.numel() > 0 {
        cx.follow(Followed::Function(typical), Some(compute_type(e.common)));
    }
}

/// The elements of eager's innermost loop, and whether that is a vector loop.
fn innermost(e: &Elementwise, operands: &[&Value]) -> Result<(i64, bool)> {
    let of =
        |operand: &&Value| strides::broadcast(&layout_as(operand, Some(e.common)), &e.layout.shape);
    let all: Vec<Vec<i64>> = operands.iter().map(of).collect();
    let mut dims =
        slowest_first(&e.layout).into_iter().rev().filter(|&dim| e.layout.shape[dim] > 1);
    let Some(first) = dims.next() else { return Ok((1, is_vector_alone(e, operands)?)) };
    let mut length = e.layout.shape[first];
    for dim in dims {
        if all.iter().any(|strides| strides[dim] != length * strides[first]) {
            break;
        }
        length *= e.layout.shape[dim];
    }
    let mut others = all.iter().map(|strides| strides[first]).filter(|&step| step != 1);
    Ok((length, matches!((others.next(), others.next()), (None | Some(0), None))))
}

/// The same for a lone element. Operands of one shape count as contiguous, unless they are 0-d.
fn is_vector_alone(e: &Elementwise, operands: &[&Value]) -> Result<bool> {
    let layouts: Vec<Layout> = operands.iter().map(|x| layout_as(x, Some(e.common))).collect();
    let is_alike = layouts.iter().all(|layout| layout.shape == e.layout.shape);
    if !is_alike && layouts.iter().flat_map(|layout| &layout.strides).any(|&stride| stride != 1) {
        return decline("eager's loop for one element depends on strides that it doesn't use");
    }
    Ok(!e.layout.shape.is_empty())
}

fn slowest_first(layout: &Layout) -> Vec<usize> {
    let mut dims: Vec<usize> = (0..layout.shape.len()).collect();
    dims.sort_by_key(|&dim| std::cmp::Reverse(layout.strides[dim]));
    dims
}

/// Whether each element is among the last of its row or its thread's share that fill no whole turn.
pub fn in_tail(cx: &mut Lowering, layout: &Layout, [row, share, turn]: [i64; 3]) -> Result<NodeId> {
    let place = cx.coordinate(&[layout.numel()], 0)?;
    let (mut start, mut end) = (cx.like(place, 0.0)?, cx.like(place, layout.numel() as f64)?);
    for length in [row, share].into_iter().filter(|&length| length < layout.numel()) {
        let within = cx.with(Op::Rem, place, length as f64)?;
        let first = cx.apply(Op::Sub, &[place, within])?;
        let next = cx.with(Op::Add, first, length as f64)?;
        (start, end) = (cx.apply(Op::Max, &[start, first])?, cx.apply(Op::Min, &[end, next])?);
    }
    let length = cx.apply(Op::Sub, &[end, start])?;
    let sides = [cx.with(Op::And, length, -turn as f64)?, cx.apply(Op::Sub, &[place, start])?];
    let (is_past, dims) = (cx.apply(Op::Le, &sides)?, slowest_first(layout));
    let laid = cx.reshape(is_past, &layout.permute(&dims).shape)?;
    let mut back: Vec<usize> = (0..dims.len()).collect();
    back.sort_by_key(|&n| dims[n]);
    cx.permute(laid, back)
}

/// What `formula` gives in a vector loop, but in a scalar one for the elements of any tail.
pub fn with_tail(
    cx: &mut Lowering,
    is_tail: Option<NodeId>,
    mut operands: Vec<NodeId>,
    formula: impl Fn(&mut Lowering, Loop, &[NodeId]) -> Result<NodeId>,
) -> Result<NodeId> {
    let body = formula(cx, Loop::Vector, &operands)?;
    let Some(is_tail) = is_tail else { return Ok(body) };
    // The C library isn't called for a NaN, whose own result the vector loop has too.
    let arms = [is_tail, operands[0], cx.like(operands[0], f64::NAN)?];
    operands[0] = cx.apply(Op::Select, &arms)?;
    let arms = [is_tail, formula(cx, Loop::Scalar, &operands)?, body];
    cx.apply(Op::Select, &arms)
}

/// An op whose `formula` is given each kind of loop that it runs in, and its operands there.
pub fn by_loops(
    cx: &mut Lowering,
    e: Elementwise,
    operands: &[&Value],
    grain: Option<i64>,
    formula: impl Fn(&mut Lowering, Loop, &[NodeId]) -> Result<NodeId>,
) -> Result<Value> {
    let nodes =
        operands.iter().map(|operand| e.operand(cx, operand)).collect::<Result<Vec<_>>>()?;
    // The bytes that a turn of the vector loop takes, if it leaves a tail. The last has no vectors.
    let bytes = cx.choose(&[0, 64, 128, 32, i64::MAX]);
    let (count, turn) = (e.layout.numel(), (bytes / e.common.size()).max(1));
    let (row, has_vectors) = innermost(&e, operands)?;
    follow(
        cx,
        &e,
        match has_vectors {
            true => {
                Layout { shape: vec![TRIED / ODD_ROW + 1, ODD_ROW], strides: vec![ODD_ROW + 1, 1] }
            }
            false => Layout { shape: vec![TRIED], strides: vec![2] },
        },
    );
    let share = cpu::share(count.max(1), grain.unwrap_or(GRAIN), cx.dialect.processors.threads);
    let result = if !has_vectors || row < turn {
        formula(cx, Loop::Scalar, &nodes)?
    } else if count == 0 || (row % turn == 0 && share % turn == 0) {
        formula(cx, Loop::Vector, &nodes)?
    } else {
        let is_tail = in_tail(cx, &e.layout, [row, share, turn])?;
        with_tail(cx, Some(is_tail), nodes, formula)?
    };
    e.finish(cx, result)
}
