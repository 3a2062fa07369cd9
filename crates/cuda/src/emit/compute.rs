//! Elementwise values, in loops over the positions that a thread holds.

use qfuse_plan::{Axis, Expr, ValueId};
use rustc_hash::FxHashSet;

use super::ops::{c_type, expression, memory_type};
use super::text::{sum, times};
use super::{Emitter, Parameter};
use crate::select::{Form, Term};

impl Emitter<'_> {
    /// The values of one phase, those with fewest axes first, each run of like ones in one loop.
    pub(super) fn compute(&mut self, phase: u32) {
        let (kernel, forms) = (self.kernel, self.forms);
        let computed = kernel.iter().filter(|(id, value)| {
            value.phase == phase
                && forms[id.index()].is_some()
                && matches!(value.expr, Expr::Apply(..) | Expr::Index(_) | Expr::Lookup(..))
        });
        let mut order: Vec<ValueId> = computed.map(|(id, _)| id).collect();
        order.sort_by_key(|&id| (kernel[id].axes.iter().count(), kernel[id].axes));
        let is_scalar =
            |id: ValueId| matches!(forms[id.index()], Some(Form::Plain | Form::Folded(_)));
        let alike = |&a: &ValueId, &b: &ValueId| {
            kernel[a].axes == kernel[b].axes && is_scalar(a) && is_scalar(b)
        };
        // Each reduction is fed as soon as it can be, which frees its operands' registers early.
        let mut unfed: Vec<ValueId> = kernel
            .reductions()
            .map(|(id, _)| id)
            .filter(|&id| kernel[id].phase == phase + 1)
            .collect();
        let mut done = 0;
        self.feed(&mut unfed, &order);
        for group in order.chunk_by(alike) {
            match &forms[group[0].index()] {
                Some(Form::Quotient(method)) => self.divide(group[0], method),
                Some(Form::Pair(word, axis)) => self.in_pairs(group[0], word, *axis),
                _ => self.elementwise(group),
            }
            done += group.len();
            self.feed(&mut unfed, &order[done..]);
        }
    }

    /// Accumulates the reductions that need nothing which is `waiting` to be computed.
    fn feed(&mut self, unfed: &mut Vec<ValueId>, waiting: &[ValueId]) {
        unfed.retain(|&id| {
            let waits = self.inputs[id.index()].iter().any(|input| waiting.contains(input));
            if !waits {
                self.accumulate(id);
            }
            waits
        });
    }

    fn in_pairs(&mut self, id: ValueId, word: &Term, axis: Axis) {
        self.declare(id);
        self.out.open(self.each_pair(self.kernel[id].axes, Some(axis)));
        let word = word.spell(&|lane| self.lane(lane, Some(axis)));
        self.out.line(format!("const unsigned both = {word};"));
        for lane in 0..2 {
            self.out
                .line(format!("{} = half_of(&both, {lane});", self.lane((id, lane), Some(axis))));
        }
        self.out.close();
    }

    fn elementwise(&mut self, group: &[ValueId]) {
        let is_outside = |user: usize| group.iter().all(|id| id.index() != user);
        let outside = self.inputs.iter().enumerate().filter(|entry| is_outside(entry.0));
        let wanted: FxHashSet<ValueId> = outside.flat_map(|entry| entry.1).copied().collect();
        for &id in group {
            self.local[id.index()] = !wanted.contains(&id);
            if wanted.contains(&id) {
                self.declare(id);
            }
        }
        self.out.open(self.each(self.kernel[group[0]].axes));
        for &id in group {
            let right = self.right_side(id);
            let declaration = if self.local[id.index()] {
                format!("const {} ", c_type(self.kernel[id].dtype))
            } else {
                String::new()
            };
            self.out.line(format!("{declaration}{} = {right};", self.value(id)));
        }
        self.out.close();
    }

    fn right_side(&mut self, id: ValueId) -> String {
        let kernel = self.kernel;
        match (&self.forms[id.index()], &kernel[id].expr) {
            (Some(Form::Folded(term)), _) => term.spell(&|lane| self.lane(lane, None)),
            (_, Expr::Index(at)) => {
                let term = |&(axis, step)| times(&self.position_in_loop(axis, true), step);
                let terms: Vec<String> = at.terms().iter().map(term).collect();
                sum(terms.into_iter().chain([at.offset.to_string()]))
            }
            (_, Expr::Lookup(table, position)) => {
                let pointer = format!("const {}*", memory_type(kernel[id].dtype));
                let address = Parameter::Address(table.buffer, table.offset);
                let name = self.parameter(&pointer, format!("table_{id}"), address);
                format!("{name}[{}]", self.value(*position))
            }
            (_, Expr::Apply(op, operands)) => {
                let operands: Vec<_> =
                    operands.iter().map(|&x| (self.value(x), &kernel[x])).collect();
                expression(*op, &operands, &kernel[id])
            }
            _ => self.value(id),
        }
    }
}
