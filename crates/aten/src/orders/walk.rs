//! The loops that eager runs over a tensor that it reduces.

use std::ops::Range;

use qfuse_ir::Layout;

use crate::strides;

/// A loop's count, and the elements that the tensor steps in it.
pub type Loop = (i64, i64);

pub struct Walk {
    /// The reduced dimensions with more than one element, slowest first.
    pub dims: Vec<usize>,
    /// Fastest first. The reduced loops lie inside the kept ones.
    pub reduced: Vec<Loop>,
    pub kept: Vec<Loop>,
}

/// Joins each loop to the one inside it, where together they step evenly.
fn coalesced(loops: impl Iterator<Item = Loop>) -> Vec<Loop> {
    let mut joined: Vec<Loop> = Vec::new();
    for (size, stride) in loops.filter(|each| each.0 > 1) {
        match joined.last_mut() {
            Some((inner, step)) if *inner * *step == stride => *inner *= size,
            _ => joined.push((size, stride)),
        }
    }
    joined
}

impl Walk {
    pub fn new(layout: &Layout, reduces: impl Fn(usize) -> bool) -> Walk {
        let long = (0..layout.shape.len()).filter(|&dim| layout.shape[dim] > 1);
        let (reduced, kept): (Vec<usize>, Vec<usize>) = long.partition(|&dim| reduces(dim));
        let part = layout.permute(&reduced);
        let order = strides::order_by_strides(&part.shape, std::slice::from_ref(&part.strides));
        Walk {
            dims: order.iter().rev().map(|&n| reduced[n]).collect(),
            reduced: coalesced(part.permute(&order).dims()),
            kept: coalesced(layout.permute(&kept).dims().rev()),
        }
    }

    /// The elements behind each result.
    pub fn count(&self) -> i64 {
        self.reduced.iter().map(|each| each.0).product()
    }

    pub fn results(&self) -> i64 {
        self.kept.iter().map(|each| each.0).product()
    }

    /// The two innermost loops. One that is missing runs once.
    pub fn innermost(&self) -> [Loop; 2] {
        let mut loops = self.reduced.iter().chain(&self.kept).copied();
        [0, 1].map(|_| loops.next().unwrap_or((1, 0)))
    }

    /// How a CPU goes through some of one result's elements: as rectangles of the two innermost
    /// loops. Each has its elements and its number of rows.
    pub fn rectangles(&self, mut range: Range<i64>) -> Vec<(Range<i64>, i64)> {
        let [width, height] = [0, 1].map(|n| self.reduced.get(n).map_or(1, |each| each.0));
        let mut found = Vec::new();
        while !range.is_empty() {
            let left = range.end - range.start;
            let columns = left.min(width - range.start % width);
            let rows = if columns == width {
                (left / width).min(height - range.start / width % height)
            } else {
                1
            };
            found.push((range.start..range.start + rows * columns, rows));
            range.start += rows * columns;
        }
        found
    }
}
