//! One recording: the guards that say whether it holds, and the way to run it.

use std::hash::BuildHasher;
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};
use rustc_hash::FxBuildHasher;

use super::guards::{Failure, Guards};
use super::key::{Description, Key};
use super::race::Race;
use crate::executor::{Executor, Remembered};
use crate::tensors::{Few, Torch};

/// How the inputs and the results become what the function returns.
#[derive(FromPyObject)]
enum Finish {
    One(usize),
    Tuple(Vec<usize>),
    Call(Py<PyAny>),
}

/// What it takes to call the executor with no Python, for a recording that is only kernels.
struct Kernels {
    executor: Py<Executor>,
    remembered: Remembered,
    /// The position of each of its inputs among the tensors.
    operands: Vec<usize>,
    finish: Finish,
}

/// A recording of a call.
#[pyclass(frozen, module = "qfuse._native")]
pub struct Trace {
    /// The description of the arguments, and after them of the tensors in `slots`.
    words: Vec<u64>,
    guards: Py<Guards>,
    /// The registers of the other tensors that its ops read, and of the objects that it returns or
    /// writes to. The arguments' tensors and these, in this order, are its *inputs*.
    slots: Vec<usize>,
    objects: Vec<usize>,
    replay: Py<PyAny>,
    kernels: Option<Kernels>,
    pub race: Race,
}

#[pymethods]
impl Trace {
    /// Each of `slots` has the tensor that its register held. Those and the key's must be as they
    /// were before the call. `replay` takes a list of the inputs, and may give `NotImplemented`.
    /// `eager_seconds` is a time that eager won't beat.
    #[new]
    fn new(
        key: &Key,
        guards: Py<Guards>,
        slots: Vec<(usize, Bound<PyAny>)>,
        objects: Vec<usize>,
        replay: Bound<PyAny>,
        kernels: Option<(Py<Executor>, Vec<usize>, Finish)>,
        eager_seconds: f64,
    ) -> PyResult<Trace> {
        let py = replay.py();
        let mut description = Description::new(Torch::get(py)?);
        key.tensors.iter().try_for_each(|tensor| description.add_tensor(tensor.bind(py)))?;
        // The plan below is made for these tensors, and then run on any that match the key.
        if *description.words != key.tensor_words {
            return Err(PyValueError::new_err("it changes the layout of an argument"));
        }
        let arguments = description.words.len();
        slots.iter().try_for_each(|slot| description.add_tensor(&slot.1))?;
        let kernels = kernels
            .filter(|(_, operands, _)| operands.iter().all(|&n| n < description.tensors.len()))
            .map(|(executor, operands, finish)| {
                let remembered = executor.get().remembered();
                Kernels { executor, remembered, operands, finish }
            });
        Ok(Trace {
            words: [&key.words[..], &description.words[arguments..]].concat(),
            guards,
            slots: slots.iter().map(|slot| slot.0).collect(),
            objects,
            kernels,
            replay: replay.clone().unbind(),
            race: Race::new(Duration::try_from_secs_f64(eager_seconds).unwrap_or(Duration::MAX)),
        })
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.guards)?;
        if let Some(Kernels { executor, finish, .. }) = &self.kernels {
            visit.call(executor)?;
            if let Finish::Call(finish) = finish {
                visit.call(finish)?;
            }
        }
        visit.call(&self.replay)
    }
}

impl Trace {
    /// The objects among the inputs, if the guards hold. `call` is left with the slots' tensors added.
    pub fn admit<'py>(
        &self,
        py: Python<'py>,
        roots: [&Bound<'py, PyAny>; 2],
        call: &mut Description<'_, 'py>,
    ) -> PyResult<Result<Vec<Bound<'py, PyAny>>, Failure<'py>>> {
        let registers = match self.guards.get().run(py, roots.into_iter().cloned())? {
            Ok(registers) => registers,
            Err(failure) => return Ok(Err(failure)),
        };
        let (torch, mut is_described) = (Torch::get(py)?, true);
        for &slot in &self.slots {
            let found = registers.get(slot)?;
            is_described &= torch.is_plain_tensor(found) && call.add_tensor(found).is_ok();
        }
        if !is_described || *call.words != self.words {
            let label = intern!(py, "a tensor's layout").clone().into_any();
            return Ok(Err(Failure {
                label,
                digest: FxBuildHasher.hash_one(&call.words) as isize,
            }));
        }
        self.objects.iter().map(|&n| registers.get(n).cloned()).collect::<PyResult<_>>().map(Ok)
    }

    /// The result, unless a value that Python read has changed. `call` is as `admit` left it.
    pub fn serve<'py>(
        &self,
        py: Python<'py>,
        call: &Description<'_, 'py>,
        objects: Vec<Bound<'py, PyAny>>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let inputs = call.tensors.len() + objects.len();
        let input =
            |n: usize| call.tensors.get(n).unwrap_or_else(|| &objects[n - call.tensors.len()]);
        let made = match self.kernels.as_ref().filter(|_| *call.words == self.words) {
            Some(kernels @ Kernels { executor, remembered, operands, .. }) => {
                let tensors = operands.iter().map(|&n| call.tensors[n].clone());
                let addresses: Few<usize> = operands.iter().map(|&n| call.addresses[n]).collect();
                // SAFETY: the words are the same in each such call, and hold all that a signature does.
                unsafe {
                    Executor::run_remembered(executor.bind(py), tensors, &addresses, remembered)
                }?
                .map(|made| (kernels, made))
            }
            None => None,
        };
        // A run that fails has changed nothing. The replay finds out why.
        let Some((kernels, made)) = made else {
            let result = self.replay.bind(py).call1((PyList::new(py, (0..inputs).map(input))?,))?;
            return Ok(Some(result).filter(|result| !result.is(py.NotImplemented())));
        };
        let value = |n: usize| match n.checked_sub(inputs) {
            None => input(n),
            Some(result) => &made[result],
        };
        Ok(Some(match &kernels.finish {
            Finish::One(n) => value(*n).clone(),
            Finish::Tuple(items) => PyTuple::new(py, items.iter().map(|&n| value(n)))?.into_any(),
            Finish::Call(finish) => {
                let all = (0..inputs + made.len()).map(value);
                finish.bind(py).call1((PyList::new(py, all)?,))?
            }
        }))
    }
}
