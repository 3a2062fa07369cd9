//! Merges kernels that read the same memory, so that it is read once.

use rustc_hash::FxHashMap;

use super::{Limits, axes, pieces, unify};
use crate::{Access, Buffer, Effect, Kernel, Plan};

/// The most values that merging may put in one kernel.
const MERGED_VALUES: usize = 512;
/// The most outputs and checks that merging may put in one kernel.
const MERGED_EFFECTS: usize = 48;
/// How many of the latest kernels a new one is offered to, which keeps planning time linear.
const MERGE_WINDOW: usize = 16;

/// Merges kernels of equal depth in the order of dependence, since those can't need each other.
pub fn merge_kernels(plan: Plan, limits: &Limits) -> Plan {
    let mut levels: Vec<Vec<Kernel>> = Vec::new();
    for (level, kernel) in depths(&plan.kernels).into_iter().zip(plan.kernels) {
        levels.resize_with(levels.len().max(level + 1), Vec::new);
        levels[level].push(kernel);
    }
    let kernels = levels.into_iter().flat_map(|level| merge_level(level, limits)).collect();
    Plan { kernels, temps: plan.temps }
}

/// A kernel that writes to an input is as deep as the last that reads it, so that they may merge.
/// And one that nothing waits for is as deep as any such kernel with which it shares a load.
fn depths(kernels: &[Kernel]) -> Vec<usize> {
    let (mut ready_at, mut read_at) = (FxHashMap::default(), FxHashMap::<_, usize>::default());
    let mut order: Vec<usize> = (0..kernels.len()).collect();
    order.sort_by_key(|&n| kernels[n].writes_inputs());
    let (mut depths, mut writers) = (vec![0; kernels.len()], FxHashMap::<_, Vec<usize>>::default());
    for n in order {
        let kernel = &kernels[n];
        let needs = kernel.sources().filter_map(|buffer| ready_at.get(&buffer));
        let mut depth: usize = needs.copied().max().unwrap_or(0);
        for buffer in kernel.stores().map(|(_, access)| access.buffer) {
            let earlier = writers.entry(buffer).or_default();
            if earlier.last() == Some(&n) {
                continue;
            }
            let under = earlier.iter().filter(|&&other| kernel.overwrites(&kernels[other]));
            depth = under.fold(depth, |depth, &other| depth.max(depths[other] + 1));
            earlier.push(n);
            if let Buffer::Input(_) = buffer {
                depth = depth.max(read_at.get(&buffer).copied().unwrap_or(0));
            }
        }
        kernel.sources().for_each(|buffer| raise(read_at.entry(buffer).or_default(), depth));
        for (_, access) in kernel.stores().filter(|store| !store.1.buffer.is_input()) {
            raise(ready_at.entry(access.buffer).or_default(), depth + 1);
        }
        depths[n] = depth;
    }
    let mut loaded_at = FxHashMap::<_, usize>::default();
    for (kernel, &depth) in kernels.iter().zip(&depths).filter(|entry| entry.0.writes_inputs()) {
        kernel.sources().for_each(|buffer| raise(loaded_at.entry(buffer).or_default(), depth));
    }
    for (kernel, depth) in kernels.iter().zip(&mut depths).filter(|entry| !entry.0.checks()) {
        let is_final = |buffer: Buffer| {
            !buffer.is_input() && !read_at.contains_key(&buffer) && writers[&buffer].len() == 1
        };
        if kernel.stores().all(|(_, access)| is_final(access.buffer)) {
            kernel
                .sources()
                .filter_map(|buffer| loaded_at.get(&buffer))
                .for_each(|&to| raise(depth, to));
        }
    }
    depths
}

fn raise(known: &mut usize, to: usize) {
    *known = to.max(*known);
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
    // An axis that no load has, such as that of a search's candidates, is matched if that shares work.
    let matched =
        (!unify::is_one_domain(&both)).then(|| axes::normalize(unify::by_extents(both.clone())));
    let both = matched
        .filter(|each| each.reductions().count() < both.reductions().count())
        .unwrap_or(both);
    let fits = both.values.len() <= MERGED_VALUES && pieces::fits(&both, limits);
    (fits && writes_safely(&both, limits)).then_some(both)
}

/// Whether a kernel's writes to inputs need no detour through a temporary.
fn writes_safely(kernel: &Kernel, limits: &Limits) -> bool {
    let is_early = |effect: &Effect| {
        let is_read = |access: &Access| kernel.sources().any(|buffer| buffer == access.buffer);
        kernel.effect_phase(effect) == 0 && effect.access().is_some_and(is_read)
    };
    !kernel.writes_inputs()
        || !(kernel.races()
            || (limits.is_orderly && kernel.checks())
            || (!pieces::tile_fits(kernel, limits) && kernel.effects.iter().any(is_early)))
}
