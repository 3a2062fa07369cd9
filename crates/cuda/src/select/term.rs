//! C expressions over the elements of values, with no word yet on where a thread keeps those.

use std::fmt::Display;

use qfuse_plan::ValueId;

/// A value's element, this many positions further along the axis that a word runs along.
pub type Lane = (ValueId, i64);

#[derive(Clone, Debug)]
pub enum Term {
    Element(Lane),
    Literal(String),
    Call(String, Vec<Term>),
    Infix(&'static str, Box<[Term; 2]>),
}

impl Term {
    pub fn call(name: impl Display, operands: impl IntoIterator<Item = Term>) -> Term {
        Term::Call(name.to_string(), operands.into_iter().collect())
    }

    pub fn word(bits: u32) -> Term {
        Term::Literal(format!("{bits:#x}u"))
    }

    pub fn infix(self, symbol: &'static str, right: Term) -> Term {
        Term::Infix(symbol, Box::new([self, right]))
    }

    /// The values that it reads.
    pub fn inputs(&self) -> Vec<ValueId> {
        match self {
            Term::Element((id, _)) => vec![*id],
            Term::Literal(_) => Vec::new(),
            Term::Call(_, operands) => operands.iter().flat_map(Term::inputs).collect(),
            Term::Infix(_, operands) => operands.iter().flat_map(Term::inputs).collect(),
        }
    }

    pub fn spell(&self, element: &impl Fn(Lane) -> String) -> String {
        match self {
            Term::Element(lane) => element(*lane),
            Term::Literal(text) => text.clone(),
            Term::Call(name, operands) => {
                let operands: Vec<String> = operands.iter().map(|x| x.spell(element)).collect();
                format!("{name}({})", operands.join(", "))
            }
            Term::Infix(symbol, sides) => {
                format!("({} {symbol} {})", sides[0].spell(element), sides[1].spell(element))
            }
        }
    }
}
