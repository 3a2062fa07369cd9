//! Makes a scatter's positions distinct, so that threads may take its rows in any order.

use rustc_hash::FxHashSet;

/// Puts each position that comes again later outside every table.
pub fn drop_repeats(positions: &mut [[u8; 4]]) {
    if positions.is_sorted_by(|&a, &b| i32::from_ne_bytes(a) < i32::from_ne_bytes(b)) {
        return;
    }
    let largest =
        positions.iter().map(|&at| i32::from_ne_bytes(at).max(0) as usize).max().unwrap_or(0);
    // A bit for each row stays in the cache where a set would not, but costs as much as the table is long.
    if largest / 64 <= 2 * positions.len() {
        let mut later = vec![0u64; largest / 64 + 1];
        keep_last(positions, |at| {
            let (word, bit) = (&mut later[at / 64], 1 << (at % 64));
            std::mem::replace(word, *word | bit) & bit == 0
        });
    } else {
        let mut later = FxHashSet::with_capacity_and_hasher(positions.len(), Default::default());
        keep_last(positions, |at| later.insert(at));
    }
}

fn keep_last(positions: &mut [[u8; 4]], mut is_new: impl FnMut(usize) -> bool) {
    for position in positions.iter_mut().rev() {
        if !usize::try_from(i32::from_ne_bytes(*position)).is_ok_and(&mut is_new) {
            *position = (-1i32).to_ne_bytes();
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_last_of_each_stays_in_a_short_table_and_in_a_long_one() {
        for far in [70, 1 << 30] {
            let mut positions = [3, far, -5, 3, 0, far].map(i32::to_ne_bytes);
            super::drop_repeats(&mut positions);
            assert_eq!(positions.map(i32::from_ne_bytes), [-1, -1, -1, 3, 0, far]);
        }
    }
}
