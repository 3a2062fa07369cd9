//! Groups a kernel's loads and stores into streams that a thread can move as vectors.

use qfuse_ir::{DType, Graph, Residence};
use qfuse_plan::{Access, Affine, Axis, AxisSet, Buffer, Kernel, Sink, Table, ValueId};

use crate::schedule::Split;

/// The widest access, and the alignment of every output and temporary.
pub const WIDEST: i64 = 16;
/// The bytes that memory moves at the least, and the bytes in a cache line.
pub const SECTOR: i64 = 32;
pub const LINE: i64 = 128;
pub const WARP: i64 = 32;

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

/// How a thread moves one run of a stream: the positions of a vector.
#[derive(Clone, Copy)]
pub enum Transfer {
    /// One position at a time, and each of its elements apart.
    Elements { vector: i64 },
    /// As words, in pieces of `align` bytes.
    Words { vector: i64, align: i64 },
    /// By loading the aligned chunks that it overlaps, and shifting it out of them. It starts at a
    /// multiple of `align`, and `skew` bytes into a chunk if that is the same for all.
    Skewed { vector: i64, chunk: i64, align: i64, skew: Option<i64> },
}

impl Transfer {
    /// The positions of a run, if it moves as words.
    pub fn word_vector(self) -> Option<i64> {
        match self {
            Transfer::Elements { .. } => None,
            Transfer::Words { vector, .. } | Transfer::Skewed { vector, .. } => Some(vector),
        }
    }

    /// The accesses to memory that a run takes, and its instructions in all.
    pub fn accesses(self, stream: &Stream) -> (i64, i64) {
        match self {
            Transfer::Elements { vector } => {
                (vector * stream.values.len() as i64, vector * stream.values.len() as i64)
            }
            Transfer::Words { vector, align } => {
                let pieces = vector * stream.unit() / align;
                (pieces, if align < 4 { 2 * pieces } else { pieces })
            }
            Transfer::Skewed { vector, chunk, align, skew } => {
                let bytes = vector * stream.unit();
                let chunks = (skew.unwrap_or(chunk - align) + bytes - 1) / chunk + 1;
                let shifts = if skew.is_some() {
                    1
                } else {
                    (chunk / align).ilog2().min(chunk.ilog2() - 1) as i64
                };
                (chunks, chunks + shifts * (bytes + 3) / 4 + if skew.is_some() { 0 } else { 4 })
            }
        }
    }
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
    /// The widest aligned chunk that can be read around its last element, within the buffer.
    last_chunk: i64,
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

    /// The positions of a thread's run.
    pub fn vector(&self, splits: &[Split]) -> i64 {
        self.contiguous_axis().map_or(1, |axis| splits[axis].vector)
    }

    /// `staged` is the alignment of its runs in shared memory, if it goes through that.
    pub fn transfer(&self, splits: &[Split], staged: Option<i64>) -> Transfer {
        let (vector, size) = (self.vector(splits), self.dtype.size());
        let (bytes, align) = (self.unit() * vector, staged.unwrap_or_else(|| self.align(vector)));
        let has_tail = self.contiguous_axis().is_some_and(|axis| splits[axis].tail > 0);
        // Bytes are worth computing as words even if they are stored one by one.
        let is_worth_words = bytes > size && (align > size || (self.is_written() && size == 1));
        // And so is a lone integer, since it may be made of fields.
        let is_lone = self.direction == Direction::Store && self.dtype.is_int() && bytes == size;
        let is_worth_words = is_worth_words || (is_lone && matches!(size, 1 | 4));
        let plain = match is_worth_words && (staged.is_some() || !has_tail) {
            true => Transfer::Words { vector, align },
            false => Transfer::Elements { vector },
        };
        if self.direction != Direction::Load || staged.is_some() || bytes < 4 || bytes == size {
            return plain;
        }
        let whole = (bytes as u64).next_power_of_two() as i64;
        let (chunk, align) = (whole.min(WIDEST), self.align_of_start(vector));
        let unmoved = Affine::clone(&self.access.at).shifted(-self.access.at.offset);
        let is_regular = self.bits_at(&unmoved, vector, self.base_align) % chunk == 0;
        let skewed = match is_regular {
            true => {
                Transfer::Skewed { vector, chunk, align, skew: Some(self.access.at.offset % chunk) }
            }
            false => Transfer::Skewed {
                vector,
                chunk: (whole / 2).clamp(4, WIDEST).max(align),
                align,
                skew: None,
            },
        };
        let cost = |transfer: Transfer| 3 * transfer.accesses(self).0 + transfer.accesses(self).1;
        let is_inside =
            matches!(skewed, Transfer::Skewed { chunk, .. } if chunk <= self.last_chunk);
        if is_inside && cost(skewed) < cost(plain) { skewed } else { plain }
    }

    /// Its place, with a row that is looked up taken to be far from every other. So is a step that
    /// varies with the batch, whose size mustn't decide the code.
    pub fn walk(&self) -> Affine {
        let mut at = self.access.at.clone();
        let varying = at.axes().iter().filter(|&axis| varies_with_batch(&at, axis)).collect();
        for axis in (self.across_rows | varying).iter() {
            at = at.pin(axis, 0);
            at.add_term(axis, 1 << (24 + axis % 24));
        }
        at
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

    /// The alignment of the start and the end of each run of `vector` positions.
    pub fn align(&self, vector: i64) -> i64 {
        self.align_at(&self.access.at, vector, self.base_align)
    }

    /// The same, if it lay at `at` from an address with this alignment.
    pub fn align_at(&self, at: &Affine, vector: i64, base_align: i64) -> i64 {
        1 << (self.bits_at(at, vector, base_align) | (self.unit() * vector)).trailing_zeros()
    }

    fn align_of_start(&self, vector: i64) -> i64 {
        1 << self.bits_at(&self.access.at, vector, self.base_align).trailing_zeros()
    }

    /// Each run starts at a multiple of the lowest of these bits.
    fn bits_at(&self, at: &Affine, vector: i64, base_align: i64) -> i64 {
        let along = self.contiguous_axis();
        let step =
            |&(axis, step): &(Axis, i64)| if Some(axis) == along { step * vector } else { step };
        let bits = base_align | at.offset | WIDEST | self.row.map_or(0, |row| row.step);
        at.terms().iter().map(step).fold(bits, |a, b| a | b)
    }
}

/// Whether the step along an axis passes over the outermost one, and so holds its extent.
pub fn varies_with_batch(at: &Affine, axis: Axis) -> bool {
    axis > 0 && (1..at.step(axis)).contains(&at.step(0))
}

/// The offset at which each thread of the first warp starts.
pub fn first_warp(at: &Affine, splits: &[Split]) -> [i64; WARP as usize] {
    let along = |thread: i64, &(axis, step): &(Axis, i64)| {
        let split: Split = splits[axis];
        ((thread & split.thread_bits()) >> split.shift) * split.vector * step
    };
    std::array::from_fn(|thread| at.terms().iter().map(|term| along(thread as i64, term)).sum())
}

pub fn base_align(graph: &Graph, buffer: Buffer) -> i64 {
    let Buffer::Input(position) = buffer else { return WIDEST };
    match graph.inputs()[position].residence {
        Residence::Device { align } => align.min(WIDEST),
        Residence::Host => WIDEST,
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
        let is_on_host = matches!(access.buffer, Buffer::Input(n) if graph.inputs()[n].residence == Residence::Host);
        let (direction, base_align) = (
            if is_on_host { Direction::Host } else { direction },
            base_align(graph, access.buffer),
        );
        streams.push(Stream {
            direction,
            access: access.clone(),
            dtype,
            values: vec![id],
            read_later: read_later(access.buffer),
            row,
            base_align,
            last_chunk: WIDEST,
            across_rows,
        });
    }
    for stream in &mut streams {
        let layout = match stream.access.buffer {
            Buffer::Input(position) => &graph.inputs()[position].layout,
            Buffer::Output(position) => &graph.outputs()[position].layout,
            // A temporary has room after it, and a product is staged.
            _ => continue,
        };
        let end = stream.access.at.offset + stream.reach(&kernel.extents) + stream.unit();
        let passes_the_end = |chunk: i64| {
            let align = chunk.min(stream.base_align);
            (end + align - 1) / align * align + chunk - align > layout.span() * stream.dtype.size()
        };
        while stream.last_chunk > 1 && passes_the_end(stream.last_chunk) {
            stream.last_chunk /= 2;
        }
    }
    streams
}
