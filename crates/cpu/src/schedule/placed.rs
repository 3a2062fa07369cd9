//! The values that have a place in scratch memory before any stage asks for them: those that a loop
//! carries, and the results of folds and of a library's functions.

use std::collections::hash_map::Entry;

use qfuse_ir::Op;
use qfuse_plan::{Affine, Expr, Value, ValueId};
use rustc_hash::FxHashMap;

use super::folds::Folder;
use super::homes::Key;
use super::loops::Memory;
use super::stages::{Planner, Task};
use super::step::{Action, Step};
use crate::library::Function;
use crate::{Error, Isa};

/// Whether a value is in scratch memory without a stage's having written it.
pub fn is_placed(expr: &Expr) -> bool {
    matches!(
        expr,
        Expr::Carried(..) | Expr::Last(_) | Expr::Fold(..) | Expr::Apply(Op::Library(..), _)
    )
}

impl Planner<'_> {
    /// Gives each carried value two arrays. A step reads one and writes the other, unless it
    /// changes only [windows](super::windows).
    pub fn place_carries(&mut self) {
        let kernel = self.kernel;
        for (rank, (_, steps)) in kernel.loops().into_iter().enumerate() {
            for [carried, first, next] in kernel.carries(steps) {
                let (axes, size) = (kernel.spread(carried), kernel[carried].dtype.size());
                let [even, odd] = [(); 2].map(|()| self.scratch.array(axes, size));
                let ends = kernel.iter().filter(
                    |(_, value)| matches!(&value.expr, Expr::Last(pairs) if pairs[0] == carried),
                );
                self.ask(Key::ending(2 * rank, axes), Task::Keep(first, even.clone()));
                if self.change_in_place([carried, next], &even, Key::ending(2 * rank + 1, axes)) {
                    self.kept.extend(
                        ends.map(|end| end.0).chain([carried]).map(|id| (id, even.clone())),
                    );
                    continue;
                }
                let (mut now, mut then) = (even.clone(), odd.clone());
                now.add_term(steps, odd.offset - even.offset);
                then.add_term(steps, even.offset - odd.offset);
                self.kept.insert(carried, now);
                let last = if kernel.extents[steps] % 2 == 0 { &even } else { &odd };
                self.kept.extend(ends.map(|(id, _)| (id, last.clone())));
                let home = self.homes[next.index()];
                let is_own = (home.section, home.axes) == (2 * rank + 1, axes);
                if is_own && !is_placed(&kernel[next].expr) {
                    self.kept.insert(next, then.clone());
                }
                self.ask(
                    if is_own { home } else { Key::ending(2 * rank + 1, axes) },
                    Task::Keep(next, then),
                );
            }
        }
    }

    /// A value's array, or a copy of it if that has gaps, as a fold's result may.
    fn side_by_side(&mut self, id: ValueId, home: Key) -> Affine {
        let (kept, axes, size) =
            (self.keep(id), self.kernel.spread(id), self.kernel[id].dtype.size());
        let fastest = axes.iter().rev().find(|&axis| self.chunks.shape()[axis] > 1);
        if fastest.is_none_or(|axis| kept.step(axis) == size) {
            return kept;
        }
        let dense = self.scratch.array(axes, size);
        let [to, from] = [dense.clone(), kept].map(Memory::Scratch);
        self.ask(home, Task::Steps(vec![Step::copy(self.chunks, axes, size, to, from)]));
        dense
    }

    /// Adds the steps that go from arrays to arrays.
    pub fn place_calls_and_folds(&mut self, isa: Isa) -> Result<(), Error> {
        let (kernel, mut folded) = (self.kernel, FxHashMap::default());
        for (id, value) in kernel.iter() {
            let (axes, dtype, home) = (kernel.spread(id), value.dtype, self.homes[id.index()]);
            match &value.expr {
                &Expr::Apply(Op::Library(library, function), ref operands) => {
                    let call = Action::Call(Function::find(library, function, dtype)?);
                    let to = self.scratch.array(axes, dtype.size());
                    let from = operands.iter().map(|&operand| self.side_by_side(operand, home));
                    let from: Vec<Affine> = from.collect();
                    let memories =
                        [to.clone()].into_iter().chain(from).map(Memory::Scratch).collect();
                    self.ask(
                        home,
                        Task::Steps(vec![Step::over(self.chunks, axes, call, memories)]),
                    );
                    self.kept.insert(id, to);
                }
                Expr::Fold(fold, operands, part) => {
                    if let Entry::Vacant(entry) = folded.entry((fold, operands)) {
                        let mut folder =
                            Folder { isa, dtype, scratch: &mut self.scratch, steps: Vec::new() };
                        let is_peer = |other: &&Value| fold.at.axes().within(other.axes);
                        let ops = kernel.values.iter().filter(is_peer).count() as i64;
                        let sums = folder.first_sums(fold, axes, ops);
                        let (places, steps) =
                            (folder.fold(fold, operands.len(), axes, sums)?, folder.steps);
                        let homes: Vec<Key> =
                            operands.iter().map(|id| self.homes[id.index()]).collect();
                        for (&operand, at) in operands.iter().zip(places.operands) {
                            let task = match sums {
                                Some(sums) => Task::Sum(operand, at, sums),
                                None => Task::Keep(operand, at),
                            };
                            self.ask(Key::after(&homes, axes | fold.at.axes()), task);
                        }
                        self.ask(home, Task::Steps(steps));
                        entry.insert(places.results);
                    }
                    self.kept.insert(id, folded[&(fold, operands)][*part].clone());
                }
                _ => {}
            }
        }
        Ok(())
    }
}
