//! The first schedule of a kernel, by rules that suit plain layouts.

use qfuse_plan::{Axis, AxisSet, Buffer, Expr, Kernel};

use super::cost::instructions;
use super::{
    LARGEST_BLOCK, Split, ceil_div, finish, is_free, longest_vector, round_down, round_up,
    usual_order,
};
use crate::sharing::{self, TURNS};
use crate::streams::{Direction, LINE, SECTOR, Stream, WIDEST};
use crate::{CLUSTERED, LARGEST_CLUSTER, TILE};

/// The threads in a block, unless a tile needs more.
const BLOCK: i64 = 128;
/// The most before a tile's threads hold more instead, since two such blocks fit on a multiprocessor.
const LARGE_BLOCK: i64 = 256;
/// The bytes that a thread has in flight.
const BYTES_PER_THREAD: i64 = 64;
/// The most positions that a thread holds by choice, and the most ops that it is unrolled to.
const POSITIONS_PER_THREAD: i64 = 32;
const UNROLLED_OPS: i64 = 2048;
/// Below this many threads in all, a thread takes less so that more of the GPU has work.
const ENOUGH_THREADS: i64 = 1 << 16;
/// The columns of a narrow tensor are spread over this many blocks, however short that makes a run.
const ENOUGH_BLOCKS: i64 = 32;
/// The most columns that a thread reduces at once, since threads combine and scale each one apart.
const COLUMNS_PER_THREAD: i64 = 4;

/// The most positions that a thread holds so as to keep a fold in its registers.
const LONGEST_CHAIN: i64 = 64;
/// The shared memory that a block's folds take by choice.
const FOR_FOLDS: i64 = 32 << 10;

struct Scheduler<'a> {
    kernel: &'a Kernel,
    /// The streams that have every axis, widest first.
    large: Vec<&'a Stream>,
    /// The most that a block has of each axis.
    extents: Vec<i64>,
    has_cluster: bool,
    splits: Vec<Split>,
}

/// A block's part of each axis.
fn extents_in_block(kernel: &Kernel, spread: Option<Axis>) -> Vec<i64> {
    let mut extents = kernel.tile_extents().to_vec();
    if let Some(axis) = spread {
        let whole = if axis == 0 { round_up(extents[0]) } else { extents[axis] };
        extents[axis] = ceil_div(whole, LARGEST_CLUSTER);
    }
    extents
}

pub fn splits(kernel: &Kernel, streams: &[Stream], spread: Option<Axis>) -> Vec<Split> {
    let mut large: Vec<&Stream> = streams
        .iter()
        .filter(|s| s.axes() == kernel.axes() && s.direction != Direction::Partial)
        .collect();
    large.sort_by_key(|stream| std::cmp::Reverse(stream.unit()));
    let one = Split {
        vector: 1,
        threads: 1,
        unroll: 1,
        apart: None,
        trips: 1,
        blocks: 1,
        tail: 0,
        shift: 0,
        blocked: false,
        ragged: false,
    };
    let extents = extents_in_block(kernel, spread);
    let mut s = Scheduler {
        kernel,
        large,
        extents,
        has_cluster: spread.is_some(),
        splits: vec![one; kernel.extents.len()],
    };
    kernel.serial.iter().for_each(|axis| s.splits[axis].trips = kernel.extents[axis]);
    if let Some(inner) = kernel.axes().iter().next_back() {
        s.choose_vectors(inner);
        let is_settled = s.hold_chains(inner);
        if !streams.iter().any(|stream| matches!(stream.access.buffer, Buffer::Product(_))) {
            s.share_draws();
        }
        let registers = s.registers_wanted(inner);
        // A loop is bound by its arithmetic, of which there is least when few threads share a tile.
        if kernel.serial.is_empty() {
            s.large.clone().into_iter().for_each(|stream| s.share_run(stream, inner));
        }
        if !is_settled {
            s.cover_tile(registers);
        }
        s.fill_block(registers);
        finish(kernel, &mut s.splits, &usual_order(kernel));
    }
    s.splits
}

impl Scheduler<'_> {
    fn product(&self, of: impl Fn(&Split) -> i64) -> i64 {
        self.splits.iter().map(of).product()
    }

    /// How many times over what a block has of an axis fits in what it may have.
    fn left(&self, axis: Axis) -> i64 {
        ceil_div(self.extents[axis], self.splits[axis].span())
    }

    /// Whether reductions run across the fastest axis, and not along it.
    fn reduces_columns(&self, inner: Axis) -> bool {
        let tile = self.kernel.tile();
        !tile.is_empty() && !tile.has(inner)
    }

    fn most_positions(&self) -> i64 {
        match self.has_cluster {
            true => CLUSTERED / self.kernel.breadth(),
            false => TILE.min(FOR_FOLDS / self.kernel.folded_bytes().max(1)),
        }
    }

    /// The most positions that a block may have of the parallel axes.
    fn parallel_room(&self) -> i64 {
        let (kernel, tile) = (self.kernel, self.kernel.tile());
        let room = self.most_positions() / tile.volume(&self.extents);
        let parallel = (kernel.axes() - tile).volume(&kernel.extents);
        // Where the outermost axis is parallel, the batch mustn't decide the code.
        if tile.has(0) { room.min(parallel / ENOUGH_BLOCKS) } else { room }
    }

    /// The least vector with which every store along an axis is of whole words.
    fn vector_for_words(&self, axis: Axis) -> i64 {
        let stores = self.large.iter().filter(|stream| stream.is_written());
        let along = stores.filter(|stream| stream.contiguous_axis() == Some(axis));
        along.map(|stream| 4 >> stream.unit().trailing_zeros().min(2)).max().unwrap_or(1)
    }

    /// Gives each large stream a vector along its contiguous axis.
    fn choose_vectors(&mut self, inner: Axis) {
        let (kernel, tile) = (self.kernel, self.kernel.tile());
        let mut room = self.parallel_room();
        let mut chosen = AxisSet::EMPTY;
        for stream in &self.large {
            let Some(axis) = stream.contiguous_axis().filter(|&axis| !chosen.has(axis)) else {
                continue;
            };
            chosen = chosen | AxisSet::of(axis);
            let divides = longest_vector(kernel, axis);
            let most = match axis == inner {
                true if self.reduces_columns(inner) && kernel.pieces.is_none() => {
                    COLUMNS_PER_THREAD
                }
                true => 16,
                false => 8,
            };
            let mut vector = round_down(WIDEST / stream.unit()).min(divides).min(most);
            vector = vector.min(round_down(64 / self.product(Split::registers)));
            // A load may start anywhere, and so may a store that can be staged.
            if stream.row.is_some()
                || kernel.updates(stream.access.buffer)
                || (stream.is_written() && !is_free(kernel))
            {
                vector = vector.min(round_down(stream.align(vector) / stream.unit()));
            }
            // Stores of single bytes cost more than loads of a whole sector.
            if axis == inner && vector * stream.unit() == WIDEST && vector < divides {
                vector = vector.max(self.vector_for_words(axis).min(2 * vector));
            }
            // There may be any number of partial results, and too few for wide loads to matter.
            if axis == 0 && tile.has(axis) && matches!(stream.access.buffer, Buffer::Temp(_)) {
                vector = if kernel.pieces.is_none() { 1 } else { vector };
            }
            // One thread takes a whole group that is only a sector, so that it alone works out the scale.
            let group = kernel.extents[axis];
            if tile == AxisSet::of(axis) && group * stream.unit() == SECTOR && group == 2 * vector {
                vector = group;
            }
            if !tile.has(axis) && kernel.pieces.is_none() {
                vector = vector.min(round_down(room));
                room /= vector;
            }
            self.splits[axis].vector = vector;
        }
    }

    /// Gives each thread all that one result of a fold's first level takes in, where such chains
    /// are few and long. They would otherwise pass through shared memory, and leave threads idle.
    fn hold_chains(&mut self, inner: Axis) -> bool {
        let (kernel, tile) = (self.kernel, self.kernel.tile());
        let first = kernel.values.iter().find_map(|value| match &value.expr {
            Expr::Fold(fold, ..) => Some(&fold.order.levels[0][..]),
            _ => None,
        });
        let (Some([pass]), &[axis]) = (first, &tile.iter().collect::<Vec<_>>()[..]) else {
            return false;
        };
        let (chains, run) = (pass.results(), &pass.runs[0]);
        let length = kernel.extents[axis] / chains;
        let is_columns = chains == 1 && axis != inner;
        let is_vectors = axis == inner
            && run.step == 1
            && chains == BLOCK
            && run.turns <= self.splits[axis].vector;
        if length > LONGEST_CHAIN || !kernel.serial.is_empty() || !(is_columns || is_vectors) {
            return false;
        }
        self.splits[inner].vector = match is_columns {
            true => self.splits[inner].vector.min(round_down(LONGEST_CHAIN / length)),
            false => round_down(run.turns),
        };
        self.splits[axis].threads = chains;
        self.splits[axis].unroll = self.left(axis);
        true
    }

    /// Gives a thread the elements that share a block of random words, if a block has room for that.
    fn share_draws(&mut self) {
        let (kernel, tile) = (self.kernel, self.kernel.tile());
        let Some((axis, apart)) = sharing::shared(kernel) else { return };
        let parallel: i64 =
            (kernel.axes() - tile).iter().map(|axis| self.splits[axis].vector).product();
        let has_room = tile.volume(&kernel.extents) * parallel * TURNS <= self.most_positions()
            && self.product(Split::registers) * TURNS <= 2 * POSITIONS_PER_THREAD;
        let split = &mut self.splits[axis];
        if has_room && apart % split.vector == 0 {
            (split.unroll, split.apart) = (TURNS, Some(apart));
        }
    }

    /// The most threads that may still be added along an axis.
    fn room(&self, axis: Axis) -> i64 {
        let split = self.splits[axis];
        split.apart.map_or(i64::MAX, |apart| {
            1 << (apart / (split.vector * split.threads)).trailing_zeros()
        })
    }

    /// The positions that a thread should hold.
    fn registers_wanted(&self, inner: Axis) -> i64 {
        let bytes = |direction| {
            self.large
                .iter()
                .filter(|stream| stream.direction == direction)
                .map(|stream| stream.unit())
                .sum::<i64>()
        };
        // Stores are quickest from short threads, and reductions of columns from tall ones.
        let by_bytes =
            BYTES_PER_THREAD / bytes(Direction::Load).max(2 * bytes(Direction::Store)).max(1);
        let height = if self.reduces_columns(inner) { 2 } else { 1 };
        let (kernel, loops) = (self.kernel, !self.kernel.serial.is_empty());
        let by_bytes = if loops { POSITIONS_PER_THREAD } else { by_bytes };
        let by_work = kernel.axes().volume(&kernel.extents) / ENOUGH_THREADS;
        let ops = kernel.values.iter().filter(|value| kernel.axes().within(value.axes));
        let by_code = UNROLLED_OPS / ops.map(instructions).sum::<f64>().max(1.0) as i64;
        let most = by_work.min(by_code).min(self.most_positions() / BLOCK);
        round_down((POSITIONS_PER_THREAD.min(by_bytes) * height).min(most))
            .max(self.product(Split::registers))
    }

    /// Neighbouring threads share a run of memory: a line if the tile leaves room, or else less.
    fn share_run(&mut self, stream: &Stream, inner: Axis) {
        let (kernel, tile) = (self.kernel, self.kernel.tile());
        let Some(axis) = stream.contiguous_axis().filter(|&axis| self.splits[axis].threads == 1)
        else {
            return;
        };
        let (volume, in_pieces) = (tile.volume(&self.extents), kernel.pieces.is_some());
        let roomy = !tile.has(axis) && (in_pieces || volume * LINE / stream.unit() <= TILE / 4);
        let run = match axis == inner {
            true if roomy => LINE,
            true => 2 * SECTOR,
            false => SECTOR,
        };
        let mut threads = run / (stream.unit() * self.splits[axis].vector);
        if !tile.has(axis) && !in_pieces {
            let parallel: i64 =
                (kernel.axes() - tile).iter().map(|axis| self.splits[axis].span()).product();
            threads = threads.min(self.parallel_room() / parallel);
        }
        let spare = LARGE_BLOCK / self.product(|split| split.threads);
        self.splits[axis].threads =
            round_down(threads.min(self.left(axis)).min(spare).min(self.room(axis)));
    }

    fn cover_tile(&mut self, registers: i64) {
        let (kernel, tile) = (self.kernel, self.kernel.tile());
        let (taken, held) = (self.product(|split| split.threads), self.product(Split::registers));
        let needed: i64 = tile.iter().map(|axis| self.left(axis)).product();
        let each = registers / held;
        // The vectors that a thread may hold, where that keeps a block from growing past large.
        let most_each = (4 * each).min(2 * POSITIONS_PER_THREAD / held).max(each);
        // Threads hold an eighth more than they should, sooner than double in number.
        let mut spare = round_up(ceil_div(needed * 8, each * 9)).min(LARGEST_BLOCK / taken);
        while spare * taken > LARGE_BLOCK
            && spare > 1
            && (kernel.pieces.is_some() || ceil_div(needed, spare / 2) <= most_each)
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
        let (left, most) = (self.left(axis), most.min(self.room(axis)));
        if axis == 0 {
            return round_down(most);
        }
        let mut factor = round_down(most).min(round_up(left));
        while factor > 1 && ceil_div(left, factor) * factor * 16 > left * 17 {
            factor /= 2;
        }
        factor
    }

    /// Adds threads along parallel axes, until a block has a line of a stream in a row.
    fn lengthen_runs(&mut self, stream: &Stream) {
        let mut terms = stream.access.at.terms().to_vec();
        terms.sort_by_key(|term| term.1);
        let mut run = stream.unit();
        for (axis, step) in terms {
            if step != run {
                break;
            }
            if !self.kernel.tile().has(axis) {
                let spare = BLOCK / self.product(|split| split.threads);
                let short = LINE / (run * self.splits[axis].span());
                self.splits[axis].threads *= self.growth(axis, spare.min(short));
            }
            run *= self.splits[axis].span().min(self.kernel.extents[axis]);
        }
    }

    fn fill_block(&mut self, registers: i64) {
        let parallel = self.kernel.axes() - self.kernel.tile();
        for stream in self.large.clone() {
            self.lengthen_runs(stream);
        }
        for axis in parallel.iter().rev() {
            self.splits[axis].threads *=
                self.growth(axis, BLOCK / self.product(|split| split.threads));
        }
        // Unrolling shares the values that lack the axis, so the axis that fewest have goes first.
        let mut order: Vec<Axis> =
            parallel.iter().rev().filter(|&axis| self.splits[axis].apart.is_none()).collect();
        order.sort_by_key(|&axis| {
            self.kernel.values.iter().filter(|value| value.axes.has(axis)).count()
        });
        for axis in order {
            self.splits[axis].unroll =
                self.growth(axis, registers / self.product(Split::registers));
        }
    }
}
