//! Builds an [`Order`] from steps on arrays, as a kernel's source would describe it.

use std::cmp::Reverse;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use qfuse_ir::fold::{Order, Pass, Run, results};
use qfuse_ir::{Layout, Rule};

use super::div_up;

/// An array of a reduction's elements or partial totals. It may have holes, which are skipped.
#[derive(Clone)]
pub struct Totals {
    shape: Vec<i64>,
    blocks: Vec<Block>,
}

/// A box of totals that stand for equally many elements, and lie evenly among a step's results.
#[derive(Clone)]
struct Block {
    ranges: Vec<Range<i64>>,
    strides: Vec<i64>,
    start: i64,
    weight: i64,
    /// The elements themselves have none.
    source: Option<Rc<Step>>,
}

/// Passes whose results lie one after another. The first dimension of a run's block is its turns.
struct Step {
    depth: usize,
    passes: Vec<Vec<(Block, Arc<Rule>)>>,
}

impl Block {
    fn sizes(&self) -> Vec<i64> {
        self.ranges.iter().map(|range| range.end - range.start).collect()
    }

    fn depth(&self) -> usize {
        self.source.as_ref().map_or(0, |step| step.depth)
    }

    fn clipped(mut self, dim: usize, to: &Range<i64>) -> Option<Block> {
        let own = self.ranges[dim].clone();
        self.ranges[dim] = own.start.max(to.start)..own.end.min(to.end);
        self.start += (self.ranges[dim].start - own.start) * self.strides[dim];
        (!self.ranges[dim].is_empty()).then_some(self)
    }

    /// Takes in a block that carries on from this one along some dimension.
    fn absorb(&mut self, next: &Block) -> bool {
        let mut apart = (0..self.ranges.len()).filter(|&d| self.ranges[d] != next.ranges[d]);
        let (Some(dim), None) = (apart.next(), apart.next()) else { return false };
        let (sizes, theirs) = (self.sizes(), next.sizes());
        let stride = if sizes[dim] == 1 { next.start - self.start } else { self.strides[dim] };
        let steps_alike = |d: usize| {
            theirs[d] == 1 || next.strides[d] == if d == dim { stride } else { self.strides[d] }
        };
        let carries_on = self.source.as_ref().map(Rc::as_ptr)
            == next.source.as_ref().map(Rc::as_ptr)
            && (self.weight, self.ranges[dim].end) == (next.weight, next.ranges[dim].start)
            && stride > 0
            && next.start == self.start + sizes[dim] * stride
            && (0..sizes.len()).all(steps_alike);
        if carries_on {
            (self.ranges[dim].end, self.strides[dim]) = (next.ranges[dim].end, stride);
        }
        carries_on
    }
}

impl Totals {
    /// A reduction's elements, as a vector.
    pub fn elements(count: i64) -> Totals {
        let ranges = Vec::from_iter(Some(0..count));
        let whole = Block { ranges, strides: vec![1], start: 0, weight: 1, source: None };
        Totals { shape: vec![count], blocks: vec![whole] }
    }

    pub fn size(&self, dim: usize) -> i64 {
        self.shape[dim]
    }

    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    /// The range may reach outside, where there are holes.
    pub fn slice(&self, dim: usize, range: Range<i64>) -> Totals {
        let clipped = self.blocks.iter().filter_map(|block| block.clone().clipped(dim, &range));
        let mut sliced = Totals { shape: self.shape.clone(), blocks: clipped.collect() };
        sliced.shape[dim] = range.end - range.start;
        for own in sliced.blocks.iter_mut().map(|block| &mut block.ranges[dim]) {
            *own = own.start - range.start..own.end - range.start;
        }
        sliced
    }

    /// The first `count` along the first dimension, and the rest.
    pub fn cut(&self, count: i64) -> (Totals, Totals) {
        (self.slice(0, 0..count), self.slice(0, count..self.size(0)))
    }

    /// The whole multiples of `count` along the first dimension, and the rest.
    pub fn whole(&self, count: i64) -> (Totals, Totals) {
        self.cut(self.size(0) / count * count)
    }

    /// Makes two dimensions of one. The second has the size `inner`.
    pub fn split(&self, dim: usize, inner: i64) -> Totals {
        let mut split = Totals { shape: self.shape.clone(), blocks: Vec::new() };
        split.shape.splice(dim..=dim, [div_up(self.shape[dim], inner), inner]);
        for block in &self.blocks {
            let Range { start, end } = block.ranges[dim];
            let first = (div_up(start, inner) * inner).min(end);
            let last = (end / inner * inner).max(first);
            for range in [start..first, first..last, last..end] {
                let Some(mut part) = block.clone().clipped(dim, &range) else { continue };
                let along = range.start % inner..(range.end - 1) % inner + 1;
                part.ranges
                    .splice(dim..=dim, [range.start / inner..div_up(range.end, inner), along]);
                part.strides.insert(dim, block.strides[dim] * inner);
                split.blocks.push(part);
            }
        }
        split
    }

    /// Adds a dimension of size 1.
    pub fn with_dim(mut self, dim: usize) -> Totals {
        self.shape.insert(dim, 1);
        for block in &mut self.blocks {
            block.ranges.insert(dim, 0..1);
            block.strides.insert(dim, 1);
        }
        self
    }

    /// Makes a dimension the first.
    pub fn first(&self, dim: usize) -> Totals {
        let mut moved = self.clone();
        moved.shape[..=dim].rotate_right(1);
        for block in &mut moved.blocks {
            block.ranges[..=dim].rotate_right(1);
            block.strides[..=dim].rotate_right(1);
        }
        moved
    }

    /// At least one array, joined along the first dimension.
    pub fn concat(parts: impl IntoIterator<Item = Totals>) -> Totals {
        let mut all = Totals { shape: Vec::new(), blocks: Vec::new() };
        for part in parts {
            all.shape.resize(part.shape.len(), 0);
            let part = part.slice(0, -all.shape[0]..part.shape[0]);
            all.shape.iter_mut().zip(part.shape).for_each(|(size, own)| *size = own.max(*size));
            all.blocks.extend(part.blocks);
        }
        all
    }

    /// Takes in a dimension in turn.
    pub fn fold(&self, dim: usize, rule: &Arc<Rule>) -> Totals {
        Totals::chain(&[(self.first(dim), rule)], None)
    }

    /// Joins the second half of a dimension to the first, until one is left. Its size is a power of
    /// two. A total that meets a hole goes through `alone`, if that isn't the same as skipping it.
    pub fn halve(&self, dim: usize, rule: &Arc<Rule>, alone: Option<&Arc<Rule>>) -> Totals {
        let mut totals = self.clone();
        while totals.size(dim) > 1 {
            let halves = totals.split(dim, totals.size(dim) / 2);
            totals = Totals::chain(&[(halves.first(dim), rule)], alone);
        }
        totals.fold(dim, rule)
    }

    /// Takes in the first dimension of each array in turn, by a rule of its own.
    pub fn chain(parts: &[(Totals, &Arc<Rule>)], alone: Option<&Arc<Rule>>) -> Totals {
        let mut runs: Vec<(Block, Arc<Rule>)> = Vec::new();
        let mut shape = parts[0].0.shape.clone();
        for (part, rule) in parts {
            let mut blocks = merged(part.blocks.clone());
            blocks.sort_by_key(|block| block.ranges[0].start);
            runs.extend(blocks.into_iter().map(|block| (block, Arc::clone(rule))));
            shape.iter_mut().zip(&part.shape).for_each(|(size, &own)| *size = own.max(*size));
        }
        let mut passes = vec![runs.clone()];
        for dim in 1..shape.len() {
            let mut cuts: Vec<i64> = runs
                .iter()
                .flat_map(|run| [run.0.ranges[dim].start, run.0.ranges[dim].end])
                .collect();
            cuts.sort_unstable();
            cuts.dedup();
            let within = |pass: &[(Block, Arc<Rule>)], cut: &[i64]| {
                let clipped = |run: &(Block, Arc<Rule>)| {
                    Some((run.0.clone().clipped(dim, &(cut[0]..cut[1]))?, run.1.clone()))
                };
                pass.iter().filter_map(clipped).collect()
            };
            passes = passes
                .iter()
                .flat_map(|pass| cuts.windows(2).map(move |cut| within(pass, cut)))
                .collect();
        }
        passes.retain(|pass| !pass.is_empty());
        for pass in &mut passes {
            pass.dedup_by(|next, run| run.1 == next.1 && run.0.absorb(&next.0));
        }
        let is_lone =
            |pass: &[(Block, Arc<Rule>)]| matches!(pass, [(only, _)] if only.sizes()[0] == 1);
        for pass in passes.iter_mut().filter(|pass| is_lone(pass)) {
            pass[0].1 = alone.unwrap_or(&pass[0].1).clone();
        }
        let blocks = match passes.iter().all(|pass| is_lone(pass) && !pass[0].1.starts_from_zero) {
            true => passes.into_iter().flatten().map(|(block, _)| without_turns(block)).collect(),
            false => results_of(passes),
        };
        Totals { shape: shape[1..].to_vec(), blocks: merged(blocks) }
    }

    /// The order that gives this one total from `length` elements.
    pub fn order(&self, length: i64) -> Order {
        let mut levels = Levels::default();
        levels.lift(&self.blocks[0], self.blocks[0].depth().max(1));
        Order { length, levels: levels.passes }
    }
}

fn without_turns(mut block: Block) -> Block {
    block.ranges.remove(0);
    block.strides.remove(0);
    block
}

fn merged(blocks: Vec<Block>) -> Vec<Block> {
    let mut kept: Vec<Block> = Vec::new();
    for block in blocks {
        if !kept.iter_mut().any(|earlier| earlier.absorb(&block)) {
            kept.push(block);
        }
    }
    kept
}

/// A block's dimensions from some one on, slowest first. What a pass makes lies as what it reads.
fn by_stride(block: &Block, from: usize) -> Vec<usize> {
    let mut dims: Vec<usize> = (from..block.strides.len()).collect();
    dims.sort_by_key(|&dim| Reverse(block.strides[dim]));
    dims
}

fn results_of(passes: Vec<Vec<(Block, Arc<Rule>)>>) -> Vec<Block> {
    let depth = 1 + passes.iter().flatten().map(|run| run.0.depth()).max().unwrap_or(0);
    let (step, mut done) = (Rc::new(Step { depth, passes }), 0);
    let block = |pass: &Vec<(Block, Arc<Rule>)>| {
        let (first, counts) = (&pass[0].0, pass.iter().any(|run| run.1.counts()));
        let mut sizes = first.sizes();
        sizes[0] = 1;
        let layout = Layout::dense(&sizes, by_stride(first, 1).into_iter().rev());
        let weight =
            if counts { pass.iter().map(|run| run.0.sizes()[0] * run.0.weight).sum() } else { 1 };
        let (start, ranges, source) = (done, first.ranges.clone(), Some(step.clone()));
        done += layout.numel();
        without_turns(Block { ranges, strides: layout.strides, start, weight, source })
    };
    step.passes.iter().map(block).collect()
}

/// The levels of an order so far, and where each step's results start in theirs.
#[derive(Default)]
struct Levels {
    passes: Vec<Vec<Pass>>,
    placed: Vec<(Rc<Step>, i64)>,
}

impl Levels {
    /// Adds a pass over some of the dimensions of its runs' strides, and says where its results start.
    fn push(&mut self, depth: usize, sizes: &[i64], dims: &[usize], runs: &[Run]) -> i64 {
        let bare = runs.iter().map(|run| Run { strides: Vec::new(), ..run.clone() });
        let mut pass = Pass { shape: Vec::new(), runs: bare.collect() };
        for &dim in dims.iter().filter(|&&dim| sizes[dim] > 1) {
            let mut pairs = pass.runs.iter().zip(runs);
            let joins = pairs
                .all(|(made, run)| made.strides.last() == Some(&(run.strides[dim] * sizes[dim])));
            let outer = pass.shape.pop_if(|_| joins).unwrap_or(1);
            pass.shape.push(outer * sizes[dim]);
            for (made, run) in pass.runs.iter_mut().zip(runs) {
                made.strides.pop_if(|_| joins);
                made.strides.push(run.strides[dim]);
            }
        }
        self.passes.resize(self.passes.len().max(depth), Vec::new());
        let start = results(&self.passes[depth - 1]);
        self.passes[depth - 1].push(pass);
        start
    }

    fn place(&mut self, step: &Rc<Step>) -> i64 {
        if let Some(known) = self.placed.iter().find(|entry| Rc::ptr_eq(&entry.0, step)) {
            return known.1;
        }
        let mut starts = Vec::new();
        for pass in &step.passes {
            let run = |(block, rule): &(Block, Arc<Rule>)| {
                let (lifted, turns) = (self.lift(block, step.depth - 1), block.sizes()[0]);
                Run {
                    turns,
                    step: if turns > 1 { lifted.strides[0] } else { 1 },
                    rule: rule.clone(),
                    ..lifted
                }
            };
            let runs: Vec<Run> = pass.iter().map(run).collect();
            starts.push(self.push(
                step.depth,
                &pass[0].0.sizes(),
                &by_stride(&pass[0].0, 1),
                &runs,
            ));
        }
        self.placed.push((step.clone(), starts[0]));
        starts[0]
    }

    /// The run that copies a block from the array at some depth, to which it is copied first.
    fn lift(&mut self, block: &Block, depth: usize) -> Run {
        let start = block.start + block.source.as_ref().map_or(0, |step| self.place(step));
        let (strides, weight, rule) = (block.strides.clone(), block.weight, Arc::new(Rule::sum()));
        let mut run = Run { start, strides, turns: 1, step: 1, weight, rule };
        let (sizes, dims) = (block.sizes(), by_stride(block, 0));
        for depth in block.depth() + 1..=depth {
            run.start = self.push(depth, &sizes, &dims, std::slice::from_ref(&run));
            run.strides = Layout::dense(&sizes, dims.iter().rev().copied()).strides;
        }
        run
    }
}
