//! From a tensor graph to kernels: exact rewrites, fusion, and the description that targets read.
//!
//! A [`Kernel`] is a set of axes and scalar values over them. Every value passes through the
//! [`Builder`], which applies the exact rewrites. The passes in [`fuse`] cover a graph with a
//! [`Plan`] of kernels, and [`expand`] spells out ops that a target has no instruction for.
//! [`division`] says where a reciprocal gives a quotient's exact bits, and [`steps`] respells
//! step functions.
//!
//! Kernels and plans print as text that parses back, and each has a `verify` method.

mod affine;
mod builder;
pub mod division;
pub mod expand;
mod facts;
pub mod fuse;
mod hazards;
mod kernel;
mod loops;
mod product;
mod rewrite;
pub mod steps;
mod switches;
mod text;
mod verify;
mod workspace;

pub use affine::{Affine, Axis, AxisSet};
pub use builder::Builder;
pub use facts::Facts;
pub use fuse::Limits;
pub use kernel::{Access, Buffer, Effect, Expr, Fold, Kernel, Plan, Sink, Table, Value, ValueId};
pub use loops::{Carry, Section};
pub use product::{Factor, Product};
pub use switches::{Rewrite, Switches, UnknownRewrite};
pub use verify::Fault;
pub use workspace::Workspace;
