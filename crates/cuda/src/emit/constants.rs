//! Constants as parameters, so that kernels which differ only in those share their code, and lists.

use qfuse_ir::{DType, Math, Op};
use qfuse_plan::{Expr, Value, ValueId};

use super::ops::{bitcast, c_type, literal, memory_type};
use super::{Emitter, Parameter};
use crate::streams::WARP;

/// The most single constants that are passed.
const PASSED_CONSTANTS: usize = 64;

/// The most bytes of lists that are passed. All of a kernel's parameters may take 4 KiB.
const PASSED_BYTES: usize = 2048;

impl Emitter<'_> {
    /// Passes the floats that are no round numbers. The compiler gains from knowing a divisor or an
    /// exponent.
    pub(super) fn pass_constants(&mut self) {
        let kernel = self.kernel;
        let is_known = |id: ValueId| {
            let fixes = |expr: &Expr| matches!(expr, Expr::Apply(Op::Div | Op::Math(Math::Pow), by) if by[1] == id);
            kernel.values.iter().any(|user| fixes(&user.expr))
        };
        for (id, value) in kernel.iter().filter(|(id, _)| self.forms[id.index()].is_some()) {
            if let (Expr::Const(bits), DType::F32 | DType::F64) = (&value.expr, value.dtype)
                && !(value.facts.nan || value.facts.fits(DType::BF16) || is_known(id))
                && self.passed.len() < PASSED_CONSTANTS
            {
                self.parameter(
                    c_type(value.dtype),
                    id.to_string(),
                    Parameter::Number(*bits as i64),
                );
                self.passed.push(id);
            }
        }
    }

    /// The length of a list or a vector that is read at positions which are data.
    fn length_of(&self, id: ValueId) -> Option<i64> {
        match &self.kernel[id].expr {
            Expr::Entry(bits, _) => Some(bits.len() as i64),
            Expr::Lookup(table, _) if self.kernel[id].row_lookup().is_none() => Some(table.length),
            _ => None,
        }
    }

    /// If a warp holds the list that a value reads, the first value that reads it.
    pub(super) fn holder_of(&self, id: ValueId) -> Option<ValueId> {
        let own = &self.kernel[id];
        let is_short =
            self.length_of(id)? <= WARP && own.dtype.size() <= 4 && own.dtype != DType::Bool;
        let is_written = own.access().is_some_and(|access| self.kernel.updates(access.buffer));
        let is_same = |(_, other): &(ValueId, &Value)| {
            other.dtype == own.dtype
                && match (&own.expr, &other.expr) {
                    (Expr::Entry(a, _), Expr::Entry(b, _)) => a == b,
                    (Expr::Lookup(a, _), Expr::Lookup(b, _)) => a == b,
                    _ => false,
                }
        };
        let first = self.kernel.iter().find(is_same).map(|entry| entry.0);
        first.filter(|_| is_short && !is_written && self.threads() >= WARP)
    }

    /// Gives each thread of a warp one entry of each short list. A shuffle then reads any of them.
    pub(super) fn hold_lists(&mut self) {
        for (id, value) in self.kernel.iter() {
            if let (Some(length), true) = (self.length_of(id), self.holder_of(id) == Some(id)) {
                let entry =
                    self.entry(id, &format!("min((int)threadIdx.x % {WARP}, {})", length - 1));
                self.out.line(format!("const {} held_{id} = {entry};", c_type(value.dtype)));
            }
        }
    }

    /// The entry at a position, read from memory.
    pub(super) fn entry(&mut self, id: ValueId, position: &str) -> String {
        match &self.kernel[id].expr {
            Expr::Entry(bits, _) => self.listed(id, bits, position),
            _ => {
                let pointer = format!("const {}*", memory_type(self.kernel[id].dtype));
                let first = self.kernel[id]
                    .access()
                    .map(|first| Parameter::Address(first.buffer, first.at.offset));
                let name = self.parameter(
                    &pointer,
                    format!("table_{id}"),
                    first.unwrap_or(Parameter::Number(0)),
                );
                format!("{name}[{position}]")
            }
        }
    }

    /// One of a list of constants. The list is passed if a loop's step alone picks from it:
    /// threads that read different parameters take turns.
    pub(super) fn listed(&mut self, id: ValueId, bits: &[u64], at: &str) -> String {
        let (value, name) = (&self.kernel[id], format!("list_{id}"));
        let (t, size) = (c_type(value.dtype), value.dtype.size() as usize);
        let passed = self.parameters.iter().map(|parameter| match &parameter.1 {
            Parameter::List(bytes) => bytes.len(),
            _ => 0,
        });
        let is_float = matches!(value.dtype, DType::F32 | DType::F64);
        if is_float
            && value.axes.iter().all(|axis| self.kernel.loops().iter().any(|steps| steps.1 == axis))
            && passed.sum::<usize>() + bits.len() * size <= PASSED_BYTES
        {
            let bytes = bits.iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(size));
            let list = Parameter::List(bytes.collect());
            let name = self.parameter(&format!("const List<{t}, {}>", bits.len()), name, list);
            return format!("{name}.at[{at}]");
        }
        // An infinity has no literal that may start a static, so floats are listed as their bits.
        let raw = if is_float { DType::raw(value.dtype.size()) } else { value.dtype };
        let numbers: Vec<String> = bits.iter().map(|&bits| literal(raw, bits)).collect();
        self.out.line(format!(
            "static const {} {name}[] = {{{}}};",
            c_type(raw),
            numbers.join(", ")
        ));
        let element = format!("{name}[{at}]");
        if is_float { bitcast(raw, value.dtype, &element) } else { element }
    }
}
