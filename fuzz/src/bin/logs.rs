//! Reads any bytes as a log, and writes each graph that is found as JSON.
#![no_main]

use std::io::Cursor;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let reader = qfuse_logs::Reader::from_bytes("log", Cursor::new(bytes.to_vec()));
    for graph in reader.map_while(Result::ok) {
        assert!(graph.to_json(true).starts_with('{'));
    }
});
