//! Sizes and the arithmetic on them, which are settled while lowering, and tuple indexing.

use super::Entry;
use crate::lowering::{Args, Value};
use crate::{Number, Result, decline};

pub const OPS: &[Entry] = &[
    ("aten.sym_size", |_, args| {
        int(args.this()?.shape().get(args.this()?.dim(args["dim"].int()?)?).copied())
    }),
    ("aten.sym_numel", |_, args| int(Some(args.this()?.layout.numel()))),
    ("operator.pos", |_, args| Ok(args["self"].clone())),
    ("operator.neg", |_, args| int(args["self"].int()?.checked_neg())),
    ("operator.add", |_, args| binary(args, i64::checked_add)),
    ("operator.sub", |_, args| binary(args, i64::checked_sub)),
    ("operator.mul", |_, args| binary(args, i64::checked_mul)),
    ("operator.floordiv", |_, args| binary(args, |a, b| (b > 0).then(|| a.div_euclid(b)))),
    ("operator.mod", |_, args| binary(args, |a, b| (b > 0).then(|| a.rem_euclid(b)))),
    ("operator.getitem", |_, args| match args["self"].list().get(args["other"].int()? as usize) {
        Some(item) => Ok(item.clone()),
        None => decline("there is no such result"),
    }),
];

fn int(value: Option<i64>) -> Result<Value> {
    value.map_or_else(
        || decline("a size is out of range"),
        |value| Ok(Value::Number(Number::Int(value))),
    )
}

fn binary(args: &Args, f: fn(i64, i64) -> Option<i64>) -> Result<Value> {
    int(f(args["self"].int()?, args["other"].int()?))
}
