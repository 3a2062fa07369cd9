//! The table of ops. To add one, write its lowering in the module of its kind and list it there.

mod activations;
mod arithmetic;
mod compare;
mod create;
mod division;
mod draws;
mod elementwise;
mod exponents;
mod folds;
mod functions;
mod gradients;
mod join;
mod keyed;
mod library;
mod lookup;
mod norms;
mod philox;
mod powers;
mod products;
mod reduce;
mod sizes;
mod softmax;
mod sums;
mod views;
mod writes;

use crate::lowering::{Args, Lowering, Value};
use crate::{Result, decline};

/// An op's name and its lowering, which serves every overload.
type Entry = (&'static str, fn(&mut Lowering, &Args) -> Result<Value>);

const TABLES: [&[Entry]; 22] = [
    OWN,
    activations::OPS,
    arithmetic::OPS,
    compare::OPS,
    create::OPS,
    division::OPS,
    draws::OPS,
    exponents::OPS,
    functions::OPS,
    gradients::OPS,
    join::OPS,
    keyed::OPS,
    lookup::OPS,
    norms::OPS,
    powers::OPS,
    products::OPS,
    reduce::OPS,
    sizes::OPS,
    softmax::OPS,
    sums::OPS,
    views::OPS,
    writes::OPS,
];

/// qfuse's own ops. Each stands in for ops of PyTorch's, where it has been found to give their bits.
const OWN: &[Entry] = &[
    ("qfuse.fma", arithmetic::fused_multiply_add),
    ("qfuse.rounded_log2", exponents::rounded_log2),
    ("qfuse.tabulated", lookup::tabulated),
    ("qfuse.whole_power", exponents::whole_power),
];

fn entries() -> impl Iterator<Item = &'static Entry> {
    TABLES.into_iter().flatten()
}

/// The name of each op that has a lowering.
pub fn supported_ops() -> impl Iterator<Item = &'static str> {
    entries().map(|entry| entry.0)
}

/// Whether the op's result shares its first argument's storage.
pub fn is_view(op: &str) -> bool {
    views::OPS.iter().any(|entry| entry.0 == op)
}

pub(crate) fn lower(cx: &mut Lowering, op: &str, args: &Args) -> Result<Value> {
    match entries().find(|entry| entry.0 == op) {
        Some((_, lower)) => lower(cx, args),
        None => decline("qfuse has no lowering for this op"),
    }
}
