//! The stage that each value belongs to, and what it costs to compute it again in another.

use qfuse_ir::Op;
use qfuse_plan::{AxisSet, Expr, Kernel};

/// Orders stages so that each comes after those it reads from: phase, number of axes, axes, and
/// how many times rows have been picked at positions with that phase and those axes.
pub type Key = (u32, usize, AxisSet, u32);

/// The first key with this phase and these axes that is `wait` picks behind each of `others`.
pub fn key(phase: u32, axes: AxisSet, others: impl Iterator<Item = Key>, wait: u32) -> Key {
    let peers = others.filter(|other| (other.0, other.2) == (phase, axes));
    (phase, axes.iter().count(), axes, peers.map(|peer| peer.3 + wait).max().unwrap_or(0))
}

/// The stage of each value.
pub fn homes(kernel: &Kernel) -> Vec<Key> {
    let mut homes: Vec<Key> = Vec::new();
    for value in &kernel.values {
        let operands = value.expr.operands().iter().map(|id| homes[id.index()]);
        homes.push(key(value.phase, value.axes, operands, value.row_lookup().is_some().into()));
    }
    homes
}

/// For each value, the ops that compute it from memory and from values of fewer axes.
pub fn costs(kernel: &Kernel) -> Vec<u32> {
    let mut costs: Vec<u32> = Vec::new();
    for value in &kernel.values {
        let peers = value.expr.operands().iter().filter(|&&id| kernel[id].axes == value.axes);
        let inherited = peers.fold(0u32, |sum, id| sum.saturating_add(costs[id.index()]));
        costs.push(match value.expr {
            Expr::Const(_) | Expr::Load(_) | Expr::Index(_) => 0,
            Expr::Lookup(..) if value.row_lookup().is_some() => 0,
            Expr::Apply(Op::Bitcast(_), _) => inherited,
            Expr::Apply(Op::Div | Op::Rem | Op::Sqrt | Op::Math(_), _)
            | Expr::Reduce(..)
            | Expr::Lookup(..) => u32::MAX,
            Expr::Apply(..) => inherited.saturating_add(1),
        });
    }
    costs
}
