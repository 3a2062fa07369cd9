//! Groups a kernel's values into stages, and finds what each stage reads and writes.
//!
//! A stage computes the values that have the same axes and lie behind the same number of
//! reductions. Stages are visited last to first, each asking earlier ones for what it needs.

use std::collections::BTreeMap;

use qfuse_ir::{DType, Op};
use qfuse_plan::{Access, Affine, AxisSet, Effect, Expr, Kernel, Sink, Table, ValueId};
use rustc_hash::FxHashMap;

use super::copy::LARGEST;
use super::homes::{Key, costs, homes};
use super::loops::Memory;
use super::picks::Pick;
use super::placed::is_placed;
use super::prepare::{interleaving, plain_stores, read_interleaving};
use super::routine::{Node, SHORT_TABLE, Sums};
use super::step::{Action, Step};
use super::vectorize::{Port, Role, Scratch, Stage, Totals};
use super::windows::Window;
use super::{Schedule, Section};
use crate::chunk::{Chunks, Destination};
use crate::{Error, Isa};

/// A value that takes at most this many ops is computed again, and not passed through memory.
const CHEAP: u32 = 4;

/// Something that a stage must do.
pub enum Task<'a> {
    Effect(&'a Effect),
    /// Leave a value in scratch memory for a later stage.
    Keep(ValueId, Affine),
    /// The same for sums of its columns.
    Sum(ValueId, Affine, Sums),
    /// Gather the totals of a reduction.
    Accumulate(ValueId),
    /// Copy rows of a table to scratch memory, before the stage runs.
    Pick(Pick, Affine),
    /// Take these steps, before the stage runs.
    Steps(Vec<Step>),
}

pub struct Planner<'a> {
    pub kernel: &'a Kernel,
    pub chunks: &'a Chunks,
    pub scratch: Scratch<'a>,
    tasks: BTreeMap<Key, Vec<Task<'a>>>,
    pub kept: FxHashMap<ValueId, Affine>,
    picked: FxHashMap<Pick, Affine>,
    pub homes: Vec<Key>,
    costs: Vec<u32>,
    /// The stages that run on a window, and the picks of columns that those make.
    pub windows: Vec<(Key, Window)>,
    pub columns: Vec<ValueId>,
}

/// A stage being put together, with the steps around it.
struct Draft {
    key: Key,
    stage: Stage,
    nodes: FxHashMap<ValueId, usize>,
    tables: FxHashMap<(Table, DType), usize>,
    before: Vec<Step>,
    after: Vec<Step>,
}

pub(super) fn schedule(kernel: &Kernel, chunks: &Chunks, isa: Isa) -> Result<Schedule, Error> {
    let mut planner = Planner {
        kernel,
        chunks,
        scratch: Scratch::new(chunks),
        tasks: BTreeMap::new(),
        kept: FxHashMap::default(),
        picked: FxHashMap::default(),
        homes: homes(kernel),
        costs: costs(kernel),
        windows: Vec::new(),
        columns: Vec::new(),
    };
    planner.place_picks();
    planner.place_carries();
    planner.place_calls_and_folds(isa)?;
    let mut last_steps = Vec::new();
    for effect in &kernel.effects {
        if let Some(step) = planner.postpone(effect) {
            last_steps.push(step);
            continue;
        }
        // The stores to one buffer share a stage, since they may be interleaved.
        let buffer = effect.access().map(|access| access.buffer);
        let siblings = kernel.stores().filter(|(_, access)| Some(access.buffer) == buffer);
        let values = siblings.map(|(id, _)| id).chain([effect.value]);
        let homes: Vec<Key> = values.map(|id| planner.homes[id.index()]).collect();
        let stage = Key::after(&homes, kernel.effect_axes(effect) - kernel.serial);
        planner.ask(stage, Task::Effect(effect));
    }
    let mut drafts = Vec::new();
    while let Some((key, tasks)) = planner.tasks.pop_last() {
        let stage = Stage { axes: key.axes, ports: Vec::new(), nodes: Vec::new() };
        let mut draft = Draft {
            key,
            stage,
            nodes: FxHashMap::default(),
            tables: FxHashMap::default(),
            before: Vec::new(),
            after: Vec::new(),
        };
        tasks.into_iter().for_each(|task| planner.perform(&mut draft, task));
        drafts.push(draft);
    }
    planner.look_ahead(&mut drafts);
    let section = |number| Section {
        serial: kernel.steps_of(number).map(|axis| (axis, kernel.extents[axis])),
        steps: Vec::new(),
    };
    let mut sections: Vec<Section> = (0..=2 * kernel.loops().len()).map(section).collect();
    let mut totals = Totals::default();
    for draft in drafts.into_iter().rev() {
        let steps = &mut sections[draft.key.section].steps;
        let first = steps.len();
        steps.extend(draft.before);
        if !draft.stage.ports.is_empty() {
            draft.stage.vectorize(isa, &mut planner.scratch, &mut totals, steps)?;
        }
        steps.extend(draft.after);
        let window =
            planner.windows.iter().find(|entry| entry.0 == draft.key).map(|entry| &entry.1);
        steps[first..].iter_mut().for_each(|step| step.window = window.cloned());
    }
    sections[2 * kernel.loops().len()].steps.extend(last_steps);
    Ok(Schedule { sections, scratch_bytes: planner.scratch.bytes() })
}

impl<'a> Planner<'a> {
    pub fn ask(&mut self, key: Key, task: Task<'a>) {
        self.tasks.entry(key).or_default().push(task);
    }

    /// Where a value's own stage leaves it.
    pub fn keep(&mut self, id: ValueId) -> Affine {
        if !self.kept.contains_key(&id) {
            let at = self.scratch.array(self.kernel[id].axes, self.kernel[id].dtype.size());
            self.kept.insert(id, at.clone());
            self.ask(self.homes[id.index()], Task::Keep(id, at));
        }
        self.kept[&id].clone()
    }

    /// The step that ends a chunk with a scatter, or with a store over what the kernel reads. Until
    /// then the value waits in scratch memory, so stages may load again and the chunk may run again.
    fn postpone(&mut self, effect: &Effect) -> Option<Step> {
        let (kernel, to) = (self.kernel, Destination::of(self.kernel, effect)?);
        if effect.scatter().is_none() && !kernel.updates(to.access.buffer) {
            return None;
        }
        let (axes, size) = (kernel.effect_axes(effect), kernel[effect.value].dtype.size());
        let from = self.scratch.array(axes, size);
        let stage = Key::after(&[self.homes[effect.value.index()]], axes);
        self.ask(stage, Task::Keep(effect.value, from.clone()));
        Some(match effect.scatter() {
            Some((table, position)) => {
                let rows = Pick { table: table.clone(), position, size, axes };
                rows.step(Action::Put, self.chunks, from, self.keep(position))
            }
            None => Step::copy(self.chunks, axes, size, Memory::Buffer(to), Memory::Scratch(from)),
        })
    }

    fn perform(&mut self, draft: &mut Draft, task: Task) {
        let (kernel, axes) = (self.kernel, draft.key.axes);
        let (value, memory) = match task {
            Task::Keep(value, at) => (value, Memory::Scratch(at)),
            Task::Sum(value, at, sums) => {
                let (role, dtype) = (Role::Sum(self.node(draft, value), sums), kernel[value].dtype);
                let port = Port { memory: Memory::Scratch(at), dtype, phases: 1, role };
                return draft.stage.ports.push(port);
            }
            Task::Steps(steps) => return draft.before.extend(steps),
            Task::Pick(pick, to) => {
                let positions = self.keep(pick.position);
                return draft.before.push(pick.step(Action::Pick, self.chunks, to, positions));
            }
            Task::Accumulate(reduction) => {
                let Expr::Reduce(op, operand, reduced) = kernel[reduction].expr else { return };
                let role =
                    Role::Accumulate { reduction, op, reduced, node: self.node(draft, operand) };
                // Any layout over the result's axes will do until the columns are chosen.
                let memory = Memory::Scratch(Affine::dense(
                    axes - reduced,
                    self.chunks.shape(),
                    kernel[operand].dtype.size(),
                ));
                return draft.stage.ports.push(Port {
                    memory,
                    dtype: kernel[operand].dtype,
                    phases: 1,
                    role,
                });
            }
            Task::Effect(effect) => {
                let dtype = kernel[effect.value].dtype;
                match (&effect.sink, Destination::of(kernel, effect)) {
                    (_, Some(to)) if (to.repeated & self.chunks.cut()).is_empty() => {
                        return self.store(draft, effect.value, to);
                    }
                    (sink, to) => {
                        let memory = Memory::Scratch(self.scratch.array(axes, dtype.size()));
                        draft.after.extend(match (sink, to) {
                            (Sink::Check(check), _) => Some(Step::over(
                                self.chunks,
                                axes,
                                Action::Check(*check),
                                vec![memory.clone()],
                            )),
                            (_, to) => to.map(|to| {
                                Step::copy(
                                    self.chunks,
                                    axes,
                                    dtype.size(),
                                    Memory::Buffer(to),
                                    memory.clone(),
                                )
                            }),
                        });
                        (effect.value, memory)
                    }
                }
            }
        };
        let role = Role::Write(vec![self.stored_node(draft, value)]);
        draft.stage.ports.push(Port { memory, dtype: kernel[value].dtype, phases: 1, role });
    }

    fn store(&mut self, draft: &mut Draft, value: ValueId, mut to: Destination) {
        let (kernel, dtype) = (self.kernel, self.kernel[value].dtype);
        let found = interleaving(plain_stores(kernel), dtype, &to.access).filter(|found| {
            found.phases.count_ones() == 1
                && dtype.size() >= 4
                && to.access.at.axes() == draft.key.axes
        });
        let (phase, phases) = found.map_or((0, 1), |found| {
            to.access = found.first;
            (found.phase as usize, found.phases)
        });
        let (node, memory) = (self.stored_node(draft, value), Memory::Buffer(to));
        match draft.stage.ports.iter_mut().find(|port| port.memory == memory) {
            Some(Port { role: Role::Write(nodes), .. }) => nodes[phase] = node,
            _ => draft.stage.ports.push(Port {
                memory,
                dtype,
                phases,
                role: Role::Write(vec![node; phases as usize]),
            }),
        }
    }

    /// A node with the low bits of `value`. A store truncates, so it needs no narrowing first.
    fn stored_node(&mut self, draft: &mut Draft, mut value: ValueId) -> usize {
        let kernel = self.kernel;
        let size = kernel[value].dtype.size();
        while let Expr::Apply(op, operands) = &kernel[value].expr {
            let (from, to) = (kernel[operands[0]].dtype, kernel[value].dtype);
            let truncates = from.is_int()
                && to.is_int()
                && size <= from.size()
                && from.size() <= 4
                && to.size() <= 4;
            match op {
                _ if draft.key.section % 2 == 1
                    && self.homes[value.index()].section < draft.key.section =>
                {
                    break;
                }
                Op::Bitcast(_) => value = operands[0],
                Op::Cast(_) if truncates => value = operands[0],
                _ => break,
            }
        }
        self.node(draft, value)
    }

    fn node(&mut self, draft: &mut Draft, id: ValueId) -> usize {
        if let Some(&node) = draft.nodes.get(&id) {
            return node;
        }
        let (value, home) = (&self.kernel[id], self.homes[id.index()]);
        let along_columns =
            draft.key.axes.iter().next_back().is_none_or(|axis| value.axes.has(axis));
        // A negation is never kept beside its operand, since an FMA that uses it gets it for nothing.
        let is_free = matches!(value.expr, Expr::Apply(Op::Neg, _));
        // A loop is bound by its arithmetic, so it computes nothing twice.
        let is_in_loop = draft.key.section % 2 == 1;
        let is_cheap = self.costs[id.index()] <= if is_in_loop { 0 } else { CHEAP } || is_free;
        let here = home == draft.key || (along_columns && is_cheap);
        let is_invariant = is_in_loop && home.section < draft.key.section && !(here && is_free);
        let node = match &value.expr {
            Expr::Const(bits) => Node::Const(value.dtype, *bits),
            Expr::Constants(bits, at) => {
                draft.read(Memory::constants(value.dtype, bits, at.clone()), value.dtype, 0, 1)
            }
            // What a loop doesn't change is made ready for it once.
            expr if is_placed(expr) || is_invariant || self.columns.contains(&id) => {
                draft.read(Memory::Scratch(self.keep(id)), value.dtype, 0, 1)
            }
            Expr::Load(access) => self.read(draft, id, access, along_columns),
            Expr::Lookup(table, _) if value.row_lookup().is_some() => {
                self.read(draft, id, &table.first, along_columns)
            }
            Expr::Index(at) => {
                let memory = Memory::Scratch(self.scratch.array(value.axes, 4));
                draft.before.push(Step::over(
                    self.chunks,
                    value.axes,
                    Action::Index,
                    vec![memory.clone(), Memory::Scratch(at.clone())],
                ));
                draft.read(memory, DType::I32, 0, 1)
            }
            Expr::Apply(op, operands) if here => Node::Apply(
                *op,
                operands.iter().map(|&operand| self.node(draft, operand)).collect(),
            ),
            Expr::Lookup(table, position) if here => Node::Lookup {
                position: self.node(draft, *position),
                operand: self.table(draft, table, value.dtype),
            },
            Expr::Entry(bits, position) if here => {
                // Whole vectors of it are read.
                let padded = [&bits[..], &[0; SHORT_TABLE as usize][bits.len()..]].concat();
                let (memory, role) = (
                    Memory::constants(value.dtype, &padded, Affine::default()),
                    Role::Table(bits.len() as i64),
                );
                let position = self.node(draft, *position);
                let ports = &mut draft.stage.ports;
                let is_same = |port: &Port| {
                    port.memory == memory
                        && port.dtype == value.dtype
                        && matches!(port.role, Role::Table(length) if length == bits.len() as i64)
                };
                let operand = ports.iter().position(is_same).unwrap_or_else(|| {
                    ports.push(Port { memory, dtype: value.dtype, phases: 1, role });
                    ports.len() - 1
                });
                Node::Lookup { operand, position }
            }
            Expr::Reduce(_, operand, _) if here => {
                self.ask(self.homes[operand.index()], Task::Accumulate(id));
                let memory = Memory::Scratch(Affine::default());
                draft.stage.ports.push(Port {
                    memory,
                    dtype: value.dtype,
                    phases: 1,
                    role: Role::Totals(id),
                });
                Node::Read { operand: draft.stage.ports.len() - 1, phase: 0 }
            }
            _ => draft.read(Memory::Scratch(self.keep(id)), value.dtype, 0, 1),
        };
        draft.stage.nodes.push(node);
        draft.nodes.insert(id, draft.stage.nodes.len() - 1);
        draft.stage.nodes.len() - 1
    }

    /// Reads a load where it is, and a row lookup from where its rows have been picked to.
    fn read(&mut self, draft: &mut Draft, id: ValueId, access: &Access, by_column: bool) -> Node {
        let value = &self.kernel[id];
        let (size, lookup) = (value.dtype.size(), value.row_lookup());
        let found = read_interleaving(self.kernel, value).filter(|found| {
            found.phases.count_ones() == 1
                && size >= 4
                && by_column
                && (lookup.is_none() || size * found.phases <= LARGEST)
        });
        let (first, phase, phases) =
            found.map_or((access.clone(), 0, 1), |found| (found.first, found.phase, found.phases));
        let Some((table, position)) = lookup else {
            return draft.read(Memory::of(&first), value.dtype, phase, phases);
        };
        let pick = Pick {
            table: Table { first, ..*table },
            position,
            size: size * phases,
            axes: value.axes,
        };
        if !self.picked.contains_key(&pick) {
            let at = self.scratch.array_in_order(pick.order().into_iter(), pick.size);
            self.picked.insert(pick.clone(), at.clone());
            self.ask(self.homes[id.index()], Task::Pick(pick.clone(), at));
        }
        draft.read(Memory::Scratch(self.picked[&pick].clone()), value.dtype, phase, phases)
    }

    /// The port for a vector.
    fn table(&mut self, draft: &mut Draft, table: &Table, dtype: DType) -> usize {
        if let Some(&port) = draft.tables.get(&(table.clone(), dtype)) {
            return port;
        }
        let mut memory = Memory::of(&table.first);
        if table.length <= SHORT_TABLE {
            let bytes = table.length * dtype.size();
            let copy = Memory::Scratch(self.scratch.array(AxisSet::EMPTY, bytes));
            let ends = vec![copy.clone(), std::mem::replace(&mut memory, copy)];
            draft.before.push(Step::over(
                self.chunks,
                AxisSet::EMPTY,
                Action::Fetch(bytes as usize),
                ends,
            ));
        }
        draft.stage.ports.push(Port { memory, dtype, phases: 1, role: Role::Table(table.length) });
        draft.tables.insert((table.clone(), dtype), draft.stage.ports.len() - 1);
        draft.stage.ports.len() - 1
    }

    /// Has the last stage over the whole chunk prefetch what the first will load from the next
    /// chunk. Otherwise memory would idle while that stage computes. A lone stage gains from that
    /// only if it reads more than it writes.
    fn look_ahead(&self, drafts: &mut [Draft]) {
        if !self.kernel.serial.is_empty() {
            return;
        }
        let all = self.kernel.axes();
        let mut whole = drafts
            .iter_mut()
            .filter(|draft| draft.key.axes == all && !draft.stage.ports.is_empty());
        // A batch that fits one chunk has the code of a larger one.
        let batch = AxisSet::of(0) & (all - self.kernel.tile());
        let next = (self.chunks.cut() | batch).iter().next_back();
        let (Some(last), Some(next)) = (whole.next(), next) else { return };
        let streams = |draft: &Draft, reads: bool| -> Vec<(Access, DType, i64)> {
            let ports = draft.stage.ports.iter();
            let wanted = ports.filter(|port| matches!(port.role, Role::Read) == reads);
            let streams = wanted.filter_map(|port| match &port.memory {
                Memory::Buffer(place) => Some((place.access.clone(), port.dtype, port.phases)),
                _ => None,
            });
            streams.filter(|stream| stream.0.at.axes() == all).collect()
        };
        let bytes = |reads| streams(last, reads).iter().map(|s| s.1.size() * s.2).sum::<i64>();
        let loads = match whole.last() {
            Some(first) => streams(first, true),
            None if 0 < bytes(false) && bytes(false) < bytes(true) => streams(last, true),
            None => return,
        };
        for (mut access, dtype, phases) in loads {
            access.at.offset += access.at.step(next) * self.chunks.shape()[next];
            let memory = Memory::of(&access);
            last.stage.ports.push(Port { memory, dtype, phases, role: Role::Ahead });
        }
    }
}

impl Draft {
    fn read(&mut self, memory: Memory, dtype: DType, phase: i64, phases: i64) -> Node {
        let ports = &mut self.stage.ports;
        let same = |port: &Port| {
            matches!(port.role, Role::Read)
                && port.memory == memory
                && (port.dtype, port.phases) == (dtype, phases)
        };
        let operand = ports.iter().position(same).unwrap_or_else(|| {
            ports.push(Port { memory, dtype, phases, role: Role::Read });
            ports.len() - 1
        });
        Node::Read { operand, phase: phase as usize }
    }
}
