//! Guards on Python state, as a straight-line program that starts from a call's arguments.
//!
//! Each step reads from a constant or from a register, and checks what it finds. An object that
//! later steps read from is checked by its class and put in a register. So guards hold no argument,
//! and they pass for any objects that are alike in all that the call read.

use std::ptr::null_mut;

use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyList, PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit, ffi, intern};

use crate::tensors::Few;

enum Source {
    Register(usize),
    Constant(Py<PyAny>),
}

enum Check {
    Any,
    Is(Py<PyAny>),
    /// Of an immutable class whose comparison runs no Python code.
    Equals(Py<PyAny>),
    /// The object in this register.
    Again(usize),
    /// Any instance of exactly this class. One that is `unique` is in no other such register.
    New {
        register: usize,
        class: Py<PyAny>,
        unique: bool,
    },
}

enum Access {
    Itself(Check),
    /// What a function gives for the source. `NotImplemented` stands for an error.
    Call(Py<PyAny>, Check),
    /// The attribute of this name, or `NotImplemented`.
    Attribute(Py<PyString>, Check),
    /// A dict's entry, or `NotImplemented`.
    Entry(Py<PyAny>, Check),
    /// All keys and values of a dict, in order.
    Entries(Vec<(Check, Check)>),
    /// The keys of a class's dict.
    Keys(Keys),
    /// All items of a tuple or a list.
    Items(Vec<Check>),
}

/// A dict adds each key after all the others, and that of a class is never cleared. So its keys are
/// taken to be as they were if their number is, and the last is in its place.
struct Keys {
    count: usize,
    /// The last key, and the position from which `PyDict_Next` finds it.
    last: Option<(Py<PyAny>, isize)>,
}

impl Keys {
    fn of(entries: &Bound<PyDict>) -> Keys {
        let (mut last, mut position) = (None, 0);
        while let (from, Some((key, _))) = (position, next_entry(entries, &mut position)) {
            last = Some((key.to_owned().unbind(), from));
        }
        Keys { count: entries.len(), last }
    }

    fn are_those_of(&self, entries: &Bound<PyDict>) -> bool {
        let is_last = |(key, from): &(Py<PyAny>, isize)| {
            let mut position = *from;
            next_entry(entries, &mut position).is_some_and(|(found, _)| found.is(key))
                && next_entry(entries, &mut position).is_none()
        };
        entries.len() == self.count && self.last.as_ref().is_none_or(is_last)
    }
}

/// The references are good until Python code runs, which none of its callers lets happen.
#[inline]
fn next_entry<'a, 'py>(
    entries: &'a Bound<'py, PyDict>,
    position: &mut isize,
) -> Option<(Borrowed<'a, 'py, PyAny>, Borrowed<'a, 'py, PyAny>)> {
    let (py, mut key, mut value) = (entries.py(), null_mut(), null_mut());
    // SAFETY: this is a dict, the interpreter is held, and the call checks the position. If it finds
    // an entry, it fills in two live references.
    unsafe {
        (ffi::PyDict_Next(entries.as_ptr(), position, &mut key, &mut value) != 0)
            .then(|| (Borrowed::from_ptr(py, key), Borrowed::from_ptr(py, value)))
    }
}

struct Step {
    source: Source,
    access: Access,
    /// What the user calls the thing that is read.
    label: Py<PyAny>,
}

/// A source as a register's number or as a constant in a tuple, an access by its name, its operand,
/// its checks, and a label.
type StepSpec<'py> = (Bound<'py, PyAny>, String, Py<PyAny>, Vec<Bound<'py, PyAny>>, Py<PyAny>);

impl Check {
    fn new(spec: &Bound<PyAny>) -> PyResult<Check> {
        if spec.is_none() {
            return Ok(Check::Any);
        }
        let operand = spec.get_item(1)?;
        Ok(match spec.get_item(0)?.extract::<String>()?.as_str() {
            "is" => Check::Is(operand.unbind()),
            "equals" => Check::Equals(operand.unbind()),
            "again" => Check::Again(operand.extract()?),
            kind @ ("unique" | "new") => Check::New {
                register: operand.extract()?,
                class: spec.get_item(2)?.unbind(),
                unique: kind == "unique",
            },
            other => return Err(PyValueError::new_err(format!("unknown check `{other}`"))),
        })
    }

    fn held(&self) -> Option<&Py<PyAny>> {
        match self {
            Check::Is(object) | Check::Equals(object) | Check::New { class: object, .. } => {
                Some(object)
            }
            Check::Any | Check::Again(_) => None,
        }
    }
}

impl Step {
    fn new((source, access, operand, checks, label): StepSpec) -> PyResult<Step> {
        let mut checks = checks.iter().map(Check::new).collect::<PyResult<Vec<_>>>()?.into_iter();
        let access = match access.as_str() {
            "itself" => Access::Itself(checks.next().unwrap_or(Check::Any)),
            "call" => Access::Call(operand, checks.next().unwrap_or(Check::Any)),
            "attribute" => Access::Attribute(
                operand.extract(source.py())?,
                checks.next().unwrap_or(Check::Any),
            ),
            "entry" => Access::Entry(operand, checks.next().unwrap_or(Check::Any)),
            "entries" => {
                Access::Entries(std::iter::from_fn(|| checks.next().zip(checks.next())).collect())
            }
            "keys" => Access::Keys(Keys::of(operand.bind(source.py()).cast()?)),
            "items" => Access::Items(checks.collect()),
            _ => return Err(PyValueError::new_err(format!("unknown access `{access}`"))),
        };
        let source = match source.cast::<PyTuple>() {
            Ok(constant) => Source::Constant(constant.get_item(0)?.unbind()),
            Err(_) => Source::Register(source.extract()?),
        };
        Ok(Step { source, access, label })
    }
}

/// A guard that doesn't hold.
pub struct Failure<'py> {
    pub label: Bound<'py, PyAny>,
    /// It stays the same while the state that failed the guard does.
    pub digest: isize,
}

/// The objects that one run of the guards has found.
pub struct Registers<'py> {
    objects: Few<Option<Bound<'py, PyAny>>>,
    unique: Few<*mut ffi::PyObject>,
}

impl<'py> Registers<'py> {
    pub fn get(&self, register: usize) -> PyResult<&Bound<'py, PyAny>> {
        let found = self.objects.get(register).and_then(Option::as_ref);
        found.ok_or_else(|| PyValueError::new_err("a guard reads an empty register"))
    }

    /// It runs no Python code, so a dict can't change while its entries are checked.
    #[inline]
    fn passes(&mut self, check: &Check, found: &Bound<'py, PyAny>) -> bool {
        match check {
            Check::Any => true,
            Check::Is(expected) => found.is(expected),
            Check::Equals(expected) => {
                found.is(expected) || is_equal(found, expected.bind(found.py()))
            }
            Check::Again(register) => self.get(*register).is_ok_and(|known| known.is(found)),
            Check::New { register, class, unique } => {
                if self.objects.len() <= *register {
                    self.objects.resize(register + 1, None);
                }
                self.objects[*register] = Some(found.clone());
                self.unique.extend(unique.then_some(found.as_ptr()));
                found.get_type_ptr().cast() == class.as_ptr()
            }
        }
    }

    fn check(
        &mut self,
        check: &Check,
        found: &Bound<'py, PyAny>,
        label: &Bound<'py, PyAny>,
    ) -> Option<Failure<'py>> {
        (!self.passes(check, found)).then(|| failure(check, found, label))
    }

    fn check_entries(
        &mut self,
        checks: &[(Check, Check)],
        entries: &Bound<'py, PyDict>,
        label: &Bound<'py, PyAny>,
    ) -> Option<Failure<'py>> {
        if entries.len() != checks.len() {
            return Some(Failure { label: label.clone(), digest: entries.len() as isize });
        }
        let mut position = 0;
        for (of_key, of_value) in checks {
            let (key, value) = next_entry(entries, &mut position)?;
            if !self.passes(of_key, &key) {
                return Some(failure(of_key, &key, label));
            }
            if !self.passes(of_value, &value) {
                return Some(failure(of_value, &value, &key));
            }
        }
        None
    }

    fn check_items(
        &mut self,
        checks: &[Check],
        mut items: impl ExactSizeIterator<Item = Bound<'py, PyAny>>,
        label: &Bound<'py, PyAny>,
    ) -> Option<Failure<'py>> {
        if items.len() != checks.len() {
            return Some(Failure { label: label.clone(), digest: items.len() as isize });
        }
        checks.iter().find_map(|check| self.check(check, &items.next()?, label))
    }
}

fn is_equal(found: &Bound<PyAny>, expected: &Bound<PyAny>) -> bool {
    if found.get_type_ptr() != expected.get_type_ptr() {
        return false;
    }
    match (found.cast_exact::<PyFloat>(), expected.cast_exact::<PyFloat>()) {
        (Ok(a), Ok(b)) => a.value().to_bits() == b.value().to_bits(),
        _ => found.eq(expected).unwrap_or(false),
    }
}

#[cold]
fn failure<'py>(
    check: &Check,
    found: &Bound<'py, PyAny>,
    label: &Bound<'py, PyAny>,
) -> Failure<'py> {
    let by_value = match check {
        Check::Equals(expected) => expected.bind(found.py()).get_type().is(found.get_type()),
        _ => false,
    };
    let digest = by_value.then(|| found.hash().ok()).flatten().unwrap_or(found.as_ptr() as isize);
    Failure { label: label.clone(), digest }
}

/// All that a call read of Python's state.
#[pyclass(frozen, module = "qfuse._native")]
pub struct Guards {
    steps: Vec<Step>,
    registers: usize,
    /// The sorted addresses of the objects that the steps hold, and that no `unique` register may.
    pinned: Vec<usize>,
}

#[pymethods]
impl Guards {
    #[new]
    fn new(steps: Vec<StepSpec>, registers: usize, mut pinned: Vec<usize>) -> PyResult<Guards> {
        let steps = steps.into_iter().map(Step::new).collect::<PyResult<_>>()?;
        pinned.sort_unstable();
        Ok(Guards { steps, registers, pinned })
    }

    /// The label of the first guard that fails for these roots, if one does.
    fn changed<'py>(&self, roots: &Bound<'py, PyTuple>) -> PyResult<Option<Bound<'py, PyAny>>> {
        Ok(self.run(roots.py(), roots.iter())?.err().map(|failure| failure.label))
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        for Step { source, access, .. } in &self.steps {
            if let Source::Constant(object) = source {
                visit.call(object)?;
            }
            match access {
                Access::Itself(check) | Access::Attribute(_, check) => visit.call(check.held())?,
                Access::Call(operand, check) | Access::Entry(operand, check) => {
                    visit.call(operand)?;
                    visit.call(check.held())?;
                }
                Access::Entries(checks) => checks
                    .iter()
                    .flat_map(|(key, value)| [key, value])
                    .try_for_each(|check| visit.call(check.held()))?,
                Access::Keys(_) => {}
                Access::Items(checks) => {
                    checks.iter().try_for_each(|check| visit.call(check.held()))?
                }
            }
        }
        Ok(())
    }
}

impl Guards {
    /// The roots fill the first registers.
    pub fn run<'py>(
        &self,
        py: Python<'py>,
        roots: impl Iterator<Item = Bound<'py, PyAny>>,
    ) -> PyResult<Result<Registers<'py>, Failure<'py>>> {
        let mut registers = Registers {
            objects: Few::with_capacity(self.registers),
            unique: Few::with_capacity(self.registers),
        };
        registers.objects.extend(roots.map(Some));
        let absent = py.NotImplemented().into_bound(py);
        let or_absent = |read: PyResult<Bound<'py, PyAny>>| match read {
            Err(error) if error.is_instance_of::<PyException>(py) => Ok(absent.clone()),
            value_or_interrupt => value_or_interrupt,
        };
        for Step { source, access, label } in &self.steps {
            let label = label.bind(py);
            let found;
            let source = match source {
                Source::Constant(object) => object.bind(py),
                Source::Register(register) => {
                    found = registers.get(*register)?.clone();
                    &found
                }
            };
            let failure = match access {
                Access::Itself(check) => registers.check(check, source, label),
                Access::Call(read, check) => {
                    registers.check(check, &or_absent(read.bind(py).call1((source,)))?, label)
                }
                Access::Attribute(name, check) => {
                    registers.check(check, &or_absent(source.getattr(name))?, label)
                }
                Access::Entry(key, check) => {
                    let value = source.cast::<PyDict>()?.get_item(key)?;
                    registers.check(check, value.as_ref().unwrap_or(&absent), label)
                }
                Access::Entries(checks) => registers.check_entries(checks, source.cast()?, label),
                Access::Keys(keys) => (!keys.are_those_of(source.cast()?)).then(|| Failure {
                    label: label.clone(),
                    digest: source.len().unwrap_or(0) as isize,
                }),
                Access::Items(checks) => match source.cast::<PyTuple>() {
                    Ok(items) => registers.check_items(checks, items.iter(), label),
                    Err(_) => registers.check_items(checks, source.cast::<PyList>()?.iter(), label),
                },
            };
            if let Some(failure) = failure {
                return Ok(Err(failure));
            }
        }
        registers.unique.sort_unstable();
        let is_pinned = |&object: &*mut _| self.pinned.binary_search(&(object as usize)).is_ok();
        if registers.unique.windows(2).any(|pair| pair[0] == pair[1])
            || registers.unique.iter().any(is_pinned)
        {
            let label = intern!(py, "which objects are the same").clone().into_any();
            return Ok(Err(Failure { label, digest: 0 }));
        }
        Ok(Ok(registers))
    }
}
