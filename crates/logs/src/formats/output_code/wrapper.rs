//! Reads `call` as a graph. A buffer's name is bound to the value that was last written to it.

use std::collections::{HashMap, HashSet};

use ruff_python_ast::{Expr, ExprCall, Stmt};

use super::INSTEAD;
use super::buffers;
use super::fragment::Known;
use super::layout::{Kernel, Module};
use super::stitch::Mode;
use crate::builder::{Builder, used_names};
use crate::context::take_hints;
use crate::error::{Fault, excerpt};
use crate::graph::{Graph, Size, Type, TypeKind, Value};
use crate::python::{self, Lowering, Statement};
use crate::text::Line;

/// The starts of statements that manage devices, streams and memory, and compute nothing.
const HOUSEKEEPING: [&str; 10] = [
    "with ",
    "del ",
    "args.clear()",
    "assert_alignment(",
    "assert_tensor_metadata(",
    "torch.cuda.",
    "torch.xpu.",
    "stream",
    "raw_stream",
    "global ",
];
/// Functions whose result has the value of their argument.
const REALIGNING: [&str; 2] = ["copy_if_misaligned", "copy_misaligned"];

pub struct Wrapper<'a> {
    pub builder: Builder,
    pub mode: Mode,
    /// The names of the graph's arguments, which fragments use too, and their values.
    pub arguments: HashMap<String, Value>,
    /// The values that share memory with another buffer that is still in use.
    pub aliased: HashSet<Value>,
    module: &'a Module<'a>,
    kernels: HashMap<&'a str, &'a Kernel<'a>>,
    partitions: HashMap<&'a str, &'a [Line<'a>]>,
}

impl<'a> Wrapper<'a> {
    fn new(module: &'a Module<'a>, mode: Mode) -> Self {
        Self {
            builder: Builder::default(),
            mode,
            arguments: HashMap::new(),
            aliased: HashSet::new(),
            module,
            kernels: module.kernels.iter().map(|kernel| (kernel.name, kernel)).collect(),
            partitions: module
                .partitions
                .iter()
                .map(|(&number, body)| (number, &body[..]))
                .collect(),
        }
    }

    /// Reads a function's body, and gives what it returns.
    fn run(&mut self, body: &[Line]) -> Option<Value> {
        for statement in python::statements(body.iter().copied()) {
            self.builder.line = statement.line.number;
            if HOUSEKEEPING.iter().any(|start| statement.line.code.starts_with(start)) {
                continue;
            }
            let read = statement.parse().and_then(|parts| {
                parts.iter().try_fold(None, |_, part| self.statement(part, &statement))
            });
            match read {
                Ok(None) => {}
                Ok(result) => return result,
                Err(fault) => self.builder.reject(fault, statement.is_last),
            }
            if self.builder.is_over_limit() {
                break;
            }
        }
        None
    }

    fn lowering<'b>(&'b mut self, statement: &'b Statement) -> Lowering<'b> {
        Lowering { builder: &mut self.builder, code: &statement.code, symbolic: true }
    }

    fn statement(&mut self, part: &Stmt, statement: &Statement) -> Result<Option<Value>, Fault> {
        let start = self.builder.graph.calls.len();
        let (target, value) = match part {
            Stmt::Assign(assign) => (assign.targets.first(), Some(&*assign.value)),
            Stmt::Expr(expression) => (None, Some(&*expression.value)),
            _ => (None, None),
        };
        let name = target.and_then(python::dotted).unwrap_or_default();
        let mut result = None;
        match (target, value) {
            (Some(target), Some(Expr::Name(from)))
                if from.id == "args" && self.arguments.is_empty() =>
            {
                self.declare_inputs(target);
            }
            (_, Some(value)) if name.starts_with('s') && python::is_symbol(&name) => {
                // A symbol that is read from a shape is bound by that shape.
                if let Expr::Name(input) = value {
                    let input = self.builder.resolve(&input.id)?;
                    self.builder.annotate(&input, &Type::int(Size::Symbol { symbol: name }));
                }
            }
            (_, Some(Expr::Call(call))) if self.special_call(target, call, statement)? => {}
            _ => result = self.lowering(statement).statement(part)?,
        }
        self.qualify_calls(start);
        if statement.comment == "alias" {
            self.note_alias(start);
        }
        Ok(result)
    }

    /// The arguments, then the constants, which only the benchmark declares.
    fn declare_inputs(&mut self, target: &Expr) {
        let names = target.as_tuple_expr().into_iter().flatten().filter_map(python::dotted);
        let examples = &self.module.examples;
        let tensors = examples.iter().filter(|(_, ty)| ty.kind == TypeKind::Tensor);
        for name in names.chain(tensors.map(|(name, _)| name.clone())) {
            if !self.arguments.contains_key(&name) {
                let input = self.builder.input(&name, Type::default());
                self.arguments.insert(name, input);
            }
        }
        // The sizes come from the assertions, where they may be symbolic.
        for (name, ty) in tensors_without_sizes(examples) {
            if let Some(input) = self.arguments.get(name) {
                self.builder.annotate(input, &ty);
            }
        }
    }

    /// Reads a call that isn't simply one of the graph's, and says whether `call` was one.
    fn special_call(
        &mut self,
        target: Option<&Expr>,
        call: &ExprCall,
        statement: &Statement,
    ) -> Result<bool, Fault> {
        let args = &call.arguments.args[..];
        let start = self.builder.graph.calls.len();
        if let (Expr::Subscript(index), [list], Some(target)) = (&*call.func, args, target) {
            let Some(Size::Int(number)) = python::size(&index.slice, &statement.code) else {
                return Ok(false);
            };
            return self.partition(&number.to_string(), list, target, statement).map(|()| true);
        }
        let Some(function) = python::dotted(&call.func) else { return Ok(false) };
        let kernel = function.strip_suffix(".run").unwrap_or(&function);
        if let (Some(number), [list], Some(target)) =
            (function.strip_prefix("partition_"), args, target)
        {
            self.partition(number, list, target, statement)?;
        } else if function.starts_with("assert_size_stride") {
            self.assertion(function.ends_with("_grouped"), args, statement)?;
        } else if let (true, [tensor], Some(target)) = (REALIGNING.contains(&kernel), args, target)
        {
            let tensor = self.lowering(statement).value(tensor)?;
            self.lowering(statement).store(target, &tensor)?;
        } else if self.kernels.contains_key(kernel)
            || kernel != function
            || kernel.starts_with("cpp_")
        {
            let mut lowering = self.lowering(statement);
            let values = args.iter().map(|arg| lowering.value(arg)).collect::<Result<_, _>>()?;
            let names: Vec<_> = args.iter().map(python::dotted).collect();
            self.qualify_calls(start);
            self.launch(kernel, self.kernels.get(kernel).copied(), values, &names)?;
        } else if let Some(out) = call.arguments.find_keyword("out") {
            let mut lowered = self.lowering(statement).call(call)?;
            let position = lowered.kwargs.iter().position(|(key, _)| key == "out");
            let buffer = position.map_or(Value::None, |position| lowered.kwargs.remove(position).1);
            let name = python::dotted(&out.value);
            let result = self.builder.call(name.as_deref(), lowered)?;
            self.qualify_calls(start);
            let fits = self.builder.type_of(&buffer).is_some_and(Type::is_contiguous);
            self.write(name.as_deref(), buffer, result, fits)?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// Reads a partition in place. Its names are those of `call`.
    fn partition(
        &mut self,
        number: &str,
        list: &Expr,
        target: &Expr,
        statement: &Statement,
    ) -> Result<(), Fault> {
        // Only `call` runs partitions, and each once, so none can run itself or another.
        let mut partitions = std::mem::take(&mut self.partitions);
        let missing = || Fault::Undefined(format!("partition_{}", excerpt(number, 20)));
        let body = partitions.remove(number).ok_or_else(missing)?;
        let list = self.lowering(statement).value(list)?;
        self.builder.bind("args", list)?;
        let result = self.run(body).ok_or_else(missing)?;
        self.partitions = partitions;
        self.lowering(statement).store(target, &result)
    }

    /// `assert_size_stride(x, shape, strides)`, or the same with a tuple of each.
    fn assertion(
        &mut self,
        grouped: bool,
        args: &[Expr],
        statement: &Statement,
    ) -> Result<(), Fault> {
        let columns = args.iter().take(3).map(|arg| match arg.as_tuple_expr() {
            Some(tuple) if grouped => &tuple.elts[..],
            _ => std::slice::from_ref(arg),
        });
        let [tensors, shapes, strides] = columns.collect::<Vec<_>>()[..] else { return Ok(()) };
        for (tensor, (shape, strides)) in tensors.iter().zip(shapes.iter().zip(strides)) {
            let ty = Type {
                shape: python::sizes(shape, &statement.code),
                strides: python::sizes(strides, &statement.code),
                ..Type::of_kind(TypeKind::Tensor)
            };
            let tensor = self.lowering(statement).value(tensor)?;
            self.builder.annotate(&tensor, &ty);
        }
        Ok(())
    }

    /// The graph, without the buffers that were only written to.
    fn finish(mut self, result: Option<Value>) -> (Graph, Mode) {
        let examples: HashMap<_, _> =
            self.module.examples.iter().map(|(name, ty)| (name, ty)).collect();
        let Graph { inputs, hints, .. } = &mut self.builder.graph;
        for input in inputs {
            if let Some(example) = examples.get(&input.name) {
                input.ty.complete(example);
                take_hints(&input.ty, example, hints);
            }
        }
        let mut graph = self.builder.finish(result);
        buffers::simplify(&mut graph);
        (graph, self.mode)
    }
}

fn tensors_without_sizes(examples: &[(String, Type)]) -> impl Iterator<Item = (&String, Type)> {
    let tensors = examples.iter().filter(|(_, ty)| ty.kind == TypeKind::Tensor);
    tensors.map(|(name, ty)| (name, Type { shape: None, strides: None, ..ty.clone() }))
}

/// The graph of `call`. If kernels hide it, also what each launch tells of its kernel's fragment.
pub fn read(module: &Module, call: &[Line]) -> (Graph, Option<HashMap<String, Known>>) {
    let attempt = |mode| {
        let mut wrapper = Wrapper::new(module, mode);
        let result = wrapper.run(call);
        wrapper.finish(result)
    };
    let (mut listed, Mode::List(launches)) = attempt(Mode::List(HashMap::new())) else {
        unreachable!("reading keeps the mode")
    };
    if launches.is_empty() {
        return (listed, None);
    }
    if let (mut graph, Mode::Stitch(stitch)) = attempt(Mode::Stitch(Default::default()))
        && graph.problem.is_none()
        && stitch.is_whole(&used_names(&graph))
    {
        graph.notes.push("the generated kernels are replaced by their graph fragments".to_owned());
        return (graph, None);
    }
    let fragments = match module.kernels.iter().any(|kernel| kernel.fragment.is_some()) {
        true => "their graph fragments, which are listed, leave out part of it",
        false => "they have no graph fragments",
    };
    listed.problem = Some(format!("generated kernels hide the graph, and {fragments}; {INSTEAD}"));
    (listed, Some(launches))
}
