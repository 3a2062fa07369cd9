//! Divisions by a shared divisor, in the ways that [`qfuse_plan::division`] has chosen.

use qfuse_ir::{DType, Op, scalar};
use qfuse_plan::division::{BOUND, Large, Method};
use qfuse_plan::{Expr, Kernel, ValueId};

use super::Emitter;
use super::ops::{c_type, cast, literal};
use super::slots::Slotted;
use crate::select::loaded_dividend;

/// The most divisions on a path from memory to each value. Quotients of one depth are independent.
pub fn depths(kernel: &Kernel) -> Vec<u32> {
    let mut depths = Vec::with_capacity(kernel.values.len());
    for value in &kernel.values {
        let before = value.expr.operands().iter().map(|id| depths[id.index()]).max().unwrap_or(0);
        depths.push(before + u32::from(matches!(value.expr, Expr::Apply(Op::Div, _))));
    }
    depths
}

impl Emitter<'_> {
    /// Quotients with the same axes and divisor. A thread divides truly if any operand is extreme.
    pub(super) fn divide(&mut self, quotients: &[(ValueId, &Method)]) {
        let ids: Vec<ValueId> = quotients.iter().map(|quotient| quotient.0).collect();
        ids.iter().for_each(|&id| self.declare(id));
        self.out.open("");
        self.test_operands(quotients);
        let (setup, divisor) = self.divisor_of_slot(&ids);
        if let Some(dtype) = self.loaded_as(&ids) {
            self.divide_without_branch(quotients, dtype, &setup, &divisor);
        } else {
            self.out.open("if (ordinary) ");
            self.multiply_by_reciprocal(quotients);
            let dividends: Vec<Slotted> = ids.iter().map(|&id| (id, self.dividend(id))).collect();
            self.otherwise_in_slots(&dividends, &setup, &format!("slots[n] / {divisor}"));
        }
        self.out.close();
    }

    /// The dtype in which all their dividends were loaded, if those fill whole vectors of slots.
    fn loaded_as(&self, ids: &[ValueId]) -> Option<DType> {
        let dtype = |&id: &ValueId| loaded_dividend(self.kernel, id).map(|x| self.kernel[x].dtype);
        let count = self.count(self.kernel[ids[0]].axes) * ids.len() as i64;
        dtype(&ids[0])
            .filter(|&first| count % 4 == 0 && ids.iter().all(|id| dtype(id) == Some(first)))
    }

    /// A branch would have a thread hold all its dividends and quotients at once, as f32. Here it
    /// makes each quotient when that is needed, and then loads its slot over it if it isn't ordinary.
    fn divide_without_branch(
        &mut self,
        quotients: &[(ValueId, &Method)],
        loaded_as: DType,
        setup: &[String],
        divisor: &str,
    ) {
        let as_loaded = |&(id, _): &(ValueId, _)| {
            let x = self.value(loaded_dividend(self.kernel, id)?);
            Some((id, if loaded_as == DType::F32 { x } else { format!("__int_as_float({x})") }))
        };
        let dividends: Vec<Slotted> = quotients.iter().filter_map(as_loaded).collect();
        let dividend = match loaded_as {
            DType::F32 => "slots[n]".into(),
            _ => cast(loaded_as, DType::F32, "__float_as_int(slots[n])"),
        };
        self.declare_slots("slots", &dividends);
        self.out.open("if (!ordinary) ");
        self.fill_slots("slots", &dividends);
        setup.iter().for_each(|line| self.out.line(line));
        let count = self.slot_count(&dividends);
        self.out.line(format!("IN_TURN(n, {count}) slots[n] = {dividend} / {divisor};"));
        self.out.close();
        self.multiply_by_reciprocal(quotients);
        let quick: Vec<Slotted> = quotients.iter().map(|q| (q.0, self.value(q.0))).collect();
        self.declare_slots("results", &quick);
        self.fill_slots("results", &quick);
        self.out.line("load_unless(ordinary, results, slots);");
        self.take_slots("results", &quick);
    }

    fn multiply_by_reciprocal(&mut self, quotients: &[(ValueId, &Method)]) {
        let first = &self.kernel[quotients[0].0];
        let divisor = first.expr.operands()[1];
        let (t, s, shared) = (c_type(first.dtype), self.value(divisor), self.kernel[divisor].axes);
        self.out.open(self.each(shared));
        self.out.line(format!("const {t} reciprocal = reciprocal_of({s});"));
        for &(id, method) in quotients {
            let (x, q) = (self.dividend(id), self.value(id));
            let right = if method.corrected {
                format!("exact_quotient({x}, {s}, reciprocal);")
            } else {
                format!("{x} * reciprocal;  // It rounds to the same 16 bits as the quotient.")
            };
            self.out.line(format!("{}{q} = {right}", self.each(first.axes - shared)));
        }
        self.out.close();
    }

    fn dividend(&self, quotient: ValueId) -> String {
        self.value(self.kernel[quotient].expr.operands()[0])
    }

    /// Lines that put the divisors in local memory, and then that of slot `n`.
    fn divisor_of_slot(&self, ids: &[ValueId]) -> ([String; 2], String) {
        let first = &self.kernel[ids[0]];
        let divisor = first.expr.operands()[1];
        let shared = self.kernel[divisor].axes;
        let own = self.subscript(shared, |axis| format!("i{axis}"));
        let setup = [
            format!("{} by[{}];", c_type(first.dtype), self.count(shared)),
            format!("{}by[{own}] = {};", self.each(shared), self.value(divisor)),
        ];
        let at = self.subscript(shared, |axis| self.register_of_slot(axis, first.axes, ids.len()));
        (setup, format!("by[{at}]"))
    }

    /// Defines `ordinary`, which says that the reciprocal serves all of a thread's dividends.
    fn test_operands(&mut self, quotients: &[(ValueId, &Method)]) {
        let first = &self.kernel[quotients[0].0];
        let (divisor, each) = (first.expr.operands()[1], self.each(first.axes));
        let number = |value| literal(first.dtype, scalar::from_f64(first.dtype, value));
        let largest = quotients.iter().map(|q| q.1.largest_divisor).fold(BOUND, f64::min);
        let (s, shared) = (self.value(divisor), self.each(self.kernel[divisor].axes));
        let any_sign = quotients.iter().all(|quotient| quotient.1.any_sign);
        let s = if any_sign {
            format!("fabs{}({s})", if first.dtype == DType::F32 { "f" } else { "" })
        } else {
            s
        };
        self.out.line("bool ordinary = true;");
        let (least, largest) = (number(1.0 / BOUND), number(largest));
        let is_far = self.kernel[divisor].facts.lo >= 1.0 / BOUND;
        let above = if is_far { String::new() } else { format!("{s} >= {least} & ") };
        self.out.line(format!("{shared}ordinary &= {above}{s} <= {largest};"));

        let mut bounds: Vec<ValueId> =
            quotients.iter().flat_map(|q| q.1.bounds()).copied().collect();
        bounds.sort();
        bounds.dedup();
        for bound in bounds {
            let (each, x) = (self.each(self.kernel[bound].axes), self.value(bound));
            self.out.line(format!("{each}ordinary &= fabsf({x}) <= {BOUND:?}f;"));
        }
        let dividends = |wanted: fn(&Method) -> bool| -> Vec<String> {
            quotients.iter().filter(|q| wanted(q.1)).map(|q| self.dividend(q.0)).collect()
        };
        let (large, small) =
            (dividends(|m| matches!(m.large, Large::Unknown)), dividends(|m| m.small));
        if !large.is_empty() {
            self.out.line("float squares = 0;");
            for x in large {
                let x = if first.dtype == DType::F64 { format!("(float){x}") } else { x };
                self.out.line(format!("{each}squares = fmaf({x}, {x}, squares);"));
            }
            self.out.line(format!("ordinary &= squares <= {:?}f;", BOUND * BOUND));
        }
        if !small.is_empty() {
            self.out.line("unsigned least = ~0u;  // Twice the least nonzero size's bits, less 1.");
            for x in small {
                self.out.line(format!("{each}least = min(least, __float_as_uint({x}) * 2 - 1);"));
            }
            let bits = ((1.0 / BOUND) as f32).to_bits() * 2;
            self.out.line(format!("ordinary &= least >= {bits:#x}u;"));
        }
    }
}
