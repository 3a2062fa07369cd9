//! The quick form of `fuzz/run ir`: a graph with some words changed is refused, or else compiles.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use qfuse::{Graph, Target};

const GRAPHS: [&str; 4] = [
    include_str!("../../ir/tests/graphs/every_kind.qf"),
    include_str!("graphs/idle_ops.qf"),
    include_str!("graphs/packed_int4.qf"),
    include_str!("graphs/per_tensor.qf"),
];
const STRANGERS: [&str; 8] =
    ["", "0", "-1", "2147483648", "9223372036854775807", "nan", "\u{e9}", "\n"];

#[test]
fn edited_graphs() {
    let seeded =
        Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let edits =
        prop::collection::vec((any::<[Index; 2]>(), select(&STRANGERS[..]), any::<bool>()), 1..3);
    proptest!(Config { cases: 5000, ..seeded }, |(text in select(&GRAPHS[..]), edits in edits)| {
        let alike = |a: &u8, b: &u8| a.is_ascii_alphanumeric() && b.is_ascii_alphanumeric();
        let mut words: Vec<&[u8]> = text.as_bytes().chunk_by(alike).collect();
        for ([to, from], stranger, is_strange) in edits {
            let word = if is_strange { stranger.as_bytes() } else { *from.get(&words) };
            *to.get_mut(&mut words) = word;
        }
        if let Ok(graph) = String::from_utf8_lossy(&words.concat()).parse::<Graph>() {
            let printed = graph.to_string();
            prop_assert_eq!(printed.parse::<Graph>().unwrap().to_string(), printed);
            qfuse::compile(&graph, Target::host().unwrap()).unwrap();
        }
    });
}
