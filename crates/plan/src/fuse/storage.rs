//! Which nodes have memory of their own, and the roots that fill it.

use qfuse_ir::{Graph, Kind, Layout, Node, NodeId, Origin};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Limits;
use crate::{Buffer, Kernel};

/// The most parts that a concatenation may have and still be an unrolled axis.
const STACKED_PARTS: usize = 16;

/// A strided view of a buffer, counted in elements.
#[derive(Clone, Debug)]
pub struct Place {
    pub buffer: Buffer,
    pub offset: i64,
    pub layout: Layout,
}

impl Place {
    /// The place of a view of what is here, if strides can describe it.
    pub fn viewed(mut self, view: &Node) -> Option<Place> {
        match view.kind {
            Kind::Permute(_, ref order) => self.layout = self.layout.permute(order),
            Kind::Slice { dim, start, step, .. } => {
                return Some(self.sliced(dim, start, step, view));
            }
            _ => self.layout = self.layout.reshape(&view.shape)?,
        }
        Some(self)
    }

    /// The place of a slice with the shape of `like`.
    pub fn sliced(mut self, dim: usize, start: i64, step: i64, like: &Node) -> Place {
        self.offset += start * self.layout.strides[dim];
        self.layout.strides[dim] *= step.min(self.layout.shape[dim]);
        self.layout.shape[dim] = like.shape[dim];
        self
    }
}

#[derive(Clone, Debug)]
pub enum Goal {
    Store(Place),
    /// At these positions along this dimension of the place.
    Scatter(Place, NodeId, usize),
    Check(usize),
}

/// A node that some kernel must compute.
#[derive(Clone, Debug)]
pub struct Root {
    pub node: NodeId,
    pub goal: Goal,
    /// Where the write comes from, if not from the node.
    pub origins: Vec<Origin>,
}

impl Root {
    fn new(node: NodeId, goal: Goal) -> Root {
        Root { node, goal, origins: Vec::new() }
    }
}

/// When a reader takes a cut node from memory.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Reuse {
    /// Only under a broadcast or a reduction. Values as small as the node compute it again, so
    /// that a scale and a zero point come out of the same pass.
    WhenLarger,
    Always,
}

pub struct Storage<'a> {
    pub graph: &'a Graph,
    loops: &'a [Option<Origin>],
    users: Vec<Vec<NodeId>>,
    cut: FxHashMap<NodeId, (Place, Reuse)>,
    temps: Vec<Root>,
    /// The temporary for each scatter's positions, on a target that drops their repeats.
    positions: Option<FxHashMap<NodeId, Place>>,
    cuts: usize,
}

/// The length of each part, if a concatenation has a few equal ones.
pub fn stacked(graph: &Graph, parts: &[NodeId], dim: usize) -> Option<i64> {
    let length = graph[parts[0]].shape[dim];
    (parts.len() <= STACKED_PARTS && parts.iter().all(|&part| graph[part].shape[dim] == length))
        .then_some(length)
}

impl<'a> Storage<'a> {
    pub fn new(graph: &'a Graph, loops: &'a [Option<Origin>], limits: &Limits) -> Storage<'a> {
        let mut users = vec![Vec::new(); graph.nodes().len()];
        for (id, node) in graph.nodes() {
            node.kind.operands().iter().for_each(|operand| users[operand.index()].push(id));
        }
        let (cut, positions) = (FxHashMap::default(), limits.is_orderly.then(FxHashMap::default));
        Storage { graph, loops, users, cut, temps: Vec::new(), positions, cuts: 0 }
    }

    /// The loop that a node is part of. Such a node can't be cut.
    pub fn loop_of(&self, node: NodeId) -> Option<Origin> {
        self.loops[node.index()]
    }

    /// How many cuts have been made.
    pub fn cuts(&self) -> usize {
        self.cuts
    }

    /// The outputs, checks and writes, each with the node that it is to follow.
    pub fn roots(&self) -> Vec<(NodeId, Root)> {
        let outputs = self.graph.outputs().iter().enumerate().map(|(position, output)| {
            let layout = output.layout.clone();
            (
                output.node,
                Goal::Store(Place { buffer: Buffer::Output(position), offset: 0, layout }),
            )
        });
        let checks = self.graph.checks().iter().enumerate();
        let plain = outputs.chain(checks.map(|(n, check)| (check.node, Goal::Check(n))));
        // The writes to one input stay in order.
        let mut latest = FxHashMap::default();
        let writes = self.graph.writes().iter().map(|write| {
            let (buffer, layout) = (Buffer::Input(write.input), write.layout.clone());
            let place = Place { buffer, offset: write.offset, layout };
            let goal = match write.positions {
                Some((at, dim)) => Goal::Scatter(place, at, dim),
                None => Goal::Store(place),
            };
            let after = latest.entry(write.input).or_insert(write.node);
            *after = write.node.max(write.positions.map_or(*after, |at| at.0.max(*after)));
            (*after, Root { node: write.node, goal, origins: vec![write.origin] })
        });
        plain.map(|(node, goal)| (node, Root::new(node, goal))).chain(writes).collect()
    }

    /// Where a scatter finds its positions, if they have memory of their own.
    pub fn positions(&mut self, node: NodeId) -> Option<Place> {
        let known = self.positions.as_mut()?.entry(node).or_insert_with(|| {
            let layout = Layout::contiguous(&self.graph[node].shape);
            let place = Place { buffer: Buffer::Temp(self.temps.len()), offset: 0, layout };
            self.temps.push(Root::new(node, Goal::Store(place.clone())));
            place
        });
        Some(known.clone())
    }

    /// The root that fills a temporary.
    pub fn producer(&self, buffer: Buffer) -> Option<Root> {
        if let Buffer::Temp(position) = buffer { Some(self.temps[position].clone()) } else { None }
    }

    /// The bytes of each temporary. One that a later cut made needless has none.
    pub fn temp_sizes(&self, kernels: &[Kernel]) -> Vec<i64> {
        let written: FxHashSet<Buffer> =
            kernels.iter().flat_map(Kernel::stores).map(|store| store.1.buffer).collect();
        let bytes = |(position, root): (usize, &Root)| {
            let node = &self.graph[root.node];
            if written.contains(&Buffer::Temp(position)) {
                node.numel() * node.dtype.size()
            } else {
                0
            }
        };
        self.temps.iter().enumerate().map(bytes).collect()
    }

    /// The roots that do the work of `root`: none if it is empty, one for each part of an uneven
    /// concatenation, and for a put a copy and then a scatter.
    pub fn parts(&self, root: &Root) -> Vec<Root> {
        let mut found = Vec::new();
        let mut waiting = vec![root.clone()];
        while let Some(root) = waiting.pop() {
            let origins = [&root.origins[..], &[self.graph[root.node].origin]].concat();
            match (&self.graph[root.node].kind, &root.goal) {
                _ if self.graph[root.node].numel() == 0 => {}
                (&Kind::Put([whole, node, at], dim), Goal::Store(place)) => {
                    let goal = Goal::Scatter(place.clone(), at, dim);
                    waiting.push(Root { node, goal, origins: origins.clone() });
                    waiting.push(Root { node: whole, goal: root.goal, origins });
                }
                (Kind::Concat(parts, dim), Goal::Store(_) | Goal::Check(_))
                    if stacked(self.graph, parts, *dim).is_none() =>
                {
                    let mut goal = root.goal;
                    for &node in parts {
                        let shape = &self.graph[node].shape;
                        let mut part = goal.clone();
                        if let (Goal::Store(rest), Goal::Store(place)) = (&mut goal, &mut part) {
                            place.layout.shape = shape.clone();
                            rest.offset += shape[*dim] * rest.layout.strides[*dim];
                        }
                        waiting.push(Root { node, goal: part, origins: origins.clone() });
                    }
                }
                _ => found.push(root),
            }
        }
        found
    }

    /// Where a reader finds `node` in memory. `larger` says that it is under a broadcast or a
    /// reduction.
    pub fn place(&self, node: NodeId, larger: bool) -> Option<Place> {
        match self.cut.get(&node) {
            Some((place, reuse)) if larger || *reuse == Reuse::Always => Some(place.clone()),
            _ => self.input_place(node),
        }
    }

    pub fn input_place(&self, node: NodeId) -> Option<Place> {
        let Kind::Input(position) = self.graph[node].kind else { return None };
        let layout = self.graph.inputs()[position].layout.clone();
        Some(Place { buffer: Buffer::Input(position), offset: 0, layout })
    }

    /// Makes every reader load `node` from row-major memory.
    pub fn cut(&mut self, node: NodeId) {
        self.cut_with(node, Reuse::Always);
    }

    /// Takes a reduction out of the kernels that use it. The cut goes after the arithmetic on its
    /// result, where that is broadcast or reduced again, so that readers don't repeat it. It says
    /// whether that is a new cut.
    pub fn cut_after(&mut self, reduction: NodeId) -> bool {
        let before = self.cuts;
        let mut seen = FxHashSet::default();
        let mut waiting = vec![reduction];
        while let Some(node) = waiting.pop() {
            for user in self.users[node.index()].clone() {
                let grows = self.graph[user].numel() > self.graph[node].numel();
                match self.graph[user].kind {
                    Kind::Expand(_) if grows => {
                        self.cut_with(self.beneath_views(node), Reuse::WhenLarger)
                    }
                    Kind::Reduce(..) | Kind::Fold(..) => {
                        self.cut_with(self.beneath_views(node), Reuse::WhenLarger)
                    }
                    _ if self.loop_of(user).is_some() => {
                        self.cut_with(self.beneath_views(node), Reuse::WhenLarger)
                    }
                    _ if seen.insert(user) => waiting.push(user),
                    _ => {}
                }
            }
        }
        self.cuts > before
    }

    fn beneath_views(&self, mut node: NodeId) -> NodeId {
        while let Kind::Reshape(source) | Kind::Permute(source, _) = self.graph[node].kind {
            if self.loop_of(source).is_some() {
                break;
            }
            node = source;
        }
        node
    }

    fn cut_with(&mut self, node: NodeId, reuse: Reuse) {
        if self.cut.get(&node).is_some_and(|cut| cut.1 >= reuse) {
            return;
        }
        let suits = |layout: &Layout| reuse == Reuse::WhenLarger || layout.is_contiguous();
        let outputs = self.graph.outputs();
        let place =
            match outputs.iter().position(|output| output.node == node && suits(&output.layout)) {
                Some(position) => Place {
                    buffer: Buffer::Output(position),
                    offset: 0,
                    layout: outputs[position].layout.clone(),
                },
                None => {
                    let layout = Layout::contiguous(&self.graph[node].shape);
                    let place = Place { buffer: Buffer::Temp(self.temps.len()), offset: 0, layout };
                    self.temps.push(Root::new(node, Goal::Store(place.clone())));
                    place
                }
            };
        self.cut.insert(node, (place, reuse));
        self.cuts += 1;
        // A fold's parts are made together, so a reader of one would make the other again.
        if let Kind::Fold(order, operands, _) = &self.graph[node].kind {
            for user in self.users[operands[0].index()].clone() {
                if matches!(&self.graph[user].kind, Kind::Fold(own, from, _) if (own, from) == (order, operands))
                {
                    self.cut_with(user, reuse);
                }
            }
        }
    }
}
