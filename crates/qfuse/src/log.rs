//! `QFUSE_LOG`: `1` or `all` prints every stage to standard error, and a list prints those named.

use std::io::Write;

use crate::settings;

const NAMES: [&str; 5] = ["graph", "regions", "ir", "plan", "code"];

/// The forms that a program takes, in order.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Stage {
    Graph,
    Regions,
    Ir,
    Plan,
    Code,
}

/// Prints a stage if it is wanted.
pub fn show(stage: Stage, text: impl FnOnce() -> String) {
    let name = NAMES[stage as usize];
    if settings::text("QFUSE_LOG").split(',').any(|item| ["1", "all", name].contains(&item.trim()))
    {
        let _closed = writeln!(std::io::stderr(), "=== qfuse: {name} ===\n{}", text());
    }
}

pub(crate) fn check() -> Result<(), String> {
    let is_known = |item: &&str| NAMES.contains(item) || ["", "0", "1", "all"].contains(item);
    match settings::text("QFUSE_LOG").split(',').map(str::trim).find(|item| !is_known(item)) {
        None => Ok(()),
        Some(item) => Err(format!(
            "QFUSE_LOG: '{item}' is not a stage: choose from all, {}",
            NAMES.join(", ")
        )),
    }
}
