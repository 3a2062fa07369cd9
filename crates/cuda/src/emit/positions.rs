//! Where a thread is along each axis.
//!
//! A position past the end is moved back to the last one, so loads need no branch. Only stores and
//! sums ask whether it was inside.

use qfuse_plan::Axis;

use super::text::{sum, times};
use super::{Emitter, Parameter};
use crate::Error;
use crate::schedule::Split;

/// The most blocks along a grid's second and third dimensions.
const SHORT_DIMENSION: i64 = 65535;

/// What a position is counted from.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Block,
    /// And it is moved back inside the tensor.
    BlockClamped,
    Tensor,
    /// And it is moved back inside the tensor.
    TensorClamped,
}

impl Emitter<'_> {
    /// Defines `block{axis}` and `thread{axis}`, and returns the grid.
    pub(super) fn find_block(&mut self) -> Result<[u32; 3], Error> {
        let mut blocked: Vec<Axis> =
            self.kernel.axes().iter().rev().filter(|&axis| self.splits[axis].blocked).collect();
        blocked.sort_by_key(|&axis| Some(axis) != self.cluster);
        // The outermost axes get grid dimensions of their own, and the rest share the first.
        let fits = |axis: &&Axis| self.splits[**axis].blocks <= SHORT_DIMENSION;
        let own = blocked.iter().skip(1).rev().take(2).take_while(fits).count();
        let (shared, separate) = blocked.split_at(blocked.len() - own);
        let mut grid = [1i64; 3];
        let coordinate = |name: &str| {
            if self.kernel.backwards {
                format!("(gridDim.{name} - 1 - blockIdx.{name})")
            } else {
                format!("blockIdx.{name}")
            }
        };
        let mut rest = coordinate("x");
        for (place, &axis) in separate.iter().enumerate() {
            grid[place + 1] = self.splits[axis].blocks;
            self.out.line(format!(
                "const {} block{axis} = {};",
                self.index,
                coordinate(["y", "z"][place])
            ));
        }
        for (place, &axis) in shared.iter().enumerate() {
            grid[0] = grid[0].saturating_mul(self.splits[axis].blocks);
            let mut block = rest.clone();
            if place + 1 < shared.len() {
                let count = self.parameter(
                    "unsigned",
                    format!("blocks{axis}"),
                    Parameter::Number(self.splits[axis].blocks),
                );
                (block, rest) = (format!("{rest} % {count}"), format!("{rest} / {count}"));
            }
            self.out.line(format!("const {} block{axis} = {block};", self.index));
        }
        for (axis, split) in self.splits.iter().enumerate().filter(|entry| entry.1.threads > 1) {
            self.out.line(format!(
                "const int thread{axis} = threadIdx.x >> {} & {};",
                split.shift,
                split.threads - 1
            ));
        }
        if grid[0] > i32::MAX as i64 {
            Err(Error::Grid)
        } else {
            Ok(grid.map(|blocks| blocks as u32))
        }
    }

    /// Opens the loops of a first pass over pieces, and returns their number.
    pub(super) fn open_trips(&mut self) -> usize {
        let looped: Vec<Axis> =
            self.kernel.axes().iter().filter(|&axis| self.splits[axis].trips > 1).collect();
        for &axis in &looped {
            let trips = self.parameter(
                "int",
                format!("trips{axis}"),
                Parameter::Number(self.splits[axis].trips),
            );
            self.out.open(format!("for (int trip{axis} = 0; trip{axis} < {trips}; ++trip{axis}) "));
        }
        looped.len()
    }

    /// The first position of the vector `unrolled` along an axis, which may be past the end.
    fn unclamped(&mut self, axis: Axis, unrolled: &str) -> String {
        let split = self.splits[axis];
        if let (Some(apart), Some((turn, within))) = (split.apart, self.turn_along(axis, unrolled))
        {
            return sum([times(&turn, apart), within]);
        }
        let term = |present: bool, name: String, step: i64| {
            if present { times(&name, step) } else { "0".into() }
        };
        // Blocks take turns, so that the part of a tensor that is read last is its end.
        let trip = if split.blocked && split.trips > 1 {
            let blocks = Parameter::Number(split.blocks);
            format!("trip{axis} * {}", self.parameter(self.index, format!("turn{axis}"), blocks))
        } else {
            format!("trip{axis}")
        };
        sum([
            term(split.blocked, format!("block{axis}"), split.span() / split.trips),
            term(split.trips > 1, trip, split.span() / split.trips),
            self.in_block(axis, unrolled),
        ])
    }

    /// For vectors that are far apart, how many times that far one is along, and how much further.
    pub(super) fn turn_along(&self, axis: Axis, unrolled: &str) -> Option<(String, String)> {
        let (split, index) = (self.splits[axis], self.index);
        let width = split.vector * split.threads;
        let abreast = split.apart? / width;
        let turn =
            format!("({index})((unsigned)block{axis} / {abreast}) * {} + {unrolled}", split.unroll);
        let block = times(&format!("({index})((unsigned)block{axis} % {abreast})"), width);
        Some((turn, sum([block, self.in_block(axis, "0")])))
    }

    fn in_block(&self, axis: Axis, unrolled: &str) -> String {
        let split = self.splits[axis];
        let thread = (split.threads > 1).then(|| times(&format!("thread{axis}"), split.vector));
        let vector = (split.unroll > 1).then(|| times(unrolled, split.threads * split.vector));
        sum(thread.into_iter().chain(vector))
    }

    pub(super) fn extent(&mut self, axis: Axis) -> String {
        self.parameter(
            self.index,
            format!("extent{axis}"),
            Parameter::Number(self.kernel.extents[axis]),
        )
    }

    /// The same, from any origin.
    pub(super) fn position(&mut self, axis: Axis, unrolled: &str, origin: Origin) -> String {
        let (position, index) = (self.unclamped(axis, unrolled), self.index);
        match self.splits[axis] {
            _ if origin == Origin::Block => self.in_block(axis, unrolled),
            split if origin == Origin::BlockClamped && !split.ragged => {
                self.in_block(axis, unrolled)
            }
            _ if origin == Origin::BlockClamped => {
                format!(
                    "(int)({} - {})",
                    self.position(axis, unrolled, Origin::TensorClamped),
                    self.block_start(axis)
                )
            }
            split if split.ragged && origin == Origin::TensorClamped => format!(
                "min(({index}){}, {} - {})",
                bracketed(&position),
                self.extent(axis),
                if split.tail > 0 { split.tail } else { split.vector }
            ),
            _ => position,
        }
    }

    /// The test that the vector `unrolled` along an axis is inside, if it may not be.
    pub(super) fn inside(&mut self, axis: Axis, unrolled: &str) -> Option<String> {
        self.splits[axis]
            .ragged
            .then(|| format!("{} < {}", self.unclamped(axis, unrolled), self.extent(axis)))
    }

    /// The test that the position which the loop variable of an axis is at is inside, if it may not be.
    pub(super) fn inside_in_loop(&mut self, axis: Axis) -> Option<String> {
        let (unrolled, lane) = self.parts(axis);
        match self.splits[axis].tail {
            0 => self.inside(axis, &unrolled),
            _ => Some(format!(
                "{} < {}",
                sum([self.unclamped(axis, &unrolled), lane]),
                self.extent(axis)
            )),
        }
    }

    /// The test that the vector `unrolled` is the last along an axis, if that is cut short.
    pub(super) fn is_tail(&mut self, axis: Axis, unrolled: &str) -> Option<String> {
        let Split { tail: tail @ 1.., unroll, threads, vector, blocked, .. } = self.splits[axis]
        else {
            return None;
        };
        let test = format!("{} >= {} - {tail}", self.unclamped(axis, unrolled), self.extent(axis));
        let may_be_earlier =
            blocked || (unroll - 1) * threads * vector >= self.kernel.extents[axis];
        Some(if may_be_earlier || unroll == 1 {
            test
        } else {
            format!("({unrolled}) == {} && {test}", unroll - 1)
        })
    }

    /// The vector that the loop variable of an axis is in, and its place in that vector.
    pub(super) fn parts(&self, axis: Axis) -> (String, String) {
        match self.splits[axis] {
            split if split.registers() == 1 => ("0".into(), "0".into()),
            split if split.vector == 1 => (format!("i{axis}"), "0".into()),
            split if split.unroll == 1 => ("0".into(), format!("i{axis}")),
            split => (format!("i{axis} / {}", split.vector), format!("i{axis} % {}", split.vector)),
        }
    }

    /// The position that the loop variable of an axis is at.
    pub(super) fn position_in_loop(&mut self, axis: Axis, origin: Origin) -> String {
        let (unrolled, lane) = self.parts(axis);
        let is_clamped = matches!(origin, Origin::BlockClamped | Origin::TensorClamped);
        let lane = match self.is_tail(axis, &unrolled).filter(|_| is_clamped) {
            Some(test) => {
                format!("({test} ? min({lane}, {}) : {lane})", self.splits[axis].tail - 1)
            }
            None => lane,
        };
        sum([self.position(axis, &unrolled, origin), lane])
    }
}

fn bracketed(text: &str) -> String {
    if text.contains(' ') { format!("({text})") } else { text.into() }
}
