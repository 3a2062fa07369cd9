//! Copies a grid of elements between two strided layouts.
//!
//! This is the one place that deals with arbitrary strides. Generated code sees only regular ones.

use std::arch::x86_64::*;

/// The bytes in a cache line.
pub const LINE: usize = 64;
/// The largest element that is copied.
pub const LARGEST: i64 = 16;

/// Evaluates `$body` with an element's size as the constant `$name`.
macro_rules! with_size {
    ($name:ident = $size:expr, $body:expr) => {
        with_size!($name = $size, $body, 1 2 4 8 16)
    };
    ($name:ident = $size:expr, $body:expr, $($each:literal)*) => {
        match $size {
            $($each => {
                const $name: usize = $each;
                $body
            })*
            size => unreachable!("no element has {size} bytes"),
        }
    };
}

/// Rows and columns of elements in memory, with steps in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub address: *mut u8,
    pub row: isize,
    pub col: isize,
    /// Whether whole lines are written past the cache. A store fence must then follow.
    pub streamed: bool,
}

impl Grid {
    /// The grid from this row and column on.
    pub fn from(self, row: usize, col: usize) -> Grid {
        Grid {
            address: self
                .address
                .wrapping_offset(row as isize * self.row + col as isize * self.col),
            ..self
        }
    }
}

/// A table of `length` rows that are `step` bytes apart, with elements of `size` bytes.
#[derive(Clone, Copy)]
pub struct Rows {
    pub size: usize,
    pub step: i64,
    pub length: i64,
}

impl Rows {
    /// Copies as [`copy`] does from the `first` row, but each element from the row at its position.
    ///
    /// # Safety
    /// As for [`copy`] from each row, and `positions` is a readable grid of aligned `I32`.
    pub unsafe fn pick(&self, grids: [Grid; 3], rows: usize, cols: usize) {
        // SAFETY: the caller's promise is what this needs.
        unsafe { with_size!(SIZE = self.size, self.pick_sized::<SIZE>(grids, rows, cols)) }
    }

    /// The reverse of [`Rows::pick`]. It leaves out an element whose position is outside the table.
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn put(&self, grids: [Grid; 3], rows: usize, cols: usize) {
        // SAFETY: the caller's promise is what this needs.
        unsafe { with_size!(SIZE = self.size, self.put_sized::<SIZE>(grids, rows, cols)) }
    }

    unsafe fn put_sized<const SIZE: usize>(&self, grids: [Grid; 3], rows: usize, cols: usize) {
        let [from, first, positions] = grids;
        let run = if positions.col == 0 { cols } else { 1 };
        for (row, col) in
            (0..rows).flat_map(|row| (0..cols).step_by(run).map(move |col| (row, col)))
        {
            // SAFETY: each cell is inside the grids, and its position is tested to be in the table.
            unsafe {
                let position = *positions.from(row, col).address.cast::<u32>() as i64;
                if position < self.length {
                    let address =
                        first.from(row, col).address.offset((position * self.step) as isize);
                    copy_sized::<SIZE>(Grid { address, ..first }, from.from(row, col), 1, run);
                }
            }
        }
    }

    unsafe fn pick_sized<const SIZE: usize>(&self, grids: [Grid; 3], rows: usize, cols: usize) {
        let ([to, first, positions], Rows { step, length, .. }) = (grids, *self);
        // SAFETY: each cell is inside the grids, and its position is held to the table's last row.
        unsafe {
            let from = |row, col| {
                let position = *positions.from(row, col).address.cast::<u32>() as i64;
                let bytes = (position.min(length - 1) * step) as isize;
                Grid { address: first.from(row, col).address.offset(bytes), ..first }
            };
            for row in 0..rows {
                if positions.col == 0 {
                    copy_sized::<SIZE>(to.from(row, 0), from(row, 0), 1, cols);
                } else {
                    (0..cols).for_each(|col| {
                        one_by_one::<SIZE>(to.from(row, col), from(row, col), 1, 1)
                    });
                }
            }
        }
    }
}

/// Copies `rows` by `cols` elements of `size` bytes, which is a power of two up to [`LARGEST`].
///
/// # Safety
/// Every element of `to` is writable, every element of `from` is readable, and they don't overlap.
pub unsafe fn copy(size: usize, to: Grid, from: Grid, rows: usize, cols: usize) {
    // SAFETY: the caller's promise is what this needs.
    unsafe { with_size!(SIZE = size, copy_sized::<SIZE>(to, from, rows, cols)) }
}

unsafe fn copy_sized<const SIZE: usize>(to: Grid, from: Grid, rows: usize, cols: usize) {
    let size = SIZE as isize;
    // SAFETY: each branch stays inside `rows` by `cols` elements of both grids.
    unsafe {
        if to.col == size && from.col == size {
            for row in 0..rows {
                to.from(row, 0)
                    .address
                    .copy_from_nonoverlapping(from.from(row, 0).address, cols * SIZE);
            }
            return;
        }
        let side = 16 / SIZE;
        if from.row != size || rows < side || cols < side || (side == 1 && to.col != size) {
            return one_by_one::<SIZE>(to, from, rows, cols);
        }
        let (block_rows, block_cols) = (rows / side * side, cols / side * side);
        // The end whose runs lie farther apart is the one in slow memory, and is walked in order.
        if to.col == size && from.col > to.row && !to.streamed {
            transpose_by_columns::<SIZE>(to, from, block_rows, block_cols);
        } else {
            transpose_by_rows::<SIZE>(to, from, block_rows, block_cols);
        }
        let (right, below) = (cols - block_cols, rows - block_rows);
        one_by_one::<SIZE>(to.from(0, block_cols), from.from(0, block_cols), block_rows, right);
        one_by_one::<SIZE>(to.from(block_rows, 0), from.from(block_rows, 0), below, cols);
    }
}

unsafe fn one_by_one<const SIZE: usize>(to: Grid, from: Grid, rows: usize, cols: usize) {
    for row in 0..rows {
        for col in 0..cols {
            // SAFETY: the element is inside both grids, and a byte array needs no alignment.
            unsafe {
                *to.from(row, col).address.cast::<[u8; SIZE]>() =
                    *from.from(row, col).address.cast()
            };
        }
    }
}

/// The runs of a transposed copy are short and far apart, so the hardware doesn't foresee them.
const RUNS_AHEAD: usize = 16;

fn prefetch(run: Grid, bytes: usize) {
    for offset in (0..bytes).step_by(LINE) {
        // SAFETY: every x86-64 processor has SSE, and a prefetch faults on no address.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(run.address.wrapping_add(offset).cast()) };
    }
}

/// Copies whole squares, a row of them at a time. They are gathered into cache lines first, because
/// rows that are a power of two apart share a cache set, and would evict each other between one
/// square and the next.
///
/// # Safety
/// As for [`copy`]. The grids are whole squares, and the columns of `from` have no gaps.
unsafe fn transpose_by_rows<const SIZE: usize>(to: Grid, from: Grid, rows: usize, cols: usize) {
    let (side, per_line, mut lines) = (16 / SIZE, LINE / SIZE, [[0u8; LINE]; 16]);
    let (is_dense, bytes) = (to.col == SIZE as isize, cols * to.col as usize);
    let is_lines = is_dense && (to.address as usize | to.row as usize | bytes).is_multiple_of(LINE);
    let to = Grid { streamed: to.streamed && is_lines, ..to };
    let gathered =
        Grid { address: lines.as_mut_ptr().cast(), row: LINE as isize, col: SIZE as isize, ..to };
    for row in (0..rows).step_by(side) {
        let ahead = if to.streamed || to.col > LINE as isize { 0 } else { side };
        (row + RUNS_AHEAD..rows).take(ahead).for_each(|row| prefetch(to.from(row, 0), bytes));
        for start in (0..cols).step_by(per_line) {
            let (to, from) = (to.from(row, start), from.from(row, start));
            let count = per_line.min(cols - start);
            let squares = |into: Grid| {
                // SAFETY: each square lies in the grids, or in `lines`.
                let each = |col| unsafe { transpose::<SIZE>(into.from(0, col), from.from(0, col)) };
                (0..count).step_by(side).for_each(each)
            };
            if is_dense && count < per_line {
                squares(to);
                continue;
            }
            squares(gathered);
            // SAFETY: `lines` has `count` elements of each row: a whole line, if `to` is dense.
            unsafe {
                if is_dense {
                    let line = |row| &*gathered.from(row, 0).address.cast();
                    (0..side).for_each(|row| write_line(to.from(row, 0), line(row)));
                } else {
                    one_by_one::<SIZE>(to, gathered, side, count);
                }
            }
        }
    }
}

/// The reverse: it copies a column of squares at a time, and reads each cache line of `from` once.
///
/// # Safety
/// As for that, and the rows of `to` have no gaps either.
unsafe fn transpose_by_columns<const SIZE: usize>(to: Grid, from: Grid, rows: usize, cols: usize) {
    let (side, per_line, mut lines) = (16 / SIZE, LINE / SIZE, [[0u8; LINE]; 16]);
    let gathered = Grid { address: lines.as_mut_ptr().cast(), col: LINE as isize, ..from };
    for col in (0..cols).step_by(side) {
        (col + RUNS_AHEAD..cols)
            .take(side)
            .for_each(|col| prefetch(from.from(0, col), rows * SIZE));
        for start in (0..rows).step_by(per_line) {
            let (to, mut from) = (to.from(start, col), from.from(start, col));
            let count = per_line.min(rows - start);
            // SAFETY: each square lies in the grids, or in `lines` once whole lines are there.
            unsafe {
                if count == per_line {
                    let line = |grid: Grid, col| grid.from(0, col).address.cast::<[u8; LINE]>();
                    (0..side).for_each(|col| *line(gathered, col) = *line(from, col));
                    from = gathered;
                }
                for row in (0..count).step_by(side) {
                    transpose::<SIZE>(to.from(row, 0), from.from(row, 0));
                }
            }
        }
    }
}

/// # Safety
/// A line from the grid's start is writable, and is aligned if the grid is streamed.
#[inline(always)]
unsafe fn write_line(to: Grid, line: &[u8; LINE]) {
    // SAFETY: every x86-64 processor has SSE2, and the caller vouches for the memory.
    unsafe {
        if !to.streamed {
            return *to.address.cast() = *line;
        }
        for at in (0..LINE).step_by(16) {
            _mm_stream_si128(
                to.address.add(at).cast(),
                _mm_loadu_si128(line[at..].as_ptr().cast()),
            );
        }
    }
}

/// Copies a square of 16 bytes a side, whose rows are contiguous in `to` and columns in `from`.
#[inline(always)]
unsafe fn transpose<const SIZE: usize>(to: Grid, from: Grid) {
    let side = 16 / SIZE;
    // SAFETY: every x86-64 processor has SSE2, and each access is one line of the square.
    unsafe {
        let mut lines = [_mm_setzero_si128(); 16];
        (0..side).for_each(|col| lines[col] = _mm_loadu_si128(from.from(0, col).address.cast()));
        for _ in 0..side.ilog2() {
            let before = lines;
            for pair in 0..side / 2 {
                let (a, b) = (before[pair], before[pair + side / 2]);
                (lines[2 * pair], lines[2 * pair + 1]) = match SIZE {
                    1 => (_mm_unpacklo_epi8(a, b), _mm_unpackhi_epi8(a, b)),
                    2 => (_mm_unpacklo_epi16(a, b), _mm_unpackhi_epi16(a, b)),
                    4 => (_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b)),
                    _ => (_mm_unpacklo_epi64(a, b), _mm_unpackhi_epi64(a, b)),
                };
            }
        }
        (0..side).for_each(|row| _mm_storeu_si128(to.from(row, 0).address.cast(), lines[row]));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_moves_its_elements_and_nothing_else() {
        let lengths = [1, 3, 16, 35, 64, 150];
        let shapes = lengths.iter().flat_map(|&rows| lengths.map(|cols| (rows, cols)));
        for (size, (rows, cols)) in shapes.flat_map(|it| [1, 2, 4, 8, 16].map(|size| (size, it))) {
            // By rows and by columns, each with and without gaps between runs, and between elements.
            let layouts = [(1, 0), (1, 192), (3, 0)].map(|(step, gap)| {
                [[cols * step + gap, step], [step, rows * step + gap]]
                    .map(|it| it.map(|n| n * size))
            });
            let pairs = layouts.concat().into_iter();
            for (to, from) in
                pairs.flat_map(|to| layouts.concat().into_iter().map(move |it| (to, it)))
            {
                let span = |[row, col]: [usize; 2]| (rows - 1) * row + (cols - 1) * col + size;
                let mut source: Vec<u8> = (0..span(from)).map(|n| (n % 251) as u8).collect();
                let mut expected = vec![255; span(to) + 3 * LINE];
                let mut actual = expected.clone();
                let start = LINE + actual.as_ptr().align_offset(LINE);
                for (row, col) in (0..rows).flat_map(|row| (0..cols).map(move |col| (row, col))) {
                    expected[start + row * to[0] + col * to[1]..][..size]
                        .copy_from_slice(&source[row * from[0] + col * from[1]..][..size]);
                }
                let grid = |bytes: &mut [u8], [row, col]: [usize; 2]| Grid {
                    address: bytes.as_mut_ptr(),
                    row: row as isize,
                    col: col as isize,
                    streamed: rows == 64,
                };
                // SAFETY: each vector covers its grid, and every x86-64 processor has SSE.
                unsafe {
                    copy(size, grid(&mut actual[start..], to), grid(&mut source, from), rows, cols);
                    _mm_sfence();
                }
                assert!(actual == expected, "{rows} x {cols} of {size} bytes, {from:?} to {to:?}");
            }
        }
    }
}
