//! The environment variables. Each is read anew whenever a graph is compiled.

use std::env;

use qfuse_plan::Switches;

use crate::{Target, log};

const DEFAULT_REUSE_MIB: usize = 256;

/// Fails for a variable whose value means nothing, and names it.
pub fn check() -> Result<(), String> {
    Target::host().map_err(|cause| format!("QFUSE_CPU: {cause}"))?;
    Switches::from_environment().map_err(|cause| cause.to_string())?;
    flag("QFUSE_STRICT").and(flag("QFUSE_PERF_MAP"))?;
    mib("QFUSE_CACHE_MIB").and(reused_bytes())?;
    log::check()
}

/// Whether a fault raises an error, where otherwise PyTorch would do the work.
pub fn is_strict() -> bool {
    flag("QFUSE_STRICT") == Ok(true)
}

/// How much of the memory of large results may be kept for later ones.
pub fn reused_bytes() -> Result<usize, String> {
    Ok(mib("QFUSE_REUSE_MIB")?.unwrap_or(DEFAULT_REUSE_MIB).saturating_mul(1 << 20))
}

pub(crate) fn text(name: &str) -> String {
    env::var_os(name).unwrap_or_default().to_string_lossy().into_owned()
}

fn flag(name: &str) -> Result<bool, String> {
    match text(name).as_str() {
        "" | "0" => Ok(false),
        "1" => Ok(true),
        other => Err(format!("{name}: '{other}' is neither 0 nor 1")),
    }
}

fn mib(name: &str) -> Result<Option<usize>, String> {
    let setting = Some(text(name)).filter(|setting| !setting.is_empty());
    let parse = |setting: String| {
        setting.parse().map_err(|_| format!("{name}: '{setting}' is not a whole number of MiB"))
    };
    setting.map(parse).transpose()
}
