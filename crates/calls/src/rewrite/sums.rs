//! Takes the float sums out of the learnable ops' gradients, so that only they stay in PyTorch.

use qfuse_aten::{Described, Number};

use super::{ids_of_calls, insert_call};
use crate::survey::why_unfused;
use crate::{Arg, Call, Device, Element, Graph, Host, HostError, Id, Kind, Tensor, Terms, Type};

pub fn split_sums(graph: &mut Graph, host: &dyn Host) -> Result<(), HostError> {
    for id in ids_of_calls(graph) {
        if let Some(terms) = terms_of(graph, id, host)? {
            split(graph, id, terms, host)?;
        }
    }
    Ok(())
}

fn terms_of(graph: &Graph, id: Id, host: &dyn Host) -> Result<Option<Terms>, HostError> {
    let node = &graph[id];
    let (Some(call), [first, _, _]) = (node.call(), node.tensors()) else { return Ok(None) };
    let is_taken_apart = node.users.iter().all(|&user| graph[user].is_item());
    if !call.op.traits.is_defined || !is_taken_apart || matches!(first.device, Device::Other(_)) {
        return Ok(None);
    }
    let described =
        |&id: &Id| Some((id, Described::from(graph[id].ty.operand(first.device).ok()?)));
    match node.sources.iter().map(described).collect::<Option<Vec<_>>>() {
        Some(sources) if !host.dialect(first.device)?.fast => {
            host.terms(call, &sources, first.device)
        }
        _ => Ok(None),
    }
}

fn split(graph: &mut Graph, id: Id, terms: Terms, host: &dyn Host) -> Result<(), HostError> {
    let (Some(whole), [first, total, _]) = (graph[id].call(), graph[id].tensors()) else {
        return Ok(());
    };
    let (share, total) = (first.of(Element::F32), total.of(Element::F32));
    let types = vec![first.of(terms.element), share.clone(), share];
    let is_per_channel = terms.dims.len() < first.shape.len();
    let call = Kind::Call(Call { op: terms.op, ..whole.clone() });
    let parts = graph.insert_before(id, call, Type::Tensors(types.clone()));
    if why_unfused(graph, parts, host)?.is_some() {
        graph.remove_if_unread(parts);
        return Ok(());
    }
    for item in graph[id].users.clone() {
        let Some(mut call) = graph[item].call().cloned() else { continue };
        let Some(Number::Int(index)) = call.args[1].number() else { continue };
        let index = index.rem_euclid(3) as usize;
        call.args[0] = Arg::Node(parts);
        let mut result = insert_call(graph, id, call, types[index].clone());
        let mut then = |op: &str, args: Vec<Arg>, kwargs, like: Tensor| {
            let call = Call::new(host.op(op)?, [vec![Arg::Node(result)], args].concat());
            result = insert_call(graph, id, Call { kwargs, ..call }, like);
            Ok::<_, HostError>(())
        };
        if index > 0 {
            let single = Tensor { shape: vec![], strides: Some(vec![]), ..total.clone() };
            let sum = if is_per_channel { total.clone() } else { single };
            then("aten.sum.dim_IntList", vec![Arg::ints(&terms.dims)], vec![], sum)?;
            then("aten.view.default", vec![Arg::ints(&[-1])], vec![], total.clone())?;
        }
        if index > 0 && terms.element != Element::F32 {
            let dtype = vec![("dtype".into(), Arg::Element(terms.element))];
            then("aten._to_copy.default", vec![], dtype, total.of(terms.element))?;
        }
        graph[item].users.clone().into_iter().for_each(|user| graph.redirect(user, item, result));
        graph.remove_if_unread(item);
    }
    graph.remove_if_unread(id);
    Ok(())
}
