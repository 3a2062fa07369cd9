//! Finds the graphs in PyTorch compiler logs and reads each to one neutral call graph.
//!
//! A log is data: nothing in it is executed, and no input makes the reader panic. It streams
//! through these stages:
//!
//! 1. `text` turns bytes into lines without their wrapping: gzip, JSON, markup and prefixes.
//! 2. `scan` separates the lines of each process, and gathers each graph's lines into a block,
//!    with the `context` that the log gives around it.
//! 3. `formats` holds what each format looks like, and parses a block to [`Graph`]s.
//! 4. `merge` makes one graph of those that were logged more than once.
//!
//! ```
//! let log = r#"
//! def forward(self, x: "f32[4, 8]"):
//!     abs_1 = torch.ops.aten.abs.default(x);  x = None
//!     return (abs_1,)
//! "#;
//! let graphs: Vec<_> = qfuse_logs::Reader::from_text(log).collect::<Result<_, _>>()?;
//! assert_eq!(graphs[0].ops().collect::<Vec<_>>(), ["aten.abs.default"]);
//! # Ok::<(), qfuse_logs::Error>(())
//! ```

mod brackets;
mod builder;
mod context;
mod error;
mod files;
mod formats;
mod graph;
mod merge;
mod python;
mod reader;
mod scan;
mod size;
mod text;

pub use error::{Error, Limit};
pub use graph::{Call, Graph, Input, Kind, Scalar, Size, SizeOp, Source, Type, TypeKind, Value};
pub use reader::{Reader, torchscript_exports};
