//! Changes a kernel's axes without changing what it computes.

use std::cmp::Reverse;

use crate::{Access, Affine, Axis, AxisSet, Builder, Expr, Kernel, Value, ValueId};

/// The most values that unrolling may produce.
const UNROLLED_VALUES: i64 = 2048;
/// More accesses that are alike give an order of axes no more weight.
const MOST_ALIKE: usize = 16;

/// Adds `kernel` to `builder`, with each of its axes replaced by its entry in `images`.
fn transplant(builder: &mut Builder, kernel: &Kernel, images: &[Affine]) {
    let mut copies: Vec<ValueId> = Vec::with_capacity(kernel.values.len());
    for value in &kernel.values {
        copies.push(match &value.expr {
            Expr::Reduce(op, operand, reduced) => {
                let reduced =
                    reduced.iter().fold(AxisSet::EMPTY, |set, axis| set | images[axis].axes());
                builder.reduce(*op, copies[operand.index()], reduced)
            }
            _ => builder.copy_moved(value, &copies, |at| at.substitute(images)),
        });
    }
    for effect in &kernel.effects {
        builder.copy_effect(effect, &copies, |at| at.substitute(images));
    }
}

fn substitute(kernel: &Kernel, extents: Vec<i64>, images: &[Affine]) -> Kernel {
    let mut builder = Builder::like(kernel).with_extents(extents);
    transplant(&mut builder, kernel, images);
    builder.finish()
}

fn unchanged(kernel: &Kernel) -> Vec<Affine> {
    (0..kernel.extents.len()).map(Affine::axis).collect()
}

/// One kernel that does the work of both, on separate axes but for the loops that they share.
pub fn side_by_side(first: &Kernel, second: &Kernel) -> Option<Kernel> {
    let extents = [&first.extents[..], &second.extents].concat();
    if extents.len() > AxisSet::CAPACITY {
        return None;
    }
    let mut shifted: Vec<Affine> = (first.extents.len()..extents.len()).map(Affine::axis).collect();
    for (number, axis) in first.loops() {
        let same = second.loops().into_iter().filter(|entry| entry.0 == number);
        same.for_each(|entry| shifted[entry.1] = Affine::axis(axis));
    }
    let mut builder = Builder::like(first).with_extents(extents);
    transplant(&mut builder, first, &unchanged(first));
    transplant(&mut builder, second, &shifted);
    let mut both = builder.finish();
    both.origins.extend(&second.origins);
    Some(both)
}

/// Makes `from` the same axis as `to`. They have equal extents and nothing depends on both.
pub fn rename(kernel: &Kernel, from: Axis, to: Axis) -> Kernel {
    let mut images = unchanged(kernel);
    images[from] = Affine::axis(to);
    substitute(kernel, kernel.extents.clone(), &images)
}

/// Splits off a new inner axis, whose extent divides that of `axis`.
pub fn split(kernel: &Kernel, axis: Axis, inner: i64) -> Option<Kernel> {
    let (mut images, mut extents) = (unchanged(kernel), kernel.extents.clone());
    if extents.len() == AxisSet::CAPACITY {
        return None;
    }
    images[axis] = Affine::axis(extents.len());
    images[axis].add_term(axis, inner);
    extents[axis] /= inner;
    extents.push(inner);
    Some(substitute(kernel, extents, &images))
}

/// Replaces what depends on `axis` by a copy for each of its positions, unless that is too much.
pub fn unroll(kernel: &Kernel, axis: Axis) -> Option<Kernel> {
    let extent = kernel.extents[axis];
    let is_whole = |value: &Value| match &value.expr {
        Expr::Fold(fold, ..) => fold.at.axes().has(axis),
        expr => matches!(expr, Expr::Carried(..)) && value.axes.has(axis),
    };
    if kernel.values.iter().any(is_whole)
        || kernel.values.iter().filter(|value| value.axes.has(axis)).count() as i64 * extent
            > UNROLLED_VALUES
    {
        return None;
    }
    let mut builder = Builder::like(kernel);
    let mut copies: Vec<Vec<ValueId>> = vec![Vec::new(); extent as usize];
    for value in &kernel.values {
        for position in 0..copies.len() {
            let copy = match &value.expr {
                _ if position > 0 && !value.axes.has(axis) => copies[0][copies[position].len()],
                Expr::Reduce(op, operand, reduced) if reduced.has(axis) => {
                    let mut combined = copies[0][operand.index()];
                    for copy in &copies[1..] {
                        combined = builder.apply(*op, &[combined, copy[operand.index()]]);
                    }
                    builder.reduce(*op, combined, *reduced - AxisSet::of(axis))
                }
                _ => {
                    builder.copy_moved(value, &copies[position], |at| at.pin(axis, position as i64))
                }
            };
            copies[position].push(copy);
        }
    }
    for effect in &kernel.effects {
        for (position, copy) in copies.iter().enumerate() {
            builder.copy_effect(effect, copy, |at| at.pin(axis, position as i64));
        }
    }
    Some(builder.finish())
}

/// A row lookup's element size, and how it would go through memory if it took the rows in order.
/// There is no such walk if the position changes within a row.
fn walk_over_rows(kernel: &Kernel, id: ValueId) -> Option<(i64, Affine)> {
    let (table, position) = kernel[id].row_lookup()?;
    let (mut at, across) = (table.first.at.clone(), kernel[position].axes);
    (across & at.axes()).is_empty().then(|| {
        across.iter().for_each(|axis| at.add_term(axis, table.step));
        (kernel[id].dtype.size(), at)
    })
}

/// Drops unused axes, orders the rest by memory, and joins neighbours that always step together.
pub fn normalize(kernel: Kernel) -> Kernel {
    let indices = kernel.values.iter().filter_map(|value| value.expr.position());
    let accesses = || kernel.loads_and_rows().chain(kernel.stores());
    let functions: Vec<&Affine> =
        accesses().map(|entry| &entry.1.at).chain(indices.clone()).collect();
    // Accesses that differ only in their offsets count as one with all their bytes.
    let walk = |(id, access): (ValueId, &Access)| {
        let alike = accesses().filter(|(_, other)| {
            other.buffer == access.buffer && other.at.terms() == access.at.terms()
        });
        (kernel[id].dtype.size() * alike.take(MOST_ALIKE).count() as i64, access.at.clone())
    };
    let rows = kernel.iter().filter_map(|(id, _)| walk_over_rows(&kernel, id));
    let mut walks: Vec<(i64, Affine)> =
        kernel.loads().map(walk).chain(rows).chain(kernel.stores().map(walk)).collect();
    walks.sort_by_key(|(size, at)| Reverse((at.axes().volume(&kernel.extents), *size)));

    let used = functions.iter().fold(AxisSet::EMPTY, |set, at| set | at.axes()) - kernel.serial;
    let mut order: Vec<Axis> = used.iter().filter(|&axis| kernel.extents[axis] > 1).collect();
    // The largest access decides. An axis that it lacks goes outside, by the next that has it,
    // which also settles a tie.
    order.sort_by_cached_key(|&axis| {
        let all = walks.iter().map(|walk| &walk.1).chain(indices.clone());
        Reverse(
            all.map(|at| at.step(axis)).enumerate().filter(|step| step.1 != 0).collect::<Vec<_>>(),
        )
    });

    let joins = |outer: Axis, inner: Axis| {
        functions.iter().all(|at| at.step(outer) == at.step(inner) * kernel.extents[inner])
            && kernel.reductions().all(|(_, reduced)| reduced.has(outer) == reduced.has(inner))
    };
    let (mut extents, mut images) = (Vec::new(), vec![Affine::default(); kernel.extents.len()]);
    let mut run = 1;
    for (position, &axis) in order.iter().enumerate() {
        run *= kernel.extents[axis];
        if !order.get(position + 1).is_some_and(|&inner| joins(axis, inner)) {
            images[axis] = Affine::axis(extents.len());
            extents.push(std::mem::replace(&mut run, 1));
        }
    }
    for (_, axis) in kernel.loops() {
        images[axis] = Affine::axis(extents.len());
        extents.push(kernel.extents[axis]);
    }
    if images == unchanged(&kernel) { kernel } else { substitute(&kernel, extents, &images) }
}

impl Kernel {
    /// The same kernel with its tile's axes before the parallel ones. It isn't in pieces.
    pub fn with_tile_first(&self) -> Kernel {
        let (tile, mut images) = (self.tile(), unchanged(self));
        let order: Vec<Axis> =
            [tile, self.axes() - tile, self.serial].into_iter().flat_map(AxisSet::iter).collect();
        order.iter().enumerate().for_each(|(new, &old)| images[old] = Affine::axis(new));
        substitute(self, order.iter().map(|&axis| self.extents[axis]).collect(), &images)
    }
}
