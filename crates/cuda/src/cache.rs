//! Compiled kernels, kept in memory and on disk by the hash of all that they depend on.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, PoisonError};
use std::thread;

use blake3::Hash;
use rustc_hash::FxHashMap;

use crate::disk::Folder;
use crate::driver::{Context, Function};
use crate::{Architecture, Error, nvrtc};

static COMPILATIONS: AtomicUsize = AtomicUsize::new(0);

/// How many kernels NVRTC has compiled in this process.
pub fn compilations() -> usize {
    COMPILATIONS.load(Ordering::Relaxed)
}

#[derive(Default)]
pub struct Binary {
    cubin: OnceLock<Result<Vec<u8>, Error>>,
    loaded: OnceLock<Function>,
}

impl Binary {
    fn cubin(&self) -> Result<&[u8], Error> {
        self.cubin.wait().as_deref().map_err(Error::clone)
    }

    /// The kernel, for any device. Threads that race here each load it, and one copy is kept.
    pub fn function(&self, context: &Context) -> Result<Function, Error> {
        if let Some(&function) = self.loaded.get() {
            return Ok(function);
        }
        let function = context.load(self.cubin()?)?;
        Ok(*self.loaded.get_or_init(|| function))
    }
}

/// The binary for each source. Those that aren't cached are compiled side by side.
pub fn binaries(sources: &[&str], architecture: Architecture) -> Result<Vec<Arc<Binary>>, Error> {
    static KNOWN: LazyLock<Mutex<FxHashMap<Hash, Arc<Binary>>>> = LazyLock::new(Mutex::default);
    let nvrtc = nvrtc::get()?;
    let entry = |source: &&str| {
        let key = blake3::hash(
            format!("{:?} {:?} {architecture:?}\n{source}", nvrtc.version, nvrtc::OPTIONS)
                .as_bytes(),
        );
        (key, KNOWN.lock().unwrap_or_else(PoisonError::into_inner).entry(key).or_default().clone())
    };
    let entries: Vec<(Hash, Arc<Binary>)> = sources.iter().map(entry).collect();
    let (next, folder, before) = (AtomicUsize::new(0), Folder::find(), compilations());
    let work = || {
        while let Some(((key, binary), source)) =
            entries.iter().zip(sources).nth(next.fetch_add(1, Ordering::Relaxed))
        {
            binary.cubin.get_or_init(|| {
                if let Some(cubin) = folder.as_ref().and_then(|folder| folder.read(key)) {
                    return Ok(cubin);
                }
                COMPILATIONS.fetch_add(1, Ordering::Relaxed);
                let cubin = nvrtc.cubin(source, architecture)?;
                let _unwritten = folder.as_ref().map(|folder| folder.write(key, &cubin));
                Ok(cubin)
            });
        }
    };
    let missing = entries.iter().filter(|entry| entry.1.cubin.get().is_none()).count();
    let cores = || thread::available_parallelism().map_or(1, usize::from);
    let threads = if missing > 1 { missing.min(cores()) } else { 1 };
    thread::scope(|scope| {
        for _ in 1..threads {
            // If the system has no thread to give, this one does the work alone.
            let _unspawned = thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, work);
        }
        work();
    });
    let _untrimmed = folder.filter(|_| compilations() > before).map(|folder| folder.trim());
    entries.into_iter().map(|(_, binary)| binary.cubin().map(drop).map(|()| binary)).collect()
}
