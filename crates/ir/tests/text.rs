//! The text form, and the verifier behind it.

use qfuse_ir::{DType, Graph, Layout};

const EVERY_KIND: &str = include_str!("graphs/every_kind.qf");

#[test]
fn prints_as_it_was_parsed() {
    assert_eq!(EVERY_KIND.parse::<Graph>().unwrap().to_string(), EVERY_KIND);
}

#[test]
fn faults_are_named_with_their_line() {
    for (statement, message) in [
        ("%y: f32[4] = frob %x", "unknown op `frob`"),
        ("%y: f33[4] = abs %x", "unknown dtype `f33`"),
        ("%y: f32[4] = abs %z", "%z is not defined above"),
        ("%x: f32[4] = abs %x", "%x is defined twice"),
        ("%y: f32[4] = abs %x please", "unexpected `please`"),
        ("%y: f32[5] = abs %x", "abs can't make f32[5] from (f32[4])"),
        ("%y: f32[4] = add", "add can't make f32[4] from ()"),
        ("%y: f32[2] = slice %x dim=0 start=3", "it steps forwards inside one dimension"),
        ("%y: f32[4] = permute %x order=[7]", "it names each dimension once"),
        ("%y: f32[1] = reduce div %x", "it adds or takes an extreme"),
        ("%y: i8[4] = const 128", "`128` is no i8"),
        ("%y: f32[-1] = input", "[-1] is not a shape"),
        ("%y: f32[4611686018427387904,4] = input", "is not a shape"),
        ("%y: f32[4] = input strides=[-1]", "[-1] are not strides"),
        ("output %x strides=[2]", "no gap or overlap"),
        ("check %x oh no", "a check takes a bool tensor"),
        ("x = 1", "expected `%name: dtype[shape] = op ...`"),
    ] {
        let error = format!("%x: f32[4] = input\n\n{statement}").parse::<Graph>().unwrap_err();
        assert_eq!(error.line, 3);
        assert!(error.message.contains(message), "{statement}: {error}");
    }
}

#[test]
fn every_narrow_float_survives_a_round_trip() {
    for format in DType::all().filter_map(DType::minifloat) {
        for code in (0..2 * format.sign()).filter(|&code| !format.decode(code).is_nan()) {
            assert_eq!(format.encode(format.decode(code)), code, "{format:?}");
        }
    }
    let largest = [DType::E4M3, DType::E5M2, DType::E4M3Fnuz, DType::F16]
        .map(|dtype| dtype.minifloat().unwrap().largest());
    assert_eq!(largest, [448.0, 57344.0, 240.0, 65504.0]);
}

#[test]
fn a_reshape_keeps_strides_only_within_even_runs() {
    let rows_with_gaps = Layout { shape: vec![4, 6], strides: vec![8, 1] };
    assert_eq!(rows_with_gaps.reshape(&[2, 2, 3, 2]).unwrap().strides, [16, 8, 2, 1]);
    assert_eq!(rows_with_gaps.reshape(&[24]), None);
}

#[test]
fn a_message_that_ends_in_a_control_character_prints_as_it_parses() {
    let printed = "%x: bool[] = input\ncheck %x oh no\0".parse::<Graph>().unwrap().to_string();
    assert!(printed.ends_with("check %0 oh no\n"), "{printed:?}");
}
