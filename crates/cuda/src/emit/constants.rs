//! Constants as parameters, so that kernels which differ only in those share their code.

use qfuse_ir::{DType, Math, Op};
use qfuse_plan::{Expr, ValueId};

use super::ops::{bitcast, c_type, literal};
use super::{Emitter, Parameter};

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
