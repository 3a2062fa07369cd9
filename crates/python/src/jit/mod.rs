//! The call path of `qfuse.jit`: describe the arguments, find a trace whose guards hold, run it.
//!
//! Recording is Python's part, and happens in the `miss` callback.

mod key;
mod trace;

use std::sync::atomic::{AtomicIsize, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit};
use rustc_hash::FxHashMap;

pub use key::Key;
use key::{Description, Undescribed};
use trace::Served;
pub use trace::Trace;

use crate::tensors::Torch;

/// A function keeps the keys that were used last, and the latest traces of each.
const KEPT_KEYS: usize = 256;
const KEPT_TRACES: usize = 8;

static OBSERVERS: AtomicIsize = AtomicIsize::new(0);

/// Counts the `explain` calls under way. While there is one, every replay goes through Python.
#[pyfunction]
pub fn add_observers(count: isize) {
    OBSERVERS.fetch_add(count, Ordering::Relaxed);
}

struct Entry {
    /// The latest first.
    traces: Vec<Py<Trace>>,
    /// These keep the addresses in the key from being reused.
    objects: Vec<Py<PyAny>>,
    hits: AtomicU64,
    last_use: AtomicU64,
}

type Entries = FxHashMap<Vec<u64>, Arc<Entry>>;

/// The traces of one function.
#[pyclass(frozen, module = "qfuse._native")]
pub struct Traces {
    /// Called with a key, or with `None` or a reason if there is none, and the arguments.
    miss: Py<PyAny>,
    parts_of: Py<PyAny>,
    /// Functions whose results are part of every key.
    settings: Vec<Py<PyAny>>,
    /// Functions that are false as a rule. If one isn't, `ambience` is called for more of the key,
    /// and gives `None` if the function must run as it is.
    alarms: Vec<Py<PyAny>>,
    ambience: Py<PyAny>,
    entries: Mutex<Entries>,
    hits: AtomicU64,
}

#[pymethods]
impl Traces {
    #[new]
    fn new(
        miss: Py<PyAny>,
        parts_of: Py<PyAny>,
        settings: Vec<Py<PyAny>>,
        alarms: Vec<Py<PyAny>>,
        ambience: Py<PyAny>,
    ) -> Traces {
        let (entries, hits) = Default::default();
        Traces { miss, parts_of, settings, alarms, ambience, entries, hits }
    }

    /// How many calls a trace has served.
    #[getter]
    fn hits(&self) -> u64 {
        self.hits.load(Ordering::Relaxed)
    }

    fn __len__(&self) -> usize {
        self.entries().len()
    }

    fn call<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, miss) = (args.py(), self.miss.bind(args.py()));
        let mut call = match self.describe(args, kwargs) {
            Ok(Some(call)) => call,
            Ok(None) => return miss.call1((py.None(), args, kwargs)),
            Err(Undescribed::Because(reason)) => return miss.call1((reason, args, kwargs)),
            Err(Undescribed::Raised(error)) => return Err(error),
        };
        let entry = self.entries().get(&call.words).cloned();
        let (words, tensors, mut changed) = (call.words.len(), call.tensors.len(), None);
        let directly = OBSERVERS.load(Ordering::Relaxed) == 0;
        for (entry, trace) in entry.iter().flat_map(|e| e.traces.iter().map(move |t| (e, t))) {
            match trace.get().serve(py, &mut call, directly)? {
                Served::With(result) => {
                    entry.hits.fetch_add(1, Ordering::Relaxed);
                    entry
                        .last_use
                        .store(self.hits.fetch_add(1, Ordering::Relaxed), Ordering::Relaxed);
                    return Ok(result);
                }
                Served::Not(key) => changed = changed.or(key.map(Bound::unbind)),
            }
            call.words.truncate(words);
            call.tensors.truncate(tensors);
            call.addresses.truncate(tensors);
        }
        let hits = entry.map_or(0, |entry| entry.hits.load(Ordering::Relaxed));
        miss.call1((call.into_key(hits, changed)?, args, kwargs))
    }

    /// Whether the arguments still hold what they held when the key was made.
    fn is_unchanged(&self, key: &Key, args: &Bound<PyTuple>, kwargs: &Bound<PyDict>) -> bool {
        self.describe(args, kwargs).ok().flatten().is_some_and(|call| {
            call.words == key.words && call.tensors.iter().zip(&key.tensors).all(|(a, b)| a.is(b))
        })
    }

    fn add(&self, key: &Key, trace: Py<Trace>, py: Python) {
        let mut entries = self.entries();
        let old = entries.remove(&key.words);
        let older = old.iter().flat_map(|entry| &entry.traces).map(|trace| trace.clone_ref(py));
        let entry = Entry {
            traces: [trace].into_iter().chain(older).take(KEPT_TRACES).collect(),
            objects: key.objects.iter().map(|object| object.clone_ref(py)).collect(),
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
        visit.call(&self.miss)?;
        for entry in self.entries.try_lock().iter().flat_map(|entries| entries.values()) {
            entry.traces.iter().try_for_each(|trace| visit.call(trace))?;
            entry.objects.iter().try_for_each(|object| visit.call(object))?;
        }
        Ok(())
    }
}

impl Traces {
    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn describe<'a, 'py: 'a>(
        &'a self,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
    ) -> Result<Option<Description<'a, 'py>>, Undescribed> {
        let py = args.py();
        let mut call = Description::new(Torch::get(py)?, self.parts_of.bind(py));
        for alarm in &self.alarms {
            if alarm.bind(py).call0()?.is_truthy()? {
                let ambience = self.ambience.bind(py).call0()?;
                if ambience.is_none() {
                    return Ok(None);
                }
                call.add(&ambience, 0)?;
                break;
            }
        }
        for setting in &self.settings {
            call.words.push(setting.bind(py).call0()?.as_ptr() as u64);
        }
        call.add(args, 0)?;
        call.add(kwargs, 0)?;
        Ok(Some(call))
    }
}
