//! The formats that graphs are printed in. To add one, write its module and list it in [`FORMATS`].

mod cpp_wrapper;
mod fx_code;
mod nodes;
mod output_code;
mod runnable;
mod submodules;
mod table;
pub mod torchscript;

use std::sync::LazyLock;

use regex::bytes::Regex;

use crate::graph::{Graph, Kind};
use crate::scan::Block;
use crate::text::{Line, pattern};

/// What a format is called, how its lines are found and how they are parsed.
pub struct Format {
    /// The name and the kind of a graph that the log says no more about.
    pub name: &'static str,
    pub kind: Kind,
    /// The collector of a graph that starts at this line. It is asked of every line, so it must
    /// refuse quickly.
    pub opens: fn(&Line) -> Option<Box<dyn Collector>>,
    /// How many foreign lines in a row a graph outlasts.
    pub patience: usize,
    /// The graphs in the lines that were kept. There are none if the lines only looked like one.
    pub parse: fn(&Block) -> Vec<Graph>,
}

/// What a line is to the graph that is being gathered.
pub enum Step<'a> {
    /// Its own, and this much of it is needed.
    Keep(&'a str),
    /// The same, and the graph ends with it.
    Last(&'a str),
    /// Its own, and not needed.
    Skip,
    /// Perhaps other output, or the start of another graph, which ends this one.
    Foreign,
}

/// Picks one graph's lines, starting with the line that opened it.
pub trait Collector: Send {
    fn step<'a>(&mut self, line: &Line<'a>) -> Step<'a>;

    /// Whether a line that isn't the graph's, by its place or its prefix, still looks like it.
    fn resembles(&self, line: &Line) -> bool {
        is_statement(line.code)
    }
}

/// Whether a line has the marks of a statement in some format's graph, wherever they stand in it.
pub fn is_statement(code: &str) -> bool {
    static MARKS: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r";\ \ [\w\ =]+=\ None$ | \ =\ torch\.ops\. | \ =\ call_\w+\[target= | %\S+\ :\ .*\ =\ (aten|prim):: | call_(function|method|module)\ \ .*\}$",
        )
    });
    !code.starts_with(['#', '"', '{']) && MARKS.is_match(code.as_bytes())
}

/// The patience of a format whose lines come together, unless other output interrupts them.
const INTERRUPTION: usize = 50;

static FORMATS: [Format; 7] = [
    fx_code::FORMAT,
    runnable::FORMAT,
    table::FORMAT,
    nodes::FORMAT,
    output_code::FORMAT,
    cpp_wrapper::FORMAT,
    torchscript::FORMAT,
];

/// The format of the graph that starts at `line`, if one does.
#[inline]
pub fn opening(line: &Line) -> Option<(&'static Format, Box<dyn Collector>)> {
    FORMATS.iter().find_map(|format| Some((format, (format.opens)(line)?)))
}
