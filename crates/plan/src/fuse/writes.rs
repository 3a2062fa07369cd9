//! Orders kernels so that none reads a part of an input that has been written.

use super::{Limits, axes};
use crate::{Access, Affine, Buffer, Builder, Effect, Kernel, Plan, Sink, ValueId};

/// Runs each write to an input after its readers. One that can't be is *staged*: its values go to a
/// temporary, from which a later kernel copies them.
pub fn order_writes(plan: Plan, limits: &Limits) -> Plan {
    if !plan.kernels.iter().any(Kernel::writes_inputs) {
        return plan;
    }
    let Plan { kernels, mut temps } = plan;
    let unraced =
        |kernel: Kernel| if kernel.races() { staged(&kernel, &mut temps) } else { vec![kernel] };
    let mut waiting: Vec<Kernel> = kernels.into_iter().flat_map(unraced).collect();
    let mut kernels = Vec::new();
    while !waiting.is_empty() {
        let is_ready = |&n: &usize| {
            let (kernel, mut others) = (&waiting[n], waiting.iter().enumerate());
            let comes_first = |other| kernel.spoils(other) || (limits.is_orderly && other.checks());
            let waits = waiting[..n].iter().any(|earlier| kernel.builds_on(earlier))
                || (kernel.writes_inputs()
                    && others.any(|(m, other)| m != n && comes_first(other)));
            !waits
        };
        match (0..waiting.len()).find(is_ready) {
            Some(ready) => kernels.push(waiting.remove(ready)),
            None => {
                // Copies from temporaries wait for nothing that waits for them.
                let reads_inputs = |kernel: &Kernel| kernel.sources().any(Buffer::is_input);
                let is_copy = |kernel: &Kernel| {
                    !reads_inputs(kernel)
                        && kernel.stores().all(|store| store.1.buffer.is_input())
                        && !kernel.checks()
                };
                let stuck =
                    waiting.iter().position(|kernel| kernel.writes_inputs() && !is_copy(kernel));
                let stuck = stuck.expect("only a write to an input waits for a later kernel");
                let parts = staged(&waiting[stuck], &mut temps);
                waiting.splice(stuck..=stuck, parts);
            }
        }
    }
    Plan { kernels, temps }
}

/// The kernel with its writes to inputs sent to temporaries, and then a copy for each.
fn staged(kernel: &Kernel, temps: &mut Vec<i64>) -> Vec<Kernel> {
    let (mut first, mut copies) = (Kernel { effects: Vec::new(), ..kernel.clone() }, Vec::new());
    for effect in &kernel.effects {
        if !effect.access().is_some_and(|access| access.buffer.is_input()) {
            first.effects.push(effect.clone());
            continue;
        }
        let mut copy = Builder::like(&Kernel { pieces: None, ..kernel.clone() });
        let mut images: Vec<ValueId> = vec![effect.value; kernel.values.len()];
        for id in effect.operands() {
            let (axes, dtype) = (kernel[id].axes, kernel[id].dtype);
            // Positions stay in their own order, which decides among repeats.
            let kept = kernel[id]
                .access()
                .filter(|access| id != effect.value && matches!(access.buffer, Buffer::Temp(_)));
            if let Some(access) = kept {
                images[id.index()] = copy.load(access.clone(), dtype);
                continue;
            }
            let at = Affine::dense(axes, &kernel.extents, dtype.size());
            let access = Access { buffer: Buffer::Temp(temps.len()), at };
            temps.push(axes.volume(&kernel.extents) * dtype.size());
            images[id.index()] = copy.load(access.clone(), dtype);
            first.effects.push(Effect { value: id, sink: Sink::Store(access) });
        }
        copy.copy_effect(effect, &images, Affine::clone);
        copies.push(axes::normalize(copy.finish()));
    }
    // Normalizing would lose the lengths of pieces. A kernel that has them uses every axis.
    copies.insert(0, if first.pieces.is_some() { first } else { axes::normalize(first) });
    copies
}
