//! Finds a chain's steps: it is run on a range of floats, which is halved until the result is one value.

use qfuse_ir::{DType, Op, scalar};

/// The most steps, and the most ranges that are tried in finding them.
pub const MOST_STEPS: usize = 32;
const MOST_TRIES: u32 = 4096;
const SIGN: u32 = 1 << 31;
const INFINITY: u32 = f32::INFINITY.to_bits();

/// A function of one `F32`, apart from any kernel.
#[derive(PartialEq, Eq, Hash)]
pub struct Chain {
    /// Operands count from the argument, which comes before these. The last is the result.
    pub links: Vec<Link>,
    pub dtype: DType,
    /// The bits of the least and the greatest argument.
    pub bounds: [u32; 2],
    pub may_be_nan: bool,
    /// The bits of a NaN argument and of a NaN from arithmetic, where they are known.
    pub given_nan: Option<u32>,
    pub made_nan: Option<u32>,
}

#[derive(PartialEq, Eq, Hash)]
pub enum Link {
    Const(DType, u64),
    Apply {
        op: Op,
        /// That of the first operand, and that of the result.
        dtypes: [DType; 2],
        operands: Vec<usize>,
        /// Whether only low bits are used, which are 0 for a converted NaN on every target.
        is_narrowed: bool,
    },
}

/// From `start` on, the function has these bits.
#[derive(Clone, Copy, PartialEq)]
pub struct Step {
    pub start: f32,
    pub bits: u64,
}

pub struct Steps {
    /// By growing size, for arguments with a clear sign bit and for the sizes of the others.
    pub positive: Vec<Step>,
    pub negative: Vec<Step>,
    pub of_nan: Option<u64>,
    /// Whether the result for NaN depends on its bits.
    pub varies_with_nan: bool,
}

/// What a value may be. Ends are included, and -0 is below +0.
#[derive(Clone, Copy, PartialEq)]
enum Range {
    Ints(i64, i64),
    Floats(f64, f64),
    /// With the range of its bits, all of one sign, if it is known.
    Nan(Option<(u32, u32)>),
    Any,
}

struct Search<'a> {
    chain: &'a Chain,
    tries: u32,
    values: Vec<Range>,
}

pub fn steps_of(chain: &Chain) -> Option<Steps> {
    let mut search = Search { chain, tries: 0, values: Vec::new() };
    let [mut positive, mut negative, mut nans] = [const { Vec::new() }; 3];
    let [lo, hi] = chain.bounds.map(f32::from_bits);
    let sizes = |lo: f32, hi: f32| (lo.max(0.0).abs().to_bits(), hi.abs().to_bits());
    for (sign, (lo, hi), steps) in [(0, (lo, hi), &mut positive), (SIGN, (-hi, -lo), &mut negative)]
    {
        if hi >= 0.0 {
            let (least, most) = sizes(lo, hi);
            search.halve(sign, sign | !SIGN, (sign | least, sign | most), steps)?;
        }
    }
    let is_known = match chain.given_nan {
        _ if !chain.may_be_nan => Some(()),
        Some(bits) => search.halve(bits, bits, (bits, bits), &mut nans),
        None => [0, SIGN].into_iter().try_for_each(|sign| {
            search.halve(sign, sign | !SIGN, (sign | (INFINITY + 1), sign | !SIGN), &mut nans)
        }),
    };
    let varies_with_nan = is_known.is_none() || nans.len() > 1;
    let of_nan = nans.first().filter(|_| !varies_with_nan).map(|nan| nan.bits);
    Some(Steps { positive, negative, of_nan, varies_with_nan })
}

impl Search<'_> {
    /// Adds the steps of the arguments with bits from `lo` to `hi` that are also `within` a range.
    fn halve(&mut self, lo: u32, hi: u32, within: (u32, u32), steps: &mut Vec<Step>) -> Option<()> {
        let (first, last) = (lo.max(within.0), hi.min(within.1));
        if first > last {
            return Some(());
        }
        self.tries += 1;
        if let Some(bits) = self.run(floats(first, last)) {
            if steps.last().is_none_or(|step| step.bits != bits) {
                steps.push(Step { start: f32::from_bits(first & !SIGN), bits });
            }
            return (steps.len() <= MOST_STEPS).then_some(());
        }
        (first < last && self.tries < MOST_TRIES).then_some(())?;
        let middle = lo + (hi - lo) / 2;
        self.halve(lo, middle, within, steps)?;
        self.halve(middle + 1, hi, within, steps)
    }

    /// The result's bits, if they are the same for each argument.
    fn run(&mut self, argument: Range) -> Option<u64> {
        self.values.clear();
        self.values.push(argument);
        for link in &self.chain.links {
            self.values.push(match link {
                &Link::Const(dtype, bits) => hull(dtype, [bits]),
                Link::Apply { op, dtypes, operands, is_narrowed } => {
                    let args = [0, 1, 2].map(|n| self.values[operands[n.min(operands.len() - 1)]]);
                    match (op, args[0]) {
                        (Op::Cast(DType::I32), Range::Nan(_)) if *is_narrowed => Range::Ints(0, 0),
                        (Op::Eq | Op::Ne, Range::Floats(..)) if operands[0] == operands[1] => {
                            truth(*op == Op::Eq, *op == Op::Ne)
                        }
                        _ => apply(*op, *dtypes, args, self.chain.made_nan),
                    }
                }
            });
        }
        ends(self.chain.dtype, *self.values.last()?)
            .filter(|ends| ends[0] == ends[1])
            .map(|ends| ends[0])
    }
}

/// The `F32`s with these bits, which have one sign.
fn floats(lo: u32, hi: u32) -> Range {
    match [lo, hi].map(|bits| f32::from_bits(bits).is_nan()) {
        [true, true] => Range::Nan(Some((lo, hi))),
        _ => hull(DType::F32, [lo.into(), hi.into()]),
    }
}

fn ends(dtype: DType, range: Range) -> Option<[u64; 2]> {
    match range {
        Range::Ints(lo, hi) => Some([lo, hi].map(|end| end as u64 & dtype.mask())),
        Range::Floats(lo, hi) => Some([lo, hi].map(|end| scalar::from_f64(dtype, end))),
        _ => None,
    }
}

fn hull<const N: usize>(dtype: DType, all: [u64; N]) -> Range {
    if !dtype.is_float() {
        let values = all.map(|bits| scalar::to_i64(dtype, bits));
        return Range::Ints(
            values.into_iter().fold(i64::MAX, i64::min),
            values.into_iter().fold(i64::MIN, i64::max),
        );
    }
    let mut values = all.map(|bits| scalar::to_f64(dtype, bits));
    values.sort_unstable_by(f64::total_cmp);
    if values.iter().any(|x| x.is_nan()) {
        Range::Any
    } else {
        Range::Floats(values[0], values[N - 1])
    }
}

fn truth(always: bool, never: bool) -> Range {
    Range::Ints(always.into(), (!never).into())
}

/// An op's last operand is repeated to make three.
fn apply(op: Op, [from, to]: [DType; 2], args: [Range; 3], nan: Option<u32>) -> Range {
    match (op, args) {
        (Op::Select, [Range::Ints(1, 1), yes, _]) => yes,
        (Op::Select, [Range::Ints(0, 0), _, no]) => no,
        (Op::And, [Range::Ints(0, 0), ..] | [_, Range::Ints(0, 0), _]) => Range::Ints(0, 0),
        (Op::Select | Op::Math(_) | Op::Library(..) | Op::Philox(_) | Op::Rem, _) => Range::Any,
        _ if args.contains(&Range::Any) => Range::Any,
        _ if args.iter().any(|arg| matches!(arg, Range::Nan(_))) => on_nan(op, to, args, nan),
        (_, [Range::Ints(a, b), Range::Ints(c, d), _]) if op.compares() => {
            compare(op, (a, b), (c, d))
        }
        (_, [Range::Floats(a, b), Range::Floats(c, d), _]) if op.compares() => {
            compare(op, (a, b), (c, d))
        }
        (_, [Range::Ints(a, b), Range::Ints(c, d), _]) => on_ints(op, [from, to], (a, b), (c, d)),
        _ => on_floats(op, [from, to], args),
    }
}

fn compare<T: PartialOrd>(op: Op, (a, b): (T, T), (c, d): (T, T)) -> Range {
    let (same, apart) = (a == d && b == c, b < c || d < a);
    match op {
        Op::Lt => truth(b < c, a >= d),
        Op::Le => truth(b <= c, a > d),
        Op::Eq => truth(same, apart),
        _ => truth(apart, same),
    }
}

fn on_nan(op: Op, to: DType, args: [Range; 3], nan: Option<u32>) -> Range {
    match (op, args[0]) {
        _ if op.compares() => truth(op == Op::Ne, op != Op::Ne),
        (Op::Min | Op::Max, _) if matches!(args[1], Range::Floats(..)) => args[1],
        (Op::Bitcast(DType::I32), Range::Nan(Some((lo, hi)))) => hull(to, [lo.into(), hi.into()]),
        // A target may or may not take these two for arithmetic.
        (Op::Abs, Range::Nan(Some((lo, hi)))) if nan.is_none_or(|nan| (lo, hi) == (nan, nan)) => {
            Range::Nan(Some((lo & !SIGN, hi & !SIGN)))
        }
        (Op::Add | Op::Sub | Op::Mul | Op::Div | Op::Fma | Op::Minimum | Op::Maximum, _)
            if to == DType::F32 =>
        {
            Range::Nan(nan.map(|bits| (bits, bits)))
        }
        (Op::Bitcast(_) | Op::Cast(DType::E4M3Fnuz | DType::E5M2Fnuz), _) => Range::Any,
        _ if to.is_float() => Range::Nan(None),
        _ => Range::Any,
    }
}

/// The results for each choice of ends. They bound the others if the op is monotonic in each operand.
fn corners(op: Op, [from, to]: [DType; 2], args: [Range; 3]) -> Range {
    let [Some(a), Some(b), Some(c)] = args.map(|arg| ends(from, arg)) else { return Range::Any };
    let at = |n: usize| scalar::eval(op, from, [a[n & 1], b[n >> 1 & 1], c[n >> 2]]);
    match op {
        Op::Fma => hull(to, [0, 1, 2, 3, 4, 5, 6, 7].map(at)),
        _ if b[0] == b[1] || matches!(op, Op::Cast(_) | Op::Bitcast(_)) => hull(to, [0, 1].map(at)),
        _ => hull(to, [0, 1, 2, 3].map(at)),
    }
}

fn on_floats(op: Op, dtypes @ [_, to]: [DType; 2], args: [Range; 3]) -> Range {
    let [Range::Floats(a, b), Range::Floats(c, d), _] = args else { return Range::Any };
    let has_zero = |lo: f64, hi: f64| lo <= 0.0 && hi >= 0.0;
    let is_monotonic = match op {
        // Both signs at once would hide a turn, or a zero of the other sign.
        _ if a.is_sign_negative() != b.is_sign_negative()
            || c.is_sign_negative() != d.is_sign_negative() =>
        {
            false
        }
        Op::Cast(DType::I32) => a > f64::from(i32::MIN) && b < f64::from(i32::MAX),
        Op::Cast(_) => matches!(to, DType::F64 | DType::F32 | DType::BF16 | DType::F16),
        Op::Bitcast(_) => to == DType::I32,
        Op::Div => !has_zero(c, d),
        _ => true,
    };
    if is_monotonic { corners(op, dtypes, args) } else { Range::Any }
}

fn on_ints(op: Op, dtypes @ [_, to]: [DType; 2], (a, b): (i64, i64), (c, d): (i64, i64)) -> Range {
    let args = [Range::Ints(a, b), Range::Ints(c, d), Range::Ints(c, d)];
    let keeps_sign = (a < 0) == (b < 0) && (c < 0) == (d < 0);
    let [a, b, c, d] = [a, b, c, d].map(i128::from);
    // The bits below the highest that differs between a range's ends may be anything.
    let loose = |lo: i128, hi: i128| (1i128 << (128 - (lo ^ hi).leading_zeros())) - 1;
    let (lo, hi) = match op {
        Op::Bitcast(DType::F32) if keeps_sign => return floats(a as u32, b as u32),
        Op::Bitcast(_) if to.is_float() => return Range::Any,
        _ if a == b && c == d => return corners(op, dtypes, args),
        Op::Cast(DType::F32 | DType::F64) | Op::Min | Op::Max | Op::Not => {
            return corners(op, dtypes, args);
        }
        Op::Shr | Op::ShrU if keeps_sign && c == d => return corners(op, dtypes, args),
        Op::Cast(_) | Op::Bitcast(_) if to.is_int() => (a, b),
        Op::Add => (a + c, b + d),
        Op::Sub => (a - d, b - c),
        Op::Neg => (-b, -a),
        Op::Mul if c == d => ((a * c).min(b * c), (a * c).max(b * c)),
        Op::Shl if c == d && (0..32).contains(&c) => (a << c, b << c),
        Op::And | Op::Or | Op::Xor if keeps_sign => {
            let (x, y) = (loose(a, b), loose(c, d));
            match op {
                Op::And => (a & !x & c & !y, (a | x) & (c | y)),
                Op::Or => (a & !x | c & !y, a | x | c | y),
                _ => ((a ^ c) & !(x | y), (a ^ c) | x | y),
            }
        }
        _ => return Range::Any,
    };
    let [low, high] = [lo, hi].map(|end| scalar::to_i64(to, end as u64 & to.mask()));
    // It is still a range if both ends wrap alike.
    if i128::from(high) - i128::from(low) == hi - lo { Range::Ints(low, high) } else { Range::Any }
}
