//! The slow way to a value whose quick way needs ordinary operands.
//!
//! A thread with extreme operands works its results out in local memory, in *slots*. Every thread then
//! goes the quick way, and such a one loads its slots over what that gave. The quick way so has no
//! branch, which would keep all of a thread's operands and results in registers at once.

use qfuse_plan::ValueId;

use super::Emitter;
use super::ops::c_type;
use super::text::{sum, times};
use crate::streams::WIDEST;

impl Emitter<'_> {
    /// Where the element that the enclosing loops are at has its slot, for one of `ids`.
    fn slot(&self, ids: &[ValueId], which: usize) -> String {
        let at = self.subscript(self.kernel[ids[0]].axes, |axis| format!("i{axis}"));
        sum([times(&at, ids.len()), which.to_string()])
    }

    /// An array with a place for each slot, in whole words.
    fn like_slots(&self, ids: &[ValueId], name: &str) -> String {
        let value = &self.kernel[ids[0]];
        let count = (self.count(value.axes) as usize * ids.len())
            .next_multiple_of((WIDEST / value.dtype.size()) as usize);
        format!("{} {name}[{count}]", c_type(value.dtype))
    }

    /// Unless `ordinary` holds, puts each of `operands` in the slots of its value, runs `setup`, and
    /// sets each `slots[n]` to `result`. The values are alike in their axes and dtype.
    pub(super) fn fill_slots(
        &mut self,
        ids: &[ValueId],
        operands: &[String],
        setup: &[String],
        result: &str,
    ) {
        let axes = self.kernel[ids[0]].axes;
        self.out.line(format!("__align__(16) {};", self.like_slots(ids, "slots")));
        self.out.open("if (!ordinary) ");
        for (which, operand) in operands.iter().enumerate() {
            self.out.line(format!(
                "{}slots[{}] = {operand};",
                self.each(axes),
                self.slot(ids, which)
            ));
        }
        setup.iter().for_each(|line| self.out.line(line));
        let count = self.count(axes) * ids.len() as i64;
        self.out.line(format!("IN_TURN(n, {count}) slots[n] = {result};"));
        self.out.close();
    }

    /// Unless `ordinary` holds, replaces the values with their slots.
    pub(super) fn take_slots(&mut self, ids: &[ValueId]) {
        let each = self.each(self.kernel[ids[0]].axes);
        let pairs: Vec<_> = (0..ids.len())
            .map(|which| (format!("results[{}]", self.slot(ids, which)), self.value(ids[which])))
            .collect();
        self.out.line(format!("{} = {{}};", self.like_slots(ids, "results")));
        pairs.iter().for_each(|(result, own)| self.out.line(format!("{each}{result} = {own};")));
        self.out.line("load_unless(ordinary, results, slots);");
        pairs.iter().for_each(|(result, own)| self.out.line(format!("{each}{own} = {result};")));
    }
}
