//! What each format is read to.

use qfuse_logs::torchscript_exports;

use crate::{INPUTS, SAMPLES, forward, in_crate, read, render, texts};

#[test]
fn each_input_matches_its_snapshot() {
    for (name, text) in texts(INPUTS) {
        let graphs = read(text);
        let shown = graphs.iter().map(|graph| format!("{}: {}", graph.line, render::graph(graph)));
        insta::assert_snapshot!(name, shown.collect::<Vec<_>>().join("\n"), "");
    }
}

#[test]
fn json_spells_out_every_value() {
    let body =
        "y = x.f(None, True, -1, -inf, 's', [x], (), x[1:], ..., torch.int8, d = device('cpu'))";
    let graph = &read(forward("f32[s0, 2*s0][2, 1]cpu", body))[0];
    insta::assert_snapshot!(graph.to_json(true).replace(&graph.fingerprint, "hash"));
    let listing = graph.to_json(false);
    assert!(listing.contains(r#""ops":["operator.getitem","f"],"hints""#), "{listing}");
}

#[test]
fn code_that_is_not_straight_line_is_named_with_its_line() {
    for (statement, name) in [
        ("import os", "an import"),
        ("for i in x: pass", "a loop"),
        ("y = [i for i in x]", "a loop"),
        ("y = (lambda: 1)()", "a lambda"),
        ("y = f'{x}'", "an f-string"),
        ("y = x if x else x", "a condition"),
        ("with open('a') as f: pass", "a `with` block"),
        ("y = torch.add(*x)", "`y = torch.add(*x)`"),
        ("x.data = 1", "`x.data = 1`"),
        ("y = x[0](1)", "`y = x[0](1)`"),
    ] {
        let graphs = read(forward("f32[2]", statement));
        let problem = graphs[0].problem.as_deref().unwrap();
        assert!(problem.starts_with(&format!("line 3: {name} is not part")), "{problem}");
    }
}

#[test]
fn exports_are_the_text_between_the_tags() {
    let path = in_crate(SAMPLES).join("torchscript_graph_export.log");
    let log = std::fs::read_to_string(&path).unwrap();
    let expected: Vec<String> = log
        .split("<GRAPH_EXPORT>\n")
        .skip(1)
        .map(|rest| {
            let lines = rest.split_inclusive('\n').take_while(|line| !line.contains("</GRAPH"));
            lines.map(|line| line.split_once("] ").unwrap().1).collect()
        })
        .collect();
    assert_eq!(expected.len(), 5);
    assert_eq!(torchscript_exports(path, || true).unwrap(), expected);
}

#[test]
fn exports_keep_repeats_and_leave_out_one_that_is_cut_off() {
    let ir = "graph(%x : Tensor):\n  return (%x)\n";
    let prefixed: String = ir.lines().map(|line| format!("any | {line}\n")).collect();
    let cut = format!("any | <GRAPH_EXPORT>\n{prefixed}");
    let whole = format!("{cut}any | </GRAPH_EXPORT>\n");
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("{whole}{cut}{whole}{ir}")).unwrap();
    assert_eq!(torchscript_exports(&file, || true).unwrap(), [ir, ir]);
}

#[test]
fn a_table_needs_no_header() {
    let log = std::fs::read_to_string(in_crate(SAMPLES).join("print_tabular.txt")).unwrap();
    let rows = &log[log.find("placeholder").unwrap()..];
    assert_eq!(render::graph(&read(rows)[0]), render::graph(&read(&log)[0]));
}
