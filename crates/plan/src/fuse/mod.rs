//! Fusion: the passes that cover a graph with as few walks over memory as its shapes allow.
//!
//! They run in this order: [`spell_overwrites`], [`shorten_folds`], [`trace_outputs`],
//! [`merge_kernels`], [`split_reductions`], [`order_writes`] and [`choose_directions`]. After each, the
//! plan computes the graph, though until [`order_writes`] only if loads don't see the writes to inputs.

mod axes;
mod changes;
mod columns;
mod directions;
mod index;
mod levels;
mod merge;
mod outputs;
mod overwrites;
mod pieces;
mod rebuild;
mod repeats;
mod roll;
mod storage;
mod trace;
mod unify;
mod writes;

pub use directions::choose_directions;
pub use levels::shorten_folds;
pub use merge::merge_kernels;
pub use outputs::trace_outputs;
pub use overwrites::spell_overwrites;
pub use pieces::split_reductions;
pub use writes::order_writes;

/// What a target can keep close at hand, in elements.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The largest tile.
    pub tile: i64,
    /// The most elements that several workers load between them for a larger tile, which they share
    /// along its [spread axis](crate::Kernel::spread_axis).
    pub spread_tile: i64,
    /// The bytes that such a tile is widened to along the fastest axes, if they are parallel.
    pub spread_run: i64,
    /// The most bytes that a fold's arrays may take for a tile.
    pub folded_bytes: i64,
    /// How far a tile is widened along the fastest axes to use memory well, if they are parallel.
    pub line: i64,
    /// The size of one piece of a larger reduction. It is at most `tile`.
    pub piece: i64,
    /// Pieces shrink as far as this, if there would be fewer than `enough_pieces`.
    pub least_piece: i64,
    /// The number of pieces that keeps the target busy.
    pub enough_pieces: i64,
    /// How far a piece is widened. It is at least `line`, and far below `least_piece`.
    pub piece_line: i64,
    /// Whether a run can be taken up again after a failed check, and repeated positions have a last.
    /// Checks then come before any write to an input, and a scatter's positions have a temporary of
    /// their own, from which the target drops repeats.
    pub is_orderly: bool,
    /// Whether a kernel that uses a product may compute it. Otherwise one that only stores it does.
    pub fuses_products: bool,
}
