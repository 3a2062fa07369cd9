//! A kernel's loops. Each walks a serial axis in order, and carries values from step to step.

use crate::{Affine, Axis, AxisSet, Expr, Kernel, ValueId};

/// What tells one carried value from another.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Carry {
    /// Its loop. One that needs the results of another has a greater number.
    pub of_loop: u32,
    /// The axis that counts the loop's steps.
    pub steps: Axis,
    /// The tensor that is carried, and the position in it.
    pub tensor: u32,
    #[allow(missing_docs)]
    pub at: Affine,
}

/// A stretch of a kernel's work. Those with odd numbers are its loops, in order, and those with
/// even numbers lie before, between and after them.
pub type Section = usize;

impl Kernel {
    /// The number and the axis of each loop, in the order that they run.
    pub fn loops(&self) -> Vec<(u32, Axis)> {
        let carries = self.values.iter().filter_map(|value| match &value.expr {
            Expr::Carried(carry, _) => Some((carry.of_loop, carry.steps)),
            _ => None,
        });
        let mut loops: Vec<_> = carries.collect();
        loops.sort_unstable();
        loops.dedup();
        loops
    }

    pub(crate) fn find_serial(&mut self) {
        self.serial = self.loops().iter().map(|entry| entry.1).collect();
    }

    /// The axis of the loop that a section is, if it is one.
    pub fn steps_of(&self, section: Section) -> Option<Axis> {
        (section % 2 == 1).then(|| self.loops()[section / 2].1)
    }

    /// The first section in which each value can be computed.
    pub fn sections(&self) -> Vec<Section> {
        let (loops, mut sections) = (self.loops(), Vec::<Section>::new());
        for value in &self.values {
            let own = loops.iter().position(|entry| value.axes.has(entry.1));
            let operands = value.expr.operands().iter().map(|id| sections[id.index()]);
            let after = operands.max().unwrap_or(0).next_multiple_of(2);
            sections.push(own.map_or(after, |rank| 2 * rank + 1));
        }
        sections
    }

    /// Each carried value of the loop over an axis, with its first value and its next.
    pub fn carries(&self, steps: Axis) -> Vec<[ValueId; 3]> {
        let mut found: Vec<[ValueId; 3]> = Vec::new();
        let lasts = self.values.iter().filter(|value| matches!(value.expr, Expr::Last(_)));
        for pair in lasts.flat_map(|value| value.expr.operands().chunks(2)) {
            if let Expr::Carried(carry, first) = &self[pair[0]].expr
                && carry.steps == steps
                && found.iter().all(|known| known[0] != pair[0])
            {
                found.push([pair[0], *first, pair[1]]);
            }
        }
        found
    }

    /// The axes of a value, without that of its loop.
    pub fn spread(&self, id: ValueId) -> AxisSet {
        self[id].axes - self.serial
    }
}
