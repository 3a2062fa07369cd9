//! Fusion: covers a graph with as few passes over memory as its shapes allow.
//!
//! Each tensor that must reach memory is traced back to loads as a kernel of its own, and kernels
//! that read the same memory are merged. Where one kernel can't do the job, a node is cut (given
//! memory of its own) and tracing starts over.

mod axes;
mod pieces;
mod storage;
mod trace;
mod unify;

use std::collections::BTreeMap;
use std::fmt;

use qfuse_ir::{Graph, NodeId};
use rustc_hash::FxHashMap;

use crate::{Buffer, Kernel, Switches};
use storage::{Root, Storage};

/// The most values that merging may put in one kernel.
const MERGED_VALUES: usize = 512;
/// The most outputs and checks that merging may put in one kernel.
const MERGED_EFFECTS: usize = 48;
/// How many of the latest kernels a new one is offered to, which keeps planning time linear.
const MERGE_WINDOW: usize = 16;

/// What a target can keep close at hand, in elements.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The largest tile.
    pub tile: i64,
    /// How far a tile is widened along the fastest axes to use memory well, if they are parallel.
    pub line: i64,
    /// The size of one piece of a larger reduction. It is at most `tile`.
    pub piece: i64,
    /// Pieces shrink as far as this, if there would be fewer than `enough_pieces`.
    pub least_piece: i64,
    /// The number of pieces that keeps the target busy.
    pub enough_pieces: i64,
    /// How far a piece is widened. It is at least `line`, and far below `least_piece`.
    pub piece_line: i64,
}

/// Kernels to run in order, and the memory that they pass values through.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// The kernels.
    pub kernels: Vec<Kernel>,
    /// The size of each [`Buffer::Temp`] in bytes.
    pub temps: Vec<i64>,
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (position, bytes) in self.temps.iter().enumerate().filter(|temp| *temp.1 > 0) {
            writeln!(f, "{}: {bytes} bytes", Buffer::Temp(position))?;
        }
        self.kernels.iter().try_for_each(|kernel| write!(f, "{kernel}"))
    }
}

/// Plans the kernels that compute a graph's outputs and make its checks.
pub fn fuse(graph: &Graph, limits: &Limits, switches: Switches) -> Plan {
    let mut storage = Storage::new(graph);
    let traced = loop {
        let cuts = storage.cuts();
        let traced = trace_all(&mut storage, limits, switches);
        if storage.cuts() == cuts {
            break traced;
        }
    };
    let mut plan = Plan { kernels: Vec::new(), temps: storage.temp_sizes(&traced) };
    for kernel in merge_all(traced, limits) {
        pieces::push_in_passes(&mut plan, kernel, limits);
    }
    walk_back_into_cache(&mut plan.kernels);
    plan
}

/// A kernel for each output, check and temporary that is needed, producers first.
fn trace_all(storage: &mut Storage, limits: &Limits, switches: Switches) -> Vec<Kernel> {
    let mut waiting: BTreeMap<NodeId, Vec<Root>> = BTreeMap::new();
    storage.roots().into_iter().for_each(|root| waiting.entry(root.node).or_default().push(root));
    let mut wanted = Vec::new();
    let mut kernels = Vec::new();
    while let Some((_, roots)) = waiting.pop_last() {
        for root in roots.iter().flat_map(|root| storage.parts(root)).rev().collect::<Vec<_>>() {
            let kernel = trace_fitting(storage, &root, limits, switches);
            for buffer in kernel.sources() {
                if let Some(root) = storage.producer(buffer).filter(|_| !wanted.contains(&buffer)) {
                    wanted.push(buffer);
                    waiting.entry(root.node).or_default().push(root);
                }
            }
            kernels.extend(Some(kernel).filter(|kernel| !kernel.effects.is_empty()));
        }
    }
    kernels.reverse();
    kernels
}

/// Traces a root, and cuts reductions out of it until the target can run what is left.
fn trace_fitting(
    storage: &mut Storage,
    root: &Root,
    limits: &Limits,
    switches: Switches,
) -> Kernel {
    loop {
        let trace::Traced { kernel, reductions } = trace::trace(storage, root, switches);
        let kernel = axes::normalize(unify::by_extents(unify::by_loads(axes::normalize(kernel))));
        // The reduction with the smallest result has the largest tile.
        let others = reductions.into_iter().filter(|&node| node != root.node);
        match others.min_by_key(|&node| storage.graph[node].numel()) {
            Some(reduction) if !pieces::fits(&kernel, limits) => storage.cut_after(reduction),
            _ => return kernel,
        }
    }
}

/// Merges kernels of equal depth in the order of dependence, since those can't need each other.
fn merge_all(kernels: Vec<Kernel>, limits: &Limits) -> Vec<Kernel> {
    let mut ready_at: FxHashMap<Buffer, usize> = FxHashMap::default();
    let mut levels: Vec<Vec<Kernel>> = Vec::new();
    for kernel in kernels {
        let needs = kernel.sources().filter_map(|buffer| ready_at.get(&buffer));
        let level = needs.copied().max().unwrap_or(0);
        for (_, access) in kernel.stores() {
            let ready = ready_at.entry(access.buffer).or_default();
            *ready = (*ready).max(level + 1);
        }
        levels.resize_with(levels.len().max(level + 1), Vec::new);
        levels[level].push(kernel);
    }
    levels.into_iter().flat_map(|level| merge_level(level, limits)).collect()
}

fn merge_level(mut kernels: Vec<Kernel>, limits: &Limits) -> Vec<Kernel> {
    // A kernel that reads nothing can only join one that is there already.
    kernels.sort_by_key(|kernel| kernel.loads().next().is_none());
    let mut merged: Vec<Kernel> = Vec::new();
    for mut kernel in kernels {
        let mut position = merged.len();
        let oldest = position.saturating_sub(MERGE_WINDOW);
        while position > oldest {
            position -= 1;
            if let Some(both) = try_merge(&merged[position], &kernel, limits) {
                merged.remove(position);
                kernel = both;
            }
        }
        merged.push(kernel);
    }
    merged
}

fn try_merge(first: &Kernel, second: &Kernel, limits: &Limits) -> Option<Kernel> {
    let shares = second.loads().any(|(_, b)| first.loads().any(|(_, a)| a.buffer == b.buffer));
    let reads_nothing = second.loads().next().is_none();
    if !(shares || reads_nothing) || first.effects.len() + second.effects.len() > MERGED_EFFECTS {
        return None;
    }
    let both = axes::side_by_side(first, second)?;
    let both =
        axes::normalize(if shares { unify::by_loads(both) } else { unify::by_extents(both) });
    (both.values.len() <= MERGED_VALUES && pieces::fits(&both, limits)).then_some(both)
}

/// Turns a kernel around if the last one to read its largest load went forwards.
fn walk_back_into_cache(kernels: &mut [Kernel]) {
    let mut went_forwards: FxHashMap<Buffer, bool> = FxHashMap::default();
    for kernel in kernels {
        let largest =
            kernel.loads().max_by_key(|(_, access)| access.at.axes().volume(&kernel.extents));
        if let Some(buffer) = largest.map(|(_, access)| access.buffer) {
            kernel.backwards = went_forwards.get(&buffer) == Some(&true);
            went_forwards.insert(buffer, !kernel.backwards);
        }
    }
}
