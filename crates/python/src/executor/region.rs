//! A region's plans: one for each signature of its operands, made when that first comes.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use pyo3::prelude::*;
use qfuse::Target;
use qfuse_aten::Number;
use qfuse_calls::{self as calls, Arg, Device, Host, Id, Schedule, Stop};
use rustc_hash::FxHashMap;

use super::compiled::{Compiled, Operands};
use super::judge::UNTRIED;
use super::signature::{Fact, Signature};
use crate::dialect::{self, Dialect};
use crate::faults::{Fault, compiling, contained};
use crate::graph::{PyTorch, raised, write};
use crate::tensors::{Few, Torch};

/// A region forgets its plans when it has this many. Their kernels stay compiled.
const KEPT_PLANS: usize = 256;
const FLUSHING: &str = "this thread flushes subnormals to zero (torch.set_flush_denormal)";
const UNCAPTURABLE: &str = "this PyTorch keeps a CUDA graph's random state out of reach";
const SHARED: &str = "it writes to a tensor that shares memory with another operand";

static LAUNCHED: AtomicUsize = AtomicUsize::new(0);

/// How many kernels have been run in this process.
#[pyfunction]
pub fn kernels_run() -> usize {
    LAUNCHED.load(Ordering::Relaxed)
}

/// The settings of PyTorch's that eager's bits depend on, and that may change between calls.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Settings {
    threads: usize,
    uses_onednn: bool,
    is_deterministic: bool,
    blas: isize,
    is_capturing: bool,
}

enum Outcome {
    /// With the node that each lowered call is part of.
    Compiled(Box<Compiled>, Vec<Id>),
    /// PyTorch must run the region, because of the program.
    Declined(String),
    /// PyTorch must run the region, because of qfuse or the machine.
    Fault(String),
}

/// What a region does for one signature.
#[pyclass(frozen, module = "qfuse._native")]
#[derive(Clone)]
pub struct Plan(Arc<Outcome>);

#[pymethods]
impl Plan {
    /// Why PyTorch must run the region, if it must.
    #[getter]
    fn reason(&self) -> Option<&str> {
        match &*self.0 {
            Outcome::Compiled(..) => None,
            Outcome::Declined(reason) | Outcome::Fault(reason) => Some(reason),
        }
    }
}

impl Plan {
    pub fn is_compiled(&self) -> bool {
        self.reason().is_none()
    }

    pub fn fault(&self) -> Option<&str> {
        if let Outcome::Fault(reason) = &*self.0 { Some(reason) } else { None }
    }
}

/// A call as a report shows it: its op's name if it touches tensors, and its origin.
type Shown<'a> = (Option<&'a str>, usize);

/// Calls that run fused.
#[pyclass(frozen, module = "qfuse._native")]
pub struct Region {
    pub calls: calls::Region,
    schedule: Arc<Schedule>,
    host: Py<PyAny>,
    dialect: qfuse_aten::Dialect,
    pub target: Target,
    /// Whether it may have a call that eager hands to oneDNN.
    minds_onednn: bool,
    /// Whether it has one that eager hands to cuBLAS.
    multiplies: bool,
    /// Whether deterministic algorithms change one of its ops, and whether it draws from a generator.
    minds_determinism: bool,
    pub draws: bool,
    plans: Mutex<FxHashMap<Settings, FxHashMap<Vec<Fact>, Plan>>>,
}

#[pymethods]
impl Region {
    #[getter]
    fn target(&self) -> String {
        self.target.to_string()
    }

    /// The calls for which PyTorch would run a kernel.
    fn work(&self) -> Vec<Shown<'_>> {
        let work = self.calls.nodes.iter().filter(|&&id| self.schedule.graph.is_work(id));
        work.map(|&id| self.shown(id)).collect()
    }

    /// For each kernel of one of its plans: the calls, the bytes read and written, and the code.
    fn kernels(&self, plan: &Plan) -> Vec<(Vec<Shown<'_>>, i64, i64, String)> {
        let Outcome::Compiled(compiled, nodes) = &*plan.0 else { return Vec::new() };
        let report = |kernel: qfuse::KernelReport| {
            let mut ids: Vec<Id> = kernel.origins.iter().map(|at| nodes[at.0 as usize]).collect();
            ids.dedup();
            let calls = ids.into_iter().map(|id| self.shown(id)).collect();
            (calls, kernel.bytes_read, kernel.bytes_written, kernel.code)
        };
        compiled.program.kernels().map(report).collect()
    }

    /// The plan that it would have for these operands with another dialect and target.
    fn plan_elsewhere(
        &self,
        operands: Vec<Bound<PyAny>>,
        dialect: &Dialect,
        target: &str,
        py: Python,
    ) -> PyResult<Plan> {
        let elsewhere = Region {
            calls: self.calls.clone(),
            schedule: self.schedule.clone(),
            host: self.host.clone_ref(py),
            dialect: dialect.0.clone(),
            target: dialect::target(target)?,
            minds_onednn: false,
            multiplies: false,
            minds_determinism: false,
            draws: false,
            plans: Mutex::default(),
        };
        elsewhere.plan_for(py, &operands, elsewhere.settings(py)?, &mut Signature::default())
    }
}

impl Region {
    pub fn new(
        schedule: &Arc<Schedule>,
        calls: &calls::Region,
        host: &Bound<PyAny>,
    ) -> PyResult<Region> {
        let target = host.call_method1("target", (write::device(host.py(), calls.device)?,))?;
        let calls_of = || calls.nodes.iter().filter_map(|&id| schedule.graph[id].call());
        Ok(Region {
            minds_determinism: calls
                .nodes
                .iter()
                .map(|&id| &schedule.graph[id])
                .any(|node| node.scatters() || node.name().contains("empty")),
            draws: calls_of().any(|call| call.op.traits.draws),
            multiplies: calls_of().any(|call| call.op.name == "aten.mm"),
            minds_onednn: calls_of()
                .any(|call| call.op.name == "aten.gelu" || call.op.traits.is_defined),
            calls: calls.clone(),
            schedule: schedule.clone(),
            host: host.clone().unbind(),
            dialect: PyTorch::new(host.clone()).dialect(calls.device).map_err(raised)?,
            target: dialect::target(&target.extract::<String>()?)?,
            plans: Mutex::default(),
        })
    }

    fn shown(&self, id: Id) -> Shown<'_> {
        let graph = &self.schedule.graph;
        (graph.is_op(id).then(|| graph[id].name()), graph[id].origin.0)
    }

    /// What `Tensor.get_device` gives on its device.
    fn ordinal(&self) -> i32 {
        if let Device::Cuda(ordinal) = self.calls.device { ordinal } else { -1 }
    }

    pub fn settings(&self, py: Python) -> PyResult<Settings> {
        let torch = Torch::get(py)?;
        let is_deterministic = self.minds_determinism && torch.is_deterministic(py)?;
        if self.dialect.device != qfuse_aten::Device::Cpu {
            let is_capturing = self.draws && torch.is_capturing(py)?;
            let blas = if self.multiplies { torch.blas_settings(py)? } else { 0 };
            return Ok(Settings { is_deterministic, blas, is_capturing, ..Settings::default() });
        }
        Ok(Settings {
            threads: torch.thread_count(py)?,
            uses_onednn: self.minds_onednn && torch.uses_onednn(py)?,
            is_deterministic,
            ..Settings::default()
        })
    }

    /// Reads the operands into `signature`, and finds or makes their plan.
    pub fn plan_for(
        &self,
        py: Python,
        operands: &[Bound<PyAny>],
        settings: Settings,
        signature: &mut Signature,
    ) -> PyResult<Plan> {
        let (torch, ordinal) = (Torch::get(py)?, self.ordinal());
        let read = operands.iter().try_for_each(|x| signature.add(x, torch, self.target, ordinal));
        if let Some(reason) = read.err().or(self.is_flushing().then_some(FLUSHING)) {
            return Ok(Plan(Arc::new(Outcome::Declined(reason.into()))));
        }
        let plans = || self.plans.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) =
            plans().get(&settings).and_then(|plans| plans.get(&signature.facts[..]))
        {
            return Ok(known.clone());
        }
        let plan = Plan(Arc::new(self.compile(py, &signature.operands(), settings)?));
        if plan.reason().is_some_and(|reason| reason.contains(UNTRIED)) {
            return Ok(plan);
        }
        let mut plans = plans();
        let plans = plans.entry(settings).or_default();
        if plans.len() >= KEPT_PLANS {
            plans.clear();
        }
        plans.insert(signature.facts.to_vec(), plan.clone());
        Ok(plan)
    }

    fn compile(
        &self,
        py: Python,
        operands: &[qfuse_aten::Operand],
        settings: Settings,
    ) -> PyResult<Outcome> {
        let (host, mut dialect, target) =
            (PyTorch::new(self.host.bind(py).clone()), self.dialect.clone(), self.target);
        if settings.threads > 0 {
            dialect.processors.threads = settings.threads as i64;
        }
        if self.minds_onednn {
            dialect.uses_onednn = settings.uses_onednn;
        }
        (dialect.is_deterministic, dialect.blas_settings) =
            (settings.is_deterministic, settings.blas);
        let dialect = &dialect;
        let written =
            match contained(|| self.calls.write(&self.schedule.graph, operands, dialect, &host)) {
                Ok(Ok(written)) => written,
                Ok(Err(Stop::Declined(reason))) => return Ok(Outcome::Declined(reason)),
                Ok(Err(Stop::Host(error))) => {
                    let error = raised(error);
                    return if error.is_instance_of::<Fault>(py) {
                        Ok(Outcome::Fault(error.value(py).to_string()))
                    } else {
                        Err(error)
                    };
                }
                Err(panic) => return Ok(Outcome::Fault(panic)),
            };
        let dialect =
            &qfuse_aten::Dialect { is_capturing: settings.is_capturing, ..dialect.clone() };
        if settings.is_capturing
            && !self.host.call_method1(py, "can_capture_draws", (self.ordinal(),))?.is_truthy(py)?
        {
            return Ok(Outcome::Declined(UNCAPTURABLE.into()));
        }
        let compile = || {
            let lowered = written.calls.lower(operands, dialect);
            let lowered = lowered.map_err(|reason| Outcome::Declined(reason.0))?;
            #[cfg(feature = "test-hooks")]
            crate::faults::hooks::panic_if_planted();
            match qfuse::compile(&lowered.graph, target) {
                Ok(program) => Ok((lowered, program)),
                Err(cause) => Err(Outcome::Fault(cause.to_string())),
            }
        };
        Ok(match py.detach(|| compiling(compile)) {
            Ok(Ok((lowered, program))) => {
                let device = write::device(py, self.calls.device)?;
                Outcome::Compiled(
                    Box::new(Compiled::new(lowered, program, &device, |known| {
                        self.generator(py, known)
                    })?),
                    written.nodes,
                )
            }
            Ok(Err(outcome)) => outcome,
            Err(panic) => Outcome::Fault(panic),
        })
    }

    /// The generator that one of its calls names, or the device's own.
    fn generator<'py>(&self, py: Python<'py>, address: Option<i64>) -> PyResult<Bound<'py, PyAny>> {
        for call in self.calls.nodes.iter().filter_map(|&id| self.schedule.graph[id].call()) {
            if let Some(given @ Arg::Object(object, _)) = call.keyword("generator")
                && matches!(given.number(), Some(Number::Int(own)) if Some(own) == address)
            {
                return write::object(py, object);
            }
        }
        py.import("torch.cuda")?.getattr("default_generators")?.get_item(self.ordinal())
    }

    /// Eager's bits then depend on which of its threads an element falls to.
    fn is_flushing(&self) -> bool {
        matches!(self.target, Target::Cpu(_)) && qfuse_cpu::flushes_subnormals()
    }

    /// The results, or why PyTorch must run the region.
    ///
    /// # Safety
    /// The addresses are those of live operands with the signature that the plan was made for.
    pub unsafe fn launch<'a, 'py>(
        &self,
        py: Python<'py>,
        plan: &'a Plan,
        settings: Settings,
        (operands, addresses): (Operands<'_, 'py>, &mut [usize]),
        bytes: usize,
    ) -> PyResult<Result<Few<Bound<'py, PyAny>>, &'a str>> {
        match &*plan.0 {
            Outcome::Declined(reason) | Outcome::Fault(reason) => Ok(Err(reason)),
            Outcome::Compiled(..) if self.is_flushing() => Ok(Err(FLUSHING)),
            Outcome::Compiled(compiled, _) if !compiled.claim(operands, addresses)? => {
                Ok(Err(SHARED))
            }
            Outcome::Compiled(compiled, _) => {
                // SAFETY: the caller vouches for the operands.
                let mut results = unsafe {
                    compiled.run(
                        py,
                        (operands, addresses),
                        (self.ordinal(), settings.threads),
                        bytes,
                    )
                }?;
                for (result, &id) in results.iter_mut().zip(&self.calls.results) {
                    if self.schedule.graph[id].ty.tensor().is_some_and(|x| x.element.is_key()) {
                        *result = result.call_method1("view", (&Torch::get(py)?.key,))?;
                    }
                }
                LAUNCHED.fetch_add(compiled.program.kernels().len(), Ordering::Relaxed);
                Ok(Ok(results))
            }
        }
    }
}
