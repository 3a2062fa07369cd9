//! Finds the axes that are one and the same, so that a tile is loaded once.
//!
//! Tracing gives each reduction and each root axes of its own. Any two axes of equal extent that
//! nothing depends on together may become one; loads of the same memory tell which should.

use std::cmp::Reverse;

use qfuse_ir::Op;

use super::axes;
use crate::{Axis, AxisSet, Buffer, Expr, Kernel};

/// The longest axis that is unrolled to match loads which pick its positions one by one.
const UNROLLED_EXTENT: i64 = 16;

/// Loads that differ only in their offsets.
struct Stream<'a> {
    buffer: Buffer,
    terms: &'a [(Axis, i64)],
    offsets: Vec<i64>,
}

fn streams(kernel: &Kernel) -> Vec<Stream<'_>> {
    let mut streams: Vec<Stream> = Vec::new();
    for (_, access) in kernel.loads_and_rows() {
        let (buffer, terms, offset) = (access.buffer, access.at.terms(), access.at.offset);
        match streams.iter_mut().find(|stream| stream.buffer == buffer && stream.terms == terms) {
            Some(stream) => stream.offsets.push(offset),
            None => streams.push(Stream { buffer, terms, offsets: vec![offset] }),
        }
    }
    streams.sort_by_key(|stream| {
        Reverse(stream.terms.iter().map(|term| kernel.extents[term.0]).product::<i64>())
    });
    streams
}

/// The axes of each value and effect.
fn axis_sets(kernel: &Kernel) -> impl Iterator<Item = AxisSet> {
    let values = kernel
        .iter()
        .map(|(id, value)| kernel.spread(id) | value.expr.reduced().unwrap_or_default());
    values.chain(kernel.effects.iter().map(|effect| kernel.effect_axes(effect)))
}

/// For each axis, those that something depends on together with it. An unused axis has none.
fn companions(kernel: &Kernel) -> Vec<AxisSet> {
    let mut companions = vec![AxisSet::EMPTY; kernel.extents.len()];
    for set in axis_sets(kernel) {
        set.iter().for_each(|axis| companions[axis] = companions[axis] | set | kernel.serial);
    }
    kernel.serial.iter().for_each(|axis| companions[axis] = kernel.axes() | kernel.serial);
    companions
}

/// Whether one value or effect spans all the axes. If none does, they don't form one domain.
pub fn is_one_domain(kernel: &Kernel) -> bool {
    kernel.axes().is_empty() || axis_sets(kernel).any(|set| set == kernel.axes())
}

/// Splits, unrolls and renames axes until loads of the same memory coincide where they can.
pub fn by_loads(mut kernel: Kernel) -> Kernel {
    while let Some(closer) = align_once(&kernel) {
        kernel = closer;
    }
    kernel
}

fn align_once(kernel: &Kernel) -> Option<Kernel> {
    let (streams, companions, extents) = (streams(kernel), companions(kernel), &kernel.extents);
    let pairs = || {
        let all = streams.iter().flat_map(|a| streams.iter().map(move |b| (a, b)));
        all.filter(|(a, b)| a.buffer == b.buffer && a.terms != b.terms)
    };
    let strangers = || {
        let all = pairs()
            .flat_map(|(a, b)| a.terms.iter().flat_map(|&p| b.terms.iter().map(move |&q| (p, q))));
        all.filter(|(p, q)| !companions[p.0].has(q.0))
    };
    let rename = || {
        let (p, q) = strangers().find(|(p, q)| p.1 == q.1 && extents[p.0] == extents[q.0])?;
        Some(axes::rename(kernel, p.0.max(q.0), p.0.min(q.0)))
    };
    let split = || {
        strangers().find_map(|((axis, step), q)| {
            let inside =
                |edge: &i64| edge % step == 0 && (2..extents[axis]).contains(&(edge / step));
            let inner =
                [q.1, q.1 * extents[q.0]].into_iter().filter(inside).map(|edge| edge / step);
            axes::split(kernel, axis, inner.into_iter().find(|inner| extents[axis] % inner == 0)?)
        })
    };
    let unroll = || {
        pairs().find_map(|(a, b)| {
            let picked = |&&(axis, step): &&(Axis, i64)| {
                extents[axis] <= UNROLLED_EXTENT
                    && b.terms.iter().all(|term| term.0 != axis)
                    && (0..extents[axis])
                        .all(|position| b.offsets.contains(&(a.offsets[0] + position * step)))
            };
            axes::unroll(kernel, a.terms.iter().find(picked)?.0)
        })
    };
    rename().or_else(split).or_else(unroll)
}

/// Unrolls each short axis along which integers are shifted by their position and then added up.
/// That packs codes into a word, and the shifts become constants.
pub fn unroll_packing(mut kernel: Kernel) -> Kernel {
    let packed = |kernel: &Kernel| {
        let counts = kernel.values.iter().filter_map(|value| match &value.expr {
            Expr::Apply(Op::Shl | Op::Mul, operands) if value.dtype.is_int() => {
                Some(kernel[operands[1]].axes)
            }
            _ => None,
        });
        let sums = kernel.reductions().filter(|&(id, _)| {
            matches!(kernel[id].expr, Expr::Reduce(Op::Add, ..)) && kernel[id].dtype.is_int()
        });
        let summed = sums.fold(AxisSet::EMPTY, |all, (_, reduced)| all | reduced);
        let lone =
            counts.filter(|axes| axes.iter().count() == 1).flat_map(|axes| (axes & summed).iter());
        lone.into_iter().find(|&axis| axis > 0 && kernel.extents[axis] <= UNROLLED_EXTENT)
    };
    while let Some(unrolled) = packed(&kernel).and_then(|axis| axes::unroll(&kernel, axis)) {
        kernel = unrolled;
    }
    kernel
}

/// Renames the axes outside the largest value to axes of equal extent inside it.
pub fn by_extents(mut kernel: Kernel) -> Kernel {
    loop {
        let companions = companions(&kernel);
        let domain =
            axis_sets(&kernel).max_by_key(|set| set.volume(&kernel.extents)).unwrap_or_default();
        let strays = (kernel.axes() - domain).iter().filter(|&axis| !companions[axis].is_empty());
        let twin = |from: Axis| {
            let to = (domain - companions[from])
                .iter()
                .find(|&to| kernel.extents[to] == kernel.extents[from])?;
            Some((from, to))
        };
        match strays.into_iter().find_map(twin) {
            Some((from, to)) => kernel = axes::rename(&kernel, from, to),
            None => return kernel,
        }
    }
}
