//! Compiling for a GPU on a machine that has no NVRTC.

use libtest_mimic::{Arguments, Completion, Trial};
use qfuse::{Architecture, Graph, Target};

fn main() {
    let trial = Trial::ignorable_test("the_want_of_nvrtc_is_an_error", || {
        let graph: Graph = include_str!("graphs/packed_int4.qf").parse()?;
        let Err(error) = qfuse::compile(&graph, Target::Cuda(Architecture(90))) else {
            return Ok(Completion::ignored_with("this machine has NVRTC"));
        };
        assert!(error.to_string().starts_with("can't load NVRTC: "), "{error}");
        Ok(Completion::Completed)
    });
    libtest_mimic::run(&Arguments::from_args(), vec![trial]).exit();
}
