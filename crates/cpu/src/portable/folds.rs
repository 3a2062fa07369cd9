//! Folds, a pass at a time over all of a chunk's results.

use qfuse_ir::fold::{Order, Turn};
use qfuse_ir::{DType, Term, scalar};

use super::array::{self, Array, Lane};

/// Fewer results than this are made one by one, since arrays of them would take longer to allocate.
const FEW: usize = 4;

/// The parts of each result. Each operand is `[elements][columns]`, and a column is a result.
pub fn fold<L: Lane>(
    order: &Order,
    dtype: DType,
    mut parts: Vec<Vec<L>>,
    columns: usize,
) -> Vec<Vec<L>> {
    for level in &order.levels {
        let mut made = vec![Vec::new(); order.parts()];
        for pass in level {
            let count = pass.results() as usize * columns;
            if count < FEW {
                for (result, column) in (0..count).map(|n| (n / columns, n % columns)) {
                    let bits = |part: &Vec<L>, at: usize| part[at * columns + column].into();
                    let element = |at| [0, 1].map(|n| parts.get(n).map_or(0, |it| bits(it, at)));
                    let total = pass.eval(dtype, result as i64, element);
                    made.iter_mut().zip(total).for_each(|(all, part)| all.push(L::from_bits(part)));
                }
                continue;
            }
            let mut total = vec![vec![L::from_bits(0); count]; made.len()];
            for turn in pass.turns() {
                let taken = |n: usize| match parts.get(n) {
                    Some(part) => {
                        let starts = (0..pass.results())
                            .map(|result| turn.place(&pass.shape, result) as usize);
                        starts
                            .flat_map(|start| &part[start * columns..][..columns])
                            .copied()
                            .collect()
                    }
                    None => vec![L::from_bits(0); count],
                };
                let next: Vec<Vec<L>> = (0..made.len().max(parts.len())).map(taken).collect();
                let part = |n: usize| match turn.run.rule.parts.get(n) {
                    Some(term) => L::of(&eval(term, dtype, &turn, [&total, &next])).to_vec(),
                    None => vec![L::from_bits(0); count],
                };
                total = if turn.is_copy() { next } else { (0..made.len()).map(part).collect() };
            }
            made.iter_mut().zip(total).for_each(|(all, part)| all.extend(part));
        }
        parts = made;
    }
    parts
}

fn eval<L: Lane>(term: &Term, dtype: DType, turn: &Turn, [total, next]: [&[Vec<L>]; 2]) -> Array {
    let number =
        |value: i64| vec![L::from_bits(scalar::from_f64(dtype, value as f64)); total[0].len()];
    L::array(match term {
        Term::Total(part) => total.get(*part).map_or_else(|| number(0), Vec::clone),
        Term::Next(part) => next.get(*part).map_or_else(|| number(0), Vec::clone),
        Term::Had => number(turn.had),
        Term::Adds => number(turn.run.weight),
        Term::One => number(1),
        Term::Apply(op, operands) => {
            let all: Vec<Array> =
                operands.iter().map(|each| eval(each, dtype, turn, [total, next])).collect();
            return array::apply(*op, dtype, dtype, [&all[0], &all[1], &all[all.len() - 1]]);
        }
    })
}
