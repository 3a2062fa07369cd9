//! The orders of eager's reductions on a CPU.

use std::ops::Range;
use std::sync::Arc;

use qfuse_ir::fold::Order;
use qfuse_ir::{DType, Rule};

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

/// How many totals fill a vector, and how many elements, which may be narrower.
#[derive(Clone, Copy)]
pub struct Vectors {
    pub lanes: i64,
    pub elements: i64,
}

impl Vectors {
    pub fn new(bytes: i64, total: DType, element: DType) -> Vectors {
        Vectors { lanes: bytes / total.size(), elements: bytes / element.size() }
    }
}

/// How a sum takes in elements, each of which it may square first.
#[derive(Clone)]
pub struct Summing {
    pub vectors: Vectors,
    /// The rule for a cascade of vectors, and for the last few scalars after vectors.
    pub fused: Arc<Rule>,
    /// The rule for all other elements.
    pub plain: Arc<Rule>,
    /// Those scalars are taken by the plain rule in whole groups of this many, which the compiler
    /// has squared at once.
    pub group: i64,
}

/// How a sum goes through one loop, and whether it takes vectors of results.
#[derive(Clone, Copy, PartialEq)]
enum Method {
    Vectors,
    Interleaved(bool),
    Cascade(bool),
}

fn unrolled<'a>(tail: &Totals, summing: &'a Summing) -> [(Totals, &'a Arc<Rule>); 2] {
    let (several, rest) = tail.whole(summing.group);
    [(several, &summing.plain), (rest, &summing.fused)]
}

impl Method {
    /// Sums the first dimension.
    fn sum(self, totals: &Totals, summing: &Summing) -> Totals {
        let (Vectors { lanes, elements }, add) = (summing.vectors, add());
        match self {
            Method::Vectors => {
                let (body, tail) = totals.whole(elements);
                let loads = body.split(0, lanes);
                let by_lane = if elements == lanes {
                    Method::Interleaved(true).sum(&loads, summing)
                } else {
                    let adding = Summing { fused: add.clone(), plain: add.clone(), ..*summing };
                    let halves = loads.split(0, elements / lanes).fold(1, &summing.plain);
                    Method::Interleaved(true).sum(&halves, &adding)
                };
                Totals::chain(&[&unrolled(&tail, summing)[..], &[(by_lane, &add)]].concat(), None)
            }
            Method::Interleaved(in_vectors) => {
                let (body, rest) = totals.whole(INTERLEAVED);
                let (first, others) =
                    Method::Cascade(in_vectors).sum(&body.split(0, INTERLEAVED), summing).cut(1);
                Totals::chain(&[(first, &add), (rest, &summing.plain), (others, &add)], None)
            }
            // Each of four accumulators is emptied into the next when it has taken a run.
            Method::Cascade(in_vectors) => {
                let run = 1 << (power_of_two_from(totals.size(0)).ilog2() / 4).max(4);
                let take = if in_vectors { &summing.fused } else { &summing.plain };
                let (mut body, rest) = totals.whole(run);
                let mut parts = vec![(rest, take)];
                for level in 1..4 {
                    let runs = body.split(0, run).fold(1, if level == 1 { take } else { &add });
                    let (full, rest) = if level < 3 { runs.whole(run) } else { runs.cut(0) };
                    parts.push((rest.fold(0, &add).with_dim(0), &add));
                    body = full;
                }
                Totals::chain(&parts, None)
            }
        }
    }
}

/// The method for each stretch of the outer of two loops, where the inner is summed.
fn methods(
    [(length, step), (count, stride)]: [Loop; 2],
    vectors: Vectors,
) -> Vec<(Range<i64>, Method)> {
    let (lanes, in_vectors) = match () {
        () if step == 1 && length >= vectors.elements => return vec![(0..count, Method::Vectors)],
        () if stride == 1 && count >= vectors.elements => (vectors.lanes, true),
        () if step < stride => return vec![(0..count, Method::Interleaved(false))],
        () => (1, false),
    };
    let [together, whole] = [INTERLEAVED * lanes, lanes].map(|width| count / width * width);
    let all = [
        (0..together, Method::Cascade(in_vectors)),
        (together..whole, Method::Interleaved(in_vectors)),
        (whole..count, Method::Interleaved(false)),
    ];
    all.into_iter().filter(|each| !each.0.is_empty()).collect()
}

/// The sum of some of one result's elements, by one thread.
pub fn sum(walk: &Walk, range: Range<i64>, summing: &Summing) -> Order {
    let (elements, first) = (Totals::elements(range.end - range.start), range.start);
    let [(_, step), (_, stride)] = walk.innermost();
    let mut rows = Vec::new();
    for (part, count) in walk.rectangles(range) {
        let length = (part.end - part.start) / count;
        let rectangle = elements.slice(0, part.start - first..part.end - first).split(0, length);
        for (stretch, method) in methods([(length, step), (count, stride)], summing.vectors) {
            rows.push(method.sum(&rectangle.slice(0, stretch).first(1), summing));
        }
    }
    Totals::concat(rows).fold(0, &add()).order(elements.size(0))
}

/// The order of a sum over one loop for each stretch of the first kept loop, given by its start.
pub fn sums(walk: &Walk, summing: &Summing, element_size: i64, threads: i64) -> Vec<(i64, Order)> {
    let [summed, (count, stride)] = walk.innermost();
    // The threads share the slowest kept loop that has work for all, or else the longest.
    let kept = || walk.kept.iter().enumerate();
    let shared = kept().rfind(|each| each.1.0 >= threads).or(kept().max_by_key(|each| each.1.0));
    let is_shared =
        walk.count() * walk.results() >= GRAIN && shared.is_some_and(|each| each.0 == 0);
    let line = if stride == 1 { 128 / element_size } else { 1 };
    let mut stretches: Vec<(i64, Order)> = Vec::new();
    for Range { start, end } in
        shares(count, if is_shared { share(count, 1, threads) } else { count })
    {
        let [start, end] = [start, end].map(|at| if at == count { at } else { at / line * line });
        for (part, method) in methods([summed, (end - start, stride)], summing.vectors) {
            let order = || method.sum(&Totals::elements(summed.0), summing).order(summed.0);
            stretches.extend((!part.is_empty()).then(|| (start + part.start, order())));
        }
    }
    stretches.dedup_by(|a, b| a.1 == b.1);
    stretches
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

/// The squares of a contiguous row, in releases whose norms aren't built on the sum.
pub fn squares(count: i64, summing: &Summing) -> Order {
    let (body, tail) = Totals::elements(count).whole(summing.vectors.elements);
    let lanes = body.split(0, summing.vectors.lanes).fold(0, &summing.plain);
    Totals::chain(&[&[(lanes, &add())], &unrolled(&tail, summing)[..]].concat(), None).order(count)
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
pub fn moments(count: i64, vectors: Vectors, [contracts, in_tail]: [bool; 2]) -> Order {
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
    let parts = [(tail, &rules::update(true, in_tail)), (lanes, &rules::lane_moments(contracts))];
    Totals::chain(&parts, None).order(count)
}
