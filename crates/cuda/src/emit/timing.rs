//! When a thread computes each value.

use qfuse_plan::{Effect, Expr, Kernel};

use super::When;

/// As early as can be, but for an operand that all tiles share, such as a norm's weights. That comes
/// from the cache, so it waits for the phase that needs it, and takes no registers until then. So does
/// what comes from positions alone, as random numbers do.
pub fn times(kernel: &Kernel) -> Vec<When> {
    let mut times: Vec<When> =
        kernel.sections().into_iter().zip(&kernel.values).map(|(n, own)| (n, own.phase)).collect();
    let mut needed: Vec<Option<When>> = vec![None; times.len()];
    for id in kernel.effects.iter().flat_map(Effect::operands) {
        needed[id.index()] = Some(times[id.index()]);
    }
    let mut is_counted: Vec<bool> = Vec::new();
    for value in &kernel.values {
        let mut operands = value.expr.operands().iter();
        let is_plain = matches!(value.expr, Expr::Apply(..) | Expr::Index(_));
        is_counted.push(
            is_plain && operands.all(|&id| is_counted[id.index()] || kernel[id].axes.is_empty()),
        );
    }
    for (id, value) in kernel.iter().rev() {
        let is_shared = matches!(value.expr, Expr::Load(_) | Expr::Apply(..))
            && value.axes.within(kernel.tile())
            && kernel.tile() != kernel.axes();
        let can_wait = !value.axes.is_empty() && (is_shared || is_counted[id.index()]);
        let own = &mut times[id.index()];
        *own = needed[id.index()].filter(|when| can_wait && when.0 == own.0).unwrap_or(*own);
        let own = *own;
        for operand in value.expr.operands().iter().map(|id| id.index()) {
            let by = if matches!(value.expr, Expr::Apply(..)) { own } else { times[operand] };
            needed[operand] = Some(needed[operand].map_or(by, |other| other.min(by)));
        }
    }
    times
}
