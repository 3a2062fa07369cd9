//! The blocks of output in docs/architecture.md are what the compiler gives for its example.
//!
//! A block follows a line `<!-- output: NAME -->`, and a line of `...` in it stands for any lines.
//! tests/test_walkthrough.py checks that the example's Python lowers to the same graph.

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use qfuse::{Architecture, Graph, Isa, Target};
use qfuse_aten::{Arg, Call, Device, Dialect, Division, Number, Operand, Region, TensorType};
use qfuse_ir::{DType, Layout, Residence};

const PAGE: &str = include_str!("../../../docs/architecture.md");

/// The ATen calls of the example. Value 0 is `x`, and each call makes the next.
fn region() -> Region {
    let call = |op: &str, this, rest: &[(&str, Arg)]| {
        let rest = rest.iter().map(|(name, arg)| (name.to_string(), arg.clone()));
        let args = [("self".into(), Arg::Value(this))].into_iter().chain(rest).collect();
        Call { op: format!("aten.{op}"), args, way: 0 }
    };
    let int = |value| Arg::Number(Number::Int(value));
    let over_rows =
        [("dim", Arg::List(vec![int(1)])), ("keepdim", Arg::Number(Number::Bool(true)))];
    let calls = vec![
        call("abs", 0, &[]),
        call("amax", 1, &over_rows),
        call("div", 2, &[("other", int(127))]),
        call("div", 0, &[("other", Arg::Value(3))]),
        call("round", 4, &[]),
        call("_to_copy", 5, &[("dtype", Arg::DType(DType::I8))]),
    ];
    Region { calls, results: vec![3, 6] }
}

fn lowered(device: Device) -> Result<Graph, Failed> {
    let (division, align) = match device {
        Device::Cpu => (Division::True, 4),
        Device::Cuda => (Division::ByReciprocal(DType::F64), 16),
    };
    // The example asks nothing else of the dialect.
    let dialect = Dialect { division: Some(division), ..Dialect::unknown(device, DType::F32) };
    let (layout, residence) = (Layout::contiguous(&[64, 256]), Residence::Device { align });
    let x = Operand::Tensor(TensorType { dtype: DType::F32, layout, residence, skew: 0 });
    Ok(region().lower(&[x], &dialect)?.graph)
}

/// The lines of each block with this name.
fn blocks(name: &str) -> Vec<Vec<&'static str>> {
    let marker = format!("<!-- output: {name} -->\n");
    let lines =
        |rest: &'static str| rest.lines().skip(1).take_while(|line| *line != "```").collect();
    PAGE.split(&marker).skip(1).map(lines).collect()
}

fn matches(block: &[&str], actual: &[&str]) -> bool {
    match block.split_first() {
        None => actual.is_empty(),
        Some((line, rest)) if line.trim() == "..." => {
            (1..=actual.len()).any(|skipped| matches(rest, &actual[skipped..]))
        }
        Some((line, rest)) => actual.first() == Some(line) && matches(rest, &actual[1..]),
    }
}

fn compare(name: &str, actual: &str) -> Result<(), Failed> {
    let (blocks, lines) = (blocks(name), actual.lines().collect::<Vec<_>>());
    if blocks.is_empty() || !blocks.iter().all(|block| matches(block, &lines)) {
        return Err(format!("the page's `{name}` should be taken from\n{actual}").into());
    }
    Ok(())
}

fn main() {
    let listing = |device, target| Ok::<_, Failed>(qfuse::listing(&lowered(device)?, target)?);
    let trials = vec![
        Trial::test("ir", || compare("ir", &lowered(Device::Cpu)?.to_string())),
        Trial::test("plan", move || {
            compare("plan", &listing(Device::Cpu, Target::Cpu(Isa::Portable))?.plan)
        }),
        Trial::ignorable_test("avx2", move || {
            if !Isa::Avx2.is_available() {
                return Ok(Completion::ignored_with("this processor lacks avx2"));
            }
            compare("avx2", &listing(Device::Cpu, Target::Cpu(Isa::Avx2))?.code)?;
            Ok(Completion::Completed)
        }),
        Trial::test("cuda", move || {
            compare("cuda", &listing(Device::Cuda, Target::Cuda(Architecture(90)))?.code)
        }),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
