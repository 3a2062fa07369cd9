//! Python's objects, from arguments.

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PySlice, PyTuple};
use qfuse_aten::Number;
use qfuse_calls::{Arg, Call, Device, Element, Foreign, Group, Id, Op};

use super::Target;
use crate::tensors::{Few, Torch};

/// Gives the object that stands for a node.
pub type Values<'a, 'py> = &'a dyn Fn(Id) -> PyResult<Bound<'py, PyAny>>;

fn held<T: 'static>(foreign: &Foreign) -> PyResult<&T> {
    foreign.downcast_ref().ok_or_else(|| PyTypeError::new_err("a graph holds an unknown object"))
}

pub fn object<'py>(py: Python<'py>, foreign: &Foreign) -> PyResult<Bound<'py, PyAny>> {
    Ok(held::<Py<PyAny>>(foreign)?.bind(py).clone())
}

pub fn target(op: &Op) -> PyResult<&Target> {
    held(&op.target)
}

pub fn number(py: Python<'_>, number: Number) -> PyResult<Bound<'_, PyAny>> {
    match number {
        Number::Bool(value) => value.into_bound_py_any(py),
        Number::Int(value) => value.into_bound_py_any(py),
        Number::Float(value) => value.into_bound_py_any(py),
    }
}

pub fn dtype(py: Python<'_>, element: Element) -> PyResult<Bound<'_, PyAny>> {
    let torch = Torch::get(py)?;
    match element.dtype.and_then(|dtype| torch.dtype_object(dtype)) {
        Some(known) => Ok(known.bind(py).clone()),
        None => py.import("torch")?.getattr(element.name),
    }
}

pub fn device(py: Python<'_>, device: Device) -> PyResult<Bound<'_, PyAny>> {
    py.import("torch")?.call_method1("device", (device.to_string(),))
}

pub fn arg<'py>(
    py: Python<'py>,
    arg: &Arg,
    values: Values<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    match arg {
        Arg::None => Ok(py.None().into_bound(py)),
        Arg::Number(value) => number(py, *value),
        Arg::Element(element) => dtype(py, *element),
        Arg::Device(place) => device(py, *place),
        Arg::Node(id) => values(*id),
        Arg::Object(foreign, _) => object(py, foreign),
        Arg::Group(group, items) => {
            let items = tuple(py, items, values)?;
            match group {
                Group::Tuple => Ok(items.into_any()),
                Group::List => Ok(PyList::new(py, items)?.into_any()),
                Group::Slice => py.get_type::<PySlice>().call1(items),
                Group::Dict(keys) => {
                    let entries = PyDict::new(py);
                    for (key, item) in object(py, keys)?.try_iter()?.zip(items) {
                        entries.set_item(key?, item)?;
                    }
                    Ok(entries.into_any())
                }
            }
        }
    }
}

fn tuple<'py>(
    py: Python<'py>,
    items: &[Arg],
    values: Values<'_, 'py>,
) -> PyResult<Bound<'py, PyTuple>> {
    PyTuple::new(py, items.iter().map(|item| arg(py, item, values)).collect::<PyResult<Few<_>>>()?)
}

/// A call's positional arguments and its keywords.
pub fn arguments<'py>(
    py: Python<'py>,
    call: &Call,
    values: Values<'_, 'py>,
) -> PyResult<(Bound<'py, PyTuple>, Bound<'py, PyDict>)> {
    let keywords = PyDict::new(py);
    for (name, value) in &call.kwargs {
        keywords.set_item(name, arg(py, value, values)?)?;
    }
    Ok((tuple(py, &call.args, values)?, keywords))
}
