//! Builds a [`Graph`] statement by statement: resolves names, keeps them distinct, and holds the
//! graph to its limits.

use std::collections::{HashMap, HashSet};

use crate::error::{Fault, Limit, excerpt};
use crate::graph::{Call, Graph, Input, Size, Source, Type, Value};

#[derive(Clone, Copy)]
enum Slot {
    Input(usize),
    Call(usize),
}

#[derive(Default)]
pub struct Builder {
    pub graph: Graph,
    /// The log line of the statement being read.
    pub line: usize,
    /// Where the statement being read was traced from.
    pub source: Option<Source>,
    /// What each of the log's names now stands for.
    scope: HashMap<String, Value>,
    /// The graph's own names.
    slots: HashMap<String, Slot>,
    /// Bytes copied out of `scope`, which `a = [a, a]` repeated would double without end.
    copied: usize,
    /// What has been [claimed](Self::claim).
    claimed: HashSet<String>,
    over_limit: bool,
}

fn weight(value: &Value) -> usize {
    let text = match value {
        Value::Float(text) | Value::Str(text) | Value::Ref(text) => text.len(),
        Value::Constant(text) | Value::Device(text) => text.len(),
        Value::Size(size) => size_weight(size),
        _ => 0,
    };
    size_of::<Value>() + text + value.members().iter().map(weight).sum::<usize>()
}

fn size_weight(size: &Size) -> usize {
    size_of::<Size>()
        + match size {
            Size::Apply { args, text, .. } => {
                text.len() + args.iter().map(size_weight).sum::<usize>()
            }
            Size::Symbol { symbol } => symbol.len(),
            Size::Unknown | Size::Int(_) => 0,
        }
}

fn depth(value: &Value) -> usize {
    1 + value.members().iter().map(depth).max().unwrap_or(0)
}

fn flatten(value: Value, into: &mut Vec<Value>) {
    match value {
        Value::List(items) | Value::Tuple(items) => {
            items.into_iter().for_each(|item| flatten(item, into));
        }
        leaf => into.push(leaf),
    }
}

/// The names that the calls and outputs of `graph` refer to.
pub fn used_names(graph: &Graph) -> HashSet<&str> {
    let mut used = HashSet::new();
    for value in graph.calls.iter().flat_map(Call::operands).chain(&graph.outputs) {
        value.each_ref(&mut |name| _ = used.insert(name));
    }
    used
}

impl Builder {
    /// An empty graph whose reading has reached `line`.
    pub fn at(line: usize, problem: Option<String>) -> Self {
        Self { line, graph: Graph { problem, ..Graph::default() }, ..Self::default() }
    }

    /// An identifier like `wanted` that the graph doesn't have yet.
    fn fresh(&self, wanted: &str) -> String {
        let mut name = wanted.replace(|c: char| !c.is_alphanumeric(), "_");
        if !name.starts_with(|c: char| c.is_alphabetic() || c == '_') {
            name.insert(0, 'v');
        }
        while self.slots.contains_key(&name) {
            name = format!("{name}_{}", self.slots.len());
        }
        name
    }

    /// Adds an input, and binds `name` to it.
    pub fn input(&mut self, name: &str, ty: Type) -> Value {
        let unique = self.fresh(name);
        self.slots.insert(unique.clone(), Slot::Input(self.graph.inputs.len()));
        self.graph.inputs.push(Input { name: unique.clone(), ty });
        self.scope.insert(name.to_owned(), Value::Ref(unique.clone()));
        Value::Ref(unique)
    }

    /// The input that stands for the module's attribute at `path`, such as `linear.weight`.
    pub fn attribute(&mut self, path: &str) -> Result<Value, Fault> {
        let name = format!("self.{path}");
        Ok(self.lookup(&name)?.unwrap_or_else(|| self.input(&name, Type::default())))
    }

    /// Adds a call, named after `name` or else after its target. Nothing is bound to it.
    pub fn call(&mut self, name: Option<&str>, mut call: Call) -> Result<Value, Fault> {
        Limit::GraphCalls.check(self.graph.calls.len() + 1)?;
        let op = call.target.trim_end_matches(".default").rsplit('.').next();
        call.name = self.fresh(name.or(op).unwrap_or_default());
        call.line = self.line;
        call.source.clone_from(&self.source);
        self.slots.insert(call.name.clone(), Slot::Call(self.graph.calls.len()));
        let result = Value::Ref(call.name.clone());
        self.graph.calls.push(call);
        Ok(result)
    }

    /// Adds a call, and binds `name` to it.
    pub fn define(&mut self, name: &str, call: Call) -> Result<(), Fault> {
        let result = self.call(Some(name), call)?;
        self.bind(name, result)
    }

    pub fn bind(&mut self, name: &str, value: Value) -> Result<(), Fault> {
        Limit::Nesting.check(depth(&value))?;
        self.scope.insert(name.to_owned(), value);
        Ok(())
    }

    /// Binds each of `names` to the member of `value` at its position.
    pub fn unpack(&mut self, names: &[&str], value: &Value) -> Result<(), Fault> {
        for (position, name) in names.iter().enumerate() {
            match value.members().get(position) {
                Some(member) => self.bind(name, member.clone())?,
                None => {
                    let args = vec![self.copy(value)?, Value::Int(position as i128)];
                    self.define(name, Call::function("operator.getitem", args))?;
                }
            }
        }
        Ok(())
    }

    /// Notes a node's name or its whole line, which no other node may have.
    pub fn claim(&mut self, name: &str) {
        if !self.claimed.insert(name.to_owned()) {
            self.report(Fault::Mixed(excerpt(name, 80)));
        }
    }

    pub fn is_bound(&self, name: &str) -> bool {
        self.scope.contains_key(name)
    }

    fn charge(&mut self, bytes: usize) -> Result<(), Fault> {
        self.copied += bytes;
        Limit::GraphBytes.check(self.copied)
    }

    pub fn copy(&mut self, value: &Value) -> Result<Value, Fault> {
        self.charge(weight(value))?;
        Ok(value.clone())
    }

    pub fn lookup(&mut self, name: &str) -> Result<Option<Value>, Fault> {
        self.charge(self.scope.get(name).map_or(0, weight))?;
        Ok(self.scope.get(name).cloned())
    }

    /// What `name` stands for. An undefined name is a problem, but the call that uses it is listed.
    pub fn resolve(&mut self, name: &str) -> Result<Value, Fault> {
        Ok(self.lookup(name)?.unwrap_or_else(|| {
            self.report(Fault::Undefined(excerpt(name, 80)));
            Value::None
        }))
    }

    pub fn type_of(&self, value: &Value) -> Option<&Type> {
        let Value::Ref(name) = value else { return None };
        match *self.slots.get(name)? {
            Slot::Input(position) => Some(&self.graph.inputs[position].ty),
            Slot::Call(position) => self.graph.calls[position].ty.as_ref(),
        }
    }

    /// Adds `ty` to what is known of `value`.
    pub fn annotate(&mut self, value: &Value, ty: &Type) {
        let Value::Ref(name) = value else { return };
        match self.slots.get(name) {
            Some(&Slot::Input(position)) => self.graph.inputs[position].ty.complete(ty),
            Some(&Slot::Call(position)) => {
                self.graph.calls[position].ty.get_or_insert_default().complete(ty);
            }
            None => {}
        }
    }

    /// Records a fault at the current line. The first is kept, unless a limit ends the reading.
    pub fn report(&mut self, fault: Fault) {
        let ends = matches!(fault, Fault::Limit(_)) && !self.over_limit;
        if self.graph.problem.is_none() || ends {
            self.graph.problem = Some(format!("line {}: {fault}", self.line));
        }
        self.over_limit |= ends;
    }

    /// Records the fault of a statement. Bad syntax in the `last` line of a graph that has not
    /// returned is where the log was cut, and no problem.
    pub fn reject(&mut self, fault: Fault, last: bool) {
        if !(last && matches!(fault, Fault::Syntax(_))) {
            self.report(fault);
        }
    }

    pub fn is_over_limit(&self) -> bool {
        self.over_limit
    }

    /// The graph that returns `result`.
    pub fn returning(mut self, result: Value) -> Graph {
        flatten(result, &mut self.graph.outputs);
        self.graph
    }

    /// The graph that returns each result that no call uses.
    pub fn returning_unused(self) -> Graph {
        let used = used_names(&self.graph);
        let unused = self.graph.calls.iter().filter(|call| !used.contains(call.name.as_str()));
        let results = unused.map(|call| Value::Ref(call.name.clone())).collect();
        self.returning(Value::Tuple(results))
    }

    /// The graph that returns `result`, or the readable part of one that never returned.
    pub fn finish(mut self, result: Option<Value>) -> Graph {
        if let Some(result) = result {
            return self.returning(result);
        }
        let line = self.line;
        if self.graph.calls.is_empty() {
            let problem = format!(
                "the graph is cut off at line {line}, before its first call; pass on the whole log"
            );
            self.graph.problem.get_or_insert(problem);
        } else if !self.over_limit {
            self.graph.notes.push(format!(
                "the graph is cut off at line {line}; its outputs are taken to be the values that \
                 nothing uses"
            ));
        }
        self.returning_unused()
    }
}
