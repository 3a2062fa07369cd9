//! The log readers. Graphs cross as JSON, and reading releases the interpreter.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use qfuse_logs::{Error, Reader};

pyo3::create_exception!(qfuse._native, LogError, PyValueError, "A log can't be read.");

/// How long reading goes on between two looks for a signal such as Ctrl-C.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// Runs `read` without the interpreter, giving it a function that says whether to go on.
fn interruptibly<T: Send>(
    py: Python<'_>,
    read: impl Send + FnOnce(&mut dyn FnMut() -> bool) -> Result<T, Error>,
) -> PyResult<T> {
    let mut signalled = Ok(());
    let result = py.detach(|| {
        let mut checked = Instant::now();
        crate::faults::contained(|| {
            read(&mut || {
                if checked.elapsed() >= SIGNAL_INTERVAL {
                    signalled = Python::attach(|py| py.check_signals());
                    checked = Instant::now();
                }
                signalled.is_ok()
            })
        })
    });
    signalled?;
    result.map_err(LogError::new_err)?.map_err(|error| LogError::new_err(error.to_string()))
}

/// An iterator over the distinct graphs of a file, a folder or standard input, each as JSON.
#[pyclass(frozen, module = "qfuse._native")]
pub struct LogReader {
    reader: Mutex<Reader>,
    whole: bool,
}

impl LogReader {
    /// To be called without the interpreter, which the holder of the lock may be waiting for.
    fn reader(&self) -> MutexGuard<'_, Reader> {
        self.reader.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl LogReader {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, whole: bool) -> PyResult<Self> {
        Ok(Self { reader: Mutex::new(interruptibly(py, |_| Reader::open(path))?), whole })
    }

    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<String>> {
        interruptibly(py, |proceed| {
            Ok(self.reader().next_while(proceed)?.map(|graph| graph.to_json(self.whole)))
        })
    }

    /// What was skipped so far.
    #[getter]
    fn warnings(&self, py: Python<'_>) -> Vec<String> {
        py.detach(|| self.reader().warnings().to_vec())
    }
}

/// The distinct graphs in a string, each as JSON.
#[pyfunction]
pub fn read_log_text(
    py: Python<'_>,
    text: &Bound<'_, pyo3::types::PyString>,
) -> PyResult<Vec<String>> {
    // Undecodable bytes reach a Python string as lone surrogates.
    let mut reader = Reader::from_text(&text.to_string_lossy());
    interruptibly(py, |proceed| {
        let graphs = std::iter::from_fn(|| reader.next_while(&mut *proceed).transpose());
        graphs.map(|graph| Ok(graph?.to_json(true))).collect()
    })
}

/// The IR of each `<GRAPH_EXPORT>` block in a log.
#[pyfunction]
pub fn extract_torchscript(py: Python<'_>, path: PathBuf) -> PyResult<Vec<String>> {
    interruptibly(py, |proceed| qfuse_logs::torchscript_exports(path, proceed))
}
