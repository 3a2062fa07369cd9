//! What can go wrong: with a whole input, with one graph, and short of either.

use std::{fmt, io};

/// Why an input can't be read. A fault in one graph is that graph's `problem` instead.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The system or the decompressor refused.
    #[error("cannot read {file}: {cause}")]
    Unreadable {
        /// The path as given.
        file: String,
        /// The refusal.
        cause: io::Error,
    },
    /// The input is packed in a way that the reader doesn't undo.
    #[error("cannot read {file}: it is {packing} data; unpack it first (gzip needs no unpacking)")]
    Packed {
        /// The path as given.
        file: String,
        /// The name of the packing.
        packing: &'static str,
    },
    /// The input holds no graph, and isn't text.
    #[error(
        "cannot read {file}: it isn't text, since it has NUL bytes; if it is UTF-16 with no byte \
         order mark, save it as UTF-8"
    )]
    NotText {
        /// The path as given.
        file: String,
    },
    /// The caller asked to stop.
    #[error("reading was interrupted")]
    Interrupted,
}

/// A bound on what is read, set well above real logs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// The bytes of one line. A longer line is skipped.
    LineBytes,
    /// The depth of an expression: its brackets and its chained operators.
    Nesting,
    /// The comma-separated items of one statement.
    StatementItems,
    /// The bytes of one graph's text, and of the values that its names expand to.
    GraphBytes,
    /// The calls of one graph, and its lines of code.
    GraphCalls,
}

impl Limit {
    /// The most that is allowed.
    pub const fn value(self) -> usize {
        match self {
            Self::LineBytes => 32 << 20,
            Self::Nesting => 128,
            Self::StatementItems => 500_000,
            Self::GraphBytes => 128 << 20,
            Self::GraphCalls => 500_000,
        }
    }

    /// The name that messages use.
    pub const fn name(self) -> &'static str {
        match self {
            Self::LineBytes => "line_bytes",
            Self::Nesting => "nesting",
            Self::StatementItems => "statement_items",
            Self::GraphBytes => "graph_bytes",
            Self::GraphCalls => "graph_calls",
        }
    }

    pub(crate) fn check(self, amount: usize) -> Result<(), Fault> {
        if amount > self.value() { Err(Fault::Limit(self)) } else { Ok(()) }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the {} limit of {}", self.name(), self.value())
    }
}

/// Why a statement of a graph can't be replayed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Fault {
    #[error("cannot parse `{0}`; log the graph again, and pass it on with its lines unchanged")]
    Syntax(String),
    #[error(
        "{0} is not part of a straight-line graph; log what PyTorch traces, with \
         TORCH_LOGS=aot_graphs"
    )]
    Unsupported(String),
    #[error("`{0}` is used but never defined, so lines are missing; pass on the whole log")]
    Undefined(String),
    #[error(
        "`{0}` takes a dict, as calls of user-defined Triton kernels do, and a log doesn't hold \
         what such a call runs; log a version of the model that uses PyTorch ops there"
    )]
    DictArgument(String),
    #[error(
        "`{0}` runs a block or function of its own; pass on a traced and inlined graph, or the \
         <GRAPH_EXPORT> blocks that PYTORCH_JIT_LOG_LEVEL=\">>tensorexpr_fuser\" logs"
    )]
    ControlFlow(String),
    #[error(
        "cannot tell whether `{0}` is part of this graph; mend the line, or log the graph again"
    )]
    Stray(String),
    #[error(
        "`{0}` is defined twice, so the lines of several processes are mixed; pass on those of one"
    )]
    Mixed(String),
    #[error("the graph is over {0}; compile and log a smaller part of the model")]
    Limit(Limit),
}

impl Fault {
    pub fn syntax(text: &str) -> Self {
        Self::Syntax(excerpt(text.trim(), 80))
    }

    pub fn unsupported(what: &str) -> Self {
        Self::Unsupported(what.to_owned())
    }
}

/// At most `characters` of a log's text, fit to quote.
pub(crate) fn excerpt(text: &str, characters: usize) -> String {
    let printable = |c: char| if c.is_control() { ' ' } else { c };
    let mut rest = text.chars();
    let mut quoted: String = rest.by_ref().take(characters).map(printable).collect();
    if rest.next().is_some() {
        quoted.push_str("...");
    }
    quoted
}

/// Remarks on what was skipped, bounded in number.
#[derive(Default)]
pub(crate) struct Warnings(pub Vec<String>);

impl Warnings {
    const MOST: usize = 20;

    pub fn add(&mut self, warning: String) {
        if self.0.len() < Self::MOST {
            self.0.push(warning);
        } else if self.0.len() == Self::MOST {
            self.0.push("further warnings are left out".to_owned());
        }
    }
}
