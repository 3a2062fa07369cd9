//! The encodings of the signed floats of 8 and 16 bits, from one description.

/// How an encoding spends its codes on infinities, NaN and negative zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Specials {
    /// The top exponent holds the infinities and NaN. Overflow gives infinity.
    Ieee,
    /// The top code of each sign is NaN. Overflow and infinity give the largest finite value.
    Saturating,
    /// The code of negative zero is the only NaN. Overflow and infinity give it.
    UnsignedZero,
}

/// A sign bit, an exponent and a mantissa, with subnormals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Minifloat {
    /// The exponent's width in bits.
    pub exponent: u32,
    /// The mantissa's width in bits.
    pub mantissa: u32,
    /// What the exponent field adds to the true exponent.
    pub bias: i32,
    /// The special codes.
    pub specials: Specials,
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl Minifloat {
    /// The sign bit.
    #[inline(always)]
    pub const fn sign(self) -> u32 {
        1 << (self.exponent + self.mantissa)
    }

    /// The code of the largest finite value.
    #[inline(always)]
    pub const fn largest_code(self) -> u32 {
        match self.specials {
            Specials::Ieee => self.sign() - (1 << self.mantissa) - 1,
            Specials::Saturating => self.sign() - 2,
            Specials::UnsignedZero => self.sign() - 1,
        }
    }

    /// The code that a positive value past the largest takes.
    #[inline(always)]
    pub const fn overflow_code(self) -> u32 {
        match self.specials {
            Specials::Saturating => self.largest_code(),
            _ => self.largest_code() + 1,
        }
    }

    /// A code of NaN.
    #[inline(always)]
    pub const fn nan_code(self) -> u32 {
        match self.specials {
            Specials::UnsignedZero => self.sign(),
            _ => self.sign() - 1,
        }
    }

    /// The largest finite value.
    pub fn largest(self) -> f32 {
        self.decode(self.largest_code())
    }

    /// The value of `code`.
    #[inline(always)]
    pub fn decode(self, code: u32) -> f32 {
        let size = code & (self.sign() - 1);
        let magnitude = if self.specials == Specials::Ieee && size == self.overflow_code() {
            f32::INFINITY
        } else if size > self.largest_code() || code == self.nan_code() {
            f32::NAN
        } else {
            let field = (size >> self.mantissa).max(1);
            let steps = size - ((field - 1) << self.mantissa);
            (steps as f64 * power_of_two(field as i32 - self.bias - self.mantissa as i32)) as f32
        };
        if code & self.sign() == 0 { magnitude } else { -magnitude }
    }

    /// The code nearest to `value`, with ties to even.
    #[inline(always)]
    pub fn encode(self, value: f32) -> u32 {
        if value.is_nan() {
            return self.nan_code();
        }
        let size = value.abs().min(f32::MAX);
        let field = ((size.to_bits() >> 23) as i32 - 127 + self.bias).max(1);
        let steps = size as f64 * power_of_two(self.bias + self.mantissa as i32 - field);
        // Adding 2^52 rounds to a whole number and leaves it in the low bits.
        let steps = (steps + power_of_two(52)).to_bits() as u32;
        let code = ((((field - 1) as u32) << self.mantissa) + steps).min(self.overflow_code());
        let unsigned = self.specials == Specials::UnsignedZero && code == 0;
        if value.is_sign_negative() && !unsigned { code | self.sign() } else { code }
    }
}
