//! How eager's kernels take an element into a total, or join two totals.
//!
//! Moments are a mean and a sum of squared deviations from it.

use std::sync::Arc;

use qfuse_ir::Term::{self, Adds, Had, Next, One, Total};
use qfuse_ir::{Op, Rule};

/// The mean, the sum of squares and the count of one side of a join.
type Moments = [Term; 3];

const OWN: Moments = [Total(0), Total(1), Had];
const OTHER: Moments = [Next(0), Next(1), Adds];

/// The rules of one reduction.
#[derive(Clone)]
pub struct Rules {
    pub take: Arc<Rule>,
    pub join: Arc<Rule>,
    /// What a join with a total of nothing does, if that is anything.
    pub alone: Option<Arc<Rule>>,
}

/// `a * b + c`, with one rounding if it `contracts`.
fn multiply_add(a: Term, b: Term, c: Term, contracts: bool) -> Term {
    if contracts { Term::Apply(Op::Fma, vec![a, b, c]) } else { a * b + c }
}

fn rule(parts: impl Into<Vec<Term>>, starts_from_zero: bool) -> Arc<Rule> {
    Arc::new(Rule { parts: parts.into(), starts_from_zero })
}

pub fn add() -> Arc<Rule> {
    Arc::new(Rule::sum())
}

pub fn sum() -> Rules {
    Rules { take: add(), join: add(), alone: None }
}

pub fn squares(contracts: bool) -> Rules {
    Rules { take: rule([multiply_add(Next(0), Next(0), Total(0), contracts)], true), ..sum() }
}

/// Welford's update. The mean moves by a quotient, or by a product with a reciprocal.
pub fn update(divides: bool, contracts: bool) -> Arc<Rule> {
    let (delta, count) = (Next(0) - Total(0), Had + One);
    let mean = match divides {
        true => Total(0) + delta.clone() / count,
        false => multiply_add(delta.clone(), One / count, Total(0), contracts),
    };
    rule([mean.clone(), multiply_add(delta, Next(0) - mean, Total(1), contracts)], true)
}

/// Those of `var`. It is given whether its update contracts, and each part of its join.
pub fn welford([contracts, in_mean, in_squares]: [bool; 3]) -> Rules {
    let (delta, share) = (Next(0) - Total(0), Adds / (Had + Adds));
    let mean = multiply_add(delta.clone(), share.clone(), Total(0), in_mean);
    let squares = multiply_add(delta.clone() * delta * Had, share, Total(1) + Next(1), in_squares);
    Rules { take: update(true, contracts), join: rule([mean, squares], false), alone: None }
}

/// Those of a layer norm's vectors on a CPU.
pub fn vector_moments(contracts: bool) -> Rules {
    let join = |[mean, squares, count]: Moments, [other_mean, other_squares, adds]: Moments| {
        let delta = other_mean - mean.clone();
        let moved = adds.clone() / (count.clone() + adds) * delta.clone();
        [
            mean + moved.clone(),
            multiply_add(delta * count, moved, squares + other_squares, contracts),
        ]
    };
    let alone = Some(rule(join(OTHER, OWN), true));
    Rules { take: update(false, contracts), join: rule(join(OWN, OTHER), false), alone }
}

/// How a layer norm on a CPU then takes in each lane.
pub fn lane_moments(contracts: bool) -> Arc<Rule> {
    let (delta, share) = (Next(0) - Total(0), Adds / (Had + Adds));
    let mean = multiply_add(share.clone(), delta.clone(), Total(0), contracts);
    rule(
        [mean, Total(1) + multiply_add(delta.clone() * delta * share, Had, Next(1), contracts)],
        true,
    )
}

/// Those of a layer norm on a GPU. The joined mean has two products, and one of them is rounded.
pub fn thread_moments(rounds_own: bool) -> Rules {
    let join = |[mean, squares, count]: Moments, [other_mean, other_squares, adds]: Moments| {
        let (delta, each) =
            (mean.clone() - other_mean.clone(), One / (count.clone() + adds.clone()));
        let (own, other) = (count * each.clone(), adds.clone() * each);
        let mean = match rounds_own {
            true => multiply_add(other, other_mean, own.clone() * mean, true),
            false => multiply_add(own.clone(), mean, other * other_mean, true),
        };
        [mean, multiply_add(delta.clone() * delta * adds, own, other_squares + squares, true)]
    };
    let alone = Some(rule(join(OTHER, OWN), true));
    Rules { take: update(false, true), join: rule(join(OWN, OTHER), false), alone }
}
