//! Looks for a cheaper schedule near a given one, always going on from the cheapest so far.

use qfuse_plan::Axis;
use rustc_hash::FxHashSet;

use super::cost::Model;
use super::{
    LARGEST_BLOCK, Split, ceil_div, finish, is_free, longest_vector, round_up, usual_order,
};
use crate::streams::WARP;

/// A smaller kernel takes less time than its launch.
const LEAST_ELEMENTS: i64 = 1 << 17;
/// The model can't tell schedules apart that are closer than this, or this close to the copy rate.
const MARGIN: f64 = 1.05;
const NEAR_THE_LIMIT: f64 = 1.08;
/// The schedules whose neighbours are tried.
const ROUNDS: usize = 10;
const MOST_POSITIONS: i64 = 128;

#[derive(Clone, PartialEq, Eq, Hash)]
struct Candidate {
    /// The vector, the threads and the unroll of each axis. An axis of the tile has its
    /// number of blocks in place of the unroll, which follows from the rest.
    factors: Vec<[i64; 3]>,
    /// The axes, from the lowest bits of the thread index up.
    order: Vec<Axis>,
}

/// The schedule to use, and a line on how it was chosen.
pub fn cheapest(model: &Model, first: Vec<Split>) -> (Vec<Split>, String) {
    let (kernel, given) = (model.kernel, model.estimate(&first));
    let is_fixed = !is_free(kernel) || first.iter().any(|split| split.apart.is_some());
    let is_enough = model.elements < LEAST_ELEMENTS || given.slowdown() < NEAR_THE_LIMIT;
    if is_fixed || (is_enough && !given.lacks_product) {
        return (first, format!("By the rules: {given}"));
    }
    let factors = |(axis, split): (Axis, &Split)| {
        let last = if kernel.tile().has(axis) { round_up(split.blocks) } else { split.unroll };
        [split.vector, split.threads, last]
    };
    let factors = first.iter().enumerate().map(factors).collect();
    let start = Candidate { factors, order: usual_order(kernel) }.tidied();
    let (mut seen, mut waiting) = (FxHashSet::from_iter([start.clone()]), vec![(0.0, start)]);
    let (mut best, mut least) = (None, given.slowdown() / MARGIN);
    for _ in 0..ROUNDS {
        let Some((_, from)) = waiting.pop() else { break };
        for next in from.neighbours(model).filter(|next| seen.insert(next.clone())) {
            let Some(splits) = next.splits(model, &first) else { continue };
            let slowdown = model.estimate(&splits).slowdown();
            if slowdown < least {
                (best, least) = (Some(splits), slowdown);
            }
            waiting.push((slowdown, next));
        }
        waiting.sort_by(|a, b| b.0.total_cmp(&a.0));
    }
    let Some(best) = best else {
        return (
            first,
            format!("By the rules, as none of {} others is cheaper: {given}", seen.len()),
        );
    };
    let (chosen, share) = (model.estimate(&best), 100.0 / given.slowdown());
    (
        best,
        format!("The cheapest of {}, where the rules' reaches {share:.0}%: {chosen}", seen.len()),
    )
}

impl Candidate {
    /// The one spelling of this schedule.
    fn tidied(self) -> Candidate {
        let rank =
            |axis: Axis| if self.factors[axis][1] > 1 { 0 } else { self.factors.len() - axis };
        let mut order = self.order.clone();
        order.sort_by_key(|&axis| rank(axis));
        Candidate { order, ..self }
    }

    /// Those with one factor doubled, one halved, or both, and those with another axis first.
    fn neighbours(&self, model: &Model) -> impl Iterator<Item = Candidate> {
        let all = (0..self.factors.len()).flat_map(|axis| (0..3).map(move |kind| (axis, kind)));
        let slots: Vec<_> =
            all.filter(|&(axis, kind)| kind < 2 || model.most_blocks(axis) > 1).collect();
        let mut found = Vec::new();
        let halved = slots.iter().filter(|slot| self.factors[slot.0][slot.1] > 1);
        for less in halved.map(Some).chain([None]) {
            for more in slots.iter().map(Some).chain([None]).filter(|&more| more != less) {
                let mut next = self.clone();
                less.inspect(|slot| next.factors[slot.0][slot.1] /= 2);
                more.inspect(|slot| next.factors[slot.0][slot.1] *= 2);
                found.push(next);
            }
        }
        for place in (1..self.order.len()).filter(|&place| self.factors[self.order[place]][1] > 1) {
            found.push(self.clone());
            found.last_mut().into_iter().for_each(|next| next.order[..=place].rotate_right(1));
        }
        found.into_iter().map(Candidate::tidied)
    }

    /// Its splits, if a block can have them.
    fn splits(&self, model: &Model, like: &[Split]) -> Option<Vec<Split>> {
        let (kernel, mut splits) = (model.kernel, like.to_vec());
        for (axis, (split, &[vector, threads, last])) in
            splits.iter_mut().zip(&self.factors).enumerate()
        {
            let (extent, is_tile) = (model.extents[axis], kernel.tile().has(axis));
            let unroll = if is_tile { ceil_div(extent, vector * threads * last) } else { last };
            // A vector serves only a stream that is contiguous along it.
            let is_useful = vector == 1 || model.contiguous.has(axis);
            let is_within = vector * threads * last <= round_up(extent).max(like[axis].span())
                && last <= model.most_blocks(axis);
            (is_useful && is_within && vector <= longest_vector(kernel, axis).min(32))
                .then_some(())?;
            *split = Split { vector, threads, unroll, ..*split };
        }
        let threads: i64 = splits.iter().map(|split| split.threads).product();
        let positions: i64 = splits.iter().map(Split::registers).product();
        ((2 * WARP..=LARGEST_BLOCK).contains(&threads) && positions <= MOST_POSITIONS).then(|| {
            finish(kernel, &mut splits, &self.order);
            splits
        })
    }
}
