//! The C library's `f64` power of an `f32`, rounded to `f32`, several times as fast.
//!
//! A base is `c * (1 + r)`, where its leading bits decide `c` and `r` is small. A table has the power
//! of `c`, and a series that of the rest. That gives about 36 bits, which decide the rounding unless
//! the power lies very near a tie. Then the library is asked.

use std::cell::RefCell;

/// The elements that are tried before those in doubt are looked for.
const BLOCK: usize = 128;
/// A table has an entry for each exponent of a base and this many bits of its mantissa.
const LEADING: u32 = 5;
const REST: u32 = 23 - LEADING;
const ENTRIES: usize = 256 << LEADING;
/// No `r` is larger.
const LARGEST_R: f64 = 0.024;
/// The bits that an `f64` has beyond those of an `f32`.
const EXCESS: u32 = 29;
/// The tables that a thread keeps.
const KEPT: usize = 32;

type Pow = extern "C" fn(f64, f64) -> f64;

/// What is worked out once for an exponent.
struct Powers {
    exponent: f64,
    /// NaN where the base or its power may not be a normal number.
    table: Box<[f64; ENTRIES]>,
    /// The coefficients of `r` and its square, and those after them, which `f32` is enough for.
    first: [f64; 2],
    later: [f32; 5],
    /// The most that a power is off by, in units of its last place.
    doubt: u32,
    of_zero: f32,
}

/// A mantissa's `1 / c`. It has so few bits that `r` is exact in an `f32`.
#[inline(always)]
fn inverse(bits: u32) -> f32 {
    let middle = f32::from_bits(bits & 0x007f_ffff & !0 << REST | 0x3f80_0000 | 1 << (REST - 1));
    f32::from_bits(((1.0 / middle).to_bits() + (1 << (REST - 1))) & !0 << REST)
}

impl Powers {
    /// There are none for an exponent so large that the series would leave many powers in doubt.
    fn new(exponent: f64, pow: Pow) -> Option<Powers> {
        (exponent.abs() <= 16.0).then_some(())?;
        let mut terms = [1.0; 9];
        (1..terms.len())
            .for_each(|n| terms[n] = terms[n - 1] * (exponent + 1.0 - n as f64) / n as f64);
        let size = |n: usize| terms[n].abs() * LARGEST_R.powi(n as i32);
        // The terms that are left out, the roundings in `f32`, and those in `f64` with the library's.
        let error = 2.0 * size(8) + (3..8).map(size).sum::<f64>() / (1 << 21) as f64 + 1e-14;
        let doubt = (1.5 * error * (1u64 << 53) as f64) as u32;
        (doubt < 1 << (EXCESS - 3)).then_some(())?;
        let of_mantissas: Vec<f64> =
            (0..1 << LEADING).map(|n| pow(inverse(n << REST).into(), -exponent)).collect();
        let mut table = Box::new([f64::NAN; ENTRIES]);
        for (field, entries) in table.chunks_mut(1 << LEADING).enumerate().take(255).skip(1) {
            let of_exponent = pow(f32::from_bits((field as u32) << 23).into(), exponent);
            for (entry, of_mantissa) in entries.iter_mut().zip(&of_mantissas) {
                let power = of_exponent * of_mantissa;
                *entry = if (1e-47..1e-37).contains(&power) { f64::NAN } else { power };
            }
        }
        Some(Powers {
            exponent,
            table,
            first: [terms[1], terms[2]],
            later: std::array::from_fn(|n| terms[n + 3] as f32),
            // The sum of the series is over 2/3, and a last place at least 2^-53 of its number.
            doubt,
            of_zero: pow(0.0, exponent) as f32,
        })
    }

    #[inline(always)]
    fn apply(&self, results: &mut [f32], bases: &[f32], pow: Pow) {
        let Powers { first, later, doubt, of_zero, .. } = *self;
        let (mut rs, mut rests, mut ends) = ([0.0; BLOCK], [0.0; BLOCK], [0; BLOCK]);
        // Short loops keep more elements in flight than one long one, and each has its widest vectors.
        for (results, bases) in results.chunks_mut(BLOCK).zip(bases.chunks(BLOCK)) {
            for ((base, r), rest) in bases.iter().zip(&mut rs).zip(&mut rests) {
                let bits = base.to_bits();
                *r = f32::from_bits(bits & 0x007f_ffff | 0x3f80_0000).mul_add(inverse(bits), -1.0);
                *rest = later[..4].iter().rev().fold(later[4], |sum, &term| sum.mul_add(*r, term));
            }
            for (((base, r), rest), end) in bases.iter().zip(&rs).zip(&mut rests).zip(&mut ends) {
                let series = [first[1], first[0], 1.0]
                    .iter()
                    .fold(f64::from(*rest), |sum, &term| sum.mul_add((*r).into(), term));
                let power = series * self.table[(base.to_bits() >> REST) as usize % ENTRIES];
                (*rest, *end) = (power as f32, power.to_bits() as u32);
            }
            let mut doubts = 0;
            for (((result, base), end), power) in
                results.iter_mut().zip(bases).zip(&ends).zip(&rests)
            {
                let past_tie = end.wrapping_add(doubt + (1 << (EXCESS - 1))) % (1 << EXCESS);
                let is_sure = (past_tie as i32 > 2 * doubt as i32) & (base.to_bits() as i32 > 0);
                let known = if base.to_bits() == 0 { of_zero } else { f32::NAN };
                *result = if is_sure { *power } else { known };
                doubts |= u32::from(result.is_nan());
            }
            if doubts != 0 {
                for (result, &base) in results.iter_mut().zip(bases).filter(|pair| pair.0.is_nan())
                {
                    *result = pow(base.into(), self.exponent) as f32;
                }
            }
        }
    }
}

pub fn rounded(results: &mut [f32], bases: &[f32], exponent: f64, pow: Pow) {
    thread_local!(static KNOWN: RefCell<Vec<Powers>> = RefCell::default());
    KNOWN.with_borrow_mut(|known| {
        let is_wanted = |powers: &&Powers| powers.exponent == exponent;
        if !known.iter().any(|powers| is_wanted(&powers)) && bases.len() >= BLOCK {
            known.splice(0..0, Powers::new(exponent, pow));
            known.truncate(KEPT);
        }
        match (known.iter().find(is_wanted), crate::Isa::best()) {
            // SAFETY: this processor has those features.
            #[cfg(target_arch = "x86_64")]
            (Some(powers), crate::Isa::Avx512) => unsafe { by_avx512(powers, results, bases, pow) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            (Some(powers), crate::Isa::Avx2) => unsafe { by_avx2(powers, results, bases, pow) },
            (Some(powers), _) => powers.apply(results, bases, pow),
            (None, _) => {
                let pairs = results.iter_mut().zip(bases);
                pairs.for_each(|(result, &base)| *result = pow(base.into(), exponent) as f32)
            }
        }
    })
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512dq,avx512vl,avx512bw")]
fn by_avx512(powers: &Powers, results: &mut [f32], bases: &[f32], pow: Pow) {
    powers.apply(results, bases, pow)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
fn by_avx2(powers: &Powers, results: &mut [f32], bases: &[f32], pow: Pow) {
    powers.apply(results, bases, pow)
}

#[cfg(test)]
mod tests {
    extern "C" fn pow(base: f64, exponent: f64) -> f64 {
        base.powf(exponent)
    }

    #[test]
    fn what_the_table_leaves_is_small_and_exact() {
        for bits in (0..1 << 23).step_by(61).chain((1..=32).map(|n| (n << super::REST) - 1)) {
            let (mantissa, inverse) = (f32::from_bits(bits | 0x3f80_0000), super::inverse(bits));
            let r = f64::from(mantissa) * f64::from(inverse) - 1.0;
            assert!(
                r.abs() <= super::LARGEST_R && f64::from(r as f32) == r,
                "{mantissa} leaves {r}"
            );
        }
    }

    #[test]
    fn every_kind_of_base_gets_the_librarys_bits() {
        let bases: Vec<f32> = (0..=u32::MAX).step_by(16_411).map(f32::from_bits).collect();
        let near_one = (0..200_000).map(|n| f32::from_bits(0x3f00_0000 + n * 83));
        let bases: Vec<f32> =
            bases.into_iter().chain(near_one).chain([-0.0, f32::INFINITY]).collect();
        for exponent in [
            2.4,
            -0.3,
            1e-9,
            4.0,
            -7.0,
            15.9,
            -16.0,
            61.7,
            1e6,
            1e300,
            0.0,
            f64::INFINITY,
            f64::NAN,
        ] {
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
