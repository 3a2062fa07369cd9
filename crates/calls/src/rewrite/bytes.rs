//! Packed FP4 is only ever moved, so it moves as `uint8` and is viewed as FP4 at the end.

use super::insert_call;
use crate::{Arg, Call, Element, Graph, Host, HostError, Id, Kind, Tensor};

const MOVES: [&str; 5] = ["aten.clone", "aten.cat", "aten.stack", "aten._to_copy", "aten.copy"];

pub fn move_as_bytes(graph: &mut Graph, id: Id, host: &dyn Host) -> Result<(), HostError> {
    let is_cast = |graph: &Graph, id: Id| graph[id].is("aten.view", "dtype");
    let view = host.op("aten.view.dtype")?;
    let cast = |source, to| Call::new(view.clone(), vec![Arg::Node(source), Arg::Element(to)]);
    let typed = |&source: &Id| Some((source, graph[source].ty.tensor()?.clone()));
    let sources: Vec<(Id, Tensor)> = graph[id].sources.iter().filter_map(typed).collect();
    let is_view = graph.viewed(id).is_some() && !is_cast(graph, id);
    let is_move = is_view || MOVES.contains(&graph[id].name());
    if !is_move || !sources.iter().all(|(_, tensor)| tensor.element.is_packed_fp4()) {
        return Ok(());
    }
    for (source, tensor) in sources {
        let like = tensor.of(Element::U8);
        let inner = graph[source].sources.first().copied().filter(|_| is_cast(graph, source));
        let bytes = match inner.filter(|&inner| graph[inner].ty.tensor() == Some(&like)) {
            Some(bytes) => bytes,
            None => insert_call(graph, id, cast(source, Element::U8), like),
        };
        graph.redirect(id, source, bytes);
        if is_cast(graph, source) {
            graph.remove_if_unread(source);
        }
    }
    if let (Some(mut call), Some(result)) =
        (graph[id].call().cloned(), graph[id].ty.tensor().cloned())
    {
        call.kwargs.retain(|(name, _)| name != "dtype");
        let moved = insert_call(graph, id, call, result.of(Element::U8));
        graph.replace(id, Kind::Call(cast(moved, result.element)));
    }
    Ok(())
}
