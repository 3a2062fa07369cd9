//! Elementwise values and reductions.

use qfuse_ir::{DType, Op};
use qfuse_plan::{AxisSet, Expr, ValueId};

use super::ops::{c_type, expression, literal, memory_type};
use super::text::{sum, times};
use super::{Emitter, Parameter};
use crate::division::{self, BOUND, Guards, Large};

/// A reciprocal pays for itself once a thread has this many dividends for it.
const SHARED_BY: i64 = 4;
/// The most shared memory that `combine_threads` uses.
const SHARED_BYTES: i64 = 16384;

impl Emitter<'_> {
    /// The values of one phase, those with fewest axes first, each run of like ones in one loop.
    pub(super) fn compute(&mut self, phase: u32) {
        let kernel = self.kernel;
        let computed = kernel.iter().filter(|(_, value)| {
            value.phase == phase
                && matches!(value.expr, Expr::Apply(..) | Expr::Index(_) | Expr::Lookup(..))
        });
        let mut order: Vec<(ValueId, Option<Guards>)> =
            computed.map(|(id, _)| (id, self.by_reciprocal(id))).collect();
        order.sort_by_key(|(id, _)| (kernel[*id].axes.iter().count(), kernel[*id].axes));
        self.accumulate_from(|id| {
            kernel[id].phase == phase && order.iter().all(|entry| entry.0 != id)
        });
        for group in order
            .chunk_by(|a, b| kernel[a.0].axes == kernel[b.0].axes && a.1.is_none() && b.1.is_none())
        {
            match group {
                [(id, Some(guards))] => self.divide(*id, guards),
                _ => self.elementwise(&group.iter().map(|entry| entry.0).collect::<Vec<_>>()),
            }
            self.accumulate_from(|id| group.iter().any(|entry| entry.0 == id));
        }
    }

    /// Feeds the reductions whose operands are `ready`, which frees those operands' registers early.
    fn accumulate_from(&mut self, ready: impl Fn(ValueId) -> bool) {
        let kernel = self.kernel;
        for (id, axes) in
            kernel.reductions().filter(|(id, _)| ready(kernel[*id].expr.operands()[0]))
        {
            self.accumulate(id, axes);
        }
    }

    /// The operand of a conversion or a rounding, which its user may take in its place.
    pub(super) fn beneath(&self, id: ValueId) -> Option<(Op, ValueId)> {
        match &self.kernel[id].expr {
            Expr::Apply(
                op @ (Op::Round | Op::Cast(DType::BF16 | DType::E4M3 | DType::E5M2)),
                operands,
            ) => Some((*op, operands[0])),
            _ => None,
        }
    }

    fn elementwise(&mut self, group: &[ValueId]) {
        let kernel = self.kernel;
        let outside = kernel
            .iter()
            .filter(|(id, _)| !group.contains(id))
            .flat_map(|(_, value)| value.expr.operands().iter().copied());
        let mut wanted: Vec<ValueId> =
            outside.chain(kernel.effects.iter().map(|effect| effect.value)).collect();
        wanted
            .extend(wanted.iter().filter_map(|&id| Some(self.beneath(id)?.1)).collect::<Vec<_>>());
        for &id in group {
            self.local[id.index()] = !wanted.contains(&id);
            if wanted.contains(&id) {
                self.declare(id);
            }
        }
        self.out.open(self.each(kernel[group[0]].axes));
        for &id in group {
            let right = match &kernel[id].expr {
                Expr::Index(at) => {
                    let terms: Vec<String> = at
                        .terms()
                        .iter()
                        .map(|&(axis, step)| times(&self.position_in_loop(axis), step))
                        .collect();
                    sum(terms.into_iter().chain([at.offset.to_string()]))
                }
                Expr::Lookup(table, position) => {
                    let pointer = format!("const {}* __restrict__", memory_type(kernel[id].dtype));
                    let name = format!("table_{id}");
                    let name = self.parameter(
                        &pointer,
                        name,
                        Parameter::Address(table.buffer, table.offset),
                    );
                    format!("{name}[{}]", self.value(*position))
                }
                Expr::Apply(op, operands) => match (op, self.beneath(operands[0])) {
                    (Op::Cast(DType::F32), Some((Op::Cast(DType::BF16), x))) => {
                        format!("round_bf16({})", self.value(x))
                    }
                    (Op::Cast(DType::I32), Some((Op::Round, x))) => {
                        format!("__{}2int_rn({})", c_type(kernel[x].dtype), self.value(x))
                    }
                    _ => {
                        let operands: Vec<_> = operands
                            .iter()
                            .map(|&operand| (self.value(operand), &kernel[operand]))
                            .collect();
                        expression(*op, &operands, &kernel[id])
                    }
                },
                _ => continue,
            };
            let declaration = if self.local[id.index()] {
                format!("const {} ", c_type(kernel[id].dtype))
            } else {
                String::new()
            };
            self.out.line(format!("{declaration}{} = {right};", self.value(id)));
        }
        self.out.close();
    }

    fn by_reciprocal(&self, id: ValueId) -> Option<Guards> {
        let divisor = &self.kernel[*self.kernel[id].expr.operands().get(1)?];
        let shared = self.count(self.kernel[id].axes) >= SHARED_BY * self.count(divisor.axes)
            || matches!(divisor.expr, Expr::Const(_));
        division::guards(self.kernel, id).filter(|_| shared)
    }

    fn divide(&mut self, id: ValueId, guards: &Guards) {
        let (quotient, operands) = (&self.kernel[id], self.kernel[id].expr.operands());
        let (x, s, q) = (self.value(operands[0]), self.value(operands[1]), self.value(id));
        let (t, shared) = (c_type(quotient.dtype), self.kernel[operands[1]].axes);
        let (along, each) = (quotient.axes - shared, self.each(quotient.axes - shared));
        self.declare(id);
        self.out.open(self.each(shared));
        let safe = self.test_operands(id, guards);
        self.out.open(format!("if ({safe}) "));
        self.out.line("// In this range, two FMAs make the product with the reciprocal exact.");
        self.out.line(format!("const {t} reciprocal = 1 / {s};"));
        self.out.open(&each);
        self.out.line(format!("const {t} rough = {x} * reciprocal;"));
        self.out.line(format!("{q} = fma(-fma({s}, rough, -{x}), reciprocal, rough);"));
        self.out.close();
        self.out.otherwise();
        let slot = format!("slots[{}]", self.subscript(along, |axis| format!("i{axis}")));
        self.out.line(format!("__align__(16) {t} slots[{}];", self.count(along)));
        self.out.line(format!("{each}{slot} = {x};"));
        self.out.line(format!("divide_all(slots, {}, {s});", self.count(along)));
        self.out.line(format!("{each}{q} = {slot};"));
        self.out.close();
        self.out.close();
    }

    /// The condition under which the reciprocal serves all the dividends of one divisor.
    fn test_operands(&mut self, id: ValueId, guards: &Guards) -> String {
        let (quotient, operands) = (&self.kernel[id], self.kernel[id].expr.operands());
        let (x, s, dtype) = (self.value(operands[0]), self.value(operands[1]), quotient.dtype);
        let each = self.each(quotient.axes - self.kernel[operands[1]].axes);
        let number = |value| literal(dtype, qfuse_ir::scalar::from_f64(dtype, value));
        let mut tests =
            vec![format!("{s} >= {}", number(1.0 / BOUND)), format!("{s} <= {}", number(BOUND))];
        match &guards.large {
            Large::BoundedBy(bounds) => {
                tests.extend(
                    bounds.iter().map(|&id| format!("fabsf({}) <= {BOUND:?}f", self.value(id))),
                );
            }
            Large::Unknown => {
                let narrow = if dtype == DType::F64 { format!("(float){x}") } else { x.clone() };
                self.out.line("float squares = 0;");
                self.out.line(format!("{each}squares = fmaf({narrow}, {narrow}, squares);"));
                tests.push(format!("squares <= {:?}f", BOUND * BOUND));
            }
        }
        if guards.small {
            self.out.line("unsigned least = ~0u;  // Twice the least nonzero size's bits, less 1.");
            self.out.line(format!("{each}least = min(least, __float_as_uint({x}) * 2 - 1);"));
            tests.push(format!("least >= {:#x}u", ((1.0 / BOUND) as f32).to_bits() * 2));
        }
        tests.join(" && ")
    }

    fn combination(&self, id: ValueId, a: &str, b: &str) -> String {
        let Expr::Reduce(op, operand, _) = self.kernel[id].expr else { return a.into() };
        expression(
            op,
            &[(a.into(), &self.kernel[id]), (b.into(), &self.kernel[operand])],
            &self.kernel[id],
        )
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
    fn accumulate(&mut self, id: ValueId, reduced: AxisSet) {
        let Expr::Reduce(op, operand, _) = self.kernel[id].expr else { return };
        // A position past the end repeats the last one, which only a sum would notice.
        let inside: Vec<String> = reduced
            .iter()
            .filter(|_| op == Op::Add)
            .filter_map(|axis| self.inside(axis, &self.parts(axis).0))
            .collect();
        let guard = if inside.is_empty() {
            String::new()
        } else {
            format!("if ({}) ", inside.join(" && "))
        };
        let total = self.value(id);
        self.out.line(format!(
            "{}{guard}{total} = {};",
            self.each(self.kernel[operand].axes),
            self.combination(id, &total, &self.value(operand))
        ));
    }

    /// Combines the threads' results, and leaves the whole in each.
    pub(super) fn finish_reduction(&mut self, id: ValueId, reduced: AxisSet) {
        let (value, threads) = (&self.kernel[id], self.threads());
        let among: i64 = reduced.iter().map(|axis| self.splits[axis].thread_bits()).sum();
        if among >= 32 {
            let slots = if among & 31 == 31 { threads / 32 } else { threads };
            self.shared_bytes = self
                .shared_bytes
                .max((slots * self.count(value.axes) * value.dtype.size()).min(SHARED_BYTES));
        }
        if among != 0 {
            let (t, shared) = (c_type(value.dtype), if among >= 32 { "shared" } else { "nullptr" });
            let op =
                format!("[]({t} a, {t} b) -> {t} {{ return {}; }}", self.combination(id, "a", "b"));
            self.out.line(format!("combine_threads<{threads}, {among:#x}>({id}, {shared}, {op});"));
        }
    }
}
