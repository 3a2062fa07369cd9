//! Reads and allocates tensors through PyTorch's Python interface, so one binary serves every release.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};
use qfuse_ir::{DType, Layout};

const DTYPES: [(&str, DType); 16] = [
    ("float32", DType::F32),
    ("bfloat16", DType::BF16),
    ("float16", DType::F16),
    ("float64", DType::F64),
    ("bool", DType::Bool),
    ("uint8", DType::U8),
    ("int8", DType::I8),
    ("uint16", DType::U16),
    ("int16", DType::I16),
    ("int32", DType::I32),
    ("int64", DType::I64),
    ("float8_e4m3fn", DType::E4M3),
    ("float8_e5m2", DType::E5M2),
    ("float8_e4m3fnuz", DType::E4M3Fnuz),
    ("float8_e5m2fnuz", DType::E5M2Fnuz),
    ("float8_e8m0fnu", DType::E8M0),
];

/// The objects of PyTorch that a call needs.
pub struct Torch {
    dtypes: Vec<(Py<PyAny>, DType)>,
    /// The classes whose instances hold their own elements.
    plain: [Py<PyAny>; 2],
    empty_strided: Py<PyAny>,
    thread_count: Py<PyAny>,
    raw_stream: Option<Py<PyAny>>,
}

impl Torch {
    pub fn get(py: Python<'_>) -> PyResult<&Torch> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let torch = py.import("torch")?;
            Ok(Torch {
                dtypes: DTYPES
                    .iter()
                    .map(|&(name, dtype)| Ok((torch.getattr(name)?.unbind(), dtype)))
                    .collect::<PyResult<_>>()?,
                plain: [
                    torch.getattr("Tensor")?.unbind(),
                    torch.getattr("nn")?.getattr("Parameter")?.unbind(),
                ],
                empty_strided: torch.getattr("empty_strided")?.unbind(),
                thread_count: torch.getattr("get_num_threads")?.unbind(),
                raw_stream: torch
                    .getattr("_C")?
                    .getattr("_cuda_getCurrentRawStream")
                    .ok()
                    .map(Bound::unbind),
            })
        })
    }

    pub fn dtype(&self, object: &Bound<PyAny>) -> Option<DType> {
        self.dtypes.iter().find(|entry| object.is(&entry.0)).map(|entry| entry.1)
    }

    pub fn dtype_object(&self, dtype: DType) -> Option<&Py<PyAny>> {
        self.dtypes.iter().find(|entry| entry.1 == dtype).map(|entry| &entry.0)
    }

    pub fn is_plain_tensor(&self, object: &Bound<PyAny>) -> bool {
        self.plain.iter().any(|class| object.get_type().is(class))
    }

    pub fn thread_count(&self, py: Python) -> PyResult<usize> {
        self.thread_count.call0(py)?.extract(py)
    }

    pub fn current_stream(&self, py: Python, device: i32) -> PyResult<usize> {
        self.raw_stream.as_ref().map_or(Ok(0), |current| current.call1(py, (device,))?.extract(py))
    }
}

pub fn address(tensor: &Bound<PyAny>) -> PyResult<usize> {
    tensor.call_method0(intern!(tensor.py(), "data_ptr"))?.extract()
}

/// The arguments that allocate a tensor, made once.
pub struct Allocation {
    arguments: Py<PyTuple>,
    options: Py<PyDict>,
    pub bytes: usize,
}

impl Allocation {
    pub fn new(dtype: DType, layout: &Layout, device: &Bound<PyAny>) -> PyResult<Allocation> {
        let py = device.py();
        let options = PyDict::new(py);
        options.set_item(intern!(py, "dtype"), Torch::get(py)?.dtype_object(dtype))?;
        options.set_item(intern!(py, "device"), device)?;
        let arguments = PyTuple::new(
            py,
            [PyTuple::new(py, &layout.shape)?, PyTuple::new(py, &layout.strides)?],
        )?;
        Ok(Allocation {
            arguments: arguments.unbind(),
            options: options.unbind(),
            bytes: (layout.span() * dtype.size()) as usize,
        })
    }

    pub fn allocate<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Torch::get(py)?
            .empty_strided
            .bind(py)
            .call(self.arguments.bind(py), Some(self.options.bind(py)))
    }
}
