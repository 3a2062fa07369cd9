//! Spells out ops in simpler ones, once, for every target that lacks an instruction for them.

pub mod casts;
pub mod extremes;
pub mod math;
pub mod philox;
