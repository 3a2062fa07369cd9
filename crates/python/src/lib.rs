//! The private Python module `qfuse._native`. It translates objects and holds no compiler logic.

mod dialect;
mod executor;
mod faults;
mod graph;
mod jit;
mod logs;
mod tensors;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use pyo3::exceptions::PyValueError;
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::dialect::Dialect;
    #[pymodule_export]
    use crate::executor::{Executor, Plan, Region, add_observers, kernels_run};
    #[cfg(feature = "test-hooks")]
    #[pymodule_export]
    use crate::faults::hooks::{plant_late_panic, plant_panic};
    #[pymodule_export]
    use crate::faults::{Fault, is_late};
    #[pymodule_export]
    use crate::graph::{Graph, Op};
    #[pymodule_export]
    use crate::jit::{Guards, Key, Trace, Traces};
    #[pymodule_export]
    use crate::logs::{LogError, LogReader, extract_torchscript, read_log_text};

    #[pymodule_export]
    const LINE: usize = qfuse_aten::TensorType::LINE;
    #[pymodule_export]
    const UNTRIED: &str = crate::executor::UNTRIED;

    #[pymodule_init]
    fn init(_module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::faults::quieten_panics();
        Ok(())
    }

    /// The name of each op that has a lowering.
    #[pyfunction]
    fn supported_ops() -> Vec<&'static str> {
        qfuse_aten::supported_ops().collect()
    }

    /// Whether the op's result shares its first argument's storage.
    #[pyfunction]
    fn is_view(op: &str) -> bool {
        qfuse_aten::is_view(op)
    }

    /// The instruction set that CPU kernels are compiled for.
    #[pyfunction]
    fn host_target() -> PyResult<String> {
        let target = qfuse::Target::host();
        target
            .map(|target| target.to_string())
            .map_err(|cause| PyValueError::new_err(format!("QFUSE_CPU: {cause}")))
    }

    /// The instruction sets that this processor runs.
    #[pyfunction]
    fn available_targets() -> Vec<String> {
        qfuse::Isa::ALL.iter().filter(|isa| isa.is_available()).map(ToString::to_string).collect()
    }

    /// Raises for an environment variable whose value means nothing.
    #[pyfunction]
    fn check_settings() -> PyResult<()> {
        qfuse::settings::check().map_err(PyValueError::new_err)
    }

    /// Whether a fault raises an error, where otherwise PyTorch would do the work.
    #[pyfunction]
    fn is_strict() -> bool {
        qfuse::settings::is_strict()
    }

    /// How much of the memory of large results may be kept for later ones.
    #[pyfunction]
    fn reused_bytes() -> PyResult<usize> {
        qfuse::settings::reused_bytes().map_err(PyValueError::new_err)
    }

    /// The name of each exact rewrite.
    #[pyfunction]
    fn rewrites() -> Vec<String> {
        qfuse_plan::Rewrite::all().map(|rewrite| rewrite.to_string()).collect()
    }

    /// Whether this thread flushes subnormals to zero.
    #[pyfunction]
    fn flushes_subnormals() -> bool {
        qfuse_cpu::flushes_subnormals()
    }

    /// Whether a fork made this process.
    #[pyfunction]
    fn is_forked() -> bool {
        qfuse_cpu::is_forked()
    }

    /// Sets OpenMP's limit on nested teams and gives the old one. At 0, eager uses one thread.
    #[pyfunction]
    fn swap_parallel_levels(levels: u8) -> u8 {
        qfuse_cpu::swap_parallel_levels(levels)
    }

    /// The address of a tensor's first element, for reading.
    #[pyfunction]
    fn address_to_read(tensor: &Bound<PyAny>) -> PyResult<usize> {
        crate::tensors::Torch::get(tensor.py())?.address_to_read(tensor)
    }

    /// Replaces a stream's capture with an empty one if CUDA has invalidated it, and says whether.
    ///
    /// The handle is that of a stream of PyTorch's on this device, which are never destroyed.
    #[pyfunction]
    fn restart_failed_capture(device: i32, handle: usize) -> PyResult<bool> {
        // SAFETY: the one caller passes such a handle.
        unsafe { qfuse_cuda::restart_failed_capture(qfuse::Stream { device, handle }) }
            .map_err(|cause| Fault::new_err(cause.to_string()))
    }

    /// How many pieces of machine code have been generated in this process.
    #[pyfunction]
    fn cpu_compilations() -> usize {
        qfuse_cpu::compilations()
    }

    /// How many kernels NVRTC has compiled in this process.
    #[pyfunction]
    fn cuda_compilations() -> usize {
        qfuse_cuda::compilations()
    }
}
