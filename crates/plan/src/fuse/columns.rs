//! Column loops: each step reads one column of a tensor that the step before has changed.
//!
//! Their slices move and shrink, so no two steps are alike. Here each step is made to work on whole
//! rows. A column is picked out of its row by a reduction, and an overwrite is a select between the
//! old row and the new part, which is *widened* to a row. Steps then differ only in constants, and
//! can be [rolled](super::roll).

use qfuse_ir::{Graph, Kind, NodeId, Op};
use rustc_hash::{FxHashMap, FxHashSet};

use super::rebuild::Rebuild;

/// A loop has at least this many steps, and rows of at most that many elements.
const LEAST_STEPS: usize = 8;
const LONGEST_ROW: i64 = 1 << 13;
/// How far operands are followed at once, which bounds the stack.
const DEEPEST: usize = 64;

/// A dimension of a part, which lies from `start` in one of `length`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Window {
    dim: usize,
    start: i64,
    length: i64,
}

pub struct Columns<'a> {
    graph: &'a Graph,
    /// What each node is to be taken as.
    kinds: &'a [Kind],
    picked: FxHashSet<NodeId>,
    /// The overwrites that become selects.
    pub masked: FxHashSet<NodeId>,
    widened: FxHashMap<(NodeId, Window), NodeId>,
}

/// How a node is widened.
enum Widening {
    /// It is the same all along the window.
    Broadcast(NodeId),
    /// It is a slice of a node, which has the whole row from this position.
    Row(NodeId, i64),
    /// Its operands are widened, along this dimension of theirs.
    Operands(usize),
}

impl<'a> Columns<'a> {
    pub fn find(graph: &'a Graph, kinds: &'a [Kind]) -> Columns<'a> {
        let mut reads: FxHashMap<_, Vec<(NodeId, NodeId, i64)>> = FxHashMap::default();
        // For each overwrite, the first of those that follow one another along its dimension.
        let (mut firsts, mut lines) =
            (FxHashMap::default(), FxHashMap::<_, Vec<NodeId>>::default());
        let mut depths: Vec<usize> = Vec::new();
        for (id, node) in graph.nodes() {
            let operands = kinds[id.index()].operands().iter();
            depths.push(operands.map(|operand| depths[operand.index()] + 1).max().unwrap_or(0));
            match kinds[id.index()] {
                Kind::Slice { source, dim, start, .. }
                    if node.shape[dim] == 1
                        && graph[source].shape[dim] <= LONGEST_ROW
                        && matches!(
                            graph[source].kind,
                            Kind::Apply(..) | Kind::Overwrite { .. }
                        ) =>
                {
                    reads.entry((&graph[source].shape, dim)).or_default().push((id, source, start))
                }
                Kind::Overwrite { operands: [whole, _], dim, step: 1, .. } => {
                    let first = *firsts.get(&(whole, dim)).unwrap_or(&id);
                    firsts.insert((id, dim), first);
                    lines.entry((first, dim)).or_default().push(id);
                }
                _ => {}
            }
        }
        reads.retain(|_, reads| {
            let moves_on = |pair: &&[(NodeId, NodeId, i64)]| {
                depths[pair[1].1.index()] > depths[pair[0].0.index()] && pair[1].2 != pair[0].2
            };
            reads.windows(2).filter(moves_on).count() + 1 >= LEAST_STEPS
        });
        let (picked, masked, widened) = Default::default();
        let mut columns = Columns { graph, kinds, picked, masked, widened };
        for ((first, dim), line) in lines {
            let is_walked = reads.keys().any(|(shape, own)| shape[*own] == graph[first].shape[dim]);
            let (mut widens, mut written) = (true, 0);
            for &id in line.iter().filter(|_| is_walked) {
                let (part, window) = columns.part_of(id);
                widens &= columns.can_widen(part, window, 0, &mut FxHashSet::default());
                written += graph[part].shape[dim];
            }
            if widens && line.len() >= LEAST_STEPS && 4 * written >= graph[first].shape[dim] {
                columns.masked.extend(line);
            }
        }
        let is_whole = |source: &NodeId| {
            matches!(graph[*source].kind, Kind::Apply(..)) || columns.masked.contains(source)
        };
        columns.picked = reads
            .into_values()
            .flatten()
            .filter(|read| is_whole(&read.1))
            .map(|read| read.0)
            .collect();
        columns
    }

    pub fn is_empty(&self) -> bool {
        self.picked.is_empty() && self.masked.is_empty()
    }

    pub fn has(&self, id: NodeId) -> bool {
        self.picked.contains(&id) || self.masked.contains(&id)
    }

    fn part_of(&self, id: NodeId) -> (NodeId, Window) {
        let Kind::Overwrite { operands: [_, part], dim, start, .. } = self.graph[id].kind else {
            unreachable!("only an overwrite has a part")
        };
        (part, Window { dim, start, length: self.graph[id].shape[dim] })
    }

    fn widening(&self, id: NodeId, Window { dim, start, length }: Window) -> Option<Widening> {
        let (shape, kind) = (&self.graph[id].shape, &self.kinds[id.index()]);
        let from = kind.operands().first().map_or(&[][..], |&source| &self.graph[source].shape);
        Some(match *kind {
            _ if shape[dim] <= 1 => Widening::Broadcast(id),
            _ if shape[dim] == length => Widening::Row(id, 0),
            Kind::Expand(source) if from[dim] == 1 => Widening::Broadcast(source),
            Kind::Slice { source, dim: own, start: first, step } if own == dim => {
                let fits = step == 1 && (0..=from[dim] - length).contains(&(first - start));
                fits.then_some(Widening::Row(source, first - start))?
            }
            Kind::Const(_) | Kind::Apply(..) | Kind::Expand(_) | Kind::Slice { .. } => {
                Widening::Operands(dim)
            }
            Kind::Permute(_, ref order) => Widening::Operands(order[dim]),
            Kind::Reshape(_) => {
                let before = |shape: &[i64], dim: usize| shape[..dim].iter().product::<i64>();
                let is_same = |&own: &usize| {
                    (from[own], before(from, own)) == (shape[dim], before(shape, dim))
                };
                Widening::Operands((0..from.len()).find(is_same)?)
            }
            _ => return None,
        })
    }

    fn can_widen(
        &self,
        id: NodeId,
        window: Window,
        depth: usize,
        seen: &mut FxHashSet<(NodeId, usize)>,
    ) -> bool {
        match self.widening(id, window).filter(|_| depth < DEEPEST) {
            Some(Widening::Operands(dim)) if seen.insert((id, window.dim)) => {
                let mut operands = self.kinds[id.index()].operands().iter();
                operands
                    .all(|&each| self.can_widen(each, Window { dim, ..window }, depth + 1, seen))
            }
            other => other.is_some(),
        }
    }

    /// A node that is a whole row long, and has the old one's elements in the window.
    fn widen(&mut self, graphs: &mut Rebuild, id: NodeId, window: Window) -> Option<NodeId> {
        if let Some(&known) = self.widened.get(&(id, window)) {
            return Some(known);
        }
        let (node, kind) = (&self.graph[id], &self.kinds[id.index()]);
        let mut shape = node.shape.clone();
        shape[window.dim] = window.length;
        let wide = match self.widening(id, window)? {
            Widening::Broadcast(source) => {
                graphs.like(Kind::Expand(graphs.images[source.index()]?), shape)
            }
            Widening::Row(source, first) => {
                graphs.slice(graphs.images[source.index()]?, window.dim, [first, window.length, 1])
            }
            Widening::Operands(dim) => {
                let operands = kind
                    .operands()
                    .iter()
                    .map(|&each| self.widen(graphs, each, Window { dim, ..window }));
                let kind = kind.with_operands(&operands.collect::<Option<Vec<_>>>()?);
                graphs.new.set_origin(node.origin);
                graphs.add(kind, node.dtype, shape)
            }
        };
        self.widened.insert((id, window), wide?);
        wide
    }

    /// The image of a node that this [has](Columns::has).
    pub fn spell(&mut self, graphs: &mut Rebuild, id: NodeId) -> Option<NodeId> {
        let (node, kind) = (&self.graph[id], &self.kinds[id.index()]);
        let whole = graphs.images[kind.operands()[0].index()]?;
        let shape = graphs.new[whole].shape.clone();
        if let Kind::Slice { dim, start, .. } = *kind {
            let (is_here, bits) =
                (graphs.position_is(Op::Eq, start, &shape, dim)?, graphs.raw(whole, true)?);
            let zero = graphs.add(Kind::Const(0), graphs.new[bits].dtype, shape)?;
            let alone = graphs.apply(Op::Select, &[is_here, bits, zero])?;
            let picked = graphs.like(Kind::Reduce(Op::MaxU, alone), node.shape.clone())?;
            return graphs.unraw(picked, node.dtype);
        }
        let (part, window @ Window { dim, start, length }) = self.part_of(id);
        let end = start + self.graph[part].shape[dim];
        if start == end {
            return Some(whole);
        }
        let wide = self.widen(graphs, part, window)?;
        graphs.new.set_origin(node.origin);
        let is_inside = match (start, end) {
            _ if end == start + 1 => graphs.position_is(Op::Eq, start, &shape, dim)?,
            _ if end == length => graphs.position_is(Op::Le, start, &shape, dim)?,
            _ => {
                let is_past = graphs.position_is(Op::Le, end, &shape, dim)?;
                let tests = [
                    graphs.position_is(Op::Le, start, &shape, dim)?,
                    graphs.apply(Op::Not, &[is_past])?,
                ];
                graphs.apply(Op::And, &tests)?
            }
        };
        graphs.select(is_inside, wide, whole)
    }
}
