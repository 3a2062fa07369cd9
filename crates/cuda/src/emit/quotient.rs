//! Division by a shared divisor, in the way that [`crate::division`] has chosen.

use qfuse_ir::DType;
use qfuse_plan::ValueId;

use super::Emitter;
use super::ops::{c_type, literal};
use crate::division::{BOUND, Large, Method};

impl Emitter<'_> {
    pub(super) fn divide(&mut self, id: ValueId, method: &Method) {
        let (quotient, operands) = (&self.kernel[id], self.kernel[id].expr.operands());
        let (x, s, q) = (self.value(operands[0]), self.value(operands[1]), self.value(id));
        let (t, shared) = (c_type(quotient.dtype), self.kernel[operands[1]].axes);
        let (along, each) = (quotient.axes - shared, self.each(quotient.axes - shared));
        self.declare(id);
        self.out.open(self.each(shared));
        let safe = self.test_operands(id, method);
        self.out.open(format!("if ({safe}) "));
        self.out.line(format!("const {t} reciprocal = reciprocal_of({s});"));
        self.out.open(&each);
        if method.corrected {
            self.out.line("// In this range, two FMAs make the product with the reciprocal exact.");
            self.out.line(format!("const {t} rough = {x} * reciprocal;"));
            self.out.line(format!("{q} = fma(-fma({s}, rough, -{x}), reciprocal, rough);"));
        } else {
            self.out.line("// This rounds to the same 16 bits as the quotient.");
            self.out.line(format!("{q} = {x} * reciprocal;"));
        }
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
    fn test_operands(&mut self, id: ValueId, method: &Method) -> String {
        let (quotient, operands) = (&self.kernel[id], self.kernel[id].expr.operands());
        let (x, s, dtype) = (self.value(operands[0]), self.value(operands[1]), quotient.dtype);
        let each = self.each(quotient.axes - self.kernel[operands[1]].axes);
        let number = |value| literal(dtype, qfuse_ir::scalar::from_f64(dtype, value));
        let mut tests = vec![
            format!("{s} >= {}", number(1.0 / BOUND)),
            format!("{s} <= {}", number(method.largest_divisor)),
        ];
        match &method.large {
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
        if method.small {
            self.out.line("unsigned least = ~0u;  // Twice the least nonzero size's bits, less 1.");
            self.out.line(format!("{each}least = min(least, __float_as_uint({x}) * 2 - 1);"));
            tests.push(format!("least >= {:#x}u", ((1.0 / BOUND) as f32).to_bits() * 2));
        }
        tests.join(" && ")
    }
}
