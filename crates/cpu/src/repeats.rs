//! Makes a scatter's positions distinct, so that threads may take its rows in any order.

use rustc_hash::FxHashSet;

/// Puts each position that comes again later outside every table.
pub fn drop_repeats(positions: &mut [[u8; 4]]) {
    if positions.is_sorted_by(|&a, &b| i32::from_ne_bytes(a) < i32::from_ne_bytes(b)) {
        return;
    }
    let mut later = FxHashSet::with_capacity_and_hasher(positions.len(), Default::default());
    for position in positions.iter_mut().rev() {
        if !later.insert(i32::from_ne_bytes(*position)) {
            *position = (-1i32).to_ne_bytes();
        }
    }
}
