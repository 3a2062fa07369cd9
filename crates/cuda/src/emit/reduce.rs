//! Reductions: through a thread's registers, then among threads.

use qfuse_ir::{DType, Op, scalar};
use qfuse_plan::{Axis, Expr, ValueId};

use super::ops::{c_type, cast, expression, literal};
use super::text::{guard, sum};
use super::{Emitter, When};
use crate::select::{Form, Term};
use crate::staging::FOR_REDUCTIONS;
use crate::streams::WARP;

impl Emitter<'_> {
    /// The reductions in any order that are ready at some time.
    pub(super) fn reductions(&self, when: When) -> Vec<ValueId> {
        let all = self.kernel.iter().filter(|(_, value)| matches!(value.expr, Expr::Reduce(..)));
        all.map(|(id, _)| id).filter(|&id| self.is_due(id, when)).collect()
    }

    fn combination(&self, id: ValueId, a: &str, b: &str) -> String {
        let Expr::Reduce(op, operand, _) = self.kernel[id].expr else { return a.into() };
        expression(
            op,
            &[(a.into(), &self.kernel[id]), (b.into(), &self.kernel[operand])],
            &self.kernel[id],
        )
    }

    /// The C function that combines two partial results.
    pub(super) fn combiner(&self, id: ValueId) -> String {
        let t = c_type(self.kernel[id].dtype);
        format!("[]({t} a, {t} b) -> {t} {{ return {}; }}", self.combination(id, "a", "b"))
    }

    fn identity(&self, id: ValueId) -> String {
        let value = &self.kernel[id];
        literal(
            value.dtype,
            if let Expr::Reduce(op, ..) = value.expr {
                op.identity(value.dtype).unwrap_or(0)
            } else {
                0
            },
        )
    }

    pub(super) fn start_reduction(&mut self, id: ValueId) {
        self.declare(id);
        self.out.line(format!(
            "{}{} = {};",
            self.each(self.kernel[id].axes),
            self.value(id),
            self.identity(id)
        ));
    }

    /// Combines the positions that this thread holds.
    pub(super) fn accumulate(&mut self, id: ValueId) {
        let Expr::Reduce(op, operand, reduced) = self.kernel[id].expr else { return };
        let total = self.value(id);
        let next = match &self.forms[id.index()] {
            Some(Form::Extreme(words, dtype, paired)) => {
                return self.accumulate_pairs(id, words, *dtype, *paired);
            }
            Some(Form::Squares(x)) => format!("fma({0}, {0}, {total})", self.value(*x)),
            _ => self.combination(id, &total, &self.value(operand)),
        };
        // A position past the end repeats the last one, which only a sum would notice.
        let inside: Vec<String> = reduced
            .iter()
            .filter(|_| op == Op::Add)
            .filter_map(|axis| self.inside_in_loop(axis))
            .collect();
        let guard = guard(&inside);
        self.out.line(format!("{}{guard}{total} = {next};", self.each(self.kernel[operand].axes)));
    }

    fn accumulate_pairs(
        &mut self,
        id: ValueId,
        words: &[Term],
        dtype: DType,
        paired: Option<Axis>,
    ) {
        let Expr::Reduce(op, _, reduced) = self.kernel[id].expr else { return };
        let start = if op == Op::Minimum { f64::INFINITY } else { f64::NEG_INFINITY };
        self.out.open(self.each_pair(self.kernel[id].axes, paired));
        self.out.line(format!("unsigned both = {:#x};", scalar::from_f64(dtype, start) * 0x10001));
        for word in words {
            let word = word.spell(&|lane| self.lane(lane, paired));
            let each = self.each_pair(reduced, paired);
            self.out.line(format!("{each}both = {op}_{dtype}x2(both, {word});"));
        }
        for lane in 0..2 {
            let total = self.lane((id, lane), paired);
            let half = cast(dtype, DType::F32, &format!("half_of(&both, {lane})"));
            self.out.line(format!("{total} = {};", self.combination(id, &total, &half)));
        }
        self.out.close();
    }

    /// Combines the threads' results, and leaves the whole in each. Those that pass between warps
    /// share one barrier, as far as shared memory has room for them.
    pub(super) fn finish_reductions(&mut self, ids: &[ValueId]) {
        let (threads, mut waiting) = (self.threads(), Vec::new());
        for &id in ids {
            let (value, op) = (&self.kernel[id], self.combiner(id));
            let reduced = value.expr.reduced().unwrap_or_default();
            let among: i64 = reduced.iter().map(|axis| self.splits[axis].thread_bits()).sum();
            if among % WARP != 0 {
                self.out.line(format!("combine_lanes<{threads}, {among:#x}>({id}, {op});"));
            }
            let offerers = if among % WARP == WARP - 1 { threads / WARP } else { threads };
            let (bytes, count) = (offerers * value.dtype.size(), self.count(value.axes));
            let mut done = if among < WARP { count } else { 0 };
            while done < count {
                if self.offered_bytes + bytes > FOR_REDUCTIONS {
                    self.take_offers(&mut waiting);
                    self.out.line("__syncthreads();");
                    self.offered_bytes = 0;
                }
                let part = (count - done).min((FOR_REDUCTIONS - self.offered_bytes) / bytes);
                let [values, place] =
                    [(id.to_string(), done), ("shared".into(), self.offered_bytes / 8)]
                        .map(|(array, start)| sum([array, start.to_string()]));
                let sizes = format!("{threads}, {among:#x}, {part}");
                self.out.line(format!("offer<{sizes}>({values}, {place});"));
                waiting.push(format!("combine_warps<{sizes}>({values}, {place}, {op});"));
                self.offered_bytes += (part * bytes + 7) / 8 * 8;
                self.shared_bytes = self.shared_bytes.max(self.offered_bytes);
                done += part;
            }
        }
        self.take_offers(&mut waiting);
        self.combine_blocks(ids);
    }

    /// Makes the next offer wait at a barrier. In a loop, the step before may still be reading.
    pub(super) fn forget_offers(&mut self) {
        self.offered_bytes = FOR_REDUCTIONS;
    }

    fn take_offers(&mut self, waiting: &mut Vec<String>) {
        if !waiting.is_empty() {
            self.out.line("__syncthreads();");
        }
        waiting.drain(..).for_each(|line| self.out.line(line));
    }
}
