//! Puts a kernel's fragment in the place of its launch, where that is sure to mean the same.
//!
//! `call` names buffers and a fragment names nodes. The graph's arguments have the same name in
//! both, and nodes have the same name in every fragment. The other values are matched by type.

use std::collections::{HashMap, HashSet};

use super::buffers::ALLOCATE;
use super::fragment::{Fragment, Known, is_alike};
use super::layout::Kernel;
use super::wrapper::Wrapper;
use crate::error::Fault;
use crate::graph::{Call, Type, TypeKind, Value};

/// Matching is quadratic, and no kernel has nearly as many arguments.
const MOST_ARGUMENTS: usize = 2048;

/// What is done with a launch.
pub enum Mode {
    /// It becomes a call, and what it tells of its kernel's fragment is kept.
    List(HashMap<String, Known>),
    Stitch(Stitch),
}

#[derive(Default)]
pub struct Stitch {
    failed: bool,
    /// A fragment describes only the first launch of its kernel.
    launched: HashSet<String>,
    /// The buffers that a kernel wrote, with no node known to be their contents.
    hidden: Vec<Value>,
    /// The values that fragments computed.
    computed: HashSet<Value>,
}

impl Stitch {
    /// Whether the graph, which refers to the `used` values, is all that `call` computes.
    pub fn is_whole(&self, used: &HashSet<&str>) -> bool {
        let is_used =
            |buffer: &Value| matches!(buffer, Value::Ref(name) if used.contains(name.as_str()));
        !self.failed && !self.hidden.iter().any(is_used)
    }
}

/// A tensor that a kernel is given.
struct Pointer<'a> {
    name: Option<&'a str>,
    value: Value,
    ty: Type,
    reads: bool,
    writes: bool,
}

/// The only item that there is.
fn only<T>(items: impl IntoIterator<Item = T>) -> Option<T> {
    let mut items = items.into_iter();
    items.next().filter(|_| items.next().is_none())
}

impl Wrapper<'_> {
    /// Reads a launch, whose arguments have the given `values` and, if they are names, `names`.
    pub fn launch(
        &mut self,
        name: &str,
        kernel: Option<&Kernel>,
        values: Vec<Value>,
        names: &[Option<String>],
    ) -> Result<(), Fault> {
        let fragment = kernel.and_then(|kernel| kernel.fragment.as_ref());
        let parameters = kernel.into_iter().flat_map(|kernel| &kernel.parameters);
        let arguments = parameters.zip(values.iter().zip(names));
        let pointers: Vec<_> = arguments
            .filter(|(parameter, _)| parameter.contains("_ptr"))
            .map(|(parameter, (value, name))| Pointer {
                name: name.as_deref(),
                value: value.clone(),
                ty: self.builder.type_of(value).cloned().unwrap_or_default(),
                reads: parameter.starts_with("in_"),
                writes: parameter.contains("out_"),
            })
            .collect();
        let is_first = match &mut self.mode {
            Mode::List(launches) => !launches.contains_key(name),
            Mode::Stitch(stitch) => stitch.launched.insert(name.to_owned()) && !stitch.failed,
        };
        let fragment = fragment.filter(|_| is_first && values.len() <= MOST_ARGUMENTS);
        if matches!(self.mode, Mode::List(_)) {
            let known = fragment.map(|fragment| self.known_types(fragment, &pointers));
            if let Mode::List(launches) = &mut self.mode {
                launches.entry(name.to_owned()).or_insert(known.unwrap_or_default());
            }
            return self.builder.call(None, Call::function(name, values)).map(drop);
        }
        let stitched = fragment.and_then(|fragment| self.stitch(fragment, &pointers));
        if let Mode::Stitch(stitch) = &mut self.mode {
            stitch.failed |= stitched.is_none();
        }
        Ok(())
    }

    /// The types of the arguments that the fragment uses. If it uses one other value, and the
    /// only other tensor that the kernel reads is an argument, the value is a view of that argument.
    fn known_types(&self, fragment: &Fragment, pointers: &[Pointer]) -> Known {
        let free = fragment.free();
        let mut known = Known::new();
        for name in &free {
            let ty = self.arguments.get(*name).and_then(|input| self.builder.type_of(input));
            known.extend(ty.map(|ty| ((*name).to_owned(), ty.clone())));
        }
        let is_unnamed =
            |pointer: &&Pointer| !pointer.name.is_some_and(|name| known.contains_key(name));
        let tensor = only(pointers.iter().filter(|pointer| pointer.reads).filter(is_unnamed));
        let tensor = tensor
            .filter(|tensor| tensor.name.is_some_and(|name| self.arguments.contains_key(name)));
        let value = only(free.iter().filter(|name| !known.contains_key(**name)));
        if let (Some(name), Some(Pointer { ty, .. })) = (value, tensor) {
            let (dtype, device) = (ty.dtype.clone(), ty.device.clone());
            known.insert(
                (*name).to_owned(),
                Type { dtype, device, ..Type::of_kind(TypeKind::Tensor) },
            );
        }
        known
    }

    fn stitch(&mut self, fragment: &Fragment, pointers: &[Pointer]) -> Option<()> {
        self.bind_free_values(fragment, pointers)?;
        let line = self.builder.line;
        fragment.lower(&mut self.builder).ok()?;
        self.builder.line = line;
        let results = fragment.results().into_iter().map(|name| self.builder.lookup(name).ok()?);
        let results: Vec<_> = results.take(MOST_ARGUMENTS).collect::<Option<_>>()?;
        let written: Vec<_> = pointers.iter().filter(|pointer| pointer.writes).collect();
        if written.is_empty() {
            return None;
        }
        let contents: Vec<_> =
            (0..written.len()).map(|at| self.contents(at, &written, &results)).collect();
        written
            .into_iter()
            .zip(contents)
            .try_for_each(|(pointer, value)| self.store(pointer, value))
    }

    /// Binds a written buffer to its contents, or marks them as hidden.
    fn store(&mut self, pointer: &Pointer, contents: Option<Value>) -> Option<()> {
        // A write to part of a buffer is not in the fragment, and one to an argument must not be lost.
        let name = pointer.name.filter(|_| !self.aliased.contains(&pointer.value))?;
        let is_hidden = contents.is_none();
        if let Some(value) = contents {
            let strides = self.builder.type_of(&value).and_then(|ty| ty.strides.as_deref());
            let fits = pointer.ty.is_laid_out_as(strides);
            self.write(Some(name), pointer.value.clone(), value, fits).ok()?;
        } else if self.arguments.contains_key(name) {
            return None;
        } else {
            let ty = Some(pointer.ty.clone());
            self.builder.define(name, Call { ty, ..Call::function(ALLOCATE, Vec::new()) }).ok()?;
        }
        let stored = self.builder.lookup(name).ok()??;
        let Mode::Stitch(stitch) = &mut self.mode else { return None };
        stitch.hidden.extend(is_hidden.then(|| stored.clone()));
        stitch.computed.insert(stored);
        Some(())
    }

    /// A free value that no earlier fragment defined must be the result of an op outside the
    /// kernels: the only such tensor of its type that the kernel reads.
    fn bind_free_values(&mut self, fragment: &Fragment, pointers: &[Pointer]) -> Option<()> {
        let Mode::Stitch(stitch) = &self.mode else { return None };
        let is_external = |pointer: &&Pointer| {
            pointer.reads
                && !stitch.computed.contains(&pointer.value)
                && !pointer.name.is_some_and(|name| self.arguments.contains_key(name))
        };
        let external: Vec<_> = pointers.iter().filter(is_external).collect();
        let mut taken = HashSet::new();
        for name in fragment.free() {
            if !self.builder.is_bound(name) {
                let ty = fragment.declared(name)?;
                let pointer = only(external.iter().filter(|pointer| is_alike(&pointer.ty, ty)))?;
                taken.insert(&pointer.value).then_some(())?;
                self.builder.bind(name, pointer.value.clone()).ok()?;
            }
        }
        Some(())
    }

    /// The result that is stored through the pointer at `position`. Results of one type are stored
    /// in the order of the parameters, except that those which also read come first.
    fn contents(&self, position: usize, written: &[&Pointer], results: &[Value]) -> Option<Value> {
        let ty = &written[position].ty;
        if let ([_], [result]) = (written, results)
            && self.builder.type_of(result).is_none()
        {
            return Some(result.clone());
        }
        let fits =
            |result: &&Value| self.builder.type_of(result).is_some_and(|own| is_alike(own, ty));
        let candidates: Vec<_> = results.iter().filter(fits).collect();
        let rivals: Vec<_> =
            (0..written.len()).filter(|&at| is_alike(&written[at].ty, ty)).collect();
        let ordered = rivals.len() == 1 || rivals.iter().all(|&at| !written[at].reads);
        let rank = rivals.iter().position(|&at| at == position)?;
        (ordered && candidates.len() == rivals.len()).then(|| candidates[rank].clone())
    }
}
