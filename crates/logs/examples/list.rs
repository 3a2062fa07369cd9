//! Lists the graphs of logs, and reports how fast they were read and in how much memory.
//!
//! ```text
//! cargo run --release -p qfuse-logs --example list -- [--json] LOG...
//! ```

use std::time::Instant;

use qfuse_logs::{Error, Reader};

/// The most memory that the process has held, where Linux tells.
fn peak_memory() -> Option<String> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.trim().to_owned())
}

fn main() -> Result<(), Error> {
    let (flags, paths): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|arg| arg == "--json");
    for path in paths {
        let start = Instant::now();
        let mut reader = Reader::open(&path)?;
        for graph in &mut reader {
            let graph = graph?;
            if !flags.is_empty() {
                println!("{}", graph.to_json(true));
                continue;
            }
            let (inputs, calls) = (graph.inputs.len(), graph.calls.len());
            let problem = graph.problem.unwrap_or_default();
            let (line, kind, name) = (graph.line, graph.kind, graph.name);
            println!("{line}: {kind:?} {name}: {inputs} inputs, {calls} calls {problem}");
        }
        reader.warnings().iter().for_each(|warning| eprintln!("warning: {warning}"));
        let megabytes = std::fs::metadata(&path).map_or(0.0, |file| file.len() as f64 / 1e6);
        let rate = megabytes / start.elapsed().as_secs_f64();
        let memory = peak_memory().unwrap_or_default();
        eprintln!("{path}: {megabytes:.1} MB at {rate:.0} MB/s, peak memory {memory}");
    }
    Ok(())
}
