//! The private Python module `qfuse._native`. It translates objects and holds no compiler logic.

mod arguments;
mod jit;
mod logs;
mod plan;
mod region;
mod tensors;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::arguments::Dialect;
    #[pymodule_export]
    use crate::jit::{Key, Trace, Traces, add_observers};
    #[pymodule_export]
    use crate::logs::{LogError, LogReader, extract_torchscript, read_log_text};
    #[pymodule_export]
    use crate::plan::kernels_run;
    #[pymodule_export]
    use crate::region::{Plan, Region, why_declined};

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add("LOG_LIMITS", crate::logs::limits())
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
            .map_err(|cause| pyo3::exceptions::PyValueError::new_err(format!("QFUSE_CPU: {cause}")))
    }

    /// The instruction sets that this processor runs.
    #[pyfunction]
    fn available_targets() -> Vec<String> {
        qfuse::Isa::ALL.iter().filter(|isa| isa.is_available()).map(ToString::to_string).collect()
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
