//! Shares among a block's warps the part of a product that the block loads.
//!
//! The block computes every row of the product that its [stage](crate::staging) overlaps. Each such
//! row is a *slot*, and a warp takes 16 slots at a time through the tensor cores.

use qfuse_plan::{Buffer, Product};

use crate::staging::{Footprint, Group};
use crate::streams::WARP;

/// The rows, and the terms of each sum, that one instruction takes.
pub const TILE: i64 = 16;
/// The most sums that a thread keeps in registers.
const MOST_SUMS: i64 = 128;

#[derive(Clone, Copy)]
pub struct Slots {
    pub product: Product,
    /// For each row of the stage, and in all.
    pub per_row: i64,
    pub count: i64,
    /// Whether the stage's rows start and end with rows of the product.
    pub is_aligned: bool,
    /// The tiles of each warp.
    pub tiles: i64,
}

impl Slots {
    /// `None` unless the group is of a product, and a block of this many threads can compute it.
    pub fn new(group: &Group, footprint: &Footprint, threads: i64) -> Option<Slots> {
        let Buffer::Product(product) = group.access.buffer else { return None };
        let (row, at) = (product.row_bytes(), &group.access.at);
        let outer = footprint.steps[footprint.joined..].iter().map(|term| at.step(term.0));
        let is_aligned = outer.chain([at.offset, footprint.run]).all(|bytes| bytes % row == 0);
        let per_row = (footprint.run - 1) / row + if is_aligned { 1 } else { 2 };
        let count = footprint.rows * per_row;
        let tiles = (count - 1).checked_div(TILE * (threads / WARP))? + 1;
        let slots = Slots { product, per_row, count, is_aligned, tiles };
        (slots.sums() <= MOST_SUMS).then_some(slots)
    }

    /// The sums of each thread.
    pub fn sums(&self) -> i64 {
        self.tiles * TILE * self.product.columns / WARP
    }
}
