//! The portable executor: evaluates a kernel on a chunk one value at a time, as arrays of scalars.
//!
//! It takes each exact op's meaning straight from `qfuse_ir::scalar`.

mod array;

use qfuse_ir::{DType, Op};
use qfuse_plan::expand::extremes;
use qfuse_plan::{Access, Affine, AxisSet, Expr, Kernel, Sink, ValueId};

use crate::chunk::{Chunk, Destination};
use crate::{Addresses, Engine, FailedCheck};
use array::{Array, Lane, with_lane};

pub struct Interpreter {
    kernel: Kernel,
    destinations: Vec<Option<Destination>>,
    /// For each value, the position of the last one that reads it.
    last_use: Vec<usize>,
}

/// The offsets that `at` steps through over `axes` of a chunk, in row-major order, a row at a time.
fn for_each_row(at: &Affine, axes: AxisSet, shape: &[i64], mut visit: impl FnMut(i64, i64, usize)) {
    let outer: Vec<usize> = axes.iter().rev().skip(1).collect();
    let (step, length) =
        axes.iter().next_back().map_or((0, 1), |axis| (at.step(axis), shape[axis]));
    let (mut position, mut offset) = (vec![0; outer.len()], 0);
    'rows: loop {
        visit(offset, step, length as usize);
        for (place, &axis) in position.iter_mut().zip(&outer) {
            *place += 1;
            offset += at.step(axis);
            if *place < shape[axis] {
                continue 'rows;
            }
            offset -= at.step(axis) * std::mem::take(place);
        }
        return;
    }
}

impl Interpreter {
    pub fn new(kernel: &Kernel) -> Interpreter {
        let kernel = kernel.map(|b, value, images| match value.expr {
            // The Rust compiler vectorises a reduction of integers, and not one of floats.
            Expr::Reduce(op @ (Op::Minimum | Op::Maximum), operand, axes) => {
                Some(extremes::reduction(b, op, &[images[operand.index()]], axes))
            }
            // A float sum runs in f64, since it is added up in order and would drift in f32.
            Expr::Reduce(Op::Add, operand, axes) if value.dtype == DType::F32 => {
                let wide = b.cast(images[operand.index()], DType::F64);
                let sum = b.reduce(Op::Add, wide, axes);
                Some(b.cast(sum, DType::F32))
            }
            _ => None,
        });
        let mut last_use = vec![0; kernel.values.len()];
        for (id, value) in kernel.iter() {
            value.expr.operands().iter().for_each(|operand| last_use[operand.index()] = id.index());
        }
        kernel.effects.iter().for_each(|effect| last_use[effect.value.index()] = usize::MAX);
        let destinations =
            kernel.effects.iter().map(|effect| Destination::of(&kernel, effect)).collect();
        Interpreter { kernel, destinations, last_use }
    }

    /// The elements of a value for each position of `axes`, if that takes repeating them.
    fn broadcast(
        &self,
        arrays: &[Array],
        id: ValueId,
        axes: AxisSet,
        shape: &[i64],
    ) -> Option<Array> {
        fn repeat<L: Lane>(array: &[L], own: AxisSet, axes: AxisSet, shape: &[i64]) -> Array {
            let mut out = Vec::with_capacity(axes.volume(shape) as usize);
            for_each_row(&Affine::dense(own, shape, 1), axes, shape, |offset, step, length| {
                match step {
                    0 => out.resize(out.len() + length, array[offset as usize]),
                    _ => out.extend_from_slice(&array[offset as usize..][..length]),
                }
            });
            L::array(out)
        }
        let (array, value) = (&arrays[id.index()], &self.kernel[id]);
        (value.axes != axes)
            .then(|| with_lane!(L = value.dtype, repeat(L::of(array), value.axes, axes, shape)))
    }

    /// The elements of a value, in row-major order over its axes.
    ///
    /// # Safety
    /// The addresses cover the kernel's loads and lookups.
    unsafe fn compute<L: Lane>(
        &self,
        arrays: &[Array],
        id: ValueId,
        chunk: &Chunk,
        addresses: Addresses,
    ) -> Array {
        let (value, shape) = (&self.kernel[id], &chunk.shape);
        let (count, dtype) = (value.axes.volume(shape) as usize, value.dtype);
        let mut out: Vec<L> = Vec::new();
        match &value.expr {
            Expr::Const(bits) => out.resize(count, L::from_bits(*bits)),
            Expr::Index(at) => for_each_row(at, value.axes, shape, |offset, step, length| {
                let first = at.at(&chunk.start) + offset;
                out.extend((0..length as i64).map(|col| L::from_bits((first + col * step) as u64)));
            }),
            Expr::Load(access) => {
                let base = addresses(access.buffer) as i64 + access.at.at(&chunk.start);
                out.reserve(count);
                for_each_row(&access.at, value.axes, shape, |offset, step, length| {
                    let places = (0..length as i64).map(|col| base + offset + col * step);
                    // SAFETY: the positions are inside the kernel's domain, which the buffer covers.
                    unsafe { read(&mut out, places, dtype) };
                });
            }
            Expr::Lookup(table, position) => {
                let Access { buffer, at } = &table.first;
                let base = addresses(*buffer) as i64 + at.at(&chunk.start);
                let repeated = self.broadcast(arrays, *position, value.axes, shape);
                let rows = u32::of(repeated.as_ref().unwrap_or(&arrays[position.index()]));
                out.reserve(count);
                for_each_row(at, value.axes, shape, |offset, step, length| {
                    let places = (0..).zip(&rows[out.len()..][..length]).map(|(col, &row)| {
                        base + offset + col * step + (row as i64).min(table.length - 1) * table.step
                    });
                    // SAFETY: the positions are inside the table, which the buffer covers.
                    unsafe { read(&mut out, places, dtype) };
                });
            }
            Expr::Apply(op, operands) => {
                let repeat = |&id: &ValueId| self.broadcast(arrays, id, value.axes, shape);
                let repeated: Vec<_> = operands.iter().map(repeat).collect();
                let all = [0, 1, 2].map(|n: usize| {
                    let n = n.min(operands.len() - 1);
                    repeated[n].as_ref().unwrap_or(&arrays[operands[n].index()])
                });
                return match op {
                    Op::Select => array::select::<L>(all),
                    _ => array::apply(*op, self.kernel[operands[0]].dtype, dtype, all),
                };
            }
            Expr::Reduce(op, operand, _) => {
                out.resize(count, L::from_bits(op.identity(dtype).unwrap_or(0)));
                let (mut rest, at) =
                    (L::of(&arrays[operand.index()]), Affine::dense(value.axes, shape, 1));
                for_each_row(&at, self.kernel[*operand].axes, shape, |offset, step, length| {
                    let totals = &mut out[offset as usize..][..if step == 0 { 1 } else { length }];
                    array::accumulate(*op, dtype, totals, &rest[..length]);
                    rest = &rest[length..];
                });
            }
        }
        L::array(out)
    }
}

/// Appends the element at each address.
///
/// # Safety
/// Each address is that of a readable element of `dtype`.
unsafe fn read<L: Lane>(out: &mut Vec<L>, places: impl Iterator<Item = i64>, dtype: DType) {
    macro_rules! all {
        ($raw:ty, $bits:expr) => {
            // SAFETY: this is the element's own size.
            out.extend(places.map(|at| unsafe { (at as *const $raw).read_unaligned() }).map($bits))
        };
    }
    match dtype.size() {
        1 if dtype == DType::Bool => all!(u8, |byte| L::from_bits((byte != 0).into())),
        1 => all!(u8, |bits| L::from_bits(bits.into())),
        2 => all!(u16, |bits| L::from_bits(bits.into())),
        4 => all!(u32, |bits| L::from_bits(bits.into())),
        _ => all!(u64, L::from_bits),
    }
}

/// Writes an element to each address.
///
/// # Safety
/// Each address is that of a writable element of `dtype`.
unsafe fn write<L: Lane>(elements: &[L], places: impl Iterator<Item = i64>, dtype: DType) {
    macro_rules! all {
        ($raw:ty) => {
            for (&bits, at) in elements.iter().zip(places) {
                // SAFETY: this is the element's own size.
                unsafe { (at as *mut $raw).write_unaligned(bits.into() as $raw) }
            }
        };
    }
    match dtype.size() {
        1 => all!(u8),
        2 => all!(u16),
        4 => all!(u32),
        _ => all!(u64),
    }
}

impl Engine for Interpreter {
    unsafe fn run(&self, chunk: &Chunk, addresses: Addresses) -> Result<(), FailedCheck> {
        let mut arrays: Vec<Array> = Vec::with_capacity(self.kernel.values.len());
        for (id, value) in self.kernel.iter() {
            // SAFETY: the caller vouches for the buffers.
            arrays.push(unsafe {
                with_lane!(L = value.dtype, self.compute::<L>(&arrays, id, chunk, addresses))
            });
            let is_spent = |operand: &&ValueId| self.last_use[operand.index()] == id.index();
            for operand in value.expr.operands().iter().filter(is_spent) {
                arrays[operand.index()] = Array::Narrow(Vec::new());
            }
        }
        for (effect, destination) in self.kernel.effects.iter().zip(&self.destinations) {
            let (axes, dtype) = (self.kernel.effect_axes(effect), self.kernel[effect.value].dtype);
            let repeated = self.broadcast(&arrays, effect.value, axes, &chunk.shape);
            let array = repeated.as_ref().unwrap_or(&arrays[effect.value.index()]);
            match (&effect.sink, destination) {
                (Sink::Check(check), _) if u32::of(array).contains(&0) => {
                    return Err(FailedCheck(*check));
                }
                (_, Some(to)) if chunk.leads(to.repeated) => {
                    let (base, mut done) =
                        (addresses(to.access.buffer) as i64 + to.offset(chunk), 0);
                    for_each_row(&to.access.at, axes, &chunk.shape, |offset, step, length| {
                        let places = (0..length as i64).map(|col| base + offset + col * step);
                        // SAFETY: as for loads, and no other chunk writes these positions.
                        unsafe {
                            with_lane!(L = dtype, write(&L::of(array)[done..], places, dtype))
                        };
                        done += length;
                    });
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn listing(&self) -> String {
        self.kernel.to_string()
    }
}
