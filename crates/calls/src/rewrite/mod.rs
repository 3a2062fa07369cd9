//! Rewrites that let more of a graph fuse. Each keeps eager's bits.
//!
//! They need what lowering a single op doesn't have: the ops before it, or an answer from eager.

mod bytes;
mod functions;
mod scalars;

use qfuse_ir::DType;

use crate::survey::why_unfused;
use crate::{Arg, Call, Device, Graph, Host, HostError, Id, Kind, Reasons, Tensor, Type};

/// These read only the sizes and strides of their first argument.
const LIKES: [&str; 4] =
    ["aten.rand_like", "aten.randn_like", "aten.randint_like", "aten.empty_like"];

/// Spells `torch.tensor(3)` as a number, so that its value can simplify the kernel.
pub fn inline_constants(graph: &mut Graph, host: &dyn Host) -> Result<(), HostError> {
    for id in ids_of_calls(graph) {
        if graph[id].name() == "aten.lift_fresh_copy"
            && let source = &graph[graph[id].sources[0]]
            && let (Kind::Constant(_, Some(number)), Some(x)) = (&source.kind, source.ty.tensor())
            && !matches!(x.device, Device::Other(_))
        {
            let args = vec![Arg::ints(&x.shape), Arg::Number(*number)];
            let mut full = Call::new(host.op("aten.full.default")?, args);
            full.kwargs.push(("dtype".into(), Arg::Element(x.element)));
            full.kwargs.push(("device".into(), Arg::Device(x.device)));
            graph.replace(id, Kind::Call(full));
        }
        scalars::inline(graph, id);
    }
    Ok(())
}

/// Gives a call an exact lowering that needs no library, where there is one for its operands.
pub fn replace_functions(graph: &mut Graph, host: &dyn Host) -> Result<(), HostError> {
    let (mut wholes, mut tables) = (functions::Wholes::default(), functions::Tables::default());
    for id in ids_of_calls(graph) {
        let node = &graph[id];
        let (Some(result), Some(op)) = (node.ty.tensor(), node.name().strip_prefix("aten.")) else {
            continue;
        };
        let is_f32 = result.element.dtype == Some(DType::F32);
        let is_declined = || Ok::<_, HostError>(why_unfused(graph, id, host)?.is_some());
        if matches!(result.device, Device::Other(_)) {
            continue;
        } else if result.element.is_packed_fp4() {
            bytes::move_as_bytes(graph, id, host)?;
        } else if result.element.is_narrow() && functions::TABULATED.contains(&op) && is_declined()?
        {
            functions::tabulate(graph, id, &mut tables, host)?;
        } else if is_f32
            && op == "log2"
            && result.device == Device::Cpu
            && !host.dialect(result.device)?.fast
        {
            functions::round_logarithm(graph, id, &mut tables, host)?;
        } else if is_f32 && ["exp2", "pow", "ldexp"].contains(&op) {
            functions::raise_two(graph, id, &mut wholes, host)?;
        }
    }
    Ok(())
}

/// Has a call such as `rand_like`, which PyTorch runs, take its sizes from a tensor that exists anyway.
pub fn borrow_sizes(graph: &mut Graph, unfused: &Reasons) {
    let mut found = Vec::new();
    for &id in unfused.keys().filter(|&&id| LIKES.contains(&graph[id].name())) {
        let (Some(&like), Some(result)) = (graph[id].sources.first(), graph[id].ty.tensor()) else {
            continue;
        };
        let is_row_major = |id: &Id| graph[*id].ty.tensor().is_none_or(Tensor::is_row_major);
        let is_alike =
            |id: &Id| graph[*id].ty.tensor().is_some_and(|x| x.of(result.element) == *result);
        let before = |&id: &Id| {
            let node = &graph[id];
            let is_plain = (node.traits().is_pointwise || node.name() == "aten._to_copy")
                && node.sources.iter().all(is_row_major)
                && !unfused.contains_key(&id);
            node.sources.iter().copied().find(is_alike).filter(|_| is_plain)
        };
        let first = std::iter::successors(Some(like), before).last().filter(|&first| first != like);
        let exists = |first: &Id| graph[*first].call().is_none() || unfused.contains_key(first);
        let first = first.filter(|first| exists(first) && is_alike(&like) && is_row_major(&like));
        found.extend(first.map(|first| (id, first, result.element)));
    }
    for (id, first, element) in found {
        let Some(mut call) = graph[id].call().cloned() else { continue };
        call.args[0] = Arg::Node(first);
        call.kwargs.retain(|entry| entry.0 != "dtype");
        call.kwargs.push(("dtype".into(), Arg::Element(element)));
        graph.replace(id, Kind::Call(call));
    }
}

fn ids_of_calls(graph: &Graph) -> Vec<Id> {
    graph.calls().map(|(id, _)| id).collect()
}

fn insert_call(graph: &mut Graph, next: Id, call: Call, result: Tensor) -> Id {
    graph.insert_before(next, Kind::Call(call), Type::Tensor(result))
}
