//! The C++ that AOTInductor and `cpp_wrapper` generate. It is listed, to say what to log instead.

use super::{Collector, Format, INTERRUPTION, Step};
use crate::graph::{Graph, Kind};
use crate::scan::Block;
use crate::text::Line;

pub const FORMAT: Format = Format {
    name: "C++ wrapper",
    kind: Kind::OutputCode,
    opens: |line| is_start(line.code).then(|| Box::new(Body { indent: None }) as _),
    patience: INTERRUPTION,
    parse,
};

fn is_start(code: &str) -> bool {
    code.starts_with("void AOTInductorModel::run_impl(")
        || code.starts_with("void inductor_entry_impl(")
}

/// Keeps the statements of the entry point, by which two wrappers are told apart.
struct Body {
    indent: Option<usize>,
}

impl Collector for Body {
    fn step<'a>(&mut self, line: &Line<'a>) -> Step<'a> {
        let first = self.indent.is_none();
        let indent = *self.indent.get_or_insert(line.indent());
        if line.code.starts_with('}') && line.indent() == indent {
            Step::Last(line.code)
        } else if first || (line.code.ends_with(';') && line.indent() > indent) {
            Step::Keep(line.code)
        } else {
            Step::Foreign
        }
    }
}

fn parse(_: &Block) -> Vec<Graph> {
    let problem = "this is generated C++, which holds no graph; log TORCH_LOGS=aot_graphs (or \
                   post_grad_graphs) instead";
    vec![Graph { kind: Kind::OutputCode, problem: Some(problem.to_owned()), ..Graph::default() }]
}
