//! Arguments and types, from Python's objects.

use std::sync::{Arc, Mutex, PoisonError};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PySlice, PyString, PyTuple};
use qfuse_aten::{self as aten, Number};
use qfuse_calls::{Arg, Device, Element, Group, Id, Tensor, Type};

use crate::tensors::Torch;

/// A Python number, unless it is some other object or too large.
pub fn number(object: &Bound<PyAny>) -> Option<Number> {
    if let Ok(value) = object.cast::<PyBool>() {
        Some(Number::Bool(value.is_true()))
    } else if object.is_instance_of::<PyInt>() {
        object.extract().ok().map(Number::Int)
    } else {
        object.cast::<PyFloat>().ok().map(|value| Number::Float(value.value()))
    }
}

/// `id_of` knows the objects that stand for nodes.
pub fn arg(object: &Bound<PyAny>, id_of: &dyn Fn(&Bound<PyAny>) -> Option<Id>) -> PyResult<Arg> {
    let group = |group, items: &Bound<PyAny>| {
        let items = items.try_iter()?.map(|item| arg(&item?, id_of));
        Ok(Arg::Group(group, items.collect::<PyResult<_>>()?))
    };
    let kept = |lowered| Ok(Arg::Object(Arc::new(object.clone().unbind()), lowered));
    if let Some(id) = id_of(object) {
        Ok(Arg::Node(id))
    } else if object.is_none() {
        Ok(Arg::None)
    } else if let Some(number) = number(object) {
        Ok(Arg::Number(number))
    } else if object.is_instance_of::<PyList>() {
        group(Group::List, object)
    } else if object.is_instance_of::<PyTuple>() {
        group(Group::Tuple, object)
    } else if let Ok(entries) = object.cast::<PyDict>() {
        group(Group::Dict(Arc::new(entries.keys().into_any().unbind())), &entries.values())
    } else if object.is_instance_of::<PySlice>() {
        group(Group::Slice, &object.call_method0("__reduce__")?.get_item(1)?)
    } else if let Ok(text) = object.cast::<PyString>() {
        kept(Ok(aten::Arg::Text(text.to_string())))
    } else {
        let kind = object.get_type().fully_qualified_name()?;
        match kind.to_str()? {
            "torch.dtype" => element(object).map(Arg::Element),
            "torch.memory_format" => kept(Ok(aten::Arg::Text(short_name(object)?))),
            // A lowering needs only to tell one from another.
            "torch._C.Generator" => {
                kept(Ok(aten::Arg::Number(Number::Int(object.as_ptr() as i64))))
            }
            other => kept(Err(format!("of the class {other}"))),
        }
    }
}

fn short_name(object: &Bound<PyAny>) -> PyResult<String> {
    Ok(object.str()?.to_str()?.trim_start_matches("torch.").into())
}

/// There are only a few names of dtypes and of kinds of devices, so each is kept for good.
fn lasting(name: String) -> &'static str {
    static NAMES: Mutex<Vec<&str>> = Mutex::new(Vec::new());
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    names.iter().copied().find(|known| *known == name).unwrap_or_else(|| {
        let name = &*name.leak();
        names.push(name);
        name
    })
}

pub fn element(dtype: &Bound<PyAny>) -> PyResult<Element> {
    let py = dtype.py();
    let is = |name| dtype.getattr(name)?.is_truthy();
    Ok(Element {
        name: lasting(short_name(dtype)?),
        dtype: Torch::get(py)?.dtype(dtype),
        size: dtype.getattr(intern!(py, "itemsize"))?.extract()?,
        is_whole: !is(intern!(py, "is_floating_point"))? && !is(intern!(py, "is_complex"))?,
    })
}

pub fn device(device: &Bound<PyAny>) -> PyResult<Device> {
    let py = device.py();
    let kind: String = device.getattr(intern!(py, "type"))?.extract()?;
    Ok(match kind.as_str() {
        "cpu" => Device::Cpu,
        "cuda" if py.import("torch.version")?.getattr("hip")?.is_none() => {
            Device::Cuda(device.getattr(intern!(py, "index"))?.extract::<Option<_>>()?.unwrap_or(0))
        }
        _ => Device::Other(lasting(kind)),
    })
}

/// A tensor is a tuple of its dtype, device, sizes and strides.
pub fn tensor(traced: &Bound<PyAny>) -> PyResult<Tensor> {
    let (dtype, place, shape, strides): (Bound<PyAny>, Bound<PyAny>, _, _) = traced.extract()?;
    Ok(Tensor { element: element(&dtype)?, device: device(&place)?, shape, strides })
}

/// A type is a tensor, a list of them, a number, or anything else.
pub fn ty(object: &Bound<PyAny>) -> PyResult<Type> {
    Ok(if let Ok(tensors) = object.cast::<PyList>() {
        Type::Tensors(tensors.iter().map(|item| tensor(&item)).collect::<PyResult<_>>()?)
    } else if object.is_instance_of::<PyTuple>() {
        Type::Tensor(tensor(object)?)
    } else {
        number(object).map_or(Type::Other, Type::Number)
    })
}
