//! Decides whether a kernel's tile fits the target, and runs a larger reduction in pieces.

use super::{Limits, axes, unify};
use crate::{Access, Affine, AxisSet, Buffer, Builder, Effect, Expr, Kernel, Plan, Sink, ValueId};

pub fn tile_fits(kernel: &Kernel, limits: &Limits) -> bool {
    // A fold that waits for no other is as short as it can be made.
    let is_bare =
        |(id, _): (ValueId, _)| matches!(kernel[id].expr, Expr::Fold(..)) && kernel[id].phase == 1;
    let line =
        if kernel.reductions().all(is_bare) { 1 } else { kernel.parallel_line().min(limits.line) };
    let tile = kernel.tile().volume(&kernel.extents);
    // Pieces give more workers a share of a tile that is needed only once.
    let is_spread = || {
        kernel.loaded_for_tile(limits.spread_run) <= limits.spread_tile
            && kernel.spread_axis().is_some()
            && !streams(kernel)
    };
    (tile.saturating_mul(line) <= limits.tile || is_spread())
        && tile * kernel.folded_bytes() <= limits.folded_bytes
}

/// Whether the tile is needed only once: every reduction takes all of it, and nothing returns to it.
fn streams(kernel: &Kernel) -> bool {
    let tile = kernel.tile();
    let returns = |phase: u32, axes: AxisSet| phase > 0 && !(axes & tile).is_empty();
    (kernel.folded_bytes(), kernel.serial) == (0, AxisSet::EMPTY)
        && kernel.reductions().all(|(id, reduced)| reduced == tile && kernel[id].phase == 1)
        && !kernel.values.iter().any(|value| returns(value.phase, value.axes))
        && !kernel
            .effects
            .iter()
            .any(|effect| returns(kernel.effect_phase(effect), kernel.effect_axes(effect)))
}

/// Whether [`split_reductions`] can make the kernel one that the target runs.
pub fn fits(kernel: &Kernel, limits: &Limits) -> bool {
    unify::is_one_domain(kernel) && (tile_fits(kernel, limits) || streams(kernel))
}

/// Replaces each kernel whose tile is over the limit by kernels whose tiles are within it.
pub fn split_reductions(plan: Plan, limits: &Limits) -> Plan {
    let mut split = Plan { kernels: Vec::new(), temps: plan.temps };
    plan.kernels.into_iter().for_each(|kernel| push_in_passes(&mut split, kernel, limits));
    split
}

/// Adds a kernel to the plan. If its tile is too large, a first pass leaves a partial result for
/// each piece, and a second combines them.
fn push_in_passes(plan: &mut Plan, kernel: Kernel, limits: &Limits) {
    if !fits(&kernel, limits) {
        let is_broadcast =
            |effect: &Effect| kernel[effect.value].axes != kernel.effect_axes(effect);
        return if kernel.effects.iter().all(is_broadcast) {
            push_then_broadcast(plan, &kernel, limits)
        } else {
            push_each_effect(plan, &kernel, limits)
        };
    }
    if tile_fits(&kernel, limits) {
        return plan.kernels.push(kernel);
    }
    let (mut pieces, mut counts) = (kernel.extents.clone(), kernel.extents.clone());
    let share = (kernel.axes().volume(&kernel.extents) / limits.enough_pieces).max(1);
    let piece = (1 << share.ilog2()).clamp(limits.least_piece, limits.piece);
    let mut room = piece / kernel.parallel_line().min(limits.piece_line);
    for axis in kernel.tile().iter().rev() {
        if pieces[axis] > room {
            pieces[axis] = 1 << room.ilog2();
        }
        room /= pieces[axis];
        counts[axis] = (kernel.extents[axis] - 1) / pieces[axis] + 1;
    }

    let mut first = Builder::like(&kernel).with_pieces(pieces);
    let mut second = Builder::like(&kernel).with_extents(counts.clone());
    let (mut early, mut late) = (Vec::new(), Vec::new());
    for value in &kernel.values {
        let copy = first.copy(value, &early);
        early.push(copy);
        late.push(match value.expr {
            Expr::Reduce(op, _, reduced) => {
                let at = Affine::dense(kernel.axes(), &counts, value.dtype.size());
                let partials = Access { buffer: Buffer::Temp(plan.temps.len()), at };
                plan.temps.push(kernel.axes().volume(&counts) * value.dtype.size());
                first.effect(copy, Sink::Partial(partials.clone()));
                let partial = second.load(partials, value.dtype);
                second.reduce(op, partial, reduced)
            }
            _ => second.copy(value, &late),
        });
    }
    for effect in &kernel.effects {
        let (builder, images) = if kernel.effect_phase(effect) == 0 {
            (&mut first, &early)
        } else {
            (&mut second, &late)
        };
        builder.copy_effect(effect, images, Affine::clone);
    }
    plan.kernels.push(first.finish());
    push_in_passes(plan, axes::normalize(second.finish()), limits);
}

/// Cutting can't part the reductions that one node becomes when a concatenation under it is
/// unrolled. They may differ in their axes, and then each gets a kernel of its own.
fn push_each_effect(plan: &mut Plan, kernel: &Kernel, limits: &Limits) {
    assert!(kernel.effects.len() > 1, "a kernel exceeds the target's limits");
    for effect in &kernel.effects {
        let alone = Kernel { effects: vec![effect.clone()], ..kernel.clone() };
        push_in_passes(plan, axes::normalize(alone.map(|_, _, _| None)), limits);
    }
}

/// Nor can cutting help a lone reduction of a broadcast tensor, whose result is stored many times
/// over. It is stored once, and a second kernel broadcasts it.
fn push_then_broadcast(plan: &mut Plan, kernel: &Kernel, limits: &Limits) {
    let (mut once, mut broadcast) = (kernel.clone(), Builder::like(kernel));
    for effect in &mut once.effects {
        let value = &kernel[effect.value];
        let at = Affine::dense(value.axes, &kernel.extents, value.dtype.size());
        let result = Access { buffer: Buffer::Temp(plan.temps.len()), at };
        plan.temps.push(value.axes.volume(&kernel.extents) * value.dtype.size());
        let loaded = broadcast.load(result.clone(), value.dtype);
        broadcast.effect(loaded, std::mem::replace(&mut effect.sink, Sink::Store(result)));
    }
    push_in_passes(plan, axes::normalize(once), limits);
    plan.kernels.push(axes::normalize(broadcast.finish()));
}
