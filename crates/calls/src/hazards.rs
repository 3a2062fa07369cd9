//! What an update must wait for: the calls that read its input, and those that may refuse a value.

use rustc_hash::FxHashSet;

use crate::{Device, Graph, Id, Reasons};

/// The starts of the names of ATen ops that refuse no value, beyond those that could be left out.
const ACCEPTING: [&str; 16] = [
    "scaled_dot_product",
    "softmax",
    "safe_softmax",
    "log_softmax",
    "native_layer_norm",
    "fused_rms_norm",
    "convolution",
    "baddbmm",
    "int_mm",
    "scaled_mm",
    "cum",
    "sort",
    "topk",
    "tri",
    "rand",
    "uniform",
];

/// A node, and all that may share its memory.
pub fn aliases(graph: &Graph, root: Id) -> Vec<Id> {
    let (mut found, mut seen, mut done) = (vec![root], FxHashSet::default(), 0);
    while let Some(&id) = found.get(done) {
        let shares = |&&user: &&Id| {
            let node = &graph[user];
            let may_share =
                node.traits().may_alias && !node.traits().is_defined && !node.is_update();
            !node.tensors().is_empty() && (graph.viewed(user) == Some(id) || may_share)
        };
        found.extend(graph[id].users.iter().filter(shares).filter(|&&user| seen.insert(user)));
        done += 1;
    }
    found
}

/// The calls that read the elements of an input, or write them.
pub fn readers_of(graph: &Graph, input: Id) -> Vec<Id> {
    let users = aliases(graph, input).into_iter().flat_map(|id| graph[id].users.iter().copied());
    let reads = |&id: &Id| {
        graph[id].call().is_some()
            && graph.viewed(id).is_none()
            && !graph[id].name().starts_with("aten.sym_")
    };
    users.filter(reads).collect()
}

/// Whether a value is some tensor with only a part of it replaced.
pub fn is_partial_value(graph: &Graph, value: Id) -> bool {
    let is_masked = |id: Id| {
        let mut operands =
            graph[id].sources.iter().skip(1).flat_map(|&source| graph[source].tensors());
        graph[id].scatters() && operands.next().is_some_and(|index| index.element.name == "bool")
    };
    let passed_on = |&id: &Id| match graph[id].name() {
        "aten.copy" => graph[id].sources.get(1).copied(),
        "aten.clone" => graph[id].sources.first().copied(),
        _ => graph.viewed(id),
    };
    std::iter::successors(Some(value), passed_on)
        .any(|id| graph[id].replaces_a_part() && !is_masked(id))
}

/// Whether a call may raise at once for a value. A GPU's kernel doesn't: its failed check ends the context.
pub fn may_refuse(graph: &Graph, id: Id, unfused: &Reasons) -> bool {
    let (node, name) = (&graph[id], graph[id].name());
    let mut operands = node.sources.iter().flat_map(|&source| graph[source].tensors());
    let on_cpu = graph.device(id).is_none_or(|device| device == Device::Cpu);
    node.traits().may_raise
        && match name.split_once('.') {
            Some(("operator" | "qfuse", _)) => false,
            Some(("aten", op)) if unfused.contains_key(&id) => {
                !ACCEPTING.iter().any(|start| op.trim_start_matches('_').starts_with(start))
            }
            Some(("aten", _)) => {
                on_cpu && (node.is_check() || operands.any(|x| x.element.is_whole))
            }
            _ => on_cpu || !node.traits().is_defined,
        }
}
