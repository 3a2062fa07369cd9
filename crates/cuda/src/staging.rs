//! Lays out the streams that go through shared memory.
//!
//! A warp's access costs about as much for each cache line that it touches. Threads are arranged for
//! some of a kernel's streams, and may have only a few bytes to a line of another: one that is
//! transposed, or the fields of records, or rows that start anywhere. Such a stream is *staged*: the
//! block moves it in whole runs, and the threads meet it in shared memory, in the order that it has in memory.

use qfuse_plan::{Access, Affine, Axis, AxisSet, Kernel};

use crate::FILLING;
use crate::products::Slots;
use crate::schedule::Split;
use crate::streams::{
    Direction, LINE, SECTOR, Stream, WARP, WIDEST, first_warp, varies_with_batch,
};

/// The most shared memory that a kernel may declare, and the part of it that reductions may use.
pub const SHARED: i64 = 48 << 10;
pub const FOR_REDUCTIONS: i64 = 16 << 10;
const LARGEST_RECORD: i64 = 512;
/// A shorter run that starts anywhere is copied in narrow pieces.
const SKEWED_RUN: i64 = 128;

/// Streams that are staged together: one, or all that fill the records of a buffer.
#[derive(Clone)]
pub struct Group {
    pub members: Vec<usize>,
    pub is_written: bool,
    pub may_stage: bool,
    /// Where each record begins, and its bytes. A lone stream's are those of a position.
    pub access: Access,
    pub unit: i64,
    /// The axes that run within a record.
    pub inner: AxisSet,
    base_align: i64,
}

/// A block's part of a group, as rows that are each one run of memory.
pub struct Footprint {
    /// The bytes between neighbours along each axis in shared memory, from the fastest on.
    pub steps: Vec<(Axis, i64)>,
    /// How many of those axes lie within a row.
    pub joined: usize,
    pub rows: i64,
    pub run: i64,
    /// The bytes from one row to the next in shared memory.
    pub pitch: i64,
    /// The bytes that a thread copies at once.
    pub width: i64,
    /// Whether those pieces are aligned in memory, though the rows aren't.
    pub is_skewed: bool,
    /// Whether the block has whole records, and pieces that are worth copying.
    pub is_whole: bool,
    is_aligned: bool,
}

pub struct Stage {
    pub group: Group,
    pub footprint: Footprint,
    /// Three bits of an offset, from this one up, shuffle the 16-byte parts of its line, so that
    /// threads which are far apart use different banks.
    pub swizzle: u32,
    /// How it is filled, if it holds part of a product.
    pub slots: Option<Slots>,
}

/// The bytes that a kernel's stages may take.
pub fn room(kernel: &Kernel, splits: &[Split]) -> i64 {
    let is_plain = kernel.pieces.is_none() && kernel.folded_bytes() == 0;
    if is_plain && splits.iter().all(|split| split.apart.is_none()) {
        SHARED - FOR_REDUCTIONS
    } else {
        0
    }
}

pub fn groups(kernel: &Kernel, streams: &[Stream]) -> Vec<Group> {
    let mut groups: Vec<Group> = Vec::new();
    for (number, stream) in streams.iter().enumerate() {
        if groups.iter().any(|group| group.members.contains(&number)) {
            continue;
        }
        let is_plain = stream.row.is_none() && !stream.access.at.terms().is_empty();
        let may_stage = is_plain
            && match stream.direction {
                Direction::Store => true,
                Direction::Load => {
                    kernel.serial.is_empty() && !kernel.updates(stream.access.buffer)
                }
                _ => false,
            };
        let alone = Group {
            members: vec![number],
            is_written: stream.is_written(),
            may_stage,
            access: stream.access.clone(),
            unit: stream.unit(),
            inner: AxisSet::EMPTY,
            base_align: stream.base_align,
        };
        let sizes = stream.access.at.terms().iter().map(|term| term.1);
        let records = sizes
            .filter(|&size| may_stage && size <= LARGEST_RECORD)
            .filter_map(|size| record(kernel, streams, &alone, size));
        let free = |group: &Group| {
            group.members.iter().all(|n| groups.iter().all(|other| !other.members.contains(n)))
        };
        groups.push(records.filter(free).min_by_key(|group| group.unit).unwrap_or(alone));
    }
    groups
}

/// The streams that fill records of this size together with the first, if it takes several.
fn record(kernel: &Kernel, streams: &[Stream], first: &Group, size: i64) -> Option<Group> {
    let own = &streams[first.members[0]];
    let outer = |stream: &Stream| {
        let mut at = Affine::default();
        stream
            .access
            .at
            .terms()
            .iter()
            .filter(|term| term.1 >= size)
            .for_each(|term| at.add_term(term.0, term.1));
        at
    };
    let is_alike = |other: &Stream| {
        (other.access.buffer, other.direction) == (own.access.buffer, own.direction)
            && other.row.is_none()
            && outer(other) == outer(own)
    };
    let offsets =
        streams.iter().filter(|other| is_alike(other)).map(|other| other.access.at.offset);
    let start = offsets.filter(|offset| own.access.at.offset - offset < size).min()?;
    let inner = |stream: &Stream| stream.access.at.axes() - outer(own).axes();
    let end = |stream: &Stream| {
        let at = &stream.access.at;
        let reach = inner(stream).iter().map(|axis| at.step(axis) * (kernel.extents[axis] - 1));
        at.offset + reach.sum::<i64>() + stream.unit()
    };
    let is_member = |&number: &usize| {
        let other = &streams[number];
        is_alike(other) && other.access.at.offset >= start && end(other) <= start + size
    };
    let members: Vec<usize> = (0..streams.len()).filter(is_member).collect();
    let all = || members.iter().map(|&number| &streams[number]);
    let bytes: i64 =
        all().map(|stream| inner(stream).volume(&kernel.extents) * stream.unit()).sum();
    let inner = all().fold(AxisSet::EMPTY, |axes, stream| axes | inner(stream));
    let access = Access { at: outer(own).shifted(start), ..own.access };
    // Loads may overlap, and the last record must still end inside the tensor.
    let is_to_the_end = all().any(|stream| end(stream) == start + size);
    let fills =
        members.len() > 1 && is_to_the_end && members.contains(&first.members[0]) && bytes == size;
    fills.then(|| Group { members, access, unit: size, inner, ..first.clone() })
}

pub fn footprint(kernel: &Kernel, group: &Group, splits: &[Split]) -> Footprint {
    let mut terms = group.access.at.terms().to_vec();
    terms.sort_by_key(|term| term.1);
    let is_covered = |axis: Axis| !splits[axis].blocked && !splits[axis].ragged;
    // Every row starts and ends at a multiple of the lowest of these bits.
    let mut bits = group.base_align | group.access.at.offset | WIDEST;
    let (mut steps, mut run) = (Vec::new(), group.unit);
    for &(axis, step) in &terms {
        if step != run {
            break;
        }
        steps.push((axis, run));
        run *= splits[axis].span();
        if !is_covered(axis) {
            bits |= step * kernel.extents[axis];
            break;
        }
    }
    let joined = steps.len();
    bits = terms[joined..].iter().fold(bits | run, |bits, term| bits | term.1);
    // In a short kernel, scales that are stored by columns aren't worth code for each alignment of the batch.
    let is_small = !kernel.axes().within(group.access.at.axes() | group.inner)
        && kernel.axes().volume(&kernel.extents) < FILLING;
    if is_small && terms.iter().any(|term| varies_with_batch(&group.access.at, term.0)) {
        bits |= group.unit;
    }
    let align = 1 << bits.trailing_zeros();
    let is_skewed = group.is_written && align < 8 && run >= SKEWED_RUN;
    let pitch = if is_skewed { (run + WIDEST - 1) / WIDEST * WIDEST } else { run };
    let mut rows = 1;
    for &(axis, _) in &terms[joined..] {
        steps.push((axis, rows * pitch));
        rows *= splits[axis].span();
    }
    let width = if is_skewed { WIDEST } else { align };
    let is_whole = group.inner.iter().all(|axis| !splits[axis].blocked && splits[axis].tail == 0)
        && joined > 0;
    Footprint {
        steps,
        joined,
        rows,
        run,
        pitch,
        width,
        is_skewed,
        is_whole,
        is_aligned: align == WIDEST,
    }
}

impl Footprint {
    /// Its shared memory in whole lines, since the swizzle moves bytes within a line. A skewed copy
    /// reads a word past a row.
    pub fn bytes(&self) -> i64 {
        (self.rows * self.pitch + i64::from(self.is_skewed) * 4 + LINE - 1) / LINE * LINE
    }

    pub fn sectors(&self) -> f64 {
        self.rows as f64
            * (((self.run - 1) / SECTOR + 1) as f64 + if self.is_aligned { 0.0 } else { 0.5 })
    }

    /// Where a member's elements lie in shared memory, from the block's first position.
    pub fn place(&self, group: &Group, stream: &Stream) -> Affine {
        let mut at = Affine::constant(stream.access.at.offset - group.access.at.offset);
        let within = stream.access.at.terms().iter().filter(|term| group.inner.has(term.0));
        within.chain(&self.steps).for_each(|term| at.add_term(term.0, term.1));
        at
    }

    /// The alignment there of each of a thread's runs.
    pub fn align(&self, group: &Group, stream: &Stream, splits: &[Split]) -> i64 {
        stream.align_at(&self.place(group, stream), stream.vector(splits), WIDEST)
    }
}

pub fn stage(
    kernel: &Kernel,
    group: &Group,
    streams: &[Stream],
    splits: &[Split],
) -> Option<Stage> {
    let footprint = footprint(kernel, group, splits);
    let largest = group
        .members
        .iter()
        .map(|&number| &streams[number])
        .max_by_key(|stream| stream.axes().iter().count())?;
    let offsets = first_warp(&footprint.place(group, largest), splits);
    let swizzle = (7..14).min_by_key(|&bit| most_in_one_bank(&offsets, bit))?;
    let slots = Slots::new(group, &footprint, splits.iter().map(|split| split.threads).product());
    Some(Stage { group: group.clone(), footprint, swizzle, slots })
}

fn most_in_one_bank(offsets: &[i64], swizzle: u32) -> usize {
    let mut words: Vec<i64> =
        offsets.iter().map(|at| (at ^ (at >> swizzle & 7) << 4) / 4).collect();
    words.sort_unstable_by_key(|&word| (word % WARP, word));
    words.dedup();
    words.chunk_by(|a, b| a % WARP == b % WARP).map(<[i64]>::len).max().unwrap_or(0)
}
