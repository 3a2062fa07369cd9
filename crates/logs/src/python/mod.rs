//! Reads the Python that PyTorch prints, with Ruff's parser, one statement at a time.

mod literal;
mod lower;
mod statements;
mod types;

pub use literal::{device, dotted, string};
pub use lower::Lowering;
pub use statements::{Statement, parse_expression, parse_line, statements};
pub use types::{abbreviated_dtype, annotation, dtype_name, is_symbol, size, size_of_text, sizes};
