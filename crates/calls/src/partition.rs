//! Splits a graph into fused regions and the calls that PyTorch runs between them.
//!
//! Fusable nodes wait until something outside needs one. A region is then all that it takes to compute
//! that. Views, sizes, constants and widening casts cost less to repeat than to store, so each region
//! that needs one has its own copy. An op that may have an effect is a barrier: no fusable node moves
//! across it. A fused [update](crate::updates) waits too, and takes with it all that must precede it.
//! So does a draw from a generator.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::hazards::{is_partial_value, may_refuse, readers_of};
use crate::{Device, Graph, Id, Kind, Reasons, Region, StandIn, Step};

/// These only move elements, which a generated kernel does no faster.
const MOVES: [&str; 8] =
    ["clone", "cat", "stack", "gather", "index", "index_select", "embedding", "scatter"];

type Members = FxHashSet<Id>;

/// The regions and the calls for PyTorch, in an order that they can run in.
pub fn partition(graph: &Graph, unfused: &Reasons) -> Vec<Step> {
    let mut partitioner = Partitioner::new(graph, unfused);
    // The fusable nodes since the last barrier, which must not wait past the next.
    let mut waiting: Vec<Id> = Vec::new();
    for (now, (id, node)) in graph.nodes().enumerate() {
        partitioner.now = now;
        let is_ready = || node.sources.iter().all(|&source| partitioner.at(source).is_stored);
        if !partitioner.at(id).is_fusable {
            let mut wanted = node.sources.clone();
            let is_barrier = node.traits().has_effects || matches!(node.kind, Kind::Output(_));
            if is_barrier {
                wanted.extend(waiting.drain(..).filter(|&id| partitioner.is_read_later(id)));
                wanted.extend(&partitioner.checks);
            }
            partitioner.store(&wanted);
            if is_barrier || draws_on_gpu(graph, id) {
                partitioner.finish_draws();
            }
            partitioner.leave_to_pytorch(id);
        } else if node.is_check() {
            partitioner.checks.push(id);
        } else if graph.device(id).is_none() && is_ready() {
            partitioner.leave_to_pytorch(id);
        } else {
            waiting.push(id);
        }
    }
    partitioner.steps
}

/// Each op that is a region by itself, and as quick without fusing: a product, or a move beside PyTorch's ops.
pub fn not_worth_fusing(graph: &Graph, steps: &[Step], unfused: &Reasons) -> Vec<Id> {
    let lone_op = |step: &Step| {
        let Step::Region(region) = step else { return None };
        let mut ops = region.nodes.iter().filter(|&&id| graph.is_work(id));
        let (Some(&id), None) = (ops.next(), ops.next()) else { return None };
        let is_move = graph[id].scatters()
            || graph[id].name().strip_prefix("aten.").is_some_and(|op| MOVES.contains(&op));
        let is_lookup = matches!(graph[id].call()?.stand_in, Some(StandIn::Table { .. }));
        let readers = region.results.iter().flat_map(|&result| &graph[result].users);
        let is_beside_pytorch = region.operands.iter().chain(readers).any(|&other| {
            unfused.contains_key(&other) && graph.is_work(other) && !graph[other].traits().mutates
        });
        (graph[id].name() == "aten.mm" || ((is_move || is_lookup) && is_beside_pytorch))
            .then_some(id)
    };
    steps.iter().filter_map(lone_op).collect()
}

fn draws_on_gpu(graph: &Graph, id: Id) -> bool {
    graph[id].traits().draws && graph.device(id) != Some(Device::Cpu)
}

fn is_repeatable(graph: &Graph, id: Id) -> bool {
    let node = &graph[id];
    let read = node.sources.iter().find_map(|&source| graph[source].tensors().first());
    let (Some(result), Some(read)) = (node.tensors().first(), read) else {
        return !node.is_check() && !node.traits().draws;
    };
    let widens = node.name() == "aten._to_copy" && result.element.size > read.element.size;
    widens || graph.viewed(id).is_some() || node.name() == "aten.lift_fresh_copy"
}

#[derive(Clone, Copy, Default)]
struct State {
    position: usize,
    /// The position of the last node for PyTorch that must run before it.
    after: usize,
    is_fusable: bool,
    is_repeatable: bool,
    /// Whether its value exists, and whether it has been computed, stored or not.
    is_stored: bool,
    is_computed: bool,
}

struct Partitioner<'a> {
    graph: &'a Graph,
    states: Vec<State>,
    steps: Vec<Step>,
    /// The checks on values that no region has made yet.
    checks: Vec<Id>,
    /// For each fused update, the calls that read the old value. And the calls that may refuse a value.
    old_readers: FxHashMap<Id, Vec<Id>>,
    refusers: Vec<Id>,
    /// The fused draws, which keep their order.
    draws: Vec<Id>,
    now: usize,
}

impl<'a> Partitioner<'a> {
    fn new(graph: &'a Graph, unfused: &Reasons) -> Self {
        let (mut states, mut barrier, mut last_draw) =
            (vec![State::default(); graph.capacity()], 0, 0);
        for (position, (id, node)) in graph.nodes().enumerate() {
            let is_fusable = node.call().is_some() && !unfused.contains_key(&id);
            if !is_fusable && node.traits().has_effects {
                barrier = position;
            }
            if !is_fusable && draws_on_gpu(graph, id) {
                last_draw = position;
            }
            let sources = node.sources.iter().map(|source| states[source.0].after);
            let sources = sources.chain(node.traits().draws.then_some(last_draw));
            states[id.0] = State {
                position,
                after: if is_fusable && !node.is_update() {
                    sources.fold(barrier, usize::max)
                } else {
                    position
                },
                is_fusable,
                is_repeatable: is_fusable && is_repeatable(graph, id),
                ..State::default()
            };
            if is_fusable && node.traits().draws {
                last_draw = states[id.0].after;
            }
        }
        let fusable = || graph.calls().map(|(id, _)| id).filter(|id| !unfused.contains_key(id));
        let updates = fusable().filter(|&id| graph[id].is_update());
        let old_readers: FxHashMap<Id, Vec<Id>> =
            updates.map(|id| (id, readers_of(graph, graph[id].sources[0]))).collect();
        old_readers.values().flatten().for_each(|reader| states[reader.0].is_repeatable = false);
        let refusers = fusable().filter(|&id| may_refuse(graph, id, unfused)).collect();
        let draws = fusable().filter(|&id| graph[id].traits().draws).collect();
        Partitioner {
            graph,
            states,
            steps: Vec::new(),
            checks: Vec::new(),
            old_readers,
            refusers,
            draws,
            now: 0,
        }
    }

    fn at(&self, id: Id) -> &State {
        &self.states[id.0]
    }

    fn in_order(&self, members: &Members) -> Vec<Id> {
        let mut nodes: Vec<Id> = members.iter().copied().collect();
        nodes.sort_by_key(|&id| self.at(id).position);
        nodes
    }

    fn leave_to_pytorch(&mut self, id: Id) {
        self.steps.extend(self.graph[id].call().map(|_| Step::Call(id)));
        self.states[id.0].is_stored = true;
        self.states[id.0].is_computed = true;
    }

    fn is_read_later(&self, id: Id) -> bool {
        let mut users = self.graph[id].users.iter();
        !self.at(id).is_computed
            && (self.graph[id].is_update() || users.any(|&user| self.at(user).position >= self.now))
    }

    /// The node, and those that it views, as far as one that is stored.
    fn views(&self, id: Id) -> impl Iterator<Item = Id> {
        let viewed = |&id: &Id| self.graph.viewed(id).filter(|_| !self.at(id).is_stored);
        std::iter::successors(Some(id), viewed)
    }

    fn owner(&self, id: Id) -> Id {
        self.views(id).last().unwrap_or(id)
    }

    /// A size is worked out with the tensor that it is taken from.
    fn device(&self, id: Id) -> Device {
        let source =
            |&id: &Id| self.graph[id].sources.iter().copied().find(|&id| !self.at(id).is_stored);
        let placed = std::iter::successors(Some(id), source).find_map(|id| self.graph.device(id));
        placed.unwrap_or(Device::Cpu)
    }

    /// Makes the draws so far that nothing has needed yet.
    fn finish_draws(&mut self) {
        let is_due = |&id: &Id| !self.at(id).is_computed && self.at(id).position < self.now;
        self.store(&Vec::from_iter(self.draws.iter().copied().filter(is_due)));
    }

    /// Makes these values exist.
    fn store(&mut self, wanted: &[Id]) {
        let waiting = distinct(wanted.iter().copied().filter(|&id| !self.at(id).is_stored));
        let mut devices: Vec<Device> = Vec::new();
        for device in waiting.iter().map(|&id| self.device(id)) {
            devices.extend((!devices.contains(&device)).then_some(device));
        }
        for device in devices {
            let is_due = |&id: &Id| self.device(id) == device && !self.at(self.owner(id)).is_stored;
            let due: Vec<Id> = waiting.iter().copied().filter(is_due).collect();
            if !due.is_empty() {
                self.fuse(device, &due);
            }
        }
        // What is left are views of stored tensors, which PyTorch makes without a kernel.
        let graph = self.graph;
        for id in waiting {
            let sources = std::iter::successors(Some(id), |&id| graph[id].sources.first().copied());
            let views: Vec<Id> = sources.take_while(|&id| !self.at(id).is_stored).collect();
            for view in views.into_iter().rev() {
                self.store(&graph[view].sources);
                self.leave_to_pytorch(view);
            }
        }
    }

    /// What a node isn't computed from, and yet comes after.
    fn must_precede(&self, id: Id) -> impl Iterator<Item = Id> {
        let all = self
            .old_readers
            .get(&id)
            .into_iter()
            .flat_map(|readers| readers.iter().chain(&self.refusers));
        let draws =
            self.draws.iter().take(if self.graph[id].traits().draws { usize::MAX } else { 0 });
        all.chain(draws).copied().filter(move |&other| {
            !self.at(other).is_computed && self.at(other).position < self.at(id).position
        })
    }

    /// Whether kernels can't read a node's value in the region that makes it, but with a whole copy.
    fn is_partial_update(&self, id: Id) -> bool {
        let node = &self.graph[id];
        node.is_update()
            && node.sources.get(1).is_some_and(|&value| is_partial_value(self.graph, value))
    }

    /// The roots and what they are computed from, unless it is stored or a member.
    fn gather(&self, mut waiting: Vec<Id>, members: &Members) -> Members {
        let mut found = Members::default();
        while let Some(id) = waiting.pop() {
            if !members.contains(&id) && !self.at(id).is_stored && found.insert(id) {
                waiting.extend(self.graph[id].sources.iter().copied().chain(self.must_precede(id)));
                let items = self.graph[id].users.iter().filter(|&&user| self.graph[user].is_item());
                waiting.extend(items.filter(|_| !self.at(id).is_repeatable));
            }
        }
        found
    }

    /// The nodes that will need this one's value after the region.
    fn readers(&self, id: Id, members: &Members) -> Vec<Id> {
        let (mut readers, mut seen) = (Vec::new(), Members::default());
        let mut waiting = self.graph[id].users.clone();
        while let Some(user) = waiting.pop() {
            match self.at(user) {
                _ if !seen.insert(user) => {}
                State { is_repeatable: true, is_stored: false, .. } => {
                    waiting.extend(&self.graph[user].users);
                }
                State { is_computed: false, .. } if !members.contains(&user) => readers.push(user),
                _ => {}
            }
        }
        readers
    }

    /// Takes in the ready readers of a large value, so that it needn't be stored.
    fn grow(&self, device: Device, members: &mut Members, owners: &[Id]) {
        let elements = |id: Id| self.graph[id].tensors().iter().map(|x| x.elements()).max();
        let large = members.iter().filter_map(|&id| elements(id)).max().unwrap_or(0) / 4;
        let mut waiting = self.in_order(members);
        while let Some(id) = waiting.pop() {
            if self.at(id).is_repeatable || elements(id) <= Some(large) || owners.contains(&id) {
                continue;
            }
            for reader in self.readers(id, members) {
                if self.at(reader).is_fusable && self.at(reader).after < self.now {
                    let more = self.gather(vec![reader], members);
                    let reads_a_part = |&other: &Id| {
                        let mut owners =
                            self.graph[other].sources.iter().map(|&source| self.owner(source));
                        owners
                            .any(|owner| !self.at(owner).is_stored && self.is_partial_update(owner))
                    };
                    if more
                        .iter()
                        .all(|other| self.device(*other) == device && !reads_a_part(other))
                    {
                        waiting.extend(self.in_order(&more));
                        members.extend(more);
                    }
                }
            }
        }
    }

    fn fuse(&mut self, device: Device, wanted: &[Id]) {
        let graph = self.graph;
        let last = wanted.iter().map(|&id| self.at(id).position).max();
        let is_due = |&&id: &&Id| Some(self.at(id).position) < last && self.device(id) == device;
        let roots = wanted.iter().chain(self.checks.iter().filter(is_due)).copied().collect();
        let mut members = self.gather(roots, &Members::default());
        let crossing: Vec<Id> = (self.in_order(&members).into_iter())
            .filter(|&id| self.device(id) == device)
            .flat_map(|id| {
                graph[id]
                    .sources
                    .iter()
                    .map(|&source| (source, true))
                    .chain(self.must_precede(id).map(|other| (other, false)))
            })
            .filter(|&(other, is_read)| {
                members.contains(&other)
                    && (self.device(other) != device || (is_read && self.is_partial_update(other)))
            })
            .map(|(other, _)| other)
            .collect();
        if !crossing.is_empty() {
            self.store(&crossing);
            return self.store(wanted);
        }
        let owners: Vec<Id> = wanted.iter().map(|&id| self.owner(id)).collect();
        self.grow(device, &mut members, &owners);

        let nodes = self.in_order(&members);
        for &id in wanted.iter().chain(nodes.iter().filter(|&&id| graph[id].is_check())) {
            self.states[id.0].is_stored = true;
        }
        let mut wanted_of: FxHashMap<Id, usize> = FxHashMap::default();
        owners.iter().for_each(|&owner| *wanted_of.entry(owner).or_default() += 1);
        for (&id, &owner) in wanted.iter().zip(&owners) {
            // A region gives one tensor for each storage. Where more are needed PyTorch takes the
            // views, so that they share a version counter and a base as eager's do.
            if wanted_of[&owner] > 1
                || graph[owner].is_update()
                || !self.readers(owner, &members).is_empty()
            {
                self.states[id.0].is_stored = false;
                self.states[owner.0].is_stored = true;
            }
        }
        self.checks.retain(|check| !members.contains(check));
        let is_result = |&id: &Id| match self.at(id) {
            _ if graph[id].is_update() => true,
            State { is_stored: true, .. } => !graph[id].is_check(),
            State { is_repeatable: true, .. } if !wanted_of.contains_key(&id) => false,
            _ => !self.readers(id, &members).is_empty(),
        };
        let results: Vec<Id> = nodes.iter().copied().filter(is_result).collect();
        for id in &nodes {
            self.states[id.0].is_computed |= !self.states[id.0].is_repeatable;
        }
        for id in &results {
            self.states[id.0].is_stored = true;
            self.states[id.0].is_computed = true;
        }
        self.retake_views(&mut members);
        let nodes = self.in_order(&members);
        let read = nodes.iter().flat_map(|&id| graph[id].sources.iter().copied());
        let operands = distinct(read.filter(|source| !members.contains(source)));
        self.steps.push(Step::Region(Region { device, nodes, operands, results }));
    }

    /// Has a region take again the stored views of an input that it updates, since no other operand
    /// may share that memory.
    fn retake_views(&self, members: &mut Members) {
        let graph = self.graph;
        let updated: Members = members
            .iter()
            .filter(|&&id| graph[id].is_update())
            .map(|&id| graph[id].sources[0])
            .collect();
        let read = members.iter().flat_map(|&id| graph[id].sources.iter().copied());
        for operand in
            distinct(read.filter(|source| !updated.is_empty() && !members.contains(source)))
        {
            let viewed = |&id: &Id| graph.viewed(id).filter(|_| self.at(id).is_fusable);
            let mut views: Vec<Id> = std::iter::successors(Some(operand), viewed).collect();
            if views.pop().is_some_and(|owner| updated.contains(&owner)) {
                members.extend(views);
            }
        }
    }
}

fn distinct(ids: impl Iterator<Item = Id>) -> Vec<Id> {
    let mut seen = Members::default();
    ids.filter(|&id| seen.insert(id)).collect()
}
