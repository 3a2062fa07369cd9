//! The strides that eager gives a result. Traced metadata is sometimes wrong about them, and the
//! bits of a later sum depend on them, so they are worked out here by eager's own rules.

use std::cmp::Ordering;

use qfuse_ir::Layout;

use crate::{Result, decline};

/// The dimensions of a channels-last tensor of this rank, fastest first.
fn channels_last_order(rank: usize) -> Vec<usize> {
    [1].into_iter().chain((2..rank).rev()).chain([0]).collect()
}

/// A layout without gaps. Unlike a row-major one, a size of 0 zeroes the strides outside it.
fn packed(shape: &[i64], order: &[usize]) -> Layout {
    let mut layout = Layout::dense(shape, order.iter().copied());
    order
        .iter()
        .skip_while(|&&dim| shape[dim] != 0)
        .skip(1)
        .for_each(|&dim| layout.strides[dim] = 0);
    layout
}

/// The dimensions from fastest to slowest. The first operand that tells two apart decides.
pub fn order_by_strides(shape: &[i64], operands: &[Vec<i64>]) -> Vec<usize> {
    let compare = |a: usize, b: usize| {
        let telling = operands.iter().filter(|strides| strides[a] != 0 && strides[b] != 0);
        let by_size = if shape[a] > shape[b] { Ordering::Greater } else { Ordering::Equal };
        telling.map(|strides| strides[a].cmp(&strides[b]).then(by_size)).find(|order| order.is_ne())
    };
    // The comparison isn't transitive, so the result depends on this being an insertion sort.
    let mut order: Vec<usize> = (0..shape.len()).rev().collect();
    for mut moving in 1..order.len() {
        for other in (0..moving).rev() {
            match compare(order[other], order[moving]) {
                Some(Ordering::Greater) => order.swap(other, std::mem::replace(&mut moving, other)),
                Some(_) => break,
                None => {}
            }
        }
    }
    order
}

/// The strides of an operand that is broadcast to `shape`.
pub fn broadcast(operand: &Layout, shape: &[i64]) -> Vec<i64> {
    let mut strides = vec![0; shape.len() - operand.shape.len()];
    for (size, stride) in operand.dims() {
        strides.push(if size == shape[strides.len()] { stride } else { 0 });
    }
    strides
}

/// The layout of an elementwise result of this shape.
pub fn elementwise(shape: &[i64], operands: &[Layout]) -> Layout {
    if operands.iter().all(|operand| operand.shape == shape) {
        if operands.iter().all(Layout::is_contiguous) {
            return Layout::contiguous(shape);
        }
        if shape.len() == 4
            && operands.iter().all(|operand| operand.is_dense_in(channels_last_order(4)))
        {
            return packed(shape, &channels_last_order(4));
        }
        if operands
            .iter()
            .all(|operand| operand.is_dense() && operand.strides == operands[0].strides)
        {
            return operands[0].clone();
        }
    }
    let strides: Vec<_> = operands.iter().map(|operand| broadcast(operand, shape)).collect();
    let order = order_by_strides(shape, &strides);
    if order.iter().rev().is_sorted() { Layout::contiguous(shape) } else { packed(shape, &order) }
}

/// The layout of a copy that preserves the memory format.
pub fn preserved(layout: &Layout) -> Layout {
    if layout.is_dense() {
        return layout.clone();
    }
    Layout::dense(
        &layout.shape,
        order_by_strides(&layout.shape, std::slice::from_ref(&layout.strides)),
    )
}

/// Whether two elements may share an address although no stride is 0, which is all that eager
/// looks for. A write then keeps the strides, and the last value for each address.
pub fn may_overlap_unnoticed(layout: &Layout) -> bool {
    layout.may_overlap() && layout.dims().all(|(size, stride)| size == 1 || stride > 0)
}

/// Whether eager takes the strides for those of a channels-last tensor.
pub fn looks_channels_last(layout: &Layout) -> bool {
    let Layout { shape, strides } = layout;
    if !matches!(shape.len(), 4 | 5) || strides[1] == 0 {
        return false;
    }
    let mut least = strides[1];
    channels_last_order(shape.len()).into_iter().all(|dim| {
        let fits = shape[dim] != 0 && strides[dim] >= least && !(dim == 0 && least == strides[1]);
        least = strides[dim] * shape[dim].max(1);
        fits
    })
}

/// The layout of a new tensor that is channels-last if all of `models` look so.
pub fn suggested<'a>(shape: &[i64], mut models: impl Iterator<Item = &'a Layout>) -> Layout {
    if models.all(looks_channels_last) {
        packed(shape, &channels_last_order(shape.len()))
    } else {
        Layout::contiguous(shape)
    }
}

/// The layout of a tensor like `model` in the named memory format.
pub fn in_format(model: &Layout, format: Option<&str>) -> Result<Layout> {
    match (format, model.shape.len()) {
        (None | Some("preserve_format"), _) => Ok(preserved(model)),
        (Some("contiguous_format"), _) => Ok(Layout::contiguous(&model.shape)),
        (Some("channels_last"), rank @ 4) | (Some("channels_last_3d"), rank @ 5) => {
            Ok(packed(&model.shape, &channels_last_order(rank)))
        }
        (Some(format), rank) => decline(format!("{format} doesn't suit {rank} dimensions")),
    }
}
