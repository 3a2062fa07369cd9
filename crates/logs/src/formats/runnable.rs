//! The `fx_graph_runnable` script: an untyped `forward`, whose inputs `load_args` describes.

use std::collections::{BTreeMap, HashMap};

use ruff_python_ast::{Expr, ExprCall, Stmt};

use super::fx_code::{self, Forward, Function};
use super::{Collector, Format, Step};
use crate::graph::{Graph, Kind, Size, Type, TypeKind};
use crate::python;
use crate::scan::Block;
use crate::size::contiguous_strides;
use crate::text::Line;

pub const FORMAT: Format = Format {
    name: "fx_graph_runnable",
    kind: Kind::Runnable,
    opens: |line| {
        (line.code == "class Repro(torch.nn.Module):").then(|| Box::new(Script::Preamble) as _)
    },
    // The constructor has a line or more for each constant.
    patience: 100_000,
    parse,
};

enum Script {
    Preamble,
    Forward(Forward),
    Arguments,
}

fn is_argument(code: &str) -> bool {
    code.starts_with("reader.") || code.contains(" = reader.")
}

impl Collector for Script {
    fn step<'a>(&mut self, line: &Line<'a>) -> Step<'a> {
        if matches!(self, Self::Preamble) && fx_code::is_start(line) {
            *self = Self::Forward(Forward::new(line));
        }
        match self {
            Self::Preamble => Step::Foreign,
            Self::Forward(forward) => match forward.step(line) {
                Step::Last(text) => {
                    *self = Self::Arguments;
                    Step::Keep(text)
                }
                step => step,
            },
            Self::Arguments if is_argument(line.code) => Step::Keep(line.text),
            Self::Arguments if line.code.starts_with("mod = ") => Step::Last(line.text),
            Self::Arguments => Step::Foreign,
        }
    }
}

/// What `load_args` says.
#[derive(Default)]
struct Arguments {
    /// The device of each storage.
    devices: HashMap<String, String>,
    types: Vec<Type>,
    hints: BTreeMap<String, i64>,
}

impl Arguments {
    fn read(&mut self, line: Line) -> Option<()> {
        let (parsed, statement) = python::parse_line(line)?;
        match parsed {
            Stmt::Assign(storage) => {
                let device = storage.value.as_call_expr()?.arguments.find_keyword("device");
                let device = device.map_or(Some("cpu".to_owned()), |to| python::device(&to.value));
                self.devices.insert(python::dotted(storage.targets.first()?)?, device?);
            }
            Stmt::Expr(argument) => {
                let call = argument.value.as_call_expr()?;
                let ty = match python::dotted(&call.func)?.as_str() {
                    "reader.tensor" => self.tensor(call, &statement.code),
                    "reader.symint" => self.symint(call, &statement.code),
                    _ => None,
                };
                self.types.push(ty.unwrap_or_default());
            }
            _ => {}
        }
        Some(())
    }

    /// The script leaves out strides that are contiguous, and the dtype if it is `float32`.
    fn tensor(&self, call: &ExprCall, code: &str) -> Option<Type> {
        let argument = |name, position| call.arguments.find_argument_value(name, position);
        let shape = python::sizes(argument("shape", 1)?, code)?;
        let dtype =
            argument("dtype", usize::MAX).map_or(Some("torch.float32".into()), python::dotted);
        Some(Type {
            dtype: python::dtype_name(&dtype?),
            strides: match argument("stride", 2) {
                None | Some(Expr::NoneLiteral(_)) => contiguous_strides(&shape),
                Some(strides) => python::sizes(strides, code),
            },
            shape: Some(shape),
            device: self.devices.get(&python::dotted(argument("storage", 0)?)?).cloned(),
            ..Type::of_kind(TypeKind::Tensor)
        })
    }

    fn symint(&mut self, call: &ExprCall, code: &str) -> Option<Type> {
        let example = python::size(call.arguments.args.first()?, code)?;
        let expression = call.arguments.find_keyword("expr");
        let expression =
            expression.and_then(|text| python::size_of_text(python::string(&text.value)?));
        if let (Some(Size::Symbol { symbol }), Size::Int(hint)) = (&expression, &example) {
            self.hints.insert(symbol.clone(), *hint);
        }
        Some(Type::int(expression.unwrap_or(example)))
    }
}

fn parse(block: &Block) -> Vec<Graph> {
    if block.text.is_empty() {
        return Vec::new();
    }
    let mut graph = Function::read(block.lines()).finish();
    let mut arguments = Arguments::default();
    for line in block.lines().filter(|line| is_argument(line.code)) {
        arguments.read(line);
    }
    for (input, ty) in graph.inputs.iter_mut().zip(&arguments.types) {
        input.ty.complete(ty);
    }
    vec![Graph { kind: Kind::Runnable, hints: arguments.hints, ..graph }]
}
