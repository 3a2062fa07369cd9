//! Softmax, whose sum has an order for each of eager's kernels.

use qfuse_ir::{DType, Layout, Math, NodeId, Op};

use super::Entry;
use super::folds::Folding;
use super::library::{Loop, in_tail, with_tail};
use super::reduce::Over;
use super::sums::VECTOR_BYTES;
use crate::convert::{arithmetic, compute_type};
use crate::lowering::{Args, Lowering, Value};
use crate::orders::cuda::{self, Softmax};
use crate::orders::{Totals, cpu, rules};
use crate::trial::Followed;
use crate::{Result, decline};

pub const OPS: &[Entry] = &[("aten._softmax", softmax)];

fn softmax(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (this, widens) = (args.this()?, args["half_to_float"].is_true());
    let refuses = widens && (this.dtype != DType::F16 || !cx.on_cuda());
    if !arithmetic(this.dtype)?.is_float()
        || this.layout.numel() == 0
        || this.rank() == 0
        || refuses
    {
        return decline("only a softmax of some floats is fused");
    }
    let dim = this.dim(args["dim"].int()?)?;
    let (over, precise) = (Over::of(this.shape(), &[dim], true), compute_type(this.dtype));
    let (folding, x) = (Folding::of_rows(this, &over), cx.widen(this.node)?);
    let greatest = over.extreme(cx, Op::Max, x)?;
    let (x, columns) = (cx.by_row(Op::Sub, x, greatest)?, this.shape()[dim + 1..].iter().product());
    let is_ordered = !cx.dialect.fast;
    if is_ordered {
        // Beside a large value, the other elements' shares would all be 0.
        cx.follow(Followed::Order { dims: vec![dim], hard: false }, Some(precise));
    }
    let result =
        if is_ordered && !cx.on_cuda() {
            on_cpu(cx, &folding, x, (dim + 1 < this.rank()).then_some(columns))?
        } else {
            let growth =
                if cx.on_cuda() || precise == DType::F32 { Loop::Native } else { Loop::Vector }
                    .call(cx, Math::Exp, &[x])?;
            let sum = match is_ordered {
                true => sum_on_gpu(cx, &folding, growth, columns, widens)?,
                false => over.reduce(cx, Op::Add, growth)?,
            };
            cx.by_row(Op::Div, growth, sum)?
        };
    let result = cx.convert(result, if widens { precise } else { this.dtype })?;
    Ok(cx.fresh_contiguous(result))
}

fn sum_on_gpu(
    cx: &mut Lowering,
    folding: &Folding,
    growth: NodeId,
    columns: i64,
    widens: bool,
) -> Result<NodeId> {
    let (count, size) = (folding.over.count, folding.dtype.size());
    if columns > 1 {
        return Ok(folding.fold(cx, cuda::column_softmax(count, columns), growth)?[0]);
    }
    let vector = 16 / size;
    let kernel =
        Softmax::choose(count, size, widens, folding.is_aligned(vector) && count % vector == 0);
    let shifts = if kernel == Softmax::Streamed { vector } else { 1 };
    Ok(folding.fold_by_shift(cx, shifts, |shift| kernel.order(count, vector, shift), growth)?[0])
}

fn exponential(cx: &mut Lowering, x: NodeId, is_tail: Option<NodeId>) -> Result<NodeId> {
    with_tail(cx, is_tail, vec![x], |cx, by, x| by.call(cx, Math::Exp, x))
}

/// `x` is less its greatest. The last dimension has no `columns`.
fn on_cpu(cx: &mut Lowering, folding: &Folding, x: NodeId, columns: Option<i64>) -> Result<NodeId> {
    let (count, bytes, precise) = (folding.over.count, cx.choose(&VECTOR_BYTES), cx.graph[x].dtype);
    let (lanes, is_narrow) = (bytes / precise.size(), folding.dtype.is_narrow_float());
    let shape = cx.graph[x].shape.clone();
    if let Some(columns) = columns {
        let share = cpu::share(folding.walk.results(), 1, cx.dialect.processors.threads);
        let (kept, turn) = (Layout::contiguous(&folding.over.kept), bytes / folding.dtype.size());
        let is_tail = ((columns | share) % turn != 0).then(|| {
            in_tail(cx, &kept, [columns, share, turn]).and_then(|each| cx.broadcast(each, &shape))
        });
        let is_tail = is_tail.transpose()?;
        let mut growth = exponential(cx, x, is_tail)?;
        let order = Totals::elements(count).fold(0, &rules::add()).order(count);
        let sum = folding.fold(cx, order, growth)?[0];
        if let Some(is_tail) = is_tail {
            // The scalar loop keeps its exponentials in the result, and divides them there.
            let stored = cx.through(growth, folding.dtype)?;
            growth = cx.apply(Op::Select, &[is_tail, stored, growth])?;
        }
        return cx.by_row(Op::Div, growth, sum);
    }
    let is_tail = (is_narrow && count % lanes != 0).then(|| {
        let place = cx.coordinate(&shape, shape.len() - 1)?;
        cx.onto(Op::Le, (count / lanes * lanes) as f64, place)
    });
    let growth = exponential(cx, x, is_tail.transpose()?)?;
    let sum = folding.fold(
        cx,
        cpu::exponentials(count, lanes, precise == DType::F32, is_narrow),
        growth,
    )?[0];
    let factor = cx.onto(Op::Div, 1.0, sum)?;
    cx.by_row(Op::Mul, growth, factor)
}
