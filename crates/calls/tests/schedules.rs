//! Small graphs, and the steps that they run as.

use std::sync::Arc;

use qfuse_aten::{Described, Dialect, Question};
use qfuse_calls::{
    Arg, Call, Constant, Device, Element, Graph, Group, Host, HostError, Id, Kind, Op, Stop, Table,
    Tensor, Traits, Type, schedule,
};
use qfuse_ir::{DType, Layout};

/// A PyTorch that has answered no probe.
struct Unknown;

impl Host for Unknown {
    fn op(&self, name: &str) -> Result<Arc<Op>, HostError> {
        Err(format!("there is no op {name}").into())
    }

    fn dialect(&self, _: Device) -> Result<Dialect, HostError> {
        Ok(Dialect::unknown(qfuse_aten::Device::Cpu, DType::F32))
    }

    fn table(&self, _: &Call, _: &Tensor) -> Result<Option<Table>, HostError> {
        Ok(None)
    }

    fn log2_steps(&self, _: &Op, _: Device) -> Result<Option<Constant>, HostError> {
        Ok(None)
    }

    fn gives_powers_of_two(&self, _: &Call, _: &Tensor) -> Result<bool, HostError> {
        Ok(false)
    }

    fn definition(&self, _: &Call, _: &[(Id, Described)], _: Device) -> Result<Arc<Graph>, Stop> {
        Err(Stop::Declined("it has no definition".into()))
    }

    fn way(&self, _: &Question, _: &Call, _: &[Id], _: &Dialect, _: Device) -> Result<usize, Stop> {
        Err(Stop::Declined("it can't be checked".into()))
    }
}

/// The steps of a graph whose input is `v0`. Each call is an op and the nodes that it reads, and
/// gives a square of floats. An op that ends in `_` has an effect.
fn steps(calls: &[(&str, &[usize])], results: &[usize]) -> String {
    let Layout { shape, strides } = Layout::contiguous(&[8, 8]);
    let tensor =
        Tensor { element: Element::F32, device: Device::Cpu, shape, strides: Some(strides) };
    let nodes = |ids: &[usize]| ids.iter().map(|&id| Arg::Node(Id(id))).collect::<Vec<_>>();
    let mut graph = Graph::default();
    graph.push(Kind::Input, Type::Tensor(tensor.clone()));
    for &(name, sources) in calls {
        let op = Op {
            name: format!("aten.{name}"),
            overload: "default".into(),
            parameters: ["self", "other"].map(|name| (name.into(), Arg::None)).into(),
            traits: Traits { has_effects: name.ends_with('_'), ..Traits::default() },
            target: Arc::new(()),
        };
        graph.push(Kind::Call(Call::new(op.into(), nodes(sources))), Type::Tensor(tensor.clone()));
    }
    graph.push(Kind::Output(Arg::Group(Group::Tuple, nodes(results))), Type::Other);
    schedule(graph, &Unknown).unwrap().to_string()
}

#[test]
fn fusable_calls_form_one_region() {
    let found = steps(&[("abs", &[0]), ("neg", &[1]), ("mul", &[1, 2])], &[2, 3]);
    assert_eq!(found, "v2, v3 = fused(v0) on cpu: v1, v2, v3\n");
}

#[test]
fn a_call_waits_until_pytorch_needs_it() {
    let calls: [(_, &[_]); 4] = [("abs", &[0]), ("neg", &[0]), ("kron", &[2, 2]), ("mul", &[1, 3])];
    let expected = "\
        v2 = fused(v0) on cpu: v2\n\
        v3 = aten.kron(v2)  # qfuse has no lowering for this op\n\
        v4 = fused(v0, v3) on cpu: v1, v4\n";
    assert_eq!(steps(&calls, &[4]), expected);
}

#[test]
fn no_call_waits_past_an_effect() {
    let expected = "\
        v1 = fused(v0) on cpu: v1\n\
        v2 = aten.normal_(v0)  # qfuse has no lowering for this op\n\
        v3 = fused(v1) on cpu: v3\n";
    assert_eq!(steps(&[("abs", &[0]), ("normal_", &[0]), ("neg", &[1])], &[3]), expected);
}

#[test]
fn pytorch_takes_the_views_of_a_result() {
    let expected = "v1 = fused(v0) on cpu: v1, v2\nv2 = aten.t(v1)\n";
    assert_eq!(steps(&[("abs", &[0]), ("t", &[1])], &[1, 2]), expected);
}

#[test]
fn a_lone_copy_beside_pytorch_is_left_to_it() {
    let found = steps(&[("clone", &[0]), ("kron", &[1, 1])], &[2]);
    assert!(found.starts_with("v1 = aten.clone(v0)  # alone among ops"), "{found}");
}

#[test]
fn a_call_that_needs_an_unanswered_probe_says_so() {
    let found = steps(&[("maximum", &[0, 0])], &[1]);
    assert!(found.contains("# qfuse doesn't recognise this PyTorch's"), "{found}");
}
