//! Fits a stage to vectors: chooses its columns, and reroutes through scratch memory each operand
//! whose strides generated code can't follow.

use qfuse_ir::{DType, Op};
use qfuse_plan::{Affine, Axis, AxisSet, ValueId};
use rustc_hash::FxHashMap;

use super::copy::LINE;
use super::loops::{Loop, Memory, nest};
use super::routine::{Node, Operand, Pattern, Routine, Sums, Write, lanes, weight};
use super::step::{Action, Step};
use crate::chunk::Chunks;
use crate::{Error, Isa, x86};

/// The most that generated code reads past the end of an array: 16 vectors of 64-bit values.
const PADDING: i64 = 16 * 16 * 8;
/// A row is unrolled if it has at most this many vectors, and that makes at most this many nodes.
const UNROLLED_VECTORS: i64 = 16;
const UNROLLED_NODES: i64 = 256;
/// A call on fewer elements takes longer to make than to run.
const SHORT_CALL: i64 = 128;

/// Lays out a chunk's scratch memory.
pub struct Scratch<'a> {
    pub chunks: &'a Chunks,
    used: i64,
}

impl<'a> Scratch<'a> {
    pub fn new(chunks: &'a Chunks) -> Scratch<'a> {
        Scratch { chunks, used: 0 }
    }

    /// A new row-major array with `unit` bytes for each position of `axes`.
    pub fn array(&mut self, axes: AxisSet, unit: i64) -> Affine {
        self.array_in_order(axes.iter(), unit)
    }

    /// The same with the axes in this order, outermost first.
    pub fn array_in_order(
        &mut self,
        order: impl DoubleEndedIterator<Item = Axis>,
        unit: i64,
    ) -> Affine {
        let (mut at, mut bytes) = (Affine::constant(self.used), unit);
        for axis in order.rev().filter(|&axis| !self.chunks.serial.has(axis)) {
            at.add_term(axis, bytes);
            bytes *= self.chunks.shape()[axis];
        }
        // With an odd count of lines, arrays that are walked together fall in different cache sets.
        self.used += (((bytes as usize).div_ceil(LINE) | 1) * LINE) as i64;
        at
    }

    pub fn bytes(&self) -> usize {
        (self.used + PADDING) as usize
    }
}

/// For each reduction, where its totals are and how they are read.
pub type Totals = FxHashMap<ValueId, (Affine, Pattern)>;

pub enum Role {
    Read,
    /// Writes a node for each phase.
    Write(Vec<usize>),
    /// Writes sums of a node's columns. The step of its memory along them is that of one element.
    Sum(usize, Sums),
    /// Combines a node into the totals of a reduction.
    Accumulate {
        reduction: ValueId,
        op: Op,
        reduced: AxisSet,
        node: usize,
    },
    /// Reads the result of a reduction from its totals.
    Totals(ValueId),
    /// Prefetches.
    Ahead,
    /// Looks values up in this many elements.
    Table(i64),
}

/// Memory that a stage reads or writes.
pub struct Port {
    pub memory: Memory,
    pub dtype: DType,
    /// The adjacent elements for each position.
    pub phases: i64,
    pub role: Role,
}

pub struct Stage {
    pub axes: AxisSet,
    pub ports: Vec<Port>,
    pub nodes: Vec<Node>,
}

/// The loops of a stage.
struct Shape {
    loops: Vec<Loop>,
    /// A loop no longer than a vector, and the one around it. Together they are the columns.
    joined: Option<(Loop, Loop)>,
}

impl Shape {
    fn cols(&self) -> Loop {
        self.loops[self.loops.len() - 1]
    }

    /// Whether a port that follows the columns has long runs with no gaps.
    fn fills_lines(&self, port: &Port) -> bool {
        let (rows, at) = (self.loops[self.loops.len() - 2], port.memory.at());
        let row = self.cols().count * port.dtype.size() * port.phases;
        row * if rows.step(at) == row { rows.count } else { 1 } >= 4 * LINE as i64
    }

    /// How the port meets the columns, if generated code can follow it.
    fn pattern(&self, port: &Port) -> Option<Pattern> {
        let (at, unit) = (port.memory.at(), port.dtype.size() * port.phases);
        let dense =
            if port.phases == 1 { Pattern::Contiguous } else { Pattern::Interleaved(port.phases) };
        let reads = matches!(port.role, Role::Read) && port.phases == 1;
        let step = if self.cols().count == 1 && !reads { unit } else { self.cols().step(at) };
        match self.joined {
            Some((short, outer)) if outer.step(at) != short.step(at) * short.count => {
                let repeats = reads
                    && step == 0
                    && outer.step(at) == unit
                    && matches!(port.memory, Memory::Scratch(_));
                repeats.then_some(Pattern::Repeated(short.count))
            }
            _ if step == 0 && reads => Some(Pattern::Uniform),
            _ => (step == unit).then_some(dense),
        }
    }
}

impl Stage {
    /// Adds the steps that run the stage.
    pub fn vectorize(
        mut self,
        isa: Isa,
        scratch: &mut Scratch,
        totals: &mut Totals,
        steps: &mut Vec<Step>,
    ) -> Result<(), Error> {
        for port in &mut self.ports {
            if let Role::Totals(reduction) = port.role {
                port.memory = Memory::Scratch(totals[&reduction].0.clone());
            }
        }
        let mut after = Vec::new();
        let shape = loop {
            let shape = self.shape(scratch.chunks, lanes(isa));
            let awkward = |port: &&mut Port| {
                matches!(port.role, Role::Read | Role::Write(_)) && shape.pattern(port).is_none()
            };
            match self.ports.iter_mut().find(awkward) {
                Some(port) if matches!(port.role, Role::Read) => {
                    reroute(port, self.axes, &shape, scratch, steps)
                }
                Some(port) => reroute(port, self.axes, &shape, scratch, &mut after),
                None => break shape,
            }
        };
        let cols = shape.cols();
        let folds = self.ports.iter().filter_map(|port| match port.role {
            Role::Totals(reduction) => Some(totals[&reduction].1),
            _ => None,
        });
        let weight = weight(&self.nodes, folds);
        let vectors = Some(cols.count / lanes(isa)).filter(|&vectors| {
            let small =
                vectors <= UNROLLED_VECTORS && (vectors == 1 || vectors * weight <= UNROLLED_NODES);
            small && cols.ragged.is_none() && cols.count % lanes(isa) == 0
        });
        let mut routine = Routine {
            isa,
            vectors,
            operands: Vec::new(),
            nodes: std::mem::take(&mut self.nodes),
            writes: Vec::new(),
        };
        self.ports
            .retain(|port| !matches!(port.role, Role::Ahead) || shape.pattern(port).is_some());
        for (operand, port) in self.ports.iter_mut().enumerate() {
            let pattern = match &port.role {
                Role::Totals(reduction) => totals[reduction].1,
                Role::Table(length) => Pattern::Table(*length),
                &Role::Sum(_, sums) => Pattern::Summed(sums),
                Role::Ahead => Pattern::Ahead(port.dtype.size() * port.phases),
                Role::Accumulate { .. } => accumulate(
                    port,
                    operand,
                    self.axes,
                    &shape,
                    &mut routine,
                    scratch,
                    totals,
                    steps,
                ),
                Role::Read | Role::Write(_) => shape.pattern(port).unwrap_or(Pattern::Contiguous),
            };
            let nodes = match &port.role {
                Role::Write(nodes) => Some(nodes.clone()),
                &Role::Sum(node, _) => Some(vec![node]),
                _ => None,
            };
            let write = |nodes| Write { operand, nodes, combine: None, accumulates: false };
            routine.writes.extend(nodes.map(write));
            routine.operands.push(Operand {
                dtype: port.dtype,
                pattern,
                padded: matches!(port.memory, Memory::Scratch(_)),
                streamed: port.memory.is_streamed() && shape.fills_lines(port),
            });
        }
        let memories = self.ports.into_iter().map(|port| port.memory).collect();
        steps.push(Step::new(Action::Run(x86::compile(routine)?), shape.loops, memories));
        steps.extend(after);
        Ok(())
    }

    fn shape(&self, chunks: &Chunks, lanes: i64) -> Shape {
        let memories: Vec<&Affine> = self.ports.iter().map(|port| port.memory.at()).collect();
        let mut loops = nest(chunks, self.axes.iter(), &memories);
        let (short, outer) = (loops[loops.len() - 1], loops[loops.len() - 2]);
        let reduces_outer = |port: &Port| matches!(port.role, Role::Accumulate { reduced, .. } if !(reduced & outer.axes).is_empty());
        let fills = short.count <= lanes
            && short.count.count_ones() == 1
            && short.ragged.is_none()
            && outer.count > 1;
        let apart = Shape { loops: with_long_rows(loops.clone()), joined: None };
        if !fills || self.ports.iter().any(reduces_outer) {
            return apart;
        }
        loops.splice(loops.len() - 2.., [short.under(outer)]);
        if loops.len() == 1 {
            loops.insert(0, Loop::ONCE);
        }
        let joined = Shape { loops: with_long_rows(loops), joined: Some((short, outer)) };
        // Rows of just one vector are joined where that costs nothing, so that several are packed together.
        let is_followed = |port: &Port| {
            matches!(port.role, Role::Read | Role::Write(_) | Role::Ahead)
                && joined.pattern(port).is_some()
        };
        if short.count < lanes || self.ports.iter().all(is_followed) { joined } else { apart }
    }
}

/// The rows are the innermost other loop that is long enough to pay for a call, or the longest.
fn with_long_rows(mut loops: Vec<Loop>) -> Vec<Loop> {
    let rows = loops.len() - 2;
    let worth = |&level: &usize| SHORT_CALL.min(loops[level].count * loops[rows + 1].count);
    let chosen = (0..=rows).max_by_key(worth).unwrap_or(rows);
    loops[chosen..=rows].rotate_left(1);
    loops
}

/// Gives a port dense scratch memory, and adds the copies between that and its own. A first try
/// keeps a broadcast operand small, and one whose elements recur in a cycle fills just a row. An
/// array over all the stage's axes always fits.
fn reroute(
    port: &mut Port,
    all: AxisSet,
    shape: &Shape,
    scratch: &mut Scratch,
    steps: &mut Vec<Step>,
) {
    let (size, reads) = (port.dtype.size(), matches!(port.role, Role::Read));
    let (present, around) = (port.memory.at().axes(), shape.joined.and_then(|loops| loops.1.inner));
    let axes = if reads && !matches!(port.memory, Memory::Scratch(_)) {
        present
    } else {
        let cycled = around.filter(|&axis| reads && !present.has(axis));
        cycled.map_or(all, |axis| (present & all) | AxisSet::of(axis))
    };
    let dense = Memory::Scratch(scratch.array(axes, size * port.phases));
    for phase in 0..port.phases {
        let (own, new) = (port.memory.shifted(phase * size), dense.shifted(phase * size));
        let (to, from) = if reads { (new, own) } else { (own, new) };
        steps.push(Step::copy(scratch.chunks, axes, size, to, from));
    }
    port.memory = dense;
}

/// Lays out a reduction's totals. Columns that are reduced aren't combined across lanes here: the
/// lanes are kept, and the stage that reads the totals folds many of them at once.
#[allow(clippy::too_many_arguments)]
fn accumulate(
    port: &mut Port,
    operand: usize,
    axes: AxisSet,
    shape: &Shape,
    routine: &mut Routine,
    scratch: &mut Scratch,
    totals: &mut Totals,
    steps: &mut Vec<Step>,
) -> Pattern {
    let Role::Accumulate { reduction, op, reduced, node } = port.role else {
        return Pattern::Contiguous;
    };
    let (size, result, chunk) = (port.dtype.size(), axes - reduced, scratch.chunks.shape());
    let inner = shape.joined.map_or(shape.cols(), |(short, _)| short);
    let across = !(inner.axes & reduced).is_empty();
    let (pattern, kept) = match shape.joined {
        _ if !across => (Pattern::Contiguous, 1),
        Some(_) => (Pattern::Contiguous, inner.count),
        None => (Pattern::Lanes, lanes(routine.isa)),
    };
    let at = scratch.array(result, size * kept);
    let accumulates = (reduced - inner.axes).volume(chunk) > 1
        || (pattern == Pattern::Lanes && routine.vectors.is_none());
    if accumulates {
        let identity = op.identity(port.dtype).unwrap_or(0);
        let fill = Action::Fill(
            (result.volume(chunk) * size * kept + 7) as usize / 8,
            identity | identity << (size * 8 % 64),
        );
        steps.push(Step::over(
            scratch.chunks,
            AxisSet::EMPTY,
            fill,
            vec![Memory::Scratch(at.clone())],
        ));
    }
    routine.writes.push(Write { operand, nodes: vec![node], combine: Some(op), accumulates });
    totals.insert(
        reduction,
        (at.clone(), if across { Pattern::Folded(kept, op) } else { Pattern::Contiguous }),
    );
    port.memory = Memory::Scratch(at);
    pattern
}
