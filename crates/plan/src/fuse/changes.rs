//! Narrows a write of a whole input to the parts of it that change.

use qfuse_ir::{Graph, Kind, Layout, NodeId, Origin, Write};
use rustc_hash::{FxHashMap, FxHashSet};

use super::storage::Place;
use crate::Buffer;

/// How deeply writes through views of views are followed, which bounds the stack.
const DEEPEST: usize = 64;

/// Writes with the effect of the graph's own. Overwrites that are `kept` aren't taken apart.
pub fn narrowed(graph: &Graph, kept: &FxHashSet<NodeId>) -> Vec<Write> {
    let mut found = Vec::new();
    for (n, write) in graph.writes().iter().enumerate() {
        let (input, buffer) = (&graph.inputs()[write.input], Buffer::Input(write.input));
        if write.positions.is_some() || graph.writes()[..n].iter().any(|w| w.input == write.input) {
            found.push(write.clone());
            continue;
        }
        let whole = Place { buffer, offset: 0, layout: input.layout.clone() };
        let places = FxHashMap::from_iter([(input.node, whole)]);
        let mut changes = Changes { graph, kept, input: write.input, places, found: &mut found };
        let place = Place { buffer, offset: write.offset, layout: write.layout.clone() };
        changes.store(write.node, place, input.node, write.origin, 0);
    }
    found
}

struct Changes<'a> {
    graph: &'a Graph,
    kept: &'a FxHashSet<NodeId>,
    input: usize,
    /// Where each version of the input, or of a part of it, is held in its turn.
    places: FxHashMap<NodeId, Place>,
    found: &'a mut Vec<Write>,
}

impl Changes<'_> {
    /// The node that this one is a view of, and those views, the last first.
    fn beneath_views(&self, mut id: NodeId) -> (NodeId, Vec<NodeId>) {
        let mut views = Vec::new();
        while let Kind::Reshape(source) | Kind::Permute(source, _) | Kind::Slice { source, .. } =
            self.graph[id].kind
        {
            views.push(std::mem::replace(&mut id, source));
        }
        (id, views)
    }

    /// Whether a node is at a place already, while memory holds a version.
    fn is_there(&self, id: NodeId, place: &Place, version: NodeId) -> bool {
        let (base, views) = self.beneath_views(id);
        let start = self.places.get(&base).filter(|_| base == version).cloned();
        let own = start.and_then(|start| {
            views.iter().rev().try_fold(start, |place, &view| place.viewed(&self.graph[view]))
        });
        own.is_some_and(|own| {
            let mut dims = own.layout.dims().zip(place.layout.dims());
            own.offset == place.offset && dims.all(|(a, b)| a == b || a.0 == 1)
        })
    }

    /// What a node is made from by a change to a part of it or by a view, and the place of that.
    fn before(&self, id: NodeId, place: &Place) -> Option<(NodeId, Place)> {
        let (source, layout) = match &self.graph[id].kind {
            Kind::Overwrite { operands: [whole, _], .. } if !self.kept.contains(&id) => {
                (*whole, place.layout.clone())
            }
            Kind::Put([whole, ..], _) => (*whole, place.layout.clone()),
            Kind::Reshape(source) => (*source, place.layout.reshape(&self.graph[*source].shape)?),
            Kind::Permute(source, order) => {
                (*source, place.layout.permute(&Layout::undoing(order)))
            }
            _ => return None,
        };
        Some((source, Place { layout, ..*place }))
    }

    fn push(
        &mut self,
        node: NodeId,
        place: Place,
        positions: Option<(NodeId, usize)>,
        origin: Origin,
    ) {
        let Place { offset, layout, .. } = place;
        self.found.push(Write { input: self.input, layout, offset, node, positions, origin });
    }

    /// Adds the writes that put a node at a place, while memory holds a version.
    fn store(&mut self, id: NodeId, place: Place, version: NodeId, origin: Origin, depth: usize) {
        let mut line = vec![(id, place)];
        let mut is_there = self.is_there(id, &line[0].1, version);
        while !is_there
            && depth < DEEPEST
            && let Some((earlier, place)) =
                line.last().and_then(|last| self.before(last.0, &last.1))
        {
            is_there = self.is_there(earlier, &place, version);
            line.push((earlier, place));
        }
        self.places.extend(line.iter().cloned());
        if !is_there {
            // All of it changes, so only puts are worth making afterwards.
            let puts =
                line.iter().rposition(|entry| matches!(self.graph[entry.0].kind, Kind::Put(..)));
            line.truncate(puts.map_or(1, |first| first + 2));
            let (node, place) = line[line.len() - 1].clone();
            self.push(node, place, None, origin);
        }
        for (id, place) in line.into_iter().rev().skip(1) {
            let origin = self.graph[id].origin;
            match self.graph[id].kind {
                Kind::Overwrite { operands: [whole, part], dim, start, step } => {
                    let place = place.sliced(dim, start, step, &self.graph[part]);
                    self.store(part, place, self.beneath_views(whole).0, origin, depth + 1);
                }
                Kind::Put([_, slices, at], dim) => {
                    self.push(slices, place, Some((at, dim)), origin)
                }
                _ => {}
            }
        }
    }
}
