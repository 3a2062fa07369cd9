//! The slow way to values whose quick way needs ordinary operands.
//!
//! A thread with extreme operands puts them in local memory, in *slots*, and works its results out
//! there one at a time. That keeps the code for it short. The values are alike in their axes and
//! dtype, and their elements take turns in the array `slots`.

use qfuse_plan::{Axis, AxisSet, ValueId};

use super::Emitter;
use super::ops::c_type;
use super::text::{sum, times};

/// A value, and what its slots start with.
pub type Slotted = (ValueId, String);

impl Emitter<'_> {
    pub(super) fn slot_count(&self, values: &[Slotted]) -> i64 {
        self.count(self.kernel[values[0].0].axes) * values.len() as i64
    }

    /// Declares the slots, or another array like them.
    pub(super) fn declare_slots(&mut self, name: &str, values: &[Slotted]) {
        let (t, count) = (c_type(self.kernel[values[0].0].dtype), self.slot_count(values));
        self.out.line(format!("__align__(16) {t} {name}[{count}];"));
    }

    pub(super) fn fill_slots(&mut self, name: &str, values: &[Slotted]) {
        for (n, (id, operand)) in values.iter().enumerate() {
            let (each, at) = (self.each(self.kernel[*id].axes), self.slot(values, n));
            self.out.line(format!("{each}{name}[{at}] = {operand};"));
        }
    }

    /// Sets the values from such an array.
    pub(super) fn take_slots(&mut self, name: &str, values: &[Slotted]) {
        for (n, &(id, _)) in values.iter().enumerate() {
            let (each, at) = (self.each(self.kernel[id].axes), self.slot(values, n));
            self.out.line(format!("{each}{} = {name}[{at}];", self.value(id)));
        }
    }

    /// Ends the branch of the quick way, and adds one where each `slots[n]` becomes `result`.
    pub(super) fn otherwise_in_slots(
        &mut self,
        values: &[Slotted],
        setup: &[String],
        result: &str,
    ) {
        self.out.otherwise();
        self.declare_slots("slots", values);
        self.fill_slots("slots", values);
        setup.iter().for_each(|line| self.out.line(line));
        let count = self.slot_count(values);
        self.out.line(format!("out_of_line({count}, [&](int n) {{ slots[n] = {result}; }});"));
        self.take_slots("slots", values);
        self.out.close();
    }

    /// The register along an axis that slot `n` is for, among this many values with these axes.
    pub(super) fn register_of_slot(&self, axis: Axis, axes: AxisSet, values: usize) -> String {
        let faster = axes.iter().filter(|&other| other > axis).collect();
        format!("n / {} % {}", self.count(faster) * values as i64, self.splits[axis].registers())
    }

    /// The slot of the element that the enclosing loops are at, for one of the values.
    fn slot(&self, values: &[Slotted], which: usize) -> String {
        let at = self.subscript(self.kernel[values[0].0].axes, |axis| format!("i{axis}"));
        sum([times(&at, values.len()), which.to_string()])
    }
}
