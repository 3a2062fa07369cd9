//! Places the *updates*: the calls that put an input's new value in its own memory.
//!
//! A front end has them last. Each is moved up to where eager writes, unless a call that may refuse a
//! value comes later, since a run that stops there must have changed nothing. What read the new
//! value then reads the input, so that value needs no memory of its own.

use crate::hazards::{aliases, may_refuse, readers_of};
use crate::{Graph, Id, Kind, Reasons};

pub fn place(graph: &mut Graph, unfused: &mut Reasons) {
    let is_fused = |id: &Id| graph[*id].is_update() && !unfused.contains_key(id);
    let updates: Vec<Id> = graph.calls().map(|(id, _)| id).filter(is_fused).collect();
    // A node's key is its position. That of an update which has moved is just after another's.
    let mut keys = vec![(0, 0); graph.capacity()];
    let (mut floors, mut floor) = (vec![(0, 0); graph.capacity()], (0, 0));
    for (position, (id, node)) in graph.nodes().enumerate() {
        (keys[id.0], floors[id.0]) = ((position, 0), floor);
        if !node.is_update() && (node.traits().has_effects || may_refuse(graph, id, unfused)) {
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
