//! The graphs of real logs. Those that can't be redistributed are read from beside the repository.

use std::fmt::Write;
use std::path::Path;

use qfuse_logs::Reader;

use crate::{SAMPLES, in_crate};

fn listing(folder: &Path) -> String {
    let mut text = String::new();
    for entry in walkdir::WalkDir::new(folder).sort_by_file_name() {
        let path = entry.unwrap().into_path();
        if path.is_dir() || path.ends_with("LICENSE") {
            continue;
        }
        writeln!(text, "{}", path.strip_prefix(folder).unwrap().display()).unwrap();
        for graph in Reader::open(&path).unwrap().map(Result::unwrap) {
            let typed = graph.inputs.iter().filter(|input| input.ty != Default::default()).count();
            let (inputs, calls, outputs) =
                (graph.inputs.len(), graph.calls.len(), graph.outputs.len());
            let state = if graph.problem.is_some() { ", with a problem" } else { "" };
            let counts = format!("{typed}/{inputs} inputs typed, {calls} calls, {outputs} outputs");
            writeln!(text, "  {}: {:?}, {counts}{state}", graph.line, graph.kind).unwrap();
        }
    }
    text
}

#[test]
fn logs_of_torch_2_16() {
    insta::assert_snapshot!(listing(&in_crate(SAMPLES)));
}

#[test]
fn logs_from_elsewhere() {
    for name in ["first", "public"] {
        let folder = in_crate("../../../shared/logs").join(name);
        if folder.is_dir() {
            insta::assert_snapshot!(name, listing(&folder));
        } else {
            eprintln!("skipped: {} is not here", folder.display());
        }
    }
}
