//! A region as a Python callable. It plans once for each signature of its operands.

use std::sync::{Arc, Mutex, PoisonError};

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use qfuse::Target;
use qfuse_aten::{Device, Number, Operand, TensorType};
use qfuse_ir::{DType, Layout, Residence};
use rustc_hash::FxHashMap;

use crate::arguments::{self, CallSpec, Dialect};
use crate::faults::{Fault, compiling};
use crate::plan::Compiled;
use crate::tensors::{Few, Metadata, Torch};

/// A region forgets its plans when it has this many. Their kernels stay compiled.
const KEPT_PLANS: usize = 256;
const FLUSHING: &str = "this thread flushes subnormals to zero (torch.set_flush_denormal)";

/// Eager's bits then depend on which of its threads an element falls to.
fn is_flushing(target: Target) -> bool {
    matches!(target, Target::Cpu(_)) && qfuse_cpu::flushes_subnormals()
}

/// What a region's operands are like, in a form that is quick to build and to hash.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Fact {
    Tensor(DType, Residence, usize),
    /// A size or a stride of the tensor before it.
    Extent(i64),
    Int(i64),
    Bool(bool),
    Float,
}

/// The operands of one call.
#[derive(Default)]
struct Signature {
    facts: Vec<Fact>,
    addresses: Vec<usize>,
    /// The floats, each with its position among the addresses.
    floats: Vec<(usize, f64)>,
    bytes: usize,
}

impl Signature {
    fn operands(&self) -> Vec<Operand> {
        let mut facts = self.facts.iter();
        let mut operands = Vec::new();
        while let Some(fact) = facts.next() {
            operands.push(match *fact {
                Fact::Tensor(dtype, residence, rank) => {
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

/// Why a region isn't compiled for some operands.
#[derive(Clone)]
struct Refusal {
    reason: String,
    /// Whether qfuse or the machine is at fault, and not the program.
    fault: bool,
}

fn refusal(reason: impl ToString, fault: bool) -> Refusal {
    Refusal { reason: reason.to_string(), fault }
}

type Outcome = Arc<Result<Compiled, Refusal>>;

/// What a region does for one signature.
#[pyclass(frozen, module = "qfuse._native")]
pub struct Plan(Outcome);

#[pymethods]
impl Plan {
    /// Why PyTorch must run the region, if it must.
    #[getter]
    fn reason(&self) -> Option<String> {
        self.0.as_ref().as_ref().err().map(|refusal| refusal.reason.clone())
    }

    /// Whether that is a fault of qfuse or the machine.
    #[getter]
    fn fault(&self) -> bool {
        self.0.as_ref().as_ref().is_err_and(|refusal| refusal.fault)
    }

    /// For each kernel: the positions of its calls, the bytes read and written, and its code.
    fn kernels(&self) -> Vec<(Vec<u32>, i64, i64, String)> {
        let reports = self.0.iter().flat_map(|compiled| compiled.program.kernels());
        reports
            .map(|kernel| {
                (
                    kernel.origins.iter().map(|origin| origin.0).collect(),
                    kernel.bytes_read,
                    kernel.bytes_written,
                    kernel.code,
                )
            })
            .collect()
    }
}

/// A region that is compiled for one signature.
pub struct BoundRegion {
    outcome: Outcome,
    ordinal: i32,
    bytes: usize,
}

impl BoundRegion {
    /// # Safety
    /// The addresses are those of live tensors with the signature that the region was bound to.
    pub unsafe fn run<'py>(
        &self,
        py: Python<'py>,
        addresses: &[usize],
    ) -> PyResult<Few<Bound<'py, PyAny>>> {
        match &*self.outcome {
            Ok(compiled) if is_flushing(compiled.program.target()) => {
                Err(PyRuntimeError::new_err(FLUSHING))
            }
            // SAFETY: the caller vouches for the tensors.
            Ok(compiled) => unsafe { compiled.run(py, addresses, self.ordinal, self.bytes) },
            Err(refusal) => Err(PyRuntimeError::new_err(refusal.reason.clone())),
        }
    }
}

/// Calls that run fused.
#[pyclass(frozen, module = "qfuse._native")]
pub struct Region {
    region: qfuse_aten::Region,
    dialect: qfuse_aten::Dialect,
    target: Target,
    device: Py<PyAny>,
    /// What `Tensor.get_device` gives there: a GPU's ordinal, or -1.
    ordinal: i32,
    plans: Mutex<FxHashMap<Vec<Fact>, Outcome>>,
}

#[pymethods]
impl Region {
    #[new]
    fn new(
        calls: Vec<CallSpec>,
        results: Vec<usize>,
        dialect: &Dialect,
        target: &str,
        device: Bound<PyAny>,
    ) -> PyResult<Region> {
        Ok(Region {
            region: qfuse_aten::Region {
                calls: calls.into_iter().map(arguments::call).collect::<PyResult<_>>()?,
                results,
            },
            dialect: dialect.0.clone(),
            target: arguments::target(target)?,
            ordinal: device.getattr("index")?.extract::<Option<i32>>()?.unwrap_or(-1),
            device: device.unbind(),
            plans: Mutex::default(),
        })
    }

    /// The results, or `None` if PyTorch must run the region for these operands.
    fn run<'py>(
        &self,
        operands: Vec<Bound<'py, PyAny>>,
        py: Python<'py>,
    ) -> PyResult<Option<Vec<Bound<'py, PyAny>>>> {
        let Ok(mut signature) = self.read(&operands)? else { return Ok(None) };
        let Ok(compiled) = &*self.outcome(py, &signature)? else { return Ok(None) };
        for (position, value) in &signature.floats {
            signature.addresses[*position] = std::ptr::from_ref(value) as usize;
        }
        // SAFETY: the plan was found by these operands' signature, and they live through the call.
        let made = unsafe { compiled.run(py, &signature.addresses, self.ordinal, signature.bytes) };
        Ok(Some(made?.into_vec()))
    }

    /// What `run` does for these operands.
    fn plan(&self, operands: Vec<Bound<PyAny>>, py: Python) -> PyResult<Plan> {
        Ok(Plan(match self.read(&operands)? {
            Ok(signature) => self.outcome(py, &signature)?,
            Err(reason) => Arc::new(Err(refusal(reason, false))),
        }))
    }
}

impl Region {
    fn read(&self, operands: &[Bound<PyAny>]) -> PyResult<Result<Signature, &'static str>> {
        if is_flushing(self.target) {
            return Ok(Err(FLUSHING));
        }
        let mut signature = Signature::default();
        for operand in operands {
            if Torch::get(operand.py())?.is_plain_tensor(operand) {
                if let Err(reason) = self.read_tensor(operand, &mut signature)? {
                    return Ok(Err(reason));
                }
                continue;
            }
            signature.facts.push(match arguments::number(operand) {
                Some(Number::Bool(value)) => Fact::Bool(value),
                Some(Number::Int(value)) => Fact::Int(value),
                Some(Number::Float(value)) => {
                    signature.floats.push((signature.addresses.len(), value));
                    signature.addresses.push(0);
                    Fact::Float
                }
                None => return Ok(Err("an operand is neither a plain tensor nor a number")),
            });
        }
        Ok(Ok(signature))
    }

    fn read_tensor(
        &self,
        tensor: &Bound<PyAny>,
        signature: &mut Signature,
    ) -> PyResult<Result<(), &'static str>> {
        let metadata = match Metadata::read(tensor) {
            Ok(metadata) => metadata,
            Err(reason) => return Ok(Err(reason)),
        };
        let Some(dtype) = Torch::get(tensor.py())?.dtype(&metadata.dtype) else {
            return Ok(Err("an operand has a dtype that qfuse lacks"));
        };
        let (ordinal, rank) = (metadata.ordinal, metadata.shape().len());
        let residence = match self.target {
            _ if ordinal != self.ordinal && (ordinal >= 0 || rank > 0) => {
                return Ok(Err("an operand is on another device"));
            }
            _ if ordinal != self.ordinal => Residence::Host,
            Target::Cpu(_) => Residence::Device { align: dtype.size() },
            _ => Residence::Device { align: metadata.align() },
        };
        signature.facts.push(Fact::Tensor(dtype, residence, rank));
        signature.facts.extend(metadata.extents.iter().map(|&extent| Fact::Extent(extent)));
        signature.addresses.push(metadata.address);
        let bytes = metadata.shape().iter().fold(dtype.size(), |n, &size| n.saturating_mul(size));
        signature.bytes = signature.bytes.saturating_add(bytes as usize);
        Ok(Ok(()))
    }

    /// The region as it is compiled for these tensors, unless PyTorch must run it.
    pub fn bind(&self, py: Python, tensors: &[Bound<PyAny>]) -> PyResult<Option<BoundRegion>> {
        let Ok(signature) = self.read(tensors)? else { return Ok(None) };
        let outcome = self.outcome(py, &signature)?;
        let bound = BoundRegion { outcome, ordinal: self.ordinal, bytes: signature.bytes };
        Ok(Some(bound).filter(|bound| bound.outcome.is_ok() && signature.floats.is_empty()))
    }

    fn outcome(&self, py: Python, signature: &Signature) -> PyResult<Outcome> {
        let plans = || self.plans.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = plans().get(&signature.facts) {
            return Ok(known.clone());
        }
        let (region, dialect, target) = (&self.region, &self.dialect, self.target);
        let compiled = py.detach(|| {
            compiling(|| {
                let lowered = region
                    .lower(&signature.operands(), dialect)
                    .map_err(|reason| refusal(reason, false))?;
                crate::faults::panic_if_planted();
                let program =
                    qfuse::compile(&lowered.graph, target).map_err(|cause| refusal(cause, true))?;
                Ok((lowered, program))
            })
            .unwrap_or_else(|message| Err(refusal(message, true)))
        });
        let outcome = Arc::new(match compiled {
            Ok((lowered, program)) => Ok(Compiled::new(lowered, program, self.device.bind(py))?),
            Err(refusal) => Err(refusal),
        });
        let mut plans = plans();
        if plans.len() >= KEPT_PLANS {
            plans.clear();
        }
        plans.insert(signature.facts.clone(), outcome.clone());
        Ok(outcome)
    }
}

/// Why some calls can't be lowered, if they can't. A tensor is given as its dtype, shape, strides and
/// whether it is on the host beside a GPU.
#[pyfunction]
pub fn why_declined(
    calls: Vec<CallSpec>,
    operands: Vec<Bound<PyAny>>,
    dialect: &Dialect,
) -> PyResult<Option<String>> {
    let operand = |object: &Bound<PyAny>| match arguments::number(object) {
        Some(Number::Float(_)) => Ok(Operand::Float),
        Some(number) => Ok(Operand::Number(number)),
        None => {
            let (dtype, shape, strides, on_host): (Bound<PyAny>, _, _, bool) = object.extract()?;
            let unknown = || PyValueError::new_err(format!("qfuse lacks the dtype {dtype}"));
            let dtype = Torch::get(object.py())?.dtype(&dtype).ok_or_else(unknown)?;
            let residence = if on_host && dialect.0.device == Device::Cuda {
                Residence::Host
            } else {
                Residence::Device { align: dtype.size() }
            };
            Ok::<_, PyErr>(Operand::Tensor(TensorType {
                dtype,
                residence,
                layout: Layout { shape, strides },
            }))
        }
    };
    let operands = operands.iter().map(operand).collect::<PyResult<Vec<_>>>()?;
    let region = qfuse_aten::Region {
        calls: calls.into_iter().map(arguments::call).collect::<PyResult<_>>()?,
        results: Vec::new(),
    };
    let lowered = compiling(|| region.lower(&operands, &dialect.0)).map_err(Fault::new_err)?;
    Ok(lowered.err().map(|reason| reason.to_string()))
}
