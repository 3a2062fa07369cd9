//! The portable executor: evaluates a kernel on a chunk one value at a time, as arrays of scalars.
//!
//! It takes each exact op's meaning straight from `qfuse_ir::scalar`.

mod array;
mod folds;

use qfuse_ir::{DType, Op};
use qfuse_plan::expand::extremes;
use qfuse_plan::{Access, Affine, AxisSet, Effect, Expr, Fold, Kernel, Section, Sink, ValueId};
use rustc_hash::FxHashMap;

use crate::chunk::{Chunk, Destination};
use crate::library::{Elements, Function};
use crate::{Addresses, Engine, Error, FailedCheck};
use array::{Array, Lane, with_lane};

pub struct Interpreter {
    kernel: Kernel,
    destinations: Vec<Option<Destination>>,
    /// For each value, the position of the last one that reads it, if only its own section does.
    last_use: Vec<usize>,
    sections: Vec<Section>,
    functions: FxHashMap<ValueId, Function>,
}

/// The offsets that `at` steps through over `axes` of a chunk, in row-major order, a row at a time.
fn for_each_row(at: &Affine, axes: AxisSet, shape: &[i64], mut visit: impl FnMut(i64, i64, usize)) {
    let axes: AxisSet = axes.iter().filter(|&axis| shape[axis] > 1).collect();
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
    pub fn new(kernel: &Kernel) -> Result<Interpreter, Error> {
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
        let (mut last_use, sections) = (vec![0; kernel.values.len()], kernel.sections());
        let mut functions = FxHashMap::default();
        for (id, value) in kernel.iter() {
            for operand in value.expr.operands().iter().map(|id| id.index()) {
                let is_near = sections[operand] == sections[id.index()];
                last_use[operand] =
                    last_use[operand].max(if is_near { id.index() } else { usize::MAX });
            }
            if let Expr::Apply(Op::Library(library, function), _) = value.expr {
                functions.insert(id, Function::find(library, function, value.dtype)?);
            }
        }
        kernel
            .effects
            .iter()
            .flat_map(Effect::operands)
            .for_each(|id| last_use[id.index()] = usize::MAX);
        let destinations =
            kernel.effects.iter().map(|effect| Destination::of(&kernel, effect)).collect();
        Ok(Interpreter { kernel, destinations, last_use, sections, functions })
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

    /// The same, as an array of its own.
    fn spread(&self, arrays: &[Array], id: ValueId, axes: AxisSet, shape: &[i64]) -> Array {
        self.broadcast(arrays, id, axes, shape).unwrap_or_else(|| arrays[id.index()].clone())
    }

    fn fold<L: Lane>(
        &self,
        arrays: &[Array],
        id: ValueId,
        fold: &Fold,
        shape: &[i64],
    ) -> Vec<Vec<L>> {
        let value = &self.kernel[id];
        let (all, columns) = (value.axes | fold.at.axes(), value.axes.volume(shape));
        let mut at = Affine::dense(value.axes, shape, 1);
        at.add_scaled(&fold.at, columns);
        let laid_out = |&operand: &ValueId| {
            let array = self.spread(arrays, operand, all, shape);
            let (mut laid, mut elements) = (L::of(&array).to_vec(), L::of(&array).iter());
            for_each_row(&at, all, shape, |offset, step, length| {
                let places = (0..length as i64).map(|col| (offset + col * step) as usize);
                places.zip(&mut elements).for_each(|(place, &element)| laid[place] = element);
            });
            laid
        };
        folds::fold(
            &fold.order,
            value.dtype,
            value.expr.operands().iter().map(laid_out).collect(),
            columns as usize,
        )
    }

    /// Computes the values of one section, and makes the checks on them.
    ///
    /// # Safety
    /// The addresses cover the kernel's loads and lookups.
    unsafe fn section(
        &self,
        section: Section,
        arrays: &mut [Array],
        chunk: &Chunk,
        addresses: Addresses,
    ) -> Result<(), FailedCheck> {
        let is_here = |id: ValueId| self.sections[id.index()] == section;
        for (id, value) in self
            .kernel
            .iter()
            .filter(|(id, value)| is_here(*id) && !matches!(value.expr, Expr::Carried(..)))
        {
            // SAFETY: the caller vouches for the buffers.
            arrays[id.index()] = unsafe {
                with_lane!(L = value.dtype, self.compute::<L>(arrays, id, chunk, addresses))
            };
            let is_spent = |operand: &&ValueId| self.last_use[operand.index()] == id.index();
            for operand in value.expr.operands().iter().filter(is_spent) {
                arrays[operand.index()] = Array::Narrow(Vec::new());
            }
        }
        let failed = self.kernel.effects.iter().find_map(|effect| match effect.sink {
            Sink::Check(check) if is_here(effect.value) => {
                u32::of(&arrays[effect.value.index()]).contains(&0).then_some(check)
            }
            _ => None,
        });
        failed.map_or(Ok(()), |check| Err(FailedCheck(check)))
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
            Expr::Constants(bits, at) => {
                for_each_row(at, value.axes, shape, |offset, step, length| {
                    let first = at.at(&chunk.start) + offset;
                    out.extend(
                        (0..length as i64)
                            .map(|col| L::from_bits(bits[(first + col * step) as usize])),
                    );
                })
            }
            Expr::Entry(bits, position) => {
                let entry = |&at: &u32| L::from_bits(bits[(at as usize).min(bits.len() - 1)]);
                out.extend(u32::of(&arrays[position.index()]).iter().map(entry))
            }
            Expr::Fold(fold, _, part) => {
                out = self.fold(arrays, id, fold, shape).swap_remove(*part)
            }
            Expr::Carried(..) => return arrays[id.index()].clone(),
            Expr::Last(pairs) => return arrays[pairs[0].index()].clone(),
            Expr::Apply(Op::Library(..), operands) => {
                let is_single =
                    |n: usize| n > 0 && self.kernel[operands[n]].axes.volume(shape) == 1;
                let axes = |n: usize| {
                    if is_single(n) { self.kernel[operands[n]].axes } else { value.axes }
                };
                let all: Vec<Array> = (0..operands.len())
                    .map(|n| self.spread(arrays, operands[n], axes(n), shape))
                    .collect();
                let elements = |n: usize| match &all[n] {
                    Array::Narrow(lanes) => {
                        Elements(lanes.as_ptr().cast(), if is_single(n) { 0 } else { 4 })
                    }
                    Array::Wide(lanes) => {
                        Elements(lanes.as_ptr().cast(), if is_single(n) { 0 } else { 8 })
                    }
                };
                out.resize(count, L::from_bits(0));
                // SAFETY: each array has an element of its dtype for each result, or one for all.
                unsafe {
                    self.functions[&id].apply(
                        out.as_mut_ptr().cast(),
                        [elements(0), elements(all.len() - 1)],
                        count,
                    )
                };
            }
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

/// Writes each element that has an address.
///
/// # Safety
/// Each address is that of a writable element of `dtype`.
unsafe fn write<L: Lane>(elements: &[L], places: impl Iterator<Item = Option<i64>>, dtype: DType) {
    macro_rules! all {
        ($raw:ty) => {
            for (&bits, at) in
                elements.iter().zip(places).filter_map(|(bits, at)| Some((bits, at?)))
            {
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
        let kernel = &self.kernel;
        let mut arrays = vec![Array::Narrow(Vec::new()); kernel.values.len()];
        for section in 0..=2 * kernel.loops().len() {
            // SAFETY: the caller vouches for the buffers.
            let run = |arrays: &mut [Array], chunk: &Chunk| unsafe {
                self.section(section, arrays, chunk, addresses)
            };
            let Some(axis) = kernel.steps_of(section) else {
                run(&mut arrays, chunk)?;
                continue;
            };
            let carries = kernel.carries(axis);
            let carry = |arrays: &mut [Array], from: usize| {
                let each = |ids: &[ValueId; 3]| {
                    self.spread(arrays, ids[from], kernel[ids[0]].axes, &chunk.shape)
                };
                let values: Vec<Array> = carries.iter().map(each).collect();
                carries.iter().zip(values).for_each(|(ids, value)| arrays[ids[0].index()] = value);
            };
            carry(&mut arrays, 1);
            chunk.each_step(axis, kernel.extents[axis], |chunk| {
                run(&mut arrays, chunk).map(|()| carry(&mut arrays, 2))
            })?;
        }
        for (effect, destination) in self.kernel.effects.iter().zip(&self.destinations) {
            let (axes, dtype) = (self.kernel.effect_axes(effect), self.kernel[effect.value].dtype);
            let repeated = self.broadcast(&arrays, effect.value, axes, &chunk.shape);
            let array = repeated.as_ref().unwrap_or(&arrays[effect.value.index()]);
            if let Some(to) = destination
                && chunk.leads(to.repeated)
            {
                let (base, mut done) = (addresses(to.access.buffer) as i64 + to.offset(chunk), 0);
                let rows = effect.scatter().map(|(table, position)| {
                    (table, self.spread(&arrays, position, axes, &chunk.shape))
                });
                for_each_row(&to.access.at, axes, &chunk.shape, |offset, step, length| {
                    let places = (0..length).map(|col| {
                        let place = base + offset + col as i64 * step;
                        let Some((table, rows)) = &rows else { return Some(place) };
                        let row = u32::of(rows)[done + col] as i64;
                        (row < table.length).then(|| place + row * table.step)
                    });
                    // SAFETY: as for loads, and no other chunk reads or writes these positions.
                    unsafe { with_lane!(L = dtype, write(&L::of(array)[done..], places, dtype)) };
                    done += length;
                });
            }
        }
        Ok(())
    }

    fn listing(&self) -> String {
        self.kernel.to_string()
    }
}
