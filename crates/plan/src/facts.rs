//! What is known of a value without running it: its range, its NaNs and its low bits.
//!
//! Bounds are found by running an op's own scalar meaning on the corners of its operands' ranges.
//! That is sound because rounding is monotonic.

use qfuse_ir::{DType, Math, Op, scalar};

/// Integers up to this size are exact in the `f64` bounds.
const EXACT: f64 = (1u64 << 53) as f64;
/// The floats that [`Facts::fits`] tracks, each with the size up to which it has every integer.
const TRACKED: [(DType, f64); 3] =
    [(DType::BF16, 256.0), (DType::F16, 2048.0), (DType::F32, 16777216.0)];

/// Properties that hold for every element of a value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Facts {
    /// No element but a NaN is less.
    pub lo: f64,
    /// No element but a NaN is greater.
    pub hi: f64,
    /// Whether an element may be NaN.
    pub nan: bool,
    /// Whether an element may be -0.
    pub negative_zero: bool,
    /// Every finite element is a whole number.
    pub whole: bool,
    /// One over any element is exact, as it is for a normal power of two, a zero or an infinity.
    pub exact_reciprocal: bool,
    /// Every NaN came from a bf16 or from an invalid operation, so on x86 its low half is zero.
    pub tidy_nan: bool,
    /// This many low bits of an integer are zero.
    pub low_zeros: u32,
    /// Bit `dtype` is set where that float type has every element.
    exact_in: u16,
}

fn bit(dtype: DType) -> u16 {
    1 << dtype as u16
}

impl Facts {
    /// What the dtype alone says.
    pub fn of(dtype: DType) -> Facts {
        let float = dtype.is_float();
        let (lo, hi) = match dtype {
            DType::E8M0 => (2f64.powi(-127), 2f64.powi(127)),
            DType::E4M3 | DType::E4M3Fnuz | DType::E5M2Fnuz => {
                let largest = dtype.minifloat().map_or(f32::INFINITY, |format| format.largest());
                (-largest as f64, largest as f64)
            }
            _ if float => (f64::NEG_INFINITY, f64::INFINITY),
            _ => (dtype.int_range().0 as f64, dtype.int_range().1 as f64),
        };
        let wider = match dtype.size() {
            1 => bit(DType::BF16) | bit(DType::F32),
            2 => bit(DType::F32),
            _ => 0,
        };
        Facts {
            lo,
            hi,
            nan: float,
            negative_zero: float && lo < 0.0,
            whole: !float,
            exact_reciprocal: dtype == DType::E8M0,
            tidy_nan: !float || dtype == DType::BF16,
            low_zeros: 0,
            exact_in: if float { bit(dtype) | wider } else { 0 },
        }
    }

    pub(crate) fn constant(dtype: DType, bits: u64) -> Facts {
        let value = scalar::to_f64(dtype, bits);
        if value.is_nan() || (dtype.is_int() && value.abs() >= EXACT) {
            return Facts::of(dtype);
        }
        let holds = |t: &DType| scalar::to_f64(*t, scalar::from_f64(*t, value)) == value;
        let power_of_two =
            value.to_bits() << 12 == 0 && (2f64.powi(-126)..=2f64.powi(126)).contains(&value.abs());
        Facts {
            lo: value,
            hi: value,
            nan: false,
            negative_zero: value == 0.0 && value.is_sign_negative(),
            whole: value.trunc() == value,
            exact_reciprocal: dtype.is_float() && power_of_two,
            tidy_nan: true,
            low_zeros: if dtype.is_int() { bits.trailing_zeros().min(dtype.bits()) } else { 0 },
            exact_in: TRACKED.iter().map(|entry| entry.0).filter(holds).map(bit).sum(),
        }
    }

    /// What holds for each of some constants.
    pub(crate) fn constants(dtype: DType, bits: &[u64]) -> Facts {
        let each = bits.iter().map(|&bits| Facts::constant(dtype, bits));
        each.reduce(|all, next| all.either(&next)).unwrap_or(Facts::of(dtype))
    }

    /// What the dtype says, narrowed to `lo..=hi` if those bounds are sound for it.
    pub(crate) fn between(dtype: DType, lo: f64, hi: f64) -> Facts {
        let any = Facts::of(dtype);
        let exact = lo >= any.lo && hi <= any.hi && lo.abs().max(hi.abs()) < EXACT;
        if lo <= hi && (dtype.is_float() || exact) { Facts { lo, hi, ..any } } else { any }
    }

    /// These facts, with better knowledge of whether an element may be NaN.
    pub fn with_nan(self, nan: bool) -> Facts {
        Facts { nan, tidy_nan: self.tidy_nan || !nan, ..self }
    }

    /// The greatest magnitude.
    pub fn size(&self) -> f64 {
        self.lo.abs().max(self.hi.abs())
    }

    /// Whether an element may be a zero of either sign.
    pub fn may_be_zero(&self) -> bool {
        self.lo <= 0.0 && self.hi >= 0.0
    }

    /// Whether `dtype` has the value of every element.
    pub fn fits(&self, dtype: DType) -> bool {
        if !dtype.is_float() {
            let (lo, hi) = dtype.int_range();
            return self.whole && !self.nan && self.lo >= lo as f64 && self.hi <= hi as f64;
        }
        let has_integers = TRACKED.iter().any(|&(t, limit)| t == dtype && self.size() <= limit);
        let in_f64 = dtype == DType::F64 && (self.exact_in != 0 || self.size() < EXACT);
        self.exact_in & bit(dtype) != 0 || in_f64 || (self.whole && has_integers)
    }

    /// These facts, of a value that fits each tracked float type that `other` does.
    pub(crate) fn as_exact_as(self, other: &Facts) -> Facts {
        let types = TRACKED.iter().map(|entry| entry.0).filter(|&t| other.fits(t));
        Facts { exact_in: self.exact_in | types.map(bit).sum::<u16>(), ..self }
    }

    /// What holds for an element that comes from either value.
    fn either(&self, other: &Facts) -> Facts {
        let both = TRACKED.iter().map(|entry| entry.0).filter(|&t| self.fits(t) && other.fits(t));
        Facts {
            lo: self.lo.min(other.lo),
            hi: self.hi.max(other.hi),
            nan: self.nan || other.nan,
            negative_zero: self.negative_zero || other.negative_zero,
            whole: self.whole && other.whole,
            exact_reciprocal: self.exact_reciprocal && other.exact_reciprocal,
            tidy_nan: self.tidy_nan && other.tidy_nan,
            low_zeros: self.low_zeros.min(other.low_zeros),
            exact_in: both.map(bit).sum(),
        }
    }

    /// The facts of an op's result. `from` is the dtype of its first operand.
    pub(crate) fn apply(op: Op, from: DType, to: DType, args: &[Facts]) -> Facts {
        let mut facts = match op {
            Op::Select => args[1].either(&args[2]),
            Op::Cast(_) => cast(from, to, &args[0]),
            Op::Bitcast(_) => bitcast(from, to, &args[0]),
            Op::Philox(_) => Facts::of(to),
            _ if to == DType::Bool => Facts::of(to),
            Op::Min | Op::Max | Op::Minimum | Op::Maximum => extreme(op, &args[0], &args[1]),
            _ if to.is_int() => integer(op, to, &args[0], args.last().unwrap_or(&args[0])),
            _ => float(op, to, args),
        };
        facts.negative_zero &= facts.may_be_zero();
        facts.tidy_nan |= !facts.nan;
        facts
    }

    /// The facts of a reduction of `count` elements.
    pub(crate) fn reduce(op: Op, dtype: DType, of: &Facts, count: i64) -> Facts {
        match op {
            Op::Add if dtype.is_int() => {
                Facts::between(dtype, of.lo * count as f64, of.hi * count as f64)
            }
            Op::Add => {
                let lo = if of.lo >= 0.0 { 0.0 } else { f64::NEG_INFINITY };
                Facts { lo, tidy_nan: of.tidy_nan, ..Facts::of(dtype) }
            }
            _ => *of,
        }
    }
}

/// The least and greatest of some results. A NaN among them makes the range unknown.
fn hull(results: impl IntoIterator<Item = f64>) -> (f64, f64) {
    results.into_iter().fold((f64::INFINITY, f64::NEG_INFINITY), |(lo, hi), value| {
        if value.is_nan() {
            (f64::NEG_INFINITY, f64::INFINITY)
        } else {
            (lo.min(value), hi.max(value))
        }
    })
}

fn corners(a: &Facts, b: &Facts, f: impl Fn(f64, f64) -> f64) -> (f64, f64) {
    hull([f(a.lo, b.lo), f(a.lo, b.hi), f(a.hi, b.lo), f(a.hi, b.hi)])
}

fn magnitudes(a: &Facts) -> (f64, f64) {
    (if a.may_be_zero() { 0.0 } else { a.lo.abs().min(a.hi.abs()) }, a.size())
}

fn cast(from: DType, to: DType, a: &Facts) -> Facts {
    if !to.is_float() {
        let (lo, hi) = if a.nan { (f64::NAN, f64::NAN) } else { (a.lo.trunc(), a.hi.trunc()) };
        let low_zeros = if from.is_int() { a.low_zeros.min(to.bits()) } else { 0 };
        return Facts { low_zeros, ..Facts::between(to, lo, hi) };
    }
    let any = Facts::of(to);
    let tidy_nan = to == DType::BF16 || from == DType::BF16;
    if a.fits(to) {
        return Facts { exact_in: a.exact_in | any.exact_in, tidy_nan, low_zeros: 0, ..*a };
    }
    if matches!(to, DType::E8M0 | DType::E4M3Fnuz | DType::E5M2Fnuz) {
        return any;
    }
    let round = |value| scalar::to_f64(to, scalar::from_f64(to, value));
    // A wide integer bound is rounded already, and rounding it again could move it inwards.
    let (lo, hi) = if from.is_int() && a.size() >= EXACT { (-1e19, 1e19) } else { (a.lo, a.hi) };
    let negative_zero = from.is_float() && (a.negative_zero || a.lo < 0.0);
    Facts {
        lo: round(lo),
        hi: round(hi),
        nan: a.nan,
        whole: a.whole,
        negative_zero,
        tidy_nan,
        ..any
    }
}

/// Positive floats are in the same order as their bits.
fn bitcast(from: DType, to: DType, a: &Facts) -> Facts {
    let is_positive = a.lo > 0.0 && !a.nan;
    let facts = match (from, to) {
        (DType::F32, DType::I32) if is_positive => {
            let [lo, hi] = [a.lo, a.hi].map(|bound| (bound as f32).to_bits().into());
            Facts::between(to, lo, hi)
        }
        (DType::I32, DType::F32) if is_positive && a.hi <= f32::INFINITY.to_bits().into() => {
            let [lo, hi] = [a.lo, a.hi].map(|bound| f32::from_bits(bound as u32).into());
            Facts { negative_zero: false, ..Facts::between(to, lo, hi).with_nan(false) }
        }
        _ => Facts::of(to),
    };
    let is_power = to == DType::F32 && a.low_zeros >= 23;
    if is_power { Facts { exact_reciprocal: true, nan: false, ..facts } } else { facts }
}

fn extreme(op: Op, a: &Facts, b: &Facts) -> Facts {
    let greater = matches!(op, Op::Max | Op::Maximum);
    let (mut lo, mut hi) = corners(a, b, if greater { f64::max } else { f64::min });
    let ordered = matches!(op, Op::Min | Op::Max);
    if ordered && a.nan {
        (lo, hi) = (lo.min(b.lo), hi.max(b.hi));
    }
    Facts { lo, hi, nan: b.nan || (a.nan && !ordered), ..a.either(b) }
}

fn integer(op: Op, dtype: DType, a: &Facts, b: &Facts) -> Facts {
    let natural = a.lo >= 0.0 && b.lo >= 0.0;
    let counts = b.lo >= 0.0 && b.hi < dtype.bits() as f64;
    let unknown = (f64::NAN, f64::NAN);
    let (lo, hi) = match op {
        _ if a.size().max(b.size()) >= EXACT && op != Op::And => unknown,
        Op::Neg => (-a.hi, -a.lo),
        Op::Abs => magnitudes(a),
        Op::Not => (-a.hi - 1.0, -a.lo - 1.0),
        Op::Add => corners(a, b, |x, y| x + y),
        Op::Sub => corners(a, b, |x, y| x - y),
        Op::Mul => corners(a, b, |x, y| x * y),
        Op::Div | Op::Rem if natural => (0.0, a.hi),
        // A mask that clears only low bits rounds down.
        Op::And
            if natural
                && b.lo == b.hi
                && b.hi < EXACT / 2.0
                && a.hi < b.lo + f64::from(b.low_zeros).exp2()
                && (b.lo as u64 + (1 << b.low_zeros.min(53))).is_power_of_two() =>
        {
            corners(a, b, |x, mask| (x as u64 & mask as u64) as f64)
        }
        Op::And if natural => (0.0, a.hi.min(b.hi)),
        Op::And if a.lo >= 0.0 => (0.0, a.hi),
        Op::And if b.lo >= 0.0 => (0.0, b.hi),
        Op::Or | Op::Xor if natural => {
            (0.0, ((a.hi.max(b.hi) as u64 + 1).next_power_of_two() - 1) as f64)
        }
        Op::MinU if natural => corners(a, b, f64::min),
        Op::MinU if b.lo >= 0.0 => (0.0, b.hi),
        Op::MaxU if natural => corners(a, b, f64::max),
        Op::Shl if counts => corners(a, b, |x, y| x * y.exp2()),
        Op::Shr if counts => corners(a, b, |x, y| (x / y.exp2()).floor()),
        Op::ShrU if counts && natural => corners(a, b, |x, y| (x / y.exp2()).floor()),
        Op::ShrU if counts => (0.0, ((dtype.mask() >> b.lo as u32) as f64)),
        Op::Shr => (a.lo.min(0.0), a.hi.max(0.0)),
        _ => unknown,
    };
    let low_zeros = match op {
        Op::Shl if counts => a.low_zeros + b.lo as u32,
        Op::Mul => a.low_zeros + b.low_zeros,
        Op::And => a.low_zeros.max(b.low_zeros),
        Op::Add | Op::Sub | Op::Or | Op::Xor => a.low_zeros.min(b.low_zeros),
        _ => 0,
    };
    Facts { low_zeros: low_zeros.min(dtype.bits()), ..Facts::between(dtype, lo, hi) }
}

fn float(op: Op, dtype: DType, args: &[Facts]) -> Facts {
    let (a, b) = (&args[0], args.last().unwrap_or(&args[0]));
    let run = |x, y| {
        let args = [scalar::from_f64(dtype, x), scalar::from_f64(dtype, y), 0];
        scalar::to_f64(dtype, scalar::eval(op, dtype, args))
    };
    let any = Facts { tidy_nan: args.iter().all(|arg| arg.tidy_nan), ..Facts::of(dtype) };
    let finite = args.iter().all(|arg| !arg.nan && arg.size().is_finite());
    match op {
        Op::Neg => Facts {
            lo: -a.hi,
            hi: -a.lo,
            negative_zero: true,
            exact_in: a.exact_in & !bit(DType::E8M0),
            ..*a
        },
        Op::Abs => Facts { lo: magnitudes(a).0, hi: a.size(), negative_zero: false, ..*a },
        Op::Round | Op::Floor | Op::Ceil | Op::Trunc => Facts {
            lo: run(a.lo, 0.0),
            hi: run(a.hi, 0.0),
            whole: true,
            negative_zero: a.negative_zero || a.lo < 0.0,
            exact_reciprocal: false,
            exact_in: a.exact_in & TRACKED.iter().map(|entry| bit(entry.0)).sum::<u16>(),
            ..*a
        },
        Op::Add | Op::Sub | Op::Mul => {
            let (lo, hi) = corners(a, b, run);
            let negative_zero = match op {
                Op::Add => a.negative_zero && b.negative_zero,
                Op::Sub => a.negative_zero,
                _ => a.lo < 0.0 || b.lo < 0.0 || a.negative_zero || b.negative_zero,
            };
            Facts { lo, hi, nan: !finite, whole: a.whole && b.whole, negative_zero, ..any }
        }
        Op::Div if !b.may_be_zero() => {
            let (lo, hi) = corners(a, b, run);
            Facts { lo, hi, nan: !finite, ..any }
        }
        Op::Sqrt => {
            Facts { lo: 0.0, nan: a.nan || a.lo < 0.0, negative_zero: a.negative_zero, ..any }
        }
        Op::Math(Math::Exp | Math::Exp2) => Facts { lo: 0.0, negative_zero: false, ..any },
        Op::Math(Math::Rsqrt) => any,
        Op::Math(_) | Op::Library(..) | Op::Rem => Facts::of(dtype),
        _ => any,
    }
}
