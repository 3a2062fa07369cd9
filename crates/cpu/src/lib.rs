//! The CPU targets: generated AVX2 and AVX-512 code, and a portable executor.
//!
//! Both cut a kernel's domain into cache-sized chunks (`chunk`) that threads take in turn
//! (`threads`). The portable executor evaluates the kernel on a chunk value by value. The x86
//! targets `prepare` it, `schedule` it as a few loops for each chunk, and generate those (`x86`).

mod chunk;
mod forks;
mod library;
mod pages;
mod portable;
mod power;
mod repeats;
#[cfg(all(target_arch = "x86_64", unix))]
mod schedule;
mod subnormals;
mod threads;
#[cfg(all(target_arch = "x86_64", unix))]
mod x86;

use std::fmt;
use std::str::FromStr;
use std::sync::atomic::{AtomicUsize, Ordering};

use qfuse_plan::{Buffer, Kernel, Limits};

use chunk::{Chunk, Chunks};
pub use forks::is_forked;
pub use pages::advise_huge_pages;
pub use repeats::drop_repeats;
pub use subnormals::{flushes_subnormals, keeping_subnormals};
pub use threads::swap_parallel_levels;

/// A tile stays in the second-level cache. Pieces don't depend on the number of threads, so
/// neither do results.
pub const LIMITS: Limits = Limits {
    tile: 1 << 17,
    spread_tile: 0,
    spread_run: 0,
    folded_bytes: 1 << 20,
    line: 64,
    piece: 1 << 16,
    least_piece: 1 << 16,
    enough_pieces: 1,
    piece_line: 1024,
    is_orderly: true,
    fuses_products: false,
};

const SHORT_TILE: i64 = 64;

static COMPILATIONS: AtomicUsize = AtomicUsize::new(0);

/// How many pieces of machine code have been generated in this process.
pub fn compilations() -> usize {
    COMPILATIONS.load(Ordering::Relaxed)
}

/// How kernels run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Isa {
    /// Generated code for AVX-512 F, BW, DQ and VL.
    Avx512,
    /// Generated code for AVX2 with FMA and F16C.
    Avx2,
    /// The executor that runs on any processor.
    Portable,
}

/// What can go wrong in compiling for a CPU.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A name that isn't an instruction set's.
    #[error("`{0}` is not an instruction set: choose avx512, avx2 or portable")]
    UnknownIsa(String),
    /// An instruction set that this processor lacks.
    #[error("this processor can't run {0} code")]
    Unavailable(Isa),
    /// A function of a library that this process hasn't loaded.
    #[error("this process has no routine for {0}")]
    Function(String),
    /// The system refused memory for the code.
    #[error("can't map executable memory ({0}); QFUSE_CPU=portable needs none")]
    ExecutableMemory(#[from] std::io::Error),
}

/// A failed check, by its position in the graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FailedCheck(pub usize);

impl Isa {
    /// Every instruction set, fastest first.
    pub const ALL: [Isa; 3] = [Isa::Avx512, Isa::Avx2, Isa::Portable];

    /// The fastest that this processor runs.
    pub fn best() -> Isa {
        Isa::ALL.into_iter().find(|isa| isa.is_available()).unwrap_or(Isa::Portable)
    }

    /// Whether this processor runs it.
    pub fn is_available(self) -> bool {
        #[cfg(all(target_arch = "x86_64", unix))]
        if x86::detect(self) {
            return true;
        }
        self == Isa::Portable
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(["avx512", "avx2", "portable"][*self as usize])
    }
}

impl FromStr for Isa {
    type Err = Error;

    fn from_str(name: &str) -> Result<Isa, Error> {
        Isa::ALL
            .into_iter()
            .find(|isa| isa.to_string() == name)
            .ok_or_else(|| Error::UnknownIsa(name.into()))
    }
}

/// The address of each buffer.
pub type Addresses<'a> = &'a (dyn Fn(Buffer) -> usize + Sync);

/// One way to run a kernel on a chunk.
trait Engine: Send + Sync {
    /// # Safety
    /// As for [`Executable::run`], and no other thread runs this chunk.
    unsafe fn run(&self, chunk: &Chunk, addresses: Addresses) -> Result<(), FailedCheck>;

    fn listing(&self) -> String;
}

/// A kernel that is ready to run.
pub struct Executable {
    chunks: Chunks,
    engine: Box<dyn Engine>,
}

impl Executable {
    /// Compiles a kernel that was planned within [`LIMITS`].
    pub fn new(kernel: &Kernel, isa: Isa) -> Result<Executable, Error> {
        // A tile that a loop works on again and again is transposed once, to one in each lane, if it
        // is short or is taken column by column.
        let is_short = (2..=SHORT_TILE).contains(&kernel.tile().volume(&kernel.extents));
        let transposed = (!kernel.serial.is_empty()).then(|| kernel.with_tile_first());
        #[cfg(all(target_arch = "x86_64", unix))]
        let is_short = is_short || transposed.as_ref().is_some_and(schedule::picks_columns);
        let transposed = transposed.filter(|_| is_short);
        let kernel = transposed.as_ref().unwrap_or(kernel);
        let chunks = Chunks::new(kernel);
        let engine: Box<dyn Engine> = match isa {
            Isa::Portable => Box::new(portable::Interpreter::new(kernel)?),
            #[cfg(all(target_arch = "x86_64", unix))]
            _ if isa.is_available() => schedule::engine(kernel, &chunks, isa)?,
            _ => return Err(Error::Unavailable(isa)),
        };
        Ok(Executable { chunks, engine })
    }

    /// Runs the kernel on up to `threads` threads.
    ///
    /// # Safety
    /// Each address is that of memory which covers the kernel's accesses to that buffer. No
    /// buffer that it writes overlaps another, and no two positions of a scatter are the same. Nothing else writes any of them, or reads what the
    /// kernel writes, until the call returns.
    pub unsafe fn run(&self, addresses: Addresses, threads: usize) -> Result<(), FailedCheck> {
        // SAFETY: the caller vouches for the memory, and each chunk is handed out once.
        self.chunks.for_each(threads, &|chunk| unsafe { self.engine.run(chunk, addresses) })
    }

    /// The schedule and the generated code, as text.
    pub fn listing(&self) -> String {
        format!("; for each chunk of {:?}\n{}", self.chunks.shape(), self.engine.listing())
    }
}
