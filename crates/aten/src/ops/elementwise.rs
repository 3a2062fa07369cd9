//! What elementwise ops share: promotion, broadcasting and the result's strides.

use qfuse_ir::{DType, Layout, NodeId};

use crate::convert::{arithmetic, compute_type, result_type};
use crate::lowering::{Lowering, Value};
use crate::{Result, decline, strides};

/// An elementwise op under way.
pub struct Elementwise {
    /// The dtype that the operands are converted to.
    pub common: DType,
    pub layout: Layout,
}

pub fn broadcast_shape(operands: &[&Value]) -> Result<Vec<i64>> {
    let mut shape: Vec<i64> = Vec::new();
    for tensor in operands.iter().filter_map(|operand| operand.tensor().ok()) {
        shape.splice(0..0, vec![1; tensor.rank().saturating_sub(shape.len())]);
        for (size, &own) in shape.iter_mut().rev().zip(tensor.shape().iter().rev()) {
            match *size {
                1 => *size = own,
                _ if own == 1 || own == *size => {}
                _ => return decline("the shapes don't broadcast"),
            }
        }
    }
    Ok(shape)
}

/// The layout of an operand once it has been converted to `dtype` in a copy.
pub fn layout_as(operand: &Value, dtype: Option<DType>) -> Layout {
    match operand {
        Value::Tensor(tensor) if dtype.is_some_and(|dtype| dtype != tensor.dtype) => {
            strides::preserved(&tensor.layout)
        }
        Value::Tensor(tensor) => tensor.layout.clone(),
        _ => Layout::default(),
    }
}

impl Elementwise {
    /// An op in the promoted type of its operands.
    pub fn new(cx: &Lowering, operands: &[&Value]) -> Result<Elementwise> {
        Elementwise::in_type(cx, operands, result_type(cx, operands)?)
    }

    pub fn in_type(cx: &Lowering, operands: &[&Value], common: DType) -> Result<Elementwise> {
        // A CUDA kernel converts as it loads, where the CPU makes a copy first.
        let copied_to = Some(common).filter(|_| !cx.on_cuda());
        let layouts: Vec<Layout> =
            operands.iter().map(|operand| layout_as(operand, copied_to)).collect();
        Ok(Elementwise {
            common: arithmetic(common)?,
            layout: strides::elementwise(&broadcast_shape(operands)?, &layouts),
        })
    }

    /// Declines `Bool` operands, for an op that eager lacks on them.
    pub fn numeric(self) -> Result<Elementwise> {
        if self.common == DType::Bool { decline("the op isn't defined on bool") } else { Ok(self) }
    }

    /// An operand rounded to the common dtype, in the type that the op computes in.
    pub fn operand(&self, cx: &mut Lowering, value: &Value) -> Result<NodeId> {
        let node = cx.node(value)?;
        let node = cx.convert(node, self.common)?;
        let node = cx.widen(node)?;
        cx.broadcast(node, &self.layout.shape)
    }

    /// The same, but if `direct` and the common dtype is a float, without that rounding.
    pub fn operand_or_direct(
        &self,
        cx: &mut Lowering,
        value: &Value,
        direct: bool,
    ) -> Result<NodeId> {
        if direct && self.common.is_float() {
            cx.converted(value, compute_type(self.common), &self.layout.shape)
        } else {
            self.operand(cx, value)
        }
    }

    /// The result, in the common dtype.
    pub fn finish(self, cx: &mut Lowering, node: NodeId) -> Result<Value> {
        let node = cx.convert(node, self.common)?;
        Ok(cx.fresh(node, self.layout))
    }
}
