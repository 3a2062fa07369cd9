//! Compiled kernels, kept in memory and on disk by the hash of all that they depend on.
//!
//! A file is a checksum and then the cubin. It appears by a rename, so processes can share the
//! folder, and one that is missing, damaged or can't be written only costs a compilation.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, PoisonError};
use std::{env, fs, io, thread};

use blake3::{Hash, OUT_LEN};
use rustc_hash::FxHashMap;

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
    loaded: Mutex<Vec<(i32, Function)>>,
}

impl Binary {
    fn cubin(&self) -> Result<&[u8], Error> {
        self.cubin.wait().as_deref().map_err(Error::clone)
    }

    /// The kernel on the context's device.
    pub fn function(&self, context: &Context) -> Result<Function, Error> {
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = loaded.iter().find(|known| known.0 == context.device) {
            return Ok(known.1);
        }
        let function = context.load(self.cubin()?)?;
        loaded.push((context.device, function));
        Ok(function)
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
    let next = AtomicUsize::new(0);
    let work = || {
        while let Some(((key, binary), source)) =
            entries.iter().zip(sources).nth(next.fetch_add(1, Ordering::Relaxed))
        {
            binary.cubin.get_or_init(|| {
                let path = folder().map(|folder| folder.join(format!("{}.kernel", key.to_hex())));
                if let Some(cubin) = path.as_deref().and_then(read) {
                    return Ok(cubin);
                }
                COMPILATIONS.fetch_add(1, Ordering::Relaxed);
                let cubin = nvrtc.cubin(source, architecture)?;
                let _unwritten = path.map(|path| write(&path, &cubin));
                Ok(cubin)
            });
        }
    };
    let missing = entries.iter().filter(|entry| entry.1.cubin.get().is_none()).count();
    thread::scope(|scope| {
        for _ in 1..missing.min(if missing > 1 {
            thread::available_parallelism().map_or(1, usize::from)
        } else {
            1
        }) {
            // If the system has no thread to give, this one does the work alone.
            let _unspawned = thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, work);
        }
        work();
    });
    entries.into_iter().map(|(_, binary)| binary.cubin().map(drop).map(|()| binary)).collect()
}

fn folder() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user = || variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    variable("QFUSE_CACHE_DIR").or_else(|| Some(user()?.join("qfuse")))
}

fn read(path: &Path) -> Option<Vec<u8>> {
    let bytes = fs::read(path).ok()?;
    let (checksum, cubin) = bytes.split_at_checked(OUT_LEN)?;
    (blake3::hash(cubin) == *checksum).then(|| cubin.to_vec())
}

fn write(path: &Path, cubin: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(blake3::hash(cubin).as_bytes())?;
    file.write_all(cubin)?;
    file.persist(path)?;
    Ok(())
}
