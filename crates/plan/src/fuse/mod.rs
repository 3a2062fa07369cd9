//! Fusion: the passes that cover a graph with as few walks over memory as its shapes allow.
//!
//! They run in this order: [`shorten_folds`], [`trace_outputs`], [`merge_kernels`], [`split_reductions`] and
//! [`choose_directions`]. After each, the plan computes the graph.

mod axes;
mod directions;
mod index;
mod levels;
mod merge;
mod outputs;
mod pieces;
mod rebuild;
mod repeats;
mod roll;
mod storage;
mod trace;
mod unify;

pub use directions::choose_directions;
pub use levels::shorten_folds;
pub use merge::merge_kernels;
pub use outputs::trace_outputs;
pub use pieces::split_reductions;

/// What a target can keep close at hand, in elements.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The largest tile.
    pub tile: i64,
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
}
