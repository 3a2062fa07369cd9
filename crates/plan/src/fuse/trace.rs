//! Traces one root back to loads, as a kernel.
//!
//! Each node is visited with an index: an affine function of the kernel's axes for each of its
//! dimensions. Views only change the index. Where a reshape would need a division, the axis is
//! split and the trace starts over, so that no kernel divides to find an address.

use std::collections::BTreeSet;

use qfuse_ir::{DType, Graph, Kind, Layout, Node, NodeId, Op, Origin};
use rustc_hash::FxHashMap;

use super::axes;
use super::index::{self, Restart};
use super::storage::{Goal, Place, Root, Storage, stacked};
use crate::{
    Access, Affine, Axis, AxisSet, Buffer, Builder, Carry, Factor, Fold, Kernel, Product, Sink,
    Switches, Table, ValueId,
};

/// Past this many visits or this depth, further nodes are cut. That bounds a kernel and the stack.
const MAX_VISITS: usize = 2048;
const MAX_DEPTH: usize = 256;
/// Past this many axes, further reductions are cut, which leaves room to split and merge.
const MAX_AXES: usize = 24;

pub struct Traced {
    pub kernel: Kernel,
    /// The reductions that the kernel computes, and the ends and the carried values of its loops.
    pub reductions: Vec<NodeId>,
}

/// A loop that is being traced.
#[derive(Default)]
struct Loop {
    steps: Axis,
    /// The carried values whose next ones are still to be traced.
    waiting: Vec<(NodeId, Vec<Affine>, ValueId)>,
    pairs: Vec<ValueId>,
}

/// A dimension that gets axes of its own: one of the root's, or one that a reduction removes.
type Dim = (NodeId, usize);
/// The root's dimensions are numbered from here.
const ROOT: usize = 64;

struct Tracer<'a, 'g> {
    graph: &'g Graph,
    storage: &'a mut Storage<'g>,
    /// The extents that each dimension is split into, outermost first.
    factors: &'a FxHashMap<Dim, Vec<i64>>,
    builder: Builder,
    /// For each axis, its dimension and its position among that dimension's factors.
    homes: Vec<(Dim, usize)>,
    visited: FxHashMap<(NodeId, Vec<Affine>, bool), ValueId>,
    /// The same for the nodes that are visited at a row-major position.
    flattened: FxHashMap<(NodeId, Affine, bool), ValueId>,
    loops: FxHashMap<Option<Origin>, Loop>,
    /// The axes that choose a part of a concatenation.
    choosing: AxisSet,
    reductions: Vec<NodeId>,
    origins: BTreeSet<Origin>,
    depth: usize,
}

/// Fails with the loop that would have to be cut.
pub fn trace(storage: &mut Storage, root: &Root, switches: Switches) -> Result<Traced, Origin> {
    let mut factors: FxHashMap<Dim, Vec<i64>> = FxHashMap::default();
    loop {
        let mut tracer = Tracer {
            graph: storage.graph,
            storage,
            factors: &factors,
            builder: Builder::new(switches),
            homes: Vec::new(),
            visited: FxHashMap::default(),
            flattened: FxHashMap::default(),
            loops: FxHashMap::default(),
            choosing: AxisSet::EMPTY,
            reductions: Vec::new(),
            origins: BTreeSet::new(),
            depth: 0,
        };
        match tracer.root(root) {
            Ok(()) => {
                let mut kernel = tracer.builder.finish();
                kernel.origins = tracer.origins;
                let unroll = |kernel: Kernel, axis| axes::unroll(&kernel, axis).unwrap_or(kernel);
                return Ok(Traced {
                    kernel: tracer.choosing.iter().fold(kernel, unroll),
                    reductions: tracer.reductions,
                });
            }
            Err(Restart::Cut(node)) => match tracer.storage.loop_of(node) {
                Some(torn) => return Err(torn),
                None => storage.cut(node),
            },
            Err(Restart::Split(axis, inner)) => {
                if let Some((&Some(torn), _)) =
                    tracer.loops.iter().find(|entry| entry.1.steps == axis)
                {
                    return Err(torn);
                }
                let ((dim, position), extent) =
                    (tracer.homes[axis], tracer.builder.kernel().extents[axis]);
                let list = factors.entry(dim).or_insert_with(|| vec![extent]);
                list.splice(position..=position, [extent / inner, inner]);
            }
        }
    }
}

fn access(place: &Place, index: &[Affine], dtype: DType) -> Access {
    let mut at = Affine::constant(place.offset * dtype.size());
    index
        .iter()
        .zip(&place.layout.strides)
        .for_each(|(position, stride)| at.add_scaled(position, stride * dtype.size()));
    Access { buffer: place.buffer, at }
}

impl Tracer<'_, '_> {
    fn root(&mut self, root: &Root) -> Result<(), Restart> {
        let node = &self.graph[root.node];
        let mut index: Vec<Affine> = (0..node.shape.len())
            .map(|dim| self.fresh((root.node, ROOT + dim), node.shape[dim]))
            .collect();
        let value = match (&root.goal, &node.kind) {
            (Goal::Scatter(..), _) | (_, Kind::Put(..)) => {
                self.visit(root.node, index.clone(), false)?
            }
            _ => self.compute(root.node, &index, false)?,
        };
        self.origins.extend(&root.origins);
        let sink = match root.goal {
            Goal::Store(ref place) => Sink::Store(access(place, &index, node.dtype)),
            Goal::Scatter(ref place, positions, dim) => {
                let along = vec![std::mem::take(&mut index[dim])];
                let position = match self.storage.positions(positions) {
                    Some(own) => self.builder.load(access(&own, &along, DType::I32), DType::I32),
                    None => self.visit(positions, along, true)?,
                };
                let (first, length) = (access(place, &index, node.dtype), place.layout.shape[dim]);
                let step = place.layout.strides[dim] * node.dtype.size();
                Sink::Scatter(Table { first, step, length }, position)
            }
            Goal::Check(position) => Sink::Check(position),
        };
        self.builder.effect(value, sink);
        Ok(())
    }

    /// New axes that run over a dimension.
    fn fresh(&mut self, dim: Dim, size: i64) -> Affine {
        let whole = [size];
        let (mut index, mut step) = (Affine::default(), size);
        for (position, &extent) in
            self.factors.get(&dim).map_or(&whole[..], Vec::as_slice).iter().enumerate()
        {
            if extent > 1 {
                step /= extent;
                index.add_term(self.builder.add_axis(extent), step);
                self.homes.push((dim, position));
            }
        }
        index
    }

    /// The value of a node, from memory if it is there. `larger` says that the reader is under a
    /// broadcast or a reduction.
    fn visit(&mut self, id: NodeId, index: Vec<Affine>, larger: bool) -> Result<ValueId, Restart> {
        let key = (id, index, larger);
        if let Some(&value) = self.visited.get(&key) {
            return Ok(value);
        }
        let node = &self.graph[id];
        let crowded = match node.kind {
            Kind::Reduce(..) | Kind::Fold(..) if self.homes.len() > MAX_AXES => true,
            Kind::Apply(..) | Kind::Reduce(..) | Kind::Fold(..) | Kind::Concat(..)
                if self.visited.len() > MAX_VISITS =>
            {
                true
            }
            Kind::Input(_) | Kind::Const(_) | Kind::Constants(_) | Kind::Iota => false,
            _ => self.depth > MAX_DEPTH,
        };
        if crowded && self.storage.loop_of(id).is_some() {
            return Err(Restart::Cut(id));
        } else if crowded {
            self.storage.cut(id);
        }
        self.depth += 1;
        let value = match self.storage.place(id, larger) {
            Some(place) => self.builder.load(access(&place, &key.1, node.dtype), node.dtype),
            None => self.compute(id, &key.1, larger)?,
        };
        self.depth -= 1;
        self.visited.insert(key, value);
        Ok(value)
    }

    fn compute(&mut self, id: NodeId, index: &[Affine], larger: bool) -> Result<ValueId, Restart> {
        let node = &self.graph[id];
        // A reshape of memory needs no splitting, if strides can describe it.
        let place = match node.kind {
            Kind::Reshape(_) => self.view_of_memory(id, larger, true),
            _ => self.storage.input_place(id),
        };
        if let Some(place) = place {
            return Ok(self.builder.load(access(&place, index, node.dtype), node.dtype));
        }
        self.origins.insert(node.origin);
        let mut inner = index.to_vec();
        match &node.kind {
            Kind::Input(_) => unreachable!("an input has a place"),
            Kind::Const(bits) => Ok(self.builder.bits(node.dtype, *bits)),
            Kind::Iota => Ok(self.builder.index(inner.remove(0))),
            Kind::Apply(op, operands) => {
                let values =
                    operands.iter().map(|&operand| self.visit(operand, inner.clone(), larger));
                let values = values.collect::<Result<Vec<_>, _>>()?;
                Ok(self.builder.apply(*op, &values))
            }
            Kind::Reduce(op, source) => self.reduce(id, *op, *source, inner),
            Kind::Constants(bits) => {
                Ok(self.builder.constants(node.dtype, bits.clone(), inner.remove(0)))
            }
            Kind::Fold(order, operands, part) => {
                let dim = inner.len() - 2;
                inner[dim] = self.fresh((id, dim), order.length);
                self.reductions.push(id);
                let values =
                    operands.iter().map(|&operand| self.visit(operand, inner.clone(), true));
                let values = values.collect::<Result<Vec<_>, _>>()?;
                Ok(self.builder.fold(
                    Fold { order: order.clone(), at: inner.remove(dim) },
                    values,
                    *part,
                ))
            }
            Kind::Carried(first) => self.carried(id, *first, inner),
            Kind::Last(pairs) => self.last(id, pairs, inner),
            Kind::Reshape(source) => {
                self.at_position(*source, index::flat(&node.shape, index), larger)
            }
            Kind::Strided { source, dim, start, strides } => {
                let mut position = Affine::constant(*start);
                index[*dim..]
                    .iter()
                    .zip(strides)
                    .for_each(|(each, &stride)| position.add_scaled(each, stride));
                inner.splice(*dim..dim + strides.len(), [position]);
                self.visit(*source, inner, larger)
            }
            Kind::Permute(source, order) => {
                order.iter().zip(index).for_each(|(&dim, position)| inner[dim] = position.clone());
                self.visit(*source, inner, larger)
            }
            Kind::Expand(source) => {
                let from = &self.graph[*source];
                inner
                    .iter_mut()
                    .zip(&from.shape)
                    .filter(|dim| *dim.1 == 1)
                    .for_each(|dim| *dim.0 = Affine::default());
                self.visit(*source, inner, larger || from.numel() < node.numel())
            }
            &Kind::Slice { source, dim, start, step } => {
                inner[dim] = Affine::constant(start);
                inner[dim].add_scaled(&index[dim], step);
                self.visit(source, inner, larger)
            }
            Kind::Overwrite { .. } => unreachable!("overwrites have been spelled out"),
            Kind::Put(..) => Err(Restart::Cut(id)),
            Kind::Concat(parts, dim) => self.concat(id, parts, *dim, inner, larger),
            &Kind::Product(factors) => {
                let place = self.product(id, factors)?;
                Ok(self.builder.load(access(&place, index, node.dtype), node.dtype))
            }
            &Kind::Take([source, positions]) => {
                let table = self.table(source, index)?;
                let position = self.visit(positions, inner, larger)?;
                Ok(self.builder.lookup(table, position, node.dtype))
            }
        }
    }

    /// A table as memory, whose rows are read at the end of `index`. A vector is given no gaps,
    /// so that targets can hold a short one in registers.
    fn table(&mut self, id: NodeId, index: &[Affine]) -> Result<Table, Restart> {
        let Node { dtype, ref shape, ref kind, .. } = self.graph[id];
        let is_vector = shape.len() == 1;
        let place = self.storage.place(id, true).or_else(|| self.view_of_memory(id, true, false));
        let place = place.filter(|place| !is_vector || place.layout.is_contiguous());
        // A computed table is stored in the order that it was computed in.
        let unpermuted = if let Kind::Permute(source, _) = kind { *source } else { id };
        let place = place.ok_or(Restart::Cut(unpermuted))?;
        let first = [&[Affine::default()], &index[index.len() + 1 - shape.len()..]].concat();
        let step = place.layout.strides[0] * dtype.size();
        Ok(Table { first: access(&place, &first, dtype), step, length: shape[0] })
    }

    fn product(&mut self, id: NodeId, [left, right]: [NodeId; 2]) -> Result<Place, Restart> {
        let Node { dtype, ref shape, origin, .. } = self.graph[id];
        let (depth, factors) =
            (self.graph[left].shape[1], [self.factor(left)?, self.factor(right)?]);
        let product = Product { dtype, rows: shape[0], depth, columns: shape[1], factors };
        self.origins.insert(origin);
        Ok(Place { buffer: Buffer::Product(product), offset: 0, layout: Layout::contiguous(shape) })
    }

    fn factor(&mut self, id: NodeId) -> Result<Factor, Restart> {
        let place = self.storage.place(id, true).or_else(|| self.view_of_memory(id, true, false));
        let size = self.graph[id].dtype.size();
        let factor =
            |it: Place| Factor::new(it.buffer, it.offset * size, it.layout.strides[0] * size);
        place.filter(|place| place.layout.strides[1] == 1).and_then(factor).ok_or(Restart::Cut(id))
    }

    /// The place of a view of memory, or perhaps of a product, if strides can describe it.
    fn view_of_memory(&mut self, id: NodeId, larger: bool, sees_products: bool) -> Option<Place> {
        let (mut views, mut base) = (Vec::new(), id);
        let mut place = loop {
            let place = self.storage.place(base, larger).filter(|_| base != id);
            match (place, &self.graph[base].kind) {
                (Some(place), _) => break place,
                (None, &Kind::Product(factors)) if sees_products => {
                    break self.product(base, factors).ok()?;
                }
                (
                    None,
                    &(Kind::Reshape(source)
                    | Kind::Permute(source, _)
                    | Kind::Slice { source, .. }),
                ) => {
                    views.push(std::mem::replace(&mut base, source));
                }
                _ => return None,
            }
        };
        place =
            views.iter().rev().try_fold(place, |place, &view| place.viewed(&self.graph[view]))?;
        self.origins.extend(views.iter().map(|&view| self.graph[view].origin));
        Some(place)
    }

    fn reduce(
        &mut self,
        id: NodeId,
        op: Op,
        source: NodeId,
        mut index: Vec<Affine>,
    ) -> Result<ValueId, Restart> {
        let (node, from) = (&self.graph[id], &self.graph[source]);
        if let (0, Some(identity)) = (from.numel(), op.identity(node.dtype)) {
            return Ok(self.builder.bits(node.dtype, identity));
        }
        let mut reduced = AxisSet::EMPTY;
        for dim in (0..index.len()).filter(|&dim| node.shape[dim] == 1) {
            index[dim] = self.fresh((id, dim), from.shape[dim]);
            reduced = reduced | index[dim].axes();
        }
        self.reductions.push(id);
        let value = self.visit(source, index, true)?;
        Ok(self.builder.reduce(op, value, reduced))
    }

    /// The element of a node at a row-major position. Where no index reaches it, those of an
    /// elementwise op's operands may still be found.
    fn at_position(
        &mut self,
        id: NodeId,
        position: Affine,
        larger: bool,
    ) -> Result<ValueId, Restart> {
        let node = &self.graph[id];
        match index::unflattened(&position, &node.shape, &self.builder.kernel().extents, id) {
            Err(Restart::Cut(_)) => {}
            index => return self.visit(id, index?, larger),
        }
        let key = (id, position, larger);
        if let Some(&value) = self.flattened.get(&key) {
            return Ok(value);
        }
        let flat =
            |place: Place| Some(Place { layout: place.layout.reshape(&[node.numel()])?, ..place });
        let place =
            self.storage.place(id, larger).or_else(|| self.view_of_memory(id, larger, true));
        let (is_shallow, position) =
            (self.depth < MAX_DEPTH && self.flattened.len() < MAX_VISITS, &key.1);
        self.depth += 1;
        let value = match (place.map(flat), &node.kind) {
            (Some(Some(place)), _) => Ok(self
                .builder
                .load(access(&place, std::slice::from_ref(position), node.dtype), node.dtype)),
            (None, &Kind::Const(bits)) => Ok(self.builder.bits(node.dtype, bits)),
            (None, &Kind::Reshape(source)) if is_shallow => {
                self.at_position(source, position.clone(), larger)
            }
            (None, &Kind::Expand(source)) if self.graph[source].numel() == 1 => {
                self.at_position(source, Affine::default(), true)
            }
            (None, Kind::Apply(op, operands)) if is_shallow => {
                let values =
                    operands.iter().map(|&each| self.at_position(each, position.clone(), larger));
                values.collect::<Result<Vec<_>, _>>().map(|values| self.builder.apply(*op, &values))
            }
            _ => Err(Restart::Cut(id)),
        };
        self.depth -= 1;
        let value =
            value.map_err(|why| if let Restart::Cut(_) = why { Restart::Cut(id) } else { why })?;
        self.origins.insert(node.origin);
        self.flattened.insert(key, value);
        Ok(value)
    }

    fn carried(
        &mut self,
        id: NodeId,
        first: NodeId,
        index: Vec<Affine>,
    ) -> Result<ValueId, Restart> {
        let (name, shape) = (self.storage.loop_of(id), &self.graph[first].shape);
        let steps = self.loops.get(&name).map(|own| own.steps);
        let steps = steps.filter(|&axis| index[0] == Affine::axis(axis)).ok_or(Restart::Cut(id))?;
        let (tensor, at) = (id.index() as u32, index::flat(shape, &index[1..]));
        let carry = Carry { of_loop: name.unwrap_or_default().0, steps, tensor, at };
        let first = self.visit(first, index[1..].to_vec(), true)?;
        let value = self.builder.carried(carry, first);
        self.loops.entry(name).or_default().waiting.push((id, index, value));
        self.reductions.push(id);
        Ok(value)
    }

    /// A carried value after the last step. The next one is traced for each that it needs.
    fn last(
        &mut self,
        id: NodeId,
        pairs: &[NodeId],
        mut index: Vec<Affine>,
    ) -> Result<ValueId, Restart> {
        let name = self.storage.loop_of(pairs[0]);
        if !self.loops.contains_key(&name) {
            let steps = self.builder.add_axis(self.graph[pairs[0]].shape[0]);
            self.homes.push(((pairs[0], 0), 0));
            self.loops.insert(name, Loop { steps, ..Loop::default() });
        }
        index.insert(0, Affine::axis(self.loops[&name].steps));
        let own = [self.visit(pairs[0], index.clone(), true)?, self.visit(pairs[1], index, true)?];
        while let Some((node, index, carried)) = self.loops.entry(name).or_default().waiting.pop() {
            let pair = pairs.chunks(2).find(|pair| pair[0] == node).ok_or(Restart::Cut(node))?;
            let next = self.visit(pair[1], index, true)?;
            self.loops.entry(name).or_default().pairs.extend([carried, next]);
        }
        self.reductions.push(id);
        Ok(self.builder.last(&[&own[..], &self.loops[&name].pairs].concat()))
    }

    fn concat(
        &mut self,
        id: NodeId,
        parts: &[NodeId],
        dim: usize,
        mut index: Vec<Affine>,
        larger: bool,
    ) -> Result<ValueId, Restart> {
        let last = index[dim].max(&self.builder.kernel().extents);
        let mut start = 0;
        for &part in parts {
            let end = start + self.graph[part].shape[dim];
            if start <= index[dim].offset && last < end {
                index[dim].offset -= start;
                return self.visit(part, index, larger);
            }
            start = end;
        }
        let length = stacked(self.graph, parts, dim).ok_or(Restart::Cut(id))?;
        let (which, within) =
            index::divide(&index[dim], length, &self.builder.kernel().extents, id)?;
        index[dim] = within;
        self.choosing = self.choosing | which.axes();
        let which = self.builder.index(which);
        // A select takes only arithmetic types, and the raw bits keep a narrow float's NaNs.
        let dtype = self.graph[id].dtype;
        let carrier = if dtype.is_narrow_float() { DType::raw(dtype.size()) } else { dtype };
        let recast = |b: &mut Builder, value, to| {
            if carrier == dtype { value } else { b.bitcast(value, to) }
        };
        let mut chosen = None;
        for (position, &part) in parts.iter().enumerate() {
            let value = self.visit(part, index.clone(), larger)?;
            let value = recast(&mut self.builder, value, carrier);
            let value = self.builder.cast(value, carrier.widened());
            let here = self.builder.with_bits(Op::Eq, which, position as u64);
            chosen = Some(
                chosen.map_or(value, |other| self.builder.apply(Op::Select, &[here, value, other])),
            );
        }
        let chosen = self.builder.cast(chosen.ok_or(Restart::Cut(id))?, carrier);
        Ok(recast(&mut self.builder, chosen, dtype))
    }
}
