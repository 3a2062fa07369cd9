//! Reductions over a tile that the blocks of a *cluster* hold between them.
//!
//! Each block leaves its results in its shared memory. After a barrier it reads those of all, always
//! in the same order, so that even a float sum is the same in each.

use qfuse_plan::{Axis, ValueId};

use super::ops::c_type;
use super::text::{guard, sum, times};
use super::{Emitter, Parameter};
use crate::streams::WIDEST;

impl Emitter<'_> {
    /// Combines the blocks' results of those reductions that run along the cluster.
    pub(super) fn combine_blocks(&mut self, ready: &[ValueId]) {
        let (kernel, Some(along)) = (self.kernel, self.cluster) else { return };
        let crosses = |id: &ValueId| kernel[*id].expr.reduced().is_some_and(|axes| axes.has(along));
        let mut ids: Vec<ValueId> = ready.iter().copied().filter(crosses).collect();
        if ids.is_empty() {
            return;
        }
        ids.sort_by_cached_key(|&id| self.combiner(id));
        let kinds: Vec<_> = ids.chunk_by(|&a, &b| self.combiner(a) == self.combiner(b)).collect();
        let blocks = Parameter::Number(self.splits[along].blocks);
        let blocks = self.parameter("unsigned", format!("blocks{along}"), blocks);
        let (mut combining, mut taking) = (Vec::new(), Vec::new());
        for alike in kinds {
            let (name, t) = (format!("of_blocks_{}", alike[0]), c_type(kernel[alike[0]].dtype));
            let total: i64 = alike.iter().map(|&id| self.results_in_block(id)).sum();
            self.out.line(format!("__shared__ {t} {name}[2][{total}];"));
            // A narrow type is held as an `int`, and the next array may need padding.
            self.exchanged_bytes += 2 * total * kernel[alike[0]].dtype.size().max(4) + WIDEST;
            let mut start = 0;
            for &id in alike {
                let (each, own) = (self.each(kernel[id].axes), self.value(id));
                let at = sum([start.to_string(), self.place_in_block(id)]);
                let is_first = guard(&self.first_thread_only(kernel.axes() - kernel[id].axes));
                self.out.line(format!("{is_first}{each}{name}[0][{at}] = {own};"));
                taking.push(format!("{each}{own} = {name}[1][{at}];"));
                start += self.results_in_block(id);
            }
            let (threads, op) = (self.threads(), self.combiner(alike[0]));
            combining.push(format!("combine_blocks<{threads}>({name}, {blocks}, {op});"));
        }
        self.await_readers();
        self.out.line("sync_cluster();");
        combining.iter().for_each(|line| self.out.line(line));
        self.out.line("__syncthreads();");
        self.out.line("release_cluster();");
        self.is_read_by_cluster = true;
        taking.iter().for_each(|line| self.out.line(line));
    }

    /// Waits until the other blocks have read this one's results, which must come before it ends.
    pub(super) fn await_readers(&mut self) {
        if std::mem::take(&mut self.is_read_by_cluster) {
            self.out.line("await_cluster();");
        }
    }

    fn results_in_block(&self, id: ValueId) -> i64 {
        self.kernel[id].axes.iter().map(|axis| self.splits[axis].span()).product()
    }

    /// Which of a block's results the enclosing loops are at.
    fn place_in_block(&self, id: ValueId) -> String {
        let further = |outer: String, axis: Axis| {
            let split = self.splits[axis];
            let thread =
                (split.threads > 1).then(|| times(&format!("thread{axis}"), split.registers()));
            let register = (split.registers() > 1).then(|| format!("i{axis}"));
            sum([times(&outer, split.span())].into_iter().chain(thread).chain(register))
        };
        self.kernel[id].axes.iter().fold("0".into(), further)
    }
}
