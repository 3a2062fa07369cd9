//! Finds where a graph does the same work again and again, as a traced Python loop does.

use std::cmp::Reverse;

use qfuse_ir::{Graph, Kind, NodeId};
use rustc_hash::FxHashMap;

/// Fewer steps are as well left as they are.
pub const LEAST_STEPS: usize = 4;
/// Steps with no reduction are quicker in a row, so they count only if they are long and many.
const LONG_STEP: usize = 8;
const MANY_STEPS: usize = 8;
const MANY_NODES: usize = 512;
/// How many later nodes like it are tried as a node's twin in the next step.
const TWINS: usize = 8;

/// Steps of `period` nodes each, which are alike one by one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Repeat {
    /// The place of the first node in [`Work::nodes`].
    pub start: usize,
    pub period: usize,
    pub steps: usize,
}

impl Repeat {
    pub fn end(self) -> usize {
        self.start + self.period * self.steps
    }
}

/// The nodes that compute. Views and constants are left out, since they may be made anywhere.
pub struct Work {
    pub nodes: Vec<NodeId>,
    /// For each node of the graph, its place among them.
    pub places: Vec<Option<usize>>,
}

impl Work {
    pub fn of(graph: &Graph) -> Work {
        let (mut nodes, mut places) = (Vec::new(), Vec::new());
        for (id, node) in graph.nodes() {
            let computes = node.kind.operands().len() > 1
                || matches!(node.kind, Kind::Apply(..) | Kind::Reduce(..) | Kind::Fold(..));
            places.push(computes.then_some(nodes.len()));
            nodes.extend(computes.then_some(id));
        }
        Work { nodes, places }
    }

    /// The repeats among the nodes that are `free`, those that cover most first.
    pub fn repeats(&self, graph: &Graph, free: impl Fn(NodeId) -> bool) -> Vec<Repeat> {
        let likes = self.likes(graph, free);
        let mut twins: FxHashMap<usize, Vec<usize>> = FxHashMap::default();
        // For each period, where the last stretch that has it ended.
        let mut ends: FxHashMap<usize, usize> = FxHashMap::default();
        let mut stretches = Vec::new();
        for (place, &like) in likes.iter().enumerate() {
            let earlier = twins.entry(like).or_default();
            for &start in earlier.iter().rev().take(TWINS) {
                let period = place - start;
                let end = ends.entry(period).or_default();
                if place >= *end {
                    let pairs = likes[start..].iter().zip(&likes[place..]);
                    *end = place + pairs.take_while(|(a, b)| a == b).count();
                    let pairs = likes[..start].iter().rev().zip(likes[..place].iter().rev());
                    stretches.push((
                        start - pairs.take_while(|(a, b)| a == b).count(),
                        *end,
                        period,
                    ));
                }
            }
            earlier.push(place);
        }
        stretches.retain(|&(start, end, period)| {
            let reduces =
                |id: &NodeId| matches!(graph[*id].kind, Kind::Reduce(..) | Kind::Fold(..));
            end - start >= LEAST_STEPS * period
                && (self.nodes[start..start + period].iter().any(reduces)
                    || (period >= LONG_STEP
                        && end - start >= MANY_NODES.max(MANY_STEPS * period).min(4 * MANY_NODES)))
        });
        stretches.sort_by_key(|&(start, end, period)| (Reverse(end - start), period));
        stretches
            .into_iter()
            .map(|(start, end, period)| self.steps(graph, start, end, period))
            .collect()
    }

    /// A number for each node, which is the same for those that are alike but for their operands.
    fn likes(&self, graph: &Graph, free: impl Fn(NodeId) -> bool) -> Vec<usize> {
        let mut known = FxHashMap::default();
        let like = |(place, &id): (usize, &NodeId)| {
            let node = &graph[id];
            let kind = node.kind.with_operands(&vec![self.nodes[0]; node.kind.operands().len()]);
            if free(id) {
                *known.entry((kind, node.dtype, &node.shape)).or_insert(place)
            } else {
                place
            }
        };
        self.nodes.iter().enumerate().map(like).collect()
    }

    /// Cuts a stretch into steps, where the fewest elements pass from one step to the next.
    fn steps(&self, graph: &Graph, start: usize, end: usize, period: usize) -> Repeat {
        let mut last_use = vec![0; period];
        let second = start + period;
        for place in second..second + 2 * period {
            for &operand in graph[self.nodes[place]].kind.operands() {
                if let Some(last) = self
                    .beneath_views(graph, operand)
                    .and_then(|n| last_use.get_mut(n.checked_sub(second)?))
                {
                    *last = place - second;
                }
            }
        }
        // A value that is used after a step's end passes the first cuts of the next.
        let mut passing = vec![0i64; period];
        for (place, &last) in last_use.iter().enumerate() {
            let size = graph[self.nodes[second + place]].numel();
            (place + 1..=last)
                .for_each(|cut| passing[cut % period] = passing[cut % period].saturating_add(size));
        }
        let cut = (0..period).min_by_key(|&cut| passing[cut]).unwrap_or(0);
        Repeat { start: start + cut, period, steps: (end - start - cut) / period }
    }

    /// The place of the node that this one is a view of, or its own.
    pub fn beneath_views(&self, graph: &Graph, mut id: NodeId) -> Option<usize> {
        while self.places[id.index()].is_none() {
            id = *graph[id].kind.operands().first()?;
        }
        self.places[id.index()]
    }
}
