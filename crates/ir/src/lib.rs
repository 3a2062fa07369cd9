//! The tensor graph: dtypes, layouts, primitive ops and their scalar meaning.
//!
//! A [`Graph`] has concrete shapes and spells out every conversion and rounding. It is verified
//! as it is built, prints as text, and parses back. Nothing here knows about PyTorch or a target.

mod dtype;
pub mod fold;
mod graph;
mod layout;
mod minifloat;
mod op;
pub mod philox;
mod rule;
pub mod scalar;
mod text;
mod typing;

pub use dtype::DType;
pub use graph::{
    Check, Graph, Input, Invalid, Kind, Node, NodeId, Origin, Output, Residence, Write,
};
pub use layout::Layout;
pub use minifloat::{Minifloat, Specials};
pub use op::{Library, Math, Op};
pub use rule::{Rule, Term};
pub use text::ParseError;
