//! The graphs of real logs. Those that can't be redistributed are read from beside the repository.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use libtest_mimic::{Arguments, Completion, Trial};
use qfuse_logs::Reader;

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

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

fn logs_from_elsewhere(name: &'static str) -> Trial {
    Trial::ignorable_test(format!("logs_from_elsewhere::{name}"), move || {
        let path = format!("../shared/logs/{name}");
        let folder = in_repository(&path);
        if !folder.is_dir() {
            return Ok(Completion::ignored_with(format!("there is no folder {path}")));
        }
        insta::assert_snapshot!(name, listing(&folder));
        Ok(Completion::Completed)
    })
}

fn main() {
    let own = Trial::test("logs_of_torch_2_16", || {
        let folder = in_repository("tests/logs/torch-2.16");
        insta::assert_snapshot!("logs_of_torch_2_16", listing(&folder));
        Ok(())
    });
    let trials = vec![own, logs_from_elsewhere("first"), logs_from_elsewhere("public")];
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
