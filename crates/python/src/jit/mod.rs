//! The call path of `qfuse.jit`: describe the arguments, find a trace whose guards hold, run it.
//!
//! Recording is Python's part, and happens in the `miss` callback.

mod guards;
mod key;
mod race;
mod trace;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit};
use rustc_hash::FxHashMap;

pub use guards::Guards;
pub use key::Key;
use key::{Description, Undescribed};
use race::Turn;
pub use trace::Trace;

use crate::tensors::Torch;

/// A function keeps the keys that were used last, and the latest traces of each.
const KEPT_KEYS: usize = 256;
const KEPT_TRACES: usize = 32;
/// A value that Python read is checked by running kernels, so few traces may fail that way in a call.
const MOST_MISMATCHES: usize = 8;

struct Entry {
    /// The latest first.
    traces: Vec<Py<Trace>>,
    hits: AtomicU64,
    last_use: AtomicU64,
}

type Entries = FxHashMap<Vec<u64>, Arc<Entry>>;

/// What a call depends on apart from its arguments, as functions without parameters.
#[derive(FromPyObject)]
struct Context {
    /// Their results are part of every key.
    settings: Vec<Py<PyAny>>,
    /// These are false as a rule. If one isn't, `describe_modes` gives more of the key, or else
    /// `None` or a reason if the function must run as it is.
    mode_flags: Vec<Py<PyAny>>,
    describe_modes: Py<PyAny>,
    /// Whether the call will be repeated, and must then take the same way. It isn't without hooks.
    saving_hooks: Py<PyAny>,
    is_checkpointed: Py<PyAny>,
}

/// The traces of one function.
#[pyclass(frozen, module = "qfuse._native")]
pub struct Traces {
    function: Py<PyAny>,
    /// Called with a key, or with `None` or a reason if there is none, and the arguments.
    miss: Py<PyAny>,
    context: Context,
    entries: Mutex<Entries>,
    hits: AtomicU64,
    /// How many of the next calls go straight to the function.
    bypassed: AtomicU64,
}

#[pymethods]
impl Traces {
    #[new]
    fn new(function: Py<PyAny>, miss: Py<PyAny>, context: Context) -> Traces {
        let (entries, hits, bypassed) = Default::default();
        Traces { function, miss, context, entries, hits, bypassed }
    }

    /// How many calls a trace has served.
    #[getter]
    fn hits(&self) -> u64 {
        self.hits.load(Ordering::Relaxed)
    }

    fn __len__(&self) -> usize {
        self.entries().len()
    }

    /// Has the next calls run the function as it is, without a look at their arguments.
    fn bypass(&self, calls: u64) {
        self.bypassed.store(calls, Ordering::Relaxed);
    }

    fn call<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = args.py();
        let eagerly =
            || self.function.bind(py).call(args, Some(kwargs).filter(|given| !given.is_empty()));
        let is_observed = crate::executor::is_observed();
        if let Some(left) = self.bypassed.load(Ordering::Relaxed).checked_sub(1)
            && !is_observed
            && !self.is_checkpointed(py)?
        {
            self.bypass(left);
            return eagerly();
        }
        let (start, miss) = (Instant::now(), self.miss.bind(py));
        let mut call = match self.describe(args, kwargs) {
            Ok(Some(call)) => call,
            Ok(None) => return miss.call1((py.None(), args, kwargs)),
            Err(Undescribed::Because(reason)) => return miss.call1((reason, args, kwargs)),
            Err(Undescribed::Raised(error)) => return Err(error),
        };
        let entry = self.entries().get(&*call.words).cloned();
        let (words, tensors) = (call.words.len(), call.tensors.len());
        let (mut changed, mut mismatches, mut is_slower) = (None, 0, false);
        for (entry, trace) in entry.iter().flat_map(|e| e.traces.iter().map(move |t| (e, t.get())))
        {
            match trace.admit(py, [args, kwargs], &mut call)? {
                Err(failure) => changed = changed.or(Some(failure)),
                Ok(objects) => match trace.race.turn(is_observed, || self.is_checkpointed(py))? {
                    Turn::Lost => is_slower = true,
                    Turn::TimedEager => return trace.race.time_eager(eagerly),
                    turn => match trace.serve(py, &call, objects)? {
                        None => mismatches += 1,
                        Some(result) => {
                            trace.race.replayed(turn, start);
                            entry.hits.fetch_add(1, Ordering::Relaxed);
                            let hits = self.hits.fetch_add(1, Ordering::Relaxed);
                            entry.last_use.store(hits, Ordering::Relaxed);
                            return Ok(result);
                        }
                    },
                },
            }
            call.words.truncate(words);
            call.tensors.truncate(tensors);
            call.addresses.truncate(tensors);
            if is_slower || mismatches == MOST_MISMATCHES {
                break;
            }
        }
        let hits = entry.map_or(0, |entry| entry.hits.load(Ordering::Relaxed));
        miss.call1((call.into_key(hits, changed, is_slower)?, args, kwargs))
    }

    fn add(&self, key: &Key, trace: Py<Trace>, py: Python) {
        let mut entries = self.entries();
        let old = entries.remove(&key.words);
        let older = old.iter().flat_map(|entry| &entry.traces).map(|trace| trace.clone_ref(py));
        let entry = Entry {
            traces: [trace].into_iter().chain(older).take(KEPT_TRACES).collect(),
            hits: key.hits.into(),
            last_use: self.hits().into(),
        };
        let stalest =
            entries.iter().min_by_key(|(_, entry)| entry.last_use.load(Ordering::Relaxed));
        let stalest =
            stalest.filter(|_| entries.len() >= KEPT_KEYS).map(|(words, _)| words.clone());
        let evicted = stalest.and_then(|words| entries.remove(&words));
        entries.insert(key.words.clone(), Arc::new(entry));
        // Dropping an entry can run Python code, which may call this function again.
        drop(entries);
        drop((old, evicted));
    }

    fn forget(&self, key: &Key) {
        let removed = self.entries().remove(&key.words);
        drop(removed);
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.function)?;
        visit.call(&self.miss)?;
        for entry in self.entries.try_lock().iter().flat_map(|entries| entries.values()) {
            entry.traces.iter().try_for_each(|trace| visit.call(trace))?;
        }
        Ok(())
    }
}

impl Traces {
    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_checkpointed(&self, py: Python) -> PyResult<bool> {
        let holds = |ask: &Py<PyAny>| ask.bind(py).call0()?.is_truthy();
        Ok(holds(&self.context.saving_hooks)? && holds(&self.context.is_checkpointed)?)
    }

    fn describe<'a, 'py: 'a>(
        &'a self,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
    ) -> Result<Option<Description<'a, 'py>>, Undescribed> {
        let py = args.py();
        let mut call = Description::new(Torch::get(py)?);
        for flag in &self.context.mode_flags {
            if flag.bind(py).call0()?.is_truthy()? {
                let modes = self.context.describe_modes.bind(py).call0()?;
                if modes.is_none() {
                    return Ok(None);
                }
                if let Ok(reason) = modes.cast::<PyString>() {
                    return Err(Undescribed::Because(reason.to_string()));
                }
                call.add(&modes, 0)?;
                break;
            }
        }
        for setting in &self.context.settings {
            call.words.push(setting.bind(py).call0()?.as_ptr() as u64);
        }
        call.add(args, 0)?;
        call.add(kwargs, 0)?;
        Ok(Some(call))
    }
}
