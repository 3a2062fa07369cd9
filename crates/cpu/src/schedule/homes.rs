//! The stage that each value belongs to, and what it costs to compute it again in another.

use qfuse_ir::Op;
use qfuse_plan::{AxisSet, Expr, Kernel, Section};

/// Orders stages so that each comes after those it reads from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub section: Section,
    pub phase: u32,
    rank: usize,
    pub axes: AxisSet,
    /// How many steps that aren't generated code lie between the stages that are otherwise alike.
    waits: u32,
}

impl Key {
    /// The first such key that is `wait` steps behind each of `others`.
    pub fn new(
        section: Section,
        phase: u32,
        axes: AxisSet,
        others: impl Iterator<Item = Key>,
        wait: u32,
    ) -> Key {
        let first = Key { section, phase, rank: axes.iter().count(), axes, waits: 0 };
        let peers = others.filter(|&other| Key { waits: 0, ..other } == first);
        Key { waits: peers.map(|peer| peer.waits + wait).max().unwrap_or(0), ..first }
    }

    /// The first stage over these axes that has all that some others have.
    pub fn after(others: &[Key], axes: AxisSet) -> Key {
        let (section, phase) =
            others.iter().map(|key| (key.section, key.phase)).max().unwrap_or((0, 0));
        Key::new(section, phase, axes, others.iter().copied(), 0)
    }

    /// A stage that no value has, after all those that are otherwise like this one.
    pub fn apart(self, number: usize) -> Key {
        Key { waits: u32::MAX / 2 + number as u32, ..self }
    }

    /// The stage over these axes that ends a section.
    pub fn ending(section: Section, axes: AxisSet) -> Key {
        Key::new(section, u32::MAX, axes, std::iter::empty(), 0)
    }
}

/// The stage of each value.
pub fn homes(kernel: &Kernel) -> Vec<Key> {
    let mut homes: Vec<Key> = Vec::new();
    for ((id, value), section) in kernel.iter().zip(kernel.sections()) {
        let operands = value.expr.operands().iter().map(|id| homes[id.index()]);
        let waits =
            value.row_lookup().is_some() || matches!(value.expr, Expr::Apply(Op::Library(..), _));
        homes.push(Key::new(section, value.phase, kernel.spread(id), operands, waits.into()));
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
            Expr::Const(_) | Expr::Load(_) | Expr::Index(_) | Expr::Constants(..) => 0,
            Expr::Carried(..)
            | Expr::Last(_)
            | Expr::Fold(..)
            | Expr::Apply(Op::Library(..), _) => 0,
            Expr::Lookup(..) if value.row_lookup().is_some() => 0,
            Expr::Apply(Op::Bitcast(_), _) => inherited,
            Expr::Apply(Op::Div | Op::Rem | Op::Sqrt | Op::Math(_), _)
            | Expr::Reduce(..)
            | Expr::Entry(..)
            | Expr::Lookup(..) => u32::MAX,
            Expr::Apply(..) => inherited.saturating_add(1),
        });
    }
    costs
}
