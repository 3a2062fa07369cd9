//! The typed graph as a Python object. [`read`] makes its parts from Python's, and [`write`] the
//! reverse.

mod host;
mod read;
pub mod write;

use std::sync::Arc;

pub use host::{PyTorch, raised};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use qfuse_calls::{self as calls, Call, Id, Kind, Stop, Traits};
pub use read::number;
use rustc_hash::FxHashMap;

use crate::faults::{Fault, contained};

/// What an [`Op`] holds of Python's: what was traced, and what is called to run it.
pub struct Target {
    pub traced: Py<PyAny>,
    pub run: Py<PyAny>,
}

/// What is known of an op of PyTorch's, or of a plain function.
#[pyclass(frozen, module = "qfuse._native")]
pub struct Op(Arc<calls::Op>);

#[pymethods]
impl Op {
    #[new]
    #[pyo3(signature = (traced, run, name, overload, parameters, *, is_defined, is_higher_order, is_view, may_alias, mutates, has_effects, may_raise, draws, is_pointwise))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        traced: Py<PyAny>,
        run: Py<PyAny>,
        name: String,
        overload: String,
        parameters: Vec<(String, Bound<PyAny>)>,
        is_defined: bool,
        is_higher_order: bool,
        is_view: bool,
        may_alias: bool,
        mutates: bool,
        has_effects: bool,
        may_raise: bool,
        draws: bool,
        is_pointwise: bool,
    ) -> PyResult<Op> {
        let default =
            |(name, value): (String, Bound<PyAny>)| Ok((name, read::arg(&value, &|_| None)?));
        Ok(Op(Arc::new(calls::Op {
            name,
            overload,
            parameters: parameters.into_iter().map(default).collect::<PyResult<_>>()?,
            traits: Traits {
                is_defined,
                is_higher_order,
                is_view,
                may_alias,
                mutates,
                has_effects,
                may_raise,
                draws,
                is_pointwise,
            },
            target: Arc::new(Target { traced, run }),
        })))
    }
}

/// A graph of calls, each with the type of its result.
#[pyclass(frozen, module = "qfuse._native")]
pub struct Graph(pub Arc<calls::Graph>);

#[pymethods]
impl Graph {
    /// Each node comes as the object by which arguments name it, its type, and what it is:
    /// `("input",)`, `("constant", object, number)`, `("call", op, args, kwargs, must_run)` or
    /// `("output", results)`.
    #[new]
    fn new(nodes: Vec<(Bound<PyAny>, Bound<PyAny>, Bound<PyTuple>)>) -> PyResult<Graph> {
        let mut graph = calls::Graph::default();
        let mut ids: FxHashMap<usize, Id> = FxHashMap::default();
        for (name, ty, parts) in &nodes {
            let id_of = |object: &Bound<PyAny>| ids.get(&(object.as_ptr() as usize)).copied();
            let (part, arg) = (|n| parts.get_item(n), |x| read::arg(&x, &id_of));
            let kind = match part(0)?.extract::<String>()?.as_str() {
                "input" => Kind::Input,
                "constant" => Kind::Constant(Arc::new(part(1)?.unbind()), number(&part(2)?)),
                "output" => Kind::Output(arg(part(1)?)?),
                "call" => Kind::Call(Call {
                    op: part(1)?.cast::<Op>()?.get().0.clone(),
                    args: part(2)?.try_iter()?.map(|item| arg(item?)).collect::<PyResult<_>>()?,
                    kwargs: (part(3)?.cast::<PyDict>()?.iter())
                        .map(|(key, value)| Ok((key.extract()?, arg(value)?)))
                        .collect::<PyResult<_>>()?,
                    stand_in: None,
                    must_run: part(4)?.is_truthy()?,
                }),
                other => return Err(PyValueError::new_err(format!("unknown node `{other}`"))),
            };
            ids.insert(name.as_ptr() as usize, graph.push(kind, read::ty(ty)?));
        }
        Ok(Graph(Arc::new(graph)))
    }

    /// The positions of the calls that can't be fused as they stand.
    fn survey(&self, host: Bound<PyAny>) -> PyResult<Vec<usize>> {
        let reasons = contained(|| calls::survey(&self.0, &PyTorch::new(host)));
        Ok(reasons.map_err(Fault::new_err)?.map_err(raised)?.keys().map(|id| id.0).collect())
    }

    /// What the last node gives on a device, with each tensor as the host describes one. Raises
    /// `ValueError` with the reason if it can't be lowered.
    fn last_result<'py>(
        &self,
        device: Bound<'py, PyAny>,
        host: Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (last, host) = (Id(self.0.capacity().saturating_sub(1)), PyTorch::new(host));
        let device = read::device(&device)?;
        match contained(|| calls::result_of(&self.0, last, device, &host))
            .map_err(Fault::new_err)?
        {
            Ok(result) => host.described(&result, device, None),
            Err(Stop::Declined(reason)) => Err(PyValueError::new_err(reason)),
            Err(Stop::Host(error)) => Err(raised(error)),
        }
    }
}
