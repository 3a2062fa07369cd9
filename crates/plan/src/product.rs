//! A product with a small matrix, which kernels load from as though it were in memory.

use qfuse_ir::DType;

use crate::Buffer;

/// The row-major result of [`qfuse_ir::Kind::Product`]. A kernel computes the part that it loads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub struct Product {
    pub dtype: DType,
    /// The left factor is `rows` by `depth`, and the right one `depth` by `columns`.
    pub rows: i64,
    pub depth: i64,
    pub columns: i64,
    pub factors: [Factor; 2],
}

/// A matrix in memory, with no gaps within a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Factor {
    home: Home,
    /// The bytes before its first element.
    pub offset: i64,
    /// The bytes from one row to the next.
    pub step: i64,
}

/// Any [`Buffer`] but a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Home {
    Input(u32),
    Output(u32),
    Temp(u32),
}

impl Factor {
    /// `None` if the buffer is itself a product.
    pub fn new(buffer: Buffer, offset: i64, step: i64) -> Option<Factor> {
        let home = match buffer {
            Buffer::Input(position) => Home::Input(position as u32),
            Buffer::Output(position) => Home::Output(position as u32),
            Buffer::Temp(position) => Home::Temp(position as u32),
            Buffer::Product(_) => return None,
        };
        Some(Factor { home, offset, step })
    }

    /// The memory that it lies in.
    pub fn buffer(self) -> Buffer {
        match self.home {
            Home::Input(position) => Buffer::Input(position as usize),
            Home::Output(position) => Buffer::Output(position as usize),
            Home::Temp(position) => Buffer::Temp(position as usize),
        }
    }
}

impl Product {
    /// The bytes of one of its rows.
    pub fn row_bytes(&self) -> i64 {
        self.columns * self.dtype.size()
    }
}

impl Buffer {
    /// The memory that a load from it reads: its own, or that of a product's factors.
    pub fn memory(self) -> impl Iterator<Item = Buffer> {
        let (first, second) = match self {
            Buffer::Product(Product { factors: [left, right], .. }) => {
                (left.buffer(), Some(right.buffer()))
            }
            _ => (self, None),
        };
        [first].into_iter().chain(second)
    }
}
