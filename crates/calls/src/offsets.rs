//! Finds what must be left to PyTorch because it depends on where a tensor lies in its storage.
//!
//! A region knows its operands by their sizes, strides and addresses. Their storage offsets may differ
//! from call to call, and the results of its writes don't keep them.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Graph, Id, Kind, Reasons};

const VIEW: &str = "a view as a wider dtype depends on the storage offset";
const WRITE: &str = "it writes to a tensor whose place in its storage a later op sees";
const READERS: [&str; 4] =
    ["aten.as_strided", "aten.view_as_complex", "aten.sym_storage_offset", "storage_offset"];

pub fn add_reasons(graph: &Graph, unfused: &mut Reasons) {
    let mut found = Reasons::new();
    // For each value whose offset is unknown: the bytes in which that offset moves.
    let mut steps: FxHashMap<Id, i64> = FxHashMap::default();
    let mut visited = FxHashSet::default();
    for (id, node) in graph.nodes() {
        let size = node.tensors().iter().map(|tensor| tensor.element.size).min().unwrap_or(0);
        let step = placed_like(graph, id).and_then(|source| steps.get(&source).copied());
        let step = step.filter(|&step| step > 0);
        let widens = node.is("aten.view", "dtype") && step.is_some_and(|step| size > step);
        if widens {
            found.insert(id, VIEW.into());
        }
        if widens || READERS.iter().any(|reader| node.name().starts_with(reader)) {
            let under =
                std::iter::successors(node.sources.first().copied(), |&id| placed_like(graph, id));
            let under = under.take_while(|id| steps.contains_key(id) && visited.insert(*id));
            found.extend(under.filter(|&id| graph[id].is_write()).map(|id| (id, WRITE.into())));
        }
        let maker = node.sources.first().filter(|_| node.is_item()).map_or(node, |&id| &graph[id]);
        let may_alias = maker.call().is_none() || maker.traits().may_alias;
        if widens || matches!(node.kind, Kind::Input) || (unfused.contains_key(&id) && may_alias) {
            steps.insert(id, size);
        } else if let Some(step) = step {
            steps.insert(id, step);
        }
    }
    for (id, reason) in found {
        unfused.entry(id).or_insert(reason);
    }
}

/// The node whose storage this one shares, or copies whole with its layout.
fn placed_like(graph: &Graph, id: Id) -> Option<Id> {
    let node = &graph[id];
    let is_view = graph.viewed(id).is_some() || node.traits().is_view;
    let is_write = node.is_write() || node.name().ends_with("_scatter");
    node.sources.first().copied().filter(|_| is_view || is_write)
}
