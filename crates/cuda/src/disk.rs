//! The folder of compiled kernels.
//!
//! A file is a checksum, keyed by its name, and then the cubin. It appears by a rename, so
//! processes can share the folder. One that is missing, damaged, another user's or can't be written
//! only costs a compilation.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::time::SystemTime;
use std::{cmp, env};

use blake3::{Hash, OUT_LEN};

const DEFAULT_MIB: u64 = 256;
/// The ending of a kernel's file, and of one that is being written.
const SUFFIX: &str = ".kernel";

pub struct Folder {
    path: PathBuf,
    limit: u64,
}

impl Folder {
    /// The folder that the environment names, or else the one in the user's cache.
    pub fn find() -> Option<Folder> {
        let variable =
            |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let user = || variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let path = variable("QFUSE_CACHE_DIR").or_else(|| Some(user()?.join("qfuse")))?;
        let mib = env::var("QFUSE_CACHE_MIB").ok().and_then(|setting| setting.parse().ok());
        Some(Folder { path, limit: mib.unwrap_or(DEFAULT_MIB).saturating_mul(1 << 20) })
    }

    fn file(&self, key: &Hash) -> PathBuf {
        self.path.join(format!("{}{SUFFIX}", key.to_hex()))
    }

    pub fn read(&self, key: &Hash) -> Option<Vec<u8>> {
        let mut options = File::options();
        // Opening a pipe of this name would wait for ever.
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::custom_flags(&mut options, libc::O_NONBLOCK);
        let mut file = options.read(true).open(self.file(key)).ok()?;
        file.metadata().ok().filter(|found| is_private(found) && found.len() <= self.limit)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok()?;
        let (checksum, cubin) = bytes.split_at_checked(OUT_LEN)?;
        let _read_only = file.set_modified(SystemTime::now());
        (blake3::keyed_hash(key.as_bytes(), cubin) == *checksum).then(|| cubin.to_vec())
    }

    pub fn write(&self, key: &Hash, cubin: &[u8]) -> io::Result<()> {
        let mut builder = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(&self.path)?;
        let name = key.to_hex();
        let mut file = tempfile::Builder::new()
            .prefix(name.as_str())
            .suffix(SUFFIX)
            .tempfile_in(&self.path)?;
        file.write_all(blake3::keyed_hash(key.as_bytes(), cubin).as_bytes())?;
        file.write_all(cubin)?;
        file.persist(self.file(key))?;
        Ok(())
    }

    /// Removes the kernels that were used longest ago, until the rest are within the limit.
    pub fn trim(&self) -> io::Result<()> {
        let kernel = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            Hash::from_hex(name.strip_suffix(SUFFIX)?.get(..2 * OUT_LEN)?).ok()?;
            let found = entry.metadata().ok().filter(is_private)?;
            Some((cmp::Reverse(found.modified().ok()?), found.len(), entry.path()))
        };
        let mut kernels: Vec<_> = fs::read_dir(&self.path)?.flatten().filter_map(kernel).collect();
        kernels.sort();
        let mut total = 0;
        for (_, bytes, path) in kernels {
            total += bytes;
            if total > self.limit {
                let _gone_already = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

/// Whether this is a file that only this user can have written.
fn is_private(found: &Metadata) -> bool {
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        // SAFETY: `geteuid` takes nothing and can't fail.
        found.is_file() && found.uid() == unsafe { libc::geteuid() } && found.mode() & 0o022 == 0
    }
    #[cfg(not(unix))]
    found.is_file()
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::time::Duration;

    use super::*;

    fn key(n: u8) -> Hash {
        blake3::hash(&[n])
    }

    fn folder(limit: u64) -> (tempfile::TempDir, Folder) {
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join("cache");
        (home, Folder { path, limit })
    }

    #[test]
    fn a_damaged_file_is_a_miss_and_is_replaced() {
        let (_home, folder) = folder(1 << 20);
        folder.write(&key(0), b"another").unwrap();
        folder.write(&key(1), b"cubin").unwrap();
        let good = fs::read(folder.file(&key(1))).unwrap();
        let cut = (0..good.len()).map(|length| good[..length].to_vec());
        let flipped = (0..good.len()).map(|n| [&good[..n], &[!good[n]], &good[n + 1..]].concat());
        let unkeyed = [blake3::hash(b"cubin").as_bytes(), &b"cubin"[..]].concat();
        let misnamed = fs::read(folder.file(&key(0))).unwrap();
        for bad in cut.chain(flipped).chain([unkeyed, misnamed]) {
            fs::write(folder.file(&key(1)), bad).unwrap();
            assert_eq!(folder.read(&key(1)), None);
            folder.write(&key(1), b"cubin").unwrap();
            assert_eq!(folder.read(&key(1)).unwrap(), b"cubin");
        }
    }

    #[test]
    fn the_folder_is_private_and_a_file_that_others_could_write_is_a_miss() {
        let (_home, folder) = folder(1 << 20);
        folder.write(&key(1), b"cubin").unwrap();
        for path in [folder.path.clone(), folder.file(&key(1))] {
            assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o077, 0);
        }
        fs::set_permissions(folder.file(&key(1)), fs::Permissions::from_mode(0o666)).unwrap();
        assert_eq!(folder.read(&key(1)), None);
    }

    #[test]
    fn the_least_recently_used_go_first_and_other_files_stay() {
        let (_home, folder) = folder(3 * (OUT_LEN as u64 + 100));
        for n in 0..3 {
            folder.write(&key(n), &[n; 100]).unwrap();
            let long_ago = SystemTime::UNIX_EPOCH + Duration::from_secs(n.into());
            File::open(folder.file(&key(n))).unwrap().set_modified(long_ago).unwrap();
        }
        fs::write(folder.path.join("notes.kernel"), [0; 1000]).unwrap();
        assert!(folder.read(&key(0)).is_some());
        folder.write(&key(3), &[3; 100]).unwrap();
        folder.trim().unwrap();
        assert_eq!([0, 1, 2, 3].map(|n| folder.read(&key(n)).is_some()), [true, false, true, true]);
        assert!(folder.path.join("notes.kernel").exists());
    }
}
