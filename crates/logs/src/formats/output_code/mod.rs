//! The Python module that Inductor generates: kernels in strings, each perhaps under a comment
//! that quotes its fragment of the graph, then a `call` that launches them, then a benchmark whose
//! example inputs hold the dtypes.

mod buffers;
mod fragment;
mod layout;
mod stitch;
mod wrapper;

use self::layout::Module;
use super::{Collector, Format, Step};
use crate::graph::{Graph, Kind};
use crate::scan::Block;
use crate::text::Line;

pub const FORMAT: Format = Format {
    name: "call",
    kind: Kind::OutputCode,
    opens: |line| is_start(line.code).then(|| Box::<Lines>::default() as _),
    // Kernels are foreign lines, so that a graph after a module that was cut off in one is found.
    patience: 1_000_000,
    parse,
};

const HEADER: &str = "# AOT ID: ";
const COMPILER: &str = "async_compile = AsyncCompile()";
const FRAGMENT: &str = "# Graph fragment:";

fn is_call(code: &str) -> bool {
    code == "def call(args):" || code == "def call(self, args):"
}

fn is_start(code: &str) -> bool {
    code.starts_with(HEADER) || code == COMPILER || code == FRAGMENT || is_call(code)
}

/// Keeps the lines that [`Module`] reads.
#[derive(Default)]
struct Lines {
    started: bool,
    has_kernel: bool,
    has_call: bool,
    /// The delimiter of the string that the last line ended in.
    string: Option<&'static str>,
    /// The indentation of the `def` whose body is being kept.
    function: Option<usize>,
    in_fragment: bool,
}

impl Lines {
    fn follow_strings(&mut self, code: &str) {
        let mut from = 0;
        for at in memchr::memchr2_iter(b'\'', b'"', code.as_bytes()) {
            let found = ["'''", "\"\"\""].into_iter().find(|quotes| code[at..].starts_with(quotes));
            if at >= from && found.is_some() && (self.string.is_none() || self.string == found) {
                self.string = found.filter(|_| self.string.is_none());
                from = at + 3;
            }
        }
    }

    /// A kernel's source has its own `call`, for benchmarking it alone.
    fn in_string<'a>(&mut self, line: &Line<'a>) -> Step<'a> {
        let code = line.code;
        self.follow_strings(code);
        if code.starts_with("def triton_") {
            Step::Keep(line.text)
        } else if is_start(code) {
            Step::Skip
        } else {
            Step::Foreign
        }
    }

    fn at_top_level<'a>(&mut self, line: &Line<'a>) -> Step<'a> {
        let code = line.code;
        let in_fragment = std::mem::take(&mut self.in_fragment);
        if let Some(comment) = code.strip_prefix('#') {
            let quoted = comment.trim_ascii_start();
            let is_node = in_fragment && (quoted.starts_with('%') || quoted.starts_with("return"));
            self.in_fragment = is_node || (code == FRAGMENT && !self.has_call);
            return if self.in_fragment { Step::Keep(line.text) } else { Step::Foreign };
        }
        if code == COMPILER && !self.has_kernel && !self.has_call {
            return Step::Skip;
        }
        if (is_call(code) && !self.has_call) || code.starts_with("def partition_") {
            self.has_call |= is_call(code);
            self.function = Some(line.indent());
            return Step::Keep(line.text);
        }
        if self.has_call {
            let is_example = code.split_once(" = ").is_some_and(|(_, value)| {
                value.starts_with("rand_strided(") || value.parse::<f64>().is_ok()
            });
            return match code.starts_with("if __name__ ==") {
                true => Step::Last(line.text),
                false if is_example => Step::Keep(line.text),
                false => Step::Foreign,
            };
        }
        self.follow_strings(code);
        let is_kernel = code.contains(" = async_compile.");
        self.has_kernel |= is_kernel;
        if is_kernel { Step::Keep(line.text) } else { Step::Foreign }
    }
}

impl Collector for Lines {
    fn resembles(&self, line: &Line) -> bool {
        let is_launch =
            line.code.contains("buf") && line.code.contains('(') && !line.code.starts_with('#');
        self.function.is_some() && is_launch
    }

    fn step<'a>(&mut self, line: &Line<'a>) -> Step<'a> {
        let code = line.code;
        let first = !std::mem::replace(&mut self.started, true);
        if code.starts_with(HEADER) {
            return if first { Step::Keep(line.text) } else { Step::Foreign };
        }
        if self.string.is_some() {
            return self.in_string(line);
        }
        match self.function {
            Some(indent) if line.indent() > indent && !code.starts_with("def ") => {
                if code.starts_with("return ") && line.indent() <= indent + 4 {
                    self.function = None;
                }
                let is_noise = code.starts_with(['#', '=']) || code.ends_with("Module):");
                if is_noise { Step::Foreign } else { Step::Keep(line.text) }
            }
            // Other output may interrupt a function.
            Some(_) if !code.starts_with("def ") => Step::Foreign,
            _ => {
                self.function = None;
                self.at_top_level(line)
            }
        }
    }
}

const INSTEAD: &str = "log TORCH_LOGS=aot_graphs (or post_grad_graphs) instead";

fn parse(block: &Block) -> Vec<Graph> {
    let module = Module::of(block);
    let name = module.name.clone();
    let (mut whole, launches) = match &module.call {
        // Any program may have a function of that name.
        Some(_) if name.is_empty() && !block.text.contains("args.clear()") => return Vec::new(),
        Some(call) => wrapper::read(&module, call),
        None if name.is_empty()
            && module.kernels.iter().all(|kernel| kernel.fragment.is_some()) =>
        {
            let fragments = module.kernels.iter().filter_map(|kernel| kernel.fragment.as_ref());
            return fragments.map(|fragment| fragment.alone("", &Default::default())).collect();
        }
        None => {
            let problem = format!("the output code ends before its `call` function; {INSTEAD}");
            (Graph { problem: Some(problem), ..Graph::default() }, Some(Default::default()))
        }
    };
    (whole.kind, whole.name) = (Kind::OutputCode, name);
    let Some(launches) = launches else { return vec![whole] };
    let hints = whole.hints.clone();
    let unlaunched = Default::default();
    let fragments = module.kernels.iter().filter_map(|kernel| {
        let known = launches.get(kernel.name).unwrap_or(&unlaunched);
        Some(Graph { hints: hints.clone(), ..kernel.fragment.as_ref()?.alone(kernel.name, known) })
    });
    std::iter::once(whole).chain(fragments).collect()
}
