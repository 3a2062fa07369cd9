//! ATen calls and their operands, free of PyTorch's objects.

use qfuse_ir::{DType, Layout, Residence};

/// A Python number.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Number {
    Bool(bool),
    Int(i64),
    Float(f64),
}

/// An argument of a call.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Arg {
    None,
    Number(Number),
    /// A string, or the name of a memory format.
    Text(String),
    DType(DType),
    /// An operand of the region, or past those the result of an earlier call, by position.
    Value(usize),
    List(Vec<Arg>),
}

/// A call of an op.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    /// The op without its overload, such as `aten.add`.
    pub op: String,
    /// The arguments by their names in the op's schema, defaults included.
    pub args: Vec<(String, Arg)>,
    /// The answer to its [`Question`](crate::Question), if it raises one.
    pub way: usize,
}

/// What lowering needs to know of a tensor.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct TensorType {
    pub dtype: DType,
    pub layout: Layout,
    pub residence: Residence,
    /// The elements from a multiple of [`TensorType::LINE`] bytes to its first. On a GPU, the order
    /// of a sum depends on it.
    pub skew: i64,
}

impl TensorType {
    /// The bytes in the widest vector that eager loads.
    pub const LINE: usize = 32;
}

/// What a region is given.
#[derive(Clone, Debug, PartialEq)]
pub enum Operand {
    /// A tensor, which becomes an input of the graph.
    Tensor(TensorType),
    /// A number that the graph is specialised for.
    Number(Number),
    /// A Python float that changes between runs. It becomes an `F64` input in host memory.
    Float,
}

/// An operand or a result, as far as it is known before a run.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Described {
    Tensor(TensorType),
    Number(Number),
    List(Vec<Described>),
    /// Nothing, or a float that changes between runs.
    Other,
}

impl From<Operand> for Described {
    fn from(operand: Operand) -> Described {
        match operand {
            Operand::Tensor(tensor) => Described::Tensor(tensor),
            Operand::Number(number) => Described::Number(number),
            Operand::Float => Described::Other,
        }
    }
}
