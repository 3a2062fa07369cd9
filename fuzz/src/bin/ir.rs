//! Parses any text as a graph. One that is accepted prints as text that parses back, and compiles.
#![no_main]

use qfuse::{Graph, Target};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(graph) = text.parse::<Graph>() else { return };
    let printed = graph.to_string();
    let again: Graph = printed.parse().unwrap_or_else(|error| panic!("{error} in\n{printed}"));
    assert_eq!(again.to_string(), printed);
    qfuse::compile(&graph, Target::host().unwrap()).unwrap();
});
