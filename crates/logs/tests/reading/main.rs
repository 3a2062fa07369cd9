//! Reads logs through the crate's public interface.

mod formats;
mod limits;
mod merging;
mod mutations;
mod render;
mod wrapping;

use std::io::Cursor;
use std::path::PathBuf;

use qfuse_logs::{Graph, Reader};

fn read(log: impl AsRef<[u8]>) -> Vec<Graph> {
    let reader = Reader::from_bytes("log", Cursor::new(log.as_ref().to_vec()));
    reader.collect::<Result<_, _>>().unwrap()
}

fn in_crate(path: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The name and the text of each file in a folder of the crate.
fn texts(folder: &str) -> Vec<(String, String)> {
    let paths = std::fs::read_dir(in_crate(folder)).unwrap().map(|entry| entry.unwrap().path());
    let mut texts: Vec<_> = paths
        .map(|path| {
            let name = path.file_name().unwrap().to_str().unwrap().to_owned();
            (name, std::fs::read_to_string(path).unwrap())
        })
        .collect();
    texts.sort();
    assert!(!texts.is_empty());
    texts
}

/// Whole logs that PyTorch wrote.
const SAMPLES: &str = "../../tests/logs/torch-2.16";
/// Small logs, each made to show one format.
const INPUTS: &str = "tests/reading/inputs";

fn every_log() -> Vec<(String, String)> {
    [texts(SAMPLES), texts(INPUTS)].concat()
}

/// A graph with one input `x` of type `ty`, whose `body` defines `y`.
fn forward(ty: &str, body: &str) -> String {
    let body: String = body.lines().map(|line| format!("        {line}\n")).collect();
    format!(
        "class GraphModule(torch.nn.Module):\n    def forward(self, x: \"{ty}\"):\n{body}        \
         return (y,)\n"
    )
}
