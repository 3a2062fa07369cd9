//! Makes one graph of the prints that have the same calls and agree on their inputs' types.
//!
//! The last few graphs wait in a window, where a better-typed print can replace them and later
//! graphs can lend them hints. Of those that have left, only hashes are kept.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::hash::{Hash, Hasher};

use xxhash_rust::xxh3::Xxh3Default;

use crate::graph::{Graph, Input, Kind, Type, Value};
use crate::scan::Block;
use crate::size::probes;

const WINDOW_GRAPHS: usize = 64;
/// In calls and inputs. Two graphs wait whatever their size.
const WINDOW_SIZE: usize = 30_000;
/// How many typings of one structure a partly typed print is compared with.
const TYPINGS: usize = 64;

/// The [`aspects`] of one input, or of all of a graph's.
#[derive(Clone, Copy, Hash)]
struct Typing([Option<u64>; 4]);

/// Hashes of one type's dtype, shape, strides and device, each `None` if it isn't known.
fn aspects(ty: &Type) -> [Option<u64>; 4] {
    fn digest(part: impl Hash) -> u64 {
        let mut hasher = Xxh3Default::new();
        part.hash(&mut hasher);
        hasher.finish()
    }
    let has_extents = ty.shape.is_some() || ty.value.is_some();
    [
        ty.dtype.as_ref().map(digest),
        has_extents.then(|| digest(probes(ty.extents()))),
        ty.strides.as_ref().map(|strides| digest(probes(strides))),
        ty.device.as_ref().map(digest),
    ]
}

impl Typing {
    fn of_input(input: &Input) -> Self {
        Self(aspects(&input.ty))
    }

    fn of_all(inputs: &[Self]) -> Self {
        Self(std::array::from_fn(|aspect| {
            let mut hasher = Xxh3Default::new();
            inputs.iter().for_each(|input| input.0[aspect].hash(&mut hasher));
            inputs.iter().any(|input| input.0[aspect].is_some()).then(|| hasher.finish())
        }))
    }

    fn agrees_with(self, other: Self) -> bool {
        self.0.iter().zip(other.0).all(|(&a, b)| a.is_none() || b.is_none() || a == b)
    }

    fn known(self) -> usize {
        self.0.iter().flatten().count()
    }
}

fn hash_value(value: &Value, positions: &HashMap<&str, usize>, hasher: &mut Xxh3Default) {
    std::mem::discriminant(value).hash(hasher);
    match value {
        Value::Ref(name) => positions.get(name.as_str()).hash(hasher),
        Value::List(_) | Value::Tuple(_) | Value::Slice(_) => {
            value.members().len().hash(hasher);
            value.members().iter().for_each(|member| hash_value(member, positions, hasher));
        }
        leaf => leaf.hash(hasher),
    }
}

/// A hash of the calls and outputs, in which values go by position.
fn structure(graph: &Graph, block: &Block) -> u128 {
    let inputs = graph.inputs.iter().map(|input| input.name.as_str());
    let names = inputs.chain(graph.calls.iter().map(|call| call.name.as_str()));
    let positions: HashMap<&str, usize> = names.zip(0..).collect();
    let mut hasher = Xxh3Default::new();
    (graph.inputs.len(), graph.calls.len()).hash(&mut hasher);
    for call in &graph.calls {
        // The opcode table doesn't give the module of a function that is written in Python.
        let modules = ["torch.nn.functional.", "torch.functional."];
        let bare = modules.iter().find_map(|module| call.target.strip_prefix(module));
        (bare.unwrap_or(&call.target), call.method, call.args.len()).hash(&mut hasher);
        call.kwargs.iter().for_each(|(key, _)| key.hash(&mut hasher));
        call.operands().for_each(|value| hash_value(value, &positions, &mut hasher));
    }
    graph.outputs.iter().for_each(|value| hash_value(value, &positions, &mut hasher));
    graph.problem.is_some().hash(&mut hasher);
    if graph.kind == Kind::Fragment && graph.inputs.iter().any(|input| input.ty.shape.is_none()) {
        // Kernels with the same ops may work on different shapes, which only their names hint at.
        graph.name.hash(&mut hasher);
        graph.inputs.iter().for_each(|input| input.name.hash(&mut hasher));
    }
    if graph.problem.is_some() && graph.calls.is_empty() {
        // An unreadable graph is known by its text, or by its place if no text was kept.
        block.lines().for_each(|line| line.code.hash(&mut hasher));
        block.text.is_empty().then_some(block.line).hash(&mut hasher);
    }
    hasher.digest128()
}

/// The symbols in the types of the graph's inputs.
fn symbols(graph: &Graph) -> BTreeSet<String> {
    let mut symbols = BTreeSet::new();
    for ty in graph.inputs.iter().map(|input| &input.ty) {
        for size in ty.extents().chain(ty.strides.iter().flatten()) {
            size.each_symbol(&mut |symbol| _ = symbols.insert(symbol.to_owned()));
        }
    }
    symbols
}

struct Waiting {
    graph: Graph,
    structure: u128,
    inputs: Vec<Typing>,
    typing: Typing,
    symbols: BTreeSet<String>,
}

impl Waiting {
    fn size(&self) -> usize {
        self.graph.calls.len() + self.graph.inputs.len()
    }

    fn merit(&self) -> (usize, Reverse<Kind>) {
        (self.inputs.iter().map(|input| input.known()).sum(), Reverse(self.graph.kind))
    }

    fn is_same_graph(&self, other: &Self) -> bool {
        self.structure == other.structure
            && self.inputs.iter().zip(&other.inputs).all(|(a, b)| a.agrees_with(*b))
    }

    fn fingerprint(&self) -> u128 {
        let mut hasher = Xxh3Default::new();
        (self.structure, self.typing).hash(&mut hasher);
        hasher.digest128()
    }

    /// Takes the hints that it lacks from what may be another stage of the same compilation.
    fn borrow_hints(&mut self, other: &Self) {
        if other.symbols.is_superset(&self.symbols) || self.symbols.is_superset(&other.symbols) {
            for (symbol, &hint) in &other.graph.hints {
                if self.symbols.contains(symbol) {
                    self.graph.hints.entry(symbol.clone()).or_insert(hint);
                }
            }
        }
    }
}

#[derive(Default)]
pub struct Merger {
    window: VecDeque<Waiting>,
    /// The fingerprints of the graphs that have left, and the first typings of each structure.
    fingerprints: HashSet<u128>,
    typings: HashMap<u128, Vec<Typing>>,
}

impl Merger {
    pub fn add(&mut self, mut graph: Graph, block: &Block) {
        let symbols = symbols(&graph);
        for symbol in &symbols {
            if let Some(&hint) = block.hints.get(symbol) {
                graph.hints.entry(symbol.clone()).or_insert(hint);
            }
        }
        let inputs: Vec<_> = graph.inputs.iter().map(Typing::of_input).collect();
        let (structure, typing) = (structure(&graph, block), Typing::of_all(&inputs));
        let mut new = Waiting { graph, structure, inputs, typing, symbols };
        self.share_hints(&mut new);
        let mut earlier = self.typings.get(&structure).into_iter().flatten();
        if self.fingerprints.contains(&new.fingerprint())
            || earlier.any(|old| old.agrees_with(typing) && old.known() >= typing.known())
        {
            return;
        }
        if let Some(old) = self.window.iter_mut().rev().find(|old| old.is_same_graph(&new)) {
            if new.merit() > old.merit() {
                *old = new;
            }
            return;
        }
        // Processes finish their graphs in any order.
        let is_later =
            |old: &&Waiting| old.graph.file == new.graph.file && old.graph.line > new.graph.line;
        let later = self.window.iter().rev().take_while(is_later).count();
        self.window.insert(self.window.len() - later, new);
    }

    fn share_hints(&mut self, new: &mut Waiting) {
        if new.symbols.is_empty() {
            return;
        }
        for old in self.window.iter_mut().rev() {
            old.borrow_hints(new);
            // A Dynamo graph starts a compilation, whose symbols are its own.
            if new.graph.kind == Kind::Dynamo {
                break;
            }
            new.borrow_hints(old);
            if old.graph.kind == Kind::Dynamo {
                break;
            }
        }
    }

    /// Whether the oldest graph should leave before another is added.
    pub fn is_full(&self) -> bool {
        let size = || self.window.iter().map(Waiting::size).sum::<usize>();
        self.window.len() > WINDOW_GRAPHS || (self.window.len() > 2 && size() > WINDOW_SIZE)
    }

    pub fn pop(&mut self) -> Option<Graph> {
        let oldest = self.window.pop_front()?;
        let fingerprint = oldest.fingerprint();
        self.fingerprints.insert(fingerprint);
        let typings = self.typings.entry(oldest.structure).or_insert_with(|| Vec::with_capacity(1));
        if typings.len() < TYPINGS {
            typings.push(oldest.typing);
        }
        Some(Graph { fingerprint: format!("{fingerprint:032x}"), ..oldest.graph })
    }
}
