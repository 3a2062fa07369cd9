//! Makes a graph from another, with the same inputs, outputs, writes and checks.

use qfuse_ir::{DType, Graph, Kind, Node, NodeId, Op, Write};

/// The new graph so far. Its methods give `None` for a node that the verifier refuses.
pub struct Rebuild<'a> {
    pub old: &'a Graph,
    pub new: Graph,
    /// What each old node has become.
    pub images: Vec<Option<NodeId>>,
    /// The writes to make, in terms of old nodes.
    pub writes: Vec<Write>,
}

impl<'a> Rebuild<'a> {
    pub fn new(old: &'a Graph) -> Option<Rebuild<'a>> {
        let (mut new, mut images) = (Graph::default(), vec![None; old.nodes().len()]);
        for input in old.inputs() {
            new.set_origin(old[input.node].origin);
            let image = new.input(old[input.node].dtype, input.layout.clone(), input.residence);
            images[input.node.index()] = Some(image.ok()?);
        }
        Some(Rebuild { old, new, images, writes: old.writes().to_vec() })
    }

    /// What an old node's operands have become.
    pub fn images_of(&self, kind: &Kind) -> Option<Vec<NodeId>> {
        kind.operands().iter().map(|id| self.images[id.index()]).collect()
    }

    /// An old node, with these operands.
    pub fn copy(&mut self, id: NodeId, operands: &[NodeId]) -> Option<NodeId> {
        let node = &self.old[id];
        self.new.set_origin(node.origin);
        self.add(node.kind.with_operands(operands), node.dtype, node.shape.clone())
    }

    pub fn add(&mut self, kind: Kind, dtype: DType, shape: Vec<i64>) -> Option<NodeId> {
        self.new.add(kind, dtype, shape).ok()
    }

    /// A node with the dtype of its first operand.
    pub fn like(&mut self, kind: Kind, shape: Vec<i64>) -> Option<NodeId> {
        let dtype = self.new[kind.operands()[0]].dtype;
        self.add(kind, dtype, shape)
    }

    /// Moves one dimension to another place among the rest.
    pub fn move_dim(&mut self, node: NodeId, from: usize, to: usize) -> Option<NodeId> {
        let shape = &self.new[node].shape;
        let mut order: Vec<usize> = (0..shape.len()).filter(|&dim| dim != from).collect();
        order.insert(to, from);
        let shape = order.iter().map(|&dim| shape[dim]).collect();
        if from == to { Some(node) } else { self.like(Kind::Permute(node, order), shape) }
    }

    /// An elementwise op.
    pub fn apply(&mut self, op: Op, operands: &[NodeId]) -> Option<NodeId> {
        self.new.apply(op, operands).ok()
    }

    /// A comparison of the position along a dimension with a number, which comes first.
    pub fn position_is(
        &mut self,
        op: Op,
        number: i64,
        shape: &[i64],
        dim: usize,
    ) -> Option<NodeId> {
        let counts = self.add(Kind::Iota, DType::I32, vec![shape[dim]])?;
        let counts = self.along(counts, shape, dim)?;
        let number = self.add(Kind::Const(number as u64), DType::I32, shape.to_vec())?;
        self.apply(op, &[number, counts])
    }

    /// A vector along one dimension of a shape.
    pub fn along(&mut self, vector: NodeId, shape: &[i64], dim: usize) -> Option<NodeId> {
        let mut narrow = vec![1; shape.len()];
        narrow[dim] = shape[dim];
        let narrow = self.like(Kind::Reshape(vector), narrow)?;
        self.like(Kind::Expand(narrow), shape.to_vec())
    }

    /// A node's bits in an integer that ops take, if `all` or if its own dtype is only for storage.
    pub fn raw(&mut self, mut node: NodeId, all: bool) -> Option<NodeId> {
        let dtype = self.new[node].dtype;
        if dtype.is_narrow_float() || (all && dtype.is_float()) {
            node = self.apply(Op::Bitcast(DType::raw(dtype.size())), &[node])?;
        }
        let own = self.new[node].dtype;
        let wide = if all && own == DType::Bool { DType::I32 } else { own.widened() };
        if wide == own { Some(node) } else { self.apply(Op::Cast(wide), &[node]) }
    }

    /// The reverse of [`Rebuild::raw`].
    pub fn unraw(&mut self, mut node: NodeId, dtype: DType) -> Option<NodeId> {
        let Node { dtype: own, shape, .. } = self.new[node].clone();
        if own != dtype && dtype == DType::Bool {
            let zero = self.add(Kind::Const(0), own, shape)?;
            return self.apply(Op::Ne, &[node, zero]);
        }
        let narrow = if dtype.is_float() { DType::raw(dtype.size()) } else { dtype };
        if own != dtype && own != narrow {
            node = self.apply(Op::Cast(narrow), &[node])?;
        }
        if self.new[node].dtype == dtype {
            Some(node)
        } else {
            self.apply(Op::Bitcast(dtype), &[node])
        }
    }

    /// A select on any dtype, which keeps every bit.
    pub fn select(&mut self, condition: NodeId, yes: NodeId, no: NodeId) -> Option<NodeId> {
        let arms = [condition, self.raw(yes, false)?, self.raw(no, false)?];
        let chosen = self.apply(Op::Select, &arms)?;
        self.unraw(chosen, self.new[yes].dtype)
    }

    /// `length` elements along a dimension.
    pub fn slice(
        &mut self,
        source: NodeId,
        dim: usize,
        [start, length, step]: [i64; 3],
    ) -> Option<NodeId> {
        let mut shape = self.new[source].shape.clone();
        if std::mem::replace(&mut shape[dim], length) == length {
            return Some(source);
        }
        self.like(Kind::Slice { source, dim, start, step }, shape)
    }

    /// The old nodes that must have images by the end.
    pub fn roots(&self) -> Vec<NodeId> {
        let outputs = self.old.outputs().iter().map(|output| output.node);
        let written = self
            .writes
            .iter()
            .flat_map(|write| [write.node].into_iter().chain(write.positions.map(|entry| entry.0)));
        outputs.chain(written).chain(self.old.checks().iter().map(|check| check.node)).collect()
    }

    pub fn finish(&mut self) -> Option<Graph> {
        for output in self.old.outputs() {
            self.new.output(self.images[output.node.index()]?, output.layout.clone()).ok()?;
        }
        for write in &self.writes {
            let mut write = Write { node: self.images[write.node.index()]?, ..write.clone() };
            if let Some((at, _)) = &mut write.positions {
                *at = self.images[at.index()]?;
            }
            self.new.write(write).ok()?;
        }
        for check in self.old.checks() {
            self.new.check(self.images[check.node.index()]?, &check.message).ok()?;
        }
        Some(std::mem::take(&mut self.new))
    }
}
