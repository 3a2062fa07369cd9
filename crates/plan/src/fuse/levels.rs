//! Takes the first levels out of a fold that is too long for a tile. Each pass becomes a short fold.

use std::sync::Arc;

use qfuse_ir::fold::{Order, Pass, Run, results};
use qfuse_ir::{DType, Graph, Kind, Node, NodeId, Op};
use rustc_hash::FxHashMap;

use super::Limits;
use super::rebuild::Rebuild;

/// A node for each part of an array's elements.
type Parts = Vec<NodeId>;

/// The graph with no fold over the limits, if it had one.
pub fn shorten_folds(graph: &Graph, limits: &Limits) -> Option<Graph> {
    let has_long = graph.nodes().any(|(_, node)| is_long(node, limits));
    has_long.then(|| shortened(graph, limits).expect("a fold's levels are well typed"))
}

fn is_long(node: &Node, limits: &Limits) -> bool {
    matches!(&node.kind, Kind::Fold(order, operands, _) if !is_short(order, operands.len(), node, limits))
}

fn shortened(graph: &Graph, limits: &Limits) -> Option<Graph> {
    let mut splitter = Splitter { graphs: Rebuild::new(graph)?, limits };
    let mut done: FxHashMap<(&Order, Parts), Parts> = FxHashMap::default();
    for (id, node) in graph.nodes().filter(|(_, node)| !matches!(node.kind, Kind::Input(_))) {
        let operands: Parts = splitter.graphs.images_of(&node.kind)?;
        splitter.graphs.images[id.index()] = match &node.kind {
            Kind::Fold(order, _, part) if is_long(node, limits) => {
                splitter.graphs.new.set_origin(node.origin);
                let key = (&**order, operands);
                if !done.contains_key(&key) {
                    let parts = splitter.fold(Order::clone(order), key.1.clone())?;
                    done.insert(key.clone(), parts);
                }
                splitter.part(&done[&key], *part)
            }
            _ => splitter.graphs.copy(id, &operands),
        };
    }
    splitter.graphs.finish()
}

/// Whether a fold of nodes like this one fits a tile, with a line of its columns if it can be shorter.
fn is_short(order: &Order, operands: usize, like: &Node, limits: &Limits) -> bool {
    let is_one_pass = matches!(&order.levels[..], [level] if results(level) == 1);
    let line = if is_one_pass { 1 } else { like.shape[like.shape.len() - 1].min(limits.line) };
    order.length * line.max(1) <= limits.tile
        && order.footprint(operands) * like.dtype.size() <= limits.folded_bytes
}

/// The most turns of a run that one kernel takes.
fn longest_stretch(dtype: DType, limits: &Limits) -> i64 {
    limits.tile.min(limits.folded_bytes / (2 * dtype.size())) - 1
}

/// Whether a node is the total of such a stretch, which leaves a kernel no room for the next.
pub fn fills_a_kernel(node: &Node, limits: &Limits) -> bool {
    let is_longest = |run: &Run| run.turns == longest_stretch(node.dtype, limits);
    matches!(&node.kind, Kind::Fold(order, ..) if order.levels[0][0].runs.iter().any(is_longest))
}

struct Splitter<'a> {
    graphs: Rebuild<'a>,
    limits: &'a Limits,
}

impl Splitter<'_> {
    fn shape(&self, parts: &Parts) -> Vec<i64> {
        self.graphs.new[parts[0]].shape.clone()
    }

    fn part(&mut self, parts: &Parts, part: usize) -> Option<NodeId> {
        let (dtype, shape) = (self.graphs.new[parts[0]].dtype, self.shape(parts));
        parts.get(part).copied().or_else(|| self.graphs.add(Kind::Const(0), dtype, shape))
    }

    fn each(
        &mut self,
        parts: &Parts,
        kind: impl Fn(NodeId) -> Kind,
        shape: &[i64],
    ) -> Option<Parts> {
        parts.iter().map(|&part| self.graphs.like(kind(part), shape.to_vec())).collect()
    }

    /// Arrays one after another.
    fn concat(&mut self, arrays: &[Parts]) -> Option<Parts> {
        if let [only] = arrays {
            return Some(only.clone());
        }
        let mut shape = self.shape(&arrays[0]);
        let dim = shape.len() - 2;
        shape[dim] = arrays.iter().map(|array| self.shape(array)[dim]).sum();
        let joined = |part| {
            let pieces =
                arrays.iter().map(|array| self.part(array, part)).collect::<Option<_>>()?;
            self.graphs.like(Kind::Concat(pieces, dim), shape.clone())
        };
        (0..arrays.iter().map(Vec::len).max()?).map(joined).collect()
    }

    fn fold(&mut self, mut order: Order, mut array: Parts) -> Option<Parts> {
        while !order.levels.is_empty() {
            if is_short(&order, array.len(), &self.graphs.new[array[0]], self.limits) {
                return self.whole(order, array);
            }
            let level = order.levels.remove(0);
            let made: Vec<Parts> =
                level.iter().map(|pass| self.pass(pass, &array)).collect::<Option<_>>()?;
            (array, order.length) = (self.concat(&made)?, results(&level));
        }
        Some(array)
    }

    fn whole(&mut self, order: Order, array: Parts) -> Option<Parts> {
        let mut shape = self.shape(&array);
        let (dim, order) = (shape.len() - 2, Arc::new(order));
        shape[dim] = 1;
        let array: Parts = array.into_iter().take(order.parts()).collect();
        let part = |n| self.graphs.like(Kind::Fold(order.clone(), array.clone(), n), shape.clone());
        (0..order.parts()).map(part).collect()
    }

    /// The results of a pass. More turns than fit a tile are taken in stretches, one after another.
    fn pass(&mut self, pass: &Pass, array: &Parts) -> Option<Parts> {
        let most = longest_stretch(self.graphs.new[array[0]].dtype, self.limits);
        let slower = pass.runs[0].strides.iter().take_while(|&&stride| stride > pass.runs[0].step);
        let outer = slower.count();
        let (mut taken, mut runs) = (Vec::<Parts>::new(), Vec::<Run>::new());
        for run in &pass.runs {
            for first in (0..run.turns).step_by(most as usize) {
                let turns = most.min(run.turns - first);
                let stretch = Run { start: run.start + first * run.step, turns, ..run.clone() };
                let mut read = stretch.clone();
                let mut before = None;
                if runs.iter().map(|run| run.turns).sum::<i64>() + turns > most + 1 {
                    let weight = runs.iter().map(|run| run.turns * run.weight).sum();
                    let mut rule = qfuse_ir::Rule::clone(&run.rule);
                    rule.starts_from_zero = false;
                    let total =
                        Run { start: 0, turns: 1, weight, rule: rule.into(), ..runs[0].clone() };
                    taken = vec![self.in_turn(std::mem::replace(&mut runs, vec![total]), &taken)?];
                    // The total takes the place of the element before, which spares joining them.
                    if first > 0 {
                        (read.start, read.turns) = (read.start - run.step, turns + 1);
                        before = taken.pop();
                    }
                }
                let elements = self.stretch(&pass.shape, outer, &read, array)?;
                taken.push(match before {
                    Some(total) => self.with_first(&elements, &total)?,
                    None => elements,
                });
                let start = runs.iter().map(|run| run.turns).sum();
                runs.push(Run { start, strides: Vec::new(), step: 1, ..stretch });
            }
        }
        let totals = self.in_turn(runs, &taken)?;
        let mut shape = self.shape(array);
        let dim = shape.len() - 2;
        shape[dim] = pass.results();
        self.each(&totals, Kind::Reshape, &shape)
    }

    /// An array with another first element.
    fn with_first(&mut self, array: &Parts, first: &Parts) -> Option<Parts> {
        let shape = self.shape(array);
        let (dim, graphs) = (shape.len() - 2, &mut self.graphs);
        let mut along = vec![1; shape.len()];
        along[dim] = shape[dim];
        let place = graphs.add(Kind::Iota, DType::I32, vec![shape[dim]])?;
        let place = graphs.like(Kind::Reshape(place), along)?;
        let place = graphs.like(Kind::Expand(place), shape.clone())?;
        let zero = graphs.add(Kind::Const(0), DType::I32, shape.clone())?;
        let is_first =
            graphs.add(Kind::Apply(Op::Eq, vec![place, zero]), DType::Bool, shape.clone())?;
        let chosen = |(part, &first): (usize, &NodeId)| {
            let first = self.graphs.like(Kind::Expand(first), shape.clone())?;
            let arms = vec![is_first, first, self.part(array, part)?];
            self.graphs.add(
                Kind::Apply(Op::Select, arms),
                self.graphs.new[first].dtype,
                shape.clone(),
            )
        };
        first.iter().enumerate().map(chosen).collect()
    }

    fn in_turn(&mut self, runs: Vec<Run>, taken: &[Parts]) -> Option<Parts> {
        let (array, pass) = (self.concat(taken)?, Pass { shape: Vec::new(), runs });
        let length = pass.turns().count() as i64;
        if pass.turns().all(|turn| turn.is_copy()) {
            return Some(array);
        }
        self.whole(Order { length, levels: vec![vec![pass]] }, array)
    }

    /// A run's elements, with its turns after the `outer` first dimensions of the results.
    fn stretch(
        &mut self,
        results: &[i64],
        outer: usize,
        run: &Run,
        array: &Parts,
    ) -> Option<Parts> {
        let shape = self.shape(array);
        let (before, [_, columns]) = shape.split_last_chunk()?;
        let (slow, fast) = results.split_at(outer);
        let (dim, start, mut strides) = (before.len(), run.start, run.strides.clone());
        strides.insert(outer, run.step);
        let kind = |source| Kind::Strided { source, dim, start, strides: strides.clone() };
        let strided =
            self.each(array, kind, &[before, slow, &[run.turns], fast, &[*columns]].concat())?;
        let columns = fast.iter().product::<i64>() * columns;
        self.each(&strided, Kind::Reshape, &[before, slow, &[run.turns, columns]].concat())
    }
}
