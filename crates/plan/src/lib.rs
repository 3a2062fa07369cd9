//! From a tensor graph to kernels: exact rewrites, fusion, and the description that targets read.
//!
//! A [`Kernel`] is a set of axes and scalar values over them. Every value passes through the
//! [`Builder`], which applies the exact rewrites. [`fuse()`] covers a graph with kernels, and
//! [`expand`] spells out ops that a target has no instruction for. [`division`] says where a
//! reciprocal gives a quotient's exact bits.

mod affine;
mod builder;
pub mod division;
pub mod expand;
mod facts;
mod fuse;
mod kernel;
mod rewrite;
mod switches;

pub use affine::{Affine, Axis, AxisSet};
pub use builder::Builder;
pub use facts::Facts;
pub use fuse::{Limits, Plan, fuse};
pub use kernel::{Access, Buffer, Effect, Expr, Kernel, Sink, Table, Value, ValueId};
pub use switches::{Rewrite, Switches, UnknownRewrite};
