//! TorchScript IR: between `<GRAPH_EXPORT>` tags, or bare as `print(function.graph)` gives it.
//!
//! The dumps that TorchScript's passes log outside the tags are not read. They show one graph many
//! times over, part of the way through its optimisation.

use std::collections::HashMap;

use super::{Collector, Format, INTERRUPTION, Step, nodes};
use crate::brackets;
use crate::builder::Builder;
use crate::error::{Fault, Limit, excerpt};
use crate::graph::{Call, Graph, Kind, Size, Source, Type, TypeKind, Value};
use crate::python;
use crate::scan::Block;
use crate::text::Line;

pub const FORMAT: Format =
    Format { name: "graph", kind: Kind::Torchscript, opens, patience: INTERRUPTION, parse };

const BEGIN: &str = "<GRAPH_EXPORT>";
const END: &str = "</GRAPH_EXPORT>";

/// TorchScript's names for dtypes, where they are not PyTorch's in another case.
const DTYPES: [(&str, &str); 11] = [
    ("Float", "float32"),
    ("Double", "float64"),
    ("Half", "float16"),
    ("Long", "int64"),
    ("Int", "int32"),
    ("Short", "int16"),
    ("Char", "int8"),
    ("Byte", "uint8"),
    ("ComplexHalf", "complex32"),
    ("ComplexFloat", "complex64"),
    ("ComplexDouble", "complex128"),
];

fn is_header(code: &str) -> bool {
    code.starts_with("graph(%")
        || code == "graph():"
        || (code.starts_with("with prim::") && code.contains(" = graph("))
}

fn opens(line: &Line) -> Option<Box<dyn Collector>> {
    if let Some(prefix) = line.text.strip_suffix(BEGIN) {
        return Some(Box::new(Export { prefix: prefix.len(), started: false }));
    }
    (is_header(line.code) && !line.from_jit).then(|| Box::new(Bare::default()) as _)
}

/// Whatever precedes the opening tag is taken to be a prefix of every line.
struct Export {
    prefix: usize,
    started: bool,
}

impl Collector for Export {
    fn step<'a>(&mut self, line: &Line<'a>) -> Step<'a> {
        let text = line.text.get(self.prefix..).unwrap_or_default();
        let code = text.trim_ascii_start();
        if line.code.ends_with(END) {
            Step::Last(END)
        } else if is_header(code) && (!self.started || code.starts_with("with ")) {
            self.started = true;
            Step::Keep(text)
        } else if self.started && text.len() > code.len() && !line.code.ends_with(BEGIN) {
            Step::Keep(text)
        } else {
            Step::Foreign
        }
    }
}

#[derive(Default)]
struct Bare {
    started: bool,
}

impl Collector for Bare {
    fn step<'a>(&mut self, line: &Line<'a>) -> Step<'a> {
        let starts = ["%", "= ", "block", "-> "];
        if line.code.starts_with("return (") {
            Step::Last(line.text)
        } else if !std::mem::replace(&mut self.started, true)
            || (starts.iter().any(|start| line.code.starts_with(start))
                && !line.code.contains("[target="))
        {
            Step::Keep(line.text)
        } else {
            Step::Foreign
        }
    }
}

/// The IR between the tags, if the block is a complete export.
pub fn exported_ir(block: &Block) -> Option<&str> {
    block.text.strip_suffix('\n')?.strip_suffix(END).filter(|_| block.format.kind == FORMAT.kind)
}

fn size(text: &str) -> Size {
    text.parse().map_or(Size::Unknown, Size::Int)
}

/// `int`, `Tensor` or `Float(128, *, strides=[256, 1], requires_grad=0, device=cpu)`.
fn value_type(text: &str) -> Option<Type> {
    let (name, group) = text.split_at(text.find('(').unwrap_or(text.len()));
    let kind = match name {
        "int" => TypeKind::Int,
        "float" => TypeKind::Float,
        "bool" => TypeKind::Bool,
        _ => TypeKind::Tensor,
    };
    let mut ty = Type::of_kind(kind);
    let renamed =
        DTYPES.iter().find(|(script, _)| *script == name).map(|&(_, name)| name.to_owned());
    if kind != TypeKind::Tensor {
        return Some(ty);
    } else if name != "Tensor" {
        ty.dtype = Some(renamed.or(python::dtype_name(&format!("torch.{}", name.to_lowercase())))?);
    }
    let Some((inside, after)) = brackets::enclosed(group) else { return Some(ty) };
    let mut shape = Vec::new();
    for item in brackets::items(inside) {
        match item.split_once('=') {
            Some(("device", device)) => ty.device = Some(device.to_owned()),
            Some(("strides", list)) => {
                ty.strides = Some(brackets::items(brackets::enclosed(list)?.0).map(size).collect());
            }
            Some(_) => {}
            None => shape.push(size(item)),
        }
    }
    // `Tensor(device=cpu)` has no known rank, and `Float(device=cpu)` has rank 0.
    ty.shape = (ty.dtype.is_some() || !shape.is_empty()).then_some(shape);
    after.is_empty().then_some(ty)
}

/// The name and the type in `%x : Tensor`.
fn declaration(text: &str) -> Option<(&str, &str)> {
    let (name, ty) = text.strip_prefix('%')?.split_once(':').unwrap_or((&text[1..], "Tensor"));
    Some((name.trim(), ty.trim()))
}

/// `model.py:40:0`
fn source(comment: &str) -> Option<Source> {
    let (file, line) = comment.rsplit_once(':')?.0.rsplit_once(':')?;
    Some(Source { file: excerpt(file, 400), line: line.parse().ok()?, code: String::new() })
}

fn constant(text: &str, ty: &str, depth: usize) -> Result<Value, Fault> {
    Limit::Nesting.check(depth)?;
    if let Some((inside, "")) = brackets::enclosed(text) {
        let member = ty.strip_suffix("[]").unwrap_or("");
        let members = brackets::items(inside).map(|item| constant(item, member, depth + 1));
        let members = members.collect::<Result<_, _>>()?;
        return Ok(if text.starts_with('(') {
            Value::Tuple(members)
        } else {
            Value::List(members)
        });
    }
    if text.starts_with("annotate(") && text.ends_with("[])") {
        return Ok(Value::List(Vec::new()));
    }
    if text.starts_with('"') {
        let (parsed, _) = python::parse_expression(text)?;
        let string = python::string(&parsed).ok_or_else(|| Fault::syntax(text))?.to_owned();
        return Ok(if ty == "Device" { Value::Device(string) } else { Value::Str(string) });
    }
    match (nodes::literal(text).ok_or_else(|| Fault::syntax(text))?, ty) {
        (Value::Int(number), "bool") => Ok(Value::Bool(number != 0)),
        (Value::Int(number), "float") => Ok(Value::float(number as f64)),
        (value, _) => Ok(value),
    }
}

/// One line of the body: `%a : T, %b : U = op[attributes](operands) # source`.
struct Node<'a> {
    results: Vec<(&'a str, &'a str)>,
    op: &'a str,
    attributes: &'a str,
    operands: &'a str,
    comment: &'a str,
}

impl<'a> Node<'a> {
    fn split(code: &'a str) -> Option<Self> {
        let (results, rest) = brackets::split_once(code, b'=')?;
        let (op, rest) = rest.split_at(rest.find(['[', '('])?);
        let (attributes, rest) =
            if rest.starts_with('[') { brackets::enclosed(rest)? } else { ("", rest) };
        let (operands, rest) = brackets::enclosed(rest)?;
        let results = brackets::items(results).map(declaration).collect::<Option<_>>()?;
        let comment = rest.split_once("# ").map_or("", |(_, comment)| comment);
        Some(Self { results, op, attributes, operands, comment })
    }

    fn attribute(&self, key: &str) -> Option<&'a str> {
        brackets::items(self.attributes).find_map(|item| item.strip_prefix(key)?.strip_prefix('='))
    }
}

#[derive(Default)]
struct Script<'a> {
    builder: Builder,
    /// The path of each value that is the module or one of its submodules.
    modules: HashMap<&'a str, String>,
}

impl<'a> Script<'a> {
    fn parameter(&mut self, text: &'a str) -> Result<(), Fault> {
        let (name, ty) = declaration(text).ok_or_else(|| Fault::syntax(text))?;
        if ty.starts_with("__torch__.") {
            self.modules.insert(name, String::new());
        } else {
            self.builder.input(name, value_type(ty).unwrap_or_default());
        }
        Ok(())
    }

    /// Reads one line of the signature, and says whether it was the last.
    fn signature(&mut self, code: &'a str) -> Result<bool, Fault> {
        let rest =
            code.split_once("graph(").filter(|_| is_header(code)).map_or(code, |(_, rest)| rest);
        let last = rest.strip_suffix("):");
        brackets::items(last.unwrap_or(rest)).try_for_each(|item| self.parameter(item))?;
        Ok(last.is_some())
    }

    fn operands(&mut self, text: &str) -> Result<Vec<Value>, Fault> {
        Limit::StatementItems.check(memchr::memchr_iter(b',', text.as_bytes()).count())?;
        let names = brackets::items(text).map(|item| item.trim_start_matches('%'));
        names.map(|name| self.builder.resolve(name)).collect()
    }

    /// A tensor of one element is printed. Of a larger one, the log holds only the type.
    fn tensor_constant(&mut self, name: &str, text: &str, ty: Type) -> Result<Value, Fault> {
        let element =
            brackets::enclosed(text).and_then(|(inside, _)| nodes::literal(inside.trim()));
        let Some(mut element) = element else {
            let name = excerpt(name, 80);
            let note =
                format!("the log leaves out the values of the constant %{name}, so it is an input");
            self.builder.graph.notes.push(note);
            return Ok(self.builder.input(&name, ty));
        };
        let rank = ty.shape.as_ref().map_or(0, Vec::len);
        Limit::Nesting.check(rank)?;
        for _ in 0..rank {
            element = Value::List(vec![element]);
        }
        let mut call = Call::function("torch.tensor", vec![element]);
        if let Some(dtype) = &ty.dtype {
            call.kwargs.push(("dtype".to_owned(), Value::Constant(format!("torch.{dtype}"))));
        }
        if let Some(device) = ty.device.clone().filter(|device| device != "cpu") {
            call.kwargs.push(("device".to_owned(), Value::Device(device)));
        }
        self.builder.call(Some(name), Call { ty: Some(ty), ..call })
    }

    /// The value of a node with one result that needs no call of its own op.
    fn folded(&mut self, node: &Node<'a>, name: &'a str, ty: &str) -> Result<Option<Value>, Fault> {
        Ok(Some(match (node.op, node.attribute("value")) {
            ("prim::Constant", None) => Value::None,
            ("prim::Constant", Some(text)) => match value_type(ty) {
                Some(ty) if ty.kind == TypeKind::Tensor => self.tensor_constant(name, text, ty)?,
                _ => constant(text, ty, 0)?,
            },
            ("prim::ListConstruct", _) => Value::List(self.operands(node.operands)?),
            ("prim::TupleConstruct", _) => Value::Tuple(self.operands(node.operands)?),
            ("prim::profile", _) => self.operands(node.operands)?.pop().unwrap_or(Value::None),
            ("prim::GetAttr", _) => {
                let owner = self.modules.get(node.operands.trim_start_matches('%'));
                let attribute = node.attribute("name").unwrap_or_default().trim_matches('"');
                let path =
                    excerpt(&format!("{}{attribute}", owner.map_or("", String::as_str)), 400);
                if ty.starts_with("__torch__.") {
                    self.modules.insert(name, path + ".");
                    return Ok(Some(Value::None));
                }
                let input = self.builder.attribute(&path)?;
                self.builder.annotate(&input, &value_type(ty).unwrap_or_default());
                input
            }
            _ => return Ok(None),
        }))
    }

    fn node(&mut self, code: &'a str) -> Result<(), Fault> {
        let node = Node::split(code).ok_or_else(|| Fault::syntax(code))?;
        self.builder.source = source(node.comment);
        if let [(name, ty)] = node.results[..]
            && let Some(value) = self.folded(&node, name, ty)?
        {
            return self.builder.bind(name, value);
        }
        if matches!(node.op, "prim::If" | "prim::Loop" | "prim::CallMethod" | "prim::CallFunction")
        {
            self.builder.report(Fault::ControlFlow(node.op.to_owned()));
        }
        let mut args = self.operands(node.operands)?;
        let target = format!("torch.ops.{}", node.op.replace("::", "."));
        let results = match (node.op, &node.results[..]) {
            ("prim::ListUnpack" | "prim::TupleUnpack", _) => args.pop().unwrap_or(Value::None),
            ("prim::ConstantChunk", _) => {
                let attributes = ["chunks", "dim"].map(|key| nodes::literal(node.attribute(key)?));
                args.extend(attributes.into_iter().flatten());
                self.builder.call(None, Call::function("torch.ops.aten.chunk", args))?
            }
            (_, &[(name, ty)]) => {
                let call = Call { ty: value_type(ty), ..Call::function(target, args) };
                return self.builder.define(name, call);
            }
            _ => self.builder.call(None, Call::function(target, args))?,
        };
        let names: Vec<_> = node.results.iter().map(|&(name, _)| name).collect();
        self.builder.unpack(&names, &results)?;
        for (name, ty) in node.results {
            if let (Some(value), Some(ty)) = (self.builder.lookup(name)?, value_type(ty)) {
                self.builder.annotate(&value, &ty);
            }
        }
        Ok(())
    }

    /// Reads a line of the body, and gives what a `return` returns.
    fn statement(&mut self, code: &'a str) -> Result<Option<Value>, Fault> {
        if let Some(results) = code.strip_prefix("return ") {
            let (results, _) = brackets::enclosed(results).ok_or_else(|| Fault::syntax(code))?;
            return self.operands(results).map(|results| Some(Value::Tuple(results)));
        }
        if !code.starts_with("block") && !code.starts_with("-> ") {
            self.node(code)?;
        }
        Ok(None)
    }
}

fn parse(block: &Block) -> Vec<Graph> {
    let mut lines = block.lines().filter(|line| line.code != END).peekable();
    let (mut script, mut in_body, mut result) = (Script::default(), false, None);
    let mut count = 0;
    while let Some(line) =
        lines.next().filter(|_| result.is_none() && !script.builder.is_over_limit())
    {
        (script.builder.line, count) = (line.number, count + 1);
        let read = if in_body {
            script.statement(line.code).map(|returned| result = returned)
        } else {
            script.signature(line.code).map(|last| in_body = last)
        };
        if let Err(fault) = read {
            script.builder.reject(fault, lines.peek().is_none());
        }
    }
    // FX's list of nodes starts with the same `graph():`.
    if count == 0 || block.text.trim() == "graph():" {
        return Vec::new();
    }
    vec![Graph { kind: Kind::Torchscript, ..script.builder.finish(result) }]
}
