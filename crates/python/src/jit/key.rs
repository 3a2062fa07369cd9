//! Describes a call's arguments as words, which are quick to hash and to compare.
//!
//! The words say all that a kernel needs to know of a tensor. For the rest they only narrow down the
//! traces to try, whose guards decide.

use std::hash::{Hash, Hasher};

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use rustc_hash::FxHasher;
use smallvec::SmallVec;

use super::guards::Failure;
use crate::tensors::{Few, Metadata, Torch};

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
    pub words: SmallVec<[u64; 64]>,
    /// Each distinct tensor, and its address.
    pub tensors: Few<Bound<'py, PyAny>>,
    pub addresses: Few<usize>,
    /// A digest of the identities of the objects that are described by their class alone.
    identities: FxHasher,
    torch: &'a Torch,
}

impl<'a, 'py> Description<'a, 'py> {
    pub fn new(torch: &'a Torch) -> Self {
        Description {
            words: SmallVec::new(),
            tensors: Few::new(),
            addresses: Few::new(),
            identities: FxHasher::default(),
            torch,
        }
    }

    pub fn into_key(
        mut self,
        hits: u64,
        failure: Option<Failure>,
        is_slower: bool,
    ) -> PyResult<Key> {
        let mut alone = Description::new(self.torch);
        self.tensors.iter().try_for_each(|tensor| alone.add_tensor(tensor))?;
        self.words.hash(&mut self.identities);
        Ok(Key {
            words: self.words.into_vec(),
            tensor_words: alone.words.into_vec(),
            tensors: self.tensors.into_iter().map(Bound::unbind).collect(),
            digest: self.identities.finish(),
            hits,
            changed: failure.map(|failure| (failure.label.unbind(), failure.digest)),
            is_slower,
        })
    }

    pub fn add(&mut self, value: &Bound<'py, PyAny>, depth: usize) -> Result<(), Undescribed> {
        if depth > DEEPEST {
            return Err(Undescribed::Because("its arguments are nested too deeply".into()));
        }
        if self.torch.is_plain_tensor(value) {
            return self.add_tensor(value);
        }
        let kind = value.get_type_ptr() as u64;
        if let Ok(items) = value.cast::<PyTuple>() {
            self.words.extend_from_slice(&[kind, items.len() as u64]);
            items.iter().try_for_each(|item| self.add(&item, depth + 1))?;
        } else if let Ok(entries) = value.cast_exact::<PyDict>() {
            self.words.extend_from_slice(&[kind, entries.len() as u64]);
            for (key, item) in if entries.is_empty() { vec![] } else { entries.iter().collect() } {
                self.add(&key, depth + 1)?;
                self.add(&item, depth + 1)?;
            }
        } else if let Ok(items) = value.cast_exact::<PyList>() {
            self.words.extend_from_slice(&[kind, items.len() as u64]);
            items.iter().try_for_each(|item| self.add(&item, depth + 1))?;
        } else if !self.add_atom(value) {
            self.words.extend_from_slice(&[Tag::Object as u64, kind]);
            value.as_ptr().hash(&mut self.identities);
        }
        Ok(())
    }

    fn add_atom(&mut self, value: &Bound<'py, PyAny>) -> bool {
        let is_unique = value.is_none() || value.is_exact_instance_of::<PyBool>();
        if is_unique || self.torch.dtype(value).is_some() {
            self.words.extend_from_slice(&[Tag::Object as u64, value.as_ptr() as u64]);
        } else if let Some(int) =
            value.cast_exact::<PyInt>().ok().and_then(|n| n.extract::<i64>().ok())
        {
            self.words.extend_from_slice(&[Tag::Int as u64, int as u64]);
        } else if let Ok(float) = value.cast_exact::<PyFloat>() {
            self.words.extend_from_slice(&[Tag::Float as u64, float.value().to_bits()]);
        } else if let Some(text) = value.cast_exact::<PyString>().ok().and_then(|s| s.to_str().ok())
        {
            self.words.extend_from_slice(&[Tag::Text as u64, text.len() as u64]);
            let word = |bytes: &[u8]| bytes.iter().fold(0, |word, &byte| word << 8 | byte as u64);
            self.words.extend(text.as_bytes().chunks(8).map(word));
        } else {
            return false;
        }
        true
    }

    pub fn add_tensor(&mut self, tensor: &Bound<'py, PyAny>) -> Result<(), Undescribed> {
        if let Some(position) = self.tensors.iter().position(|other| other.is(tensor)) {
            self.words.extend_from_slice(&[Tag::Again as u64, position as u64]);
            return Ok(());
        }
        let py = tensor.py();
        let metadata = Metadata::read(tensor).map_err(|why| Undescribed::Because(why.into()))?;
        let needs_grad = tensor.getattr(pyo3::intern!(py, "requires_grad"))?.is_truthy()?;
        let align = if metadata.ordinal < 0 { 0 } else { metadata.align() as u64 };
        self.words.extend_from_slice(&[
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
    /// It is the same for calls with the same words and the same other objects.
    #[pyo3(get)]
    pub digest: u64,
    /// How many calls with these words a trace has served.
    #[pyo3(get)]
    pub hits: u64,
    /// The label of the guard that the latest trace failed, and a digest of what it found.
    #[pyo3(get)]
    pub changed: Option<(Py<PyAny>, isize)>,
    /// Whether a trace holds, but has been found slower than eager.
    #[pyo3(get)]
    pub is_slower: bool,
}
