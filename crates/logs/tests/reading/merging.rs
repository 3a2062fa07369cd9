//! When two prints are one graph.

use qfuse_logs::{Kind, Reader};

use crate::{forward, read, render};

fn input_types(log: &str) -> Vec<String> {
    read(log).iter().map(|graph| render::ty(&graph.inputs[0].ty)).collect()
}

#[test]
fn the_better_typed_print_is_kept_in_either_order() {
    let [bare, typed] = ["f32[2]", "f32[2][1]cpu"].map(|ty| forward(ty, "y = x.abs()"));
    assert_eq!(input_types(&format!("{bare}{typed}")), ["float32 [2] [1] cpu"]);
    assert_eq!(input_types(&format!("{typed}{bare}")), ["float32 [2] [1] cpu"]);
}

#[test]
fn other_input_types_make_another_graph() {
    let types = ["f32[2][1]cpu", "f16[2][1]cpu", "f32[3][1]cpu", "f32[2][2]cpu", "f32[2][1]cuda:0"];
    assert_eq!(read(types.map(|ty| forward(ty, "y = x.abs()")).concat()).len(), types.len());
}

#[test]
fn fingerprints_ignore_names_and_spelling_but_not_arguments() {
    let of = |ty, body| read(forward(ty, body)).remove(0).fingerprint;
    let first = of("f32[2*s0]", "a = x + 1.0\ny = a - x");
    assert_eq!(first, of("f32[s0*2]", "b = x + 1.\nc = b\ny = c - x;  b = None"));
    assert_ne!(first, of("f32[2*s0]", "a = x + 1\ny = a - x"));
    assert_ne!(first, of("f32[2*s0]", "a = x + 1.0\ny = x - a"));
}

#[test]
fn a_repeat_is_dropped_however_far_from_the_first() {
    let graphs = |name: &str| -> String {
        (0..300).map(|n| forward("f32[2]", &format!("{name} = x + {n}\ny = -{name}"))).collect()
    };
    let lines: Vec<_> = read(graphs("a") + &graphs("b")).iter().map(|graph| graph.line).collect();
    assert_eq!(lines, (0..300).map(|n| 2 + 5 * n).collect::<Vec<_>>());
}

#[test]
fn a_later_stage_lends_its_hints() {
    let log = forward("f32[s0]", "y = x.abs()")
        + "def call(args):\n    arg0_1, = args\n    args.clear()\n    \
           assert_size_stride(arg0_1, (s0, ), (1, ))\n    return (arg0_1, )\ndef get_args():\n    \
           arg0_1 = rand_strided((48, ), (1, ), device='cpu', dtype=torch.float32)\n";
    assert_eq!(read(log).iter().map(|graph| graph.hints["s0"]).collect::<Vec<_>>(), [48, 48]);
}

#[test]
fn a_folder_is_read_in_order_and_its_file_names_are_titles() {
    let folder = tempfile::tempdir().unwrap();
    let frame = folder.path().join("-_0_0_0");
    std::fs::create_dir(&frame).unwrap();
    let [sin, cos, tan] =
        ["sin", "cos", "tan"].map(|op| forward("f32[2]", &format!("y = x.{op}()")));
    for (name, text) in [
        ("inductor_post_grad_graph_3.txt", cos),
        ("dynamo_output_graph_0.txt", sin.clone()),
        ("before_pre_grad_graph_1.txt", sin),
        ("quoted.json", tan.clone()),
        ("kernel.bin", "\0".repeat(100) + "\n" + &tan),
    ] {
        std::fs::write(frame.join(name), text).unwrap();
    }
    #[cfg(unix)]
    std::os::unix::fs::symlink(folder.path(), frame.join("loop")).unwrap();
    let graphs = Reader::open(folder.path()).unwrap().map(Result::unwrap);
    let found: Vec<_> = graphs.map(|graph| (graph.kind, graph.calls[0].target.clone())).collect();
    assert_eq!(found, [(Kind::Dynamo, "sin".to_owned()), (Kind::PostGrad, "cos".to_owned())]);
}
