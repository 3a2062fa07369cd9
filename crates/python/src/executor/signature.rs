//! What a region's operands are like, in a form that is quick to build and to hash.

use pyo3::prelude::*;
use qfuse::Target;
use qfuse_aten::{Number, Operand, TensorType};
use qfuse_ir::{DType, Layout, Residence};
use smallvec::SmallVec;

use crate::graph::number;
use crate::tensors::{Few, Metadata, Torch};

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Fact {
    /// With its rank, and on a GPU the bytes from an aligned address to its own.
    Tensor(DType, Residence, usize, u8),
    /// A size or a stride of the tensor before it.
    Extent(i64),
    Int(i64),
    Bool(bool),
    Float,
}

pub fn skew(address: usize) -> u8 {
    (address % TensorType::LINE) as u8
}

enum Place {
    Address(usize),
    Float(f64),
}

/// The operands of one call.
#[derive(Default)]
pub struct Signature {
    pub facts: SmallVec<[Fact; 24]>,
    places: Few<Place>,
    pub bytes: usize,
}

impl Signature {
    /// Of the tensors and the floats. Those of the floats are good for as long as this stays put.
    pub fn addresses(&self) -> Few<usize> {
        let address = |place: &Place| match place {
            Place::Address(address) => *address,
            Place::Float(value) => std::ptr::from_ref(value) as usize,
        };
        self.places.iter().map(address).collect()
    }

    /// Adds an operand of a region on the device with this ordinal, or says why it can't be one.
    pub fn add(
        &mut self,
        operand: &Bound<PyAny>,
        torch: &Torch,
        target: Target,
        device: i32,
    ) -> Result<(), &'static str> {
        if !torch.is_plain_tensor(operand) {
            self.facts.push(match number(operand) {
                Some(Number::Bool(value)) => Fact::Bool(value),
                Some(Number::Int(value)) => Fact::Int(value),
                Some(Number::Float(value)) => {
                    self.places.push(Place::Float(value));
                    Fact::Float
                }
                None => return Err("an operand is neither a plain tensor nor a number"),
            });
            return Ok(());
        }
        let metadata = Metadata::read(operand)?;
        let key = metadata.dtype.is(&torch.key).then_some(DType::I64);
        let dtype = torch
            .dtype(&metadata.dtype)
            .or(key)
            .ok_or("an operand has a dtype that qfuse lacks")?;
        let (ordinal, rank) = (metadata.ordinal, metadata.shape().len());
        let residence = match target {
            _ if ordinal != device && (ordinal >= 0 || rank > 0) => {
                return Err("an operand is on another device");
            }
            _ if ordinal != device => Residence::Host,
            Target::Cpu(_) => Residence::Device { align: dtype.size() },
            _ => Residence::Device { align: metadata.align() },
        };
        self.facts.push(Fact::Tensor(
            dtype,
            residence,
            rank,
            if ordinal < 0 { 0 } else { skew(metadata.address) },
        ));
        self.facts.extend(metadata.extents.iter().map(|&extent| Fact::Extent(extent)));
        self.places.push(Place::Address(metadata.address));
        let bytes = metadata.shape().iter().fold(dtype.size(), |n, &size| n.saturating_mul(size));
        self.bytes = self.bytes.saturating_add(bytes as usize);
        Ok(())
    }

    pub fn operands(&self) -> Vec<Operand> {
        let mut facts = self.facts.iter();
        let mut operands = Vec::new();
        while let Some(fact) = facts.next() {
            operands.push(match *fact {
                Fact::Tensor(dtype, residence, rank, skew) => {
                    let mut extents = || {
                        facts
                            .by_ref()
                            .take(rank)
                            .map(|fact| if let Fact::Extent(n) = fact { *n } else { 0 })
                            .collect()
                    };
                    Operand::Tensor(TensorType {
                        dtype,
                        residence,
                        skew: i64::from(skew) / dtype.size(),
                        layout: Layout { shape: extents(), strides: extents() },
                    })
                }
                Fact::Int(value) | Fact::Extent(value) => Operand::Number(Number::Int(value)),
                Fact::Bool(value) => Operand::Number(Number::Bool(value)),
                Fact::Float => Operand::Float,
            });
        }
        operands
    }
}
