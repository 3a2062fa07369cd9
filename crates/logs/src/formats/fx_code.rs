//! The `forward` that FX prints, for Dynamo, AOTAutograd, Inductor and `torch.export` alike.

use std::collections::HashMap;

use ruff_python_ast::{Expr, Stmt};

use super::{Collector, Format, INTERRUPTION, Step, is_statement, submodules};
use crate::brackets;
use crate::builder::Builder;
use crate::error::{Fault, excerpt};
use crate::graph::{Graph, Kind, Source, Type, Value};
use crate::python::{self, Lowering, Statement};
use crate::scan::Block;
use crate::text::Line;

pub const FORMAT: Format = Format {
    name: "forward",
    kind: Kind::Fx,
    opens: |line| is_start(line).then(|| Box::new(Forward::new(line)) as _),
    patience: INTERRUPTION,
    parse,
};

/// The least indentation of a statement in a method.
const METHOD_BODY: usize = 8;

pub fn is_start(line: &Line) -> bool {
    line.code.starts_with("def forward(")
}

/// Whether a line has a mark that FX leaves and people don't.
fn is_generated(code: &str) -> bool {
    let frees = code.ends_with(" = None") && code.contains(';');
    let annotation = code.split_once(": \"").and_then(|(_, rest)| rest.split_once(['[', '(']));
    let is_typed = annotation
        .is_some_and(|(name, _)| name == "Sym" || python::abbreviated_dtype(name).is_some());
    frees || is_typed || code.starts_with("# File: ") || code.contains("torch.ops.")
}

enum Part {
    Start,
    Signature,
    Body,
    Return,
    /// After the `return`, where a submodule's class may follow, and then after its first line.
    Returned,
    Declared,
}

/// Gathers a `forward` up to its `return`, and then the submodules if it calls any.
pub struct Forward {
    part: Part,
    /// The brackets that the signature or the `return` has open.
    open: isize,
    indent: usize,
    body_indent: Option<usize>,
    interrupted: bool,
    /// The indentation of the outermost `forward`, once that has called a submodule.
    caller: Option<usize>,
}

impl Forward {
    pub fn new(line: &Line) -> Self {
        let indent = line.indent();
        Self {
            part: Part::Start,
            open: 0,
            indent,
            body_indent: None,
            interrupted: false,
            caller: None,
        }
    }

    pub fn has_returned(&self) -> bool {
        matches!(self.part, Part::Returned | Part::Declared)
    }

    fn between_modules<'a>(&mut self, line: &Line<'a>) -> Step<'a> {
        if self.caller.is_some_and(|indent| line.indent() >= indent.max(1))
            && submodules::declared(line.code).is_some()
        {
            self.part = Part::Declared;
            Step::Keep(line.text)
        } else if matches!(self.part, Part::Declared) && is_start(line) {
            *self = Self { caller: self.caller, ..Self::new(line) };
            self.step(line)
        } else {
            Step::Foreign
        }
    }

    fn owns(&self, line: &Line) -> bool {
        let code = line.code;
        let least = match self.part {
            Part::Start => return true,
            Part::Signature if code.starts_with(')') => self.indent,
            _ => self.body_indent.unwrap_or(self.indent + 1),
        };
        let announces = code.ends_with("Module):") || code.starts_with("=====") || is_start(line);
        // The lines that a traceback quotes are indented too, by less than a method's body.
        let resumes = || {
            is_generated(code)
                || code.starts_with("return ")
                || (line.indent() >= METHOD_BODY && code.contains(" = "))
        };
        line.indent() >= least
            && (!announces || code.starts_with('#'))
            && (!self.interrupted || resumes())
    }
}

impl Collector for Forward {
    fn step<'a>(&mut self, line: &Line<'a>) -> Step<'a> {
        if self.has_returned() {
            return self.between_modules(line);
        }
        self.interrupted = !self.owns(line);
        if self.interrupted {
            return Step::Foreign;
        }
        if matches!(self.part, Part::Body) && !line.code.starts_with('#') {
            let called =
                line.code.split_once(" = self.").and_then(|(_, rest)| rest.split_once('('));
            if called.is_some_and(|(name, _)| !name.contains([' ', ';'])) {
                self.caller.get_or_insert(self.indent);
            }
            let indent = *self.body_indent.get_or_insert(line.indent());
            let result = line.code.strip_prefix("return").filter(|_| line.indent() == indent);
            if result.is_some_and(|result| result.is_empty() || result.starts_with([' ', '('])) {
                (self.part, self.open) = (Part::Return, 0);
            }
        }
        if !matches!(self.part, Part::Body) {
            self.open += brackets::balance(line.code);
            match self.part {
                Part::Return if self.open <= 0 && self.caller.is_some() => {
                    self.part = Part::Returned
                }
                Part::Return if self.open <= 0 => return Step::Last(line.text),
                Part::Return => {}
                _ => self.part = if self.open > 0 { Part::Signature } else { Part::Body },
            }
        }
        Step::Keep(line.text)
    }

    fn resembles(&self, line: &Line) -> bool {
        let is_in_place = Some(line.indent()) == self.body_indent && line.code.contains(" = ");
        !self.has_returned() && (is_in_place || is_statement(line.code))
    }
}

/// `File: model.py:23 in forward, code: y = x + 1`
fn source(comment: &str) -> Option<Source> {
    let rest = comment.strip_prefix("File: ")?;
    let (place, code) = rest.split_once(", code: ").unwrap_or((rest, ""));
    let place = place.rsplit_once(" in ").map_or(place, |(place, _function)| place);
    let (file, line) = place.rsplit_once(':')?;
    Some(Source { file: excerpt(file, 400), line: line.parse().ok()?, code: excerpt(code, 400) })
}

fn annotated(annotation: &Expr, name: &str) -> Type {
    let text = python::string(annotation).map(str::to_owned).or_else(|| python::dotted(annotation));
    python::annotation(&text.unwrap_or_default(), name)
}

/// Reads a `forward`.
#[derive(Default)]
pub struct Function {
    pub builder: Builder,
    /// The types that the body declares for inputs that it will unpack.
    declared: HashMap<String, Type>,
    /// How many of the inputs the signature has.
    pub parameters: usize,
    pub result: Option<Value>,
}

impl Function {
    /// Reads `lines` up to the `return`.
    pub fn read<'a>(lines: impl Iterator<Item = Line<'a>>) -> Self {
        let mut function = Self::default();
        for (position, statement) in python::statements(lines).enumerate() {
            function.builder.line = statement.line.number;
            let read = match position {
                0 => function.signature(&statement),
                _ => function.statement(&statement),
            };
            if let Err(fault) = read {
                function.builder.reject(fault, statement.is_last);
            }
            if function.result.is_some() || function.builder.is_over_limit() {
                break;
            }
        }
        function
    }

    fn signature(&mut self, statement: &Statement) -> Result<(), Fault> {
        let parsed = statement.parse()?;
        let [Stmt::FunctionDef(definition)] = &parsed[..] else {
            return Err(Fault::syntax(statement.line.code));
        };
        for parameter in definition.parameters.iter().filter(|each| each.name() != "self") {
            let name = parameter.name().as_str();
            let ty = parameter.annotation().map(|annotation| annotated(annotation, name));
            self.builder.input(name, ty.unwrap_or_default());
            self.parameters += 1;
        }
        Ok(())
    }

    fn statement(&mut self, statement: &Statement) -> Result<(), Fault> {
        if statement.is_comment() {
            if ["File: ", "No stacktrace"].iter().any(|start| statement.comment.starts_with(start))
            {
                self.builder.source = source(statement.comment);
            }
            return Ok(());
        }
        if let Some((targets, _)) = statement.code.split_once("= fx_pytree.tree_flatten_spec(")
            && self.builder.graph.calls.is_empty()
        {
            self.flattened_inputs(targets);
            return Ok(());
        }
        // An exported module checks its inputs with a function that the log doesn't hold.
        if statement.code.starts_with("_guards_fn = self._guards_fn(") {
            return Ok(());
        }
        let parts = statement.parse()?;
        if parts.first().is_some_and(|first| self.is_cut_short(first)) {
            return Err(Fault::syntax(statement.line.code));
        }
        // Code that someone has edited may repeat a step on its own result.
        let first = statement.code.split(';').next().unwrap_or_default();
        let mut words = first.split(|c: char| !c.is_alphanumeric() && c != '_' && c != '.');
        let name = words.next().unwrap_or_default();
        if first.contains(" = ") && !words.any(|word| word.split('.').next() == Some(name)) {
            self.builder.claim(&statement.code);
        }
        for part in parts {
            if let Stmt::AnnAssign(declaration) = &part
                && declaration.value.is_none()
                && let Some(name) = python::dotted(&declaration.target)
            {
                let ty = annotated(&declaration.annotation, &name);
                self.declared.insert(name, ty);
            }
            let code = &statement.code;
            let mut lowering = Lowering { builder: &mut self.builder, code, symbolic: false };
            self.result = self.result.take().or(lowering.statement(&part)?);
        }
        Ok(())
    }

    /// What is left of a line may still be Python, but is nothing that FX prints.
    fn is_cut_short(&self, statement: &Stmt) -> bool {
        let is_global = |value: &Expr| {
            python::dotted(value).is_some_and(|path| path.split('.').next() == Some("torch"))
        };
        match statement {
            Stmt::Expr(expression) => !expression.value.is_call_expr(),
            Stmt::Assign(assign) => is_global(&assign.value),
            Stmt::AnnAssign(typed) => {
                typed.value.as_deref().map_or(!self.builder.graph.calls.is_empty(), is_global)
            }
            _ => false,
        }
    }

    /// Replaces the arguments by their leaves. In 2023 each was annotated in place, which is not
    /// Python.
    fn flattened_inputs(&mut self, targets: &str) {
        self.builder = Builder::at(self.builder.line, self.builder.graph.problem.take());
        for target in brackets::items(targets) {
            let (name, ty) = match target.split_once(": ") {
                Some((name, ty)) => (name, python::annotation(ty.trim_matches('"'), name)),
                None => (target, self.declared.remove(target).unwrap_or_default()),
            };
            self.builder.input(name, ty);
        }
    }

    pub fn finish(self) -> Graph {
        self.builder.finish(self.result)
    }
}

/// The stage of an untitled graph, from the names that each stage gives its inputs.
pub fn stage_by_inputs(graph: &Graph) -> Option<Kind> {
    let any = |start: &str| graph.inputs.iter().any(|input| input.name.starts_with(start));
    if any("L_") || any("G_") {
        Some(Kind::Dynamo)
    } else if any("tangents_") {
        Some(Kind::AotBackward)
    } else if any("primals_") {
        Some(Kind::AotForward)
    } else {
        any("arg0_1").then_some(Kind::AotInference)
    }
}

fn parse(block: &Block) -> Vec<Graph> {
    let generated_class = matches!(block.class.as_deref(), Some("GraphModule" | "<lambda>"));
    let stage = block.title.as_ref().and_then(|title| title.kind);
    let marked =
        || block.lines().any(|line| is_generated(line.code) || line.code.contains("(self, L_"));
    if !generated_class && block.title.is_none() && !marked() {
        return Vec::new();
    }
    let (graph, inner) = submodules::read(&block.lines().collect::<Vec<_>>());
    let joint = block.lines().next().is_some_and(|line| line.code.contains("primals, tangents"));
    let kind = stage.or(joint.then_some(Kind::AotJoint)).or_else(|| stage_by_inputs(&graph));
    let (kind, outer) = (kind.unwrap_or(Kind::Fx), block.name());
    let named = |graph: Graph| Graph { kind, name: format!("{outer}{}", graph.name), ..graph };
    [graph].into_iter().chain(inner).map(named).collect()
}
