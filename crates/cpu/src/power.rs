//! The C library's `f64` power of an `f32`, rounded to `f32`, several times as fast.
//!
//! A vector loop finds the power to about 35 bits. That decides the rounding unless it lies very
//! near a tie, as about one in a thousand does, and then the library is asked.

use std::f64::consts::{LN_2, LOG2_E};

/// The elements that are tried before those in doubt are looked for.
const BLOCK: usize = 64;
/// Adding this rounds to a whole number, and leaves that in the low bits.
const SHIFTER: f64 = (3u64 << 51) as f64;

/// Taylor's series of `2^f`. For `|f| <= 1/2`, the rest is below 2^-36 of the sum.
const EXP2: [f64; 10] = {
    let (mut terms, mut n) = ([1.0; 10], 1);
    while n < terms.len() {
        terms[n] = terms[n - 1] * LN_2 / n as f64;
        n += 1;
    }
    terms
};

/// That of `log2((1 + s) / (1 - s)) / s` in `s^2`. For `|s| < 0.172`, the logarithm is then off by under 2^-40.
const LOG2: [f64; 7] = {
    let (mut terms, mut n) = ([0.0; 7], 0);
    while n < terms.len() {
        terms[n] = 2.0 * LOG2_E / (2 * n + 1) as f64;
        n += 1;
    }
    terms
};

type Pow = extern "C" fn(f64, f64) -> f64;

pub fn rounded(results: &mut [f32], bases: &[f32], exponent: f64, pow: Pow) {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f,avx512dq,avx512vl,avx512bw")]
        fn avx512(results: &mut [f32], bases: &[f32], exponent: f64, pow: Pow) {
            in_blocks(results, bases, exponent, pow, f64::mul_add)
        }
        #[target_feature(enable = "avx2,fma")]
        fn avx2(results: &mut [f32], bases: &[f32], exponent: f64, pow: Pow) {
            in_blocks(results, bases, exponent, pow, f64::mul_add)
        }
        match crate::Isa::best() {
            // SAFETY: this processor has those features.
            crate::Isa::Avx512 => return unsafe { avx512(results, bases, exponent, pow) },
            // SAFETY: as above.
            crate::Isa::Avx2 => return unsafe { avx2(results, bases, exponent, pow) },
            crate::Isa::Portable => {}
        }
    }
    in_blocks(results, bases, exponent, pow, |a, b, c| a * b + c)
}

#[inline(always)]
fn in_blocks(
    results: &mut [f32],
    bases: &[f32],
    exponent: f64,
    pow: Pow,
    fma: impl Fn(f64, f64, f64) -> f64,
) {
    let of_zero = pow(0.0, exponent) as f32;
    let error = (32.0 + exponent.abs()) / (1u64 << 40) as f64;
    let series = |x: f64, terms: &[f64]| {
        terms.iter().rev().skip(1).fold(terms[terms.len() - 1], |sum, &term| fma(sum, x, term))
    };
    for (results, bases) in results.chunks_mut(BLOCK).zip(bases.chunks(BLOCK)) {
        // Two short loops keep more elements in flight than one long one.
        let mut logarithms = [0.0; BLOCK];
        for (logarithm, base) in logarithms.iter_mut().zip(bases) {
            let bits = base.to_bits() as i32;
            let whole = bits.wrapping_sub(0.5f32.sqrt().to_bits() as i32) >> 23;
            let near_one = f32::from_bits(bits.wrapping_sub(whole << 23) as u32) as f64;
            let s = (near_one - 1.0) / (near_one + 1.0);
            let y = exponent * fma(s, series(s * s, &LOG2), whole as f64);
            let y = if y > -200.0 { y } else { -200.0 };
            *logarithm = if y < 200.0 { y } else { 200.0 };
        }
        let mut doubts = false;
        for ((result, base), y) in results.iter_mut().zip(bases).zip(logarithms) {
            let shifted = y + SHIFTER;
            let fraction = series(y - (shifted - SHIFTER), &EXP2);
            let power = f64::from_bits(fraction.to_bits().wrapping_add(shifted.to_bits() << 52));
            let (low, high) = ((power * (1.0 - error)) as f32, (power * (1.0 + error)) as f32);
            let is_sure = (low == high) & (base.to_bits().wrapping_sub(1 << 23) < 0x7f00_0000);
            let known = if base.to_bits() == 0 { of_zero } else { f32::NAN };
            *result = if is_sure { low } else { known };
            doubts |= result.is_nan();
        }
        if doubts {
            for (result, &base) in results.iter_mut().zip(bases).filter(|pair| pair.0.is_nan()) {
                *result = pow(base.into(), exponent) as f32;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    extern "C" fn pow(base: f64, exponent: f64) -> f64 {
        base.powf(exponent)
    }

    #[test]
    fn every_kind_of_base_gets_the_librarys_bits() {
        let bases: Vec<f32> = (0..=u32::MAX).step_by(16_411).map(f32::from_bits).collect();
        let near_one = (0..200_000).map(|n| f32::from_bits(0x3f00_0000 + n * 83));
        let bases: Vec<f32> =
            bases.into_iter().chain(near_one).chain([-0.0, f32::INFINITY]).collect();
        for exponent in [2.4, -0.3, 1e-9, 4.0, -7.0, 61.7, 1e6, 1e300, 0.0, f64::INFINITY, f64::NAN]
        {
            let mut results = vec![0.0; bases.len()];
            super::rounded(&mut results, &bases, exponent, pow);
            for (&base, result) in bases.iter().zip(results) {
                let expected = pow(base.into(), exponent) as f32;
                let agrees = result.to_bits() == expected.to_bits()
                    || (result.is_nan() && expected.is_nan());
                assert!(agrees, "{base:e}^{exponent} is {expected:e}, not {result:e}");
            }
        }
    }
}
