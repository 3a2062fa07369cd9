//! Arrays of scalars, and the loops over them that the Rust compiler vectorises.

use qfuse_ir::{DType, Math, Op, scalar};

/// The bits of some scalars, in 32-bit lanes wherever the dtype fits one.
#[derive(Clone)]
pub enum Array {
    Narrow(Vec<u32>),
    Wide(Vec<u64>),
}

pub trait Lane: Copy + Into<u64> {
    fn from_bits(bits: u64) -> Self;
    /// The elements of an array that has these lanes.
    fn of(array: &Array) -> &[Self];
    fn array(lanes: Vec<Self>) -> Array;
}

macro_rules! lane {
    ($lane:ty, $variant:ident) => {
        impl Lane for $lane {
            #[inline(always)]
            fn from_bits(bits: u64) -> Self {
                bits as Self
            }

            fn of(array: &Array) -> &[Self] {
                let Array::$variant(lanes) = array else { unreachable!("a dtype has one width") };
                lanes
            }

            fn array(lanes: Vec<Self>) -> Array {
                Array::$variant(lanes)
            }
        }
    };
}

lane!(u32, Narrow);
lane!(u64, Wide);

/// Evaluates `$body` with `$lane` as the type of a dtype's lanes.
macro_rules! with_lane {
    ($lane:ident = $dtype:expr, $body:expr) => {
        if $dtype.size() == 8 {
            type $lane = u64;
            $body
        } else {
            type $lane = u32;
            $body
        }
    };
}

pub(super) use with_lane;

/// Calls a function with the dtype, its other arguments and the op's meaning. Op and dtype are
/// constants where they are listed, which makes a tight loop for each. The rest share a slow one.
macro_rules! specialize {
    ($op:ident, $dtype:ident, $function:ident $args:tt; $($common:ident: $($name:ident $(($to:ident))?)*;)*) => {
        match ($op, $dtype) {
            $($((Op::$name $((DType::$to))?, DType::$common) => {
                const OP: Op = Op::$name $((DType::$to))?;
                const DTYPE: DType = DType::$common;
                specialize!(@call $function $args DTYPE, #[inline(always)] |bits| scalar::eval(OP, DTYPE, bits))
            })*)*
            _ => specialize!(@call $function $args $dtype, |bits| scalar::eval($op, $dtype, bits)),
        }
    };
    (@call $function:ident ($($arg:expr),*) $dtype:expr, $eval:expr) => {
        $function($dtype, $($arg,)* $eval)
    };
}

/// An elementwise op other than a select. `dtype` is the operands' and `to` the result's.
pub fn apply(op: Op, dtype: DType, to: DType, operands: [&Array; 3]) -> Array {
    #[inline(always)]
    fn map<A: Lane, R: Lane>(operands: [&Array; 3], eval: impl Fn([u64; 3]) -> u64) -> Array {
        let [a, b, c] = operands.map(A::of);
        let (length, mut out) = (a.len(), Vec::with_capacity(a.len()));
        let operands = a.iter().zip(&b[..length]).zip(&c[..length]);
        for (out, ((&a, &b), &c)) in out.spare_capacity_mut().iter_mut().zip(operands) {
            out.write(R::from_bits(eval([a.into(), b.into(), c.into()])));
        }
        // SAFETY: the loop has written that many, since there is room and each operand is as long.
        unsafe { out.set_len(length) };
        R::array(out)
    }
    #[inline(always)]
    fn typed(from: DType, to: DType, all: [&Array; 3], eval: impl Fn([u64; 3]) -> u64) -> Array {
        with_lane!(A = from, with_lane!(R = to, map::<A, R>(all, eval)))
    }
    if (op, dtype) == (Op::Math(Math::Exp), DType::F32) {
        return map::<u32, u32>(operands, |[x, ..]| exp(f32::from_bits(x as u32)).to_bits().into());
    }
    specialize!(op, dtype, typed(to, operands);
        F32: Neg Abs Round Floor Ceil Trunc Sqrt Add Sub Mul Div Min Max Minimum Maximum Eq Ne Lt Le
            Bitcast(I32) Cast(I32) Cast(F64) Cast(BF16) Cast(F16) Cast(E4M3) Cast(E5M2);
        F64: Round Add Sub Mul Div Min Max Minimum Maximum Cast(I32) Cast(F32);
        I32: Add Sub Mul Min Max MinU MaxU And Or Xor Shl Shr ShrU Eq Ne Lt Le
            Bitcast(F32) Cast(U8) Cast(I8) Cast(U16) Cast(I64) Cast(F32) Cast(F64);
        I64: Cast(I32);
        BF16: Cast(F32) Bitcast(U16);
        F16: Cast(F32);
        E4M3: Cast(F32);
        E5M2: Cast(F32);
        U16: Cast(I32) Bitcast(BF16);
        U8: Cast(I32);
        I8: Cast(I32);
        Bool: And Or Not Cast(I32);
    )
}

/// The exponential with no branch and no call, in `f64` so that it needs no fused multiply-add.
#[inline(always)]
fn exp(x: f32) -> f32 {
    use std::f64::consts::{LN_2, LOG2_E};
    // Adding this rounds to a whole number, and leaves that in the low bits.
    const SHIFTER: f64 = (3u64 << 51) as f64;
    let x = f64::from(x.clamp(-150.0, 150.0));
    let shifted = x * LOG2_E + SHIFTER;
    let rest = x - (shifted - SHIFTER) * LN_2;
    let factorials = [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0];
    let series =
        factorials.iter().fold(1.0 / 5040.0, |sum, factorial| sum * rest + 1.0 / factorial);
    (series * f64::from_bits(shifted.to_bits().wrapping_add(1023) << 52)) as f32
}

pub fn select<L: Lane>([condition, yes, no]: [&Array; 3]) -> Array {
    let arms = L::of(yes).iter().zip(L::of(no));
    let choose = |(&holds, (&yes, &no))| if holds != 0 { yes } else { no };
    L::array(u32::of(condition).iter().zip(arms).map(choose).collect())
}

/// Folds `row` into `totals`: element by element if they are as long, or else all into the first.
pub fn accumulate<L: Lane>(op: Op, dtype: DType, totals: &mut [L], row: &[L]) {
    #[inline(always)]
    fn fold<L: Lane>(_: DType, totals: &mut [L], row: &[L], eval: impl Fn([u64; 3]) -> u64) {
        let combine = |a: L, b: L| L::from_bits(eval([a.into(), b.into(), 0]));
        if totals.len() == row.len() {
            for (total, &next) in totals.iter_mut().zip(row) {
                *total = combine(*total, next);
            }
            return;
        }
        let mut total = totals[0];
        for &next in row {
            total = combine(total, next);
        }
        totals[0] = total;
    }
    specialize!(op, dtype, fold(totals, row);
        F64: Add;
        I32: Add Min Max MinU MaxU;
        I64: Add Min Max MinU MaxU;
    )
}
