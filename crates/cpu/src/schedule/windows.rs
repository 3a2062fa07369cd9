//! Work that counts for only a *window* of a row, as in a column loop: the pick of one column, and a
//! select that changes some columns of a carried value.
//!
//! The row is the kernel's first axis, so a window is a run of scratch memory. A stage is run on just
//! that, and a carried value is changed where it is.

use qfuse_ir::Op;
use qfuse_plan::{Affine, AxisSet, Expr, Kernel, ValueId};

use super::homes::Key;
use super::placed::is_placed;
use super::stages::{Planner, Task};

/// The positions along the first axis from `start` up to `end`. Both go by the steps of a loop.
#[derive(Clone, Debug)]
pub struct Window {
    pub start: Affine,
    pub end: Affine,
}

impl Window {
    /// Where a test is true, if it compares the first axis with numbers that a step knows.
    fn of(kernel: &Kernel, test: ValueId) -> Option<Window> {
        let Expr::Apply(op, operands) = &kernel[test].expr else { return None };
        let is_column = |n: usize| kernel[operands[n]].expr == Expr::Index(Affine::axis(0));
        let number = |n: usize| match &kernel[operands[n]].expr {
            &Expr::Const(bits) => Some(Affine::constant((bits as i32).into())),
            Expr::Index(at) if at.axes().within(kernel.serial) => Some(at.clone()),
            _ => None,
        };
        let (first, last) = (Affine::default(), Affine::constant(kernel.extents[0]));
        let (start, end) = match op {
            Op::Eq if is_column(1) => (number(0)?, number(0)?.shifted(1)),
            Op::Eq if is_column(0) => (number(1)?, number(1)?.shifted(1)),
            Op::Le if is_column(1) => (number(0)?, last),
            Op::Lt if is_column(0) => (first, number(1)?),
            Op::Not => (first, Window::of(kernel, operands[0]).filter(|it| it.end == last)?.start),
            Op::And => {
                let (from, to) =
                    (Window::of(kernel, operands[0])?, Window::of(kernel, operands[1])?);
                (from.end == last && to.start == first).then_some((from.start, to.end))?
            }
            _ => return None,
        };
        let is_inside = start.offset >= 0 && end.max(&kernel.extents) <= kernel.extents[0];
        (is_inside && kernel.tile().has(0) && kernel.pieces.is_none())
            .then_some(Window { start, end })
    }

    fn is_before(&self, other: &Window) -> bool {
        self.end.terms() == other.start.terms() && self.end.offset <= other.start.offset
    }
}

/// The window of a select, what it has there, and what elsewhere.
fn select(kernel: &Kernel, id: ValueId) -> Option<(Window, ValueId, ValueId)> {
    let Expr::Apply(Op::Select, operands) = &kernel[id].expr else { return None };
    Some((Window::of(kernel, operands[0])?, operands[1], operands[2]))
}

/// The select under a reduction that picks one column, its window, and the row that it is picked from.
fn pick(kernel: &Kernel, id: ValueId) -> Option<(ValueId, Window, ValueId)> {
    let Expr::Reduce(Op::MaxU, operand, axes) = kernel[id].expr else { return None };
    let (window, row, rest) = select(kernel, operand)?;
    let is_one = window.start.clone().shifted(1) == window.end;
    let is_pick = is_one && axes == AxisSet::of(0) && kernel[rest].expr == Expr::Const(0);
    (is_pick && kernel.users()[operand.index()] == 1).then_some((operand, window, row))
}

/// Whether a loop of a kernel picks a column.
pub fn picks_columns(kernel: &Kernel) -> bool {
    kernel.iter().any(|(id, value)| !value.axes.within(kernel.axes()) && pick(kernel, id).is_some())
}

impl Planner<'_> {
    /// The elementwise values over a select's axes that only its `arm` needs, last first.
    fn private_to(&self, select: ValueId, arm: ValueId) -> Vec<ValueId> {
        let (kernel, mut others, mut found) = (self.kernel, self.kernel.users(), Vec::new());
        others[arm.index()] -= 1;
        for (id, value) in kernel.iter().rev().filter(|entry| entry.0 <= arm) {
            let is_plain = matches!(value.expr, Expr::Apply(..)) && !is_placed(&value.expr);
            if is_plain && others[id.index()] == 0 && value.axes == kernel[select].axes {
                value.expr.operands().iter().for_each(|operand| others[operand.index()] -= 1);
                found.push(id);
            }
        }
        found
    }

    /// Has a stage of its own, soon after another, write a select's arm within a window.
    fn within(&mut self, window: Window, after: Key, [select, arm]: [ValueId; 2], to: Affine) {
        let key = after.apart(self.windows.len());
        self.private_to(select, arm).into_iter().for_each(|id| self.homes[id.index()] = key);
        self.windows.push((key, window));
        self.ask(key, Task::Keep(arm, to));
    }

    /// Gives each pick an array, which is filled from its one column.
    pub fn place_picks(&mut self) {
        for (id, value) in self.kernel.iter() {
            if let Some((select, window, row)) = pick(self.kernel, id) {
                let to = self.scratch.array(self.kernel.spread(id), value.dtype.size());
                self.within(window, self.homes[select.index()], [select, row], to.clone());
                self.columns.push(id);
                self.kept.insert(id, to);
            }
        }
    }

    /// Has a loop change a carried value in its one array, if each step only changes windows of it that
    /// lie apart, and reads it nowhere but in them and in picks.
    pub fn change_in_place(
        &mut self,
        [carried, next]: [ValueId; 2],
        array: &Affine,
        ending: Key,
    ) -> bool {
        let (kernel, mut changes, mut rest) =
            (self.kernel, Vec::<(Window, [ValueId; 2])>::new(), next);
        while rest != carried {
            let Some((window, arm, before)) = select(kernel, rest) else { return false };
            if !changes.iter().all(|other| window.is_before(&other.0) || other.0.is_before(&window))
            {
                return false;
            }
            changes.push((window, [std::mem::replace(&mut rest, before), arm]));
        }
        let selects: Vec<ValueId> = changes.iter().map(|change| change.1[0]).collect();
        let picks = kernel.iter().filter_map(|(id, _)| pick(kernel, id));
        let picking = picks
            .flat_map(|(select, _, row)| [self.private_to(select, row), vec![select]].concat());
        let changing = changes.iter().flat_map(|&(_, [select, arm])| self.private_to(select, arm));
        let readers: Vec<ValueId> = picking.chain(changing).collect();
        let is_seen = kernel.iter().any(|(id, value)| {
            let is_own = selects.contains(&id) || matches!(value.expr, Expr::Last(_));
            let sees = |read: &ValueId| {
                selects.contains(read) || (*read == carried && !readers.contains(&id))
            };
            !is_own && value.expr.operands().iter().any(sees)
        });
        let mut others = kernel
            .serial
            .iter()
            .flat_map(|axis| kernel.carries(axis))
            .filter(|ids| ids[0] != carried);
        let is_seen = is_seen || others.any(|ids| ids[2] == carried || selects.contains(&ids[2]));
        if changes.is_empty()
            || is_seen
            || changes.iter().any(|change| selects.contains(&change.1[1]))
        {
            return false;
        }
        changes
            .into_iter()
            .for_each(|(window, ids)| self.within(window, ending, ids, array.clone()));
        true
    }
}
