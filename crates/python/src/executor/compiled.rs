//! A region compiled for one signature: it allocates, launches and hands back tensors.

use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyList;
use qfuse::{Error, Memory, Program, Queue, Stream, Target};
use qfuse_aten::{Draws, Lowered, Returned, Update};
use qfuse_ir::{DType, Layout, Residence};

use super::draws::Reserved;
use super::signature::skew;
use crate::faults::{Fault, contained, late};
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
    written: Vec<Update>,
    /// What it draws, each with its generator, and whether that is in a CUDA graph.
    draws: Vec<(Py<PyAny>, Draws)>,
    is_capturing: bool,
}

/// Gives the operand at a position.
pub type Operands<'a, 'py> = &'a dyn Fn(usize) -> PyResult<Bound<'py, PyAny>>;

impl Compiled {
    /// `generator` finds the object that a lowering knows by a number, or else the device's own.
    pub fn new<'py>(
        lowered: Lowered,
        program: Program,
        device: &Bound<'py, PyAny>,
        generator: impl Fn(Option<i64>) -> PyResult<Bound<'py, PyAny>>,
    ) -> PyResult<Compiled> {
        let graph = &lowered.graph;
        let draws =
            lowered.draws.iter().map(|&draws| Ok((generator(draws.generator)?.unbind(), draws)));
        let draws = draws.collect::<PyResult<Vec<_>>>()?;
        let is_capturing =
            graph.inputs().last().is_some_and(|state| state.residence != Residence::Host);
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
        Ok(Compiled {
            program,
            outputs,
            workspace,
            handbacks,
            written: lowered.written,
            draws,
            is_capturing,
        })
    }

    /// Gives each written operand memory of its own, if it is a lazy copy, and its address. It says
    /// whether those then lie apart from the other inputs.
    pub fn claim(&self, operands: Operands, inputs: &mut [usize]) -> PyResult<bool> {
        let mut is_as_aligned = true;
        for update in &self.written {
            let own = address(&operands(update.operand)?)?;
            is_as_aligned &= skew(std::mem::replace(&mut inputs[update.input], own)) == skew(own);
        }
        let span = |n: usize| inputs[n]..inputs[n] + self.program.input_bytes()[n];
        let meet = |n: usize, m: usize| {
            n != m && span(n).start.max(span(m).start) < span(n).end.min(span(m).end)
        };
        let is_shared = |update: &Update| (0..inputs.len()).any(|other| meet(update.input, other));
        Ok(is_as_aligned && !self.written.iter().any(is_shared))
    }

    /// # Safety
    /// `inputs` are the addresses of live operands with the signature that this was compiled for,
    /// on the device with this ordinal. A CPU uses that many threads. Any that it writes have been
    /// [claimed](Compiled::claim).
    pub unsafe fn run<'py>(
        &self,
        py: Python<'py>,
        (operands, inputs): (Operands<'_, 'py>, &[usize]),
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
        let queue = match on_cpu {
            true => Queue::Threads(threads),
            false => Queue::Stream(Stream {
                device: ordinal,
                handle: torch.current_stream(py, ordinal)?,
            }),
        };
        let (mut reserved, mut inputs) = (Reserved::default(), Few::from_slice(inputs));
        for (generator, draws) in &self.draws {
            reserved.take(generator.bind(py), draws, ordinal, self.is_capturing)?;
        }
        reserved.addresses().try_for_each(|address| address.map(|address| inputs.push(address)))?;
        let memory =
            Memory { inputs: &inputs, outputs, workspace: workspace.first().copied().unwrap_or(0) };
        // SAFETY: the caller vouches for the inputs, and the rest was just allocated to fit, with
        // PyTorch's alignment. Its CUDA allocator reuses memory only in the order of this stream.
        let launch = || unsafe { self.program.launch(memory, queue) };
        #[cfg(feature = "test-hooks")]
        let launch = || launch().inspect(|()| crate::faults::hooks::panic_if_planted_late());
        let outcome = if on_cpu && bytes >= LARGE_BYTES {
            py.detach(|| contained(launch))
        } else {
            contained(launch)
        };
        let unfinished = match outcome {
            Ok(Ok(())) => None,
            Ok(Err(Error::Check(message))) => return Err(PyRuntimeError::new_err(message)),
            Ok(Err(Error::Unfinished(cause))) | Err(cause) if !self.written.is_empty() => {
                Some(cause)
            }
            Ok(Err(cause)) => {
                return reserved.give_back().and(Err(Fault::new_err(cause.to_string())));
            }
            Err(panic) => return reserved.give_back().and(Err(Fault::new_err(panic))),
        };
        let results =
            || self.handbacks.iter().map(|each| hand_back(py, each, &tensors, operands)).collect();
        if self.written.is_empty() {
            return results();
        }
        let finished = self.count_writes(py, operands).and_then(|()| match unfinished {
            Some(cause) => Err(PyRuntimeError::new_err(format!(
                "qfuse failed while it wrote to an input: {cause}"
            ))),
            None => results(),
        });
        finished.map_err(|error| late(py, error))
    }

    fn count_writes(&self, py: Python, operands: Operands) -> PyResult<()> {
        let counted = PyList::empty(py);
        let mut has_no_counter = false;
        for update in self.written.iter().filter(|update| update.versions > 0) {
            let tensor = operands(update.operand)?;
            has_no_counter |= tensor.call_method0(intern!(py, "is_inference"))?.is_truthy()?;
            (0..update.versions).try_for_each(|_| counted.append(&tensor))?;
        }
        Torch::get(py)?.count_writes(counted)?;
        if has_no_counter {
            py.import(intern!(py, "qfuse._graph.mutation"))?
                .call_method0(intern!(py, "require_inference_mode"))?;
        }
        Ok(())
    }
}

fn hand_back<'py>(
    py: Python<'py>,
    handback: &Handback,
    tensors: &[Bound<'py, PyAny>],
    operands: Operands<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    match handback {
        Handback::Whole(output) => Ok(tensors[*output].clone()),
        Handback::Part(Returned::Operand(position)) => operands(*position),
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
