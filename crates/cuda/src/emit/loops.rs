//! A kernel's loops, and the values that they carry from step to step.

use qfuse_plan::{Axis, ValueId};

use super::ops::c_type;
use super::{Emitter, Parameter};

impl Emitter<'_> {
    fn carries(&self, steps: Axis) -> Vec<[ValueId; 3]> {
        let all = self.kernel.carries(steps).into_iter();
        all.filter(|ids| self.forms[ids[0].index()].is_some()).collect()
    }

    pub(super) fn open_loop(&mut self, axis: Axis) {
        for [carried, first, _] in self.carries(axis) {
            self.declare(carried);
            let each = self.each(self.kernel[carried].axes);
            self.out.line(format!("{each}{} = {};", self.value(carried), self.value(first)));
        }
        let steps = self.parameter(
            "int",
            format!("trips{axis}"),
            Parameter::Number(self.kernel.extents[axis]),
        );
        self.out.line("#pragma unroll 1");
        self.out.open(format!("for (int trip{axis} = 0; trip{axis} < {steps}; ++trip{axis}) "));
        self.forget_offers();
    }

    /// One's next value may be another's present one, so all are read before any is written.
    pub(super) fn close_loop(&mut self, axis: Axis) {
        let mut writes = Vec::new();
        for [carried, _, next] in self.carries(axis) {
            let (axes, t) = (self.kernel[carried].axes, c_type(self.kernel[carried].dtype));
            let (each, at) = (self.each(axes), self.subscript(axes, |axis| format!("i{axis}")));
            self.out.line(format!("{t} next_{carried}[{}];", self.count(axes)));
            self.out.line(format!("{each}next_{carried}[{at}] = {};", self.value(next)));
            writes.push(format!("{each}{} = next_{carried}[{at}];", self.value(carried)));
        }
        writes.into_iter().for_each(|line| self.out.line(line));
        self.out.close();
    }
}
