//! The classes that FX prints after a `forward` for its submodules. A call of one is replaced by its own calls.

use std::collections::HashMap;

use super::fx_code::{self, Function};
use crate::builder::Builder;
use crate::error::{Fault, Limit};
use crate::graph::{Call, Graph, Value};
use crate::text::Line;

struct Module {
    graph: Graph,
    /// The inputs that are arguments. The rest are its attributes.
    parameters: usize,
    result: Option<Value>,
}

/// The name of the class that a line declares.
pub fn declared(code: &str) -> Option<&str> {
    code.strip_prefix("class ")?.strip_suffix("(torch.nn.Module):")
}

/// The graph of the `forward` that the lines start with, and each submodule's, named by its path.
pub fn read(lines: &[Line]) -> (Graph, Vec<Graph>) {
    let (mut modules, mut paths) = (HashMap::new(), Vec::new());
    let mut enclosing: Vec<(usize, &str)> = Vec::new();
    for part in lines.chunk_by(|_, next| declared(next.code).is_none()) {
        if let Some(name) = declared(part[0].code) {
            enclosing.retain(|outer| outer.0 < part[0].indent());
            enclosing.push((part[0].indent(), name));
        }
        let path: String = enclosing
            .iter()
            .take(Limit::Nesting.value())
            .map(|outer| format!(".{}", outer.1))
            .collect();
        let Some(start) = part.iter().position(fx_code::is_start) else { continue };
        let function = Function::read(part[start..].iter().copied());
        let (parameters, result) = (function.parameters, function.result.clone());
        let graph = Graph { name: path.clone(), line: part[start].number, ..function.finish() };
        modules.entry(path.clone()).or_insert_with(|| {
            paths.push(path);
            Module { graph, parameters, result }
        });
    }
    if modules.len() < 2 {
        return (
            modules.into_values().next().map(|module| module.graph).unwrap_or_default(),
            Vec::new(),
        );
    }
    let mut graphs = paths.iter().map(|path| flattened(&modules, path));
    (graphs.next().unwrap_or_default(), graphs.collect())
}

fn flattened(modules: &HashMap<String, Module>, path: &str) -> Graph {
    let Module { graph, .. } = &modules[path];
    let mut builder = Builder::at(graph.line, None);
    let inputs =
        graph.inputs.iter().map(|input| builder.input(&input.name, input.ty.clone())).collect();
    let result = inline(&mut builder, modules, path, inputs).unwrap_or_else(|fault| {
        builder.report(fault);
        Value::Tuple(Vec::new())
    });
    Graph { name: graph.name.clone(), line: graph.line, ..builder.returning(result) }
}

fn renamed(
    builder: &mut Builder,
    value: &Value,
    names: &HashMap<&str, Value>,
) -> Result<Value, Fault> {
    let mut members = || {
        value.members().iter().map(|it| renamed(builder, it, names)).collect::<Result<Vec<_>, _>>()
    };
    Ok(match value {
        Value::List(_) => Value::List(members()?),
        Value::Tuple(_) => Value::Tuple(members()?),
        Value::Slice(_) => members()?.try_into().map_or(Value::None, Value::Slice),
        Value::Ref(name) => builder.copy(names.get(name.as_str()).unwrap_or(&Value::None))?,
        _ => builder.copy(value)?,
    })
}

/// Adds a module's calls on these inputs, and gives what it returns.
fn inline(
    builder: &mut Builder,
    modules: &HashMap<String, Module>,
    path: &str,
    inputs: Vec<Value>,
) -> Result<Value, Fault> {
    let Module { graph, result, .. } = &modules[path];
    builder.graph.problem = builder.graph.problem.take().or(graph.problem.clone());
    let is_new = |note: &&String| !builder.graph.notes.contains(note);
    let notes: Vec<String> = graph.notes.iter().filter(is_new).cloned().collect();
    builder.graph.notes.extend(notes);
    let mut names: HashMap<&str, Value> =
        graph.inputs.iter().map(|input| input.name.as_str()).zip(inputs).collect();
    for call in &graph.calls {
        (builder.line, builder.source) = (call.line, call.source.clone());
        let mut own = call.clone();
        for value in own.args.iter_mut().chain(own.kwargs.iter_mut().map(|entry| &mut entry.1)) {
            *value = renamed(builder, value, &names)?;
        }
        let inner = call.target.strip_prefix("self.").map(|name| format!("{path}.{name}"));
        let value = match (inner.filter(|inner| modules.contains_key(inner)), &own.args[..]) {
            (Some(inner), _) => {
                let inputs = arguments(builder, &modules[&inner], &inner, &own)?;
                inline(builder, modules, &inner, inputs)?
            }
            (None, [Value::Tuple(items) | Value::List(items), Value::Int(position)])
                if call.target == "operator.getitem"
                    && (0..items.len() as i128).contains(position) =>
            {
                items[*position as usize].clone()
            }
            _ => builder.call(Some(&call.name), own)?,
        };
        // This holds the value to the limits.
        builder.copy(&value).and_then(|copy| builder.bind("", copy))?;
        names.insert(&call.name, value);
    }
    renamed(builder, &result.clone().unwrap_or_else(|| Value::Tuple(graph.outputs.clone())), &names)
}

/// What a call gives each of a submodule's inputs.
fn arguments(
    builder: &mut Builder,
    module: &Module,
    path: &str,
    call: &Call,
) -> Result<Vec<Value>, Fault> {
    let mut values = Vec::new();
    for (position, input) in module.graph.inputs.iter().enumerate() {
        let named = call.kwargs.iter().find(|entry| entry.0 == input.name).map(|entry| &entry.1);
        let value = match call.args.get(position).or(named) {
            _ if position >= module.parameters => builder.attribute(&format!(
                "{}.{}",
                &path[1..],
                input.name.trim_start_matches("self_")
            ))?,
            Some(value) => value.clone(),
            None => return Err(Fault::Undefined(input.name.clone())),
        };
        builder.annotate(&value, &input.ty);
        values.push(value);
    }
    Ok(values)
}
