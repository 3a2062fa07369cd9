//! Axes, sets of axes, and the affine functions of axes that index tensors and memory.

use std::fmt;
use std::ops::{BitAnd, BitOr, Sub};

/// An axis of a kernel: a position in its extents.
pub type Axis = usize;

/// A set of axes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct AxisSet(u64);

impl AxisSet {
    /// The number of axes that a set can tell apart.
    pub const CAPACITY: usize = 64;
    /// No axis.
    pub const EMPTY: AxisSet = AxisSet(0);

    /// Only `axis`.
    pub fn of(axis: Axis) -> AxisSet {
        AxisSet(1 << axis)
    }

    /// Whether `axis` is a member.
    pub fn has(self, axis: Axis) -> bool {
        self.0 >> axis & 1 == 1
    }

    /// Whether there is no member.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Whether every member is in `other`.
    pub fn within(self, other: AxisSet) -> bool {
        (self - other).is_empty()
    }

    /// The members in rising order.
    pub fn iter(self) -> impl DoubleEndedIterator<Item = Axis> + Clone {
        (0..(64 - self.0.leading_zeros()) as usize).filter(move |&axis| self.has(axis))
    }

    /// The product of the members' extents.
    pub fn volume(self, extents: &[i64]) -> i64 {
        self.iter().fold(1, |volume, axis| volume.saturating_mul(extents[axis]))
    }
}

impl FromIterator<Axis> for AxisSet {
    fn from_iter<I: IntoIterator<Item = Axis>>(axes: I) -> AxisSet {
        axes.into_iter().fold(AxisSet::EMPTY, |set, axis| set | AxisSet::of(axis))
    }
}

impl BitOr for AxisSet {
    type Output = AxisSet;

    fn bitor(self, other: AxisSet) -> AxisSet {
        AxisSet(self.0 | other.0)
    }
}

impl BitAnd for AxisSet {
    type Output = AxisSet;

    fn bitand(self, other: AxisSet) -> AxisSet {
        AxisSet(self.0 & other.0)
    }
}

impl Sub for AxisSet {
    type Output = AxisSet;

    fn sub(self, other: AxisSet) -> AxisSet {
        AxisSet(self.0 & !other.0)
    }
}

impl fmt::Display for AxisSet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let names: Vec<String> = self.iter().map(|axis| format!("a{axis}")).collect();
        write!(f, "[{}]", names.join(","))
    }
}

/// An offset plus a positive step for each of some axes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Affine {
    /// The value where every axis is 0.
    pub offset: i64,
    /// Sorted by axis, with no step of 0.
    terms: Vec<(Axis, i64)>,
}

impl Affine {
    /// A constant.
    pub fn constant(offset: i64) -> Affine {
        Affine { offset, terms: Vec::new() }
    }

    /// The position along `axis`.
    pub fn axis(axis: Axis) -> Affine {
        Affine { offset: 0, terms: vec![(axis, 1)] }
    }

    /// The position in a row-major array over `axes`, counted in `unit`s.
    pub fn dense(axes: AxisSet, extents: &[i64], unit: i64) -> Affine {
        let (mut sum, mut step) = (Affine::default(), unit);
        for axis in axes.iter().rev() {
            sum.add_term(axis, step);
            step *= extents[axis];
        }
        sum
    }

    /// Each axis with its step.
    pub fn terms(&self) -> &[(Axis, i64)] {
        &self.terms
    }

    /// The axes that the value depends on.
    pub fn axes(&self) -> AxisSet {
        self.terms.iter().map(|term| term.0).collect()
    }

    /// The step along `axis`, which is 0 if the value doesn't depend on it.
    pub fn step(&self, axis: Axis) -> i64 {
        self.terms.iter().find(|term| term.0 == axis).map_or(0, |term| term.1)
    }

    /// The axis with the least step.
    pub fn fastest(&self) -> Option<(Axis, i64)> {
        self.terms.iter().rev().copied().min_by_key(|term| term.1)
    }

    /// The greatest value over these extents.
    pub fn max(&self, extents: &[i64]) -> i64 {
        self.terms.iter().fold(self.offset, |sum, &(axis, step)| sum + step * (extents[axis] - 1))
    }

    /// The value at `position`.
    pub fn at(&self, position: &[i64]) -> i64 {
        self.terms.iter().fold(self.offset, |sum, &(axis, step)| sum + step * position[axis])
    }

    /// Adds `step` times the position along `axis`.
    pub fn add_term(&mut self, axis: Axis, step: i64) {
        match self.terms.binary_search_by_key(&axis, |term| term.0) {
            Ok(found) => self.terms[found].1 += step,
            Err(place) if step != 0 => self.terms.insert(place, (axis, step)),
            Err(_) => {}
        }
    }

    /// Adds `factor` times `other`.
    pub fn add_scaled(&mut self, other: &Affine, factor: i64) {
        self.offset += other.offset * factor;
        other.terms.iter().for_each(|&(axis, step)| self.add_term(axis, step * factor));
    }

    /// The function plus a constant.
    pub fn shifted(mut self, by: i64) -> Affine {
        self.offset += by;
        self
    }

    /// Replaces each axis by its entry in `images`.
    pub fn substitute(&self, images: &[Affine]) -> Affine {
        let mut sum = Affine::constant(self.offset);
        self.terms.iter().for_each(|&(axis, step)| sum.add_scaled(&images[axis], step));
        sum
    }

    /// The function where `axis` is held at `position`.
    pub fn pin(&self, axis: Axis, position: i64) -> Affine {
        let terms = self.terms.iter().copied().filter(|term| term.0 != axis).collect();
        Affine { offset: self.offset + self.step(axis) * position, terms }
    }
}

impl fmt::Display for Affine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut parts: Vec<String> =
            self.terms.iter().map(|(axis, step)| format!("{step}*a{axis}")).collect();
        if self.offset != 0 || parts.is_empty() {
            parts.push(self.offset.to_string());
        }
        f.write_str(&parts.join(" + "))
    }
}
