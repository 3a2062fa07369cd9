//! One recording: the guards that say whether it holds, and the way to run it.

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use super::key::{Description, Key};
use crate::region::{BoundRegion, Region};
use crate::tensors::Torch;

#[derive(Clone, Copy)]
enum Access {
    Item,
    Attribute,
    Length,
    Members,
    Keys,
    Itself,
}

/// Where a piece of Python state is. The holder is itself under an earlier guard.
struct Place {
    access: Access,
    holder: Py<PyAny>,
    key: Py<PyAny>,
}

/// An access by its name, a holder, a key, and what was there.
type PlaceSpec = (String, Py<PyAny>, Py<PyAny>, Py<PyAny>);

impl Place {
    fn new((access, holder, key, value): PlaceSpec) -> PyResult<(Place, Py<PyAny>)> {
        let access = match access.as_str() {
            "item" => Access::Item,
            "attribute" => Access::Attribute,
            "length" => Access::Length,
            "members" => Access::Members,
            "keys" => Access::Keys,
            "itself" => Access::Itself,
            _ => return Err(PyValueError::new_err(format!("unknown access `{access}`"))),
        };
        Ok((Place { access, holder, key }, value))
    }

    /// What is there now. `NotImplemented` stands for nothing.
    fn read<'py>(&self, py: Python<'py>) -> Bound<'py, PyAny> {
        let (holder, key) = (self.holder.bind(py), self.key.bind(py));
        let found = match (self.access, holder.cast::<PyDict>(), key.cast::<PyString>()) {
            (Access::Item, Ok(entries), _) => entries.get_item(key).ok().flatten(),
            (Access::Item, ..) => holder.get_item(key).ok(),
            (Access::Attribute, _, Ok(name)) => holder.getattr(name).ok(),
            (Access::Length, ..) => holder.len().ok().map(|n| PyInt::new(py, n).into_any()),
            _ => Some(holder.clone()),
        };
        found.unwrap_or_else(|| py.NotImplemented().into_bound(py))
    }

    /// The class of tensors is expected where any tensor will do.
    fn holds(&self, torch: &Torch, expected: &Bound<PyAny>) -> bool {
        let found = self.read(expected.py());
        if let (Access::Keys, Ok(keys)) = (self.access, expected.cast::<PyTuple>()) {
            let alike = |(a, b): (PyResult<Bound<PyAny>>, Bound<PyAny>)| {
                a.is_ok_and(|a| a.is(&b) || a.eq(&b).unwrap_or(false))
            };
            return found.len().is_ok_and(|length| length == keys.len())
                && found.try_iter().is_ok_and(|now| now.zip(keys).all(alike));
        }
        if found.is(expected) {
            return true;
        }
        if let (Ok(a), Ok(b)) = (found.cast_exact::<PyFloat>(), expected.cast_exact::<PyFloat>()) {
            return a.value().to_bits() == b.value().to_bits();
        }
        let by_value =
            found.is_exact_instance_of::<PyInt>() || found.is_exact_instance_of::<PyString>();
        if matches!(self.access, Access::Members)
            || (by_value && found.get_type_ptr() == expected.get_type_ptr())
        {
            return found.eq(expected).unwrap_or(false);
        }
        torch.is_tensor_class(expected) && torch.is_plain_tensor(&found)
    }
}

/// How the tensors and the results become what the function returns.
#[derive(FromPyObject)]
enum Finish {
    One(usize),
    Tuple(Vec<usize>),
    Call(Py<PyAny>),
}

/// A recording that is one region, and so needs no Python to run.
struct Direct {
    region: BoundRegion,
    /// The position of each operand among the tensors, and of each result among the region's.
    operands: Vec<usize>,
    results: Vec<usize>,
    finish: Finish,
}

/// The fields of a [`Direct`], with its region not yet bound.
type DirectSpec<'py> = (Bound<'py, Region>, Vec<usize>, Vec<usize>, Finish);

/// A recording of a call.
#[pyclass(frozen, module = "qfuse._native")]
pub struct Trace {
    /// The description of the arguments, and after them of the tensors in `slots`.
    words: Vec<u64>,
    guards: Vec<(Place, Py<PyAny>)>,
    slots: Vec<Place>,
    replay: Py<PyAny>,
    direct: Option<Direct>,
}

#[pymethods]
impl Trace {
    /// Each of `slots` holds a tensor that is read afresh. Those and the key's must be as they were
    /// before the call. `replay` takes the list of all of them, and may give `NotImplemented`.
    #[new]
    fn new(
        key: &Key,
        guards: Vec<PlaceSpec>,
        slots: Vec<PlaceSpec>,
        replay: Bound<PyAny>,
        direct: Option<DirectSpec>,
    ) -> PyResult<Trace> {
        let py = replay.py();
        let slots = slots.into_iter().map(Place::new).collect::<PyResult<Vec<_>>>()?;
        let mut description = Description::new(Torch::get(py)?, &replay);
        key.tensors.iter().try_for_each(|tensor| description.add_tensor(tensor.bind(py)))?;
        // The plan below is made for these tensors, and then run on any that match the key.
        if description.words != key.tensor_words {
            return Err(PyValueError::new_err("it changes the layout of an argument"));
        }
        slots.iter().try_for_each(|slot| description.add_tensor(slot.1.bind(py)))?;
        let state = &description.words[key.tensor_words.len()..];
        let direct = direct.map(|(region, operands, results, finish)| {
            let tensors = operands.iter().map(|&n| description.tensors.get(n).cloned());
            let Some(tensors) = tensors.collect::<Option<Vec<_>>>() else { return Ok(None) };
            let region = region.get().bind(py, &tensors)?;
            Ok::<_, PyErr>(region.map(|region| Direct { region, operands, results, finish }))
        });
        Ok(Trace {
            words: [&key.words, state].concat(),
            guards: guards.into_iter().map(Place::new).collect::<PyResult<_>>()?,
            slots: slots.into_iter().map(|slot| slot.0).collect(),
            direct: direct.transpose()?.flatten(),
            replay: replay.clone().unbind(),
        })
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        for place in self.guards.iter().map(|guard| &guard.0).chain(&self.slots) {
            visit.call(&place.holder)?;
            visit.call(&place.key)?;
        }
        self.guards.iter().try_for_each(|guard| visit.call(&guard.1))?;
        if let Some(Direct { finish: Finish::Call(finish), .. }) = &self.direct {
            visit.call(finish)?;
        }
        visit.call(&self.replay)
    }
}

/// What became of offering a call to a trace.
pub enum Served<'py> {
    With(Bound<'py, PyAny>),
    /// The key of the state that has changed, if that is known.
    Not(Option<Bound<'py, PyAny>>),
}

impl Trace {
    /// Serves the call if the trace holds for it. `call` is left with the slots' tensors added.
    pub fn serve<'py>(
        &self,
        py: Python<'py>,
        call: &mut Description<'_, 'py>,
        directly: bool,
    ) -> PyResult<Served<'py>> {
        let torch = Torch::get(py)?;
        let changed = |place: &Place| Ok(Served::Not(Some(place.key.bind(py).clone())));
        if let Some((place, _)) =
            self.guards.iter().find(|(place, expected)| !place.holds(torch, expected.bind(py)))
        {
            return changed(place);
        }
        for place in &self.slots {
            let (found, from) = (place.read(py), call.words.len());
            let is_described = torch.is_plain_tensor(&found) && call.add_tensor(&found).is_ok();
            if !is_described || self.words.get(from..call.words.len()) != Some(&call.words[from..])
            {
                return changed(place);
            }
        }
        if call.words != self.words {
            return Ok(Served::Not(None));
        }
        let run = self.direct.as_ref().filter(|_| directly).map(|direct| {
            let addresses: Vec<usize> =
                direct.operands.iter().map(|&n| call.addresses[n]).collect();
            // SAFETY: the words are those of the tensors that the region was bound to, and they
            // hold all that a region's signature does. `call` keeps the tensors alive.
            unsafe { direct.region.run(py, &addresses) }.map(|made| (direct, made))
        });
        let made = match run.transpose() {
            Err(error) if error.is_instance_of::<PyRuntimeError>(py) => None,
            other => other?,
        };
        // A run that fails has changed nothing. The replay fails again, with eager's own error.
        let Some((direct, made)) = made else {
            let result = self.replay.bind(py).call1((PyList::new(py, &call.tensors)?,))?;
            return Ok(if result.is(py.NotImplemented()) {
                Served::Not(None)
            } else {
                Served::With(result)
            });
        };
        let value = |n: usize| match n.checked_sub(call.tensors.len()) {
            None => &call.tensors[n],
            Some(result) => &made[direct.results[result]],
        };
        Ok(Served::With(match &direct.finish {
            Finish::One(n) => value(*n).clone(),
            Finish::Tuple(items) => PyTuple::new(py, items.iter().map(|&n| value(n)))?.into_any(),
            Finish::Call(finish) => {
                let all = (0..call.tensors.len() + direct.results.len()).map(value);
                finish.bind(py).call1((PyList::new(py, all)?,))?
            }
        }))
    }
}
