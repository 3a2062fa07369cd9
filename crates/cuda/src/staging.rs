//! Decides which stores go through shared memory, and how they are laid out there.
//!
//! A warp's store costs about as much for each cache line that it touches. Threads are arranged for
//! the loads, so they may write a transposed result a few bytes to a line. A block
//! gathers such a stream in the order that it has in memory, and then writes it out in whole runs.

use qfuse_plan::{Axis, Kernel};

use crate::schedule::Split;
use crate::streams::{Direction, LINE, Stream, WIDEST};

/// The most shared memory that a kernel may declare, and the part of it that reductions may use.
const SHARED: i64 = 48 << 10;
pub const FOR_REDUCTIONS: i64 = 16 << 10;
/// A stage must spare this many lines for each hundred that the block's bytes would fill.
const LEAST_SAVING: i64 = 40;
const WARP: i64 = 32;

/// A block's part of one stream, in shared memory.
pub struct Stage {
    /// The bytes between neighbours along each axis.
    pub steps: Vec<(Axis, i64)>,
    pub bytes: i64,
    /// The bytes that a thread copies out at once.
    pub width: i64,
    /// Three bits of an offset, from this one up, shuffle the 16-byte parts of its line, so that
    /// threads which write far apart use different banks.
    pub swizzle: u32,
}

impl Stage {
    /// Its bytes in whole lines, since the swizzle moves bytes within a line.
    pub fn declared(&self) -> i64 {
        (self.bytes + LINE - 1) / LINE * LINE
    }
}

/// The stage of each stream that is worth one.
pub fn stages(kernel: &Kernel, streams: &[Stream], splits: &[Split]) -> Vec<Option<Stage>> {
    let moved: i64 = streams.iter().map(|stream| bytes_in_block(stream, splits)).sum();
    let mut room = if kernel.pieces.is_none()
        && kernel.folded_bytes() == 0
        && splits.iter().all(|split| split.apart.is_none())
    {
        SHARED - FOR_REDUCTIONS
    } else {
        0
    };
    let worthwhile = |stream| {
        let (stage, run) = lay_out(kernel, stream, splits)?;
        let saved = lines_touched(stream, splits) - stage.bytes / run.min(LINE);
        let pays = saved * LINE * 100 >= moved * LEAST_SAVING && stage.declared() <= room;
        pays.then_some(stage).inspect(|stage| room -= stage.declared())
    };
    streams.iter().map(worthwhile).collect()
}

fn bytes_in_block(stream: &Stream, splits: &[Split]) -> i64 {
    stream.axes().iter().map(|axis| splits[axis].span()).product::<i64>() * stream.unit()
}

/// The stage, and how many of its bytes in a row are next to each other in memory too.
fn lay_out(kernel: &Kernel, stream: &Stream, splits: &[Split]) -> Option<(Stage, i64)> {
    let along = stream.contiguous_axis().filter(|_| stream.row.is_none())?;
    let is_transposed = stream.access.at.axes().iter().next_back() != Some(along);
    let written = stream.unit() * splits[along].vector;
    if stream.direction != Direction::Store || !is_transposed || WIDEST % written != 0 {
        return None;
    }
    let mut terms = stream.access.at.terms().to_vec();
    terms.sort_by_key(|term| term.1);
    let (mut steps, mut bytes) = (Vec::new(), stream.unit());
    // Every piece that is copied starts and ends at a multiple of the lowest of these bits.
    let (mut run, mut bits, mut goes_on) =
        (bytes, stream.base_align | stream.access.at.offset, true);
    for (axis, step) in terms {
        let (span, extent) = (splits[axis].span(), kernel.extents[axis]);
        steps.push((axis, bytes));
        bytes *= span;
        if goes_on && step == run {
            (run, goes_on) = (run * span, span == extent);
            bits |= if goes_on { 0 } else { step * extent };
        } else {
            (bits, goes_on) = (bits | step, false);
        }
    }
    let width = 1 << (bits | run).trailing_zeros();
    let offsets = first_warp(&steps, splits);
    let swizzle = (7..14).min_by_key(|&bit| most_in_one_bank(&offsets, bit))?;
    (width >= stream.unit()).then_some((Stage { steps, bytes, width, swizzle }, run))
}

/// The offset at which each thread of the first warp starts.
fn first_warp(steps: &[(Axis, i64)], splits: &[Split]) -> Vec<i64> {
    let along = |thread: i64, &(axis, step): &(Axis, i64)| {
        let split: Split = splits[axis];
        ((thread & split.thread_bits()) >> split.shift) * split.vector * step
    };
    (0..WARP).map(|thread| steps.iter().map(|term| along(thread, term)).sum()).collect()
}

fn distinct(values: impl Iterator<Item = i64>) -> i64 {
    values.collect::<std::collections::BTreeSet<_>>().len() as i64
}

fn most_in_one_bank(offsets: &[i64], swizzle: u32) -> i64 {
    let words = || offsets.iter().map(|at| (at ^ (at >> swizzle & 7) << 4) / 4);
    (0..WARP).map(|bank| distinct(words().filter(|word| word % WARP == bank))).max().unwrap_or(0)
}

/// The lines that a block's stores touch without a stage, summed over its warps' instructions.
fn lines_touched(stream: &Stream, splits: &[Split]) -> i64 {
    let offsets = first_warp(stream.access.at.terms(), splits);
    let each_thread = stream.unit() * stream.word_vector(splits).unwrap_or(1);
    let instructions =
        bytes_in_block(stream, splits) / (each_thread * distinct(offsets.iter().copied()));
    instructions * distinct(offsets.iter().map(|at| at / LINE))
}
