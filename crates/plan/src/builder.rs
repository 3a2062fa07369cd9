//! Builds kernels. Equal expressions become one value, and each new op is first offered to the
//! exact rewrites. Operands must be well typed: they come from a verified graph.

use std::ops::Index;
use std::sync::Arc;

use qfuse_ir::{DType, Op, scalar};
use rustc_hash::FxHashMap;

use crate::{
    Access, Affine, Axis, AxisSet, Carry, Effect, Expr, Facts, Fold, Kernel, Rewrite, Sink,
    Switches, Table, Value, ValueId, rewrite,
};

/// A kernel under construction.
pub struct Builder {
    kernel: Kernel,
    known: FxHashMap<(Expr, DType), ValueId>,
}

impl Index<ValueId> for Builder {
    type Output = Value;

    fn index(&self, id: ValueId) -> &Value {
        &self.kernel[id]
    }
}

impl Builder {
    /// An empty kernel with everything but the values and effects of `model`.
    pub fn like(model: &Kernel) -> Builder {
        let kernel = Kernel {
            extents: model.extents.clone(),
            serial: AxisSet::EMPTY,
            values: Vec::new(),
            effects: Vec::new(),
            pieces: model.pieces.clone(),
            origins: model.origins.clone(),
            ..*model
        };
        Builder { kernel, known: FxHashMap::default() }
    }

    pub(crate) fn new(switches: Switches) -> Builder {
        Builder::like(&Kernel { switches, ..Kernel::default() })
    }

    /// Whether a rewrite may be applied.
    pub fn may(&self, rewrite: Rewrite) -> bool {
        self.kernel.switches.is_on(rewrite)
    }

    /// The kernel so far.
    pub fn kernel(&self) -> &Kernel {
        &self.kernel
    }

    pub(crate) fn with_extents(mut self, extents: Vec<i64>) -> Builder {
        self.kernel.extents = extents;
        self
    }

    pub(crate) fn with_pieces(mut self, pieces: Vec<i64>) -> Builder {
        self.kernel.pieces = Some(pieces);
        self
    }

    pub(crate) fn add_axis(&mut self, extent: i64) -> Axis {
        self.kernel.extents.push(extent);
        self.kernel.extents.len() - 1
    }

    /// A constant from its bits.
    pub fn bits(&mut self, dtype: DType, bits: u64) -> ValueId {
        let bits = bits & dtype.mask();
        self.intern(Expr::Const(bits), dtype)
    }

    /// A constant from its value.
    pub fn number(&mut self, dtype: DType, value: f64) -> ValueId {
        self.bits(dtype, scalar::from_f64(dtype, value))
    }

    /// The bits of `id`, if it is a constant.
    pub fn as_bits(&self, id: ValueId) -> Option<u64> {
        if let Expr::Const(bits) = self[id].expr { Some(bits) } else { None }
    }

    /// The value of `id`, if it is a constant.
    pub fn as_number(&self, id: ValueId) -> Option<f64> {
        Some(scalar::to_f64(self[id].dtype, self.as_bits(id)?))
    }

    /// The operands of `id`, if it applies `op`.
    pub fn as_apply(&self, id: ValueId, op: Op) -> Option<&[ValueId]> {
        match &self[id].expr {
            Expr::Apply(applied, operands) if *applied == op => Some(operands),
            _ => None,
        }
    }

    /// A function of the position.
    pub fn index(&mut self, at: Affine) -> ValueId {
        if at.terms().is_empty() {
            return self.bits(DType::I32, at.offset as u64);
        }
        self.intern(Expr::Index(at), DType::I32)
    }

    /// The bits at a position in a list.
    pub fn constants(&mut self, dtype: DType, bits: Arc<[u64]>, at: Affine) -> ValueId {
        if at.terms().is_empty() || bits.iter().all(|&each| each == bits[0]) {
            return self.bits(dtype, bits[at.offset as usize]);
        }
        if dtype == DType::I32
            && bits[0] < 1 << 30
            && (bits[0]..).zip(&*bits).all(|(n, &own)| n == own)
        {
            return self.index(at.shifted(bits[0] as i64));
        }
        self.intern(Expr::Constants(bits, at), dtype)
    }

    /// The bits at an `I32` position in a list, which it is inside.
    pub fn entry(&mut self, dtype: DType, bits: Arc<[u64]>, position: ValueId) -> ValueId {
        match self.as_bits(position) {
            Some(known) => self.bits(dtype, bits[(known as usize).min(bits.len() - 1)]),
            None => self.intern(Expr::Entry(bits, position), dtype),
        }
    }

    pub(crate) fn fold(&mut self, fold: Fold, operands: Vec<ValueId>, part: usize) -> ValueId {
        let dtype = self[operands[0]].dtype;
        self.intern(Expr::Fold(fold, operands, part), dtype)
    }

    pub(crate) fn carried(&mut self, carry: Carry, first: ValueId) -> ValueId {
        self.kernel.serial = self.kernel.serial | AxisSet::of(carry.steps);
        self.intern(Expr::Carried(carry, first), self[first].dtype)
    }

    /// The first carried value of these pairs, after the last step.
    pub(crate) fn last(&mut self, pairs: &[ValueId]) -> ValueId {
        let mut others: Vec<&[ValueId]> =
            pairs.chunks(2).filter(|pair| pair[0] != pairs[0]).collect();
        others.sort_unstable();
        others.dedup_by_key(|pair| pair[0]);
        self.intern(Expr::Last([&pairs[..2], &others.concat()].concat()), self[pairs[0]].dtype)
    }

    /// An element of memory.
    pub fn load(&mut self, access: Access, dtype: DType) -> ValueId {
        self.intern(Expr::Load(access), dtype)
    }

    /// The element of a table at a position, or its last if that is outside it.
    pub fn lookup(&mut self, mut table: Table, position: ValueId, dtype: DType) -> ValueId {
        let facts = self[position].facts;
        let position = if facts.lo >= 0.0 && facts.hi < table.length as f64 {
            position
        } else if table.length == 1 {
            self.bits(DType::I32, 0)
        } else {
            self.with_bits(Op::MinU, position, table.length as u64 - 1)
        };
        if let Some(known) = self.as_bits(position) {
            table.first.at.offset += known as i64 * table.step;
            return self.load(table.first, dtype);
        }
        self.intern(Expr::Lookup(table, position), dtype)
    }

    /// An elementwise op, or something simpler with the same bits.
    pub fn apply(&mut self, op: Op, operands: &[ValueId]) -> ValueId {
        let dtypes: Vec<DType> = operands.iter().map(|&id| self[id].dtype).collect();
        let dtype = op.result(&dtypes).unwrap_or_else(|| panic!("{op} doesn't take {dtypes:?}"));
        let known: Vec<Facts> = operands.iter().map(|&id| self[id].facts).collect();
        let facts = Facts::apply(op, dtypes[0], dtype, &known);
        let proposal = rewrite::Proposal { op, operands, dtype, facts };
        rewrite::simplify(self, &proposal).unwrap_or_else(|| self.apply_as_it_is(&proposal, facts))
    }

    pub(crate) fn apply_as_it_is(&mut self, proposal: &rewrite::Proposal, facts: Facts) -> ValueId {
        let expr = Expr::Apply(proposal.op, proposal.operands.to_vec());
        self.intern_with(expr, proposal.dtype, |_, _| facts)
    }

    /// `op` on a value and a constant of its dtype, given by value.
    pub fn with_number(&mut self, op: Op, value: ValueId, number: f64) -> ValueId {
        let constant = self.number(self[value].dtype, number);
        self.apply(op, &[value, constant])
    }

    /// `op` on an integer and a constant of its dtype, given by bits.
    pub fn with_bits(&mut self, op: Op, value: ValueId, bits: u64) -> ValueId {
        let constant = self.bits(self[value].dtype, bits);
        self.apply(op, &[value, constant])
    }

    /// Converts a value.
    pub fn cast(&mut self, value: ValueId, to: DType) -> ValueId {
        if self[value].dtype == to { value } else { self.apply(Op::Cast(to), &[value]) }
    }

    /// Reads a value's bits as another dtype.
    pub fn bitcast(&mut self, value: ValueId, to: DType) -> ValueId {
        self.apply(Op::Bitcast(to), &[value])
    }

    /// A reduction along `axes`, on which the value need not depend.
    pub fn reduce(&mut self, op: Op, value: ValueId, axes: AxisSet) -> ValueId {
        let Value { dtype, axes: varying, .. } = self[value];
        let copies = (axes - varying).volume(&self.kernel.extents);
        if op == Op::Add && copies != 1 {
            let once = self.reduce(op, value, axes & varying);
            return self.with_number(Op::Mul, once, copies as f64);
        }
        let axes = axes & varying;
        match self[value].expr {
            _ if axes.is_empty() => value,
            Expr::Reduce(first, operand, inner)
                if first == op && op != Op::Add && (inner & axes).is_empty() =>
            {
                self.reduce(op, operand, inner | axes)
            }
            _ => self.intern(Expr::Reduce(op, value, axes), dtype),
        }
    }

    /// Records that `id` has the same bits as a value with these facts.
    pub fn assume(&mut self, id: ValueId, facts: Facts) {
        if self.as_bits(id).is_none() {
            self.kernel.values[id.index()].facts = facts;
        }
    }

    /// A copy of another kernel's value, whose operands are at `images[operand]` here.
    pub fn copy(&mut self, value: &Value, images: &[ValueId]) -> ValueId {
        self.copy_moved(value, images, Affine::clone)
    }

    /// The same, with each function of the axes replaced by what `moved` makes of it.
    pub(crate) fn copy_moved(
        &mut self,
        value: &Value,
        images: &[ValueId],
        moved: impl Fn(&Affine) -> Affine,
    ) -> ValueId {
        let place = |access: &Access| Access { at: moved(&access.at), ..*access };
        let operands =
            || value.expr.operands().iter().map(|id| images[id.index()]).collect::<Vec<_>>();
        match &value.expr {
            Expr::Const(bits) => self.bits(value.dtype, *bits),
            Expr::Index(at) => self.index(moved(at)),
            Expr::Load(access) => self.load(place(access), value.dtype),
            Expr::Lookup(table, position) => {
                let table = Table { first: place(&table.first), ..*table };
                self.lookup(table, images[position.index()], value.dtype)
            }
            Expr::Apply(op, _) => self.apply(*op, &operands()),
            Expr::Constants(bits, at) => self.constants(value.dtype, bits.clone(), moved(at)),
            Expr::Entry(bits, _) => self.entry(value.dtype, bits.clone(), operands()[0]),
            Expr::Fold(Fold { order, at }, _, part) => {
                self.fold(Fold { order: order.clone(), at: moved(at) }, operands(), *part)
            }
            Expr::Carried(carry, first) => {
                let steps = moved(&Affine::axis(carry.steps)).terms()[0].0;
                self.carried(Carry { steps, at: moved(&carry.at), ..*carry }, images[first.index()])
            }
            Expr::Last(_) => self.last(&operands()),
            Expr::Reduce(op, operand, axes) => self.reduce(*op, images[operand.index()], *axes),
        }
    }

    /// Adds an effect, unless it is there already or is a check that can't fail.
    pub fn effect(&mut self, value: ValueId, sink: Sink) {
        let idle = matches!(sink, Sink::Check(_)) && self.as_bits(value) == Some(1);
        let effect = Effect { value, sink };
        if !idle && !self.kernel.effects.contains(&effect) {
            self.kernel.effects.push(effect);
        }
    }

    /// Adds another kernel's effect, as [`Effect::moved`] gives it.
    pub fn copy_effect(
        &mut self,
        effect: &Effect,
        images: &[ValueId],
        moved: impl Fn(&Affine) -> Affine,
    ) {
        let Effect { value, sink } = effect.moved(images, moved);
        self.effect(value, sink);
    }

    /// The kernel, without the values that no effect needs. With debug assertions it is verified.
    pub fn finish(self) -> Kernel {
        let mut kernel = self.kernel;
        let mut live = vec![false; kernel.values.len()];
        kernel.effects.iter().flat_map(Effect::operands).for_each(|id| live[id.index()] = true);
        for (id, value) in kernel.iter().rev() {
            if live[id.index()] {
                value.expr.operands().iter().for_each(|operand| live[operand.index()] = true);
            }
        }
        let mut images = Vec::with_capacity(live.len());
        for (mut value, live) in std::mem::take(&mut kernel.values).into_iter().zip(live) {
            images.push(ValueId(kernel.values.len() as u32));
            if live {
                value.expr.operands_mut().iter_mut().for_each(|id| *id = images[id.index()]);
                kernel.values.push(value);
            }
        }
        kernel.effects.iter_mut().for_each(|effect| *effect = effect.moved(&images, Affine::clone));
        kernel.find_serial();
        if cfg!(debug_assertions)
            && let Err(fault) = kernel.verify()
        {
            panic!("a broken kernel was built: {fault}\n{kernel}");
        }
        kernel
    }

    fn intern(&mut self, expr: Expr, dtype: DType) -> ValueId {
        self.intern_with(expr, dtype, |kernel, expr| kernel.facts_of(expr, dtype))
    }

    fn intern_with(
        &mut self,
        expr: Expr,
        dtype: DType,
        facts: impl FnOnce(&Kernel, &Expr) -> Facts,
    ) -> ValueId {
        let kernel = &mut self.kernel;
        *self.known.entry((expr, dtype)).or_insert_with_key(|(expr, _)| {
            let ((axes, phase), facts) = (kernel.axes_and_phase(expr), facts(kernel, expr));
            kernel.values.push(Value { expr: expr.clone(), dtype, axes, phase, facts });
            ValueId(kernel.values.len() as u32 - 1)
        })
    }
}

impl Kernel {
    /// The kernel with each value replaced by what `replace` builds from the images of the values
    /// before it, or copied where it returns `None`. Effects keep their places in memory.
    pub fn map(
        &self,
        mut replace: impl FnMut(&mut Builder, &Value, &[ValueId]) -> Option<ValueId>,
    ) -> Kernel {
        let mut builder = Builder::like(self);
        let mut images = Vec::with_capacity(self.values.len());
        for value in &self.values {
            let image = replace(&mut builder, value, &images)
                .unwrap_or_else(|| builder.copy(value, &images));
            if builder[image].dtype == value.dtype {
                builder.assume(image, value.facts);
            }
            images.push(image);
        }
        self.effects.iter().for_each(|effect| builder.copy_effect(effect, &images, Affine::clone));
        builder.finish()
    }
}
