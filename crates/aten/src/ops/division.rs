//! Quotients and remainders.

use qfuse_ir::{NodeId, Op};

use super::arithmetic::{factors, with_sign};
use super::elementwise::{Elementwise, layout_as};
use super::{Entry, library};
use crate::convert::{compute_type, float_type, must_fit, result_type};
use crate::dialect::{Division, recognised};
use crate::lowering::{Args, Lowering, Value};
use crate::{Result, decline};

pub const OPS: &[Entry] = &[
    ("aten.div", |cx, args| match args["rounding_mode"].text() {
        None => divide(cx, args),
        Some(mode) => divide_whole(cx, args, Op::Div, mode == "floor"),
    }),
    ("aten.floor_divide", |cx, args| divide_whole(cx, args, Op::Div, true)),
    ("aten.remainder", |cx, args| divide_whole(cx, args, Op::Rem, true)),
    ("aten.fmod", |cx, args| divide_whole(cx, args, Op::Rem, false)),
];

/// What eager multiplies by in place of dividing, if it does.
fn reciprocal(cx: &mut Lowering, e: &Elementwise, divisor: &Value) -> Result<Option<NodeId>> {
    let division =
        if divisor.is_host_scalar() { cx.dialect.division } else { Some(Division::True) };
    let Division::ByReciprocal(dtype) = recognised(division, "division by a number")? else {
        return Ok(None);
    };
    let divisor = cx.converted(divisor, dtype.max(compute_type(e.common)), &[])?;
    let reciprocal = cx.onto(Op::Div, 1.0, divisor)?;
    let reciprocal = cx.convert(reciprocal, compute_type(e.common))?;
    cx.broadcast(reciprocal, &e.layout.shape).map(Some)
}

fn divide(cx: &mut Lowering, args: &Args) -> Result<Value> {
    let (a, b) = (&args["self"], &args["other"]);
    let e = Elementwise::in_type(cx, &[a, b], float_type(cx, result_type(cx, &[a, b])?))?;
    let [x, y] = factors(cx, &e, a, b)?;
    let quotient = match reciprocal(cx, &e, b)? {
        Some(reciprocal) => cx.apply(Op::Mul, &[x, reciprocal])?,
        None => cx.apply(Op::Div, &[x, y])?,
    };
    e.finish(cx, quotient)
}

/// The quotient or the remainder of a division that rounds down if `floors`, and else towards 0.
fn divide_whole(cx: &mut Lowering, args: &Args, op: Op, floors: bool) -> Result<Value> {
    let (a, b) = (&args["self"], &args["other"]);
    let e = Elementwise::new(cx, &[a, b])?.numeric()?;
    if e.common.is_float() {
        return divide_floats(cx, args, e, op, floors);
    }
    let (x, y) = (e.operand(cx, a)?, e.operand(cx, b)?);
    if !cx.on_cuda() {
        let nonzero = cx.with(Op::Ne, y, 0.0)?;
        cx.graph.check(nonzero, "ZeroDivisionError")?;
    }
    let power_of_two = b
        .int()
        .ok()
        .filter(|&n| n > 0 && n.count_ones() == 1 && floors && must_fit(b, e.common).is_ok());
    let result = match power_of_two {
        Some(n) if op == Op::Div => cx.with(Op::Shr, x, n.ilog2() as f64)?,
        Some(_) => {
            let mask = cx.with(Op::Sub, y, 1.0)?;
            cx.apply(Op::And, &[x, mask])?
        }
        None if !floors => cx.apply(op, &[x, y])?,
        None => {
            let (truncated, remainder) = (cx.apply(op, &[x, y])?, cx.apply(Op::Rem, &[x, y])?);
            let signs = cx.apply(Op::Xor, &[remainder, y])?;
            let tests = [cx.with(Op::Ne, remainder, 0.0)?, cx.with(Op::Lt, signs, 0.0)?];
            let floored = if op == Op::Div {
                cx.with(Op::Sub, truncated, 1.0)?
            } else {
                cx.apply(Op::Add, &[truncated, y])?
            };
            let differs = cx.apply(Op::And, &tests)?;
            cx.apply(Op::Select, &[differs, floored, truncated])?
        }
    };
    e.finish(cx, result)
}

/// The same for floats. Some of eager's kernels round some steps to 16 bits.
fn divide_floats(
    cx: &mut Lowering,
    args: &Args,
    e: Elementwise,
    op: Op,
    floors: bool,
) -> Result<Value> {
    let (a, b) = (&args["self"], &args["other"]);
    if op == Op::Rem && !cx.on_cuda() && !b.float().is_ok_and(|divisor| divisor.abs() >= 1.0) {
        return decline(
            "eager's loops differ where the quotient overflows, as it may for this divisor",
        );
    }
    let (wide, narrow) = (compute_type(e.common), e.common);
    let chosen = cx.choose(&[(wide, wide), (wide, narrow), (narrow, narrow)]);
    // A CPU has a kernel of its own for a divisor that is one element, perhaps repeated.
    let is_single = !cx.on_cuda() && layout_as(b, Some(e.common)).span() == 1;
    let is_direct = op == Op::Div && (b.is_host_scalar() || is_single);
    let (step_type, floor_type) = if is_direct && is_single { (wide, wide) } else { chosen };
    let (x, y) = (e.operand(cx, a)?, e.operand_or_direct(cx, b, is_direct)?);
    let reciprocal = if op == Op::Div { reciprocal(cx, &e, b)? } else { None };
    library::follow_anywhere(cx, &e);
    let step = |cx: &mut Lowering, op, operands: [NodeId; 2]| {
        let exact = cx.apply(op, &operands)?;
        cx.through(exact, step_type)
    };
    let over = |cx: &mut Lowering, x| match reciprocal {
        Some(reciprocal) => step(cx, Op::Mul, [x, reciprocal]),
        None => step(cx, Op::Div, [x, y]),
    };
    if !floors {
        let result = if op == Op::Div {
            over(cx, x).and_then(|q| cx.apply(Op::Trunc, &[q]))?
        } else {
            cx.apply(op, &[x, y])?
        };
        return e.finish(cx, result);
    }
    let rest = cx.apply(Op::Rem, &[x, y])?;
    let signs = [cx.with(Op::Lt, y, 0.0)?, cx.with(Op::Lt, rest, 0.0)?];
    let tests = [cx.with(Op::Ne, rest, 0.0)?, cx.apply(Op::Xor, &signs)?];
    let differs = cx.apply(Op::And, &tests)?;
    if op == Op::Rem {
        let arms = [differs, cx.apply(Op::Add, &[rest, y])?, rest];
        let result = cx.apply(Op::Select, &arms)?;
        return e.finish(cx, result);
    }
    let (multiple, one) = (step(cx, Op::Sub, [x, rest])?, cx.like(x, 1.0)?);
    let count = over(cx, multiple)?;
    let arms = [differs, step(cx, Op::Sub, [count, one])?, count];
    let count = cx.apply(Op::Select, &arms)?;
    let floor = cx.apply(Op::Floor, &[count])?;
    let floor = cx.through(floor, floor_type)?;
    let fraction = cx.apply(Op::Sub, &[count, floor])?;
    let arms = [cx.onto(Op::Lt, 0.5, fraction)?, cx.apply(Op::Add, &[floor, one])?, floor];
    let (quotient, zero) = (over(cx, x)?, cx.like(x, 0.0)?);
    let arms = [
        cx.with(Op::Ne, count, 0.0)?,
        cx.apply(Op::Select, &arms)?,
        with_sign(cx, zero, quotient)?,
    ];
    let arms = [cx.with(Op::Eq, y, 0.0)?, quotient, cx.apply(Op::Select, &arms)?];
    let result = cx.apply(Op::Select, &arms)?;
    e.finish(cx, result)
}
