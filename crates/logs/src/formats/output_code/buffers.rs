//! Turns the memory that `call` allocates, reinterprets and writes to into values.

use std::collections::{HashMap, HashSet};

use super::wrapper::Wrapper;
use crate::error::Fault;
use crate::graph::{Call, Graph, Size, Type, TypeKind, Value};
use crate::python;
use crate::size::MOST_AXES;

pub const ALLOCATE: &str = "torch.empty_strided";
const REINTERPRET: &str = "torch.ops.inductor._reinterpret_tensor";
/// Gives a value the layout of a new buffer.
const STORE: &str = "torch.ops.aten.copy.default";
/// What such a buffer is named after.
const STORED_IN: &str = "kernel_output";

fn size_value(size: &Size) -> Value {
    match size {
        Size::Int(number) => Value::Int((*number).into()),
        _ => Value::Size(size.clone()),
    }
}

fn value_sizes(value: &Value) -> Option<Vec<Size>> {
    let size = |value: &Value| match value {
        Value::Int(number) => (*number).try_into().map_or(Size::Unknown, Size::Int),
        Value::Size(size) => size.clone(),
        _ => Size::Unknown,
    };
    (value.members().len() <= MOST_AXES).then(|| value.members().iter().map(size).collect())
}

/// The call that allocates a tensor of type `ty`.
fn allocation(ty: &Type) -> Option<Call> {
    let list = |sizes: &Vec<Size>| Value::Tuple(sizes.iter().map(size_value).collect());
    let args = vec![list(ty.shape.as_ref()?), list(ty.strides.as_ref()?)];
    let kwargs = vec![
        ("dtype".to_owned(), Value::Constant(format!("torch.{}", ty.dtype.as_ref()?))),
        ("device".to_owned(), Value::Device(ty.device.clone()?)),
    ];
    Some(Call { kwargs, ty: Some(ty.clone()), ..Call::function(ALLOCATE, args) })
}

fn layout(shape: &Value, strides: &Value) -> Type {
    Type {
        shape: value_sizes(shape),
        strides: value_sizes(strides),
        ..Type::of_kind(TypeKind::Tensor)
    }
}

impl Wrapper<'_> {
    /// Gives the calls from `start` on the targets that the module's own names stand for.
    pub fn qualify_calls(&mut self, start: usize) {
        for position in start..self.builder.graph.calls.len() {
            if let Some(call) = self.qualified(&self.builder.graph.calls[position]) {
                self.builder.graph.calls[position] = call;
            }
        }
    }

    fn qualified(&self, call: &Call) -> Option<Call> {
        let calling = |target: String| Call { target, ..call.clone() };
        Some(match (call.target.split_once('.').unwrap_or((&call.target, "")), &call.args[..]) {
            _ if call.method => return None,
            (("aten", op), _) => calling(format!("torch.ops.aten.{op}")),
            (("inductor_ops", op), _) => calling(format!("torch.ops.inductor.{op}")),
            (("extern_kernels", op), _) => {
                calling(format!("torch.ops.aten.{}.default", op.trim_start_matches("bias_")))
            }
            (("reinterpret_tensor", ""), [base, shape, strides, ..]) => {
                let base = self.builder.type_of(base).cloned().unwrap_or_default();
                let ty = Type { dtype: base.dtype, device: base.device, ..layout(shape, strides) };
                Call { ty: Some(ty), ..calling(REINTERPRET.to_owned()) }
            }
            ((function @ ("empty_strided" | "empty" | "as_strided"), ""), _) => {
                calling(format!("torch.{function}"))
            }
            ((function, ""), [shape, strides, Value::Constant(dtype)]) => {
                let device = function.strip_prefix("empty_strided_")?.trim_end_matches("_pinned");
                let (dtype, device) = (python::dtype_name(dtype), Some(device.to_owned()));
                let Call { target, args, kwargs, ty, .. } =
                    allocation(&Type { dtype, device, ..layout(shape, strides) })?;
                Call { args, kwargs, ty, ..calling(target) }
            }
            _ => return None,
        })
    }

    /// `buf0 = reinterpret_tensor(buf2, ...)  # alias` names a part of a concatenation.
    pub fn note_alias(&mut self, start: usize) {
        for call in &self.builder.graph.calls[start..] {
            self.aliased.insert(Value::Ref(call.name.clone()));
        }
    }

    /// Makes `value` the contents of `buffer`. Unless it `fits` the buffer's layout it is copied,
    /// as later statements may reinterpret the memory.
    pub fn write(
        &mut self,
        name: Option<&str>,
        buffer: Value,
        mut value: Value,
        fits: bool,
    ) -> Result<(), Fault> {
        let ty = self.builder.type_of(&buffer).cloned().unwrap_or_default();
        let Some(name) = name.filter(|_| !self.aliased.contains(&buffer)) else {
            let copy = Call::function("torch.ops.aten.copy_.default", vec![buffer, value]);
            return self.builder.call(None, copy).map(drop);
        };
        if !fits && let Some(allocation) = allocation(&ty) {
            let args = vec![self.builder.call(Some(STORED_IN), allocation)?, value];
            value = self.builder.call(Some(name), Call::function(STORE, args))?;
        }
        self.builder.annotate(&value, &ty);
        self.builder.bind(name, value)
    }
}

fn substitute(value: &mut Value, replacements: &HashMap<String, Value>) {
    match value {
        Value::Ref(name) => {
            if let Some(replacement) = replacements.get(name) {
                *value = replacement.clone();
            }
        }
        Value::List(items) | Value::Tuple(items) => {
            items.iter_mut().for_each(|item| substitute(item, replacements));
        }
        _ => {}
    }
}

/// Uses a stored value itself wherever its layout can't be seen.
fn bypass_stores(graph: &mut Graph) {
    let mut stored = HashMap::new();
    for call in &mut graph.calls {
        if call.target != REINTERPRET && !call.target.contains("as_strided") {
            let operands =
                call.args.iter_mut().chain(call.kwargs.iter_mut().map(|(_, value)| value));
            operands.for_each(|value| substitute(value, &stored));
        }
        // A `copy` node of a fragment has the same target, and may broadcast or convert.
        if let (STORE, [Value::Ref(buffer), value]) = (call.target.as_str(), &call.args[..])
            && buffer.starts_with(STORED_IN)
        {
            stored.insert(call.name.clone(), value.clone());
        }
    }
    graph.outputs.iter_mut().for_each(|value| substitute(value, &stored));
}

/// Drops the allocations, reinterpretations and stores that the results don't need.
pub fn simplify(graph: &mut Graph) {
    bypass_stores(graph);
    let mut live = HashSet::new();
    for value in &graph.outputs {
        value.each_ref(&mut |name| _ = live.insert(name.to_owned()));
    }
    graph.calls.reverse();
    graph.calls.retain(|call| {
        let is_storage = [ALLOCATE, REINTERPRET, STORE].contains(&call.target.as_str());
        let needed = !is_storage || live.contains(&call.name);
        for value in call.operands().filter(|_| needed) {
            value.each_ref(&mut |name| _ = live.insert(name.to_owned()));
        }
        needed
    });
    graph.calls.reverse();
}
