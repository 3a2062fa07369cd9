//! A compiled graph, and how it runs.

use qfuse_plan::{Buffer, Plan, Workspace};

use crate::{Error, Graph, Origin, Stream, Target};

/// Temporaries start at multiples of this in the workspace.
const TEMP_ALIGN: usize = 64;

pub(crate) enum Kernels {
    Cpu(Vec<qfuse_cpu::Executable>),
    Cuda(Vec<qfuse_cuda::Executable>),
}

/// The kernels that compute a graph. Several threads may run it at once.
pub struct Program {
    target: Target,
    plan: Plan,
    kernels: Kernels,
    input_bytes: Vec<usize>,
    output_bytes: Vec<usize>,
    workspace: Workspace,
    check_messages: Vec<String>,
    /// The position of the first kernel that writes to an input, or the number of kernels.
    first_writer: usize,
}

/// What one kernel does.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelReport {
    /// The origins of the nodes that it computes.
    pub origins: Vec<Origin>,
    /// The bytes that it reads from memory.
    pub bytes_read: i64,
    /// The bytes that it writes to memory.
    pub bytes_written: i64,
    /// The generated code: CUDA C, or a schedule with its disassembly.
    pub code: String,
}

/// The addresses of a run's buffers.
#[derive(Clone, Copy, Debug)]
pub struct Memory<'a> {
    /// The first element of each input.
    pub inputs: &'a [usize],
    /// The first element of each output.
    pub outputs: &'a [usize],
    /// [`Program::workspace_bytes`] of memory for temporaries.
    pub workspace: usize,
}

/// Where a run's work goes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Queue {
    /// To at most this many threads, and the call returns when it is done. In a process that uses
    /// OpenMP, this should be the size of its team.
    Threads(usize),
    /// To a CUDA stream, and the call returns at once.
    Stream(Stream),
}

impl Program {
    pub(crate) fn new(graph: &Graph, target: Target, plan: Plan, kernels: Kernels) -> Program {
        let bytes =
            |node, layout: &qfuse_ir::Layout| (layout.span() * graph[node].dtype.size()) as usize;
        Program {
            target,
            kernels,
            input_bytes: graph
                .inputs()
                .iter()
                .map(|input| bytes(input.node, &input.layout))
                .collect(),
            output_bytes: graph
                .outputs()
                .iter()
                .map(|output| bytes(output.node, &output.layout))
                .collect(),
            workspace: plan.workspace(TEMP_ALIGN),
            check_messages: graph.checks().iter().map(|check| check.message.clone()).collect(),
            first_writer: plan.kernels.iter().take_while(|kernel| !kernel.writes_inputs()).count(),
            plan,
        }
    }

    /// What the program was compiled for.
    pub fn target(&self) -> Target {
        self.target
    }

    /// The bytes that a run needs for temporaries.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace.bytes
    }

    /// For each input, the bytes from its first element to the end of its last.
    pub fn input_bytes(&self) -> &[usize] {
        &self.input_bytes
    }

    /// A report on each kernel, in the order that they run.
    pub fn kernels(&self) -> impl ExactSizeIterator<Item = KernelReport> {
        self.plan.kernels.iter().enumerate().map(|(position, kernel)| KernelReport {
            origins: kernel.origins.iter().copied().collect(),
            bytes_read: kernel.bytes_read(),
            bytes_written: kernel.bytes_written(),
            code: match &self.kernels {
                Kernels::Cpu(kernels) => kernels[position].listing(),
                Kernels::Cuda(kernels) => kernels[position].source().listing(),
            },
        })
    }

    /// Runs a CPU program on all cores. Each slice holds the bytes of one input or output, in its layout.
    pub fn run(&self, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<(), Error> {
        if self.first_writer < self.plan.kernels.len() {
            return Err(Error::Arguments(
                "a program that writes to an input is run by `launch`".into(),
            ));
        }
        must_cover("input", &self.input_bytes, inputs.iter().map(|bytes| bytes.len()))?;
        must_cover("output", &self.output_bytes, outputs.iter().map(|bytes| bytes.len()))?;
        let mut workspace: Vec<u8> = Vec::new();
        let bytes = self.workspace_bytes();
        workspace.try_reserve_exact(bytes).map_err(|_| {
            Error::Arguments(format!("there is no memory for {bytes} bytes of temporaries"))
        })?;
        let inputs: Vec<usize> = inputs.iter().map(|bytes| bytes.as_ptr() as usize).collect();
        let outputs: Vec<usize> =
            outputs.iter_mut().map(|bytes| bytes.as_mut_ptr() as usize).collect();
        let memory = Memory {
            inputs: &inputs,
            outputs: &outputs,
            workspace: workspace.as_mut_ptr() as usize,
        };
        // SAFETY: each slice is long enough, and the borrows keep the outputs from every other use.
        unsafe {
            self.launch(
                memory,
                Queue::Threads(std::thread::available_parallelism().map_or(1, usize::from)),
            )
        }
    }

    /// Runs the program on raw memory. If it fails, no input has changed, unless the error is
    /// [`Error::Unfinished`].
    ///
    /// # Safety
    /// Each address is that of memory on the target, or on the host for a host input, which covers
    /// that tensor's layout. Outputs, written inputs and the workspace overlap nothing else, and nothing else uses
    /// them or writes the inputs until the work is done. On a GPU each input has the alignment
    /// that the graph states, and the rest are aligned to 16 bytes.
    pub unsafe fn launch(&self, memory: Memory, queue: Queue) -> Result<(), Error> {
        if (memory.inputs.len(), memory.outputs.len())
            != (self.input_bytes.len(), self.output_bytes.len())
        {
            return Err(Error::Arguments(format!(
                "the program has {} inputs and {} outputs",
                self.input_bytes.len(),
                self.output_bytes.len()
            )));
        }
        let address = |buffer| match buffer {
            Buffer::Product(_) => unreachable!("a kernel takes the addresses of its factors"),
            Buffer::Input(position) => memory.inputs[position],
            Buffer::Output(position) => memory.outputs[position],
            Buffer::Temp(position) => memory.workspace + self.workspace.offsets[position],
        };
        match (&self.kernels, queue) {
            (Kernels::Cpu(kernels), Queue::Threads(threads)) => {
                kernels.iter().zip(&self.plan.kernels).try_for_each(|(kernel, planned)| {
                    let positions = planned
                        .effects
                        .iter()
                        .filter_map(|effect| planned[effect.scatter()?.1].access());
                    for buffer in positions.map(|access| access.buffer) {
                        let Buffer::Temp(n) = buffer else { continue };
                        let (start, count) =
                            (address(buffer) as *mut _, self.plan.temps[n] as usize / 4);
                        // SAFETY: an earlier kernel has filled this temporary, which only scatters read.
                        qfuse_cpu::drop_repeats(unsafe {
                            std::slice::from_raw_parts_mut(start, count)
                        });
                    }
                    // SAFETY: the plan's accesses lie inside the layouts that the caller vouches for.
                    unsafe { kernel.run(&address, threads) }
                        .map_err(|failed| Error::Check(self.check_messages[failed.0].clone()))
                })
            }
            (Kernels::Cuda(kernels), Queue::Stream(stream)) => {
                let mut later = kernels.iter().skip(self.first_writer + 1);
                later.try_for_each(|kernel| kernel.load(stream.device)).map_err(Error::target)?;
                kernels.iter().enumerate().try_for_each(|(position, kernel)| {
                    // SAFETY: as above.
                    unsafe { kernel.launch(&address, stream) }.map_err(|cause| {
                        if position > self.first_writer {
                            Error::Unfinished(cause.to_string())
                        } else {
                            Error::target(cause)
                        }
                    })
                })
            }
            _ => Err(Error::Arguments(format!(
                "a program for {} can't run on {queue:?}",
                self.target
            ))),
        }
    }
}

fn must_cover(
    kind: &str,
    needed: &[usize],
    given: impl ExactSizeIterator<Item = usize>,
) -> Result<(), Error> {
    if given.len() != needed.len() {
        return Err(Error::Arguments(format!(
            "the program has {} {kind}s, but {} were given",
            needed.len(),
            given.len()
        )));
    }
    match given.zip(needed).enumerate().find(|(_, (given, needed))| given < needed) {
        Some((position, (given, needed))) => Err(Error::Arguments(format!(
            "{kind} {position} has {given} bytes, but its layout needs {needed}"
        ))),
        None => Ok(()),
    }
}
