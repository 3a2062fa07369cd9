//! Reductions in a stated order, for results whose bits depend on it.
//!
//! An [`Order`] shortens an array level by level, until one element is left. A level is some
//! passes over the array, whose results, one pass after another, are the next array. An element
//! has up to two parts, such as a mean and a sum of squares. A part that is missing is 0.

use std::fmt;
use std::sync::Arc;

use crate::{DType, Rule, Term, scalar};

/// Elements that a pass takes in turn, for each of its results.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Run {
    /// The first of them for the first result.
    pub start: i64,
    /// How far that moves along each dimension of the results.
    pub strides: Vec<i64>,
    /// How many they are.
    pub turns: i64,
    /// How far apart they are.
    pub step: i64,
    /// How many of the fold's operands each stands for.
    pub weight: i64,
    /// How each is taken into the total.
    pub rule: Arc<Rule>,
}

/// Results that are all made in the same way.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pass {
    /// The shape of the results, which are in row-major order.
    pub shape: Vec<i64>,
    /// What each result takes in, in order.
    pub runs: Vec<Run>,
}

/// One element that a result takes in.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    /// Its run.
    pub run: &'a Run,
    /// Its place in the array, for the first result.
    pub at: i64,
    /// How many operands the total stands for before it.
    pub had: i64,
}

impl Turn<'_> {
    /// Whether the element becomes the total as it is.
    pub fn is_copy(&self) -> bool {
        self.had == 0 && !self.run.rule.starts_from_zero
    }

    /// Its place in the array, for the result at this position of a pass of this shape.
    pub fn place(&self, shape: &[i64], mut result: i64) -> i64 {
        let dims = shape.iter().zip(&self.run.strides).rev();
        dims.fold(self.at, |at, (size, stride)| {
            let along = result % size;
            result /= size;
            at + along * stride
        })
    }
}

impl Pass {
    /// The number of results.
    pub fn results(&self) -> i64 {
        self.shape.iter().product()
    }

    /// Each element that a result takes in.
    pub fn turns(&self) -> impl Iterator<Item = Turn<'_>> {
        let all = self.runs.iter().flat_map(|run| (0..run.turns).map(move |turn| (run, turn)));
        all.scan(0, |total, (run, turn)| {
            let had = std::mem::replace(total, *total + run.weight);
            Some(Turn { run, at: run.start + turn * run.step, had })
        })
    }

    /// How many operands a result stands for.
    pub fn weight(&self) -> i64 {
        self.runs.iter().map(|run| run.turns * run.weight).sum()
    }

    /// The bits of one result's parts. `element` gives those at a place in the array.
    pub fn eval(&self, dtype: DType, result: i64, element: impl Fn(usize) -> [u64; 2]) -> [u64; 2] {
        let number = |value| scalar::from_f64(dtype, value);
        self.turns().fold([0; 2], |total, turn| {
            let next = element(turn.place(&self.shape, result) as usize);
            if turn.is_copy() {
                return next;
            }
            let leaf = |term: &Term| match *term {
                Term::Total(part) => total[part],
                Term::Next(part) => next[part],
                Term::Had => number(turn.had as f64),
                Term::Adds => number(turn.run.weight as f64),
                _ => number(1.0),
            };
            [0, 1].map(|n| turn.run.rule.parts.get(n).map_or(0, |term| eval(term, dtype, &leaf)))
        })
    }
}

/// How an array is reduced to one element.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Order {
    /// The length of the first array.
    pub length: i64,
    /// The passes of each level.
    pub levels: Vec<Vec<Pass>>,
}

/// The length of the array that some passes make.
pub fn results(level: &[Pass]) -> i64 {
    level.iter().map(Pass::results).sum()
}

impl Order {
    fn runs(&self) -> impl Iterator<Item = &Run> {
        self.levels.iter().flatten().flat_map(|pass| &pass.runs)
    }

    /// The parts of an element.
    pub fn parts(&self) -> usize {
        self.runs().map(|run| run.rule.parts.len()).max().unwrap_or(1)
    }

    /// Whether it is a plain sum.
    pub fn only_adds(&self) -> bool {
        let sum = Rule::sum();
        self.runs().all(|run| *run.rule == sum)
    }

    /// The most scalars in one of its arrays, if the first has this many parts.
    pub fn footprint(&self, operands: usize) -> i64 {
        let later = self.levels.iter().map(|level| results(level) * self.parts() as i64);
        later.fold(self.length * operands as i64, i64::max)
    }

    /// Whether every pass reads inside its array, and one element is left at the end.
    pub fn is_valid(&self) -> bool {
        const MOST: i64 = 1 << 40;
        let mut length = self.length;
        for level in &self.levels {
            let mut made = 0;
            for pass in level {
                let is_inside = |run: &Run| {
                    let dims = pass.shape.iter().zip(&run.strides).chain([(&run.turns, &run.step)]);
                    let last = dims.fold(run.start, |last, (&size, &stride)| {
                        match size < 1 || stride < 0 {
                            true => i64::MAX,
                            false => last.saturating_add((size - 1).saturating_mul(stride)),
                        }
                    });
                    let counts = run.turns.saturating_mul(run.weight);
                    run.strides.len() == pass.shape.len()
                        && (0..=last).contains(&run.start)
                        && last < length
                        && (1..MOST).contains(&counts)
                        && run.rule.is_valid()
                };
                if pass.runs.is_empty() || !pass.runs.iter().all(is_inside) {
                    return false;
                }
                let count = pass.shape.iter().fold(1i64, |n, &size| n.saturating_mul(size));
                made = count.saturating_add(made);
            }
            if made > length {
                return false;
            }
            length = made;
        }
        length == 1 && !self.levels.is_empty()
    }

    /// What the order means. `elements` has the bits of each one's parts.
    pub fn eval(&self, dtype: DType, mut elements: Vec<[u64; 2]>) -> [u64; 2] {
        for level in &self.levels {
            let all = level.iter().flat_map(|pass| (0..pass.results()).map(move |n| (pass, n)));
            elements = all.map(|(pass, n)| pass.eval(dtype, n, |at| elements[at])).collect();
        }
        elements[0]
    }

    /// The order that `text` spells, if it is one.
    pub fn parse(text: &str) -> Option<Order> {
        let numbers = |text: &str| -> Option<Vec<i64>> {
            text.split_terminator('x').map(|number| number.parse().ok()).collect()
        };
        let run = |text: &str| {
            let [start, strides, turns, step, weight, rule] =
                text.split(':').collect::<Vec<_>>()[..]
            else {
                return None;
            };
            Some(Run {
                start: start.parse().ok()?,
                strides: numbers(strides)?,
                turns: turns.parse().ok()?,
                step: step.parse().ok()?,
                weight: weight.parse().ok()?,
                rule: Arc::new(Rule::parse(rule)?),
            })
        };
        let pass = |text: &str| {
            let (shape, runs) = text.split_once('<')?;
            Some(Pass {
                shape: numbers(shape)?,
                runs: runs.split('&').map(run).collect::<Option<_>>()?,
            })
        };
        let mut levels = text.split('/');
        let length = levels.next()?.parse().ok()?;
        let levels = levels.map(|level| level.split('|').map(pass).collect());
        Some(Order { length, levels: levels.collect::<Option<_>>()? })
    }
}

fn eval(term: &Term, dtype: DType, leaf: &impl Fn(&Term) -> u64) -> u64 {
    let Term::Apply(op, operands) = term else { return leaf(term) };
    let mut args = [0; 3];
    args.iter_mut().zip(operands).for_each(|(arg, operand)| *arg = eval(operand, dtype, leaf));
    scalar::eval(*op, dtype, args)
}

fn joined<T>(items: &[T], between: &str, show: impl Fn(&T) -> String) -> String {
    items.iter().map(show).collect::<Vec<_>>().join(between)
}

/// One word: the length, and after each `/` a level. Its passes are parted by `|`. A pass is its
/// shape, `<`, and its runs parted by `&`. A run is `start:strides:turns:step:weight:rule`.
impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let sizes = |sizes: &[i64]| joined(sizes, "x", i64::to_string);
        let run = |Run { start, strides, turns, step, weight, rule }: &Run| {
            format!("{start}:{}:{turns}:{step}:{weight}:{rule}", sizes(strides))
        };
        let pass = |pass: &Pass| format!("{}<{}", sizes(&pass.shape), joined(&pass.runs, "&", run));
        write!(f, "{}", self.length)?;
        self.levels.iter().try_for_each(|level| write!(f, "/{}", joined(level, "|", pass)))
    }
}
