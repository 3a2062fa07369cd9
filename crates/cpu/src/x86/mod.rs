//! Machine code for routines.
//!
//! A routine's body is lowered to vector instructions on virtual registers (`body`, `ops`,
//! `memory`), given real registers (`allocate`), and wrapped in its loops (`assemble`). AVX2 and
//! AVX-512 differ only in `opcodes` and where one of them lacks an instruction.

mod allocate;
mod assemble;
mod body;
mod code;
mod halves;
mod inst;
mod memory;
mod opcodes;
mod ops;
mod perf;

pub use code::{Code, compile};

use crate::Isa;

/// Whether this processor runs code generated for `isa`.
pub fn detect(isa: Isa) -> bool {
    let avx2 = is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c");
    let avx512 = is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl");
    avx2 && (isa == Isa::Avx2 || (isa == Isa::Avx512 && avx512))
}
