//! Finds the way of lowering a call that gives the running eager's bits, by trying each on samples.

use std::sync::{LazyLock, Mutex, PoisonError};

use pyo3::exceptions::{PyKeyError, PyValueError};
use pyo3::prelude::*;
use qfuse_aten::{self as aten, Dialect, Operand, Question, Trial};
use qfuse_calls::{Call, Device, Id};
use qfuse_ir::Residence;
use rustc_hash::FxHashMap;

use super::compiled::Compiled;
use super::signature::Signature;
use crate::dialect;
use crate::faults::{Fault, compiling};
use crate::graph::write;
use crate::tensors::Torch;

/// Starts the reason why a trial couldn't be held this time.
pub const UNTRIED: &str = "it couldn't be checked against eager";
const KEPT_VERDICTS: usize = 4096;
const UNMATCHED: &str =
    "this PyTorch gives other bits on samples than any way that qfuse has to compute it";

/// Whether a way has passed a trial, by the text of all that decides it.
static VERDICTS: LazyLock<Mutex<FxHashMap<String, bool>>> = LazyLock::new(Mutex::default);

pub struct Judge<'a, 'py> {
    pub host: &'a Bound<'py, PyAny>,
    pub question: &'a Question,
    pub call: &'a Call,
    pub sources: &'a [Id],
    pub dialect: &'a Dialect,
    pub device: Device,
}

/// For each round of a trial, the operands and what eager gives for them.
type Rounds<'py> = Vec<(Vec<Bound<'py, PyAny>>, Bound<'py, PyAny>)>;

impl<'py> Judge<'_, 'py> {
    /// Raises `ValueError` with the reason if there is none.
    pub fn way(&self) -> PyResult<usize> {
        // A plan for another kind of device is only shown, and eager isn't there to ask.
        if (self.dialect.device == aten::Device::Cpu) != (self.device == Device::Cpu) {
            return Ok(0);
        }
        let target: String = self
            .host
            .call_method1("target", (write::device(self.host.py(), self.device)?,))?
            .extract()?;
        let verdicts = || VERDICTS.lock().unwrap_or_else(PoisonError::into_inner);
        let mut samples: Vec<_> = self.question.trials.iter().map(|_| None).collect();
        'ways: for way in 0..self.question.ways {
            let call = aten::Call { way, ..self.question.call.clone() };
            for (trial, samples) in self.question.trials.iter().zip(&mut samples) {
                let key = format!("{:?}", (&call, trial, self.dialect, self.device, &target));
                let known = verdicts().get(&key).copied();
                let passes = match known {
                    Some(passes) => passes,
                    None => {
                        let samples = if let Some(made) = samples {
                            made
                        } else {
                            samples.insert(self.samples(trial)?)
                        };
                        let passes = self.passes(&call, samples, &target)?;
                        let mut verdicts = verdicts();
                        if verdicts.len() >= KEPT_VERDICTS {
                            verdicts.clear();
                        }
                        verdicts.insert(key, passes);
                        passes
                    }
                };
                if !passes {
                    continue 'ways;
                }
            }
            return Ok(way);
        }
        Err(PyValueError::new_err(UNMATCHED))
    }

    /// The host's object for a trial, and its rounds.
    fn samples(&self, trial: &Trial) -> PyResult<(Bound<'py, PyAny>, Rounds<'py>)> {
        let py = self.host.py();
        let like = |operand: &Operand| match operand {
            Operand::Tensor(x) => {
                let device = write::device(
                    py,
                    if x.residence == Residence::Host { Device::Cpu } else { self.device },
                )?;
                let parts = (
                    Torch::get(py)?.dtype_object(x.dtype),
                    device,
                    &x.layout.shape,
                    &x.layout.strides,
                    x.skew,
                );
                Ok(parts.into_pyobject(py)?.into_any())
            }
            Operand::Number(number) => write::number(py, *number),
            Operand::Float => Ok(py.None().into_bound(py)),
        };
        let likes = trial.operands.iter().map(like).collect::<PyResult<Vec<_>>>()?;
        let object = self.host.call_method1(
            "trial",
            (write::device(py, self.device)?, &trial.cancelling, trial.draws),
        )?;
        let sets: Vec<Vec<Bound<PyAny>>> =
            object.call_method1("samples", (likes, trial.rounds))?.extract()?;
        let arguments = |operands: &Vec<Bound<'py, PyAny>>| {
            let operand = |id: Id| match self.sources.iter().position(|&source| source == id) {
                Some(position) => Ok(operands[position].clone()),
                None => Err(PyKeyError::new_err(id.to_string())),
            };
            write::arguments(py, self.call, &operand)
        };
        let calls = sets.iter().map(arguments).collect::<PyResult<Vec<_>>>()?;
        let op = &write::target(&self.call.op)?.traced;
        let expected: Vec<Bound<PyAny>> = object.call_method1("eager", (op, calls))?.extract()?;
        Ok((object, sets.into_iter().zip(expected).collect()))
    }

    fn passes(
        &self,
        call: &aten::Call,
        (object, rounds): &(Bound<'py, PyAny>, Rounds<'py>),
        target: &str,
    ) -> PyResult<bool> {
        let (py, target) = (self.host.py(), dialect::target(target)?);
        let (torch, device) = (Torch::get(py)?, write::device(py, self.device)?);
        let ordinal = if let Device::Cuda(ordinal) = self.device { ordinal } else { -1 };
        let signature = |operands: &[Bound<PyAny>]| {
            let mut signature = Signature::default();
            operands
                .iter()
                .try_for_each(|x| signature.add(x, torch, target, ordinal))
                .map_err(Fault::new_err)?;
            PyResult::Ok(signature)
        };
        let first = signature(&rounds[0].0)?;
        let (operands, dialect) = (first.operands(), self.dialect);
        let region = aten::Region { calls: vec![call.clone()], results: vec![operands.len()] };
        let compile = || {
            let lowered = region.lower(&operands, dialect).ok()?;
            Some((qfuse::compile(&lowered.graph, target), lowered))
        };
        let compiled = match py.detach(|| compiling(compile)).map_err(Fault::new_err)? {
            Some((Ok(program), lowered)) => {
                Compiled::new(lowered, program, &device, |_| object.call_method0("rewound"))?
            }
            // It needs a library that the process or the target lacks.
            None | Some((Err(qfuse::Error::Function(_)), _)) => return Ok(false),
            Some((Err(cause), _)) => return Err(Fault::new_err(cause.to_string())),
        };
        let mut pairs = Vec::new();
        for (operands, expected) in rounds {
            let own = signature(operands)?;
            if own.facts != first.facts {
                return Err(Fault::new_err(
                    "a fault in the compiler: a trial's samples aren't alike",
                ));
            }
            let place = (ordinal, torch.thread_count(py)?);
            let operand = |n: usize| Ok(operands[n].clone());
            // SAFETY: the operands are live, and have the signature that it was compiled for. It writes none.
            let results =
                unsafe { compiled.run(py, (&operand, &own.addresses()), place, own.bytes) }?;
            pairs.push((results.into_vec(), expected));
        }
        object.call_method1("agrees", (pairs,))?.is_truthy()
    }
}
