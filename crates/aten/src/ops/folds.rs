//! Lays a tensor out for a reduction, and folds it in eager's order on each device.

use std::ops::Range;
use std::sync::Arc;

use qfuse_ir::fold::Order;
use qfuse_ir::{DType, Kind, Layout, NodeId, Op};

use super::reduce::Over;
use crate::lowering::{Lowering, Tensor};
use crate::orders::cpu::{self, GRAIN, Summing};
use crate::orders::cuda::{Launch, Unrolling};
use crate::orders::rules::{self, Rules};
use crate::orders::{Totals, Walk};
use crate::{Result, decline, strides};

/// A fold's result, which is a node for each part.
pub type Parts = Vec<NodeId>;

/// A reduction of the tensor that eager's kernel reads, which may be a copy.
pub struct Folding<'a> {
    pub over: &'a Over,
    pub walk: Walk,
    pub dtype: DType,
    layout: Layout,
    skew: i64,
}

/// A fold of the last dimension but one.
fn fold(cx: &mut Lowering, order: Order, x: NodeId) -> Result<Parts> {
    let (dtype, mut shape, order) = (cx.graph[x].dtype, cx.graph[x].shape.clone(), Arc::new(order));
    shape[1] = 1;
    let runs = order.levels.iter().flatten().flat_map(|pass| &pass.runs);
    if dtype == DType::F32
        && runs.into_iter().any(|run| run.rule.counts() && run.weight as f32 as i64 != run.weight)
    {
        return decline("eager's count of so many elements is inexact");
    }
    let part =
        |part| Ok(cx.graph.add(Kind::Fold(order.clone(), vec![x], part), dtype, shape.clone())?);
    (0..order.parts()).map(part).collect()
}

impl<'a> Folding<'a> {
    /// Eager converts the tensor to `dtype` first, if it has another.
    pub fn new(tensor: &Tensor, dtype: DType, over: &'a Over) -> Folding<'a> {
        let (layout, skew) = match dtype == tensor.dtype {
            true => (tensor.layout.clone(), tensor.skew()),
            false => (strides::preserved(&tensor.layout), 0),
        };
        Folding {
            over,
            walk: Walk::new(&layout, |dim| over.dims.contains(&dim)),
            dtype,
            layout,
            skew,
        }
    }

    /// Eager makes the tensor contiguous first.
    pub fn of_rows(tensor: &Tensor, over: &'a Over) -> Folding<'a> {
        let skew = if tensor.layout.is_contiguous() { tensor.skew() } else { 0 };
        let layout = Layout::contiguous(tensor.shape());
        Folding {
            over,
            walk: Walk::new(&layout, |dim| over.dims.contains(&dim)),
            dtype: tensor.dtype,
            layout,
            skew,
        }
    }

    /// Whether every row starts at a multiple of this many elements.
    pub fn is_aligned(&self, vector: i64) -> bool {
        self.walk.kept.iter().all(|each| each.1 % vector == 0) && self.skew % vector == 0
    }

    /// `x` with three dimensions. The second has each result's elements, in the order of eager's loops.
    fn laid(&self, cx: &mut Lowering, x: NodeId) -> Result<NodeId> {
        let (dims, Layout { shape, strides }) = (&self.walk.dims, &self.layout);
        let mut order: Vec<usize> = (0..shape.len()).filter(|dim| !dims.contains(dim)).collect();
        let step = dims.last().map_or(0, |&dim| strides[dim]);
        let outer = order
            .iter()
            .rposition(|&dim| shape[dim] > 1 && strides[dim] >= step)
            .map_or(0, |n| n + 1);
        let inner: i64 = order[outer..].iter().map(|&dim| shape[dim]).product();
        order.splice(outer..outer, dims.iter().copied());
        let moved = cx.permute(x, order)?;
        cx.reshape(moved, &[self.walk.results() / inner, self.walk.count(), inner])
    }

    /// The parts have a dimension of size 1 for each that is reduced.
    pub fn fold(&self, cx: &mut Lowering, order: Order, x: NodeId) -> Result<Parts> {
        let laid = self.laid(cx, x)?;
        fold(cx, order, laid)?.into_iter().map(|part| cx.reshape(part, &self.over.kept)).collect()
    }

    /// Each result's place along one of the kept loops.
    fn place(&self, cx: &mut Lowering, which: usize) -> Result<NodeId> {
        let shape: Vec<i64> = self.walk.kept.iter().rev().map(|each| each.0).collect();
        let place = cx.coordinate(&shape, shape.len() - 1 - which)?;
        cx.reshape(place, &self.over.kept)
    }

    /// Folds each result in the last of the orders whose number is at most the result's `key`.
    fn fold_by(
        &self,
        cx: &mut Lowering,
        orders: Vec<(i64, Order)>,
        key: impl FnOnce(&mut Lowering) -> Result<NodeId>,
        x: NodeId,
    ) -> Result<Parts> {
        let mut folds = orders
            .into_iter()
            .map(|(least, order)| Ok((least, self.fold(cx, order, x)?)))
            .collect::<Result<Vec<_>>>()?;
        let (_, mut chosen) = folds.remove(0);
        let Some(key) = (!folds.is_empty()).then(|| key(cx)).transpose()? else {
            return Ok(chosen);
        };
        for (least, parts) in folds {
            let applies = cx.onto(Op::Le, least as f64, key)?;
            for (chosen, part) in chosen.iter_mut().zip(parts) {
                *chosen = cx.apply(Op::Select, &[applies, part, *chosen])?;
            }
        }
        Ok(chosen)
    }

    /// Folds each row in the order for how far it starts after a multiple of `vector` elements.
    pub fn fold_by_shift(
        &self,
        cx: &mut Lowering,
        vector: i64,
        order: impl Fn(i64) -> Order,
        x: NodeId,
    ) -> Result<Parts> {
        let apart =
            1 << self.walk.kept.iter().fold(vector, |all, each| all | each.1).trailing_zeros();
        let orders =
            (self.skew % apart..vector).step_by(apart as usize).map(|shift| (shift, order(shift)));
        let shift = |cx: &mut Lowering| {
            let mut start = cx.graph.constant(DType::I32, self.skew as f64, &self.over.kept)?;
            for (which, each) in self.walk.kept.iter().enumerate() {
                let moved = self
                    .place(cx, which)
                    .and_then(|place| cx.with(Op::Mul, place, (each.1 % vector) as f64))?;
                start = cx.apply(Op::Add, &[start, moved])?;
            }
            cx.with(Op::And, start, (vector - 1) as f64)
        };
        self.fold_by(cx, orders.collect(), shift, x)
    }

    /// The reduction that PyTorch's general one gives on a GPU.
    pub fn on_gpu(
        &self,
        cx: &mut Lowering,
        unrolling: Unrolling,
        rules: &Rules,
        x: NodeId,
    ) -> Result<Parts> {
        if self.layout.numel().max(self.layout.span() * self.dtype.size()) > i32::MAX.into() {
            return decline("eager splits a reduction over more than 2 GiB");
        }
        let launch = Launch::new(&self.walk, self.skew, unrolling, cx.dialect.processors);
        let vector = if launch.loads_vectors { unrolling.vector } else { 1 };
        self.fold_by_shift(cx, vector, |shift| launch.order(shift, rules), x)
    }

    /// The total of each thread's share of a whole tensor, along the second of three dimensions.
    pub fn by_threads(
        &self,
        cx: &mut Lowering,
        order: impl Fn(Range<i64>) -> Order,
        x: NodeId,
    ) -> Result<NodeId> {
        let (laid, count) = (self.laid(cx, x)?, self.walk.count());
        let shares = cpu::shares(count, cpu::share(count, GRAIN, cx.dialect.processors.threads));
        let orders: Vec<(i64, Order)> = shares.map(|range| (range.start, order(range))).collect();
        let mut totals = Vec::new();
        for alike in orders.chunk_by(|a, b| a.1 == b.1) {
            let ((start, order), threads) = (&alike[0], alike.len() as i64);
            let elements = cx.slice(laid, 1, *start, threads * order.length, 1)?;
            let elements = cx.reshape(elements, &[threads, order.length, 1])?;
            let each = fold(cx, order.clone(), elements)?[0];
            totals.push(cx.reshape(each, &[1, threads, 1])?);
        }
        if let [only] = totals[..] { Ok(only) } else { cx.concat(totals, 1) }
    }

    /// A sum on a CPU. That of a whole tensor ends with a sum of each thread's total, or else takes
    /// them `in_turn`.
    pub fn sum_on_cpu(
        &self,
        cx: &mut Lowering,
        summing: &Summing,
        in_turn: bool,
        x: NodeId,
    ) -> Result<NodeId> {
        let (walk, threads) = (&self.walk, cx.dialect.processors.threads);
        if walk.results() > 1 && walk.reduced.len() == 1 {
            let orders = cpu::sums(walk, summing, self.dtype.size(), threads);
            return Ok(self.fold_by(cx, orders, |cx| self.place(cx, 0), x)?[0]);
        }
        if walk.results() > 1 || walk.count() <= GRAIN || threads == 1 {
            return Ok(self.fold(cx, cpu::sum(walk, 0..walk.count(), summing), x)?[0]);
        }
        let totals = self.by_threads(cx, |range| cpu::sum(walk, range, summing), x)?;
        if in_turn {
            return self.in_turn(cx, totals);
        }
        // Each thread leaves its total in the tensor's dtype, and an idle one leaves 0.
        let totals = cx.through(totals, self.dtype)?;
        let idle = [1, threads - cx.graph[totals].shape[1], 1];
        let idle = cx.graph.constant(cx.graph[x].dtype, 0.0, &idle)?;
        let all =
            if cx.graph[idle].numel() == 0 { totals } else { cx.concat(vec![totals, idle], 1)? };
        let last = Walk::new(&Layout::contiguous(&[threads]), |_| true);
        let total = fold(cx, cpu::sum(&last, 0..threads, summing), all)?[0];
        cx.reshape(total, &self.over.kept)
    }

    /// The sum of what [`Folding::by_threads`] gives.
    pub fn in_turn(&self, cx: &mut Lowering, totals: NodeId) -> Result<NodeId> {
        let threads = cx.graph[totals].shape[1];
        let sum =
            fold(cx, Totals::elements(threads).fold(0, &rules::add()).order(threads), totals)?;
        cx.reshape(sum[0], &self.over.kept)
    }
}
