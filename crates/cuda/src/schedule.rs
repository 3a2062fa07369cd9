//! Spreads a kernel's axes over blocks, threads and registers.
//!
//! Along each axis, a position is `(((trip * blocks + block) * unroll + u) * threads + t) * vector + v`.
//! A thread holds every `u` and `v` in registers, and a block covers whole tiles, so a tile is
//! loaded once, with all of a thread's loads in flight together.

use qfuse_plan::{Axis, AxisSet, Buffer, Kernel};

use crate::LIMITS;
use crate::streams::{Direction, Stream, WIDEST};

/// The threads in a block, unless a tile needs more.
fn block() -> i64 {
    crate::knob("BLOCK", 256)
}
const LARGEST_BLOCK: i64 = 1024;
/// The bytes that a thread has in flight.
const BYTES_PER_THREAD: i64 = 64;
/// Below this many threads in all, a thread takes less so that more of the GPU has work.
const ENOUGH_THREADS: i64 = 1 << 16;
/// The bytes that memory moves at the least, and the bytes in a cache line.
const SECTOR: i64 = 32;
const LINE: i64 = 128;

/// How one axis is split. All but `unroll`, `trips` and `blocks` are powers of two.
#[derive(Clone, Copy, Debug)]
pub struct Split {
    pub vector: i64,
    pub threads: i64,
    pub unroll: i64,
    /// Only a first pass over pieces loops.
    pub trips: i64,
    pub blocks: i64,
    /// The lowest bit of the thread index that belongs to this axis.
    pub shift: u32,
    /// Whether the code finds its block along this axis, and whether it guards against the end.
    pub blocked: bool,
    pub ragged: bool,
}

impl Split {
    /// The positions that a thread holds.
    pub fn registers(&self) -> i64 {
        self.vector * self.unroll
    }

    /// The positions that a block covers.
    pub fn span(&self) -> i64 {
        self.registers() * self.threads * self.trips
    }

    /// The bits of the thread index that belong to this axis.
    pub fn thread_bits(&self) -> i64 {
        (self.threads - 1) << self.shift
    }
}

fn ceil_div(a: i64, b: i64) -> i64 {
    (a - 1) / b + 1
}

fn round_up(n: i64) -> i64 {
    (n.max(1) as u64).next_power_of_two() as i64
}

fn round_down(n: i64) -> i64 {
    1 << n.max(1).ilog2()
}

struct Scheduler<'a> {
    kernel: &'a Kernel,
    /// The streams that have every axis, widest first.
    large: Vec<&'a Stream>,
    splits: Vec<Split>,
}

pub fn schedule(kernel: &Kernel, streams: &[Stream]) -> Vec<Split> {
    let mut large: Vec<&Stream> = streams
        .iter()
        .filter(|s| s.access.at.axes() == kernel.axes() && s.direction != Direction::Partial)
        .collect();
    large.sort_by_key(|stream| std::cmp::Reverse(stream.unit()));
    let one = Split {
        vector: 1,
        threads: 1,
        unroll: 1,
        trips: 1,
        blocks: 1,
        shift: 0,
        blocked: false,
        ragged: false,
    };
    let mut s = Scheduler { kernel, large, splits: vec![one; kernel.extents.len()] };
    if let Some(inner) = kernel.axes().iter().next_back() {
        s.choose_vectors(inner);
        let registers = s.registers_wanted();
        s.cover_tile(inner, registers);
        s.fill_block(registers);
        s.finish(inner);
    }
    s.splits
}

impl Scheduler<'_> {
    fn product(&self, of: impl Fn(&Split) -> i64) -> i64 {
        self.splits.iter().map(of).product()
    }

    /// How many times over what a block has of an axis fits in what it may have.
    fn left(&self, axis: Axis) -> i64 {
        ceil_div(self.kernel.tile_extents()[axis], self.splits[axis].span())
    }

    /// Gives each large stream a vector along its contiguous axis, as far as it is aligned.
    fn choose_vectors(&mut self, inner: Axis) {
        let (kernel, tile) = (self.kernel, self.kernel.tile());
        let mut room = LIMITS.tile / tile.volume(kernel.tile_extents());
        let mut chosen = AxisSet::EMPTY;
        for stream in &self.large {
            let Some(axis) = stream.contiguous_axis().filter(|&axis| !chosen.has(axis)) else {
                continue;
            };
            chosen = chosen | AxisSet::of(axis);
            let divides =
                1 << (kernel.extents[axis] | kernel.tile_extents()[axis]).trailing_zeros();
            let mut vector = round_down(WIDEST / stream.unit())
                .min(divides)
                .min(if axis == inner { 16 } else { 8 });
            vector = vector.min(round_down(64 / self.product(Split::registers)));
            vector = vector.min(round_down(stream.align(vector) / stream.unit()));
            // There may be any number of partial results, and too few for wide loads to matter.
            if axis == 0 && tile.has(axis) && matches!(stream.access.buffer, Buffer::Temp(_)) {
                vector = if kernel.pieces.is_none() { 1 } else { vector };
            }
            // One thread takes a whole group that is only a sector, so that it alone works out the scale.
            let group = kernel.extents[axis];
            if tile == AxisSet::of(axis) && group * stream.unit() == SECTOR && group == 2 * vector {
                vector = group;
            }
            let narrowest = self
                .large
                .iter()
                .filter(|other| other.contiguous_axis() == Some(axis))
                .map(|other| other.unit())
                .min()
                .unwrap_or(1);
            while vector > 1
                && axis == inner
                && self.large.iter().all(|o| o.contiguous_axis().is_none_or(|a| a == axis))
                && vector * narrowest < crate::knob("NARROW", 0)
                && vector * 2 <= divides
                && vector * stream.unit() < 64
                && vector * stream.unit() >= 16
            {
                vector *= 2;
            }
            if !tile.has(axis) && kernel.pieces.is_none() {
                vector = vector.min(round_down(room));
                room /= vector;
            }
            self.splits[axis].vector = vector;
        }
    }

    /// The positions that a thread should hold.
    fn registers_wanted(&self) -> i64 {
        let bytes = |direction| {
            self.large
                .iter()
                .filter(|stream| stream.direction == direction)
                .map(|stream| stream.unit())
                .sum::<i64>()
        };
        let by_bytes = (crate::knob("BYTES", BYTES_PER_THREAD)
            / bytes(Direction::Load).max(bytes(Direction::Store)).max(1))
        .min(crate::knob("REGS", 32));
        let by_work =
            self.kernel.axes().volume(&self.kernel.extents) / crate::knob("ENOUGH", ENOUGH_THREADS);
        // Unrolling a long body further only costs compile time.
        let by_code = crate::knob("CODE", 2048)
            / self
                .kernel
                .values
                .iter()
                .filter(|value| value.axes == self.kernel.axes())
                .count()
                .max(1) as i64;
        round_down(by_bytes.min(by_work).min(by_code)).max(self.product(Split::registers))
    }

    fn cover_tile(&mut self, inner: Axis, registers: i64) {
        let (kernel, tile) = (self.kernel, self.kernel.tile());
        let volume = tile.volume(kernel.tile_extents());
        // Neighbouring threads share a run of memory: a line if the tile leaves room, or a sector.
        for stream in self.large.clone() {
            if let Some(axis) =
                stream.contiguous_axis().filter(|&axis| self.splits[axis].threads == 1)
            {
                let roomy = !tile.has(axis)
                    && (kernel.pieces.is_some()
                        || volume * LINE / stream.unit() <= LIMITS.tile / 4);
                let wanted = round_down(
                    if roomy && (axis == inner || crate::knob("LINES", 0) > 0) {
                        LINE
                    } else if tile.has(axis) && tile != AxisSet::of(axis) {
                        crate::knob("SPAN2", SECTOR)
                    } else {
                        crate::knob("SPAN", SECTOR)
                    } / (stream.unit() * self.splits[axis].vector),
                );
                let parallel: i64 =
                    (kernel.axes() - tile).iter().map(|axis| self.splits[axis].span()).product();
                let room = if tile.has(axis) || kernel.pieces.is_some() {
                    wanted
                } else {
                    round_down(LIMITS.tile / volume / parallel)
                };
                self.splits[axis].threads = wanted
                    .min(room)
                    .min(round_down(self.left(axis)))
                    .min(round_down(block() / self.product(|s| s.threads)));
            }
        }
        let (taken, held) = (self.product(|split| split.threads), self.product(Split::registers));
        let needed: i64 = tile.iter().map(|axis| self.left(axis)).product();
        let each = registers / held;
        let mut spare = round_up(ceil_div(needed, each)).min(LARGEST_BLOCK / taken);
        while spare * taken > block()
            && spare > 1
            && (kernel.pieces.is_some()
                || ceil_div(needed, spare / 2) <= each * crate::knob("STRETCH", 2))
        {
            spare /= 2;
        }
        for axis in tile.iter().rev() {
            let outermost = tile.iter().next() == Some(axis);
            let more = spare.min(if outermost {
                round_up(self.left(axis))
            } else {
                round_down(self.left(axis))
            });
            self.splits[axis].threads *= more;
            spare /= more;
        }
        for axis in tile.iter().rev() {
            let most = if kernel.pieces.is_some() {
                round_down(registers / self.product(Split::registers))
            } else {
                i64::MAX
            };
            let wanted = if axis == 0 { round_up(self.left(axis)) } else { self.left(axis) };
            self.splits[axis].unroll = wanted.min(most);
            self.splits[axis].trips = self.left(axis);
        }
    }

    /// The most that an axis can be grown by, up to `most`, without much of the last block idle.
    /// The outermost axis varies with the batch, so its extent has no say.
    fn growth(&self, axis: Axis, most: i64) -> i64 {
        let left = self.left(axis);
        if axis == 0 {
            return round_down(most);
        }
        let mut factor = round_down(most).min(round_up(left));
        while factor > 1 && ceil_div(left, factor) * factor * 8 > left * 9 {
            factor /= 2;
        }
        factor
    }

    fn fill_block(&mut self, registers: i64) {
        let parallel = self.kernel.axes() - self.kernel.tile();
        // A short contiguous axis goes on in another, so a block takes some of that too.
        for stream in self.large.clone() {
            let Some(axis) = stream.contiguous_axis() else { continue };
            let run = stream.unit() * self.kernel.extents[axis];
            let next = parallel.iter().find(|&next| stream.access.at.step(next) == run);
            if let Some(next) = next.filter(|&next| self.splits[next].threads == 1) {
                let spare = block() / self.product(|split| split.threads);
                self.splits[next].threads =
                    self.growth(next, spare.min(crate::knob("RUN", LINE) / run));
            }
        }
        for axis in parallel.iter().rev() {
            self.splits[axis].threads *=
                self.growth(axis, block() / self.product(|split| split.threads));
        }
        // Unrolling shares the values that lack the axis, so the axis that fewest have goes first.
        let mut order: Vec<Axis> = parallel.iter().rev().collect();
        order.sort_by_key(|&axis| {
            self.kernel.values.iter().filter(|value| value.axes.has(axis)).count()
        });
        for axis in order {
            self.splits[axis].unroll =
                self.growth(axis, registers / self.product(Split::registers));
        }
    }

    fn finish(&mut self, inner: Axis) {
        let (kernel, tile) = (self.kernel, self.kernel.tile());
        // The fastest axis gets the lowest bits, and then the tile, so that shuffles can reduce it.
        let mut order: Vec<Axis> = kernel.axes().iter().rev().collect();
        order.sort_by_key(|&axis| (axis != inner, !tile.has(axis)));
        let mut shift = 0;
        for axis in order {
            let (split, extent) = (&mut self.splits[axis], kernel.extents[axis]);
            split.shift = shift;
            shift += split.threads.ilog2();
            split.blocks = ceil_div(extent, split.span());
            // The outermost axis is the one that varies with the batch, so its code takes any extent.
            let open = axis == 0;
            split.blocked = (open && !tile.has(axis)) || split.blocks > 1;
            split.ragged = extent % split.span() != 0 || (open && split.span() > split.vector);
        }
    }
}
