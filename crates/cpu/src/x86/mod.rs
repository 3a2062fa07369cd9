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

use std::sync::LazyLock;

use qfuse_ir::DType;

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

/// About how many simple vector instructions run in the time that a value's division takes. On
/// Intel's processors the divider is no wider for AVX-512, and there are fewer ports beside it.
pub fn ops_in_a_division(isa: Isa, dtype: DType) -> i64 {
    static IS_INTEL: LazyLock<bool> =
        LazyLock::new(|| std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Genu");
    let narrow = if *IS_INTEL && isa == Isa::Avx512 { 22 } else { 14 };
    if dtype == DType::F64 { 3 * narrow } else { narrow }
}
