//! Past a limit, one graph is refused by the limit's name and the next is still read.

use std::io::{Cursor, Read};

use qfuse_logs::{Limit, Reader};

use crate::{forward, read};

fn sound() -> String {
    forward("f32[2]", "y = x.abs()")
}

#[track_caller]
fn assert_refused(log: String, limit: Limit) {
    let graphs = read(log + &sound());
    let problems: Vec<_> = graphs.iter().map(|graph| graph.problem.as_deref()).collect();
    assert!(
        matches!(problems[..], [Some(why), None] if why.contains(limit.name())),
        "{problems:?}"
    );
}

#[test]
fn deep_expressions() {
    let n = 100_000;
    let stairs =
        (0..100).fold("x".to_owned(), |inner, _| format!("({inner}{})", " + x".repeat(100)));
    for expression in [
        format!("{}x{}", "(".repeat(n), ")".repeat(n)),
        "[".repeat(n),
        format!("x{}", " + x".repeat(n)),
        format!("x{}", " ** x".repeat(n)),
        format!("x{}", ".a".repeat(n)),
        format!("x{}", "[0]".repeat(n)),
        format!("x{}", "()".repeat(n)),
        format!("{}x", "-".repeat(n)),
        format!("{}x", "not ".repeat(n)),
        stairs,
    ] {
        assert_refused(forward("f32[2]", &format!("y = {expression}")), Limit::Nesting);
    }
}

#[test]
fn deep_values_in_the_formats_that_are_not_python() {
    let deep = format!("{}1{}", "[".repeat(10_000), "]".repeat(10_000));
    for log in [
        format!("graph():\n  %1 : int[] = prim::Constant[value={deep}]()\n  return (%1)\n"),
        format!("opcode name target args kwargs\ncall_function y f ({deep},) {{}}\n"),
        format!(
            "%x : [num_users=1] = placeholder[target=x]\n%y : [num_users=1] = \
             call_function[target=f](args = ({deep},), kwargs = {{}})\nreturn y\n"
        ),
    ] {
        assert_refused(log, Limit::Nesting);
    }
}

#[test]
fn a_deep_size_is_unknown() {
    let graph = &read(forward(&format!("f32[s0{}, 2]", "+1".repeat(1000)), "y = x.abs()"))[0];
    assert_eq!(crate::render::ty(&graph.inputs[0].ty), "float32 [?, 2]");
}

#[test]
fn values_that_grow_through_names() {
    assert_refused(forward("f32[2]", &"x = [x]\n".repeat(1000)), Limit::Nesting);
    assert_refused(forward("f32[2]", &"x = [x, x]\n".repeat(100)), Limit::GraphBytes);
}

#[test]
fn wide_statements() {
    let list = "1,".repeat(Limit::StatementItems.value() + 1);
    assert_refused(forward("f32[2]", &format!("y = [{list}]")), Limit::StatementItems);
}

#[test]
fn many_calls() {
    let body = "y = -x\n".repeat(Limit::GraphCalls.value() + 1);
    assert_refused(forward("f32[2]", &body), Limit::GraphCalls);
}

#[test]
fn many_bytes() {
    let line = format!("# {}\n", "-".repeat(1 << 20));
    let body = line.repeat(Limit::GraphBytes.value() / line.len() + 1);
    assert_refused(forward("f32[2]", &body), Limit::GraphBytes);
}

#[test]
fn a_long_line_in_a_graph() {
    let body = format!("y = '{}'", "-".repeat(Limit::LineBytes.value()));
    assert_refused(forward("f32[2]", &body), Limit::LineBytes);
}

#[test]
fn a_long_line_elsewhere_is_skipped_with_a_warning() {
    let line = std::io::repeat(b'x').take(2 * Limit::LineBytes.value() as u64);
    let mut reader = Reader::from_bytes("log", line.chain(Cursor::new(format!("\n{}", sound()))));
    assert_eq!(reader.by_ref().map(|graph| graph.unwrap().line).collect::<Vec<_>>(), [3]);
    assert!(
        matches!(reader.warnings(), [warning] if warning.contains("line 1 is over the line_bytes"))
    );
}

#[test]
fn a_graph_as_large_as_real_ones_is_read() {
    let inputs: Vec<_> =
        (0..20_000).map(|n| format!("arg{n}_1: \"bf16[64, 64][64, 1]cuda:0\"")).collect();
    let call = |n| format!("    y = torch.ops.aten.add.Tensor(arg19999_1, {n})\n");
    let body: String = (0..120_000).map(call).collect();
    let graph =
        &read(format!("def forward(self, {}):\n{body}    return y\n", inputs.join(", ")))[0];
    assert_eq!((graph.inputs.len(), graph.calls.len(), &graph.problem), (20_000, 120_000, &None));
}
