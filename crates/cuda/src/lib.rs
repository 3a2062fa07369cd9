//! The CUDA target: CUDA C for each kernel, compiled by NVRTC and launched through the driver.
//!
//! A kernel is rewritten for the architecture (`prepare`), spread over blocks, threads and
//! registers (`schedule`, `staging`), matched with instructions (`select`), and written out (`emit`).
//! Compiling needs NVRTC but no GPU. It and the driver are loaded at run time, so nothing links
//! against CUDA.

mod cache;
mod disk;
mod driver;
mod emit;
mod holding;
mod nvrtc;
mod prepare;
mod products;
mod schedule;
mod select;
mod sharing;
mod staging;
mod streams;

use std::ffi::c_void;
use std::sync::Arc;

use qfuse_ir::Graph;
use qfuse_plan::{Buffer, Kernel, Limits, Plan};
use rustc_hash::FxHashMap;

pub use cache::compilations;
pub use emit::Source;
use emit::{Parameter, Turn};
pub use prepare::prepare;

/// The most elements in a tile, which stays in the registers of one block.
const TILE: i64 = 1 << 15;
/// The columns that a tile of columns has, so that it takes whole sectors.
const TILE_LINE: i64 = 32;
/// A kernel of this many elements fills any GPU, so all larger ones get one schedule.
const FILLING: i64 = 1 << 22;
/// The most blocks in a cluster. CUDA calls this size portable.
const LARGEST_CLUSTER: i64 = 8;
/// The most elements that a block of a cluster loads. With more, two passes are as quick.
const CLUSTERED: i64 = 1 << 14;

/// What a kernel may ask of an architecture. A fold may take most of a block's shared memory.
pub fn limits(architecture: Architecture) -> Limits {
    Limits {
        tile: TILE,
        spread_tile: if architecture >= Architecture::HOPPER {
            LARGEST_CLUSTER * CLUSTERED
        } else {
            0
        },
        spread_run: 2 * streams::SECTOR,
        folded_bytes: if architecture >= Architecture::AMPERE { 80 << 10 } else { 44 << 10 },
        line: TILE_LINE,
        piece: 1 << 16,
        least_piece: 1 << 12,
        enough_pieces: 512,
        piece_line: 128,
        is_orderly: false,
        fuses_products: true,
    }
}

/// A compute capability, such as 90 for an H100.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Architecture(pub u32);

impl Architecture {
    /// The first with bf16 conversions and arithmetic, minima that keep NaN, and products of 16 terms.
    pub const AMPERE: Architecture = Architecture(80);
    /// The first with FP8 conversions.
    const ADA: Architecture = Architecture(89);
    /// The first with clusters, and where a kernel can start while the one before it finishes.
    const HOPPER: Architecture = Architecture(90);
}

/// A CUDA stream, and the device that it belongs to.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    /// The device's ordinal.
    pub device: i32,
    /// The `CUstream`, or 0 for the default stream.
    pub handle: usize,
}

/// What can go wrong in compiling or launching.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// A library is missing.
    #[error("can't load {library}: {cause}")]
    #[allow(missing_docs)]
    Library { library: &'static str, cause: String },
    /// NVRTC refused the code or the architecture.
    #[error("NVRTC failed: {0}")]
    Compile(String),
    /// A driver call failed.
    #[error("{call} failed: {cause}")]
    #[allow(missing_docs)]
    Driver { call: &'static str, cause: String },
    /// The driver refused a compiled kernel.
    #[error("{cause}. The CUDA driver may be older than NVRTC {nvrtc}")]
    #[allow(missing_docs)]
    Load { cause: String, nvrtc: String },
    /// The kernel calls a CPU's library.
    #[error("a GPU has no routine for {0}")]
    Function(qfuse_ir::Op),
    /// A block can't hold its part of a product. See [`Limits::fuses_products`].
    #[error("a block has no room for its part of a product")]
    Product,
    /// A block has no room for the results that its cluster exchanges. See [`Limits::spread_tile`].
    #[error("a block has no room for what its cluster exchanges")]
    Cluster,
    /// The kernel needs more blocks than a grid has.
    #[error("a kernel needs more than 2^31 blocks")]
    Grid,
}

/// Replaces a stream's capture with an empty one if CUDA has invalidated it, and says whether it
/// did. Whoever began the capture can then end it without an error.
///
/// # Safety
/// The handle is that of a live stream on that device.
pub unsafe fn restart_failed_capture(stream: Stream) -> Result<bool, Error> {
    let context = driver::enter(stream.device)?;
    // SAFETY: the caller vouches for the stream.
    unsafe { context.restart_failed_capture(stream.handle) }
}

/// Schedules each kernel of a plan and writes it as CUDA C. The plan was made for `graph` within
/// [`limits`], and then [prepared](prepare()) for the architecture.
pub fn emit(graph: &Graph, plan: &Plan, architecture: Architecture) -> Result<Vec<Source>, Error> {
    let kernels = || plan.kernels.iter().enumerate();
    let last_reader: FxHashMap<Buffer, usize> =
        kernels().flat_map(|(n, kernel)| kernel.sources().map(move |buffer| (buffer, n))).collect();
    let beside: Vec<bool> =
        plan.batches().iter().flat_map(|batch| (0..batch.len()).map(|n| n > 0)).collect();
    let emit = |(position, kernel): (usize, &Kernel)| {
        let read_later = |buffer| last_reader.get(&buffer).is_some_and(|&n| n > position);
        let turn =
            Turn { is_independent: beside[position], has_next: position + 1 < plan.kernels.len() };
        emit::emit(graph, kernel, &streams::streams(graph, kernel, read_later), turn, architecture)
    };
    kernels().map(emit).collect()
}

/// A kernel that is ready to launch.
pub struct Executable {
    source: Source,
    binary: Arc<cache::Binary>,
}

impl Executable {
    /// Has NVRTC compile, side by side, sources that were written for this architecture.
    pub fn compile_all(
        sources: Vec<Source>,
        architecture: Architecture,
    ) -> Result<Vec<Executable>, Error> {
        let texts: Vec<&str> = sources.iter().map(|source| source.text.as_str()).collect();
        let binaries = cache::binaries(&texts, architecture)?;
        let pairs = sources.into_iter().zip(binaries);
        Ok(pairs.map(|(source, binary)| Executable { source, binary }).collect())
    }

    /// What it was compiled from.
    pub fn source(&self) -> &Source {
        &self.source
    }

    /// Has the driver load it, which a launch otherwise does first.
    pub fn load(&self, device: i32) -> Result<(), Error> {
        self.binary.function(&driver::enter(device)?).map(drop)
    }

    /// Queues the kernel on a stream. It never waits for the device.
    ///
    /// # Safety
    /// Each address is that of memory which covers the kernel's accesses to that buffer, with the
    /// alignment that the graph states, or 16 bytes for outputs and temporaries. Device memory
    /// stays valid until the stream has run the kernel.
    pub unsafe fn launch(
        &self,
        addresses: &dyn Fn(Buffer) -> usize,
        stream: Stream,
    ) -> Result<(), Error> {
        let on_host = |buffer, size: i64| {
            let mut bytes = [0; 8];
            // SAFETY: the buffer of a host input is host memory that holds its one element.
            unsafe {
                bytes
                    .as_mut_ptr()
                    .copy_from_nonoverlapping(addresses(buffer) as *const u8, size as usize)
            };
            u64::from_le_bytes(bytes)
        };
        let mut keys = Vec::new();
        let value = |parameter: &Parameter| match *parameter {
            Parameter::Address(buffer, offset) => addresses(buffer) as u64 + offset as u64,
            Parameter::Number(number) => number as u64,
            Parameter::List(_) => 0,
            Parameter::HostValue(buffer, size) => on_host(buffer, size),
            Parameter::RoundKeys(buffer) => {
                keys.push(qfuse_ir::philox::round_keys(on_host(buffer, 8)));
                keys.len() as u64 - 1
            }
        };
        // A parameter narrower than 8 bytes takes the low ones, as hosts of CUDA are little-endian.
        let mut values: Vec<u64> = self.source.parameters.iter().map(value).collect();
        let pointer = |(parameter, value): (&Parameter, &mut u64)| match parameter {
            Parameter::List(bytes) => bytes.as_ptr().cast_mut().cast(),
            Parameter::RoundKeys(_) => keys[*value as usize].as_ptr().cast_mut().cast(),
            _ => std::ptr::from_mut(value).cast(),
        };
        let mut pointers: Vec<*mut c_void> =
            self.source.parameters.iter().zip(&mut values).map(pointer).collect();
        let context = driver::enter(stream.device)?;
        let function = self.binary.function(&context)?;
        // SAFETY: the parameters are those that the source declares, and the caller vouches for memory.
        unsafe { context.launch(function, self.source.shape, stream.handle, &mut pointers) }
    }
}
