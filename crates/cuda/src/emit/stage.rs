//! The copies between memory and the stages that [`crate::staging`] has laid out.

use qfuse_plan::Axis;

use super::Emitter;
use super::text::{guard, sum, times};
use crate::staging::Stage;

impl Emitter<'_> {
    /// Moves a stage's rows to or from memory, with neighbouring threads on neighbouring bytes.
    pub(super) fn copy_stage(&mut self, number: usize, stage: &Stage) {
        let Stage { group, footprint: print, swizzle } = stage;
        let (first, threads, width) = (group.members[0], self.threads(), print.width);
        // A row that starts anywhere overlaps one more aligned piece.
        let in_row = print.pitch / width + i64::from(print.is_skewed);
        let pieces = print.rows * in_row;
        self.out.open(format!("FOR(n, {}) ", (pieces - 1) / threads + 1));
        self.out.line(format!("const unsigned piece = n * {threads} + threadIdx.x;"));
        self.out.line(format!("const int row = piece / {in_row}, along = piece % {in_row} * {width};"));
        let others = self.kernel.axes() - group.access.at.axes();
        let mut inside = if group.is_written { self.first_block_only(others) } else { Vec::new() };
        inside.extend((pieces % threads != 0).then(|| format!("piece < {pieces}")));

        let (edge, step) = print.steps[print.joined - 1];
        let mut terms = vec![times(&self.block_start(edge), self.access_step(first, &group.access, edge))];
        for &(axis, step) in &print.steps[print.joined..] {
            let own = format!("(int)((unsigned)row / {} % {})", step / print.pitch, self.splits[axis].span());
            self.out.line(format!("const {} at{axis} = {};", self.index, sum([self.block_start(axis), own])));
            if self.splits[axis].ragged {
                inside.push(format!("at{axis} < {}", self.extent(axis)));
            }
            terms.push(times(&format!("at{axis}"), self.access_step(first, &group.access, axis)));
        }
        let mut length = print.run.to_string();
        if self.splits[edge].ragged {
            let (left, span) = (format!("{} - {}", self.extent(edge), self.block_start(edge)), self.splits[edge].span());
            length = times(&format!("(int)min({left}, ({}){span})", self.index), step);
            inside.extend((!print.is_skewed).then(|| format!("along < {length}")));
        }
        let start = self.pointer(format!("{}_stage{number}", group.access.buffer), &group.access, group.is_written);
        let (start, row) = (format!("{start} + ({})", sum(terms)), times("row", print.pitch));
        let staged = format!("stage{number} + swizzled<{swizzle}>({row} + along)");
        self.out.line(guard(&inside) + &match group.is_written {
            true if print.is_skewed => format!("copy_skewed<{swizzle}>({start}, stage{number}, {row}, along, {length});"),
            true => format!("copy<{width}>({start} + along, {staged});"),
            false => format!("copy<{width}>({staged}, {start} + along);"),
        });
        self.out.close();
    }

    /// The block's first position along an axis.
    pub(super) fn block_start(&self, axis: Axis) -> String {
        let split = self.splits[axis];
        if split.blocked { times(&format!("block{axis}"), split.span()) } else { "0".into() }
    }
}
