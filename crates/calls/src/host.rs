//! The questions that only the running PyTorch can answer.

use std::any::Any;
use std::sync::Arc;

use qfuse_aten::{Declined, Described, Dialect, Question};

use crate::{Call, Device, Graph, Id, Op, Tensor};

/// An object of the host's, which this crate only hands back.
pub type Foreign = Arc<dyn Any + Send + Sync>;

/// Something went wrong in the host.
pub type HostError = Box<dyn std::error::Error + Send + Sync>;

/// Why some calls weren't lowered.
#[derive(Debug)]
pub enum Stop {
    /// PyTorch must run them, for this reason.
    Declined(String),
    /// The host raised an error.
    Host(HostError),
}

impl From<String> for Stop {
    fn from(reason: String) -> Stop {
        Stop::Declined(reason)
    }
}

impl From<Declined> for Stop {
    fn from(declined: Declined) -> Stop {
        Stop::Declined(declined.0)
    }
}

impl From<HostError> for Stop {
    fn from(error: HostError) -> Stop {
        Stop::Host(error)
    }
}

/// A tensor that the host has made, with its type.
pub struct Constant {
    /// The tensor.
    pub object: Foreign,
    /// Tells it from any other that exists.
    pub identity: usize,
    /// Its type.
    pub like: Tensor,
}

/// What eager gives for every value of a 16-bit float, by that value's bits.
pub struct Table {
    /// The answers.
    pub values: Constant,
    /// Whether eager gives other values where the inner stride isn't 1.
    pub dense_only: bool,
}

/// The running PyTorch.
pub trait Host {
    /// An op by its whole name, such as `aten.add.Tensor` or `operator.getitem`.
    fn op(&self, name: &str) -> Result<Arc<Op>, HostError>;

    /// How eager computes on a device.
    fn dialect(&self, device: Device) -> Result<Dialect, HostError>;

    /// The answers of a call that reads one tensor like `x`, unless an element's position matters.
    fn table(&self, call: &Call, x: &Tensor) -> Result<Option<Table>, HostError>;

    /// For each `f32` exponent, the least float with it whose rounded `log2` is one more.
    fn log2_steps(&self, rounding: &Op, device: Device) -> Result<Option<Constant>, HostError>;

    /// Whether a call gives exactly two to the power of the whole numbers in a tensor like `x`.
    fn gives_powers_of_two(&self, call: &Call, x: &Tensor) -> Result<bool, HostError>;

    /// The graph of a defined op, for a call whose sources are like this. It has an input for each.
    fn definition(
        &self,
        call: &Call,
        sources: &[(Id, Described)],
        device: Device,
    ) -> Result<Arc<Graph>, Stop>;

    /// The first way of a call that gives eager's bits in all of a question's trials. `sources` has
    /// the call's node for each of the question's.
    fn way(
        &self,
        question: &Question,
        call: &Call,
        sources: &[Id],
        dialect: &Dialect,
        device: Device,
    ) -> Result<usize, Stop>;
}
