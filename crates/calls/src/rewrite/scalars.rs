//! Spells as a number a constant that a GPU's op would take from host memory, so that its value can
//! simplify the kernel.

use qfuse_aten::Number;
use qfuse_ir::{DType, scalar};

use crate::{Arg, Device, Graph, Id, Kind};

/// On a GPU, eager wraps a second operand that is a number in just such a tensor.
const WRAPPING: [&str; 4] = ["aten.add", "aten.sub", "aten.mul", "aten.div"];

pub fn inline(graph: &mut Graph, id: Id) -> Option<()> {
    let (call, result) = (graph[id].call()?, graph[id].ty.tensor()?);
    let [Arg::Node(first), Arg::Node(second), ..] = call.args[..] else { return None };
    let is_alike = |x: &crate::Tensor| (x.device, x.element) == (result.device, result.element);
    let applies = WRAPPING.contains(&graph[id].name()) && matches!(result.device, Device::Cuda(_));
    graph[first].ty.tensor().filter(|x| applies && is_alike(x))?;
    let (dtype, bits) = constant(graph, second).filter(|it| Some(it.0) == result.element.dtype)?;
    let value = match dtype {
        DType::F32 => f64::from(f32::from_bits(bits as u32)),
        DType::F64 => f64::from_bits(bits),
        _ => return None,
    };
    let mut call = Some(call.clone()).filter(|_| value.is_finite())?;
    call.args[1] = Arg::Number(Number::Float(value));
    graph.replace(id, Kind::Call(call));
    Some(())
}

/// The bits of a 0-d tensor in host memory, if they are known.
fn constant(graph: &Graph, id: Id) -> Option<(DType, u64)> {
    let x = graph[id].ty.tensor().filter(|x| x.device == Device::Cpu && x.shape.is_empty())?;
    // A view of one element of the same size has the same bits.
    let source = std::iter::successors(Some(id), |&id| graph.viewed(id)).last()?;
    graph[source].ty.tensor().filter(|own| own.element.size == x.element.size)?;
    let (call, own) = (graph[source].call()?, graph[source].ty.tensor()?.element.dtype?);
    let bits = match (call.op.name.as_str(), own, call.args.get(1)?.number()?) {
        ("aten.full", DType::I32 | DType::I64, Number::Int(n)) => n as u64 & own.mask(),
        ("aten.full", DType::F32 | DType::F64, Number::Float(x)) => scalar::from_f64(own, x),
        _ => return None,
    };
    Some((x.element.dtype?, bits))
}
