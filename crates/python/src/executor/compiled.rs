//! A region compiled for one signature: it allocates, launches and hands back tensors.

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use qfuse::{Error, Memory, Program, Queue, Stream, Target};
use qfuse_aten::{Lowered, Returned};
use qfuse_ir::{DType, Layout};

use crate::faults::{Fault, contained};
use crate::tensors::{Allocation, Few, Torch, address};

/// From this size on, an output gets huge pages and other Python threads may run meanwhile.
const LARGE_BYTES: usize = 1 << 22;

enum Handback {
    /// The output at this position, as it was allocated.
    Whole(usize),
    /// A size, or a tensor on part of an output's storage. It has a version counter of its own, so
    /// the partitioner never asks for two results on one storage.
    Part(Returned),
}

pub struct Compiled {
    pub program: Program,
    outputs: Vec<Allocation>,
    workspace: Option<Allocation>,
    handbacks: Vec<Handback>,
}

impl Compiled {
    pub fn new(lowered: Lowered, program: Program, device: &Bound<PyAny>) -> PyResult<Compiled> {
        let graph = &lowered.graph;
        let mut shapes: Vec<(DType, Layout)> = graph
            .outputs()
            .iter()
            .map(|output| (graph[output.node].dtype, output.layout.clone()))
            .collect();
        // An output is allocated as the first result that covers it, which saves making a view.
        let mut claimed = vec![false; shapes.len()];
        let mut handback = |returned: Returned| match &returned {
            Returned::Tensor { output, dtype, layout, offset: 0, shift: 0 }
                if layout.is_dense()
                    && layout.numel() * dtype.size()
                        == shapes[*output].1.numel() * shapes[*output].0.size()
                    && !std::mem::replace(&mut claimed[*output], true) =>
            {
                shapes[*output] = (*dtype, layout.clone());
                Handback::Whole(*output)
            }
            _ => Handback::Part(returned),
        };
        let handbacks = lowered.returned.into_iter().map(&mut handback).collect();
        let outputs = shapes
            .iter()
            .map(|(dtype, layout)| Allocation::new(*dtype, layout, device))
            .collect::<PyResult<_>>()?;
        let bytes = Some(program.workspace_bytes() as i64).filter(|&bytes| bytes > 0);
        let workspace = bytes
            .map(|bytes| Allocation::new(DType::U8, &Layout::contiguous(&[bytes]), device))
            .transpose()?;
        Ok(Compiled { program, outputs, workspace, handbacks })
    }

    /// # Safety
    /// `inputs` are the addresses of live operands with the signature that this was compiled for,
    /// on the device with this ordinal. A CPU uses that many threads.
    pub unsafe fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: &[usize],
        (ordinal, threads): (i32, usize),
        input_bytes: usize,
    ) -> PyResult<Few<Bound<'py, PyAny>>> {
        let (torch, on_cpu) = (Torch::get(py)?, matches!(self.program.target(), Target::Cpu(_)));
        let (mut tensors, mut addresses, mut bytes) = (Few::new(), Few::new(), input_bytes);
        let allocator = torch.allocator(py, ordinal)?;
        for allocation in self.outputs.iter().chain(&self.workspace) {
            let recycled = if ordinal < 0 { allocation.recycle(py)? } else { None };
            let tensor = recycled.map_or_else(|| allocation.allocate(py, allocator), Ok)?;
            if !torch.is_plain_tensor(&tensor) {
                return Err(PyRuntimeError::new_err(
                    "qfuse can't run while a mode replaces the tensors that it allocates",
                ));
            }
            addresses.push(address(&tensor)?);
            if on_cpu && allocation.bytes >= LARGE_BYTES {
                qfuse_cpu::advise_huge_pages(addresses[addresses.len() - 1], allocation.bytes);
            }
            tensors.push(tensor);
            bytes += allocation.bytes;
        }
        let (outputs, workspace) = addresses.split_at(self.outputs.len());
        let memory = Memory { inputs, outputs, workspace: workspace.first().copied().unwrap_or(0) };
        let queue = match on_cpu {
            true => Queue::Threads(threads),
            false => Queue::Stream(Stream {
                device: ordinal,
                handle: torch.current_stream(py, ordinal)?,
            }),
        };
        // SAFETY: the caller vouches for the inputs, and the rest was just allocated to fit, with
        // PyTorch's alignment. Its CUDA allocator reuses memory only in the order of this stream.
        let launch = || contained(|| unsafe { self.program.launch(memory, queue) });
        let outcome = if on_cpu && bytes >= LARGE_BYTES { py.detach(launch) } else { launch() };
        outcome.map_err(Fault::new_err)?.map_err(|cause| match cause {
            Error::Check(message) => PyRuntimeError::new_err(message),
            _ => Fault::new_err(cause.to_string()),
        })?;
        self.handbacks.iter().map(|handback| hand_back(py, handback, &tensors)).collect()
    }
}

fn hand_back<'py>(
    py: Python<'py>,
    handback: &Handback,
    tensors: &[Bound<'py, PyAny>],
) -> PyResult<Bound<'py, PyAny>> {
    match handback {
        Handback::Whole(output) => Ok(tensors[*output].clone()),
        Handback::Part(Returned::Int(size)) => Ok(size.into_pyobject(py)?.into_any()),
        Handback::Part(Returned::Tensor { output, dtype, layout, offset, shift }) => {
            let owner = &tensors[*output];
            let (device, mut storage) =
                (owner.getattr("device")?, owner.call_method0("untyped_storage")?);
            let empty = |dtype, length| {
                Allocation::new(dtype, &Layout::contiguous(&[length]), &device)?.allocate(py, None)
            };
            if *shift > 0 {
                let length: i64 = storage.call_method0("nbytes")?.extract()?;
                let bytes = empty(DType::U8, 0)?.call_method1("set_", (storage,))?;
                let moved = empty(DType::U8, shift + length)?;
                moved
                    .call_method1("narrow", (0, shift, length))?
                    .call_method1("copy_", (bytes,))?;
                storage = moved.call_method0("untyped_storage")?;
            }
            let offset = offset + shift / dtype.size();
            empty(*dtype, 0)?
                .call_method1("set_", (storage, offset, &layout.shape, &layout.strides))
        }
    }
}
