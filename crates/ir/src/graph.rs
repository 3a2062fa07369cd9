//! The graph, and the verifier that every new node passes through.

use std::ops::Index;
use std::sync::Arc;

use crate::fold::Order;
use crate::typing::{is_put, rule};
use crate::{DType, Layout, Op, scalar};

/// The most dimensions that a tensor may have.
const MAX_RANK: usize = 25;
/// The most elements that a tensor may have or span, which keeps byte offsets inside an `i64`.
const MAX_ELEMENTS: i64 = 1 << 56;

/// A node of a [`Graph`]. Operands always have smaller ids than their users.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(u32);

impl NodeId {
    /// The node's position in its graph.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// What a node came from, in the front end's own numbering: a call, or a line of the text form.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Origin(pub u32);

/// What a node computes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// The input at this position.
    Input(usize),
    /// These bits in every element.
    Const(u64),
    /// 0, 1, 2 and so on, as a vector of `I32`.
    Iota,
    /// An elementwise op on operands of the node's shape.
    Apply(Op, Vec<NodeId>),
    /// Combines along each dimension that has size 1 in the node's shape.
    Reduce(Op, NodeId),
    /// The same elements in row-major order.
    Reshape(NodeId),
    /// The operand's dimensions in this order.
    Permute(NodeId, Vec<usize>),
    /// Repeats along the operand's dimensions of size 1.
    Expand(NodeId),
    /// Every `step`th element from `start` along `dim`.
    #[allow(missing_docs)]
    Slice { source: NodeId, dim: usize, start: i64, step: i64 },
    /// The operands one after another along this dimension.
    Concat(Vec<NodeId>, usize),
    /// The elements of a table at `I32` positions along its first dimension. One that is outside it
    /// gives the last. Its other dimensions are the last ones of the positions.
    Take([NodeId; 2]),
    /// The first operand, with the second in every `step`th place from `start` along `dim`.
    #[allow(missing_docs)]
    Overwrite { operands: [NodeId; 2], dim: usize, start: i64, step: i64 },
    /// The first operand, with the slices of the second along this dimension at a vector of `I32`
    /// positions. One that is outside it is left out. Of two that are the same a CPU takes the
    /// later, and a GPU takes either.
    Put([NodeId; 3], usize),
    /// A product of two matrices of 16-bit floats as a GPU's tensor cores compute it: in `F32`, with
    /// 16 terms at a time, and rounded at the end. No other target has it.
    Product([NodeId; 2]),
    /// A vector with these bits.
    Constants(Arc<[u64]>),
    /// This part of what is left when the last dimension but one is reduced in a stated order.
    /// The operands are the parts of its elements.
    Fold(Arc<Order>, Vec<NodeId>, usize),
    /// The dimension `dim` becomes one for each stride, which together step through it from `start`.
    #[allow(missing_docs)]
    Strided { source: NodeId, dim: usize, start: i64, strides: Vec<i64> },
    /// What a loop has at the start of each step, along a new first dimension. The operand is what
    /// it has at the first. A [`Kind::Last`] says what follows.
    Carried(NodeId),
    /// Pairs of a [`Kind::Carried`] and what it is after each step, for all that a loop carries.
    /// This is the first of them after the last step.
    Last(Vec<NodeId>),
}

impl Kind {
    /// The same kind of node, with these operands.
    pub fn with_operands(&self, new: &[NodeId]) -> Kind {
        let mut kind = self.clone();
        match &mut kind {
            Kind::Input(_) | Kind::Const(_) | Kind::Iota | Kind::Constants(_) => {}
            Kind::Apply(_, old)
            | Kind::Concat(old, _)
            | Kind::Fold(_, old, _)
            | Kind::Last(old) => *old = new.to_vec(),
            Kind::Take(old) | Kind::Product(old) | Kind::Overwrite { operands: old, .. } => {
                old.copy_from_slice(new)
            }
            Kind::Put(old, _) => old.copy_from_slice(new),
            Kind::Reduce(_, source)
            | Kind::Reshape(source)
            | Kind::Permute(source, _)
            | Kind::Expand(source)
            | Kind::Carried(source)
            | Kind::Strided { source, .. }
            | Kind::Slice { source, .. } => *source = new[0],
        }
        kind
    }

    /// The nodes that this one reads.
    pub fn operands(&self) -> &[NodeId] {
        match self {
            Kind::Input(_) | Kind::Const(_) | Kind::Iota | Kind::Constants(_) => &[],
            Kind::Apply(_, operands)
            | Kind::Concat(operands, _)
            | Kind::Fold(_, operands, _)
            | Kind::Last(operands) => operands,
            Kind::Take(operands) | Kind::Product(operands) | Kind::Overwrite { operands, .. } => {
                operands
            }
            Kind::Put(operands, _) => operands,
            Kind::Reduce(_, source)
            | Kind::Reshape(source)
            | Kind::Permute(source, _)
            | Kind::Expand(source)
            | Kind::Carried(source)
            | Kind::Strided { source, .. }
            | Kind::Slice { source, .. } => std::slice::from_ref(source),
        }
    }
}

/// A tensor value.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Node {
    pub kind: Kind,
    pub dtype: DType,
    pub shape: Vec<i64>,
    pub origin: Origin,
}

impl Node {
    /// The number of elements.
    pub fn numel(&self) -> i64 {
        self.shape.iter().product()
    }
}

/// Where an input's memory is, which matters on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Residence {
    /// On the target, at an address that is a multiple of `align` bytes.
    #[allow(missing_docs)]
    Device { align: i64 },
    /// One element in host memory, passed to kernels by value.
    Host,
}

/// A tensor that the caller supplies.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Input {
    pub node: NodeId,
    pub layout: Layout,
    pub residence: Residence,
}

/// A tensor that the graph writes, in a layout without gaps or overlap.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Output {
    pub node: NodeId,
    pub layout: Layout,
}

/// A change to an input's own memory. Nodes see the inputs as they were before every write, and a
/// later write takes the place of an earlier one.
#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    /// The input's position.
    pub input: usize,
    /// The part of it that is written: a layout with no overlap, at an offset in elements.
    pub layout: Layout,
    #[allow(missing_docs)]
    pub offset: i64,
    /// What that part gets.
    pub node: NodeId,
    /// If it gets that as from a [`Kind::Put`], the positions and the dimension.
    pub positions: Option<(NodeId, usize)>,
    #[allow(missing_docs)]
    pub origin: Origin,
}

/// A `Bool` tensor that must be true throughout, or the run fails with `message`.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Check {
    pub node: NodeId,
    pub message: String,
}

/// Why the verifier refused a node.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

fn require(holds: bool, message: impl FnOnce() -> String) -> Result<(), Invalid> {
    if holds { Ok(()) } else { Err(Invalid(message())) }
}

fn verify_shape(shape: &[i64]) -> Result<(), Invalid> {
    let size =
        shape.iter().try_fold(1i64, |n, &size| (size >= 0).then(|| n.saturating_mul(size.max(1))));
    require(shape.len() <= MAX_RANK && size.is_some_and(|n| n <= MAX_ELEMENTS), || {
        format!("{shape:?} is not a shape of at most {MAX_RANK} dimensions and 2^56 elements")
    })
}

fn verify_layout(layout: &Layout) -> Result<(), Invalid> {
    verify_shape(&layout.shape)?;
    let Layout { shape, strides } = layout;
    let in_range = strides.iter().all(|stride| (0..=MAX_ELEMENTS).contains(stride));
    require(strides.len() == shape.len() && in_range && layout.span() <= MAX_ELEMENTS, || {
        format!("{strides:?} are not strides for the shape {shape:?}")
    })
}

/// A well-formed tensor program with concrete shapes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    nodes: Vec<Node>,
    inputs: Vec<Input>,
    outputs: Vec<Output>,
    writes: Vec<Write>,
    checks: Vec<Check>,
    origin: Origin,
}

impl Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.index()]
    }
}

impl Graph {
    /// Every node, operands before users.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = (NodeId, &Node)> + ExactSizeIterator {
        self.nodes.iter().enumerate().map(|(index, node)| (NodeId(index as u32), node))
    }

    /// The inputs, in the order that a run takes them.
    pub fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    /// The outputs, in the order that a run takes them.
    pub fn outputs(&self) -> &[Output] {
        &self.outputs
    }

    /// The writes to inputs, in order.
    pub fn writes(&self) -> &[Write] {
        &self.writes
    }

    /// The checks on values.
    pub fn checks(&self) -> &[Check] {
        &self.checks
    }

    /// What new nodes are attributed to.
    pub fn origin(&self) -> Origin {
        self.origin
    }

    /// Attributes the nodes added from now on to `origin`.
    pub fn set_origin(&mut self, origin: Origin) {
        self.origin = origin;
    }

    /// Adds an input.
    pub fn input(
        &mut self,
        dtype: DType,
        layout: Layout,
        residence: Residence,
    ) -> Result<NodeId, Invalid> {
        verify_layout(&layout)?;
        match residence {
            Residence::Host => {
                require(layout.numel() == 1, || "a host input has one element".into())?
            }
            Residence::Device { align } => {
                require(align >= dtype.size() && (align as u64).is_power_of_two(), || {
                    format!("an alignment of {align} is not a power of two that suits {dtype}")
                })?
            }
        }
        let node = self.push(Kind::Input(self.inputs.len()), dtype, layout.shape.clone());
        self.inputs.push(Input { node, layout, residence });
        Ok(node)
    }

    /// Adds an output and returns its position.
    pub fn output(&mut self, node: NodeId, layout: Layout) -> Result<usize, Invalid> {
        verify_layout(&layout)?;
        require(layout.shape == self.get(node)?.shape && layout.is_dense(), || {
            format!("an output's strides leave no gap or overlap, unlike {:?}", layout.strides)
        })?;
        self.outputs.push(Output { node, layout });
        Ok(self.outputs.len() - 1)
    }

    /// Adds a write to an input.
    pub fn write(&mut self, write: Write) -> Result<(), Invalid> {
        let Write { layout, offset, .. } = &write;
        verify_layout(layout)?;
        let input = self.inputs.get(write.input).filter(|it| it.residence != Residence::Host);
        let input =
            input.ok_or_else(|| Invalid("only an input on the target is written".into()))?;
        let is_inside =
            layout.numel() == 0 || (0..=input.layout.span() - layout.span()).contains(offset);
        require(is_inside && !layout.may_overlap(), || {
            "a write lies inside its input, and no two of its elements share a place".into()
        })?;
        let part = Node { shape: layout.shape.clone(), ..self[input.node].clone() };
        let value = self.get(write.node)?;
        let fits = match write.positions {
            Some((at, dim)) => is_put(&part, value, self.get(at)?, dim),
            None => (value.dtype, &value.shape) == (part.dtype, &part.shape),
        };
        require(fits, || "a write has the dtype and the shape of what it changes".into())?;
        self.writes.push(write);
        Ok(())
    }

    /// Adds a check.
    pub fn check(&mut self, node: NodeId, message: &str) -> Result<(), Invalid> {
        require(self.get(node)?.dtype == DType::Bool, || "a check takes a bool tensor".into())?;
        self.checks
            .push(Check { node, message: message.replace(char::is_control, " ").trim().into() });
        Ok(())
    }

    /// Adds a node other than an input, once it is verified to have this dtype and shape.
    pub fn add(&mut self, kind: Kind, dtype: DType, shape: Vec<i64>) -> Result<NodeId, Invalid> {
        verify_shape(&shape)?;
        let operands: Vec<&Node> =
            kind.operands().iter().map(|&id| self.get(id)).collect::<Result<_, _>>()?;
        let (name, rule, holds) = rule(&kind, &operands, dtype, &shape);
        require(holds, || {
            let types: Vec<_> =
                operands.iter().map(|n| format!("{}{:?}", n.dtype, n.shape)).collect();
            format!("{name} can't make {dtype}{shape:?} from ({}): {rule}", types.join(", "))
        })?;
        Ok(self.push(kind, dtype, shape))
    }

    /// Adds an elementwise op.
    pub fn apply(&mut self, op: Op, operands: &[NodeId]) -> Result<NodeId, Invalid> {
        let dtypes: Vec<DType> =
            operands.iter().map(|&id| Ok(self.get(id)?.dtype)).collect::<Result<_, _>>()?;
        let dtype =
            op.result(&dtypes).ok_or_else(|| Invalid(format!("{op} doesn't take {dtypes:?}")))?;
        self.add(Kind::Apply(op, operands.to_vec()), dtype, self[operands[0]].shape.clone())
    }

    /// Adds a tensor full of `value`.
    pub fn constant(&mut self, dtype: DType, value: f64, shape: &[i64]) -> Result<NodeId, Invalid> {
        self.add(Kind::Const(scalar::from_f64(dtype, value)), dtype, shape.to_vec())
    }

    fn get(&self, id: NodeId) -> Result<&Node, Invalid> {
        self.nodes.get(id.index()).ok_or_else(|| Invalid("a node of another graph".into()))
    }

    fn push(&mut self, kind: Kind, dtype: DType, shape: Vec<i64>) -> NodeId {
        self.nodes.push(Node { kind, dtype, shape, origin: self.origin });
        NodeId(self.nodes.len() as u32 - 1)
    }
}
