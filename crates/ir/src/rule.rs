//! How a fold takes one more element into its total.

use std::fmt;

use crate::Op;

const OPS: [(Op, usize); 5] =
    [(Op::Add, 2), (Op::Sub, 2), (Op::Mul, 2), (Op::Div, 2), (Op::Fma, 3)];
const LEAVES: [(Term, &str); 7] = [
    (Term::Total(0), "a0"),
    (Term::Total(1), "a1"),
    (Term::Next(0), "b0"),
    (Term::Next(1), "b1"),
    (Term::Had, "na"),
    (Term::Adds, "nb"),
    (Term::One, "1"),
];
/// The text of a term may nest this deep.
const DEEPEST: usize = 32;

/// A formula in the fold's dtype.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Term {
    /// A part of the total so far.
    Total(usize),
    /// A part of the element.
    Next(usize),
    /// How many operands the total stands for.
    Had,
    /// How many the element stands for.
    Adds,
    /// The number 1.
    One,
    /// A sum, difference, product, quotient or FMA.
    Apply(Op, Vec<Term>),
}

/// The new total, from the old one and an element.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Rule {
    /// Each of its one or two parts.
    pub parts: Vec<Term>,
    /// Whether a first element is taken into a total of zeros. Otherwise it is the first total.
    pub starts_from_zero: bool,
}

macro_rules! operators {
    ($($name:ident $method:ident),*) => {$(
        impl std::ops::$name for Term {
            type Output = Term;

            fn $method(self, other: Term) -> Term {
                Term::Apply(Op::$name, vec![self, other])
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl Term {
    fn counts(&self) -> bool {
        match self {
            Term::Apply(_, operands) => operands.iter().any(Term::counts),
            leaf => matches!(leaf, Term::Had | Term::Adds),
        }
    }

    fn is_valid(&self) -> bool {
        match self {
            Term::Apply(op, operands) => {
                OPS.contains(&(*op, operands.len())) && operands.iter().all(Term::is_valid)
            }
            leaf => LEAVES.iter().any(|entry| entry.0 == *leaf),
        }
    }

    fn parse<'a>(words: &mut impl Iterator<Item = &'a str>, depth: usize) -> Option<Term> {
        let word = words.next().filter(|_| depth < DEEPEST)?;
        if let Some((leaf, _)) = LEAVES.into_iter().find(|entry| entry.1 == word) {
            return Some(leaf);
        }
        let (op, count) = OPS.into_iter().find(|entry| entry.0.to_string() == word)?;
        let operands = (0..count).map(|_| Term::parse(words, depth + 1));
        Some(Term::Apply(op, operands.collect::<Option<_>>()?))
    }
}

impl Rule {
    /// That of a plain sum.
    pub fn sum() -> Rule {
        Rule { parts: vec![Term::Total(0) + Term::Next(0)], starts_from_zero: false }
    }

    /// Whether it depends on how many operands are behind the total or the element.
    pub fn counts(&self) -> bool {
        self.parts.iter().any(Term::counts)
    }

    pub(crate) fn is_valid(&self) -> bool {
        (1..=2).contains(&self.parts.len()) && self.parts.iter().all(Term::is_valid)
    }

    pub(crate) fn parse(text: &str) -> Option<Rule> {
        let rest = text.strip_prefix("0;");
        let part = |text: &str| {
            let mut words = text.split(['(', ',', ')']).filter(|word| !word.is_empty());
            Term::parse(&mut words, 0).filter(|_| words.next().is_none())
        };
        let parts = rest.unwrap_or(text).split(';').map(part).collect::<Option<_>>()?;
        Some(Rule { parts, starts_from_zero: rest.is_some() })
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Term::Apply(op, operands) = self {
            let operands: Vec<String> = operands.iter().map(Term::to_string).collect();
            return write!(f, "{op}({})", operands.join(","));
        }
        f.write_str(LEAVES.iter().find(|entry| entry.0 == *self).map_or("?", |entry| entry.1))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let zero = self.starts_from_zero.then(|| "0".to_string());
        let parts: Vec<String> =
            zero.into_iter().chain(self.parts.iter().map(Term::to_string)).collect();
        f.write_str(&parts.join(";"))
    }
}
