//! The primitive elementwise ops and their typing rules. Their meaning is in [`crate::scalar`].

use std::fmt;

use crate::DType;

/// A library function. Its last bits belong to the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Math {
    Rsqrt,
    Exp,
    Exp2,
    Log,
    Log2,
    Tanh,
    Erf,
    Sin,
    Cos,
    Log1p,
    Expm1,
    Pow,
    /// Only as a [`Library`] has it, which may be another value than [`Op::Sqrt`].
    Sqrt,
    /// Only as a [`Library`] has it, for a target that lacks [`Op::Rem`] of floats.
    Fmod,
}

/// Whose bits a function has. A CPU has all but the last, in a process that has loaded the library.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Library {
    /// Intel's vector mathematics, at high accuracy.
    Mkl,
    /// Sleef's vector routines that are within one unit in the last place.
    Sleef,
    /// The C library. A NaN first operand gives NaN, and costs no call.
    C,
    /// The C library's `F64` power of an `F32` to an `F64`, rounded to `F32`.
    Rounded,
    /// A GPU's quick approximations, such as `__sinf`.
    Intrinsic,
}

const LIBRARIES: [(Library, &str); 5] = [
    (Library::Mkl, "mkl"),
    (Library::Sleef, "sleef"),
    (Library::C, "c"),
    (Library::Rounded, "rounded"),
    (Library::Intrinsic, "intrinsic"),
];

impl Math {
    /// Its name in the C library.
    pub fn name(self) -> &'static str {
        let name = OPS.iter().find(|entry| entry.0 == self.op()).map_or("", |entry| entry.1);
        if self == Math::Fmod { "fmod" } else { name }
    }

    /// The op that it is, with no library named.
    pub fn op(self) -> Op {
        match self {
            Math::Sqrt => Op::Sqrt,
            Math::Fmod => Op::Rem,
            _ => Op::Math(self),
        }
    }
}

/// An elementwise op. Floats round to nearest even and keep subnormals; integers wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Op {
    /// Converts the value. A float is truncated to an integer, and the result is unspecified for
    /// NaN and for values that don't fit.
    Cast(DType),
    /// Keeps the bits.
    Bitcast(DType),
    Neg,
    Abs,
    Not,
    /// To the nearest whole number, with ties to even.
    Round,
    Floor,
    Ceil,
    Trunc,
    Sqrt,
    Math(Math),
    Library(Library, Math),
    Add,
    Sub,
    Mul,
    /// Integers truncate, and give 0 for a divisor of 0.
    Div,
    /// The remainder with the sign of the dividend.
    Rem,
    /// `a < b ? a : b`, so NaN on either side and equal zeros give `b`.
    Min,
    /// `a > b ? a : b`.
    Max,
    /// IEEE 754 `minimum`: NaN propagates and -0 is less than +0.
    Minimum,
    /// IEEE 754 `maximum`.
    Maximum,
    /// The lesser, with the bits read as unsigned.
    MinU,
    /// The greater, with the bits read as unsigned.
    MaxU,
    And,
    Or,
    Xor,
    /// A count that is negative or at least the width shifts every bit out, in all three shifts.
    Shl,
    /// Fills with the sign.
    Shr,
    /// Fills with zeros.
    ShrU,
    Eq,
    Ne,
    Lt,
    Le,
    /// `a * b + c` with one rounding.
    Fma,
    /// `a ? b : c`.
    Select,
    /// This word of the [block](crate::philox::block) for three `I64`s, as an `I32`.
    Philox(u8),
}

#[derive(Clone, Copy)]
enum Domain {
    Float,
    Int,
    Number,
    Bits,
}

use Domain::*;

const OPS: [(Op, &str, usize, Domain); 43] = [
    (Op::Neg, "neg", 1, Number),
    (Op::Abs, "abs", 1, Number),
    (Op::Not, "not", 1, Bits),
    (Op::Round, "round", 1, Float),
    (Op::Floor, "floor", 1, Float),
    (Op::Ceil, "ceil", 1, Float),
    (Op::Trunc, "trunc", 1, Float),
    (Op::Sqrt, "sqrt", 1, Float),
    (Op::Math(Math::Rsqrt), "rsqrt", 1, Float),
    (Op::Math(Math::Exp), "exp", 1, Float),
    (Op::Math(Math::Exp2), "exp2", 1, Float),
    (Op::Math(Math::Log), "log", 1, Float),
    (Op::Math(Math::Log2), "log2", 1, Float),
    (Op::Math(Math::Tanh), "tanh", 1, Float),
    (Op::Math(Math::Erf), "erf", 1, Float),
    (Op::Math(Math::Sin), "sin", 1, Float),
    (Op::Math(Math::Cos), "cos", 1, Float),
    (Op::Math(Math::Log1p), "log1p", 1, Float),
    (Op::Math(Math::Expm1), "expm1", 1, Float),
    (Op::Math(Math::Pow), "pow", 2, Float),
    (Op::Add, "add", 2, Number),
    (Op::Sub, "sub", 2, Number),
    (Op::Mul, "mul", 2, Number),
    (Op::Div, "div", 2, Number),
    (Op::Rem, "rem", 2, Number),
    (Op::Min, "min", 2, Number),
    (Op::Max, "max", 2, Number),
    (Op::Minimum, "minimum", 2, Float),
    (Op::Maximum, "maximum", 2, Float),
    (Op::MinU, "minu", 2, Int),
    (Op::MaxU, "maxu", 2, Int),
    (Op::And, "and", 2, Bits),
    (Op::Or, "or", 2, Bits),
    (Op::Xor, "xor", 2, Bits),
    (Op::Shl, "shl", 2, Int),
    (Op::Shr, "shr", 2, Int),
    (Op::ShrU, "shru", 2, Int),
    (Op::Eq, "eq", 2, Number),
    (Op::Ne, "ne", 2, Number),
    (Op::Lt, "lt", 2, Number),
    (Op::Le, "le", 2, Number),
    (Op::Fma, "fma", 3, Float),
    (Op::Select, "select", 3, Number),
];

impl Op {
    /// The type of the result, or `None` where the op doesn't take these operands.
    pub fn result(self, args: &[DType]) -> Option<DType> {
        match (self, args) {
            (Op::Cast(to), &[from]) => {
                let number = |t: DType| t != DType::Bool && t == t.widened();
                let direct = (number(from) && number(to))
                    || (from.is_int() && to.is_int())
                    || from.widened() == to
                    || to.widened() == from
                    || (from == DType::Bool && to == DType::I32);
                direct.then_some(to)
            }
            (Op::Bitcast(to), &[from]) => {
                (from.size() == to.size() && from != DType::Bool && to != DType::Bool).then_some(to)
            }
            (Op::Select, &[DType::Bool, a, b]) => (a == b && a == a.widened()).then_some(a),
            (Op::Library(Library::Rounded, Math::Pow), [DType::F32, DType::F64]) => {
                Some(DType::F32)
            }
            (Op::Library(Library::Intrinsic, Math::Sin | Math::Cos), [DType::F32]) => {
                Some(DType::F32)
            }
            (Op::Philox(0..4), [DType::I64, DType::I64, DType::I64]) => Some(DType::I32),
            (
                Op::Cast(_)
                | Op::Bitcast(_)
                | Op::Select
                | Op::Library(Library::Rounded | Library::Intrinsic, _),
                _,
            ) => None,
            (Op::Library(_, function), _) => {
                function.op().result(args).filter(|dtype| dtype.is_float())
            }
            _ => {
                let &(_, _, arity, domain) = OPS.iter().find(|entry| entry.0 == self)?;
                let dtype = *args.first()?;
                let in_domain = match domain {
                    Float => dtype.is_float(),
                    Int => dtype.is_int(),
                    Number => dtype != DType::Bool,
                    Bits => !dtype.is_float(),
                };
                let alike = args.len() == arity && args.iter().all(|&t| t == dtype.widened());
                (in_domain && alike).then_some(if self.compares() { DType::Bool } else { dtype })
            }
        }
    }

    /// Whether this is a comparison.
    pub fn compares(self) -> bool {
        matches!(self, Op::Eq | Op::Ne | Op::Lt | Op::Le)
    }

    /// The bits that a reduction with this op starts from, or `None` if it can't reduce `dtype`.
    ///
    /// A reduction combines its elements in any order, and the sign of a zero that comes out of
    /// `Minimum` or `Maximum` is unspecified.
    pub fn identity(self, dtype: DType) -> Option<u64> {
        self.result(&[dtype, dtype])?;
        match self {
            Op::Add | Op::MaxU => Some(0),
            Op::MinU => Some(dtype.mask()),
            Op::Min if dtype.is_int() => Some(dtype.mask() >> 1),
            Op::Max if dtype.is_int() => Some((dtype.mask() >> 1) + 1),
            Op::Minimum => Some(crate::scalar::from_f64(dtype, f64::INFINITY)),
            Op::Maximum => Some(crate::scalar::from_f64(dtype, f64::NEG_INFINITY)),
            _ => None,
        }
    }

    /// The op that the text form spells `name`, given the dtype of its result.
    pub fn from_name(name: &str, result: DType) -> Option<Op> {
        match name {
            "cast" => Some(Op::Cast(result)),
            "bitcast" => Some(Op::Bitcast(result)),
            _ if name.starts_with("philox") => {
                name.strip_prefix("philox")?.parse().ok().map(Op::Philox)
            }
            _ if name.contains('.') => {
                let (library, function) = name.split_once('.')?;
                let library = LIBRARIES.iter().find(|entry| entry.1 == library)?.0;
                let own = OPS
                    .iter()
                    .filter_map(|entry| if let Op::Math(own) = entry.0 { Some(own) } else { None });
                let mut all = own.chain([Math::Sqrt, Math::Fmod]);
                all.find(|each| each.name() == function)
                    .map(|function| Op::Library(library, function))
            }
            _ => OPS.iter().find(|entry| entry.1 == name).map(|entry| entry.0),
        }
    }

    /// Every op but the conversions, Philox and a library's, with its number of operands.
    pub fn all() -> impl Iterator<Item = (Op, usize)> {
        OPS.iter().map(|entry| (entry.0, entry.2))
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Op::Library(library, function) = self {
            return write!(f, "{}.{}", LIBRARIES[*library as usize].1, function.name());
        }
        if let Op::Philox(word) = self {
            return write!(f, "philox{word}");
        }
        f.write_str(match OPS.iter().find(|entry| entry.0 == *self) {
            Some(entry) => entry.1,
            None if matches!(self, Op::Cast(_)) => "cast",
            None => "bitcast",
        })
    }
}
