//! The scripts that Inductor and the minifiers write: an untyped `forward`, and code that makes its inputs.

use std::collections::{BTreeMap, HashMap};

use ruff_python_ast::{Expr, ExprCall, Stmt};

use super::fx_code::{self, Forward};
use super::{Collector, Format, Step, submodules};
use crate::brackets;
use crate::graph::{Graph, Kind, Size, Type, TypeKind};
use crate::python::{self, Statement};
use crate::scan::Block;
use crate::size::contiguous_strides;
use crate::text::Line;

pub const FORMAT: Format = Format {
    name: "fx_graph_runnable",
    kind: Kind::Runnable,
    opens: |line| is_start(line.code).then(|| Box::<Script>::default() as _),
    // The constructor has a line or more for each constant.
    patience: 100_000,
    parse,
};

const CLASS: &str = "class Repro(torch.nn.Module):";

/// The end of the comment that stands for an input of any other kind.
const UNSUPPORTED: &str = " was unsupported type for dumping";

/// The inputs may come before the module or after it.
fn is_start(code: &str) -> bool {
    code == CLASS
        || code == "def load_args(reader):"
        || (is_argument(code)
            && ["((", "rand_strided(", "torch."].iter().any(|item| {
                code.strip_prefix("args = [").is_some_and(|rest| rest.starts_with(item))
            }))
}

#[derive(Default)]
struct Script {
    has_class: bool,
    has_forward: bool,
    has_arguments: bool,
    forward: Option<Forward>,
    /// The brackets that the statement which is being kept has open.
    open: isize,
}

fn is_argument(code: &str) -> bool {
    let is_list = code.starts_with("args = [") && !code.contains(" for ");
    is_list
        || code.ends_with(UNSUPPORTED)
        || code.starts_with("args.append(")
        || code.starts_with("reader.")
        || code.contains(" = reader.")
}

fn is_constant(code: &str) -> bool {
    code.starts_with("self.") && code.contains("torch.rand")
}

impl Collector for Script {
    fn step<'a>(&mut self, line: &Line<'a>) -> Step<'a> {
        let code = line.code;
        if self.has_class && !self.has_forward && fx_code::is_start(line) {
            (self.forward, self.has_forward) = (Some(Forward::new(line)), true);
        }
        if let Some(forward) = &mut self.forward {
            match forward.step(line) {
                Step::Foreign if forward.has_returned() => self.forward = None,
                Step::Last(text) => {
                    self.forward = None;
                    return Step::Keep(text);
                }
                step => return step,
            }
        }
        if line.indent() == 0 && !code.starts_with([')', ']']) {
            self.open = 0;
        }
        if self.open > 0 || is_argument(code) || (is_constant(code) && !self.has_forward) {
            self.has_arguments |= is_argument(code);
            self.open = (self.open + brackets::balance(code)).max(0);
            Step::Keep(line.text)
        } else if is_start(code) && !if code == CLASS { self.has_class } else { self.has_arguments }
        {
            self.has_class |= code == CLASS;
            Step::Skip
        } else if self.has_forward
            && self.has_arguments
            && (code.starts_with("mod = ") || code.starts_with("if __name__"))
        {
            Step::Last(line.text)
        } else {
            Step::Foreign
        }
    }

    fn resembles(&self, line: &Line) -> bool {
        self.forward.as_ref().is_some_and(|forward| forward.resembles(line))
    }
}

/// What the script says of the inputs.
#[derive(Default)]
struct Arguments {
    /// The device of each storage.
    devices: HashMap<String, String>,
    types: Vec<Type>,
    /// The module's own tensors, by the names of the inputs that stand for them.
    constants: HashMap<String, Type>,
    hints: BTreeMap<String, i64>,
}

/// The shape, strides, dtype and device that `rand_strided` takes.
fn strided<'a>(part: impl Fn(&str, usize) -> Option<&'a Expr>, code: &str) -> Option<Type> {
    let dtype = part("dtype", 2).map_or(Some("torch.float32".into()), python::dotted);
    Some(Type {
        dtype: python::dtype_name(&dtype?),
        shape: Some(python::sizes(part("size", 0)?, code)?),
        strides: python::sizes(part("stride", 1)?, code),
        device: part("device", 3).and_then(python::device),
        ..Type::of_kind(TypeKind::Tensor)
    })
}

/// An item of `args`: a tensor, its description or a size.
fn item(expr: &Expr, code: &str) -> Option<Type> {
    match expr {
        Expr::Tuple(tuple) => strided(|_, position| tuple.elts.get(position), code),
        Expr::Call(_) => made(expr, code),
        _ => python::size(expr, code).map(Type::int),
    }
}

/// `torch.randn([4], dtype=torch.float32)` or the like, within whatever moves or wraps it.
fn made(expr: &Expr, code: &str) -> Option<Type> {
    let ExprCall { func, arguments, .. } = expr.as_call_expr()?;
    let name = python::dotted(func).unwrap_or_default();
    if name.ends_with("rand_strided") {
        return strided(|name, position| arguments.find_argument_value(name, position), code);
    } else if !["torch.rand", "torch.zeros", "torch.ones", "torch.empty"]
        .iter()
        .any(|it| name.starts_with(it))
    {
        let receiver = func.as_attribute_expr().map(|method| &*method.value);
        return receiver.into_iter().chain(&arguments.args).find_map(|inner| made(inner, code));
    }
    let usual = if name == "torch.randint" { "torch.int64" } else { "torch.float32" };
    let dtype =
        arguments.find_keyword("dtype").map_or(Some(usual.into()), |it| python::dotted(&it.value));
    let mut given = arguments.args.iter().chain(arguments.find_keyword("size").map(|it| &it.value));
    let each = || arguments.args.iter().map(|size| python::size(size, code)).collect();
    Some(Type {
        dtype: python::dtype_name(&dtype?),
        shape: given.find_map(|it| python::sizes(it, code)).or_else(each),
        ..Type::of_kind(TypeKind::Tensor)
    })
}

impl Arguments {
    fn read(&mut self, statement: &Statement) -> Option<()> {
        let code = &statement.code;
        self.types.extend(statement.is_comment().then(Type::default));
        match statement.parse().ok()?.into_iter().next()? {
            Stmt::Assign(assign) => {
                let (name, value) = (python::dotted(assign.targets.first()?)?, &*assign.value);
                if let Expr::List(items) = value {
                    self.types =
                        items.iter().map(|it| item(it, code).unwrap_or_default()).collect();
                } else if is_constant(code) {
                    self.constants.insert(name.replace('.', "_"), made(value, code)?);
                } else {
                    let device = value.as_call_expr()?.arguments.find_keyword("device");
                    let device =
                        device.map_or(Some("cpu".to_owned()), |to| python::device(&to.value));
                    self.devices.insert(name, device?);
                }
            }
            Stmt::Expr(argument) => {
                let call = argument.value.as_call_expr()?;
                let first = call.arguments.args.first();
                let ty = match python::dotted(&call.func)?.as_str() {
                    "self.register_buffer" => {
                        let name = format!("self_{}", python::string(first?)?);
                        return self.constants.insert(name, made(&argument.value, code)?).map(drop);
                    }
                    "reader.tensor" => self.tensor(call, code),
                    "reader.symint" => self.symint(call, code),
                    "args.append" => item(first?, code),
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
    let lines: Vec<Line> = block.lines().collect();
    let Some(start) = lines.iter().position(fx_code::is_start) else { return Vec::new() };
    let (mut graph, _) = submodules::read(&lines[start..]);
    let mut arguments = Arguments::default();
    for statement in python::statements(block.lines()) {
        if is_argument(statement.line.code) || is_constant(statement.line.code) {
            arguments.read(&statement);
        }
    }
    for (position, input) in graph.inputs.iter_mut().enumerate() {
        let told = arguments.constants.get(&input.name).or(arguments.types.get(position));
        told.into_iter().for_each(|ty| input.ty.complete(ty));
    }
    vec![Graph { kind: Kind::Runnable, line: block.line, hints: arguments.hints, ..graph }]
}
