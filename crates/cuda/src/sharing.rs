//! Finds the elements that share a block of random words, so that one thread can take them all.
//!
//! Eager deals elements out to its threads in turn, and a block serves four turns. So an element's
//! stream and turn are the remainder and the quotient of its position, by the number of those threads.

use qfuse_ir::Op;
use qfuse_plan::{Affine, Axis, Expr, Kernel, ValueId};

/// The turns that a block of words serves, at the most.
pub const TURNS: i64 = 4;
/// Threads that hold so much are few: this many on a multiprocessor, with 128 registers each.
pub const RESIDENT: i64 = 512;

/// A position that is divided by a number.
pub struct Dealt<'a> {
    pub position: &'a Affine,
    /// The quotient grows by one each time that this axis has gone this far, and depends on no other.
    pub axis: Axis,
    pub apart: i64,
}

/// What a quotient or a remainder is taken of, if that goes by one axis.
pub fn dealt(kernel: &Kernel, id: ValueId) -> Option<Dealt<'_>> {
    let Expr::Apply(Op::Div | Op::Rem, operands) = &kernel[id].expr else { return None };
    let (Expr::Index(position), &Expr::Const(threads)) =
        (&kernel[operands[0]].expr, &kernel[operands[1]].expr)
    else {
        return None;
    };
    let (&(axis, step), threads) =
        (position.terms().iter().max_by_key(|term| term.1)?, threads as i64);
    let is_whole =
        threads > 0 && threads % step == 0 && position.pin(axis, 0).max(&kernel.extents) < step;
    is_whole.then_some(Dealt { position, axis, apart: threads / step })
}

/// The parallel axis along which a kernel's draws share blocks, and how far apart they then are.
pub fn shared(kernel: &Kernel) -> Option<(Axis, i64)> {
    let draws =
        kernel.values.iter().any(|value| matches!(value.expr, Expr::Apply(Op::Philox(_), _)));
    // A thread past the end loads what another block may be writing, and mustn't check that.
    if !draws || kernel.pieces.is_some() || (kernel.checks() && kernel.writes_inputs()) {
        return None;
    }
    let mut all = kernel.iter().filter_map(|(id, _)| dealt(kernel, id));
    let found = all.find(|each| (kernel.axes() - kernel.tile()).has(each.axis))?;
    Some((found.axis, found.apart))
}
