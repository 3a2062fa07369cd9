//! Each file in `cases/<pass>/` is a test of that pass: its input, a line of `===`, and the plan that
//! is expected. The passes up to `trace_outputs` take a graph, and the others a plan.
//!
//! `UPDATE_EXPECTED=1 cargo test -p qfuse-plan --test cases` writes what the passes give now.

use std::path::Path;
use std::{env, fs};

use libtest_mimic::{Arguments, Failed, Trial};
use qfuse_ir::Graph;
use qfuse_plan::{Limits, Plan, Switches, fuse};

const RULE: &str = "\n===\n";
/// Small enough that a small graph passes them.
const LIMITS: Limits = Limits {
    tile: 256,
    spread_tile: 0,
    spread_run: 0,
    folded_bytes: 1024,
    line: 4,
    piece: 128,
    least_piece: 128,
    enough_pieces: 1,
    piece_line: 4,
    is_orderly: true,
    fuses_products: true,
};

fn apply(pass: &str, input: &str) -> Result<Plan, Failed> {
    Ok(match pass {
        "spell_overwrites" | "shorten_folds" | "trace_outputs" => {
            let graph: Graph = input.parse()?;
            let graph = fuse::spell_overwrites(&graph).unwrap_or(graph);
            let shortened = fuse::shorten_folds(&graph, &LIMITS);
            let plan = fuse::trace_outputs(
                shortened.as_ref().unwrap_or(&graph),
                &LIMITS,
                Switches::default(),
            );
            plan.verify(&graph)?;
            plan
        }
        "merge_kernels" => fuse::merge_kernels(input.parse()?, &LIMITS),
        "split_reductions" => fuse::split_reductions(input.parse()?, &LIMITS),
        "order_writes" => {
            let plan = fuse::order_writes(input.parse()?, &LIMITS);
            plan.verify_order()?;
            plan
        }
        "choose_directions" => fuse::choose_directions(input.parse()?),
        _ => return Err(format!("there is no pass `{pass}`").into()),
    })
}

fn run(pass: &str, path: &Path) -> Result<(), Failed> {
    let text = fs::read_to_string(path)?;
    let (input, expected) = text.split_once(RULE).ok_or("the file has no line of `===`")?;
    let actual = apply(pass, input)?.to_string();
    if actual == expected {
        return Ok(());
    }
    if env::var_os("UPDATE_EXPECTED").is_some() {
        fs::write(path, [input, RULE, &actual].concat())?;
    }
    Err(format!("expected\n{expected}but the pass gave\n{actual}").into())
}

fn main() -> std::io::Result<()> {
    let mut trials = Vec::new();
    for folder in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cases"))? {
        let folder = folder?;
        for file in fs::read_dir(folder.path())? {
            let (file, pass) = (file?, folder.file_name().display().to_string());
            let name = format!("{pass}/{}", file.file_name().display());
            trials.push(Trial::test(name, move || run(&pass, &file.path())));
        }
    }
    trials.sort_by(|a, b| a.name().cmp(b.name()));
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}
