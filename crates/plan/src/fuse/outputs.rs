//! Gives each tensor that must reach memory a kernel of its own.

use std::collections::BTreeMap;

use qfuse_ir::{Graph, Kind, NodeId, Origin};

use super::roll::{Rolled, roll};
use super::storage::{Goal, Root, Storage};
use super::{Limits, axes, levels, pieces, trace, unify};
use crate::{Kernel, Plan, Switches};

/// Traces each of a graph's outputs, writes and checks back to loads. Repeated steps become a loop, if a
/// kernel can hold all of one. The graph has no loops yet, no overwrite, and no fold that is over the limits.
pub fn trace_outputs(graph: &Graph, limits: &Limits, switches: Switches) -> Plan {
    let mut refused = Vec::new();
    loop {
        match trace_rolled(&roll(graph, &refused, switches), limits, switches) {
            Ok(plan) => return plan,
            Err(torn) => refused.push(torn),
        }
    }
}

/// Where one kernel can't do the job, a node is cut (given memory of its own) and tracing starts
/// over. It fails with the loop that would have to be cut.
fn trace_rolled(rolled: &Rolled, limits: &Limits, switches: Switches) -> Result<Plan, Origin> {
    let mut storage = Storage::new(&rolled.graph, &rolled.loops, limits);
    for (id, node) in rolled.graph.nodes() {
        let is_stored = matches!(node.kind, Kind::Product(_)) && !limits.fuses_products;
        if (is_stored || levels::fills_a_kernel(node, limits)) && storage.loop_of(id).is_none() {
            storage.cut(id);
        }
    }
    loop {
        let cuts = storage.cuts();
        let mut kernels = trace_all(&mut storage, limits, switches)?;
        if storage.cuts() == cuts {
            for kernel in &mut kernels {
                let twins = kernel.origins.iter().filter_map(|origin| rolled.twins.get(origin));
                kernel.origins.extend(twins.flatten().copied().collect::<Vec<_>>());
            }
            return Ok(Plan { temps: storage.temp_sizes(&kernels), kernels });
        }
    }
}

/// A kernel for each output, check and temporary that is needed, producers first.
fn trace_all(
    storage: &mut Storage,
    limits: &Limits,
    switches: Switches,
) -> Result<Vec<Kernel>, Origin> {
    let mut waiting: BTreeMap<NodeId, Vec<Root>> = BTreeMap::new();
    storage.roots().into_iter().for_each(|(at, root)| waiting.entry(at).or_default().push(root));
    let mut wanted = Vec::new();
    let mut kernels = Vec::new();
    while let Some((_, roots)) = waiting.pop_last() {
        for root in roots.iter().flat_map(|root| storage.parts(root)).rev().collect::<Vec<_>>() {
            let kernel = trace_fitting(storage, &root, limits, switches)?;
            for buffer in kernel.sources() {
                if let Some(root) = storage.producer(buffer).filter(|_| !wanted.contains(&buffer)) {
                    wanted.push(buffer);
                    waiting.entry(root.node).or_default().insert(0, root);
                }
            }
            kernels.extend(Some(kernel).filter(|kernel| !kernel.effects.is_empty()));
        }
    }
    kernels.reverse();
    Ok(kernels)
}

/// Traces a root, and cuts reductions out of it until the target can run what is left.
fn trace_fitting(
    storage: &mut Storage,
    root: &Root,
    limits: &Limits,
    switches: Switches,
) -> Result<Kernel, Origin> {
    loop {
        let trace::Traced { kernel, reductions } = trace::trace(storage, root, switches)?;
        let kernel = unify::by_loads(unify::unroll_packing(axes::normalize(kernel)));
        let kernel = axes::normalize(unify::by_extents(kernel));
        if pieces::fits(&kernel, limits) {
            return Ok(kernel);
        }
        // The reduction with the smallest result has the largest tile.
        let mut others = reductions.clone();
        let is_own = |node| node == root.node && !matches!(root.goal, Goal::Scatter(..));
        others.retain(|&node| !is_own(node) && storage.loop_of(node).is_none());
        others.sort_by_key(|&node| storage.graph[node].numel());
        let Some(&smallest) = others.first() else {
            return reductions
                .iter()
                .find_map(|&node| storage.loop_of(node))
                .map_or(Ok(kernel), Err);
        };
        // A root that is as small as a fold's result stays with the fold's last levels.
        let is_level = |node: NodeId| matches!(storage.graph[node].kind, Kind::Fold(..));
        let levels = if is_level(smallest) { others.len() } else { 1 };
        if !others[..levels].iter().any(|&node| storage.cut_after(node)) {
            storage.cut(smallest);
        }
    }
}
