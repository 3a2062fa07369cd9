//! Parses a quantizer from the text form, compiles it and runs it on slices.
//!
//! `cargo run --example per_row_int8`

use bytemuck::{cast_slice, cast_slice_mut};
use qfuse::{Graph, Target};

const QUANTIZER: &str = "
    %x: f32[2,4] = input
    %size: f32[2,4] = abs %x
    %peak: f32[2,1] = reduce maximum %size
    %levels: f32[2,1] = const 127
    %scale: f32[2,1] = div %peak %levels
    %step: f32[2,4] = expand %scale
    %steps: f32[2,4] = div %x %step
    %rounded: f32[2,4] = round %steps
    %whole: i32[2,4] = cast %rounded
    %codes: i8[2,4] = cast %whole
    output %codes
    output %scale
";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let graph: Graph = QUANTIZER.parse()?;
    let program = qfuse::compile(&graph, Target::host()?)?;

    let x: [f32; 8] = [0.5, -127.0, 1.5, 64.0, 254.0, 5.0, -3.0, 0.0];
    let (mut codes, mut scales) = ([0i8; 8], [0f32; 2]);
    program
        .run(&[cast_slice(&x)], &mut [cast_slice_mut(&mut codes), cast_slice_mut(&mut scales)])?;

    println!("{} kernel for {}", program.kernels().len(), program.target());
    println!("codes {codes:?}\nscales {scales:?}");
    assert_eq!((codes, scales), ([0, -127, 2, 64, 127, 2, -2, 0], [1.0, 2.0]));
    Ok(())
}

#[test]
fn runs() {
    main().unwrap();
}
