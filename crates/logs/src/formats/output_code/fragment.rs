//! The nodes that Inductor quotes above a kernel: as a graph of their own, or as part of the whole.
//!
//! A fragment leaves out views and the ops that run outside kernels, so it may use values that no
//! fragment defines.

use std::collections::{HashMap, HashSet};

use crate::builder::Builder;
use crate::error::{Fault, excerpt};
use crate::formats::nodes::Node;
use crate::graph::{Graph, Kind, Type, Value};
use crate::size::probes;

/// What a kernel's launch tells of the values that its fragment uses, by name.
pub type Known = HashMap<String, Type>;

pub struct Fragment<'a> {
    line: usize,
    placeholders: HashMap<&'a str, Type>,
    /// Each node with its line, or the text that is no node.
    nodes: Vec<(usize, Result<Node<'a>, &'a str>)>,
    returned: Vec<&'a str>,
}

/// Whether two tensors are known to have the same dtype and shape.
pub fn is_alike(a: &Type, b: &Type) -> bool {
    let shape = |ty: &Type| ty.shape.as_ref().map(probes);
    a.dtype.is_some() && a.dtype == b.dtype && a.shape.is_some() && shape(a) == shape(b)
}

impl<'a> Fragment<'a> {
    pub fn new(line: usize) -> Self {
        Self { line, placeholders: HashMap::new(), nodes: Vec::new(), returned: Vec::new() }
    }

    pub fn add(&mut self, code: &'a str, line: usize) {
        if let Some(names) = code.strip_prefix("return") {
            self.returned = names.split(',').map(|name| name.trim_matches([' ', '%'])).collect();
            return;
        }
        match Node::split(code) {
            Some(node) if node.is_placeholder() => {
                self.placeholders.insert(node.name, node.ty.unwrap_or_default());
            }
            node => self.nodes.push((line, node.ok_or(code))),
        }
    }

    fn readable(&self) -> impl Iterator<Item = &Node<'a>> {
        self.nodes.iter().filter_map(|(_, node)| node.as_ref().ok())
    }

    /// The values that it uses and doesn't define, in the order of their first use.
    pub fn free(&self) -> Vec<&'a str> {
        let (mut free, mut seen) = (Vec::new(), HashSet::new());
        for node in self.readable() {
            free.extend(node.uses().filter(|name| seen.insert(*name)));
            seen.insert(node.name);
        }
        free
    }

    pub fn declared(&self, name: &str) -> Option<&Type> {
        self.placeholders.get(name)
    }

    /// The nodes that it returns, or else those that it doesn't use.
    pub fn results(&self) -> Vec<&'a str> {
        let defined: HashSet<_> = self.readable().map(|node| node.name).collect();
        let used: HashSet<_> = self.readable().flat_map(Node::uses).collect();
        let mut results: Vec<_> =
            self.returned.iter().copied().filter(|name| defined.contains(name)).collect();
        // A buffer that no node stands for is returned under its own name.
        if results.len() < self.returned.len().max(1) {
            let listed: HashSet<_> = results.iter().copied().collect();
            let names = self.readable().map(|node| node.name);
            results.extend(names.filter(|name| !used.contains(name) && !listed.contains(name)));
        }
        results
    }

    /// Adds the nodes that the graph doesn't have yet. The free values must be bound.
    pub fn lower(&self, builder: &mut Builder) -> Result<(), Fault> {
        for (line, node) in &self.nodes {
            builder.line = *line;
            let node = node.as_ref().map_err(|code| Fault::syntax(code))?;
            if !builder.is_bound(node.name) {
                node.lower(builder)?;
            }
        }
        Ok(())
    }

    /// The fragment as a graph, whose inputs are its free values.
    pub fn alone(&self, kernel: &str, known: &Known) -> Graph {
        let mut builder = Builder::at(self.line, None);
        let mut untyped = Vec::new();
        for name in self.free() {
            let mut ty = self.declared(name).cloned().unwrap_or_default();
            ty.complete(known.get(name).unwrap_or(&Type::default()));
            if ty.shape.is_none() && ty.value.is_none() && untyped.len() < 8 {
                untyped.push(excerpt(name, 80));
            }
            builder.input(name, ty);
        }
        if let Err(fault) = self.lower(&mut builder) {
            let is_last = self.nodes.last().is_some_and(|(line, _)| *line == builder.line);
            builder.reject(fault, is_last && self.returned.is_empty());
        }
        if !untyped.is_empty() {
            let names = untyped.join(", ");
            builder.graph.notes.push(format!("the fragment doesn't give the shapes of {names}"));
        }
        let results = self.results().into_iter().filter_map(|name| builder.lookup(name).ok()?);
        let results: Vec<_> = results.collect();
        let graph = builder.finish((!results.is_empty()).then_some(Value::Tuple(results)));
        let name = if kernel.is_empty() { "fragment".to_owned() } else { excerpt(kernel, 200) };
        Graph { kind: Kind::Fragment, name, line: self.line, ..graph }
    }
}
