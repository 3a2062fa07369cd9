//! The verifier and the parser accept a plan with every kind of statement, and refuse each way of
//! breaking it.

use qfuse_ir::Graph;
use qfuse_plan::{Expr, Kernel, Plan};

/// Only its buffers and its check matter.
const GRAPH: &str = "
    %codes: i32[4,64] = input
    %table: f32[10] = input
    %peak: f32[4] = const 0
    %rows: f32[4,64] = const 0
    %ok: bool[] = const 1
    check %ok a message
    output %peak
    output %rows
";
const PLAN: &str = "\
tmp0: 32 bytes
kernel extents=[4, 64] tile=[a1] pieces=[4, 32]
  v0: i32[a0,a1] = in0[256*a0 + 4*a1]
  v1: i32[] = 9
  v2: i32[a0,a1] = minu v0 v1
  v3: f32[a0,a1] = row v2 of 10 at in1[0], 4 apart
  v4: f32[a0] = reduce maximum v3 over [a1]
  v5: i32[a1] = index 1*a1 + 3
  v6: bool[a0,a1] = le v0 v5
  tmp0[8*a0 + 4*a1] = v4 for each piece
  out1[256*a0 + 4*a1] = v3
  check 0: v6
kernel extents=[4, 2] tile=[a1] backwards
  v0: f32[a0,a1] = tmp0[8*a0 + 4*a1]
  v1: f32[a0] = reduce maximum v0 over [a1]
  v2: f32[] = 0xffc00001
  v3: f32[a0] = min v2 v1
  out0[4*a0] = v3
";

fn graph() -> Graph {
    GRAPH.parse().unwrap()
}

fn plan() -> Plan {
    PLAN.parse().unwrap()
}

fn edited(from: &str, to: &str) -> String {
    assert!(PLAN.contains(from), "the plan has no `{from}`");
    PLAN.replacen(from, to, 1)
}

#[track_caller]
fn assert_refused<T, E: ToString>(outcome: Result<T, E>, expected: &str) {
    let message = outcome.map_or_else(|fault| fault.to_string(), |_| "it was accepted".into());
    assert!(message.contains(expected), "expected `{expected}`, but got `{message}`");
}

#[test]
fn the_plan_is_sound_and_prints_as_it_was_written() {
    plan().verify(&graph()).unwrap();
    assert_eq!(plan().to_string(), PLAN);
    assert_eq!(plan().kernels[1].values[2].expr, Expr::Const(0xffc0_0001));
}

#[test]
fn text_that_is_malformed() {
    for (from, to, expected) in [
        ("tmp0: 32", "tmp1: 32", "line 1: expected `tmp0:`"),
        ("32 bytes", "-32 bytes", "line 1: a size can't be negative"),
        ("[4, 64]", "[4 64]", "line 2: expected `,` at `64]"),
        ("v1: i32[]", "v7: i32[]", "line 4: expected v1"),
        ("v1: i32[]", "v1: int[]", "line 4: unknown dtype `int`"),
        ("= 9", "= 9.5", "line 4: `9.5` is no i32"),
        ("minu", "least", "line 5: unknown op `least`"),
        ("minu v0 v1", "minu v0 v1 x", "line 5: expected the end of the line at `x`"),
        ("1*a1 + 3", "1*a1 + 3*a1", "line 8: a1 has two steps"),
        ("1*a1 + 3", "1*a64", "line 8: expected an axis from a0 to a63"),
        ("tile=[a1]", "tile=[a0]", "line 2: the tile is [a1], not [a0]"),
    ] {
        assert_refused(edited(from, to).parse::<Plan>(), expected);
    }
}

#[test]
fn kernels_that_are_broken_on_their_own() {
    for (from, to, expected) in [
        ("extents=[4, 2]", "extents=[4, 0]", "line 13: an axis is empty"),
        ("pieces=[4, 32]", "pieces=[4, 65]", "don't lie within the extents"),
        ("pieces=[4, 32]", "pieces=[4]", "don't lie within the extents"),
        ("minu v0 v1", "minu v0 v2", "line 5: v2 is not defined above"),
        ("check 0: v6", "check 0: v7", "v7 is not defined"),
        ("= 9", "= 0x100000000", "doesn't fit i32"),
        ("le v0 v5", "le v3 v5", "le can't make bool from (f32, i32)"),
        ("le v0 v5", "le v0", "le can't make bool from (i32)"),
        ("v6: bool", "v6: i32", "le can't make i32 from (i32, i32)"),
        ("v2: i32[a0,a1]", "v2: i32[a0]", "line 5: it depends on [a0,a1], not [a0]"),
        ("index 1*a1", "index 1*a2", "there is no axis a2"),
        ("index 1*a1", "index 40000000*a1", "an index is an i32, and fits one"),
        ("in0[256*a0", "in0[-256*a0", "the step along a0 isn't positive"),
        ("in1[0]", "in1[-4]", "the offset is negative"),
        ("reduce maximum v3", "reduce sub v3", "sub can't reduce f32"),
        ("v3 over [a1]", "v3 over []", "it reduces no axis"),
        (
            "v3: f32[a0] = min v2 v1",
            "v3: f32[] = reduce add v1 over [a0,a1]",
            "v1 doesn't depend on [a1]",
        ),
        ("row v2", "row v0", "v0 may be outside the table"),
        ("= 9", "= 10", "v2 may be outside the table"),
        ("of 10", "of 0", "a table has rows"),
        (
            "v3: f32[a0] = min v2 v1",
            "v3: f32[a0] = row v1 of 10 at in1[0], 4 apart",
            "a position is an i32",
        ),
        ("check 0: v6", "check 0: v5", "a check takes a bool"),
        ("out0[4*a0]", "tmp0[4*a0]", "the kernel also reads tmp0"),
        ("out0[4*a0]", "out0[0]", "positions along [a0] share a place"),
        ("tmp0[8*a0 + 4*a1] = v4", "tmp0[8*a0] = v4", "positions along [a1] share a place"),
        ("out0[4*a0]", "out0[2*a0]", "steps along a0 land on bytes that are already written"),
        ("out1[256*a0", "out1[252*a0", "steps along a0 land on bytes that are already written"),
        (" for each piece", "", "it takes the result of one piece for the whole"),
        (" pieces=[4, 32]", "", "it isn't the result of a piece"),
    ] {
        assert_refused(edited(from, to).parse::<Plan>(), expected);
    }
}

/// Text can't spell these, or the parser would refuse them before the whole kernel is verified.
#[test]
fn kernels_that_a_pass_has_broken() {
    let broken = |edit: fn(&mut Kernel)| {
        let mut kernel = plan().kernels.remove(0);
        edit(&mut kernel);
        kernel.verify()
    };
    assert_refused(
        broken(|k| k.values.swap(1, 2)),
        "`v1: i32[a0,a1] = minu v0 v1`: v1 is not defined above",
    );
    assert_refused(broken(|k| k.values[4].phase = 0), "its phase is 1, not 0");
    assert_refused(broken(|k| k.values[5].axes = k.axes()), "it depends on [a1], not [a0,a1]");
    assert_refused(broken(|k| k.extents = vec![2; 65]), "there are too many axes");
}

#[test]
fn plans_that_do_not_suit_their_buffers() {
    for (from, to, expected) in [
        (
            "in0[256*a0 + 4*a1]",
            "in0[256*a0 + 4*a1 + 4]",
            "it needs 1028 bytes, and the buffer has 1024",
        ),
        ("in0[256*a0", "in0[4611686018427387904*a0", "and the buffer has 1024"),
        ("of 10", "of 11", "`in1[0]`: it needs 44 bytes, and the buffer has 40"),
        ("out0[4*a0]", "out0[8*a0]", "kernel 1: `out0[8*a0]`: it needs 28 bytes"),
        ("32 bytes", "28 bytes", "it needs 32 bytes, and the buffer has 28"),
        ("in1[0]", "in2[0]", "there is no such buffer"),
        ("in1[0]", "in0[0]", "the buffer holds i32, not f32"),
        ("in0[256*a0", "in0[254*a0", "it is misaligned for i32"),
        ("check 0", "check 1", "the graph has no check 1"),
        ("extents=[4, 2]", "extents=[4, 1]", "an axis has one position"),
        ("  tmp0[8*a0 + 4*a1] = v4 for each piece\n", "", "no earlier kernel writes the buffer"),
        ("extents=[4, 2]", "extents=[3, 2]", "out0 has 16 bytes, and 12 are written"),
        ("32 bytes", "36 bytes", "tmp0 has 36 bytes, and 32 are written"),
    ] {
        assert_refused(edited(from, to).parse::<Plan>().unwrap().verify(&graph()), expected);
    }
}

#[test]
fn a_buffer_that_is_written_after_it_is_read() {
    let mut plan = plan();
    plan.kernels.push(plan.kernels[0].clone());
    assert_refused(
        plan.verify(&graph()),
        "kernel 2: `tmp0[8*a0 + 4*a1]`: an earlier kernel has read",
    );
}

#[test]
fn rewrites_that_change_what_memory_is_touched() {
    let original = plan().kernels.remove(0);
    let replaces =
        |from, to| edited(from, to).parse::<Plan>().unwrap().kernels[0].verify_replaces(&original);
    replaces("le v0 v5", "lt v0 v5").unwrap();
    assert_refused(replaces("in1[0]", "in1[4]"), "it goes over more of in1");
    assert_refused(replaces("in1[0]", "in2[0]"), "it goes over more of in2");
    assert_refused(
        replaces("  out1[256*a0 + 4*a1] = v3\n", ""),
        "it writes 0 bytes of out1 in place of 1024",
    );
    assert_refused(replaces("extents=[4, 64]", "extents=[4, 63]"), "the domain has changed");
}

#[test]
#[cfg_attr(not(debug_assertions), ignore = "rewrites are verified only with debug assertions")]
#[should_panic(expected = "a rewrite broke a kernel: it writes 0 bytes of out0")]
fn a_rewrite_is_verified_as_it_is_applied() {
    plan().kernels[1].rewritten(|kernel| Kernel { effects: Vec::new(), ..kernel.clone() });
}
