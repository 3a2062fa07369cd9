//! Dialects and targets, from the plain Python values that describe them.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use qfuse::{Architecture, Target};
use qfuse_aten::{Device, Division, Processors, ZeroTie};
use qfuse_ir::DType;

use crate::tensors::Torch;

/// How the running PyTorch computes on one kind of device.
#[pyclass(frozen, module = "qfuse._native")]
pub struct Dialect(pub qfuse_aten::Dialect);

fn tie(name: &str) -> PyResult<ZeroTie> {
    match name {
        "first" => Ok(ZeroTie::First),
        "second" => Ok(ZeroTie::Second),
        "ordered" => Ok(ZeroTie::Ordered),
        _ => Err(PyValueError::new_err(format!("unknown tie `{name}`"))),
    }
}

fn division(name: &str) -> PyResult<Division> {
    match name {
        "true" => Ok(Division::True),
        "f32" => Ok(Division::ByReciprocal(DType::F32)),
        "f64" => Ok(Division::ByReciprocal(DType::F64)),
        _ => Err(PyValueError::new_err(format!("unknown division `{name}`"))),
    }
}

#[pymethods]
impl Dialect {
    #[new]
    #[pyo3(signature = (*, cuda, default_float, division, e4m3_saturates, e8m0_rounds_subnormals_up, other_casts_are_standard, f64_rounds_once, f64_to_f16_rounds_once, u16_casts_wrap, wide_clamp_bounds, clamp_tie, extreme_tie, add_contracts, lerp_contracts, processors, uses_onednn, fast))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        cuda: bool,
        default_float: Bound<PyAny>,
        division: Option<&str>,
        e4m3_saturates: Option<bool>,
        e8m0_rounds_subnormals_up: Option<bool>,
        other_casts_are_standard: Option<bool>,
        f64_rounds_once: Option<bool>,
        f64_to_f16_rounds_once: Option<bool>,
        u16_casts_wrap: bool,
        wide_clamp_bounds: bool,
        clamp_tie: Option<&str>,
        extreme_tie: Option<&str>,
        add_contracts: Option<bool>,
        lerp_contracts: Option<bool>,
        processors: (i64, i64),
        uses_onednn: bool,
        fast: bool,
    ) -> PyResult<Dialect> {
        let torch = Torch::get(default_float.py())?;
        Ok(Dialect(qfuse_aten::Dialect {
            device: if cuda { Device::Cuda } else { Device::Cpu },
            default_float: torch.dtype(&default_float).unwrap_or(DType::F32),
            division: division.map(self::division).transpose()?,
            e4m3_saturates,
            e8m0_rounds_subnormals_up,
            other_casts_are_standard: other_casts_are_standard == Some(true),
            f64_rounds_once,
            f64_to_f16_rounds_once,
            u16_casts_wrap,
            wide_clamp_bounds,
            clamp_tie: clamp_tie.map(tie).transpose()?,
            extreme_tie: extreme_tie.map(tie).transpose()?,
            add_contracts,
            lerp_contracts,
            processors: Processors { count: processors.0.max(1), threads: processors.1.max(1) },
            uses_onednn,
            is_deterministic: false,
            blas_settings: 0,
            is_capturing: false,
            fast,
        }))
    }
}

/// A target by the name that it prints as.
pub fn target(name: &str) -> PyResult<Target> {
    match name.strip_prefix("cuda sm_").map(str::parse) {
        Some(Ok(capability)) => Ok(Target::Cuda(Architecture(capability))),
        _ => name
            .parse()
            .map(Target::Cpu)
            .map_err(|cause: qfuse_cpu::Error| PyValueError::new_err(cause.to_string())),
    }
}
