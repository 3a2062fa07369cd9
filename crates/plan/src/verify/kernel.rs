//! The rules that a kernel keeps on its own: order, types, axes, and writes that don't collide.

use qfuse_ir::{DType, Op};

use super::{Checked, Fault, furthest, require};
use crate::{Affine, AxisSet, Effect, Expr, Facts, Fold, Kernel, Sink, Table, Value, ValueId};

impl Kernel {
    /// Checks the rules that hold for every kernel. The kernel may be broken in any way.
    pub fn verify(&self) -> Result<(), Fault> {
        self.verify_domain().map_err(Fault)?;
        for (id, value) in self.iter() {
            self.verify_expr(id.index(), &value.expr, value.dtype)
                .and_then(|()| self.verify_axes(value))
                .map_err(|rule| Fault(format!("`{id}: {value}`: {rule}")))?;
        }
        self.effects.iter().try_for_each(|effect| {
            self.verify_effect(effect).map_err(|rule| Fault(format!("`{effect}`: {rule}")))
        })
    }

    pub(crate) fn verify_domain(&self) -> Checked {
        let (extents, pieces) = (&self.extents, self.tile_extents());
        require!(extents.len() <= AxisSet::CAPACITY, "there are too many axes");
        require!(extents.iter().all(|&extent| extent >= 1), "an axis is empty");
        let mut pairs = pieces.iter().zip(extents);
        require!(
            pieces.len() == extents.len()
                && pairs.all(|(piece, extent)| (1..=*extent).contains(piece)),
            "pieces of {pieces:?} don't lie within the extents {extents:?}"
        );
        Ok(())
    }

    /// Checks the expression of the value at `position`, once those before it have passed.
    pub(crate) fn verify_expr(&self, position: usize, expr: &Expr, dtype: DType) -> Checked {
        for operand in expr.operands() {
            require!(operand.index() < position, "{operand} is not defined above");
        }
        let dtypes: Vec<DType> = expr.operands().iter().map(|&id| self[id].dtype).collect();
        match expr {
            Expr::Const(bits) => {
                let greatest = if dtype == DType::Bool { 1 } else { dtype.mask() };
                require!(*bits <= greatest, "{bits:#x} doesn't fit {dtype}");
            }
            Expr::Index(at) => {
                self.verify_affine(at)?;
                let fits = furthest(at, &self.extents) <= i32::MAX.into();
                require!(dtype == DType::I32 && fits, "an index is an i32, and fits one");
            }
            Expr::Load(access) => self.verify_affine(&access.at)?,
            Expr::Lookup(table, position) => self.verify_lookup(table, *position)?,
            Expr::Apply(op, _) => {
                let names: Vec<String> = dtypes.iter().map(DType::to_string).collect();
                let holds = op.result(&dtypes) == Some(dtype);
                require!(holds, "{op} can't make {dtype} from ({})", names.join(", "));
            }
            Expr::Constants(bits, at) => {
                self.verify_affine(at)?;
                require!(furthest(at, &self.extents) < bits.len() as i64, "it reads past its list");
                require!(
                    bits.iter().all(|&bits| bits <= dtype.mask()),
                    "a constant doesn't fit {dtype}"
                );
            }
            Expr::Entry(bits, _) => {
                let fits = dtype.size() == 4 && bits.iter().all(|&bits| bits <= dtype.mask());
                require!(dtypes[0] == DType::I32, "its position is no i32");
                require!(fits && (1..=32).contains(&bits.len()), "it lists 1 to 32 words");
            }
            Expr::Fold(Fold { order, at }, _, part) => {
                self.verify_affine(at)?;
                require!(
                    order.is_valid() && *part < order.parts(),
                    "its order doesn't give this part"
                );
                let alike = dtypes.iter().all(|&each| each == dtype)
                    && (1..=order.parts()).contains(&dtypes.len());
                require!(
                    alike && matches!(dtype, DType::F32 | DType::F64),
                    "it folds one or two floats of its dtype"
                );
                let (count, last) = (at.axes().volume(&self.extents), furthest(at, &self.extents));
                require!(
                    count == order.length && last + 1 == count,
                    "its positions aren't those of its order"
                );
            }
            Expr::Carried(carry, first) => {
                self.verify_affine(&carry.at)
                    .and(self.verify_affine(&Affine::axis(carry.steps)))?;
                require!(dtypes[0] == dtype, "it starts as another dtype");
                require!(
                    self[*first].axes.within(carry.at.axes()),
                    "{first} has axes that it lacks"
                );
            }
            Expr::Last(pairs) => {
                let is_pair = |pair: &[ValueId]| {
                    matches!(*pair, [carried, next] if matches!(self[carried].expr, Expr::Carried(..))
                        && self[carried].dtype == self[next].dtype
                        && self[next].axes.within(self[carried].axes))
                };
                require!(
                    dtypes.first() == Some(&dtype) && pairs.chunks(2).all(is_pair),
                    "it takes pairs of a carried value and its next"
                );
            }
            Expr::Reduce(op, operand, axes) => {
                let holds = dtypes[0] == dtype && op.identity(dtype).is_some();
                require!(holds, "{op} can't reduce {} to {dtype}", dtypes[0]);
                require!(!axes.is_empty(), "it reduces no axis");
                let lacking = *axes - self[*operand].axes;
                require!(lacking.is_empty(), "{operand} doesn't depend on {lacking}");
            }
        }
        Ok(())
    }

    /// Checks what a value records of its expression, which has passed.
    pub(crate) fn verify_axes(&self, value: &Value) -> Checked {
        let (axes, phase) = self.axes_and_phase(&value.expr);
        require!(value.axes == axes, "it depends on {axes}, not {}", value.axes);
        require!(value.phase == phase, "its phase is {phase}, not {}", value.phase);
        Ok(())
    }

    fn verify_affine(&self, at: &Affine) -> Checked {
        require!(at.offset >= 0, "the offset is negative");
        for &(axis, step) in at.terms() {
            require!(axis < self.extents.len(), "there is no axis a{axis}");
            require!(step > 0, "the step along a{axis} isn't positive");
        }
        Ok(())
    }

    fn verify_lookup(&self, table: &Table, position: ValueId) -> Checked {
        self.verify_affine(&table.first.at)?;
        require!(table.length >= 1 && table.step >= 0, "a table has rows, which go forwards");
        require!(self[position].dtype == DType::I32, "a position is an i32");
        let Facts { lo, hi, .. } = self[position].facts;
        let is_a_row =
            |id: &ValueId| matches!(self[*id].expr, Expr::Const(row) if row < table.length as u64);
        let is_clamped = matches!(&self[position].expr, Expr::Apply(Op::MinU, pair) if pair.iter().any(is_a_row));
        require!(
            is_clamped || (lo >= 0.0 && hi < table.length as f64),
            "{position} may be outside the table"
        );
        Ok(())
    }

    fn verify_effect(&self, effect: &Effect) -> Checked {
        for operand in effect.operands() {
            require!(operand.index() < self.values.len(), "{operand} is not defined");
        }
        let value = &self[effect.value];
        require!(
            effect.access().is_none()
                || effect.operands().all(|id| (self[id].axes & self.serial).is_empty()),
            "it writes inside a loop"
        );
        // Each reduction then covers one piece, so nothing that follows one is a whole result.
        let is_of_a_piece = self.pieces.is_some() && self.effect_phase(effect) > 0;
        match effect.sink {
            Sink::Partial(_) => {
                require!(is_of_a_piece, "it isn't the result of a piece");
            }
            _ => {
                require!(!is_of_a_piece, "it takes the result of one piece for the whole");
            }
        }
        let Some(access) = effect.access() else {
            require!(value.dtype == DType::Bool, "a check takes a bool");
            return Ok(());
        };
        self.verify_affine(&access.at)?;
        require!(
            access.buffer.is_input() || self.sources().all(|read| read != access.buffer),
            "the kernel also reads {}",
            access.buffer
        );
        let counts = self.counts_of(effect);
        let needed = match effect.scatter() {
            Some((table, position)) => {
                require!(
                    table.length >= 1 && table.step >= 0,
                    "a table has rows, which go forwards"
                );
                require!(self[position].dtype == DType::I32, "a position is an i32");
                AxisSet::EMPTY
            }
            None if is_of_a_piece => self.axes(),
            None => value.axes,
        };
        let lacking: AxisSet =
            (needed - access.at.axes()).iter().filter(|&axis| counts[axis] > 1).collect();
        require!(lacking.is_empty(), "positions along {lacking} share a place");
        let mut terms: Vec<_> =
            access.at.terms().iter().filter(|term| counts[term.0] > 1).collect();
        terms.sort_by_key(|term| term.1);
        let mut covered = value.dtype.size();
        for &(axis, step) in terms {
            require!(step >= covered, "steps along a{axis} land on bytes that are already written");
            covered = covered.saturating_add(step.saturating_mul(counts[axis] - 1));
        }
        Ok(())
    }

    /// How many steps an effect's access takes along each axis.
    pub(super) fn counts_of(&self, effect: &Effect) -> Vec<i64> {
        let mut counts = self.extents.clone();
        if let Sink::Partial(_) = effect.sink {
            for axis in self.tile().iter() {
                counts[axis] = (counts[axis] - 1) / self.tile_extents()[axis] + 1;
            }
        }
        counts
    }
}
