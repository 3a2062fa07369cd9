//! Reads and allocates tensors through PyTorch's Python interface, so one binary serves every release.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};
use qfuse_ir::{DType, Layout};
use smallvec::SmallVec;

/// A list that is made for each call, and is as a rule short enough to need no allocation.
pub type Few<T> = SmallVec<[T; 12]>;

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

/// In bytes. No machine has the memory for a larger one.
const LARGEST_STORAGE: usize = 1 << 46;

/// A way to a tensor's address. `data_ptr` is for writing, and so makes a copy-on-write tensor's copy.
enum Addressing {
    /// This method gives that of the first element.
    Method(Py<PyString>),
    /// This function gives that of the storage.
    OfStorage(Py<PyAny>),
}

/// The objects of PyTorch that a call needs. Each private one is optional, and has a public stand-in.
pub struct Torch {
    dtypes: Vec<(Py<PyAny>, DType)>,
    /// The classes whose instances hold their own elements.
    plain: [Py<PyAny>; 2],
    empty_strided: Py<PyAny>,
    /// The allocators that Inductor's code calls, for the CPU and the current GPU. They skip the
    /// argument parser and the dispatcher, which is most of the time of a small call.
    allocators: [Option<Py<PyAny>>; 2],
    current_device: Option<Py<PyAny>>,
    thread_count: Py<PyAny>,
    /// The dtype of keys, which kernels take as `int64`.
    pub key: Py<PyAny>,
    onednn: Py<PyAny>,
    is_deterministic: Py<PyAny>,
    increment_version: Py<PyAny>,
    raw_stream: Option<Py<PyAny>>,
    addressing: Addressing,
}

impl Torch {
    pub fn get(py: Python<'_>) -> PyResult<&Torch> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let torch = py.import("torch")?;
            let core = torch.getattr("_C")?;
            let allocator = |name| {
                let guards = core.getattr("_dynamo").and_then(|dynamo| dynamo.getattr("guards"));
                guards.and_then(|guards| guards.getattr(name)).ok().map(Bound::unbind)
            };
            let method = |name| Addressing::Method(PyString::intern(py, name).unbind());
            let addressing = match core.getattr("_data_address") {
                _ if torch.getattr("Tensor")?.hasattr("const_data_ptr")? => {
                    method("const_data_ptr")
                }
                Ok(function) => Addressing::OfStorage(function.unbind()),
                Err(_) => method("data_ptr"),
            };
            Ok(Torch {
                addressing,
                allocators: ["_empty_strided_cpu", "_empty_strided_cuda"].map(allocator),
                current_device: core.getattr("_cuda_getDevice").ok().map(Bound::unbind),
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
                key: torch.getattr("uint64")?.unbind(),
                onednn: py.import("torch.backends.mkldnn")?.into_any().unbind(),
                is_deterministic: torch.getattr("are_deterministic_algorithms_enabled")?.unbind(),
                increment_version: (core.getattr("_increment_version"))
                    .or_else(|_| py.import("torch.autograd.graph")?.getattr("increment_version"))?
                    .unbind(),
                raw_stream: core.getattr("_cuda_getCurrentRawStream").ok().map(Bound::unbind),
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
        self.plain.iter().any(|class| object.get_type_ptr().cast() == class.as_ptr())
    }

    pub fn is_tensor_class(&self, object: &Bound<PyAny>) -> bool {
        object.is(&self.plain[0])
    }

    /// The quick allocator for the device with this ordinal, if there is one.
    pub fn allocator(&self, py: Python, ordinal: i32) -> PyResult<Option<&Py<PyAny>>> {
        let is_current = match &self.current_device {
            Some(current) if ordinal >= 0 => current.call0(py)?.extract::<i32>(py)? == ordinal,
            _ => ordinal < 0,
        };
        Ok(self.allocators[usize::from(ordinal >= 0)].as_ref().filter(|_| is_current))
    }

    pub fn thread_count(&self, py: Python) -> PyResult<usize> {
        self.thread_count.call0(py)?.extract(py)
    }

    pub fn uses_onednn(&self, py: Python) -> PyResult<bool> {
        let onednn = self.onednn.bind(py);
        Ok(onednn.getattr("enabled")?.is_truthy()?
            && onednn.call_method0("is_available")?.is_truthy()?)
    }

    pub fn is_deterministic(&self, py: Python) -> PyResult<bool> {
        self.is_deterministic.call0(py)?.is_truthy(py)
    }

    pub fn blas_settings(&self, py: Python) -> PyResult<isize> {
        let core = py.import("torch._C")?;
        let ask = |name| core.call_method0(name)?.hash();
        Ok(2 * ask("_get_blas_preferred_backend")? + ask("_get_cublas_allow_fp16_accumulation")?)
    }

    pub fn is_capturing(&self, py: Python) -> PyResult<bool> {
        py.import("torch.cuda")?
            .call_method0(intern!(py, "is_current_stream_capturing"))?
            .is_truthy()
    }

    /// Counts a write to each of these, as often as it is listed.
    pub fn count_writes(&self, tensors: Bound<PyList>) -> PyResult<()> {
        self.increment_version.call1(tensors.py(), (tensors,)).map(drop)
    }

    pub fn current_stream(&self, py: Python, device: i32) -> PyResult<usize> {
        if let Some(current) = &self.raw_stream {
            return current.call1(py, (device,))?.extract(py);
        }
        let stream = py.import("torch.cuda")?.call_method1("current_stream", (device,))?;
        stream.getattr("cuda_stream")?.extract()
    }

    /// The address of the first element, for reading.
    pub fn address_to_read(&self, tensor: &Bound<PyAny>) -> PyResult<usize> {
        let py = tensor.py();
        match &self.addressing {
            Addressing::Method(name) => pointer(&tensor.call_method0(name.bind(py))?),
            Addressing::OfStorage(start) => {
                Ok(pointer(&start.bind(py).call1((tensor,))?)? + offset_in_bytes(tensor)?)
            }
        }
    }
}

fn offset_in_bytes(tensor: &Bound<PyAny>) -> PyResult<usize> {
    let py = tensor.py();
    match tensor.call_method0(intern!(py, "storage_offset"))?.extract::<usize>()? {
        0 => Ok(0),
        elements => Ok(elements * tensor.getattr(intern!(py, "itemsize"))?.extract::<usize>()?),
    }
}

/// The address of a tensor's first element, for writing.
pub fn address(tensor: &Bound<PyAny>) -> PyResult<usize> {
    pointer(&tensor.call_method0(intern!(tensor.py(), "data_ptr"))?)
}

/// Python converts a large integer much sooner to a signed type.
fn pointer(integer: &Bound<PyAny>) -> PyResult<usize> {
    Ok(integer.extract::<i64>()? as usize)
}

/// What a kernel needs to know of a tensor.
pub struct Metadata<'py> {
    pub dtype: Bound<'py, PyAny>,
    /// A CUDA device's ordinal, or -1 for the CPU.
    pub ordinal: i32,
    /// Of the first element, for reading only.
    pub address: usize,
    /// The sizes, and then the strides.
    pub extents: Few<i64>,
}

impl<'py> Metadata<'py> {
    /// Fails for a tensor whose values aren't simply those in its strided memory.
    pub fn read(tensor: &Bound<'py, PyAny>) -> Result<Metadata<'py>, &'static str> {
        let py = tensor.py();
        let read = || {
            let shape = tensor.getattr(intern!(py, "shape"))?.cast_into::<PyTuple>()?;
            let strides = tensor.call_method0(intern!(py, "stride"))?.cast_into::<PyTuple>()?;
            let mut extents = Few::new();
            for extent in shape.iter_borrowed().chain(strides.iter_borrowed()) {
                extents.push(extent.extract()?);
            }
            let is = |name| tensor.getattr(name)?.is_truthy();
            let ordinal = match is(intern!(py, "is_cpu"))? {
                true => -1,
                false if is(intern!(py, "is_cuda"))? => {
                    tensor.call_method0(intern!(py, "get_device"))?.extract()?
                }
                false => return Ok(None),
            };
            let dtype = tensor.getattr(intern!(py, "dtype"))?;
            let torch = Torch::get(py)?;
            let known = torch.dtype(&dtype);
            let is_lazy = tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?
                || (known.is_none() && tensor.call_method0("is_conj")?.is_truthy()?);
            let address = torch.address_to_read(tensor)?;
            let metadata = Metadata { dtype, ordinal, address, extents };
            // A storage that has been freed, as FSDP does, starts at null.
            let has_memory = address > LARGEST_STORAGE
                || address > offset_in_bytes(tensor)?
                || metadata.shape().contains(&0);
            Ok::<_, PyErr>((has_memory && !is_lazy).then_some(metadata))
        };
        read().ok().flatten().ok_or(
            "a tensor's values aren't in strided memory on a CPU or a GPU, or are lazily negated or conjugated",
        )
    }

    pub fn shape(&self) -> &[i64] {
        &self.extents[..self.extents.len() / 2]
    }

    /// The address's alignment, up to the widest access.
    pub fn align(&self) -> i64 {
        1 << (self.address | 16).trailing_zeros()
    }
}

/// The arguments that allocate a tensor, made once.
pub struct Allocation {
    arguments: Py<PyTuple>,
    options: Py<PyDict>,
    /// The same for [`Torch::allocator`].
    positional: Py<PyTuple>,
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
        let positional =
            (arguments.get_item(0)?, arguments.get_item(1)?, options.get_item("dtype")?);
        Ok(Allocation {
            positional: positional.into_pyobject(py)?.unbind(),
            arguments: arguments.unbind(),
            options: options.unbind(),
            bytes: (layout.span() * dtype.size()) as usize,
        })
    }

    /// A CPU tensor from `qfuse._runtime.recycling`, if it is one that the C allocator wouldn't keep.
    pub fn recycle<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        static ALLOCATE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        if self.bytes < 32 << 20 {
            return Ok(None);
        }
        let (shape, strides, dtype): (Py<PyAny>, Py<PyAny>, Py<PyAny>) =
            self.positional.extract(py)?;
        let allocate = ALLOCATE.import(py, "qfuse._runtime.recycling", "allocate")?;
        Ok(Some(allocate.call1((shape, strides, dtype, self.bytes))?)
            .filter(|made| !made.is_none()))
    }

    pub fn allocate<'py>(
        &self,
        py: Python<'py>,
        allocator: Option<&Py<PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if let Some(allocator) = allocator {
            return allocator.bind(py).call1(self.positional.bind(py));
        }
        Torch::get(py)?
            .empty_strided
            .bind(py)
            .call(self.arguments.bind(py), Some(self.options.bind(py)))
    }
}
