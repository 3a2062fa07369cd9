//! Estimates a schedule's time, as a multiple of the time that memory takes to move its bytes.
//!
//! It counts what one block asks of each part of a multiprocessor: sectors of the L2 cache, lines of
//! the L1 cache, instructions, and the registers that decide how many blocks hide each other's waits.
//! Starting the block takes time too. The busiest part sets the time, and the others add a little.
//! The weights are fitted to an H200.

use std::fmt;

use qfuse_ir::{DType, Math, Op};
use qfuse_plan::{Axis, AxisSet, Buffer, Expr, Kernel, Value};

use super::{Split, ceil_div, cluster_axis, round_down, round_up};
use crate::products::{Slots, TILE};
use crate::select::loaded_dividend;
use crate::staging::{self, Footprint, Group};
use crate::streams::{LINE, SECTOR, Stream, Transfer, WARP, first_warp};
use crate::{FILLING, LARGEST_CLUSTER};

const MULTIPROCESSORS: f64 = 132.0;
/// What a multiprocessor has.
const REGISTERS: f64 = 65536.0;
const MOST_REGISTERS: f64 = 200.0;
/// With more in a thread, a kernel takes long to compile.
const MOST_ELEMENTS: f64 = 160.0;
/// A block that only just spills is as slow as if this many ran together.
const SPILLING: f64 = 0.2;
const THREADS: f64 = 2048.0;
const SHARED_BYTES: f64 = (200 << 10) as f64;

/// The registers of a thread: those of any, and those for each word that it loads or stores, each
/// result of a reduction, and each quotient without and with a branch.
const LEAST_REGISTERS: f64 = 12.0;
const PER_WORD: [f64; 2] = [0.7, 0.25];
const PER_RESULT: f64 = 2.2;
const PER_QUOTIENT: [f64; 2] = [0.48, 0.9];
/// A quotient in f64 takes this many times as much.
const FOR_F64: f64 = 1.35;

/// A copy waits too, so memory alone takes this share of its time.
const OF_A_COPY: f64 = 0.91;
/// Cycles of a multiprocessor, for each of these.
const PER_BYTE: f64 = 1.0 / 18.0;
const PER_RUN: [f64; 2] = [0.6, 0.9];
const PER_SECTOR: [f64; 2] = [0.17, 2.2];
const PER_LINE: [f64; 2] = [1.1, 2.9];
const PER_SHARED_ACCESS: f64 = 1.2;
const PER_INSTRUCTION: f64 = 0.31;
const PER_BLOCK: f64 = 125.0;
/// The instructions that it takes to copy the ends of a skewed row, byte by byte.
const RAGGED_ENDS: f64 = 100.0;
/// The times of the parts are added as powers of this.
const OVERLAP: i32 = 5;
/// Alone on its multiprocessor, a block would wait for this share of its time, and for this many
/// cycles at each instruction of a thread.
const WAITS: [f64; 2] = [0.45, 0.8];
/// And for this many at each of its own barriers, and at those of a cluster.
const BARRIER_WAIT: f64 = 50.0;
const CLUSTER_WAIT: f64 = 3000.0;

/// What is known of a kernel before it is split.
pub struct Model<'a> {
    pub kernel: &'a Kernel,
    streams: &'a [Stream],
    pub groups: Vec<Group>,
    /// The axis along which a cluster may share the tile.
    pub spread: Option<Axis>,
    /// The elements and the extents, with the same outermost one for all sizes that share code.
    pub elements: i64,
    pub extents: Vec<i64>,
    /// The axes along which some stream is contiguous.
    pub contiguous: AxisSet,
    /// For each set of axes, the instructions of its elementwise values.
    work: Vec<(AxisSet, f64)>,
    /// The shifts and masks among those of all axes, which take a quarter as many if bytes are stored as words.
    packing: f64,
    quotients: Vec<Quotient>,
    /// The axes of each reduction, and of what it reduces.
    reductions: Vec<[AxisSet; 2]>,
}

#[derive(PartialEq)]
struct Quotient {
    axes: AxisSet,
    divisor: AxisSet,
    /// Whether a branch leads to its true division, however many of it a thread has.
    has_branch: bool,
    is_f64: bool,
}

/// What one block does. Pairs are of loads and of stores.
#[derive(Clone, Default)]
struct Counts {
    sectors: [f64; 2],
    lines: [f64; 2],
    /// Those of shared memory and shuffles, for a warp each.
    shared_accesses: f64,
    /// For one thread.
    instructions: f64,
    barriers: f64,
}

#[derive(Default)]
pub struct Estimate {
    counts: Counts,
    /// The bytes that a block must move, and the runs of memory that they lie in.
    bytes: f64,
    runs: [f64; 2],
    warps: f64,
    registers: f64,
    has_cluster: bool,
    /// The blocks that a multiprocessor has room for, and those that a kernel of this size gives it.
    pub room: f64,
    resident: f64,
    /// The groups that go through shared memory.
    pub staged: Vec<usize>,
    /// Whether it loads from a product that it can't stage, and so can't run.
    pub lacks_product: bool,
}

/// About how many instructions a value is.
pub fn instructions(value: &Value) -> f64 {
    match value.expr {
        Expr::Apply(Op::Math(Math::Pow), _) => 48.0,
        Expr::Apply(Op::Philox(_), _) => 10.0,
        _ => 1.0,
    }
}

impl<'a> Model<'a> {
    pub fn new(kernel: &'a Kernel, streams: &'a [Stream]) -> Model<'a> {
        let (mut extents, all) = (kernel.extents.clone(), kernel.axes());
        let elements = round_down(all.volume(&extents).min(FILLING));
        let inner = (all - AxisSet::of(0)).volume(&extents);
        if all.has(0) {
            extents[0] = round_up(if kernel.tile().has(0) { extents[0] } else { elements / inner });
        }
        let (mut work, mut quotients) = (Vec::<(AxisSet, f64)>::new(), Vec::new());
        let (packs, mut packing) =
            (streams.iter().any(|stream| stream.is_written() && stream.dtype.is_int()), 0.0);
        for (id, value) in kernel.iter() {
            let count = match &value.expr {
                Expr::Apply(Op::Div, operands) => {
                    let divisor = kernel[operands[1]].axes;
                    let has_branch = loaded_dividend(kernel, id).is_none();
                    quotients.push(Quotient {
                        axes: value.axes,
                        divisor,
                        has_branch,
                        is_f64: value.dtype == DType::F64,
                    });
                    3.0
                }
                Expr::Const(_)
                | Expr::Reduce(..)
                | Expr::Apply(Op::Bitcast(_) | Op::Abs | Op::Neg, _) => 0.0,
                Expr::Apply(Op::Cast(to), _) if to.is_int() => 0.2,
                Expr::Apply(Op::Shl | Op::Shr | Op::ShrU | Op::And | Op::Or, _)
                    if packs && value.axes == all =>
                {
                    packing += 0.7;
                    0.0
                }
                _ => instructions(value) * 0.7,
            };
            match work.iter_mut().find(|entry| entry.0 == value.axes) {
                Some(entry) => entry.1 += count,
                None => work.push((value.axes, count)),
            }
        }
        Model {
            kernel,
            streams,
            groups: staging::groups(kernel, streams),
            spread: cluster_axis(kernel),
            elements,
            extents,
            contiguous: streams.iter().filter_map(Stream::contiguous_axis).collect(),
            work,
            packing,
            quotients,
            reductions: kernel
                .reductions()
                .map(|(id, reduced)| [kernel[id].axes, reduced])
                .collect(),
        }
    }

    pub fn most_blocks(&self, axis: Axis) -> i64 {
        match self.spread {
            Some(spread) if spread == axis => LARGEST_CLUSTER,
            _ if self.kernel.tile().has(axis) => 1,
            _ => i64::MAX,
        }
    }

    /// The axis along which these splits have a cluster.
    pub fn cluster(&self, splits: &[Split]) -> Option<Axis> {
        self.spread.filter(|&axis| splits[axis].blocks > 1)
    }

    pub fn estimate(&self, splits: &[Split]) -> Estimate {
        let threads: i64 = splits.iter().map(|split| split.threads).product();
        let warps = ceil_div(threads, WARP) as f64;
        let mut e = Estimate { warps, registers: LEAST_REGISTERS, ..Estimate::default() };
        self.add_arithmetic(&mut e, splits);
        let (mut room, mut sums) = (staging::room(self.kernel, splits), 0);
        for (number, group) in self.groups.iter().enumerate() {
            let footprint = staging::footprint(self.kernel, group, splits);
            let side = usize::from(group.is_written);
            let used = group.access.at.axes().iter().map(|axis| self.used(axis, splits));
            // A block may have only a part of each record.
            let parts =
                group.inner.iter().map(|axis| self.used(axis, splits) / self.extents[axis] as f64);
            e.bytes += group.unit as f64 * used.chain(parts).product::<f64>()
                / self.sharers(group, splits);
            if self.kernel.axes().within(group.access.at.axes() | group.inner) {
                e.runs[side] += footprint.rows as f64;
            }
            let mut counts = self.direct(group, &footprint, splits, threads);
            let is_product = matches!(group.access.buffer, Buffer::Product(_));
            let slots = Slots::new(group, &footprint, threads);
            if group.may_stage
                && footprint.is_whole
                && footprint.bytes() <= room
                && is_product == slots.is_some()
            {
                let mut staged = self.staged(group, &footprint, splits, threads);
                if let Some(slots) = slots {
                    staged.add(&multiplying(slots, warps));
                    sums = sums.max(slots.sums());
                }
                if is_product || staged.cycles(warps) < counts.cycles(warps) {
                    (counts, room) = (staged, room - footprint.bytes());
                    e.staged.push(number);
                }
            } else {
                e.lacks_product |= is_product;
            }
            e.counts.add(&counts);
        }
        let mut elements = [0.0; 2];
        for stream in self.streams {
            let (words, positions) = (
                ceil_div(stream.unit() * stream.vector(splits), 4) as f64,
                held(stream.axes(), splits),
            );
            e.registers += words * positions / stream.vector(splits) as f64
                * PER_WORD[usize::from(stream.is_written())];
            elements[usize::from(stream.is_written())] += positions * stream.values.len() as f64;
        }
        e.registers = e.registers.max(18.0 + 1.4 * sums as f64);
        let shared = (staging::room(self.kernel, splits) - room + 1024) as f64;
        let span: i64 = splits.iter().map(Split::span).product();
        let in_all = if self.elements < FILLING {
            (self.elements / span).max(1) as f64 / MULTIPROCESSORS
        } else {
            f64::MAX
        };
        let limits = [
            REGISTERS / (e.registers * threads as f64),
            THREADS / threads as f64,
            SHARED_BYTES / shared,
            32.0,
        ];
        e.room = limits.into_iter().fold(f64::MAX, f64::min).floor();
        e.resident = e.room.min(in_all);
        // What doesn't fit the registers is spilled, and the less of that the better.
        let available = MOST_REGISTERS.min(REGISTERS / threads as f64);
        let excess = (e.registers / available).max(elements[0].max(elements[1]) / MOST_ELEMENTS);
        if excess > 1.0 {
            (e.room, e.resident) = (0.0, SPILLING / excess.powi(4));
        }
        if e.lacks_product {
            e.resident = f64::EPSILON;
        }
        e
    }

    /// The positions along an axis that the average block has inside the tensor.
    fn used(&self, axis: usize, splits: &[Split]) -> f64 {
        self.extents[axis] as f64 / ceil_div(self.extents[axis], splits[axis].span()) as f64
    }

    /// How many blocks have the same bytes of a group, which memory then moves once.
    fn sharers(&self, group: &Group, splits: &[Split]) -> f64 {
        let others = self.kernel.axes() - group.access.at.axes() - group.inner;
        let others = others - self.streams[group.members[0]].axes();
        others.iter().map(|axis| ceil_div(self.extents[axis], splits[axis].span()) as f64).product()
    }

    fn add_arithmetic(&self, e: &mut Estimate, splits: &[Split]) {
        let c = &mut e.counts;
        c.instructions =
            20.0 + self.work.iter().map(|&(axes, count)| count * held(axes, splits)).sum::<f64>();
        let is_short = |stream: &Stream| {
            stream.is_written()
                && stream.axes() == self.kernel.axes()
                && stream.unit() * stream.vector(splits) < 4
        };
        c.instructions += self.packing * held(self.kernel.axes(), splits)
            / if self.streams.iter().any(is_short) { 1.0 } else { 4.0 };
        let mut quotient_registers = 0.0;
        for quotient @ &Quotient { axes, divisor, has_branch, is_f64 } in &self.quotients {
            let alike = self.quotients.iter().filter(|&other| other == quotient).count() as f64;
            // A reciprocal and its test, or else a true division.
            c.instructions +=
                9.0 * held(divisor, splits) / if axes == divisor { 1.0 } else { alike };
            // Quotients with one divisor are stored before those with the next are made.
            let each = PER_QUOTIENT[usize::from(has_branch)] * if is_f64 { FOR_F64 } else { 1.0 };
            quotient_registers = f64::max(quotient_registers, each * alike * held(axes, splits));
        }
        e.registers += quotient_registers;
        for &[axes, reduced] in &self.reductions {
            let among: i64 = reduced.iter().map(|axis| splits[axis].thread_bits()).sum();
            let (results, shuffles) = (held(axes, splits), (among % WARP).count_ones());
            let through_memory =
                if among < WARP { 0 } else { 1 + (1 << (among / WARP).count_ones()).min(8) };
            c.instructions += 0.5 * held(axes | reduced, splits)
                + 2.0 * results * f64::from(shuffles + through_memory);
            c.shared_accesses += e.warps * results * f64::from(shuffles + through_memory);
            // Reductions are taken to be ready together, and so to share one barrier.
            c.barriers = c.barriers.max(f64::from(among >= WARP));
            e.registers += PER_RESULT * results;
            if self.cluster(splits).is_some_and(|axis| reduced.has(axis)) {
                c.instructions += 2.0 * results;
                c.shared_accesses += 2.0 * e.warps * results;
                e.has_cluster = true;
            }
        }
    }

    /// With each thread moving its own part of a group.
    fn direct(
        &self,
        group: &Group,
        footprint: &Footprint,
        splits: &[Split],
        threads: i64,
    ) -> Counts {
        let (mut c, side) = (Counts::default(), usize::from(group.is_written));
        for stream in group.members.iter().map(|&number| &self.streams[number]) {
            let (accesses, instructions) = stream.transfer(splits, None).accesses(stream);
            let runs = held(stream.axes(), splits) / stream.vector(splits) as f64;
            let offsets = first_warp(&stream.walk(), splits);
            // Of the warps that have the same elements, only the first stores them.
            let copies = (self.kernel.axes() - stream.axes())
                .iter()
                .map(|axis| splits[axis].thread_bits() / WARP);
            let warps = ceil_div(threads, WARP)
                >> if group.is_written { copies.sum::<i64>().count_ones() } else { 0 };
            let count = runs * (accesses * warps) as f64;
            c.lines[side] += count * distinct(&offsets, LINE);
            c.sectors[1] += if group.is_written { count * distinct(&offsets, SECTOR) } else { 0.0 };
            c.instructions += runs * (instructions + 2) as f64;
        }
        // The L1 cache serves a sector that is loaded again.
        c.sectors[0] = if group.is_written { 0.0 } else { footprint.sectors() };
        c
    }

    /// With the block moving it in whole runs, through shared memory.
    fn staged(
        &self,
        group: &Group,
        footprint: &Footprint,
        splits: &[Split],
        threads: i64,
    ) -> Counts {
        let (mut c, side) = (Counts::default(), usize::from(group.is_written));
        let warps = ceil_div(threads, WARP) as f64;
        for stream in group.members.iter().map(|&number| &self.streams[number]) {
            let transfer = stream.transfer(splits, Some(footprint.align(group, stream, splits)));
            let (accesses, instructions) = transfer.accesses(stream);
            let runs = held(stream.axes(), splits) / stream.vector(splits) as f64;
            let width = if let Transfer::Words { align, .. } = transfer {
                align
            } else {
                stream.dtype.size()
            };
            c.shared_accesses += runs * accesses as f64 * warps * (width as f64 / 4.0).max(1.5);
            c.instructions += runs * (instructions + 2 * accesses) as f64;
        }
        let (bytes, width) = (footprint.bytes() as f64, footprint.width as f64);
        let (pieces, skew) = (bytes / width, if footprint.is_skewed { 4.0 } else { 1.0 });
        c.sectors[side] = footprint.sectors().max(pieces / WARP as f64);
        c.lines[side] = (footprint.rows as f64 * ceil_div(footprint.run, LINE) as f64)
            .max(pieces / WARP as f64);
        c.shared_accesses += skew * (bytes / LINE as f64).max(pieces / WARP as f64);
        c.instructions += skew * 10.0 * (pieces / threads as f64).ceil();
        c.instructions += if footprint.is_skewed { RAGGED_ENDS } else { 0.0 };
        c.barriers = 1.0;
        c
    }
}

/// What a product takes beyond a copy. Each warp loads all of the right factor.
fn multiplying(Slots { product, count, tiles, .. }: Slots, warps: f64) -> Counts {
    let (steps, columns) = ((product.depth / TILE) as f64, product.columns as f64);
    let (busy, tiles) = (ceil_div(count, tiles * TILE) as f64, tiles as f64);
    let lines = steps * (2.0 * tiles * steps.min(4.0) * 4.0 + columns / 2.0);
    let instructions = steps * (4.0 * tiles + 4.0 + columns / 8.0 * (2.0 + 4.0 * tiles))
        + tiles * (20.0 + columns / 2.0);
    Counts {
        lines: [busy * lines, 0.0],
        instructions: instructions * (busy / warps).sqrt(),
        ..Counts::default()
    }
}

/// The positions that a thread holds of these axes.
fn held(axes: AxisSet, splits: &[Split]) -> f64 {
    axes.iter().map(|axis| splits[axis].registers()).product::<i64>() as f64
}

/// How many aligned parts of this size the offsets lie in.
fn distinct(offsets: &[i64; WARP as usize], size: i64) -> f64 {
    let mut parts = offsets.map(|offset| offset / size);
    parts.sort_unstable();
    parts.chunk_by(|a, b| a == b).count() as f64
}

fn dot(counts: [f64; 2], weights: [f64; 2]) -> f64 {
    counts[0] * weights[0] + counts[1] * weights[1]
}

impl Counts {
    fn add(&mut self, other: &Counts) {
        for side in 0..2 {
            self.sectors[side] += other.sectors[side];
            self.lines[side] += other.lines[side];
        }
        self.shared_accesses += other.shared_accesses;
        self.instructions += other.instructions;
        self.barriers += other.barriers;
    }

    /// The cycles of the L2 cache, the L1 cache and the instruction issue.
    fn parts(&self, warps: f64) -> [f64; 3] {
        let first_level = dot(self.lines, PER_LINE) + self.shared_accesses * PER_SHARED_ACCESS;
        [dot(self.sectors, PER_SECTOR), first_level, self.instructions * warps * PER_INSTRUCTION]
    }

    /// One number by which to compare two ways of moving a group.
    fn cycles(&self, warps: f64) -> f64 {
        self.parts(warps).iter().sum::<f64>() + self.barriers * warps * 2.0
    }
}

impl Estimate {
    pub fn slowdown(&self) -> f64 {
        let (c, least) = (&self.counts, self.bytes.max(1.0) * PER_BYTE);
        let memory = OF_A_COPY * least + dot(self.runs, PER_RUN);
        let powers = c
            .parts(self.warps)
            .into_iter()
            .chain([memory, PER_BLOCK])
            .map(|cycles| (cycles / least).powi(OVERLAP));
        let busy = powers.sum::<f64>().powf(f64::from(OVERLAP).recip());
        let barriers = BARRIER_WAIT * c.barriers + CLUSTER_WAIT * f64::from(self.has_cluster);
        busy + (WAITS[0] * busy + (WAITS[1] * c.instructions + barriers) / least) / self.resident
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Estimate { counts: c, registers, resident, .. } = self;
        let [sectors, lines] = [c.sectors, c.lines].map(|pair| pair[0] + pair[1]);
        write!(
            f,
            "about {:.0}% of the copy rate.\n// A block touches {sectors:.0} sectors and {lines:.0} lines,",
            100.0 / self.slowdown()
        )?;
        write!(
            f,
            " with {:.0} instructions and {registers:.0} registers a thread.",
            c.instructions
        )?;
        write!(f, " {:.0} blocks run together.", resident.max(1.0))
    }
}
