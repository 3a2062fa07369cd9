//! The opcode table of `print_tabular`, which Dynamo also logged in 2023.

use super::{Collector, Format, INTERRUPTION, Step};
use crate::brackets;
use crate::builder::Builder;
use crate::error::{Fault, excerpt};
use crate::graph::{Call, Graph, Kind, Type, Value};
use crate::python::{self, Lowering};
use crate::scan::Block;
use crate::text::Line;

pub const FORMAT: Format = Format {
    name: "table",
    kind: Kind::Table,
    opens: |line| {
        (is_header(line.code) || is_placeholder(line.code))
            .then(|| Box::new(Rows { started: false }) as _)
    },
    patience: INTERRUPTION,
    parse,
};

const COLUMNS: [&str; 5] = ["opcode", "name", "target", "args", "kwargs"];
const OPCODES: [&str; 6] =
    ["placeholder", "get_attr", "call_function", "call_method", "call_module", "output"];

/// The table names a built-in function without its module.
const OPERATORS: &str = "abs add and_ eq floordiv ge getitem gt iadd iand ifloordiv ilshift imatmul \
    imod imul index invert ior ipow irshift is_ is_not isub itruediv ixor le lshift lt matmul mod \
    mul ne neg not_ or_ pos pow rshift setitem sub truediv xor";
const MATH: &str = "ceil cos exp floor log log2 sin sqrt tan trunc";
const BUILTINS: &str = "getattr len max min round setattr sum";
/// Functions written in Python that are surely those of `torch.nn.functional`.
const FUNCTIONAL: &str = "batch_norm cross_entropy dropout elu embedding group_norm hardswish \
    hardtanh interpolate layer_norm leaky_relu log_softmax mse_loss nll_loss normalize pad relu \
    relu6 rms_norm silu softmax";

/// The header may follow the graph's name on one line.
fn is_header(code: &str) -> bool {
    code.ends_with(" kwargs") && code.split_whitespace().rev().take(5).eq(COLUMNS.into_iter().rev())
}

/// The rows are enough if the header was lost.
fn is_placeholder(code: &str) -> bool {
    code.starts_with("placeholder ") && code.ends_with(" {}") && code.contains(" () ")
}

fn first_word(text: &str) -> (&str, &str) {
    text.split_once([' ', '\t']).map_or((text, ""), |(word, rest)| (word, rest.trim_start()))
}

struct Rows {
    started: bool,
}

impl Collector for Rows {
    fn step<'a>(&mut self, line: &Line<'a>) -> Step<'a> {
        match first_word(line.code) {
            _ if !std::mem::replace(&mut self.started, true) => Step::Keep(line.code),
            ("output", rest) if rest.contains('(') => Step::Last(line.code),
            (opcode, rest) if OPCODES.contains(&opcode) && rest.contains('(') => {
                Step::Keep(line.code)
            }
            _ => Step::Foreign,
        }
    }
}

fn built_in(name: &str) -> String {
    let among = |names: &str| names.split(' ').any(|each| each == name);
    match name.split_once('_') {
        _ if among(OPERATORS) => format!("operator.{name}"),
        _ if among(MATH) => format!("math.{name}"),
        _ if among(BUILTINS) => name.to_owned(),
        Some((module @ ("fft" | "linalg" | "special"), _)) => format!("torch._C._{module}.{name}"),
        _ => format!("torch._C._nn.{name}"),
    }
}

/// The dotted name of the function that prints as `target`, in the node called `node`.
fn function(target: &str, node: &str) -> String {
    let Some(repr) = target.strip_prefix('<').and_then(|rest| rest.strip_suffix('>')) else {
        let qualified = target.starts_with("torch.") || !target.contains('.');
        return if qualified { target.to_owned() } else { format!("torch.ops.{target}") };
    };
    match repr.split(' ').collect::<Vec<_>>()[..] {
        ["built-in", "function", name] => built_in(name),
        ["built-in", "method", name, "of", "type", ..] => format!("torch.{name}"),
        ["function", name, ..] if FUNCTIONAL.split(' ').any(|each| each == name) => {
            format!("torch.nn.functional.{name}")
        }
        // A wrapper's own name says nothing, but the node is named after what it wraps.
        ["function", name, ..] if name.contains("<locals>") => {
            node.trim_end_matches(|c: char| c.is_ascii_digit()).trim_end_matches('_').to_owned()
        }
        ["function", name, ..] => name.to_owned(),
        _ => excerpt(target, 120),
    }
}

/// Reads a row, and gives what an `output` row returns.
fn row(builder: &mut Builder, text: &str) -> Result<Option<Value>, Fault> {
    let broken = || Fault::syntax(text);
    let (opcode, rest) = first_word(text);
    let (name, rest) = first_word(rest);
    let (target, rest) = match rest.find("> ").filter(|_| rest.starts_with('<')) {
        Some(end) => (&rest[..=end], rest[end + 1..].trim_start()),
        None => first_word(rest),
    };
    let (_, kwargs) = brackets::enclosed(rest).ok_or_else(broken)?;
    let (parsed, code) =
        python::parse_expression(&format!("{}, {kwargs}", &rest[..rest.len() - kwargs.len()]))?;
    let columns = parsed.as_tuple_expr().map(|pair| &pair.elts[..]);
    let Some([args, kwargs]) = columns else { return Err(broken()) };
    let (args, kwargs) = args.as_tuple_expr().zip(kwargs.as_dict_expr()).ok_or_else(broken)?;
    let mut lowering = Lowering { builder, code: &code, symbolic: false };
    let mut call = match opcode {
        "call_method" => Call { method: true, ..Call::function(target, Vec::new()) },
        "call_module" => Call::function(format!("self.{target}"), Vec::new()),
        "call_function" => Call::function(function(target, name), Vec::new()),
        "output" => return lowering.value(args.elts.first().ok_or_else(broken)?).map(Some),
        "get_attr" => {
            let attribute = builder.attribute(target)?;
            return builder.bind(name, attribute).map(|()| None);
        }
        _ => {
            let input = builder.input(target, Type::default());
            return builder.bind(name, input).map(|()| None);
        }
    };
    let kwargs =
        kwargs.iter().map(|item| (item.key.as_ref().and_then(python::string), &item.value));
    lowering.arguments(&mut call, &args.elts, kwargs)?;
    builder.claim(name);
    builder.define(name, call).map(|()| None)
}

fn parse(block: &Block) -> Vec<Graph> {
    let mut lines = block.lines().peekable();
    let header = lines.next_if(|line| is_header(line.code));
    if lines.peek().is_none() {
        return Vec::new();
    }
    let (mut builder, mut result) = (Builder::default(), None);
    while let Some(line) = lines.next().filter(|_| !builder.is_over_limit()) {
        builder.line = line.number;
        match row(&mut builder, line.code) {
            Ok(returned) => result = returned,
            Err(fault) => builder.reject(fault, lines.peek().is_none()),
        }
    }
    let name = header.map(|header| first_word(header.code).0).filter(|name| *name != COLUMNS[0]);
    let name = excerpt(name.unwrap_or_default(), 200);
    vec![Graph { kind: Kind::Table, name, ..builder.finish(result) }]
}
