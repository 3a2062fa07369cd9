//! Puts the compiler's questions to `qfuse._runtime.host.Host`.

use std::cell::RefCell;
use std::sync::Arc;

use pyo3::exceptions::{PyKeyError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyList;
use qfuse_aten::{Described, Dialect, Question};
use qfuse_calls::{
    self as calls, Call, Constant, Device, Host, HostError, Id, Stop, Table, Tensor,
};
use qfuse_ir::Residence;

use super::{Graph, Op, read, write};
use crate::executor::Judge;
use crate::tensors::Torch;

/// The error that the host raised.
pub fn raised(error: HostError) -> PyErr {
    error.downcast().map_or_else(|other| PyRuntimeError::new_err(other.to_string()), |own| *own)
}

pub struct PyTorch<'py> {
    host: Bound<'py, PyAny>,
    dialects: RefCell<Vec<(Device, Dialect)>>,
}

impl<'py> PyTorch<'py> {
    pub fn new(host: Bound<'py, PyAny>) -> Self {
        PyTorch { host, dialects: RefCell::default() }
    }

    /// A value as the host describes it. `position` is a tensor's among a call's sources.
    pub fn described(
        &self,
        value: &Described,
        device: Device,
        position: Option<usize>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = self.host.py();
        match value {
            Described::Tensor(x) => {
                let device = if x.residence == Residence::Host { Device::Cpu } else { device };
                let (dtype, device) =
                    (Torch::get(py)?.dtype_object(x.dtype), write::device(py, device)?);
                let parts = (position, dtype, device, &x.layout.shape, &x.layout.strides);
                self.host.call_method1("operand", parts)
            }
            Described::Number(number) => write::number(py, *number),
            Described::List(items) => {
                let items = items.iter().map(|item| self.described(item, device, None));
                Ok(PyList::new(py, items.collect::<PyResult<Vec<_>>>()?)?.into_any())
            }
            Described::Other => Ok(py.None().into_bound(py)),
        }
    }

    /// The host gives its reason to decline a call as a `ValueError`.
    fn stop(&self, error: PyErr) -> Stop {
        match error.is_instance_of::<PyValueError>(self.host.py()) {
            true => Stop::Declined(error.value(self.host.py()).to_string()),
            false => Stop::Host(error.into()),
        }
    }

    fn ask_of_definition(
        &self,
        call: &Call,
        sources: &[(Id, Described)],
        device: Device,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = self.host.py();
        let value = |id| match sources.iter().enumerate().find(|(_, source)| source.0 == id) {
            Some((_, (_, Described::Other))) => {
                Err(PyValueError::new_err("a parameter that changes between calls"))
            }
            Some((position, (_, value))) => self.described(value, device, Some(position)),
            None => Err(PyKeyError::new_err(id.to_string())),
        };
        let (args, kwargs) = write::arguments(py, call, &value)?;
        let op = &write::target(&call.op)?.traced;
        self.host.call_method1("definition", (op, args, kwargs, write::device(py, device)?))
    }

    /// Asks about a function of one tensor, whose place among the arguments has an ellipsis.
    fn ask_of_function(
        &self,
        question: &str,
        call: &Call,
        x: &Tensor,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = self.host.py();
        let (args, _) = write::arguments(py, call, &|_| Ok(py.Ellipsis().into_bound(py)))?;
        let (dtype, device) = (write::dtype(py, x.element)?, write::device(py, x.device)?);
        self.host.call_method1(question, (&write::target(&call.op)?.traced, args, dtype, device))
    }

    fn constant(&self, tensor: Bound<'py, PyAny>) -> PyResult<Constant> {
        let like = read::tensor(&self.host.call_method1("traced", (&tensor,))?)?;
        Ok(Constant { identity: tensor.as_ptr() as usize, object: Arc::new(tensor.unbind()), like })
    }
}

fn op(object: &Bound<PyAny>) -> PyResult<Arc<calls::Op>> {
    Ok(object.cast::<Op>()?.get().0.clone())
}

impl Host for PyTorch<'_> {
    fn op(&self, name: &str) -> Result<Arc<calls::Op>, HostError> {
        Ok(op(&self.host.call_method1("op", (name,))?)?)
    }

    fn dialect(&self, device: Device) -> Result<Dialect, HostError> {
        if let Some((_, known)) = self.dialects.borrow().iter().find(|entry| entry.0 == device) {
            return Ok(known.clone());
        }
        let answer =
            self.host.call_method1("dialect", (write::device(self.host.py(), device)?,))?;
        let dialect =
            answer.cast::<crate::dialect::Dialect>().map_err(PyErr::from)?.get().0.clone();
        self.dialects.borrow_mut().push((device, dialect.clone()));
        Ok(dialect)
    }

    fn table(&self, call: &Call, x: &Tensor) -> Result<Option<Table>, HostError> {
        let answer: Option<(Bound<PyAny>, bool)> =
            self.ask_of_function("table", call, x)?.extract()?;
        let Some((values, dense_only)) = answer else { return Ok(None) };
        Ok(Some(Table { values: self.constant(values)?, dense_only }))
    }

    fn log2_steps(
        &self,
        rounding: &calls::Op,
        device: Device,
    ) -> Result<Option<Constant>, HostError> {
        let args = (&write::target(rounding)?.traced, write::device(self.host.py(), device)?);
        let steps = Some(self.host.call_method1("log2_steps", args)?).filter(|x| !x.is_none());
        Ok(steps.map(|steps| self.constant(steps)).transpose()?)
    }

    fn gives_powers_of_two(&self, call: &Call, x: &Tensor) -> Result<bool, HostError> {
        Ok(self.ask_of_function("gives_powers_of_two", call, x)?.is_truthy()?)
    }

    fn definition(
        &self,
        call: &Call,
        sources: &[(Id, Described)],
        device: Device,
    ) -> Result<Arc<calls::Graph>, Stop> {
        let answer = self.ask_of_definition(call, sources, device);
        answer
            .and_then(|graph| Ok(graph.cast::<Graph>()?.get().0.clone()))
            .map_err(|error| self.stop(error))
    }

    fn way(
        &self,
        question: &Question,
        call: &Call,
        sources: &[Id],
        dialect: &Dialect,
        device: Device,
    ) -> Result<usize, Stop> {
        let judge = Judge { host: &self.host, question, call, sources, dialect, device };
        judge.way().map_err(|error| self.stop(error))
    }
}
