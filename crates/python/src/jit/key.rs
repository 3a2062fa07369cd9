//! Describes a call's arguments as words, which are quick to hash and to compare.

use std::hash::BuildHasher;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use rustc_hash::FxBuildHasher;

use crate::tensors::{Metadata, Torch};

/// Arguments that are nested deeper than this probably contain themselves.
const DEEPEST: usize = 32;

/// The first word of a description. A sequence starts with its type's address, which is larger.
#[repr(u64)]
enum Tag {
    Tensor,
    /// A tensor that has been described already.
    Again,
    Int,
    Float,
    Text,
    Attributes,
    Object,
}

/// Why some arguments have no description.
pub enum Undescribed {
    Because(String),
    Raised(PyErr),
}

impl From<PyErr> for Undescribed {
    fn from(error: PyErr) -> Undescribed {
        Undescribed::Raised(error)
    }
}

impl From<Undescribed> for PyErr {
    fn from(undescribed: Undescribed) -> PyErr {
        match undescribed {
            Undescribed::Because(reason) => pyo3::exceptions::PyValueError::new_err(reason),
            Undescribed::Raised(error) => error,
        }
    }
}

pub struct Description<'a, 'py> {
    pub words: Vec<u64>,
    /// Each distinct tensor, and its address.
    pub tensors: Vec<Bound<'py, PyAny>>,
    pub addresses: Vec<usize>,
    /// The objects that are described by their address, which must therefore be kept alive.
    objects: Vec<Bound<'py, PyAny>>,
    torch: &'a Torch,
    /// Gives the parts by which another object is told apart, or `None` if that is its identity.
    parts_of: &'a Bound<'py, PyAny>,
}

impl<'a, 'py> Description<'a, 'py> {
    pub fn new(torch: &'a Torch, parts_of: &'a Bound<'py, PyAny>) -> Self {
        Description {
            words: Vec::with_capacity(64),
            tensors: Vec::with_capacity(8),
            addresses: Vec::with_capacity(8),
            objects: Vec::new(),
            torch,
            parts_of,
        }
    }

    pub fn into_key(self, hits: u64, changed: Option<Py<PyAny>>) -> PyResult<Key> {
        let mut alone = Description::new(self.torch, self.parts_of);
        self.tensors.iter().try_for_each(|tensor| alone.add_tensor(tensor))?;
        let unbound = |all: Vec<Bound<PyAny>>| all.into_iter().map(Bound::unbind).collect();
        Ok(Key {
            words: self.words,
            tensor_words: alone.words,
            tensors: unbound(self.tensors),
            objects: unbound(self.objects),
            hits,
            changed,
        })
    }

    pub fn add(&mut self, value: &Bound<'py, PyAny>, depth: usize) -> Result<(), Undescribed> {
        if depth > DEEPEST {
            return Err(Undescribed::Because("its arguments are nested too deeply".into()));
        }
        if self.torch.is_plain_tensor(value) {
            let known = self.tensors.len();
            self.add_tensor(value)?;
            return if self.tensors.len() > known {
                self.add_attributes(value, depth)
            } else {
                Ok(())
            };
        }
        let is_builtin = value.is_exact_instance_of::<PyTuple>()
            || value.is_exact_instance_of::<PyDict>()
            || value.is_exact_instance_of::<PyList>();
        let is_container = value.is_instance_of::<PyTuple>()
            || value.is_instance_of::<PyDict>()
            || value.is_instance_of::<PyList>();
        if is_container && !is_builtin {
            self.objects.push(value.get_type().into_any());
            self.add_attributes(value, depth)?;
        }
        let kind = value.get_type_ptr() as u64;
        if let Ok(items) = value.cast::<PyTuple>() {
            self.words.extend([kind, items.len() as u64]);
            items.iter().try_for_each(|item| self.add(&item, depth + 1))?;
        } else if let Ok(entries) = value.cast::<PyDict>() {
            self.words.extend([kind, entries.len() as u64]);
            for (key, item) in if entries.is_empty() { vec![] } else { entries.iter().collect() } {
                self.add(&key, depth + 1)?;
                self.add(&item, depth + 1)?;
            }
        } else if let Ok(items) = value.cast::<PyList>() {
            self.words.extend([kind, items.len() as u64]);
            items.iter().try_for_each(|item| self.add(&item, depth + 1))?;
        } else if !self.add_atom(value) {
            let parts = self.parts_of.call1((value,))?;
            if let Ok(reason) = parts.cast::<PyString>() {
                return Err(Undescribed::Because(reason.to_string()));
            }
            let identity =
                if parts.is_none() { value.clone() } else { value.get_type().into_any() };
            self.words.extend([Tag::Object as u64, identity.as_ptr() as u64]);
            self.objects.push(identity);
            self.add(&parts, depth + 1)?;
        }
        Ok(())
    }

    fn add_attributes(
        &mut self,
        value: &Bound<'py, PyAny>,
        depth: usize,
    ) -> Result<(), Undescribed> {
        match value.getattr_opt(pyo3::intern!(value.py(), "__dict__"))? {
            Some(attributes) if attributes.is_truthy()? => {
                self.words.push(Tag::Attributes as u64);
                self.add(&attributes, depth + 1)
            }
            _ => Ok(()),
        }
    }

    fn add_atom(&mut self, value: &Bound<'py, PyAny>) -> bool {
        let is_unique = value.is_none() || value.is_exact_instance_of::<PyBool>();
        if is_unique || self.torch.dtype(value).is_some() {
            self.words.extend([Tag::Object as u64, value.as_ptr() as u64]);
        } else if let Some(int) =
            value.cast_exact::<PyInt>().ok().and_then(|n| n.extract::<i64>().ok())
        {
            self.words.extend([Tag::Int as u64, int as u64]);
        } else if let Ok(float) = value.cast_exact::<PyFloat>() {
            self.words.extend([Tag::Float as u64, float.value().to_bits()]);
        } else if let Some(text) = value.cast_exact::<PyString>().ok().and_then(|s| s.to_str().ok())
        {
            self.words.extend([Tag::Text as u64, text.len() as u64]);
            let word = |bytes: &[u8]| bytes.iter().fold(0, |word, &byte| word << 8 | byte as u64);
            self.words.extend(text.as_bytes().chunks(8).map(word));
        } else {
            return false;
        }
        true
    }

    pub fn add_tensor(&mut self, tensor: &Bound<'py, PyAny>) -> Result<(), Undescribed> {
        if let Some(position) = self.tensors.iter().position(|other| other.is(tensor)) {
            self.words.extend([Tag::Again as u64, position as u64]);
            return Ok(());
        }
        let py = tensor.py();
        let metadata = Metadata::read(tensor).map_err(|why| Undescribed::Because(why.into()))?;
        let needs_grad = tensor.getattr(pyo3::intern!(py, "requires_grad"))?.is_truthy()?;
        let align = if metadata.ordinal < 0 { 0 } else { metadata.align() as u64 };
        self.words.extend([
            Tag::Tensor as u64,
            tensor.get_type_ptr() as u64,
            metadata.dtype.as_ptr() as u64,
            (metadata.ordinal as u64) << 8 | align << 1 | needs_grad as u64,
            metadata.extents.len() as u64,
        ]);
        self.words.extend(metadata.extents.iter().map(|&extent| extent as u64));
        self.tensors.push(tensor.clone());
        self.addresses.push(metadata.address);
        Ok(())
    }
}

/// The description of a call that no trace served.
#[pyclass(frozen, module = "qfuse._native")]
pub struct Key {
    pub words: Vec<u64>,
    /// The description of the tensors alone.
    pub tensor_words: Vec<u64>,
    /// The distinct tensors among the arguments.
    #[pyo3(get)]
    pub tensors: Vec<Py<PyAny>>,
    /// The other objects among them, and the classes of those that are described by their parts.
    #[pyo3(get)]
    pub objects: Vec<Py<PyAny>>,
    /// How many calls with this key a trace has served.
    #[pyo3(get)]
    pub hits: u64,
    /// The name of the last piece of state that a guard found changed.
    #[pyo3(get)]
    pub changed: Option<Py<PyAny>>,
}

#[pymethods]
impl Key {
    fn __hash__(&self) -> u64 {
        FxBuildHasher.hash_one(&self.words)
    }
}
