//! The rules on memory: each access lies within its buffer, and what is read has been written.

use std::collections::{BTreeMap, BTreeSet};

use qfuse_ir::{DType, Graph, Layout, NodeId};

use super::{Checked, Fault, furthest, require};
use crate::{Access, Affine, Buffer, Expr, Kernel, Plan, Product, Sink};

/// The bytes that one load, lookup or store goes over.
struct Reach<'a> {
    access: &'a Access,
    dtype: DType,
    /// One past the last byte.
    end: i64,
    /// How many it writes. A read has none.
    written: i64,
    /// Whether it writes over what is there.
    is_scatter: bool,
}

/// The reads of a verified kernel, and then its writes.
fn reaches(kernel: &Kernel) -> impl Iterator<Item = Reach<'_>> {
    let reads = kernel.values.iter().filter_map(|value| {
        let (access, dtype) = (value.access()?, value.dtype);
        let last_row = match &value.expr {
            Expr::Lookup(table, _) => table.step.saturating_mul(table.length - 1),
            _ => 0,
        };
        let last = furthest(&access.at, &kernel.extents).saturating_add(last_row);
        Some(Reach {
            access,
            dtype,
            end: last.saturating_add(dtype.size()),
            written: 0,
            is_scatter: false,
        })
    });
    let writes = kernel.effects.iter().filter_map(|effect| {
        let (access, dtype) = (effect.access()?, kernel[effect.value].dtype);
        let counts = kernel.counts_of(effect);
        let last_row =
            effect.scatter().map(|(table, _)| table.step.saturating_mul(table.length - 1));
        let last = furthest(&access.at, &counts).saturating_add(last_row.unwrap_or(0));
        let end = last.saturating_add(dtype.size());
        let written = access.at.axes().volume(&counts).saturating_mul(dtype.size());
        Some(Reach { access, dtype, end, written, is_scatter: last_row.is_some() })
    });
    reads.chain(writes)
}

/// What a kernel does to one buffer.
#[derive(Clone, Copy)]
struct Footprint {
    start: i64,
    end: i64,
    written: i64,
}

fn footprints(kernel: &Kernel) -> BTreeMap<Buffer, Footprint> {
    let mut all = BTreeMap::new();
    for Reach { access, end, written, .. } in reaches(kernel) {
        let start = access.at.offset;
        let sum = all.entry(access.buffer).or_insert(Footprint { start, end, written: 0 });
        *sum = Footprint {
            start: sum.start.min(start),
            end: sum.end.max(end),
            written: sum.written.saturating_add(written),
        };
    }
    all
}

impl Kernel {
    /// Checks that this kernel can run in place of a verified `original`: it has the same domain,
    /// stays within the memory that the original goes over, and writes as much of each buffer.
    pub fn verify_replaces(&self, original: &Kernel) -> Result<(), Fault> {
        self.verify()?;
        self.verify_footprints(original).map_err(Fault)
    }

    /// Applies a target's rewrite. With debug assertions, the result must be able to
    /// [replace](Kernel::verify_replaces) this kernel.
    #[track_caller]
    pub fn rewritten(&self, rewrite: impl FnOnce(&Kernel) -> Kernel) -> Kernel {
        let new = rewrite(self);
        if cfg!(debug_assertions)
            && let Err(fault) = new.verify_replaces(self)
        {
            panic!("a rewrite broke a kernel: {fault}\nbefore:\n{self}after:\n{new}");
        }
        new
    }

    fn verify_footprints(&self, original: &Kernel) -> Checked {
        let is_alike = self.extents == original.extents && self.pieces == original.pieces;
        require!(is_alike, "the domain has changed");
        let (before, after) = (footprints(original), footprints(self));
        for (buffer, new) in &after {
            let is_within = |old: &Footprint| old.start <= new.start && new.end <= old.end;
            require!(before.get(buffer).is_some_and(is_within), "it goes over more of {buffer}");
        }
        for (buffer, Footprint { written: old, .. }) in before {
            let new = after.get(&buffer).map_or(0, |footprint| footprint.written);
            require!(new == old, "it writes {new} bytes of {buffer} in place of {old}");
        }
        Ok(())
    }
}

/// A walk through a plan's kernels, in the order that they run.
struct Run<'a> {
    plan: &'a Plan,
    graph: &'a Graph,
    written: BTreeMap<Buffer, i64>,
    read: BTreeSet<Buffer>,
}

impl Run<'_> {
    /// A buffer's bytes, and its dtype unless it is a temporary.
    fn describe(&self, buffer: Buffer) -> Option<(i64, Option<DType>)> {
        let tensor = |node: NodeId, layout: &Layout| {
            let dtype = self.graph[node].dtype;
            (layout.span() * dtype.size(), Some(dtype))
        };
        match buffer {
            Buffer::Product(it) => Some((it.rows.saturating_mul(it.row_bytes()), Some(it.dtype))),
            Buffer::Input(n) => self.graph.inputs().get(n).map(|it| tensor(it.node, &it.layout)),
            Buffer::Output(n) => self.graph.outputs().get(n).map(|it| tensor(it.node, &it.layout)),
            Buffer::Temp(n) => self.plan.temps.get(n).map(|&bytes| (bytes, None)),
        }
    }

    fn kernel(&mut self, kernel: &Kernel) -> Checked {
        kernel.verify().map_err(|fault| fault.0)?;
        require!(kernel.extents.iter().all(|&extent| extent >= 2), "an axis has one position");
        for effect in &kernel.effects {
            if let Sink::Check(position) = effect.sink {
                require!(position < self.graph.checks().len(), "the graph has no check {position}");
            }
        }
        reaches(kernel).try_for_each(|reach| {
            self.reach(&reach).map_err(|rule| format!("`{}`: {rule}", reach.access))
        })
    }

    fn reach(&mut self, &Reach { access, dtype, end, written, is_scatter }: &Reach) -> Checked {
        let Access { buffer, ref at } = *access;
        let (bytes, holds) = self.describe(buffer).ok_or("there is no such buffer")?;
        let holds = holds.unwrap_or(dtype);
        require!(holds == dtype, "the buffer holds {holds}, not {dtype}");
        let mut numbers = at.terms().iter().map(|term| term.1).chain([at.offset]);
        require!(numbers.all(|number| number % dtype.size() == 0), "it is misaligned for {dtype}");
        require!(end <= bytes, "it needs {end} bytes, and the buffer has {bytes}");
        if let Buffer::Product(Product { rows, depth, columns, factors, .. }) = buffer {
            require!(written == 0, "it writes a product");
            for (factor, (rows, columns)) in
                factors.into_iter().zip([(rows, depth), (depth, columns)])
            {
                let access =
                    &Access { buffer: factor.buffer(), at: Affine::constant(factor.offset) };
                let end = factor
                    .step
                    .saturating_mul(rows - 1)
                    .saturating_add(factor.offset)
                    .saturating_add(columns * dtype.size());
                self.reach(&Reach { access, dtype, end, written, is_scatter })?;
            }
        } else if let (1.., Buffer::Input(n)) = (written, buffer) {
            require!(
                self.graph.writes().iter().any(|write| write.input == n),
                "it writes an input"
            );
        } else if written > 0 {
            require!(!self.read.contains(&buffer), "an earlier kernel has read the buffer");
            let sum = self.written.entry(buffer).or_default();
            *sum = sum.saturating_add(if is_scatter { 0 } else { written });
        } else {
            let is_filled =
                matches!(buffer, Buffer::Input(_)) || self.written.contains_key(&buffer);
            require!(is_filled, "no earlier kernel writes the buffer");
            self.read.insert(buffer);
        }
        Ok(())
    }

    fn finish(&self) -> Checked {
        let outputs = (0..self.graph.outputs().len()).map(Buffer::Output);
        for buffer in outputs.chain((0..self.plan.temps.len()).map(Buffer::Temp)) {
            let bytes = self.describe(buffer).map_or(0, |description| description.0);
            let written = self.written.get(&buffer).copied().unwrap_or(0);
            require!(written == bytes, "{buffer} has {bytes} bytes, and {written} are written");
        }
        Ok(())
    }
}

impl Plan {
    /// Checks each kernel, and its accesses against the buffers of `graph`. Nothing is read before
    /// its last write, and each output and temporary gets as many bytes as it holds.
    pub fn verify(&self, graph: &Graph) -> Result<(), Fault> {
        let mut run = Run { plan: self, graph, written: BTreeMap::new(), read: BTreeSet::new() };
        for (position, kernel) in self.kernels.iter().enumerate() {
            run.kernel(kernel).map_err(|rule| Fault(format!("kernel {position}: {rule}")))?;
        }
        run.finish().map_err(Fault)
    }

    /// Checks that every load sees an input as it was before the plan.
    pub fn verify_order(&self) -> Result<(), Fault> {
        let writers = self.kernels.iter().enumerate().filter(|entry| entry.1.writes_inputs());
        for (position, writer) in writers {
            let later = &self.kernels[position + 1..];
            if writer.races() || later.iter().any(|reader| writer.spoils(reader)) {
                return Err(Fault(format!("kernel {position} writes what is still to be read")));
            }
        }
        Ok(())
    }
}
