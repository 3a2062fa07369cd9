//! Loop nests over a chunk, and the memory that they step through.

use std::sync::Arc;

use qfuse_ir::DType;
use qfuse_plan::{Access, Affine, Axis, AxisSet};

use super::copy::LARGEST;
use crate::chunk::{Chunks, Destination};

/// Memory with an element for each position of a chunk.
#[derive(Clone, Debug, PartialEq)]
pub enum Memory {
    /// Part of a buffer, which moves with the chunk.
    Buffer(Destination),
    /// Offsets into scratch memory, from the chunk's first position. A serial axis counts only
    /// whether its step is odd, so that a loop takes turns between two arrays.
    Scratch(Affine),
    /// Offsets into bytes that the schedule holds.
    Constants(Arc<[u8]>, Affine),
}

impl Memory {
    pub fn of(access: &Access) -> Memory {
        Memory::Buffer(Destination::plain(access))
    }

    /// A list of constants, at a position that counts them.
    pub fn constants(dtype: DType, bits: &[u64], position: Affine) -> Memory {
        let bytes =
            bits.iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(dtype.size() as usize));
        let mut at = Affine::default();
        at.add_scaled(&position, dtype.size());
        Memory::Constants(bytes.collect(), at)
    }

    /// The memory `bytes` further on.
    pub fn shifted(&self, bytes: i64) -> Memory {
        let mut memory = self.clone();
        match &mut memory {
            Memory::Buffer(destination) => destination.access.at.offset += bytes,
            Memory::Scratch(at) | Memory::Constants(_, at) => at.offset += bytes,
        }
        memory
    }

    pub fn is_streamed(&self) -> bool {
        matches!(self, Memory::Buffer(destination) if destination.streamed)
    }

    pub fn at(&self) -> &Affine {
        match self {
            Memory::Buffer(destination) => &destination.access.at,
            Memory::Scratch(at) | Memory::Constants(_, at) => at,
        }
    }
}

/// A loop over one axis, or over several that step as one.
#[derive(Clone, Copy, Debug)]
pub struct Loop {
    pub axes: AxisSet,
    /// The axis whose step is the loop's.
    pub inner: Option<Axis>,
    /// The count in a full chunk.
    pub count: i64,
    /// The outermost axis, if a chunk may be short along it, with the count for each of its positions.
    pub ragged: Option<(Axis, i64)>,
}

impl Loop {
    pub const ONCE: Loop = Loop { axes: AxisSet::EMPTY, inner: None, count: 1, ragged: None };

    /// The count in a chunk that has this extent along each axis.
    pub fn count(&self, extent: &impl Fn(Axis) -> i64) -> i64 {
        self.ragged.map_or(self.count, |(axis, each)| extent(axis) * each)
    }

    pub fn step(&self, at: &Affine) -> i64 {
        self.inner.map_or(0, |axis| at.step(axis))
    }

    /// One loop that runs over this one and `outer`. This one must not be ragged.
    pub fn under(self, outer: Loop) -> Loop {
        let ragged = outer.ragged.map(|(axis, each)| (axis, each * self.count));
        Loop {
            axes: self.axes | outer.axes,
            inner: self.inner,
            count: self.count * outer.count,
            ragged,
        }
    }
}

/// The fewest loops over `order`, outermost first, that step through all of `memories` evenly.
/// There are at least two.
pub fn nest(
    chunks: &Chunks,
    order: impl DoubleEndedIterator<Item = Axis>,
    memories: &[&Affine],
) -> Vec<Loop> {
    let mut loops: Vec<Loop> = Vec::new();
    for axis in order.rev().filter(|&axis| chunks.shape()[axis] > 1) {
        let ragged = chunks.ragged().has(axis).then_some((axis, 1));
        let next = Loop {
            axes: AxisSet::of(axis),
            inner: Some(axis),
            count: chunks.shape()[axis],
            ragged,
        };
        match loops.last_mut() {
            Some(last)
                if last.ragged.is_none()
                    && memories.iter().all(|at| at.step(axis) == last.step(at) * last.count) =>
            {
                *last = last.under(next);
            }
            _ => loops.push(next),
        }
    }
    loops.resize(loops.len().max(2), Loop::ONCE);
    loops.reverse();
    loops
}

/// Makes a short innermost loop that has no gaps at either end of a copy into one element. It
/// returns the size of an element from then on.
pub fn join_short_run(loops: &mut Vec<Loop>, size: i64, ends: [&Affine; 2]) -> i64 {
    let is_short_run = |run: &mut Loop| {
        let (bytes, is_dense) = (run.count * size, ends.iter().all(|at| run.step(at) == size));
        is_dense && run.ragged.is_none() && bytes <= LARGEST && bytes.count_ones() == 1
    };
    let Some(run) = loops.pop_if(is_short_run) else { return size };
    loops.insert(0, Loop::ONCE);
    size * run.count
}
