//! Positions in a tensor as affine functions of the axes, so that no kernel divides to find one.

use qfuse_ir::{Layout, NodeId};

use crate::{Affine, Axis};

/// Why a trace must start over.
pub enum Restart {
    /// This axis must become two, the inner one of this extent.
    Split(Axis, i64),
    Cut(NodeId),
}

/// The row-major position of an index.
pub fn flat(shape: &[i64], index: &[Affine]) -> Affine {
    let (mut position, steps) = (Affine::default(), Layout::contiguous(shape).strides);
    index.iter().zip(steps).for_each(|(each, step)| position.add_scaled(each, step));
    position
}

/// The index that has a row-major position. If there is none, `or_cut` is cut.
pub fn unflattened(
    position: &Affine,
    shape: &[i64],
    extents: &[i64],
    or_cut: NodeId,
) -> Result<Vec<Affine>, Restart> {
    let (mut rest, mut index) = (position.clone(), Vec::new());
    for &size in shape.iter().rev() {
        let (quotient, remainder) = divide(&rest, size, extents, or_cut)?;
        index.insert(0, remainder);
        rest = quotient;
    }
    Ok(index)
}

/// The quotient and the remainder as affine functions. If no split makes them so, `or_cut` is cut.
pub fn divide(
    index: &Affine,
    size: i64,
    extents: &[i64],
    or_cut: NodeId,
) -> Result<(Affine, Affine), Restart> {
    let (mut quotient, mut remainder) =
        (Affine::constant(index.offset / size), Affine::constant(index.offset % size));
    for &(axis, step) in index.terms() {
        quotient.add_term(axis, step / size);
        remainder.add_term(axis, step % size);
    }
    if remainder.max(extents) < size {
        return Ok((quotient, remainder));
    }
    let straddles = |&&(axis, step): &&(Axis, i64)| {
        size % step == 0 && extents[axis] > size / step && extents[axis] % (size / step) == 0
    };
    Err(match remainder.terms().iter().find(straddles) {
        Some(&(axis, step)) => Restart::Split(axis, size / step),
        None => Restart::Cut(or_cut),
    })
}
