//! Whatever is done to a log, its graphs are well formed, and a sound graph after it is found.

use std::collections::HashSet;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use qfuse_logs::Graph;

use crate::{every_log, forward, read};

const TOKENS: [&str; 30] = [
    "(",
    ")",
    "[",
    "]",
    "{",
    "}",
    "'",
    "\"",
    "'''",
    "\\",
    "%",
    ",",
    ":",
    "=",
    "#",
    " ",
    "\n",
    "\r",
    "\u{e9}",
    "\u{1f600}",
    "\x1b",
    "\x1b]",
    "&lt;",
    "<pre>",
    "-",
    "s0",
    "return ",
    "[rank1]:",
    "99999999999999999999999",
    "*",
];

#[derive(Clone, Debug)]
enum Edit {
    Insert(Index, &'static str),
    Delete(Index, usize),
    /// Copies some bytes from one place to another.
    Splice(Index, usize, Index),
    Truncate(Index),
}

fn edit() -> impl Strategy<Value = Edit> {
    let at = any::<Index>;
    prop_oneof![
        12 => (at(), select(&TOKENS[..])).prop_map(|(at, token)| Edit::Insert(at, token)),
        6 => (at(), 1..40usize).prop_map(|(at, count)| Edit::Delete(at, count)),
        4 => (at(), 1..400usize, at()).prop_map(|(from, count, to)| Edit::Splice(from, count, to)),
        1 => at().prop_map(Edit::Truncate),
    ]
}

fn apply(log: &mut Vec<u8>, edit: &Edit) {
    let length = log.len();
    let range = |at: &Index, count| at.index(length + 1)..length.min(at.index(length + 1) + count);
    match edit {
        Edit::Insert(at, token) => drop(log.splice(range(at, 0), token.bytes())),
        Edit::Delete(at, count) => drop(log.drain(range(at, *count))),
        Edit::Splice(from, count, to) => {
            let copied = log[range(from, *count)].to_vec();
            log.splice(range(to, 0), copied);
        }
        Edit::Truncate(at) => log.truncate(range(at, 0).start),
    }
}

/// Names are distinct, and each is defined before it is used.
fn assert_well_formed(graph: &Graph) {
    let mut defined = HashSet::new();
    for input in &graph.inputs {
        assert!(defined.insert(input.name.as_str()));
    }
    for call in &graph.calls {
        call.operands()
            .for_each(|value| value.each_ref(&mut |name| assert!(defined.contains(name))));
        assert!(defined.insert(&call.name));
    }
    for output in &graph.outputs {
        output.each_ref(&mut |name| assert!(defined.contains(name)));
    }
    assert!(serde_json::from_str::<serde_json::Value>(&graph.to_json(true)).is_ok());
}

#[test]
fn edited_logs() {
    let logs = every_log();
    let config =
        Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let config = Config { cases: config.cases * 8, ..config };
    proptest!(config, |(which in any::<Index>(), edits in prop::collection::vec(edit(), 1..24))| {
        let mut log = which.get(&logs).1.clone().into_bytes();
        edits.iter().for_each(|edit| apply(&mut log, edit));
        log.extend(format!("\n{}", forward("f32[2]", "y = x.survives()")).bytes());
        let graphs = read(&log);
        graphs.iter().for_each(assert_well_formed);
        let survives = |graph: &Graph| graph.problem.is_none() && graph.ops().eq(["survives"]);
        prop_assert!(graphs.iter().any(survives), "{}", String::from_utf8_lossy(&log));
    });
}
