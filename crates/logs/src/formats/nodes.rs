//! FX's list of nodes, as `print(graph)` gives and as Inductor quotes above a kernel.
//!
//! ```text
//! %add : Tensor "f32[8][1]cpu"[num_users=1] = call_function[target=operator.add](args = (%x, 1), kwargs = {})
//! ```
//!
//! This is not Python: strings and devices have no quotes.

use super::{Collector, Format, INTERRUPTION, Step, fx_code};
use crate::brackets;
use crate::builder::Builder;
use crate::error::{Fault, Limit, excerpt};
use crate::graph::{Call, Graph, Kind, Type, TypeKind, Value};
use crate::python;
use crate::scan::Block;
use crate::text::Line;

pub const FORMAT: Format = Format {
    name: "graph",
    kind: Kind::Fx,
    opens: |line| is_start(line).then(|| Box::new(Nodes { started: false }) as _),
    patience: INTERRUPTION,
    parse,
};

const DEVICES: [&str; 7] = ["cpu", "cuda", "meta", "mps", "xpu", "mtia", "hpu"];

fn is_node(code: &str) -> bool {
    code.starts_with('%') && code.contains("[target=")
}

/// TorchScript shares the `graph():` above, so the first node opens the graph.
fn is_start(line: &Line) -> bool {
    line.code.starts_with('%') && line.code.contains("= placeholder[target=")
}

struct Nodes {
    /// Whether there was a node other than a placeholder.
    started: bool,
}

impl Collector for Nodes {
    fn step<'a>(&mut self, line: &Line<'a>) -> Step<'a> {
        if line.code.starts_with("return ") {
            Step::Last(line.code)
        } else if !is_node(line.code) || (self.started && is_start(line)) {
            Step::Foreign
        } else {
            self.started |= line.code.contains("= call_");
            Step::Keep(line.code)
        }
    }
}

/// One line, split into its parts.
pub struct Node<'a> {
    pub name: &'a str,
    pub ty: Option<Type>,
    opcode: &'a str,
    target: &'a str,
    /// What is inside the brackets after `args = ` and `kwargs = `.
    args: &'a str,
    kwargs: &'a str,
}

impl<'a> Node<'a> {
    pub fn split(code: &'a str) -> Option<Self> {
        let (name, rest) = code.strip_prefix('%')?.split_once(" : ")?;
        let (head, rest) = rest.split_once("[target=")?;
        let (declared, opcode) = head.rsplit_once("= ")?;
        let (target, rest) = rest.split_once(']')?;
        let ty = match declared.split('"').nth(1) {
            Some(annotation) => Some(python::annotation(annotation, name)),
            None => declared.contains("Tensor").then(|| Type::of_kind(TypeKind::Tensor)),
        };
        let (mut args, mut kwargs) = ("", "");
        if opcode.starts_with("call_") {
            let rest = rest.strip_prefix("(args = (")?.strip_suffix("})")?;
            (args, kwargs) = rest.split_once("), kwargs = {")?;
        }
        Some(Self { name, ty, opcode, target, args, kwargs })
    }

    pub fn is_placeholder(&self) -> bool {
        self.opcode.eq_ignore_ascii_case("placeholder")
    }

    /// The names of the nodes that it uses.
    pub fn uses(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        let is_end = |c: char| !c.is_alphanumeric() && c != '_';
        let marked = [self.args, self.kwargs].into_iter().flat_map(|text| text.split('%').skip(1));
        marked.filter_map(move |text| text.split(is_end).next()).filter(|name| !name.is_empty())
    }

    /// Adds the node to the graph, and binds its name.
    pub fn lower(&self, builder: &mut Builder) -> Result<(), Fault> {
        let mut call = match self.opcode {
            "call_method" => Call { method: true, ..Call::function(self.target, Vec::new()) },
            "call_module" => Call::function(format!("self.{}", self.target), Vec::new()),
            "call_function" => {
                let target = self.target.strip_prefix("builtins.").unwrap_or(self.target);
                Call::function(target.replace("_operator.", "operator."), Vec::new())
            }
            _ => {
                let value = match self.opcode {
                    "get_attr" => builder.attribute(self.target)?,
                    _ => builder.input(self.target, Type::default()),
                };
                builder.annotate(&value, &self.ty.clone().unwrap_or_default());
                return builder.bind(self.name, value);
            }
        };
        let mut reader = Arguments { builder, mark: "%", has_dict: false };
        call.args = reader.values(self.args, 0)?;
        for pair in brackets::items(self.kwargs) {
            let (key, text) = pair.split_once(": ").ok_or_else(|| Fault::syntax(pair))?;
            call.kwargs.push((key.to_owned(), reader.value(text, 0)?));
        }
        if reader.has_dict {
            builder.report(Fault::DictArgument(excerpt(self.target, 120)));
        }
        builder.define(self.name, Call { ty: self.ty.clone(), ..call })
    }
}

struct Arguments<'a> {
    builder: &'a mut Builder,
    /// What precedes the name of a node.
    mark: &'static str,
    has_dict: bool,
}

impl Arguments<'_> {
    fn values(&mut self, text: &str, depth: usize) -> Result<Vec<Value>, Fault> {
        Limit::Nesting.check(depth)?;
        Limit::StatementItems.check(memchr::memchr_iter(b',', text.as_bytes()).count())?;
        brackets::items(text).map(|item| self.value(item, depth + 1)).collect()
    }

    fn value(&mut self, text: &str, depth: usize) -> Result<Value, Fault> {
        if let Some(value) = literal(text) {
            return Ok(value);
        }
        let (function, group) = text.split_at(text.find(['(', '[', '{']).unwrap_or(0));
        let Some((inside, "")) = brackets::enclosed(group) else {
            return match text.strip_prefix(self.mark) {
                Some(name) => self.builder.resolve(name),
                None => Ok(word(text)),
            };
        };
        match (function, group.as_bytes()[0]) {
            ("", b'[') => self.values(inside, depth).map(Value::List),
            ("", b'(') if is_expression(inside) => Ok(word(text)),
            ("", b'(') => self.values(inside, depth).map(Value::Tuple),
            ("", _) => {
                Limit::Nesting.check(depth)?;
                self.has_dict = true;
                let values = brackets::items(inside).filter_map(|pair| pair.split_once(": "));
                let values = values.map(|(_, value)| self.value(value, depth + 1));
                values.collect::<Result<_, _>>().map(Value::Tuple)
            }
            ("slice", _) => match self.values(inside, depth)?.try_into() {
                Ok(bounds) => Ok(Value::Slice(bounds)),
                Err(_) => Err(Fault::syntax(text)),
            },
            ("torch.Size", _) => Ok(self.values(inside, depth)?.pop().unwrap_or(Value::None)),
            _ => Ok(word(text)),
        }
    }
}

/// Whether brackets around `inside` only group it, since a tuple of one ends with a comma.
fn is_expression(inside: &str) -> bool {
    !inside.is_empty() && brackets::split_once(inside, b',').is_none()
}

/// `None`, a truth value or a number.
pub fn literal(text: &str) -> Option<Value> {
    Some(match text {
        "None" => Value::None,
        "True" => Value::Bool(true),
        "False" => Value::Bool(false),
        _ => match text.parse() {
            Ok(number) if i128::MIN < number => Value::Int(number),
            _ => Value::float(text.parse().ok()?),
        },
    })
}

/// A constant, device, size or string, which only their spelling tells apart.
fn word(text: &str) -> Value {
    let (backend, index) = text.split_once(':').unwrap_or((text, "0"));
    let mut words = text.split(|c: char| !c.is_ascii_alphanumeric());
    if text == "Ellipsis" {
        Value::Ellipsis(())
    } else if text.starts_with("torch.") {
        Value::Constant(text.to_owned())
    } else if DEVICES.contains(&backend) && index.parse::<u32>().is_ok() {
        Value::Device(text.to_owned())
    } else if let Some(size) =
        words.any(python::is_symbol).then(|| python::size_of_text(text)).flatten()
    {
        Value::Size(size)
    } else {
        Value::Str(text.to_owned())
    }
}

/// Reads a line, and gives what a `return` returns.
fn statement(builder: &mut Builder, code: &str) -> Result<Option<Value>, Fault> {
    if let Some(result) = code.strip_prefix("return ") {
        return Arguments { builder, mark: "", has_dict: false }.value(result, 0).map(Some);
    }
    let node = Node::split(code).ok_or_else(|| Fault::syntax(code))?;
    builder.claim(node.name);
    node.lower(builder).map(|()| None)
}

fn parse(block: &Block) -> Vec<Graph> {
    let (mut builder, mut result) = (Builder::default(), None);
    let mut lines = block.lines().peekable();
    while let Some(line) = lines.next().filter(|_| !builder.is_over_limit()) {
        builder.line = line.number;
        match statement(&mut builder, line.code) {
            Ok(returned) => result = returned,
            Err(fault) => builder.reject(fault, lines.peek().is_none()),
        }
    }
    let graph = builder.finish(result);
    let stage = block.title.as_ref().and_then(|title| title.kind);
    let kind = stage.or_else(|| fx_code::stage_by_inputs(&graph)).unwrap_or(Kind::Fx);
    vec![Graph { kind, ..graph }]
}
