//! Places the *updates*: the calls that put an input's new value in its own memory.
//!
//! A front end has them last. Each is moved up to where eager writes, unless a call that may refuse a
//! value comes later, since a run that stops there must have changed nothing. What read the new
//! value then reads the input, so that value needs no memory of its own.

use rustc_hash::FxHashSet;

use crate::{Device, Graph, Id, Kind, Reasons};

/// Parts of the names of ATen ops that raise for some floats.
const CHECKING: [&str; 6] = ["linalg", "assert", "cholesky", "multinomial", "bernoulli", "normal"];

pub fn place(graph: &mut Graph, unfused: &mut Reasons) {
    let is_fused = |id: &Id| graph[*id].is_update() && !unfused.contains_key(id);
    let updates: Vec<Id> = graph.calls().map(|(id, _)| id).filter(is_fused).collect();
    // A node's key is its position. That of an update which has moved is just after another's.
    let mut keys = vec![(0, 0); graph.capacity()];
    let (mut floors, mut floor) = (vec![(0, 0); graph.capacity()], (0, 0));
    for (position, (id, node)) in graph.nodes().enumerate() {
        (keys[id.0], floors[id.0]) = ((position, 0), floor);
        if !node.is_update() && (node.traits().has_effects || may_refuse(graph, id)) {
            floor = keys[id.0];
        }
    }
    for (turn, update) in (1..).zip(updates) {
        let (sources, readers) =
            (graph[update].sources.clone(), readers_of(graph, graph[update].sources[0]));
        let readers = readers.into_iter().filter(|&reader| reader != update);
        let last = readers
            .chain(sources.iter().copied())
            .map(|id| keys[id.0])
            .fold(floors[update.0], Ord::max);
        if !matches!(graph[sources[0]].kind, Kind::Input) {
            unfused.insert(update, "it writes to a tensor that is no input".into());
        } else if last > keys[update.0] {
            unfused.insert(update, "a later op uses the input again".into());
        } else {
            keys[update.0] = (last.0, turn);
            let value = sources
                .get(1)
                .copied()
                .filter(|&value| stands_for(graph, value, sources[0], unfused));
            for user in value.map_or(Vec::new(), |value| graph[value].users.clone()) {
                if keys[user.0] > keys[update.0] && !graph[user].is_update() {
                    graph.redirect(user, sources[1], update);
                }
            }
        }
    }
    graph.sort_by_key(|id| keys[id.0]);
}

/// Whether an input can take the place of its new value: no caller and no op can tell them apart.
fn stands_for(graph: &Graph, value: Id, input: Id, unfused: &Reasons) -> bool {
    let is_seen = |id: &Id| {
        let mut users = graph[*id].users.iter().map(|&user| &graph[user]);
        users.any(|user| user.call().is_none() || (user.traits().has_effects && !user.is_update()))
    };
    graph[value].call().is_some()
        && !unfused.contains_key(&value)
        && graph[value].ty == graph[input].ty
        && !aliases(graph, value).iter().any(is_seen)
}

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

/// Whether a call may raise at once for a value. On a GPU, a failed check ends the context.
pub fn may_refuse(graph: &Graph, id: Id) -> bool {
    let (node, name) = (&graph[id], graph[id].name());
    let mut operands = node.sources.iter().flat_map(|&source| graph[source].tensors());
    let on_cpu = graph.device(id).is_none_or(|device| device == Device::Cpu);
    let checks = CHECKING.iter().any(|part| name.contains(part));
    node.traits().may_raise
        && match name.split('.').next() {
            Some("operator" | "qfuse") => false,
            Some("aten") => {
                name.contains("linalg")
                    || (on_cpu && (checks || operands.any(|x| x.element.is_whole)))
            }
            _ => on_cpu || !node.traits().is_defined,
        }
}
