//! Elementwise values, in loops over the positions that a thread holds.

use std::collections::VecDeque;

use qfuse_ir::{Op, Residence};
use qfuse_plan::{Affine, Axis, Buffer, Expr, ValueId};
use rustc_hash::FxHashSet;

use super::ops::{c_type, expression};
use super::positions::Origin;
use super::text::{sum, times};
use super::{Emitter, Parameter, When};
use crate::select::{Form, Term};
use crate::sharing::{self, Dealt};
use crate::streams::Stream;

impl Emitter<'_> {
    /// The values of one phase, each run of like ones in one loop.
    pub(super) fn compute(&mut self, when: When, streams: &[Stream]) {
        let (kernel, forms, order) = (self.kernel, self.forms, self.order(when));
        let is_row = |id: ValueId| kernel[id].row_lookup().is_some();
        let is_scalar = |id: ValueId| {
            matches!(forms[id.index()], Some(Form::Plain | Form::Folded(_))) && !is_row(id)
        };
        let alike = |&a: &ValueId, &b: &ValueId| {
            (kernel[a].axes == kernel[b].axes && is_scalar(a) && is_scalar(b))
                || self.divide_together(a, b)
        };
        let groups: Vec<&[ValueId]> = order.chunk_by(alike).collect();
        // Each reduction is fed as soon as it can be, and each store made, which frees registers early.
        let mut unfed = self.reductions((when.0, when.1 + 1));
        let mut unread: Vec<_> =
            streams.iter().enumerate().filter(|s| s.1.row.is_some() && !s.1.is_written()).collect();
        let mut done = 0;
        self.feed(&mut unfed, &order);
        for group in groups {
            let quotients: Vec<_> = group
                .iter()
                .filter_map(|&id| Some((id, forms[id.index()].as_ref()?.method()?)))
                .collect();
            match &forms[group[0].index()] {
                Some(Form::Quotient(_)) => self.divide(&quotients),
                Some(Form::Widened(axis)) => self.widen_pairs(group[0], *axis),
                Some(Form::Root) => self.roots(group[0]),
                Some(Form::Pair(word, axis)) => self.in_pairs(group[0], word, *axis),
                _ if is_row(group[0]) => unread
                    .extract_if(.., |(_, stream)| stream.values.contains(&group[0]))
                    .for_each(|(number, stream)| self.load(number, stream)),
                _ => self.elementwise(group),
            }
            done += group.len();
            self.feed(&mut unfed, &order[done..]);
            self.stores(when, streams, &order[done..]);
        }
    }

    fn is_quotient(&self, id: ValueId) -> bool {
        matches!(self.forms[id.index()], Some(Form::Quotient(_)))
    }

    /// Whether two values are quotients with one divisor, and the second needs none that is as late.
    fn divide_together(&self, first: ValueId, second: ValueId) -> bool {
        let key = |id: ValueId| {
            let value = &self.kernel[id];
            self.is_quotient(id)
                .then(|| (value.axes, value.expr.operands()[1], self.depths[id.index()]))
        };
        key(first).is_some() && key(first) == key(second)
    }

    /// The values of one phase, those with fewest axes first, and those to divide together in a row.
    fn order(&self, when: When) -> Vec<ValueId> {
        let kernel = self.kernel;
        let computed = kernel.iter().filter(|(id, value)| {
            self.is_due(*id, when)
                && matches!(
                    value.expr,
                    Expr::Apply(..)
                        | Expr::Index(_)
                        | Expr::Constants(..)
                        | Expr::Entry(..)
                        | Expr::Lookup(..)
                )
        });
        let mut waiting: VecDeque<ValueId> = computed.map(|(id, _)| id).collect();
        waiting
            .make_contiguous()
            .sort_by_key(|&id| (kernel[id].axes.iter().count(), kernel[id].axes));
        let mut order = Vec::new();
        while let Some(next) = waiting.pop_front() {
            let mut together = vec![next];
            if self.is_quotient(next) {
                together.extend(waiting.iter().filter(|&&id| self.divide_together(next, id)));
                let mut needed: FxHashSet<ValueId> = together.iter().copied().collect();
                for id in waiting.iter().rev() {
                    if needed.contains(id) {
                        needed.extend(&self.inputs[id.index()]);
                    }
                }
                order.extend(
                    waiting.iter().filter(|id| needed.contains(id) && !together.contains(id)),
                );
                waiting.retain(|id| !needed.contains(id));
            }
            order.extend(together);
        }
        order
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

    fn widen_pairs(&mut self, id: ValueId, axis: Axis) {
        let (from, each) =
            (self.kernel[id].expr.operands()[0], self.each_pair(self.kernel[id].axes, Some(axis)));
        let lanes =
            [(id, 0), (id, 1), (from, 0), (from, 1)].map(|lane| self.lane(lane, Some(axis)));
        self.declare(id);
        self.out.line(format!("{each}widen_e4m3({});", lanes.join(", ")));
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

    fn index_at(&mut self, at: &Affine) -> String {
        let term = |&(axis, step)| times(&self.position_in_loop(axis, Origin::TensorClamped), step);
        let terms: Vec<String> = at.terms().iter().map(term).collect();
        sum(terms.into_iter().chain([at.offset.to_string()]))
    }

    /// Those of a key in host memory are parameters, which take no registers.
    fn round_keys(&mut self, key: ValueId) -> String {
        match self.kernel[key].access().map(|access| access.buffer) {
            Some(buffer @ Buffer::Input(n))
                if self.graph.inputs()[n].residence == Residence::Host =>
            {
                self.parameter(
                    "const Words<20, 4>",
                    format!("keys_{buffer}"),
                    Parameter::RoundKeys(buffer),
                )
            }
            _ => format!("round_keys({})", self.value(key)),
        }
    }

    /// The turn or the stream of a draw, in a form that shows which elements have the same.
    fn dealt(&mut self, id: ValueId, op: Op) -> Option<String> {
        let Dealt { position, axis, apart } = sharing::dealt(self.kernel, id)?;
        let (unrolled, lane) = self.parts(axis);
        let (turn, within) =
            self.turn_along(axis, &unrolled).filter(|_| self.splits[axis].apart == Some(apart))?;
        Some(match op {
            Op::Div => turn,
            _ => sum([
                times(&sum([within, lane]), position.step(axis)),
                self.index_at(&position.pin(axis, 0)),
            ]),
        })
    }

    fn right_side(&mut self, id: ValueId) -> String {
        let kernel = self.kernel;
        match (&self.forms[id.index()], &kernel[id].expr) {
            (Some(Form::Folded(term)), _) => term.spell(&|lane| self.lane(lane, None)),
            (_, Expr::Index(at)) => self.index_at(at),
            (_, Expr::Constants(bits, at)) => {
                let at = self.index_at(at);
                self.listed(id, bits, &at)
            }
            (_, Expr::Entry(_, position) | Expr::Lookup(_, position)) => {
                let position = self.value(*position);
                match self.holder_of(id) {
                    Some(first) => format!("__shfl_sync(~0u, held_{first}, {position})"),
                    None => self.entry(id, &position),
                }
            }
            (_, Expr::Apply(Op::Philox(word), operands)) => {
                let (counter, stream) = (self.value(operands[1]), self.value(operands[2]));
                format!(
                    "philox({}, {counter}, {stream}).word[{word}]",
                    self.round_keys(operands[0])
                )
            }
            (_, Expr::Apply(op, operands)) => {
                let operands: Vec<_> =
                    operands.iter().map(|&x| (self.value(x), &kernel[x])).collect();
                self.dealt(id, *op).unwrap_or_else(|| expression(*op, &operands, &kernel[id]))
            }
            _ => self.value(id),
        }
    }
}
