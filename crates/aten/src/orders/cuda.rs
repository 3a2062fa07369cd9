//! The orders of eager's reductions on an NVIDIA GPU.

use qfuse_ir::fold::Order;

use super::rules::{self, Rules};
use super::{Totals, Walk, div_up, power_of_two_from};
use crate::Processors;

const WARP: i64 = 32;
const BLOCK: i64 = 512;
const LARGEST_BLOCK: i64 = 1024;
/// A thread takes at least about this many elements, and at most about that many.
const FEWEST: i64 = 16;
const MOST: i64 = 256;

/// What each kernel that is built on PyTorch's general reduction chooses.
#[derive(Clone, Copy)]
pub struct Unrolling {
    /// A thread's accumulators where it loads elements one by one.
    pub accumulators: i64,
    /// The elements in a load, each with an accumulator, where it loads vectors.
    pub vector: i64,
}

/// How the general reduction is launched. Only the threads that share a result are counted.
pub struct Launch {
    count: i64,
    unrolling: Unrolling,
    pub loads_vectors: bool,
    /// Whether a block's rows of threads lie along the reduction.
    is_along: bool,
    width: i64,
    height: i64,
    blocks: i64,
}

impl Launch {
    /// `first` is the place of the tensor's first element, counted from an aligned address.
    pub fn new(walk: &Walk, first: i64, unrolling: Unrolling, gpu: Processors) -> Launch {
        let (count, results, [(_, step), _]) = (walk.count(), walk.results(), walk.innermost());
        let is_along = walk.kept.first().is_none_or(|kept| step < kept.1);
        let loads_vectors = is_along && step == 1 && count >= 128 && walk.reduced.len() == 1;
        let side_by_side = match walk.kept.split_first() {
            Some((&(columns, 1), outer)) if !is_along => {
                let strides = walk.reduced.iter().chain(outer).map(|each| each.1);
                1 << strides.fold(4 | first | columns, |all, each| all | each).trailing_zeros()
            }
            _ => 1,
        };
        let most = BLOCK / side_by_side;
        let [wide, high] = match is_along {
            true => [count / if loads_vectors { unrolling.vector } else { 1 }, results],
            false => [results / side_by_side, count],
        };
        let [wide, high] = [wide, high].map(|size| 1 << size.min(most).ilog2());
        let rows = (most / WARP.min(wide)).min(high);
        let columns = (most / rows).min(wide);
        let width = if is_along { columns } else { 1 };
        let shares_rows = div_up(count, width) >= MOST.min(rows * FEWEST);
        let height = if shares_rows { rows } else { 1 };
        let each = div_up(count, width * height);
        let grid = div_up(results / side_by_side, columns / width * (rows / height));
        let enough = gpu.count * (gpu.threads / (columns * rows));
        let blocks = match shares_rows && each >= MOST && grid <= enough {
            true => div_up(enough, grid).clamp(div_up(each, MOST), div_up(each, FEWEST)),
            false => 1,
        };
        Launch { count, unrolling, loads_vectors, is_along, width, height, blocks }
    }

    /// The order for a row that starts `shift` elements after the start of a vector.
    pub fn order(&self, shift: i64, rules: &Rules) -> Order {
        let Launch {
            count,
            unrolling: Unrolling { accumulators, vector },
            width,
            height,
            blocks,
            ..
        } = *self;
        let (elements, threads) = (Totals::elements(count), width * height * blocks);
        let by_thread = if self.loads_vectors {
            // The elements before the first whole vector and after the last go to first accumulators.
            let (head, rest) = elements.cut((vector - shift) % vector);
            let (body, tail) = rest.whole(vector);
            let one_each = |ends: Totals| ends.with_dim(0).with_dim(2);
            let body = body.split(0, vector).split(0, threads);
            let turns = Totals::concat([
                one_each(head.slice(0, -shift..head.size(0))),
                body,
                one_each(tail),
            ]);
            turns.fold(0, &rules.take).fold(1, &rules.join)
        } else {
            elements
                .split(0, threads)
                .split(0, accumulators)
                .fold(0, &rules.take)
                .fold(0, &rules.join)
        };
        let halve = |totals: Totals, dim| totals.halve(dim, &rules.join, None);
        let by_thread = by_thread.slice(0, 0..threads);
        let by_block = halve(halve(by_thread.split(0, width).split(0, height), 2), 1);
        let last = by_block.split(0, if self.is_along { width } else { 1 }).split(0, height);
        halve(halve(last.fold(0, &rules.join), 0), 0).order(count)
    }
}

/// The elements that each thread takes in turn, where the threads load one vector each at a time.
fn by_vectors(elements: &Totals, threads: i64, vector: i64) -> Totals {
    let loads = elements.split(0, vector).split(0, threads);
    let each = |turn| loads.slice(0, turn..turn + 1).fold(0, &rules::add()).first(1);
    Totals::concat((0..loads.size(0).max(1)).map(each))
}

/// Each thread takes in its turns. Then each warp is halved, and then the warps.
fn by_warps(turns: &Totals, rules: &Rules) -> Totals {
    let halve = |totals: Totals, dim| totals.halve(dim, &rules.join, rules.alone.as_ref());
    halve(halve(turns.fold(0, &rules.take).split(0, WARP), 1), 0)
}

/// The order of a layer or RMS norm whose rows are whole, aligned vectors of four.
pub fn vector_norm(count: i64, rules: &Rules) -> Order {
    by_warps(&by_vectors(&Totals::elements(count), 4 * WARP, 4), rules).order(count)
}

/// That of any other.
pub fn scalar_norm(count: i64) -> Order {
    by_warps(&Totals::elements(count).split(0, BLOCK), &rules::welford([true; 3])).order(count)
}

/// The kernels for a softmax along contiguous rows.
#[derive(Clone, Copy, PartialEq)]
pub enum Softmax {
    /// Threads take single elements: those of a warp, or of a block.
    Scalars(i64),
    /// The row is whole, aligned vectors that fit in shared memory.
    Staged,
    /// The order depends on where the row starts.
    Streamed,
}

impl Softmax {
    pub fn choose(count: i64, element_size: i64, widens: bool, is_aligned: bool) -> Softmax {
        let for_a_warp = if widens { 1024 } else { 2048 };
        match count {
            _ if count <= for_a_warp && count * element_size <= 4 * for_a_warp => {
                Softmax::Scalars(power_of_two_from(count).min(WARP))
            }
            _ if !widens && div_up(count, LARGEST_BLOCK) < 10 => Softmax::Scalars(LARGEST_BLOCK),
            _ if is_aligned && count * element_size < (48 << 10) - 4 * WARP => Softmax::Staged,
            _ => Softmax::Streamed,
        }
    }

    pub fn order(self, count: i64, vector: i64, shift: i64) -> Order {
        let elements = Totals::elements(count);
        let turns = match self {
            Softmax::Scalars(threads) => elements.split(0, threads),
            Softmax::Staged => by_vectors(&elements, LARGEST_BLOCK, vector),
            Softmax::Streamed => {
                let (head, rest) = elements.cut((LARGEST_BLOCK - shift) % LARGEST_BLOCK);
                let (body, tail) = rest.whole(vector * LARGEST_BLOCK);
                let head = head.slice(0, -shift..head.size(0)).with_dim(0);
                Totals::concat([
                    head,
                    by_vectors(&body, LARGEST_BLOCK, vector),
                    tail.split(0, LARGEST_BLOCK),
                ])
            }
        };
        by_warps(&turns, &rules::sum()).order(count)
    }
}

/// The order of a softmax down columns, of which this many lie side by side.
pub fn column_softmax(count: i64, columns: i64) -> Order {
    let threads = if columns <= 64 && count >= 64 {
        1 << (LARGEST_BLOCK / columns).min(count).ilog2()
    } else {
        1
    };
    let add = rules::add();
    Totals::elements(count).split(0, threads).fold(0, &add).halve(0, &add, None).order(count)
}
