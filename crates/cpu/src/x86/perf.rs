//! Names generated code for Linux `perf`, which reads the names from `/tmp/perf-PID.map`.

use std::env;
use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;

/// `perf` sets the second variable for a command that it starts.
fn is_wanted() -> bool {
    match env::var_os("QFUSE_PERF_MAP") {
        Some(setting) => setting == "1",
        None => env::var_os("PERF_BUILDID_DIR").is_some(),
    }
}

pub fn announce(code: &[u8], name: impl FnOnce() -> String) -> io::Result<()> {
    if !is_wanted() {
        return Ok(());
    }
    let mut options = OpenOptions::new();
    options.append(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    let line = format!("{:x} {:x} {}\n", code.as_ptr() as usize, code.len(), name());
    options.open(format!("/tmp/perf-{}.map", std::process::id()))?.write_all(line.as_bytes())
}
