//! Lowers one trip through a routine's column loop.

use iced_x86::Code;
use qfuse_ir::{DType, Op};
use rustc_hash::FxHashMap;

use super::halves::{self, Halves, Keys};
use super::inst::{Address, Arg, Emitter, Inst, TAIL_COUNT, Virtual};
use super::opcodes::{LOAD, PAND, PSLLD};
use super::ops::Registers;
use crate::schedule::routine::{Node, Operand, Pattern, Routine, Sums, Write, lanes};

/// The vectors that are lowered side by side. More would spill on AVX2.
const ABREAST: usize = 2;
/// The columns that a long trip prefetches at once. More would fill the processor's queue for them.
const BURST: i64 = 64;

/// The columns that a trip covers.
#[derive(Clone, Copy, PartialEq)]
pub enum Trip {
    Vectors(i64),
    /// Fewer than a vector. They pass through working memory, so nothing past them is touched.
    Tail,
}

struct Body<'a> {
    routine: &'a Routine,
    emitter: &'a mut Emitter,
    trip: Trip,
    /// The value of each phase of an operand, by the operand and the byte offset it was read at.
    read: FxHashMap<(usize, i64), Vec<Registers>>,
    /// What each write to [`Pattern::Lanes`] has combined so far.
    gathered: FxHashMap<usize, Registers>,
    /// The same for [`Pattern::Summed`], by the operand and the column in a run.
    summed: FxHashMap<(usize, i64), Registers>,
    /// For each operand, the registers that wait to be stored together, and where the first goes.
    unstored: FxHashMap<usize, (Address, Registers)>,
    /// The writes that are made from the nodes, vector by vector.
    writes: Vec<&'a Write>,
}

pub fn lower(routine: &Routine, emitter: &mut Emitter, trip: Trip) -> Vec<Inst<Virtual>> {
    let (read, gathered, summed, unstored) = Default::default();
    let mut body =
        Body { routine, emitter, trip, read, gathered, summed, unstored, writes: Vec::new() };
    let vectors = if let Trip::Vectors(vectors) = trip { vectors } else { 1 };
    let cols = vectors * lanes(routine.isa);
    let starts: Vec<i64> = (0..cols).step_by(lanes(routine.isa) as usize).collect();
    let is_long = routine.operands.iter().any(|each| matches!(each.pattern, Pattern::Summed(_)));
    let burst = if is_long { BURST.min(cols) } else { cols };
    body.prefetch(0, burst);
    body.reduce_halves(&starts);
    for cols in starts.chunks(ABREAST).take(if body.writes.is_empty() { 0 } else { usize::MAX }) {
        if cols[0] > 0 && cols[0] % burst == 0 {
            body.prefetch(cols[0], burst);
        }
        body.vectors(cols);
    }
    for write in &routine.writes {
        if let Some(total) = body.gathered.remove(&write.operand) {
            body.put(write, Address::Operand(write.operand, 0), total);
        }
        if let Some((address, registers)) = body.unstored.remove(&write.operand) {
            body.emitter.store(routine.operands[write.operand].dtype, address, &registers);
        }
    }
    emitter.take_trip()
}

impl Body<'_> {
    fn prefetch(&mut self, first: i64, cols: i64) {
        for (position, operand) in self.routine.operands.iter().enumerate() {
            if matches!(operand.pattern, Pattern::Ahead(_)) && self.trip != Trip::Tail {
                for offset in (operand.advance(first)..operand.advance(first + cols)).step_by(64) {
                    let line = Arg::Memory(Address::Operand(position, offset));
                    self.emitter.effect(Code::Prefetcht1_m8, &[line]);
                }
            }
        }
    }

    /// Makes the writes that combine 16-bit keys, and leaves the others in `self.writes`.
    fn reduce_halves(&mut self, cols: &[i64]) {
        let mut registers = FxHashMap::default();
        for write in &self.routine.writes {
            let is_gathered = self.routine.operands[write.operand].pattern == Pattern::Lanes;
            let together = if is_gathered { cols.len() } else { 1 };
            match halves::find(self.routine, write) {
                Some(halves) if together as i64 % halves.vectors == 0 => {
                    for cols in cols.chunks(together) {
                        let total = self.combine_halves(&halves, cols, &mut registers);
                        self.write(write, cols[0], vec![total]);
                    }
                }
                _ => self.writes.push(write),
            }
        }
    }

    fn combine_halves(
        &mut self,
        halves: &Halves,
        cols: &[i64],
        known: &mut FxHashMap<(Keys, i64), Virtual>,
    ) -> Registers {
        let mut total = None;
        for &col in cols.iter().step_by(halves.vectors as usize) {
            for &keys in &halves.keys {
                let next = *known.entry((keys, col)).or_insert_with(|| self.load_keys(keys, col));
                total = Some(
                    total.map_or(next, |total| self.emitter.on(halves.opcode, &[total, next])),
                );
            }
        }
        let (e, total) = (&mut *self.emitter, total.expect("a reduction has a key"));
        let top = e.splat(DType::I32, 0xffff_0000);
        let both = [vec![e.with(PSLLD, &[total], 16)], vec![e.on(PAND, &[total, top])]];
        e.apply(halves.op, DType::I32, &[&both[0], &both[1]], None)
    }

    fn load_keys(&mut self, keys: Keys, col: i64) -> Virtual {
        let operand = self.routine.operands[keys.operand];
        let register = if operand.dtype.size() == 2 {
            let address = Address::Operand(keys.operand, operand.advance(col));
            self.emitter.op(LOAD, &[Arg::Memory(address)])
        } else {
            self.read(keys.operand, col)[keys.phase][0]
        };
        let mask = self.emitter.table(2, |_| keys.mask.into());
        if keys.mask == u16::MAX { register } else { self.emitter.on(PAND, &[register, mask]) }
    }

    /// Lowers several vectors abreast, so that one's instructions fill the other's latency.
    fn vectors(&mut self, cols: &[i64]) {
        let mut values: Vec<Vec<(DType, Registers)>> = vec![Vec::new(); cols.len()];
        for (position, node) in self.routine.nodes.iter().enumerate() {
            for (values, &col) in values.iter_mut().zip(cols) {
                values.push(self.node(node, values, col));
                for n in 0..self.writes.len() {
                    let write = self.writes[n];
                    if write.nodes.iter().max() == Some(&position) {
                        let phases = write.nodes.iter().map(|&node| values[node].1.clone());
                        self.write(write, col, phases.collect());
                    }
                }
            }
        }
    }

    fn node(&mut self, node: &Node, values: &[(DType, Registers)], col: i64) -> (DType, Registers) {
        match *node {
            Node::Const(dtype, bits) => (dtype, self.emitter.constant(dtype, bits)),
            Node::Read { operand, phase } => {
                let Operand { dtype, pattern, .. } = self.routine.operands[operand];
                let Pattern::Spaced(bytes) = pattern else {
                    return (dtype, self.read(operand, col)[phase].clone());
                };
                let address = Address::Operand(operand, col * dtype.size() + phase as i64 * bytes);
                (dtype, self.emitter.load(dtype, address, 1))
            }
            Node::Lookup { operand, position } => self.lookup(operand, values[position].1[0]),
            Node::Apply(op, ref operands) => {
                let last = operands[operands.len() - 1];
                let (dtypes, args): (Vec<DType>, Vec<&Registers>) =
                    operands.iter().map(|&node| (values[node].0, &values[node].1)).unzip();
                let count = if let Node::Const(_, bits) = self.routine.nodes[last] {
                    Some(bits)
                } else {
                    None
                };
                let registers = self.emitter.apply(op, values[last].0, &args, count);
                (op.result(&dtypes).unwrap_or(dtypes[0]), registers)
            }
        }
    }

    fn lookup(&mut self, operand: usize, position: Virtual) -> (DType, Registers) {
        let Operand { dtype, pattern, .. } = self.routine.operands[operand];
        let length = if let Pattern::Table(length) = pattern { length } else { 1 };
        let found = self.emitter.lookup(dtype, Address::Operand(operand, 0), length, position);
        (dtype, if dtype == DType::Bool { vec![self.emitter.nonzero(found[0])] } else { found })
    }

    fn copy_tail(&mut self, operand: &Operand, to: Address, from: Address) {
        let size = operand.dtype.size();
        self.emitter.insts.push(Inst::CopyTail {
            to,
            from,
            size,
            count: operand.advance(1) / size,
        });
    }

    fn staging(&mut self, operand: &Operand) -> Address {
        Address::Work(self.emitter.reserve(operand.advance(lanes(self.routine.isa))))
    }

    fn read(&mut self, position: usize, col: i64) -> &[Registers] {
        let operand = self.routine.operands[position];
        let (dtype, offset) = (operand.dtype, operand.advance(col));
        if !self.read.contains_key(&(position, offset)) {
            let mut address = Address::Operand(position, offset);
            if self.trip == Trip::Tail && !operand.padded && operand.pattern != Pattern::Uniform {
                let staging = self.staging(&operand);
                self.copy_tail(&operand, staging, std::mem::replace(&mut address, staging));
            }
            let e = &mut *self.emitter;
            let mut phases = match operand.pattern {
                Pattern::Uniform => vec![e.load_uniform(dtype, address)],
                Pattern::Repeated(count) => vec![e.load_repeated(dtype, address, count)],
                Pattern::Folded(count, op) => vec![e.load_folded(dtype, address, count, op)],
                Pattern::Interleaved(count) => {
                    let registers = e.load(dtype, address, count);
                    e.deinterleave(dtype.size(), registers, count)
                }
                _ => vec![e.load(dtype, address, 1)],
            };
            if dtype == DType::Bool {
                phases[0][0] = e.nonzero(phases[0][0]);
            }
            self.read.insert((position, offset), phases);
        }
        &self.read[&(position, offset)]
    }

    fn write(&mut self, write: &Write, col: i64, mut phases: Vec<Registers>) {
        let (operand, e) = (self.routine.operands[write.operand], &mut *self.emitter);
        let dtype = operand.dtype;
        if dtype == DType::Bool {
            phases[0] = e.apply(Op::Cast(DType::I32), dtype, &[&phases[0]], None);
        }
        let mut registers = e.interleave(dtype.size(), phases);
        match (operand.pattern, write.combine) {
            (Pattern::Lanes, Some(op)) => {
                if self.trip == Trip::Tail {
                    let (lane, count) =
                        (e.table(4, |lane| lane as u64), e.load_uniform(DType::I32, TAIL_COUNT));
                    let (inside, identity) = (
                        e.compare(Op::Lt, DType::I32, lane, count[0]),
                        e.constant(dtype, op.identity(dtype).unwrap_or(0)),
                    );
                    registers = e.select(dtype, inside, &registers, &identity);
                }
                if let Some(total) = self.gathered.get(&write.operand) {
                    registers = e.apply(op, dtype, &[total, &registers], None);
                }
                self.gathered.insert(write.operand, registers);
            }
            (Pattern::Summed(Sums { width, turns }), _) => {
                let (run, key) = (col / width, (write.operand, col % width));
                let total = match self.summed.remove(&key) {
                    Some(total) => e.apply(Op::Add, dtype, &[&total, &registers], None),
                    None => registers,
                };
                if run % turns + 1 < turns {
                    self.summed.insert(key, total);
                } else {
                    let at = (run / turns * width + key.1) * dtype.size();
                    e.store(dtype, Address::Operand(write.operand, at), &total);
                }
            }
            _ => self.put(write, Address::Operand(write.operand, operand.advance(col)), registers),
        }
    }

    fn put(&mut self, write: &Write, address: Address, mut registers: Registers) {
        let operand = self.routine.operands[write.operand];
        if let (Some(op), true) = (write.combine, write.accumulates) {
            let held = self.emitter.load(operand.dtype, address, 1);
            registers = self.emitter.apply(op, operand.dtype, &[&held, &registers], None);
        }
        if self.trip == Trip::Tail && operand.pattern != Pattern::Lanes {
            let staging = self.staging(&operand);
            self.emitter.store(operand.dtype, staging, &registers);
            self.copy_tail(&operand, address, staging);
        } else if operand.pattern == Pattern::Contiguous && operand.dtype.size() < 4 {
            let (first, mut all) =
                self.unstored.remove(&write.operand).unwrap_or((address, vec![]));
            all.extend(registers);
            if all.len() >= self.emitter.stored_together(operand.dtype, all[0]) {
                self.emitter.store(operand.dtype, first, &all);
            } else {
                self.unstored.insert(write.operand, (first, all));
            }
        } else {
            self.emitter.store(operand.dtype, address, &registers);
        }
    }
}
