//! Cuts a kernel's domain into chunks: boxes of whole tiles that suit the cache.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicI64, Ordering};

use qfuse_plan::{Access, Axis, AxisSet, Effect, Expr, Kernel, Sink};

use crate::{FailedCheck, threads};

/// A chunk has at least this many elements, to pay for the calls that run it.
const LEAST: i64 = 1 << 13;
/// A chunk grows up to this many elements to have long runs in memory.
const MOST: i64 = 1 << 17;
/// The runs, in bytes, that the hardware prefetcher follows well, and those that fill cache lines.
const LONG_RUN: i64 = 2048;
const SHORT_RUN: i64 = 128;
/// A chunk has this many elements along the last axis, to fill a vector, before others grow.
const VECTOR: i64 = 16;
/// The most codes in a word.
const PACKED: i64 = 16;
/// A chunk is doubled if that leaves this share of its cache lines for each element, or less.
const WORTH_GROWING: f64 = 0.8;
/// The elements that are walked forwards by a kernel that walks backwards.
const STRETCH: i64 = 1 << 18;
/// A thread is given work for this many elements.
const PER_THREAD: i64 = 1 << 15;

/// A thread takes its share in a few batches, where each would have this many elements.
const BATCH: i64 = 1 << 21;
/// A result of this many bytes wouldn't stay in the cache, so it is written past it. That spares
/// reading each line before it is written.
const STREAMED: i64 = 32 << 20;

/// A fold's pass with fewer results side by side wastes most of a vector.
pub const NARROW: i64 = 8;
/// The rows that a chunk has, if it can, for a fold or a loop that takes each row's elements one by one.
const ABREAST: i64 = 32;
/// Fewer such rows than this are taken one after another.
pub const FEWEST_ABREAST: i64 = 4;

/// A box in a kernel's domain. Along a serial axis it has one step.
#[derive(Clone)]
pub struct Chunk {
    /// The position of its first element.
    pub start: Vec<i64>,
    /// Its extent along each axis.
    pub shape: Vec<i64>,
    /// The axis of the loop that it is in, if that is at an odd step.
    pub odd: Option<Axis>,
}

impl Chunk {
    /// Calls `work` on the chunk at each step of a loop.
    pub fn each_step<E>(
        &self,
        axis: Axis,
        steps: i64,
        mut work: impl FnMut(&Chunk) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut chunk = self.clone();
        (0..steps).try_for_each(|step| {
            (chunk.start[axis], chunk.odd) = (step, (step % 2 == 1).then_some(axis));
            work(&chunk)
        })
    }

    /// Whether the chunk is the first along these axes. Only that one does what doesn't depend on them.
    pub fn leads(&self, axes: AxisSet) -> bool {
        axes.iter().all(|axis| self.start[axis] == 0)
    }
}

/// Where an effect writes, and the axes along which only the leading chunk does it.
///
/// A partial result's steps count pieces, so they are paired with the length that they step over.
#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    pub access: Access,
    per: Vec<i64>,
    pub repeated: AxisSet,
    /// Whether whole cache lines of it are best written past the cache.
    pub streamed: bool,
}

impl Destination {
    /// An access that every chunk makes, with steps that count elements.
    #[cfg(all(target_arch = "x86_64", unix))]
    pub fn plain(access: &Access) -> Destination {
        let (access, per) = (access.clone(), Vec::new());
        Destination { access, per, repeated: AxisSet::EMPTY, streamed: false }
    }

    pub fn of(kernel: &Kernel, effect: &Effect) -> Option<Destination> {
        let access = effect.access()?.clone();
        let mut per = vec![1; kernel.extents.len()];
        if let Sink::Partial(_) = effect.sink {
            kernel.tile().iter().for_each(|axis| per[axis] = kernel.tile_extents()[axis]);
        }
        let (axes, step) = (access.at.axes(), access.at.fastest().map_or(0, |term| term.1));
        let streamed = matches!(effect.sink, Sink::Store(_))
            && axes.volume(&kernel.extents).saturating_mul(step) >= STREAMED;
        Some(Destination {
            repeated: kernel.axes() - axes - kernel.effect_axes(effect),
            access,
            per,
            streamed,
        })
    }

    /// The byte offset of the chunk's first element.
    pub fn offset(&self, chunk: &Chunk) -> i64 {
        let steps = self.access.at.terms().iter().map(|&(axis, step)| match self.per.get(axis) {
            None | Some(1) => chunk.start[axis] * step,
            Some(per) => chunk.start[axis] / per * step,
        });
        self.access.at.offset + steps.sum::<i64>()
    }
}

/// The cache lines that an access touches in a chunk.
fn lines_touched(access: &Access, shape: &[i64]) -> f64 {
    let mut terms = access.at.terms().to_vec();
    terms.sort_by_key(|term| term.1);
    let (mut run, mut runs) = (1, 1);
    for (axis, step) in terms {
        if step <= run + 63 { run += step * (shape[axis] - 1) } else { runs *= shape[axis] }
    }
    (runs * ((run - 1) / 64 + 1)) as f64
}

#[derive(Clone)]
pub struct Chunks {
    extents: Vec<i64>,
    shape: Vec<i64>,
    backwards: bool,
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    pub serial: AxisSet,
    /// How many times over its loops work on each element.
    repeats: i64,
}

impl Chunks {
    pub fn new(kernel: &Kernel) -> Chunks {
        let (mut extents, tile, all) = (kernel.extents.clone(), kernel.tile(), kernel.axes());
        kernel.serial.iter().for_each(|axis| extents[axis] = 1);
        let mut shape: Vec<i64> = (0..extents.len())
            .map(|axis| if tile.has(axis) { kernel.tile_extents()[axis] } else { 1 })
            .collect();
        let accesses: Vec<(AxisSet, &Access)> = (kernel.loads_and_rows().chain(kernel.stores()))
            .map(|(id, access)| (access.at.axes() | kernel[id].axes, access))
            .collect();
        // Packed codes lack the axis that runs within a word.
        let is_large = |axes: AxisSet| {
            (all - axes).iter().all(|axis| axis > 0) && (all - axes).volume(&extents) <= PACKED
        };
        let large: Vec<&Access> =
            accesses.iter().filter(|entry| is_large(entry.0)).map(|entry| entry.1).collect();
        // An unrolled axis makes several elements of each position.
        let alike = |access: &Access| {
            large.iter().filter(|other| other.buffer == access.buffer).count() as i64
        };
        let most =
            MOST / (large.iter().map(|access| alike(access)).max().unwrap_or(1) / 2).clamp(1, 8);
        let grow = |shape: &mut Vec<i64>, axis: usize, factor: i64| {
            let factor = factor.min(most / all.volume(shape)).max(1);
            if !tile.has(axis) {
                shape[axis] = (shape[axis] << factor.ilog2()).min(extents[axis]);
            }
        };
        if let Some(last) = all.iter().next_back().filter(|_| kernel.serial.is_empty()) {
            grow(&mut shape, last, VECTOR);
        }
        for wanted in [SHORT_RUN, LONG_RUN] {
            for access in large.iter().filter(|access| {
                wanted == SHORT_RUN
                    || access.at.fastest().is_some_and(|t| Some(t.0) == all.iter().next_back())
            }) {
                let mut terms = access.at.terms().to_vec();
                terms.sort_by_key(|term| term.1);
                for (axis, step) in terms.into_iter().take_while(|term| term.1 < wanted) {
                    let factor = ((wanted - 1) / (step * shape[axis]) + 1) as u64;
                    grow(&mut shape, axis, factor.next_power_of_two() as i64);
                }
            }
        }
        let is_narrow = |value: &qfuse_plan::Value| matches!(&value.expr, Expr::Fold(fold, ..) if qfuse_ir::fold::results(&fold.order.levels[0]) < NARROW);
        let has_room = tile.volume(&shape) * FEWEST_ABREAST <= MOST;
        let is_transposed = tile.has(0) && !kernel.serial.is_empty();
        let abreast = if has_room && (is_transposed || kernel.values.iter().any(is_narrow)) {
            ABREAST
        } else {
            1
        };
        let least = LEAST.max(tile.volume(&shape) * abreast);
        for axis in all.iter().rev() {
            let factor = ((least - 1) / all.volume(&shape) + 1) as u64;
            grow(&mut shape, axis, factor.next_power_of_two() as i64);
        }
        // A small operand that is strided takes a line for each element, so more work must share it.
        let lines = |shape: &[i64]| {
            let each = accesses.iter().map(|(_, access)| lines_touched(access, shape));
            each.sum::<f64>() / all.volume(shape) as f64
        };
        while kernel.serial.is_empty() {
            let grown = all.iter().map(|axis| {
                let mut larger = shape.clone();
                grow(&mut larger, axis, 2);
                larger
            });
            match grown.min_by(|a, b| lines(a).total_cmp(&lines(b))) {
                Some(larger) if lines(&larger) < WORTH_GROWING * lines(&shape) => shape = larger,
                _ => break,
            }
        }
        let repeats = kernel.serial.iter().map(|axis| kernel.extents[axis]).sum::<i64>().max(1);
        Chunks { extents, shape, backwards: kernel.backwards, serial: kernel.serial, repeats }
    }

    /// The chunks that the kernel would have with a long outermost axis. A choice that is made from
    /// these is the same for every batch size, which then needs no new code.
    #[cfg(all(target_arch = "x86_64", unix))]
    pub fn of_a_large_batch(kernel: &Kernel) -> Chunks {
        let mut large = kernel.clone();
        large.extents.iter_mut().take(1).for_each(|batch| *batch = LEAST.max(*batch));
        Chunks::new(&large)
    }

    /// The extents of a full chunk.
    pub fn shape(&self) -> &[i64] {
        &self.shape
    }

    /// The axes along which there is more than one chunk.
    pub fn cut(&self) -> AxisSet {
        (0..self.shape.len()).filter(|&axis| self.shape[axis] < self.extents[axis]).collect()
    }

    /// The axes along which the last chunk is short. The outermost is the one that varies with the
    /// batch, so it always counts, and its extent is never built into code.
    #[cfg(all(target_arch = "x86_64", unix))]
    pub fn ragged(&self) -> AxisSet {
        let is_ragged = |&axis: &usize| axis == 0 || self.extents[axis] % self.shape[axis] != 0;
        (0..self.shape.len()).filter(is_ragged).collect()
    }

    fn count_along(&self, axis: usize) -> i64 {
        (self.extents[axis] - 1) / self.shape[axis] + 1
    }

    fn locate(&self, mut number: i64, chunk: &mut Chunk) {
        for axis in self.cut().iter().rev() {
            let count = self.count_along(axis);
            chunk.start[axis] = number % count * self.shape[axis];
            chunk.shape[axis] = self.shape[axis].min(self.extents[axis] - chunk.start[axis]);
            number /= count;
        }
    }

    /// The chunk that is visited in this turn. A kernel that walks backwards does so in stretches,
    /// and forwards in each, since that is the way that the hardware prefetches.
    fn in_order(&self, turn: i64, count: i64) -> i64 {
        if !self.backwards {
            return turn;
        }
        let stretch = (STRETCH / self.shape.iter().product::<i64>()).max(1);
        (count - (turn / stretch + 1) * stretch).max(0) + turn % stretch
    }

    /// Calls `work` once for each chunk, from up to `team` threads, or until it fails.
    pub fn for_each(
        &self,
        team: usize,
        work: &(dyn Fn(&Chunk) -> Result<(), FailedCheck> + Sync),
    ) -> Result<(), FailedCheck> {
        let count: i64 = self.cut().iter().map(|axis| self.count_along(axis)).product();
        let elements: i64 = self.extents.iter().product::<i64>().saturating_mul(self.repeats);
        let threads = (elements / PER_THREAD).min(count).clamp(1, team.max(1) as i64);
        // Batches are long enough that threads seldom fault on the same huge page, and short
        // enough that a slow thread doesn't hold up the rest.
        let batch = (count - 1) / (threads * (elements / threads / BATCH).clamp(1, 4)) + 1;
        let (next, failure) = (AtomicI64::new(0), OnceLock::new());
        threads::run(team, threads as usize, &|| {
            let mut chunk =
                Chunk { start: vec![0; self.shape.len()], shape: self.shape.clone(), odd: None };
            loop {
                let first = next.fetch_add(batch, Ordering::Relaxed);
                if first >= count || failure.get().is_some() {
                    return;
                }
                for number in first..count.min(first + batch) {
                    self.locate(self.in_order(number, count), &mut chunk);
                    if let Err(failed) = work(&chunk) {
                        failure.get_or_init(|| failed);
                    }
                }
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}
