//! Rolls repeated steps into a loop, so that neither the code nor the time to make it grows with them.
//!
//! The twins of a node, one for each step, become one node with a first dimension of steps.
//! Constants that differ become a table, and what a step takes from the one before is carried.

use qfuse_ir::{Graph, Kind, NodeId, Origin};
use rustc_hash::{FxHashMap, FxHashSet};

use super::rebuild::Rebuild;
use super::repeats::{LEAST_STEPS, Repeat, Work};
use crate::{Rewrite, Switches};

/// How many repeats of a graph are tried before one is rolled.
const TRIED: usize = 32;
/// How far operands are followed at once, which bounds the stack.
const DEEPEST: usize = 200;

/// A graph whose repeated steps are loops. A loop is known by the origin of its first node, so
/// steps that start at a loop's origin stay as they are.
pub struct Rolled {
    pub graph: Graph,
    /// For each node, the loop whose steps are its first dimension. Such a node mustn't be given
    /// memory, which would hold every step at once.
    pub loops: Vec<Option<Origin>>,
    /// For the origin of each such node, those of its twins.
    pub twins: FxHashMap<Origin, Vec<Origin>>,
}

/// Rolls all the loops that it can, apart from those that are `refused`.
pub fn roll(graph: &Graph, refused: &[Origin], switches: Switches) -> Rolled {
    let loops = vec![None; graph.nodes().len()];
    let mut rolled = Rolled { graph: graph.clone(), loops, twins: FxHashMap::default() };
    while switches.is_on(Rewrite::RollLoops)
        && let Some(better) = roll_one(&rolled, refused)
    {
        rolled = better;
    }
    rolled
}

fn roll_one(rolled: &Rolled, refused: &[Origin]) -> Option<Rolled> {
    let (graph, work) = (&rolled.graph, Work::of(&rolled.graph));
    let free =
        |id: NodeId| rolled.loops[id.index()].is_none() && !matches!(graph[id].kind, Kind::Last(_));
    let name = |repeat: &Repeat| graph[work.nodes[repeat.start]].origin;
    let is_refused = |repeat: &Repeat| {
        work.nodes[repeat.start..repeat.end()].iter().any(|&id| refused.contains(&graph[id].origin))
    };
    let repeats = work.repeats(graph, free).into_iter().filter(|repeat| !is_refused(repeat));
    // The first or the last step may look like the others, and yet have other operands or users.
    let trimmed = repeats.take(TRIED).flat_map(|Repeat { start, period, steps }| {
        let trims = [(0, 0), (1, 0), (0, 1), (1, 1)];
        trims.map(|(first, last)| Repeat {
            start: start + first * period,
            period,
            steps: steps - first - last,
        })
    });
    trimmed
        .filter(|repeat| repeat.steps >= LEAST_STEPS && !rolled.loops.contains(&Some(name(repeat))))
        .find_map(|repeat| {
            let roller = Roller {
                graphs: Rebuild::new(graph)?,
                work: &work,
                repeat,
                merged: FxHashMap::default(),
                carries: Vec::new(),
                pairs: None,
                stepped: FxHashSet::default(),
                serial: FxHashSet::default(),
                twins: rolled.twins.clone(),
                depth: 0,
            };
            roller.run(rolled, name(&repeat))
        })
}

/// What a step leaves for the next: some views of the node at this place in a step.
struct Carry {
    carried: NodeId,
    place: usize,
    views: Vec<NodeId>,
}

struct Roller<'a> {
    graphs: Rebuild<'a>,
    work: &'a Work,
    repeat: Repeat,
    /// The node for each list of twins.
    merged: FxHashMap<Vec<NodeId>, NodeId>,
    carries: Vec<Carry>,
    /// The operands of a [`Kind::Last`], once the steps are merged.
    pairs: Option<Vec<NodeId>>,
    /// The new nodes that have a dimension of steps, and those that depend on what is carried.
    stepped: FxHashSet<NodeId>,
    serial: FxHashSet<NodeId>,
    twins: FxHashMap<Origin, Vec<Origin>>,
    depth: usize,
}

impl Roller<'_> {
    fn run(mut self, before: &Rolled, name: Origin) -> Option<Rolled> {
        let (work, repeat) = (self.work, self.repeat);
        work.nodes[..repeat.start].iter().try_for_each(|&id| self.image(id).map(drop))?;
        (0..repeat.period).try_for_each(|place| self.at(place).map(drop))?;
        let mut pairs = Vec::new();
        for Carry { carried, place, views } in std::mem::take(&mut self.carries) {
            let first = self.at(place);
            let next = views.iter().rev().fold(first, |node, &view| self.stepwise(view, &[node?]));
            pairs.extend([carried, next?]);
        }
        self.pairs = Some(pairs);
        let rest = work.nodes[repeat.end()..].iter().copied().chain(self.graphs.roots());
        rest.into_iter().try_for_each(|id| self.image(id).map(drop))?;
        let graph = self.graphs.finish()?;
        let mut loops: Vec<_> =
            graph.nodes().map(|(id, _)| self.stepped.contains(&id).then_some(name)).collect();
        for (image, earlier) in self.graphs.images.iter().zip(&before.loops) {
            image.iter().for_each(|image| loops[image.index()] = *earlier);
        }
        Some(Rolled { graph, loops, twins: self.twins })
    }

    /// The step of the node at a place in the work, and its place within that step.
    fn step_of(&self, place: usize) -> Option<(usize, usize)> {
        let Repeat { start, period, .. } = self.repeat;
        (start..self.repeat.end())
            .contains(&place)
            .then(|| ((place - start) / period, (place - start) % period))
    }

    fn twins_at(&self, place: usize) -> Vec<NodeId> {
        let steps = &self.work.nodes[self.repeat.start + place..self.repeat.end()];
        steps.iter().copied().step_by(self.repeat.period).collect()
    }

    fn at(&mut self, place: usize) -> Option<NodeId> {
        self.merge(self.twins_at(place))
    }

    fn deeper<T>(&mut self, work: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        self.depth += 1;
        let result = if self.depth < DEEPEST { work(self) } else { None };
        self.depth -= 1;
        result
    }

    /// A node as it is seen from outside the loop.
    fn image(&mut self, id: NodeId) -> Option<NodeId> {
        if let Some(known) = self.graphs.images[id.index()] {
            return Some(known);
        }
        let kind = &self.graphs.old[id].kind;
        let is_inside = |part: &NodeId| {
            let place = self.work.beneath_views(self.graphs.old, *part);
            place.is_some_and(|place| {
                self.step_of(place).is_some_and(|(step, _)| step + 1 < self.repeat.steps)
            })
        };
        let image = match (self.work.places[id.index()].and_then(|place| self.step_of(place)), kind)
        {
            (Some((step, place)), _) => self.last(place).filter(|_| step + 1 == self.repeat.steps),
            (_, Kind::Concat(parts, dim)) if parts.iter().any(is_inside) => {
                self.stacked(id, parts, *dim)
            }
            _ => {
                let operands =
                    kind.operands().iter().map(|&operand| self.deeper(|this| this.image(operand)));
                let operands: Vec<NodeId> = operands.collect::<Option<_>>()?;
                self.graphs.copy(id, &operands)
            }
        };
        self.graphs.images[id.index()] = image;
        image
    }

    /// What the last step has at a place.
    fn last(&mut self, place: usize) -> Option<NodeId> {
        let mut pairs = self.pairs.clone().filter(|pairs| !pairs.is_empty())?;
        let next = self.at(place)?;
        let (dtype, shape) =
            (self.graphs.new[next].dtype, self.graphs.new[next].shape[1..].to_vec());
        let carried = match pairs.chunks(2).find(|pair| pair[1] == next) {
            Some(pair) => pair[0],
            None => self
                .graphs
                .add(Kind::Const(0), dtype, shape.clone())
                .and_then(|zero| self.carried(zero))?,
        };
        pairs.splice(0..0, [carried, next]);
        self.graphs.add(Kind::Last(pairs), dtype, shape)
    }

    /// A concatenation of what each step gives, where no step needs another.
    fn stacked(&mut self, id: NodeId, parts: &[NodeId], dim: usize) -> Option<NodeId> {
        let all = (parts.len() == self.repeat.steps).then(|| self.merge(parts.to_vec()))??;
        let node = &self.graphs.old[id];
        self.graphs.new.set_origin(node.origin);
        let moved = self.graphs.move_dim(all, 0, dim).filter(|_| !self.serial.contains(&all))?;
        self.graphs.like(Kind::Reshape(moved), node.shape.clone())
    }

    fn note(&mut self, node: Option<NodeId>) -> Option<NodeId> {
        let kind = &self.graphs.new[node?].kind;
        if matches!(kind, Kind::Carried(_))
            || kind.operands().iter().any(|id| self.serial.contains(id))
        {
            self.serial.extend(node);
        }
        self.stepped.extend(node);
        node
    }

    fn with_steps(&self, shape: &[i64]) -> Vec<i64> {
        [&[self.repeat.steps as i64], shape].concat()
    }

    fn carried(&mut self, first: NodeId) -> Option<NodeId> {
        let node =
            self.graphs.like(Kind::Carried(first), self.with_steps(&self.graphs.new[first].shape));
        self.note(node)
    }

    /// A node whose first dimension is the steps or 1, broadcast to every step of `shape`.
    fn spread(&mut self, node: NodeId, narrow: Vec<i64>, shape: &[i64]) -> Option<NodeId> {
        let reshaped = self.graphs.like(Kind::Reshape(node), narrow)?;
        let node = self.graphs.like(Kind::Expand(reshaped), self.with_steps(shape));
        self.note(node)
    }

    /// An old node's work for every step, on operands that have the dimension of steps.
    fn stepwise(&mut self, id: NodeId, operands: &[NodeId]) -> Option<NodeId> {
        let node = &self.graphs.old[id];
        let mut kind = node.kind.with_operands(operands);
        match &mut kind {
            Kind::Permute(_, order) => {
                *order = [0].into_iter().chain(order.iter().map(|dim| dim + 1)).collect()
            }
            Kind::Slice { dim, .. } | Kind::Strided { dim, .. } | Kind::Concat(_, dim) => *dim += 1,
            Kind::Carried(_) | Kind::Last(_) | Kind::Put(..) | Kind::Product(_) => return None,
            _ => {}
        }
        self.graphs.new.set_origin(node.origin);
        let node = self.graphs.add(kind, node.dtype, self.with_steps(&node.shape));
        self.note(node)
    }

    fn merge(&mut self, twins: Vec<NodeId>) -> Option<NodeId> {
        if let Some(&known) = self.merged.get(&twins) {
            return Some(known);
        }
        let merged = self.deeper(|this| this.carry(&twins).or_else(|| this.merge_alike(&twins)))?;
        let origins = twins.iter().map(|&id| self.graphs.old[id].origin);
        self.twins.entry(self.graphs.new[merged].origin).or_default().extend(origins);
        self.merged.insert(twins, merged);
        Some(merged)
    }

    /// Whether two nodes differ at most in their operands.
    fn are_alike(&self, a: NodeId, b: NodeId) -> bool {
        let (a, b) = (&self.graphs.old[a], &self.graphs.old[b]);
        (a.dtype, &a.shape, a.kind.operands().len()) == (b.dtype, &b.shape, b.kind.operands().len())
            && a.kind.with_operands(b.kind.operands()) == b.kind
    }

    /// The node for twins that come, all but the first, from the step before.
    fn carry(&mut self, twins: &[NodeId]) -> Option<NodeId> {
        let (old, mut later, mut views) = (self.graphs.old, twins[1..].to_vec(), Vec::new());
        let (step, place) = self.step_of(self.work.beneath_views(old, later[0])?)?;
        let is_view = |id: NodeId| self.work.places[id.index()].is_none();
        if step > 0
            || self.pairs.is_some()
            || (is_view(later[0]) && self.are_alike(twins[0], later[0]))
        {
            return None;
        }
        while is_view(later[0]) {
            let view = later[0];
            let source =
                |&id: &NodeId| self.are_alike(id, view).then(|| old[id].kind.operands()[0]);
            later = later.iter().map(source).collect::<Option<_>>()?;
            views.push(view);
        }
        let first = self.twins_at(place).starts_with(&later).then(|| self.image(twins[0]))??;
        self.graphs.new.set_origin(old[twins[1]].origin);
        let carried = self.carried(first)?;
        self.carries.push(Carry { carried, place, views });
        Some(carried)
    }

    fn merge_alike(&mut self, twins: &[NodeId]) -> Option<NodeId> {
        let (old, first) = (self.graphs.old, twins[0]);
        let (node, alike) = (&old[first], twins.iter().all(|&id| self.are_alike(id, first)));
        let operand =
            |n: usize| twins.iter().map(|&id| old[id].kind.operands()[n]).collect::<Vec<_>>();
        let is_one = |nodes: &[NodeId]| nodes.iter().all(|&id| id == nodes[0]);
        if twins.iter().any(|&id| (old[id].dtype, &old[id].shape) != (node.dtype, &node.shape)) {
            return None;
        }
        self.graphs.new.set_origin(node.origin);
        match node.kind {
            _ if is_one(twins) || (alike && node.kind.operands().is_empty()) => {
                let image = self.image(first)?;
                self.spread(image, [&[1], &node.shape[..]].concat(), &node.shape)
            }
            Kind::Const(_) => {
                let bits = |&id: &NodeId| {
                    if let Kind::Const(bits) = old[id].kind { Some(bits) } else { None }
                };
                let kind = Kind::Constants(twins.iter().map(bits).collect::<Option<_>>()?);
                let table = self.graphs.add(kind, node.dtype, self.with_steps(&[]))?;
                self.spread(table, self.with_steps(&vec![1; node.shape.len()]), &node.shape)
            }
            Kind::Slice { .. } if !alike => self.moving_slice(twins),
            Kind::Take([table, _]) if alike => {
                let operands =
                    [self.image(table).filter(|_| is_one(&operand(0)))?, self.merge(operand(1))?];
                self.stepwise(first, &operands)
            }
            _ if alike => {
                let operands = (0..node.kind.operands().len()).map(|n| self.merge(operand(n)));
                let operands: Vec<NodeId> = operands.collect::<Option<_>>()?;
                self.stepwise(first, &operands)
            }
            _ => None,
        }
    }

    /// Slices that move on by as much at each step. If each is of another tensor, as in `x[i][i]`,
    /// those are put end to end.
    fn moving_slice(&mut self, twins: &[NodeId]) -> Option<NodeId> {
        let (old, first) = (self.graphs.old, &self.graphs.old[twins[0]]);
        let (&Kind::Slice { source, dim, start, step }, &Kind::Slice { start: next, .. }) =
            (&first.kind, &old[twins[1]].kind)
        else {
            return None;
        };
        let source_of = |(n, &id): (i64, &NodeId)| {
            let source = *old[id].kind.operands().first()?;
            let expected = Kind::Slice { source, dim, start: start + n * (next - start), step };
            (old[id].kind == expected).then_some(source)
        };
        let sources: Vec<NodeId> = (0..).zip(twins).map(source_of).collect::<Option<_>>()?;
        let (source, apart) = if sources.iter().all(|&each| each == source) {
            (self.image(source)?, 0)
        } else {
            let (all, mut joined) = (self.merge(sources)?, old[source].shape.clone());
            let moved = self.graphs.move_dim(all, 0, dim).filter(|_| !self.serial.contains(&all));
            joined[dim] *= twins.len() as i64;
            let (moved, length) = (self.note(moved)?, old[source].shape[dim]);
            let joined = self.graphs.like(Kind::Reshape(moved), joined);
            (self.note(joined)?, length)
        };
        let (mut shape, strides) = (first.shape.clone(), vec![apart + next - start, step]);
        shape.insert(dim, twins.len() as i64);
        let strided = self.graphs.like(Kind::Strided { source, dim, start, strides }, shape);
        let strided = self.note(strided)?;
        let node = self.graphs.move_dim(strided, dim, 0);
        self.note(node)
    }
}
