//! Merges kernels that read the same memory, so that it is read once.

use rustc_hash::FxHashMap;

use super::{Limits, axes, pieces, unify};
use crate::{Buffer, Kernel, Plan};

/// The most values that merging may put in one kernel.
const MERGED_VALUES: usize = 512;
/// The most outputs and checks that merging may put in one kernel.
const MERGED_EFFECTS: usize = 48;
/// How many of the latest kernels a new one is offered to, which keeps planning time linear.
const MERGE_WINDOW: usize = 16;

/// Merges kernels of equal depth in the order of dependence, since those can't need each other.
pub fn merge_kernels(plan: Plan, limits: &Limits) -> Plan {
    let mut ready_at: FxHashMap<Buffer, usize> = FxHashMap::default();
    let mut levels: Vec<Vec<Kernel>> = Vec::new();
    for kernel in plan.kernels {
        let needs = kernel.sources().filter_map(|buffer| ready_at.get(&buffer));
        let level = needs.copied().max().unwrap_or(0);
        for (_, access) in kernel.stores() {
            let ready = ready_at.entry(access.buffer).or_default();
            *ready = (*ready).max(level + 1);
        }
        levels.resize_with(levels.len().max(level + 1), Vec::new);
        levels[level].push(kernel);
    }
    let kernels = levels.into_iter().flat_map(|level| merge_level(level, limits)).collect();
    Plan { kernels, temps: plan.temps }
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
    (both.values.len() <= MERGED_VALUES && pieces::fits(&both, limits)).then_some(both)
}
