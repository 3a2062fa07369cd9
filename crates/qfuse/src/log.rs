//! `QFUSE_LOG`: `1` or `all` prints every stage to standard error, and a list prints those named.

use std::io::Write;

#[derive(Clone, Copy)]
pub enum Stage {
    Ir,
    Plan,
    Code,
}

pub fn show(stage: Stage, text: impl FnOnce() -> String) {
    let name = ["ir", "plan", "code"][stage as usize];
    let wanted = std::env::var("QFUSE_LOG").unwrap_or_default();
    if wanted.split(',').any(|item| ["1", "all", name].contains(&item.trim())) {
        let _closed = writeln!(std::io::stderr(), "=== qfuse: {name} ===\n{}", text());
    }
}
