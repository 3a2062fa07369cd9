//! Spreads a kernel's axes over blocks, threads and registers.
//!
//! Along each axis, a position is `(((trip * blocks + block) * unroll + u) * threads + t) * vector + v`.
//! A thread holds every `u` and `v` in registers, and a block covers whole tiles, so a tile is
//! loaded once, with all of a thread's loads in flight together. The blocks of a cluster may share a
//! large tile along one axis. Where draws [share](crate::sharing) their work along an axis, the `u`
//! are far apart instead.
//!
//! `rules` gives a first schedule. Unless the model in `cost` finds that to be bound by memory,
//! `search` looks for a cheaper one.

mod cost;
mod rules;
mod search;

use qfuse_plan::{Axis, Kernel};

use crate::sharing::{RESIDENT, TURNS};
use crate::staging::{self, Stage};
use crate::streams::Stream;
use crate::{Error, TILE, TILE_LINE};
use cost::Model;

const LARGEST_BLOCK: i64 = 1024;
/// The shortest axis whose last vector may be cut short.
const LONG_AXIS: i64 = 64;

/// How one axis is split. All but `unroll`, `trips` and `blocks` are powers of two.
#[derive(Clone, Copy, Debug)]
pub struct Split {
    pub vector: i64,
    pub threads: i64,
    pub unroll: i64,
    /// How far apart the unrolled vectors are, if those of other blocks lie between them.
    pub apart: Option<i64>,
    /// Only a serial axis and a first pass over pieces loop.
    pub trips: i64,
    pub blocks: i64,
    /// The positions of the last vector that are inside, or 0 if all are.
    pub tail: i64,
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

/// The axis of a tile that is over the limit for one block, which the plan has left to a cluster.
/// No smaller tile has one, since its barriers cost more than small blocks gain.
fn cluster_axis(kernel: &Kernel) -> Option<Axis> {
    let most = TILE / kernel.parallel_line().min(TILE_LINE);
    kernel.spread_axis().filter(|_| kernel.tile().volume(&kernel.extents) > most)
}

pub struct Schedule {
    pub splits: Vec<Split>,
    /// The axis of the tile that has several blocks, which then make a cluster.
    pub cluster: Option<Axis>,
    pub stages: Vec<Stage>,
    /// The compiler must leave registers for this many blocks on a multiprocessor.
    pub least_blocks: i64,
    /// How it was chosen, for the log.
    pub remark: String,
}

pub fn schedule(kernel: &Kernel, streams: &[Stream]) -> Result<Schedule, Error> {
    let model = Model::new(kernel, streams);
    let (splits, remark) = search::cheapest(&model, rules::splits(kernel, streams, model.spread));
    let cluster = model.cluster(&splits);
    let (estimate, threads) =
        (model.estimate(&splits), splits.iter().map(|split| split.threads).product::<i64>());
    if estimate.lacks_product {
        return Err(Error::Product);
    }
    let least_blocks = match splits.iter().any(|split| split.apart.is_some()) {
        true => RESIDENT / threads,
        // A second block is worth some registers, since one alone hides none of its waits.
        false if is_free(kernel) && estimate.room == 2.0 => 2,
        false => 1,
    };
    let staged = estimate.staged;
    let stages = staged
        .into_iter()
        .filter_map(|group| staging::stage(kernel, &model.groups[group], streams, &splits))
        .collect();
    Ok(Schedule { splits, cluster, stages, least_blocks, remark })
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

/// Whether nothing but speed depends on how a kernel is split.
fn is_free(kernel: &Kernel) -> bool {
    kernel.pieces.is_none() && kernel.serial.is_empty() && kernel.folded_bytes() == 0
}

/// The longest vector along an axis. It needn't divide a long one, in a kernel where the lanes past
/// the end can do no harm.
fn longest_vector(kernel: &Kernel, axis: Axis) -> i64 {
    let is_harmless = is_free(kernel) && !kernel.checks() && !kernel.writes_inputs();
    let has_rows = kernel.values.iter().any(|value| value.row_lookup().is_some())
        || kernel.effects.iter().any(|effect| effect.scatter().is_some());
    let divides = 1 << (kernel.extents[axis] | kernel.tile_extents()[axis]).trailing_zeros();
    // The outermost axis varies with the batch, and each remainder would need code of its own.
    let may_have_tail = is_harmless && !has_rows && axis > 0 && kernel.extents[axis] >= LONG_AXIS;
    if may_have_tail && crate::sharing::shared(kernel).is_none() && divides < 4 {
        16
    } else {
        divides
    }
}

/// Works out the rest of each split from its vector, threads, unroll and trips. The axes get the bits
/// of the thread index in this order, from the lowest up.
fn finish(kernel: &Kernel, splits: &mut [Split], order: &[Axis]) {
    let (tile, mut shift) = (kernel.tile(), 0);
    for &axis in order {
        let (split, extent) = (&mut splits[axis], kernel.extents[axis]);
        split.shift = shift;
        shift += split.threads.ilog2();
        split.blocks = ceil_div(extent, split.span());
        split.tail = extent % split.vector;
        // The outermost axis is the one that varies with the batch, so its code takes any extent.
        let open = axis == 0;
        split.blocked = (open && !tile.has(axis)) || split.blocks > 1;
        split.ragged = extent % split.span() != 0 || (open && split.span() > split.vector);
        if let Some(apart) = split.apart {
            split.blocks = ceil_div(extent, TURNS * apart) * apart / (split.vector * split.threads);
            (split.blocked, split.ragged) = (true, true);
        }
    }
}

/// The fastest axis gets the lowest bits, and then the tile, so that shuffles can reduce it.
fn usual_order(kernel: &Kernel) -> Vec<Axis> {
    let (tile, inner) = (kernel.tile(), kernel.axes().iter().next_back());
    let mut order: Vec<Axis> = kernel.axes().iter().rev().collect();
    order.sort_by_key(|&axis| (Some(axis) != inner, !tile.has(axis)));
    order
}
