//! The state of a lowering: the graph so far, and what eager would know of each value.

use qfuse_ir::{DType, Graph, Kind, Layout, NodeId, Op, Residence};

use crate::trial::Followed;
use crate::{Declined, Device, Dialect, Draws, Number, Result, TensorType, decline};

/// A tensor as eager would have it.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub node: NodeId,
    pub dtype: DType,
    pub layout: Layout,
    /// The position of its storage in [`Lowering::storages`], and its offset there in elements.
    pub storage: usize,
    pub offset: i64,
    /// The bytes from an aligned address to where that offset counts from.
    pub base: i64,
    /// Whether it is a single element in host memory, beside tensors on a GPU.
    pub on_host: bool,
}

impl Tensor {
    pub fn shape(&self) -> &[i64] {
        &self.layout.shape
    }

    pub fn rank(&self) -> usize {
        self.layout.shape.len()
    }

    /// The elements from an aligned address to its first.
    pub fn skew(&self) -> i64 {
        (self.base / self.dtype.size() + self.offset)
            % (TensorType::LINE as i64 / self.dtype.size())
    }

    /// The result of an op that stands for a write into it, which eager has at its address.
    pub fn in_place(&self, mut written: Value) -> Value {
        if let Value::Tensor(tensor) = &mut written {
            tensor.base = self.skew() * self.dtype.size();
        }
        written
    }

    pub fn described(&self) -> TensorType {
        let align = self.dtype.size();
        let residence = if self.on_host { Residence::Host } else { Residence::Device { align } };
        TensorType { dtype: self.dtype, layout: self.layout.clone(), residence, skew: self.skew() }
    }

    /// A dimension that may count from the end. A 0-d tensor has the dimensions 0 and -1.
    pub fn dim(&self, dim: i64) -> Result<usize> {
        wrap_dim(dim, self.rank().max(1))
    }
}

pub fn wrap_dim(dim: i64, rank: usize) -> Result<usize> {
    let rank = rank as i64;
    if (-rank..rank).contains(&dim) {
        Ok(dim.rem_euclid(rank) as usize)
    } else {
        decline(format!("there is no dimension {dim}"))
    }
}

/// An argument or a result.
#[derive(Clone, Debug)]
pub enum Value {
    None,
    Tensor(Tensor),
    Number(Number),
    /// A Python float that is known only at run time, as a 0-d `F64`.
    Float(NodeId),
    Text(String),
    DType(DType),
    List(Vec<Value>),
}

impl Value {
    pub fn tensor(&self) -> Result<&Tensor> {
        if let Value::Tensor(tensor) = self { Ok(tensor) } else { decline("expected a tensor") }
    }

    pub fn int(&self) -> Result<i64> {
        if let Value::Number(Number::Int(value)) = self {
            Ok(*value)
        } else {
            decline("expected a whole number")
        }
    }

    /// The value of a number that is known now.
    pub fn float(&self) -> Result<f64> {
        match self {
            Value::Number(Number::Bool(value)) => Ok(*value as u8 as f64),
            Value::Number(Number::Int(value)) => Ok(*value as f64),
            Value::Number(Number::Float(value)) => Ok(*value),
            _ => decline("a parameter that changes between calls"),
        }
    }

    pub fn list(&self) -> &[Value] {
        match self {
            Value::List(items) => items,
            Value::None => &[],
            one => std::slice::from_ref(one),
        }
    }

    pub fn ints(&self) -> Result<Vec<i64>> {
        self.list().iter().map(Value::int).collect()
    }

    pub fn is_true(&self) -> bool {
        matches!(self, Value::Number(Number::Bool(true)))
    }

    pub fn text(&self) -> Option<&str> {
        if let Value::Text(text) = self { Some(text) } else { None }
    }

    pub fn dtype(&self) -> Option<DType> {
        if let Value::DType(dtype) = self { Some(*dtype) } else { None }
    }

    pub fn given(&self) -> Option<&Value> {
        Some(self).filter(|value| !matches!(value, Value::None))
    }

    /// Whether it is a number, or a tensor in host memory beside a GPU's.
    pub fn is_host_scalar(&self) -> bool {
        !matches!(self, Value::Tensor(tensor) if !tensor.on_host)
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Value {
        Value::Tensor(tensor)
    }
}

/// A call's arguments by name. One that the overload lacks reads as `None`.
pub struct Args<'a>(pub Vec<(&'a str, Value)>);

impl std::ops::Index<&str> for Args<'_> {
    type Output = Value;

    fn index(&self, name: &str) -> &Value {
        self.0.iter().find(|arg| arg.0 == name).map_or(&Value::None, |arg| &arg.1)
    }
}

impl Args<'_> {
    /// The tensor that the op is a method of.
    pub fn this(&self) -> Result<&Tensor> {
        self["self"].tensor()
    }
}

pub struct Lowering<'a> {
    pub graph: Graph,
    pub dialect: &'a Dialect,
    /// The tensor that owns each storage, or `None` for an input's.
    pub storages: Vec<Option<Tensor>>,
    /// Each input that is written, with its storage and how many writes its version is to count.
    pub written: Vec<(usize, usize, i64)>,
    /// Each run of draws from one generator, with the inputs that are its seed and its offset.
    pub draws: Vec<(Draws, [NodeId; 2])>,
    /// For the present call: its way, the number that its choices so far make, and what it follows.
    pub way: usize,
    pub ways: usize,
    pub followed: Option<(Followed, Option<DType>)>,
}

impl Lowering<'_> {
    pub fn on_cuda(&self) -> bool {
        self.dialect.device == Device::Cuda
    }

    /// Goes on only in the fast mode. `why` says what keeps the op from being matched.
    pub fn inexact(&self, why: &str) -> Result<()> {
        if self.dialect.fast {
            Ok(())
        } else {
            Err(Declined(format!("{why}; mode=\"fast\" fuses it")))
        }
    }

    /// Has the call checked against eager. If its results hide the roundings of a more `precise`
    /// dtype, a call on that is checked too.
    pub fn follow(&mut self, followed: Followed, precise: Option<DType>) {
        self.followed = Some((followed, precise));
    }

    /// One of the things that eager may do, the likeliest first. The check decides. An op makes the
    /// same choices for all operands on a device, since one way must serve all its trials.
    pub fn choose<T: Copy>(&mut self, options: &[T]) -> T {
        let chosen = options[self.way / self.ways % options.len()];
        self.ways *= options.len();
        chosen
    }

    /// A tensor with storage of its own.
    pub fn fresh(&mut self, node: NodeId, layout: Layout) -> Value {
        let tensor = Tensor {
            node,
            dtype: self.graph[node].dtype,
            layout,
            storage: self.storages.len(),
            offset: 0,
            base: 0,
            on_host: false,
        };
        self.storages.push(Some(tensor.clone()));
        tensor.into()
    }

    /// A row-major tensor with storage of its own.
    pub fn fresh_contiguous(&mut self, node: NodeId) -> Value {
        self.fresh(node, Layout::contiguous(&self.graph[node].shape))
    }

    pub fn apply(&mut self, op: Op, operands: &[NodeId]) -> Result<NodeId> {
        Ok(self.graph.apply(op, operands)?)
    }

    /// A constant with the dtype and shape of `model`.
    pub fn like(&mut self, model: NodeId, value: f64) -> Result<NodeId> {
        let (dtype, shape) = (self.graph[model].dtype, self.graph[model].shape.clone());
        Ok(self.graph.constant(dtype, value, &shape)?)
    }

    /// `op` on a node and a constant.
    pub fn with(&mut self, op: Op, node: NodeId, value: f64) -> Result<NodeId> {
        let constant = self.like(node, value)?;
        self.apply(op, &[node, constant])
    }

    /// `op` on a constant and a node.
    pub fn onto(&mut self, op: Op, value: f64, node: NodeId) -> Result<NodeId> {
        let constant = self.like(node, value)?;
        self.apply(op, &[constant, node])
    }

    /// A node converted to `dtype`, and then widened for arithmetic.
    pub fn through(&mut self, node: NodeId, dtype: DType) -> Result<NodeId> {
        let converted = self.convert(node, dtype)?;
        self.widen(converted)
    }

    /// `op` on each element of `x` and what its row has, such as a reduction's result.
    pub fn by_row(&mut self, op: Op, x: NodeId, row: NodeId) -> Result<NodeId> {
        let operands = [x, self.broadcast(row, &self.graph[x].shape.clone())?];
        self.apply(op, &operands)
    }

    /// `a * b + c`, with one rounding if it `contracts`.
    pub fn multiply_add(&mut self, [a, b, c]: [NodeId; 3], contracts: bool) -> Result<NodeId> {
        if contracts {
            return self.apply(Op::Fma, &[a, b, c]);
        }
        let product = self.apply(Op::Mul, &[a, b])?;
        self.apply(Op::Add, &[c, product])
    }

    /// The position along one dimension of `shape`, for each element.
    pub fn coordinate(&mut self, shape: &[i64], dim: usize) -> Result<NodeId> {
        let mut along = vec![1; shape.len()];
        along[dim] = shape[dim];
        let counts = self.graph.add(Kind::Iota, DType::I32, vec![shape[dim]])?;
        let counts = self.reshape(counts, &along)?;
        self.broadcast(counts, shape)
    }

    pub fn permute(&mut self, node: NodeId, order: Vec<usize>) -> Result<NodeId> {
        if order.is_sorted() {
            return Ok(node);
        }
        let shape = order.iter().map(|&dim| self.graph[node].shape[dim]).collect();
        Ok(self.graph.add(Kind::Permute(node, order), self.graph[node].dtype, shape)?)
    }

    /// A node of the source's dtype, or the source if it has this shape already.
    fn reshaped(
        &mut self,
        kind: fn(NodeId) -> Kind,
        source: NodeId,
        shape: &[i64],
    ) -> Result<NodeId> {
        if self.graph[source].shape == shape {
            return Ok(source);
        }
        Ok(self.graph.add(kind(source), self.graph[source].dtype, shape.to_vec())?)
    }

    pub fn reshape(&mut self, node: NodeId, shape: &[i64]) -> Result<NodeId> {
        self.reshaped(Kind::Reshape, node, shape)
    }

    pub fn broadcast(&mut self, node: NodeId, shape: &[i64]) -> Result<NodeId> {
        let from = &self.graph[node].shape;
        let padded = [&vec![1; shape.len().saturating_sub(from.len())][..], from].concat();
        let node = self.reshape(node, &padded)?;
        self.reshaped(Kind::Expand, node, shape)
    }

    /// `length` elements along `dim`.
    pub fn slice(
        &mut self,
        source: NodeId,
        dim: usize,
        start: i64,
        length: i64,
        step: i64,
    ) -> Result<NodeId> {
        let mut shape = self.graph[source].shape.clone();
        match shape.get_mut(dim) {
            Some(size) if *size == length && start == 0 && step == 1 => return Ok(source),
            Some(size) => *size = length,
            None => return decline("a 0-d tensor has no dimension to slice"),
        }
        Ok(self.graph.add(
            Kind::Slice { source, dim, start, step },
            self.graph[source].dtype,
            shape,
        )?)
    }

    /// At least one part, joined along a dimension that they have.
    pub fn concat(&mut self, mut parts: Vec<NodeId>, dim: usize) -> Result<NodeId> {
        let mut model = self.graph[parts[0]].clone();
        let length = |part: &NodeId| self.graph[*part].shape.get(dim).copied().unwrap_or(1);
        if parts.iter().any(|part| length(part) > 0) {
            parts.retain(|part| length(part) > 0);
        }
        model.shape[dim] = parts.iter().map(length).sum();
        Ok(self.graph.add(Kind::Concat(parts, dim), model.dtype, model.shape)?)
    }
}
