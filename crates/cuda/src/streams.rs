//! Groups a kernel's loads and stores into streams that a thread can move as vectors.

use qfuse_ir::{DType, Graph, Residence};
use qfuse_plan::{Access, Axis, AxisSet, Buffer, Kernel, Sink, Table, ValueId};

use crate::schedule::Split;

/// The widest access, and the alignment of every output and temporary.
pub const WIDEST: i64 = 16;
/// The bytes that memory moves at the least, and the bytes in a cache line.
pub const SECTOR: i64 = 32;
pub const LINE: i64 = 128;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    Load,
    /// A load of one element of host memory, which arrives as a parameter.
    Host,
    Store,
    Partial,
}

/// The row at a position, out of `length` that are `step` bytes apart.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Row {
    pub position: ValueId,
    pub step: i64,
    pub length: i64,
}

/// One access, or several whose elements take turns in memory.
pub struct Stream {
    pub direction: Direction,
    /// The first of them.
    pub access: Access,
    pub dtype: DType,
    pub values: Vec<ValueId>,
    /// For a row lookup or a scatter, which row it is. The access is then to the first.
    pub row: Option<Row>,
    /// Whether a later kernel of the plan reads the buffer.
    pub read_later: bool,
    /// The alignment of the buffer.
    pub base_align: i64,
    /// The axes along which the row changes.
    across_rows: AxisSet,
}

impl Stream {
    /// The bytes for each position.
    pub fn unit(&self) -> i64 {
        self.dtype.size() * self.values.len() as i64
    }

    /// The axes that its place depends on.
    pub fn axes(&self) -> AxisSet {
        self.access.at.axes() | self.across_rows
    }

    /// The most bytes that it moves from its first element, over these extents.
    pub fn reach(&self, extents: &[i64]) -> i64 {
        let last_row = self.row.map_or(0, |row| (row.length - 1) * row.step);
        last_row + self.access.at.max(extents) - self.access.at.offset
    }

    /// Its values, and then the position of any row.
    pub fn operands(&self) -> impl Iterator<Item = ValueId> {
        self.values.iter().copied().chain(self.row.map(|row| row.position))
    }

    pub fn is_written(&self) -> bool {
        matches!(self.direction, Direction::Store | Direction::Partial)
    }

    /// The positions that a thread moves in one statement, if it moves them as whole words.
    pub fn word_vector(&self, splits: &[Split]) -> Option<i64> {
        let vector = self.contiguous_axis().map_or(1, |axis| splits[axis].vector);
        (self.align(vector) >= 4 && self.unit() * vector > self.dtype.size()).then_some(vector)
    }

    /// The axis along which the stream has no gaps.
    pub fn contiguous_axis(&self) -> Option<Axis> {
        self.access
            .at
            .fastest()
            .filter(|term| term.1 == self.unit() && self.direction != Direction::Partial)
            .map(|term| term.0)
            .filter(|&axis| !self.across_rows.has(axis))
    }

    /// The alignment of each run of `vector` positions along the contiguous axis.
    pub fn align(&self, vector: i64) -> i64 {
        let step = |&(axis, step): &(Axis, i64)| {
            if Some(axis) == self.contiguous_axis() { step * vector } else { step }
        };
        let bits = self
            .access
            .at
            .terms()
            .iter()
            .map(step)
            .fold(self.base_align | self.access.at.offset | WIDEST, |a, b| a | b);
        let bits = bits | (self.unit() * vector) | self.row.map_or(0, |row| row.step);
        1 << bits.trailing_zeros()
    }
}

pub fn streams(graph: &Graph, kernel: &Kernel, read_later: impl Fn(Buffer) -> bool) -> Vec<Stream> {
    let row = |(&Table { step, length, .. }, position): (&Table, _)| Row { position, step, length };
    let loads = kernel
        .loads_and_rows()
        .map(|(id, access)| (Direction::Load, id, access, kernel[id].row_lookup().map(row)));
    let stores = kernel.effects.iter().filter_map(|effect| {
        let is_partial = matches!(effect.sink, Sink::Partial(_));
        let direction = if is_partial { Direction::Partial } else { Direction::Store };
        Some((direction, effect.value, effect.access()?, effect.scatter().map(row)))
    });
    let mut accesses: Vec<_> = loads.chain(stores).collect();
    accesses.sort_by_key(|&(direction, _, Access { buffer, at }, row)| {
        (buffer, direction, row, at.terms(), at.offset)
    });
    let mut streams: Vec<Stream> = Vec::new();
    for (direction, id, access, row) in accesses {
        let dtype = kernel[id].dtype;
        let across = |row: Row| kernel[row.position].axes | (kernel[id].axes - access.at.axes());
        let across_rows = row.map_or(AxisSet::EMPTY, across);
        let follows = |last: &&mut Stream| {
            (last.direction, last.dtype, last.access.buffer, last.access.at.terms())
                == (direction, dtype, access.buffer, access.at.terms())
                && (last.row, last.across_rows) == (row, across_rows)
                && access.at.offset == last.access.at.offset + last.unit()
                && access.at.fastest().is_some_and(|term| last.unit() < term.1)
        };
        if let Some(last) = streams.last_mut().filter(follows) {
            last.values.push(id);
            continue;
        }
        let (direction, base_align) = match access.buffer {
            Buffer::Input(position) => match graph.inputs()[position].residence {
                Residence::Device { align } => (direction, align.min(WIDEST)),
                Residence::Host => (Direction::Host, WIDEST),
            },
            _ => (direction, WIDEST),
        };
        streams.push(Stream {
            direction,
            access: access.clone(),
            dtype,
            values: vec![id],
            read_later: read_later(access.buffer),
            row,
            base_align,
            across_rows,
        });
    }
    streams
}
