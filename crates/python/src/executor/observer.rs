//! Tells `explain` what a run did. The run itself is the same whether it is observed or not.

use std::sync::atomic::{AtomicIsize, Ordering};

use pyo3::prelude::*;

use super::{Executor, Plan, Region};

static OBSERVERS: AtomicIsize = AtomicIsize::new(0);

/// Counts the observers of all threads. While there is none, no run asks for its own.
#[pyfunction]
pub fn add_observers(count: isize) {
    OBSERVERS.fetch_add(count, Ordering::Relaxed);
}

pub fn is_observed() -> bool {
    OBSERVERS.load(Ordering::Relaxed) > 0
}

/// A region, its operands, its plan, and why PyTorch ran it, if it did.
type RegionRun<'py> = (Bound<'py, Region>, Vec<Bound<'py, PyAny>>, Plan, Option<String>);

/// The observer of one run, if it has one, and the regions so far.
pub struct Watch<'py>(Option<(Bound<'py, PyAny>, Vec<RegionRun<'py>>)>);

impl<'py> Watch<'py> {
    pub fn start(host: &Bound<'py, PyAny>) -> PyResult<Self> {
        let observer = is_observed().then(|| host.call_method0("observer")).transpose()?;
        let Some(observer) = observer.filter(|x| !x.is_none()) else { return Ok(Watch(None)) };
        observer.call_method0("begin")?;
        Ok(Watch(Some((observer, Vec::new()))))
    }

    pub fn note<T>(
        &mut self,
        region: &Bound<'py, Region>,
        operands: impl Iterator<Item = PyResult<Bound<'py, PyAny>>>,
        plan: &Plan,
        launched: &PyResult<Result<T, &str>>,
        fault: Option<&str>,
    ) -> PyResult<()> {
        if let Some((_, runs)) = &mut self.0 {
            let reason = if let Ok(Err(reason)) = launched { Some(*reason) } else { fault };
            let operands = operands.collect::<PyResult<_>>()?;
            runs.push((region.clone(), operands, plan.clone(), reason.map(String::from)));
        }
        Ok(())
    }

    /// A run that was given up is left out, since another takes its place.
    pub fn finish(self, executor: &Bound<'py, Executor>, counts: bool) -> PyResult<()> {
        let Some((observer, runs)) = self.0 else { return Ok(()) };
        observer.call_method1("end", (executor, counts.then_some(runs))).map(drop)
    }
}
