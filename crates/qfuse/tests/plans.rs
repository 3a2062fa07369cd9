//! The plans for the graphs in `graphs/`, and what can't be compiled or run.

use qfuse::{Graph, Isa, Target};

const PACKED_INT4: &str = include_str!("graphs/packed_int4.qf");

fn parse(text: &str) -> Graph {
    text.parse().unwrap()
}

#[test]
fn plans() {
    for (name, text) in [
        ("packed_int4", PACKED_INT4),
        ("per_tensor", include_str!("graphs/per_tensor.qf")),
        ("idle_ops", include_str!("graphs/idle_ops.qf")),
    ] {
        insta::assert_snapshot!(
            name,
            qfuse::listing(&parse(text), Target::Cpu(Isa::Portable)).unwrap().plan
        );
    }
}

#[test]
fn a_long_chain_is_cut_into_kernels() {
    let mut text = "%0: i32[40] = input\n%one: i32[40] = const 1\n".to_string();
    text.extend((0..5000).map(|n| format!("%{}: i32[40] = add %{n} %one\n", n + 1)));
    let program =
        qfuse::compile(&parse(&(text + "output %5000")), Target::host().unwrap()).unwrap();
    let mut sums = [0i32; 40];
    program
        .run(&[bytemuck::cast_slice(&[7i32; 40])], &mut [bytemuck::cast_slice_mut(&mut sums)])
        .unwrap();
    assert_eq!(sums, [5007; 40]);
}

#[test]
fn slices_of_the_wrong_size_are_refused() {
    let program = qfuse::compile(&parse(PACKED_INT4), Target::host().unwrap()).unwrap();
    let message = |input: &[u8], outputs: &mut [&mut [u8]]| {
        program.run(&[input], outputs).unwrap_err().to_string()
    };
    assert_eq!(message(&[0; 1023], &mut []), "input 0 has 1023 bytes, but its layout needs 1024");
    assert_eq!(
        message(&[0; 1024], &mut [&mut [0; 256]]),
        "the program has 2 outputs, but 1 were given"
    );
}

#[test]
fn a_failed_check_gives_its_message() {
    let program = qfuse::compile(
        &parse("%ok: bool[3] = input\ncheck %ok not all is well"),
        Target::host().unwrap(),
    )
    .unwrap();
    assert!(program.run(&[&[1, 1, 1]], &mut []).is_ok());
    assert_eq!(program.run(&[&[1, 1, 0]], &mut []).unwrap_err().to_string(), "not all is well");
}
