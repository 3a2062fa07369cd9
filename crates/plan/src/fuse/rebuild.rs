//! Makes a graph from another, with the same inputs, outputs and checks.

use qfuse_ir::{DType, Graph, Kind, NodeId};

/// The new graph so far. Its methods give `None` for a node that the verifier refuses.
pub struct Rebuild<'a> {
    pub old: &'a Graph,
    pub new: Graph,
    /// What each old node has become.
    pub images: Vec<Option<NodeId>>,
}

impl<'a> Rebuild<'a> {
    pub fn new(old: &'a Graph) -> Option<Rebuild<'a>> {
        let (mut new, mut images) = (Graph::default(), vec![None; old.nodes().len()]);
        for input in old.inputs() {
            new.set_origin(old[input.node].origin);
            let image = new.input(old[input.node].dtype, input.layout.clone(), input.residence);
            images[input.node.index()] = Some(image.ok()?);
        }
        Some(Rebuild { old, new, images })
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

    /// The old nodes that must have images by the end.
    pub fn roots(&self) -> Vec<NodeId> {
        let outputs = self.old.outputs().iter().map(|output| output.node);
        outputs.chain(self.old.checks().iter().map(|check| check.node)).collect()
    }

    pub fn finish(&mut self) -> Option<Graph> {
        for output in self.old.outputs() {
            self.new.output(self.images[output.node.index()]?, output.layout.clone()).ok()?;
        }
        for check in self.old.checks() {
            self.new.check(self.images[check.node.index()]?, &check.message).ok()?;
        }
        Some(std::mem::take(&mut self.new))
    }
}
