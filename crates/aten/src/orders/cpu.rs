//! The orders of eager's reductions on a CPU.

use std::ops::Range;

use qfuse_ir::fold::Order;

use super::rules::{self, Rules, add};
use super::walk::Loop;
use super::{Totals, Walk, div_up, power_of_two_from};

/// The least work that eager shares among threads, and the least that it gives each.
pub const GRAIN: i64 = 32768;
/// The accumulators that a sum interleaves.
const INTERLEAVED: i64 = 4;
/// The vectors that a layer norm takes in before it starts a new total.
const MOMENT_CHUNK: i64 = 16;

/// How many elements each of eager's threads gets.
pub fn share(count: i64, grain: i64, threads: i64) -> i64 {
    div_up(count, threads.min(div_up(count, grain)).max(1))
}

pub fn shares(count: i64, share: i64) -> impl Iterator<Item = Range<i64>> {
    (0..count).step_by(share as usize).map(move |start| start..count.min(start + share))
}

/// A vector of totals, and one of the elements, which may be narrower.
#[derive(Clone, Copy)]
pub struct Vectors {
    pub lanes: i64,
    pub elements: i64,
}

/// How a sum goes through one loop.
#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    Vectors,
    Interleaved,
    Cascade,
}

impl Method {
    /// Sums the first dimension.
    fn sum(self, totals: &Totals, vectors: Vectors) -> Totals {
        let parts = match self {
            Method::Vectors => {
                let (body, tail) = totals.whole(vectors.elements);
                let loads = body.split(0, vectors.lanes).split(0, vectors.elements / vectors.lanes);
                vec![tail, Method::Interleaved.sum(&loads.fold(1, &add()), vectors)]
            }
            Method::Interleaved => {
                let (body, rest) = totals.whole(INTERLEAVED);
                let (first, others) =
                    Method::Cascade.sum(&body.split(0, INTERLEAVED), vectors).cut(1);
                vec![first, rest, others]
            }
            // Each of four accumulators is emptied into the next when it has taken a run.
            Method::Cascade => {
                let run = 1 << (power_of_two_from(totals.size(0)).ilog2() / 4).max(4);
                let (mut body, rest) = totals.whole(run);
                let mut parts = vec![rest];
                for level in 1..4 {
                    let runs = body.split(0, run).fold(1, &add());
                    let (full, rest) = if level < 3 { runs.whole(run) } else { runs.cut(0) };
                    parts.push(rest.fold(0, &add()).with_dim(0));
                    body = full;
                }
                parts
            }
        };
        Totals::concat(parts).fold(0, &add())
    }
}

/// The method for each stretch of the outer of two loops, where the inner is summed.
fn methods(
    [(length, step), (count, stride)]: [Loop; 2],
    vectors: Vectors,
) -> Vec<(Range<i64>, Method)> {
    let together = match () {
        () if step == 1 && length >= vectors.elements => return vec![(0..count, Method::Vectors)],
        () if stride == 1 && count >= vectors.elements => INTERLEAVED * vectors.lanes,
        () if step < stride => return vec![(0..count, Method::Interleaved)],
        () => INTERLEAVED,
    };
    let whole = count / together * together;
    let both = [(0..whole, Method::Cascade), (whole..count, Method::Interleaved)];
    both.into_iter().filter(|each| !each.0.is_empty()).collect()
}

/// The sum of some of one result's elements, by one thread.
pub fn sum(walk: &Walk, range: Range<i64>, vectors: Vectors) -> Order {
    let (elements, first) = (Totals::elements(range.end - range.start), range.start);
    let [(_, step), (_, stride)] = walk.innermost();
    let mut rows = Vec::new();
    for (part, count) in walk.rectangles(range) {
        let length = (part.end - part.start) / count;
        let rectangle = elements.slice(0, part.start - first..part.end - first).split(0, length);
        for (stretch, method) in methods([(length, step), (count, stride)], vectors) {
            rows.push(method.sum(&rectangle.slice(0, stretch).first(1), vectors));
        }
    }
    Totals::concat(rows).fold(0, &add()).order(elements.size(0))
}

/// The order of a sum over one loop for each stretch of the first kept loop, given by its start.
pub fn sums(walk: &Walk, vectors: Vectors, element_size: i64, threads: i64) -> Vec<(i64, Order)> {
    let [summed, (count, stride)] = walk.innermost();
    // The threads share the slowest kept loop that has work for all, or else the longest.
    let kept = || walk.kept.iter().enumerate();
    let shared = kept().rfind(|each| each.1.0 >= threads).or(kept().max_by_key(|each| each.1.0));
    let is_shared =
        walk.count() * walk.results() >= GRAIN && shared.is_some_and(|each| each.0 == 0);
    let line = if stride == 1 { 128 / element_size } else { 1 };
    let mut stretches: Vec<(i64, Method)> = Vec::new();
    for Range { start, end } in
        shares(count, if is_shared { share(count, 1, threads) } else { count })
    {
        let [start, end] = [start, end].map(|at| if at == count { at } else { at / line * line });
        let own = methods([summed, (end - start, stride)], vectors).into_iter();
        stretches.extend(
            own.filter(|each| !each.0.is_empty())
                .map(|(part, method)| (start + part.start, method)),
        );
    }
    stretches.dedup_by_key(|each| each.1);
    let order = |method: Method| method.sum(&Totals::elements(summed.0), vectors).order(summed.0);
    stretches.into_iter().map(|(start, method)| (start, order(method))).collect()
}

/// One element after another. Only a lone result is shared among threads.
pub fn in_turn(walk: &Walk, rules: &Rules, threads: i64) -> Order {
    let count = walk.count();
    let each = if walk.results() == 1 { share(count, GRAIN, threads) } else { count };
    Totals::elements(count).split(0, each).fold(1, &rules.take).fold(0, &rules.join).order(count)
}

/// A thread's part of a whole tensor's variance, which has a total for each rectangle.
pub fn deviations(walk: &Walk, range: Range<i64>, rules: &Rules) -> Order {
    let (elements, first) = (Totals::elements(range.end - range.start), range.start);
    let total = |(part, _): (Range<i64>, i64)| {
        elements.slice(0, part.start - first..part.end - first).fold(0, &rules.take).with_dim(0)
    };
    let totals = Totals::concat(walk.rectangles(range).into_iter().map(total));
    totals.fold(0, &rules.join).order(elements.size(0))
}

/// The squares of a contiguous row, for its norm. The tail's loop has a rule of its own.
pub fn squares(count: i64, vectors: Vectors, [body_rules, tail_rules]: [&Rules; 2]) -> Order {
    let (body, tail) = Totals::elements(count).whole(vectors.elements);
    let lanes = body.split(0, vectors.lanes).fold(0, &body_rules.take);
    Totals::chain(&[(lanes, &body_rules.join), (tail, &tail_rules.take)], None).order(count)
}

/// The sum of a softmax's row. Its tail goes into the lanes, or is added after them.
pub fn exponentials(count: i64, lanes: i64, halves: bool, tail_is_last: bool) -> Order {
    let elements = Totals::elements(count);
    let (body, tail) = if tail_is_last { elements.whole(lanes) } else { elements.cut(count) };
    let totals = body.split(0, lanes).fold(0, &add());
    let total = if halves && count >= lanes {
        totals.halve(0, &add(), None)
    } else {
        totals.fold(0, &add())
    };
    Totals::concat([total.with_dim(0), tail]).fold(0, &add()).order(count)
}

/// The moments of a layer norm's row. Chunks of vectors are joined in pairs, like a binary counter.
pub fn moments(count: i64, vectors: Vectors, contracts: bool) -> Order {
    let Rules { take, join, alone } = rules::vector_moments(contracts);
    let (body, tail) = Totals::elements(count).whole(vectors.elements);
    let loads = body.split(0, vectors.lanes).split(0, vectors.elements / vectors.lanes);
    let chunks = loads.split(0, MOMENT_CHUNK).fold(1, &take);
    let depth = power_of_two_from(chunks.size(0)).ilog2().max(1);
    // The lowest place takes in the halves of two chunks before it is passed up.
    let in_turn = |chunks: &Totals| {
        let pairs = chunks.split(0, 2);
        let each = (0..2).map(|n| pairs.slice(1, n..n + 1).fold(1, &join).first(1));
        Totals::concat(each).fold(0, &join)
    };
    let (full, rest) = if depth > 1 { chunks.whole(2) } else { chunks.cut(0) };
    let (mut passed, mut places) = (in_turn(&full), vec![in_turn(&rest)]);
    for place in 1..depth {
        let (full, rest) = if place + 1 < depth { passed.whole(2) } else { passed.cut(0) };
        places.push(rest.fold(0, &join).with_dim(0));
        passed = full.split(0, 2).fold(1, &join);
    }
    let joined = |total: Totals, place: Totals| {
        let alone = alone.as_ref().filter(|_| place.is_empty());
        Totals::chain(&[(Totals::concat([total, place]), &join)], alone).with_dim(0)
    };
    let lanes = places.into_iter().reduce(joined).unwrap_or(passed).fold(0, &join);
    let parts = [(tail, &rules::update(true, contracts)), (lanes, &rules::lane_moments(contracts))];
    Totals::chain(&parts, None).order(count)
}
