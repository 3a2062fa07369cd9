//! Stores that are gathered in shared memory first, as [`crate::staging`] has laid them out.

use qfuse_plan::Axis;

use super::Emitter;
use super::text::{sum, times};
use crate::staging::Stage;
use crate::streams::Stream;

/// The address of a stage's byte at `offset`.
pub fn address(number: usize, stage: &Stage, offset: &str) -> String {
    format!("stage{number} + swizzled<{}>({offset})", stage.swizzle)
}

impl Emitter<'_> {
    /// Writes out what the block has gathered, with neighbouring threads on neighbouring bytes.
    pub(super) fn copy_out(&mut self, number: usize, stream: &Stream, stage: &Stage) {
        let (threads, width) = (self.threads(), stage.width);
        self.out.open(format!("FOR(n, {}) ", (stage.bytes / width - 1) / threads + 1));
        self.out.line(format!("const int at = (n * {threads} + threadIdx.x) * {width};"));
        let mut inside = self.first_block_only(stream);
        inside.extend(
            (stage.bytes % (width * threads) != 0).then(|| format!("at < {}", stage.bytes)),
        );
        let mut terms = Vec::new();
        for &(axis, step) in &stage.steps {
            self.find_position(axis, step);
            if self.splits[axis].ragged {
                inside.push(format!("at{axis} < {}", self.extent(axis)));
            }
            terms.push(times(&format!("at{axis}"), self.stream_step(number, stream, axis)));
        }
        let (to, from) = (self.pointer(number, stream), address(number, stage, "at"));
        let guard = super::text::guard(&inside);
        self.out.line(format!("{guard}copy<{width}>({to} + ({}), {from});", sum(terms)));
        self.out.close();
    }

    fn find_position(&mut self, axis: Axis, step: i64) {
        let (span, blocked) = (self.splits[axis].span(), self.splits[axis].blocked);
        let start = blocked.then(|| times(&format!("block{axis}"), span));
        let position =
            sum(start.into_iter().chain([format!("(int)((unsigned)at / {step} % {span})")]));
        self.out.line(format!("const {} at{axis} = {position};", self.index));
    }
}
