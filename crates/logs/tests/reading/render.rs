//! Graphs as compact text, for snapshots.

use qfuse_logs::{Call, Graph, Scalar, Size, Type, Value};

fn joined<T>(items: impl IntoIterator<Item = T>, show: impl Fn(T) -> String) -> String {
    items.into_iter().map(show).collect::<Vec<_>>().join(", ")
}

fn size(of: &Size) -> String {
    match of {
        Size::Unknown => "?".to_owned(),
        Size::Int(number) => number.to_string(),
        Size::Symbol { symbol } => symbol.clone(),
        Size::Apply { op, args, .. } => format!("{op:?}({})", joined(args, size)),
    }
}

pub fn ty(of: &Type) -> String {
    let sizes = |sizes: &Vec<Size>| format!("[{}]", joined(sizes, size));
    let value = of.value.as_ref().map(|value| match value {
        Scalar::Size(value) => size(value),
        Scalar::Float(value) => value.to_string(),
    });
    let head = of.dtype.clone().unwrap_or_else(|| format!("{:?}", of.kind));
    let (shape, strides) = (of.shape.as_ref().map(sizes), of.strides.as_ref().map(sizes));
    let parts = [Some(head), shape, strides, of.device.clone(), value];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

fn value(of: &Value) -> String {
    match of {
        Value::Ref(name) => format!("%{name}"),
        Value::Int(number) => number.to_string(),
        Value::Float(text) | Value::Constant(text) => text.clone(),
        Value::List(items) => format!("[{}]", joined(items, value)),
        Value::Tuple(items) => format!("({})", joined(items, value)),
        Value::Slice(bounds) => format!("slice({})", joined(&bounds[..], value)),
        Value::Size(expression) => size(expression),
        other => format!("{other:?}"),
    }
}

fn call(of: &Call) -> String {
    let kwargs = of.kwargs.iter().map(|(key, argument)| format!("{key}={}", value(argument)));
    let args = joined(of.args.iter().map(value).chain(kwargs), |text| text);
    let typed = of.ty.as_ref().map(|result| format!(": {}", ty(result))).unwrap_or_default();
    let source = of.source.as_ref().map(|at| format!("  # {}:{} {}", at.file, at.line, at.code));
    let dot = if of.method { "." } else { "" };
    format!("%{}{typed} = {dot}{}({args}){}", of.name, of.target, source.unwrap_or_default())
}

/// Everything about a graph but its place in the log.
pub fn graph(of: &Graph) -> String {
    let mut lines = vec![format!("{:?} {}", of.kind, of.name)];
    lines.extend(of.inputs.iter().map(|input| format!("input %{}: {}", input.name, ty(&input.ty))));
    lines.extend(of.hints.iter().map(|(symbol, hint)| format!("hint {symbol} = {hint}")));
    lines.extend(of.calls.iter().map(|each| call(each).trim_end().to_owned()));
    lines.push(format!("return [{}]", joined(&of.outputs, value)));
    lines.extend(of.problem.iter().map(|problem| format!("problem: {problem}")));
    lines.extend(of.notes.iter().map(|note| format!("note: {note}")));
    lines.join("\n  ")
}
