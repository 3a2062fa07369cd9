//! A graph of calls, each with the type of its result.

use std::ops::Index;
use std::sync::Arc;

use qfuse_aten::Number;

use crate::{Device, Element, Foreign, Tensor, Type};

/// A node of a graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub usize);

/// What an op's schema, or the lack of one, says about it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traits {
    /// It has a definition, which is compiled in its place.
    pub is_defined: bool,
    /// It runs graphs of its own, as `cond` does.
    pub is_higher_order: bool,
    /// Its result is a view of its first argument.
    pub is_view: bool,
    /// It may give a tensor that isn't new.
    pub may_alias: bool,
    /// It writes to an argument.
    pub mutates: bool,
    /// It may do more than give results, such as write, free a storage or wait for a stream.
    pub has_effects: bool,
    /// It isn't known to take every value.
    pub may_raise: bool,
    /// It takes random numbers from a generator.
    pub draws: bool,
    /// Its result has the shape that its tensors broadcast to.
    pub is_pointwise: bool,
}

/// What a call calls.
#[derive(Debug)]
pub struct Op {
    /// Without its overload, such as `aten.add`.
    pub name: String,
    /// Such as `Tensor`. It is empty for a plain function.
    pub overload: String,
    /// In order, each with its default.
    pub parameters: Vec<(String, Arg)>,
    /// What is known of it without a lowering.
    pub traits: Traits,
    /// The host's own object for it.
    pub target: Foreign,
}

/// A kind of container among a call's arguments.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Group {
    List,
    Tuple,
    Slice,
    /// With its keys.
    Dict(Foreign),
}

/// An argument of a call.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Arg {
    None,
    Number(Number),
    Element(Element),
    Device(Device),
    Node(Id),
    Group(Group, Vec<Arg>),
    /// Any other object, with what a lowering takes it as, or else its text.
    Object(Foreign, Result<qfuse_aten::Arg, String>),
}

impl Arg {
    /// A list of whole numbers.
    pub fn ints(values: &[i64]) -> Arg {
        Arg::Group(Group::List, values.iter().map(|&n| Arg::Number(Number::Int(n))).collect())
    }

    pub(crate) fn node(&self) -> Option<Id> {
        if let Arg::Node(id) = self { Some(*id) } else { None }
    }

    /// The number that a lowering takes it as.
    pub fn number(&self) -> Option<Number> {
        match self {
            Arg::Number(number) | Arg::Object(_, Ok(qfuse_aten::Arg::Number(number))) => {
                Some(*number)
            }
            _ => None,
        }
    }

    fn for_each_node(&mut self, visit: &mut impl FnMut(&mut Id)) {
        match self {
            Arg::Node(id) => visit(id),
            Arg::Group(_, items) => items.iter_mut().for_each(|item| item.for_each_node(visit)),
            _ => {}
        }
    }
}

/// A lowering that takes the place of an op's own, since the host has found that it gives eager's
/// bits. Each reads the call's one tensor. `row_major` says that the result is so for any operand.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum StandIn {
    /// A lookup in a [`Table`](crate::Table).
    Table { values: Id, dense_only: bool, row_major: bool },
    /// A logarithm that is only ever rounded, from the steps of that rounding.
    RoundedLog2 { steps: Id },
    /// Two to the power of whole numbers.
    WholePower { row_major: bool },
}

/// An op and its arguments, as PyTorch is given them.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Call {
    pub op: Arc<Op>,
    pub args: Vec<Arg>,
    pub kwargs: Vec<(String, Arg)>,
    pub stand_in: Option<StandIn>,
    /// Nothing reads its result, but it may raise.
    pub must_run: bool,
}

impl Call {
    /// A call with no keywords.
    pub fn new(op: Arc<Op>, args: Vec<Arg>) -> Call {
        Call { op, args, kwargs: Vec::new(), stand_in: None, must_run: false }
    }

    /// The argument with this name, if it is given by name.
    pub fn keyword(&self, name: &str) -> Option<&Arg> {
        self.kwargs.iter().find(|entry| entry.0 == name).map(|entry| &entry.1)
    }
}

/// What a node is.
#[derive(Clone, Debug)]
pub enum Kind {
    /// What a run is given.
    Input,
    /// An object that is the same in every run, and its value if it is a tensor of one element.
    Constant(Foreign, Option<Number>),
    /// A call.
    Call(Call),
    /// What a run gives.
    Output(Arg),
}

impl Kind {
    fn for_each_source(&mut self, visit: &mut impl FnMut(&mut Id)) {
        match self {
            Kind::Input | Kind::Constant(..) => {}
            Kind::Output(results) => results.for_each_node(visit),
            Kind::Call(Call { args, kwargs, stand_in, .. }) => {
                let keywords = kwargs.iter_mut().map(|entry| &mut entry.1);
                args.iter_mut().chain(keywords).for_each(|arg| arg.for_each_node(visit));
                if let Some(
                    StandIn::Table { values: id, .. } | StandIn::RoundedLog2 { steps: id },
                ) = stand_in
                {
                    visit(id);
                }
            }
        }
    }
}

/// A value, and how it comes about.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Node {
    pub kind: Kind,
    pub ty: Type,
    /// The node that the front end gave for it. A rewrite's nodes have that of what they replace.
    pub origin: Id,
    /// The distinct nodes that it reads, and those that read it.
    pub sources: Vec<Id>,
    pub users: Vec<Id>,
}

impl Node {
    /// The call, if it is one.
    pub fn call(&self) -> Option<&Call> {
        if let Kind::Call(call) = &self.kind { Some(call) } else { None }
    }

    /// The name of its op, which is empty unless it is a call.
    pub fn name(&self) -> &str {
        self.call().map_or("", |call| &call.op.name)
    }

    pub(crate) fn is(&self, name: &str, overload: &str) -> bool {
        self.call().is_some_and(|call| call.op.name == name && call.op.overload == overload)
    }

    /// What is known of its op.
    pub fn traits(&self) -> Traits {
        self.call().map(|call| call.op.traits).unwrap_or_default()
    }

    pub(crate) fn tensors(&self) -> &[Tensor] {
        self.ty.tensors()
    }

    pub(crate) fn is_item(&self) -> bool {
        self.name() == "operator.getitem"
    }

    pub(crate) fn is_check(&self) -> bool {
        self.name() == "aten._assert_async"
    }

    /// Whether it gives its first argument with some of its elements replaced.
    pub(crate) fn is_write(&self) -> bool {
        self.name() == "aten.copy" || self.replaces_a_part() || self.is_update()
    }

    pub(crate) fn replaces_a_part(&self) -> bool {
        matches!(self.name(), "aten.slice_scatter" | "aten.select_scatter") || self.scatters()
    }

    /// Whether it writes at positions that are data.
    pub fn scatters(&self) -> bool {
        ["aten.index_put", "aten.index_copy", "aten.index_fill"].contains(&self.name())
    }

    /// Whether it puts a new value in the memory of its first argument.
    pub(crate) fn is_update(&self) -> bool {
        ["aten.copy_", "qfuse.write"].contains(&self.name())
    }
}

/// Nodes in an order that they can run in. The last is the output.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    nodes: Vec<Node>,
    order: Vec<Id>,
}

impl Index<Id> for Graph {
    type Output = Node;

    fn index(&self, id: Id) -> &Node {
        &self.nodes[id.0]
    }
}

impl Graph {
    /// Adds a node after all the others. Its id is their number.
    pub fn push(&mut self, kind: Kind, ty: Type) -> Id {
        let (id, sources, users) = (Id(self.nodes.len()), Vec::new(), Vec::new());
        self.nodes.push(Node { kind: Kind::Input, ty, origin: id, sources, users });
        self.order.push(id);
        self.replace(id, kind);
        id
    }

    /// More than the largest id.
    pub fn capacity(&self) -> usize {
        self.nodes.len()
    }

    /// The nodes in order.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = (Id, &Node)> {
        self.order.iter().map(|&id| (id, &self[id]))
    }

    /// The calls in order.
    pub fn calls(&self) -> impl Iterator<Item = (Id, &Call)> {
        self.nodes().filter_map(|(id, node)| Some((id, node.call()?)))
    }

    /// The inputs in order.
    pub fn inputs(&self) -> impl Iterator<Item = Id> {
        self.nodes().filter(|(_, node)| matches!(node.kind, Kind::Input)).map(|(id, _)| id)
    }

    /// What a run gives.
    pub fn results(&self) -> &Arg {
        match self.nodes().next_back() {
            Some((_, Node { kind: Kind::Output(results), .. })) => results,
            _ => &Arg::None,
        }
    }

    /// Whether a node touches tensors. Arithmetic on sizes and tuple indexing don't.
    pub fn is_op(&self, id: Id) -> bool {
        let node = &self[id];
        let first = node.sources.first().map(|&source| &self[source]);
        match first {
            _ if node.call().is_none() || node.is_item() => false,
            // This is how a Python float that varies reaches the graph.
            Some(input @ Node { kind: Kind::Input, .. })
                if node.name() == "aten._local_scalar_dense" =>
            {
                input.tensors().iter().any(|tensor| tensor.device != Device::Cpu)
            }
            _ => !node.name().starts_with("aten.sym_") && self.tensors_at(id).next().is_some(),
        }
    }

    /// Whether PyTorch would run a kernel for it.
    pub fn is_work(&self, id: Id) -> bool {
        self.is_op(id) && self.viewed(id).is_none()
    }

    /// The tensors that a node gives, and then those that it reads.
    pub(crate) fn tensors_at(&self, id: Id) -> impl Iterator<Item = &Tensor> {
        let read = self[id].sources.iter().flat_map(|&source| self[source].tensors());
        self[id].tensors().iter().chain(read)
    }

    /// Where a node runs: where its result is, or for a check its operand. A size runs nowhere.
    pub(crate) fn device(&self, id: Id) -> Option<Device> {
        let is_placed = self[id].is_check() || !self[id].tensors().is_empty();
        self.tensors_at(id).next().filter(|_| is_placed).map(|tensor| tensor.device)
    }

    /// The node whose storage this one shares, by a view that has a lowering.
    pub(crate) fn viewed(&self, id: Id) -> Option<Id> {
        let source = *self[id].sources.first()?;
        let viewer = if self[id].is_item() { source } else { id };
        qfuse_aten::is_view(self[viewer].name()).then_some(source)
    }

    /// Makes a node something else of the same type.
    pub(crate) fn replace(&mut self, id: Id, mut kind: Kind) {
        for source in std::mem::take(&mut self.nodes[id.0].sources) {
            self.nodes[source.0].users.retain(|&user| user != id);
        }
        kind.for_each_source(&mut |&mut source| {
            if self.nodes[source.0].users.last() != Some(&id) {
                self.nodes[source.0].users.push(id);
                self.nodes[id.0].sources.push(source);
            }
        });
        self.nodes[id.0].kind = kind;
    }

    pub(crate) fn insert_before(&mut self, next: Id, kind: Kind, ty: Type) -> Id {
        let id = self.push(kind, ty);
        self.nodes[id.0].origin = self[next].origin;
        let position = self.order.iter().position(|&other| other == next).unwrap_or(0);
        self.order[position..].rotate_right(1);
        id
    }

    /// Puts the nodes in the order of these keys.
    pub(crate) fn sort_by_key<K: Ord>(&mut self, key: impl Fn(Id) -> K) {
        self.order.sort_by_key(|&id| key(id));
    }

    /// Has `user` read `new` wherever it reads `old`.
    pub(crate) fn redirect(&mut self, user: Id, old: Id, new: Id) {
        let mut kind = self[user].kind.clone();
        kind.for_each_source(&mut |id| *id = if *id == old { new } else { *id });
        self.replace(user, kind);
    }

    pub(crate) fn remove_if_unread(&mut self, id: Id) {
        if self[id].users.is_empty() && self[id].call().is_some() {
            self.replace(id, Kind::Output(Arg::None));
            self.order.retain(|&other| other != id);
        }
    }
}
