//! The portable executor: evaluates a kernel on a chunk one value at a time, as arrays of scalars.
//!
//! It shares only the chunking with the generated code and takes each op's meaning straight from
//! `qfuse_ir::scalar`, so it is also the oracle that generated code is tested against.

use qfuse_ir::{DType, Op, scalar};
use qfuse_plan::{Affine, AxisSet, Expr, Kernel, Sink, ValueId};

use crate::chunk::{Chunk, Destination};
use crate::{Addresses, Engine, FailedCheck};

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

/// Calls `$body` with `$op` and `$dtype` as constants where they are common, so that the compiler
/// makes a tight loop for each.
macro_rules! specialize {
    ($op:ident, $dtype:ident, $body:expr) => {
        specialize!(@ $op, $dtype, $body;
            F32: Op::Add, Op::Sub, Op::Mul, Op::Div, Op::Abs, Op::Min, Op::Max, Op::Minimum, Op::Maximum, Op::Round,
                Op::Lt, Op::Ne, Op::Cast(DType::I32), Op::Cast(DType::BF16), Op::Cast(DType::E4M3), Op::Cast(DType::F64);
            F64: Op::Add, Op::Div, Op::Min, Op::Max, Op::Round, Op::Cast(DType::I32);
            I32: Op::Add, Op::And, Op::Or, Op::Shl, Op::Shr, Op::Cast(DType::U8), Op::Cast(DType::I8), Op::Cast(DType::F32);
            BF16: Op::Cast(DType::F32);
            U8: Op::Cast(DType::I32);
            Bool: Op::Select)
    };
    (@ $op:ident, $dtype:ident, $body:expr; $($common:ident: $(Op::$name:ident $(($to:path))?),*);*) => {
        match ($op, $dtype) {
            $($((Op::$name $(($to))?, DType::$common) => {
                let ($op, $dtype) = (Op::$name $(($to))?, DType::$common);
                $body
            })*)*
            _ => $body,
        }
    };
}

fn apply(op: Op, dtype: DType, out: &mut [u64], a: &[u64], b: &[u64], c: &[u64]) {
    specialize!(op, dtype, {
        for (((out, &a), &b), &c) in out.iter_mut().zip(a).zip(b).zip(c) {
            *out = scalar::eval(op, dtype, [a, b, c]);
        }
    })
}

/// Folds `row` into `totals`: element by element if they are as long, or else all into the first.
fn accumulate(op: Op, dtype: DType, totals: &mut [u64], row: &[u64]) {
    specialize!(op, dtype, {
        if totals.len() == row.len() {
            for (total, &next) in totals.iter_mut().zip(row) {
                *total = scalar::eval(op, dtype, [*total, next, 0]);
            }
        } else {
            for &next in row {
                totals[0] = scalar::eval(op, dtype, [totals[0], next, 0]);
            }
        }
    })
}

impl Interpreter {
    pub fn new(kernel: &Kernel) -> Interpreter {
        // A float sum runs in f64, since it is added up in order and would drift in f32.
        let kernel = kernel.map(|b, value, images| match value.expr {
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
        arrays: &[Vec<u64>],
        id: ValueId,
        axes: AxisSet,
        shape: &[i64],
    ) -> Option<Vec<u64>> {
        let (array, own) = (&arrays[id.index()], self.kernel[id].axes);
        (own != axes).then(|| {
            let mut out = Vec::with_capacity(axes.volume(shape) as usize);
            for_each_row(&Affine::dense(own, shape, 1), axes, shape, |offset, step, length| {
                match step {
                    0 => out.resize(out.len() + length, array[offset as usize]),
                    _ => out.extend_from_slice(&array[offset as usize..][..length]),
                }
            });
            out
        })
    }

    /// The elements of a value that reads no memory, in row-major order over its axes.
    fn compute(&self, arrays: &[Vec<u64>], id: ValueId, chunk: &Chunk) -> Vec<u64> {
        let (value, shape) = (&self.kernel[id], &chunk.shape);
        let mut out = vec![0; value.axes.volume(shape) as usize];
        match &value.expr {
            Expr::Load(_) | Expr::Lookup(..) => {}
            Expr::Const(bits) => out.fill(*bits),
            Expr::Index(at) => {
                out.clear();
                for_each_row(at, value.axes, shape, |offset, step, length| {
                    out.extend(
                        (0..length as i64)
                            .map(|col| (at.at(&chunk.start) + offset + col * step) as u64),
                    );
                });
            }
            Expr::Apply(op, operands) => {
                let repeated: Vec<_> = operands
                    .iter()
                    .map(|&id| self.broadcast(arrays, id, value.axes, shape))
                    .collect();
                let operand = |n: usize| {
                    let n = n.min(operands.len() - 1);
                    repeated[n].as_ref().unwrap_or(&arrays[operands[n].index()])
                };
                apply(
                    *op,
                    self.kernel[operands[0]].dtype,
                    &mut out,
                    operand(0),
                    operand(1),
                    operand(2),
                );
            }
            Expr::Reduce(op, operand, _) => {
                out.fill(op.identity(value.dtype).unwrap_or(0));
                let mut rest = &arrays[operand.index()][..];
                for_each_row(
                    &Affine::dense(value.axes, shape, 1),
                    self.kernel[*operand].axes,
                    shape,
                    |offset, step, length| {
                        let totals =
                            &mut out[offset as usize..][..if step == 0 { 1 } else { length }];
                        accumulate(*op, value.dtype, totals, &rest[..length]);
                        rest = &rest[length..];
                    },
                );
            }
        }
        out
    }
}

/// # Safety
/// `address` is that of a readable element of `dtype`.
#[inline(always)]
unsafe fn read(address: *const u8, dtype: DType) -> u64 {
    // SAFETY: each arm reads the element's own size.
    unsafe {
        match dtype.size() {
            1 if dtype == DType::Bool => (*address != 0) as u64,
            1 => *address as u64,
            2 => address.cast::<u16>().read_unaligned() as u64,
            4 => address.cast::<u32>().read_unaligned() as u64,
            _ => address.cast::<u64>().read_unaligned(),
        }
    }
}

/// # Safety
/// `address` is that of a writable element of `dtype`.
#[inline(always)]
unsafe fn write(address: *mut u8, dtype: DType, bits: u64) {
    // SAFETY: each arm writes the element's own size.
    unsafe {
        match dtype.size() {
            1 => *address = bits as u8,
            2 => address.cast::<u16>().write_unaligned(bits as u16),
            4 => address.cast::<u32>().write_unaligned(bits as u32),
            _ => address.cast::<u64>().write_unaligned(bits),
        }
    }
}

impl Engine for Interpreter {
    unsafe fn run(&self, chunk: &Chunk, addresses: Addresses) -> Result<(), FailedCheck> {
        let mut arrays: Vec<Vec<u64>> = Vec::with_capacity(self.kernel.values.len());
        for (id, value) in self.kernel.iter() {
            let mut array = self.compute(&arrays, id, chunk);
            if let Expr::Load(access) = &value.expr {
                let base = addresses(access.buffer) as i64 + access.at.at(&chunk.start);
                array.clear();
                for_each_row(&access.at, value.axes, &chunk.shape, |offset, step, length| {
                    // SAFETY: the position is inside the kernel's domain, which the buffer covers.
                    let element = |col| unsafe {
                        read((base + offset + col * step) as *const u8, value.dtype)
                    };
                    array.extend((0..length as i64).map(element));
                });
            }
            if let Expr::Lookup(table, position) = &value.expr {
                let base = addresses(table.buffer) as i64 + table.offset;
                for (element, &position) in array.iter_mut().zip(&arrays[position.index()]) {
                    let offset = position.min(table.length as u64 - 1) as i64 * value.dtype.size();
                    // SAFETY: the position is inside the table, which the buffer covers.
                    *element = unsafe { read((base + offset) as *const u8, value.dtype) };
                }
            }
            arrays.push(array);
            for operand in value
                .expr
                .operands()
                .iter()
                .filter(|operand| self.last_use[operand.index()] == id.index())
            {
                arrays[operand.index()] = Vec::new();
            }
        }
        for (effect, destination) in self.kernel.effects.iter().zip(&self.destinations) {
            let (axes, dtype) = (self.kernel.effect_axes(effect), self.kernel[effect.value].dtype);
            let repeated = self.broadcast(&arrays, effect.value, axes, &chunk.shape);
            let mut elements = repeated.as_ref().unwrap_or(&arrays[effect.value.index()]).iter();
            match (&effect.sink, destination) {
                (Sink::Check(check), _) if elements.any(|&holds| holds == 0) => {
                    return Err(FailedCheck(*check));
                }
                (_, Some(to)) if chunk.leads(to.repeated) => {
                    let base = addresses(to.access.buffer) as i64 + to.offset(chunk);
                    for_each_row(&to.access.at, axes, &chunk.shape, |offset, step, length| {
                        for (col, &bits) in (0..length as i64).zip(&mut elements) {
                            // SAFETY: as for loads, and no other chunk writes this position.
                            unsafe { write((base + offset + col * step) as *mut u8, dtype, bits) };
                        }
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
