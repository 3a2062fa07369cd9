//! Element types.

use std::fmt;

use crate::minifloat::{Minifloat, Specials};

/// The type of a tensor's elements.
///
/// Arithmetic happens only in `Bool`, `I32`, `I64`, `F32` and `F64`. The others are storage types:
/// they are loaded, stored and converted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum DType {
    Bool,
    U8,
    I8,
    U16,
    I16,
    I32,
    I64,
    E4M3,
    E5M2,
    E4M3Fnuz,
    E5M2Fnuz,
    E8M0,
    F16,
    BF16,
    F32,
    F64,
}

use DType::*;

const NAMES: [(DType, &str); 16] = [
    (Bool, "bool"),
    (U8, "u8"),
    (I8, "i8"),
    (U16, "u16"),
    (I16, "i16"),
    (I32, "i32"),
    (I64, "i64"),
    (E4M3, "e4m3"),
    (E5M2, "e5m2"),
    (E4M3Fnuz, "e4m3fnuz"),
    (E5M2Fnuz, "e5m2fnuz"),
    (E8M0, "e8m0"),
    (F16, "f16"),
    (BF16, "bf16"),
    (F32, "f32"),
    (F64, "f64"),
];

impl DType {
    /// The size of an element in bytes.
    pub const fn size(self) -> i64 {
        match self {
            Bool | U8 | I8 | E4M3 | E5M2 | E4M3Fnuz | E5M2Fnuz | E8M0 => 1,
            U16 | I16 | F16 | BF16 => 2,
            I32 | F32 => 4,
            I64 | F64 => 8,
        }
    }

    /// The size of an element in bits.
    pub const fn bits(self) -> u32 {
        self.size() as u32 * 8
    }

    /// The mask of an element's bits.
    pub const fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits())
    }

    /// Whether this is an integer type. `Bool` is not.
    pub const fn is_int(self) -> bool {
        matches!(self, U8 | I8 | U16 | I16 | I32 | I64)
    }

    /// Whether this is a floating-point type of any width.
    pub const fn is_float(self) -> bool {
        !self.is_int() && !matches!(self, Bool)
    }

    /// Whether this is a floating-point type of 16 bits or fewer.
    pub const fn is_narrow_float(self) -> bool {
        self.is_float() && self.size() < 4
    }

    /// The arithmetic type that holds every value of this one.
    pub const fn widened(self) -> DType {
        match self {
            U8 | I8 | U16 | I16 => I32,
            Bool | I32 | I64 | F64 => self,
            _ => F32,
        }
    }

    /// The integer type that holds the raw bits of an element of `size` bytes.
    pub const fn raw(size: i64) -> DType {
        match size {
            1 => U8,
            2 => U16,
            4 => I32,
            _ => I64,
        }
    }

    /// The least and greatest value of an integer type or `Bool`.
    pub const fn int_range(self) -> (i64, i64) {
        match self {
            Bool => (0, 1),
            U8 | U16 => (0, self.mask() as i64),
            _ => (!(self.mask() >> 1) as i64, (self.mask() >> 1) as i64),
        }
    }

    /// The encoding of a signed narrow float. `E8M0` has no sign and no mantissa, and so has none.
    #[inline(always)]
    pub const fn minifloat(self) -> Option<Minifloat> {
        let (exponent, mantissa, bias, specials) = match self {
            E4M3 => (4, 3, 7, Specials::Saturating),
            E5M2 => (5, 2, 15, Specials::Ieee),
            E4M3Fnuz => (4, 3, 8, Specials::UnsignedZero),
            E5M2Fnuz => (5, 2, 16, Specials::UnsignedZero),
            F16 => (5, 10, 15, Specials::Ieee),
            BF16 => (8, 7, 127, Specials::Ieee),
            _ => return None,
        };
        Some(Minifloat { exponent, mantissa, bias, specials })
    }

    /// The dtype that the text form spells `name`.
    pub fn from_name(name: &str) -> Option<DType> {
        NAMES.iter().find(|entry| entry.1 == name).map(|entry| entry.0)
    }

    /// Every dtype.
    pub fn all() -> impl Iterator<Item = DType> {
        NAMES.iter().map(|entry| entry.0)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(NAMES[*self as usize].1)
    }
}
