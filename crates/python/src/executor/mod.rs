//! Runs a graph for every front end: its regions as kernels, and PyTorch's ops between them.

mod compiled;
mod draws;
mod judge;
mod observer;
mod region;
mod signature;

use std::cell::Cell;
use std::sync::{Arc, OnceLock};

pub use judge::{Judge, UNTRIED};
use observer::Watch;
pub use observer::{add_observers, is_observed};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyList;
use pyo3::{PyTraverseError, PyVisit};
use qfuse::Target;
use qfuse::log::{self, Stage};
use qfuse_calls::{self as calls, Arg, Id, Kind, Schedule};
use region::Settings;
pub use region::{Plan, Region, kernels_run};
use rustc_hash::{FxHashMap, FxHashSet};
use signature::{Signature, skew};

use crate::faults::{Fault, contained, is_late, late};
use crate::graph::{Graph, PyTorch, raised, write};
use crate::tensors::Few;

enum Action {
    Call(Id),
    Region(Py<Region>),
}

struct Step {
    action: Action,
    /// Whether it changes an input.
    writes: bool,
    /// The slots that nothing reads after it.
    spent: Vec<usize>,
}

/// A call's op, that op's name, its origin, why it isn't fused, and whether PyTorch runs a kernel for it.
type Unfused<'a> = (&'a Py<PyAny>, &'a str, usize, &'a str, bool);

/// The values of one run, by their slots. The inputs come first.
type Values<'py> = Few<Option<Bound<'py, PyAny>>>;

/// What a caller keeps if its inputs have one signature in every run: for each region that reads only
/// inputs, its first plan.
pub struct Remembered(Vec<OnceLock<Known>>);

struct Known {
    plan: Plan,
    /// The bytes that it reads.
    bytes: usize,
    /// What else it was made for. Only a GPU's operands have skews.
    settings: Settings,
    skews: Vec<u8>,
}

impl Known {
    fn holds(&self, settings: Settings, addresses: impl Iterator<Item = usize>) -> bool {
        self.settings == settings
            && self.skews.iter().zip(addresses).all(|(&own, at)| own == skew(at))
    }
}

/// How a run may go.
#[derive(Clone, Copy)]
enum Way<'a> {
    /// PyTorch runs the calls that aren't fused, and the regions that are declined.
    Whole,
    /// It ends, with nothing changed, where PyTorch would have to run anything. The inputs' addresses
    /// are given if their signature is the one that is remembered.
    KernelsOnly(Option<(&'a Remembered, &'a [usize])>),
}

/// A graph that is ready to run.
#[pyclass(frozen, subclass, module = "qfuse._native")]
pub struct Executor {
    schedule: Arc<Schedule>,
    host: Py<PyAny>,
    steps: Vec<Step>,
    /// By a node's id, the slot of its value. Those that stay inside a region have none.
    slots: Vec<usize>,
    slot_count: usize,
    input_count: usize,
    constants: Vec<(usize, Py<PyAny>)>,
    /// Whether PyTorch has no call to run, unless a region is declined, and a run can be given up.
    #[pyo3(get)]
    pub is_only_kernels: bool,
}

#[pymethods]
impl Executor {
    /// With a `refusal`, PyTorch runs every call for that reason.
    #[new]
    #[pyo3(signature = (graph, host, refusal=None))]
    fn new(graph: &Graph, host: Bound<PyAny>, refusal: Option<&str>) -> PyResult<Executor> {
        let (py, graph) = (host.py(), calls::Graph::clone(&graph.0));
        let schedule = Arc::new(match refusal {
            Some(reason) => Schedule::unfused(graph, reason),
            None => contained(|| calls::schedule(graph, &PyTorch::new(host.clone())))
                .map_err(Fault::new_err)?
                .map_err(raised)?,
        });
        log::show(Stage::Graph, || schedule.graph.to_string());
        log::show(Stage::Regions, || schedule.to_string());

        let graph = &schedule.graph;
        let (mut slots, mut slot_count) = (vec![usize::MAX; graph.capacity()], 0);
        let mut slot = |id: Id| {
            if slots[id.0] == usize::MAX {
                (slots[id.0], slot_count) = (slot_count, slot_count + 1);
            }
            slots[id.0]
        };
        let input_count = graph.inputs().map(&mut slot).fold(0, |_, last| last + 1);
        let mut constants = Vec::new();
        let mut read_later = FxHashSet::default();
        for (id, node) in graph.nodes() {
            match &node.kind {
                Kind::Constant(object, _) if !node.users.is_empty() => {
                    constants.push((slot(id), write::object(py, object)?.unbind()));
                }
                Kind::Output(_) => read_later.extend(node.sources.iter().map(|&id| slot(id))),
                _ => {}
            }
        }
        let mut steps = Vec::new();
        for step in schedule.steps.iter().rev() {
            let (action, touched) = match step {
                calls::Step::Call(id) => {
                    (Action::Call(*id), [&graph[*id].sources, &[*id][..]].concat())
                }
                calls::Step::Region(region) => (
                    Action::Region(Py::new(py, Region::new(&schedule, region, &host)?)?),
                    [&region.operands[..], &region.results].concat(),
                ),
            };
            let spent = touched.into_iter().map(&mut slot).filter(|&n| read_later.insert(n));
            let writes = match step {
                calls::Step::Call(id) => graph[*id].traits().mutates,
                calls::Step::Region(region) => {
                    region.nodes.iter().any(|&id| graph[id].traits().mutates)
                }
            };
            steps.push(Step { action, writes, spent: spent.collect() });
        }
        steps.reverse();
        // A region that writes or draws can't be taken back. If it is alone, it also sees all the
        // inputs that a written one might overlap.
        let is_kernels = |step: &Step| matches!(&step.action, Action::Region(region) if steps.len() == 1 || !(step.writes || region.get().draws));
        let is_only_kernels = !steps.is_empty() && steps.iter().all(is_kernels);
        let host = host.unbind();
        Ok(Executor {
            schedule,
            host,
            steps,
            slots,
            slot_count,
            input_count,
            constants,
            is_only_kernels,
        })
    }

    /// The results. It empties the list of inputs, so that each is freed early.
    fn __call__<'py>(
        this: &Bound<'py, Self>,
        inputs: &Bound<'py, PyList>,
    ) -> PyResult<Bound<'py, PyList>> {
        let values = inputs.iter().map(Some).collect();
        inputs.del_slice(0, inputs.len())?;
        PyList::new(this.py(), Self::run(this, values, Way::Whole)?.unwrap_or_default())
    }

    /// The results if kernels alone give them, and otherwise `None` with nothing changed. No mode of
    /// autograd's or autocast's can then make a difference.
    fn run_kernels<'py>(
        this: &Bound<'py, Self>,
        inputs: &Bound<'py, PyAny>,
    ) -> PyResult<Option<Bound<'py, PyList>>> {
        let values = inputs.try_iter()?.map(|input| input.map(Some)).collect::<PyResult<_>>()?;
        let results = Self::run(this, values, Way::KernelsOnly(None))?;
        results.map(|results| PyList::new(this.py(), results)).transpose()
    }

    fn unfused_calls(&self) -> PyResult<Vec<Unfused<'_>>> {
        let Schedule { graph, unfused, .. } = &*self.schedule;
        let calls = graph.calls().filter_map(|(id, call)| Some((id, call, unfused.get(&id)?)));
        calls
            .map(|(id, call, reason)| {
                let (op, origin) = (&write::target(&call.op)?.traced, graph[id].origin.0);
                Ok((op, call.op.name.as_str(), origin, reason.as_str(), graph.is_work(id)))
            })
            .collect()
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.host)
    }
}

impl Executor {
    pub fn remembered(&self) -> Remembered {
        Remembered(self.steps.iter().map(|_| OnceLock::new()).collect())
    }

    /// As `run_kernels`, without a look at the inputs once their plans are remembered.
    ///
    /// # Safety
    /// The inputs are plain tensors at these addresses. Their dtypes, devices, layouts and alignments
    /// are the same in every call with this `remembered`, which this executor made.
    pub unsafe fn run_remembered<'py>(
        this: &Bound<'py, Self>,
        inputs: impl Iterator<Item = Bound<'py, PyAny>>,
        addresses: &[usize],
        remembered: &Remembered,
    ) -> PyResult<Option<Few<Bound<'py, PyAny>>>> {
        Self::run(this, inputs.map(Some).collect(), Way::KernelsOnly(Some((remembered, addresses))))
    }

    fn run<'py>(
        this: &Bound<'py, Self>,
        inputs: Values<'py>,
        way: Way,
    ) -> PyResult<Option<Few<Bound<'py, PyAny>>>> {
        let (py, executor) = (this.py(), this.get());
        let mut watch = Watch::start(executor.host.bind(py))?;
        let has_written = Cell::new(false);
        let results = match (executor.run_steps(py, inputs, way, &mut watch, &has_written), way) {
            (Err(error), _) if has_written.get() => Err(late(py, error)),
            (Err(error), Way::KernelsOnly(_)) if can_be_retried(py, &error) => Ok(None),
            (results, _) => results,
        };
        watch.finish(this, !matches!(results, Ok(None)))?;
        results
    }

    fn run_steps<'py>(
        &self,
        py: Python<'py>,
        mut values: Values<'py>,
        way: Way,
        watch: &mut Watch<'py>,
        has_written: &Cell<bool>,
    ) -> PyResult<Option<Few<Bound<'py, PyAny>>>> {
        if values.len() != self.input_count {
            let message =
                format!("a graph takes {} inputs, not {}", self.input_count, values.len());
            return Err(PyValueError::new_err(message));
        }
        if !self.is_only_kernels && !matches!(way, Way::Whole) {
            return Ok(None);
        }
        values.resize(self.slot_count, None);
        for (slot, constant) in &self.constants {
            values[*slot] = Some(constant.bind(py).clone());
        }
        for (position, Step { action, writes, spent }) in self.steps.iter().enumerate() {
            match action {
                Action::Call(id) => {
                    let result = self.call(py, *id, &|id| self.value(&values, id))?;
                    values[self.slots[id.0]] = Some(result);
                }
                Action::Region(region) => {
                    let region = region.bind(py);
                    let Some(results) = self.run_region(region, position, &values, way, watch)?
                    else {
                        return Ok(None);
                    };
                    for (id, result) in region.get().calls.results.iter().zip(results) {
                        values[self.slots[id.0]] = Some(result);
                    }
                }
            }
            has_written.set(has_written.get() || *writes);
            spent.iter().for_each(|&slot| values[slot] = None);
        }
        let result = |arg| write::arg(py, arg, &|id| self.value(&values, id));
        match self.schedule.graph.results() {
            Arg::Group(_, results) => results.iter().map(result).collect::<PyResult<_>>().map(Some),
            one => Ok(Some([result(one)?].into_iter().collect())),
        }
    }

    fn value<'py>(&self, values: &Values<'py>, id: Id) -> PyResult<Bound<'py, PyAny>> {
        let value = values.get(self.slots[id.0]).and_then(Clone::clone);
        value.ok_or_else(|| Fault::new_err(format!("a fault in the compiler: {id} has no value")))
    }

    /// Has PyTorch run a call.
    fn call<'py>(
        &self,
        py: Python<'py>,
        id: Id,
        values: write::Values<'_, 'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let Some(call) = self.schedule.graph[id].call() else { return values(id) };
        let (args, kwargs) = write::arguments(py, call, values)?;
        write::target(&call.op)?.run.bind(py).call(args, Some(&kwargs))
    }

    fn run_region<'py>(
        &self,
        object: &Bound<'py, Region>,
        position: usize,
        values: &Values<'py>,
        way: Way,
        watch: &mut Watch<'py>,
    ) -> PyResult<Option<Few<Bound<'py, PyAny>>>> {
        let (py, region) = (object.py(), object.get());
        let slots = || region.calls.operands.iter().map(|id| self.slots[id.0]);
        let operands = || region.calls.operands.iter().map(|&id| self.value(values, id));
        let memory = match way {
            Way::KernelsOnly(Some((Remembered(plans), addresses))) => {
                Some((&plans[position], addresses))
            }
            _ => None,
        };
        let (found, mut signature);
        let settings = region.settings(py)?;
        let remembered = memory.and_then(|(known, addresses)| {
            let holds = known.get()?.holds(settings, slots().map(|slot| addresses[slot]));
            known.get().filter(|_| holds).map(|known| (known, addresses))
        });
        let (plan, bytes, mut addresses): (_, _, Few<usize>) = match remembered {
            Some((known, addresses)) => {
                (&known.plan, known.bytes, slots().map(|slot| addresses[slot]).collect())
            }
            _ => {
                signature = Signature::default();
                found = region.plan_for(
                    py,
                    &operands().collect::<PyResult<Few<_>>>()?,
                    settings,
                    &mut signature,
                )?;
                if let Some((known, _)) = memory
                    && found.is_compiled()
                    && slots().all(|slot| slot < self.input_count)
                {
                    let on_gpu = signature
                        .addresses()
                        .into_iter()
                        .filter(|_| matches!(region.target, Target::Cuda(_)));
                    let skews = on_gpu.map(skew).collect();
                    known.get_or_init(|| Known {
                        plan: found.clone(),
                        bytes: signature.bytes,
                        settings,
                        skews,
                    });
                }
                (&found, signature.bytes, signature.addresses())
            }
        };
        let operand = |n: usize| self.value(values, region.calls.operands[n]);
        // SAFETY: the plan was found by the signature of these operands, now or in an earlier run for
        // which `run_remembered`'s caller vouches. `values` and `signature` outlive the call.
        let launched =
            unsafe { region.launch(py, plan, settings, (&operand, &mut addresses), bytes) };
        let fault = launched.as_ref().err().filter(|error| error.is_instance_of::<Fault>(py));
        let fault = fault.map(|error| error.value(py).to_string());
        watch.note(object, operands(), plan, &launched, fault.as_deref())?;
        let failure = match (launched, way) {
            (Ok(Ok(results)), _) => return Ok(Some(results)),
            (Err(error), _) if !can_be_retried(py, &error) => return Err(error),
            (_, Way::KernelsOnly(_)) => return Ok(None),
            (launched, Way::Whole) => launched.err().filter(|_| fault.is_none()),
        };
        if let Some(fault) = fault.as_deref().or(plan.fault()) {
            self.host.call_method1(py, "report", ("a region", fault))?;
        }
        let mut made: FxHashMap<Id, Bound<PyAny>> = FxHashMap::default();
        let mut has_written = false;
        for &id in &region.calls.nodes {
            let value = |id| made.get(&id).cloned().map_or_else(|| self.value(values, id), Ok);
            let result = self.call(py, id, &value);
            made.insert(
                id,
                result.map_err(|error| if has_written { late(py, error) } else { error })?,
            );
            has_written |= self.schedule.graph[id].traits().mutates;
        }
        // If a check has failed, such as on an index, eager has by now raised its own error for that.
        match failure {
            Some(error) if !has_written => Err(error),
            _ => Ok(Some(region.calls.results.iter().map(|id| made[id].clone()).collect())),
        }
    }
}

/// Whether a region has failed in a way that has changed nothing, and that PyTorch may not.
fn can_be_retried(py: Python, error: &PyErr) -> bool {
    error.is_instance_of::<PyRuntimeError>(py) && !is_late(error.value(py))
}
