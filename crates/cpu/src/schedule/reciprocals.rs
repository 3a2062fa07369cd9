//! Replaces divisions by a shared divisor with its reciprocal, where the divider would hold up a loop.
//!
//! That is exact only for ordinary operands ([`division`]), so the new kernel checks them, once for
//! each divisor and before any quotient is computed.

use qfuse_ir::{DType, Op};
use qfuse_plan::division::{self, BOUND, Large, Method};
use qfuse_plan::{Affine, Builder, Expr, Facts, Kernel, Sink, Value, ValueId};

use super::prepare::prepare;
use crate::chunk::Chunks;
use crate::{Isa, x86};

/// A reciprocal and its check pay for themselves over this many dividends.
const SHARED_BY: i64 = 16;
/// A failed check is never reported, so it needs no place in the graph.
pub const UNREPORTED: usize = usize::MAX;

/// A kernel with the same results on every chunk where none of its checks fails, if one is quicker.
pub fn with_reciprocals(kernel: &Kernel, isa: Isa) -> Option<Kernel> {
    let (chunks, mut expanded) = (Chunks::of_a_large_batch(kernel), None);
    let mut choose = |(id, value): (ValueId, &Value)| {
        let &[_, divisor] = division_of(value)? else { return None };
        let shared = division::sharers(kernel, id, |axis| chunks.shape()[axis]) >= SHARED_BY;
        let method = shared.then(|| division::method(kernel, id))??;
        let Facts { lo, hi, .. } = kernel[divisor].facts;
        let is_ever_ordinary =
            method.any_sign || (hi >= 1.0 / BOUND && lo <= method.largest_divisor);
        // Testing every dividend would cost more than is saved.
        let is_usable = is_ever_ordinary && !method.small;
        let is_chosen = is_usable
            && (!method.corrected
                || pays(expanded.get_or_insert_with(|| prepare(kernel)), value, &method, isa));
        is_chosen.then_some(method)
    };
    let methods: Vec<Option<Method>> = kernel.iter().map(&mut choose).collect();
    methods
        .iter()
        .any(Option::is_some)
        .then(|| kernel.rewritten(|kernel| rewrite(kernel, &methods)))
}

/// Whether such a kernel has a check of its own. A constant divisor needs none.
pub fn is_checked(kernel: &Kernel) -> bool {
    kernel.effects.iter().any(|effect| effect.sink == Sink::Check(UNREPORTED))
}

fn division_of(value: &Value) -> Option<&[ValueId]> {
    if let Expr::Apply(Op::Div, operands) = &value.expr { Some(operands) } else { None }
}

/// Whether the quotient's stage waits for the divider longer than its other ops would take, with
/// every division in it done by this method.
fn pays(expanded: &Kernel, quotient: &Value, method: &Method, isa: Isa) -> bool {
    let registers = |value: &Value| (value.dtype.size() / 4).max(1);
    let stage =
        expanded.values.iter().filter(|v| (v.phase, v.axes) == (quotient.phase, quotient.axes));
    let (mut others, mut divider, mut added) = (0, 0, 0);
    for value in stage {
        match value.expr {
            Expr::Apply(Op::Div, _) => {
                divider += x86::ops_in_a_division(isa, value.dtype);
                added += registers(value) * if let Large::Unknown = method.large { 5 } else { 3 };
            }
            Expr::Apply(Op::Bitcast(_), _) => {}
            Expr::Apply(Op::Cast(to), _) if to.is_int() && to.size() <= 4 => {}
            _ => others += registers(value),
        }
    }
    others + added < divider
}

fn rewrite(kernel: &Kernel, methods: &[Option<Method>]) -> Kernel {
    let (mut b, mut images) = (Builder::like(kernel), Vec::<ValueId>::new());
    for (value, method) in kernel.values.iter().zip(methods) {
        let image = match (method, division_of(value)) {
            (Some(method), Some(&[x, divisor])) => {
                quotient(&mut b, images[x.index()], images[divisor.index()], method, value.facts)
            }
            _ => {
                let copy = b.copy(value, &images);
                let nan = value.facts.nan && b[copy].facts.nan;
                b.assume(copy, value.facts.with_nan(nan));
                copy
            }
        };
        images.push(image);
    }
    for (value, method) in kernel.values.iter().zip(methods) {
        if let (Some(method), Some(&[_, divisor])) = (method, division_of(value)) {
            let bounds: Vec<_> = method.bounds().iter().map(|id| images[id.index()]).collect();
            let divisor = images[divisor.index()];
            let size = if method.any_sign { b.apply(Op::Abs, &[divisor]) } else { divisor };
            check(&mut b, size, method.largest_divisor, &bounds);
        }
    }
    for effect in &kernel.effects {
        b.copy_effect(effect, &images, Affine::clone);
    }
    b.finish()
}

fn check(b: &mut Builder, divisor: ValueId, largest: f64, bounds: &[ValueId]) {
    let least = b.number(b[divisor].dtype, 1.0 / BOUND);
    let mut tests =
        vec![b.apply(Op::Le, &[least, divisor]), b.with_number(Op::Le, divisor, largest)];
    for &bound in bounds {
        let size = b.apply(Op::Abs, &[bound]);
        tests.push(b.with_number(Op::Le, size, BOUND));
    }
    let all = tests[1..].iter().fold(tests[0], |all, &test| b.apply(Op::And, &[all, test]));
    b.effect(all, Sink::Check(UNREPORTED));
}

fn quotient(
    b: &mut Builder,
    x: ValueId,
    divisor: ValueId,
    method: &Method,
    facts: Facts,
) -> ValueId {
    let dtype = b[x].dtype;
    let one = b.number(dtype, 1.0);
    let reciprocal = b.apply(Op::Div, &[one, divisor]);
    let mut rough = b.apply(Op::Mul, &[x, reciprocal]);
    if !method.corrected {
        return rough;
    }
    // An infinite product would be corrected to NaN. From the largest number, the correction
    // overflows just where the quotient does.
    if let Large::Unknown = method.large {
        let largest = if dtype == DType::F64 { f64::MAX } else { f32::MAX.into() };
        rough = b.with_number(Op::Min, rough, largest);
        rough = b.with_number(Op::Max, rough, -largest);
    }
    let negated = b.apply(Op::Neg, &[x]);
    let excess = b.apply(Op::Fma, &[divisor, rough, negated]);
    let lack = b.apply(Op::Neg, &[excess]);
    let exact = b.apply(Op::Fma, &[lack, reciprocal, rough]);
    // A NaN among the dividends would be in their bounds, and fail the check.
    b.assume(exact, facts.with_nan(facts.nan && method.bounds().is_empty()));
    exact
}
