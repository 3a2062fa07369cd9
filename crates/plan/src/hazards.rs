//! Whether kernels, or the threads of one, get in each other's way in memory.

use crate::{Access, AxisSet, Buffer, Expr, Kernel, Sink, Table};

/// The bytes that one load, lookup, store or scatter may touch.
struct Span<'a> {
    access: &'a Access,
    table: Option<&'a Table>,
    size: i64,
    extents: &'a [i64],
}

impl Span<'_> {
    /// Each step, with how often it is taken.
    fn steps(&self) -> impl Iterator<Item = (i64, i64)> {
        let terms =
            self.access.at.terms().iter().map(|&(axis, step)| (step, self.extents[axis] - 1));
        terms.chain(self.table.map(|table| (table.step, table.length - 1)))
    }

    /// Its first byte and the one past its last, but for whole multiples of a period.
    fn within(&self, period: i64) -> (i64, i64) {
        let moves = self.steps().filter(|step| step.0 % period != 0).map(|step| step.0 * step.1);
        let start = self.access.at.offset % period;
        (start, start + moves.sum::<i64>() + self.size)
    }

    /// They lie apart if they do so within every row, for some length of a row.
    fn may_meet(&self, other: &Span) -> bool {
        if let product @ Buffer::Product(_) = self.access.buffer {
            return product.memory().any(|buffer| buffer == other.access.buffer);
        }
        let periods = self.steps().chain(other.steps()).map(|step| step.0.max(1));
        self.access.buffer == other.access.buffer
            && !periods.chain([i64::MAX]).any(|period| {
                let (a, b) = (self.within(period), other.within(period));
                a.1.max(b.1) <= period && (a.1 <= b.0 || b.1 <= a.0)
            })
    }

    /// Whether a tile's load meets no store but that tile's own.
    fn stays_in_tile(&self, store: &Span, parallel: AxisSet) -> bool {
        let (own, other) = (&self.access.at, &store.access.at);
        let is_shared = |axis| own.step(axis) == other.step(axis) && own.step(axis) > 0;
        let is_plain =
            self.table.or(store.table).is_none() && self.access.buffer == store.access.buffer;
        if !is_plain || !parallel.iter().all(is_shared) {
            return false;
        }
        let end = |span: &Span| {
            let at = parallel.iter().fold(span.access.at.clone(), |at, axis| at.pin(axis, 0));
            at.max(span.extents) + span.size
        };
        let mut covered = end(self).max(end(store)) - own.offset.min(other.offset);
        let mut axes: Vec<_> = parallel.iter().collect();
        axes.sort_by_key(|&axis| own.step(axis));
        (own, self.size) == (other, store.size)
            || axes.into_iter().all(|axis| {
                let steps_over = own.step(axis) >= covered;
                covered += own.step(axis) * (self.extents[axis] - 1);
                steps_over
            })
    }
}

impl Kernel {
    fn reads(&self) -> impl Iterator<Item = Span<'_>> {
        self.values.iter().filter_map(|value| {
            let table = if let Expr::Lookup(table, _) = &value.expr { Some(table) } else { None };
            Some(Span {
                access: value.access()?,
                table,
                size: value.dtype.size(),
                extents: &self.extents,
            })
        })
    }

    fn writes(&self) -> impl Iterator<Item = Span<'_>> {
        self.effects.iter().filter_map(|effect| {
            let (table, size) =
                (effect.scatter().map(|entry| entry.0), self[effect.value].dtype.size());
            Some(Span { access: effect.access()?, table, size, extents: &self.extents })
        })
    }

    fn input_writes(&self) -> impl Iterator<Item = Span<'_>> {
        self.writes().filter(|span| span.access.buffer.is_input())
    }

    /// Whether it writes to any input.
    pub fn writes_inputs(&self) -> bool {
        self.input_writes().next().is_some()
    }

    /// Whether it both reads and writes a buffer.
    pub fn updates(&self, buffer: Buffer) -> bool {
        self.sources().any(|read| read == buffer)
            && self.stores().any(|store| store.1.buffer == buffer)
    }

    /// Whether it has a check on values.
    pub fn checks(&self) -> bool {
        self.effects.iter().any(|effect| matches!(effect.sink, Sink::Check(_)))
    }

    /// Whether one tile may write what another reads. A target orders a tile's own loads and stores.
    pub fn races(&self) -> bool {
        let parallel = self.axes() - self.tile();
        self.input_writes().any(|store| {
            let is_safe =
                |load: &Span| self.pieces.is_none() && load.stays_in_tile(&store, parallel);
            self.reads().any(|load| load.may_meet(&store) && !is_safe(&load))
        })
    }

    /// Whether it may write a part of an input that another kernel reads.
    pub fn spoils(&self, reader: &Kernel) -> bool {
        self.input_writes().any(|store| reader.reads().any(|load| load.may_meet(&store)))
    }

    /// Whether it may write over what another kernel writes. Other buffers than inputs are filled
    /// once, and then changed only by scatters.
    pub fn overwrites(&self, earlier: &Kernel) -> bool {
        let mut repeating =
            self.writes().filter(|span| span.access.buffer.is_input() || span.table.is_some());
        repeating.any(|store| earlier.writes().any(|other| other.may_meet(&store)))
    }

    /// Whether it needs what an earlier kernel makes, or writes over it.
    pub fn builds_on(&self, earlier: &Kernel) -> bool {
        let mut made = earlier.stores().map(|store| store.1.buffer).filter(|made| !made.is_input());
        made.any(|made| self.sources().any(|read| read == made)) || self.overwrites(earlier)
    }

    /// Whether it can't run beside an earlier kernel.
    pub fn must_follow(&self, earlier: &Kernel) -> bool {
        self.builds_on(earlier) || self.spoils(earlier)
    }
}
