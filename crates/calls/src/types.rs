//! What a node gave in the call that was traced.

use qfuse_aten::{Number, Operand, TensorType};
use qfuse_ir::{DType, Layout, Residence};

/// One of PyTorch's dtypes, of which qfuse computes with only some.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Element {
    /// Its name in the module `torch`.
    pub name: &'static str,
    /// qfuse's own, if it has one.
    pub dtype: Option<DType>,
    /// In bytes.
    pub size: i64,
    /// Whether it is an integer or a bool.
    pub is_whole: bool,
}

impl Element {
    pub(crate) const U8: Element =
        Element { name: "uint8", dtype: Some(DType::U8), size: 1, is_whole: true };
    /// PyTorch's `float32`.
    pub const F32: Element =
        Element { name: "float32", dtype: Some(DType::F32), size: 4, is_whole: false };

    pub(crate) fn is_packed_fp4(self) -> bool {
        self.name == "float4_e2m1fn_x2"
    }

    /// Whether it is that of the keys for stateless random numbers.
    pub fn is_key(self) -> bool {
        self.name == "uint64"
    }

    pub(crate) fn is_narrow(self) -> bool {
        matches!(self.dtype, Some(DType::BF16 | DType::F16))
    }

    pub(crate) fn known(self) -> Result<DType, String> {
        self.dtype.ok_or_else(|| format!("qfuse lacks the dtype torch.{}", self.name))
    }
}

/// Where a tensor is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    /// In host memory.
    Cpu,
    /// On the NVIDIA GPU with this ordinal.
    Cuda(i32),
    /// On a device of this kind, which qfuse has no target for.
    Other(&'static str),
}

/// A tensor without its elements. A symbolic size has the value that it had when it was traced.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Tensor {
    pub element: Element,
    pub device: Device,
    pub shape: Vec<i64>,
    /// A sparse tensor has none.
    pub strides: Option<Vec<i64>>,
}

impl Tensor {
    pub(crate) fn elements(&self) -> i64 {
        self.shape.iter().fold(1, |count, &size| count.saturating_mul(size))
    }

    pub(crate) fn is_row_major(&self) -> bool {
        let layout =
            |strides: &Vec<i64>| Layout { shape: self.shape.clone(), strides: strides.clone() };
        self.strides.as_ref().is_some_and(|strides| layout(strides).is_contiguous())
    }

    /// Whether its storage has elements among its own that it doesn't reach.
    pub(crate) fn has_gaps(&self) -> bool {
        let dims = self.shape.iter().zip(self.strides.iter().flatten());
        let last: i64 = dims.map(|(size, stride)| (size - 1) * stride).sum();
        (1..=last).contains(&self.elements())
    }

    pub(crate) fn of(&self, element: Element) -> Tensor {
        Tensor { element, ..self.clone() }
    }
}

/// The type of a node's value.
#[derive(Clone, Debug, PartialEq)]
pub enum Type {
    /// One tensor.
    Tensor(Tensor),
    /// A tuple or a list, of which these are the tensors.
    Tensors(Vec<Tensor>),
    /// A number, with the value that it had.
    Number(Number),
    /// Nothing, or an object that qfuse can't compute with.
    Other,
}

impl Type {
    /// The value, if it is one tensor.
    pub fn tensor(&self) -> Option<&Tensor> {
        if let Type::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    /// The tensors in the value.
    pub fn tensors(&self) -> &[Tensor] {
        match self {
            Type::Tensor(tensor) => std::slice::from_ref(tensor),
            Type::Tensors(tensors) => tensors,
            Type::Number(_) | Type::Other => &[],
        }
    }

    /// What a region on this device is given for such a value. Keys are carried as `I64`, and only by
    /// the ops that take them.
    pub(crate) fn operand(&self, device: Device, takes_keys: bool) -> Result<Operand, String> {
        Ok(match self {
            Type::Number(Number::Float(_)) => Operand::Float,
            Type::Number(number) => Operand::Number(*number),
            Type::Tensor(tensor) => Operand::Tensor(TensorType {
                dtype: if takes_keys && tensor.element.is_key() {
                    DType::I64
                } else {
                    tensor.element.known()?
                },
                layout: Layout {
                    shape: tensor.shape.clone(),
                    strides: tensor.strides.clone().ok_or("a tensor isn't strided")?,
                },
                residence: match tensor.device != device && device != Device::Cpu {
                    true => Residence::Host,
                    false => Residence::Device { align: tensor.element.size },
                },
                skew: 0,
            }),
            _ => return Err("an operand is neither a tensor nor a number".into()),
        })
    }
}
