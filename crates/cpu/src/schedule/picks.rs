//! Row lookups. A chunk's rows are copied to scratch memory, where stages read them as vectors.
//! A scatter is the same the other way round.

use qfuse_plan::{Affine, Axis, AxisSet, Table, ValueId};

use super::copy::Rows;
use super::loops::{Memory, join_short_run, nest};
use super::step::{Action, Step};
use crate::chunk::Chunks;

/// The elements of `size` bytes in a table's rows at some positions.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Pick {
    pub table: Table,
    pub position: ValueId,
    pub size: i64,
    pub axes: AxisSet,
}

impl Pick {
    /// Its axes, outermost first. Where rows are runs of memory, the last goes along them.
    pub fn order(&self) -> Vec<Axis> {
        let (row, mut order) = (&self.table.first.at, Vec::from_iter(self.axes.iter()));
        let along = row.fastest().filter(|term| term.1 < self.table.step).map(|term| term.0);
        order.sort_by_key(|&axis| Some(axis) == along);
        order
    }

    /// The step that moves them to or from an array in scratch memory, where the positions are too.
    pub fn step(
        &self,
        action: fn(Rows) -> Action,
        chunks: &Chunks,
        to: Affine,
        positions: Affine,
    ) -> Step {
        let Table { ref first, step, length } = self.table;
        let mut loops = nest(chunks, self.order().into_iter(), &[&to, &first.at, &positions]);
        let is_one_row = loops.last().is_some_and(|cols| cols.step(&positions) == 0);
        let size = if is_one_row {
            join_short_run(&mut loops, self.size, [&to, &first.at])
        } else {
            self.size
        };
        let memories = vec![Memory::Scratch(to), Memory::of(first), Memory::Scratch(positions)];
        Step::new(action(Rows { size: size as usize, step, length }), loops, memories)
    }
}
