//! Functions whose bits are those of a library that the process has loaded, on runs of elements.

use std::ffi::{CString, c_int, c_void};
use std::mem::transmute;
use std::ptr::NonNull;

use qfuse_ir::{DType, Library, Math, Op};

use crate::{Error, power};

/// MKL's high accuracy, with subnormals kept and errors ignored.
const MKL_MODE: i64 = 0x140102;

/// The elements of an operand: the address of the first, and the bytes to the next. That is 0 or
/// an element's size, and the latter for a function of one operand.
#[derive(Clone, Copy)]
pub struct Elements(pub *const u8, pub isize);

impl Elements {
    /// # Safety
    /// There is such an element, of this type.
    unsafe fn get<T>(self, n: usize) -> T {
        // SAFETY: the caller vouches for it.
        unsafe { self.0.offset(n as isize * self.1).cast::<T>().read_unaligned() }
    }
}

/// A function that has been found.
#[derive(Clone, Copy)]
pub struct Function {
    library: Library,
    function: Math,
    dtype: DType,
    address: usize,
}

/// A name in a library that is loaded already, or else among the process's own.
#[cfg(target_os = "linux")]
pub fn symbol(library: &std::ffi::CStr, name: &std::ffi::CStr) -> Option<NonNull<c_void>> {
    // SAFETY: the names are C strings, and `RTLD_NOLOAD` runs no initialiser.
    unsafe {
        let loaded = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let mut places = [libc::RTLD_DEFAULT, loaded].into_iter();
        places.find_map(|place| NonNull::new(libc::dlsym(place, name.as_ptr())))
    }
}

#[cfg(not(target_os = "linux"))]
pub fn symbol(_library: &std::ffi::CStr, _name: &std::ffi::CStr) -> Option<NonNull<c_void>> {
    None
}

/// The bytes in the vectors of the Sleef routines that this processor runs.
fn sleef_width() -> Option<i64> {
    if cfg!(target_arch = "aarch64") {
        return Some(16);
    }
    let widths = [(crate::Isa::Avx512, 64), (crate::Isa::Avx2, 32)];
    widths.into_iter().find(|entry| entry.0.is_available()).map(|entry| entry.1)
}

impl Function {
    /// Finds an [`Op::Library`] whose first operand has this dtype.
    pub fn find(library: Library, function: Math, dtype: DType) -> Result<Function, Error> {
        let (base, is_wide) = (function.name(), dtype == DType::F64);
        let missing = || Error::Function(Op::Library(library, function).to_string());
        let name = match library {
            Library::Mkl if matches!(function, Math::Pow | Math::Fmod) => return Err(missing()),
            Library::Intrinsic => return Err(missing()),
            Library::Mkl => {
                let base = if function == Math::Log { "ln" } else { base };
                format!(
                    "vm{}{}{}",
                    if is_wide { 'd' } else { 's' },
                    base[..1].to_uppercase(),
                    &base[1..]
                )
            }
            Library::Sleef => {
                let lanes = sleef_width().ok_or_else(missing)? / dtype.size();
                format!("Sleef_{base}{}{lanes}_u10", if is_wide { 'd' } else { 'f' })
            }
            Library::C if !is_wide => format!("{base}f"),
            Library::C | Library::Rounded => base.into(),
        };
        let found = CString::new(name).ok().and_then(|name| symbol(c"libtorch_cpu.so", &name));
        Ok(Function {
            library,
            function,
            dtype,
            address: found.ok_or_else(missing)?.as_ptr() as usize,
        })
    }

    /// Writes `count` results side by side. A function of one operand has it twice.
    ///
    /// # Safety
    /// The operands have that many elements of their dtypes, and `to` has room that is apart from them.
    pub unsafe fn apply(&self, to: *mut u8, [a, b]: [Elements; 2], count: usize) {
        type Mkl = unsafe extern "C" fn(c_int, *const u8, *mut u8, i64);
        let is_dense = |each: Elements| count < 2 || each.1 == self.dtype.size() as isize;
        assert!(
            is_dense(a) || (a.1 == 0 && matches!(self.function, Math::Pow | Math::Fmod)),
            "an operand has gaps"
        );
        // SAFETY: the library declares each function with the signature that it is given here, and
        // the caller vouches for the memory. A run is part of a chunk, so its length fits an `int`.
        unsafe {
            match (self.library, self.dtype) {
                (Library::Mkl, _) => {
                    transmute::<usize, Mkl>(self.address)(count as c_int, a.0, to, MKL_MODE)
                }
                (Library::C, DType::F32) => self.one_by_one::<f32>(to.cast(), [a, b], count),
                (Library::C, _) => self.one_by_one::<f64>(to.cast(), [a, b], count),
                (Library::Intrinsic, _) => unreachable!("only a GPU has them"),
                (Library::Rounded, _) => {
                    let pow = transmute::<usize, extern "C" fn(f64, f64) -> f64>(self.address);
                    let results = std::slice::from_raw_parts_mut(to.cast::<f32>(), count);
                    if (a.1, b.1) == (4, 0) {
                        let bases = std::slice::from_raw_parts(a.0.cast(), count);
                        return power::rounded(results, bases, b.get(0), pow);
                    }
                    for (n, result) in results.iter_mut().enumerate() {
                        *result = pow(a.get::<f32>(n).into(), b.get(n)) as f32;
                    }
                }
                #[cfg(target_arch = "x86_64")]
                (Library::Sleef, _) if sleef_width() == Some(64) => {
                    self.by_avx512(to, [a, b], count)
                }
                #[cfg(target_arch = "x86_64")]
                (Library::Sleef, _) => self.by_avx2(to, [a, b], count),
                #[cfg(target_arch = "aarch64")]
                (Library::Sleef, _) => self.by_neon(to, [a, b], count),
                #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
                (Library::Sleef, _) => {
                    unreachable!("they are found only for x86's and Arm's vectors")
                }
            }
        }
    }

    /// # Safety
    /// As for [`Function::apply`], and the function is the C library's for `T`.
    unsafe fn one_by_one<T: Copy + PartialOrd>(
        &self,
        to: *mut T,
        [a, b]: [Elements; 2],
        count: usize,
    ) {
        const RUN: usize = 32;
        let mut n = 0;
        while n < count {
            // SAFETY: the caller vouches for the memory and the signature.
            unsafe {
                // Most elements are NaN where only a vector loop's tail is wanted.
                if n % RUN == 0 && n + RUN <= count && a.1 != 0 {
                    let run = a.0.cast::<T>().add(n).cast::<[T; RUN]>().read_unaligned();
                    if run.iter().fold(true, |all, x| all & x.partial_cmp(x).is_none()) {
                        to.add(n).cast::<[T; RUN]>().write(run);
                        n += RUN;
                        continue;
                    }
                }
                let (x, y): (T, T) = (a.get(n), b.get(n));
                to.add(n).write(match self.function {
                    _ if x.partial_cmp(&x).is_none() => x,
                    Math::Pow | Math::Fmod => {
                        transmute::<usize, extern "C" fn(T, T) -> T>(self.address)(x, y)
                    }
                    _ => transmute::<usize, extern "C" fn(T) -> T>(self.address)(x),
                });
            }
            n += 1;
        }
    }
}

impl std::fmt::Display for Function {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        Op::Library(self.library, self.function).fmt(f)
    }
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! by_vectors {
    ($name:ident, $features:literal, $vector:ty) => {
        #[allow(improper_ctypes_definitions)]
        impl Function {
            /// # Safety
            /// As for [`Function::apply`], and the function takes such vectors, which this processor has.
            #[target_feature(enable = $features)]
            unsafe fn $name(&self, to: *mut u8, operands: [Elements; 2], count: usize) {
                type Vector = $vector;
                const WIDTH: usize = size_of::<Vector>();
                let size = self.dtype.size() as usize;
                // SAFETY: whole vectors lie inside the runs, and the rest goes through one of its own.
                // Vectors of both dtypes are passed in the same registers.
                unsafe {
                    let gathered = |from: Elements, first: usize| {
                        let mut lanes = [0u8; WIDTH];
                        for (lane, n) in lanes.chunks_mut(size).zip((first..count).cycle()) {
                            lane.as_mut_ptr().copy_from(from.0.offset(n as isize * from.1), size);
                        }
                        transmute::<[u8; WIDTH], Vector>(lanes)
                    };
                    let call = |a, b| match self.function {
                        Math::Pow => transmute::<usize, extern "C" fn(Vector, Vector) -> Vector>(
                            self.address,
                        )(a, b),
                        _ => transmute::<usize, extern "C" fn(Vector) -> Vector>(self.address)(a),
                    };
                    let (firsts, whole) =
                        (operands.map(|from| gathered(from, 0)), count - count % (WIDTH / size));
                    for n in (0..whole).step_by(WIDTH / size) {
                        let load = |which: usize| {
                            if operands[which].1 == 0 {
                                firsts[which]
                            } else {
                                operands[which].get(n)
                            }
                        };
                        to.add(n * size).cast::<Vector>().write_unaligned(call(load(0), load(1)));
                    }
                    if whole < count {
                        let last = call(gathered(operands[0], whole), gathered(operands[1], whole));
                        to.add(whole * size)
                            .copy_from((&raw const last).cast(), (count - whole) * size);
                    }
                }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
by_vectors!(by_avx2, "avx2,fma", std::arch::x86_64::__m256);
#[cfg(target_arch = "x86_64")]
by_vectors!(by_avx512, "avx512f", std::arch::x86_64::__m512);
#[cfg(target_arch = "aarch64")]
by_vectors!(by_neon, "neon", std::arch::aarch64::float32x4_t);
