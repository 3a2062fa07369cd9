//! The table of ops. To add one, write its lowering in the module of its kind and list it there.

mod arithmetic;
mod compare;
mod create;
mod elementwise;
mod functions;
mod join;
mod reduce;
mod sizes;
mod views;

use crate::lowering::{Args, Lowering, Value};
use crate::{Result, decline};

/// An op's name and its lowering, which serves every overload.
type Entry = (&'static str, fn(&mut Lowering, &Args) -> Result<Value>);

const TABLES: [&[Entry]; 8] = [
    arithmetic::OPS,
    compare::OPS,
    create::OPS,
    functions::OPS,
    join::OPS,
    reduce::OPS,
    sizes::OPS,
    views::OPS,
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
