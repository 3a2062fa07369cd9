//! The kernel description that every target reads.
//!
//! A value is an array over the axes that it depends on, and is broadcast along the others. The
//! axes that some reduction's result lacks form the *tile*; the rest are parallel. In a finished
//! kernel the axes are ordered from slowest to fastest in memory, and every extent is at least 2.
//! The *serial* axes, which count the steps of loops, come last, and are neither tile nor parallel.

use std::collections::BTreeSet;
use std::ops::Index;
use std::sync::Arc;

use qfuse_ir::fold::Order;
use qfuse_ir::{DType, Op, Origin};

use crate::{Affine, Axis, AxisSet, Carry, Facts, Product, Rewrite, Switches};

/// The most that [`Kernel::leaves`] returns.
const MOST_LEAVES: usize = 16;

/// A value of a [`Kernel`]. Operands always have smaller ids than their users.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(pub(crate) u32);

impl ValueId {
    /// The value's position in its kernel.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Memory that a kernel reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Buffer {
    /// No memory, but what is computed from some. It is only loaded from.
    Product(Product),
    /// The graph's input at this position.
    Input(usize),
    /// The graph's output at this position.
    Output(usize),
    /// The plan's temporary at this position.
    Temp(usize),
}

impl Buffer {
    /// Whether it is the caller's, and holds something before the plan runs.
    pub fn is_input(self) -> bool {
        matches!(self, Buffer::Input(_))
    }
}

/// A place in a buffer for each position of some axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    /// The memory.
    pub buffer: Buffer,
    /// The offset in bytes.
    pub at: Affine,
}

/// Rows in memory that are read at positions which are data. A vector's rows are its elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Table {
    /// The row at position 0.
    pub first: Access,
    /// The bytes from one row to the next.
    pub step: i64,
    /// The number of rows.
    pub length: i64,
}

/// A reduction in a stated order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Fold {
    /// The order.
    pub order: Arc<Order>,
    /// An element's place in its first array. These are the axes that are reduced.
    pub at: Affine,
}

/// How a value is computed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Expr {
    /// These bits.
    Const(u64),
    /// A function of the position, as an `I32`.
    Index(Affine),
    /// An element of memory, as it was before the kernel.
    Load(Access),
    /// The element of a table at an `I32` position, which is inside it.
    Lookup(Table, ValueId),
    /// An elementwise op.
    Apply(Op, Vec<ValueId>),
    /// Combines a value along some of the axes that it depends on.
    Reduce(Op, ValueId, AxisSet),
    /// This part of the result of a fold, whose elements have these parts.
    Fold(Fold, Vec<ValueId>, usize),
    /// The bits at a position in a list.
    Constants(Arc<[u64]>, Affine),
    /// The same at an `I32` position, which is inside the list. Only a target's rewrites make one.
    Entry(Arc<[u64]>, ValueId),
    /// What a loop has at the start of a step. At the first, that is the operand.
    Carried(Carry, ValueId),
    /// Pairs of a carried value and what it is after each step. This is the first of them after
    /// the last step, and the rest are those that it needs.
    Last(Vec<ValueId>),
}

impl Expr {
    /// The values that this one reads.
    pub fn operands(&self) -> &[ValueId] {
        match self {
            Expr::Apply(_, operands) | Expr::Fold(_, operands, _) | Expr::Last(operands) => {
                operands
            }
            Expr::Reduce(_, operand, _)
            | Expr::Lookup(_, operand)
            | Expr::Entry(_, operand)
            | Expr::Carried(_, operand) => std::slice::from_ref(operand),
            _ => &[],
        }
    }

    pub(crate) fn operands_mut(&mut self) -> &mut [ValueId] {
        match self {
            Expr::Apply(_, operands) | Expr::Fold(_, operands, _) | Expr::Last(operands) => {
                operands
            }
            Expr::Reduce(_, operand, _)
            | Expr::Lookup(_, operand)
            | Expr::Entry(_, operand)
            | Expr::Carried(_, operand) => std::slice::from_mut(operand),
            _ => &mut [],
        }
    }

    /// Its function of the axes, where that isn't a place in a buffer.
    pub fn position(&self) -> Option<&Affine> {
        match self {
            Expr::Index(at)
            | Expr::Constants(_, at)
            | Expr::Fold(Fold { at, .. }, ..)
            | Expr::Carried(Carry { at, .. }, _) => Some(at),
            _ => None,
        }
    }

    /// The axes that it reduces.
    pub fn reduced(&self) -> Option<AxisSet> {
        match self {
            Expr::Reduce(_, _, axes) => Some(*axes),
            Expr::Fold(fold, ..) => Some(fold.at.axes()),
            _ => None,
        }
    }
}

/// A scalar for each position of `axes`.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Value {
    pub expr: Expr,
    pub dtype: DType,
    pub axes: AxisSet,
    /// The most reductions on a path from memory to this value.
    pub phase: u32,
    pub facts: Facts,
}

impl Value {
    /// The memory that it is loaded from, or the first row of its table.
    pub fn access(&self) -> Option<&Access> {
        match &self.expr {
            Expr::Load(first) | Expr::Lookup(Table { first, .. }, _) => Some(first),
            _ => None,
        }
    }

    /// The table and the position of a lookup in anything but a vector without gaps. Targets move
    /// those a row at a time.
    pub fn row_lookup(&self) -> Option<(&Table, ValueId)> {
        let Expr::Lookup(table, position) = &self.expr else { return None };
        let is_vector = table.first.at.terms().is_empty() && table.step == self.dtype.size();
        (!is_vector).then_some((table, *position))
    }
}

/// What an effect does with its value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Sink {
    /// Writes it. The access has every axis of the value, and no two positions share a place.
    Store(Access),
    /// Writes it to the row at an `I32` position, unless that is outside the table.
    Scatter(Table, ValueId),
    /// Writes a reduction's result for each piece. Steps along reduced axes count pieces.
    Partial(Access),
    /// Fails the run with the message of the graph's check at this position, unless it is true.
    Check(usize),
}

/// Something that a kernel does.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Effect {
    pub value: ValueId,
    pub sink: Sink,
}

impl Effect {
    /// The memory that the effect writes, or the first row of its table.
    pub fn access(&self) -> Option<&Access> {
        match &self.sink {
            Sink::Store(first) | Sink::Partial(first) | Sink::Scatter(Table { first, .. }, _) => {
                Some(first)
            }
            Sink::Check(_) => None,
        }
    }

    /// The table and the position of a scatter.
    pub fn scatter(&self) -> Option<(&Table, ValueId)> {
        if let Sink::Scatter(table, position) = &self.sink {
            Some((table, *position))
        } else {
            None
        }
    }

    /// Its value, and then any position.
    pub fn operands(&self) -> impl Iterator<Item = ValueId> {
        [self.value].into_iter().chain(self.scatter().map(|entry| entry.1))
    }

    /// The effect on the images of its operands, at what `moved` makes of its place.
    pub fn moved(&self, images: &[ValueId], moved: impl Fn(&Affine) -> Affine) -> Effect {
        let mut sink = self.sink.clone();
        if let Sink::Scatter(_, position) = &mut sink {
            *position = images[position.index()];
        }
        if let Sink::Store(first) | Sink::Scatter(Table { first, .. }, _) = &mut sink {
            first.at = moved(&first.at);
        }
        Effect { value: images[self.value.index()], sink }
    }
}

/// Kernels to run in order, and the memory that they pass values through.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// The kernels.
    pub kernels: Vec<Kernel>,
    /// The size of each [`Buffer::Temp`] in bytes.
    pub temps: Vec<i64>,
}

/// One pass over memory.
#[derive(Clone, Debug, Default)]
pub struct Kernel {
    /// The extent of each axis.
    pub extents: Vec<i64>,
    /// The axes of its loops.
    pub serial: AxisSet,
    /// Every value, operands before users.
    pub values: Vec<Value>,
    /// The stores and checks.
    pub effects: Vec<Effect>,
    /// For a first pass of reductions, the length of a piece along each axis. Each reduction then
    /// covers one piece, and only a [`Sink::Partial`] uses it.
    pub pieces: Option<Vec<i64>>,
    /// Whether to start at the far end, which an earlier kernel has just left in the cache.
    pub backwards: bool,
    /// What the kernel was made from.
    pub origins: BTreeSet<Origin>,
    /// The rewrites that may be applied to it.
    pub switches: Switches,
}

impl Index<ValueId> for Kernel {
    type Output = Value;

    fn index(&self, id: ValueId) -> &Value {
        &self.values[id.index()]
    }
}

impl Kernel {
    /// Every axis but the serial ones.
    pub fn axes(&self) -> AxisSet {
        (0..self.extents.len()).collect::<AxisSet>() - self.serial
    }

    /// Every value with its id.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (ValueId, &Value)> {
        self.values.iter().enumerate().map(|(index, value)| (ValueId(index as u32), value))
    }

    /// The axes and the phase that a value has if it is computed from this kernel's values.
    pub(crate) fn axes_and_phase(&self, expr: &Expr) -> (AxisSet, u32) {
        let operands = || expr.operands().iter().map(|&id| &self[id]);
        let inherited = operands().fold(AxisSet::EMPTY, |axes, operand| axes | operand.axes);
        let phase = operands().map(|operand| operand.phase).max().unwrap_or(0);
        match expr {
            Expr::Index(at) | Expr::Constants(_, at) | Expr::Load(Access { at, .. }) => {
                (at.axes(), 0)
            }
            Expr::Lookup(table, _) => (inherited | table.first.at.axes(), phase),
            Expr::Reduce(_, _, reduced) => (inherited - *reduced, phase + 1),
            Expr::Fold(fold, ..) => (inherited - fold.at.axes(), phase + 1),
            Expr::Carried(carry, _) => {
                (inherited | carry.at.axes() | AxisSet::of(carry.steps), phase)
            }
            Expr::Last(pairs) => (self.spread(pairs[0]), phase + 1),
            _ => (inherited, phase),
        }
    }

    /// What follows from the facts of an expression's operands, which must suit it.
    pub(crate) fn facts_of(&self, expr: &Expr, dtype: DType) -> Facts {
        match expr {
            Expr::Const(bits) => Facts::constant(dtype, *bits),
            Expr::Index(at) => {
                Facts::between(dtype, at.offset as f64, at.max(&self.extents) as f64)
            }
            Expr::Load(_) | Expr::Lookup(..) | Expr::Carried(..) => Facts::of(dtype),
            Expr::Constants(bits, _) | Expr::Entry(bits, _) => Facts::constants(dtype, bits),
            Expr::Last(pairs) => self[pairs[1]].facts,
            Expr::Fold(fold, operands, _) if fold.order.only_adds() => {
                Facts::reduce(Op::Add, dtype, &self[operands[0]].facts, fold.order.length)
            }
            Expr::Fold(..) => Facts::of(dtype),
            Expr::Apply(op, operands) => {
                let known: Vec<Facts> = operands.iter().map(|&id| self[id].facts).collect();
                Facts::apply(*op, self[operands[0]].dtype, dtype, &known)
            }
            Expr::Reduce(op, operand, axes) => {
                Facts::reduce(*op, dtype, &self[*operand].facts, axes.volume(&self.extents))
            }
        }
    }

    /// The axes that one unit of parallel work must cover, up to the length of a piece.
    pub fn tile(&self) -> AxisSet {
        self.reductions().fold(AxisSet::EMPTY, |tile, (id, _)| tile | (self.axes() - self[id].axes))
    }

    /// How much of each tile axis a tile covers. The entries of parallel axes are their extents.
    pub fn tile_extents(&self) -> &[i64] {
        self.pieces.as_deref().unwrap_or(&self.extents)
    }

    /// The elements along the fastest axes, as far as they are parallel.
    pub fn parallel_line(&self) -> i64 {
        let tile = self.tile();
        let fastest = self.axes().iter().rev().take_while(|&axis| !tile.has(axis));
        fastest.collect::<AxisSet>().volume(&self.extents)
    }

    /// The elements that it loads for each position, which are several where codes are packed.
    pub fn breadth(&self) -> i64 {
        self.whole_loads().count().max(1) as i64
    }

    /// The elements that it loads for a tile, which is widened to runs of this many bytes if the
    /// fastest axes are parallel.
    pub fn loaded_for_tile(&self, run: i64) -> i64 {
        let narrowest = self.whole_loads().map(|id| self[id].dtype.size()).min().unwrap_or(1);
        let line = self.parallel_line().min(run / narrowest).max(1);
        self.tile().volume(&self.extents).saturating_mul(line * self.breadth())
    }

    fn whole_loads(&self) -> impl Iterator<Item = ValueId> {
        self.loads().map(|load| load.0).filter(|&id| self.axes().within(self[id].axes))
    }

    /// The axis along which several workers could share a tile, by exchanging their reductions. A
    /// fold's order rules that out, and so does a store that one could make before another's load.
    pub fn spread_axis(&self) -> Option<Axis> {
        let is_plain = self.pieces.is_none()
            && self.serial.is_empty()
            && !self.values.iter().any(|value| matches!(value.expr, Expr::Fold(..)))
            && !self.writes_inputs();
        let longest = self.tile().iter().rev().max_by_key(|&axis| self.extents[axis]);
        longest.filter(|_| is_plain)
    }

    /// Each reduction with the axes that it reduces.
    pub fn reductions(&self) -> impl Iterator<Item = (ValueId, AxisSet)> {
        self.iter().filter_map(|(id, value)| Some((id, value.expr.reduced()?)))
    }

    /// The bytes that a fold's arrays take for each element of the tile, at the most.
    pub fn folded_bytes(&self) -> i64 {
        let bytes = |value: &Value| match &value.expr {
            Expr::Fold(Fold { order, .. }, operands, _) => {
                (order.footprint(operands.len()) * value.dtype.size() - 1) / order.length + 1
            }
            _ => 0,
        };
        self.values.iter().map(bytes).max().unwrap_or(0)
    }

    /// How many times ops and effects use each value.
    pub fn users(&self) -> Vec<u32> {
        let mut users = vec![0; self.values.len()];
        let operands = self.values.iter().flat_map(|value| value.expr.operands());
        let stored = self.effects.iter().flat_map(Effect::operands);
        operands.copied().chain(stored).for_each(|id| users[id.index()] += 1);
        users
    }

    /// The operands of a tree of minima or maxima under a reduction by the same `op`, which can take
    /// them one by one. Only the sign of a zero could differ, and a reduction leaves that open.
    pub fn leaves(&self, op: Op, root: ValueId) -> Vec<ValueId> {
        let (mut waiting, mut leaves) = (vec![root], Vec::new());
        let allowed = self.switches.is_on(Rewrite::FlattenExtremes);
        while let Some(id) = waiting.pop() {
            let has_room = waiting.len() + leaves.len() + 1 < MOST_LEAVES;
            match &self[id].expr {
                Expr::Apply(inner, operands) if *inner == op && allowed && has_room => {
                    waiting.extend(operands.iter().rev())
                }
                _ => leaves.push(id),
            }
        }
        leaves
    }

    /// Each load.
    pub fn loads(&self) -> impl Iterator<Item = (ValueId, &Access)> {
        self.iter().filter_map(|(id, value)| match &value.expr {
            Expr::Load(access) => Some((id, access)),
            _ => None,
        })
    }

    /// Each load, and the first row of each [row lookup](Value::row_lookup).
    pub fn loads_and_rows(&self) -> impl Iterator<Item = (ValueId, &Access)> {
        let rows = self.iter().filter_map(|(id, value)| Some((id, &value.row_lookup()?.0.first)));
        self.loads().chain(rows)
    }

    /// The memory that each load and lookup reads.
    pub fn sources(&self) -> impl Iterator<Item = Buffer> {
        self.values.iter().filter_map(|value| Some(value.access()?.buffer)).flat_map(Buffer::memory)
    }

    /// Each write, with the value that it writes.
    pub fn stores(&self) -> impl Iterator<Item = (ValueId, &Access)> {
        self.effects.iter().filter_map(|effect| Some((effect.value, effect.access()?)))
    }

    /// The most reductions that an effect waits for.
    pub fn effect_phase(&self, effect: &Effect) -> u32 {
        effect.operands().map(|id| self[id].phase).max().unwrap_or(0)
    }

    /// The axes along which an effect acts within one piece.
    pub fn effect_axes(&self, effect: &Effect) -> AxisSet {
        match &effect.sink {
            Sink::Store(access) => access.at.axes(),
            Sink::Scatter(table, position) => {
                table.first.at.axes() | self[*position].axes | self[effect.value].axes
            }
            _ => self[effect.value].axes,
        }
    }

    /// The bytes that the kernel reads.
    pub fn bytes_read(&self) -> i64 {
        let bytes = |value: &Value| {
            let rows = if let Expr::Lookup(table, _) = &value.expr { table.length } else { 1 };
            let all = value.access()?.at.axes().volume(&self.extents).saturating_mul(rows);
            let bytes = all.min(value.axes.volume(&self.extents)) * value.dtype.size();
            Some(match value.access()?.buffer {
                Buffer::Product(product) => bytes / product.columns * product.depth,
                _ => bytes,
            })
        };
        self.values.iter().filter_map(bytes).sum()
    }

    /// The bytes that the kernel writes.
    pub fn bytes_written(&self) -> i64 {
        let bytes = |effect: &Effect| {
            let whole = self.effect_axes(effect);
            let cut = effect.access()?.at.axes() - whole;
            let pieces =
                cut.iter().map(|axis| (self.extents[axis] - 1) / self.tile_extents()[axis] + 1);
            Some(
                whole.volume(&self.extents)
                    * pieces.product::<i64>()
                    * self[effect.value].dtype.size(),
            )
        };
        self.effects.iter().filter_map(bytes).sum()
    }
}
